"""The commands, and the one handler that turns a failure into a message and an exit status."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

import typer

import porting
from porting.cli import differences, show
from porting.cli.flags import parse_settings, taking
from porting.cli.muting import muted_libraries
from porting.cli.progress import plain_progress, progress_bar
from porting.errors import BadInput, PortError, cause_of, did_you_mean, place_of
from porting.options import (
    CheckOptions,
    DiffOptions,
    ExportOptions,
    MergeOptions,
    PlanOptions,
    PortOptions,
    Progress,
    PushOptions,
)
from porting.report import Report

ABOUT = """Turn a checkpoint that transformers cannot load into a checked transformers model.

\b
  port-model SOURCE OUTPUT                 convert and check
  port-model SOURCE --push-to-hub REPO     convert, check and push

`port-model convert --help` lists the options."""
app = typer.Typer(
    help=ABOUT,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, a folder, a URL such as s3://, or a Hub repo id.")
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A transformers folder.")]


def _progress(is_shown: bool) -> AbstractContextManager[Progress | None]:
    if not is_shown:
        return nullcontext()
    return progress_bar() if sys.stderr.isatty() else plain_progress()


def _execute(
    job: Callable[..., Report], flags: dict[str, Any], render: Callable[[Report], Iterable[show.Line]]
) -> None:
    as_json, quiet, debug = (flags.pop(name) for name in ("json", "quiet", "debug"))
    options = {name: value for name, value in flags.items() if value is not None}
    silent = options.get("launched") and os.environ.get("RANK") != "0"
    try:
        if "set" in options:
            options["set"] = parse_settings(options["set"])
        with _progress(is_shown=not (quiet or silent)) as progress, nullcontext() if debug else muted_libraries():
            report = job(**options, progress=progress)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exc()
        status, message = _explain(error)
        partial = getattr(error, "report", None)
        show.write(show.failure(message, None if quiet else partial), sys.stderr)
        if as_json and not silent:
            print((partial or Report(problems=message.split("\n"))).to_json(), end="")
        raise typer.Exit(status) from None
    if as_json and not silent:
        print(report.to_json(), end="")
    elif not (quiet or silent):
        show.write(render(report))
    if report.problems:
        show.write(show.failure("\n".join(report.problems), None), sys.stderr)
        raise typer.Exit(BadInput.exit_status)


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, PortError):
        return error.exit_status, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted. The sources are untouched; run the same command again to resume."
    if isinstance(error, MemoryError):
        return 3, "The machine ran out of memory. Try fewer --workers."
    fault = f"{type(error).__name__} at {place_of(error)}: {cause_of(error)}"
    return (
        2,
        f"This is a fault in port-model, not in your files. {fault}. Please report it, with the output of --debug.",
    )


def _launched(context: typer.Context) -> dict[str, bool]:
    return {"launched": True} if context.obj else {}


@app.command()
@taking(PortOptions.__optional_keys__)
def convert(
    context: typer.Context,
    source: SourceArgument,
    output: Annotated[str | None, typer.Argument(metavar="OUTPUT", help="The folder to write.")] = None,
    **flags: Any,
) -> None:
    """Convert, check, and push if asked. The word `convert` may be left out."""
    flags |= {"source": source, "output": output} | _launched(context)
    _execute(porting.port, flags, lambda report: show.summary(report, output or flags["push_to_hub"]))


@app.command()
@taking([*PlanOptions.__optional_keys__, "draft_map"])
def inspect(source: SourceArgument, **flags: Any) -> None:
    """Show the plan and every problem with it. Reads no weights."""
    _execute(porting.inspect, flags | {"source": source}, show.plan)


@app.command()
@taking([*CheckOptions.__optional_keys__, "source"])
def verify(model: ModelArgument, **flags: Any) -> None:
    """Check a transformers folder or repo, alone or against its source."""
    _execute(porting.verify, flags | {"model": model}, show.summary)


@app.command()
@taking([*MergeOptions.__optional_keys__, "safe_serialization"])
def merge(
    context: typer.Context,
    source: SourceArgument,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder, or a .pt, .pth, .bin or .pdparams file.")],
    **flags: Any,
) -> None:
    """Join ranks, apply a delta and cast, under the source's own names."""
    del flags["safe_serialization"]
    _execute(porting.merge, flags | {"source": source, "output": output} | _launched(context), show.summary)


@app.command()
@taking(ExportOptions.__optional_keys__)
def export(
    source: SourceArgument,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The folder to write.")],
    **flags: Any,
) -> None:
    """Write a training framework's own files, and check them."""
    _execute(porting.export, flags | {"source": source, "output": output}, show.summary)


@app.command()
@taking(DiffOptions.__optional_keys__)
def diff(
    first: Annotated[str, typer.Argument(metavar="FIRST", help="A checkpoint of any format, such as a base.")],
    second: Annotated[str, typer.Argument(metavar="SECOND", help="Another, such as a tuned model.")],
    output: Annotated[str | None, typer.Argument(metavar="OUTPUT", help="A folder for the delta.")] = None,
    **flags: Any,
) -> None:
    """Show what differs between two checkpoints, and write the delta if asked."""
    _execute(porting.diff, flags | {"first": first, "second": second, "output": output}, differences.table)


@app.command()
@taking(PushOptions.__optional_keys__)
def push(
    model: ModelArgument, repo: Annotated[str, typer.Argument(metavar="REPO", help="owner/name")], **flags: Any
) -> None:
    """Push a finished folder to the Hub."""
    _execute(porting.push, flags | {"model": model, "repo": repo}, lambda report: show.pushed(report, repo))


@app.command()
def formats(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List what can be read, and the maps."""
    from porting.maps import installed
    from porting.sources import all_formats

    lists = {
        "Sources": {known.name: known.about for known in all_formats()},
        "Maps": {dialect.name: dialect.about for dialect in installed()},
    }
    if as_json:
        print(json.dumps({title.lower(): entries for title, entries in lists.items()}, indent=1))
        return
    for title, entries in lists.items():
        show.write(show.labelled(title, (f"{name:<19} {about}" for name, about in entries.items())))


def run(arguments: list[str], launched: bool = False) -> int:
    commands = ("convert", "inspect", "verify", "merge", "export", "diff", "push", "formats")
    arguments = arguments or ["--help"]
    if arguments == ["--version"]:
        print(f"port-model {porting.__version__}")
        return 0
    if arguments[0] not in (*commands, "--help", "-h"):
        word = arguments[0]
        if word.isalpha() and not os.path.exists(word) and (hint := did_you_mean(word, commands)):
            show.write([("Error", f"{word} is neither a command nor a path.{hint}")], sys.stderr)
            return BadInput.exit_status
        arguments = ["convert", *arguments]
    try:
        app(arguments, prog_name="port-model", obj=launched)
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
