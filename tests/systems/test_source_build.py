"""The source recipe, with real git, apt, gcc and ccache. Torch and NVIDIA's libraries are stand-ins."""

import json
import shutil
import sysconfig

import pytest

from goldmatrix.core.errors import UnavailableError
from goldmatrix.runtimes import Checkout
from support import nvidia, servers
from support.git import commit_all, git
from support.workspace import PRODUCT, REPOSITORY

PATCH = "--- a/greeting.txt\n+++ b/greeting.txt\n@@ -1 +1 @@\n-hello\n+patched\n"
SITE = "gpu: [v100, a100, rtx3090, l4], torch: 1.7.1, cuda: 11.1.1, cudnn: 8.0.4.30, python: 3.11"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part" / "part.txt").write_text("a part")
    commit_all(tmp_path / "part")
    folder = shutil.copytree(REPOSITORY / "tests/support/stand_in_torch", tmp_path / "torch")
    git(folder, "init", "--initial-branch=main")
    git(folder, "submodule", "add", "../part", "third_party/part")
    commit_all(folder)
    git(folder, "tag", "--annotate", "-m", "release", "v1.7.1")
    return folder


@pytest.fixture(scope="module")
def apt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apt")
    for library, version, number in [
        ("cudnn", "8.0.4.30-1+cuda10.2", 1),
        ("cudnn", "8.0.4.30-1+cuda11.1", 8004),
        ("cudnn", "8.0.5.39-1+cuda11.1", 8005),
        ("nccl", "2.8.3-1+cuda11.0", 2803),
        ("nccl", "2.8.3-1+cuda11.2", 2),
        ("nccl", "2.8.4-1+cuda11.1", 2804),
    ]:
        nvidia.add_packages(folder, library, version, number)
    nvidia.sign(folder)
    with servers.web_server(folder) as url:
        yield folder, url


@pytest.fixture(scope="module")
def cuda_base(site, apt):
    """Like NVIDIA's, it holds a later NCCL than the cell's."""
    script = "dpkg -i /apt/libnccl*2.8.4*.deb && apt-mark hold libnccl2 libnccl-dev"
    container = site.docker.containers.run(
        site.base, ["sh", "-c", script], volumes=[f"{apt[0]}:/apt"], network_mode="none", detach=True
    )
    assert container.wait()["StatusCode"] == 0
    container.commit(f"{site.registry}/cuda", "11.1.1-ubuntu18.04", changes="ENV CUDA_VERSION=11.1.1")
    container.remove()
    return f"{site.registry}/cuda:{{cuda}}-ubuntu{{ubuntu}}"


