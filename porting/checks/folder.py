"""Checking a folder against the plan that it should follow."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from porting.checks.evaluator import Evaluator
from porting.checks.machine import Task
from porting.checks.passes import Passes, Precedent
from porting.checks.runs import model_of
from porting.checks.same_config import same_computation
from porting.checks.stand_in import on_this_machine
from porting.checks.tokenizer import check_tokenizer
from porting.checks.trifle import check_trifle
from porting.errors import BadInput, MapError, PortError, cause_of, place_of, some
from porting.findings import Check
from porting.modeling.config import build_config
from porting.modeling.loading import load_without_weights
from porting.modeling.meta_model import FOR_TRAINING_ALONE, MetaModel
from porting.plan import Plan, Planner
from porting.rules.blame import CORE_AND_TORCH
from porting.rules.provenance import Basis
from porting.sources.base import Request
from porting.sources.plain import read_weights
from porting.storage import Folder, LocalFile
from porting.storage.pages import fetch_pages
from porting.tensors import LazyTensor, Stored

NOT_THE_MODELS_FAULT = (PortError, OSError, MemoryError)
Step = Callable[[], Check | list[Check] | None]


class FolderCheck:
    def __init__(
        self,
        planner: Planner,
        plan: Plan,
        evaluator: Evaluator,
        found: Plan | None = None,
        precedent: Precedent | None = None,
    ) -> None:
        """`found` describes a folder that we did not write. With a `precedent` it has no source, and is the `plan`."""
        self._planner = planner
        self._plan = plan
        self._evaluator = evaluator
        self._found = found
        self._precedent = precedent
        self._early: Passes | None = None

    def _passes(self, model: MetaModel, on_disk: Mapping[str, LazyTensor]) -> Passes:
        return Passes(model, on_disk, self._planner, self._plan, self._evaluator, self._precedent)

    def early_tasks(self, on_disk: Mapping[str, LazyTensor]) -> list[Task]:
        """Passes for a folder that cannot be loaded yet. They count only if it then loads as was foreseen here."""
        config = self._found.source_config if self._found else json.loads(json.dumps(self._plan.config))
        try:
            self._early = self._passes(model_of(self._found or self._plan, config), on_disk)
            return self._early.tasks()
        except NOT_THE_MODELS_FAULT:
            raise
        except Exception:  # the check that meets it again reports it
            return []

    def _was_foreseen(self, early: Passes, module: Any, on_disk: Mapping[str, LazyTensor]) -> bool:
        is_same_model = same_computation(
            early.model.module.config.to_dict(), module.config.to_dict(), self._plan.config
        )
        return is_same_model and _places(early.on_disk) == _places(on_disk)

    def loaded(self, folder: Folder) -> LoadedFolder:
        """The checks that need no weights. The early passes may still be under way."""
        plan = self._plan
        try:
            on_disk = tensors_in(folder)
        except BadInput as error:
            return LoadedFolder(Check("load", "failed", str(error)))
        _fetch_first_pages(on_disk)
        with on_this_machine(folder, self._found) as path:
            module, load_check = _load(path, plan, self._found)
            if module is None:
                return LoadedFolder(load_check)
            stops = plan.facts.get("eos_token_id")
            stops_are_given = stops is not None and stops.basis in (Basis.SET_OPTION, Basis.CONFIG_OPTION)
            tokenizer_check = check_tokenizer(path, plan.files.tokenizer, module, stops_are_given)
        if self._early and self._was_foreseen(self._early, module, on_disk):
            return LoadedFolder(load_check, self._early, tokenizer_check)
        return LoadedFolder(load_check, self._passes(MetaModel(module), on_disk), tokenizer_check)


@dataclass(frozen=True)
class LoadedFolder:
    load_check: Check
    passes: Passes | None = None
    tokenizer_check: Check | None = None

    def checks(self) -> list[Check]:
        if not (self.passes and self.tokenizer_check):
            return [self.load_check]
        return [self.load_check, *_run_all(self.passes), self.tokenizer_check]


def tensors_in(folder: Folder) -> Mapping[str, LazyTensor]:
    raw = read_weights(Request(folder, None, []))
    assert raw
    return raw.ranks[0].tensors


def _fetch_first_pages(tensors: Mapping[str, LazyTensor]) -> None:
    """Loading touches each tensor's first byte, for which the system would read half a megabyte around it."""
    starts: dict[PurePath, list[int]] = {}
    for tensor in tensors.values():
        if isinstance(tensor, Stored) and isinstance(tensor.file, LocalFile):
            starts.setdefault(tensor.file.path, []).append(tensor.offset)
    for path, offsets in starts.items():
        fetch_pages(path, [(offset, offset + 1) for offset in offsets])


def _places(tensors: Mapping[str, LazyTensor]) -> dict[str, object]:
    """Where each lies. A file's time differs while it is written."""
    return {
        name: (tensor.file.path, tensor.offset, tensor.shape, tensor.dtype)
        if isinstance(tensor, Stored)
        else tensor.digest
        for name, tensor in tensors.items()
    }


def _load(path: Path, plan: Plan, found: Plan | None) -> tuple[Any, Check]:
    """The module is None if the check failed."""
    architecture = (found or plan).architecture
    config = build_config(architecture.model_class.config_class, found.source_config) if found else None
    try:
        module, faults = load_without_weights(path, architecture, config)
    except Exception as error:  # a model's own code may raise anything
        return None, Check("load", "failed", f"{architecture.auto_class} cannot load it: {cause_of(error)}")
    if needed := [name for name in faults.pop("missing_keys", ()) if not FOR_TRAINING_ALONE.fullmatch(name)]:
        faults["missing_keys"] = needed
    if type(module).__name__ != architecture.name:
        faults["another class"] = [type(module).__name__]
    if faults:
        return None, Check("load", "failed", "; ".join(f"{kind}: {some(names)}" for kind, names in faults.items()))
    return module, Check("load", "passed", f"{architecture.auto_class} finds every tensor and no other")


def _run_all(passes: Passes) -> list[Check]:
    steps: dict[str, Step] = {
        "logits": passes.logits,
        "base logits": passes.base_logits,
        "deviation": lambda: check_trifle(passes.subject) if passes.source else None,
        "rounding": passes.rounding,
        "reference": passes.reference,
        "coverage": passes.coverage,
        "text": passes.text,
    }
    return run_steps(steps)


def run_steps(steps: Mapping[str, Step]) -> list[Check]:
    """A pass that raises would raise in every later check too, so those are left out."""
    checks: list[Check] = []
    for name, step in steps.items():
        try:
            result = step()
        except MapError as error:
            return [*checks, Check(name, "failed", str(error))]
        except NOT_THE_MODELS_FAULT:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {cause_of(error)} ({Path(place_of(error, outside=CORE_AND_TORCH)).name})"
            return [*checks, Check(name, "failed", f"a forward pass raised {cause}")]
        if result:
            checks += result if isinstance(result, list) else [result]
    return checks
