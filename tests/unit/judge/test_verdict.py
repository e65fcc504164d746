"""``judge.verdict`` on generated evidence: nothing passes unless a wrong result would not have."""

import dataclasses
import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goldmatrix.core.results import CellResult, ComputedReference, Gates, Produced
from goldmatrix.judge import CellIssues, Ending, Evidence, Expected, ExpectedGolden, KnownIssue, verdict
from goldmatrix.portable import tensors
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope, Replay, Spread
from goldmatrix.portable.tensors import Tensor
from support.in_process import SETTING

ID = "mine::f[float32]"
RIGHT = np.linspace(1, 2, 40)
KEY, EARLIER_KEY = Arithmetic().keys
OTHER_KEY = Arithmetic(half_reductions=True).key
STACK = {"torch": "2.13.0", "threads": "2"}


def outputs_of(values, dtype="float32"):
    return {"y": Tensor.from_values(np.asarray(values), dtype)}


def number(value):
    return Tensor.from_values(np.array(value), "float64")


def envelope_of(values, sigma, has_flips=False):
    spreads = {"y": Spread(number(np.full(np.shape(values), sigma)), 40)}
    return Envelope(spreads, flips=1, reach=[sigma], steady=spreads) if has_flips else Envelope(spreads)


def with_outputs(evidence, values):
    outputs = outputs_of(values)
    run = evidence.run.model_copy(update={"digest": tensors.digest(outputs), "blank": tensors.blank(outputs)})
    return dataclasses.replace(evidence, run=run, outputs=outputs)


def evidence_of(values=RIGHT, issues=(), case_ids=(), **parts):
    entries = {f"line {n}": KnownIssue(reason="a bug", **entry) for n, entry in enumerate(issues)}
    setting = dataclasses.replace(
        SETTING,
        stack=STACK,
        issues=CellIssues(entries, datetime.date(2020, 1, 1), lambda: case_ids),
        runs_cpu_kernels=True,
    )
    run = Produced(digest="", inputs="", source="", dtype="float32", has_reference=True)
    return with_outputs(Evidence(setting=setting, case_id=ID, run=run, **parts), values)


def recorded(sigma=1e-7):
    return {
        "stored": Expected(tensors=outputs_of(RIGHT, "float64"), stack=STACK),
        "stored_envelopes": {KEY: envelope_of(RIGHT, sigma)},
    }


def exit_status(*cases):
    cell = CellResult(id="cell", complete=True, cases=list(cases))
    cell.conclude(Gates())
    return cell.status


@st.composite
def generated(draw):
    """A right result, with any mix of what may or may not be there to judge it."""

    def either(*choices):
        return draw(st.sampled_from(choices))

    values = either(RIGHT, RIGHT, RIGHT, RIGHT * np.nan, RIGHT * np.inf, RIGHT[:0])
    has_reference, has_flips, parts = either(True, True, False), either(False, True), {}
    exact = outputs_of(values, "float64")

    def origin():
        return {"inputs": either("", "", "", "other"), "source": either("", "", "edited"), "stack": STACK}

    if has_reference and either(True, False):
        parts["stored"] = Expected(tensors=exact, digest="stored", **origin())
        key = either(KEY, EARLIER_KEY, OTHER_KEY)
        envelope = envelope_of(values, either(1e-7, 1e-7, 1e-3, 1, np.inf), has_flips)
        if key == EARLIER_KEY:
            envelope = dataclasses.replace(envelope, reach=None, steady={})
        parts["stored_envelopes"] = {key: envelope}
    computed = None
    if has_reference and either(True, True, False):
        computed = ComputedReference(digest="", envelopes={}, stack={}, is_rerun=either(False, False, True))
        parts["computed"] = Expected(tensors=exact)
        parts["computed_envelopes"] = dict.fromkeys(
            [KEY, OTHER_KEY], envelope_of(values, either(1e-7, 1e-2, 1, np.inf), has_flips)
        )
    if either(True, False):
        golden = outputs_of(values * either(1, 1 + 2e-7))
        passed = either("stored", "stored", "")
        parts["golden"] = ExpectedGolden(
            tensors=golden, digest=tensors.digest(golden), reference=passed, **origin()
        )
    if has_reference and has_flips and either(True, False):
        replay = Replay({"y": number(np.zeros(len(values)))}, reach=[either(0, 9)])
        parts["load_replay"] = lambda: replay
        parts["rerun_outputs"] = either(None, outputs_of(values))
    issues = either(
        [], [], [{"case": "mine::f", "kind": "values"}], [{"case": "*::*float*", "kind": "values"}]
    )
    evidence = evidence_of(values, issues, **parts)
    facts = {"has_reference": has_reference, "reference": computed, "invariants": either(0, 1)}
    facts["reference_fault_is_ours"] = either(False, True)
    return dataclasses.replace(evidence, run=evidence.run.model_copy(update=facts))


HEALTHY = verdict(evidence_of(**recorded()))


@settings(max_examples=1500)
@given(generated())
def test_nothing_passes_without_a_comparison_that_could_have_failed(evidence):
    result, values = verdict(evidence), evidence.outputs["y"].values()
    if exit_status(result, HEALTHY) == "passed":
        assert np.isfinite(values).any()
        assert exit_status(verdict(with_outputs(evidence, values * -1e30)), HEALTHY) != "passed"
    if exit_status(result) == "passed":
        assert result.verdict in ("identical", "close", "new")
        assert verdict(with_outputs(evidence, values * 3)).verdict not in ("identical", "close", "new")


