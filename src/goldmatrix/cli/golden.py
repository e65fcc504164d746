"""The ``golden`` commands."""

from pathlib import Path
from typing import Annotated

import typer

from goldmatrix.cli.options import JSON, PLACES, command, flag, many, one
from goldmatrix.goldens.options import BundleOptions, DiffOptions, GcOptions, LockOptions

LOCKS = {
    "target": many("--target", "NAME", "Only this target's locks, such as sm80-tf32 or 'sm80-*'."),
    "suite": many("--suite", "NAME", "Only this suite's locks."),
}
KEYWORD = {"keyword": many("-k", "TEXT", "Only the cases whose id contains this.")}
REVISIONS = {
    "revisions": Annotated[
        list[str] | None,
        typer.Argument(metavar="[OLD] [NEW]", help="As for git diff. Default: HEAD, and the work tree."),
    ]
}
BUNDLE = {"bundle": Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder, or a .tar file.")]}
REPLACING = {"replace": flag("--replace", "Where the bundle has other tensors for a case, take them.")}
DELETING = {
    "grace": one(
        float,
        "--grace",
        "DAYS",
        "Keep packs uploaded or pinned this recently. Default: 30.",
        min=0,
        max=10000,
    ),
    "delete": flag("--delete", "Really delete the unused packs."),
    "not_shared": flag(
        "--not-shared", "No other repository uses the store: take every pack that this one once pinned."
    ),
}

app = typer.Typer(no_args_is_help=True, help="Manage the goldens and their store.")


@command(app, "list", LOCKS, KEYWORD, PLACES, JSON)
def list_(options: LockOptions) -> None:
    """Say what each lock holds, or with -k, who recorded each case."""
    from goldmatrix.goldens.listing import list_locks
    from goldmatrix.project.project import Project
    from goldmatrix.report.golden import show_locks

    raise typer.Exit(show_locks(list_locks(Project(options), options), as_json=options.json))


@command(app, "diff", REVISIONS, LOCKS, KEYWORD, PLACES, JSON)
def diff_(options: DiffOptions) -> None:
    """Say by how much the goldens moved between two git revisions, and why."""
    from goldmatrix.goldens.diff import diff
    from goldmatrix.project.project import Project
    from goldmatrix.report.golden_diff import show_revisions

    found = diff(Project(options, writing=True), options)
    raise typer.Exit(show_revisions(found, as_json=options.json))


@command(app, "verify", LOCKS, PLACES)
def verify_(options: LockOptions) -> None:
    """Download every pinned pack, and check all its tensors."""
    from goldmatrix.goldens.listing import chosen_locks
    from goldmatrix.goldens.verify import verify
    from goldmatrix.project.project import Project
    from goldmatrix.report.golden import show_verification

    project = Project(options)
    raise typer.Exit(show_verification(verify(chosen_locks(project.golden, options), project.archive)))


@command(app, "export", BUNDLE, LOCKS, PLACES)
def export(options: BundleOptions) -> None:
    """Write the locks, their packs and tolerances.yaml to a bundle that needs no network."""
    from goldmatrix.core.console import show
    from goldmatrix.core.sentences import counted
    from goldmatrix.goldens import bundles
    from goldmatrix.project.project import Project
    from goldmatrix.report import wording

    files = bundles.export_bundle(Project(options), options)
    locks, packs = (sum(name.endswith(suffix) for name in files) for suffix in (".lock", ".safetensors"))
    size = wording.size(sum(path.stat().st_size for path in files.values()))
    show(f"{options.bundle}: {counted(locks, 'lock')} and {counted(packs, 'pack')}, {size}")


@command(app, "import", BUNDLE, LOCKS, PLACES, REPLACING)
def import_(options: BundleOptions) -> None:
    """Add a bundle's locks to the golden folder, and its packs to the store."""
    from goldmatrix.goldens import bundles
    from goldmatrix.project.project import Project
    from goldmatrix.report.golden import show_imported

    project = Project(options, writing=True)
    raise typer.Exit(show_imported(bundles.import_bundle(project, options), str(project.archive.store)))


@command(app, "gc", PLACES, DELETING, JSON)
def gc(options: GcOptions) -> None:
    """Find the packs that this repository alone once pinned. It deletes nothing without --delete."""
    from goldmatrix.goldens.gc import collect_garbage
    from goldmatrix.project.project import Project
    from goldmatrix.report.golden import show_pack_usage

    usage = collect_garbage(Project(options, writing=True), options)
    raise typer.Exit(show_pack_usage(usage, as_json=options.json))
