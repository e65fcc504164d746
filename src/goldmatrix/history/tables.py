"""The three kinds of Parquet file in a history. docs/reference/formats.md describes them."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from goldmatrix.history.summary import CaseList, Entry, Margins, Run, Summary

FORMAT = 1
_FORMAT_KEY = b"goldmatrix_history"
_TEXTS = pa.map_(pa.string(), pa.string())
_OF_RUN = ("started", "finished", "folder", "commit")
_RUNS = pa.schema(
    {
        **dict.fromkeys(("run", *_OF_RUN), pa.string()),
        "parts": pa.list_(pa.string()),
        **dict.fromkeys(("cell", "node", "cases", "margins", "outcomes"), pa.string()),
        "is_whole": pa.bool_(),
        "stack": _TEXTS,
        "reasons": _TEXTS,
    }
)


def cases_file(cases: CaseList) -> bytes:
    return _file(pa.table({"case": pa.array(cases.ids, pa.string())}), use_dictionary=False)


def margins_file(margins: Margins) -> bytes:
    return _file(pa.table({"margin": margins}))


def run_file(summary: Summary, case_files: Mapping[CaseList, str], margins: str) -> bytes:
    """``case_files`` and ``margins`` are the names of the other files."""
    run = summary.run
    shared = {"run": run.id, **{n: getattr(run, n) for n in _OF_RUN}, "parts": run.parts, "margins": margins}
    rows = [
        shared
        | {name: getattr(entry, name) for name in ("cell", "node", "is_whole", "stack", "reasons")}
        | {"cases": case_files[entry.cases], "outcomes": entry.outcomes.decode()}
        for entry in summary.entries
    ]
    return _file(pa.Table.from_pylist(rows, _RUNS))


def _file(table: Any, **options: bool) -> bytes:
    content = io.BytesIO()
    table = table.replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
    pq.write_table(table, content, compression="zstd", write_statistics=False, **options)
    return content.getvalue()


def _table(content: bytes) -> Any:
    """Raises ValueError for a file that this release can't read."""
    table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    if (table.schema.metadata or {}).get(_FORMAT_KEY) != str(FORMAT).encode():
        raise ValueError("it needs a newer goldmatrix. Upgrade it")
    return table


def read_cases(content: bytes) -> Sequence[str]:
    ids: list[str] = _table(content)["case"].to_pylist()
    return ids


def read_margins(content: bytes) -> Margins:
    margins: Margins = _table(content)["margin"].to_numpy()
    return margins


class RunReader:
    """Most nights give the same outcomes on the same stack, so it keeps each of those once."""

    def __init__(self, cases: Callable[[str], CaseList], margins: Callable[[str], Margins]) -> None:
        self._cases, self._margins = cases, margins
        self._outcomes: dict[bytes, bytes] = {}
        self._stacks: dict[object, dict[str, str]] = {}

    def read(self, content: bytes) -> Summary:
        table = _table(content)
        (first,) = table.slice(0, 1).to_pylist()
        run = Run(id=first["run"], parts=first["parts"], **{name: first[name] for name in _OF_RUN})
        outcomes = table["outcomes"].cast(pa.binary()).to_pylist()
        rows = table.select(["cell", "node", "stack", "is_whole", "cases", "reasons"]).to_pylist()
        entries = [
            Entry(
                run=run,
                cell=row["cell"],
                node=row["node"],
                stack=self._stacks.setdefault(tuple(row["stack"]), dict(row["stack"])),
                is_whole=row["is_whole"],
                cases=self._cases(row["cases"]),
                outcomes=self._outcomes.setdefault(own, own),
                reasons=dict(row["reasons"]),
            )
            for row, own in zip(rows, outcomes, strict=True)
        ]
        margins = first["margins"]
        return Summary(run, entries, lambda: self._margins(margins))
