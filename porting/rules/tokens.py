"""What a tokenizer has in its code and not in its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass(frozen=True)
class Tokens:
    """What the source's code does to its tokenizer's files."""

    appended: tuple[str, ...] = ()
    """Special tokens that follow the vocabulary, unless it has them."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    prefix: tuple[str, ...] | None = None
    """What goes before every text, in place of the tokenizer's own habit."""
    pad_with_unknown: bool = False
    stops: tuple[str, ...] = ()
    """Tokens at which generation ends, besides the end of the text."""


class VocabularyFile(Enum):
    TIKTOKEN = "one base64 token and its rank on each line"
    SENTENCEPIECE = "a sentencepiece model"
    MERGES = "vocab.json and merges.txt"


@dataclass(frozen=True)
class BareVocabulary:
    """A vocabulary whose files list no special tokens, with what is known of its model."""

    kind: VocabularyFile
    architecture: str
    settings: Mapping[str, Any]
    """From tokenizer_config.json, or from the run's own settings."""


@dataclass(frozen=True)
class Completion:
    """What a family's tokenizer class adds to a bare vocabulary."""

    special: tuple[str, ...]
    ordinary: tuple[str, ...] = ()
    """Added tokens that follow the special ones, and are kept when text is decoded."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for tokenizer_config.json."""
    stops: tuple[str, ...] = ()
    pattern: str | None = None
    """That splits text for a tiktoken vocabulary, if it is not the commonest one."""
    composes: bool = False
    """Whether text is brought into Unicode's composed form, NFC, first."""


@dataclass(frozen=True)
class TokenizerFamily:
    """Found like a dialect. `complete` gives None for another family's vocabulary."""

    name: str
    complete: Callable[[BareVocabulary], Completion | None]


@dataclass(frozen=True)
class TokenizerClass:
    """What must be known of one of transformers' tokenizer classes. Found like a dialect."""

    name: str
    spellings: str
    """A regular expression for the names by which files ask for it."""
    default_for: VocabularyFile | None = None
    """Such a vocabulary is read by this class if its files name none."""
    rebuilds: bool = False
    """It ignores the pipeline in the files and puts BOS before a text, so its files are read without it."""


@dataclass(frozen=True)
class TextSplitting:
    """How a byte-level tokenizer cuts text into words. A GGUF file only names that. Found like a dialect."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    keeps_known_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges make of it."""
    adds_bos: bool = False
    """If the file does not say."""
    composes: bool = False
