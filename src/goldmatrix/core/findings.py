"""What a history shows. ``history --json`` prints it, and results.json has the part that concerns its run."""

from pydantic import BaseModel

from goldmatrix.core.cell import Changes


class RunOfCell(BaseModel, defer_build=True):
    id: str  # of the run
    started: str
    folder: str  # or the URL of its GitLab job
    commit: str
    node: str


class Failure(BaseModel, defer_build=True):
    """Cases of one cell that began to fail in the same run, and failed in every run since, or until fixed."""

    cell: str
    cases: list[str]
    # These two are of the first case, in the last bad run.
    verdict: str
    reason: str
    last_good: RunOfCell | None  # None if they had never passed
    first_bad: RunOfCell
    last_bad: RunOfCell
    bad_runs: int
    changed: Changes  # from the last good run to the first bad one
    is_new: bool  # before the last bad run, they passed, counted as flaky, or had never run


class Fix(BaseModel, defer_build=True):
    failure: Failure
    first_good: RunOfCell
    changed: Changes  # from the last bad run to the first good one
    is_known: bool  # they still go wrong, but a known issue now covers that


class Flaky(BaseModel, defer_build=True):
    cell: str
    cases: list[str]
    bad_runs: int
    runs: int
    last_bad: RunOfCell
    nodes: list[str]  # on which they failed, if the cell ran on several


class BadNode(BaseModel, defer_build=True):
    node: str
    cases: dict[str, list[str]]  # by cell
    bad_runs: int
    runs: int  # of those cases on it, from the first bad one
    first_bad: RunOfCell
    last_bad: RunOfCell
    changed: Changes  # from a node that passed, to it


class Creep(BaseModel, defer_build=True):
    """A case that passes, with a margin that keeps rising."""

    cell: str
    case: str
    since: str
    margin_then: float
    margin: float


class Findings(BaseModel, defer_build=True):
    runs: int = 0
    first: str = ""  # when the first run started
    last: str = ""
    failing: list[Failure] = []
    fixed: list[Fix] = []
    flaky: list[Flaky] = []
    bad_nodes: list[BadNode] = []
    creeping: list[Creep] = []
    not_run_lately: dict[str, int] = {}  # by cell: the failing cases that are left out for that reason
    problems: list[str] = []  # what could not be read or written
