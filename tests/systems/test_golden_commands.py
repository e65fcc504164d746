"""The ``golden`` commands, on a real S3 server and real git repositories."""

import gzip
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch

from goldmatrix.portable.tensors import path_in, save
from goldmatrix.store import Archive, open_store
from goldmatrix.worker.cases.outputs import capture
from support import servers
from support.git import commit_all, git
from support.workspace import FIXTURES, PRODUCT, Workspace

SUM = """
@case
def total(t):
    return t.randn(32, 100_000).sum(1) * (1 + 2e-7 * (planted() != 1))
"""
CASES = "mine::product[float32]", "mine::total[float32]"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Tagged v1. On main, a library's change replaced one golden, and moved the other within its limit."""
    project = Workspace(tmp_path_factory.mktemp("recorded") / "project")
    project.write(".gitignore", "runs\npacks\n.updating\n")
    project.suite(PRODUCT, SUM)
    project("update-golden", "--by", "ada").expect(0, "2 added")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z")
        commit_all(project.folder)
    git(project.folder, "tag", "-a", "-m", "v1", "v1")
    reason = ["--by", "bo", "--reason", "a new gain", "--threads", "1"]
    project("update-golden", *reason, "-k", "product", "--new-reference", PLANTED="1.01").expect(
        0, "1 replaced"
    )
    project("update-golden", *reason, "-k", "total", PLANTED="1.01").expect(0, "1 accepted")
    commit_all(project.folder)
    return project


@pytest.fixture
def project(workspace, recorded):
    return workspace.copy_of(recorded)


@pytest.fixture
def on_s3(project, bucket):
    for pack in (project.folder / "golden/packs").iterdir():
        bucket.client.upload_file(str(pack), bucket.name, f"goldens/{pack.name}")
    shutil.rmtree(project.folder / "golden/packs")
    project.environment["GOLDMATRIX_STORE"] = bucket.url
    return project


def pack_of(project, case):
    return f"{project.entries()[case]['tensors']['pack']}.safetensors"


def test_list_says_who_recorded_what(project):
    rows = project("golden", "list", "--json").expect(0).json["goldens"]
    assert [(row["target"] == "reference", row["cases"], row["accepted"]) for row in rows] == [
        (True, 2, 0),
        (False, 2, 1),
    ]
    project("golden", "list", "-k", "PRODUCT", "--target", "*-strict").expect(
        0, CASES[0], "by bo: a new gain"
    )
    project("golden", "list", "--suite", "mien").expect(2, "Did you mean 'mine'?")
    project("golden", "list", "--golden", "nothing").expect(2, "nothing doesn't exist")


def test_diff_gives_numbers_grouped_by_cause(on_s3):
    phrases = ["REPLACED 2 lock lines: threads 2 → 1", "By bo: a new gain", "1.01 times what they were"]
    for revisions in (["v1", "main"], ["v1..main"], ["v1...HEAD"], ["v1"]):
        on_s3("golden", "diff", *revisions).expect(
            0, *phrases, "128 of 128 elements", "2 replaced, 1 accepted"
        )
    changes = on_s3("golden", "diff", "main", "v1", "--json", "-k", "product").expect(0).json["changes"]
    assert [1 + change["outputs"][0]["difference"]["amount"] for change in changes] == pytest.approx(
        [1 / 1.01] * 2
    )
    on_s3("golden", "diff").expect(0, "No golden changed.")

    shutil.rmtree(on_s3.folder / "golden/reference")
    on_s3("golden", "diff").expect(0, "REMOVED 2 lock lines", f"reference: {', '.join(CASES)}")
    on_s3("golden", "diff", "v2").expect(2, "'v2' is no branch, tag or commit")
    on_s3("golden", "diff", "v1", "main", "--store", "empty").expect(
        3, "Not compared: the store empty has no"
    )


