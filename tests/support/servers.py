"""Real servers, each with its state in a folder of its own, on loopback or a unix socket."""

import contextlib
import functools
import http.server
import json
import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from dataclasses import dataclass

import platformdirs
import pytest
from filelock import FileLock

from support.workspace import wait_until

# What is slow to make is kept between runs.
CACHE = platformdirs.user_cache_path("goldmatrix-tests")


def missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, source):
    return shutil.which(name) or missing(f"{name} is not on PATH ({source})")


def cached(name, make):
    """The folder that ``make`` filled, now or in an earlier run."""
    folder, done = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (done.exists() and folder.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            done.touch()
    return folder


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextlib.contextmanager
def daemon(command, log, is_ready, **environment):
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=os.environ | environment
        )
    try:
        wait_until(lambda: process.poll() is not None or is_ready())
        if process.poll() is not None:
            missing(f"the server can't start here: {log.read_text()[-500:]}")
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@dataclass
class Bucket:
    client: object
    name: str

    @property
    def url(self):
        return f"s3://{self.name}/goldens"

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def allow_anonymous_reads(self):
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        policy = {"Version": "2012-10-17", "Statement": [rule | {"Resource": f"arn:aws:s3:::{self.name}/*"}]}
        self.client.put_bucket_policy(Bucket=self.name, Policy=json.dumps(policy))


@dataclass
class Minio:
    endpoint: str
    user: str
    password: str

    @property
    def environment(self):
        keys = {"AWS_ACCESS_KEY_ID": self.user, "AWS_SECRET_ACCESS_KEY": self.password}
        return {"AWS_ENDPOINT_URL": self.endpoint, **keys}

    def new_bucket(self):
        import boto3

        keys = {"aws_access_key_id": self.user, "aws_secret_access_key": self.password}
        bucket = Bucket(
            boto3.client("s3", endpoint_url=self.endpoint, **keys), f"test-{secrets.token_hex(6)}"
        )
        bucket.client.create_bucket(Bucket=bucket.name)
        return bucket


@contextlib.contextmanager
def minio(folder):
    address = f"127.0.0.1:{free_port()}"
    server = Minio(f"http://{address}", f"user{secrets.token_hex(6)}", secrets.token_hex(16))
    command = [program("minio", "conda-forge's minio-server"), "server", "--address", address]
    with daemon(
        [*command, "--certs-dir", folder / "certs", folder / "data"],
        folder / "log",
        lambda: answers(f"{server.endpoint}/minio/health/cluster"),
        MINIO_ROOT_USER=server.user,
        MINIO_ROOT_PASSWORD=server.password,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
    ):
        yield server


def faulty_proxy(endpoint, faults):
    """Passes on anonymous reads, and spoils one for each fault that it takes off the list."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else ""
            with urllib.request.urlopen(endpoint + self.path) as answer:
                body = b"" if fault == "busy" else answer.read()
            self.send_response(503 if fault == "busy" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:100], "flip": body[:-1] + b"?"}.get(fault, body))

    return _serving(Handler)


@contextlib.contextmanager
def webhook():
    """Gives its address, and the path and the JSON of each post."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with _serving(Handler) as url:
        yield url, posts


def web_server(folder):
    return _serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder))


@contextlib.contextmanager
def _serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def bad_network(endpoint, random):
    """A proxy that gives each connection a fault. Yields its URL, and the faults that have struck."""
    struck = []

    def pump(source, target, fault, at):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if fault and 0 <= at < len(data):
                    struck.append(fault)
                    if fault in ("dropped", "cut"):
                        break
                    if fault == "corrupted":
                        data = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
                at -= len(data)
                time.sleep(0.01 * (fault == "throttled"))
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            fault = random.choice(["dropped", "cut", "corrupted", "throttled"])
            at = random.randrange(2000, 3_000_000) * (fault != "dropped")
            with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as server:
                upwards = threading.Thread(target=pump, args=(self.request, server, fault, at))
                upwards.start()
                pump(server, self.request, fault, at)
                upwards.join()

    with _serving(Handler) as url:
        yield url, struck
