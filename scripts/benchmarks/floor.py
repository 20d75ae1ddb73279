"""Where the processor's time goes, by Linux's `perf`, and the time that would be left without any of our Python."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from timing import medians, run

CORES = len(os.sched_getaffinity(0))
TORCH_LOOPS = "AVX|avx|loop|vectorized|transpose|cascade_sum"
PARTS = {
    "Kernel": r"^\[kernel",
    "Products": r"^\[JIT\]|\] (mkl_|dnnl)",
    "Other loops": rf"^zlib_ng|^_multiarray|^libtorch_cpu.*({TORCH_LOOPS})|\] __mem(move|cpy)",
    "Python": "",
}
"""A sample belongs to the first part that matches its library and symbol. The last includes torch's dispatch."""
IMPORTS = [sys.executable, "-c", "import gc, os; gc.disable(); import transformers.modeling_utils; os._exit(0)"]
"""What any program needs before it can load a model with its Auto class."""


@dataclass(frozen=True)
class Profile:
    import_seconds: float
    core_seconds: dict[str, float]
    """By part, without the imports."""

    @property
    def floor(self):
        """The imports run on one core. All else is spread perfectly, and neither Python nor the disk takes any time."""
        native = sum(seconds for part, seconds in self.core_seconds.items() if part != "Python")
        return self.import_seconds + native / CORES


def _sampled(line, runner):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "samples"
        runner(["perf", "record", "--event", "cpu-clock", "--freq", 499, "--no-buildid", "--output", data, *line])
        report = ["perf", "report", "--input", data, "--stdio", "--quiet", "--fields", "period,dso,sym"]
        rows = subprocess.run(report, capture_output=True, text=True, check=True).stdout.strip().splitlines()
    seconds = Counter()
    for row in rows:
        nanoseconds, place = row.split(maxsplit=1)
        seconds[next(part for part, pattern in PARTS.items() if re.search(pattern, place))] += int(nanoseconds) / 1e9
    return seconds


@cache
def _imports():
    return medians({"imports": lambda: run(IMPORTS)}, 3)["imports"].seconds, _sampled(IMPORTS, run)


def profile(line, runner):
    import_seconds, of_imports = _imports()
    of_run = _sampled(line, runner)
    return Profile(import_seconds, {part: max(0, of_run[part] - of_imports[part]) for part in PARTS})
