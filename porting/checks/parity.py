"""Judging two forward passes against each other."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from porting.checks.diagnosis import diagnosis, errors_by_layer
from porting.checks.runs import Run
from porting.errors import counted
from porting.findings import Check
from porting.forward import Batch, Sketch, Trace
from porting.tensors import LazyTensor

TOLERANCE = 1e-4
"""Of the largest logit. Two right float32 passes differ by about 2e-6 of it."""
KL_LIMITS = {torch.bfloat16: 1e-2, torch.float16: 1e-3}
NEAR_TIE = 1e-4
JITTER = 1e-5
"""Some fifty times the rounding error of a product. It moves an ordinary token's logits by half the limit."""
UNSTABLE_SHARE = 0.25
UNSTABLE_LIMITS = 100
"""A larger error is a fault on any token."""
HUGE = 1e30
"""Stands for infinity, which JSON lacks."""
VALUES_AT_ONCE = 1 << 18


def _log_totals(logits: torch.Tensor) -> torch.Tensor:
    """What softmax divides each row by."""
    parts = [part.double().logsumexp(-1) for part in logits.split(VALUES_AT_ONCE, -1)]
    return torch.stack(parts).logsumexp(0)[:, None]


def _measure_rows(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, float, float]:
    """Each row's largest error, the sum of their divergences, and their largest logit."""
    our_totals, their_totals = _log_totals(ours), _log_totals(theirs)
    errors = []
    divergence = largest = 0.0
    for mine, reference in zip(ours.split(VALUES_AT_ONCE, -1), theirs.split(VALUES_AT_ONCE, -1)):
        mine, reference = mine.double(), reference.double()
        errors.append(torch.where(mine == reference, 0, mine - reference).abs().amax(-1).nan_to_num(math.inf))
        largest = max(largest, reference.nan_to_num(0, 0, 0).abs().max().item())
        wanted = reference - their_totals
        divergence += (wanted.exp() * (wanted - (mine - our_totals))).nansum().item()
    return torch.stack(errors).amax(0), divergence, largest


