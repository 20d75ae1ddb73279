"""Checking a folder against the plan that it should follow."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from porting.checks.evaluator import Evaluator
from porting.checks.passes import Passes, Precedent
from porting.checks.stand_in import on_this_machine
from porting.checks.tokenizer import check_tokenizer
from porting.errors import MapError, PortError, cause_of, place_of, some
from porting.findings import Check
from porting.modeling.config import build_config
from porting.modeling.loading import load_without_weights
from porting.modeling.meta_model import MetaModel
from porting.plan import Plan, Planner
from porting.rules.blame import CORE_AND_TORCH
from porting.rules.provenance import Basis
from porting.sources.base import Request
from porting.sources.plain import read_weights
from porting.storage import Folder

NOT_THE_MODELS_FAULT = (PortError, OSError, MemoryError)


def check_folder(
    folder: Folder,
    planner: Planner,
    plan: Plan,
    evaluator: Evaluator,
    found: Plan | None = None,
    precedent: Precedent | None = None,
) -> list[Check]:
    """`found` describes a folder that we did not just write. With a `precedent` it has no source, and is the `plan`."""
    evaluator.options.tell("Loading the result")
    with on_this_machine(folder, found) as path:
        module, load_check = _load(path, plan, found)
        if module is None:
            return [load_check]
        stops = plan.facts.get("eos_token_id")
        stops_are_given = stops is not None and stops.basis in (Basis.SET_OPTION, Basis.CONFIG_OPTION)
        tokenizer_check = check_tokenizer(path, plan.files.tokenizer, module, stops_are_given)
    raw = read_weights(Request(folder, None, []))
    assert raw
    passes = Passes(MetaModel(module), raw.ranks[0].tensors, planner, plan, evaluator, precedent)
    return [load_check, *_run_all(passes), tokenizer_check]


def _load(path: Path, plan: Plan, found: Plan | None) -> tuple[Any, Check]:
    """The module is None if the check failed."""
    architecture = (found or plan).architecture
    config = build_config(architecture.model_class.config_class, found.source_config) if found else None
    try:
        module, faults = load_without_weights(path, architecture, config)
    except Exception as error:  # a model's own code may raise anything
        return None, Check("load", "failed", f"{architecture.auto_class} cannot load it: {cause_of(error)}")
    if type(module).__name__ != architecture.name:
        faults["another class"] = [type(module).__name__]
    if faults:
        return None, Check("load", "failed", "; ".join(f"{kind}: {some(names)}" for kind, names in faults.items()))
    return module, Check("load", "passed", f"{architecture.auto_class} finds every tensor and no other")


def _run_all(passes: Passes) -> list[Check]:
    """A pass that raises would raise in every later check too, so those are left out."""
    steps: dict[str, Callable[[], Check | list[Check] | None]] = {
        "logits": passes.logits,
        "base logits": passes.base_logits,
        "rounding": passes.rounding,
        "reference": passes.reference,
        "coverage": passes.coverage,
        "text": passes.text,
    }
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
