"""Whatever is done to a stored file, its reader gives a whole answer or a sentence, never a traceback."""

import contextlib
import json
import struct

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from goldmatrix.core import yamlfile
from goldmatrix.core.cell import Target
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.judge import KnownIssues, Policy
from goldmatrix.matrix import Matrix, Selector
from goldmatrix.portable import tensors
from goldmatrix.store import Archive, Locks, Stored, packs
from support.workspace import FIXTURES, REPOSITORY

KEPT = FIXTURES / "format-1"
LOCK = KEPT / "golden/reference/kept.lock"
ODD = st.sampled_from(
    ["", "*", "../x", "/", "1e999", "nan", "-1", "0", "{gpu}", "{", "é", "9" * 400, "a,b", "sm+", "\0"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | ODD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ODD, inner, max_size=2),
    max_leaves=3,
)
MANY = settings(max_examples=150)


@st.composite
def with_other_bytes(draw, content):
    start = draw(st.integers(0, len(content)))
    return content[:start] + draw(st.binary(max_size=3)) + content[start + draw(st.integers(0, 40)) :]


@st.composite
def with_another_value(draw, tree):
    if not (isinstance(tree, dict | list) and tree) or draw(st.integers(0, 9)) == 0:
        return draw(VALUES)
    key = draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    changed = tree.copy()
    changed[key] = draw(with_another_value(tree[key]))
    return changed


def damaged_yaml(path):
    values = with_another_value(yaml.load(path.read_text(), yaml.BaseLoader))
    return with_other_bytes(path.read_bytes()) | values.map(lambda tree: yaml.safe_dump(tree).encode())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@contextlib.contextmanager
def refusal_names(path):
    try:
        yield
    except UsageError as error:
        assert str(error).startswith(f"{path}:")  # noqa: PT017


@MANY
@given(st.one_of(*(damaged_yaml(KEPT / name) for name in ("matrix.yaml", "images.yaml", "runners.yaml"))))
def test_a_matrix(folder, content):
    (path := folder / "matrix.yaml").write_bytes(content)
    with refusal_names(path):
        for cell in Matrix(path).plan(Selector()).cells:
            assert "/" not in cell.id
            assert not cell.id.startswith(".")


@MANY
@given(damaged_yaml(REPOSITORY / "golden/tolerances.yaml") | damaged_yaml(KEPT / "golden/tolerances.yaml"))
def test_a_policy(folder, content):
    (path := folder / "tolerances.yaml").write_bytes(content)
    with refusal_names(path):
        policy, target = yamlfile.load(path, Policy).model, Target("sm80", "tf32")
        assert 4 <= policy.arithmetic_of(target).matmul_bits <= 24
        rule = policy.override_for(target, "mine::f[float32]", "y", "float32")
        assert rule is None or 0 <= rule.rtol + rule.atol < float("inf")


@given(damaged_yaml(KEPT / "golden/known-issues.yaml"))
def test_known_issues(folder, content):
    (path := folder / "known-issues.yaml").write_bytes(content)
    with refusal_names(path):
        assert all(issue.case and issue.reason for issue in yamlfile.load(path, KnownIssues).model.issues)


_LINES = [json.loads(line) for line in LOCK.read_text().split("\n\n")]


@MANY
@given(
    with_other_bytes(LOCK.read_bytes())
    | with_another_value(_LINES[1]).map(lambda line: "\n".join(map(json.dumps, [_LINES[0], line])).encode())
)
def test_a_lock_names_only_packs_and_survives_a_rewrite(folder, content):
    (path := folder / "reference" / "kept.lock").parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with refusal_names(path):
        lock = Locks(folder).lock("reference", "kept")
        assert all(s.pack.isalnum() and s.digest.isalnum() for e in lock.entries.values() for s in e.stored())
        lock.save()
        assert list(Locks(folder).references("kept")) == sorted(lock.entries)


_STORED = Stored(**_LINES[1]["tensors"])
_PACK = (KEPT / f"golden/packs/{_STORED.pack}.safetensors").read_bytes()
_END = 8 + struct.unpack("<Q", _PACK[:8])[0]


def _with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + _PACK[_END:]


@MANY
@given(with_other_bytes(_PACK) | with_another_value(json.loads(_PACK[8:_END])).map(_with_header))
def test_a_pack_gives_the_pinned_tensors_or_none(folder, content):
    (path := folder / "packs" / f"{_STORED.pack}.safetensors").parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with contextlib.suppress(UnavailableError):
        assert tensors.digest(Archive(folder, None, folder).load(_STORED)) == _STORED.digest
    with contextlib.suppress(UnavailableError):  # as if a lock had been made for the damaged pack
        packs.require(path, [_STORED.digest])
        assert tensors.digest(packs.read(path)[_STORED.digest]) == _STORED.digest
