"""``goldmatrix history`` on runs' folders, and on a history in a folder."""

import hashlib
import io
import json
import shutil

import pyarrow.parquet as pq

from support.nights import cell, line, night, saved
from support.workspace import FIXTURES, MATRIX


def test_folders_are_read_in_the_order_of_their_times_and_each_once(workspace):
    nights = line(drivers="aabb", x="..FF", y="FF..")
    nights[1].started = "2026-03-02T23:00:00+11:00"
    runs = workspace.folder / "runs"
    saved(nights, runs)
    (runs / "day1").rename(runs / "z")
    (runs / "latest").symlink_to("day4")
    shutil.copytree(runs / "day3", runs / "a copy")
    (runs / "empty").mkdir()
    phrases = [
        "(4 runs from",
        "last good: 2026-03-02 12:00, run day2, runs/day2",
        "driver a → b",
        "FIXED mine::y",
    ]
    workspace("history", "runs").expect(0, *phrases, "Page: runs/history.html")
    workspace("history", *runs.iterdir()).expect(0, *phrases)

    found = workspace("history", "runs", "--json", "-k", "::X", "--since", "2026-03-03").expect(0).json
    assert (found["runs"], found["fixed"], found["failing"][0]["last_good"]) == (2, [], None)
    (runs / "day2" / "results.json").write_text("{")
    workspace("history", "runs").expect(3, "day2/results.json: not the results of a run", "run day1")


def test_mistakes(workspace):
    saved(line(x="."), workspace.folder)
    workspace("history").expect(2, "there is no history. Add 'history: FOLDER'")
    workspace("history", "--history", "typo").expect(3, "there is no run in")
    workspace("history", "day1", "day2").expect(2, "day2 doesn't exist")
    workspace("history", "day1", "--cell", "a10").expect(2, "Did you mean 'a100'?")
    workspace("history", "day1", "-k", "nothing").expect(2, "is part of no case's id")
    workspace("history", "day1", "--since", "3/1").expect(2, "not a date")
    workspace("history", "day1", "--html", "matrix.yaml").expect(2, "would be lost")
    workspace.write("matrix.yaml", f"history: https://user:hunter2@example.org\n{MATRIX}")
    assert "hunter2" not in workspace("run").expect(2, "matrix.yaml:1: the history must be s3://").text


def test_a_run_of_the_last_release_appears(workspace):
    old = shutil.copytree(FIXTURES / "format-1" / "run", workspace.folder / "old")
    later = json.loads((old / "results.json").read_text())
    later["started"], later["cells"][0]["cases"][0]["verdict"] = "2030-01-01T00:00:00+00:00", "failed"
    workspace.write("later/results.json", json.dumps(later))
    for _ in range(2):
        workspace("history", "--add", "--history", "kept", "old", "later").expect(0, "Added 2 runs")
    for source in (["later", "old"], ["--history", "kept"]):
        found = workspace("history", "--json", *source).expect(0).json
        assert (found["runs"], found["failing"][0]["last_good"]["folder"]) == (2, str(old))


def test_a_history_of_format_1_opens_and_a_newer_file_is_named(workspace):
    kept = shutil.copytree(FIXTURES / "history-1", workspace.folder / "kept")
    workspace("history", "--history", "kept").expect(0, "STILL FAILING mine::x", "driver a → b", "(3 runs")
    table, content = pq.read_table(min(kept.glob("runs/*"))), io.BytesIO()
    pq.write_table(table.replace_schema_metadata({"goldmatrix_history": "2"}), content)
    digest = hashlib.sha256(content.getvalue()).hexdigest()[:32]
    (kept / "runs" / f"20300101-000000-{digest}.parquet").write_bytes(content.getvalue())
    workspace("history", "--history", "kept").expect(3, "needs a newer goldmatrix", "(3 runs")


def test_report_adds_to_the_history_only_if_it_is_asked_to(workspace):
    workspace.write("matrix.yaml", f"history: kept\n{MATRIX}")
    weeks = saved(line(x=".F"), workspace.folder)
    workspace("report", *weeks).expect(1, "'goldmatrix history RUN...' shows what changed")
    assert not (workspace.folder / "kept").exists()
    workspace("report", weeks[0], "--add-to-history").expect(0)
    other = saved([night(2, cell({}, name="h100"), id="other")], workspace.folder)
    for _ in range(2):  # as when GitLab retries the job
        workspace("report", weeks[1], *other, "--add-to-history").expect(1, "History: 1 new (2 runs")
    assert workspace("history", "--json").json["runs"] == 2


def test_a_history_needs_no_cache(workspace):
    workspace.environment["GOLDMATRIX_CACHE"] = str(workspace.write("a file", ""))
    workspace("history", "--add", "--history", "kept", *saved(line(x="F"), workspace.folder)).expect(0)
    workspace("history", "--history", "kept").expect(0, "NEW mine::x")
