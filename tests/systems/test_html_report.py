"""report.html, in Chromium."""

import re

import pytest

from goldmatrix.core.results import CaseResult, CellResult, Results, Unjudged
from goldmatrix.history.findings import news_of
from goldmatrix.report.html import as_html
from support.browser import chromium
from support.nights import cell, night, saved, summaries
from support.workspace import MATRIX, Workspace

FAULTS = """
def wrong():
    return planted() != 1 and torch.backends.cpu.get_cpu_capability() == "DEFAULT"

@case(reference=None)
def last_row(t):
    y = t.rand(16, 64, low=1, high=2)
    y[-1, 32:] += wrong()
    return y

@case(reference=None)
def scaled(t):
    return t.randn(100) * (1 + wrong() / 100)

@case(reference=None)
def not_a_number(t):
    return t.randn(8).index_fill(0, torch.tensor([3]), float("nan") if wrong() else 0)

@case(reference=None)
def fine(t):
    return t.randn(8)

@case
def elsewhere(t):
    skip("not on this hardware")
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a copy of the file alone. The page may ask for nothing else, and log no error."""
    troubles = []

    def open_page(text, **settings):
        (path := tmp_path / "report.html").write_text(text)
        page = browser.new_context(offline=True, **settings).new_page()
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert troubles == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    project = Workspace(tmp_path_factory.mktemp("report") / "project")
    project.write("matrix.yaml", MATRIX.replace("cpu: native", "cpu: [avx2, generic], gpu: a100"))
    project.suite(FAULTS)
    project("update-golden").expect(0)
    done = project("run", "--all", "--threads", "1", PLANTED="2").expect(1, "report.html")
    return (done.folder / "report.html").read_text()


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def test_the_verdict_the_grid_and_then_failures_by_severity(opened, report):
    page = opened(report)
    assert texts(page, "h1") == ["✗ FAILED: 1 cell failed, 1 cell not run, 1 cell passed"]
    assert texts(page, ".grid thead th") == ["a100", "avx2", "generic"]
    assert texts(page, ".cell") == [
        "? not run nothing was judged",
        "✓ passed 4 identical, 1 skipped",
        "✗ failed 1 identical, 3 failed, 1 skipped",
    ]
    causes = ["NaN or infinity out of place", "A few wrong elements", "Off by a factor"]
    assert texts(page, "h3") == [f"{cause} (1) · threads 2 → 1" for cause in causes]
    assert "Fails only on generic:" in page.inner_text("main")

    card = page.locator("details", has_text="mine::last_row")
    card.locator(".map").wait_for()
    assert "32 of 1,024 elements are past" in card.locator(".histogram").get_attribute("aria-label")
    marks = card.locator(".map .past").evaluate_all(
        "marks => marks.map(m => [m.x.baseVal.value, m.y.baseVal.value])"
    )
    assert marks == [[128 + 8 * block, 90] for block in range(16)]  # the right half of the last row
    assert re.fullmatch(
        r"goldmatrix explain runs/\S+ 'mine::last_row\[float32]' --cell generic\S+",
        card.locator(".next code").inner_text(),
    )


def test_the_keyboard_alone_reaches_everything(opened, report):
    page = opened(report)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert texts(page, "[role=status]") == ["5 of 10 results"]
    assert "x86-avx2-strict" in page.inner_text(".facts")
    assert texts(page, "h3") == []
    for key in ("Space", "/"):
        page.keyboard.press(key)
    page.keyboard.type("GENERIC scaled")
    assert texts(page, ".results tbody td:first-child") == ["✗ failed"]
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("getSelection().toString()").startswith("goldmatrix explain ")


