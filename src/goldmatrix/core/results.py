"""results.json: all that a run found out. The reports are made from it alone."""

import datetime
import hashlib
import math
import secrets
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationError,
    model_validator,
)

from goldmatrix.core.cell import Changes, changes
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import read_text, write_text
from goldmatrix.core.findings import Findings
from goldmatrix.core.repeats import Kind, Repeats
from goldmatrix.portable.arithmetic import BOUND_SUFFIX
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.protocol import suite_of

FORMAT = 1
FILE_NAME = "results.json"
CELLS_FOLDER, TENSORS_FOLDER = "cells", "tensors"
NOT_REACHED = "the run ended before this cell"
HISTOGRAM_EDGES = [10 ** (step / 2) for step in range(-4, 13)]

STACK_SUITE = "goldmatrix"  # in the ids of the checks that a stack gets before any case
ACCEPTANCE_SUITE = "acceptance"  # its references ship in the package, so it needs no goldens
# The built-in suites that run each operator with many settings.
SWEEP_SUITES = (ACCEPTANCE_SUITE, "ops", "large")
AUDIT_SUITE = "audit"  # in the ids of what an audit checks
BASELINE = "baseline"  # in place of a known issue's file and line

Verdict = Literal[
    "identical", "close", "new", "inconclusive", "unproved", "stale", "failed", "known", "error", "skipped"
]
AGREEING = ("identical", "close", "new")  # the verdicts that find nothing wrong and nothing vague
_NEEDING_GOLDEN = ("new", "inconclusive", "unproved")
Against = Literal["golden", "reference", "invariants"]
Fault = Literal["values", "nonfinite", "shape", "dtype", "missing", "extra"]


class _Record(BaseModel):
    # JSON has no NaN or infinity, so they are written as strings.
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


class Element(_Record):
    index: list[int]
    actual: int | float
    expected: int | float
    limit: float


class Difference(_Record):
    """The kind of difference that one output shows."""

    kind: Literal[
        "rounding",
        "ill-conditioning",
        "precision",
        "elements",
        "scale",
        "offset",
        "nonfinite",
        "widespread",
        "structure",
    ]
    amount: float = 0.0  # the number of elements, the offset, or the factor less one
    relative: float = 0.0  # the norm of the error, over that of the output
    shape: list[int] = []
    spans: list[tuple[int, int]] = []  # for each side, the first and the last index that is past the limit
    histogram: list[int] = []  # the elements whose margin is up to each of HISTOGRAM_EDGES, and then the rest
    # The output as a matrix whose columns are its last dimension, in blocks. A digit is the ninths of its
    # block that are past the limit, rounded up.
    map: list[str] = []


class Comparison(_Record):
    """One output, compared with its golden or its reference."""

    output: str
    against: Against
    fault: Fault | None = None
    tolerance: Literal["derived", "fixed", "override", "exact"] = "exact"
    margin: float = 0.0  # error over limit: past 1 is a failure
    rms_margin: float = 0.0
    bias_margin: float = 0.0  # of the error that all elements have in common, under a fixed rule
    sensitivity: float | None = None  # the smallest relative error of all elements that would fail
    noise: float = 0.0  # the RMS of the expected rounding, as a share of the output's RMS
    elements: int = 0
    past: int = 0
    misplaced: int = 0  # of those past the limit, the ones where either side is NaN or infinite
    is_unchecked: bool = False  # it differs where it has no limit
    worst: Element | None = None
    inconclusive: bool = False
    found: str = ""  # the shape or dtype, if that is the fault
    wanted: str = ""
    difference: Difference | None = None  # for a case's worst outputs

    @property
    def severity(self) -> float:
        """Its margin, which is infinite for another shape, dtype or name."""
        return math.inf if self.fault and not self.worst else self.margin


