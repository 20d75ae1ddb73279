"""Keeping this machine's paths and tokens out of files that may be published."""

import re
from typing import Any

TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
LOCAL_PATH = re.compile(r"(/[^/\n]+){2,}/?|(~|\.\.?)/.*|[A-Za-z]:\\.*|file://.*")
PATH_OR_SECRET_KEY = re.compile(r"_?name_or_path|\w+_(file|dir)|(use_auth_|hub_|hf_)?token")
LABELS = ("id2label", "label2id")


def publishable(value: Any) -> Any:
    """Settings without the entries that name a place on this machine, or hold a token."""
    if isinstance(value, dict):
        kept = {key: inner for key, inner in value.items() if not is_private(key, inner)}
        return {key: inner if key in LABELS else publishable(inner) for key, inner in kept.items()}
    if isinstance(value, list):
        return [publishable(inner) for inner in value if not is_private("", inner)]
    return value


def is_private(key: object, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return bool(PATH_OR_SECRET_KEY.fullmatch(str(key)) or LOCAL_PATH.fullmatch(value) or TOKEN.search(value))
