"""Each option is declared once. A command names the groups that it takes, and gets an object of its class."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from goldmatrix.core.cell import MOST_SHARDS, MOST_THREADS
from goldmatrix.core.options import flag_of, listed

Group = Mapping[str, Any]

_ONE_VALUE = "one value"


def many(flag: str, metavar: str, text: str) -> Any:
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=text)]


def one(kind: Any, flag: str, metavar: str, text: str, **limits: Any) -> Any:
    """It is parsed as a list, since the parser would otherwise keep the last of two values."""
    return Annotated[list[kind] | None, typer.Option(flag, metavar=metavar, help=text, **limits), _ONE_VALUE]


def flag(name: str, text: str) -> Any:
    return Annotated[bool, typer.Option(name, help=text)]


MODE = {
    "gpu": many("--gpu", "NAME", "Select by GPU, such as a100. Selectors repeat, and take lists: a100,h100."),
    "cpu": many("--cpu", "ISA", "Select by instruction set: generic, avx2, avx512 or native."),
    "precision": many("--precision", "MODE", "Select by precision: default, strict, tf32conv or tf32."),
}
STACKS = {
    "torch": many("--torch", "VERSION", "Select by PyTorch release. 2.13 matches 2.13.0."),
    "build": many("--build", "KIND", "Select by build: pip, source, image or installed."),
    "cuda": many("--cuda", "VERSION", "Select by CUDA version."),
    "cudnn": many("--cudnn", "VERSION", "Select by cuDNN version."),
    "nccl": many("--nccl", "VERSION", "Select by NCCL version."),
    "rocm": many("--rocm", "VERSION", "Select by ROCm version."),
    "install": many("--install", "NAME", "Select by the name of an install in the matrix."),
    "partition": many("--partition", "NAME", "Select by Slurm partition."),
    "cell": many("--cell", "ID", "Select by the id that 'plan' prints."),
    "runner": many("--runner", "NAME", "Select the cells that this runner matches, and run them there."),
    "all": flag("--all", "Select every cell, not only those that this machine can run."),
}
JOBS = {
    "here": flag("--here", "Submit no job: run on this machine, as inside an allocation."),
    "shards": one(
        int, "--shards", "N", "Share each cell's cases out over N Slurm jobs.", min=1, max=MOST_SHARDS
    ),
    "resume": flag(
        "--resume", "Go on with RUN, or runs/latest: attach to its jobs, and run what is missing."
    ),
    "runs": Annotated[list[Path] | None, typer.Argument(metavar="[RUN]", help="For --resume.")],
}
NODES = {
    "nodes": one(
        int, "--nodes", "N", "Run across N nodes: of each Slurm job, or of the srun around it.", min=1, max=64
    )
}
PARTS = {
    "each_node": flag("--each-node", "Run on every GPU of every node, and name one whose bits differ."),
    "shard": one(str, "--shard", "I/N", "Run one of N shares of the cases. 'report' merges them."),
    "slim": flag("--slim", "Delete the outputs that equal their golden, to keep the run small."),
    "for_recording": flag(
        "--for-recording", "Measure all that 'update-golden --from' needs on another machine."
    ),
}
REPEATING = {
    "repeat": one(
        int, "--repeat", "N", "Run the cases N times on each GPU, and fail one whose bits vary.", min=2
    ),
    "duration": one(str, "--for", "DURATION", "As --repeat, for this long: 90s, 30m or 8h."),
}
MERGING = {
    "runs": Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    "expect": one(
        Path, "--expect", "FILE", "What 'plan --json' printed. A cell of it with no result is exit 3."
    ),
    "add_to_history": flag("--add-to-history", "Add the merged run to the history, and post what is new."),
}
PREFIX = {"prefix": one(Path, "--prefix", "DIR", "Refuse a torch that is not installed below this folder.")}
BASELINE = {
    "baseline": one(str, "--baseline", "PYTHON_OR_RUN", "Fail only on what this other build doesn't do too.")
}
REFERENCES = {
    "reference_python": one(
        str, "--reference-python", "PATH", "Compute references with this Python, not the stack under test."
    )
}
RUNTIME = {
    "runtime": one(
        str, "--runtime", "NAME", "docker, venv, podman or apptainer. Default: the first that can."
    )
}
INSTALLED = {
    "python": many(
        "--python", "PATH", "Use this interpreter's torch, not the matrix's cells. Repeat it for more cells."
    ),
    "module": many(
        "--module", "NAME", "Use the torch of this Lmod or Tcl module. Give any that it needs first."
    ),
    "device": many("--device", "NAME", "Judge this device of an installed torch, such as xpu, mps or npu."),
    "imports": many("--import", "MODULE_OR_FILE", "Import this first, so that torch knows the device."),
    "emulate": flag("--emulate", "Run the cells of --gpu on the CPU, with a model of its tensor cores."),
}
CASES = {
    "suite": many(
        "--suite", "NAME_OR_FILE", "Run this suite, or 'all'. Default: the matrix's suites, or smoke."
    ),
    "keyword": many("-k", "TEXT", "Run only the cases whose id contains this."),
    "threads": one(int, "--threads", "N", "CPU threads for every cell.", min=1, max=MOST_THREADS),
    "timeout": one(float, "--timeout", "SECONDS", "The time limit of every case.", min=0.01, max=1e6),
}
PASSING = {
    "pass_env": many("--pass-env", "NAME", "Give cases this variable, even a secret. Its value is masked.")
}
OUT = {
    "out": one(Path, "--out", "DIR", "The run's folder. Default: a new one in runs/, linked as runs/latest.")
}
MATRIX = {"matrix": one(Path, "--matrix", "FILE", "Default: matrix.yaml.")}
SETTINGS = {
    **MATRIX,
    "golden": one(Path, "--golden", "DIR", "The locks and tolerances. Default: golden/ beside the matrix."),
}
PLACES = {
    **SETTINGS,
    "store": one(str, "--store", "URL_OR_DIR", "The packs: s3://BUCKET/PREFIX or a folder."),
}
STRICTNESS = {
    "strict": flag("--strict", "Fail a case that is inconclusive."),
    "exact": flag("--exact", "Fail a case whose bits are neither the golden's nor accepted ones."),
}
GATES = {"require_golden": flag("--require-golden", "Fail a case that has no golden."), **STRICTNESS}
RECORDING = {
    "from_run": one(Path, "--from", "RUN", "Record the outputs of this earlier run, and run nothing."),
    "reason": one(str, "--reason", "TEXT", "Why you record them. Replacing a golden needs a reason."),
    "by": one(str, "--by", "NAME", "Who records them. Default: the GitLab, git or system user."),
    "new_reference": flag("--new-reference", "Compute the references again, after imported code changed."),
    "dry_run": flag("--dry-run", "Show what would change, and change nothing."),
}
PIPELINE = {"reason": one(str, "--reason", "TEXT", "The reason that the pipeline's update-golden job gives.")}
ONE_CASE = {
    "run": Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, such as runs/latest.")],
    "case": Annotated[str, typer.Argument(metavar="CASE", help="A case's id, or enough of it.")],
    "cell": many("--cell", "ID", "The run's cell. Default: the first in which the case does worst."),
    "timeout": one(float, "--timeout", "SECONDS", "The time limit of the rerun.", min=0.01, max=1e6),
}
TWO_SIDES = {
    "a": Annotated[
        Path, typer.Argument(metavar="A", help="The folder of a run or an audit, or a tensor file.")
    ],
    "b": Annotated[Path, typer.Argument(metavar="B", help="Another of the same kind.")],
    "cell": many("--cell", "ID", "For runs: only these cells."),
    "keyword": many("-k", "TEXT", "Only the cases or tensors whose name contains this."),
    "precision": many("--precision", "MODE", "For files: strict, or tf32 if either was computed with it."),
    "rtol": one(float, "--rtol", "X", "For files: a relative limit, in place of the dtype's rule.", min=0),
    "atol": one(float, "--atol", "X", "For files: an absolute limit, in place of the dtype's rule.", min=0),
}
PROGRAM = {
    "command": Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py")],
    "steps": one(int, "--steps", "N", "Stop watching after N steps of the optimiser.", min=1),
    "save_suite": one(
        str, "--save-suite", "NAME", "Write the distinct calls, without your data, as a suite."
    ),
    "gpu": one(str, "--gpu", "NAME", "For --emulate: the GPU, such as a100."),
    "emulate": flag("--emulate", "Compute products on the CPU as the tensor cores of --gpu would."),
    "precision": one(str, "--precision", "MODE", "For --emulate: start in strict, tf32conv or tf32."),
}
HISTORY = {"history": one(str, "--history", "URL_OR_DIR", "The history: s3://BUCKET/PREFIX or a folder.")}
OWN_HISTORY = {**HISTORY, "no_history": flag("--no-history", "Neither read the history, nor add to it.")}
REVIEWING = {
    "runs": Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN...]", help="Runs, or folders of runs. Default: the matrix's history."),
    ],
    "add": flag("--add", "Add these runs to the history."),
    "since": one(str, "--since", "DATE", "Read only the runs from this day on, such as 2026-03-31."),
    "cell": many("--cell", "ID", "Only these cells."),
    "keyword": many(
        "-k", "TEXT", "Only the cases whose id contains this. The page then shows their margins."
    ),
    "html": one(Path, "--html", "FILE", "The page. Default, without --json: runs/history.html."),
}
BUILDS = {
    "torch": many("--torch", "A..B", "Search these releases: 2.1.2..2.13.0, or a list. One value selects."),
    "python": many("--python", "PATH", "Search these interpreters, in the order given."),
    "module": many("--module", "NAME", "Search these modules, in the order given. GCC,PyTorch/2.1 is one."),
    "install": many("--install", "A,B,C", "Search these installs of the matrix, in the order given."),
    "cudnn": many("--cudnn", "A..B", "Search these cuDNN versions: a range, or a list. One value selects."),
    "nccl": many("--nccl", "A..B", "Search these NCCL versions: a range, or a list. One value selects."),
    "commit": one(str, "--commit", "A..B", "Search these commits of a source cell's repository."),
    "tries": one(
        int, "--tries", "N", "Call a build good only after N runs, for a rare failure.", min=1, max=1000
    ),
    "out": one(Path, "--out", "DIR", "The folder for all of its runs. Default: a new one in runs/."),
    "resume": flag("--resume", "Go on with the search in RUN, or with the newest one."),
    "runs": JOBS["runs"],
    **{name: STACKS[name] for name in ("cell", "runner", "build", "cuda", "rocm", "partition")},
    **{name: INSTALLED[name] for name in ("device", "imports")},
    "here": JOBS["here"],
}
JSON = {"json": flag("--json", "Print JSON.")}


def command(app: typer.Typer, name: str, *groups: Group) -> Callable[[Callable[[Any], None]], None]:
    """Adds a function to ``app``. Its one parameter, ``options``, is annotated with its class."""
    options = {key: annotation for group in groups for key, annotation in group.items()}

    def register(function: Callable[[Any], None]) -> None:
        kind = function.__annotations__["options"]
        if unknown := options.keys() - {field.name for field in dataclasses.fields(kind)}:
            raise TypeError(f"{kind.__name__} has no field for {sorted(unknown)}")

        def call(**given: Any) -> None:
            fields = {n: _checked(n, value, options[n]) for n, value in given.items() if value is not None}
            if "pass_env" in fields:
                fields["pass_env"] = _variable_names(fields["pass_env"], must_be_set="module" not in fields)
            function(kind(**fields))

        parameters = [
            Parameter(n, Parameter.KEYWORD_ONLY, default=_default(a), annotation=a)
            for n, a in options.items()
        ]
        call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = options
        # The options that follow a program's name are the program's.
        settings = {"allow_interspersed_args": "command" not in options}
        app.command(name, help=function.__doc__, context_settings=settings)(call)

    return register


def _checked(name: str, given: Any, annotation: Any) -> Any:
    values = given if isinstance(given, list) else [given]
    hint = flag_of(name)
    # An unset shell variable must not quietly widen the selection or change the store.
    if "" in values and name not in ("reason", "by", "command"):
        raise typer.BadParameter("it is empty.", param_hint=hint)
    if any(isinstance(value, float) and math.isnan(value) for value in values):  # it passes every limit
        raise typer.BadParameter("it is not a number.", param_hint=hint)
    if _ONE_VALUE not in get_args(annotation):
        return given
    if len(set(values)) > 1:
        raise typer.BadParameter(f"it takes one value, but got {len(values)}. Keep one.", param_hint=hint)
    return values[0]


def _variable_names(given: list[str], *, must_be_set: bool) -> list[str]:
    """A module may set a variable later. A wrong name is not shown, since it may be the secret itself."""
    names = listed(given)
    if not all(name in os.environ or (name.isidentifier() and not must_be_set) for name in names):
        raise typer.BadParameter(
            "it takes the names of variables that are set, such as HF_TOKEN. Export each first.",
            param_hint="--pass-env",
        )
    return names


def _default(annotation: Any) -> object:
    kind = get_args(annotation)[0]
    return False if kind is bool else None if type(None) in get_args(kind) else Parameter.empty
