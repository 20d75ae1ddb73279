"""Convert, check, and push if asked."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from porting.checks.bench import Bench
from porting.checks.evidence import settle
from porting.checks.folder import check_folder
from porting.checks.plot import check_can_plot, plot
from porting.errors import BadInput
from porting.hub.card import licence_of, model_card
from porting.hub.push import Destination
from porting.inputs import open_inputs
from porting.jobs.common import SCANNED, raise_if_failed, write_weights
from porting.jobs.push import push_folder
from porting.jobs.source_check import SourceCheck
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.publishable import publishable
from porting.report import FILE_NAME, Check, Report
from porting.tensors import dtype_name
from porting.writer.staging import Staging
from porting.writer.team import team_for


def config_of(plan: Plan) -> dict[str, Any]:
    return publishable(plan.config) | {"dtype": dtype_name(plan.dtype)}


def _side_files(plan: Plan) -> dict[str, Any]:
    assert plan.architecture
    files = {
        **plan.carried,
        **plan.architecture.code,
        **(plan.tokenizer.files if plan.tokenizer else {}),
        **publishable(plan.side_files),
    }
    if plan.generation is not None:
        files["generation_config.json"] = publishable(plan.generation)
    return files | {"config.json": config_of(plan)}


def port(source: PathLike, output: PathLike | None, options: Options) -> Report:
    repo, team = options.push_to_hub, team_for(options.launched)
    if output is None and not repo:
        raise BadInput(
            "Name an OUTPUT folder, or a repo with --push-to-hub. To see the plan only: port-model inspect SOURCE"
        )
    if not repo and (options.private is not None or options.branch or options.create_pr or options.commit_message):
        raise BadInput("--public, --private, --branch, --create-pr and --commit-message need --push-to-hub REPO.")
    if options.plot:
        check_can_plot(options.plot)
    destination = Destination.open(repo, options) if repo and team.rank == 0 else None
    staging = Staging(output or f"{str(repo).rpartition('/')[2]}.port-upload", options.overwrite or output is None)
    inputs = open_inputs(source, options)
    planner = Planner(inputs)

    with ExitStack() as stack:
        bench = stack.enter_context(Bench.open(inputs)) if options.verify else None
        options.tell("Planning")
        if team.rank == 0:
            stack.enter_context(staging.locked(inputs.paths))
        plan = settle(planner, bench)
        report = plan.describe(Report(inputs=inputs.described))
        tensors = {name: planned.stored for name, planned in plan.tensors.items()}
        source_check = stack.enter_context(SourceCheck.watching(inputs, tensors.values(), team.rank == 0))
        report.resumed_shards = write_weights(tensors, staging, options, team, source_check.audit)
        if team.rank:
            team.part()
            return report
        staging.add_files(_side_files(plan))
        report.checks = [
            Check("tensors", "passed", f"{len(tensors)} written, {len(plan.dropped)} left out for a reason")
        ]
        source_result = source_check.result()
        if bench:
            report.checks += [*source_result, SCANNED, *check_folder(staging.folder, planner, plan, bench)]
        else:
            report.checks.append(Check("logits", "skipped", "not checked, and neither was anything else (--no-verify)"))
        if options.plot and not plot(report.checks, options.plot):
            report.notes.append("No plot was drawn: no check could see the layers.")
        licence = licence_of(folder for saved in inputs.saved for folder in saved.beside)
        report.files = inputs.list_files(plan.carried)
        staging.add_files({FILE_NAME: report.to_json(stored=True), "README.md": model_card(report, licence)})
        raise_if_failed(
            report, f"There is no output. The written shards stay in {staging.root}, and another run reuses them."
        )
        options.tell("Syncing")
        staging.publish()

    report.output = str(output or staging.output)
    if destination:
        push_folder(Path(report.output).expanduser(), destination, report)
        if output is None:
            shutil.rmtree(staging.output)
            report.output = None
    team.part()
    return report
