"""Turn checkpoints that transformers cannot load into checked transformers models."""

from porting.api import diff, export, inspect, load, merge, port, push, state_dict, verify
from porting.errors import BadInput, CheckFailed, EnvironmentFailure, PortError
from porting.findings import Check
from porting.report import Report
from porting.version import VERSION as __version__

__all__ = [
    "BadInput",
    "Check",
    "CheckFailed",
    "EnvironmentFailure",
    "PortError",
    "Report",
    "__version__",
    "diff",
    "export",
    "inspect",
    "load",
    "merge",
    "port",
    "push",
    "state_dict",
    "verify",
]
