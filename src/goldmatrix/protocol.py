"""What the controller and the worker say to each other, through files in one folder.

The worker reads ``job.json``, logs ``Ready`` and waits. The controller checks the fingerprint, then
writes ``orders.json``. The worker logs a ``Started`` and an ``Outcome`` for each order.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Sequence, Union

JOB_FILE = "job.json"
ORDERS_FILE = "orders.json"
EVENTS_FILE = "events.jsonl"
SCRIPT_FILE = "reproduce.py"  # beside the folder of the tensors

# Raise this whenever worker/noise.py, envelope.py or conditioning.py would give other numbers.
ENVELOPE_METHOD = 2
INVARIANTS_OUTPUT = "invariants_hold"  # the one output of a case that checks invariants and returns nothing


def suite_of(case_id: str) -> str:
    return case_id.partition("::")[0]


def rms_share(of_many: float, freedom: float) -> float:
    """The share of an element's limit that the RMS of ``freedom`` independent errors may reach.

    The RMS of few errors varies more than that of many, but less than the largest of many does.
    """
    return min(1.0, of_many + max(0.0, 0.7 - of_many) / math.sqrt(freedom))


class Arithmetic(NamedTuple):
    """What a target's hardware may do, beyond IEEE rounding in any order."""

    matmul_bits: int = 24
    convolution_bits: int = 24
    tensor_cores: bool = False
    half_reductions: bool = False

    @property
    def fewest_bits(self) -> int:
        return min(self.matmul_bits, self.convolution_bits)

    @property
    def keys(self) -> list[str]:
        """The names of this arithmetic's envelope under each method so far, today's first."""
        flags = "-cores" * self.tensor_cores + "-half" * self.half_reductions
        name = f"mm{self.matmul_bits}-conv{self.convolution_bits}{flags}"
        return [f"v{method}-{name}" for method in range(ENVELOPE_METHOD, 0, -1)]

    @property
    def rough_keys(self) -> list[str]:
        """The same for what stands in for that envelope where it can't be computed."""
        return [f"{key}-rough" for key in self.keys]

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def rough_key(self) -> str:
        return self.rough_keys[0]

    @classmethod
    def of_key(cls, key: str) -> Arithmetic | None:
        found = re.fullmatch(r"v\d+-mm(\d+)-conv(\d+)(-cores)?(-half)?(-rough)?", key)
        return cls(int(found[1]), int(found[2]), bool(found[3]), bool(found[4])) if found else None


@dataclass(frozen=True)
class Job:
    device: str  # cpu, cuda, or best
    precision: str
    threads: int
    suites: dict[str, str]  # name: file
    pythonpath: list[str]
    tensors: str  # the folder for outputs
    emulated: str = ""  # the architecture of a GPU that the CPU stands in for


@dataclass(frozen=True)
class Order:
    case: str
    seconds: float
    # run: the case. reference: its reference, and an envelope for each arithmetic.
    # record: the case, and the decisions at its jumps. replay: those decisions, in float64.
    # trace: the case, and then each of its steps in float64.
    task: Literal["run", "reference", "record", "replay", "trace"] = "run"
    arithmetics: Sequence[Arithmetic] = ()
    decisions: str = ""  # their digest
    reach: Sequence[float] = ()  # for each decision, the widest gap to a tie that rounding can bridge
    failed: bool = False  # so a trace must look further if no operator is wrong


@dataclass(frozen=True)
class Ready:
    fingerprint: dict[str, Any]
    cases: list[dict[str, Any]]  # the fields of CaseInfo
    unloadable: dict[str, str]  # suite: why this stack can't import it


class CaseInfo(NamedTuple):
    id: str
    dtype: str
    source: str
    has_reference: bool
    timeout: float | None
    gpus: int  # that it needs in a GPU cell
    has_formula: bool = False


@dataclass(frozen=True)
class Refused:
    message: str
    users_fault: bool


@dataclass(frozen=True)
class Started:
    case: str


class Step(NamedTuple):
    """One call of an operator or a module, against float64 on the same inputs."""

    name: str
    module: str
    source: str
    backward: bool
    error: float  # its norm, over that of the output
    margin: float


class Trace(NamedTuple):
    level: str  # operator or module
    checked: int
    faults: int
    wrong: list[Step]  # the first few
    lossiest: list[Step]
    unchecked: list[str]
    reproduced: bool  # by the script of the first wrong step

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Trace:
        trace = cls(*fields)
        return trace._replace(
            wrong=[Step(*s) for s in trace.wrong], lossiest=[Step(*s) for s in trace.lossiest]
        )


@dataclass(frozen=True)
class Outcome:
    case: str
    # ok, skipped, no-kernel, invariant, raised, crash or timeout; for a reference, also our-fault
    status: str
    seconds: float
    message: str = ""
    digest: str = ""
    inputs: str = ""
    envelopes: dict[str, str] = field(default_factory=dict)  # Arithmetic.key: digest
    figures: dict[str, float | str] = field(default_factory=dict)
    invariants: int = 0  # how many were checked
    decisions: str = ""
    trace: Sequence[Any] = ()  # the fields of a Trace
    blank: Sequence[str] = ()  # the outputs that hold no finite value, though the case doesn't allow that
    left_gpu_idle: bool = False
    is_rerun: bool = False  # of a reference in which nothing was widened


Event = Union[Ready, Refused, Started, Outcome]
_EVENTS = {kind.__name__: kind for kind in (Ready, Refused, Started, Outcome)}


def encode_event(event: Event) -> str:
    return json.dumps({"event": type(event).__name__, **vars(event)}) + "\n"


def decode_event(line: bytes) -> Event:
    fields = json.loads(line)
    event: Event = _EVENTS[fields.pop("event")](**fields)
    return event
