"""Outputs that real hardware gave, a GPU among it, hold the shipped envelopes to account."""

import pytest

from goldmatrix.core.cell import Target
from goldmatrix.judge import Judge
from goldmatrix.portable.envelope import Envelope
from goldmatrix.store import Archive, Locks
from support.in_process import POLICY
from support.workspace import REPOSITORY

GOLDEN = REPOSITORY / "golden"
TARGETS = sorted({path.parent.name for path in GOLDEN.glob("*/smoke.lock")} - {"reference"})


@pytest.mark.parametrize("name", TARGETS)
def test_each_golden_passes_its_reference(name, tmp_path):
    target, locks, archive = Target.parse(name), Locks(GOLDEN), Archive(GOLDEN, None, tmp_path)
    goldens, references = locks.goldens(name, "smoke"), locks.references("smoke")
    assert goldens.keys() == references.keys()
    for case, reference in references.items():
        envelope = Envelope.from_tensors(archive.load(reference.envelopes[POLICY.arithmetic_of(target).key]))
        judge = Judge(POLICY, target, case, case.partition("[")[2].rstrip("]").split(",")[0], envelope)
        found = judge.compare(
            archive.load(goldens[case].tensors), archive.load(reference.tensors), "reference"
        )
        assert [c for c in found if c.fault] == [], case
