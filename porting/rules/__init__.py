"""The words that maps are written in."""

from porting.rules.dialect import Dialect, Drop, Fill, Rule, identity, zeros
from porting.rules.facts import Assumed, Choice, Derived, Facts, Read, Rows, Unknown, Unsupported
from porting.rules.layouts import Alternating, Fused, Layout, Only, PlusOne, Resized, RopePairs, Transposed
from porting.rules.ranks import COLUMNS, COPIES, ROWS, Cut
from porting.rules.tokens import BareVocabulary, Completion, TokenizerFamily, Tokens, VocabularyFile

__all__ = [
    "COLUMNS",
    "COPIES",
    "ROWS",
    "Alternating",
    "Assumed",
    "BareVocabulary",
    "Choice",
    "Completion",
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
    "TokenizerFamily",
    "Tokens",
    "Transposed",
    "Unknown",
    "Unsupported",
    "VocabularyFile",
    "identity",
    "zeros",
]