def measure(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[dict[str, float], torch.Tensor]:
    """Over the vocabulary that both have. Also gives each token's largest error."""
    width = min(ours.shape[-1], theirs.shape[-1])
    step = max(1, VALUES_AT_ONCE // width)
    our_rows, their_rows = (logits[..., :width].reshape(-1, width).split(step) for logits in (ours, theirs))
    errors, divergences, largest = zip(*map(_measure_rows, our_rows, their_rows))
    by_token = torch.cat(errors)
    measures = {
        "max_error": by_token.max().item(),
        "mean_kl": max(sum(divergences), 0) / len(by_token),
        "limit": TOLERANCE * max(1.0, *largest),
    }
    return {key: min(value, HUGE) for key, value in measures.items()}, by_token


@dataclass
class Verdict:
    check: Check
    reached: set[LazyTensor] = field(default_factory=set)
    """The weights on our side of which every value was compared."""

    def fail(self, cause: str) -> None:
        """The first cause stands."""
        if self.check.status == "passed":
            self.check.status = "failed"
            self.check.detail = cause


@dataclass(frozen=True)
class Comparison:
    name: str
    against: str
    padded_vocabulary: int = 0
    """The rows that the source had, if the plan cut off padding."""
    precision: torch.dtype = torch.float32

    def of_runs(self, ours: Run, theirs: Run, batch: Batch) -> Verdict:
        """A model can blow up rounding noise in two ways that look like a fault. So a failure is tried for both."""
        their_trace = theirs(batch, tries_idle_weights=True)
        our_trace = ours(batch, tries_idle_weights=True)
        verdict = self.of_traces(our_trace, their_trace)
        if verdict.check.status == "failed" and (our_trace.routed_layers or their_trace.routed_layers):
            with Routing() as routing:
                our_trace = ours.again(batch, tries_idle_weights=True)
                routing.followed = 0
                their_trace = theirs.again(batch, tries_idle_weights=True)
            verdict = self.of_traces(our_trace, their_trace)
        if verdict.check.status == "failed" and verdict.check.measures:
            unstable = _unstable_tokens(ours, batch, our_trace, their_trace)
            if unstable is not None:
                verdict = self.of_traces(_without(unstable, our_trace), _without(unstable, their_trace))
                verdict.check.detail += f", but for {counted(int(unstable.sum()), 'token')} that float32 cannot settle"
        return verdict

    def of_traces(self, ours: Trace, theirs: Trace) -> Verdict:
        if misfit := self._misfit(ours, theirs):
            return Verdict(Check(self.name, "failed", misfit))
        verdict = Verdict(self._logits(ours, theirs), set(ours.used))
        self._idle_experts(verdict, ours, theirs)
        self._tables(verdict, ours, theirs)
        return verdict

    def _misfit(self, ours: Trace, theirs: Trace) -> str | None:
        if ours.logits.shape[:-1] != theirs.logits.shape[:-1]:
            return f"the logits are {list(ours.logits.shape)}, and those of {self.against} {list(theirs.logits.shape)}"
        our_width, their_width = ours.logits.shape[-1], theirs.logits.shape[-1]
        is_padding = their_width <= self.padded_vocabulary and our_width >= theirs.least_vocabulary
        if our_width < their_width and not is_padding:
            return (
                f"it has {our_width} logits for each token, and {self.against} has {their_width}. "
                "The others are not known to be padding"
            )
        return None

    def _logits(self, ours: Trace, theirs: Trace) -> Check:
        measures, by_token = measure(ours.logits, theirs.logits)
        error, divergence = measures["max_error"], measures["mean_kl"]
        if self.precision in KL_LIMITS:
            measures["limit"] = KL_LIMITS[self.precision]
            passed = divergence <= measures["limit"] and error < HUGE
            detail = f"mean KL {divergence:.1e} from {self.against}, which has 16 bits (limit {measures['limit']:.0e})"
        else:
            passed = error <= measures["limit"]
            distance = f"within {error:.1e} of" if passed else f"off by {error:.1e} from"
            detail = f"{distance} {self.against} (limit {measures['limit']:.1e})"
        by_layer = errors_by_layer(ours, theirs)
        if not passed:
            at_start = by_token.view(len(ours.logits), -1)[:, 0] if ours.logits.ndim == 3 else by_token
            detail += ". " + diagnosis(by_layer, exact_at_start=at_start.max().item() <= 1e-2 * error)
        layers = {label: float(f"{errors.max().item():.2e}") for label, errors in by_layer.items()}
        return Check(self.name, "passed" if passed else "failed", detail, measures, layers)

    def _idle_experts(self, verdict: Verdict, ours: Trace, theirs: Trace) -> None:
        for (layer, number), sketch in ours.idle_experts.items():
            if (layer, number) not in theirs.idle_experts:
                continue
            verdict.reached |= sketch.weights
            if not _agree(sketch, theirs.idle_experts[layer, number]):
                verdict.fail(
                    f"expert {number} of routed layer {layer}, which the probe leaves idle, "
                    f"differs from that of {self.against}"
                )

    def _tables(self, verdict: Verdict, ours: Trace, theirs: Trace) -> None:
        for sketch in ours.tables:
            rivals = [other for other in theirs.tables if other.input_width == sketch.input_width]
            rows = sketch.values.shape[1]
            if rows != ours.logits.shape[-1]:  # only the vocabulary is ever cut or grown
                rivals = [other for other in rivals if other.values.shape[1] == rows]
            if not rivals:
                continue
            verdict.reached |= sketch.weights
            if not any(_agree(sketch, other) for other in rivals):
                verdict.fail(
                    f"an embedding of {rows} rows differs from that of {self.against}, in rows outside the probe"
                )


def _unstable_tokens(ours: Run, batch: Batch, our_trace: Trace, their_trace: Trace) -> torch.Tensor | None:
    """The tokens that are over the limit, if they are few and jitter alone moves each of them further.

    Far beyond the length that a model was trained on, attention can turn a last bit into a visible difference.
    """
    measures, errors = measure(our_trace.logits, their_trace.logits)
    is_over = errors > measures["limit"]
    is_slight = measures["max_error"] <= UNSTABLE_LIMITS * measures["limit"]
    if not (is_slight and 0 < is_over.sum() <= UNSTABLE_SHARE * len(errors)):
        return None
    _, moved = measure(ours.again(batch, jitter=JITTER).logits, our_trace.logits)
    return is_over if bool((moved >= errors)[is_over].all()) else None


def _without(tokens: torch.Tensor, trace: Trace) -> Trace:
    """An expert may have served only these tokens, so a routed model is then compared by value too."""
    rest = copy.copy(trace)
    rest.logits = trace.logits.flatten(0, -2)[~tokens][None]
    rest.layers = {label: noted[~tokens] for label, noted in trace.layers.items() if len(noted) == len(tokens)}
    if trace.routed_layers:
        rest.used = set()
    return rest


def _agree(ours: Sketch, theirs: Sketch) -> bool:
    width = min(ours.values.shape[1], theirs.values.shape[1])
    mine, reference = ours.values[:, :width], theirs.values[:, :width]
    return bool((mine - reference).abs().max() <= TOLERANCE * reference.abs().max())


@dataclass
class Routing(TorchFunctionMode):
    """Noise can tip a router between two experts.

    This records a pass's choices of experts. A later pass follows them where its own scores are all but tied.
    """

    choices: list[torch.Tensor] = field(default_factory=list)
    followed: int | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, (best_scores, best) = args[0], result
        if self.followed is None:
            self.choices.append(best)
            return result
        hint = self.choices[self.followed] if self.followed < len(self.choices) else None
        self.followed += 1
        if hint is None or hint.shape != best.shape or hint.max() >= scores.shape[-1]:
            return result
        shortfall = best_scores.amin(-1, True) - scores.gather(-1, hint).amin(-1, True)
        chosen = torch.where(shortfall <= NEAR_TIE * scores.abs().amax(-1, True), hint, best)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))
