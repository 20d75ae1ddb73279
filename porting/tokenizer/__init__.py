"""From a source's tokenizer files to a `tokenizer.json` that needs no custom code."""

from porting.tokenizer.assemble import Tokenizer, assemble, probes
from porting.tokenizer.formats import Original, find_tokenizer

__all__ = ["Original", "Tokenizer", "assemble", "find_tokenizer", "probes"]
