"""Reading each kind of tokenizer file, together with the encoder that the source itself would use."""

import base64
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from porting import maps
from porting.errors import BadInput, PortError, cause_of
from porting.modeling import tokenizers as library
from porting.publishable import publishable
from porting.rules import BareVocabulary, Completion, TokenizerClass, TokenizerFamily, VocabularyFile
from porting.storage import File, Folder

MAIN_FILES = (
    r"tokenizer\.json",
    r"tokenizer\.model(\.v\d+)?|sentencepiece\.bpe\.model|spiece\.model",
    r"tekken\.json",
    r".+\.tiktoken",
    r"vocab\.(json|txt)",
)
COMPANIONS = r"merges\.txt|vocab\.(json|txt)|(source|target)\.spm|bpe\.codes"
ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
TEKKEN_NAMED = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG]
    <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
"""For the early files, which list none."""
OWN_FILES = rf"{COMPANIONS}|.+\.model|normalizer\.json|entity_vocab\.json|emoji\.json"
"""What slow tokenizers and other runtimes read beside tokenizer.json."""
TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")
WITHOUT_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
"""normalizer_spec { add_dummy_prefix: false }. protobuf merges a field that is appended into the earlier one."""
ROLE_SETTINGS = tuple(f"{role}_token" for role in ROLES)


@dataclass
class SourceTokenizer:
    label: str
    settings: dict[str, Any]
    """For tokenizer_config.json."""
    added: dict[int, dict[str, Any]]
    backend: Any = None
    encode: Callable[[str], list[int]] = lambda text: []
    """By the source's own library."""
    encode_after_special: Callable[[str], list[int]] | None = None
    """For text that follows a special token, if that is encoded otherwise than a text's beginning."""
    encoder: str = ""
    ends: tuple[list[str], list[str]] | None = None
    """The tokens before and after every text, where `backend` and `encode` do not add them."""
    stops: list[str] = field(default_factory=list)
    named: Any = None
    """As the class that the files name loads it."""
    own_files: dict[str, File] = field(default_factory=dict)
    """They go into the output as they are."""


@dataclass(frozen=True)
class Hints:
    """What the model's checkpoint says about its tokenizer."""

    architecture: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """In the terms of tokenizer_config.json, which wins."""


def find_tokenizer(
    folders: Iterable[Folder], file: str | None = None, hints: Hints | None = None
) -> SourceTokenizer | None:
    for folder in folders:
        names = [file] if file and file != "tokenizer_config.json" else []
        if names := names or [found[0] for pattern in MAIN_FILES for found in folder.files_like(pattern)[-1:]]:
            with reading_tokenizer(f"{folder}/{names[0]}"):
                return _read(folder, folder.confined(names[0]), hints or Hints())
    return None


@contextmanager
def reading_tokenizer(label: str) -> Iterator[None]:
    try:
        yield
    except PortError, OSError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise BadInput(f"{label}: this tokenizer cannot be read ({cause_of(error)}). Give --tokenizer.") from error


def is_rebuilding_class(name: str) -> bool:
    return any(known.rebuilds and re.fullmatch(known.spellings, name) for known in maps.offered(TokenizerClass))


def _default_class(kind: VocabularyFile) -> str:
    return next((known.name for known in maps.offered(TokenizerClass) if known.default_for is kind), "")


def _model_type(folder: Folder) -> str | None:
    """A config in a source's own terms may use a model type that means something else to transformers."""
    config = folder.settings("config.json") if "config.json" in folder else {}
    if any(dialect.owns(config) for dialect in maps.installed()):
        return None
    return config.get("model_type")


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def _settings(folder: Folder) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    config, specials, old_added, processor = (
        folder.settings(folder.confined(name)) if name in folder else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")
    )
    added = {int(number): {"content": text} for text, number in old_added.items()}
    added |= {int(number): token for number, token in config.pop("added_tokens_decoder", {}).items()}
    settings = {key: _text_of(value) for key, value in (config | specials).items() if value not in (None, "")}
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 fails on a list here
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "additional_special_tokens" in settings:
        settings["additional_special_tokens"] = list(map(_text_of, settings["additional_special_tokens"]))
    template = settings.pop("chat_template", None) or processor.get("chat_template")
    if "chat_template.jinja" in folder:
        template = folder.text(folder.confined("chat_template.jinja"))
    if others := (more := folder / "additional_chat_templates").files_like(r"(.+)\.jinja"):
        texts = {"default": template} | {found[1]: more.text(more.confined(found[0])) for found in others}
        template = [{"name": name, "template": text} for name, text in texts.items() if text]
    for key in ("auto_map", "backend", "is_local", "local_files_only", "sp_model_kwargs", "from_slow"):
        settings.pop(key, None)
    return publishable(settings) | ({"chat_template": template} if template else {}), added


