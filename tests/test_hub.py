"""The real client against the loopback hub."""

import json
import os
import shlex
import subprocess
import sys
import time
from unittest.mock import ANY

import pytest
from support import CASES, ROOT, Case, contents, edit_json, tiny

pytestmark = pytest.mark.slow
REPO = "tester/model"
SOURCE = CASES / "meta-llama2-mp2" / "source"
BOTH_WAYS = pytest.mark.parametrize("xet", [False, True], ids=["lfs", "xet"])


@pytest.fixture
def model(tmp_path):
    Case(SOURCE.parent).port(tmp_path / "model", max_shard_size="60kB")
    return tmp_path / "model"


def on_hub(hub, revision="main"):
    return {name: file.read() for name, file in hub.repos[REPO].files(revision).items() if name != ".gitattributes"}


def as_pushed(folder):
    """The card names the repo, and all else is as it lies."""
    return contents(folder) | {"README.md": ANY}


@BOTH_WAYS
def test_a_new_repo_is_private_and_gets_one_commit_with_nothing_local(hub, run, tmp_path, case, xet):
    source = case("zero3-gpt2").source
    edit_json(source / "config.json", _name_or_path=str(source), cache=f"{tmp_path}/x", note="hf_" + "a" * 34)
    result = run(source, "--push-to-hub", "model", "--quiet", xet=xet)
    assert (result.returncode, result.stderr) == (0, "")
    assert hub.repos[REPO].private and len(hub.repos[REPO].history()) == 2
    assert {"model.safetensors", "config.json", "port_report.json", "README.md"} <= on_hub(hub).keys()
    for secret in (str(tmp_path), hub.token, "hf_aaaa"):
        assert not any(secret.encode() in content for content in on_hub(hub).values())
    assert not list(tmp_path.glob("model*"))


def test_stale_weights_go_and_a_written_card_stays(hub, run, model):
    old = {"model.safetensors": b"old", "pytorch_model.bin": b"old", "README.md": b"# Mine", "LICENSE": b"terms"}
    hub.create_repo(REPO, old)
    assert run("push", model, REPO).returncode == 0
    assert on_hub(hub) == as_pushed(model) | {"README.md": b"# Mine", "LICENSE": b"terms"}
    assert len(hub.repos[REPO].history()) == 3


def test_our_card_is_replaced_until_someone_edits_it(hub, run, model, out):
    Case(CASES / "meta-tied").port(out)
    card = (out / "README.md").read_bytes()
    for before, stays in ((card, False), (card + b"My note.", True)):
        hub.create_repo(REPO, {"README.md": before})
        assert run("push", model, REPO).returncode == 0
        after = on_hub(hub)["README.md"]
        assert (b"My note." in after, f"# {REPO}".encode() in after) == (stays, not stays)
        assert b"tokenizer | passed" in after and b"tokenizer | passed" not in before


def test_visibility_follows_the_flags(hub, run, model):
    assert run("push", model, REPO, "--public").returncode == 0
    assert not hub.repos[REPO].private
    uploads = hub.count("preupload")
    refused = run("push", model, REPO, "--private")
    assert refused.returncode == 2 and "is public" in refused.stderr and hub.count("preupload") == uploads


@pytest.mark.parametrize("token", ["", "hf_loopback_read"])
def test_write_access_is_checked_before_the_long_work(hub, run, out, token):
    hub.create_repo(REPO)
    result = run(SOURCE, out, "--push-to-hub", REPO, HF_TOKEN=token)
    assert result.returncode == 3 and "hf auth login" in result.stderr
    assert not list(out.parent.glob("out*"))


def test_nothing_is_sent_after_a_failed_check(hub, run, out):
    result = run(SOURCE, out, "--push-to-hub", REPO, "--reference", CASES / "meta-tied/reference.safetensors")
    assert result.returncode == 1
    assert run("push", f"{out}.port-staging/model", REPO).returncode == 1
    assert hub.count("preupload") == hub.count("upload") == hub.count("commit") == 0


def test_a_branch_and_a_pull_request_leave_main_alone(hub, run, model):
    assert run("push", model, REPO, "--branch", "v1", "--commit-message", "First").returncode == 0
    hub.fail("commit", how="lose-answer")
    assert run("push", model, REPO, "--create-pr").returncode == 0
    assert on_hub(hub) == {} and on_hub(hub, "v1") == on_hub(hub, "refs/pr/1") == as_pushed(model)
    assert len(hub.repos[REPO].pull_requests) == 1 and hub.repos[REPO].at("v1").summary == "First"


