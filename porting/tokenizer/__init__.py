"""From a source's tokenizer files to a `tokenizer.json` that needs no custom code."""

from porting.tokenizer.assemble import OutputTokenizer, assemble, probes
from porting.tokenizer.formats import Hints, SourceTokenizer, find_tokenizer
from porting.tokenizer.gguf import gguf_tokenizer

__all__ = ["Hints", "OutputTokenizer", "SourceTokenizer", "assemble", "find_tokenizer", "gguf_tokenizer", "probes"]
