"""The reference that needs nothing supplied: the source checkpoint, run in its own conventions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from porting.checkpoint import without_wrappers
from porting.checks.arithmetic import Arithmetic, Inputs, Run, Trace
from porting.checks.conventions import BY_DIALECT
from porting.checks.decoder import Decoder
from porting.checks.llava import Llava
from porting.checks.probe import Probe
from porting.checks.streamed import in_memory_names, run_model
from porting.plan import Plan
from porting.rules import Choice

STAGE = "Running the source"


@dataclass(frozen=True)
class SourceSide:
    about: str
    blind_to: str
    run: Run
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
        trace = Trace(has_experts=any("experts" in name for name in tensors))
        trace.logits = decoder.forward(ids, positions, trace)[None].cpu()
        return trace

    return SourceSide(
        f"a forward pass in the source's own layout{adapted}",
        "a wrong join of ranks, a wrong value given or recorded, and experts that the probe does not reach",
        run,
        decoder=decoder,
    )
