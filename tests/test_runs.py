"""What a training run leaves on the disk converts as it lies."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import CASES, Case, edit_json, load, logits_of, read_json, tiny, under_metas_names, write_meta

import porting


def is_model(folder, model):
    return torch.equal(logits_of(load(folder)), logits_of(model))


@pytest.fixture
def steps(tmp_path):
    """A Trainer's folder, and its models by step."""
    models = {step: tiny(seed=step) for step in (200, 900, 1000)}
    for step, model in models.items():
        model.save_pretrained(tmp_path / f"run/checkpoint-{step}")
        (tmp_path / f"run/checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
    (tmp_path / "run/runs").mkdir()
    return models


@pytest.mark.parametrize(("tag", "step"), [(None, 1000), ("latest", 1000), ("200", 200)])
def test_a_folder_of_steps_gives_its_latest(tmp_path, steps, out, tag, step):
    porting.port(tmp_path / "run", out, tag=tag)
    assert is_model(out, steps[step])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda step: cut_short(step / "model.safetensors"),
        lambda step: (step / "trainer_state.json").unlink(),
        lambda step: [path.unlink() for path in step.iterdir()],
        lambda step: step.rename(step.with_name("tmp-checkpoint-1000")),
    ],
)
def test_an_unfinished_last_step_is_named_and_not_used(tmp_path, steps, out, interrupt):
    interrupt(tmp_path / "run/checkpoint-1000")
    report = porting.port(tmp_path / "run", out)
    assert is_model(out, steps[900])
    assert any("checkpoint-1000 is unfinished" in note for note in report.notes)
    assert not any(entry.fate == "used" and "1000" in entry.name for entry in report.files)


def test_a_model_beside_the_steps_makes_the_user_choose(tmp_path, steps, out):
    tiny(seed=1).save_pretrained(tmp_path / "run/final")
    with pytest.raises(porting.BadInput, match="final.*--tag"):
        porting.port(tmp_path / "run", out)
    porting.port(tmp_path / "run", out, tag="latest")
    assert is_model(out, steps[1000])


def test_the_tag_latest_goes_past_an_export(tmp_path, steps, out):
    tiny(seed=1).save_pretrained(tmp_path / "run")
    porting.port(tmp_path / "run", out, tag="latest")
    assert is_model(out, steps[1000])


def test_the_tag_latest_follows_a_marker(out):
    checkpoint = Case(CASES / "zero3-gpt2")
    checkpoint.port(out, tag="latest")
    assert checkpoint.error(out) <= checkpoint.record["atol"]