_WORST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 10 ? c / 3294 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (node) => {
    const own = channels(getComputedStyle(node).backgroundColor);
    return own[3] === 0 ? behind(node.parentElement) : own;
  };
  const ratios = [...document.querySelectorAll("main *")].map(
    (node) => light(channels(getComputedStyle(node).color)) / light(behind(node)));
  return [Math.min(...ratios.map((r) => Math.max(r, 1 / r))), light(behind(document.body))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_light_and_dark_and_on_a_phone(opened, report, scheme):
    page = opened(report, color_scheme=scheme, viewport={"width": 380, "height": 700})
    contrast, brightness = page.evaluate(_WORST_CONTRAST)
    assert contrast >= 4.5
    assert (brightness > 0.5) == (scheme == "light")
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_without_scripts_it_still_gives_the_verdict(opened, report):
    assert "FAILED mine::last_row" in opened(report, java_script_enabled=False).inner_text("main")


def test_only_what_was_judged_on_real_hardware_looks_like_a_pass(opened):
    text = "</script><img src=x onerror=alert(1)><!--{0}"
    cases = [
        CaseResult(id=f"s::{v}{text}", verdict=v, reason=text)
        for v in ("skipped", "known", "inconclusive", "new")
    ]
    judged = CaseResult(id="s::judged", verdict="identical", evidence=["golden"])
    cells = [
        CellResult(id="a", axes={"gpu": "a100"}, emulated=True, status="passed", cases=[judged]),
        CellResult(
            id="b",
            axes={"gpu": "a100", "image": text},
            reason=text,
            cases=cases,
            unjudged=[Unjudged(id="s::u", reason="")],
        ),
    ]
    page = opened(as_html(Results(cells=cells), text))
    assert "✓" not in page.inner_text("main")
    assert page.locator(".passed, img").count() == 0
    assert page.inner_text("main").count(text) == 10
    assert texts(page, ".cell .state") == ["≈ emulated: passed", "? not run"]
    assert texts(opened(as_html(Results(cells=cells[:1]), "")), "h1") == ["≈ PASSED: 1 cell passed"]


def test_a_hundred_thousand_results_make_a_small_page(opened):
    cases = [
        CaseResult(id=f"ops::f{n}[float32]", verdict="failed" if n % 5 else "close", margin=n)
        for n in range(10_000)
    ]
    cells = [
        CellResult(id=f"cell{n}", axes={"gpu": f"g{n}"}, status="failed", cases=cases) for n in range(10)
    ]
    text = as_html(Results(cells=cells), "run")
    assert len(text) < 5e6
    page = opened(text)
    assert page.locator("*").count() < 2000
    page.get_by_label("Search").fill("f77")
    page.get_by_label("Verdict").select_option("close")
    assert texts(page, "[role=status]") == ["220 of 100,000 results"]
    page.locator("#results .more").click()
    assert page.locator(".results tbody tr").count() == 200


def test_the_history_leads_the_report_and_has_a_page_of_its_own(opened, workspace):
    markup = "<img src=x onerror=alert(1)></script>"
    nights = [
        night(
            day,
            cell(
                {markup: ".F"[day >= 38], "rising": "."},
                driver=str(550 + (day >= 38)),
                margins={"rising": day / 45},
            ),
            *([cell({}, name="h100")] if day % 2 else []),
        )
        for day in range(1, 41)
    ]
    workspace("history", *saved(nights, workspace.folder)).expect(0)
    page = opened((workspace.folder / "runs" / "history.html").read_text())
    assert page.locator("h1").inner_text() == "History: 1 still failing, 1 creeping"
    assert (page.locator(".day").count(), page.locator(".day.failed").count()) == (31 + 15, 3)
    page.locator(".day.upgraded").click()
    assert all(
        text in page.locator("#day").inner_text() for text in ("run day38", "driver 550 → 551", markup)
    )
    page.get_by_role("button", name="Earlier").click()
    assert page.locator(".day.failed").count() == 0
    heights = page.locator("#chart .point").evaluate_all("points => points.map((p) => p.cy.baseVal.value)")
    assert (len(heights), heights) == (40, sorted(heights, reverse=True))
    page.get_by_label("Search").fill("img")
    assert (page.locator("#chart .point").count(), page.locator("#chart .failure").count()) == (37, 3)

    nights[37].history = news_of(summaries(nights[:38]))
    page = opened(as_html(nights[37], "run"))
    assert page.locator("h2").first.inner_text().startswith("History: 1 new")
    assert f"NEW mine::{markup}" in page.locator("#history").inner_text()
