"""The ``golden`` commands."""

import typer

from goldmatrix.cli.options import (
    BUNDLE,
    JSON,
    KEYWORD,
    LOCKS,
    PLACES,
    REPLACING,
    REVISIONS,
    SWEEPING,
    taking,
)
from goldmatrix.workflow.request import Request

app = typer.Typer(
    no_args_is_help=True, help="List, compare, verify, move or tidy the goldens and their store."
)


@app.command("list")
@taking(LOCKS, KEYWORD, PLACES, JSON)
def survey(request: Request) -> None:
    """Say what each lock holds, or with -k, who recorded each case."""
    from goldmatrix.report import show_shelf
    from goldmatrix.workflow.golden import shelf
    from goldmatrix.workflow.project import Project

    raise typer.Exit(show_shelf(shelf.survey(Project(request), request), as_json=request.json))


@app.command("diff")
@taking(REVISIONS, LOCKS, KEYWORD, PLACES, JSON)
def diff(request: Request) -> None:
    """Say by how much the goldens moved between two git revisions, and why."""
    from goldmatrix.report import show_revisions
    from goldmatrix.workflow.golden import revisions
    from goldmatrix.workflow.project import Project

    found = revisions.diff(Project(request, writing=True), request)
    raise typer.Exit(show_revisions(found, as_json=request.json))


@app.command("verify")
@taking(LOCKS, PLACES)
def verify(request: Request) -> None:
    """Download every pinned pack, and check all its tensors."""
    from goldmatrix.report import show_audit
    from goldmatrix.workflow.golden import shelf
    from goldmatrix.workflow.project import Project

    project = Project(request)
    raise typer.Exit(show_audit(shelf.audit(shelf.chosen_locks(project.golden, request), project.archive)))


@app.command("export")
@taking(BUNDLE, LOCKS, PLACES)
def export(request: Request) -> None:
    """Write the locks, their packs and the policy to a bundle that needs no network."""
    from goldmatrix.report import show, wording
    from goldmatrix.workflow.golden import transfer
    from goldmatrix.workflow.project import Project

    files = transfer.export(Project(request), request)
    locks, packs = (sum(name.endswith(suffix) for name in files) for suffix in (".lock", ".safetensors"))
    size = wording.size(sum(path.stat().st_size for path in files.values()))
    show(f"{request.bundle}: {wording.counted(locks, 'lock')} and {wording.counted(packs, 'pack')}, {size}")


@app.command("import")
@taking(BUNDLE, LOCKS, PLACES, REPLACING)
def bring_in(request: Request) -> None:
    """Add a bundle's locks to the golden folder, and its packs to the store."""
    from goldmatrix.report import show_imported
    from goldmatrix.workflow.golden import transfer
    from goldmatrix.workflow.project import Project

    project = Project(request, writing=True)
    raise typer.Exit(show_imported(transfer.bring_in(project, request), str(project.archive.store)))


@app.command("gc")
@taking(PLACES, SWEEPING, JSON)
def collect_garbage(request: Request) -> None:
    """Find the packs that this repository alone once pinned. It deletes nothing without --delete."""
    from goldmatrix.report import show_sweep
    from goldmatrix.workflow.golden.sweep import sweep
    from goldmatrix.workflow.project import Project

    raise typer.Exit(show_sweep(sweep(Project(request, writing=True), request), as_json=request.json))
