"""Maps that users write, draft or install."""

import json
import re

import pytest
import torch
import transformers
from support import CASES, ROOT, Case, downloaded, load, logits_of, megatron_shard, same_weights, tiny, weights

import porting
from porting import maps
from porting.containers import read_torch
from porting.storage import LocalFile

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
    assert EXAMPLE.read_text() in (ROOT / "docs/maps.md").read_text()
    status, stdout, stderr = cli(
        source, out, "--map", EXAMPLE, "--tokenizer", "openai-community/gpt2", "--reference", "openai-community/gpt2",
        "--set", "activation_function=gelu_new",
    )  # fmt: skip
    assert status == 0 and "ok       reference" in stdout, stderr
    assert same_weights(load(out).state_dict(), model.state_dict())


def example_with(tmp_path, old, new):
    assert old in EXAMPLE.read_text()
    (tmp_path / "map.py").write_text(EXAMPLE.read_text().replace(old, new))
    return tmp_path / "map.py"


@pytest.fixture
def nanogpt(tmp_path):
    return write_nanogpt(tmp_path / "ckpt.pt", tiny("GPT2LMHeadModel"))


def test_the_example_gets_its_logits_checked_with_nothing_supplied(nanogpt, out):
    report = porting.port(nanogpt, out, map=EXAMPLE)
    assert report.check("logits").status == "passed" and "layer 1, mlp" in report.check("logits").layers


def test_the_examples_reference_catches_a_square_matrix_that_is_not_transposed(nanogpt, tmp_path, out):
    broken = example_with(tmp_path, "    Drop(", '    Rule(BLOCK + "attn.c_proj", BLOCK + "attn.c_proj"),\n    Drop(')
    with pytest.raises(porting.CheckFailed, match="layer 0, attention"):
        porting.port(nanogpt, out, map=broken)


def test_without_a_reference_the_last_line_says_that_logits_were_not_compared(cli, nanogpt, tmp_path, out):
    status, stdout, _ = cli(nanogpt, out, "--map", example_with(tmp_path, "    reference=forward,\n", ""))
    assert status == 0 and "skipped  logits" in stdout and "NOT compared" in stdout.splitlines()[-1]


def test_a_renamed_copy_of_a_built_in_map_keeps_its_check(tmp_path, out):
    copy = (ROOT / "model_maps/llama/meta.py").read_text().replace('    "meta",\n', '    "mine",\n')
    (tmp_path / "mine.py").write_text(copy)
    report = porting.port(CASES / "meta-llama2-mp2/source", out, map=tmp_path / "mine.py")
    assert (report.map, report.check("logits").status) == ("mine", "passed")


def test_the_manuals_map_with_ranks_gives_the_frameworks_logits(tmp_path, out):
    example, checkpoint = ROOT / "examples" / "sharded.py", Case(CASES / "megatron-llama-tp2-pp2")
    assert example.read_text() in (ROOT / "docs/maps.md").read_text()
    porting.merge(checkpoint.source, tmp_path / "joined")
    args = read_torch(LocalFile.at(checkpoint.file("model_optim_rng.pt")))["args"].attributes
    keys = (
        "hidden_size",
        "ffn_hidden_size",
        "num_layers",
        "num_attention_heads",
        "num_query_groups",
        "norm_epsilon",
        "rotary_base",
    )
    (tmp_path / "source").mkdir()
    for rank in range(2):
        shards = {
            name.replace("decoder.", ""): megatron_shard(name, t, rank)
            for name, t in weights(tmp_path / "joined").items()
        }
        torch.save({"model": shards, "args": {key: args[key] for key in keys}}, tmp_path / f"source/rank_{rank}.pt")
    assert "rank by rank" in porting.port(tmp_path / "source", out, map=example).check("logits").detail
    assert checkpoint.error(out) < 1e-4


