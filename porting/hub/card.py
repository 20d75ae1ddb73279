"""The model card. It ends in a digest of itself, which tells a card of ours from one that someone wrote or edited."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from porting.model_files import CARD
from porting.report import Report
from porting.storage import Folder
from porting.storage.text import parse_yaml

SEAL = re.compile(r"(.*)<!-- port-model (\w+) -->\n", re.DOTALL)
FRONT_MATTER = re.compile(r"---\r?\n(.{0,20000}?\n)---", re.DOTALL)
CHECKS_TABLE = re.compile(r"^\| Check \| Result \| Detail \|\r?\n(\|.*(\n|$))+", re.MULTILINE)
LOCAL_SNIPPET = re.compile(r'(?<=from_pretrained\()"(\.|THIS_REPO_OR_FOLDER)"')
TASKS = {"AutoModelForCausalLM": "text-generation", "AutoModelForImageTextToText": "image-text-to-text"}
REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
DEQUANTISED = "These weights were dequantised. They have the precision of their codes, not that of the original model."
RELATIONS = ("adapter", "merge", "quantized", "finetune")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def is_generated(card: str) -> bool:
    sealed = SEAL.fullmatch(card)
    return bool(sealed and _digest(sealed[1]) == sealed[2])


def _as_text(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    return "`" + re.sub(r"[`|<>]|[^ \w!-~]", " ", text) + "`"


def card_in(folder: Folder) -> str | None:
    if not folder.files_like(re.escape(CARD)):
        return None
    return folder.file(CARD, may_be_empty=True).content().decode("utf-8-sig", "replace")


def _front_matter(card: str | None) -> dict[str, Any]:
    found = FRONT_MATTER.match(card or "")
    try:
        values = parse_yaml(found[1]) if found else None
    except yaml.YAMLError, RecursionError, ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def _licence(stated: dict[str, Any]) -> dict[str, str]:
    licence = {}
    for key in ("license", "license_name"):
        if isinstance(stated.get(key), str) and re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", stated[key]):
            licence[key] = stated[key]
    if isinstance(stated.get("license_link"), str) and stated["license_link"].startswith("https://"):
        licence["license_link"] = stated["license_link"]
    return licence if "license" in licence else {}


def _lineage(stated: dict[str, Any]) -> dict[str, str]:
    base, relation = stated.get("base_model"), stated.get("base_model_relation")
    if isinstance(base, list) and len(base) == 1:
        base = base[0]
    if not (isinstance(base, str) and REPO_NAME.fullmatch(base)):
        return {}
    return {"base_model": base, "base_model_relation": relation} if relation in RELATIONS else {"base_model": base}


def stated_in(card: str | None) -> dict[str, str]:
    """The licence and the base model, as far as a card gives them in a form that the Hub takes."""
    stated = _front_matter(card)
    return _licence(stated) | _lineage(stated)


def licence_of(folders: Iterable[Folder]) -> dict[str, str]:
    """What the sources' own cards state, if they agree. A checkpoint itself does not tell."""
    stated = [licence for folder in folders if (licence := _licence(_front_matter(card_in(folder))))]
    return stated[0] if stated and all(licence == stated[0] for licence in stated) else {}


def lineage_of(base: str | None, is_tuned: bool, source: Folder) -> dict[str, str]:
    """`base` is the source's repo, if that is known. The Hub has no word for a conversion, so that gets no relation."""
    if base and is_tuned:
        return {"base_model": base, "base_model_relation": "finetune"}
    if base:
        return {"base_model": base}
    return {} if is_tuned else _lineage(_front_matter(card_in(source)))


def _checks_table(report: Report) -> str:
    rows = [
        f"| {_as_text(check.name)[1:-1]} | {check.status} | {_as_text(check.detail)} |\n" for check in report.checks
    ]
    return "| Check | Result | Detail |\n| --- | --- | --- |\n" + "".join(rows)


def _snippet(report: Report, repo: str | None, has_tokenizer: bool) -> str:
    classes = {"model": report.auto_class}
    if has_tokenizer:
        takes_images = report.auto_class == "AutoModelForImageTextToText"
        classes |= {"processor": "AutoProcessor"} if takes_images else {"tokenizer": "AutoTokenizer"}
    arguments = f'"{repo or "."}"'
    if report.needs_remote_code:
        arguments += ", trust_remote_code=True"
    lines = [f"from transformers import {', '.join(map(str, classes.values()))}", ""]
    lines += [f"{variable} = {name}.from_pretrained({arguments})" for variable, name in classes.items()]
    return "```python\n" + "\n".join(lines) + "\n```"


def model_card(report: Report, stated: dict[str, str], repo: str | None, has_tokenizer: bool) -> str:
    """Without a `repo`, it is the card of a folder."""
    data = ModelCardData(
        library_name="transformers", pipeline_tag=TASKS.get(report.auto_class or ""), tags=["port-model"]
    )
    for key, value in stated.items():
        if not (key.startswith("base_model") and stated["base_model"] == repo):
            data[key] = value
    inputs = ["| Input | Name | Format |", "| --- | --- | --- |"]
    for entry in report.inputs:
        inputs.append(f"| {entry.role} | {_as_text(entry.name)} | {entry.format and _as_text(entry.format)} |")
    paragraphs = [
        f"---\n{data.to_yaml()}\n---",
        f"# {repo or report.architecture}",
        f"`{report.architecture}` with {report.parameters:,} parameters in {report.dtype}, "
        f"converted with port-model {report.tool_version}.",
        _snippet(report, repo, has_tokenizer),
        "## Made from",
        "\n".join(inputs),
        *([DEQUANTISED] if any("dequantised from" in entry.format for entry in report.inputs) else []),
        "## Checks",
        _checks_table(report).rstrip("\n"),
        "`port_report.json` gives the origin of every tensor and config value.",
    ]
    text = "\n\n".join(paragraphs) + "\n\n"
    return f"{text}<!-- port-model {_digest(text)} -->\n"


def brought_up_to_date(card: str, report: Report, repo: str | None) -> str:
    """An edited card keeps its text, but its table of checks must speak of the weights beside it."""
    table = _checks_table(report) if report.checks else ""
    card = CHECKS_TABLE.sub(lambda _: table, card)
    return LOCAL_SNIPPET.sub(f'"{repo}"', card) if repo else card