@settings(max_examples=1500)
@given(generated())
def test_todays_code_never_widens_a_stored_limit(evidence):
    stored = list(evidence.stored_envelopes.values())
    if stored and (stored[0].spreads["y"].sigma.data == 1e-7).all():
        result = verdict(with_outputs(evidence, evidence.outputs["y"].values() * 1.001))
        assert result.verdict in ("failed", "stale", "known", "unproved")


def test_the_healthy_case_of_those_properties_passes():
    assert (HEALTHY.verdict, exit_status(HEALTHY)) == ("new", "passed")


def test_a_selection_that_is_all_inconclusive_is_no_pass():
    vague = verdict(evidence_of(**recorded(sigma=1)))
    assert (vague.verdict, exit_status(vague), exit_status(vague, HEALTHY)) == (
        "inconclusive",
        "unrun",
        "passed",
    )


@pytest.mark.parametrize(
    ("golden", "reference", "expected"), [("edited", "edited", "stale"), ("edited", "", "failed")]
)
def test_only_outdated_evidence_makes_a_failure_stale(golden, reference, expected):
    parts = recorded()
    parts["stored"] = dataclasses.replace(parts["stored"], source=reference)
    parts["golden"] = ExpectedGolden(tensors=outputs_of(RIGHT), source=golden)
    assert verdict(evidence_of(RIGHT * 2, **parts)).verdict == expected


FUNCTIONS = [f"mine::{name}[float32]" for name in ("f", "fa", "fb", "g", "h", "i")]


@pytest.mark.parametrize(
    ("entry", "factor", "expected", "note"),
    [
        ({"case": "mine::f"}, 2, "known", ""),
        ({"case": "mine::f*"}, 2, "known", ""),
        ({"case": "*::f[*]"}, 2, "known", ""),
        ({"case": "*::*float*"}, 1.01, "failed", "matches a case whatever its function is called"),
        ({"case": "mine::*[float32]"}, 1.01, "failed", "matches a case whatever its function is called"),
        ({"case": "mine::f"}, -1e30, "failed", "an error of up to 1.5 times the output (its up_to)"),
        ({"case": "mine::f", "up_to": "1e-3"}, 1.01, "failed", "but this one is 0.01 times"),
        ({"case": "mine::f", "up_to": "any"}, -1e30, "known", ""),
        ({"case": "mine::f", "kind": "nonfinite"}, [np.nan] + [1] * 39, "known", ""),
        ({"case": "mine::f", "kind": "nonfinite"}, [np.nan] + [2] * 39, "failed", ""),
    ],
)
def test_a_known_issue_covers_only_so_many_cases_and_so_large_an_error(entry, factor, expected, note):
    result = verdict(evidence_of(RIGHT * factor, [{"kind": "values"} | entry], FUNCTIONS, **recorded()))
    assert result.verdict == expected
    assert note in " ".join(result.notes)


def test_a_known_issue_bounds_the_error_of_a_mask_too():
    masked = np.where(RIGHT > 1.9, -1e9, RIGHT)
    parts = recorded() | {"stored": Expected(tensors=outputs_of(masked, "float64"))}
    result = verdict(
        evidence_of(np.where(RIGHT > 1.9, 1e30, RIGHT), [{"case": "mine::f", "kind": "values"}], **parts)
    )
    assert result.verdict == "failed"


def test_the_width_of_a_known_issue_is_that_of_what_it_matches():
    entry = {"case": "mine::f*", "kind": "values"}
    result = verdict(evidence_of(RIGHT * 2, [entry], FUNCTIONS[:4], **recorded()))
    assert (result.verdict, "'mine::f*' matches 3 of 4 functions" in result.notes[-1]) == ("failed", True)


@pytest.mark.parametrize(
    ("status", "recorded_on", "expected"),
    [
        ("gone", {"torch": "2.3.0"}, "stale"),
        ("gone", {"torch": "2.14.0"}, "skipped"),
        ("skipped", STACK | {"threads": "8", "cpu": "another"}, "stale"),
        ("skipped", {"torch": "2.3.0"}, "skipped"),
        ("no-kernel", {"torch": "2.3.0"}, "error"),
        ("no-kernel", {"torch": "2.14.0"}, "skipped"),
    ],
)
def test_a_recorded_case_may_drop_out_only_on_another_stack(status, recorded_on, expected):
    evidence = evidence_of(golden=ExpectedGolden(tensors={}, stack=recorded_on))
    assert verdict(dataclasses.replace(evidence, run=Ending(status))).verdict == expected


@pytest.mark.parametrize(
    ("release", "has_formula", "is_said"),
    [("2.3.0", False, True), ("2.3.0", True, False), ("2.13.0", False, False)],
)
def test_a_golden_that_an_older_release_checked_by_itself_may_be_the_wrong_side(
    release, has_formula, is_said
):
    parts, stack = recorded(), {"torch": release}
    parts["stored"] = dataclasses.replace(parts["stored"], stack=stack)
    evidence = evidence_of(RIGHT * 2, golden=ExpectedGolden(tensors=outputs_of(RIGHT), stack=stack), **parts)
    evidence.run.has_formula = has_formula
    assert any("the golden may be the wrong side" in note for note in verdict(evidence).notes) is is_said