def test_verify_asks_the_store_and_not_the_cache(on_s3, bucket):
    on_s3("golden", "export", "fills-the-cache.tar").expect(0)
    on_s3("golden", "verify").expect(0, "WHOLE: the 4 packs of 2 locks")
    for unreachable in (
        {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{servers.free_port()}", "AWS_MAX_ATTEMPTS": "1"},
        {"AWS_SECRET_ACCESS_KEY": "wrong"},
        {"GOLDMATRIX_STORE": "not-mounted"},
    ):
        text = on_s3("golden", "verify", **unreachable).expect(3, "NOT CHECKED", "NOT VERIFIED").text
        assert not re.search("LOST|INCOMPLETE|delete", text)
    spoilt, lost = (f"goldens/{pack_of(on_s3, case)}" for case in CASES)
    bucket.client.put_object(Bucket=bucket.name, Key=spoilt, Body=b"other bytes")
    bucket.client.delete_object(Bucket=bucket.name, Key=lost)
    on_s3("golden", "verify").expect(
        3, f"LOST {CASES[0]}", "is corrupt", f"LOST {CASES[1]}", "has no", "2 cases"
    )

    on_s3("golden", "import", "fills-the-cache.tar").expect(0, "2 unchanged", "No lock changed")
    on_s3("golden", "verify").expect(0)
    (lock,) = on_s3.folder.glob("golden/*-strict/mine.lock")
    lock.write_text(lock.read_text().replace(on_s3.entries()[CASES[0]]["tensors"]["digest"], "0" * 32))
    on_s3("golden", "verify").expect(3, f"lacks {'0' * 32}")


def test_a_bundle_from_s3_validates_a_build_with_no_network(on_s3, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"], capture_output=True).returncode:
        servers.missing("this machine allows no network namespace")
    on_s3("golden", "export", tmp_path / "bundle.tar.gz").expect(0, "2 locks and 4 packs")
    offline = Workspace(tmp_path / "far" / "away")
    (offline.folder / "matrix.yaml").unlink()
    offline.command = ["unshare", "--map-root-user", "--net", *offline.command]
    servers.call("tar", "-xf", tmp_path / "bundle.tar.gz", "-C", offline.folder.parent)
    validate = ["validate", "--python", sys.executable, "--suite", on_s3.folder / "suites/mine.py"]

    done = offline(*validate, "--golden", "..", "--require-golden", PLANTED="1.0100001").expect(0)
    assert done.cases["product"]["verdict"] == "close"
    assert done.cases["product"]["evidence"] == ["golden", "reference"]
    offline(*validate, "--golden", "..", PLANTED="1.02").expect(1, f"FAILED {CASES[0]}")
    # Without the bundle's packs it would need the network, and has none.
    store = ["--golden", on_s3.folder / "golden", "--store", on_s3.environment["GOLDMATRIX_STORE"]]
    offline(*validate, *store, PLANTED="1.02", AWS_MAX_ATTEMPTS="1").expect(3, "can't read the store")


def test_import_adds_and_accepts_but_replaces_only_when_asked(project):
    project("golden", "export", "new").expect(0)
    project("golden", "export", "new").expect(2, "new exists")
    assert not (project.folder / "new/known-issues.yaml").exists()
    latest = project.locks()
    git(project.folder, "checkout", "v1", "--", "golden")
    project("golden", "import", "new").expect(1, "1 accepted, 1 refused", f"REFUSED {CASES[0]} (reference)")
    assert project.entries()[CASES[0]]["recorded"]["by"] == "ada"
    project("golden", "import", "new", "--replace").expect(0, "1 replaced, 1 unchanged")
    assert project.locks() == latest

    project.write("new/tolerances.yaml", "limits: {element: 20}")
    project("golden", "import", "new").expect(0, "tolerances.yaml differs")
    assert not (project.folder / "golden/tolerances.yaml").exists()
    project("golden", "import", "new", "--golden", "fresh").expect(0, "2 added")
    assert (project.folder / "fresh/tolerances.yaml").read_text() == "limits: {element: 20}"
    project("golden", "verify", "--golden", "fresh").expect(0)
    (project.folder / "new/reference/mine.lock").unlink()
    project("run", "--golden", "new").expect(2, "has lost reference/mine.lock")


def test_a_damaged_bundle_imports_nothing_and_none_writes_outside_its_folder(project, tmp_path):
    project("golden", "export", "whole.tar").expect(0)
    whole = (project.folder / "whole.tar").read_bytes()
    with tarfile.open(project.folder / "whole.tar") as archive:
        members = archive.getmembers()
    pack = next(member for member in members if member.name.startswith("packs/"))
    damaged = {
        "not a whole tar file": whole[: pack.offset_data + 10],
        "has lost": whole[: members[-1].offset],
        "is corrupt": whole[: pack.offset_data] + b"?" + whole[pack.offset_data + 1 :],
        "Upgrade it": whole.replace(b'"goldmatrix_bundle": 1', b'"goldmatrix_bundle": 2'),
    }
    for message, content in damaged.items():
        (project.folder / "damaged.tar").write_bytes(content)
        project("golden", "import", "damaged.tar", "--golden", "fresh").expect(
            2 + ("corrupt" in message), message
        )
        assert not (project.folder / "fresh").exists()

    (tmp_path / "scratch").mkdir()
    with tarfile.open(project.folder / "whole.tar", "a") as archive:
        link = tarfile.TarInfo("linked")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../out.lock", "a/../../out.lock", f"{tmp_path}/out.lock", "../../out.lock"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    project("golden", "import", "whole.tar", "--golden", "fresh", TMPDIR=str(tmp_path / "scratch")).expect(0)
    assert not list(tmp_path.rglob("out.lock"))


def test_a_bundle_of_format_1_opens_and_export_replaces_only_a_bundle(workspace):
    bundle = Path(shutil.copy(FIXTURES / "format-1" / "bundle.tar.gz", workspace.folder))
    workspace("golden", "import", bundle).expect(0, "2 added")
    workspace("golden", "verify").expect(0)
    issues = workspace.write("golden/known-issues.yaml", "issues: []")
    workspace("golden", "export", bundle).expect(0)

    notes, extended, link = (
        workspace.write("notes.tar", "mine"),
        bundle.with_name("more.tar"),
        bundle.with_name("link.tar"),
    )
    extended.write_bytes(gzip.decompress(bundle.read_bytes()))
    with tarfile.open(extended, "a") as archive:
        archive.add(notes, "notes.txt")
    link.symlink_to("nowhere")
    for path in (notes, extended, link):
        workspace("golden", "export", path).expect(2, f"{path} exists")
    assert (notes.read_text(), link.is_symlink()) == ("mine", True)
    with tarfile.open(extended) as archive:
        assert archive.extractfile("notes.txt").read() == b"mine"
        assert archive.extractfile("known-issues.yaml").read() == issues.read_bytes()


def test_gc_keeps_what_any_branch_or_tag_pins_what_is_young_and_what_was_never_pinned(on_s3, bucket):
    def unused(*options):
        return set(on_s3("golden", "gc", "--json", *options).expect(0).json["unused"])

    others = {
        f"goldens/below/{'b' * 64}.safetensors",
        "goldens/notes.txt",
        f"goldens2/{'c' * 64}.safetensors",
    }
    for key in others:
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"x")
    before, replaced = set(bucket.keys()), {f"goldens/{pack_of(on_s3, CASES[0])}"}
    replaced.add(f"goldens/{on_s3.entries('reference')[CASES[0]]['tensors']['pack']}.safetensors")
    git(on_s3.folder, "checkout", "--orphan", "empty")
    git(on_s3.folder, "rm", "-rf", "golden")
    commit_all(on_s3.folder)
    assert unused("--grace", "0", "--not-shared") == set()
    git(on_s3.folder, "branch", "-D", "main")
    assert unused("--not-shared") == set()
    # These packs were copied to the bucket, so nothing says who else did that.
    on_s3("golden", "gc", "--grace", "0", "--delete").expect(0, "Kept 2 packs", "--not-shared")
    on_s3("golden", "gc", "--grace", "0", "--not-shared").expect(0, "A dry run")
    assert set(bucket.keys()) == before
    stranger = f"goldens/{'a' * 64}.safetensors"
    bucket.client.put_object(Bucket=bucket.name, Key=stranger, Body=b"x")
    on_s3("golden", "gc", "--grace", "0", "--not-shared", "--delete").expect(0, "deleted")
    assert set(bucket.keys()) == before - replaced | {stranger}


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_gc_deletes_no_pack_that_another_project_may_pin(kind, tmp_path, request):
    location = request.getfixturevalue("bucket").url if kind == "s3" else str(tmp_path / "store")
    store = open_store(location, tmp_path)

    def new_project(name):
        project = Workspace(tmp_path / name)
        project.environment["GOLDMATRIX_STORE"] = location
        project.write("README", name)
        commit_all(project.folder)
        return project

    def record(project, number):
        digest = save(tmp_path, capture({"y": torch.full((2,), number)}))
        archive = Archive(project.folder / "golden", store, tmp_path / "cache")
        return archive.publish({digest: path_in(tmp_path, digest)})[digest]

    def pin(project, *packs):
        project.write("golden/reference/mine.lock", "".join(f'{{"pack":"{pack}"}}\n' for pack in packs))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z")
            commit_all(project.folder)

    def deleted_by(project):
        before = {holding.pack for holding in store.holdings()}
        project("golden", "gc", "--grace", "0", "--delete").expect(0)
        return before - {holding.pack for holding in store.holdings()}

    ours, theirs = new_project("ours"), new_project("theirs")
    only_theirs, recorded_first_by_them = record(theirs, 0), record(theirs, 1)
    alone, recorded_by_both, imported, copied, current = (record(ours, number) for number in range(2, 7))
    assert (record(ours, 1), record(theirs, 3)) == (recorded_first_by_them, recorded_by_both)
    file = tmp_path / "pack"
    for pack in (imported, copied):
        with file.open("wb") as into:
            store.download(pack, into)
        if pack == imported:
            Archive(theirs.folder / "golden", store, tmp_path / "cache").adopt({pack: file})
        else:
            time.sleep(0.02)  # a file's time is coarse
            store.upload(pack, file, "")  # as a program that leaves no mark does
    pin(ours, alone, recorded_first_by_them, recorded_by_both, imported, copied)
    pin(ours, current)
    assert deleted_by(ours) == set()  # whoever pins only_theirs may have copied our locks

    store.delete(only_theirs)
    pin(theirs, alone, current)  # copied lines
    pin(theirs, recorded_first_by_them, recorded_by_both, imported, copied)
    assert deleted_by(theirs) == set()
    git(tmp_path, "clone", ours.folder, "clone")
    clone = Workspace(tmp_path / "clone")
    clone.environment = ours.environment
    assert deleted_by(clone) == {alone}
    record(ours, 7)  # an update that was never committed
    pin(ours, alone := record(ours, 8))
    pin(ours, current)
    assert deleted_by(ours) == {alone}


def test_gc_keeps_an_old_pack_while_a_revert_or_a_merge_may_need_it(project):
    def unused(grace):
        return {
            f"{pack}.safetensors"
            for pack in project("golden", "gc", "--json", "--grace", grace).json["unused"]
        }

    replaced = pack_of(project, CASES[0])
    for pack in (project.folder / "golden/packs").iterdir():
        os.utime(pack, (0, 0))
    git(project.folder, "checkout", "v1", "--", "golden")
    commit_all(project.folder)
    time.sleep(1)  # git's clock counts whole seconds
    assert unused(30) == set()
    assert replaced in unused(0)
    project.write("untracked/target/mine.lock", f'<<<<<<< HEAD\n"pack":"{replaced[:64]}"')
    assert replaced not in unused(0)


def test_gc_refuses_a_lock_that_it_cannot_read_but_not_another_programs_binary_lock(project):
    project.write("old/target/mine.lock", "")
    lock = project.folder / "old/target/mine.lock"
    lock.write_bytes(b"\xff\xfe\0\1")
    project("golden", "gc").expect(0)
    lock.write_bytes('{"goldmatrix_lock":1}'.encode("utf-16"))
    project("golden", "gc").expect(2, "old/target/mine.lock:1: not UTF-8")
    for _ in ("with the lock", "without it"):
        commit_all(project.folder)
        lock.unlink(missing_ok=True)
        project("golden", "gc").expect(2, "old/target/mine.lock:1: not UTF-8")


def test_gc_refuses_a_clone_that_could_miss_a_pin(on_s3, bucket, tmp_path):
    git(on_s3.folder, "branch", "ahead", git(on_s3.folder, "commit-tree", "-m", "x", "HEAD^{tree}").strip())
    for name, option, message in (
        ("a", "--depth=1", "is shallow"),
        ("b", "--single-branch", "lacks refs/heads/ahead"),
    ):
        git(tmp_path, "clone", option, on_s3.folder.as_uri(), name)
        on_s3("golden", "gc", "--golden", tmp_path / name / "golden", "--delete").expect(2, message)
    git(tmp_path / "b", "fetch", "--tags", "origin", "+refs/heads/*:refs/remotes/origin/*")
    on_s3("golden", "gc", "--golden", tmp_path / "b" / "golden").expect(0)
    git(tmp_path / "b", "remote", "set-url", "origin", tmp_path / "gone")
    on_s3("golden", "gc", "--golden", tmp_path / "b" / "golden").expect(3, "git ls-remote failed")

    bucket.client.put_object(Bucket=bucket.name, Key=f"theirs/{'a' * 64}.safetensors", Body=b"x")
    theirs = ["--store", f"s3://{bucket.name}/theirs", "--grace", "0", "--delete"]
    on_s3("golden", "gc", *theirs).expect(2, "that is not its store")
    on_s3("golden", "gc", "--grace", "nan").expect(2, "--grace")
    on_s3("golden", "gc", "--golden", tmp_path / "nowhere").expect(2, "must be in a git repository")
