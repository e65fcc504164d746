"""How the failures of one operator are summed up."""

import pytest

from goldmatrix.core.results import CaseResult, CellResult, Results
from goldmatrix.report.build_verdict import build_verdicts
from goldmatrix.report.failure_groups import failure_groups

SETTINGS = [
    f"{dtype},size={size},form={form}"
    for dtype in ("float32", "bfloat16", "float16")
    for size in ("one", "tail", "block")
    for form in ("forward", "out", "out,out=sliced", "out,out=transposed")
]


def results(fails, suite="ops", **cell):
    cases = [
        CaseResult(id=f"{suite}::gelu[{s}]", verdict="failed" if fails(s) else "new", evidence=["reference"])
        for s in SETTINGS
    ]
    return Results(suites={suite: suite}, cells=[CellResult(id="cell", cases=cases, **cell)])


@pytest.mark.parametrize(
    ("fails", "sentence"),
    [
        (lambda s: "out=" in s, "gelu, only with a strided out=: 18 cases"),
        (lambda s: "out=sliced" in s, "gelu, only with a sliced out=: 9 cases"),
        (lambda s: "16,size=block" in s, "gelu, only with size=block and bfloat16 or float16: 8 cases"),
        (lambda s: True, "gelu: 36 cases of 36"),
    ],
)
def test_a_group_names_the_settings_that_tell_its_failures_from_the_passes(fails, sentence):
    assert [group.sentence for group in failure_groups(results(fails))] == [sentence]


def test_the_cases_of_a_users_suite_stand_alone():
    assert [group.sentence for group in failure_groups(results(lambda s: True, "mine"))] == [""] * 36


def test_only_a_whole_acceptance_run_clears_a_build():
    def said(fails, **cell):
        return " ".join(
            " ".join([s, *lines]) for s, lines in build_verdicts(results(fails, "acceptance", **cell))
        )

    assert "no fault of its own" in said(lambda s: False, status="passed")
    assert "no fault of its own" not in said(lambda s: False, status="passed", is_narrowed=True)
    assert "no fault of its own" not in said(lambda s: False, status="unrun")
    assert "known to have, in gelu. To find out" in said(lambda s: "out=" in s, status="failed")
