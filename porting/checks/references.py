"""What the user gives to compare with: recorded logits, or another transformers model."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch

from porting.checks.arithmetic import Arithmetic, Inputs, Run, Trace
from porting.checks.parity import compare, compare_runs
from porting.checks.probe import Probe
from porting.checks.streamed import in_memory_names, run_model
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, reading, some
from porting.findings import Check
from porting.plan import Plan
from porting.storage import File
from porting.tensors import LazyTensor

IDS = ("input_ids", "attention_mask", "position_ids", "decoder_input_ids", "token_type_ids")
MODEL_INPUTS = (*IDS, "pixel_values", "image_sizes")


def exact_weights(plan: Plan) -> dict[str, LazyTensor]:
    assert plan.target
    return in_memory_names(plan.target, {name: planned.exact for name, planned in plan.tensors.items()})


def plan_runner(plan: Plan, arithmetic: Arithmetic, stage: str) -> Run:
    """The model that a plan describes, unrounded and unwritten."""
    target = plan.target
    assert target
    return lambda inputs: run_model(target, exact_weights(plan), inputs, arithmetic, stage)


@dataclass
class OtherModel:
    plan: Plan
    arithmetic: Arithmetic
    _traces: dict[bytes, Trace] = field(default_factory=dict)

    @property
    def weights(self) -> dict[str, LazyTensor]:
        return exact_weights(self.plan)

    def judge(self, ours: Run, probe: Probe | None) -> Check:
        if probe is None:
            return Check("reference", "failed", "there is no probe for this kind of model; record a reference file")
        theirs, key = plan_runner(self.plan, self.arithmetic, "Running the reference"), probe.key
        if key not in self._traces:
            self._traces[key] = theirs(probe.inputs)
        return compare_runs("reference", ours, theirs, probe.inputs, "the reference model", self._traces[key])


@dataclass(frozen=True)
class Recorded:
    inputs: Inputs
    logits: torch.Tensor
    precision: torch.dtype
    weights: dict[str, LazyTensor] = field(default_factory=dict)

    @classmethod
    def read(cls, file: File) -> Recorded:
        with reading(file, "a reference file"):
            if file.bytes_at(0, 2) == b"PK":
                with np.load(file.stream(), allow_pickle=False) as arrays:
                    held = {name: torch.from_numpy(arrays[name]) for name in arrays.files}
            else:
                held = {name: tensor.read() for name, tensor in read_safetensors(file)[0].items()}
        if held.keys() - set(MODEL_INPUTS) != {"logits"} or not {"input_ids", "pixel_values"} & held.keys():
            raise BadInput(f"{file}: it holds {some(held)}. It needs logits, and some of {some(MODEL_INPUTS, 9)}.")
        logits = held.pop("logits")
        if not logits.is_floating_point() or not logits.numel():
            raise BadInput(f"{file}: its logits are empty or not floating-point. Save them as float32.")
        inputs = {name: value.float() if name == "pixel_values" else value.long() for name, value in held.items()}
        if "input_ids" in inputs:
            logits = logits[None] if inputs["input_ids"].ndim == 1 else logits
            inputs |= {name: torch.atleast_2d(inputs[name]) for name in IDS if name in inputs}
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        # Logits computed in 16 bits are often widened before they are saved.
        fitting = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(logits.to(dtype), logits)]
        return cls(inputs, logits.float(), fitting[0] if fitting else torch.float32)

    def _unpadded(self, logits: torch.Tensor) -> Trace:
        """Frameworks differ in what they compute at padding."""
        trace, mask = Trace(), self.inputs.get("attention_mask")
        trace.logits = logits
        if mask is not None and not mask.all() and mask.shape == logits.shape[:-1]:
            trace.logits = logits[mask.bool()][None]
        return trace

    def judge(self, ours: Run, probe: Probe | None) -> Check:
        mine, theirs = self._unpadded(ours(self.inputs).logits), self._unpadded(self.logits)
        return compare("reference", mine, theirs, "the reference file", self.precision)
