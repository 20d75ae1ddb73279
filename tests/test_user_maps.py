"""Maps that users write, draft or install."""

import pytest
import torch
import transformers
from support import CASES, ROOT, downloaded, load, logits_of, same_weights, tiny

import porting
from porting import maps

EXAMPLE = ROOT / "examples" / "nanogpt.py"


def write_nanogpt(path, model):
    """As nanoGPT's train.py saves a compiled model: nn.Linear layers, the mask, the optimizer and the sizes."""
    config = model.config
    state = {name: t.T.contiguous() if ".c_" in name and t.ndim == 2 else t for name, t in model.state_dict().items()}
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
    sizes = {key: getattr(config, key) for key in ("n_layer", "n_head", "n_embd", "vocab_size")}
    saved = {"model": {"_orig_mod." + name: tensor for name, tensor in state.items()}, "iter_num": 5}
    saved |= {
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 2)}}},
        "model_args": sizes | {"block_size": config.n_positions, "bias": True},
    }
    torch.save(saved, path)
    return path


@pytest.mark.slow
def test_the_manuals_map_gives_gpt2(cli, tmp_path, out):
    gpt2 = downloaded("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    source = write_nanogpt(tmp_path / "ckpt.pt", model)
    assert EXAMPLE.read_text() in (ROOT / "docs/maps.md").read_text() and len(EXAMPLE.read_text().splitlines()) < 30
    status, stdout, stderr = cli(
        source, out, "--map", EXAMPLE, "--tokenizer", "openai-community/gpt2", "--reference", "openai-community/gpt2",
        "--set", "activation_function=gelu_new",
    )  # fmt: skip
    assert status == 0 and "ok       reference" in stdout, stderr
    assert same_weights(load(out).state_dict(), model.state_dict())


def test_without_a_reference_the_summary_says_that_logits_were_not_checked(tmp_path, out):
    report = porting.port(write_nanogpt(tmp_path / "ckpt.pt", tiny("GPT2LMHeadModel")), out, map=EXAMPLE)
    assert report.check("logits").status == "skipped" and "--reference" in report.check("logits").detail


def test_a_draft_cannot_run_until_its_doubts_are_reviewed(cli, tmp_path, out):
    model, draft = tiny(num_key_value_heads=1), tmp_path / "draft.py"
    own = {"model.layers": "blocks", "self_attn": "att", "_proj": "", "model.": "", "layernorm": "ln"}
    state = {}
    for name, tensor in model.state_dict().items():
        for theirs, ours in own.items():
            name = name.replace(theirs, ours)
        state[name] = tensor
    torch.save(state, tmp_path / "mine.pt")
    model.config.save_pretrained(tmp_path / "config")
    status, stdout, _ = cli("inspect", tmp_path / "mine.pt", "--config", tmp_path / "config", "--draft-map", draft)
    assert (
        status == 2
        and "blocks.*.att.q.weight [32, 32]  x2" in stdout
        and "model.layers.*.mlp.up_proj.weight [48, 32]  x2" in stdout
    )
    with pytest.raises(porting.BadInput, match=r"review the rule for blocks\.\{n\}\.att\.o: .*square"):
        porting.port(tmp_path / "mine.pt", out, config=tmp_path / "config", map=draft)
    draft.write_text(
        "\n".join(line.partition(", doubt=")[0] + ")," * ("doubt=" in line) for line in draft.read_text().splitlines())
    )
    porting.port(tmp_path / "mine.pt", out, config=tmp_path / "config", map=draft)
    assert torch.equal(logits_of(load(out)), logits_of(model))


def test_a_package_offers_its_map_through_an_entry_point(monkeypatch, tmp_path, out):
    (info := tmp_path / "my_maps-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-maps\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[port_model.maps]\nmine = my_maps:NANOGPT\n")
    (tmp_path / "my_maps.py").write_text(
        EXAMPLE.read_text()
        .replace('    "nanogpt",\n', '    "nanogpt",\n', 1)
        .replace("    config={", "    recognises=lambda facts: 'block_size' in facts.settings,\n    config={")
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(maps, "_offered", maps._offered.__wrapped__)
    assert porting.port(write_nanogpt(tmp_path / "ckpt.pt", tiny("GPT2LMHeadModel")), out).map == "nanogpt"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("x = 1\ny = undefined", "line 2: NameError"),
        ("x = 1", "must define one Dialect"),
        ("from porting.rules import *\nRule('a', 'b.{n}')", r"uses \{n\}"),
        (
            "from porting.rules import *\nM = Dialect('m', architecture='LlamaForCausalLM', config={'widht': 1})",
            "widht",
        ),
    ],
)
def test_a_mistake_in_a_map_is_named(tmp_path, out, text, advice):
    (tmp_path / "map.py").write_text(text)
    with pytest.raises(porting.BadInput, match=advice):
        porting.port(CASES / "meta-tied/source", out, map=tmp_path / "map.py")