def test_own_config_may_be_true(tmp_path, out):
    model = tiny("GPT2LMHeadModel")
    (tmp_path / "source").mkdir()
    saved = torch.load(write_nanogpt(tmp_path / "source/ckpt.pt", model))
    torch.save(saved["model"], tmp_path / "source/ckpt.pt")
    (tmp_path / "source/config.json").write_text(json.dumps(saved["model_args"]))
    report = porting.port(
        tmp_path / "source", out, map=example_with(tmp_path, "    config={", "    own_config=True,\n    config={")
    )
    assert (report.config["n_positions"].value, report.config["n_positions"].how) == (256, "block_size")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"n_layer": Read(),', '"n_layer": Read(convert=lambda n: undefined),', "NameError"),
        ('"n_layer": Read(),', '"n_layer": Read("absent", lambda facts: facts.setings["n_layer"]),', "AttributeError"),
        ('"n_layer": Read(),', '"n_layer": Read("absent", lambda facts: facts["n_haed"]),', "Did you mean n_head"),
        ('"lm_head", "lm_head"', '"lm_head", "lm_head", when=lambda facts: facts.shapes()', "TypeError"),
        ('"lm_head", "lm_head"', '"lm_head", "lm_head", layout=lambda parts, facts: parts.T', "AttributeError"),
        ('"ln_f"), "lm_head")', '"ln_f"), "lm_haed")', "lm_haed"),
    ],
)
def test_a_typo_in_a_map_is_reported_with_its_line_and_not_blamed_on_the_data(nanogpt, tmp_path, out, old, new, fault):
    broken = example_with(tmp_path, old, new)
    line = next(number for number, text in enumerate(broken.read_text().splitlines(), 1) if new in text)
    with pytest.raises(porting.PortError, match=fault) as caught:
        porting.port(nanogpt, out, map=broken)
    assert f"map.py, line {line}:" in str(caught.value) and "--set" not in str(caught.value)


def test_a_fault_of_our_own_is_reported_with_its_place(cli, monkeypatch, out):
    monkeypatch.setattr("porting.plan.placement.by_layer", None)
    status, _, stderr = cli(CASES / "meta-tied/source", out, "--drop", "norm.weight")
    assert status == 2 and "fault in port-model" in stderr and "placement.py, line" in stderr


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


def test_a_draft_pairs_numbered_layers_and_needs_no_more_than_its_doubts_checked(tmp_path, out):
    """The names are those of timm's and torchvision's ResNet-18."""
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8, 12, 16], depths=[2] * 4, layer_type="basic", num_labels=5
    )
    config.architectures = ["ResNetForImageClassification"]
    config.save_pretrained(tmp_path / "config")
    model = transformers.ResNetForImageClassification(config).eval()
    state = {}
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
        name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda found: f"layer{int(found[1]) + 1}", name)
        name = re.sub(r"layer\.(\d)\.(\w+)", lambda found: f"{found[2]}{int(found[1]) + 1}", name)
        name = re.sub(r"resnet.embedder.embedder.(\w+)", r"\g<1>1", name).replace("classifier.1", "fc")
        name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
        state[name.replace("convolution", "conv").replace("normalization", "bn")] = tensor
    torch.save(dict(sorted(state.items())), tmp_path / "timm.pth")
    porting.inspect(tmp_path / "timm.pth", config=tmp_path / "config", draft_map=tmp_path / "draft.py")
    assert (
        "'layer{n}.{e}.conv{i}', 'resnet.encoder.stages.{n-1}.layers.{e}.layer.{i-1}"
        in (tmp_path / "draft.py").read_text()
    )
    porting.port(tmp_path / "timm.pth", out, config=tmp_path / "config", map=tmp_path / "draft.py")
    assert same_weights(weights(out), model.state_dict())


def test_a_package_offers_its_map_through_an_entry_point(monkeypatch, tmp_path, out):
    (info := tmp_path / "my_maps-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-maps\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[port_model.maps]\nmine = my_maps:NANOGPT\n")
    (tmp_path / "my_maps.py").write_text(
        EXAMPLE.read_text().replace(
            "    config={", "    recognises=lambda facts: 'block_size' in facts.settings,\n    config={"
        )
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
