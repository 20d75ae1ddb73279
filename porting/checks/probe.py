"""The batch on which two sides are compared, built from what the model takes."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from porting.checks import media
from porting.errors import place_of
from porting.forward import Batch, DryProducts, ForwardPass
from porting.modeling.meta_model import MetaModel
from porting.modeling.streamed import attach, inputs_of, run_model
from porting.tensors import Constant, LazyTensor
from porting.tokenizer import OutputTokenizer

# Its repetitions are easy only for a model whose positions are right, which tells RoPE orders apart in a few tokens.
SAMPLE = (
    "On Monday the shop opens at nine. On Tuesday the shop opens at nine. On Wednesday the shop opens at ten, and on "
    "Thursday the shop is closed. "
    "The small town lies on the bank of a wide river, about two hours from the capital. In the summer, many people "
    "come to visit the old church and to walk along the water. In the winter the streets are quiet, and most of the "
    "shops close early in the afternoon. The nearest railway station is in the next town, five miles to the north."
)
SMALL_PARAMETERS = 200_000_000
SMALL_MODELS_TOKENS = 64
LARGE_MODELS_TOKENS = 16
"""Every weight acts on every token, so more tokens show no more faults. A pass costs in steps of 16."""
TELLING_TOKENS = 32
"""Of text, to tell a right model from one that is slightly wrong."""
FAR_SHARE = 4
"""One token in this many lies far from the others, where a wrong RoPE scale shows."""
FEWEST_TOKENS = 4
BEGINNING_TOKENS = 8
DATASET_TOKENS = 256
MOST_LOGITS = 1 << 24
"""A batch is shortened for a vocabulary that would give more. A probe, whose logits several passes keep, gets half."""
CAUSAL = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "decoder_input_ids")


@dataclass(frozen=True, eq=False)
class Probe:
    batch: Batch
    scored_tokens: int = 0
    """The first tokens, if they are text that a causal model should predict."""
    vocabulary: int = 0

    def loss(self, logits: torch.Tensor) -> float:
        """The mean surprise at each next token, in nats."""
        following = self.batch["input_ids"][0, 1 : self.scored_tokens]
        return torch.nn.functional.cross_entropy(logits[0, : self.scored_tokens - 1], following).item()

    @property
    def chance(self) -> float:
        """A loss above this is no better than guessing, give or take the luck of a short text."""
        return 0.9 * math.log(self.vocabulary)

    @property
    def has_media(self) -> bool:
        return any(name not in PER_TOKEN for name in self.batch)

    @cached_property
    def beginning(self) -> Batch:
        """The first few tokens of a causal model's text, whose logits do not depend on the rest. Else the whole."""
        if "position_ids" not in self.batch:
            return self.batch
        return {name: self.batch[name][:, :BEGINNING_TOKENS] for name in PER_TOKEN if name in self.batch}


def _placeholders(model: MetaModel) -> dict[str, LazyTensor]:
    return {name: Constant(tuple(tensor.shape), tensor.dtype) for name, tensor in model.memory.items()}


def refusal_of(model: MetaModel, batch: Batch) -> Exception | None:
    """What the model raises on this batch, found without reading a weight."""
    try:
        run_model(model, _placeholders(model), batch, ForwardPass(DryProducts()))
    except Exception as error:  # a model's own code may raise anything
        return error
    return None


