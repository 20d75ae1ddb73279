"""The inputs on which two sides are compared, and the text that a model is scored on."""

from __future__ import annotations

import glob
import inspect
import math
import os
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.options import PathLike
from porting.quiet import quiet
from porting.storage.buckets import URL
from porting.tokenizer import OutputTokenizer

SAMPLE = (
    "The small town lies on the bank of a wide river, about two hours from the capital. In the summer, many people "
    "come to visit the old church and to walk along the water. In the winter the streets are quiet, and most of the "
    "shops close early in the afternoon. The nearest railway station is in the next town, five miles to the north."
)
NEAR, FAR, DATASET_TOKENS = 48, 16, 256
CAUSAL = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
FILE_KINDS = {".txt": "text", ".md": "text", ".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


@dataclass(frozen=True)
class Probe:
    inputs: dict[str, torch.Tensor]
    near: int
    """The first tokens, at positions 0, 1, 2 and so on. The others lie far apart, where a wrong RoPE scale shows."""
    is_text: bool
    vocabulary: int

    @classmethod
    def of(
        cls, model: Any, auto_class: str, tokenizer: OutputTokenizer | None, text: str | None = None
    ) -> Probe | None:
        """The built-in probe, or one of `text` with no far part."""
        config, takes = model.config.get_text_config(), inspect.signature(model.forward).parameters
        size = getattr(config, "vocab_size", None)
        if model.main_input_name != "input_ids" or "input_ids" not in takes or not size:
            return None
        is_causal = auto_class in CAUSAL and not model.config.is_encoder_decoder
        limit = getattr(config, "max_position_embeddings", None) or 2048
        ids = tokenizer.encode(text or SAMPLE) if tokenizer else []
        is_text = len(ids) > 1 and max(ids) < size
        if not is_text:
            ids = torch.randint(size, (NEAR + FAR,), generator=torch.Generator().manual_seed(0)).tolist()
            reserved = {
                value for key, value in model.config.to_dict().items() if "_token_i" in key and isinstance(value, int)
            }
            ids = [number for number in ids if number not in reserved]
        ids = ids[: min(DATASET_TOKENS if text else NEAR + FAR, limit if is_causal else limit - 2)]
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        near = len(ids)
        if is_causal and "position_ids" in takes:
            near = near if text else min(NEAR, near)
            inputs["position_ids"] = _positions(near, len(ids) - near, limit)
        return cls(inputs, near, is_text and is_causal, size)

    def with_image(self, image: dict[str, torch.Tensor], tokens: int, token_id: int, limit: int) -> Probe:
        near, far = self.inputs["input_ids"].tensor_split([self.near], 1)
        ids = torch.cat([near, torch.full((1, tokens), token_id), far], 1)
        positions = _positions(self.near + tokens, far.shape[1], limit)
        return replace(
            self, inputs={"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions} | image
        )

    def loss(self, logits: torch.Tensor) -> float:
        """The mean surprise at each next token, in nats."""
        return torch.nn.functional.cross_entropy(
            logits[0, : self.near - 1], self.inputs["input_ids"][0, 1 : self.near]
        ).item()

    @property
    def key(self) -> bytes:
        return b"".join(value.numpy().tobytes() for value in self.inputs.values())

    @property
    def chance(self) -> float:
        """A loss above this is no better than guessing, give or take the luck of a short text."""
        return 0.9 * math.log(self.vocabulary)


def _positions(near: int, far: int, limit: int) -> torch.Tensor:
    spaced = torch.linspace(near, max(limit - 1, near + far - 1), far, dtype=torch.float64).long()
    return torch.cat([torch.arange(near), spaced])[None]


def dataset_text(name: PathLike) -> str:
    try:
        import datasets
    except ImportError as error:
        raise EnvironmentFailure("--dataset needs the package datasets: pip install datasets") from error
    with quiet():
        return _text_of(name, datasets)


def _text_of(name: PathLike, datasets: Any) -> str:
    path = Path(name)
    try:
        if path.is_file() or URL.fullmatch(os.fspath(name)):
            kind = FILE_KINDS.get(path.suffix.lower(), "text")
            encoding = {"encoding": "utf-8-sig"} if kind in ("text", "csv") else {}
            file = glob.escape(str(path.absolute())) if path.is_file() else name
            splits = datasets.load_dataset(kind, data_files=file, streaming=True, **encoding)
        else:
            splits = datasets.load_dataset(*os.fspath(name).split(":", 1), streaming=True)
        rows = list(
            islice(splits[next((key for key in ("test", "validation") if key in splits), next(iter(splits)))], 200)
        )
    except Exception as error:
        kind_of_failure = EnvironmentFailure if isinstance(error, ConnectionError) else BadInput
        raise kind_of_failure(f"--dataset {name} cannot be read: {cause_of(error)}") from error
    columns = [key for key, value in (rows[0] if rows else {}).items() if isinstance(value, str)]
    column = "text" if "text" in columns else max(columns, key=lambda key: len(rows[0][key]), default="")
    text = "\n".join(row[column] for row in rows if row.get(column))[: 20 * DATASET_TOKENS]
    if len(text) < 40:
        raise BadInput(f"--dataset {name} has too little text. Give a few sentences at least.")
    return text
