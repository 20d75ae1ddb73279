"""What a model is compared with: its own source, recorded logits, or another transformers model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from porting.checkpoint import without_wrappers
from porting.checks.arithmetic import Arithmetic, Trace
from porting.checks.conventions import BY_DIALECT
from porting.checks.decoder import Decoder
from porting.checks.llava import Llava
from porting.checks.probe import Probe
from porting.checks.streamed import in_memory_names, run_model
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, reading, some
from porting.plan import Plan
from porting.rules import Choice
from porting.tensors import File

Inputs = Mapping[str, torch.Tensor]
MODEL_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "pixel_values",
    "image_sizes",
    "decoder_input_ids",
    "token_type_ids",
)
STAGE = "Running the source"


@dataclass(frozen=True)
class SourceSide:
    about: str
    blind_to: str
    run: Callable[[Inputs], Trace]
    fit: Callable[[Probe], Probe] = lambda probe: probe
    decoder: Decoder | None = None


def source_side(plan: Plan, arithmetic: Arithmetic) -> SourceSide | None:
    """None for a map of the user's own, of which we have no second account."""
    checkpoint, target, dialect = plan.checkpoint, plan.target, plan.checkpoint.dialect
    assert target
    adapted = ", adapter unmerged" * any("LoRA" in how for how in checkpoint.changed_by.values())
    if dialect is None:
        weights = in_memory_names(target, plan.unprefixed)
        return SourceSide(
            f"transformers' modules on the source's tensors{adapted}",
            "a wrong join of ranks, a config that was not the run's, a wrong base, and parts that text does not reach",
            lambda inputs: run_model(target, weights, inputs, arithmetic, STAGE),
        )
    if dialect.name == "llava":
        llava, limit = Llava(plan, arithmetic), plan.config["text_config"]["max_position_embeddings"]
        return SourceSide(
            f"LLaVA's parts run one by one{adapted}",
            "a wrong base or tower, and how images are resized",
            lambda inputs: llava.run(inputs, STAGE),
            lambda probe: probe.with_image(*llava.image_inputs(), llava.image_token, limit),
        )
    if dialect.name not in BY_DIALECT:
        return None
    # Only what the user gave and the points that the files leave open are taken from the plan.
    settled = {key for key, entry in dialect.table.items() if key in dialect.facts or isinstance(entry, Choice)}
    given = {key: value.value for key, value in plan.values.items() if key in settled}
    given |= {key: value.value for key, value in checkpoint.stated().items()}
    tensors = {without_wrappers(name): tensor for name, tensor in checkpoint.tensors.items()}
    decoder = BY_DIALECT[dialect.name](tensors, checkpoint.settings_for(dialect) or {}, given, arithmetic)

    def run(inputs: Inputs) -> Trace:
        arithmetic.begin(STAGE, sum(tensor.nbytes for tensor in tensors.values()))
        ids, positions = (inputs[key][0].to(arithmetic.device) for key in ("input_ids", "position_ids"))
        trace = Trace()
        trace.logits = decoder.forward(ids, positions, trace)[None].cpu()
        return trace

    return SourceSide(
        f"a forward pass in the source's own layout{adapted}",
        "a wrong join of ranks, a wrong value given or recorded, and experts that the probe does not reach",
        run,
        decoder=decoder,
    )


@dataclass(frozen=True)
class Recorded:
    inputs: dict[str, torch.Tensor]
    logits: torch.Tensor
    precision: torch.dtype

    @classmethod
    def read(cls, file: File) -> Recorded:
        with reading(file.path, "a reference file"):
            if file.bytes_at(0, 2) == b"PK":
                with np.load(file.path, allow_pickle=False) as arrays:
                    held = {name: torch.from_numpy(arrays[name]) for name in arrays.files}
            else:
                held = {name: tensor.read() for name, tensor in read_safetensors(file)[0].items()}
        unknown = held.keys() - {"logits", *MODEL_INPUTS}
        if unknown or "logits" not in held or not {"input_ids", "pixel_values"} & held.keys():
            raise BadInput(
                f"{file.path}: it holds {some(held)}. A reference holds logits and some of {some(MODEL_INPUTS, 9)}."
            )
        logits = held.pop("logits")
        if not logits.is_floating_point() or not logits.numel():
            raise BadInput(f"{file.path}: its logits are empty or not floating-point. Save them as float32.")
        if "input_ids" in held and held["input_ids"].ndim == 1:
            logits, held = (
                logits[None],
                {name: value[None] if value.ndim == 1 else value for name, value in held.items()},
            )
        inputs = {name: value.float() if name == "pixel_values" else value.long() for name, value in held.items()}
        if "input_ids" in inputs:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        # Logits computed in 16 bits are often widened before they are saved.
        narrow = (
            dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(logits.to(dtype).to(logits.dtype), logits)
        )
        return cls(inputs, logits.float(), next(narrow, torch.float32))

    def unpadded(self, logits: torch.Tensor) -> Trace:
        """Frameworks differ in what they compute at padding."""
        trace, mask = Trace(), self.inputs.get("attention_mask")
        padded = mask is not None and not mask.all() and mask.shape == logits.shape[:-1]
        trace.logits = logits[mask.bool()][None] if padded and mask is not None else logits
        return trace
