"""Join ranks, apply overlays and cast, under the source's own names."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from porting.checkpoint import Checkpoint
from porting.errors import BadInput, some
from porting.findings import TensorEntry
from porting.inputs import Inputs, open_inputs
from porting.jobs.common import SCANNED, ShardWriter, output_path, protected
from porting.jobs.source_check import SourceCheck
from porting.model_files import WEIGHTS
from porting.options import Options, PathLike
from porting.overlays.adapter import Adapter
from porting.overlays.delta import speaks_like
from porting.overlays.fit import Fit
from porting.processes import process_group
from porting.report import Report
from porting.rules.names import folded
from porting.storage import LocalFolder
from porting.tensors import LazyTensor, dtype_name, equal
from porting.writer.framed import FramedStaging
from porting.writer.frames import Frame
from porting.writer.numpy_files import paddle_frame
from porting.writer.output import Output
from porting.writer.staging import Staging
from porting.writer.torch_file import torch_frame
from porting.writer.trail import Trail

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
PADDLE_SUFFIX = ".pdparams"
OTHER_NAMES = "The overlay does not have the base's names. `port-model SOURCE OUTPUT` can map them; `merge` cannot."


class _SameNames:
    """`merge` keeps the source's names, so an overlay must have them."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.touched_ties: dict[str, str] = {}

    def for_delta(self, base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        if not speaks_like(base, delta):
            raise BadInput(OTHER_NAMES)
        return base, delta

    def for_adapter(self, base: Checkpoint, adapter: Adapter) -> tuple[Fit, Adapter]:
        if base.dialect or adapter.origin:
            raise BadInput(OTHER_NAMES)
        return self._fit(base, adapter), adapter

    def _fit(self, base: Checkpoint, adapter: Adapter) -> Fit:
        """A tied head is often not stored. An adapter that changes only it, or only the embedding, parts the two."""
        tables = [f"{module}.weight" for module in adapter.token_rows]
        outside_layers = [name for name in (*adapter.names(), *adapter.replacements, *tables) if folded(name) == name]
        if not (outside_layers or adapter.needs_model) and adapter.fits(base):
            return Fit(base)
        from porting.modeling.trained import Trained  # only transformers knows a class, and it is slow to import
        from porting.plan import Planner

        model = Planner(self._inputs, with_tokenizer=False).draft_of(base, {}).configuration.model
        if model is None:
            _refuse_possible_tie(base, adapter, outside_layers)
            return Fit(base)
        changed = set(map(model.disk_name, outside_layers))
        ties = {
            alias: owner for alias, owner in model.ties.items() if owner in base.tensors and {alias, owner} & changed
        }
        self.touched_ties |= ties
        aliases = {alias: base.tensors[owner] for alias, owner in ties.items()}
        return Fit(replace(base, tensors=aliases | base.tensors), Trained(model))


def _refuse_possible_tie(base: Checkpoint, adapter: Adapter, changed: list[str]) -> None:
    has_own_head = any("head" in name for name in base.tensors)
    if adapter.setting("target_parameters"):
        raise BadInput(
            f"{adapter.label} adapts parameters that only the model's config can place. Give it with --config."
        )
    if not has_own_head and any("embed" in name for name in changed):
        raise BadInput(
            f"{adapter.label} changes {some(changed, 2)}, and only the model's config tells whether its head is tied "
            "to that. Give it with --config."
        )


def _overlaid(inputs: Inputs) -> Checkpoint:
    if problems := inputs.problems + inputs.unknown_settings.problems:
        raise BadInput(*problems)
    checkpoint = inputs.base
    if inputs.options.exclude_frozen_parameters:
        frozen = dict.fromkeys(sorted(checkpoint.raw.frozen), "frozen")
        kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in frozen}
        checkpoint = replace(checkpoint, tensors=kept, dropped={**checkpoint.dropped, **frozen})
    if unsaved := [name for name in checkpoint.raw.unsaved if name not in checkpoint.dropped]:
        raise BadInput(f"{checkpoint.label}: it saved no values for {some(unsaved)}. If they are tied, use --drop.")
    translator = _SameNames(inputs)
    checkpoint = inputs.overlays.laid_over(checkpoint, translator)
    for alias, owner in translator.touched_ties.items():
        if not equal(checkpoint.tensors[alias], checkpoint.tensors[owner]):
            inputs.notes.append(f"The adapter parts {alias} from {owner}. Load these with tie_word_embeddings false.")
    return checkpoint