class ComputedReference(_Record):
    digest: str
    envelopes: dict[str, str]
    stack: dict[str, str]
    is_rerun: bool = False  # it ran in the case's own dtypes, so on the kernels that a CPU cell tests
    control: str = ""  # the digest of its outputs for the stored reference's draws, if those are others


class BranchReplay(_Record):
    """The digests from a branch replay. results.json calls it the second look."""

    envelope: str  # of the Replay
    rerun: str  # of the outputs of the run in which the decisions were recorded


class Produced(_Record):
    """What a case gave. The digests name files in the run's ``tensors`` folder."""

    digest: str
    inputs: str
    source: str
    dtype: str
    has_reference: bool
    has_formula: bool = False  # its reference is another function than the case itself
    invariants: int = 0
    blank: list[str] = []  # the outputs that hold no finite value, though the case doesn't allow that
    absent: list[str] = []  # the outputs that are None
    ways: list[list[str]] = []  # for each call of t.alike, the output names of its ways
    draws: str = ""  # the digest of the values from torch's generator that its outputs depend on
    returns_draws: bool = False  # its outputs are nothing but those values, or samples
    has_samples: bool = False  # some were drawn with odds that the case computed
    reference: ComputedReference | None = None
    reference_fault: str = ""
    reference_fault_is_ours: bool = False
    second_look: BranchReplay | None = None
    second_look_fault: str = ""

    @property
    def is_screened(self) -> bool:
        """Its outputs passed narrower limits than an envelope's, so no whole envelope was measured."""
        return self.reference is not None and any(
            key.endswith(BOUND_SUFFIX) for key in self.reference.envelopes
        )


class CaseResult(_Record):
    id: str
    verdict: Verdict
    reason: str = ""
    seconds: float = 0.0
    margin: float | None = None  # of the worst output; None if no values were compared
    sensitivity: float | None = None  # of the least sensitive output
    ended: str = ""  # if it gave no outputs: invariant, raised, crash, timeout, gone or skipped
    evidence: list[Against] = Field(default_factory=list)
    has_golden: bool = False
    comparisons: list[Comparison] = Field(default_factory=list)
    figures: dict[str, float | str] = Field(default_factory=dict)  # measured by the case, and not judged
    notes: list[str] = Field(default_factory=list)
    changed: Changes = Field(default_factory=dict)  # since the golden: before and now
    known_issues: list[str] = Field(default_factory=list)  # the places of the entries that expect a failure
    produced: Produced | None = None

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        """Older results have no ``unproved``, and say ``new`` in its place."""
        if self.verdict == "new" and self.produced and not self.evidence:
            self.verdict = "unproved"
        return self

    @property
    def suite(self) -> str:
        return suite_of(self.id)

    @property
    def lacks_golden(self) -> bool:
        return self.verdict in _NEEDING_GOLDEN and not self.has_golden and self.suite != ACCEPTANCE_SUITE


class Unjudged(_Record):
    """A case that was selected, and has no verdict."""

    id: str
    reason: str


class Image(_Record):
    name: str
    id: str  # the digest of its configuration, or of its SIF file
    digest: str = ""  # by which its registry knows it
    bytes: int = 0
    labels: dict[str, str] = {}
    file: str = ""  # its SIF
    converted_from: str = ""  # the id of the Docker or Podman image behind that


class BatchJob(_Record):
    id: str = ""  # empty if it was never accepted
    node: str = ""
    state: str = ""  # as the scheduler last gave it
    fault: str = ""  # why it did not run to its end
    log: str = ""  # in the run's folder


class FoundFault(_Record):
    """An upstream fault whose reproducer failed on the cell's stack."""

    name: str
    reason: str
    reproducer: str


class PrecisionLoss(_Record):
    operator: str
    where: str
    error: float  # relative
    cause: str
    fix: str


class SavedSuite(_Record):
    file: str  # empty if it would have no case
    cases: int
    left_out: dict[str, str]  # why, by operator


