"""`consolidated` files beside a params.json, as Meta releases them."""

import hashlib
import re
from collections.abc import Callable, Collection
from functools import partial

from porting.containers import read_file
from porting.errors import Damaged, counted, reading
from porting.sources.base import AdapterForm, Checksum, Format, Rank, RawCheckpoint, Request, RunLayout, numbered_files
from porting.sources.plain import MODELS, read_weights
from porting.sources.state import weights_in
from porting.storage import File, Folder, each
from porting.storage.text import with_numbers

RANK = r"consolidated\.(\d+)\.pth"
SINGLE = r"consolidated(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
ADAPTER = "lora.safetensors"
rank_file = "consolidated.{:02d}.pth".format


def _check_md5(folder: Folder, file: File, expected: str, checklist: str, advance: Callable[[float], None]) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    done = 0
    for piece in file.pieces():
        digest.update(piece)
        done += len(piece)
        if done < file.size:
            advance(done / file.size)
    if digest.hexdigest() == expected:
        return
    if file.path.suffix == ".json":  # git and editors change the line ends, and no setting with them
        text = folder.text(file.name).rstrip()
        if expected in [hashlib.md5((text + end).encode(), usedforsecurity=False).hexdigest() for end in ("", "\n")]:
            return
    on_purpose = "give it with --config" if file.name == "params.json" else f"remove its line from {checklist}"
    raise Damaged(
        f"{file}: its MD5 is not the one in {checklist}. "
        f"Copy or download it again; if you changed it on purpose, {on_purpose}."
    )


def _checksums(folder: Folder, checklist: str, unused: Collection[str] = ()) -> list[Checksum]:
    """For each listed file that is here, the smallest first. One that is needed and absent is refused elsewhere."""
    if checklist not in folder:
        return []
    lines = re.findall(r"^([0-9a-fA-F]{32}) [ *](?:\./)?(\S+)", folder.text(checklist), re.MULTILINE)
    sums = {name: md5.lower() for md5, name in lines if name in folder and name not in (checklist, *unused)}
    files = sorted(folder.files(sums, may_be_empty=True), key=lambda file: file.size)
    return [partial(_check_md5, folder, file, sums[file.name], checklist) for file in files]


def add_params(raw: RawCheckpoint, request: Request) -> None:
    raw.framework = "meta"
    raw.took_config = "dim" in (request.config or {})
    raw.settings = request.config if raw.took_config else request.settings("params.json")


def _adapter_form(raw: RawCheckpoint) -> AdapterForm:
    with reading(f"the params.json beside {raw.files[0]}", "that of a LoRA, with lora.rank and lora.scaling"):
        lora = with_numbers((raw.settings or {})["lora"])
        return AdapterForm({"r": lora["rank"], "lora_alpha": lora["scaling"] * lora["rank"]})


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    # A Hub repo often holds transformers' files too, with the config and tokenizer that belong to them.
    if request.file is None and any(name in folder or f"{name}.index.json" in folder for name in MODELS):
        return None
    is_adapter = request.points_at(re.escape(ADAPTER)) and request.settings("params.json") is not None
    if is_adapter and (request.wants_adapter or not request.points_at(f"{SINGLE}|{RANK}")):
        raw = read_weights(Request(folder, ADAPTER, request.side_folders))
        assert raw
    elif request.points_at(SINGLE):
        raw = read_weights(Request(folder, request.file or folder.files_like(SINGLE)[0][0], request.side_folders))
        assert raw
    elif request.points_at(RANK):
        files = numbered_files(folder, RANK, rank_file)
        ranks = each(lambda file: Rank(file.name, weights_in(read_file(file), file).tensors), files)
        raw = RawCheckpoint("", "", ranks, files, shares={str(file): rank.tensors for file, rank in zip(files, ranks)})
    else:
        return None
    add_params(raw, request)
    raw.rank_file = rank_file
    raw.description = f"Meta consolidated files, {counted(len(raw.ranks), 'rank')}"
    if raw.files[0].name == ADAPTER:
        raw.description, raw.adapter = "mistral-finetune's adapter", _adapter_form(raw)
    if "tokenizer.model" in folder.parent and "config.json" not in folder.parent:  # as Meta's first downloads lie
        raw.side_folders = [folder.parent]
    raw.checksums = _checksums(folder, "checklist.chk", unused=["params.json"] if raw.took_config else [])
    for place in (folder, *raw.side_folders):
        raw.checksums += _checksums(place, "tokenizer_checklist.chk")
    return raw


FORMAT = Format(
    "Meta",
    "consolidated files, as Meta and Mistral release them",
    f"{RANK}|{SINGLE}",
    read,
    runs=RunLayout(inner_folders="original", settings_files=("params.json",)),
)
