"""Every class of transformers' main Auto mappings that can be built tiny."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_sweep_is_clean():
    run = subprocess.run([sys.executable, ROOT / "scripts/sweep"], capture_output=True, text=True)
    faults = [line for line in run.stdout.splitlines() if not line.startswith(("not tiny", "other code"))]
    assert run.returncode == 0, "\n".join(faults) + run.stderr[-2000:]
    assert int(re.search(r"This transformers: (\d+) right", run.stdout)[1]) >= 370
