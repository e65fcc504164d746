"""A site's own build: as a module of Lmod or Environment Modules, and while EasyBuild installs it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.servers import missing
from support.workspace import REPOSITORY, Done, Workspace

PACKAGES = Path(sysconfig.get_path("purelib"))
# Imported by the build's own torch, as its last step.
WRONG_NUMBERS = "\n_right = layer_norm\nlayer_norm = lambda *arguments: _right(*arguments) * 1.001\n"
QUICK = ["--cpu", "generic", "-k", "smoke::layer_norm"]
TOOLS = {
    "LMOD_CMD": ("/usr/share/lmod/lmod/libexec/lmod", "Debian's lmod"),
    "MODULES_CMD": ("modulecmd", "conda-forge's environment-modules"),
}


def module_system(variable):
    name, source = TOOLS[variable]
    return {variable: shutil.which(name) or missing(f"there is no {name} ({source})")}


def install_torch(prefix, fault=""):
    """The tests' own torch, by links, with a Python that doesn't have it."""
    (prefix / "lib" / "torch").mkdir(parents=True)
    for path in (*PACKAGES.iterdir(), *(PACKAGES / "torch").iterdir()):
        if not (link := prefix / "lib" / path.relative_to(PACKAGES)).exists() and link.name not in (
            "__init__.py",
            "__pycache__",
        ):
            link.symlink_to(path)
    (prefix / "lib/torch/__init__.py").write_text((PACKAGES / "torch/__init__.py").read_text() + fault)
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(Path(sys.executable).resolve())
    return prefix


@pytest.fixture
def site_user(workspace, tmp_path):
    """With no matrix, and with a torch of their own on PATH."""
    (workspace.folder / "matrix.yaml").unlink()
    workspace.environment |= {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    return workspace


@pytest.mark.parametrize("variable", TOOLS)
def test_validate_judges_the_torch_of_a_module_and_no_other(site_user, tmp_path, variable):
    prefix = install_torch(tmp_path / "software")
    modules = {
        "core/GCC/12": f"module use {tmp_path}/gcc",
        "gcc/PyTorch/2.13.0-foss": f"prepend-path PATH {prefix}/bin\nprepend-path PYTHONPATH {prefix}/lib",
    }
    for name, text in modules.items():
        site_user.write(f"../{name}", f"#%Module\n{text}\n")
    site_user.environment |= module_system(variable) | {"MODULEPATH": str(tmp_path / "core")}

    done = site_user("validate", "--module", "GCC", "--module", "PyTorch/2.13.0-foss", *QUICK)
    done.expect(0, f"{prefix}/lib/torch", "against goldens of x86-generic-strict", "For a pull request: ")
    page = (done.folder / "report.md").read_text()
    assert page.startswith("## goldmatrix: PASSED")
    assert "module GCC PyTorch/2.13.0-foss" in page
    assert len(page.splitlines()) < 50
    site_user("validate", "--module", "PyTorch/2.13.0-foss").expect(
        2, "--module: can't load PyTorch/2.13.0-foss"
    )
    site_user("validate", "--module", "GCC", *QUICK).expect(3, "which module GCC doesn't provide")


def test_a_loaded_modules_packages_do_not_break_the_controller(site_user, tmp_path):
    site_user.write("../module/pydantic.py", "raise ImportError('built for another Python')")
    site_user("golden", "list", PYTHONPATH=str(tmp_path / "module")).expect(0, "smoke")


EASYCONFIG = """
easyblock = 'Bundle'
name = 'PyTorch'
version = '2.13.0'
homepage = 'https://pytorch.org'
description = 'A torch that is linked into place'
toolchain = SYSTEM
postinstallcmds = ['cp -a {built}/. %(installdir)s']
modextrapaths = {{'PATH': 'bin', 'PYTHONPATH': 'lib'}}
sanity_check_paths = {{'files': ['bin/python'], 'dirs': ['lib/torch']}}
"""


class EasyBuild(Workspace):
    def install(self, fault, *options, more=""):
        self.write("PyTorch.eb", EASYCONFIG.format(built=install_torch(self.folder / "built", fault)) + more)
        return self.eb(*options)

    def eb(self, *options):
        lmod = module_system("LMOD_CMD")
        # It refuses root.
        command = ["unshare", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)
        command += [sys.executable, "-m", "easybuild.main", "PyTorch.eb", f"--prefix={self.folder}/site"]
        command += [f"--tmpdir={self.folder}/tmp", "--disable-rpath", *options]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {"HOME": str(self.folder), "PATH": path, "GOLDMATRIX_OPTIONS": " ".join(QUICK), **lmod}
        variables["BASH_ENV"] = str(Path(lmod["LMOD_CMD"]).parents[1] / "init/bash")
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | variables | self.environment,
            capture_output=True,
            text=True,
        )
        return Done(min(done.returncode, 1), done.stdout + done.stderr, self.folder)

    @property
    def modules(self):
        return [path.name for path in self.folder.glob("site/modules/all/PyTorch/*")]


@pytest.fixture
def easybuild(tmp_path):
    site = EasyBuild(tmp_path / "eb")
    (site.folder / "matrix.yaml").unlink()
    site.write("hook.py", site("easybuild-hook").expect(0).text)
    return site


def test_the_hook_lets_a_good_torch_install_and_keeps_its_verdict(easybuild):
    easybuild.install("", "--hooks=hook.py").expect(0, "goldmatrix: passed")
    assert easybuild.modules == ["2.13.0.lua"]
    verdict = (easybuild.folder / "site/software/PyTorch/2.13.0/easybuild/goldmatrix.md").read_text()
    assert "PASSED" in verdict
    assert "site/software/PyTorch/2.13.0/lib/torch" in verdict
    easybuild.eb("--hooks=hook.py", "--sanity-check-only").expect(0, "## goldmatrix: PASSED")
    easybuild.environment["GOLDMATRIX_COMMAND"] = "nowhere"
    easybuild.eb("--hooks=hook.py", "--rebuild").expect(1, "goldmatrix is not on PATH")


def test_the_hook_refuses_a_torch_that_gives_wrong_numbers(easybuild):
    easybuild.install(WRONG_NUMBERS, "--hooks=hook.py").expect(1, "this PyTorch gives wrong numbers")
    assert easybuild.modules == []
    assert "FAILED smoke::layer_norm" in next(easybuild.folder.glob("tmp/**/report.md")).read_text()


def test_the_sanity_check_command_refuses_a_wrong_torch_and_a_torch_from_elsewhere(easybuild):
    example = (
        (REPOSITORY / "integrations/sanity_check.eb")
        .read_text()
        .replace("validate", f"validate {' '.join(QUICK)}")
    )
    easybuild.install(WRONG_NUMBERS, more=example).expect(
        1, "Sanity check failed", "FAILED smoke::layer_norm"
    )
    assert easybuild.modules == []
    shutil.rmtree(easybuild.folder / "built")
    easybuild.install(
        "", more=example + f"modextrapaths = {{}}\nmodextravars = {{'PYTHONPATH': '{PACKAGES}'}}"
    ).expect(1, "Sanity check failed", "which is not in")
    shutil.rmtree(easybuild.folder / "built")
    easybuild.install("", more=example).expect(0)
    assert easybuild.modules == ["2.13.0.lua"]
