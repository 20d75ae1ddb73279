"""The command line and the Python API."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import transformers
from support import CASES, ROOT, Case, command, load, logits_of, same_weights, weights

import porting
from porting import options

SOURCE = CASES / "meta-llama2-mp2" / "source"


@pytest.mark.slow
def test_a_piped_run_prints_a_few_plain_lines_and_nothing_of_the_libraries(out):
    checkpoint = Case(CASES / "llava-v1-delta")
    run = command(checkpoint.source, out, *checkpoint.flags)
    assert (run.returncode, run.stderr) == (0, "")
    assert len(run.stdout.splitlines()) < 20 and run.stdout.replace("\n", "").isprintable()
    assert f"AutoModelForImageTextToText.from_pretrained({str(out)!r})" in run.stdout


def test_json_is_all_that_stdout_holds(cli, out):
    status, stdout, _ = cli(SOURCE, out, "--json", "--no-verify")
    report = json.loads(stdout)
    assert (status, report["format_version"], report["output"]) == (0, 1, str(out))
    assert report["checks"][-1]["status"] == "skipped"
    status, stdout, _ = cli(SOURCE, out, "--json")
    assert status == 2 and "--overwrite" in json.loads(stdout)["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "status", "advice"),
    [
        ([SOURCE], 2, "Name an OUTPUT"),
        ([SOURCE, "OUT", "--dtyp", "bf16"], 2, "--dtype"),
        ([SOURCE, "OUT", "--dtype", "int8"], 2, "bfloat16"),
        ([SOURCE, "OUT", "--set", "rope_theta"], 2, "KEY=VALUE"),
        ([SOURCE, "OUT", "--public"], 2, "--push-to-hub"),
        ([SOURCE, "OUT", "--device", "gpu"], 2, "--device gpu"),
        ([SOURCE, "OUT", "--max-shard-size", "big"], 2, "5GB"),
        ([SOURCE.with_name("sorce"), "OUT"], 2, "Did you mean"),
        ([CASES, "OUT"], 2, "several checkpoints"),
        ([ROOT / "docs", "OUT"], 2, "no checkpoint was found"),
        (["inspct", SOURCE], 2, "Did you mean inspect"),
        (["verify", SOURCE], 2, "no transformers folder"),
        (["push", SOURCE, "a/b"], 2, "no finished model"),
        ([SOURCE, "/dev/null/out"], 3, "Not a directory"),
    ],
)
def test_a_mistake_gets_its_exit_status_and_advice(cli, out, arguments, status, advice):
    result = cli(*(out if word == "OUT" else word for word in arguments))
    assert result[:2] == (status, "") and advice in result[2] and "Traceback" not in result[2]
    assert not list(out.parent.iterdir())


def test_inspect_folds_layers_and_formats_lists_the_maps(cli):
    status, stdout, _ = cli("inspect", SOURCE)
    assert (
        status == 0
        and "model.layers.*.self_attn.q_proj.weight [48, 48] bfloat16  <- layers.*.attention.wq.weight" in stdout
    )
    assert "Disk" in stdout and "rope.freqs" in stdout
    assert all(word in cli("formats")[1] for word in ("DeepSpeed", "Paddle", "mindformers", "llava"))


def test_the_version_is_shown(cli):
    assert cli("--version") == (0, f"port-model {porting.__version__}\n", "")


def test_help_and_import_leave_torch_alone():
    script = "import sys; from porting.cli.commands import run; run(['convert', '--help']); assert 'torch' not in sys.modules"
    assert "--push-to-hub" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
def test_the_api_is_silent_and_leaves_global_state_alone(out):
    script = f"""
import gc, logging, os, random, warnings, huggingface_hub, torch, transformers, porting
transformers.LlamaForCausalLM
def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state().tolist(),
        random.getstate(), transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled(),
        huggingface_hub.utils.are_progress_bars_disabled(), logging.root.manager.disable, logging.root.level,
        list(logging.root.handlers), list(warnings.filters), gc.get_threshold(), dict(os.environ))
before = state()
porting.port({str(SOURCE)!r}, {str(out)!r}, dtype=torch.float16)
porting.load({str(SOURCE)!r})
assert state() == before
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


@pytest.mark.parametrize("name", ["meta-mixtral", "codegeex-tp2", "lora-rslora-patterns"])
def test_load_and_state_dict_give_what_port_writes(out, name):
    checkpoint = Case(CASES / name)
    checkpoint.port(out)
    assert same_weights(porting.state_dict(checkpoint.source, **checkpoint.options), weights(out))
    model = porting.load(checkpoint.source, dtype="float32", **checkpoint.options)
    torch.testing.assert_close(logits_of(model), logits_of(load(out)))


def test_a_loaded_model_with_large_tensors_can_be_trained_and_saved(tmp_path, out):
    config = transformers.LlamaConfig(hidden_size=512, intermediate_size=512, num_hidden_layers=1, vocab_size=999)
    original = transformers.LlamaForCausalLM(config)
    original.save_pretrained(tmp_path / "source")
    loaded, ids = porting.load(tmp_path / "source"), torch.tensor([[1, 2, 3]])
    for model in (original, loaded):
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    loaded.save_pretrained(out)
    torch.testing.assert_close(dict(weights(out)), dict(original.state_dict()))


def test_progress_counts_every_byte(out):
    calls = []
    report = porting.port(SOURCE, out, progress=lambda *call: calls.append(call))
    assert [call for call in calls if call[0] == "Writing"][-1] == ("Writing", report.bytes, report.bytes)


def test_the_typed_options_are_the_real_ones(out):
    commands = (options.PortOptions, options.MergeOptions, options.ExportOptions, options.DiffOptions)
    typed = {key for command in commands for key in command.__optional_keys__}
    assert typed == {field.name for field in dataclasses.fields(options.Options)}
    with pytest.raises(TypeError, match="Did you mean dtype"):
        porting.port(SOURCE, out, dtyp="bf16")


def test_a_report_of_format_1_opens_whole():
    path = ROOT / "tests" / "port_report_v1.json"
    assert json.loads(porting.Report.load(path).to_json(stored=True)) == json.loads(path.read_text())