def _read(folder: Folder, name: str, hints: Hints) -> SourceTokenizer:
    original = SourceTokenizer(str(folder), *_settings(folder))
    named = original.settings.get("tokenizer_class", "")
    own_files = {found[0] for found in folder.files_like(OWN_FILES)}
    if name.startswith("tekken"):
        _read_tekken(original, folder, name)
    elif name.endswith((".json", ".txt")) or name == "spiece.model":
        if name == "vocab.json" and "merges.txt" in folder:
            _complete(original, VocabularyFile.MERGES, folder.settings(name), hints)
        _read_through_transformers(original, folder, name)
    elif TIKTOKEN_LINE.match(content := folder.content(name)):
        _read_tiktoken(original, content, hints)
    elif not is_rebuilding_class(named) and library.is_known_class(named):
        _read_through_transformers(original, folder, name)
    else:
        read_sentencepiece(original, content)
    if original.named is not None:
        own_files |= {file for file in original.named.vocab_files_names.values() if file in folder}
    own_files -= {"tokenizer.json", "tokenizer_config.json"}
    for file in folder.files(map(folder.confined, sorted(own_files)), may_be_empty=True):
        # Readers take any tokenizer.model for sentencepiece's.
        if not TIKTOKEN_LINE.match(file.bytes_at(0, min(file.size, 200))):
            original.own_files[file.name] = file
    return original


def _completion(original: SourceTokenizer, kind: VocabularyFile, hints: Hints) -> Completion | None:
    bare = BareVocabulary(kind, hints.architecture, {**hints.settings, **original.settings})
    return next(filter(None, (family.complete(bare) for family in maps.offered(TokenizerFamily))), None)


def _complete(original: SourceTokenizer, kind: VocabularyFile, vocabulary: Mapping[Any, int], hints: Hints) -> None:
    """Add the tokens that only the tokenizer's code has."""
    completion = _completion(original, kind, hints)
    if original.added or completion is None:
        return
    new = [text for text in (*completion.special, *completion.ordinary) if text not in vocabulary]
    ids = {**vocabulary, **{text: len(vocabulary) + offset for offset, text in enumerate(new)}}
    for text in (*completion.special, *completion.ordinary):
        original.added[ids[text]] = {"content": text, "special": text in completion.special}
    roles = {key: text for key, text in hints.settings.items() if key in ROLE_SETTINGS and text in ids}
    original.settings = {**completion.settings, **roles, **original.settings}
    if isinstance(hints.settings.get("chat_template"), str):
        original.settings.setdefault("chat_template", hints.settings["chat_template"])
    original.stops = list(completion.stops)


def read_sentencepiece(original: SourceTokenizer, content: bytes) -> None:
    import sentencepiece

    model, settings = sentencepiece.SentencePieceProcessor(model_proto=content), original.settings
    original.backend = library.convert_sentencepiece(content, settings.get("legacy", True))
    original.encode, original.encoder = model.encode, "sentencepiece"
    if settings.get("legacy") is False:  # a space is then put only before the whole text, and only if it has none
        unprefixed = sentencepiece.SentencePieceProcessor(model_proto=content + WITHOUT_DUMMY_PREFIX)
        original.encode = lambda text: unprefixed.encode(text) if text.startswith(" ") else model.encode(text)
        original.encode_after_special = unprefixed.encode
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id(), "pad": model.pad_id()}
    settings |= {
        f"{role}_token": model.id_to_piece(n) for role, n in ids.items() if n >= 0 and f"{role}_token" not in settings
    }
    class_name = settings.get("tokenizer_class") or _default_class(VocabularyFile.SENTENCEPIECE)
    original.ends = ends_of(settings, adds_bos=is_rebuilding_class(class_name))


def ends_of(settings: dict[str, Any], adds_bos: bool) -> tuple[list[str], list[str]]:
    before, after = [], []
    if settings.get("add_bos_token", adds_bos) and "bos_token" in settings:
        before = [settings["bos_token"]]
    if settings.get("add_eos_token") and "eos_token" in settings:
        after = [settings["eos_token"]]
    return before, after


