"""Compare two checkpoints of any formats, and write the delta between them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from porting import maps
from porting.checkpoint import Level
from porting.checks.choices import settle
from porting.checks.differences import difference, unequal_values
from porting.checks.evaluator import Evaluator
from porting.checks.folder import tensors_in
from porting.checks.plot import check_can_plot, plot_differences
from porting.errors import BadInput, shortened, some
from porting.findings import TensorEntry
from porting.inputs import Inputs, open_inputs
from porting.jobs.common import ShardWriter, output_path, protected
from porting.jobs.outputs import earlier_model, sparing_licences
from porting.jobs.port import side_files
from porting.jobs.source_check import SourceCheck
from porting.modeling.computation import different_settings
from porting.options import Options, PathLike
from porting.overlays.delta import added, has_new_tokens, subtracted
from porting.plan import Plan, Planner
from porting.processes import ProcessGroup
from porting.report import FILE_NAME, Report
from porting.storage import LocalFolder
from porting.tensors import LazyTensor, Workers, dtype_name, worker_pool
from porting.writer.output import Output, Protected
from porting.writer.staging import Staging
from porting.writer.trail import Trail

Tensors = Mapping[str, LazyTensor]


def _opened(source: PathLike, options: Options) -> Inputs:
    """The options serve both sides, so each takes only what it lacks."""
    facts = {key for dialect in maps.installed() for key in dialect.facts}
    own = replace(options, dtype=None, plot=None, config=None)
    inputs = open_inputs(source, own, of_others={*facts, *options.ignore_setting})
    if options.config and not _has_settings(inputs):
        return open_inputs(source, replace(own, config=options.config), of_others={*facts, *options.ignore_setting})
    return inputs


def _has_settings(inputs: Inputs) -> bool:
    base = inputs.base
    return bool(base.settings.config or (base.dialect and base.raw.settings))


def _planned(inputs: Inputs, with_tokenizer: bool) -> Plan:
    planner = Planner(inputs, with_tokenizer)
    if with_tokenizer or not planner.draft().open_choices:
        with Evaluator.open(inputs) as evaluator:
            return settle(planner, evaluator)
    return _planned(inputs, with_tokenizer=True)  # the text may settle a choice


def _plans(sides: list[Inputs], writes: bool) -> list[Plan] | None:
    """None where no config is known and the two have the same names anyway. One side's config serves both."""
    first, second = sides
    is_config_known = any(map(_has_settings, sides)) or first.options.set
    if not is_config_known and first.base.dialect is second.base.dialect and not writes:
        return None
    plans: dict[int, Plan] = {}
    for inputs in sorted(sides, key=_has_settings, reverse=True):
        if plans and not _has_settings(inputs):
            lent = inputs.base.settings.with_level(Level.CONFIG_OPTION, next(iter(plans.values())).config)
            inputs.base = replace(inputs.base, settings=lent)
        plans[id(inputs)] = _planned(inputs, with_tokenizer=writes and inputs is second)
    return [plans[id(inputs)] for inputs in sides]


def _tensors(plans: list[Plan]) -> list[Tensors]:
    """A head that both sides tie is no tensor of its own."""
    tied = plans[0].ties.keys() & plans[1].ties.keys()
    return [{name: p.stored for name, p in plan.with_aliases().items() if name not in tied} for plan in plans]


def _setting_notes(first: Plan, second: Plan) -> list[str]:
    if first.architecture.name != second.architecture.name:
        return [f"The first is a {first.architecture.name}, and the second a {second.architecture.name}."]
    different = different_settings((first.architecture, first.config), (second.architecture, second.config))
    return [
        f"{key} is {shortened(ours)} in the first, and {shortened(theirs)} in the second."
        for key, (ours, theirs) in different.items()
    ]


