"""Whether a model predicts text, which needs no reference."""

import math
from dataclasses import dataclass

from porting.checks.probe import TELLING_TOKENS, Probe
from porting.findings import Check

TRAINED_PARAMETERS = 10_000_000
FLUENT_PARAMETERS = 100_000_000
FLUENT_PERPLEXITY = 30
"""On the whole sample, right models of that size have 10 to 13, and a wrong RoPE order gives 38 or more."""
LOOSE_PERPLEXITY = 300
WORSE_THAN_BASE = 4
DOUBTFULLY_WORSE = 1.5
WORSE_THAN_RECORDED = 1.5
LARGEST_PERPLEXITY = 1e9


def _perplexity(loss: float) -> float:
    if math.isnan(loss) or loss > math.log(LARGEST_PERPLEXITY):
        return LARGEST_PERPLEXITY
    return math.exp(loss)


@dataclass(frozen=True)
class TextScore:
    probe: Probe
    loss: float
    base_loss: float | None
    parameters: int
    limit: float = math.inf
    """For the perplexity, where no logits were compared."""

    @property
    def needs_more_text(self) -> bool:
        """A large model is scored on a few tokens, which can clear it but cannot condemn it."""
        if self.probe.scored_tokens >= TELLING_TOKENS or self.parameters <= TRAINED_PARAMETERS:
            return False
        is_worse = self.base_loss is not None and self.loss > self.base_loss + math.log(DOUBTFULLY_WORSE)
        return is_worse or self.fault() is not None

    def fault(self) -> str | None:
        perplexity = _perplexity(self.loss)
        base_is_trained = self.base_loss is not None and self.base_loss < self.probe.chance
        if base_is_trained and perplexity > WORSE_THAN_BASE * _perplexity(self.base_loss or 0):
            return "The overlay made the base many times worse: it is the wrong base, or the overlay was applied twice."
        if self.parameters <= TRAINED_PARAMETERS:
            return None
        if not self.loss < self.probe.chance:
            return "It is untrained, a delta without its base, wrongly configured, or has another model's tokenizer."
        if perplexity > self.limit:
            return (
                f"No logits were compared, so the text is the only guard, and its limit is {self.limit:,.0f}. "
                "A wrong layout or RoPE order looks like this; --reference would tell."
            )
        return None

    def check(self, allow_untrained: bool) -> Check:
        measures = {"perplexity": _perplexity(self.loss)}
        detail = f"perplexity {measures['perplexity']:,.1f} on {self.probe.scored_tokens} tokens"
        if self.base_loss is not None:
            measures["base_perplexity"] = _perplexity(self.base_loss)
            detail += f", {measures['base_perplexity']:,.1f} for the base"
        if not self.loss < self.probe.chance:
            detail += ", no better than chance"
            if self.parameters <= TRAINED_PARAMETERS:
                detail += ", which is accepted of so small a model"
        fault = self.fault()
        if fault is None or allow_untrained:
            return Check("text", "passed", detail, measures)
        advice = "If this is expected, give fitting text with --dataset, or pass --allow-untrained."
        return Check("text", "failed", f"{detail}. {fault} {advice}", measures)
