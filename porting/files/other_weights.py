"""Weight files that lie with a checkpoint and are not part of it. Each may be the model that the user wants."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePath

from porting.checkpoint import Checkpoint
from porting.containers import read_file
from porting.errors import BadInput, some
from porting.files.kinds import STEP_FOLDER, may_hold_weights
from porting.files.likeness import Likeness, likeness
from porting.sources import read_source
from porting.sources.base import NUMBER, RawCheckpoint, Request, Tensors
from porting.sources.state import weights_in
from porting.storage import Folder

OF_A_MODEL = re.compile(r"weight|bias|embed|lora")
WHOLE_MODEL = re.compile(r"(model|pytorch_model|consolidated)([-.][\w.-]+|_fsdp)?\.(safetensors|bin|pth)")
PEFT_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")


@dataclass
class Verdicts:
    left_behind: dict[PurePath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    tensor_names: list[str] = field(default_factory=list)


def _weights_in(folder: Folder, name: str) -> Tensors:
    """Nothing for a file of data, of pickled arguments, or one that was never downloaded."""
    try:
        file = folder.unrecorded().file(name)
        tensors = weights_in(read_file(file), file.path).tensors
    except BadInput, ValueError:
        return {}
    return tensors if any(map(OF_A_MODEL.search, tensors)) else {}


def _written(raw: RawCheckpoint) -> float:
    return max(file.modified for file in raw.files)


@dataclass
class _Judge:
    checkpoint: Checkpoint
    used: Collection[PurePath]
    drop: Sequence[str]
    is_adapter: bool
    step_is_chosen: bool
    reads_values: bool
    verdicts: Verdicts = field(default_factory=Verdicts)

    def is_dropped(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.drop)

    def _reason_by_name(self, folder: Folder, name: str) -> str | None:
        raw, dialect = self.checkpoint.raw, self.checkpoint.dialect
        if self.is_dropped(name):
            return "--drop"
        if name in raw.other_files:
            return raw.other_files[name]
        if dialect and name in dialect.leaves_behind:
            return dialect.leaves_behind[name]
        if self.step_is_chosen and folder is not raw.chain[0]:
            return "not of the step that --tag chose"
        if WHOLE_MODEL.fullmatch(name) and self.is_adapter:
            return "a whole model, where --lora takes the adapter"
        if WHOLE_MODEL.fullmatch(name) and folder.is_release:
            return "the same release in another format, as repos often hold it"
        return None

    def judge_folder(self, folder: Folder) -> None:
        groups: dict[str, list[str]] = {}
        for found in folder.files_like(".*"):
            name, path = found[0], folder.path / found[0]
            if path in self.used or not may_hold_weights(name):
                continue
            if reason := self._reason_by_name(folder, name):
                self.verdicts.left_behind[path] = reason
            else:
                groups.setdefault(NUMBER.sub("*", name), []).append(name)  # shards and ranks go together
        for glob, names in groups.items():
            self._judge_group(folder, names, glob if len(names) > 1 else names[0])

    def _judge_group(self, folder: Folder, names: list[str], glob: str) -> None:
        if self._is_stray_adapter(names[0]):
            self.verdicts.problems.append(
                f"{folder}: the adapter {names[0]} lies beside the model, which may or may not have it merged in. "
                f"Apply it with --lora {folder}, or leave it behind with --drop {names[0]}."
            )
        elif reason := self._reason_by_content(folder, names):
            self.verdicts.left_behind |= {folder.path / name: reason for name in names}
        elif folder is not (step := self.checkpoint.raw.chain[0]):
            self.verdicts.problems.append(
                f"{folder}: {some(names, 3)} is no older than the step {step.name}, and holds other weights. "
                f"Port the step with --tag {step.name}, or give that file as the source."
            )
        else:
            own = some((file.name for file in self.checkpoint.raw.files), 2)
            self.verdicts.problems.append(
                f"{folder}: besides {own}, it holds other weights in {some(names, 3)}. If those are the model, give "
                f"their file as the source. To leave them behind, pass --drop '{glob}'."
            )

    def _is_stray_adapter(self, name: str) -> bool:
        has_adapter = any(".lora_" in tensor for tensor in self.checkpoint.tensors)
        return bool(PEFT_ADAPTER.fullmatch(name)) and not has_adapter

    def _reason_by_content(self, folder: Folder, names: list[str]) -> str | None:
        held = [tensors for name in names if (tensors := _weights_in(folder, name))]
        self.verdicts.tensor_names += [tensor for tensors in held for tensor in tensors]
        if not held:
            return "it holds no weights that can be read"
        if all(self.is_dropped(tensor) for tensors in held for tensor in tensors):
            return "--drop"
        if not self.reads_values:
            return "other weights, which stop the run unless they are a copy of the model"
        found = {likeness(self.checkpoint.tensors, tensors) for tensors in held}
        if Likeness.SAME in found and Likeness.DIFFERENT not in found:
            return "a copy of the model, by a sample of each tensor"
        raw = self.checkpoint.raw
        is_above_step = folder is not raw.chain[0] and not folder.is_release
        if is_above_step and all(file.modified < _written(raw) for file in folder.unrecorded().files(names)):
            return "weights from before the step that the run marks as its latest"
        return None

    def _last_step(self, folder: Folder) -> tuple[re.Match[str], RawCheckpoint] | None:
        for step in sorted(folder.folders_like(STEP_FOLDER), key=lambda step: -int(step[1])):
            try:
                return step, read_source(Request(folder.unrecorded() / step[0], None, []))
            except BadInput:
                continue  # unfinished
        return None

    def judge_later_steps(self) -> None:
        """The weights at the top of a run may be the export of an earlier run, which was then resumed."""
        raw = self.checkpoint.raw
        folder = raw.chain[0]
        if not folder.folders_like(STEP_FOLDER):
            return
        exported = None
        if "trainer_state.json" in folder:
            exported = folder.settings("trainer_state.json").get("global_step")
        if (folder.is_release and not isinstance(exported, int)) or not (last := self._last_step(folder)):
            return
        step, later = last
        is_older = exported < int(step[1]) if isinstance(exported, int) else _written(raw) < _written(later)
        if not is_older or any(file.path in self.used for file in later.files):
            return
        if not self.reads_values or likeness(self.checkpoint.tensors, later.ranks[0].tensors) is Likeness.SAME:
            return
        self.verdicts.problems.append(
            f"{folder}: {raw.files[0].name} is older than the run's last step, {step[0]}, and differs from it. "
            f"Port that step with --tag {step[0]}, or give the file itself as the source."
        )


def judge_other_weights(
    checkpoint: Checkpoint,
    used: Collection[PurePath],
    drop: Sequence[str],
    *,
    is_adapter: bool,
    step_is_chosen: bool,
    reads_values: bool,
) -> Verdicts:
    """Looks in the checkpoint's own folder, and in those of its run above it."""
    judge = _Judge(checkpoint, used, drop, is_adapter, step_is_chosen, reads_values)
    for folder in checkpoint.raw.chain:
        judge.judge_folder(folder)
    if len(checkpoint.raw.chain) == 1:
        judge.judge_later_steps()
    return judge.verdicts
