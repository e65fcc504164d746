"""One audit: it runs the program, and turns its logs into the results of a run."""

import dataclasses
import json
import os
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.audit import cases, loaders, seeding
from goldmatrix.audit.cases import Invariant
from goldmatrix.audit.logs import ProcessLog, launches, read_logs, short_source
from goldmatrix.audit.options import AuditOptions
from goldmatrix.audit.parallelism import Parallelism
from goldmatrix.audit.precision import lossiest
from goldmatrix.audit.program import run_program
from goldmatrix.audit.replicas import replicas
from goldmatrix.audit.suite import save_suite, suite_file
from goldmatrix.core.cell import PRECISIONS, Cell, Target, numbers
from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.files import write_text
from goldmatrix.core.results import AUDIT_SUITE, Audit, CellResult, Results, now
from goldmatrix.judge import Setting
from goldmatrix.portable.audit import AuditJob, Pass, Remark, Stack, Unchecked, Update
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.protocol import JOB_FILE
from goldmatrix.portable.secrets import Mask
from goldmatrix.project.project import Project
from goldmatrix.project.selection import require_model
from goldmatrix.run import run_folder
from goldmatrix.run.evidence import issues_of
from goldmatrix.run.own_files import AUDIT_FOLDER

_NO_TORCH = (
    "no process of the program computed anything with torch where goldmatrix could see it. Its Python must "
    "get PYTHONPATH, so a script may add to that but not replace it, and -I, -E and -S don't work. "
    "For a container, run goldmatrix inside it"
)


def audit(
    project: Project, options: AuditOptions, make_reports: run_folder.ReportMaker
) -> tuple[Results, Path]:
    """Returns the results and the run's folder."""
    start, emulated = time.monotonic(), _emulated(project, options)
    suite = suite_file(project, options.save_suite) if options.save_suite else None
    if not shutil.which(options.command[0]):
        hint = " Put python before a script." if options.command[0].endswith(".py") else ""
        raise UsageError(f"'{options.command[0]}' is not an executable file or a command on PATH.{hint}")
    found = Audit(command=Mask(os.environ).command(options.command))
    cell = CellResult(id="program", emulated=bool(emulated), audit=found, reason="the audit was killed")
    results = Results(goldmatrix=__version__, started=now(), suites={AUDIT_SUITE: AUDIT_SUITE}, cells=[cell])
    with run_folder.claim(options.out, project.root) as folder:
        run_folder.save(results, folder, make_reports)
        job = AuditJob(
            project.policy.allowances(),
            project.policy.limits.factors,
            options.steps,
            emulated.architecture if emulated else "",
            options.precision,
            describes_calls=bool(suite),
        )
        write_text(folder / AUDIT_FOLDER / JOB_FILE, json.dumps(dataclasses.asdict(job)))
        found.exit_code, results.interrupted, unwatched = run_program(
            options.command, folder / AUDIT_FOLDER, is_eager=bool(emulated)
        )
        logs = read_logs(folder / AUDIT_FOLDER)
        _describe(cell, found, logs, emulated)
        if cell.target:
            _judge(project, cell, found, logs)
        if suite:
            found.suite = save_suite(suite, logs)
        cell.reason = _why_incomplete(cell, found, logs) or _why_unwatched(unwatched)
        cell.complete = not cell.reason
        cell.conclude(results.gates)
        results.seconds = cell.seconds = time.monotonic() - start
        run_folder.save(results, folder, make_reports)
    return results, folder


def _emulated(project: Project, options: AuditOptions) -> Cell | None:
    if options.precision not in PRECISIONS:
        raise UsageError(
            f"--precision: '{options.precision}' is no mode. {suggest(options.precision, PRECISIONS)}"
        )
    if bool(options.gpu) != options.emulate or (options.precision != "default" and not options.emulate):
        raise UsageError(
            "--gpu, --emulate and --precision go together, as in --gpu a100 --emulate. "
            "On real hardware, the program chooses its device and its precision itself."
        )
    if not options.emulate:
        return None
    try:
        cell = project.tables.with_gpu(Cell(""), project.tables.gpu_key(options.gpu))
    except ValueError as error:
        raise UsageError(f"--gpu: {error}") from None
    require_model(cell)
    return cell


