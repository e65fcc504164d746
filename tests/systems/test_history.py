"""A history on a real S3 server, and the webhook."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from goldmatrix.history.storage import History
from goldmatrix.run.history_stage import consult_history
from goldmatrix.store import open_files
from support import servers
from support.git import commit_all
from support.nights import cell, line, night, saved, summaries
from support.workspace import MATRIX, Workspace, wait_until

SUITE = """
def night():
    return int(os.environ.get("NIGHT", 0))

def product(t, is_wrong):
    y = t.randn(16, 64) @ t.randn(64, 8)
    return y * 1.01 if is_wrong and t.dtype == torch.float32 else y

@case
def healthy(t):
    return product(t, False)

@case
def fault(t):
    return product(t, night() >= 12)

@case
def flaky(t):
    return product(t, night() in (3, 9, 16, 20, 27))

@case
def on_bad_node(t):
    return product(t, os.environ.get("SLURMD_NODENAME") == "n2")
"""


@pytest.fixture
def project(workspace, bucket):
    workspace.write("matrix.yaml", f"history: s3://{bucket.name}/history\n{MATRIX}")
    return workspace


def require_all_three(found):
    (failure,) = found["failing"]
    (flaky,), (node,) = found["flaky"], found["bad_nodes"]
    assert [failure["cases"], flaky["cases"], *node["cases"].values()] == [
        [f"mine::{name}[float32]"] for name in ("fault", "flaky", "on_bad_node")
    ]
    assert (found["runs"], failure["bad_runs"], flaky["bad_runs"], node["node"]) == (30, 19, 5, "n2")
    assert (found["fixed"], found["creeping"], found["problems"]) == ([], [], [])
    return failure


@pytest.mark.slow
def test_thirty_real_runs_name_the_fault_the_flaky_case_and_the_node(project):
    project.suite(SUITE)
    project("update-golden").expect(0, "4 added")
    ids = {
        day: project("run", NIGHT=str(day), SLURMD_NODENAME=f"n{day % 4}").results["id"]
        for day in range(1, 31)
    }
    for source in ([], ["runs"]):
        failure = require_all_three(project("history", "--json", *source).expect(0).json)
        assert (failure["last_good"]["id"], failure["first_bad"]["id"]) == (ids[11], ids[12])


def test_thirty_nights_name_them_too_and_each_night_says_what_is_new(project, bucket, tmp_path):
    cases = {
        "fault[float32]": "." * 11 + "F" * 19,
        "flaky[float32]": "".join(".F"[day in (3, 9, 16, 20, 27)] for day in range(1, 31)),
        "on_bad_node[float32]": (".F.." * 8)[:30],
    }
    files, new = open_files(f"s3://{bucket.name}/history", Path()), {}
    for results in line(nodes="1230", **cases):
        news = consult_history(files, results, tmp_path / results.id, add=True)
        new[results.id] = [case[6:-9] for failure in news.failing if failure.is_new for case in failure.cases]
    assert [day for day, names in new.items() if "fault" in names] == ["day12"]
    assert not any(new[f"day{day}"] for day in range(13, 31))
    assert require_all_three(project("history", "--json").expect(0).json)["first_bad"]["id"] == "day12"


def test_runs_lead_with_their_news_and_post_only_what_is_new(project, bucket):
    project.suite(SUITE)
    project.write(".gitignore", "runs")
    project("update-golden").expect(0)
    first = commit_all(project.folder)
    with servers.webhook() as (url, posts):
        project.environment |= {"GOLDMATRIX_WEBHOOK": f"{url}/hooks/s3cr3tpath", "SLURMD_NODENAME": "<!here>"}
        good = project("run", NIGHT="9", SLURMD_NODENAME="n1").expect(1, "last good: none in this history")
        assert (good.results["commit"], good.results["history"]["runs"]) == (first, 1)
        project.write("README", "a later commit")
        second = commit_all(project.folder)
        done = project("run", NIGHT="12").expect(1, "History: 1 new, 1 fixed (2 runs", "FIXED mine::flaky")
        changed = f"commit {first[:12]} → {second[:12]}; node n1 → "
        for text in (done.text, (done.folder / "report.md").read_text()):
            assert text.index("NEW mine::fault") < text.index(changed) < text.index("FAILED mine::fault")
            assert f"run {good.results['id']}, runs/{good.folder.name}" in text
        project("run", NIGHT="13").expect(1, "STILL FAILING mine::fault", "History: 1 still failing (3 runs")
    _, (path, message) = posts
    assert path == "/hooks/s3cr3tpath"
    assert list(message) == ["text"]
    assert "NEW mine::fault" in message["text"]
    assert "<" not in message["text"]

    done = project("run", NIGHT="16").expect(1, "The webhook got no message: ConnectionError")
    keys = bucket.keys()
    written = [path.read_bytes() for path in project.folder.rglob("runs/**/*") if path.is_file()]
    written += [bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read() for key in keys]
    assert not any(b"s3cr3tpath" in content for content in [done.text.encode(), *written])


def test_a_history_that_is_down_or_read_only_changes_no_verdict_and_gets_the_runs_later(
    project, bucket, minio
):
    project.suite(SUITE)
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    project("run", AWS_NO_SIGN_REQUEST="1").expect(
        0, "not in the history yet", "denies access to write", "PASSED"
    )
    assert not bucket.keys()
    with servers.webhook() as (url, posts):
        done = project("run", NIGHT="12", AWS_SECRET_ACCESS_KEY="wrong", GOLDMATRIX_WEBHOOK=url)
    assert done.expect(1, "History: not read").verdicts["fault"] == "failed"
    assert all(text in posts[0][1]["text"] for text in ("History: not read", "FAILED mine::fault"))
    down = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{servers.free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    elsewhere = project("run", NIGHT="13", **down).expect(1, "can't write the history", "--add RUN")
    project("history", **down).expect(3, "can't list the history")

    project("history", "--add", elsewhere.folder).expect(0, "Added 1 run")
    shutil.rmtree(project.environment["GOLDMATRIX_CACHE"])
    found = project("history", "--json").expect(0).json
    assert (found["runs"], found["failing"][0]["first_bad"]["id"]) == (3, done.results["id"])


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_eight_writers_at_once_and_one_that_is_killed_lose_nothing(kind, bucket, tmp_path):
    place = f"s3://{bucket.name}/history" if kind == "bucket" else str(tmp_path / "history")
    files, writers = open_files(place, Path()), []

    def start(number, count):
        nights = [
            night(day, cell({f"w{number}d{day}": "F"}, name=f"cell{number}"), id=f"{number}-{day}")
            for day in range(count)
        ]
        writer = Workspace(
            tmp_path / f"machine{number % 4 if number else 'alone'}" / "project"
        )  # pairs share a cache
        return writer, writer.start("history", "--add", "--history", place, *saved(nights, tmp_path / "runs"))

    killed, process = start(0, 60)
    wait_until(
        lambda: files.names("runs") and any(name.endswith(".parquet") for name in files.names("runs")),
        pause=0,
    )
    process.send_signal(signal.SIGSTOP)
    writers = [start(number, 5) for number in range(1, 9)]
    process.kill()
    assert killed.finish(process).code == -signal.SIGKILL
    for writer, own in writers:
        writer.finish(own).expect(0, "Added 5 runs")

    def read():
        found, problems = History(files).read()
        assert not problems
        assert all(len(summary.margins()) == 3 for summary in found)
        return {summary.run.id for summary in found}

    others = {f"{number}-{day}" for number in range(1, 9) for day in range(5)}
    assert others < read() < others | {f"0-{day}" for day in range(60)}
    killed("history", "--add", "--history", place, tmp_path / "runs" / "1-0").expect(0)
    assert read() == others | {f"0-{day}" for day in range(60)}


def test_a_damaged_file_is_named_and_the_rest_is_read(project, bucket):
    history = History(open_files(f"s3://{bucket.name}/history", Path()))
    for summary in summaries(line(x="..FF")):
        history.add(summary)
    history.send()
    key = min(filter(lambda key: "/runs/" in key, bucket.keys()))
    bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"PAR1")
    bucket.client.put_object(Bucket=bucket.name, Key="history/runs/notes.txt", Body=b"")
    project("history").expect(3, "is damaged", "(3 runs from", "STILL FAILING mine::x")
    bucket.client.delete_object(Bucket=bucket.name, Key=key)
    project("history", "--add", *saved(line(x="."), project.folder)).expect(0)
    assert project("history", "--json").expect(0).json["runs"] == 4
