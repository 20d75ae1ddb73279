"""Planning the hollow checkpoint by its map's forward tables, and holding the result to SOURCE's plan."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from porting import maps
from porting.checkpoint import Level
from porting.errors import BadInput, shortened, some
from porting.inputs import Inputs
from porting.modeling.computation import different_settings
from porting.plan import Draft, Plan, Planner
from porting.plan.draft import TIE_KEY
from porting.rules import Twins
from porting.rules.layouts import PADDED_VOCABULARY
from porting.rules.names import folded
from porting.rules.provenance import Basis, Fact

CONTEXT = "max_position_embeddings"


def _is_same_class(first: str, second: str) -> bool:
    return first == second or any({first, second} <= set(twins.architectures) for twins in maps.offered(Twins))


def _setting_misfits(source: Plan, hollow: Plan) -> Iterator[str]:
    different = different_settings((source.architecture, source.config), (hollow.architecture, hollow.config))
    tie = hollow.facts.get(TIE_KEY)
    # A format that always stores the head ties nothing, and one that does not tie can hold a copy.
    if not (tie and tie.value and tie.basis is not Basis.DERIVED):
        different.pop(TIE_KEY, None)
    for key, (ours, theirs) in different.items():
        if not key.endswith(CONTEXT):
            yield f"{key} is {shortened(ours, 150)} in SOURCE, and would be {shortened(theirs, 150)}"


def _tensor_misfits(source: Plan, hollow: Plan) -> Iterator[str]:
    ours, theirs = source.with_aliases(), hollow.tensors
    if lost := [name for name in source.tensors if name not in theirs]:
        yield f"there is no place for {some(dict.fromkeys(map(folded, lost)), 3)}"
    if lacking := [name for name in theirs if name not in ours]:
        yield f"SOURCE lacks {some(dict.fromkeys(map(folded, lacking)), 3)}"
    shapes = {name: (ours[name].exact.shape, theirs[name].exact.shape) for name in theirs if name in ours}
    if name := next((name for name, (own, other) in shapes.items() if own != other), None):
        yield f"{name} is {list(shapes[name][0])} in SOURCE, and would be {list(shapes[name][1])}"


def misfits(source: Plan, hollow: Plan) -> list[str]:
    ours, theirs = source.architecture.name, hollow.architecture.name
    if not _is_same_class(ours, theirs):
        return [f"SOURCE is a {ours}, and the files would hold a {theirs}"]
    return [*_setting_misfits(source, hollow), *_tensor_misfits(source, hollow)]


def _planner_with_vocabulary(inputs: Inputs, source: Plan) -> Planner:
    """Where a map cuts padding off and cannot tell how much, or keeps what SOURCE has too, SOURCE's size holds."""
    planner = Planner(inputs, with_tokenizer=False)
    facts, wanted = planner.draft().facts, source.config.get("vocab_size")
    own = facts["vocab_size"].value if "vocab_size" in facts else wanted
    if not wanted or own == wanted or (PADDED_VOCABULARY in facts and wanted < own):
        return planner
    settings = inputs.base.settings
    given = settings.with_level(Level.SET_OPTION, {**settings[Level.SET_OPTION], "vocab_size": wanted})
    original, inputs.base = inputs.base, replace(inputs.base, settings=given)
    if planner.draft().problems:
        inputs.base = original
    return planner


def _candidates(planner: Planner, draft: Draft, source: Plan) -> list[Draft]:
    """One for each way to answer the open choices."""
    if not draft.open_choices:
        return [draft]
    ways = [
        [source.config[key]] if key in source.config else choice.candidates[: 1 if choice.first_is_default else None]
        for key, choice in draft.open_choices.items()
    ]
    how = "the answer under which the files hold SOURCE's model"
    answers = [
        {key: Fact(value, Basis.ASSUMED, how) for key, value in zip(draft.open_choices, way)} for way in product(*ways)
    ]
    return [planner.draft(settled) for settled in answers]


def fitted(inputs: Inputs, source: Plan, label: str, advice: str) -> Plan:
    """The plan of the hollow checkpoint that `inputs` has opened."""
    planner = _planner_with_vocabulary(inputs, source)
    draft = planner.draft()
    candidates = _candidates(planner, draft, source)
    plans = [candidate.provisional() for candidate in candidates if not candidate.problems]
    if not plans:
        raise BadInput(f"{label} cannot hold this model. {advice} Read as such files:", *candidates[0].problems)
    faults = [misfits(source, plan) for plan in plans]
    if all(faults):
        fewest = min(faults, key=len)
        raise BadInput(f"{label} cannot hold this model: {'; '.join(fewest)}. {advice}")
    if faults.count([]) > 1:
        raise BadInput(*draft.questions([key for key in draft.open_choices if key not in source.config]))
    return plans[faults.index([])]
