"""What the manual shows must work. test_install.py follows the tutorial, and compat the pretrained model."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from goldmatrix.cli.commands import app
from goldmatrix.core import yamlfile
from goldmatrix.judge import KnownIssues, Policy
from goldmatrix.matrix import Matrix
from support.manual import PAGES, blocks, follow
from support.workspace import REPOSITORY

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))


def test_the_page_on_pytest(tmp_path):
    follow("how-to/use-pytest.md", tmp_path, Path(sys.executable).parent)
    assert list(tmp_path.glob("golden/*/tests.test_layer.lock"))


def test_every_command_has_the_options_that_it_is_shown_with():
    root, scripts = typer.main.get_command(app), [t for p in PAGES for kind, t in blocks(p) if kind == "sh"]
    lines = re.findall(r"(?m)(?:^|&& )goldmatrix ([^>&\n]*)", "".join(scripts))
    assert len(lines) > 40
    for line in lines:
        command, words = root, shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("goldmatrix", words)


@each_page
def test_every_setting_is_read(page, tmp_path):
    for text in (text for language, text in blocks(page) if language == "yaml"):
        keys, path = yaml.safe_load(text).keys(), tmp_path / "example.yaml"
        if model := KnownIssues if "issues" in keys else Policy if "overrides" in keys else None:
            path.write_text(text)
            yamlfile.load(path, model)
        else:
            path.write_text(text + "matrix: {cpu: avx2, torch: 2.13.0}" * ("matrix" not in keys))
            Matrix(path)


@each_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {readme.parent / target for target in re.findall(r"\]\(([^)#]+)", readme.read_text())}
    assert [page for page in others if page not in linked] == []