def _stored(checkpoint: Checkpoint, options: Options, report: Report) -> dict[str, LazyTensor]:
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        dtype = getattr(torch, options.dtype) if options.dtype else checkpoint.round_to.get(name, tensor.dtype)
        stored = tensor.cast(dtype) if tensor.dtype.is_floating_point else tensor
        tensors[options.prefix + name] = stored
        entry = TensorEntry(list(stored.shape), dtype_name(stored.dtype), checkpoint.origin_of(name))
        report.tensors[options.prefix + name] = entry
        report.parameters += stored.numel
        report.bytes += stored.nbytes
    if not tensors:
        raise BadInput(f"{checkpoint.label}: no tensor is left to write.")
    return tensors


def _weight_files(folder: Path) -> list[str]:
    """A config beside the weights is the user's, since `merge` writes none."""
    return [found[0] for found in LocalFolder(folder).files_like(WEIGHTS.pattern)]


def _frame(path: Path, tensors: dict[str, LazyTensor], nesting: dict[str, tuple[str, ...]]) -> Frame:
    """In a torch file, each tensor goes under its keys in nested dicts, and tied tensors share their data."""
    if path.suffix == PADDLE_SUFFIX:
        return paddle_frame(tensors)
    tree: dict[str, Any] = {}
    distinct: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        *outer, last = nesting.get(name, (name,))
        level = tree
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = distinct.setdefault(tensor.digest, tensor)
    return torch_frame(tree)


def merge(source: PathLike, output: PathLike, options: Options) -> Report:
    processes, inputs = process_group(options.launched), open_inputs(source, options, names_stay=True)
    checkpoint = _overlaid(inputs)
    if unknown := options.set.keys() - (checkpoint.dialect.table if checkpoint.dialect else {}):
        raise BadInput(f"--set {min(unknown)}: joining this source uses no such fact.")
    report = Report(inputs=inputs.described, dropped=dict(checkpoint.dropped), output=str(output))
    report.files = inputs.list_files({})
    report.ignored_settings = inputs.unknown_settings.set_aside
    report.notes = inputs.notes
    tensors = _stored(checkpoint, options, report)

    is_file = Path(output).suffix in (*TORCH_SUFFIXES, PADDLE_SUFFIX)
    place = Output(output_path(output), options.overwrite, _weight_files, is_file)
    staging = FramedStaging(place) if is_file else Staging(place)
    with ExitStack() as stack:
        if processes.rank == 0:
            stack.enter_context(staging.locked(protected(inputs)))
        source_check = stack.enter_context(SourceCheck.watching(inputs, tensors.values(), processes.rank == 0))
        if not isinstance(staging, FramedStaging):
            writer = ShardWriter(tensors, staging, inputs, processes)
            writer.write(source_check.audit, Trail())
            report.resumed_shards = len(writer.resumed)
        elif processes.rank == 0:
            frame = _frame(place.path, tensors, {} if options.prefix else checkpoint.raw.nesting)
            slots = [replace(slot, scan=options.verify) for slot in staging.lay_out({place.path.name: frame}).values()]
            report.resumed_shards = staging.fill(slots, inputs.threads, Trail(), partial(options.tell, "Writing"))
        if processes.rank == 0:
            source_result = source_check.result()
            if options.verify:
                report.checks = [*source_result, SCANNED]
            staging.publish()
    processes.part()
    return report
