"""Reading from Hub repos, with the real client against the loopback hub."""

import http.server
import shutil
import threading

import pytest
import torch
from support import CASES, Case, contents, same_weights, tiny, weights

pytestmark = pytest.mark.slow
REPO = "tester/model"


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


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy"])
def test_inspect_reads_headers_only_in_requests_that_follow_the_files(hub, run, tmp_path, kind):
    model = tiny(vocab_size=8000, hidden_size=128, intermediate_size=512, num_hidden_layers=24)
    model.save_pretrained(source := tmp_path / "source", max_shard_size="20MB" if kind == "safetensors" else "1GB")
    if kind != "safetensors":
        (source / "model.safetensors").unlink()
        torch.save(model.state_dict(), source / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "torch")
    (source / ".gitattributes").write_text("as every repo has")
    hub.create_repo(REPO, contents(source))
    assert run("inspect", REPO).stdout.replace(REPO, "source") == run("inspect", source).stdout
    assert hub.sent < 0.01 * sum(map(len, contents(source).values())) and len(hub.requests) < 15
    assert not list(tmp_path.glob("home/**/snapshots"))


def test_inspect_follows_signed_urls_that_expire_and_keeps_the_token_from_them(hub, run, monkeypatch):
    import loopback_hub

    signed, headers_seen = {}, []

    class Storage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            headers_seen.append(self.headers)
            content = signed.pop(self.path)  # each address serves once
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            self.wfile.write(content[first : last + 1])

    def redirect(self, repo, revision, path):
        address = f"/{len(hub.requests)}-{threading.get_ident()}"
        signed[address] = self.repo(repo).files(revision)[path].read()
        self.reply(302, {}, {"Location": f"http://127.0.0.1:{storage.server_port}{address}"})

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as storage:
        threading.Thread(target=storage.serve_forever).start()
        monkeypatch.setattr(loopback_hub._Handler, "resolve", redirect)
        hub.create_repo(REPO, contents(CASES / "meta-llama2-mp2/source"), private=True)
        result = run("inspect", REPO)
        storage.shutdown()
    assert result.returncode == 0 and headers_seen and not any("Authorization" in seen for seen in headers_seen)


def test_inspect_serves_on_a_mirror_that_lists_no_sizes(hub, run, monkeypatch):
    import loopback_hub

    info = loopback_hub._Handler.info
    monkeypatch.setattr(loopback_hub._Handler, "info", lambda self, *args: (self.query.clear(), info(self, *args))[1])
    hub.create_repo(REPO, contents(CASES / "meta-tied/source"))
    assert run("inspect", REPO).returncode == 0


def test_what_one_run_fetched_serves_offline(hub, run, tmp_path):
    hub.create_repo(REPO, contents(CASES / "meta-llama2-mp2/source") | {"video.mp4": b"not fetched"})
    assert run(REPO, "first").returncode == 0
    requests = len(hub.requests)
    assert run(REPO, "second", HF_HUB_OFFLINE="1").returncode == 0 and len(hub.requests) == requests
    assert same_weights(weights(tmp_path / "first"), weights(tmp_path / "second"))


def test_a_folder_of_a_similar_name_does_not_hide_a_repo(hub, run, tmp_path):
    tiny().save_pretrained(tmp_path / "tester/model-bf16")
    assert "Did you mean model-bf16" in run("inspect", REPO).stderr
    hub.create_repo(REPO, contents(tmp_path / "tester/model-bf16"))
    assert run("inspect", REPO).returncode == 0


def test_a_release_in_two_formats_is_fetched_once(hub, run, tmp_path, out):
    (model := tiny()).save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    hub.create_repo(REPO, contents(tmp_path / "source"))
    assert run(REPO, out).returncode == 0
    assert not [request for request in hub.requests if "pytorch_model.bin" in request.path]


def test_timeouts_of_decades_as_set_for_slow_mirrors_are_no_error(hub, run, out):
    hub.create_repo(REPO, contents(CASES / "meta-llama2-mp2/source"))
    hub.fail("download", nth=1, how="drop")  # so that a new connection is needed
    result = run(REPO, out, "--quiet", HF_HUB_ETAG_TIMEOUT="1500000000", HF_HUB_DOWNLOAD_TIMEOUT="1500000000")
    assert (result.returncode, result.stderr) == (0, "")
