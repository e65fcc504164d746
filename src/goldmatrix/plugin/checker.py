"""Runs and judges cases inside the pytest process, one at a time."""

import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pytest
import torch

from goldmatrix.core.cell import Target
from goldmatrix.core.errors import GoldmatrixError
from goldmatrix.core.files import within
from goldmatrix.core.results import TENSORS_FOLDER, CellResult, Gates
from goldmatrix.core.sentences import printable
from goldmatrix.goldens.recorder import Recorder
from goldmatrix.goldens.update import arithmetics_to_store, stamp_of
from goldmatrix.judge.reasons import HOW_TO_ALLOW
from goldmatrix.plugin.config import PluginConfig, in_pytest_options
from goldmatrix.plugin.in_process import InProcess, judge_case
from goldmatrix.portable import protocol
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.tensors import DTYPES, Array, blank, save
from goldmatrix.project.project import Project
from goldmatrix.report import wording
from goldmatrix.run.context import RunContext
from goldmatrix.run.evidence import EvidenceLoader
from goldmatrix.run.references import References
from goldmatrix.store import Locks
from goldmatrix.worker.cases.collection import Case, load_suite
from goldmatrix.worker.cases.decorator import DefinitionError, allowed_blanks
from goldmatrix.worker.cases.outputs import capture, flatten
from goldmatrix.worker.devices.fingerprint import fingerprint
from goldmatrix.worker.devices.switches import precision_in_force

Arrays = dict[str, Array]


@dataclasses.dataclass
class Checked:
    word: str  # its verdict, or in an update, what that does with it
    fails: bool
    lines: Sequence[str]
    title: str = ""
    cell: str = ""  # as JSON, if it is to be recorded
    recording_options: str = ""  # the options of pytest that would record it
    has_wrong_numbers: bool = False
    error: BaseException | None = None
    arrays: Callable[[], tuple[Arrays, Arrays]] = lambda: ({}, {})

    def message(self, item: pytest.Item) -> str:
        file = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = f"{file}::{item.nodeid.partition('::')[2]}"
        command = f"pytest {shlex.quote(test)} {self.recording_options}"
        lines = list(map(in_pytest_options, self.lines))
        if self.recording_options:
            lines.append(f"If these outputs are right: {command}")
        return printable("\n  ".join([f"{self.word.upper()} {self.title}".strip(), *lines]))


