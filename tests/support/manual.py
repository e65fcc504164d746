"""Follows a page of the manual as its reader would."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

from support.workspace import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def blocks(page):
    found = re.findall(r"(?ms)^( *)```(\w*)\n(.*?)^\1```", page.read_text())
    return [(language, textwrap.dedent(text)) for _, language, text in found]


def follow(page, folder, commands, changes=None, **environment):
    """Saves each block that names its file, and runs each line of shell. Text must have been printed."""
    identity = {
        f"GIT_{who}_{what}": "reader" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    variables = os.environ | identity | {"PATH": f"{commands}:{os.environ['PATH']}"} | environment
    printed = ""
    for language, text in blocks(REPOSITORY / "docs" / page):
        for old, new in (changes or {}).items():
            text = text.replace(old, new)
        if named := re.match(r"# ([\w/]+\.(?:py|yaml))\n", text):
            (folder / named[1]).parent.mkdir(exist_ok=True)
            (folder / named[1]).write_text(text)
        elif language == "text":
            for line in text.splitlines():
                assert " ".join(line.split()) in " ".join(printed.split()), printed
        elif language == "sh":
            printed = ""
            for line in text.splitlines():
                script = f'{line}\ncode=$?; printf "\\0%s" "$PWD"; exit $code'
                done = subprocess.run(
                    ["bash", "-c", script], cwd=folder, env=variables, capture_output=True, text=True
                )
                output, _, place = done.stdout.rpartition("\0")
                printed, folder = printed + output + done.stderr, Path(place)
                assert done.returncode == line.endswith("# exit 1"), f"{line}\n{printed}"
    return folder
