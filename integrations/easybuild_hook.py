"""An EasyBuild hook that stops the installation of a PyTorch that gives wrong numbers.

    goldmatrix easybuild-hook > goldmatrix_hook.py
    eb --hooks goldmatrix_hook.py PyTorch-2.1.2-foss-2023a-CUDA-12.1.1.eb

If your site has hooks already, call validate(self) from its post_sanitycheck_hook.

GOLDMATRIX_COMMAND   the command, if it is not the goldmatrix on PATH
GOLDMATRIX_OPTIONS   more options for goldmatrix validate, such as --gpu a100 --golden /sw/goldens
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError, print_msg
from easybuild.tools.config import build_option

# Found now, since EasyBuild is about to purge the modules, which may take it off PATH.
COMMAND = shutil.which(os.environ.get("GOLDMATRIX_COMMAND", "goldmatrix"))
OPTIONS = shlex.split(os.environ.get("GOLDMATRIX_OPTIONS", ""))


def pre_fetch_hook(self: Any, *args: Any, **kwargs: Any) -> None:
    """Reports a missing goldmatrix before the build, not hours later."""
    if installs_torch(self):
        _command()


def post_sanitycheck_hook(self: Any, *args: Any, **kwargs: Any) -> None:
    validate(self)


def installs_torch(easyblock: Any) -> bool:
    extensions = [item if isinstance(item, str) else item[0] for item in easyblock.cfg.get_ref("exts_list")]
    is_python = easyblock.cfg["exts_defaultclass"] == "PythonPackage"  # R has a torch too
    return easyblock.name.lower() == "pytorch" or (is_python and "torch" in extensions)


def validate(easyblock: Any) -> None:
    if not installs_torch(easyblock) or easyblock.dry_run:
        return
    out = Path(tempfile.mkdtemp(), "goldmatrix")  # after a failure, EasyBuild keeps it beside its log
    command = [_command(), "validate", "--prefix", easyblock.installdir, "--out", str(out), *OPTIONS]
    # Only under --sanity-check-only is the module still loaded at this point.
    is_installing = not build_option("sanity_check_only")
    loaded = easyblock.load_fake_module(purge=True) if is_installing else None
    try:
        done = subprocess.run(command, cwd=str(out.parent), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    finally:
        if loaded:
            easyblock.clean_up_fake_module(loaded)
    output = done.stdout.decode(errors="replace")
    easyblock.log.info("%s\n%s", " ".join(command), output)
    if done.returncode:
        is_wrong = done.returncode == 1 and "\nFAILED: " in output
        what = "gives wrong numbers" if is_wrong else "could not be judged"
        raise EasyBuildError("goldmatrix: this PyTorch %s. See %s\n%s", what, out, output[-6000:])
    verdict = Path(easyblock.installdir, "easybuild", "goldmatrix.md")
    if is_installing:
        with contextlib.suppress(OSError):  # under --module-only, the installation may be read-only
            verdict.parent.mkdir(exist_ok=True)
            shutil.copyfile(str(out / "report.md"), str(verdict))
            print_msg("goldmatrix: passed. The report is in %s", verdict, log=easyblock.log)
            return
    print_msg("%s", (out / "report.md").read_text(encoding="utf-8"), log=easyblock.log)


def _command() -> str:
    if COMMAND is None:
        raise EasyBuildError("goldmatrix is not on PATH. Install it, or set GOLDMATRIX_COMMAND")
    return COMMAND
