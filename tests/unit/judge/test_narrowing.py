"""A golden's own error narrows the limits, as far as other correct kernels allow."""

import numpy as np
import pytest

from goldmatrix.core.results import Produced
from goldmatrix.judge import Evidence, Expected, ExpectedGolden, verdict
from goldmatrix.portable.envelope import Envelope, Spread
from goldmatrix.portable.tensors import Tensor
from support.in_process import IEEE, SETTING

COUNT, SIGMA = 4000, 1e-4
RIGHT, GOLDEN_NOISE, OTHER_NOISE = np.random.default_rng(0).standard_normal((3, COUNT))
ONE = np.arange(COUNT) == 7


def judged(errors, golden_errors, tails=0):
    """Both are in sigmas."""

    def outputs(values, dtype="float32"):
        return {"y": Tensor.from_values(values, dtype)}

    golden = None
    if golden_errors is not None:
        golden = ExpectedGolden(
            tensors=outputs(RIGHT + golden_errors * SIGMA), digest="golden", reference="r"
        )
    sigma = Tensor.from_values(np.full(COUNT, SIGMA), "float32")
    evidence = Evidence(
        setting=SETTING,
        case_id="s::f",
        run=Produced(digest="other", inputs="", source="", dtype="float32", has_reference=True),
        outputs=outputs(RIGHT + errors * SIGMA),
        golden=golden,
        stored=Expected(tensors=outputs(RIGHT, "float64"), digest="r"),
        stored_envelopes={IEEE.key: Envelope({"y": Spread(sigma, COUNT, tails)})},
    )
    return verdict(evidence)


@pytest.mark.parametrize("errors", [2 * OTHER_NOISE, 0.3 * GOLDEN_NOISE + 1.6, 0.3 * GOLDEN_NOISE + 6 * ONE])
def test_a_small_fault_shows_only_beside_a_precise_golden(errors):
    assert judged(errors, None).verdict == "new"
    assert judged(errors, GOLDEN_NOISE).verdict == "close"
    result = judged(errors, 0.3 * GOLDEN_NOISE)
    assert result.verdict == "failed"
    assert any("2.5 times the golden's" in note for note in result.notes)


def test_a_kernel_may_be_as_noisy_as_the_envelope_says_though_the_golden_was_precise():
    assert judged(1.2 * OTHER_NOISE + 5 * ONE, 0.1 * GOLDEN_NOISE).verdict == "close"


def test_a_golden_that_used_none_of_the_envelope_narrows_nothing():
    assert judged(2.5 * OTHER_NOISE, 0.01 * GOLDEN_NOISE).verdict == "close"


def test_heavy_tails_widen_the_limit_of_an_element_but_not_that_of_the_rms():
    assert judged(25 * ONE, 0.3 * GOLDEN_NOISE, tails=3).verdict == "close"
    assert judged(2 * OTHER_NOISE, 0.3 * GOLDEN_NOISE, tails=3).verdict == "failed"


def test_an_imprecise_golden_widens_nothing():
    assert judged(3.3 * GOLDEN_NOISE, 2.9 * GOLDEN_NOISE).verdict == "failed"
