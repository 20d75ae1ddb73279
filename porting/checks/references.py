"""What the user gives to compare with: recorded logits, or another transformers model."""

from dataclasses import dataclass

import numpy as np
import torch

from porting.checks.parity import Comparison, Verdict
from porting.checks.runs import Run
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, did_you_mean, reading, some
from porting.findings import Check
from porting.forward import Batch, Trace
from porting.storage import File

PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "decoder_input_ids", "token_type_ids")


@dataclass(frozen=True)
class OtherModel:
    run: Run

    def judge(self, ours: Run, probe: Batch | None, padded_vocabulary: int) -> Verdict:
        if probe is None:
            return Verdict(Check("reference", "failed", "no probe fits this kind of model; record a reference file"))
        return Comparison("reference", "the reference model", padded_vocabulary).of_runs(ours, self.run, probe)


def _arrays_in(file: File) -> dict[str, torch.Tensor]:
    with reading(file, "a reference file"):
        if file.bytes_at(0, 2) != b"PK":
            return {name: tensor.read() for name, tensor in read_safetensors(file)[0].items()}
        with np.load(file.stream(), allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}


def _as_input(name: str, value: torch.Tensor) -> torch.Tensor:
    if name in PER_TOKEN:
        return torch.atleast_2d(value.long())
    if value.is_floating_point() and not name.endswith("_sizes"):
        return value.float()
    return value if value.dtype == torch.bool else value.long()


def _precision_of(logits: torch.Tensor) -> torch.dtype:
    """Logits computed in 16 bits are often widened before they are saved."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(logits.to(dtype), logits):
            return dtype
    return torch.float32


@dataclass(frozen=True)
class RecordedLogits:
    label: str
    batch: Batch
    logits: torch.Tensor
    precision: torch.dtype

    @classmethod
    def read(cls, file: File) -> RecordedLogits:
        held = _arrays_in(file)
        if "logits" not in held or len(held) < 2:
            raise BadInput(
                f"{file}: it holds {some(held)}. It needs logits, and the model's inputs, such as input_ids."
            )
        logits = held.pop("logits")
        if not logits.is_floating_point() or not logits.numel():
            raise BadInput(f"{file}: its logits are empty or not floating-point. Save them as float32.")
        batch = {name: _as_input(name, value) for name, value in held.items()}
        if "input_ids" in held:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
            if held["input_ids"].ndim == 1:
                logits = logits[None]
        return cls(str(file), batch, logits.float(), _precision_of(logits))

    def require_taken_by(self, model_name: str, takes: set[str]) -> None:
        if strays := sorted(self.batch.keys() - takes - {"attention_mask"}):
            raise BadInput(
                f"{self.label}: it holds {some(strays)}, which {model_name} does not take."
                f"{did_you_mean(strays[0], takes)} Keep only logits and the model's inputs."
            )

    def _unpadded(self, logits: torch.Tensor) -> Trace:
        """Frameworks differ in what they compute at padding."""
        trace, mask = Trace(), self.batch.get("attention_mask")
        trace.logits = logits
        if mask is not None and not mask.all() and mask.shape == logits.shape[:-1]:
            trace.logits = logits[mask.bool()][None]
        return trace

    def judge(self, ours: Run, probe: Batch | None, padded_vocabulary: int) -> Verdict:
        trace = ours(self.batch)
        comparison = Comparison("reference", "the reference file", padded_vocabulary, self.precision)
        verdict = comparison.of_traces(self._unpadded(trace.logits), self._unpadded(self.logits))
        verdict.reached = trace.used
        return verdict
