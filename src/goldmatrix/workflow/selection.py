"""Turns the user's selectors into cells, and finds each one its runner."""

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.cell import RUNTIMES, Cell, names_gpu, numbers
from goldmatrix.emulate.tensor_cores import MODELS
from goldmatrix.errors import UnavailableError, UsageError, suggest
from goldmatrix.logins import encodable
from goldmatrix.matrix import Runner, Selector, emulated, require_matrix, runner_in_id
from goldmatrix.runners import Slurm
from goldmatrix.runtimes import Interpreter, Modules
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request, listed

_TORCH_MODULE = re.compile(r"(^|/)(py-?)?torch([-_](cpu|gpu|cuda|rocm)[^/]*)?(/|$)", re.I)


@dataclass(frozen=True)
class Assignment:
    cell: Cell
    runner: Runner
    obstacle: str  # why it can't run; empty if it can
    arguments: list[str]  # that select it again
    runner_name: str = ""
    is_submitted: bool = False
    node: str = ""

    @property
    def id(self) -> str:
        return self.cell.id + f"@{self.node}" * bool(self.node)


def select(project: Project, request: Request) -> tuple[list[Assignment], dict[str, str]]:
    """The selected cells, and with no selector, why each of the others was left out."""
    check_runtime(request, RUNTIMES)
    _check_shard(request)
    _check_encoding(project, request)
    selector = Selector.from_options(request.selectors(), project.tables)
    if request.emulate and ("cpu" in selector.axes or not selector.axes.keys() & {"gpu", "cell"}):
        raise UsageError("--emulate takes a GPU and no --cpu, such as --gpu a100 --emulate.")
    if request.python or request.module:
        return _installed(project, request, selector), {}
    matrix = require_matrix(project.matrix)
    cells = matrix.require(selector, listed(request.runner))
    if request.emulate:
        if request.runner or any(map(runner_in_id, cells)):
            raise UsageError("--emulate runs on this machine's CPU, so it takes no runner. Select by --gpu.")
        return _emulated(project, dataclasses.replace(request, here=True), cells)
    if selector.axes or request.all or request.runner:
        return [assign(project, request, cell) for cell in cells], {}
    assigned = [_unasked(assign(project, dataclasses.replace(request, here=True), cell)) for cell in cells]
    runnable = [assignment for assignment in assigned if not assignment.obstacle]
    if not runnable:
        reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(a.obstacle for a in assigned))
        raise UnavailableError(f"this machine can run no cell of the matrix:{reasons}")
    return runnable, {a.cell.id: a.obstacle for a in assigned if a.obstacle}


def _check_shard(request: Request) -> None:
    parts = re.fullmatch(r"([1-9]\d{0,5})/([1-9]\d{0,3})", request.shard, re.ASCII)
    if request.shard and not (parts and int(parts[1]) <= int(parts[2])):
        raise UsageError(f"--shard: '{request.shard}' is not one of several, such as 2/4.")


def _check_encoding(project: Project, request: Request) -> None:
    """A run keeps its paths and arguments as JSON, to be repeated or resumed."""
    arguments = request.arguments(*(field.name for field in dataclasses.fields(request)))
    for text in map(str, (Path.cwd(), project.root, *project.suites().values(), *arguments)):
        if encodable(text) != text:
            raise UsageError(f"'{encodable(text)}' is not UTF-8, so a run can't record it. Rename it.")


def check_runtime(request: Request, choices: Sequence[str]) -> None:
    if request.runtime is not None and request.runtime.lower() not in choices:
        raise UsageError(
            f"--runtime: '{request.runtime}' is no choice here. {suggest(request.runtime, choices)}"
        )


def _unasked(assignment: Assignment) -> Assignment:
    if assignment.obstacle or assignment.cell.build != "source" or assignment.runner.is_installed:
        return assignment
    return dataclasses.replace(
        assignment, obstacle="a source build takes hours, so it needs a selector, such as --build source"
    )


def runner_of(project: Project, request: Request, cell: Cell) -> tuple[str, Runner]:
    """The first that matches the cell and can be reached, with its name. Without one, this machine."""
    matrix = require_matrix(project.matrix)
    matching, chosen = matrix.runners_for(cell), matrix.runners_named(listed(request.runner))
    if runner_in_id(cell):
        chosen = list(matching)
    reached = {"local": not project.local.host.lacks(cell), "slurm": not request.here and Slurm.is_here()}
    names = (n for n, runner in matching.items() if (n in chosen if chosen else reached.get(runner.via)))
    runner = matching.get(name := next(names, ""), Runner())
    if request.runtime:
        runner = runner.model_copy(update={"runtime": request.runtime.lower(), "python": "", "module": ()})
    return name, runner


def assign(project: Project, request: Request, cell: Cell) -> Assignment:
    name, runner = runner_of(project, request, cell)
    is_submitted = runner.via == "slurm" and not request.here
    if is_submitted:
        obstacle = "" if Slurm.is_here() else f"its runner '{name}' needs Slurm, and sbatch is not on PATH"
    elif obstacle := project.local.obstacle(cell, runner):
        obstacle += _elsewhere(require_matrix(project.matrix).runners_for(cell), name)
    named = ["--runner", name] * (runner.via != "local" or bool(request.runner))
    arguments = ["--cell", cell.id, *named, *request.places()]
    return Assignment(_with_threads(cell, request), runner, obstacle, arguments, name, is_submitted)


