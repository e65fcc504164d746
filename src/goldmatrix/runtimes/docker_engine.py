"""Runs the worker in a container, through the Docker SDK."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from goldmatrix.errors import UnavailableError
from goldmatrix.runtimes.base import STOP_GRACE_SECONDS, Launch, Poll
from goldmatrix.runtimes.interpreter import without_logins

if TYPE_CHECKING:
    from docker import DockerClient

_SOCKETS = ("/var/run/docker.sock", "~/.docker/run/docker.sock")
_POLL_SECONDS = 0.1


def connect() -> "DockerClient":
    """The engine on this machine. One elsewhere can't mount the run's folder."""
    sockets = [f"unix://{path}" for name in _SOCKETS if (path := Path(name).expanduser()).exists()]
    address = os.environ.get("DOCKER_HOST") or next(iter(sockets), "")
    if not address:
        raise UnavailableError("no Docker engine has a socket here, and DOCKER_HOST is not set")
    if not address.startswith("unix://"):
        raise UnavailableError(f"the engine at {without_logins(address)} is not on a local socket")
    import docker

    with engine_faults(f"no Docker engine answers at {address}"):
        with contextlib.closing(docker.DockerClient(address, timeout=5)) as probe:
            version = probe.api.api_version
        return docker.DockerClient(address, version=version, timeout=600)


@contextlib.contextmanager
def engine_faults(doing: str) -> Iterator[None]:
    from docker.errors import DockerException
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, RequestException, HTTPError) as error:
        cause = getattr(error, "explanation", None) or error
        raise UnavailableError(f"{doing}: {without_logins(str(cause))}") from None


@contextlib.contextmanager
def container(client: "DockerClient", image: str, **options: Any) -> Iterator[Any]:
    """A started container, which is gone when the block ends, however it ends."""
    from docker.errors import NotFound

    name = f"goldmatrix-{secrets.token_hex(6)}"  # known before it exists, in case Ctrl-C comes in between
    try:
        created = client.containers.create(image, name=name, use_config_proxy=False, **options)
        created.start()
        yield created
    finally:
        with contextlib.suppress(NotFound):
            client.api.remove_container(name, force=True, v=True)


@dataclass(frozen=True)
class Docker:
    client: "DockerClient"
    tag: str
    image_id: str

    @property
    def name(self) -> str:
        return f"docker {self.tag} {self.image_id}"

    @contextlib.contextmanager
    def start(self, launch: Launch) -> Iterator[Poll]:
        doing = "Docker can't run the worker"
        if launch.gpus:
            doing += " on the GPU (that needs the NVIDIA Container Toolkit; --runtime venv doesn't)"
        with engine_faults(doing), container(self.client, self.image_id, **self._options(launch)) as running:
            last_asked = 0.0

            def poll() -> int | None:
                nonlocal last_asked
                if time.monotonic() - last_asked < _POLL_SECONDS:
                    return None
                running.reload()
                last_asked = time.monotonic()
                state = running.attrs["State"]
                code: int = state["ExitCode"]
                return None if state["Running"] else 128 - code if code > 128 else code

            try:
                yield poll
            finally:
                running.stop(timeout=STOP_GRACE_SECONDS)
                with launch.log.open("ab") as log:
                    log.writelines(running.logs(stream=True, follow=False))

    def _options(self, launch: Launch) -> dict[str, Any]:
        from docker.types import DeviceRequest, LogConfig, Mount

        # In a rootless engine it is root who owns files as the caller.
        rootless = any("rootless" in option for option in self.client.info().get("SecurityOptions") or [])
        read_only = dict.fromkeys(launch.readable, True) | {launch.writable: False}
        return {
            "entrypoint": ["python3"],
            "command": list(launch.arguments),
            "environment": {"HOME": "/tmp", "USER": "goldmatrix", **launch.environment},
            "working_dir": str(launch.workdir),
            "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
            "mounts": [Mount(str(path), str(path), "bind", only) for path, only in read_only.items()],
            "network_mode": "default" if launch.network else "none",
            "device_requests": [DeviceRequest(device_ids=list(launch.gpus), capabilities=[["gpu"]])]
            * bool(launch.gpus),
            "shm_size": "2g",  # the default of 64 MB is too little for NCCL and for data loaders
            "init": True,  # as process 1, the worker would ignore signals
            "log_config": LogConfig(type="json-file"),
            "labels": {"org.goldmatrix.run": str(launch.writable)},
        }
