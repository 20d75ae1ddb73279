"""An S3 server on loopback, behind a proxy that delays each request and counts the bytes that come back.

The server is SeaweedFS's `weed`, which must be on the PATH. As a script: python bucket.py upload|download FOLDER
"""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

from timing import PORT, UNTRAINED, Usage, make, medians, print_head, print_row, run, size_of

URL = "s3://bucket/run"
DELAY_SECONDS = 0.03
METHODS = (b"GET ", b"HEAD ")


def free_port():
    """SeaweedFS also takes the port that is 10,000 higher."""
    for port in range(20000 + os.getpid() % 1000 * 8, 30000):
        if port not in taken and all(socket.socket().connect_ex(("127.0.0.1", p)) for p in (port, port + 10000)):
            taken.add(port)
            return port


taken = set()


class Proxy:
    def __init__(self, upstream):
        self.upstream, self.port = upstream, free_port()
        self.sent = 0
        threading.Thread(target=asyncio.run, args=(self.serve(),), daemon=True).start()

    async def serve(self):
        async with await asyncio.start_server(self.connect, "127.0.0.1", self.port) as server:
            await server.serve_forever()

    async def connect(self, reader, writer):
        theirs = await asyncio.open_connection("127.0.0.1", self.upstream, limit=1 << 22)
        await asyncio.gather(self.pass_on(reader, theirs[1], True), self.pass_on(theirs[0], writer, False))

    async def pass_on(self, reader, writer, is_request):
        try:
            while data := await reader.read(1 << 22):
                if not is_request:
                    self.sent += len(data)
                elif data.startswith(METHODS):
                    await asyncio.sleep(DELAY_SECONDS)
                writer.write(data)
                await writer.drain()
        except ConnectionError:
            pass
        writer.close()


def variables(port):
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
    }
    settings |= {"ACCESS_KEY_ID": "benchmark", "SECRET_ACCESS_KEY": "benchmark"}
    return os.environ | {f"AWS_{name}": value for name, value in settings.items()}


@contextmanager
def serving(folder):
    """Gives the proxy, and the server's own port."""
    folder.mkdir()
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    line = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
    line += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=4000", "-volume.max=40"]
    line += [f"-{name}.port={port}" for name, port in ports.items()]
    server = subprocess.Popen(line, env=variables(0), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", ports["s3"])):
            time.sleep(0.5)
        yield Proxy(ports["s3"]), ports["s3"]
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


def copy(direction, folder):
    """With the AWS SDK's own transfer manager, which `aws s3 cp` uses too: ten ranges at a time."""
    from pathlib import Path

    import boto3

    client, folder = boto3.client("s3"), Path(folder)
    if direction == "upload":
        client.create_bucket(Bucket="bucket")
        for path in filter(Path.is_file, folder.rglob("*")):
            client.upload_file(str(path), "bucket", f"run/{path.relative_to(folder)}")
        return
    for entry in client.list_objects_v2(Bucket="bucket")["Contents"]:
        path = folder / entry["Key"].removeprefix("run/")
        path.parent.mkdir(parents=True, exist_ok=True)
        client.download_file("bucket", entry["Key"], str(path))


def _fetching(lines, proxy, folders):
    """Its bytes read are those that the server sent."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    proxy.sent = 0
    steps = [run(line, variables(proxy.port)) for line in lines]
    return Usage(sum(step.seconds for step in steps), max(step.megabytes for step in steps), 0, proxy.sent)


def measure(options):
    """ZeRO-3 read in place, against downloading all of it first."""
    source, output = options.work / "input", options.work / "ours"
    make("zero3", source, options.billions[0])
    title, flags = f"ZeRO-3, {options.billions[0]:g}B, {size_of(source) / 1e9:.1f} GB", ["--dtype", "bf16"]
    download = [sys.executable, __file__, "download", source]
    ways = {
        "In place, default run": [[*PORT, URL, output, *flags, UNTRAINED]],
        "In place, unchecked": [[*PORT, URL, output, *flags, "--no-verify"]],
        "Download with boto3, then unchecked": [download, [*PORT, source, output, *flags, "--no-verify"]],
    }
    with serving(options.work / "bucket") as (proxy, direct):
        run([sys.executable, __file__, "upload", source], variables(direct))
        sides = {way: partial(_fetching, lines, proxy, (source, output)) for way, lines in ways.items()}
        usages = medians(sides, options.rounds)
    masters = 4 * json.loads((output / "port_report.json").read_text())["parameters"]
    print_head(title, "Time and memory", "Fetched, for each byte of master weights")
    for way, usage in usages.items():
        print_row(way, usage, f"{usage.bytes_read / masters:.3f}")


if __name__ == "__main__":
    copy(*sys.argv[1:])
