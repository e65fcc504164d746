"""The search of bisect, on rows of builds whose verdicts are given."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goldmatrix.diagnose.bisect.evidence import Trial
from goldmatrix.diagnose.bisect.search import Search

STATES = {".": "passed", "F": "wrong", "E": "error"}


def search(*rows, seed=0, tries=1, rate=0.3):
    """A row has a letter for each build. The case is flaky at ~, and has no verdict at -."""
    chance = random.Random(seed)

    def run(build, _):
        letters = [".F"[chance.random() < rate] if row[build] == "~" else row[build] for row in rows]
        return Trial({f"c{n}": STATES[letter] for n, letter in enumerate(letters) if letter != "-"}, "broken")

    return Search(len(rows[0]), run, tries)


def place(*rows, **settings):
    answer = search(*rows, **settings).answer()
    return answer.kind, answer.before, answer.after


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([".F", "F.", ".E", "E.", "EF"]))
def test_it_finds_the_place_in_either_direction_with_few_builds(before, after, letters):
    searching = search(letters[0] * before + letters[1] * after)
    answer = searching.answer()
    assert (answer.kind, answer.before, answer.after) == ("found", before - 1, before)
    assert len(searching.trials) <= 2 + math.ceil(math.log2(before + after))


@given(st.integers(1, 20), st.integers(1, 20), st.sets(st.integers(1, 38)), st.sampled_from("-E"))
def test_skipped_builds_widen_the_answer_no_more_than_they_must(before, after, broken, letter):
    whole = "F" * before + "." * after
    row = "".join(letter if n in broken and n < len(whole) - 1 else own for n, own in enumerate(whole))
    last_bad, first_good = row.rindex("F"), row.index(".")
    assert place(row) == ("found" if first_good == last_bad + 1 else "widened", last_bad, first_good)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["....."], ("no change", 0, 4)),
        (["FF.FF"], ("no change", 0, 4)),
        (["-.F.-"], ("ends unjudged", 0, 4)),
        (["--FFF....."], ("found", 4, 5)),
        (["-........."], ("ends unjudged", 1, 9)),
        (["F---------"], ("ends unjudged", 0, 2)),
        # A case that always fails hides no change, and one that an old release lacks is not the change.
        (["FFFFFF", "...FFF"], ("found", 2, 3)),
        (["EE....", "FFFF.."], ("found", 3, 4)),
        (["FF....", "FFFF.."], ("found", 3, 4)),
        (["FF....", "....FF"], ("found", 3, 4)),
        # An end that didn't judge the failing case is no proof that nothing changed.
        (["......", "-...FF"], ("found", 3, 4)),
        (["......", "-----F"], ("ends unjudged", 4, 5)),
    ],
)
def test_ends(rows, expected):
    assert place(*rows) == expected


def test_a_flaky_failure_is_repeated_until_its_place_is_sure():
    answers = [place("." * 11 + "~" * 9, seed=seed, tries=10) for seed in range(200)]
    assert {answer for answer in answers if answer[0] == "found"} == {("found", 10, 11)}
    assert sum(answer[0] == "found" for answer in answers) > 180


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8])
def test_a_case_that_is_flaky_on_every_build_has_no_place(rate):
    assert sum(place("~" * 8, seed=seed, rate=rate)[0] == "found" for seed in range(300)) <= 1


def test_another_case_that_is_flaky_does_not_move_the_answer():
    assert {place("FFFFF...", "~" * 8, seed=seed) for seed in range(200)} == {("found", 4, 5)}


def test_stray_failures_of_the_case_itself_do_not_move_a_steady_change():
    assert {place("~" * 9 + "F" * 7, seed=seed, rate=0.05) for seed in range(200)} == {("found", 8, 9)}


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_among_many_flaky_cases_chance_does_not_make_a_change(rate):
    assert "found" not in {place(*["~" * 8] * 20, seed=seed, rate=rate)[0] for seed in range(20)}
