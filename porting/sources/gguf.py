"""GGUF, whole or split. The file holds its settings and its tokenizer."""

import re
from typing import Any

from porting.containers import kind_of
from porting.containers.gguf_file import GgufContent, read_gguf
from porting.errors import BadInput, counted, reading, shortened, some
from porting.sources.base import NOTHING, Format, Rank, RawCheckpoint, Request, Tensors, require_all
from porting.sources.plain import entry_file
from porting.storage import File, Folder, each

FRAMEWORK = "gguf"
MODEL_FILE = r"(?i)(?!.*(?:mmproj|imatrix)).*\.gguf"
PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
DIVISORS = "rope_freqs.weight"
"""A tensor that is a setting."""
MOST_DIVISORS = 4096


def _first_part(name: str) -> str:
    part = PART.fullmatch(name)
    return f"{part[1]}-00001-of-{part[3]}.gguf" if part else name


def _chosen(request: Request) -> str | None:
    folder = request.folder
    if request.file:
        is_gguf = not request.file.endswith(".json") and kind_of(folder.file(request.file)) == FRAMEWORK
        return request.file if is_gguf else None
    names = list({_first_part(found[0]): found[0] for found in folder.files_like(MODEL_FILE)}.values())
    if request.tag:
        ending = re.compile(rf"(?i)(.*[-._])?{re.escape(request.tag)}(-\d+-of-\d+)?(\.gguf)?")
        names = [name for name in names if ending.fullmatch(name)]
    elif names and entry_file(request):
        return None  # an export, beside the weights that it was made from
    if len(names) > 1:
        raise BadInput(
            f"{folder}: it holds several GGUF models: {some(names, 30)}. Give one of them as the source, or the end "
            "of its name with --tag, as in --tag Q8_0."
        )
    return names[0] if names else None


def _parts(folder: Folder, name: str) -> list[File]:
    part = PART.fullmatch(name)
    if not part:
        return [folder.file(name)]
    present = [found[0] for found in folder.files_like(rf"{re.escape(part[1])}-\d{{5}}-of-{part[3]}\.gguf")]
    wanted = (f"{part[1]}-{number:05d}-of-{part[3]}.gguf" for number in range(1, int(part[3]) + 1))
    return folder.files(require_all(folder, wanted, present))


def _all_tensors(files: list[File], contents: list[GgufContent]) -> Tensors:
    tensors: Tensors = {}
    for number, (file, content) in enumerate(zip(files, contents)):
        place, count = content.metadata.get("split.no", 0), content.metadata.get("split.count") or 1
        if (place, count) != (number, len(files)):
            raise BadInput(
                f"{file}: it is part {place + 1} of {count}. Put all parts into one folder under their own names, "
                "which end as in -00001-of-00002.gguf."
            )
        tensors |= content.tensors
    counts = {content.metadata.get("split.tensors.count") or len(tensors) for content in contents}
    if counts | {sum(len(content.tensors) for content in contents)} != {len(tensors)}:
        raise BadInput(f"{files[0]}: its parts do not hold the tensors that it counts. Use the parts of one split.")
    return tensors


def _under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def read(request: Request) -> RawCheckpoint | None:
    name = _chosen(request)
    if name is None:
        return None
    files = _parts(request.folder, name)
    contents = each(read_gguf, files)
    with reading(files[0], "a GGUF model"):
        tensors, metadata = _all_tensors(files, contents), contents[0].metadata
        if metadata.get("general.type", "model") != "model" or not tensors:
            held = shortened(metadata.get("general.type", "vocabulary") if tensors else "vocabulary", 40)
            raise BadInput(f"{files[0]}: it holds no model, but a GGUF {held}. Give the model's own file.")
        architecture = metadata["general.architecture"]
        settings = _under(f"{architecture}.", metadata) | {"general.architecture": architecture}
    if DIVISORS in tensors and tensors[DIVISORS].numel <= MOST_DIVISORS:
        settings["rope_freqs"] = tensors[DIVISORS].read().flatten().tolist()
    return RawCheckpoint(
        FRAMEWORK,
        f"GGUF, {counted(len(files), 'file')}",
        [Rank(name, tensors)],
        files,
        settings,
        dequantised={name: kind for content in contents for name, kind in content.block_types.items()},
        vocabulary={"ggml.model": "none"} | _under("tokenizer.", metadata),
    )


# A run's GGUF export must not pass for one of its checkpoints, so no name gives such a folder away.
FORMAT = Format("GGUF", "llama.cpp's files, whole or split", NOTHING, read, order=90, takes_tag=True)
