"""Turns the user's selectors into cells, and finds each one its runner."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from goldmatrix.cell import RUNTIMES, Cell, names_gpu, numbers
from goldmatrix.emulate.tensor_cores import MODELS
from goldmatrix.errors import UnavailableError, UsageError, suggest
from goldmatrix.matrix import Runner, Selector, emulated, require_matrix
from goldmatrix.runtimes import Interpreter
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request


@dataclass(frozen=True)
class Assignment:
    cell: Cell
    runner: Runner
    obstacle: str  # why it can't run; empty if it can
    arguments: list[str]  # that select it again


def select(project: Project, request: Request) -> tuple[list[Assignment], dict[str, str]]:
    """The selected cells, and with no selector, why each of the others was left out."""
    check_runtime(request, RUNTIMES)
    selector = Selector.from_options(request.selectors(), project.tables)
    if request.emulate and ("cpu" in selector.axes or not selector.axes.keys() & {"gpu", "id"}):
        raise UsageError("--emulate takes a GPU and no --cpu, such as --gpu a100 --emulate.")
    if request.python is not None:
        return _installed(project, request, request.python, selector), {}
    cells = require_matrix(project.matrix).require(selector)
    if request.emulate:
        return _emulated(project, request, cells)
    assigned = [assign(project, request, cell) for cell in cells]
    if selector.axes or request.all:
        return assigned, {}
    assigned = [_unasked(assignment) for assignment in assigned]
    runnable = [assignment for assignment in assigned if not assignment.obstacle]
    if not runnable:
        reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(a.obstacle for a in assigned))
        raise UnavailableError(f"this machine can run no cell of the matrix:{reasons}")
    return runnable, {a.cell.id: a.obstacle for a in assigned if a.obstacle}


def check_runtime(request: Request, choices: Sequence[str]) -> None:
    if request.runtime is not None and request.runtime.lower() not in choices:
        raise UsageError(
            f"--runtime: '{request.runtime}' is no choice here. {suggest(request.runtime, choices)}"
        )


def _unasked(assignment: Assignment) -> Assignment:
    if assignment.obstacle or assignment.cell.build != "source" or assignment.runner.python:
        return assignment
    return dataclasses.replace(
        assignment, obstacle="a source build takes hours, so it needs a selector, such as --build source"
    )


def runner_of(project: Project, request: Request, cell: Cell) -> Runner:
    """The one that runs the cell on this machine."""
    if request.runtime:
        return Runner(runtime=request.runtime)
    runners = require_matrix(project.matrix).runners_for(cell).values()
    return next((runner for runner in runners if runner.via == "local"), Runner())


def assign(project: Project, request: Request, cell: Cell) -> Assignment:
    runners, runner = require_matrix(project.matrix).runners_for(cell), runner_of(project, request, cell)
    obstacle = project.local.obstacle(cell, runner)
    if obstacle and (remote := next((name for name, r in runners.items() if r.via != "local"), None)):
        obstacle += (
            f". Its runner '{remote}' needs {runners[remote].via}, which goldmatrix can't submit to yet"
        )
    return Assignment(_with_threads(cell, request), runner, obstacle, ["--cell", cell.id, *request.places()])


def _emulated(
    project: Project, request: Request, cells: list[Cell]
) -> tuple[list[Assignment], dict[str, str]]:
    """CUDA and its libraries play no part, so the cells that differ only in them become one."""
    newest = {cell.gpu: cell.torch for cell in sorted(cells, key=lambda cell: numbers(cell.torch))}
    assignments, left_out = {}, {}
    for real in cells:
        _require_model(real)
        if real.torch != newest[real.gpu] and not (request.torch or request.cell):
            left_out[real.id] = "--emulate takes the newest release, unless --torch names another"
            continue
        cell = emulated(real, project.tables)
        # It runs where, and with the Python that, a native CPU cell would.
        native = assign(project, request, dataclasses.replace(cell, gpu="", cpu="native"))
        obstacle = "emulation needs torch 2.0 or later" if numbers(cell.torch) < (2,) else native.obstacle
        arguments = ["--cell", real.id, "--emulate", *request.places()]
        assignments[cell.id] = Assignment(_with_threads(cell, request), native.runner, obstacle, arguments)
    return list(assignments.values()), left_out


def _require_model(cell: Cell) -> None:
    if cell.architecture not in MODELS:
        raise UsageError(
            f"--emulate has no model of {f'the {cell.gpu} ({cell.architecture})' if cell.gpu else cell.id}, "
            f"only of {', '.join(f'{name} ({gpu})' for name, gpu in MODELS.items())}."
        )


def what_would_work(project: Project) -> str:
    """A sentence for the user whose selection needs other hardware."""
    host = project.local.host
    gpus = [
        key
        for key, row in project.tables.gpus.items()
        for g in host.gpus
        if names_gpu(row.name or key, g.name)
    ]
    if project.matrix:
        listed = {cell.gpu or cell.cpu for cell in project.matrix.plan(Selector()).cells}
        gpus, cpus = [gpu for gpu in gpus if gpu in listed], [cpu for cpu in host.cpus if cpu in listed]
    else:
        cpus = host.cpus
    options = [
        f"--{axis} {','.join(dict.fromkeys(names))}"
        for axis, names in (("gpu", gpus), ("cpu", cpus))
        if names
    ]
    here = (
        f"This machine can run {' or '.join(options)}" if options else "A 'cpu: native' cell would run here"
    )
    return f"Run it on a machine that has that hardware. {here}."


def _installed(project: Project, request: Request, python: str, selector: Selector) -> list[Assignment]:
    extra = [axis.replace("id", "cell") for axis in selector.axes if axis not in ("gpu", "cpu", "precision")]
    extra += ["all"] * request.all + ["runtime"] * bool(request.runtime)
    if extra:
        raise UsageError(
            f"--{extra[0]} doesn't go with --python, which judges the stack that is installed there."
        )
    interpreter = Interpreter.find(python)
    if interpreter is None:
        raise UsageError(
            f"--python: '{python}' is not an executable file, an environment or a command on PATH."
        )
    runner = Runner(python=os.fspath(interpreter.python))
    hardware = [(axis, name) for axis in ("gpu", "cpu") for name in selector.axes.get(axis, ())] or [("", "")]
    assignments = {}
    for (axis, name), precision in itertools.product(hardware, selector.axes.get("precision", ["default"])):
        if axis == "cpu" and precision.startswith("tf32"):
            raise UsageError(f"--precision {precision} doesn't go with --cpu: a CPU has no TF32.")
        parts = [name, "installed", precision.removeprefix("default"), "emulated" * request.emulate]
        cell_id = "-".join(filter(None, parts))
        cell = Cell(cell_id, cpu=name * (axis == "cpu"), build="installed", precision=precision)
        if axis == "gpu":
            cell = project.tables.with_gpu(cell, name)
        mode = [f"--{axis}", name] * bool(axis) + ["--precision", precision] * (precision != "default")
        if request.emulate:
            _require_model(cell)
            cell, mode = dataclasses.replace(cell, emulated=True), [*mode, "--emulate"]
        arguments = ["--python", python, *mode, *request.places()]
        obstacle = project.local.obstacle(cell, runner)
        assignments[cell_id] = Assignment(_with_threads(cell, request), runner, obstacle, arguments)
    return list(assignments.values())


def _with_threads(cell: Cell, request: Request) -> Cell:
    return dataclasses.replace(cell, threads=str(request.threads)) if request.threads else cell