@BOTH_WAYS
@pytest.mark.parametrize("how", [500, 429, "drop", "lose-answer"])
def test_passing_faults_at_every_step_are_retried(hub, run, model, xet, how):
    hub.create_repo(REPO, {"model.safetensors": b"old"}, private=True)
    kinds = ["create", "auth", "info", "validate", "preupload", "upload", "commit"]
    kinds += ["xet-token", "shard"] if xet else ["batch", "verify"]
    for kind in kinds:
        hub.fail(kind, how=how)
    result = run("push", model, REPO, "--quiet", xet=xet)
    assert (result.returncode, result.stderr) == (0, "")
    # A commit whose answer was lost has landed, so the repeat finds nothing to send.
    assert [kind for kind in kinds if hub.count(kind) < 2] == ["commit"] * (how == "lose-answer")
    assert on_hub(hub) == as_pushed(model) and len(hub.repos[REPO].history()) == 3


@BOTH_WAYS
def test_a_failed_push_keeps_the_folder_and_says_how_to_finish(hub, run, tmp_path, xet):
    hub.fail("upload", how=400, times=None)
    result = run(SOURCE, "--push-to-hub", REPO, "--commit-message", "two words", xet=xet)
    assert result.returncode == 3 and on_hub(hub) == {}
    hub.heal()
    assert run(*shlex.split(result.stderr.partition("Finish with: port-model ")[2]), xet=xet).returncode == 0
    assert on_hub(hub) == as_pushed(tmp_path / "model.port-upload")


def test_a_folder_with_a_token_in_it_is_not_pushed(hub, run, model):
    (model / "README.md").write_text(f"Log in with {hub.token}")
    assert "access token" in run("push", model, REPO).stderr and on_hub(hub) == {}


@pytest.mark.parametrize("how", [503, "lose-answer"])
def test_faults_in_a_branch_and_an_upload_in_parts_are_retried(hub, run, model, how):
    hub.part_size = 20_000
    for kind in ("branch", "complete"):
        hub.fail(kind, how=how)
    assert run("push", model, REPO, "--branch", "v1").returncode == 0
    assert on_hub(hub, "v1") == as_pushed(model) and hub.count("complete") > 2


def test_the_card_is_a_page_for_a_stranger(hub, run, out):
    folder = CASES / "lora-rslora-patterns"
    hub.create_repo("tester/base", contents(folder / "source") | {"README.md": b"---\nlicense: mit\n---\n"})
    assert run("tester/base", out, "--lora", folder / "lora").returncode == 0
    assert run("push", out, "model").returncode == 0
    card = on_hub(hub)["README.md"].decode()
    for part in ("# tester/model\n", 'from_pretrained("tester/model")', "base_model: tester/base", "license: mit"):
        assert part in card
    assert "base_model_relation: finetune" in card and "| logits | passed |" in card


@pytest.mark.parametrize("has_report", [True, False])
def test_a_list_is_sent_and_the_rest_is_named(hub, run, model, has_report):
    if not has_report:
        (model / "port_report.json").unlink()
    (model / "LICENSE").write_text("terms")
    wanted = set(contents(model))
    strays = ["NOTES.md", "loss.png", "model-00009-of-00009.safetensors", "train.py", "wandb_config.json"]
    for name in strays:
        (model / name).write_text("{}")
    result = run("push", model, REPO)
    assert on_hub(hub).keys() == wanted and f"stayed behind: {', '.join(strays)}" in result.stdout


def test_of_code_only_what_the_model_imports_goes(hub, run, tmp_path, out):
    tiny().save_pretrained(source := tmp_path / "source")
    (source / "parts.py").write_text("import transformers as t\nclass C(t.LlamaConfig): model_type = 'my'\n")
    (source / "modeling_my.py").write_text(
        "import transformers as t\nfrom .parts import C\nclass M(t.LlamaForCausalLM): config_class = C\n"
    )
    (source / "train.py").write_text("private")
    classes = {"AutoConfig": "parts.C", "AutoModelForCausalLM": "modeling_my.M"}
    edit_json(source / "config.json", model_type="my", architectures=["M"], auto_map=classes)
    assert run(source, out, "--trust-remote-code").returncode == run("push", source, REPO).returncode == 0
    for names in (contents(out), on_hub(hub)):
        assert {name for name in names if name.endswith(".py")} == {"parts.py", "modeling_my.py"}


def change_a_weight(folder, data):
    file = max(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[: -len(data)] + data)


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_changed_folder_is_checked_again(hub, run, model, has_digests):
    if not has_digests:  # as 0.1.0 wrote it
        edit_json(model / "port_report.json", digests={})
    change_a_weight(model, b"\xff" * 64)
    assert run("push", model, REPO).returncode == 1 and REPO not in hub.repos
    change_a_weight(model, b"\x3c" * 64)
    assert "checked again" in run("push", model, REPO).stdout
    assert b"| logits | skipped |" in on_hub(hub)["README.md"] and b"| load | passed |" in on_hub(hub)["README.md"]
    checks = json.loads(on_hub(hub)["port_report.json"])["checks"]
    assert [check["status"] for check in checks if check["name"] == "logits"] == [
        "skipped" if has_digests else "passed"
    ]


