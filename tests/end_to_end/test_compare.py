"""The kinds of difference, through ``goldmatrix compare`` on files and on runs."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.workspace import MATRIX, PRODUCT

RIGHT = np.random.default_rng(0).standard_normal((3, 40, 50)).astype(np.float32)


def changed(where, value):
    wrong = RIGHT.copy()
    wrong[where] = value
    return wrong


KINDS = {
    "element": (changed((1, 2, 3), 9), "a few wrong elements: 1 of 6,000, at [1, 2, 3]"),
    "row": (changed(np.s_[:, -1], 0), "150 of 6,000, all in the last row, [:, 39, :]"),
    "tail": (changed(np.s_[..., 48:], 7), "240 of 6,000, all in the last 2 columns, [:, :, 48:50]"),
    "nan": (changed(np.s_[0, 0, :2], np.nan), "NaN or infinity out of place: 2 elements, all in [0, 0, 0:2]"),
    "scale": (RIGHT * np.float32(1.002), "a scale: the values are 1.002 times"),
    "offset": (RIGHT - np.float32(0.03), "an offset: the values are off by -0.03"),
    "half": (RIGHT.astype(np.float16).astype(np.float32), "11 significand bits left, as TF32 or float16"),
    "other": (RIGHT[::-1, ::-1], "wrong throughout"),
    "shape": (RIGHT[0], "shape [40, 50], in A [3, 40, 50]"),
}


def test_each_kind_is_named(workspace):
    save_file({**dict.fromkeys(KINDS, RIGHT), "gone": RIGHT}, workspace.folder / "a.safetensors")
    np.savez(workspace.folder / "b.npz", **{name: wrong for name, (wrong, _) in KINDS.items()})
    done = workspace("compare", "a.safetensors", "b.npz").expect(1, "gone: only A has it", "10 different")
    sections = {part.partition("\n")[0]: part for part in done.text.split("DIFFERENT ")}
    for name, (_, sentence) in KINDS.items():
        assert sentence in sections[name]


def test_files_agree_by_the_rule_of_their_dtype_or_by_the_one_given(workspace):
    np.save(workspace.folder / "a.npy", np.asfortranarray(RIGHT).astype(">f4"))
    (workspace.folder / "a.npy").rename(workspace.folder / "A.NPY")
    save_file({"y": RIGHT}, workspace.folder / "same.safetensors")
    np.save(workspace.folder / "half.npy", RIGHT.astype(np.float16))
    np.save(workspace.folder / "tf32.npy", KINDS["half"][0])
    workspace("compare", "A.NPY", "same.safetensors").expect(0, "AGREE: the same bits")
    workspace("compare", "half.npy", "A.NPY").expect(0, "1 close", "rounding: ")
    workspace("compare", "A.NPY", "tf32.npy").expect(1)
    workspace("compare", "A.NPY", "tf32.npy", "--precision", "TF32").expect(0)
    workspace("compare", "A.NPY", "half.npy", "--rtol", "1e-9").expect(0)
    np.save(workspace.folder / "near.npy", RIGHT * np.float32(1.00001))
    workspace("compare", "A.NPY", "near.npy", "--rtol", "1e-6").expect(1)


def test_a_file_that_cant_be_compared_is_named(workspace):
    np.save(workspace.folder / "a.npy", RIGHT)
    np.save(workspace.folder / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(workspace.folder / "text.npz", words=np.array(["a"]))
    (workspace.folder / "cut.npy").write_bytes((workspace.folder / "a.npy").read_bytes()[:500])
    for name in ("empty.safetensors", "empty.npz"):
        workspace.write(name, "")
    whole = (workspace.folder / "a.npy").read_bytes()
    (workspace.folder / "header.npy").write_bytes(whole.replace(b"}", b"(", 1))
    for name in ("header.npy", "objects.npy", "text.npz", "cut.npy", "empty.safetensors", "empty.npz"):
        workspace("compare", "a.npy", name).expect(2, f"{name}: can't be read as tensors")
    workspace("compare", "a.npy", "missing.npy").expect(2, "missing.npy doesn't exist")
    workspace("compare", "a.npy", ".").expect(2, "two runs, or two files")
    workspace("compare", ".", ".").expect(2, "is not a run's folder")


@pytest.fixture
def runs(workspace):
    workspace.suite(PRODUCT, "@case\ndef other(t):\n    assert planted() != 2\n    return t.randn(4).exp()")
    workspace("run", "--out", "a").expect(0)
    return workspace


def test_garbage_in_float64_is_described_too(workspace):
    np.save(workspace.folder / "a.npy", np.ones(16))
    np.save(workspace.folder / "b.npy", np.where(np.arange(16) == 3, 1e200, 1))
    workspace("compare", "a.npy", "b.npy").expect(1, "a few wrong elements: 1 of 16, at [3]")


def test_two_runs_are_held_to_the_derived_limits(runs):
    runs("run", "--out", "b", "--threads", "1", PLANTED="1.000001").expect(0)
    runs("compare", "a", "b/results.json").expect(0, "1 identical, 1 close", "threads 2 → 1", "AGREE")
    # The fixed rule of float32 would pass this.
    runs("run", "--out", "b", PLANTED="1.00002").expect(0)
    runs("compare", "a", "b").expect(1, "DIFFERENT mine::product[float32]", "a scale: the values are 1.00002")


def test_what_one_run_lacks_is_never_agreement(runs):
    runs("run", "--out", "b", "-k", "other", PLANTED="2").expect(1)
    runs("compare", "a", "b").expect(1, "DIFFERENT mine::other[float32]", "B: error")
    runs("compare", "a", "b", "-k", "product").expect(3, "Not compared: A: ran; B: not run")


def test_tf32_on_one_side_sets_the_limits_of_both(runs):
    cells = "{gpu: a100, torch: 2.13.0, precision: tf32}"
    runs.write("matrix.yaml", MATRIX.replace("{cpu: native, torch: 2.13.0}", cells))
    runs("run", "--gpu", "a100", "--emulate", "--out", "b").expect(0)
    for order in ("ab", "ba"):
        runs("compare", *order).expect(0, "1 identical, 1 close", "is emulated", "significand bits left")
    (cell,) = json.loads((runs.folder / "b" / "results.json").read_text())["cells"]
    assert 1e-4 < cell["cases"][0]["sensitivity"] < 1e-2
