"""Each bundled checkpoint, judged by the logits of the framework that wrote it."""

import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from support import ALL_CASES, CASES, ROOT, Case, read_json

import porting

GOOD = [name for name in ALL_CASES if "atol" in Case(CASES / name).record]


@pytest.mark.parametrize("name", GOOD)
def test_gives_the_frameworks_logits(name, tmp_path, out):
    case = Case(CASES / name)
    reference = load_file(case.reference)
    if "image_token_id" in case.record:
        reference["input_ids"][reference["input_ids"] == case.record["image_token_id"]] = -200
    save_file(reference, tmp_path / "reference.safetensors")
    report = case.port(out, reference=tmp_path / "reference.safetensors")
    assert read_json(out / "config.json")["architectures"] == [case.record["architecture"]]
    assert case.error(out) <= case.record["atol"]
    # The output is within this of our own forward pass on the source, which pins that pass to the framework too.
    assert report.check("logits").measures["max_error"] <= case.record["atol"]
    assert report.check("reference").status == "passed"
    assert porting.Report.load(out).checks == report.checks


@pytest.mark.slow
@pytest.mark.skipif(
    "OLD_READER" not in os.environ, reason="scripts/test sets OLD_READER to a folder with transformers 4.57"
)
def test_transformers_4_reads_the_same_model(tmp_path):
    only_in_5 = "wild-lora-text-only-on-vlm"
    names = [name for name in GOOD if not name.startswith(("zero1", "paddle-llama", only_in_5))]
    for name in names:
        Case(CASES / name).port(tmp_path / name, verify=False)
    script = f"""
import sys, transformers
from pathlib import Path
from support import CASES, Case
assert transformers.__version__.startswith("4.57")
for name in sys.argv[1:]:
    case, folder = Case(CASES / name), Path({str(tmp_path)!r}, name)
    assert case.error(folder) <= case.record["atol"], name
    if probe := case.record.get("tokenizer_probe"):
        assert transformers.AutoTokenizer.from_pretrained(folder)(probe["text"]).input_ids == probe["ids"], name
    if "llava" in name and "onevision" not in name:  # its video processor needs torchvision
        transformers.AutoProcessor.from_pretrained(folder)
    if "codegeex-" in name:
        from test_codegeex import assert_generation_agrees
        assert_generation_agrees(folder)
"""
    env = os.environ | {
        "PYTHONPATH": f"{os.environ['OLD_READER']}:{ROOT / 'tests'}",
        "HF_MODULES_CACHE": str(tmp_path / "code"),
    }
    run = subprocess.run([sys.executable, "-c", script, *names], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
