"""The ``images`` commands."""

import typer

from goldmatrix.cli.options import JSON, MATRIX, MODE, STACKS, command, flag, one
from goldmatrix.project.options import ImageOptions

app = typer.Typer(no_args_is_help=True, help="Build, pull, push or list the cells' images.")
ENGINE = {
    "runtime": one(str, "--runtime", "NAME", "docker, podman or apptainer. Default: the first one here.")
}
BUILDING = {
    "rebuild": flag("--rebuild", "Build it anew on a newly pulled base, even if it exists."),
    "no_pull": flag("--no-pull", "Ask no registry for it, nor for a base that is here."),
}
_COMMON = (MODE, STACKS, ENGINE, MATRIX, JSON)


@command(app, "build", *_COMMON, BUILDING)
def build(options: ImageOptions) -> None:
    """Get each image that this machine lacks: from the registry, or else by building it."""
    _carry_out("build", options)


@command(app, "pull", *_COMMON)
def pull(options: ImageOptions) -> None:
    """Pull each image, even if this machine has one of that name."""
    _carry_out("pull", options)


@command(app, "push", *_COMMON)
def push(options: ImageOptions) -> None:
    """Push each built image to images.registry."""
    _carry_out("push", options)


@command(app, "list", *_COMMON)
def list_images(options: ImageOptions) -> None:
    """Name each image and its cells, and say whether this machine has it."""
    _carry_out("list", options)


def _carry_out(action: str, options: ImageOptions) -> None:
    from goldmatrix.project import images
    from goldmatrix.project.project import Project
    from goldmatrix.report.images import show_images

    actions = {"build": images.build, "pull": images.pull, "push": images.push, "list": images.list_images}
    raise typer.Exit(show_images(actions[action](Project(options), options), as_json=options.json))
