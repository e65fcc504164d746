"""How the goldmatrix commands on several nodes find each other, and notice that one is gone.

Each has a mailbox in one shared folder, and writes it again every second. A node has joined once it has
repeated the first node's random token, so the files of an earlier launch mislead nobody.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.sentences import some
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.mailbox import Stopwatch, fetch, post
from goldmatrix.runners.nodes.place import Place, node_name

# A node may have to load Python from a cold network file system.
JOIN_SECONDS = 180
SILENCE_SECONDS = 120
_LEAVE_SECONDS, _BEAT_SECONDS, _POLL_SECONDS = 10, 1, 0.1
_SHARED = (
    "Every node must run the same command, and see that folder at the same path. "
    "Choose a shared folder with --out"
)


class Request(NamedTuple):
    """The first node asks each other node for a worker."""

    cell: str
    run: str  # its folder
    suites: dict[str, str]
    name: str  # of the first node's worker
    gpus: int
    mail: str  # the folder of the workers' own mailboxes, which is new for each request
    nodes: list[str]


class NodeStack(NamedTuple):
    """What a node's worker found."""

    fingerprint: Fingerprint
    cases: str  # a digest of their ids and code
    sign_of_gpu: str


class _Outbox:
    def __init__(self, path: Path, **message: Any) -> None:
        self._path, self._message, self._lock = path, {**message, "beat": 0}, threading.Lock()
        self._closing = threading.Event()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            post(path, self._message)
        except OSError as error:
            raise UsageError(f"can't write in {path.parent}: {error.strerror}. {_SHARED}.") from None
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def update(self, **fields: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # the next beat tries again
            self._message |= {**fields, "beat": self._message["beat"] + 1}
            post(self._path, self._message)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()

    def _beat(self) -> None:
        while not self._closing.wait(_BEAT_SECONDS):
            self.update()


class _Inbox:
    def __init__(self, path: Path) -> None:
        self.path, self._silence = path, Stopwatch()
        self.message: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        if (message := fetch(self.path)) and message != self.message:
            self.message = message
            self._silence.restart()
        return self.message

    def is_silent(self) -> bool:
        return self._silence.seconds() > SILENCE_SECONDS


class OtherNodes:
    """The first node's view of the rest. ``setup`` holds what must be the same on all."""

    def __init__(self, folder: Path, place: Place, setup: Mapping[str, str]) -> None:
        self._folder, self._setup, self._token = folder, dict(setup), secrets.token_hex(8)
        self._inboxes = [_Inbox(folder / str(number)) for number in range(1, place.nodes)]
        self._outbox = _Outbox(folder / "0", token=self._token, address=socket.gethostname())
        self._request: Request | None = None
        self._checked = 0.0
        self.names: list[str] = []  # of all nodes, this one first
        self.one_host: list[str] = []  # of those that turn out to share a host
        self.cells: Collection[str] = ()  # the ids of those that the other nodes know
        self.turn = threading.Lock()  # they serve one cell at a time

    def join(self) -> None:
        waited = Stopwatch()
        while len(joined := self._joined()) < len(self._inboxes) and waited.seconds() < JOIN_SECONDS:
            time.sleep(_POLL_SECONDS)
        self._outbox.update(members=[message["token"] for message in joined.values()])
        if absent := [str(n) for n in range(1, len(self._inboxes) + 1) if n not in joined]:
            present = some([node_name(), *(message["name"] for message in joined.values())], 8)
            raise UnavailableError(
                f"node {some(absent)} of 0 to {len(self._inboxes)} did not join {present} in {self._folder} "
                f"within {JOIN_SECONDS} s. {_SHARED}"
            )
        names = [node_name(), *(message["name"] for message in joined.values())]
        self.names = [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]
        hosts = [_own_host(), *(message["host"] for message in joined.values())]
        self.one_host = [name for name, host in zip(self.names, hosts, strict=True) if hosts.count(host) > 1]
        for number, message in joined.items():
            for what, own in self._setup.items():
                if (other := message["setup"].get(what)) != own:
                    raise UsageError(
                        f"{what} is '{own}' on {self.names[0]}, but '{other}' on {self.names[number]}. "
                        "Make them the same."
                    )

    def _joined(self) -> dict[int, dict[str, Any]]:
        messages = {number: inbox.read() for number, inbox in enumerate(self._inboxes, 1)}
        return {number: m for number, m in messages.items() if m.get("follows") == self._token}

    @contextlib.contextmanager
    def workers(self, request: Request, stopping: threading.Event) -> Iterator[dict[str, NodeStack]]:
        """Each node runs a worker until the block ends. It gives what they found, by the nodes' names."""
        self._request = request
        self._outbox.update(request=request._asdict())
        try:
            while not all("stack" in answer for answer in self._answers().values()):
                if stopping.wait(_POLL_SECONDS):
                    raise KeyboardInterrupt
            stacks = {name: answer["stack"] for name, answer in self._answers().items()}
            yield {n: NodeStack(Fingerprint.from_json(found), *rest) for n, (found, *rest) in stacks.items()}
        finally:
            self._outbox.update(request=None)

    def require_workers(self) -> None:
        if time.monotonic() - self._checked > _BEAT_SECONDS:
            self._checked = time.monotonic()
            self._answers()

    def _answers(self) -> dict[str, dict[str, Any]]:
        assert self._request is not None
        answers = {}
        for name, inbox in zip(self.names[1:], self._inboxes, strict=True):
            answer = inbox.read().get("answer", {})
            answers[name] = answer if answer.get("mail") == self._request.mail else {}
            if fault := answers[name].get("fault"):
                raise UnavailableError(f"on the node {name}, {fault}")
            if inbox.is_silent():
                raise UnavailableError(f"the node {name} has not answered for {SILENCE_SECONDS} s")
        return answers

    def dismiss(self, exit_code: int) -> None:
        self._outbox.update(request=None, exit_code=exit_code)
        waited, joined = Stopwatch(), [self._inboxes[number - 1].path for number in self._joined()]
        while any(map(fetch, joined)) and waited.seconds() < _LEAVE_SECONDS:
            time.sleep(_POLL_SECONDS)
        for inbox in self._inboxes:
            inbox.path.unlink(missing_ok=True)
        self._outbox.close()


class FirstNode:
    """Another node's view of the first. Entering the block joins it."""

    def __init__(self, folder: Path, place: Place, setup: Mapping[str, str]) -> None:
        self._folder, self._place, self._token = folder, place, secrets.token_hex(8)
        self._inbox = _Inbox(folder / "0")
        own = {"token": self._token, "name": node_name(), "host": _own_host(), "setup": dict(setup)}
        self._outbox = _Outbox(folder / str(place.number), **own)

    def __enter__(self) -> Self:
        waited, followed = Stopwatch(), None
        try:
            while self._token not in self._inbox.read().get("members", ()):
                if (token := self._inbox.message.get("token")) != followed:
                    self._outbox.update(follows=(followed := token))
                    waited.restart()
                # The first node itself waits for the slowest one.
                if waited.seconds() > JOIN_SECONDS + (_LEAVE_SECONDS if followed else 0):
                    raise UnavailableError(
                        f"{node_name()} did not find the first node in {self._folder} "
                        f"within {JOIN_SECONDS} s. {_SHARED}"
                    )
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self._outbox.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._outbox.close()

    @property
    def address(self) -> str:
        return self._place.first_address or str(self._inbox.message["address"])

    @property
    def exit_code(self) -> int | None:
        """The run's, once it has ended."""
        return self._inbox.message.get("exit_code")

    def request(self) -> Request | None:
        """What it asks for now. This waits a moment first."""
        time.sleep(_POLL_SECONDS)
        asked = self._inbox.read().get("request")
        if self._inbox.is_silent():
            raise UnavailableError(f"the first node has not answered for {SILENCE_SECONDS} s")
        return Request(**asked) if asked else None

    def report_stack(self, request: Request, stack: NodeStack) -> None:
        self._outbox.update(answer={"mail": request.mail, "stack": [stack.fingerprint.to_json(), *stack[1:]]})

    def report_fault(self, request: Request, fault: str) -> None:
        self._outbox.update(answer={"mail": request.mail, "fault": fault})


def _own_host() -> str:
    """Two processes have the same one if no network lies between them."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return socket.gethostname()
