"""Accounting for every file of an input: it is used, carried into the output, left behind, or stops the run."""

from porting.files.carried import carried_files
from porting.files.listing import inventory
from porting.files.other_weights import judge_other_weights

__all__ = ["carried_files", "inventory", "judge_other_weights"]
