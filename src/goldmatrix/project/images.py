"""Builds, pulls, pushes and lists the images of the selected cells. It needs none of their hardware."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from goldmatrix.core.cell import ENGINES, Cell
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.files import cache_folder
from goldmatrix.core.options import listed
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import Image
from goldmatrix.matrix import Selector, require_matrix
from goldmatrix.project.options import ImageOptions
from goldmatrix.project.project import Project
from goldmatrix.project.selection import check_runtime, runner_of
from goldmatrix.runners.local.provisioner import stack_key
from goldmatrix.runtimes import ImageProvider


@dataclass
class ImageState:
    name: str = ""
    cells: list[str] = field(default_factory=list)
    runtime: str = ""
    image: Image | None = None  # if this machine has it
    fault: str = ""


@dataclass
class _Stack:
    cell: Cell  # one of the cells that share the image
    runtime: str  # empty for the first engine that is here
    state: ImageState


def build(project: Project, options: ImageOptions) -> list[ImageState]:
    def obtain(stack: _Stack, provider: ImageProvider) -> None:
        provider = replace(provider, rebuild=options.rebuild, asks_registry=not options.no_pull)
        stack.state.name = project.provisioner.image_name(stack.cell, provider)
        stack.state.image = project.provisioner.container(stack.cell, provider).image

    return _for_each(project, _stacks(project, options), obtain)


def pull(project: Project, options: ImageOptions) -> list[ImageState]:
    def download(stack: _Stack, provider: ImageProvider) -> None:
        stack.state.name = project.provisioner.image_name(stack.cell, provider)
        provider.pull(stack.state.name)
        stack.state.image = project.provisioner.container(stack.cell, provider).image

    stacks = _stacks(project, options)
    _require_registry(project, stacks)
    return _for_each(project, stacks, download)


def push(project: Project, options: ImageOptions) -> list[ImageState]:
    def upload(stack: _Stack, provider: ImageProvider) -> None:
        provisioner = project.provisioner
        stack.state.image = provider.push(provisioner.recipe(stack.cell), provisioner.images.registry)

    stacks = [stack for stack in _stacks(project, options) if not stack.cell.image]
    if not stacks:
        raise UsageError("the selected cells name ready images, which are not goldmatrix's to push.")
    _require_registry(project, stacks)
    return _for_each(project, stacks, upload)


def list_images(project: Project, options: ImageOptions) -> list[ImageState]:
    """Like ``plan``, it takes every cell by default, and it needs no engine."""
    stacks = _stacks(project, options, everything=True)
    for stack in stacks:
        with _noting_faults(stack.state):
            try:
                stack.state.runtime = project.provisioner.runtime_for(stack.cell, stack.runtime, ENGINES)
            except UnavailableError:
                if options.runtime:
                    raise
            stack.state.name = project.provisioner.known_image_name(stack.cell, stack.state.runtime)
            if stack.state.runtime:
                stack.state.image = project.provisioner.engine(stack.state.runtime).find(stack.state.name)
    return [stack.state for stack in stacks]


def _stacks(project: Project, options: ImageOptions, *, everything: bool = False) -> list[_Stack]:
    check_runtime(options, ENGINES)
    selector = Selector.from_options(options.selectors(), project.tables)
    everything = everything or options.all or bool(selector.axes or options.runner)
    matrix = require_matrix(project.matrix)
    stacks: dict[object, _Stack] = {}
    for cell in matrix.require(selector, listed(options.runner)):
        _, runner = runner_of(project, replace(options, here=not everything), cell)
        if not runner.is_installed and (
            everything or not (cell.build == "source" or project.local.host.lacks(cell))
        ):
            runtime = runner.runtime if runner.runtime in ENGINES else ""
            stack = stacks.setdefault((stack_key(cell), runtime), _Stack(cell, runtime, ImageState()))
            stack.state.cells.append(cell.id)
    if not stacks:
        raise UsageError(
            "the selected cells use their runner's python, and need no image. --runtime gives them one."
            if everything
            else "this machine has no cell with a pip or ready image to run. Select cells, or take --all."
        )
    return list(stacks.values())


def _require_registry(project: Project, stacks: list[_Stack]) -> None:
    matrix = require_matrix(project.matrix)
    if not matrix.settings.images.registry and not all(stack.cell.image for stack in stacks):
        raise matrix.document.fault(("images",), "there is no registry. Add images: {registry: HOST/PATH}.")


def _for_each(
    project: Project, stacks: list[_Stack], act: Callable[[_Stack, ImageProvider], None]
) -> list[ImageState]:
    """An image that fails doesn't stop the others."""
    progress, provisioner = Progress(), project.provisioner
    for number, stack in enumerate(stacks, 1):
        with (
            progress.working_on(f"[{number}/{len(stacks)}] {stack.cell.id}") as line,
            _noting_faults(stack.state),
        ):
            line.begin("working on its image")
            stack.state.runtime = provisioner.runtime_for(stack.cell, stack.runtime, ENGINES)
            stack.state.name = provisioner.known_image_name(stack.cell, stack.state.runtime)
            log = _new_log(stack.cell)
            act(stack, provisioner.provider(stack.state.runtime, log, line.say))
            log.unlink(missing_ok=True)
    return [stack.state for stack in stacks]


@contextlib.contextmanager
def _noting_faults(state: ImageState) -> Iterator[None]:
    try:
        yield
    except (UnavailableError, OSError) as error:
        state.fault = str(error)


def _new_log(cell: Cell) -> Path:
    (cache_folder() / "logs").mkdir(parents=True, exist_ok=True)
    return cache_folder() / "logs" / f"{cell.id}-{os.getpid()}.log"
