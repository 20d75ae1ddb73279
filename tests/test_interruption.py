"""Kills, full disks and rival runs."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple

import pytest
from support import CASES, Case, contents, edit_torch, same_weights, tiny, weights

import porting
from porting.writer import staging

SOURCE = CASES / "meta-llama3-mp2" / "source"
SMALL_SHARDS = {"max_shard_size": "20kB"}


def convert(source, output, started):
    from porting.cli.commands import run

    signal.signal(signal.SIGINT, signal.default_int_handler)
    started.send(None)
    os._exit(run([str(source), str(output), "--max-shard-size", "1MB", "--overwrite", "--no-verify", "-q"]))


def start(source, output):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["support", "porting.jobs.port", "porting.cli.commands", "transformers.models.llama.modeling_llama"]
    )
    ours, theirs = context.Pipe()
    process = context.Process(target=convert, args=(source, output, theirs))
    process.start()
    ours.recv()
    while process.is_alive() and not (output.parent / f"{output.name}.port-staging/model").exists():
        time.sleep(0.001)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_at_any_moment_loses_nothing_and_the_next_run_resumes(tmp_path, out, sent):
    source = tmp_path / "source"
    tiny(hidden_size=256, intermediate_size=1024, num_hidden_layers=6).save_pretrained(source)
    before, process = contents(source), start(source, tmp_path / "whole")
    began = time.monotonic()
    process.join()
    duration, new, resumed = time.monotonic() - began, contents(tmp_path / "whole"), 0
    old = {"model.safetensors": b"an earlier model", "config.json": b"{}"}
    moments = random.Random(sent)
    for _ in range(12):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        for name, content in old.items():
            (out / name).write_bytes(content)
        process = start(source, out)
        time.sleep(moments.uniform(0, duration))
        if process.is_alive():
            os.kill(process.pid, sent)
        process.join()
        assert contents(out) in (old, new)
        resumed += porting.port(source, out, max_shard_size="1MB", overwrite=True, verify=False).resumed_shards
        assert contents(out) == new and not list(tmp_path.glob("*staging"))
    assert resumed and contents(source) == before


def fail_at_write(monkeypatch, number):
    calls, write = iter(range(10**6)), os.pwrite

    def pwrite(*arguments):
        if next(calls) >= number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", pwrite)


@pytest.mark.parametrize("change", ["nothing", "rope_theta", "dtype", "source", "shard"])
def test_after_a_full_disk_only_shards_that_are_still_right_are_kept(monkeypatch, case, tmp_path, out, change):
    source = case("meta-llama3-mp2").source
    (source / "checklist.chk").unlink()
    with monkeypatch.context() as patch, pytest.raises(porting.EnvironmentFailure, match="No space left"):
        fail_at_write(patch, 14)
        porting.port(source, out, **SMALL_SHARDS)
    assert not out.exists() and not list(tmp_path.glob("*staging/model/config.json"))
    options = SMALL_SHARDS | {"rope_theta": {"set": {"rope_theta": 9.0}}, "dtype": {"dtype": "fp16"}}.get(change, {})
    if change == "source":
        edit_torch(source / "consolidated.01.pth", lambda state: state["tok_embeddings.weight"].mul_(2))
    for shard in tmp_path.glob("*staging/model/*.safetensors") if change == "shard" else ():
        shard.write_bytes(shard.read_bytes()[::-1])
    assert bool(porting.port(source, out, **options).resumed_shards) == (change in ("nothing", "rope_theta"))
    porting.port(source, tmp_path / "fresh", **options)
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_failed_check_keeps_the_shards_for_the_next_run(out):
    case = Case(SOURCE.parent)
    with pytest.raises(porting.CheckFailed):
        case.port(out, set={"rope_theta": 1e4}, reference=case.reference)
    assert case.port(out, reference=case.reference).resumed_shards == 1
    assert list(out.parent.iterdir()) == [out]


def test_too_little_space_is_found_before_writing(monkeypatch, out):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    fail_at_write(monkeypatch, 0)
    with pytest.raises(porting.EnvironmentFailure, match="the output needs"):
        porting.port(SOURCE, out)
    assert not list(out.parent.iterdir())


def test_every_file_is_synced_before_the_rename(monkeypatch, out):
    synced, sync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (out.exists() or synced.add(os.fstat(fd).st_ino), sync(fd)))
    porting.port(SOURCE, out, **SMALL_SHARDS)
    assert {path.stat().st_ino for path in (out, *out.iterdir())} <= synced


def test_a_long_shard_is_synced_while_the_writer_goes_on(monkeypatch, out):
    sync_began, all_written, waits = threading.Event(), threading.Event(), []

    def slow_sync(descriptor):
        sync_began.set()
        waits.append(all_written.wait(30))

    def watch(stage, done, total):
        if stage == "Writing" and done == total:
            waits.append(sync_began.wait(30))
            all_written.set()

    monkeypatch.setattr(staging, "EARLY_SYNC_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", slow_sync)
    porting.port(SOURCE, out, progress=watch)
    assert waits and all(waits)


def test_a_shard_whose_early_sync_failed_is_written_again(monkeypatch, out):
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def sync_that_fails_once(descriptor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(staging, "EARLY_SYNC_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", sync_that_fails_once)
    with pytest.raises(porting.EnvironmentFailure, match="Input/output error"):
        porting.port(SOURCE, out)
    assert not out.exists()
    assert porting.port(SOURCE, out).resumed_shards == 0


def test_two_runs_on_one_output_cannot_mix(out):
    refusals = []

    def rival(stage, done, total):
        if stage == "Writing" and not refusals:
            refusals.append(pytest.raises(porting.EnvironmentFailure, porting.port, CASES / "meta-tied/source", out))

    porting.port(SOURCE, out, progress=rival)
    assert "Another run" in str(refusals[0].value) and Case(SOURCE.parent).error(out) < 1e-4


def launch(tmp_path, launcher, *arguments, sitecustomize=""):
    (tmp_path / "sitecustomize.py").write_text(sitecustomize)
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    line = ["torch.distributed.run", "--nproc-per-node", "3", "--master-addr", "127.0.0.1", "--master-port", port]
    if launcher == "accelerate":
        line = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "3", "--main_process_port", port]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(tmp_path)}
    line = [sys.executable, "-m", *line, "-m", "porting", *map(str, arguments), "--max-shard-size", "20kB"]
    return subprocess.run(line, env=env, capture_output=True, text=True, timeout=200)


HOOK = """
import os
write = os.pwrite
def pwrite(*arguments):
    %s
    return write(*arguments)
