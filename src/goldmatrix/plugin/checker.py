"""Runs and judges cases inside the pytest process, one at a time."""

import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
import torch

from goldmatrix.core.cell import Target
from goldmatrix.core.errors import GoldmatrixError
from goldmatrix.core.files import within
from goldmatrix.core.results import TENSORS_FOLDER, CellResult, Gates
from goldmatrix.core.sentences import printable
from goldmatrix.goldens.recorder import Recorder
from goldmatrix.goldens.update import arithmetics_to_store, stamp_of
from goldmatrix.judge.reasons import HOW_TO_ALLOW, HOW_TO_FOLLOW, INPUTS_WITHOUT_EDIT
from goldmatrix.plugin.autocast import shows_half_precision
from goldmatrix.plugin.config import PluginConfig, in_pytest_options
from goldmatrix.plugin.in_process import InProcessWorker, judge_case
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.protocol import CaseInfo, Order, Outcome, suite_of
from goldmatrix.portable.tensors import DTYPES, FLOATS, Array, Tensors, blank, save
from goldmatrix.project.project import Project
from goldmatrix.report import wording
from goldmatrix.run.context import RunContext
from goldmatrix.run.evidence import EvidenceLoader
from goldmatrix.run.references import References
from goldmatrix.store import Locks
from goldmatrix.worker.cases.collection import Case, load_suite
from goldmatrix.worker.cases.decorator import DefinitionError, allowed_blanks
from goldmatrix.worker.cases.outputs import capture, flatten
from goldmatrix.worker.devices import KINDS
from goldmatrix.worker.devices.fingerprint import fingerprint
from goldmatrix.worker.devices.switches import precision_in_force
from goldmatrix.worker.release import HAS_DISPATCH_MODES

if TYPE_CHECKING:
    from goldmatrix.plugin.call import Call

Arrays = dict[str, Array]
_ADVICE_FOR_CALLS = {
    HOW_TO_ALLOW: 'use golden.check with allow="empty" or allow="nonfinite"',
    HOW_TO_FOLLOW: "Pass every tensor and module that it uses as an argument, or use golden.check.",
    INPUTS_WITHOUT_EDIT: "Its arguments have other options or shapes, or are too large to store.",
    "other random values": "other arguments, weights or random values",
    "so code or data that the case imports has changed.": "so its code or its weights have changed. "
    "Seed a module's first weights with torch.manual_seed, on the CPU.",
    "give @case(reference=...) a formula or None": "use golden.check",
    "run update-golden with ": "run pytest --update-golden with ",
}


