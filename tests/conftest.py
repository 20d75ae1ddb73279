import os

# Before the Hub's client is imported. Called directly, it cannot connect under the decades that some mirrors set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"

import pytest
import torch
from support import CASES, Case, command

torch.set_num_threads(1)
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")


@pytest.fixture
def case(tmp_path):
    """A private copy of a bundled case, which a test may damage."""
    return lambda name: Case.copied(CASES / name, tmp_path / name)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cli(capsys):
    """The command line, in this process. Gives the exit status, stdout and stderr."""
    from porting.cli.commands import run

    def call(*arguments):
        capsys.readouterr()
        status = run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def hub():
    from loopback_hub import LoopbackHub

    with LoopbackHub() as server:
        yield server
    assert not server.errors


@pytest.fixture
def run(hub, tmp_path):
    """The command line, in a process that knows only the loopback hub."""
    return lambda *arguments, xet=False, **env: command(
        *arguments, env=hub.env(tmp_path / "home", xet) | env, cwd=tmp_path
    )
