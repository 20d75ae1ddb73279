"""What goes out of a finished folder: a list of files, cleaned of what is private."""

import json
import re
from dataclasses import replace

from huggingface_hub import get_token

from porting.errors import BadInput
from porting.files.carried import MODULES, sentence_modules
from porting.hub import card
from porting.model_files import CARD, LICENCE, WEIGHTS, auto_map_references, code_files, digest_of, loaded_files
from porting.publishable import ASSIGNED_SECRET, KNOWN_SECRET, publishable
from porting.report import FILE_NAME, Report
from porting.sources.base import Request
from porting.sources.plain import entry_file, read_weights, written_by
from porting.storage import File, Folder

PICTURE = re.compile(r"""(?:!\[[^\]]*\]\(|<img[^>]*src=["'])(?:\./)?([\w./-]+\.(?:png|jpe?g|gif|svg|webp))""")
SCANNED_SUFFIXES = (".json", ".py", ".md", ".jinja")


def _is_in(folder: Folder, name: str) -> bool:
    parent, _, last = name.rpartition("/")
    return bool((folder / parent).files_like(re.escape(last)))


def _weight_files(folder: Folder) -> list[str]:
    request = Request(folder, None, [])
    is_finished = "config.json" in folder and written_by(request) in ("pt", "safetensors")
    if not (is_finished and (raw := read_weights(request))):
        raise BadInput(f"{folder} is no finished model, with config.json and safetensors. Convert it first.")
    return [str(entry_file(request)), *(str(file.path.relative_to(folder.path)) for file in raw.files)]


def model_files(folder: Folder, report: Report) -> list[str]:
    """All that loading the folder reads, and all that its report names. Weights that nothing loads stay behind."""
    loaded = [name for name in loaded_files(folder) if name.startswith("adapter_") or not WEIGHTS.fullmatch(name)]
    names = [*_weight_files(folder), *loaded]
    names += [name for name in report.digests if _is_in(folder, folder.confined(name))]
    for name in loaded:
        if name.endswith("config.json"):
            names += code_files(folder, auto_map_references(folder.settings(name)))
    if MODULES in folder:
        names += [name for name, _ in sentence_modules(folder, folder)]
    names += [found[0] for found in folder.files_like(LICENCE.pattern)]
    return list(dict.fromkeys(names))


def _refuse_secrets(label: str, name: str, content: bytes) -> None:
    text, token = content.decode("latin-1"), get_token() or ""
    is_prose_or_code = name.endswith((".py", ".md"))
    if (
        (len(token) > 12 and token in text)
        or KNOWN_SECRET.search(text)
        or (is_prose_or_code and ASSIGNED_SECRET.search(text))
    ):
        raise BadInput(f"{label} holds an access token or another secret. Remove it, then push again.")


def _cleaned(folder: Folder, name: str) -> File | bytes:
    file = folder.file(folder.confined(name), may_be_empty=True)
    if not (name.endswith("config.json") or name.startswith("config_")):
        return file
    values = folder.settings(name)
    clean = publishable(values)
    return file if clean == values else (json.dumps(clean, indent=2) + "\n").encode()


def _card(folder: Folder, report: Report, repo: str, has_tokenizer: bool) -> str | None:
    text = card.card_in(folder)
    if text is not None and not card.is_generated(text):
        return card.brought_up_to_date(text, report, repo) if report.architecture else text
    if not report.architecture:
        return text and card.brought_up_to_date(text, report, repo)
    return card.model_card(report, card.stated_in(text), repo, has_tokenizer)


def outgoing(
    folder: Folder, names: list[str], report: Report, stored: Report | None, repo: str
) -> dict[str, File | bytes]:
    """The card states the checks of `report`. `stored` becomes port_report.json."""
    contents = {name: _cleaned(folder, name) for name in names}
    if stored:
        cleaned = {name: digest_of(name, [content]) for name, content in contents.items() if isinstance(content, bytes)}
        digests = {name: cleaned.get(name, digest) for name, digest in stored.digests.items()}
        contents[FILE_NAME] = replace(stored, digests=digests).publishable().to_json(stored=True).encode()
    text = _card(folder, report.publishable(), repo, "tokenizer_config.json" in contents)
    if text is not None:
        contents[CARD] = text.encode()
        for name in PICTURE.findall(text):
            if ".." not in name and not name.startswith("/") and _is_in(folder, name):
                contents[name] = folder.file(folder.confined(name))
    for name, content in contents.items():
        if name.endswith(SCANNED_SUFFIXES) or LICENCE.fullmatch(name):
            _refuse_secrets(f"{folder}/{name}", name, content if isinstance(content, bytes) else content.content())
    return contents
