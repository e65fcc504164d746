"""The kind of difference of a large output, whose ordinary chunks take a quicker path."""

import numpy as np
import pytest

from goldmatrix.core.cell import Target
from goldmatrix.judge import Judge, difference
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.tensors import Tensor
from support.in_process import POLICY

RIGHT = np.random.default_rng(0).standard_normal((500, 400))
NOISE = 1 + np.random.default_rng(1).uniform(-1, 1, RIGHT.shape)[::-1]
LAST_ROW = np.arange(500)[:, None] == 499


@pytest.mark.parametrize("size", [1e-12, 1, 1e30])
@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("rounding", RIGHT * (1 + 1e-7 * (NOISE - 1))),
        ("scale", RIGHT * 1.001),
        ("offset", RIGHT + 0.01),
        ("precision", RIGHT * (1 + 1e-3 * (NOISE - 1))),
        ("elements", RIGHT + LAST_ROW * NOISE),
        ("nonfinite", np.where(LAST_ROW, np.nan, RIGHT)),
        ("widespread", RIGHT[::-1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_both_paths_find_the_same(kind, wrong, size, monkeypatch):
    outputs, expected = ({"y": Tensor.from_values(values * size, "float32")} for values in (wrong, RIGHT))
    judge = Judge(POLICY, Target("x86-avx2", "strict"), "", "float32", Envelope())
    (comparison,) = judge.compare(outputs, expected, "golden")
    quick = judge.difference(outputs, expected, comparison)
    monkeypatch.setattr(difference, "_ordinary_chunk", lambda *_: None)
    slow = judge.difference(outputs, expected, comparison)
    assert (quick.kind, quick.spans, quick.map, sum(quick.histogram)) == (
        kind,
        slow.spans,
        slow.map,
        RIGHT.size,
    )
    assert (quick.amount, quick.relative) == pytest.approx((slow.amount, slow.relative), rel=1e-5)
    assert quick.histogram == pytest.approx(slow.histogram, abs=2)