class Prober:
    def __init__(self, model: MetaModel, auto_class: str, tokenizer: OutputTokenizer | None) -> None:
        self.model = model
        self.config = model.module.config
        self.auto_class = auto_class
        self.tokenizer = tokenizer
        self.takes = inputs_of(model.module)
        text_config = self.config.get_text_config()
        self.vocabulary = getattr(text_config, "vocab_size", None) or 0
        context = getattr(text_config, "max_position_embeddings", None)
        self.context = context if isinstance(context, int) and context > 0 else 2048
        self.is_small = sum(tensor.numel() for tensor in model.module.parameters()) <= SMALL_PARAMETERS
        self.is_causal = auto_class in CAUSAL and not self.config.is_encoder_decoder

    def _ids(self, text: str, most: int) -> tuple[list[int], bool]:
        """The text's ids if there is a tokenizer that fits, and else random ones. Also whether they are text."""
        most = min(most, max(FEWEST_TOKENS, MOST_LOGITS // self.vocabulary))
        most = min(most, self.context if self.is_causal else self.context - 2)
        ids = self.tokenizer.encode(text) if self.tokenizer else []
        if len(ids) > 1 and max(ids) < self.vocabulary:
            return ids[:most], True
        reserved = [value for key, value in self.config.to_dict().items() if "_token_i" in key]
        drawn = torch.randint(self.vocabulary, (2 * most,), generator=torch.Generator().manual_seed(0)).tolist()
        return [number for number in drawn if number not in reserved][:most], False

    def _positions(self, near: int, far: int) -> torch.Tensor:
        last = max(self.context - 1, near + far - 1)
        spread = torch.linspace(near, last, far, dtype=torch.float64).long()
        return torch.cat([torch.arange(near), spread])[None]

    def _token_batch(self, ids: list[int], far: int) -> dict[str, torch.Tensor]:
        batch = {"input_ids": torch.tensor([ids])}
        if "attention_mask" in self.takes:
            batch["attention_mask"] = torch.ones(1, len(ids), dtype=torch.long)
        if "decoder_input_ids" in self.takes and self.config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch["input_ids"]
        if "position_ids" in self.takes and self.is_causal:
            batch["position_ids"] = self._positions(len(ids) - far, far)
        return batch

    def of_text(self, text: str | None = None, most: int = DATASET_TOKENS) -> Probe | None:
        """Of the user's text, or of ours, which ends in tokens that lie far apart."""
        if "input_ids" not in self.takes or not self.vocabulary:
            return None
        if text is None:
            most = SMALL_MODELS_TOKENS if self.is_small else LARGE_MODELS_TOKENS
            most = min(most, max(FEWEST_TOKENS, MOST_LOGITS // 2 // self.vocabulary))
        ids, is_text = self._ids(text or SAMPLE, most)
        if not self.is_causal and isinstance(end := getattr(self.config, "eos_token_id", None), int):
            ids = [*(number for number in ids[:-1] if number != end), min(end, self.vocabulary - 1)]  # heads pool there
        has_far_tokens = not text and self.is_causal and "position_ids" in self.takes
        far = len(ids) // FAR_SHARE if has_far_tokens else 0
        scored = len(ids) - far if is_text and self.is_causal else 0
        return Probe(self._token_batch(ids, far), scored, self.vocabulary)

    def _image_tokens(self, image: Batch) -> int:
        module = attach(self.model, _placeholders(self.model), ForwardPass(DryProducts()))
        wanted = inspect.signature(module.get_image_features).parameters
        features = module.get_image_features(**{name: value for name, value in image.items() if name in wanted})
        leaves = tree_leaves(getattr(features, "pooler_output", features))
        return sum(leaf.numel() // leaf.shape[-1] for leaf in leaves if isinstance(leaf, torch.Tensor))

    def _with_image(self, text: Probe, image: Batch) -> Probe | None:
        """The image's tokens follow the text that is scored."""
        token = getattr(self.config, "image_token_id", None)
        if token is None:
            return replace(text, batch={**text.batch, **image}, scored_tokens=0)
        try:
            count = self._image_tokens(image)
        except Exception:  # the guess at the image's shape was wrong
            return None
        ids = text.batch["input_ids"][0].tolist()
        far = len(ids) // FAR_SHARE
        near = len(ids) - far
        batch = self._token_batch([*ids[:near], *[token] * count, *ids[near:]], far)
        return replace(text, batch={**batch, **image}, scored_tokens=min(near, text.scored_tokens))

    def _with_media(self, text: Probe | None) -> Iterator[Probe]:
        if text:
            yield from filter(None, (self._with_image(text, image) for image in media.images(self.config, self.takes)))
        decoder = {}
        if "decoder_input_ids" in self.takes and self.vocabulary:
            decoder["decoder_input_ids"] = torch.tensor([self._ids(SAMPLE, BEGINNING_TOKENS)[0]])
        for medium in (*media.images(self.config, self.takes), *media.sounds(self.config, self.takes)):
            if text is None:
                yield Probe({**medium, **decoder})
            elif "pixel_values" not in medium:
                yield Probe({**text.batch, **medium})

    def best(self, needs_media: bool) -> Probe | None:
        """None if nothing is known of what the model takes. A probe that it refuses is given too, to fail on."""
        text = self.of_text()
        takes_media = bool(self.takes & {"pixel_values", "input_values", "input_features"})
        if not takes_media:
            return text
        # An image costs a large model minutes.
        if text and not (needs_media or self.is_small) and refusal_of(self.model, text.batch) is None:
            return text
        first = None
        for probe in self._with_media(text):
            first = first or probe
            if refusal_of(self.model, probe.batch) is None:
                return probe
        return text or first

    def is_unfit(self, probe: Probe) -> bool:
        """Whether the class refuses such a probe at the same line under its own default config, too.

        Then it needs inputs that we cannot make, and the refusal says nothing about this model.
        """
        ours = refusal_of(self.model, probe.batch)
        if ours is None:
            return False
        model_class: Any = type(self.model.module)
        try:
            default = Prober(MetaModel.build(model_class, model_class.config_class()), self.auto_class, None)
            default_probe = default.best(needs_media=probe.has_media)
        except Exception:  # some classes have no usable default
            return False
        theirs = refusal_of(default.model, default_probe.batch) if default_probe else None
        return theirs is not None and place_of(theirs) == place_of(ours)