@dataclasses.dataclass
class Checked:
    word: str  # the verdict, or with --update-golden, the action
    fails: bool
    lines: Sequence[str]
    title: str = ""
    cell: str = ""  # the CellResult as JSON, if it is to be recorded
    recording_options: str = ""  # the options of pytest that would record it
    has_wrong_numbers: bool = False
    is_doubtful: bool = False  # it may have got a wider limit than it needs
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
        self._tensors, self._is_updating = config.folder / TENSORS_FOLDER, config.is_updating
        self._tensors.mkdir(exist_ok=True)

    @functools.cached_property
    def _context(self) -> RunContext:
        # The golden folder may be missing, unless --golden-dir named it.
        project = Project(self._options, writing=self._is_updating or not self._config.names_golden_folder)
        arithmetics = arithmetics_to_store(project) if self._is_updating else None
        references, locks = References(0, self._options.new_reference, arithmetics), Locks(project.golden)
        return RunContext(project, self._options, {}, self._config.folder, locks, Gates(), references)

    @functools.cached_property
    def _dry_run(self) -> Recorder:
        """Tells at once what the main process will refuse to record, so that the test can fail."""
        stamp = stamp_of(self._options)
        return Recorder(self._context.project, self._tensors, stamp, self._options.new_reference)

    @functools.cached_property
    def _worker(self) -> InProcessWorker:
        settings, root = self._context.project.local.worker, self._context.project.root
        sys.path[1:1] = [str(within(root, name)) for name in settings.pythonpath]
        return InProcessWorker(self._options.precision[0], self._tensors)

    def load(self, suite: Path) -> list[Case]:
        self._worker.suites[suite.stem] = str(suite)
        return load_suite(suite.stem, suite)

    def gone(self, suite: Path, cases: Sequence[Case]) -> list[str]:
        """The recorded cases that the suite no longer declares."""
        found, locks = self._worker.fingerprint, self._context.locks
        target = str(Target(found.architecture, found.precision))
        return sorted(locks.recorded(target, suite.stem).keys() - {case.id for case in cases})

    def judge_gone(self, case_id: str) -> Checked:
        info = CaseInfo(case_id, "", "", False, None, 1)
        return self._judge(info, self._worker.fingerprint, lambda _: Outcome(case_id, "gone", 0.0))

    def run(self, case: Case) -> Checked:
        self._worker.error = None
        execute = functools.partial(self._worker.execute, case=case)
        checked = self._judge(case.info(), self._worker.fingerprint, execute)
        if not checked.has_wrong_numbers:  # those matter more than an exception in the reference
            checked.error = self._worker.error
        return checked

    def check(
        self,
        case_id: str,
        tensors: object,
        dtype: object,
        device: "torch.device | str | None",
        allow: Iterable[str],
        autocasts: Iterable[tuple[str, str]],
    ) -> Checked:
        precision = str(dtype or "float64").removeprefix("torch.")
        try:
            if precision not in DTYPES:
                raise DefinitionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
            outputs = capture(tensors)
            blanks = blank(outputs, allowed_blanks(allow))
        except DefinitionError as error:
            return Checked("error", True, [str(error)], case_id)
        digest = save(self._tensors, outputs)
        named = list(flatten(tensors))
        absent = [name for name, value in named if value is None]
        outcome = Outcome(case_id, "ok", 0.0, digest=digest, blank=blanks, absent=absent)
        given = [value for _, value in named if isinstance(value, torch.Tensor)]
        devices = [torch.device(device)] if device else [tensor.device for tensor in given]
        kinds = [found.type for found in devices if found.type != "cpu"] or ["cpu"]
        narrow = [name for kind, name in autocasts if kind == kinds[0] and name in FLOATS]
        doubt = ""
        if narrow and dtype is None and kinds[0] in KINDS:
            half = min(narrow, key=FLOATS.__getitem__)
            if any(shows_half_precision(tensor, getattr(torch, half)) for tensor in given):
                precision = half
            else:
                # It may come from outside the region. One stack repeats its bits, so it needs no more room.
                precision = precision if self._has_recorded(case_id, kinds[0]) else half
                doubt = (
                    f"The test uses autocast. Say what computed this: dtype=torch.{half} or torch.float32."
                )
        checked = self._judge_on(
            kinds[0], CaseInfo(case_id, precision, "", False, None, 1), lambda _: outcome
        )
        if doubt and checked.word in ("close", "failed"):
            checked.lines, checked.is_doubtful = [*checked.lines, doubt], True
        advice = 'add allow="empty" or allow="nonfinite"'
        checked.lines = [line.replace(HOW_TO_ALLOW, advice) for line in checked.lines]
        return checked

    def _has_recorded(self, case_id: str, kind: str) -> bool:
        found = _with_current_settings(kind)
        target = str(Target(found.architecture, found.precision))
        try:
            golden = self._context.locks.goldens(target, suite_of(case_id)).get(case_id)
        except GoldmatrixError:
            return False  # the check will report it
        stamps = [golden.recorded, *(other.recorded for other in golden.accepted)] if golden else []
        return any(stamp.stack == found.stack() for stamp in stamps)

    def prepare(
        self,
        case_id: str,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> "Call":
        if not HAS_DISPATCH_MODES:
            pytest.fail(f"golden.check_call needs torch 2.0 or later, and this is {torch.__version__}.")
        from goldmatrix.plugin.call import Call

        return Call(case_id, function, args, kwargs, self._tensors)

    def check_call(self, call: "Call") -> Checked:
        checked = self._judge_on(call.device, call.case.info(), call.execute)
        for advice, own in _ADVICE_FOR_CALLS.items():
            checked.lines = [line.replace(advice, own) for line in checked.lines]
        if checked.has_wrong_numbers and checked.word == "failed":
            checked.recording_options = "--update-golden --golden-new-reference --golden-reason WHY"
        return checked

    def _judge_on(self, kind: str, info: CaseInfo, execute: Callable[[Order], Outcome]) -> Checked:
        if kind not in KINDS:
            return Checked(
                "error", True, [f"goldmatrix has no goldens for {kind}, only for CPUs and GPUs"], info.id
            )
        return self._judge(info, _with_current_settings(kind), execute)

    def _judge(self, info: CaseInfo, found: Fingerprint, execute: Callable[[Order], Outcome]) -> Checked:
        try:
            cell = judge_case(self._context, info, found, execute)
            if not (cell.complete and cell.cases):
                return Checked("unjudged", True, cell.reason.splitlines(), info.id)
            # The cell also lists the checks of the stack itself. If one of those failed, report it instead.
            cell.cases = [next(filter(self._context.gates.fail, cell.cases), cell.cases[-1])]
            return self._tried_recording(cell) if self._is_updating else self._concluded(cell)
        except GoldmatrixError as error:
            return Checked("unjudged", True, str(error).splitlines(), info.id)

    def _concluded(self, cell: CellResult) -> Checked:
        (case,) = cell.cases
        fails = cell.status == "failed" or case.verdict == "unproved"
        checked = Checked(case.verdict, fails, wording.findings(case), f"{case.id}  {cell.target}")
        faults = [c for c in case.comparisons if c.fault]
        is_wrong = case.verdict == "error" or any(c.against == "reference" for c in faults)
        if case.verdict == "stale" or (fails and case.produced and not (case.produced.blank or is_wrong)):
            checked.recording_options = "--update-golden"
            if case.has_golden or case.verdict == "stale":
                checked.recording_options += " --golden-reason WHY"
        checked.has_wrong_numbers = bool(faults)
        checked.arrays = functools.partial(self._arrays, cell)
        return checked

    def _tried_recording(self, cell: CellResult) -> Checked:
        as_json = cell.model_dump_json()
        (change,) = self._dry_run.record(cell)
        lines, title = change.reason.splitlines(), f"{change.case}  {cell.target}"
        return Checked(change.action, change.action == "refused", lines, title, as_json)

    def _arrays(self, cell: CellResult) -> tuple[Arrays, Arrays]:
        """The outputs, and their golden or else their reference."""
        (case,), project = cell.cases, self._context.project
        if case.produced is None:
            return {}, {}
        loader = EvidenceLoader(project, self._context.locks, cell, self._tensors)
        evidence = loader.evidence(case.id, case.produced)
        expected = evidence.golden or evidence.stored or evidence.computed
        return _as_arrays(evidence.outputs), _as_arrays(expected.tensors if expected else {})


def _as_arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.values().reshape(tensor.data.shape) for name, tensor in tensors.items()}


@functools.cache
def _fingerprint(kind: str) -> Fingerprint:
    return fingerprint(KINDS[kind]())


def _with_current_settings(kind: str) -> Fingerprint:
    """A test sets torch's switches itself, so they are only read here."""
    found = _fingerprint(kind)
    precision = precision_in_force(Target(found.architecture, "").has_tf32)
    return dataclasses.replace(found, precision=precision, threads=torch.get_num_threads(), probe={})