def _elsewhere(runners: Mapping[str, Runner], used: str) -> str:
    for name, runner in runners.items():
        if runner.via == "slurm" and name != used:
            how = f"takes it with --runner {shlex.quote(name)}" if Slurm.is_here() else "needs sbatch on PATH"
            return f". Its Slurm runner '{name}' {how}"
        if runner.via == "gitlab" and name != used:
            return f". Its GitLab runner '{name}' takes it in a pipeline"
    return ""


def _emulated(
    project: Project, request: Request, cells: list[Cell]
) -> tuple[list[Assignment], dict[str, str]]:
    """CUDA and its libraries play no part, so the cells that differ only in them become one."""

    def named(cell: Cell) -> tuple[str, str]:
        return cell.gpu, cell.precision if request.precision else ""

    newest = {named(cell): cell.torch for cell in sorted(cells, key=lambda cell: numbers(cell.torch))}
    assignments, left_out = {}, {}
    for real in cells:
        _require_model(real)
        if real.torch != newest[named(real)] and not (request.torch or request.cell):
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


def _installed(project: Project, request: Request, selector: Selector) -> list[Assignment]:
    """A cell for each interpreter in each mode."""
    names = [axis for axis in selector.axes if axis not in ("gpu", "cpu", "precision")]
    if extra := request.arguments(*names, "all", "runtime", "runner"):
        way = "--module" if request.module else "--python"
        raise UsageError(f"{extra[0]} doesn't go with {way}, which judges the stack that is installed there.")
    modules = _modules(request)
    pythons = {_find_python(given, modules): given for given in request.python or [""]}
    assignments = {}
    for (python, given), label in zip(pythons.items(), _labels(list(pythons)), strict=True):
        runner = Runner().model_copy(update={"python": os.fspath(python), "module": modules})
        stack = ["--module", ",".join(modules)] if modules else []
        if given:
            stack += ["--python", given]
        for cell, mode in _modes(project, request, selector, label):
            arguments = [*stack, *mode, *request.places()]
            obstacle = project.local.obstacle(cell, runner)
            assignments[cell.id] = Assignment(_with_threads(cell, request), runner, obstacle, arguments)
    return list(assignments.values())


def _modes(
    project: Project, request: Request, selector: Selector, label: str
) -> Iterator[tuple[Cell, list[str]]]:
    """The cells of one installed stack, each with the arguments that select its mode."""
    hardware = [(axis, name) for axis in ("gpu", "cpu") for name in selector.axes.get(axis, ())] or [("", "")]
    for (axis, name), precision in itertools.product(hardware, selector.axes.get("precision", ["default"])):
        if axis == "cpu" and precision.startswith("tf32"):
            raise UsageError(f"--precision {precision} doesn't go with --cpu: a CPU has no TF32.")
        parts = [name, "installed", label, precision.removeprefix("default")]
        cell = Cell("-".join(filter(None, parts)), build="installed", precision=precision)
        if axis == "cpu":
            cell = dataclasses.replace(cell, cpu=name)
        elif axis == "gpu":
            cell = project.tables.with_gpu(cell, name)
        mode = [f"--{axis}", name] if axis else []
        if precision != "default":
            mode += ["--precision", precision]
        if request.emulate:
            cell = dataclasses.replace(cell, id=f"{cell.id}-emulated", emulated=True)
            _require_model(cell)
            mode.append("--emulate")
        yield cell, mode


def _find_python(given: str, modules: tuple[str, ...]) -> Path:
    try:
        interpreter = Interpreter.find(given, Modules.load(modules) if modules else None)
    except UnavailableError as error:
        raise UsageError(f"--module: {error}") from None
    if interpreter is None:
        raise UsageError(
            f"--python: '{given or 'python'}' is not an executable file, an environment or a command on PATH."
        )
    return interpreter.python


def _labels(pythons: Sequence[Path]) -> list[str]:
    """What tells their cells' ids apart: the folder of each environment, or if those are alike, a number."""
    if len(pythons) == 1:
        return [""]
    # With no hyphen, since a label and a precision could then spell another label.
    names = ["_".join(re.findall(r"[a-z0-9.]+", path.parent.parent.name.lower()))[:40] for path in pythons]
    if all(names) and len(set(names)) == len(names):
        return names
    return [str(number) for number in range(1, len(pythons) + 1)]


def _modules(request: Request) -> tuple[str, ...]:
    """They are loaded together, so of two versions of one package only the last would be judged."""
    names = tuple(dict.fromkeys(name for text in listed(request.module) for name in text.split() or [""]))
    packages: dict[str, str] = {}
    for name in names:
        package = "torch" if _TORCH_MODULE.search(name) else re.sub(r"/v?\d[^/]*$", "", name)
        if packages.setdefault(package, name) != name:
            raise UsageError(
                f"--module: {name} would replace {packages[package]}, since all modules make one stack. "
                "Run the command once for each, or give each a runner in matrix.yaml."
            )
    return names


def _with_threads(cell: Cell, request: Request) -> Cell:
    return dataclasses.replace(cell, threads=str(request.threads)) if request.threads else cell
