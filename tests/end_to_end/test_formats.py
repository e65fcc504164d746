"""What a release stored must open in every later one. Never change tests/fixtures/format-1: add a folder."""

import json
import platform
import shutil
import sys

import pytest

from support.workspace import FIXTURES


@pytest.fixture
def kept(workspace):
    shutil.copytree(FIXTURES / "format-1", workspace.folder, dirs_exist_ok=True)
    return workspace


def test_a_matrix(kept):
    assert [cell["id"] for cell in json.loads(kept("plan", "--json").expect(0).text)["cells"]] == [
        "a100-torch1.7.1-source-cuda11.1.1-cudnn8.0.4.30-nccl2.8.3",
        "a100-torch1.7.1-source-cuda11.1.1-cudnn8.0.4.30-nccl2.8.3-strict",
        "rtx3090-torch1.7.1-source-cuda11.1.1-cudnn8.0.4.30-nccl2.8.3",
        "avx512-torch2.13.0",
        "avx2-torch2.13.0",
        "generic-torch2.13.0",
        "lab-torch2.14.1-cuda13.0-py3.11-threads4",
    ]


def test_a_matrix_with_sources_and_images(kept):
    assert [
        cell["id"] for cell in kept("plan", "--json", "--matrix", "images.yaml").expect(0).json["cells"]
    ] == [
        "a100-torch1.7.1-source-cuda11.1.1-cudnn8.0.4.30",
        "a100-torch1.7.1-source-patched-cuda11.1.1-cudnn8.0.4.30",
        "a100-torch1.7.1-pytorch-0bfa8a-cuda11.0",
    ]


def test_a_matrix_with_runners(kept):
    for runner, cell in (("site", "a100-torch2.1.2-source-cuda12.1.1"), ("hpc", "a100"), ("nightly", "h100")):
        planned = kept("plan", "--json", "--matrix", "runners.yaml", "--runner", runner).expect(0).json
        assert planned["cells"][0]["id"].startswith(cell)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixture's goldens are for x86")
@pytest.mark.parametrize(
    ("gain", "code", "verdicts"),
    [
        ("1", 0, ["identical", "identical"]),
        ("1.0000001", 0, ["close", "identical"]),
        ("1.5", 1, ["failed", "failed"]),
    ],
)
def test_locks_packs_and_settings(kept, gain, code, verdicts):
    done = kept("validate", "--python", sys.executable, "--cpu", "generic", PLANTED=gain).expect(code)
    assert list(done.verdicts.values()) == [*verdicts, "known"]


def test_a_run(kept):
    for folder in ("reference", "x86-generic-strict", "packs"):
        shutil.rmtree(kept.folder / "golden" / folder)
    kept("update-golden", "--from", "run").expect(0, "2 added, 1 known")
    results = kept.folder / "run" / "results.json"
    results.write_text(results.read_text().replace('"format": 1', '"format": 2'))
    kept("update-golden", "--from", "run").expect(2, "needs a newer goldmatrix")
