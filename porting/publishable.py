"""Keeping secrets and this machine's paths out of files that may be published."""

import re
from typing import Any

HIDDEN = "***"
KNOWN_SECRET = re.compile(
    r"hf_[A-Za-z0-9]{30,}|\b(sk|rk)-[A-Za-z0-9_-]{20,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}"
    r"|\bglpat-[\w-]{20,}|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}|\bxox[abprs]-[\w-]{10,}|\bwandb_v1_\w{30,}"
    r"|\beyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}|-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|(?<=hooks\.slack\.com/)services/\S+"
)
"""Credentials that can be told by their shape."""
SECRET_IN_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?i:(password|passwd|pwd|secret|api[-_]?key|[?&_-]token|access[-_]?key|signature|credential|[?&]sig|[?&]key)"
    r"\w{0,20}=)[^\s&;]+|(?i:--[\w-]{0,20}(password|secret|api[-_]key|token) )\S+"
)
ASSIGNED_SECRET = re.compile(
    r"""(?i)(api_?key|password|secret|access_?key)\w{0,20}["']? *[=:] *["'][\w/+=-]{16,}["']"""
)
"""In code."""
ABSOLUTE_PATH = re.compile(
    r"""(?<![^\s=:,;("'\[])(~?(/[\w.@+-][^/\s]*){2,}/?|~/\S+|[A-Za-z]:\\\S+|\\\\\w\S+)|file://\S+"""
)
WHOLE_PATH = re.compile(r"(/[^/\n]+)+/?|(~|\.\.?)/.*|[A-Za-z]:[\\/].*")

PATH_KEY = re.compile(r"(?i)(\w*_)?(path|paths|file|files|dir|folder)")
SECRET_KEY = re.compile(
    r"(?i).*(password|passwd|passphrase|secret|credential|authorization|cookie|webhook"
    r"|(api|access|private|wandb|ssh|license|account)[-_]?key|(auth|api|access|hub|hf|bearer|refresh)[-_]?token).*"
    r"|token|auth|pwd"
)
MAYBE_SECRET_KEY = re.compile(r"(?i).*(key|token)")
RANDOM_TEXT = re.compile(r"(?=.*\d)[\w/+=.-]{20,}")
MODELS_OWN_TEXT = re.compile(r"id2label|label2id|chat_template|added_tokens_decoder|\w+_tokens?|prompts|prefix")
"""A label or a token may look like a path."""


def holds_secret(text: str) -> bool:
    return bool(KNOWN_SECRET.search(text) or SECRET_IN_TEXT.search(text))


def holds_path(text: str) -> bool:
    return bool(WHOLE_PATH.fullmatch(text) or ABSOLUTE_PATH.search(text))


def redacted_secrets(text: str) -> str:
    return SECRET_IN_TEXT.sub(HIDDEN, KNOWN_SECRET.sub(HIDDEN, text))


def redacted(text: str) -> str:
    """For a sentence, which is worth keeping without the private part."""
    return ABSOLUTE_PATH.sub(HIDDEN, redacted_secrets(text))


def _is_private_text(text: str, is_models_own: bool) -> bool:
    if is_models_own:
        return bool(KNOWN_SECRET.search(text))
    return holds_secret(text) or holds_path(text)


def is_private(key: object, value: Any, is_models_own: bool = False) -> bool:
    name = str(key)
    if _is_private_text(name, is_models_own):
        return True
    if not is_models_own and value and not isinstance(value, bool):
        if SECRET_KEY.fullmatch(name) and not name.endswith(("_token_id", "_token_index")):
            return True
        if isinstance(value, str) and PATH_KEY.fullmatch(name):
            return True
        if isinstance(value, str) and MAYBE_SECRET_KEY.fullmatch(name) and RANDOM_TEXT.fullmatch(value):
            return True
    return isinstance(value, str) and _is_private_text(value, is_models_own or bool(MODELS_OWN_TEXT.fullmatch(name)))


def publishable(value: Any, is_models_own: bool = False) -> Any:
    """Settings without the entries that hold a secret or name a place on this machine, at any depth."""
    if isinstance(value, dict):
        return {
            key: publishable(inner, is_models_own or bool(MODELS_OWN_TEXT.fullmatch(str(key))))
            for key, inner in value.items()
            if not is_private(key, inner, is_models_own)
        }
    if isinstance(value, list):
        if not is_models_own and all(isinstance(word, str) for word in value) and holds_secret(" ".join(value)):
            return []  # a command line, in which a password follows its flag
        return [publishable(inner, is_models_own) for inner in value if not is_private("", inner, is_models_own)]
    return value
