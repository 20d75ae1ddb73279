"""Opening everything that the user named. All reading of headers and side files happens here, once."""

from porting.inputs.opened import Inputs
from porting.inputs.opening import open_inputs

__all__ = ["Inputs", "open_inputs"]
