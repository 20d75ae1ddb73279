"""The words that maps are written in."""

from porting.rules.dialect import Dialect
from porting.rules.entries import Assumed, Choice, Derived, Read, Rows
from porting.rules.facts import Facts, Unknown, Unsupported
from porting.rules.files import ArrayFiles, Projector, RankFiles, TensorNames, TensorShapes, Tower, TowerFiles, Unused
from porting.rules.layouts import Alternating, Fused, Layout, Only, PlusOne, Resized, RopePairs, Transposed
from porting.rules.ranks import COLUMNS, COPIES, ROWS, Cut
from porting.rules.rule import Drop, Fill, Rule, identity, zeros
from porting.rules.spellings import OldSpelling
from porting.rules.tokens import BareVocabulary, Completion, TokenizerClass, TokenizerFamily, Tokens, VocabularyFile

__all__ = [
    "COLUMNS",
    "COPIES",
    "ROWS",
    "Alternating",
    "ArrayFiles",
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
    "OldSpelling",
    "Only",
    "PlusOne",
    "Projector",
    "RankFiles",
    "Read",
    "Resized",
    "RopePairs",
    "Rows",
    "Rule",
    "TensorNames",
    "TensorShapes",
    "TokenizerClass",
    "TokenizerFamily",
    "Tokens",
    "Tower",
    "TowerFiles",
    "Transposed",
    "Unknown",
    "Unsupported",
    "Unused",
    "VocabularyFile",
    "identity",
    "zeros",
]
