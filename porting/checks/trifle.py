"""Measuring a slight difference between a class and its source, which no config can remove."""

from porting.checks.evaluator import Subject
from porting.checks.parity import measure
from porting.findings import Check

MOST_DIVERGENCE = 1e-4
"""A twentieth of what running in bfloat16 costs."""


def check_trifle(subject: Subject) -> Check | None:
    if not (subject.trifle and subject.source and subject.probe):
        return None
    batch = subject.probe.batch
    measures, _ = measure(subject.source.run(batch).logits, subject.trifle.run(batch).logits)
    measures["limit"] = MOST_DIVERGENCE
    detail = (
        f"{subject.trifle.about}, which moves the logits by {measures['max_error']:.1e} "
        f"(mean KL {measures['mean_kl']:.1e}, limit {MOST_DIVERGENCE:.0e})"
    )
    return Check("deviation", "passed" if measures["mean_kl"] <= MOST_DIVERGENCE else "failed", detail, measures)
