"""Inputs behind a URL, read in place from moto's S3 server on loopback."""

import logging
import sys
import threading
from dataclasses import dataclass, field

import fsspec
import pytest
import torch
from support import CASES, Case, contents, same_weights, tiny, weights

import porting
from porting.storage import buckets


@dataclass
class Server:
    """`on_read` hears of each read of an object before it is answered. If it returns True, the answer is cut."""

    app: object
    client: object = None
    reads: list = field(default_factory=list)
    on_read: object = lambda path: False

    def __call__(self, environ, start_response):
        if environ["REQUEST_METHOD"] != "GET" or "HTTP_RANGE" not in environ:
            return self.app(environ, start_response)
        is_cut = self.on_read(environ["PATH_INFO"])
        body = b"".join(self.app(environ, start_response))
        self.reads.append((environ["PATH_INFO"], len(body)))
        return [body[: len(body) // 2] if is_cut else body]

    def put(self, folder, prefix="run"):
        for name, content in contents(folder).items():
            self.client.put_object(Bucket="bucket", Key=f"{prefix}/{name}", Body=content)
        return f"s3://bucket/{prefix}"

    @property
    def sent(self):
        return sum(size for _, size in self.reads)


@pytest.fixture
def s3(monkeypatch):
    import boto3
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(DomainDispatcherApplication(create_backend_app))
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=listener.serve_forever, kwargs={"poll_interval": 0.02}).start()
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{listener.port}", "EC2_METADATA_DISABLED": "true"}
    for name, value in (
        variables | {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(buckets, "PAUSES", (0, 0))
    s3fs.S3FileSystem.clear_instance_cache()
    server.client = boto3.client("s3")
    server.client.create_bucket(Bucket="bucket")
    yield server
    for entry in server.client.list_objects_v2(Bucket="bucket").get("Contents", ()):
        server.client.delete_object(Bucket="bucket", Key=entry["Key"])
    listener.shutdown()


KINDS = [
    "zero3-gpt2",
    "megatron-qwen3-moe-dist",
    "paddle-qwen2-fused-tp2",
    "mindspore-llama-training-crc",
    "llava-15-lora",
]


@pytest.mark.parametrize("name", KINDS)
def test_every_input_may_be_a_url(s3, out, name):
    checkpoint = Case(CASES / name)
    url = s3.put(checkpoint.folder)
    options = {key: str(value).replace(str(checkpoint.folder), url) for key, value in checkpoint.options.items()}
    report = porting.port(f"{url}/source", out, reference=f"{url}/reference.safetensors", **options)
    assert checkpoint.error(out) <= checkpoint.record["atol"] and report.check("reference").status == "passed"
    assert not any(b"bucket" in content for content in contents(out).values())


def test_a_model_in_a_bucket_can_be_verified(s3, out):
    checkpoint = Case(CASES / "meta-llama2-mp2")
    checkpoint.port(out, max_shard_size="50kB")
    report = porting.verify(s3.put(out), source=checkpoint.source)
    assert {report.check(name).status for name in ("load", "logits", "tokenizer")} == {"passed"}


@pytest.fixture
def run(tmp_path):
    """Weights of 5 MB, in one file with twice as much optimizer state."""
    model = tiny(vocab_size=4000, hidden_size=128, intermediate_size=256)
    model.config.save_pretrained(tmp_path / "run")
    moments = {n: {"exp_avg": t + 1, "exp_avg_sq": t + 2} for n, t in enumerate(model.state_dict().values())}
    torch.save({"model": model.state_dict(), "optimizer": {"state": moments}}, tmp_path / "run/last.pt")
    return tmp_path / "run"


def test_only_the_weights_are_fetched(s3, run, out):
    url = s3.put(run)
    assert porting.inspect(url).ok and s3.sent < 100_000 and len(s3.reads) < 8
    s3.reads.clear()
    report = porting.port(url, out, verify=False)
    assert report.bytes < s3.sent < 1.1 * report.bytes
    assert same_weights(weights(out), torch.load(run / "last.pt")["model"])


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_the_checks_fetch_nothing_again(s3, run, out, dtype):
    report = porting.port(s3.put(run), out, dtype=dtype)
    assert report.logits_were_compared and s3.sent < 1.1 * 4 * report.parameters


def test_columns_of_a_transposed_matrix_are_fetched_once(s3, tmp_path, out, monkeypatch):
    monkeypatch.setattr(sys.modules["porting.tensors.blocks"], "TALL_BLOCK_BYTES", 1 << 18)
    matrix = torch.randn(1000, 1000)
    (tmp_path / "run").mkdir()
    torch.save({"weight": matrix.T}, tmp_path / "run/last.pt")
    porting.merge(s3.put(tmp_path / "run"), out)
    assert torch.equal(weights(out)["weight"], matrix.T) and s3.sent < 1.1 * matrix.nbytes


def test_a_cut_connection_is_tried_again(s3, run, out):
    url = s3.put(run)
    s3.on_read = lambda path: len(s3.reads) % 9 == 4
    porting.port(url, out, verify=False)
    assert same_weights(weights(out), torch.load(run / "last.pt")["model"])


def test_a_run_resumes_while_the_objects_keep_their_versions(s3, run, out, monkeypatch):
    url, options = s3.put(run), {"verify": False, "max_shard_size": "1MB"}

    def interrupt(stage, done, total):
        if stage == "Writing" and done > total / 2:
            raise KeyboardInterrupt

    for is_replaced in (False, True):
        with pytest.raises(KeyboardInterrupt):
            porting.port(url, out, progress=interrupt, overwrite=True, **options)
        if is_replaced:
            torch.save({"model": {n: t + 1 for n, t in torch.load(run / "last.pt")["model"].items()}}, run / "last.pt")
            s3.put(run)
        assert (porting.port(url, out, overwrite=True, **options).resumed_shards == 0) == is_replaced
        assert same_weights(weights(out), torch.load(run / "last.pt")["model"])


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("keeps_size", [False, True])
def test_an_object_that_changes_midway_is_refused(s3, run, out, verify, keeps_size):
    url, state = s3.put(run), torch.load(run / "last.pt")
    state["model"] = {name: tensor + 1 for name, tensor in state["model"].items()}
    torch.save(state if keeps_size else {"step": torch.ones(1)}, run / "last.pt")
    replaced = []

    def replace(stage, done, total):
        if stage == "Writing" and not replaced:
            replaced.append(s3.put(run))

    with pytest.raises(porting.BadInput, match="s3://bucket/run/last.pt: the file changed while it was read"):
        porting.port(url, out, verify=verify, progress=replace, max_shard_size="1MB")
    assert not list(out.parent.glob("out*"))


def test_a_mistaken_url_is_named(s3, out):
    with pytest.raises(porting.BadInput, match="s3://bucket/absent does not exist"):
        porting.port("s3://bucket/absent", out)
    with pytest.raises(porting.BadInput, match="OUTPUT must be a path"):
        porting.port(CASES / "meta-tied/source", "s3://bucket/out")


def test_an_absent_driver_gets_its_install_line(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    status, _, said = cli("inspect", "gs://bucket/run")
    assert status == 3 and "pip install gcsfs" in said


def test_any_fsspec_filesystem_serves(out):
    checkpoint = Case(CASES / "meta-llama2-mp2")
    for name, content in contents(checkpoint.source).items():
        fsspec.filesystem("memory").pipe(f"/llama/{name}", content)
    porting.port("memory://llama", out)
    assert checkpoint.error(out) <= checkpoint.record["atol"]
