"""Turns the options of ``bisect`` into a row of builds, and each build into the options of a run."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from goldmatrix.core.cell import DEFAULT_SOURCE, GPU_SOFTWARE, LIBRARIES, Cell, numbers, release_of
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import cache_folder, write_text
from goldmatrix.core.options import SELECTORS, flag_of, listed
from goldmatrix.core.sentences import some
from goldmatrix.diagnose.options import BisectOptions
from goldmatrix.matrix import VARIANT_FILE, Selector, Source, Tables, Variant
from goldmatrix.project.project import Project
from goldmatrix.project.selection import select
from goldmatrix.runtimes import commits_between

_OF_HARDWARE = ("gpu", "cpu", "precision", "threads", "partition")
_VERSION = r"\d+(\.\d+){1,3}"


class Build(BaseModel, defer_build=True):
    title: str
    python: list[str] = []
    module: list[str] = []
    variant: Variant | None = None

    def options(self, given: BisectOptions, project: Project, folder: Path) -> BisectOptions:
        """``folder`` holds the build's runs."""
        given = dataclasses.replace(given, no_history=True, is_validation=True, resume=False, runs=())
        if self.variant is None:
            return dataclasses.replace(given, python=self.python, module=self.module)
        write_text(folder / VARIANT_FILE, self.variant.model_dump_json(indent=1) + "\n")
        return dataclasses.replace(
            given,
            **dict.fromkeys(SELECTORS, ()),  # type: ignore[arg-type]
            all=True,
            runner=[self.variant.runner] if self.variant.runner else [],
            matrix=folder / VARIANT_FILE,
            golden=project.golden if project.golden.exists() else None,
        )


def builds_of(project: Project, options: BisectOptions) -> tuple[list[Build], str]:
    """Also returns the hardware and settings that they share, in words."""
    axis = _axis(options)
    if axis == "python":
        builds = [Build(title=path, python=[path], module=list(options.module)) for path in options.python]
    elif axis == "module":
        builds = [Build(title=names, python=list(options.python), module=[names]) for names in options.module]
    else:
        if extra := options.arguments("python", "module", "device", "imports"):
            raise UsageError(f"{extra[0]} doesn't go with several values of {flag_of(axis)}.")
        shared = _shared(project, options, axis)
        builds = (
            _commits(project, shared, options.commit)
            if axis == "commit"
            else _varied(project, options, shared, axis)
        )
    if len({build.title for build in builds}) < max(2, len(builds)):
        raise UsageError(f"{flag_of(axis)}: bisect needs two builds or more, each given once.")
    axes = builds[0].variant.axes if builds[0].variant else {}
    varied = {axis, "torch"} if axis == "commit" else {axis}
    return builds, ", ".join(f"{name} {value}" for name, value in axes.items() if name not in varied)


def _axis(options: BisectOptions) -> str:
    lists = {name: listed(getattr(options, name)) for name in ("torch", "cudnn", "nccl", "install")}
    varied = [name for name, values in lists.items() if len(values) > 1 or ".." in "".join(values)]
    varied += [name for name in ("python", "module") if len(getattr(options, name)) > 1]
    if options.commit:
        varied.append("commit")
    if len(varied) > 1:
        raise UsageError(
            f"bisect varies one thing, but {' and '.join(map(flag_of, varied))} each give several."
        )
    if not varied:
        raise UsageError(
            "say which builds to search: --torch 2.1.2..2.13.0, several --python or --module, "
            "--cudnn A,B,C, --nccl A,B,C, --install A,B,C or --commit A..B."
        )
    return varied[0]


def _shared(project: Project, options: BisectOptions, axis: str) -> Variant:
    """The one cell that the other selectors choose, without what ``axis`` decides."""
    others = dataclasses.replace(options, **({} if axis == "commit" else {axis: ()}))  # type: ignore[arg-type]
    if project.matrix is None:
        return Variant(base=None, root=project.root, axes=_without_matrix(project, others, axis))
    if axis == "commit" and not others.build:
        others = dataclasses.replace(others, build=["source"])
    found: dict[str, Variant] = {}
    for assignment in select(project, others)[0]:
        axes = _kept(assignment.cell, others, axis)
        base = project.matrix.document.path.resolve()
        variant = Variant(base=base, root=project.root, axes=axes, runner=assignment.runner_name)
        if variant not in found.values() and (axis not in LIBRARIES or assignment.cell.gpu):
            found[assignment.id] = variant
    if not found:
        raise UsageError(f"{flag_of(axis)} needs a cell with a GPU. Choose one with --gpu or --cell.")
    if len(found) > 1 and (others.selectors() or others.runner):
        raise UsageError(
            f"bisect takes one cell, and these match: {some(list(found), 8)}. Choose with --cell."
        )
    return next(iter(found.values()))