def lightning(path, model, **others):
    state = {"model." + name: tensor for name, tensor in model.state_dict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": state, "pytorch-lightning_version": "2.6.6", **others}, path)


@pytest.mark.parametrize(("tag", "seed"), [(None, 2), ("90", 1)])
def test_lightnings_steps_are_files(tmp_path, out, tag, seed):
    lightning(tmp_path / "logs/version_0/checkpoints/epoch=9-step=90.ckpt", tiny(seed=1))
    lightning(tmp_path / "logs/version_0/checkpoints/epoch=10-step=100.ckpt", tiny(seed=2))
    tiny().config.save_pretrained(tmp_path / "config")
    porting.port(tmp_path / "logs", out, config=tmp_path / "config", tag=tag)
    assert is_model(out, tiny(seed=seed))


def test_lightnings_average_is_the_model(tmp_path, out):
    current = {"model." + name: tensor for name, tensor in tiny(seed=1).state_dict().items()}
    lightning(tmp_path / "last.ckpt", tiny(), current_model_state=current, averaging_state={"n": torch.tensor(4)})
    tiny().config.save_pretrained(tmp_path)
    report = porting.port(tmp_path / "last.ckpt", out)
    assert is_model(out, tiny()) and "current_model_state.*" in report.dropped


def torchtune_epoch(folder, model, epoch):
    model.config.save_pretrained(folder)
    state = list(model.state_dict().items())
    for number, shard in enumerate((state[:9], state[9:]), 1):
        torch.save(dict(shard), folder / f"hf_model_{number:04d}_{epoch}.pt")
    torch.save({"layers.0.attn.q_proj.lora_a.weight": torch.randn(4, 32)}, folder / f"adapter_{epoch}.pt")
    torch.save({"base_model.model.x.lora_A.weight": torch.randn(4, 32)}, folder / "adapter_model.bin")


@pytest.mark.parametrize(("name", "tag", "epoch"), [("", None, 10), ("", "2", 2), ("hf_model_0002_2.pt", None, 2)])
def test_torchtunes_shards_of_several_epochs(tmp_path, out, name, tag, epoch):
    for number in (2, 10, 11):
        torchtune_epoch(tmp_path / "run", tiny(seed=number), number)
    (tmp_path / "run/hf_model_0002_11.pt").unlink()
    porting.port(tmp_path / "run" / name, out, tag=tag)
    assert is_model(out, tiny(seed=epoch))


@pytest.mark.parametrize("name", ["meta_model_0.pt", "epoch_0/model-00001-of-00001.bin"])
def test_torchtunes_file_in_metas_layout(tmp_path, out, name):
    model, path = tiny(), tmp_path / "run" / name
    write_meta(path.parent, model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, ranks=1)
    (path.parent / "consolidated.00.pth").rename(path)
    assert porting.port(tmp_path / "run", out).map == "meta"
    assert is_model(out, model)


def test_torchtunes_epoch_folder_has_its_adapter_merged(tmp_path, out):
    for epoch in (0, 1):
        folder = tmp_path / f"run/epoch_{epoch}"
        tiny(seed=epoch).save_pretrained(folder)
        torch.save({"layers.0.attn.q_proj.lora_a.weight": torch.randn(4, 32)}, folder / "adapter_model.pt")
        save_file({"base_model.model.x.lora_A.weight": torch.randn(4, 32)}, folder / "adapter_model.safetensors")
    porting.port(tmp_path / "run", out)
    assert is_model(out, tiny(seed=1))


def test_mistral_finetunes_merged_steps(tmp_path, out):
    checkpoint = Case(CASES / "wild-mistral-finetune-lora")
    params = checkpoint.file("run/**/params.json")
    model = tiny("MistralForCausalLM", vocab_size=128, head_dim=8, rms_norm_eps=1e-4, rope_theta=1e6)
    for step in ("000100/consolidated", "000200/consolidated", "000300/tmp.consolidated"):
        folder = tmp_path / f"run/checkpoints/checkpoint_{step}"
        folder.mkdir(parents=True)
        shutil.copy(params, folder)
        state = (model if "200" in step else tiny(vocab_size=128, seed=1)).state_dict()
        save_file(
            {n: t.clone() for n, t in under_metas_names(state, 8, True).items()}, folder / "consolidated.safetensors"
        )
    report = porting.port(tmp_path / "run", out)
    assert is_model(out, model) and any("checkpoint_000300 is unfinished" in note for note in report.notes)


def test_paddles_safetensors_are_known_by_their_shapes(tmp_path, out):
    model = tiny()
    state = {
        name.replace("model.", "llama."): (t.T if t.ndim == 2 and "embed" not in name else t).contiguous()
        for name, t in model.state_dict().items()
    }
    model.config.save_pretrained(tmp_path / "run")
    edit_json(tmp_path / "run/config.json", transformers_version=None)
    save_file(state, tmp_path / "run/model.safetensors")
    assert porting.port(tmp_path / "run", out).map == "paddlenlp"
    assert is_model(out, model)


def test_a_torch_wrapper_with_paddles_prefix_is_not_paddle(tmp_path, out):
    model = tiny()
    model.config.save_pretrained(tmp_path / "run")
    save_file({f"llama.{name}": t for name, t in model.state_dict().items()}, tmp_path / "run/model.safetensors")
    assert porting.port(tmp_path / "run", out).map is None


def test_a_step_of_settings_alone_gives_way_to_the_export_beside_it(tmp_path, out):
    """As ms-swift leaves its merged models."""
    tiny().save_pretrained(tmp_path / "run")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("5")
    (tmp_path / "run/iter_0000005").mkdir()
    torch.save({"iteration": 5}, tmp_path / "run/iter_0000005/common.pt")
    porting.port(tmp_path / "run", out)
    assert is_model(out, tiny())


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("meta-llama2-mp2", "params.json"),
        ("zero3-gpt2", "config.json"),
        ("wild-lora-moe-all-linear", "adapter_config.json"),
    ],
)
def test_a_quoted_number_is_that_number(case, out, name, file):
    checkpoint = case(name)
    for checklist in checkpoint.folder.rglob("checklist.chk"):
        checklist.unlink()
    path = checkpoint.file(file)
    edit_json(path, **{key: str(value) for key, value in read_json(path).items() if type(value) in (int, float, bool)})
    checkpoint.port(out)
    assert checkpoint.error(out) <= checkpoint.record["atol"]


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_a_table_is_read_with_its_own_separator(tmp_path, name, separator):
    from porting.checks.dataset import dataset_text

    sentence = "The shop opens at nine, and on Thursday; it is closed all day."
    (tmp_path / name).write_text(f'id{separator}text\n1{separator}"{sentence}"\n')
    assert dataset_text(tmp_path / name) == sentence
