import json
import re

import pytest
import torch

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import save
from goldmatrix.store import Archive, Golden, Locks, Provenance, Stored, open_store
from goldmatrix.worker.cases.outputs import capture
from support import servers


class Place:
    """A store, and the means to damage it."""

    def __init__(self, folder, bucket=None):
        self.folder, self.bucket = folder, bucket

    def archive(self, cache="cache"):
        store = open_store(self.bucket.url if self.bucket else "store", self.folder)
        return Archive(self.folder / "golden", store, self.folder / cache)

    def publish(self, *values):
        digests = [save(self.folder, capture({"a/b": value})) for value in values]
        packs = self.archive().publish({digest: tensors.path_in(self.folder, digest) for digest in digests})
        return [Stored(digest=digest, pack=packs[digest]) for digest in digests]

    def replace(self, stored, content):
        name = f"{stored.pack}.safetensors"
        if self.bucket and content is None:
            self.bucket.client.delete_object(Bucket=self.bucket.name, Key=f"goldens/{name}")
        elif self.bucket:
            self.bucket.client.put_object(Bucket=self.bucket.name, Key=f"goldens/{name}", Body=content)
        elif content is None:
            (self.folder / "store" / name).unlink()
        else:
            (self.folder / "store" / name).write_bytes(content)


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return Place(tmp_path, request.getfixturevalue("bucket") if request.param == "s3" else None)


@pytest.fixture
def s3(tmp_path, bucket):
    return Place(tmp_path, bucket)


def test_what_is_published_comes_back_in_packs_of_bounded_size(place):
    stored = place.publish(*(torch.full((3 << 18,), float(n)) for n in range(5)), torch.ones(3 << 20))
    assert [s.pack for s in stored].count(stored[0].pack) == 2
    assert len({s.pack for s in stored}) == 4
    archive = place.archive()
    archive.prefetch(stored)
    assert [tensors.digest(archive.load(s)) for s in stored] == [s.digest for s in stored]
    assert place.publish(torch.ones(3 << 20)) == stored[-1:]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "has no "), (b"", "is corrupt"), (b"junk", "is corrupt")]
)
def test_a_missing_or_corrupt_pack_is_an_error_and_is_never_cached(place, content, message):
    (stored,) = place.publish(torch.ones(3))
    place.replace(stored, content)
    with pytest.raises(UnavailableError, match=message):
        place.archive().load(stored)
    assert list(place.folder.glob("cache/*")) == []


def test_a_damaged_cache_heals(s3):
    (stored,) = s3.publish(torch.ones(3))

    def downloaded():
        archive = s3.archive()
        assert archive.load(stored)["a/b"].values().tolist() == [1, 1, 1]
        return archive.downloaded_bytes

    size = downloaded()
    assert (size > 0, downloaded()) == (True, 0)
    next(s3.folder.glob("cache/*")).write_bytes(b"rot")
    assert downloaded() == size


def test_a_pack_past_the_multipart_threshold(s3):
    (stored,) = s3.publish(torch.arange(17 << 20, dtype=torch.int32))
    assert tensors.digest(s3.archive().load(stored)) == stored.digest


def test_anonymous_access_reads_and_cant_write(s3, monkeypatch):
    (stored,) = s3.publish(torch.ones(3))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UnavailableError, match="denies access to read without credentials"):
        s3.archive().load(stored)
    s3.bucket.allow_anonymous_reads()
    assert s3.archive().load(stored).keys() == {"a/b"}
    with pytest.raises(UnavailableError, match="denies access to write"):
        s3.publish(torch.zeros(3))


def test_wrong_keys_are_named_but_not_shown_and_can_be_left_unused(s3, minio, monkeypatch):
    (stored,) = s3.publish(torch.ones(3))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(UnavailableError, match="SignatureDoesNotMatch") as caught:
        s3.archive().load(stored)
    assert not re.search(f"hunter2|{minio.user}", str(caught.value))
    s3.bucket.allow_anonymous_reads()
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    assert s3.archive().load(stored).keys() == {"a/b"}


