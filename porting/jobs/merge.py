"""Join ranks, apply overlays and cast, under the source's own names. transformers is not even imported."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from porting.checkpoint import Checkpoint
from porting.errors import BadInput, some
from porting.inputs import Inputs, open_inputs
from porting.jobs.common import SCANNED, write_weights
from porting.jobs.source_check import SourceCheck
from porting.options import Options, PathLike
from porting.overlays.delta import apply_delta, speaks_like
from porting.overlays.lora import apply_adapter
from porting.report import Report, Tensor
from porting.tensors import LazyTensor, dtype_name
from porting.writer.staging import Staging
from porting.writer.team import Team, team_for
from porting.writer.torch_file import write_torch

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
OTHER_NAMES = "The overlay does not have the base's names. `port-model SOURCE OUTPUT` can map them; `merge` cannot."


def _overlaid(inputs: Inputs) -> Checkpoint:
    checkpoint = inputs.base
    if inputs.options.exclude_frozen_parameters:
        frozen = dict.fromkeys(sorted(checkpoint.saved.frozen), "frozen")
        kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in frozen}
        checkpoint = replace(checkpoint, tensors=kept, dropped=checkpoint.dropped | frozen)
    if hollow := [name for name in checkpoint.saved.hollow if name not in checkpoint.dropped]:
        raise BadInput(f"{checkpoint.label}: it saved no values for {some(hollow)}. If they are tied, use --drop.")
    if inputs.delta:
        if not speaks_like(checkpoint, inputs.delta):
            raise BadInput(OTHER_NAMES)
        checkpoint = apply_delta(checkpoint, inputs.delta)
    for adapter in inputs.adapters:
        if checkpoint.dialect and not adapter.fits(checkpoint):
            raise BadInput(OTHER_NAMES)
        checkpoint = apply_adapter(checkpoint, adapter)
    return checkpoint


def _stored(checkpoint: Checkpoint, options: Options, report: Report) -> dict[str, LazyTensor]:
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        dtype = getattr(torch, options.dtype) if options.dtype else checkpoint.round_to.get(name, tensor.dtype)
        stored = tensors[options.prefix + name] = tensor.cast(dtype) if tensor.dtype.is_floating_point else tensor
        origin = checkpoint.origin_of(name)
        report.tensors[options.prefix + name] = Tensor(list(stored.shape), dtype_name(stored.dtype), origin)
        report.parameters, report.bytes = report.parameters + stored.numel, report.bytes + stored.nbytes
    if not tensors:
        raise BadInput(f"{checkpoint.label}: no tensor is left to write.")
    return tensors


def merge(source: PathLike, output: PathLike, options: Options) -> Report:
    team, inputs = team_for(options.launched), open_inputs(source, options, names_stay=True)
    checkpoint = _overlaid(inputs)
    if unknown := options.set.keys() - (checkpoint.dialect.table if checkpoint.dialect else {}):
        raise BadInput(f"--set {min(unknown)}: joining this source uses no such fact.")
    report = Report(inputs=inputs.described, dropped=checkpoint.dropped, output=str(output))
    tensors = _stored(checkpoint, options, report)

    staging = Staging(output, options.overwrite, is_file=Path(output).suffix in TORCH_SUFFIXES)
    with ExitStack() as stack:
        if team.rank == 0:
            stack.enter_context(staging.locked(inputs.paths))
        source_check = stack.enter_context(SourceCheck.watching(inputs, tensors.values(), team.rank == 0))
        if not staging.is_file:
            report.resumed_shards = write_weights(tensors, staging, options, team, source_check.audit)
        elif team.rank == 0:
            nesting = {} if options.prefix else checkpoint.saved.nesting
            nested = {nesting.get(name, (name,)): tensor for name, tensor in tensors.items()}
            staging.prepare([], options.verify, report.bytes)
            write = partial(write_torch, staging.folder / staging.output.name, nested, options.verify)
            Team().work(write, lambda done: options.tell("Writing", done, report.bytes))
        if team.rank == 0:
            source_result = source_check.result()
            if options.verify:
                report.checks = [source_result, SCANNED]
            staging.publish()
    team.part()
    return report