def _kept(cell: Cell, options: BisectOptions, axis: str) -> dict[str, str]:
    axes = cell.axes()
    if axis == "install":
        names = [*_OF_HARDWARE]
    elif cell.build == "source":
        names = [*axes]
    elif axis == "torch":  # each release gets its own libraries, unless an option names one
        names = [*_OF_HARDWARE, *(name for name in GPU_SOFTWARE if getattr(options, name))]
    elif cell.build != "pip":
        raise UsageError(
            f"{cell.id} is a ready install, so bisect can't change it. Choose a pip or source cell."
        )
    else:
        names = [*axes]
    return {name: axes[name] for name in names if name in axes and name != axis}


def _without_matrix(project: Project, options: BisectOptions, axis: str) -> dict[str, str]:
    extra = options.arguments("cell", "runner", "install", "partition")
    if extra := [flag_of(axis)] if axis in ("commit", "install") else extra:
        raise UsageError(f"{extra[0]} needs a matrix.yaml, and there is none here. Name one with --matrix.")
    chosen = Selector.from_options(options.selectors(), project.tables).axes
    if several := [name for name, values in chosen.items() if len(values) > 1]:
        raise UsageError(f"bisect takes one cell, so give one value of {flag_of(several[0])}.")
    axes = {name: next(iter(values)) for name, values in chosen.items()}
    if not axes.keys() & {"gpu", "cpu"}:
        gpus = [key for gpu in project.local.host.gpus for key in project.tables.keys_for(gpu.name)]
        axes |= {"gpu": gpus[0]} if gpus else {"cpu": "native"}
    return axes


def _varied(project: Project, options: BisectOptions, shared: Variant, axis: str) -> list[Build]:
    values = [v for text in listed(getattr(options, axis)) for v in _values(text, axis, project.tables)]
    builds = []
    for value in values:
        variant = shared.model_copy(update={"axes": shared.axes | {axis: value}})
        try:
            variant.document()
        except ValidationError as error:
            raise UsageError(
                f"{flag_of(axis)} {value}: {error.errors()[0]['msg'].partition(', ')[2]}"
            ) from None
        builds.append(Build(title=f"{LIBRARIES.get(axis, axis)} {value}", variant=variant))
    return builds


def _values(text: str, axis: str, tables: Tables) -> Sequence[str]:
    """A range has its ends, and the versions between them that the table of releases knows."""
    if ".." not in text:
        return [text]
    ends = [end.strip().removeprefix("v") for end in text.split("..")]
    if axis == "install" or len(ends) != 2 or not all(re.fullmatch(_VERSION, end) for end in ends):
        raise UsageError(f"{flag_of(axis)}: '{text}' is not a range of versions, such as 2.1.2..2.13.0.")
    order = release_of if axis == "torch" else lambda version: (*numbers(version), 0)[:3]
    low, high = sorted(map(order, ends))
    between = {order(version): version for version in tables.versions(axis) if low < order(version) < high}
    inner = [between[key] for key in sorted(between, reverse=order(ends[0]) == high)]
    return [ends[0], *inner, ends[1]]


def _commits(project: Project, shared: Variant, given: str) -> list[Build]:
    ends = given.split("..")
    if len(ends) != 2 or not all(ends) or ends[1].startswith("."):
        raise UsageError(f"--commit: '{given}' is not a range, such as v2.7.0..main.")
    if shared.axes.get("build") != "source":
        raise UsageError("--commit needs a cell with 'build: source'.")
    source = project.provisioner.sources.get(shared.axes.get("source", DEFAULT_SOURCE), Source())
    builds = []
    for commit in commits_between(project.provisioner.url_of(source), ends[0], ends[1], cache_folder()):
        axes = dict(shared.axes)
        if commit.version and numbers(commit.version)[:2] != numbers(axes["torch"])[:2]:
            axes["torch"] = ".".join(map(str, release_of(commit.version)))  # a build checks that they agree
        variant = shared.model_copy(update={"commit": commit.id, "axes": axes})
        builds.append(Build(title=f"{commit.id[:12]} ({commit.subject[:80]})", variant=variant))
    return builds
