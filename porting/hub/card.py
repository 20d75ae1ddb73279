"""The model card. It ends in a digest of itself, which tells a card of ours from one that someone wrote or edited."""

import hashlib
import re
from collections.abc import Iterable

import yaml
from huggingface_hub import ModelCardData

from porting.folders import Folder, parse_yaml
from porting.report import Report

SEAL = re.compile(r"(.*)<!-- port-model (\w+) -->\n", re.DOTALL)
TASKS = {"AutoModelForCausalLM": "text-generation", "AutoModelForImageTextToText": "image-text-to-text"}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def is_generated(card: str) -> bool:
    sealed = SEAL.fullmatch(card)
    return bool(sealed and _digest(sealed[1]) == sealed[2])


def _as_text(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    return "`" + re.sub(r"[`|<>]|[^ \w!-~]", " ", text) + "`"


def licence_of(folders: Iterable[Folder]) -> dict[str, str]:
    """What the sources' own cards state, if they agree. A checkpoint itself does not tell."""
    stated = []
    for folder in filter(lambda folder: folder.files_like(r"README\.md"), folders):
        card = folder.file("README.md", may_be_empty=True).path.read_text("utf-8-sig", "replace")
        try:
            head = parse_yaml(found[1]) if (found := re.match(r"---\n(.{0,20000}?\n)---", card, re.DOTALL)) else None
        except (yaml.YAMLError, RecursionError, ValueError):
            continue
        if isinstance(head, dict) and isinstance(head.get("license"), str):
            names = {key: head[key] for key in ("license", "license_name") if isinstance(head.get(key), str)}
            licence = {key: name for key, name in names.items() if re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", name)}
            link = head.get("license_link")
            stated.append(
                licence | ({"license_link": link} if isinstance(link, str) and link.startswith("https://") else {})
            )
    return stated[0] if stated and all(licence == stated[0] for licence in stated) else {}


def model_card(report: Report, licence: dict[str, str]) -> str:
    source = report.inputs[0]
    data = ModelCardData(
        library_name="transformers", pipeline_tag=TASKS.get(report.auto_class or ""), tags=["port-model"]
    )
    for key, value in licence.items():
        data[key] = value
    if source.repo and any(entry.role in ("delta", "lora") for entry in report.inputs):
        data["base_model"] = source.repo
    remote_code = ", trust_remote_code=True" * report.needs_remote_code
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"# {report.architecture}\n",
        f"{report.parameters:,} parameters in {report.dtype}, converted with port-model {report.tool_version}.\n",
        f"```python\nfrom transformers import {report.auto_class}\n",
        f'model = {report.auto_class}.from_pretrained("THIS_REPO_OR_FOLDER"{remote_code})\n```\n',
        "| Input | Name | Format |\n| --- | --- | --- |",
        *(
            f"| {entry.role} | {_as_text(entry.name)} | {entry.format and _as_text(entry.format)} |"
            for entry in report.inputs
        ),
        "\n| Check | Result | Detail |\n| --- | --- | --- |",
        *(f"| {check.name} | {check.status} | {_as_text(check.detail)} |" for check in report.checks),
        "\n`port_report.json` gives the origin of every tensor and config value.\n\n",
    ]
    text = "\n".join(lines)
    return f"{text}<!-- port-model {_digest(text)} -->\n"
