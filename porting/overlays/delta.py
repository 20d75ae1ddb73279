"""Deltas: a tuned model minus its base."""

import re
from dataclasses import replace

from porting.checkpoint import Change, Checkpoint, Level
from porting.errors import BadInput, ShapeError, some
from porting.rules.names import compiled
from porting.tensors import LazyTensor, Sum, WithDelta, join

COMPUTED = re.compile(r".*(\.inv_freq|rope\.freqs)")
VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings|tok_embeddings|output)\.\w+"
)
SAME_IN_BOTH = ("num_attention_heads", "n_heads", "n_head")


def _may_add(delta: Checkpoint, name: str) -> bool:
    patterns = delta.dialect.overlay_adds if delta.dialect else ()
    return any(compiled(pattern).fullmatch(name) for pattern in patterns)


def _only_in_base(base: Checkpoint, delta: Checkpoint) -> list[str]:
    """A tied alias of a tensor that the delta has does not count."""
    paired = {tensor.digest for name, tensor in base.tensors.items() if name in delta.tensors}
    unpaired = [name for name, tensor in base.tensors.items() if tensor.digest not in paired]
    return [name for name in unpaired if not COMPUTED.fullmatch(name)]


def _only_in_delta(base: Checkpoint, delta: Checkpoint) -> list[str]:
    unpaired = [name for name in delta.tensors if name not in base.tensors]
    return [name for name in unpaired if not (COMPUTED.fullmatch(name) or _may_add(delta, name))]


def extends_transformers_names(delta: Checkpoint) -> bool:
    """A map that says what an overlay adds has transformers' names for all the rest."""
    return bool(delta.dialect and delta.dialect.overlay_adds)


def speaks_like(base: Checkpoint, delta: Checkpoint) -> bool:
    """Whether the same name means the same layout in both."""
    if base.dialect is None and extends_transformers_names(delta):
        return True
    return base.dialect is delta.dialect


def shares_names(base: Checkpoint, delta: Checkpoint) -> bool:
    return speaks_like(base, delta) and not _only_in_base(base, delta) and not _only_in_delta(base, delta)


def has_new_tokens(name: str, base: LazyTensor, other: LazyTensor) -> bool:
    return bool(VOCABULARY.fullmatch(name)) and other.shape[1:] == base.shape[1:] and other.shape > base.shape


def subtracted(name: str, base: LazyTensor, tuned: LazyTensor) -> LazyTensor:
    """The delta that `added` turns back into `tuned`."""
    if not has_new_tokens(name, base, tuned):
        return Sum.of(tuned, base, -1)
    old, new = tuned.split([base.shape[0], tuned.shape[0] - base.shape[0]])
    difference = Sum.of(old, base, -1)
    return join([difference, new.cast(difference.dtype)])


def added(name: str, base: LazyTensor, delta: LazyTensor) -> LazyTensor:
    if not has_new_tokens(name, base, delta):
        return WithDelta.of(base, delta)
    old, new = delta.split([base.shape[0], delta.shape[0] - base.shape[0]])
    summed = WithDelta.of(base, old)
    return join([summed, new.cast(summed.dtype)])  # the rows of new tokens are final values


def _other_settings(base: Checkpoint, delta: Checkpoint) -> list[str]:
    ours, theirs = (side.settings[Level.CONFIG_FILE] or side.settings[Level.RECORDED] for side in (base, delta))
    return [
        f"{key} is {ours[key]} in the base and {theirs[key]} in the delta"
        for key in SAME_IN_BOTH
        if key in ours and key in theirs and ours[key] != theirs[key]
    ]


def _refuse_misfits(base: Checkpoint, delta: Checkpoint, wrong_shapes: list[str]) -> None:
    misfits = []
    if names := _only_in_base(base, delta):
        misfits.append(f"only the base has {some(names)}")
    if names := _only_in_delta(base, delta):
        misfits.append(f"only the delta has {some(names)}")
    if wrong_shapes:
        misfits.append(some(wrong_shapes, 2))
    misfits += _other_settings(base, delta)
    if misfits:
        raise BadInput(
            f"{base.label} is not the base of {delta.label}: {'; '.join(misfits)}. Use the base that it was made from."
        )


def apply_delta(base: Checkpoint, delta: Checkpoint) -> Checkpoint:
    tensors = {}
    round_to = {}
    changes = {}
    wrong_shapes = []
    for name, difference in delta.tensors.items():
        own = base.tensors.get(name)
        if COMPUTED.fullmatch(name):
            continue
        if own is None:
            tensors[name] = difference
            changes[name] = Change.FROM_DELTA
        elif not own.dtype.is_floating_point:
            tensors[name] = own
        else:
            try:
                tensors[name] = added(name, own, difference)
            except ShapeError:
                wrong_shapes.append(
                    f"{name} is {list(own.shape)} in the base and {list(difference.shape)} in the delta"
                )
            round_to[name] = base.round_to.get(name, own.dtype)
            changes[name] = Change.DELTA_ADDED
    _refuse_misfits(base, delta, wrong_shapes)
    computed = [name for name in (*base.tensors, *delta.tensors) if COMPUTED.fullmatch(name)]
    return replace(
        base,
        tensors=tensors,
        round_to=round_to,
        changes=changes,
        settings=base.settings.under(delta.settings),
        dropped={**base.dropped, **delta.dropped, **dict.fromkeys(computed, "computed from the config")},
    ).recognised()