@pytest.mark.parametrize("faults", [["busy", "busy"], ["cut"], ["flip"]])
def test_a_passing_fault_is_retried(s3, minio, monkeypatch, faults):
    (stored,) = s3.publish(torch.ones(5000))
    s3.bucket.allow_anonymous_reads()
    with servers.faulty_proxy(minio.endpoint, faults) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert tensors.digest(s3.archive().load(stored)) == stored.digest
    assert faults == []


@pytest.mark.parametrize(
    "location", ["s3://user:hunter2@host/bucket", "https://user:hunter2@host/x", "s3://", "s3:/bucket"]
)
def test_a_bad_location_is_refused_without_repeating_it(tmp_path, location):
    with pytest.raises(UsageError, match="s3://BUCKET/PREFIX") as caught:
        open_store(location, tmp_path)
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def lock(tmp_path):
    locks = Locks(tmp_path)
    for case in ("mine::b[float32,text=é\u2028]", "mine::a[float32]"):
        stamp = Provenance(by="someone", at="2026-01-01T00:00:00Z", why="line\nbreak", stack={})
        stored = Stored(digest="a" * 32, pack="b" * 64)
        locks.goldens("sm80-tf32", "mine")[case] = Golden(
            case=case, inputs="1:0", source="0", tensors=stored, recorded=stamp
        )
    (changed,) = locks.changed()
    changed.save()
    return changed.path


def entries(lock):
    return Locks(lock.parents[1]).goldens("sm80-tf32", "mine")


def test_a_lock_is_a_sorted_line_for_each_case_however_it_was_saved(lock):
    header, *lines = lock.read_text().split("\n\n")
    assert (header, [json.loads(line)["case"][:7] for line in lines]) == (
        '{"goldmatrix_lock":1}',
        ["mine::a", "mine::b"],
    )
    clean = entries(lock)
    lock.write_bytes((lock.read_text() + "\n" + lines[0]).replace("\n", "\r\n").encode("utf-8-sig"))
    assert entries(lock) == clean


def test_a_lock_that_is_not_utf_8_is_refused(lock):
    lock.write_bytes(lock.read_text().encode("utf-16"))
    with pytest.raises(UsageError, match=r"mine\.lock:1: not UTF-8 text\. Save the file as UTF-8"):
        entries(lock)


def test_a_later_release_s_fields_survive_a_rewrite(lock):
    lock.write_text(lock.read_text().replace('"inputs"', '"later":[1],"inputs"'))
    locks = Locks(lock.parents[1])
    del locks.goldens("sm80-tf32", "mine")["mine::a[float32]"]
    locks.changed()[0].save()
    assert lock.read_text().count('"later":[1]') == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], ":5: Invalid JSON"),
        (lambda text: "", ":1: not the header of a lock"),
        (lambda text: text.replace(":1}", ":2}"), ":1: this goldmatrix reads format 1, not 2"),
        (lambda text: text.replace("b" * 64, "../../etc/passwd"), ":3: tensors.pack"),
        (lambda text: text + "<<<<<<< HEAD\n", ":6: a merge conflict"),
        (lambda text: text + text.split("\n")[2].replace("1:0", "1:1"), ":6: a second line for mine::a"),
    ],
)
def test_a_damaged_lock_is_an_error_and_never_an_empty_one(lock, damage, message):
    lock.write_text(damage(lock.read_text()))
    with pytest.raises(UsageError, match=message):
        entries(lock)


def test_branches_that_change_neighbouring_cases_merge(lock, tmp_path):
    before, a, after = lock.read_text().partition("1:0")
    (tmp_path / "ours").write_text(f"{before}1:1{after}")
    (tmp_path / "theirs").write_text(before + a + after.replace("1:0", "1:2"))
    lock.write_text(servers.call("git", "merge-file", "-p", tmp_path / "ours", lock, tmp_path / "theirs"))
    assert [entry.inputs for entry in entries(lock).values()] == ["1:1", "1:2"]
