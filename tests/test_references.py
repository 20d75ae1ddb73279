"""A map's reference says a second time, and by itself, what the rules and the config table say."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from support import ALL_CASES, CASES, ROOT, Case, plan_of

from porting import maps
from porting.checks.machine import Machine
from porting.checks.runs import source_side
from porting.options import Options

FAMILIES = ("meta", "megatron", "mindspore", "paddle", "codegeex", "llava-15", "stack", "kin")
WITHOUT_MAP_OR_PROBE = ("stack-autotp", "kin-llava-onevision")
"""The LLaVA cases that are left out have a rounded delta, or an image whose size no probe has."""
MAPPED = [name for name in ALL_CASES if name.startswith(FAMILIES) and not name.startswith(WITHOUT_MAP_OR_PROBE)]


def test_every_built_in_map_has_a_reference():
    assert [dialect.name for dialect in maps.installed() if dialect.reference is None] == []


def functions_called_by(action):
    """Those of the maps and of the rules' vocabulary."""
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
    try:
        result = action()
    finally:
        sys.setprofile(None)
    homes = (str(ROOT / "model_maps"), str(ROOT / "porting/rules"))
    return result, {code for code in called if code.co_filename.startswith(homes) and "blame" not in code.co_filename}


@pytest.mark.parametrize("name", MAPPED)
def test_a_reference_gives_the_frameworks_logits_without_the_rules_or_the_table(monkeypatch, name):
    checkpoint = Case(CASES / name)
    plan, by_the_map = functions_called_by(lambda: plan_of(checkpoint))
    recorded = load_file(checkpoint.reference)
    expected = recorded.pop("logits")[0]
    batch = {key: value[:1] for key, value in recorded.items()}
    if "llama4" in name:
        batch["pixel_values"] = recorded["pixel_values"]  # the tiles of one text
    if "image_token_id" in checkpoint.record:
        is_image = batch["input_ids"] == checkpoint.record["image_token_id"]
        batch["input_ids"] = batch["input_ids"].masked_fill(is_image, plan.config["image_token_index"])
        batch["pixel_values"] = recorded["pixel_values"][:1]
    with Machine.open(Options(), threads=1) as machine:
        side = source_side(machine, plan)
        for table in ("rules", "fills", "config", "facts"):
            monkeypatch.delattr(plan.checkpoint.dialect, table)
        trace, by_the_reference = functions_called_by(lambda: side.run(batch))
    assert by_the_reference and not by_the_reference & by_the_map
    torch.testing.assert_close(
        trace.logits[0, :, : expected.shape[-1]], expected, atol=checkpoint.record["atol"], rtol=0
    )
