"""The tokenizer that goes into the output: the source's, with the tokens that its model's code adds."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from porting.errors import BadInput
from porting.modeling import tokenizers as library
from porting.rules import Tokens
from porting.tokenizer.formats import ROLES, SourceTokenizer, is_rebuilding_class

TEXTS = (
    "Most people don't port 12345 weights by hand.",
    " a leading space,  two spaces and a trailing one ",
    "def area(r):\n    if r:\n\t\treturn 3.14 * r**2  # circle\n\n" + " " * 13 + "pass\r\n",
    "模型转换，モデルの変換, 모델 변환",
    "café naïve Ünïcode 🙂👩‍🔬",
)
END_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>", "<|end_of_turn|>")
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the one name that transformers 4 and 5 both load as the file says


@dataclass(frozen=True)
class OutputTokenizer:
    files: Mapping[str, bytes]
    vocabulary: Mapping[str, int]
    ids: Mapping[str, int]
    """bos, eos, pad and so on."""
    stops: list[int]
    encode: Callable[[str], list[int]]
    encode_as_source: Callable[[str], list[int]]
    source_encoder: str


def probes(special: str | None) -> list[str]:
    if special is None:
        return list(TEXTS)
    return [*TEXTS, f"The end.{special}", special + special, f"{special}Once more"]


def end_of_turn_tokens(template: Any, vocabulary: Mapping[str, int]) -> list[str]:
    """Found as text, since a template is code and is not run."""
    text = str(template or "")
    if "<|channel|>" in text:  # a template with channels ends messages inside one turn with <|end|>
        return []
    return [token for token in END_OF_TURN if token in text and token in vocabulary]


def _rename_pieces(model: dict[str, Any], names: Mapping[int, str]) -> None:
    """A tokenizer's settings may give a spare piece another text."""
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(number, piece): number for piece, number in model["vocab"].items()}


def _with_tokens(original: SourceTokenizer, appended: list[str], renamed: Mapping[str, str]) -> Any:
    backend = original.backend
    wanted = {n: token for n, token in original.added.items() if backend.token_to_id(token["content"]) != n}
    specials = [original.settings.get(f"{role}_token") for role in ROLES]
    plain = set(filter(None, specials)) - {token.content for token in backend.get_added_tokens_decoder().values()}
    if not (wanted or appended or renamed or plain):
        return backend
    vocabulary = backend.get_vocab() | {token["content"]: number for number, token in wanted.items()}
    for text in [*sorted(plain, key=specials.index), *appended]:
        if renamed.get(text, text) not in vocabulary or text in plain:
            wanted.setdefault(vocabulary.setdefault(text, max(vocabulary.values()) + 1), {"content": text})
    spec = json.loads(backend.to_str())
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = {token["id"]: token for token in spec["added_tokens"]}
    added |= {
        number: {"id": number, "content": token["content"]} | {k: token.get(k, v) for k, v in flags.items()}
        for number, token in wanted.items()
    }
    for token in added.values():
        if token["content"] in renamed:
            text = renamed[token["content"]]
            token |= flags | {"content": text, "special": not text.isspace()}
    if original.encoder == "sentencepiece":
        _rename_pieces(spec["model"], {number: token["content"] for number, token in wanted.items()})
    spec["added_tokens"] = [added[number] for number in sorted(added)]
    result = tokenizers.Tokenizer.from_str(json.dumps(spec))
    for number, token in added.items():
        if result.token_to_id(token["content"]) != number:
            raise BadInput(
                f"{original.label}: its files give the token {token['content']!r} the id {number}, which the "
                "vocabulary does not allow. Give the right tokenizer with --tokenizer."
            )
    return result


def _as_source(
    original: SourceTokenizer, tokens: Tokens, backend: Any, ends: tuple[list[int], list[int]] | None
) -> Callable[[str], list[int]]:
    """The source's encoder on the text between special tokens, as the source's own code does it."""
    if ends is None and not tokens.renamed:
        return original.encode
    before, after = ends or ([], [])
    if original.named is not None and not tokens.renamed:  # it knows its special tokens
        return lambda text: [*before, *original.encode(text), *after]
    added = {}
    for number, token in backend.get_added_tokens_decoder().items():
        # sentencepiece finds its own user-defined pieces, which the converter lists as added tokens.
        if token.special or number in original.added or original.encoder != "sentencepiece":
            added[token.content] = number
    longest_first = sorted(added, key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(text: str) -> list[int]:
        ids = list(before)
        for place, piece in enumerate(filter(None, splitter.split(text))):
            if piece in added:
                ids.append(added[piece])
            elif place and original.encode_after_special:
                ids += original.encode_after_special(piece)
            else:
                ids += original.encode(piece)
        return ids + after

    return encode


def assemble(original: SourceTokenizer, tokens: Tokens) -> OutputTokenizer:
    settings = dict(original.settings)
    if original.backend is None:  # a tokenizer that transformers implements in Python
        named = original.named
        ids = {role: number for role in ROLES if (number := getattr(named, f"{role}_token_id")) is not None}
        stops = [ids["eos"]] if "eos" in ids else []
        return OutputTokenizer(
            library.saved_files(named), named.get_vocab(), ids, stops, named.encode, named.encode, original.encoder
        )

    backend = _with_tokens(original, list(tokens.appended), tokens.renamed)
    vocabulary = backend.get_vocab()
    ends = original.ends if tokens.prefix is None else (list(tokens.prefix), [])
    end_ids = None
    if ends is not None:
        if absent := [token for token in ends[0] + ends[1] if token not in vocabulary]:
            raise BadInput(f"{original.label}: the tokenizer lacks {absent[0]}. Give the model's own with --tokenizer.")
        end_ids = [vocabulary[token] for token in ends[0]], [vocabulary[token] for token in ends[1]]
        backend = tokenizers.Tokenizer.from_str(backend.to_str()) if backend is original.backend else backend
        backend.post_processor = TemplateProcessing(
            single=[*ends[0], "$A", *ends[1]],
            pair=[*ends[0], "$A", *ends[1], *(f"{part}:1" for part in (*ends[0], "$B", *ends[1]))],
            special_tokens=[(token, vocabulary[token]) for token in dict.fromkeys(ends[0] + ends[1])],
        )
    if tokens.pad_with_unknown and "unk_token" in settings:
        settings.setdefault("pad_token", settings["unk_token"])

    keeps_class = (
        original.named is not None
        and settings["tokenizer_class"] != "TokenizersBackend"
        and not is_rebuilding_class(settings["tokenizer_class"])
        and tokens == Tokens()
        and all(original.named.encode(text) == backend.encode(text).ids for text in probes(settings.get("eos_token")))
    )
    if not keeps_class:
        for key in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "do_lower_case"):
            settings.pop(key, None)
        defaults = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
        settings = defaults | settings | {"tokenizer_class": GENERIC_CLASS}

    stops = [
        settings.get("eos_token"),
        *original.stops,
        *tokens.stops,
        *end_of_turn_tokens(settings.get("chat_template"), vocabulary),
    ]
    files = {"tokenizer.json": backend.to_str().encode()}
    if isinstance(settings.get("chat_template"), str):
        files["chat_template.jinja"] = settings.pop("chat_template").encode()
    files["tokenizer_config.json"] = (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()
    return OutputTokenizer(
        files,
        vocabulary,
        {role: vocabulary[settings[f"{role}_token"]] for role in ROLES if f"{role}_token" in settings},
        list(dict.fromkeys(vocabulary[token] for token in stops if token)),
        lambda text: backend.encode(text).ids,
        _as_source(original, tokens, backend, end_ids),
        original.encoder,
    )
