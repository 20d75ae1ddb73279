"""The real client against the loopback hub."""

import shlex
import shutil

import pytest
from support import CASES, Case, command, contents, edit_json, same_weights, weights

pytestmark = pytest.mark.slow
REPO = "tester/model"
SOURCE = CASES / "meta-llama2-mp2" / "source"
BOTH_WAYS = pytest.mark.parametrize("xet", [False, True], ids=["lfs", "xet"])


@pytest.fixture
def model(tmp_path):
    Case(SOURCE.parent).port(tmp_path / "model", max_shard_size="60kB")
    return tmp_path / "model"


@pytest.fixture
def run(hub, tmp_path):
    return lambda *arguments, xet=False, **env: command(
        *arguments, env=hub.env(tmp_path / "home", xet) | env, cwd=tmp_path
    )


def on_hub(hub, revision="main"):
    return {name: file.read() for name, file in hub.repos[REPO].files(revision).items() if name != ".gitattributes"}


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
    assert on_hub(hub) == contents(model) | {"README.md": b"# Mine", "LICENSE": b"terms"}
    assert len(hub.repos[REPO].history()) == 3


def test_our_card_is_replaced_until_someone_edits_it(hub, run, model, out):
    Case(CASES / "meta-tied").port(out)
    card = (out / "README.md").read_bytes()
    for before, after in ((card, (model / "README.md").read_bytes()), (b"Note. " + card, b"Note. " + card)):
        hub.create_repo(REPO, {"README.md": before})
        assert run("push", model, REPO).returncode == 0
        assert on_hub(hub)["README.md"] == after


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
    assert on_hub(hub) == {} and on_hub(hub, "v1") == on_hub(hub, "refs/pr/1") == contents(model)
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
    assert on_hub(hub) == contents(model) and len(hub.repos[REPO].history()) == 3


@BOTH_WAYS
def test_a_failed_push_keeps_the_folder_and_says_how_to_finish(hub, run, tmp_path, xet):
    hub.fail("upload", how=400, times=None)
    result = run(SOURCE, "--push-to-hub", REPO, "--commit-message", "two words", xet=xet)
    assert result.returncode == 3 and on_hub(hub) == {}
    hub.heal()
    assert run(*shlex.split(result.stderr.partition("Finish with: port-model ")[2]), xet=xet).returncode == 0
    assert on_hub(hub) == contents(tmp_path / "model.port-upload")


def test_a_folder_with_a_token_in_it_is_not_pushed(hub, run, model):
    (model / "README.md").write_text(f"Log in with {hub.token}")
    assert "access token" in run("push", model, REPO).stderr and on_hub(hub) == {}


def test_only_the_needed_files_of_one_revision_are_fetched(hub, run, tmp_path, out):
    case = Case(CASES / "zero2-universal")
    files = {f"run/{name}": content for name, content in contents(case.source).items()}
    moments = {name.replace("fp32.pt", "exp_avg.pt"): b"unread" for name in files if name.endswith("fp32.pt")}
    repo = hub.create_repo(REPO, files | moments | {"run/model.safetensors": b"an export", "video.mp4": b"large"})
    first = repo.at().oid
    repo.commit("main", {}, "remove everything")
    hub.fail("download", nth=2, how=500)
    hub.fail("head", nth=4, how="drop")
    result = run(REPO, out, "--revision", first, "--subfolder", "run", "--quiet")
    assert (result.returncode, result.stderr) == (0, "") and case.error(out) < 1e-4
    fetched = [request.path for request in hub.requests if request.kind == "download"]
    assert all(first in path for path in fetched)
    assert not any(word in path for path in fetched for word in ("exp_avg", "model.safetensors", "mp4"))


def test_shards_overlays_and_models_are_taken_by_repo_id(hub, run, tmp_path, out):
    case = Case(CASES / "llava-v1-delta")
    for name, folder in (("base", "source"), ("delta", "delta")):
        hub.create_repo(
            f"tester/{name}", contents(case.folder / folder) | {"README.md": b"---\nlicense: llama2\n---\n"}
        )
    hub.create_repo("openai/clip-vit-tiny", contents(case.folder / "vision"))
    assert run("tester/base", out, "--delta", "tester/delta", "--quiet").stderr == ""
    case.port(tmp_path / "local")
    assert same_weights(weights(out), weights(tmp_path / "local"))
    assert "license: llama2" in (out / "README.md").read_text()
    hub.create_repo(REPO, contents(out))
    shutil.rmtree(out)
    assert run("verify", REPO).returncode == 0
    assert "neither a path nor a Hub repo" in run("tester/absent", out).stderr


@pytest.mark.parametrize("how", [503, "lose-answer"])
def test_faults_in_a_branch_and_an_upload_in_parts_are_retried(hub, run, model, how):
    hub.part_size = 20_000
    for kind in ("branch", "complete"):
        hub.fail(kind, how=how)
    assert run("push", model, REPO, "--branch", "v1").returncode == 0
    assert on_hub(hub, "v1") == contents(model) and hub.count("complete") > 2
