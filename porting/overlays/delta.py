"""Deltas as Vicuna and LLaVA publish them: the tuned model minus its base."""

import re
from dataclasses import replace

from porting.checkpoint import Checkpoint
from porting.errors import BadInput, some
from porting.rules.names import compiled
from porting.tensors import LazyTensor, Sum, join

COMPUTED = re.compile(r".*(\.inv_freq|rope\.freqs)")
VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings|tok_embeddings|output)\.\w+"
)
SAME_IN_BOTH = ("num_attention_heads", "n_heads", "n_head")


def _adds(delta: Checkpoint, name: str) -> bool:
    return any(compiled(pattern).fullmatch(name) for pattern in (delta.dialect.overlay_adds if delta.dialect else ()))


def _one_sided(base: Checkpoint, delta: Checkpoint) -> tuple[list[str], list[str]]:
    paired = {tensor.digest for name, tensor in base.tensors.items() if name in delta.tensors}
    in_base = [name for name, t in base.tensors.items() if name not in delta.tensors and t.digest not in paired]
    in_delta = [name for name in delta.tensors if name not in base.tensors and not _adds(delta, name)]
    return [n for n in in_base if not COMPUTED.fullmatch(n)], [n for n in in_delta if not COMPUTED.fullmatch(n)]


def speaks_like(base: Checkpoint, delta: Checkpoint) -> bool:
    """Whether the same name means the same layout in both. LLaVA only adds to transformers' names."""
    return base.dialect is delta.dialect or (
        base.dialect is None and bool(delta.dialect and delta.dialect.overlay_adds)
    )


def shares_names(base: Checkpoint, delta: Checkpoint) -> bool:
    return speaks_like(base, delta) and not any(_one_sided(base, delta))


def _added(name: str, base: LazyTensor, delta: LazyTensor) -> LazyTensor:
    if VOCABULARY.fullmatch(name) and delta.shape[1:] == base.shape[1:] and delta.shape[0] > base.shape[0]:
        old, new = delta.split([base.shape[0], delta.shape[0] - base.shape[0]])
        summed = Sum.of(base, old)
        return join([summed, new.cast(summed.dtype)])  # the rows of new tokens are final values
    return Sum.of(base, delta)


def apply_delta(base: Checkpoint, delta: Checkpoint) -> Checkpoint:
    in_base, in_delta = _one_sided(base, delta)
    misfits = [
        f"only the {side} has {some(names)}" for side, names in (("base", in_base), ("delta", in_delta)) if names
    ]
    tensors, round_to, changed_by, wrong_shapes = {}, {}, {}, []
    for name, change in delta.tensors.items():
        if COMPUTED.fullmatch(name):
            continue
        own = base.tensors.get(name)
        if own is None or not own.dtype.is_floating_point:
            tensors[name], changed_by[name] = (change, "from the delta") if own is None else (own, "unchanged")
            continue
        try:
            tensors[name], round_to[name], changed_by[name] = _added(name, own, change), own.dtype, "plus the delta"
        except ValueError:
            wrong_shapes.append(f"{name} is {list(own.shape)} in the base and {list(change.shape)} in the delta")
    misfits += [some(wrong_shapes, 2)] if wrong_shapes else []
    ours, theirs = (side.config or side.recorded or {} for side in (base, delta))
    misfits += [
        f"{key} is {ours[key]} in the base and {theirs[key]} in the delta"
        for key in SAME_IN_BOTH
        if key in ours and key in theirs and ours[key] != theirs[key]
    ]
    if misfits:
        raise BadInput(
            f"{base.label} is not the base of {delta.label}: {'; '.join(misfits)}. Use the base that it was made from."
        )
    computed = {
        name: "computed from the config" for name in (*base.tensors, *delta.tensors) if COMPUTED.fullmatch(name)
    }
    return replace(
        base,
        tensors=tensors,
        round_to=round_to,
        changed_by=changed_by,
        config=delta.config or base.config,
        recorded=delta.recorded or base.recorded,
        dropped=base.dropped | delta.dropped | computed,
    ).recognised()