class Audit(_Record):
    """What an audit found out about its program, beside the verdicts."""

    command: str
    exit_code: int = 0  # the program's; negative for a signal
    ranks: int = 0
    steps: int = 0  # of its optimisers
    is_stopped: bool = False  # by --steps
    calls: int = 0
    checked: int = 0
    unchecked: dict[str, list[str]] = {}  # by reason
    losses: list[PrecisionLoss] = []
    scripts: dict[str, str] = {}  # by case, its reproducer in the run's folder
    suite: SavedSuite | None = None


class CellResult(_Record):
    id: str
    name: str = ""  # as the user gave its stack, with --python or --module
    axes: dict[str, str] = {}
    target: str = ""
    emulated: bool = False
    runner: str = ""
    node: str = ""  # under --each-node, which adds @node to the id
    host: str = ""  # the machine that ran it
    cases_by_host: dict[str, list[str]] = {}  # if its jobs ran on several
    # Such as 2/4, until the shards are merged.
    shard: Annotated[str, StringConstraints(pattern=r"^([1-9][0-9]{0,3}/[1-9][0-9]{0,3})?$")] = ""
    selection: str = ""  # a digest of the cases that the shards share out
    jobs: list[BatchJob] = []
    runtime: str = ""
    image: Image | None = None
    gpus: list[str] = []  # the UUIDs of those that it ran on
    fingerprint: Annotated[Fingerprint, PlainSerializer(Fingerprint.to_json)] = Fingerprint()
    status: Literal["passed", "failed", "unrun"] = "unrun"
    reason: str = ""
    complete: bool = False  # every selected case has a verdict
    seconds: float = 0.0
    notes: list[str] = []
    upstream: list[FoundFault] = []
    fallbacks: list[str] = []  # the operators that its device left to the CPU
    # By name, the nodes that its ranks ran on, if they were several.
    nodes: dict[str, Annotated[Fingerprint, PlainSerializer(Fingerprint.to_json)]] = {}
    nodes_wanted: dict[str, int] = {}  # by case: the nodes that it was skipped for lack of
    # These two are as the user gave them.
    baseline: str = ""
    reference_python: str = ""
    is_narrowed: bool = False  # -k selected only some cases
    cases: list[CaseResult] = []
    unjudged: list[Unjudged] = []
    repeats: list[Repeats] = []  # one for each job
    audit: Audit | None = None
    rerun: list[str] = []  # the arguments that select this cell again

    @property
    def title(self) -> str:
        """What reports call it."""
        return self.name or self.id

    @property
    def planned_id(self) -> str:
        return self.id.removesuffix(f"@{self.node}")

    @property
    def hosts(self) -> dict[str, list[str]]:
        """The cases that each machine judged."""
        return self.cases_by_host or {self.host: [case.id for case in self.cases]}

    def counts(self, suite: str | None = None) -> Counter[Verdict]:
        return Counter(case.verdict for case in self.cases if suite in (None, case.suite))

    def cases_found(self, kind: Kind) -> list[str]:
        """The cases in which its repeats made a finding of this kind."""
        findings = (finding for repeats in self.repeats for finding in repeats.findings)
        return list(dict.fromkeys(finding.case for finding in findings if finding.kind == kind))

    def conclude(self, gates: "Gates") -> None:
        """Sets the status. A cell that is not complete must have its reason already."""
        if any(map(gates.fail, self.cases)) or self.cases_found("faulty"):
            self.status = "failed"
            return
        unproved = self._what_is_unproved() or self._what_repeats_left_open()
        self.status = "passed" if self.complete and not unproved else "unrun"
        if self.status == "unrun":
            self.reason = self.reason or unproved

    def _what_is_unproved(self) -> str:
        if unproved := [case for case in self.cases if case.verdict == "unproved"]:
            return (
                f"{len(unproved):,} of its {len(self.cases):,} cases proved nothing, such as {unproved[0].id}"
            )
        proved = {case.suite for case in self.cases if case.evidence and case.verdict != "inconclusive"}
        if idle := list(dict.fromkeys(case.suite for case in self.cases if case.suite not in proved)):
            suites = ", ".join(idle)
            return (
                f"every selected case of {suites} was skipped, inconclusive or a known error, "
                "so that proves nothing"
            )
        return "" if self.cases else "no case was judged"

    def _what_repeats_left_open(self) -> str:
        if undecided := self.cases_found("undecided"):
            return f"its repeats can't tell whether the hardware is to blame for {undecided[0]}"
        if any(r.is_asked for r in self.repeats) and not any(r.compared() for r in self.repeats):
            return "no case could be repeated bit for bit, so the repeats prove nothing"
        return ""


