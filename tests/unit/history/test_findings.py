"""What a history names, and what it must not."""

import random

import pytest

from goldmatrix.core.repeats import Finding, Repeats
from goldmatrix.core.results import CellResult, Gates, now
from goldmatrix.history.findings import findings_of, news_of
from goldmatrix.history.margins import MarginReader, creeping
from goldmatrix.history.order import by_architecture, in_order
from goldmatrix.history.series import CaseIndex
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.run.shards import joined
from support.nights import cell, line, night, summaries

WHOLE_CELL = "(the whole suite)"


def found_in(nights):
    return findings_of(by_architecture(in_order(summaries(nights))), CaseIndex())


def named(found):
    def short(cases):
        return " ".join(case.removeprefix("mine::") for case in cases)

    return sorted(
        [
            *(f"{'new' if f.is_new else 'still'} {short(f.cases)} {f.first_bad.id}" for f in found.failing),
            *(f"{'known' if f.is_known else 'fixed'} {short(f.failure.cases)}" for f in found.fixed),
            *(f"flaky {short(f.cases)}" for f in found.flaky),
            *(
                f"node {n.node} {short(c for cases in n.cases.values() for c in cases)}"
                for n in found.bad_nodes
            ),
        ]
    )


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("....", []),
        ("...F", ["new x day4"]),
        ("F", ["new x day1"]),
        ("..FEF", ["still x day3"]),
        ("..FF.", ["fixed x"]),
        ("..FFk", ["known x"]),
        ("kkF", ["new x day3"]),
        ("F........", []),
        # A run that proves nothing neither mends a case nor starts its failure anew.
        ("..Fs?", ["new x day3"]),
        (".FsF", ["still x day2"]),
        ("..FF ", []),
        (".F.F", ["new x day4"]),
        (".F.F.", ["flaky x"]),
        (".F..F...F", ["flaky x"]),
        (".S..S.", ["fixed x"]),
        (".F..F.....FFFFF", ["flaky x"]),
        (".F..F.....FFFFFF", ["new x day11"]),
        (".F..F.....FFFFFFF", ["still x day11"]),
        (".F.F" + "." * 30, []),
        ("..SSSF", ["new x day6"]),
        ("....FFFFF......FFFFF.....FFFFF.....F", ["new x day36"]),
        ("FF.F.FFF.FF.FFFF.F.FF", ["flaky x"]),
    ],
)
def test_one_case(letters, expected):
    assert named(found_in(line(x=letters))) == expected


def test_a_failure_has_its_last_good_run_and_what_changed():
    nights = line(nodes="1123", drivers="aabb", x=".sFF", y="..FF")
    for results, commit in zip(nights, ["a" * 40, "a" * 40, "b" * 40 + "+123456", "c" * 40], strict=True):
        results.commit = commit
    x, y = found_in(nights[::-1]).failing
    assert (x.last_good.id, y.last_good.id, x.first_bad.id, x.last_bad.id) == ("day1", "day2", "day3", "day4")
    assert (x.first_bad.started, x.first_bad.folder) == ("2026-03-03T02:00:00+00:00", "/runs/day3")
    assert (x.reason, x.bad_runs) == ("x is off", 2)
    assert x.changed == {
        "driver": ("a", "b"),
        "node": ("n1", "n2"),
        "commit": ("a" * 12, "b" * 12 + " with edits (123456)"),
    }


def test_a_case_that_follows_the_driver_is_not_flaky():
    assert named(found_in(line(drivers="aabaabaabaab", x="..F..F..F..F"))) == ["new x day12"]


def test_a_new_commit_each_night_does_not_explain_a_flaky_case():
    nights = line(x="..F...F..F..")
    for results in nights:
        results.commit = results.id
    assert named(found_in(nights)) == ["flaky x"]


def test_a_run_of_some_cases_mends_and_deletes_no_others():
    narrowed = night(4, cell({}, is_narrowed=True))
    assert named(found_in([*line(x=".FF"), narrowed])) == ["still x day2"]
    assert named(news_of(summaries([*line(x=".FF"), narrowed]))) == []