def test_a_file_that_was_added_goes_along_and_an_edited_card_loses_its_old_checks(hub, run, model):
    (model / "chat_template.jinja").write_text("T")
    (model / "README.md").write_text((model / "README.md").read_text() + "My note. ![loss](loss.png)")
    (model / "loss.png").write_bytes(b"a picture")
    assert "chat_template.jinja changed" in run("push", model, REPO).stdout
    card = on_hub(hub)["README.md"]
    assert b"My note." in card and b"logits | passed" not in card and b'from_pretrained("tester/model")' in card
    assert {"chat_template.jinja", "loss.png"} <= on_hub(hub).keys()


def test_nothing_that_would_be_loaded_outlives_a_push(hub, run, model):
    old = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "vocab.json", "preprocessor_config.json"]
    hub.create_repo(REPO, dict.fromkeys([*old, "data/train.json", "eval_config.json"], b"old"))
    assert "were removed" in run("push", model, REPO).stdout
    assert on_hub(hub) == as_pushed(model) | {"data/train.json": b"old", "eval_config.json": b"old"}


def test_a_branch_that_is_an_input_is_replaced_only_when_asked(hub, run, out):
    folder = CASES / "lora-rslora-patterns"
    hub.create_repo(REPO, contents(folder / "lora"))
    line = (folder / "source", out, "--lora", REPO, "--push-to-hub", "model")
    assert "one of the inputs" in run(*line).stderr
    assert run(*line, "--branch", "merged").returncode == 0
    assert "one of the inputs" in run("push", out, REPO).stderr and on_hub(hub) == contents(folder / "lora")
    assert run("push", out, REPO, "--overwrite").returncode == 0
    assert "adapter_model.safetensors" not in on_hub(hub)


@pytest.mark.parametrize("source", ["./nowhere", CASES / "codegeex-tp2/source"])
def test_a_source_that_cannot_be_converted_makes_no_repo(hub, run, source):
    assert run(source, "--push-to-hub", REPO).returncode == 2 and not hub.repos


def test_a_pull_request_is_opened_by_its_commit_and_so_is_no_draft(hub, run, model):
    assert "/discussions/1" in run("push", model, REPO, "--create-pr").stdout
    posts = [request.path for request in hub.requests if request.method == "POST"]
    assert not [path for path in posts if "discussions" in path] and "create_pr=1" in posts[-1]


def in_python(hub, tmp_path, script, xet=False):
    env = os.environ | hub.env(tmp_path / "home", xet)
    return subprocess.check_output(
        [sys.executable, "-c", "import porting\n" + script], env=env, cwd=tmp_path, text=True
    )


def test_two_runs_that_push_from_one_directory_keep_their_weights_apart(hub, tmp_path):
    script = f"""
started = []
def rival(stage, done, total):
    if stage == "Uploading" and not started:
        started.append(True)
        porting.port({str(CASES / "meta-tied/source")!r}, push_to_hub="test-org/model")
porting.port({str(SOURCE)!r}, push_to_hub="tester/model", progress=rival)
"""
    in_python(hub, tmp_path, script)
    for repo, name in (("tester/model", "meta-llama2-mp2"), ("test-org/model", "meta-tied")):
        Case(CASES / name).port(tmp_path / name)
        assert (
            hub.repos[repo].files()["model.safetensors"].read() == (tmp_path / name / "model.safetensors").read_bytes()
        )
    assert not list(tmp_path.glob("*port-upload*"))


@BOTH_WAYS
def test_progress_counts_the_bytes_inside_a_file(hub, tmp_path, xet):
    tiny(vocab_size=40000, hidden_size=64).save_pretrained(tmp_path / "model")
    script = (
        "seen = set()\nporting.push('model', 'model', progress=lambda *call: seen.add(call[1:]))\nprint(sorted(seen))"
    )
    steps = eval(in_python(hub, tmp_path, script, xet))
    size = sum(map(len, contents(tmp_path / "model").values()))
    assert steps[-1] == (size, size) and len([done for done, _ in steps if 1e6 < done < size - 1e6]) > 1


@pytest.mark.parametrize("kind", ["commit", "preupload"])
@pytest.mark.parametrize("header", [{"Retry-After": "2"}, {"RateLimit": '"api";r=0;t=2'}])
def test_a_rate_limit_is_waited_out_and_shown(hub, run, model, monkeypatch, kind, header):
    import loopback_hub

    serve, times = getattr(loopback_hub._Handler, kind), []

    def limited(self, *arguments):
        times.append(time.monotonic())
        if len(times) == 1:
            raise loopback_hub.Refusal(429, "too many", headers=header)
        return serve(self, *arguments)

    monkeypatch.setattr(loopback_hub._Handler, kind, limited)
    result = run("push", model, REPO)
    assert result.returncode == 0 and "Waiting 2 s" in result.stderr and times[1] - times[0] >= 2


def test_a_folder_of_the_first_release_is_pushed_with_a_card_of_today(hub, run):
    folder = ROOT / "tests/released/0.1.0"
    assert run("push", folder, REPO).returncode == 0
    assert on_hub(hub) == as_pushed(folder) and b"THIS_REPO" not in on_hub(hub)["README.md"]