def _describe(cell: CellResult, found: Audit, logs: Sequence[ProcessLog], emulated: Cell | None) -> None:
    stacks = [Fingerprint.from_json(stack.fingerprint) for log in logs for stack in log.of(Stack)]
    if stacks:
        cell.fingerprint = own = min(stacks, key=lambda stack: stack.on_cpu)
        cell.target = str(Target(own.architecture, own.precision, cell.emulated))
        hardware = {"gpu": emulated.gpu if emulated else own.gpu} if emulated or own.gpu else {"cpu": own.isa}
        cell.axes = hardware | {"torch": ".".join(map(str, numbers(own.torch)))}
    found.ranks = len({log.rank for log in logs} - {None})
    found.calls = sum(log.tally.calls for log in logs)
    found.checked = sum(log.tally.checked for log in logs)
    updates = (update.step for log in logs for update in log.of(Update)[-1:])
    found.steps = max([0, *updates, *(log.tally.steps for log in logs)])
    found.is_stopped = any(log.tally.is_stopped for log in logs)
    unchecked = defaultdict[str, dict[str, None]](dict)
    for own_log in logs:
        for left in own_log.of(Unchecked):
            what, at, source = left.what.partition(" at ")
            unchecked[left.reason][what + at + short_source(source)] = None
    found.unchecked = {reason: list(names) for reason, names in unchecked.items()}
    cell.notes = list(dict.fromkeys(remark.text for log in logs for remark in log.of(Remark)))


def _judge(project: Project, cell: CellResult, found: Audit, logs: list[ProcessLog]) -> None:
    calls, invariants = cases.checks_by_case(logs), dict[str, Invariant]()
    for invariant in _invariants(cell, found, logs):
        if not invariants.setdefault(invariant.id, invariant).fault:
            invariants[invariant.id] = invariant
    issues = issues_of(project, cell, lambda: {*calls, *invariants})
    setting = Setting(project.policy, Target.parse(cell.target), cell.fingerprint.stack(), issues)
    passed = []
    for name, checks in calls.items():
        result, check = cases.judge_calls(name, checks, setting)
        if result.verdict == "unproved":
            found.unchecked.setdefault(
                "rounding may change which of several near ties it selects", []
            ).append(name)
            continue
        cell.cases.append(result)
        if result.verdict not in ("failed", "known"):
            passed += [own for _, own in checks]
        elif script := check.script or next((own.script for _, own in checks if own.script), ""):
            found.scripts[name] = f"{AUDIT_FOLDER}/{script}"
    cell.cases += [cases.judge_invariant(invariant, setting) for invariant in invariants.values()]
    found.losses = lossiest(passed, "cuda" if cell.emulated else cell.fingerprint.device)
    cell.notes += issues.unneeded(cell.cases, ())


def _invariants(cell: CellResult, found: Audit, logs: list[ProcessLog]) -> Iterator[Invariant]:
    yield from cases.finiteness(logs)
    yield from cases.distributions(logs)
    yield from seeding.across_steps(logs)
    yield from (invariant for log in logs for invariant in loaders.workers(log))
    cell.notes += dict.fromkeys(loaders.notes_on_order(logs))
    for ranks in launches(logs):
        parallelism = Parallelism(ranks)
        yield from (compared := list(seeding.across_ranks(ranks, parallelism)))
        yield from replicas(ranks, parallelism)
        yield from loaders.shards(ranks, parallelism)
        yield from loaders.workers_across_ranks(ranks, parallelism)
        cell.notes += seeding.notes_on_dropout(ranks, parallelism)
        if not any("_differ" in invariant.id for invariant in compared):
            has_passes = any(own.number for log in ranks.values() for own in log.of(Pass))
            reason = (
                "no two ranks act as data-parallel replicas" if has_passes else "it needs two backward passes"
            )
            found.unchecked.setdefault(reason, []).append("the seeding of the ranks")
    for size in {log.place_in_group.world_size for log in logs if log.place_in_group} - set(
        range(found.ranks + 1)
    ):
        reason = f"only {found.ranks} of its {size} ranks ran under this audit"
        found.unchecked.setdefault(reason, []).append("the other ranks")


def _why_unwatched(commands: Sequence[Sequence[str]]) -> str:
    if not commands:
        return ""
    return (
        f"'{Mask(os.environ).command(commands[0]):.200}' used torch without the audit. "
        "Add to PYTHONPATH instead of replacing it, and start Python without -I, -E or -S"
    )


def _why_incomplete(cell: CellResult, found: Audit, logs: Sequence[ProcessLog]) -> str:
    if found.exit_code:
        ending = f"exit code {found.exit_code}"
        if found.exit_code < 0:
            ending = f"the signal '{signal.strsignal(-found.exit_code)}'"
        return f"the program ended with {ending}"
    if any(log.is_damaged for log in logs):
        return "a log of the audit is damaged, as when the disk is full"
    if not logs:
        return _NO_TORCH
    if not any(case.comparisons and case.verdict != "inconclusive" for case in cell.cases):
        return "no call of the program could be checked"
    return ""
