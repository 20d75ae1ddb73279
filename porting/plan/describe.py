"""A plan or a draft, as a report."""

from collections.abc import Mapping

from porting.checkpoint import Checkpoint
from porting.findings import TensorEntry
from porting.modeling.classes import Architecture
from porting.plan.draft import Draft
from porting.plan.plan import Plan, Planned, usual_dtype
from porting.report import Report
from porting.tensors import dtype_name


def _describe_tensors(report: Report, tensors: Mapping[str, Planned]) -> None:
    for name, planned in tensors.items():
        report.tensors[name] = TensorEntry(list(planned.exact.shape), dtype_name(planned.dtype), planned.origin)
        report.parameters += planned.exact.numel
        report.bytes += planned.nbytes


def _map_name(checkpoints: list[Checkpoint]) -> str | None:
    return next((checkpoint.dialect.name for checkpoint in checkpoints if checkpoint.dialect), None)


def _common(either: Plan | Draft, architecture: Architecture | None, tensors: Mapping[str, Planned]) -> Report:
    report = Report(notes=list(either.notes), ignored_settings=dict(either.ignored_settings))
    report.map = _map_name([either.checkpoint, *(base.checkpoint for base in either.bases)])
    if architecture:
        report.architecture = architecture.name
        report.auto_class = architecture.auto_class
        report.needs_remote_code = bool(architecture.code)
    _describe_tensors(report, tensors)
    if tensors:
        report.dtype = dtype_name(usual_dtype(tensors.values()))
    values = {key: fact.for_report() for key, fact in either.facts.items()}
    report.config = Report(config=values).publishable().config
    return report


def describe_plan(plan: Plan) -> Report:
    report = _common(plan, plan.architecture, plan.tensors)
    report.dropped = dict(plan.dropped)
    return report


def describe_draft(draft: Draft) -> Report:
    placement = draft.placement
    report = _common(draft, draft.configuration.architecture, placement.tensors)
    report.dropped = dict(placement.dropped)
    report.problems = list(draft.problems)
    for key, choice in draft.open_choices.items():
        report.open[key] = f"one of {choice.candidates}: {choice.about}"
    for alias, owner in placement.doubtful_ties.items():
        report.open[alias] = f"left out if it equals {owner}"
    report.unmatched_source = {name: list(tensor.shape) for name, tensor in placement.unused.items()}
    report.unmatched_target = {name: list(tensor.shape) for name, tensor in placement.unfilled.items()}
    return report
