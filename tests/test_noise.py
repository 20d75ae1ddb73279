"""A token is set aside only where the model itself blows up rounding noise."""

import pytest
import torch

from porting.checks.parity import Comparison
from porting.forward import Trace


class FixedRun:
    """Its logits are off by `error` at some tokens, and jitter moves those by `movement`."""

    def __init__(self, tokens=0, error=0.0, movement=0.0):
        self.tokens, self.error, self.movement = tokens, error, movement

    def again(self, batch, tries_idle_weights=False, jitter=0):
        trace = Trace()
        trace.logits = torch.linspace(-10, 10, 16 * 8).view(1, 16, 8)
        trace.logits[0, 16 - self.tokens :, 0] += self.error + (self.movement if jitter else 0)
        return trace

    __call__ = again


@pytest.mark.parametrize(
    ("ours", "status"),
    [
        pytest.param(FixedRun(1, error=3e-3, movement=0.1), "passed", id="unstable"),
        pytest.param(FixedRun(1, error=3e-3, movement=5e-4), "failed", id="stable"),
        pytest.param(FixedRun(5, error=3e-3, movement=0.1), "failed", id="too many"),
        pytest.param(FixedRun(1, error=0.5, movement=1), "failed", id="too far off"),
    ],
)
def test_which_differences_count_as_noise(ours, status):
    check = Comparison("logits", "the source").of_runs(ours, FixedRun(), {}).check
    assert check.status == status
    assert ("but for 1 token" in check.detail) == (status == "passed")
