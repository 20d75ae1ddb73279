"""Each option's spelling and help, written once for all commands."""

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from porting.errors import BadInput

PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


def _text(metavar: str, about: str, *names: str) -> tuple[Any, Any]:
    return Annotated[str | None, typer.Option(*names, metavar=metavar, help=about, show_default=False)], None


def _texts(metavar: str, about: str, name: str) -> tuple[Any, Any]:
    return Annotated[list[str] | None, typer.Option(name, metavar=metavar, help=about, show_default=False)], None


def _count(about: str, name: str) -> tuple[Any, Any]:
    return Annotated[int | None, typer.Option(name, metavar="N", help=about, show_default=False)], None


def _switch(about: str, *names: str) -> tuple[Any, Any]:
    return Annotated[bool | None, typer.Option(*names, help=about, show_default=False)], None


FLAGS = {
    "source": _text("SOURCE", "The checkpoint that the model should equal.", "--source"),
    "like": _text("CHECKPOINT", "Write its files, names, dtypes, ranks and settings.", "--like"),
    "to": _text("FORMAT", "meta, megatron, megatron-dist, mindspore or paddle.", "--to"),
    "tensor_parallel": _count("With --to: tensor ranks. Default: 1.", "--tensor-parallel"),
    "pipeline_parallel": _count("With --to: pipeline stages. Default: 1.", "--pipeline-parallel"),
    "expert_parallel": _count("With --to: expert ranks. Default: 1.", "--expert-parallel"),
    "config": _text("PATH_OR_REPO", "The model's config, if none lies with the source.", "--config"),
    "tokenizer": _text("PATH_OR_REPO", "The model's tokenizer, if none lies with the source.", "--tokenizer"),
    "vision_tower": _text("PATH_OR_REPO", "LLaVA's CLIP model.", "--vision-tower"),
    "delta": _text("PATH_OR_REPO", "A delta to add; SOURCE is then its base.", "--delta"),
    "lora": _texts(
        "PATH_OR_REPO", "A LoRA adapter to merge; SOURCE is then its base. Several apply in order.", "--lora"
    ),
    "tag": _text("STEP", "Which step of a run. Default: the latest.", "--tag", "-t"),
    "revision": _text("REVISION", "Of a SOURCE on the Hub.", "--revision"),
    "subfolder": _text("FOLDER", "Inside SOURCE.", "--subfolder"),
    "map": _text("NAME_OR_FILE", "Another map than the detected one, or your own.", "--map"),
    "set": _texts("KEY=VALUE", "A config value or source fact that the files lack or get wrong.", "--set"),
    "drop": _texts("GLOB", "Source tensors or files to leave out.", "--drop"),
    "ignore_setting": _texts(
        "NAME", "A recorded setting that no map knows and that changes nothing.", "--ignore-setting"
    ),
    "dtype": _text("DTYPE", "float32, float16 or bfloat16. Default: as stored.", "--dtype"),
    "trust_remote_code": _switch("Run model code that lies in the source.", "--trust-remote-code"),
    "draft_map": _text("FILE", "Write a first map, guessed from names and shapes.", "--draft-map"),
    "prefix": _text("TEXT", "Put this before every tensor's name.", "--prefix"),
    "exclude_frozen_parameters": _switch(
        "Leave out ZeRO's frozen parameters.", "--exclude-frozen-parameters", "--exclude_frozen_parameters"
    ),
    "safe_serialization": _switch("As DeepSpeed spells it; a folder is always safetensors.", "--safe_serialization"),
    "max_shard_size": _text("SIZE", "Default: 5GB.", "--max-shard-size", "--max_shard_size"),
    "overwrite": _switch("Replace the model in OUTPUT, or in a repo that is an input.", "--overwrite"),
    "reference": _text("REF", "Recorded logits, or a transformers model, to compare with.", "--reference"),
    "dataset": _text("NAME", "Text to score: a dataset id or a file.", "--dataset"),
    "allow_untrained": _switch("Accept a model that predicts text no better than chance.", "--allow-untrained"),
    "plot": _text("FILE", "Draw the error by layer.", "--plot"),
    "verify": _switch("Skip the forward passes, the NaN scan and the checksums.", " /--no-verify"),
    "device": _text("DEVICE", "For the forward passes. Default: cpu.", "--device"),
    "workers": _count("Threads. Default: up to 4.", "--workers"),
    "push_to_hub": _text("REPO", "Push the checked model. OUTPUT may then be left out.", "--push-to-hub"),
    "private": _switch("A new repo is private unless --public.", "--private/--public"),
    "branch": _text("NAME", "Push to this branch.", "--branch"),
    "create_pr": _switch("Push as a pull request.", "--create-pr"),
    "commit_message": _text("TEXT", "For the push.", "--commit-message"),
    "json": _switch("Print the report as JSON.", "--json"),
    "quiet": _switch("Print only failures.", "--quiet", "-q"),
    "debug": _switch("Show tracebacks.", "--debug", "-d"),
}


def taking(names: Iterable[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command these flags as keyword arguments, beside --json, --quiet and --debug."""
    wanted = {*names, "json", "quiet", "debug"}

    def decorate(command: Any) -> Any:
        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.kind != p.VAR_KEYWORD]
        flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in FLAGS.items()
            if name in wanted
        ]
        command.__signature__ = inspect.Signature(own + flags)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        return command

    return decorate


def parse_settings(pairs: list[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise BadInput(f"--set {pair}: write it as KEY=VALUE.")
        settings[key] = text if key.endswith("_version") else _parsed(text)  # 1.10 is no number
    return settings


def _parsed(text: str) -> Any:
    try:
        return json.loads(PYTHON_WORDS.get(text, text))
    except ValueError:
        return text