def test_a_cell_that_could_not_run_is_news_and_hides_no_failure():
    lost = night(3, CellResult(id="a100", reason="its job left no result"))
    assert named(news_of(summaries([*line(x=".F"), lost]))) == [f"new {WHOLE_CELL} day3"]
    assert news_of(summaries([*line(x=".F"), lost])).failing[0].changed == {}
    assert named(news_of(summaries([*line(x=".F"), lost, night(4, cell({"x": "F"}))]))) == [
        f"fixed {WHOLE_CELL}",
        "still x day2",
    ]
    lost.interrupted = True
    assert named(news_of(summaries([*line(x=".."), lost]))) == []


def test_a_cell_that_left_the_matrix_is_counted_and_not_listed():
    found = found_in([*line(x=".F"), night(70, cell({}, name="h100"))])
    assert (named(found), found.not_run_lately) == ([], {"a100": 1})


def test_a_gpu_whose_repeats_vary_fails_its_case():
    repeats = Repeats(
        node="n1", model="A100", findings=[Finding(case="mine::x", kind="faulty", reason="bits vary")]
    )
    (failure,) = found_in([night(1, cell({"x": "."}, repeats=[repeats]))]).failing
    assert (failure.cases, failure.reason) == (["mine::x"], "bits vary")


@pytest.mark.parametrize(
    ("nodes", "letters", "expected"),
    [
        ("123", ".F." * 5, ["node n2 x"]),
        ("123", "..F" * 5, ["node n3 x"]),
        ("123", "." * 21 + ".F." * 3, ["node n2 x"]),
        ("1234", ".FF." * 6, ["node n2 x", "node n3 x"]),
        ("123", ".F." * 3 + "..." + ".F." * 3 + "..." + ".F." * 2, ["node n2 x"]),
        ("123", ".F." * 6 + "..." * 4, []),
        # The scheduler moved on the night on which the fault began, or ended.
        ("1" * 10 + "2" * 10, "." * 10 + "F" * 10, ["still x day11"]),
        ("1" * 8 + "2" * 8 + "1" * 4, "." * 8 + "F" * 8 + "." * 4, ["fixed x"]),
        ("123", "." * 10 + "F" * 10, ["still x day11"]),
        ("123", ".F." * 5 + "F" * 6, ["node n2 x", "still x day16"]),
    ],
)
def test_nodes(nodes, letters, expected):
    assert named(found_in(line(nodes=nodes, x=letters))) == expected


def test_a_node_that_fails_everything_hides_neither_a_fault_nor_a_flaky_case():
    def with_node(letters):
        return "".join("F" if day % 5 == 2 else letter for day, letter in enumerate(letters))

    cases = {"fault": "." * 11 + "F" * 19, "flaky": "...F....F..........F....F.....", "other": "." * 30}
    found = found_in(line(nodes="12345", **{name: with_node(own) for name, own in cases.items()}))
    assert [item for item in named(found) if "node" not in item] == ["flaky flaky", "still fault day12"]
    assert [node.node for node in found.bad_nodes] == ["n3"]


def test_a_fault_that_begins_on_a_bad_node_is_new_that_night():
    nights = line(nodes="123", x="..F" * 5, y="." * 14 + "F")
    assert named(news_of(summaries(nights))) == ["new y day15", "node n3 x"]


def test_a_weak_gpu_that_fails_another_case_each_time():
    cases = {f"c{n}": "".join("F" if day == 5 * n + 1 else "." for day in range(30)) for n in range(6)}
    assert named(found_in(line(nodes="12345", **cases))) == ["node n2 c0 c1 c2 c3 c4 c5"]


