"""From the inputs to a plan, by names and shapes alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from porting.checkpoint import Checkpoint, Given
from porting.errors import BadInput
from porting.findings import Value
from porting.inputs import Inputs
from porting.overlays.delta import apply_delta, shares_names
from porting.overlays.lora import apply_adapter
from porting.overlays.tower import add_tower
from porting.plan import naming
from porting.plan.configure import configure_mapped, configure_native
from porting.plan.result import Plan
from porting.plan.token_ids import set_token_ids
from porting.rules import Facts, Tokens
from porting.storage import first_with
from porting.tokenizer import Hints, OutputTokenizer, SourceTokenizer, assemble, find_tokenizer

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
Settled = Mapping[str, Value]


class Planner:
    """Plans are cheap, so one is made for each candidate of an open choice."""

    def __init__(self, inputs: Inputs, with_tokenizer: bool = True) -> None:
        self.inputs, self.options, self._with_tokenizer = inputs, inputs.options, with_tokenizer
        self._originals: list[SourceTokenizer | None] = []
        self._tokenizers: list[tuple[Tokens, OutputTokenizer]] = []

    def _find_tokenizer(self, hints: Hints) -> SourceTokenizer | None:
        if not (location := self.inputs.tokenizer):
            return find_tokenizer(self.inputs.side_folders, None, hints) if self._with_tokenizer else None
        if not (found := find_tokenizer([location.folder], location.file, hints)):
            raise BadInput(f"--tokenizer {location}: there is no tokenizer.json, tokenizer.model or vocabulary here.")
        return found

    def _tokenizer(self, plan: Plan, settled: Settled) -> OutputTokenizer | None:
        mapped = next((part.checkpoint for part in (plan, plan.base) if part and part.checkpoint.dialect), None)
        facts = mapped.facts(settled) if mapped else None
        if not self._originals:
            hints = Hints(_architecture(plan.checkpoint, facts), self.inputs.base.raw.tokenizer_settings)
            self._originals.append(self._find_tokenizer(hints))
        if not (original := self._originals[0]):
            return None
        plan.carried = dict(original.own_files)
        tokens = mapped.dialect.tokens(facts) if mapped and mapped.dialect and facts else Tokens()
        if facts:
            plan.token_facts = {key: value for key, value in facts.values.items() if value.origin == "assumed"}
        if all(tokens != known for known, _ in self._tokenizers):
            self._tokenizers.append((tokens, assemble(original, tokens)))
        return next(tokenizer for known, tokenizer in self._tokenizers if known == tokens)

    def plan(self, settled: Settled | None = None) -> Plan:
        inputs, settled = self.inputs, settled or {}
        checkpoint, base = inputs.base, None
        if inputs.own_adapter:
            checkpoint = apply_adapter(checkpoint, inputs.own_adapter)
        if delta := inputs.delta:
            if not shares_names(checkpoint, delta):
                base = self._whole(replace(checkpoint, config=checkpoint.config or delta.config), settled)
                checkpoint = self._in_transformers_names(base)
                if not (delta.dialect and delta.dialect.overlay_adds):
                    own = replace(delta, config=delta.config or base.config)
                    delta = self._in_transformers_names(self._whole(own, {}))
            checkpoint = apply_delta(checkpoint, delta)
        for adapter in inputs.adapters:
            if checkpoint.dialect and adapter.fits(checkpoint):
                checkpoint = apply_adapter(checkpoint, adapter)
                continue
            before = self._whole(checkpoint, settled)
            assert before.target
            checkpoint = apply_adapter(self._in_transformers_names(before), adapter, before.target.disk_name)
            base = base or before
        if inputs.tower:
            checkpoint = add_tower(checkpoint, inputs.tower)
        plan = self.plan_checkpoint(checkpoint, settled, base)
        plan.notes[:0] = [*(note for raw in inputs.raw for note in raw.notes), *inputs.notes]
        plan.carried |= inputs.carried
        plan.settings.set_aside |= inputs.settings.set_aside
        plan.problems += [*inputs.problems, *inputs.settings.problems, *plan.settings.problems]
        if changed := [name for name, how in checkpoint.changed_by.items() if how != "unchanged"]:
            plan.notes.append(f"{len(changed)} of {len(checkpoint.tensors)} tensors were changed by the overlay.")
        return plan

    def without_overlays(self, values: Mapping[str, Value]) -> Plan:
        base, delta = self.inputs.base, self.inputs.delta
        settled = {key: value for key, value in values.items() if value.origin == "tested"}
        if self.inputs.tower and base.dialect and base.dialect.overlay_adds:
            base = add_tower(base, self.inputs.tower)
        return self.plan_checkpoint(
            self._as_base(replace(base, config=base.config or (delta.config if delta else None))), settled
        )

    def _as_base(self, checkpoint: Checkpoint) -> Checkpoint:
        """What the user gives describes the result. It describes the base only where that has nothing of its own."""
        given = checkpoint.given
        has_own = (checkpoint.config or checkpoint.recorded) and not checkpoint.raw.took_config
        facts = {k: v for k, v in given.set.items() if checkpoint.dialect and k in checkpoint.dialect.table}
        facts.pop("vocab_size", None)
        return replace(checkpoint, given=Given(None if has_own else given.config, facts, given.dialect))

    def _whole(self, checkpoint: Checkpoint, settled: Settled) -> Plan:
        plan = self.plan_checkpoint(self._as_base(checkpoint), settled)
        if plan.problems:
            raise BadInput(*plan.problems)
        return plan

    def _in_transformers_names(self, plan: Plan) -> Checkpoint:
        checkpoint, tensors = plan.checkpoint, plan.with_aliases()
        given = self.inputs.base.given
        return replace(
            checkpoint,
            raw=replace(checkpoint.raw, framework="plain", took_config=False),
            tensors={name: planned.exact for name, planned in tensors.items()},
            given=Given(None if checkpoint.raw.took_config else given.config, given.set),
            config=plan.config,
            recorded=None,
            dropped=plan.dropped,
            dialect=None,
            round_to={name: p.dtype for name, p in tensors.items() if p.is_rounded},
            changed_by={},
        )

    def plan_checkpoint(self, checkpoint: Checkpoint, settled: Settled, base: Plan | None = None) -> Plan:
        plan, dialect, options = Plan(checkpoint, base), checkpoint.dialect, self.options
        plan.dropped = dict(checkpoint.dropped)
        base_facts = set(base.checkpoint.dialect.facts) if base and base.checkpoint.dialect else set()
        facts, named = None, None
        try:
            plan.tokenizer = self._tokenizer(plan, settled)
        except BadInput as error:
            plan.problems += error.problems
        try:
            if dialect:
                own = {key: value for key, value in settled.items() if key in dialect.table}
                facts = checkpoint.facts(own, plan.tokenizer.vocabulary if plan.tokenizer else None)
                configure_mapped(plan, facts, options, base_facts)
            else:
                configure_native(plan, options, self.inputs.config_folder, base_facts)
        except BadInput as error:
            plan.problems += [problem for problem in error.problems if problem not in plan.problems]
        if facts:
            named = naming.name_mapped(plan, facts)
            plan.choices, plan.values = facts.open, facts.values | plan.values
        elif plan.target:
            named = naming.name_native(plan)
        else:
            plan.unmatched_source = dict(checkpoint.tensors)
        if plan.target and named is not None:
            naming.place(plan, named, facts, options.dtype and getattr(torch, options.dtype))
            set_token_ids(plan, self._side_file("generation_config.json") or {}, bool(options.tokenizer))
            copied = {name: content for name in PROCESSOR_FILES if (content := self._side_file(name))}
            plan.side_files = dict(dialect.files(facts)) if dialect and facts else copied
        plan.values = plan.token_facts | plan.values
        if named is not None:
            naming.report_unmatched(plan)
        if base:
            _inherit(plan, base, base_facts)
        return plan

    def _side_file(self, name: str) -> dict[str, Any] | None:
        folder = first_with(self.inputs.side_folders, name)
        return folder.settings(folder.confined(name)) if folder else None


def _architecture(checkpoint: Checkpoint, facts: Facts | None) -> str:
    """As far as it can be told before the tokenizer is known. What is wrong with it is reported later."""
    try:
        if facts:
            return str(facts["architecture"])
    except BadInput:
        return ""
    named = (checkpoint.given.config or checkpoint.config or {}).get("architectures")
    return str(named[0]) if named and isinstance(named, list) else ""


def _inherit(plan: Plan, base: Plan, base_facts: set[str]) -> None:
    """The base's open points stay open, and where its config is used, its values keep their origins."""
    plan.choices |= base.choices
    for key, value in base.values.items():
        is_its = key in base_facts or base.config is plan.checkpoint.config
        if is_its and (key not in plan.values or plan.values[key].origin == "read"):
            plan.values[key] = value
