"""The words that maps are written in."""

from porting.rules.dialect import Dialect, Drop, Fill, Rule, Tokens, identity, zeros
from porting.rules.facts import Assumed, Choice, Derived, Facts, Read, Rows, Unsupported
from porting.rules.layouts import Alternating, Fused, Layout, Only, PlusOne, Resized, RopePairs, Transposed
from porting.rules.ranks import COLUMNS, COPIES, ROWS, Cut

__all__ = [
    "COLUMNS",
    "COPIES",
    "ROWS",
    "Alternating",
    "Assumed",
    "Choice",
    "Cut",
    "Derived",
    "Dialect",
    "Drop",
    "Facts",
    "Fill",
    "Fused",
    "Layout",
    "Only",
    "PlusOne",
    "Read",
    "Resized",
    "RopePairs",
    "Rows",
    "Rule",
    "Tokens",
    "Transposed",
    "Unsupported",
    "identity",
    "zeros",
]