def test_a_node_that_each_cell_seldom_gets_is_found_across_cells():
    chance = random.Random(0)

    def anywhere(name):
        node = f"n{chance.randrange(12)}"
        flaky = {f"c{n}": ".F"[chance.random() < 0.1] for n in range(8)}
        return cell({"x": ".F"[node == "n7"], **flaky}, name=name, node=node)

    found = found_in([night(day, *(anywhere(f"cell{n}") for n in range(20))) for day in range(20)])
    assert [node.node for node in found.bad_nodes] == ["n7"]
    assert not any("mine::x" in flaky.cases for flaky in found.flaky)


def test_each_node_and_shards_keep_their_nodes():
    def on_each_node(day):
        return night(
            day,
            *(
                cell({"x": ".F"[n == 2]}, name=f"a100@n{n}").model_copy(update={"node": f"n{n}"})
                for n in range(6)
            ),
        )

    assert named(found_in([on_each_node(1), on_each_node(2)])) == ["still x day1"]
    assert named(found_in(list(map(on_each_node, range(1, 5))))) == ["node n2 x"]

    def sharded(day):
        second = cell({"x": ".F"[day % 3 == 0], "steady": " "}, node=f"n{day % 3}")
        return night(day, joined([cell({}, node="n9"), second], Gates()))

    assert named(found_in(list(map(sharded, range(1, 16))))) == ["node n0 x"]


def test_flaky_cases_seldom_get_a_node_blamed():
    chance, blamed = random.Random(0), 0
    for _ in range(150):
        weights = [chance.random() ** 2 for _ in range(chance.randint(2, 8))]
        nodes = "".join(chance.choices("12345678"[: len(weights)], weights, k=30))
        rates = [chance.choice([0.05, 0.1, 0.3, 0.6]) for _ in range(chance.randint(1, 6))]
        cases = {
            f"c{n}": "".join(".F"[chance.random() < rate] for _ in nodes) for n, rate in enumerate(rates)
        }
        blamed += bool(found_in(line(nodes=nodes, **cases)).bad_nodes)
    assert blamed <= 2


def test_a_run_counts_once_though_it_was_resumed_or_merged():
    def ids(*nights):
        return [(s.run.id, len(s.entries)) for s in in_order(summaries(nights))]

    first, second = night(1, cell({})), night(2, cell({}, name="h100"))
    merged = night(1, *first.cells, *second.cells, id="merged", parts=["day1", "day2"])
    resumed = night(1, *merged.cells, finished="2026-03-05T00:00:00+00:00")
    assert ids(resumed, first, first) == [("day1", 2)]
    assert ids(merged, second, first) == [("day1", 1), ("day2", 1)]
    assert ids(first, merged) == [("merged", 2)]
    assert ids(merged, merged.model_copy(update={"id": "again", "finished": resumed.finished})) == [
        ("again", 2)
    ]


def test_a_merge_keeps_the_cells_that_only_it_has():
    a, b, c = (night(day, cell({"x": "F"}, name=f"c{day}", margins={"x": day})) for day in (1, 2, 3))
    lost = CellResult(id="lost", reason="no result")
    merged = night(1, *a.cells, lost, *b.cells, id="merged", parts=["day1", "day2"])
    assert {f.cell for f in found_in([a, b, merged]).failing} == {"c1", "c2", "lost"}
    later = night(2, *b.cells, *c.cells, id="later", parts=["day2", "day3"])
    first, second = in_order(summaries([merged, later]))
    assert [entry.cell for entry in (*first.entries, *second.entries)] == ["c1", "lost", "c2", "c3"]
    assert (len(first.margins()), first.margins()[2]) == (4, 1)


def test_a_flaky_case_that_fails_on_a_new_driver_is_new_at_once():
    assert named(found_in(line(drivers="a" * 12 + "b", x="..F...F.....F"))) == ["new x day13"]


