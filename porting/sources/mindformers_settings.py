"""The settings of a mindformers run: a YAML file with the files that it inherits from, or a config.json."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from porting import limits
from porting.errors import BadInput, shortened, some
from porting.sources.base import Request
from porting.storage import Folder

RunSettings = dict[str, Any]
YAML = r".*\.ya?ml"


def model_settings(run: RunSettings | None) -> dict[str, Any] | None:
    """The model's settings, if the file is in mindformers' terms."""
    if run and isinstance(model := run.get("model"), dict):
        config = model.get("model_config")
        return config if isinstance(config, dict) else None
    return run if {"mindformers_version", "n_kv_heads", "theta"} & set(run or ()) else None


def tokenizer_settings(run: RunSettings | None) -> dict[str, Any]:
    processor = (run or {}).get("processor")
    tokenizer = processor.get("tokenizer") if isinstance(processor, dict) else None
    if not isinstance(tokenizer, dict):
        return {}
    return tokenizer | {"tokenizer_class": tokenizer.get("type")}


def _merged(base: Mapping[str, Any], child: Mapping[str, Any]) -> RunSettings:
    merged = dict(base)
    for key, value in child.items():
        both_nest = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_nest else value
    return merged


def _base_names(run: RunSettings) -> list[str]:
    named = run.get("base_config") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def _inherited(folder: Folder, run: RunSettings, read: list[str]) -> RunSettings:
    """A later base replaces whole sections of an earlier one, and the file itself is merged key by key."""
    bases: RunSettings = {}
    for name in _base_names(run):
        read.append(name)
        if len(read) > limits.NESTING:
            raise BadInput(f"{folder}: base_config leads in a circle, or through over {limits.NESTING} files.")
        path, home = PurePosixPath(name), folder
        for part in path.parent.parts:
            home = home.parent if part == ".." else home / part
        if path.name not in [found[0] for found in home.files_like(YAML)]:
            raise BadInput(
                f"{folder}: the run's YAML inherits settings from base_config {shortened(name)!r}, which is not there. "
                "Copy that file into place, or remove it from base_config if it says nothing of the model."
            )
        bases |= _inherited(home, home.settings(path.name), read)
    return _merged(bases, run)


def given_run(request: Request) -> RunSettings | None:
    """--config, if it is in mindformers' terms."""
    if not (request.config and request.config_folder):
        return None
    run = _inherited(request.config_folder, request.config, [])
    return run if model_settings(run) else None


def _run_in(folder: Folder) -> RunSettings | None:
    names = [found[0] for found in folder.files_like(YAML)]
    names = [name for name in names if any(key in folder.text(name) for key in ("model_config", "base_config"))]
    files = {name: folder.settings(name) for name in names}
    bases = {PurePosixPath(base).as_posix() for run in files.values() for base in _base_names(run)}
    runs = {name: _inherited(folder, run, []) for name, run in files.items() if name not in bases}
    runs = {name: run for name, run in runs.items() if model_settings(run)}
    first = next(iter(runs.values()), None)
    if any(model_settings(run) != model_settings(first) for run in runs.values()):
        raise BadInput(f"{folder}: {some(runs)} describe different models. Choose one with --config.")
    return first


def recorded_run(request: Request) -> RunSettings | None:
    config = request.settings("config.json")
    if model_settings(config):
        return config
    return next(filter(None, map(_run_in, request.side_folders)), None)
