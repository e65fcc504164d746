"""What every container engine does, and what their command lines have in common."""

import abc
import csv
import io
import os
import secrets
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import Launch, MaskedLog, Poll, last_lines, short_digest
from goldmatrix.runtimes.process import Ran
from goldmatrix.vendors import VENDORS

_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
SHARED_MEMORY = "2g"  # the default of 64 MB is too little for NCCL and for data loaders


@dataclass(frozen=True)
class Build:
    name: str
    context: Path  # it holds the Dockerfile
    arguments: Mapping[str, str]
    labels: Mapping[str, str] = field(default_factory=dict)
    stage: str = ""  # the last one, if empty
    network: bool = False


class Engine(abc.ABC):
    name: str

    @abc.abstractmethod
    def find(self, name: str) -> Image | None:
        """The image of that name, if this machine has it."""

    @abc.abstractmethod
    def pull(self, name: str, log: Path) -> Ran: ...

    @abc.abstractmethod
    def add_wheels(self, base: Image, context: Path, name: str, labels: Mapping[str, str], log: Path) -> Ran:
        """Make the image ``name``, from the pip recipe's files and the wheels in ``context``."""

    @abc.abstractmethod
    def start(self, image: Image, launch: Launch) -> AbstractContextManager[Poll]: ...


class Builder(Engine):
    """An engine that reads Dockerfiles, and whose images a registry holds."""

    @abc.abstractmethod
    def content_of(self, image: Image) -> str:
        """Its ``content_id``."""

    @abc.abstractmethod
    def build(self, build: Build, log: Path) -> Ran: ...

    @abc.abstractmethod
    def push(self, name: str, log: Path) -> Ran:
        """The output ends in the digest that the registry gave it."""

    @abc.abstractmethod
    def push_as(self, image: Image, name: str, log: Path) -> Ran:
        """Under a second name, which only the registry keeps."""

    @abc.abstractmethod
    def prune(self, label: str) -> None:
        """Delete the nameless images that have it, if that can be done."""

    @abc.abstractmethod
    def save(self, image: Image, archive: Path, log: Path) -> Ran: ...

    def add_wheels(self, base: Image, context: Path, name: str, labels: Mapping[str, str], log: Path) -> Ran:
        try:
            return self.build(Build(name, context, {"BASE": base.id, "NAME": name}, labels), log)
        finally:
            self.prune(f"org.goldmatrix.scratch={name}")


@dataclass(frozen=True)
class Container:
    """The runtime of one image."""

    engine: Engine
    image: Image
    packages: Path | None = None  # a folder of this machine, which Python searches before the image's own
    pythonpath: str = ""  # the image's own, which that folder must not displace

    @property
    def name(self) -> str:
        name = f"{self.engine.name} {self.image.name} {self.image.id}"
        return f"{name} with {self.packages}" if self.packages else name

    def start(self, launch: Launch) -> AbstractContextManager[Poll]:
        if self.packages:
            folders = [str(self.packages), launch.environment.get("PYTHONPATH", self.pythonpath)]
            environment = {**launch.environment, "PYTHONPATH": ":".join(filter(None, folders))}
            launch = replace(launch, environment=environment, readable=[*launch.readable, self.packages])
        return self.engine.start(self.image, launch)

    def run(self, launch: Launch) -> bool:
        """To its end. Whether it worked."""
        with self.start(launch) as poll:
            while (code := poll()) is None:
                time.sleep(0.02)
        return code == 0


def content_id(layers: Sequence[str], config: Mapping[str, Any]) -> str:
    """Names an image alike in every engine and in its registry, which its id and its digest don't."""
    settings = ("Env", "Entrypoint", "Cmd", "User", "WorkingDir", "Labels")
    return short_digest([layers, [config.get(name) or None for name in settings]])


def proxies() -> dict[str, str]:
    return {name: os.environ[name] for name in _PROXIES if name in os.environ}


def container_name() -> str:
    """Known before the container exists, in case Ctrl-C comes in between."""
    return f"goldmatrix-{secrets.token_hex(6)}"


def container_variables(launch: Launch) -> dict[str, str]:
    of_vendors = {name: value for vendor in VENDORS for name, value in vendor.container_variables.items()}
    return {"HOME": "/tmp", "USER": "goldmatrix", **launch.variables, **of_vendors}


def container_workdir(launch: Launch) -> str:
    """A folder exists in a container only if it is mounted, or leads to a mount."""
    exists = any(launch.workdir.is_relative_to(p) or p.is_relative_to(launch.workdir) for p in launch.mounts)
    return str(launch.workdir) if exists else "/tmp"


def mount_options(launch: Launch) -> Iterator[str]:
    """As CSV, since a path may hold commas and colons."""
    for path, read_only in launch.mounts.items():
        text = io.StringIO()
        fields = ["type=bind", f"source={path}", f"destination={path}", *["ro"] * read_only]
        csv.writer(text, lineterminator="").writerow(fields)
        yield f"--mount={text.getvalue()}"


def client_poller(
    client: "subprocess.Popen[bytes]", own_faults: Collection[int], failure: str, log: MaskedLog
) -> Poll:
    """For an engine's command that exits as its container does, or else with one of its ``own_faults``."""

    def poll() -> int | None:
        if client.poll() in own_faults:
            log.close()
            raise UnavailableError(f"{failure}:{last_lines(log.path, 3)}")
        return signalled(client.returncode)

    return poll


def signalled(code: int | None) -> int | None:
    """A container reports a signal as a shell does."""
    return 128 - code if code and code > 128 else code