@pytest.mark.parametrize(
    ("nodes", "drivers", "letters", "first_bad"),
    [
        ("123" * 14 + "1" * 2, "a", "F.." * 8 + "..." * 6 + "F" * 2, "day43"),
        ("123" * 8 + "1" * 2, "a" * 24 + "bb", "F.." * 8 + "F" * 2, "day25"),
        ("123", "a", "F.." * 8 + "F" * 7, "day26"),
    ],
)
def test_a_bad_node_does_not_swallow_a_later_fault_of_the_same_case(nodes, drivers, letters, first_bad):
    news = news_of(summaries(line(nodes=nodes, drivers=drivers, x=letters)))
    assert named(news) == [f"still x {first_bad}"]


@pytest.mark.parametrize(
    ("broken", "other"),
    [
        ({"suites": {"two": "two"}}, {}),
        ({"shard": "1/2"}, {"shard": "2/2"}),
        ({}, {"is_narrowed": True}),
        ({"is_narrowed": True}, {"shard": "1/2"}),
    ],
)
def test_only_a_like_run_fixes_a_cell_that_was_not_judged(broken, other):
    def run(day, fields, **own):
        of_run = {key: value for key, value in fields.items() if key == "suites"}
        return night(day, cell({}, **{k: v for k, v in fields.items() if k != "suites"}, **own), **of_run)

    nights = [run(1, broken, complete=False, cases=[]), run(2, other), run(3, broken)]
    assert len(found_in(nights[:2]).failing) == 1
    assert (found_in(nights).failing, len(found_in(nights).fixed)) == ([], 1)


def test_a_check_of_the_stack_is_fixed_once_a_run_no_longer_lists_it():
    nights = line(x="F.")
    nights[0].cells[0].cases[1].id = "goldmatrix::denormals"
    assert named(found_in(nights)) == ["fixed goldmatrix::denormals"]


def test_an_interpreter_is_one_cell_however_it_is_spelled_and_on_one_architecture():
    def validated(day, letter, given, found="/sw/./bin/python", architecture="sm80"):
        own = {"rerun": ["--python", given], "runtime": f"python {found}", "id": "installed"}
        return night(day, cell({"x": letter}, fingerprint=Fingerprint(architecture=architecture), **own))

    nights = [
        validated(1, "F", "python", "/sw/bin/python"),
        validated(2, ".", "python", "/other/bin/python"),
        validated(3, ".", "/sw", architecture="sm70"),
        validated(4, "F", "./bin/python"),
    ]
    (failure,) = found_in(nights).failing
    assert (failure.cell, failure.bad_runs, failure.is_new) == ("/sw/bin/python on sm80", 2, False)


def test_a_run_from_the_future_hides_nothing():
    today = night(0, cell({"x": "F"}), started=now())
    assert named(found_in([today, night(36500, cell({}, name="h100"))])) == ["new x day0"]


def creeps(**margins):
    days = range(len(next(iter(margins.values()))))
    nights = [
        night(d, cell(dict.fromkeys(margins, "."), margins={c: m[d] for c, m in margins.items()}))
        for d in days
    ]
    reader = MarginReader(summaries(nights))
    courses = reader.courses(reader.near_limit(), CaseIndex())
    return {
        c.case: (c.margin_then, c.margin) for name, course in courses.items() for c in creeping(name, course)
    }


def test_a_margin_creeps_only_if_it_keeps_rising_towards_its_limit():
    assert creeps(
        slow=[0.2 + 0.02 * day for day in range(30)],
        late=[0.2] * 22 + [0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9],
        stairs=[0.3] * 10 + [0.5] * 10 + [0.7] * 10,
        one_step=[0.0] * 15 + [0.8] * 15,
        high=[0.95] * 30,
        far=[0.01 * day for day in range(30)],
        back=[0.2 + 0.03 * day for day in range(26)] + [0.1] * 4,
    ).keys() == {"mine::slow", "mine::late", "mine::stairs"}
    assert creeps(x=[0.2 + 0.02 * day for day in range(30)]) == {"mine::x": (0.22, 0.76)}


def test_margins_that_only_vary_do_not_creep():
    chance = random.Random(0)
    assert creeps(**{f"c{n}": [chance.uniform(0.3, 0.9) for _ in range(30)] for n in range(1000)}) == {}
