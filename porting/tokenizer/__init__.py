"""From a source's tokenizer files to a `tokenizer.json` that needs no custom code."""

from porting.tokenizer.assemble import Tokenizer, assemble, probes
from porting.tokenizer.formats import Hints, Original, find_tokenizer

__all__ = ["Hints", "Original", "Tokenizer", "assemble", "find_tokenizer", "probes"]
