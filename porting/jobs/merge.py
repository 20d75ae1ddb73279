"""Join ranks, apply overlays and cast, under the source's own names. transformers is not even imported."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from porting.checkpoint import Checkpoint
from porting.errors import BadInput, some
from porting.inputs import Inputs, open_inputs
from porting.jobs.common import SCANNED, checksums_beside, write_weights
from porting.options import Options, PathLike
from porting.overlays.delta import apply_delta
from porting.overlays.lora import apply_adapter
from porting.report import Report, Tensor
from porting.tensors import dtype_name
from porting.writer.staging import Staging
from porting.writer.team import Team, team_for
from porting.writer.torch_file import write_torch

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _overlaid(inputs: Inputs) -> Checkpoint:
    checkpoint = inputs.base
    if inputs.options.exclude_frozen_parameters:
        kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.saved.frozen}
        checkpoint = replace(
            checkpoint,
            tensors=kept,
            dropped=checkpoint.dropped | dict.fromkeys(checkpoint.tensors.keys() - kept, "frozen"),
        )
    elif hollow := [name for name in checkpoint.saved.hollow if name not in checkpoint.dropped]:
        raise BadInput(
            f"{checkpoint.label}: it saved no values for {some(hollow)}. If they are tied or known, use --drop."
        )
    if delta := inputs.delta:
        if checkpoint.dialect is not delta.dialect and not (delta.dialect and delta.dialect.overlay_adds):
            raise BadInput(
                "The base and the delta use different names. `port-model SOURCE OUTPUT --delta` can join those."
            )
        checkpoint = apply_delta(checkpoint, delta)
    for adapter in inputs.adapters:
        if (
            EMBEDDING in checkpoint.tensors
            and HEAD not in checkpoint.tensors
            and {EMBEDDING, HEAD} & {*adapter.names(), *adapter.replacements}
        ):
            checkpoint = replace(
                checkpoint, tensors=checkpoint.tensors | {HEAD: checkpoint.tensors[EMBEDDING]}
            )  # they part
        checkpoint = apply_adapter(checkpoint, adapter)
    return checkpoint


def merge(source: PathLike, output: PathLike, options: Options) -> Report:
    team = team_for(options.launched)
    inputs = open_inputs(source, options, names_stay=True)
    checkpoint = _overlaid(inputs)
    known = checkpoint.dialect.table if checkpoint.dialect else {}
    if unknown := [key for key in options.set if key not in known]:
        raise BadInput(f"--set {unknown[0]}: joining this source uses no such fact.")
    tensors, report = {}, Report(inputs=inputs.described, dropped=checkpoint.dropped, output=str(output))
    for name, tensor in checkpoint.tensors.items():
        dtype = getattr(torch, options.dtype) if options.dtype else checkpoint.round_to.get(name, tensor.dtype)
        *outer, last = checkpoint.saved.nesting.get(name, (name,))
        stored = tensor.cast(dtype) if tensor.dtype.is_floating_point else tensor
        tensors[options.prefix + name] = ((options.prefix + name,) if options.prefix else (*outer, last), stored)
        origin = f"{name} {checkpoint.changed_by.get(name, '')}".strip()
        report.tensors[options.prefix + name] = Tensor(list(stored.shape), dtype_name(stored.dtype), origin)
        report.parameters, report.bytes = report.parameters + stored.numel, report.bytes + stored.nbytes
    if not tensors:
        raise BadInput(f"{checkpoint.label}: no tensor is left to write.")

    staging = Staging(output, options.overwrite, is_file=Path(output).suffix in TORCH_SUFFIXES)
    with ExitStack() as stack:
        if team.rank == 0:
            stack.enter_context(staging.locked(inputs.paths))
            checksums = stack.enter_context(checksums_beside(inputs))
        if not staging.is_file:
            report.resumed_shards = write_weights({name: t for name, (_, t) in tensors.items()}, staging, options, team)
        elif team.rank == 0:
            staging.prepare([], options.verify, report.bytes)
            Team().work(
                lambda advance: write_torch(
                    staging.folder / staging.output.name, dict(tensors.values()), options.verify, advance
                ),
                lambda done: options.tell("Writing", done, report.bytes),
            )
        if team.rank == 0:
            report.checks = [*checksums(), *[SCANNED] * options.verify]
            staging.publish()
    team.part()
    return report
