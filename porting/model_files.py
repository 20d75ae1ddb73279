"""Which files of a folder or a repo make up a model. Only these are pushed, and only these are ever replaced."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from zlib_ng import zlib_ng

from porting.errors import BadInput, cause_of
from porting.storage import File, Folder

CARD = "README.md"
WEIGHTS = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)"
    r"(\.index\.json)?|adapter_config\.json"
)
SETTINGS = re.compile(
    r"((generation|preprocessor|video_preprocessor|processor|audio_tokenizer|sentence_\w+)_)?config\.json"
    r"|config_sentence_transformers\.json|modules\.json"
)
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer|tekken|entity_vocab|emoji)\.json"
    r"|vocab\.(json|txt)|merges\.txt|bpe\.codes|(source|target)\.spm|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
LICENCE = re.compile(
    r"(?i)([a-z0-9]+[-_ ])*(licen[cs]es?|copying|notices?|use[-_]policy)([-_ ][a-z0-9-]+)?(\.(md|txt|pdf|rst))?"
)


def is_loaded(name: str) -> bool:
    """Whether transformers or one of its readers would load a file of this name, were it there."""
    return any(pattern.fullmatch(name) for pattern in (WEIGHTS, SETTINGS, TOKENIZER))


def loaded_files(folder: Folder) -> list[str]:
    names = [found[0] for found in folder.files_like(".*")]
    templates = "additional_chat_templates"
    names += [f"{templates}/{found[0]}" for found in (folder / templates).files_like(".*")]
    return [name for name in names if is_loaded(name)]


def _imported_modules(source: str, label: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"{label} is not valid Python ({cause_of(error)}).") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            yield from [node.module] if node.module else (alias.name for alias in node.names)


def code_files(folder: Folder, references: Iterable[object]) -> list[str]:
    """The modules that an `auto_map`'s references name, and those that they import. Nothing is run."""
    pending = [
        reference.rpartition("--")[2].rpartition(".")[0] for reference in references if isinstance(reference, str)
    ]
    names: list[str] = []
    while pending:
        name = pending.pop() + ".py"
        if name in folder and name not in names:
            names.append(name)
            pending += _imported_modules(folder.text(folder.confined(name)), f"{folder}/{name}")
    return sorted(names)


def auto_map_references(settings: dict[str, object]) -> list[object]:
    """A tokenizer's entry is a pair, of a slow class and a fast one."""
    auto_map = settings.get("auto_map") or {}
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    return [reference for entry in entries for reference in (entry if isinstance(entry, list) else [entry])]


def crc_digest(crc: int) -> str:
    return f"crc32:{crc:08x}"


def digest_of(name: str, pieces: Iterable[bytes | bytearray]) -> str:
    """Shards get a CRC, which the writer's threads can add up as they go. SHA-256 takes the bytes only in order."""
    if PurePosixPath(name).suffix == ".safetensors":
        crc = 0
        for piece in pieces:
            crc = zlib_ng.crc32(piece, crc)
        return crc_digest(crc)
    sha = hashlib.sha256()
    for piece in pieces:
        sha.update(piece)
    return f"sha256:{sha.hexdigest()}"


def digest_of_file(file: File) -> str:
    return digest_of(file.name, file.pieces())