def _tiktoken_encoder(ranks: dict[bytes, int], pattern: str, offset: int = 0) -> Callable[[str], list[int]]:
    import tiktoken

    encoding = tiktoken.Encoding("source", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return lambda text: [rank + offset for rank in encoding.encode_ordinary(text)]


def _read_tiktoken(original: SourceTokenizer, content: bytes, hints: Hints) -> None:
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, filter(None, content.splitlines()))}
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("tokens are missing")
    completion = _completion(original, VocabularyFile.TIKTOKEN, hints) or Completion(())
    original.backend, pattern = library.convert_tiktoken(ranks, completion.pattern)
    original.encode = encode = _tiktoken_encoder(ranks, pattern)
    original.encoder = "tiktoken"
    if completion.composes:
        original.backend.normalizer = tokenizers.normalizers.NFC()
        original.encode = lambda text: encode(unicodedata.normalize("NFC", text))
    _complete(original, VocabularyFile.TIKTOKEN, ranks, hints)
    original.ends = ends_of(original.settings, adds_bos=True)


def _read_tekken(original: SourceTokenizer, folder: Folder, name: str) -> None:
    tekken = folder.settings(name)
    specials, size = (tekken["config"][key] for key in ("default_num_special_tokens", "default_vocab_size"))
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in tekken["vocab"][: size - specials]}
    named = [token["token_str"] for token in tekken.get("special_tokens") or ()] or TEKKEN_NAMED.split()
    names = named + [f"<SPECIAL_{number}>" for number in range(len(named), min(specials, size, 100_000))]
    shifted = {token: rank + specials for token, rank in ranks.items()}
    spec = json.loads(library.convert_tiktoken(shifted, tekken["config"]["pattern"])[0].to_str())
    spec["model"]["vocab"] |= {text: number for number, text in enumerate(names)}  # they go before the ordinary tokens
    original.backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    original.backend.add_special_tokens(names)
    original.encode, original.encoder = _tiktoken_encoder(ranks, tekken["config"]["pattern"], specials), "tiktoken"
    original.settings = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", **original.settings}
    original.ends = ends_of(original.settings, adds_bos=True)


def _read_through_transformers(original: SourceTokenizer, folder: Folder, name: str) -> None:
    settings, is_whole = original.settings, name.endswith(".json") and not name.startswith("vocab")
    names = [] if is_whole else [name, *(found[0] for found in folder.files_like(COMPANIONS))]
    files = {name: folder.content(folder.confined(name)) for name in names}
    if is_whole:
        files["tokenizer.json"] = folder.text(name).encode()
    if not library.is_known_class(settings.get("tokenizer_class", "")):
        settings.pop("tokenizer_class", None)
    model_type = None if "tokenizer_class" in settings else _model_type(folder)
    if not model_type:
        settings.setdefault(
            "tokenizer_class", "PreTrainedTokenizerFast" if is_whole else _default_class(VocabularyFile.MERGES)
        )
    config = {**settings, "added_tokens_decoder": {n: {"special": True} | t for n, t in original.added.items()}}
    original.named = named = library.load_auto(
        files | {"tokenizer_config.json": json.dumps(config).encode()}, model_type
    )
    settings |= {f"{role}_token": token for role in ROLES if (token := getattr(named, f"{role}_token"))}
    settings |= {"tokenizer_class": type(named).__name__, "model_input_names": named.model_input_names}
    original.encode, original.encoder = named.encode, type(named).__name__
    if is_whole:  # a class may rebuild the pipeline in its own way, and the file is what the source used
        whole = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        original.backend, original.encoder = whole, "tokenizer.json"
        whole.no_padding()
        whole.no_truncation()
        original.encode = lambda text: whole.encode(text, add_special_tokens=original.ends is None).ids
        if is_rebuilding_class(type(named).__name__) and "add_bos_token" in settings:
            original.ends = ends_of(settings, adds_bos=True)
            # Early files mark </s> as normalised, which hides it after a word. The model was trained without that.
            specials = [
                token.content
                for token in whole.get_added_tokens_decoder().values()
                if token.special and token.normalized
            ]
            whole.add_special_tokens([tokenizers.AddedToken(text, normalized=False, special=True) for text in specials])
    elif named.is_fast:
        original.backend = named.backend_tokenizer