os.pwrite = pwrite
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_three_processes_write_the_bytes_of_one(tmp_path, out, launcher):
    hook = HOOK % f"open({str(tmp_path / 'wrote')!r} + os.environ['RANK'], 'w').close()"
    run = launch(tmp_path, launcher, SOURCE, out, "--dtype", "fp16", sitecustomize=hook)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("Wrote") == 1 and len(list(tmp_path.glob("wrote*"))) == 3
    porting.port(SOURCE, tmp_path / "alone", dtype="fp16", **SMALL_SHARDS)
    assert contents(out) == contents(tmp_path / "alone")


SLOW_READER = """
import os, time
read = os.preadv
def preadv(*arguments):
    if os.environ.get('RANK') == '2':
        time.sleep(0.03)
    return read(*arguments)
os.preadv = preadv
"""


@pytest.mark.slow
def test_the_output_does_not_move_while_a_slower_process_checks_it(tmp_path, out):
    run = launch(tmp_path, "torchrun", SOURCE, out, "--dtype", "fp16", sitecustomize=SLOW_READER)
    assert run.returncode == 0, run.stderr[-3000:]
    assert porting.verify(out).ok


@pytest.mark.slow
def test_a_process_that_dies_fails_the_job_with_no_output(tmp_path, out):
    run = launch(tmp_path, "torchrun", SOURCE, out, sitecustomize=HOOK % "os.environ['RANK'] == '2' and os._exit(9)")
    assert run.returncode and not out.exists()
    porting.port(SOURCE, out, **SMALL_SHARDS)
    porting.port(SOURCE, tmp_path / "alone")
    assert same_weights(weights(out), weights(tmp_path / "alone"))
