"""transformers' tokenizer loaders and converters, run on copies of only the files that we hand them."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers


@contextmanager
def _laid_out(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        yield Path(scratch)


def is_known_class(name: str) -> bool:
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    return bool(name) and tokenizer_class_from_name(name.removesuffix("Fast")) is not None


def load_folder(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_auto(files: Mapping[str, bytes], model_type: str | None) -> Any:
    config = {"config.json": json.dumps({"model_type": model_type}).encode()} if model_type else {}
    with _laid_out({**files, **config}) as folder:
        return load_folder(folder)


def saved_files(tokenizer: Any) -> dict[str, bytes]:
    with _laid_out({}) as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def convert_sentencepiece(model: bytes, legacy: bool) -> Any:
    """A model's own tokenizer class would ignore the settings inside the model."""
    with _laid_out({"tokenizer.model": model}) as folder:
        return transformers.TokenizersBackend.from_pretrained(folder, legacy=legacy).backend_tokenizer


def convert_tiktoken(ranks: Mapping[bytes, int], pattern: str | None = None) -> tuple[Any, str]:
    """The tokenizer and its splitting pattern. tiktoken's own loader caches by path, and can return an older file."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(extra_special_tokens=[])
    converter.pattern = pattern or converter.pattern
    converter.load_tiktoken_bpe = lambda _: ranks
    return converter.converted(), converter.pattern
