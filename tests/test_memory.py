"""Memory is bounded by a block, and optimizer state is never read."""

import subprocess
import sys

import pytest
import torch
import transformers
from support import CASES

import porting


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_tensor_even_with_checks_on(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    for name, width in (("small", 512), ("large", 24576)):  # three matrices of 8 MB, then of 400 MB
        config = transformers.LlamaConfig(**sizes, intermediate_size=width, architectures=["LlamaForCausalLM"])
        config.save_pretrained(tmp_path / name)
        with torch.device("meta"):
            shapes = transformers.LlamaForCausalLM(config).state_dict()
        with torch.serialization.skip_data():
            torch.save({key: torch.empty(t.shape) for key, t in shapes.items()}, tmp_path / name / "pytorch_model.bin")
    script = """
import porting, re, shutil
for name in ("small", "large"):
    assert porting.port(name, "out", dtype="bf16", workers=2).check("logits").status == "passed"
    shutil.rmtree("out")
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    small, large = map(int, subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split())
    assert large - small < 150_000  # kB


@pytest.mark.parametrize("name", ["zero3-subgroups", "zero2-param-alignment", "mindspore-llama-training-crc"])
def test_optimizer_state_is_never_read(monkeypatch, out, name):
    from porting.tensors.stored import Stored

    sizes, fill = [], Stored.fill
    monkeypatch.setattr(
        Stored, "fill", lambda self, start, block: (sizes.append(block.nbytes), fill(self, start, block))
    )
    report = porting.merge(CASES / name / "source", out, verify=False)
    assert 0 <= sum(sizes) - report.bytes < 4000  # each rank's step counter, and a sample that shows doubled ranks
