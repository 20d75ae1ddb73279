"""Meta's and Mistral's `consolidated` files."""

import hashlib
import re
from functools import partial

from porting.containers import read_file
from porting.errors import damaged
from porting.sources.base import Rank, Request, Saved, Source, counted, numbered_files
from porting.sources.plain import MODELS, read_weights
from porting.sources.state import weights_in
from porting.tensors import File

RANK = r"consolidated\.(\d+)\.pth"
SINGLE = r"consolidated(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
rank_file = "consolidated.{:02d}.pth".format


def _check_md5(file: File, expected: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in file.pieces():
        digest.update(piece)
    if digest.hexdigest() != expected.lower():
        raise damaged(file.path, "its MD5 is not the one in checklist.chk (remove that list if you changed the file)")


def read(request: Request) -> Saved | None:
    folder = request.folder
    # A Hub repo often holds transformers' files too, with the config and tokenizer that belong to them.
    if request.file is None and any(name in folder or f"{name}.index.json" in folder for name in MODELS):
        return None
    if request.points_at(SINGLE):
        saved = read_weights(Request(folder, request.file or folder.files_like(SINGLE)[0][0], request.beside))
        assert saved
    elif request.points_at(RANK):
        files = numbered_files(folder, RANK, rank_file)
        ranks = [Rank(file.path.name, weights_in(read_file(file), file.path)[0]) for file in files]
        saved = Saved("", "", ranks, files)
    else:
        return None
    saved.framework, saved.rank_file = "meta", rank_file
    saved.description = f"Meta consolidated files, {counted(len(saved.ranks), 'rank')}"
    saved.took_config = "dim" in (request.config or {})
    saved.settings = request.config if saved.took_config else request.settings("params.json")
    if "tokenizer.model" in folder.parent and "config.json" not in folder.parent:  # as Llama 1 and 2 download
        saved.beside = [folder.parent]
    if "checklist.chk" in folder:
        listed = re.findall(r"^([0-9a-fA-F]{32}) [ *](?:\./)?(\S+)", folder.text("checklist.chk"), re.MULTILINE)
        sums = {name: md5 for md5, name in listed}
        saved.checksums = [partial(_check_md5, f, sums[f.path.name]) for f in saved.files if f.path.name in sums]
    return saved


SOURCE = Source("Meta", "consolidated files of Llama 1 to 3.3, Mistral and Mixtral", f"{RANK}|{SINGLE}", read)
