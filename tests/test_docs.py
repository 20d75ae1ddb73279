"""The manual's examples run, on the bundled checkpoints under the names that it uses."""

import re
import shlex

import pytest
from support import CASES, ROOT, command

from porting import maps
from porting.cli.flags import FLAGS
from porting.rules import Choice

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    "zero-run": "zero3-release-0.14/source",
    "fsdp-run": "fsdp-verl-fsdp1/source",
    "megatron-run": "megatron-qwen3-moe-dist/source",
    "Llama-3": "meta-llama3-mp2/source",
    "logits.safetensors": "meta-llama3-mp2/reference.safetensors",
    "mindformers-run": "mindspore-llama-concat-stacked-fp16/source",
    "ernie-shards": "paddle-ernie-moe-tp2-mtp/source",
    "codegeex-ranks": "codegeex-tp2/source",
    "codegeex2": "codegeex2-chatglm/source",
    "llama-base": "delta-vicuna-v0-pad/source",
    "vicuna-delta": "delta-vicuna-v0-pad/delta",
    "qwen-base": "lora-rslora-patterns/source",
    "qwen-lora": "lora-rslora-patterns/lora",
    "llava-1.6": "llava-16-anyres/source",
    "clip-1.6": "llava-16-anyres/vision",
    "llava-base": "llava-15-lora/source",
    "llava-lora": "llava-15-lora/lora",
    "deepseek-fp8": "quant-fp8-deepseek-v3/source",
    "nf4-base": "quant-bnb-nf4-double-lora/source",
    "nf4-lora": "quant-bnb-nf4-double-lora/lora",
    "qwen-gguf": "quant-gguf-qwen2-q4km/source",
    "clip": "llava-15-lora/vision",
}


def examples(language, start):
    blocks = [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]
    return [block for block in blocks if block.startswith(start)]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    for name, case in STAND_INS.items():
        (tmp_path / name).symlink_to(CASES / case)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("block", examples("sh", "port-model"), ids=lambda block: block.split()[1])
def test_a_shell_example_succeeds(cli, hub, tmp_path, block):
    for line in block.splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        if "push" in line:
            run = command(*arguments, env=hub.env(tmp_path / "home"))
            assert run.returncode == 0, run.stderr
        else:
            status, _, said = cli(*arguments)
            assert status == 0, said


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("block", examples("python", "import porting"), ids=lambda block: "python")
def test_a_python_example_succeeds(block):
    scope = {}
    exec(block, scope)
    assert scope["report"].ok


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                assert anchor in [
                    title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
                ]


def test_every_option_and_choice_is_documented():
    reference, verification = ((ROOT / "docs" / page).read_text() for page in ("reference.md", "verification.md"))
    assert [name for name in FLAGS if not re.search("--(no-)?" + name.replace("_", "[-_]"), reference)] == []
    choices = {key for dialect in maps.installed() for key, entry in dialect.table.items() if isinstance(entry, Choice)}
    assert [key for key in choices if f"`{key}`" not in verification] == []
