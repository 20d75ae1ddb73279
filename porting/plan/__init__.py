"""The plan: each output tensor and its origin, each dropped tensor and why, each config value and its source."""

from porting.plan.planner import Planner
from porting.plan.result import Plan, Planned

__all__ = ["Plan", "Planned", "Planner"]
