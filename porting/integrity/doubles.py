"""Finding a rank's file that was copied over another's."""

from collections.abc import Mapping

import torch

from porting.errors import Damaged
from porting.tensors import LazyTensor, equal, raw_bytes

Share = Mapping[str, LazyTensor]
SAMPLE_VALUES = 64


def _sample(share: Share) -> bytes | None:
    """A few values of the largest tensor. None if they are all alike, as zeros are on every rank."""
    tensor = max(share.values(), key=lambda tensor: tensor.numel)
    flat, count = tensor.reshape([tensor.numel]), min(tensor.numel, SAMPLE_VALUES)
    starts = (0, (tensor.numel - count) // 2, tensor.numel - count)
    values = torch.cat([flat.read((start,), (count,)) for start in starts])
    return None if (values == values[:1]).all() else bytes(raw_bytes(values))


def refuse_doubles(shares: Mapping[str, Share]) -> None:
    """`shares` has the tensors of each file that must differ from all the others. Samples only pick the suspects."""
    alike: dict[tuple[object, ...], list[str]] = {}
    for file, share in shares.items():
        if share:
            alike.setdefault(tuple((name, tensor.shape) for name, tensor in share.items()), []).append(file)
    for files in alike.values():
        by_sample: dict[bytes, str] = {}
        for file in files:
            if len(files) == 1 or (sample := _sample(shares[file])) is None:
                continue
            twin = by_sample.setdefault(sample, file)
            if twin != file and all(equal(tensor, shares[twin][name]) for name, tensor in shares[file].items()):
                raise Damaged(
                    f"{twin} and {file} hold the same values, where each should hold its own share of the model. "
                    "One was copied over the other: copy both again from the original save."
                )
