"""Whether a model predicts text, which needs no reference."""

import math

import torch

from porting.checks.arithmetic import Run
from porting.checks.probe import Probe
from porting.findings import Check

TRAINED_PARAMETERS = 10_000_000
CHEAP_PARAMETERS = 400_000_000
WORSE_THAN_BASE = 4
PROMPT_TOKENS, NEW_TOKENS = 10, 6


def _perplexity(loss: float) -> float:
    return 1e9 if math.isnan(loss) or loss > math.log(1e9) else math.exp(loss)


def check_text(probe: Probe, loss: float, base_loss: float | None, parameters: int, allow_untrained: bool) -> Check:
    perplexity = _perplexity(loss)
    check = Check("text", "passed", f"perplexity {perplexity:,.1f} on {probe.near} tokens", {"perplexity": perplexity})
    fault = ""
    if base_loss is not None:
        base = check.measures["base_perplexity"] = _perplexity(base_loss)
        check.detail += f", {base:,.1f} for the base"
        if base_loss < probe.chance and perplexity > WORSE_THAN_BASE * base:
            fault = (
                "The overlay made the base many times worse: it is the wrong base, or the overlay was applied twice."
            )
    if not fault and not loss < probe.chance:
        check.detail += ", no better than chance"
        if parameters > TRAINED_PARAMETERS:
            fault = "It is untrained, a delta without its base, wrongly configured, or has another model's tokenizer."
        else:
            check.detail += ", which is accepted of so small a model"
    if fault and not allow_untrained:
        check.status = "failed"
        check.detail += f". {fault} If this is expected, give fitting text with --dataset, or pass --allow-untrained."
    return check


def continuation(probe: Probe, run: Run) -> list[list[int]]:
    ids = probe.inputs["input_ids"][:, : min(PROMPT_TOKENS, probe.near)]
    for _ in range(NEW_TOKENS):
        ids = torch.cat([ids, run({"input_ids": ids}).logits[:, -1].argmax(-1, keepdim=True)], 1)
    return [ids[0, :-NEW_TOKENS].tolist(), ids[0, -NEW_TOKENS:].tolist()]