@pytest.mark.slow
def test_it_builds_installs_and_reuses_all_that_it_can(workspace, site, source, apt, cuda_base):
    def matrix(block, more=""):
        fixed = {"url": str(source), "patches": "fix.patch", "env": {"USE_MKLDNN": 0, "NOTE": "a 'b' $c"}}
        images = {"source_base": cuda_base, "apt": {"url": apt[1], "key": f"{apt[1]}/key.pub"}}
        sources = {"default": {"url": "../torch"}, "fixed": fixed}
        workspace.write(
            "matrix.yaml",
            json.dumps({"sources": sources, "images": images})[:-1] + f", matrix: {{{block}}}{more}}}",
        )

    def build(*arguments):
        done = workspace("images", "build", "--gpu", "a100", "--json", *arguments).expect(0)
        (built,) = done.json["images"]
        return (
            done.text,
            built["image"],
            json.loads(site.output_of(built["name"], "python3", "-c", "import torch")),
        )

    workspace.environment |= site.environment | {"SITE_TOKEN": "hunter2"}
    workspace.write("fix.patch", PATCH)
    matrix(f"{SITE}, nccl: 2.8.3, build: source")
    _, image, record = build()
    commit = git(source, "rev-parse", "HEAD").strip()
    assert record["compiled"] == record["loaded"] == [8004, 2803]
    assert (record["commit"], record["greeting"], record["submodule"]) == (commit, "hello\n", "a part")
    # CUDA 11.1 doesn't know the L4, which runs the code of 8.6.
    wanted = {
        "TORCH_CUDA_ARCH_LIST": "7.0;8.0;8.6",
        "USE_CUDA": "1",
        "USE_SYSTEM_NCCL": "1",
        "USE_CUDNN": "1",
    }
    assert (
        record["environment"].items()
        >= (wanted | {"PYTORCH_BUILD_VERSION": f"1.7.1+git{commit[:7]}"}).items()
    )
    assert "SITE_TOKEN" not in record["environment"]
    assert (record["cache"]["cache_miss"], record["cache"]["direct_cache_hit"]) == ("1", "0")
    assert json.loads(image["labels"]["org.goldmatrix.recipe"])["commit"] == commit
    assert site.output_of(image["name"], "sh", "-c", "command -v cc ccache || echo none") == "none\n"

    text, again, _ = build()
    assert (again, "building" in text) == (image, False)

    matrix(f"{SITE}, nccl: 2.8.3, build: source", ", worker: {requirements: idna}")
    text, other, _ = build()
    assert (other["name"] != image["name"], "reusing the wheel" in text, "compiling" in text) == (
        True,
        True,
        False,
    )

    matrix(f"{SITE}, nccl: 2.8.3, source: fixed")
    text, _, record = build()
    assert (record["greeting"], record["environment"]["NOTE"]) == ("patched\n", "a 'b' $c")
    assert (record["cache"]["cache_miss"], record["cache"]["direct_cache_hit"]) == ("1", "1")
    assert "installing the" not in text

    container = site.docker.containers.create(f"{site.registry}/cuda:11.1.1-ubuntu18.04", "true")
    container.commit(f"{site.registry}/cuda", "11.1.1-ubuntu18.04", changes="ENV MOVED=yes")
    container.remove()
    assert build()[2]["environment"]["MOVED"] == "yes"  # so the wheel was compiled again

    workspace.write(
        "fix.patch",
        "--- a/versions.c\n+++ b/versions.c\n@@ -1 +1,2 @@\n+#error broken\n #include <cudnn.h>\n",
    )
    workspace("images", "build", "--all").expect(3, "torch failed to compile in ", "#error broken", "Log: ")
    matrix(f"{SITE.replace('1.7.1', '1.8.0')}, build: source")
    git(source, "tag", "v1.8.0")
    workspace("images", "build", "--all").expect(3, "is torch 1.7.0a0, not 1.8.0")
    matrix(f"{SITE.replace('8.0.4.30', '8.0.3')}, build: source")
    workspace("images", "build", "--all").expect(
        3, "failed at 'RUN python3 /opt/recipe/pin", "apt has no libcudnn8 8.0.3", "8.0.5.39-1+cuda11.1"
    )
    assert site.leftovers() == []


def test_a_branch_is_looked_up_every_time_and_a_tag_is_remembered(source, tmp_path):
    def commit_of(ref):
        return Checkout.of(str(source), ref, [], tmp_path).commit

    tagged = commit_of("v1.7.1")
    assert tagged == commit_of("main") == git(source, "rev-parse", "HEAD").strip()
    (source / "greeting.txt").write_text("moved")
    assert commit_all(source) == commit_of("main") != commit_of("v1.7.1")
    with pytest.raises(UnavailableError, match="has no tag or branch"):
        commit_of(tagged[:8])
    shutil.rmtree(source)
    assert commit_of("v1.7.1") == commit_of(tagged.upper()) == tagged
    with pytest.raises(UnavailableError, match="can't look up 'main'"):
        commit_of("main")


