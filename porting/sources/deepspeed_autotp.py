"""Joining the tensor ranks of DeepSpeed's AutoTP, by what its files record of each parameter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from porting.errors import BadInput
from porting.rules.ranks import Pieces
from porting.sources.base import Rank, Tensors
from porting.tensors import Agreed, LazyTensor, Shape, join, paste
from porting.tensors.lazy import row_major


def _name(pattern: str) -> str:
    """Each pattern is one whole name, escaped."""
    return re.sub(r"\\(.)", r"\1", pattern.removeprefix("^").removesuffix("$"))


def _corner(place: Sequence[Any], shape: Shape) -> Shape:
    offset, strides = place
    if tuple(strides) != row_major(shape):
        raise ValueError("a piece is no block of its tensor")
    return tuple(offset // stride % size for stride, size in zip(strides, shape))


def _by_affine_map(entry: Mapping[str, Any], pieces: Pieces) -> LazyTensor:
    shape = tuple(entry["logical_shape"])
    copies: dict[Shape, list[tuple[str, LazyTensor]]] = {}
    for rank, (holder, shard) in enumerate(pieces):
        for piece in entry["ranks"][rank]["pieces"]:
            if piece.get("scale", 1) != 1:
                raise ValueError("a piece is scaled")
            block = shard
            for axis, start in enumerate(_corner(piece["dest"], shard.shape)):
                block = block.narrow(axis, start, piece["shape"][axis])
            if block.numel:
                copies.setdefault(_corner(piece["source"], shape), []).append((holder, block))
    return paste(shape, [(corner, Agreed.among(blocks)) for corner, blocks in copies.items()])


def joined(label: str, ranks: list[Rank], record: Mapping[str, Any], buffers: Sequence[str]) -> Tensors:
    """`record` is `universal_checkpoint_info`. Earlier releases have its lists and no affine map."""
    mapped = {_name(pattern): entry for pattern, entry in record.get("affine_map", {}).get("params", {}).items()}
    copied = {*buffers, *map(_name, record.get("tp_replicated_parameter_patterns", ()))}
    by_columns = set(map(_name, record.get("parameter_with_row_parallelism_patterns", ())))
    undescribed = record.get("autotp_unsupported_parameter_patterns") or (
        record.get("parameter_with_sub_params") and not mapped
    )
    if undescribed:
        raise BadInput(
            f"{label}: its files do not say how the fused tensors are cut. Save whole weights from the training code, "
            "then port those."
        )
    tensors: Tensors = {}
    owners: dict[str, str] = {}
    for name, first in ranks[0].tensors.items():
        if (owner := owners.setdefault(first.digest, name)) != name:  # only the first rank records a tie
            tensors[name] = tensors[owner]
            continue
        pieces = [(f"{name} of {rank.label}", rank.tensors[name]) for rank in ranks]
        if name in mapped:
            tensors[name] = _by_affine_map(mapped[name], pieces)
        elif name in copied:
            tensors[name] = Agreed.among(pieces)
        else:
            tensors[name] = join([piece for _, piece in pieces], 1 if name in by_columns else 0)
    return tensors
