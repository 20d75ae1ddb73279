"""The tokenizer inside a GGUF file. Its keys are those after `tokenizer.`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from porting import maps
from porting.errors import BadInput, shortened
from porting.rules import TextSplitting
from porting.tokenizer.formats import SourceTokenizer, ends_of, read_sentencepiece, reading_tokenizer

Vocabulary = Mapping[str, Any]
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
ADVICE = "Give the original model's tokenizer with --tokenizer."


class TokenType(IntEnum):
    """sentencepiece has the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4
    UNUSED = 5
    BYTE = 6


def _typed_tokens(held: Vocabulary) -> list[tuple[str, int]]:
    """The converter fills the vocabulary up to the rows of the embedding. Those tokens are left out."""
    texts = held["ggml.tokens"]
    tokens = list(zip(texts, held.get("ggml.token_type") or [TokenType.NORMAL] * len(texts), strict=True))
    while tokens[-1][0] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    return tokens


def _chat_template(held: Vocabulary) -> Any:
    named = {
        key.partition(".")[2] or "default": text
        for key, text in held.items()
        if key.partition(".")[0] == "chat_template"
    }
    if named.keys() <= {"default"}:
        return named.get("default")
    return [{"name": name, "template": text} for name, text in named.items()]


def _settings(held: Vocabulary, texts: list[str]) -> dict[str, Any]:
    settings = {"chat_template": _chat_template(held)}
    for role, word in ROLES.items():
        number = held.get(f"ggml.{word}_token_id", -1)
        settings[f"{role}_token"] = texts[number] if 0 <= number < len(texts) else None
    settings |= {key: held.get(f"ggml.{key}") for key in ("add_bos_token", "add_eos_token")}
    return {key: value for key, value in settings.items() if value is not None}


def _read_pieces(original: SourceTokenizer, held: Vocabulary, tokens: list[tuple[str, int]]) -> None:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    scores = held.get("ggml.scores") or []
    if len(set(scores)) < 2:  # made from a tokenizer.json, whose ids are in the order of the merges
        scores = [-number for number in range(len(tokens))]
    for (text, kind), score in zip(tokens, scores):
        is_unknown = text == original.settings.get("unk_token", "<unk>")
        model.pieces.add(piece=text, score=score, type=TokenType.UNKNOWN if is_unknown else kind)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = any(kind == TokenType.BYTE for _, kind in tokens)
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = held.get("ggml.add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = held.get("ggml.remove_extra_whitespaces", False)
    original.added = {n: {"content": text} for n, (text, kind) in enumerate(tokens) if kind == TokenType.CONTROL}
    read_sentencepiece(original, model.SerializeToString())


def _splitting(label: str, held: Vocabulary) -> TextSplitting:
    name = held.get("ggml.pre", "default")
    for splitting in maps.offered(TextSplitting):
        if name in splitting.names:
            return splitting
    raise BadInput(f"{label}: its tokenizer splits text in a way that is not known: {shortened(name, 40)!r}. {ADVICE}")


def _read_merges(original: SourceTokenizer, held: Vocabulary, tokens: list[tuple[str, int]]) -> None:
    splitting = _splitting(original.label, held)
    vocabulary = {text: number for number, (text, _) in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        raise ValueError("a token stands twice")
    merges = [tuple(merge.split(" ")) for merge in held["ggml.merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_known_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    whole = [token for token in tokens if token[1] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)]
    backend.add_tokens([AddedToken(text, normalized=False, special=kind != TokenType.ADDED) for text, kind in whole])
    original.backend, original.encoder = backend, "the GGUF file's merges"
    original.encode = lambda text: backend.encode(text, add_special_tokens=False).ids
    original.ends = ends_of(original.settings, splitting.adds_bos)


def gguf_tokenizer(label: str, held: Vocabulary) -> SourceTokenizer | None:
    kind = held["ggml.model"]
    if kind in ("none", "no_vocab"):
        return None
    if kind not in (BYTE_LEVEL, SENTENCEPIECE):
        raise BadInput(f"{label}: its tokenizer is of the kind {shortened(kind, 40)!r}, which is not read. {ADVICE}")
    with reading_tokenizer(label):
        tokens = _typed_tokens(held)
        texts = [text for text, _ in tokens]
        original = SourceTokenizer(label, _settings(held, texts), {})
        original.stops = [texts[held[key]] for key in ("ggml.eot_token_id", "ggml.eom_token_id") if key in held]
        if kind == BYTE_LEVEL:
            _read_merges(original, held, tokens)
        else:
            _read_pieces(original, held, tokens)
    return original
