"""The ``images`` commands."""

import typer

from goldmatrix.cli.options import BUILDING, ENGINE, JSON, MATRIX, MODE, STACKS, taking
from goldmatrix.workflow.request import Request

app = typer.Typer(no_args_is_help=True, help="Build, pull, push or list the images of the selected cells.")
_COMMON = (MODE, STACKS, ENGINE, MATRIX, JSON)


@app.command("build")
@taking(*_COMMON, BUILDING)
def build(request: Request) -> None:
    """Get each image that this machine lacks: from the registry, or else by building it."""
    _carry_out("build", request)


@app.command("pull")
@taking(*_COMMON)
def pull(request: Request) -> None:
    """Pull each image, even if this machine has one of that name."""
    _carry_out("pull", request)


@app.command("push")
@taking(*_COMMON)
def push(request: Request) -> None:
    """Push each built image to images.registry."""
    _carry_out("push", request)


@app.command("list")
@taking(*_COMMON)
def survey(request: Request) -> None:
    """Name each image and its cells, and say whether this machine has it."""
    _carry_out("list", request)


def _carry_out(command: str, request: Request) -> None:
    from goldmatrix.report import show_images
    from goldmatrix.workflow import images
    from goldmatrix.workflow.project import Project

    act = {"build": images.build, "pull": images.pull, "push": images.push, "list": images.survey}[command]
    raise typer.Exit(show_images(act(Project(request), request), as_json=request.json))
