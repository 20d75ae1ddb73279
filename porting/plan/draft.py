"""A draft: what names and shapes make of a checkpoint. It may have problems and open choices, and gives one plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from porting.checkpoint import Checkpoint
from porting.errors import BadInput
from porting.plan.configuration import Configuration
from porting.plan.placement import Placement
from porting.plan.plan import Plan, SideFiles
from porting.rules.facts import OpenChoice
from porting.rules.provenance import Basis, Fact
from porting.tensors import equal

TIE_KEY = "tie_word_embeddings"


@dataclass(frozen=True)
class Draft:
    checkpoint: Checkpoint
    bases: tuple[Plan, ...]
    configuration: Configuration
    placement: Placement
    files: SideFiles
    facts: Mapping[str, Fact]
    open_choices: Mapping[str, OpenChoice]
    notes: tuple[str, ...]
    problems: tuple[str, ...]
    ignored_settings: Mapping[str, str]

    def questions(self, keys: list[str]) -> list[str]:
        return [f"{self.checkpoint.label}: {self.open_choices[key].ask(key)}" for key in keys]

    def provisional(self) -> Plan:
        """Each open choice has its first candidate, and an alias that the source stores is kept. No value is read."""
        if self.problems:
            without_default = [key for key, choice in self.open_choices.items() if not choice.first_is_default]
            raise BadInput(*self.problems, *self.questions(without_default))
        configuration, tensors = self.configuration, self.placement.tensors
        assert configuration.architecture and configuration.model
        return Plan(
            self.checkpoint,
            self.bases,
            configuration.architecture,
            configuration.source_config,
            configuration.config,
            self.facts,
            tensors,
            ties={
                alias: owner
                for alias, owner in configuration.model.ties.items()
                if owner in tensors and alias not in tensors
            },
            dropped=self.placement.dropped,
            prefix=self.placement.prefix,
            files=self.files,
            notes=self.notes,
            ignored_settings=self.ignored_settings,
        )

    def finished(self) -> Plan:
        """The values of an alias that the source stores decide whether it is tied."""
        assert self.problems or not self.open_choices
        plan = self.provisional()
        for alias, owner in self.placement.doubtful_ties.items():
            if not equal(plan.tensors[alias].exact, plan.tensors[owner].exact):
                return _untied(plan, alias, owner)
        plan = _tied(plan, self.placement.doubtful_ties)
        assert self.configuration.model
        return _as_version_4_ties(plan, self.configuration.model.head_and_embedding)


def _as_version_4_ties(plan: Plan, head_and_embedding: tuple[str, str] | None) -> Plan:
    """transformers 4 goes by the text model's config alone, where in 5 each class has its own rule."""
    if head_and_embedding is None:
        return plan
    head, embedding = head_and_embedding
    text_config = plan.config.get("text_config")
    if head not in plan.tensors or embedding not in plan.tensors:
        if (
            plan.config.get(TIE_KEY) is False and text_config is None
        ):  # an old spelling, which stands for more than the tie
            return replace(plan, tensors=plan.with_aliases(), ties={})
        if isinstance(text_config, dict):
            return replace(plan, config={**plan.config, "text_config": {**text_config, TIE_KEY: True}})
        return plan
    would_tie = (text_config or plan.config).get(TIE_KEY)
    if would_tie and not equal(plan.tensors[head].exact, plan.tensors[embedding].exact):
        return _untied(plan, head, embedding)
    return plan


def _tied(plan: Plan, ties: Mapping[str, str]) -> Plan:
    reasons = {f"the source of {alias}": f"tied: it equals {owner}" for alias, owner in ties.items()}
    return replace(
        plan,
        tensors={name: planned for name, planned in plan.tensors.items() if name not in ties},
        ties={**plan.ties, **ties},
        dropped={**plan.dropped, **reasons},
    )


def _without_tying(config: Mapping[str, Any]) -> dict[str, Any]:
    result = {**config, TIE_KEY: False}
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = _without_tying(config["text_config"])
    return result


def _untied(plan: Plan, alias: str, owner: str) -> Plan:
    stated = plan.facts.get(TIE_KEY)
    if stated and stated.basis is Basis.SET_OPTION:
        raise BadInput(f"{alias} differs from {owner}, so tying them would lose it. Remove that --set, or --drop it.")
    notes = plan.notes
    if stated is None or stated.basis is not Basis.DERIVED:
        notes += (f"The config ties {alias} to {owner}, but their values differ, so they were untied.",)
    return replace(
        plan,
        tensors=plan.with_aliases(),
        ties={},
        config=_without_tying(plan.config),
        facts={**plan.facts, TIE_KEY: Fact(False, Basis.TESTED, f"{alias} differs from {owner}")},
        notes=notes,
    )
