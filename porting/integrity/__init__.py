"""Finding the damage that a checkpoint's own files can show."""

from porting.integrity.audit import Audit
from porting.integrity.doubles import refuse_doubles
from porting.integrity.zeros import refuse_unfilled_ends

__all__ = ["Audit", "refuse_doubles", "refuse_unfilled_ends"]
