"""An adapter in a framework's names, over a base in others. Its updates go through that framework's map."""

from dataclasses import replace

from porting.checkpoint import Checkpoint, Level
from porting.errors import BadInput, some
from porting.modeling.config import overridden
from porting.overlays.adapter import Adapter
from porting.overlays.lora import updates_of
from porting.plan import renaming
from porting.plan.plan import Plan
from porting.rope import in_old_spelling
from porting.rules import Facts
from porting.rules.provenance import Basis

MAY_CHANGE_IN_TRAINING = ("rope_theta", "rope_scaling")


def _config_of_the_run(facts: Facts, plan: Plan) -> dict[str, object]:
    config = dict(plan.config)
    for key in MAY_CHANGE_IN_TRAINING if facts.recorded else ():
        own = replace(facts, used={}, open_choices={})
        fact = own.work_out(key)
        if not (fact.basis is Basis.ASSUMED or own.open_choices or fact.value == in_old_spelling(config).get(key)):
            config = overridden(config, key, fact.value, {})
    return config


def in_transformers_names(adapter: Adapter, base: Checkpoint, plan: Plan) -> Adapter:
    """`plan` is the base's."""
    assert adapter.origin
    updates = updates_of(adapter)
    settings = adapter.origin.settings.with_level(Level.CONFIG_OPTION, plan.config)
    as_checkpoint = replace(adapter.origin, tensors=updates | adapter.replacements, settings=settings).recognised()
    dialect = as_checkpoint.dialect
    if dialect is None:
        raise BadInput(
            f"{base.label} is not the base of {adapter.label}: it lacks {some(updates)}. Use the base that was trained."
        )
    facts = as_checkpoint.facts()
    renamed = renaming.by_rules(as_checkpoint, dialect, facts)
    problems = renamed.problems + [f"{adapter.label}: {choice.ask(key)}" for key, choice in facts.open_choices.items()]
    if renamed.unused:
        problems.append(
            f"{adapter.label}: the map {dialect.name} does not know {some(renamed.unused)}. "
            "Give the base in the adapter's own format."
        )
    if problems:
        raise BadInput(*problems)
    result = Adapter(adapter.label, config=_config_of_the_run(facts, plan))
    for name, tensor in renamed.tensors.items():
        group = result.updates if tensor.sources[0] in updates else result.replacements
        group[name] = tensor.lazy
    return result
