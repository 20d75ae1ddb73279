"""--overwrite replaces a model's files and nothing else."""

import os
import shutil
import stat
import subprocess
import sys

import pytest
from support import CASES, Case, contents, tiny

import porting

FIRST, SECOND = Case(CASES / "meta-llama2-mp2"), Case(CASES / "meta-tied")
OTHERS = {".git/HEAD": b"main", "run/checkpoint-5/model.safetensors": b"theirs", "notes.txt": b"mine", "train.py": b"x"}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_only_the_earlier_models_files_go(tmp_path, out):
    FIRST.port(out, max_shard_size="20kB")
    fill(out, OTHERS | {"pytorch_model.bin": b"stale", "additional_chat_templates/tools.jinja": b"stale"})
    SECOND.port(out, overwrite=True)
    SECOND.port(tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") | OTHERS
    assert sorted(tmp_path.iterdir()) == [tmp_path / "fresh", out]


def test_merge_replaces_weights_and_keeps_the_config(out):
    porting.merge(FIRST.source, out, max_shard_size="20kB")
    fill(out, {"config.json": b"{}"})
    porting.merge(SECOND.source, out, overwrite=True)
    assert set(contents(out)) == {"config.json", "model.safetensors"}


def test_a_projects_own_readme_and_licence_stay(case, out):
    checkpoint = case("meta-tied")
    (checkpoint.source / "LICENSE").write_text("the model's")
    fill(out, {"README.md": b"# Mine", "LICENSE": b"the project's"})
    for _ in range(2):
        checkpoint.port(out, overwrite=True)
        held = contents(out)
        assert (held["README.md"], held["LICENSE"], held["LICENSE-model"]) == (
            b"# Mine",
            b"the project's",
            b"the model's",
        )


def test_a_report_cannot_have_other_peoples_files_deleted(tmp_path, out):
    SECOND.port(out)
    (tmp_path / "thesis.txt").write_text("mine")
    report = porting.Report.load(out)
    report.digests["../thesis.txt"] = "sha256:0"
    (out / "port_report.json").write_text(report.to_json(stored=True))
    SECOND.port(out, overwrite=True)
    assert (tmp_path / "thesis.txt").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_plot_in_the_output_stays(out, overwrite):
    out.mkdir()
    SECOND.port(out, plot=out / "error.png", overwrite=overwrite)
    assert (out / "error.png").exists() and SECOND.error(out) < 1e-4


def test_the_output_keeps_its_permissions_and_the_work_is_as_private(out):
    out.mkdir(mode=0o710)
    staged = []
    progress = lambda stage, *_: stage == "Writing" and staged.append(os.stat(f"{out}.port-staging/model").st_mode)  # noqa: E731
    SECOND.port(out, progress=progress)
    SECOND.port(out, overwrite=True)
    assert {stat.S_IMODE(mode) for mode in (*staged, out.stat().st_mode)} == {0o710}


def test_the_current_folder_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    porting.port(SECOND.source, ".")
    shutil.copytree(FIRST.source, "source")
    porting.port("source", ".", overwrite=True)
    assert FIRST.error(".") < 1e-4 and contents("source") == contents(FIRST.source)
    assert not [name for name in os.listdir() if "staging" in name]


@pytest.mark.parametrize("output", ["source", ".", "delta", "link", "source/../source"])
def test_an_input_or_its_parent_is_never_the_output(case, output):
    delta = case("delta-vicuna-v0-pad")
    (delta.folder / "link").symlink_to("source")
    before = contents(delta.folder)
    with pytest.raises(porting.BadInput, match="holds the input"):
        delta.port(delta.folder / output, overwrite=True)
    assert contents(delta.folder) == before


def test_a_config_that_is_read_is_never_replaced(case, monkeypatch):
    monkeypatch.chdir(case("zero3-gpt2").source)
    with pytest.raises(porting.BadInput, match="holds the input .*config.json"):
        porting.port("global_step1", ".", overwrite=True)


def test_another_step_of_the_source_is_never_the_output(tmp_path):
    for step in (5, 9):
        tiny(seed=step).save_pretrained(tmp_path / f"checkpoint-{step}")
    with pytest.raises(porting.BadInput, match="another step"):
        porting.port(tmp_path, tmp_path / "checkpoint-5", tag=9, overwrite=True)
    for _ in range(2):
        porting.port(tmp_path, tmp_path / "export", tag=9, overwrite=True)


@pytest.mark.parametrize("moves", range(1, 14, 2))
def test_a_failure_between_two_moves_puts_the_earlier_model_back(monkeypatch, out, moves):
    FIRST.port(out)
    fill(out, OTHERS)
    before, rename, done = contents(out), os.rename, []

    def failing(source, destination):
        done.append(source)
        if len(done) == moves:
            raise OSError("no more")
        rename(source, destination)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(porting.EnvironmentFailure):
        SECOND.port(out, overwrite=True, verify=False)
    assert contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("moves", [3, 11])
def test_after_a_kill_between_two_moves_nothing_loads_and_the_next_run_restores(out, moves):
    FIRST.port(out)
    fill(out, OTHERS)
    before = contents(out)
    script = f"""
import itertools, os, porting
rename, count = os.rename, itertools.count(1)
os.rename = lambda *paths: os._exit(9) if next(count) == {moves} else rename(*paths)
porting.port({str(SECOND.source)!r}, {str(out)!r}, overwrite=True, verify=False)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert not (out / "config.json").exists()
    with pytest.raises(porting.BadInput, match="--overwrite"):
        SECOND.port(out)
    assert contents(out) == before
