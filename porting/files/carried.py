"""Files that go into the output as they are, because the model's readers need them or its licence demands it."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from porting.errors import BadInput, reading, shortened
from porting.model_files import LICENCE
from porting.sources.base import RawCheckpoint
from porting.storage import File, Folder, first_with

MODULES = "modules.json"
SENTENCE_SETTINGS = r"sentence_\w+_config\.json|config_sentence_transformers\.json"
MODULE_FILES = r".*\.(json|safetensors|txt|model)|pytorch_model\.bin"


def _licences(folder: Folder) -> Iterator[File]:
    for found in folder.files_like(LICENCE.pattern):
        yield folder.file(folder.confined(found[0]), may_be_empty=True)


def _module_files(folder: Folder, inside: PurePosixPath) -> Iterator[tuple[str, File]]:
    """A router keeps its own modules in folders below it."""
    module = folder / str(inside)
    names = [found[0] for found in module.files_like(MODULE_FILES)]
    if "model.safetensors" in names:
        names = [name for name in names if name != "pytorch_model.bin"]
    for name in names:
        yield str(inside / name), folder.file(folder.confined(str(inside / name)))
    for found in module.folders_like(r"[^.].*"):
        yield from _module_files(folder, PurePosixPath(folder.confined(str(inside / found[0]))))


def sentence_modules(folder: Folder, model_folder: Folder) -> Iterator[tuple[str, File]]:
    """sentence-transformers puts pooling and projections after the model, each in a folder of its own."""
    with reading(f"{folder}/{MODULES}", "a list of sentence-transformers' modules"):
        modules = [(str(module["path"]), str(module["type"])) for module in folder.parsed(folder.confined(MODULES))]
    for path, kind in modules:
        is_the_model = (folder / path).path == model_folder.path
        if not kind.startswith("sentence_transformers.") or (is_the_model and path not in ("", ".")):
            raise BadInput(
                f"{folder}/{MODULES}: the module {shortened(kind)!r} in {shortened(path)!r} has code of its own "
                "or holds the model itself, so it cannot come along. "
                f"To port the model without its modules, pass --drop {MODULES}."
            )
        if not is_the_model:
            yield from _module_files(folder, PurePosixPath(folder.confined(path)))
    for found in folder.files_like(rf"{SENTENCE_SETTINGS}|modules\.json"):
        yield found[0], folder.file(folder.confined(found[0]))


def _same_bytes(first: File, second: File) -> bool:
    return first.size == second.size and list(first.pieces()) == list(second.pieces())


def carried_files(inputs: Mapping[str, RawCheckpoint], drop: Sequence[str]) -> dict[str, File]:
    """By their names in the output. `inputs` is by role, and each later one changes the earlier ones."""
    carried: dict[str, File] = {}
    for role, raw in inputs.items():
        for file in (file for folder in raw.side_folders for file in _licences(folder)):
            name = PurePosixPath(file.name)
            if not _same_bytes(carried.setdefault(name.name, file), file):
                carried.setdefault(f"{name.stem}-{role.replace(' ', '-')}{name.suffix}", file)
    if not any(fnmatchcase(MODULES, glob) for glob in drop):
        for raw in reversed(list(inputs.values())):
            if folder := first_with(raw.chain, MODULES):
                return carried | dict(sentence_modules(folder, raw.chain[0]))
    return carried
