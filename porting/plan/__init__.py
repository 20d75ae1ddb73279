"""The plan: each output tensor and its origin, each dropped tensor and why, each config value and its source."""

from porting.plan.draft import Draft
from porting.plan.plan import Plan, Planned
from porting.plan.planner import Planner

__all__ = ["Draft", "Plan", "Planned", "Planner"]