class Gates(_Record):
    """Which verdicts fail a run, beyond those that always do."""

    require_golden: bool = False
    strict: bool = False
    exact: bool = False

    def fail(self, case: CaseResult) -> bool:
        return (
            case.verdict in ("failed", "stale", "error")
            or (self.require_golden and case.lacks_golden)
            or (self.strict and case.verdict == "inconclusive")
            or (self.exact and case.verdict in ("close", "inconclusive") and case.has_golden)
        )


class Blame(_Record):
    """What separates the cells in which some cases fail from those in which they pass."""

    cases: list[str]
    axes: dict[str, list[str]]  # with their values in the cells that fail
    # one: a single axis does. together: two do, but neither alone. any: each of several does.
    relation: Literal["one", "together", "any", "none"]
    next_cell: dict[str, str] = {}  # the axes of a cell that would tell more


class OddNode(_Record):
    """A node that gave other bits than the nodes like it, in every rerun."""

    cell: str  # without its node
    node: str
    peers: list[str]
    cases: list[str]
    changed: Changes = {}  # on its peers, and on it


class Results(_Record):
    format: int = FORMAT
    goldmatrix: str = ""
    id: str = ""
    parts: list[str] = []  # the ids of the runs that were merged into this one
    commit: str = ""  # of the project. "+" and a digest stand for uncommitted edits
    ci_job: str = ""  # the URL of the GitLab job that made it, which outlives its folder
    started: str = ""
    finished: str = ""
    seconds: float = 0.0
    interrupted: bool = False
    gates: Gates = Gates()
    suites: dict[str, str] = {}  # name: as --suite takes it
    cells: list[CellResult] = []
    not_selected: dict[str, str] = {}  # cell: why it was left out
    blame: list[Blame] = []
    odd_nodes: list[OddNode] = []
    downloaded_bytes: int = 0
    history: Findings | None = None  # what its history says of this run; with no runs if it was not read

    @property
    def exit_code(self) -> int:
        if any(cell.audit and cell.audit.exit_code for cell in self.cells):
            return 3
        statuses = {cell.status for cell in self.cells}
        return 1 if "failed" in statuses else 0 if statuses == {"passed"} else 3

    @property
    def identity(self) -> str:
        """Its id. A run of goldmatrix 0.1.0 has none, and gets one from its times."""
        times = f"{self.started} {self.seconds} {[(cell.id, cell.seconds) for cell in self.cells]}"
        return self.id or hashlib.sha256(times.encode()).hexdigest()[:12]

    def save(self, folder: Path) -> None:
        write_text(folder / FILE_NAME, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Results":
        path = folder / FILE_NAME
        text = read_text(path, 1 << 30)
        try:
            number = _Header.model_validate_json(text).format
            if number > FORMAT:
                raise UsageError(f"{path}: format {number} needs a newer goldmatrix. Upgrade it.")
            return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise UsageError(f"{path}: not the results of a run: {place} {fault['msg']}.") from None


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def new_id() -> str:
    return secrets.token_hex(6)


class _Header(_Record):
    format: int


def changes_between(first: Fingerprint, second: Fingerprint) -> Changes:
    return changes(first.stack(with_target=True), second.stack(with_target=True))
