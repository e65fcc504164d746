"""Starts a project: a matrix, an example suite, and a copy of the shipped goldens."""

import json
from pathlib import Path

from goldmatrix.errors import UsageError
from goldmatrix.files import replacing, shipped
from goldmatrix.matrix import json_schema

_IGNORED = ("/runs/", ".updating")


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def init(folder: Path) -> None:
    """Never replaces a file."""
    if (folder / "matrix.yaml").exists():
        raise UsageError(
            f"{folder / 'matrix.yaml'} exists, so this is a project already. Nothing was changed."
        )
    files = {Path("matrix.schema.json"): schema_text().encode()}
    # matrix.yaml comes last, so an init that was cut short can be run again.
    for source, place in (
        (shipped("golden"), Path("golden")),
        (Path(__file__).with_name("template"), Path()),
    ):
        for path in sorted(source.rglob("[!._]*.*"), reverse=True):
            if path.suffix != ".pyc":
                files[place / path.relative_to(source)] = path.read_bytes()
    for name, content in files.items():
        if not (folder / name).exists():
            with replacing(folder / name) as file:
                file.write(content)
    with (folder / ".gitignore").open("a+", encoding="utf-8", errors="replace") as ignore:
        ignore.seek(0)
        text = ignore.read()
        lines = [f"{line}\n" for line in _IGNORED if line not in text.split()]
        ignore.writelines(["\n" * (text[-1:] not in ("", "\n")), *lines])