def test_a_patch_is_the_same_however_it_was_saved_and_a_wrong_one_is_named(source, tmp_path):
    patch, digests = tmp_path / "fix.patch", set()
    saved = [PATCH.encode(), PATCH.replace("\n", "\r\n").encode("utf-8-sig"), PATCH.strip().encode()]
    for number, content in enumerate(saved):
        patch.write_bytes(content)
        checkout = Checkout.of(str(source), "main", [patch], tmp_path)
        checkout.make(tmp_path / str(number), tmp_path / "log")
        assert (tmp_path / str(number) / "greeting.txt").read_bytes() == b"patched\n"
        digests.update(checkout.patch_digests)
    assert len(digests) == 1
    with pytest.raises(UnavailableError, match=r"fix\.patch doesn't apply(.|\n)*greeting\.txt"):
        Checkout.of(str(source), "main", [patch, patch], tmp_path).make(tmp_path / "twice", tmp_path / "log")
    patch.write_bytes(PATCH.encode("utf-16"))
    with pytest.raises(UnavailableError, match=r"fix\.patch:1: not UTF-8 text\. Save"):
        assert Checkout.of(str(source), "main", [patch], tmp_path).patch_digests


def test_a_login_in_the_url_is_never_shown(tmp_path):
    url = f"http://me:hunter2@127.0.0.1:{servers.free_port()}/torch.git"
    with pytest.raises(UnavailableError, match="can't get") as caught:
        Checkout.of(url, "a" * 40, [], tmp_path).make(tmp_path / "source", tmp_path / "log")
    assert "hunter2" not in str(caught.value) + (tmp_path / "log").read_text()


# Its wheel holds only a path to the tests' own torch, the commit, and the gain of a planted fault.
LINKING_SETUP = """
import os, pathlib, subprocess
from setuptools import setup
subprocess.run([os.environ["CMAKE_C_COMPILER_LAUNCHER"], "cc", "-c", os.path.abspath("kernel.c")], check=True)
commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
pathlib.Path("built.py").write_text(f'''
import os, sys
if any(word.endswith("main.py") for word in sys.orig_argv):
    sys.path.append({%r!r})
    import torch
    torch.version.git_version, os.environ["PLANTED"] = {commit!r}, {open("gain").read()!r}
''')
pathlib.Path("built.pth").write_text("import built")
setup(name="torch", version=os.environ["PYTORCH_BUILD_VERSION"], packages=[""], package_data={"": ["*.pth"]})
"""


@pytest.mark.slow
def test_bisect_builds_commits_and_skips_one_that_does_not_compile(workspace, site, tmp_path):
    packages, commits = sysconfig.get_path("purelib"), []
    (source := tmp_path / "torch").mkdir()
    (source / "setup.py").write_text(LINKING_SETUP % packages)
    for number, (gain, code) in enumerate([(1, ""), (1, "#error broken"), (1, ""), (1.01, "")]):
        for name, text in {
            "gain": gain,
            "kernel.c": code,
            "number": number,
            "version.txt": "2.13.0a0",
        }.items():
            (source / name).write_text(str(text))
        commits.append(commit_all(source))
    matrix = {
        "suites": "mine",
        "matrix": {"cpu": "native", "torch": "2.13.0", "build": "source", "python": "3.11"},
        "sources": {"default": {"url": str(source)}},
        "images": {"base": site.base},
        "worker": {"mounts": packages},
    }
    workspace.write("matrix.yaml", json.dumps(matrix))
    workspace.suite(PRODUCT.replace("planted()", "(planted() if t.dtype == torch.float32 else 1)"))
    workspace.environment |= site.environment
    done = workspace("bisect", "--commit", f"{commits[0]}..main")
    done.expect(0, f"Skipped {commits[1][:12]} (test): torch failed to compile", "#error broken")
    assert done.text.splitlines()[-3:-1] == [
        f"  last that passes: {commits[2][:12]} (test)",
        f"  first that fails: {commits[3][:12]} (test)",
    ]
    assert site.leftovers() == []
