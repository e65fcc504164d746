"""Runs the builds that the search asks for. Each run keeps its folder, and a resumed search reads those."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.files import read_text, short_path, write_text
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import AGREEING, FILE_NAME, CaseResult, Gates, Results
from goldmatrix.core.sentences import counted
from goldmatrix.diagnose.bisect.builds import Build, builds_of
from goldmatrix.diagnose.bisect.evidence import State, Trial
from goldmatrix.diagnose.bisect.search import Answer, Search
from goldmatrix.diagnose.options import BisectOptions
from goldmatrix.project.project import Project
from goldmatrix.project.selection import select
from goldmatrix.run import matrix_run, resume
from goldmatrix.run.own_files import LOCK_FILE, REQUEST_FILE
from goldmatrix.run.run_folder import ReportMaker

_COMMAND, _BUILDS_FILE = "bisect", "builds.json"
_ERRORS = ("raised", "crash", "timeout")


@dataclass(frozen=True)
class Bisection:
    answer: Answer
    builds: list[Build]
    trials: dict[int, list[Trial]]
    folders: dict[int, list[Path]]  # of each build's runs


def bisect(options: BisectOptions, make_reports: ReportMaker) -> Bisection:
    options = resume.resumed(options, _COMMAND, _begun(options))
    project = Project(options)
    suites = project.suites(options.suite, validating=True)
    builds, shared = ([], "") if options.resume else builds_of(project, options)
    stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S")
    with _claim((options.out or project.root / "runs" / f"bisect-{stamp}").resolve(), options) as folder:
        stored = TypeAdapter(list[Build])
        if options.resume:
            resume.require_same_basis(project, suites, folder)
            try:
                builds = stored.validate_json(read_text(folder / _BUILDS_FILE, 1 << 28))
            except ValidationError:
                raise UsageError(f"{folder / _BUILDS_FILE} is damaged. Start a new bisect.") from None
        else:
            write_text(folder / _BUILDS_FILE, stored.dump_json(builds, indent=1).decode() + "\n")
            resume.remember(project, options, suites, folder, _COMMAND)
        Progress().say(
            f"Searching {counted(len(builds), 'build')}, from {builds[0].title} to {builds[-1].title}"
            f"{f', with {shared}' if shared else ''}.\n"
            f"After an interruption: goldmatrix bisect --resume {short_path(folder)}"
        )
        runner = _Runner(project, options, builds, folder, make_reports)
        search = Search(len(builds), runner.trial, options.tries or 1)
        answer = search.answer()
    if all(
        refusals := [runner.refusals.get(end) for end in (0, len(builds) - 1)]
    ):  # it is no fault of one build
        raise UsageError(refusals[-1])
    folders = {
        b: [runner.folder(b) / str(n + 1) for n in range(len(own))] for b, own in search.trials.items()
    }
    return Bisection(answer, builds, search.trials, folders)


def _begun(options: BisectOptions) -> Path:
    """The newest bisect's folder, for a --resume that names none."""
    runs = (options.matrix.parent if options.matrix else Path()) / "runs"
    return max(runs.glob("bisect-*"), default=runs / "bisect-*")


@contextlib.contextmanager
def _claim(folder: Path, options: BisectOptions) -> Iterator[Path]:
    if not options.resume and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        fix = "Add --resume, or choose" if (folder / REQUEST_FILE).exists() else "Choose"
        raise UsageError(f"{short_path(folder)} is not an empty folder. {fix} another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"another bisect is writing to {short_path(folder)}. Wait for it, or stop it."
        ) from None
    except OSError as error:
        raise UsageError(
            f"can't make {short_path(folder)}: {error.strerror}. Choose another --out."
        ) from None
    with held:
        yield folder


@dataclass
class _Runner:
    project: Project
    options: BisectOptions
    builds: list[Build]
    top: Path
    make_reports: ReportMaker
    refusals: dict[int, str] = dataclasses.field(default_factory=dict)  # by build: a usage error

    def folder(self, build: int) -> Path:
        name = "_".join(re.findall(r"[A-Za-z0-9.]+", self.builds[build].title.partition(" (")[0]))
        return self.top / f"{build + 1}-{name[-40:]}"

    def trial(self, build: int, earlier_runs: int) -> Trial:
        try:
            results = self._results(build, earlier_runs + 1)
        except UnavailableError as error:
            return Trial({}, str(error))
        except UsageError as error:  # such as a suite that this release can't import
            self.refusals[build] = str(error)
            return Trial({}, str(error))
        (cell,) = results.cells
        states = {case.id: state for case in cell.cases if (state := _state(case, results.gates))}
        return Trial(states, cell.reason)

    def _results(self, build: int, number: int) -> Results:
        out, has_jobs = self.folder(build) / str(number), False
        if (out / FILE_NAME).exists():
            earlier = Results.load(out)
            if earlier.cells[0].complete and not earlier.interrupted:
                return earlier
            has_jobs = bool(earlier.cells[0].jobs)
        Progress().say(f"{self.builds[build].title}{f', run {number}' if number > 1 else ''}")
        options = self.builds[build].options(self.options, self.project, self.folder(build))
        options = dataclasses.replace(options, out=out, resume=has_jobs)
        project = Project(options)
        if len(select(project, options)[0]) > 1:
            raise UsageError(
                "bisect takes one cell, so give one value of --gpu, --cpu, --device and --precision."
            )
        results, _ = matrix_run.run(project, options, self.make_reports)
        if results.interrupted:
            raise KeyboardInterrupt
        return results


def _state(case: CaseResult, gates: Gates) -> State | None:
    """A known issue is still a wrong result, and may be the very one that is looked for."""
    if case.verdict == "stale":
        return None
    if case.verdict == "known" or gates.fail(case):
        return "error" if case.ended in _ERRORS or case.verdict == "error" else "wrong"
    return "passed" if case.verdict in AGREEING else None