class Checker:
    def __init__(self, config: PluginConfig) -> None:
        self._config, self._options = config, config.options
        self._folder, self._is_updating = config.folder, config.is_updating
        (config.folder / TENSORS_FOLDER).mkdir(exist_ok=True)

    @functools.cached_property
    def _context(self) -> RunContext:
        # Only a folder that was named must exist.
        project = Project(self._options, writing=self._is_updating or not self._config.names_golden_folder)
        references = References(
            0, self._options.new_reference, arithmetics_to_store(project) if self._is_updating else None
        )
        return RunContext(
            project, self._options, {}, self._folder, Locks(project.golden), Gates(), references
        )

    @functools.cached_property
    def _dry_run(self) -> Recorder:
        """Tells at once what the main process will refuse to record, so that the test can fail."""
        return Recorder(
            self._context.project,
            self._folder / TENSORS_FOLDER,
            stamp_of(self._options),
            self._options.new_reference,
        )

    @functools.cached_property
    def _worker(self) -> InProcess:
        settings, root = self._context.project.local.worker, self._context.project.root
        sys.path[1:1] = [str(within(root, name)) for name in settings.pythonpath]
        return InProcess(self._options.precision[0], self._folder / TENSORS_FOLDER)

    def load(self, suite: Path) -> list[Case]:
        self._worker.suites[suite.stem] = str(suite)
        return load_suite(suite.stem, suite)

    def gone(self, suite: Path, cases: Sequence[Case]) -> list[str]:
        """The recorded cases that the suite no longer declares."""
        found, locks = self._worker.fingerprint, self._context.locks
        target = str(Target(found.architecture, found.precision))
        return sorted(locks.recorded(target, suite.stem).keys() - {case.id for case in cases})

    def judge_gone(self, case_id: str) -> Checked:
        info = protocol.CaseInfo(case_id, "", "", False, None, 1)
        return self._judge(info, self._worker.fingerprint, lambda _: protocol.Outcome(case_id, "gone", 0.0))

    def run(self, case: Case) -> Checked:
        self._worker.error = None
        obey = functools.partial(self._worker.obey, case=case)
        checked = self._judge(case.info(), self._worker.fingerprint, obey)
        # Wrong numbers matter more than a reference that raised.
        return (
            checked if checked.has_wrong_numbers else dataclasses.replace(checked, error=self._worker.error)
        )

    def check(
        self,
        case_id: str,
        tensors: object,
        dtype: object,
        device: "torch.device | str | None",
        allow: Iterable[str],
    ) -> Checked:
        precision = str(dtype or "float64").removeprefix("torch.")
        try:
            if precision not in DTYPES:
                raise DefinitionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
            outputs = capture(tensors)
            blanks = blank(outputs, allowed_blanks(allow))
        except DefinitionError as error:
            return Checked("error", True, [str(error)], case_id)
        digest = save(self._folder / TENSORS_FOLDER, outputs)
        outcome = protocol.Outcome(case_id, "ok", 0.0, digest=digest, blank=blanks)
        devices = (
            [torch.device(device)]
            if device
            else [v.device for _, v in flatten(tensors) if torch.is_tensor(v)]
        )
        if other := [found.type for found in devices if found.type not in ("cpu", "cuda")]:
            return Checked(
                "error", True, [f"goldmatrix has no goldens for {other[0]}, only for CPUs and GPUs"], case_id
            )
        found = _with_current_settings("cuda" if any(found.type == "cuda" for found in devices) else "cpu")
        info = protocol.CaseInfo(case_id, precision, "", False, None, 1)
        checked = self._judge(info, found, lambda _: outcome)
        lines = [
            line.replace(HOW_TO_ALLOW, 'add allow="empty" or allow="nonfinite"') for line in checked.lines
        ]
        return dataclasses.replace(checked, lines=lines)

    def _judge(
        self,
        info: protocol.CaseInfo,
        found: Fingerprint,
        obey: Callable[[protocol.Order], protocol.Outcome],
    ) -> Checked:
        try:
            cell = judge_case(self._context, info, found, obey)
            if not (cell.complete and cell.cases):
                return Checked("unjudged", True, cell.reason.splitlines(), info.id)
            # A stack that fails one of its own checks fails every case.
            cell.cases = [next(filter(self._context.gates.fail, cell.cases), cell.cases[-1])]
            return self._tried_recording(cell) if self._is_updating else self._concluded(cell)
        except GoldmatrixError as error:
            return Checked("unjudged", True, str(error).splitlines(), info.id)

    def _concluded(self, cell: CellResult) -> Checked:
        (case,) = cell.cases
        fails = cell.status == "failed" or case.verdict == "unproved"
        checked = Checked(case.verdict, fails, wording.findings(case), f"{case.id}  {cell.target}")
        is_wrong = case.verdict == "error" or any(
            c.fault and c.against == "reference" for c in case.comparisons
        )
        if case.verdict == "stale" or (fails and case.produced and not (case.produced.blank or is_wrong)):
            needs_reason = case.has_golden or case.verdict == "stale"
            checked.recording_options = (
                "--update-golden --golden-reason WHY" if needs_reason else "--update-golden"
            )
        checked.has_wrong_numbers = any(c.fault for c in case.comparisons)
        checked.arrays = functools.partial(self._arrays, cell)
        return checked

    def _tried_recording(self, cell: CellResult) -> Checked:
        as_json = cell.model_dump_json()
        (change,) = self._dry_run.record(cell)
        lines = change.reason.splitlines()
        return Checked(
            change.action, change.action == "refused", lines, f"{change.case}  {cell.target}", as_json
        )

    def _arrays(self, cell: CellResult) -> tuple[Arrays, Arrays]:
        """The outputs, and their golden or else their reference."""
        (case,), project = cell.cases, self._context.project
        if case.produced is None:
            return {}, {}
        loader = EvidenceLoader(project, self._context.locks, cell, self._folder / TENSORS_FOLDER)
        evidence = loader.evidence(case.id, case.produced)
        expected = evidence.golden or evidence.stored or evidence.computed
        outputs, wanted = evidence.outputs, expected.tensors if expected else {}
        first, second = (
            {n: t.values().reshape(t.data.shape) for n, t in side.items()} for side in (outputs, wanted)
        )
        return first, second


_fingerprint = functools.cache(fingerprint)


def _with_current_settings(device: str) -> Fingerprint:
    """A test sets torch's switches itself, so they are only read here."""
    found = _fingerprint(device)
    precision = precision_in_force() if Target(found.architecture, "").has_tf32 else "strict"
    return dataclasses.replace(found, precision=precision, threads=torch.get_num_threads(), probe={})
