"""Starts a project: a matrix, an example suite, and a copy of the shipped goldens."""

import json
import os
from pathlib import Path

from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import MATRIX_FILES, replacing, shipped
from goldmatrix.matrix import json_schema

_IGNORED = ("/runs/", ".updating")


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def init(folder: Path) -> None:
    """It never replaces a file."""
    for matrix in (folder / name for name in MATRIX_FILES):
        if os.path.lexists(matrix):
            raise UsageError(f"{matrix} exists, so this is a project already. Nothing was changed.")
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
        # A new .yaml file would hide the user's .yml.
        if not any(os.path.lexists(folder / n) for n in (name, str(name).replace(".yaml", ".yml"))):
            with replacing(folder / name) as file:
                file.write(content)
    with (folder / ".gitignore").open("a+", encoding="utf-8", errors="replace") as ignore:
        ignore.seek(0)
        text = ignore.read()
        lines = [f"{line}\n" for line in _IGNORED if line not in text.split()]
        ignore.writelines(lines if text[-1:] in ("", "\n") else ["\n", *lines])
