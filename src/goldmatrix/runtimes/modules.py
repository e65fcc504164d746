"""Loads a site's environment modules with Lmod or Environment Modules."""

import functools
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import is_below, scratch_folder
from goldmatrix.runtimes.process import ask

# The modules are unloaded first, so that comparing the two environments shows what they add.
_SCRIPT = """\
folder=$1; shift
tool=${LMOD_CMD:-${MODULES_CMD:-$(command -v modulecmd)}}
if [ -n "$tool" ]; then
    module() { local code; code=$("$tool" bash "$@"); local status=$?; eval "$code" && return $status; }
fi
type module >/dev/null 2>&1 || { echo "neither Lmod nor Environment Modules is set up here" >&2; exit 1; }
for ((i = $#; i > 0; i--)); do module unload "${!i}" >/dev/null 2>&1; done
env -0 >"$folder/before"
for name; do module load "$name" >&2 || exit 1; done
env -0 >"$folder/after"
"""
_LOAD_SECONDS = 300


@dataclass(frozen=True)
class Modules:
    names: tuple[str, ...]
    variables: Mapping[str, str]  # the environment with the modules loaded
    before: Mapping[str, str]  # the environment without them

    @classmethod
    @functools.cache
    def load(cls, names: tuple[str, ...]) -> "Modules":
        if wrong := [name for name in names if not name or name.startswith("-")]:
            raise UnavailableError(f"'{wrong[0]}' is not the name of a module")
        is_set_up = os.environ.keys() & {"LMOD_CMD", "MODULES_CMD"} or shutil.which("modulecmd")
        with scratch_folder() as scratch:
            # Under cron or in CI, only a login shell knows the module system.
            shell = ["bash", "-c" if is_set_up else "-lc", _SCRIPT, "module", str(scratch), *names]
            worked, complaint = ask(shell, _LOAD_SECONDS)
            if not worked:
                raise UnavailableError(f"can't load {' '.join(names)}: {complaint}")
            before, after = (_variables(scratch / name) for name in ("before", "after"))
        # Packages in the user's ~/.local must not replace the site's.
        return cls(names, after | {"PYTHONNOUSERSITE": "1"}, before)

    def __str__(self) -> str:
        return f"module {' '.join(self.names)}"

    def provide(self, package: Path, python: Path) -> bool:
        added = [
            Path(part).parent if Path(part).name == "bin" else Path(part)
            for name, value in self.variables.items()
            for part in set(value.split(":")) - set(self.before.get(name, "").split(":"))
            if part.startswith("/") and len(Path(part).parts) > 2
        ]
        # A module's python may start a container, whose packages can be at any path.
        inherited = [Path(part) for part in self.before.get("PYTHONPATH", "").split(":") if part]
        return is_below(package, added) or (is_below(python, added) and not is_below(package, inherited))


def _variables(path: Path) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in os.fsdecode(path.read_bytes()).split("\0") if entry)
    return {name: value for name, _, value in pairs if name != "_"}
