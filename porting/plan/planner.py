"""From the inputs to a draft, by names and shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from porting.checkpoint import Checkpoint, Level, Naming, Settings, without_wrappers
from porting.errors import BadInput, MapError
from porting.inputs import Inputs
from porting.modeling.trained import Trained
from porting.overlays.adapter import Adapter
from porting.overlays.delta import extends_transformers_names
from porting.overlays.fit import Fit
from porting.overlays.tower import add_tower
from porting.plan import renaming
from porting.plan.configuration import Configuration, Configurer
from porting.plan.draft import Draft
from porting.plan.foreign_adapter import in_transformers_names
from porting.plan.heads import as_its_own_class, with_head
from porting.plan.placement import Placement, Placer
from porting.plan.plan import Plan, SideFiles
from porting.plan.token_ids import agreed_token_ids, usable_generation_settings
from porting.plan.tokenizing import TokenizerFinder
from porting.rules import Facts
from porting.rules.provenance import Basis, Fact
from porting.storage import first_with
from porting.storage.text import with_numbers
from porting.unknown_settings import UnknownSettings

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
Settled = Mapping[str, Fact]
"""The answers to open choices."""


class Planner:
    """Drafts are cheap, so one is made for each candidate of an open choice."""

    def __init__(self, inputs: Inputs, with_tokenizer: bool = True) -> None:
        self.inputs = inputs
        self.options = inputs.options
        self._tokenizers = TokenizerFinder(inputs, with_tokenizer)

    def draft(self, settled: Settled | None = None) -> Draft:
        """Of the source under all its overlays."""
        inputs, settled = self.inputs, settled or {}
        converter = _Converter(self, settled)
        checkpoint = inputs.overlays.laid_over(inputs.base, converter)
        draft = self.draft_of(checkpoint, settled, converter.bases)
        notes = [note for raw in inputs.raw for note in raw.notes] + inputs.notes + list(draft.notes)
        if checkpoint.changes:
            notes.append(f"{len(checkpoint.changes)} of {len(checkpoint.tensors)} tensors were changed by the overlay.")
        return replace(
            draft,
            files=replace(draft.files, carried={**draft.files.carried, **inputs.carried}),
            notes=tuple(notes),
            problems=(*draft.problems, *inputs.problems, *inputs.unknown_settings.problems),
            ignored_settings={**draft.ignored_settings, **inputs.unknown_settings.set_aside},
        )

    def draft_without_overlays(self, plan: Plan) -> Draft:
        """Of the source alone, with the answers that `plan` has."""
        base, overlays = self.inputs.base, self.inputs.overlays
        if overlays.tower and base.dialect and base.dialect.companions:
            base = add_tower(base, overlays.tower)
        if overlays.delta:
            base = _with_config_if_none(base, overlays.delta.settings[Level.CONFIG_FILE])
        settled = {key: fact for key, fact in plan.facts.items() if fact.basis is Basis.TESTED}
        return self.draft_of(_as_base(base), settled)

    def draft_of(self, checkpoint: Checkpoint, settled: Settled, bases: Sequence[Draft] = ()) -> Draft:
        tokenizing = self._tokenizers.for_checkpoints([checkpoint, *(base.checkpoint for base in bases)], settled)
        tokenizer = tokenizing.tokenizer
        facts = None
        if checkpoint.dialect:
            own_answers = {key: fact for key, fact in settled.items() if key in checkpoint.dialect.table}
            facts = checkpoint.facts(own_answers, tokenizer.vocabulary if tokenizer else None)
        configuration = self._configure(checkpoint, facts, bases)
        placement = self._place(checkpoint, facts, configuration)
        files = SideFiles(tokenizer, carried=tokenizing.own_files)
        if configuration.model and not configuration.problems:
            files = replace(files, processor=self._processor_files(checkpoint, facts))
        unknown = UnknownSettings()
        label = f"{checkpoint.label}, which has model code of its own,"
        unknown.account_for(label, configuration.unknown_settings, self.options)
        problems = [*tokenizing.problems, *configuration.problems, *placement.problems, *unknown.problems]
        draft = Draft(
            checkpoint,
            tuple(base.provisional() for base in bases),
            configuration,
            placement,
            files,
            facts={**tokenizing.assumptions, **(facts.used if facts else {}), **configuration.facts},
            open_choices=facts.open_choices if facts else {},
            notes=configuration.notes + placement.notes,
            problems=tuple(dict.fromkeys(problems)),
            ignored_settings=unknown.set_aside,
        )
        draft = self._with_token_ids(draft)
        for base in reversed(bases):
            draft = _inheriting(draft, base)
        return draft

    def _configure(self, checkpoint: Checkpoint, facts: Facts | None, bases: Sequence[Draft]) -> Configuration:
        base_facts = {key for base in bases if base.checkpoint.dialect for key in base.checkpoint.dialect.facts}
        configurer = Configurer(checkpoint, self.options, self.inputs.config_folder, base_facts)
        try:
            if checkpoint.dialect and facts:
                return configurer.by_map(checkpoint.dialect, facts)
            return configurer.without_map()
        except MapError:
            raise
        except BadInput as error:
            return Configuration(problems=tuple(error.problems))

    def _place(self, checkpoint: Checkpoint, facts: Facts | None, configuration: Configuration) -> Placement:
        model = configuration.model
        if checkpoint.dialect and facts:
            renamed = renaming.by_rules(checkpoint, checkpoint.dialect, facts)
        elif model:
            prefix, _ = renaming.best_prefix([without_wrappers(name) for name in checkpoint.tensors], model)
            renamed = renaming.without_prefix(checkpoint, prefix)
        else:
            return Placement(dropped=checkpoint.dropped, unused=checkpoint.tensors)
        placer = Placer(checkpoint, renamed, getattr(torch, self.options.dtype) if self.options.dtype else None)
        if model:
            placer.place(model, facts)
        return placer.result(configuration.architecture.name if configuration.architecture else "the model")

    def _side_file(self, name: str) -> dict[str, Any]:
        folder = first_with(self.inputs.side_folders, name)
        return with_numbers(folder.settings(folder.confined(name))) if folder else {}

    def _processor_files(self, checkpoint: Checkpoint, facts: Facts | None) -> Mapping[str, Any]:
        if checkpoint.dialect and facts:
            return facts.run("made its files", checkpoint.dialect.files, facts)
        return {name: content for name in PROCESSOR_FILES if (content := self._side_file(name))}

    def _with_token_ids(self, draft: Draft) -> Draft:
        configuration = draft.configuration
        if not (configuration.model and configuration.model.module.can_generate()):
            return draft
        is_from_transformers = draft.checkpoint.dialect is None
        recorded = usable_generation_settings(self._side_file("generation_config.json"), is_from_transformers)
        tokenizer_is_given = bool(self.options.tokenizer)
        ids = agreed_token_ids(configuration.config, recorded, draft.facts, draft.files.tokenizer, tokenizer_is_given)
        return replace(
            draft,
            configuration=replace(configuration, config=ids.config),
            files=replace(draft.files, generation=ids.generation),
            facts={**draft.facts, **ids.facts},
        )


class _Converter:
    """Brings a base and an overlay to transformers' names, by planning them. It keeps the drafts of the bases."""

    def __init__(self, planner: Planner, settled: Settled) -> None:
        self._planner = planner
        self._settled = settled
        self.bases: list[Draft] = []

    def for_delta(self, base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        plan = self._plan_base(_with_config_if_none(base, delta.settings[Level.CONFIG_FILE])).provisional()
        if not extends_transformers_names(delta):
            own_plan = self._planner.draft_of(_with_config_if_none(delta, plan.config), {}).provisional()
            delta = _result_of(own_plan, Settings())
        return _result_of(plan, base.settings), delta

    def for_adapter(self, base: Checkpoint, adapter: Adapter) -> tuple[Fit, Adapter]:
        if adapter is self._planner.inputs.overlays.own_adapter:
            base = as_its_own_class(base, adapter)
        draft = self._plan_base(base)
        plan, model = draft.provisional(), draft.configuration.model
        assert model
        converted = _result_of(plan, base.settings)
        if adapter.origin:
            adapter = in_transformers_names(adapter, base, plan)
        elif of_task := with_head(converted, plan, model, adapter):
            converted, model = of_task
            adapter = replace(adapter, config=None)  # it is part of the base's config now
        return Fit(converted, Trained(model)), adapter

    def _plan_base(self, base: Checkpoint) -> Draft:
        self.bases.append(self._planner.draft_of(_as_base(base), self._settled))
        return self.bases[-1]


def _as_base(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, settings=checkpoint.settings.for_base(checkpoint.dialect))


def _with_config_if_none(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return replace(checkpoint, settings=checkpoint.settings.or_else(Level.CONFIG_FILE, config))


def _result_of(plan: Plan, settings: Settings) -> Checkpoint:
    """What the plan would write, as a checkpoint. Of `settings`, the options stay."""
    tensors = plan.with_aliases()
    return Checkpoint(
        plan.checkpoint.label,
        plan.checkpoint.raw,
        {name: planned.exact for name, planned in tensors.items()},
        Naming.CONVERTED,
        settings.with_level(Level.RECORDED, None).with_level(Level.CONFIG_FILE, plan.config),
        plan.dropped,
        round_to={name: planned.dtype for name, planned in tensors.items() if planned.is_rounded},
    )


def _inheriting(draft: Draft, base: Draft) -> Draft:
    """The base's choices stay open, and a value that came from its config keeps what it rested on there."""
    of_its_map = base.checkpoint.dialect.facts if base.checkpoint.dialect else {}
    uses_its_config = draft.checkpoint.settings[Level.CONFIG_FILE] == base.configuration.config
    facts = dict(draft.facts)
    for key, fact in base.facts.items():
        has_own = key in facts and facts[key].basis is not Basis.READ
        if (uses_its_config or key in of_its_map) and not has_own:
            facts[key] = fact
    return replace(draft, facts=facts, open_choices={**draft.open_choices, **base.open_choices})
