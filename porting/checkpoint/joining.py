"""From a source's ranks to a checkpoint. Tensor-parallel ranks are joined here, by the map's rules."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from porting.checkpoint.settings import Level, Settings
from porting.checkpoint.whole import Checkpoint, Naming, without_wrappers
from porting.errors import BadInput, MapError, ShapeError, some
from porting.quantised import dequantised, rounding_dtype, stated_quantisation, without_quantisation
from porting.rules import Dialect, Facts
from porting.sources.base import Rank, RawCheckpoint, Tensors
from porting.storage import first_with
from porting.storage.text import with_numbers
from porting.tensors import LazyTensor

MOST_PROBLEMS = 8
MOST_RANKS_NAMED = 4096


def join_ranks(
    label: str, raw: RawCheckpoint, given: Settings, dialect: Dialect | None = None, drop: Sequence[str] = ()
) -> Checkpoint:
    """`given` has the levels that come from options, and `dialect` is --map's."""

    def is_dropped(name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in drop)

    settings = _with_own_settings(given, raw)
    configs = {level: settings[level] for level in (Level.CONFIG_OPTION, Level.CONFIG_FILE) if settings[level]}
    raw = dequantised(label, raw, stated_quantisation(configs.values(), raw.side_folders), is_dropped)
    for level, config in configs.items():
        settings = settings.with_level(level, without_quantisation(config))
    one_of_each: Tensors = {}
    for rank in raw.ranks:
        for name, tensor in rank.tensors.items():
            one_of_each.setdefault(name, tensor)
    unwanted = {name for name in (*one_of_each, *raw.unsaved) if is_dropped(name)}
    checkpoint = Checkpoint(
        label,
        raw,
        tensors={name: tensor for name, tensor in one_of_each.items() if name not in unwanted},
        naming=Naming.MODULE if raw.is_module_state else Naming.FRAMEWORK,
        settings=settings,
        dropped=raw.dropped | dict.fromkeys(sorted(unwanted), "--drop"),
        dialect=dialect,
        dialect_is_given=dialect is not None,
        round_to=dict.fromkeys(raw.dequantised, rounding_dtype(raw, settings.config)),
    )
    checkpoint = checkpoint.recognised()
    if checkpoint.dialect is None:
        if len(raw.ranks) > 1:
            raise BadInput(f"{label}: no map says how its {len(raw.ranks)} ranks are joined. Give one with --map.")
        return checkpoint
    facts = checkpoint.facts()
    _check_rank_count(checkpoint, checkpoint.dialect, facts)
    if len(raw.ranks) == 1:
        return checkpoint
    return replace(checkpoint, tensors=_joined(checkpoint, checkpoint.dialect, facts))


def _with_own_settings(given: Settings, raw: RawCheckpoint) -> Settings:
    settings = given.with_level(Level.RECORDED, raw.settings and with_numbers(raw.settings))
    if not raw.vocabulary and (folder := first_with(raw.side_folders, "config.json")):
        settings = settings.with_level(Level.CONFIG_FILE, with_numbers(folder.settings("config.json")))
    if raw.took_config:
        settings = settings.with_level(Level.CONFIG_OPTION, None)
    return settings


def _check_rank_count(checkpoint: Checkpoint, dialect: Dialect, facts: Facts) -> None:
    """A lost last rank leaves no gap in the numbers, but one rank's shapes tell how many there were."""
    if dialect.rank_count is None:
        return
    try:
        expected = facts.run("counted the ranks", dialect.rank_count, facts)
    except MapError:
        raise
    except BadInput:
        return  # the join or the plan names the fact that is lacking
    present = len(checkpoint.raw.ranks)
    if expected and expected > present:
        missing = some(map(checkpoint.raw.rank_file, range(present, min(expected, MOST_RANKS_NAMED))))
        raise BadInput(
            f"{checkpoint.label}: its shapes are those of {expected} ranks, and it has {present}. "
            f"Missing: {missing}. Copy the files of all ranks into place."
        )


def _joined_tensor(name: str, ranks: list[Rank], dialect: Dialect, facts: Facts) -> LazyTensor | None:
    """None if no rule knows it."""
    matched = dialect.rule_for(without_wrappers(name), facts)
    if matched is None:
        return None
    rule, _ = matched
    lacking = [rank.label for rank in ranks if name not in rank.tensors]
    if lacking and not rule.ranks.some_ranks:
        raise ShapeError(f"{some(lacking)} lacks it")
    pieces = [(f"{name} of {rank.label}", rank.tensors[name]) for rank in ranks if name in rank.tensors]
    return facts.run(f"joined {name}", rule.ranks.joined, pieces, facts)


def _joined(checkpoint: Checkpoint, dialect: Dialect, facts: Facts) -> Tensors:
    label = checkpoint.label
    tensors: Tensors = {}
    problems: list[str] = []
    unknown = []
    for name in checkpoint.tensors:
        try:
            tensor = _joined_tensor(name, checkpoint.raw.ranks, dialect, facts)
        except BadInput as error:
            problems += error.problems
        except ShapeError as error:
            problems.append(f"{label}: {name} cannot be joined: {error}. Use the files of one save.")
        else:
            if tensor is None:
                unknown.append(name)
            else:
                tensors[name] = tensor
    problems = list(dict.fromkeys(problems))[:MOST_PROBLEMS]
    problems += [f"{label}: {choice.ask(key)}" for key, choice in facts.open_choices.items()]
    if unknown:
        problems.append(
            f"{label}: the map {dialect.name} does not know how these are spread over the ranks: "
            f"{some(unknown, 20)}. Leave them out with --drop if the model does not need them, or give a --map."
        )
    if problems:
        raise BadInput(*problems)
    return tensors
