"""Convert, check, and push if asked."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from porting.checks.choices import guess
from porting.checks.evaluator import Evaluator
from porting.checks.machine import Task
from porting.checks.plot import check_can_plot, plot
from porting.errors import BadInput
from porting.findings import Check
from porting.hub import card
from porting.hub.push import Destination, InputRepo, check_can_push
from porting.inputs import Inputs, open_inputs
from porting.jobs.checked_write import write_and_check
from porting.jobs.common import output_path, protected, raise_if_failed
from porting.jobs.outputs import lock_output, lock_upload_folder, sparing_licences
from porting.jobs.push import push_folder
from porting.model_files import CARD
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.plan.describe import describe_plan
from porting.processes import process_group
from porting.publishable import publishable
from porting.report import FILE_NAME, Report
from porting.storage import LocalFolder
from porting.tensors import dtype_name
from porting.writer.staging import Staging


def config_of(plan: Plan) -> dict[str, Any]:
    return publishable(dict(plan.config)) | {"dtype": dtype_name(plan.dtype)}


def text_files(plan: Plan) -> dict[str, Any]:
    """The tokenizer, and the settings for generation."""
    files: dict[str, Any] = dict(plan.files.tokenizer.files) if plan.files.tokenizer else {}
    if plan.files.generation is not None:
        files["generation_config.json"] = publishable(dict(plan.files.generation))
    return files


def side_files(plan: Plan) -> dict[str, Any]:
    processor = publishable(dict(plan.files.processor))
    return {**plan.architecture.code, **processor, **text_files(plan), "config.json": config_of(plan)}


def _stated(inputs: Inputs) -> dict[str, str]:
    """For the card: the licence and the base model."""
    source = inputs.locations["source"]
    named = [str((adapter.settings or {}).get("base_model_name_or_path")) for adapter in inputs.overlays.adapters]
    base = source.repo or next(
        (n for n in named if card.REPO_NAME.fullmatch(n) and n.endswith(f"/{source.label}")), None
    )
    is_tuned = bool(inputs.overlays.delta or inputs.overlays.adapters)
    licence = card.licence_of(folder for raw in inputs.raw for folder in raw.side_folders)
    return licence | card.lineage_of(base, is_tuned, inputs.base.raw.chain[0])


def _card(report: Report, plan: Plan, stated: dict[str, str], output: Path, repo: str | None) -> str:
    theirs = card.card_in(LocalFolder(output))
    if theirs is not None and not card.is_generated(theirs):
        return card.brought_up_to_date(theirs, report, None)
    return card.model_card(report, stated, repo, plan.files.tokenizer is not None)


def _check_usage(output: PathLike | None, options: Options) -> None:
    repo = options.push_to_hub
    if output is None and not repo:
        raise BadInput(
            "Name an OUTPUT folder, or a repo with --push-to-hub. To see the plan only: port-model inspect SOURCE"
        )
    if not repo and (options.private is not None or options.branch or options.create_pr or options.commit_message):
        raise BadInput("--public, --private, --branch, --create-pr and --commit-message need --push-to-hub REPO.")
    if options.plot:
        check_can_plot(options.plot)


def _open_destination(inputs: Inputs) -> Destination | None:
    if not inputs.options.push_to_hub:
        return None
    repos = [InputRepo(at.repo, at.revision, at.branch) for at in inputs.locations.values() if at.repo]
    return Destination.open(inputs.options.push_to_hub, inputs.options, repos)


def port(source: PathLike, output: PathLike | None, options: Options) -> Report:
    _check_usage(output, options)
    path, processes = None if output is None else output_path(output), process_group(options.launched)
    if options.push_to_hub and processes.rank == 0:
        check_can_push(options.push_to_hub)
    inputs = open_inputs(source, options)
    planner = Planner(inputs)

    # The lock is held until the push ends, so that no other run can put its weights under this one's name.
    with ExitStack() as stack:
        evaluator = stack.enter_context(Evaluator.open(inputs, processes)) if options.verify else None
        options.tell("Planning")
        if processes.rank == 0:
            staging = (
                lock_output(stack, path, inputs)
                if path
                else lock_upload_folder(stack, str(options.push_to_hub), inputs)
            )
        guessed = guess(planner, evaluator)
        destination = None
        if processes.rank == 0:
            staging.output.check(protected(inputs), staging.root)  # planning read the tokenizer too
            destination = _open_destination(inputs)
            processes.share((staging.output, staging.root))
        else:
            staging = Staging(*processes.share(None))
        path = staging.output.path

        def write(plan: Plan, trials: Sequence[Task] = ()) -> tuple[list[Check], int]:
            def add_side_files() -> None:
                staging.add_files(sparing_licences(plan.files.carried, staging.output.path) | side_files(plan))

            return write_and_check(planner, plan, staging, processes, evaluator, add_side_files, trials)

        checks, resumed_shards = write(guessed.plan, guessed.trials)
        plan, was_guessed = guessed.outcome()
        if not was_guessed:
            staging.wait_for_disk()
            checks, _ = write(plan)
            resumed_shards = 0
        report = describe_plan(plan)
        report.inputs, report.resumed_shards = inputs.described, resumed_shards
        if processes.rank:
            processes.part()
            return report
        accounted = f"{len(plan.tensors)} written, {len(plan.dropped)} left out for a reason"
        report.checks = [Check("tensors", "passed", accounted), *checks]
        if options.plot and not plot(report.checks, options.plot):
            report.notes.append("No plot was drawn: no check could see the layers.")
        stated = _stated(inputs)
        report.files, report.digests = inputs.list_files(plan.files.carried), staging.digests()
        stored = report.publishable()
        text = _card(stored, plan, stated, path, destination.repo if destination else None)
        staging.add_files({FILE_NAME: stored.to_json(stored=True), CARD: text})
        raise_if_failed(
            report, f"There is no output. The written shards stay in {staging.root}, and another run reuses them."
        )
        options.tell("Syncing")
        staging.publish()
        report.output = str(output or path)
        if destination:
            push_folder(LocalFolder(Path(report.output).expanduser()), destination, report, stored)
        if output is None:
            shutil.rmtree(path)
            report.output = None
    processes.part()
    return report