def _delta(first: Tensors, second: Tensors, dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    misfits = sorted(first.keys() ^ second.keys())
    for name in first.keys() & second.keys():
        if first[name].shape != second[name].shape and not has_new_tokens(name, first[name], second[name]):
            misfits.append(name)
    if misfits:
        raise BadInput(
            f"No delta leads from the first to the second: they differ in {some(sorted(misfits), 3)}, and only a "
            "vocabulary may grow. Give the base first. Without OUTPUT, `diff` lists the differences."
        )
    return {
        name: subtracted(name, first[name], tuned).cast(dtype or tuned.dtype)
        if tuned.dtype.is_floating_point
        else tuned
        for name, tuned in second.items()
    }


@dataclass
class _Comparison:
    first: Tensors
    second: Tensors
    options: Options
    threads: int

    def measure(self, report: Report, delta: Tensors) -> None:
        """`delta` is as it was written. Each tensor's three versions are read together, while they are cached."""
        names = list({**self.first, **self.second})
        done, total = 0, sum(tensor.nbytes for tensor in self.second.values())
        with worker_pool(self.threads) as pool:
            workers = Workers(pool, self.threads)
            for name in names:
                first, second = self.first.get(name), self.second.get(name)
                report.differences[name] = difference(name, first, second, workers)
                if first and second and name in delta:
                    back = (
                        added(name, first, delta[name]).cast(second.dtype) if second.dtype.is_floating_point else first
                    )
                    inexact = unequal_values(back, second, workers)
                    report.differences[name] = replace(report.differences[name], inexact_values=inexact)
                done += second.nbytes if second else 0
                self.options.tell("Comparing", done, total)


def _delta_note(report: Report, first: Plan, second: Plan) -> str:
    inexact = sum(entry.inexact_values for entry in report.differences.values())
    note = f"{inexact:,} of {report.parameters:,} values would not come back exactly."
    if inexact and report.dtype != "float32":
        note += " A delta written with --dtype float32 loses fewer."
    flag = "" if first.dtype == second.dtype else f" --dtype {dtype_name(second.dtype)}"
    return f"{note} Apply it with: port-model FIRST TUNED --delta OUTPUT{flag}"


def _describe_delta(report: Report, delta: Tensors, dtype: torch.dtype) -> None:
    report.dtype = dtype_name(dtype)
    for name, tensor in delta.items():
        report.tensors[name] = TensorEntry(list(tensor.shape), dtype_name(tensor.dtype), "the second less the first")
        report.parameters += tensor.numel
        report.bytes += tensor.nbytes


def diff(first: PathLike, second: PathLike, output: PathLike | None, options: Options) -> Report:
    if options.plot:
        check_can_plot(options.plot)
    if output is None and (options.dtype or options.overwrite):
        raise BadInput("--dtype and --overwrite are for the delta. Name an OUTPUT for it.")
    sides = [_opened(source, options) for source in (first, second)]
    plans, report = _plans(sides, writes=output is not None), Report()
    report.inputs = [replace(inputs.described[0], role=role) for role, inputs in zip(("first", "second"), sides)]
    report.notes = _setting_notes(*plans) if plans else ["No config is known, so they have their own names here."]
    ours, theirs = _tensors(plans) if plans else [inputs.base.tensors for inputs in sides]
    comparison = _Comparison(ours, theirs, options, max(inputs.threads for inputs in sides))
    with ExitStack() as stack:
        checks = [
            stack.enter_context(SourceCheck.watching(*pair)) for pair in zip(sides, (ours.values(), theirs.values()))
        ]
        staging = None
        if output is not None and plans:
            dtype = getattr(torch, options.dtype) if options.dtype else None
            delta = _delta(ours, theirs, dtype)
            _describe_delta(report, delta, dtype or plans[1].dtype)
            read = [protected(inputs) for inputs in sides]
            staging = Staging(Output(output_path(output), options.overwrite, earlier_model))
            stack.enter_context(
                staging.locked(Protected([*read[0].given, *read[1].given], [*read[0].files, *read[1].files]))
            )
            writer = ShardWriter(delta, staging, sides[1], ProcessGroup())
            writer.write(checks[1].audit, Trail())
            report.resumed_shards = len(writer.resumed)
        comparison.measure(report, tensors_in(LocalFolder(staging.folder)) if staging else {})
        report.checks = [result for check in checks for result in check.result()]
        if staging and plans:
            report.notes.append(_delta_note(report, *plans))
            staging.add_files(sparing_licences(plans[1].files.carried, staging.output.path) | side_files(plans[1]))
            report.digests = staging.digests()
            staging.add_files({FILE_NAME: report.publishable().to_json(stored=True)})
            staging.publish()
            report.output = str(output)
    if options.plot:
        plot_differences(report.differences, options.plot)
    return report
