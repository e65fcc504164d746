"""The main job in real Docker, Podman and Apptainer, with its goldens on a real S3 server."""

import json
import os
import signal

import pytest

from goldmatrix.core.cell import ENGINES
from support import servers
from support.gpus import A100, machine_with
from support.wheels import torch_wheels
from support.workspace import PRODUCT, REPOSITORY, wait_until

# Each is split among the threads. A single one could come out the same by chance.
LONG_SUM = """
@case
def long_sum(t):
    return torch.stack([row.sum() for row in t.randn(32, 100_000)])
"""
# A library that is mounted, not installed: a fault in it is no edit of the case.
SCALED = """
import library

@case
def scaled(t):
    return t.randn(32, 32).tanh() * library.GAIN
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """One for all tests, so that the SIF is made once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(workspace, site, cache):
    wheels = servers.cached("torch-wheels", torch_wheels)
    workspace.environment |= site.environment | {"GOLDMATRIX_CACHE": str(cache)}
    workspace.write("lib/library.py", "GAIN = 1.0\n")
    workspace.write(
        "matrix.yaml",
        f"""
        suites: mine
        matrix: [{{cpu: native, torch: 2.13.0}}]
        images: {{base: "{site.base}", registry: "{site.registry}/team", wheels: "{wheels}"}}
        worker: {{pythonpath: lib}}
        """,
    )
    yield workspace
    assert site.leftovers() == []


def test_record_then_identical_close_failed_and_stale(project, bucket):
    project.environment["GOLDMATRIX_STORE"] = bucket.url
    project.suite(LONG_SUM, SCALED)
    done = project("update-golden").expect(0, "2 added", f"The packs are in {bucket.url}")
    assert done.cell["runtime"].startswith("docker ")
    assert len(bucket.keys()) == 2
    assert not (project.folder / "golden" / "packs").exists()

    # With nothing listening at the endpoint, any download would be exit 3.
    done = project(
        "run", AWS_ENDPOINT_URL=os.environ["AWS_ENDPOINT_URL"].rpartition(":")[0] + f":{servers.free_port()}"
    )
    assert done.expect(0).verdicts == {"long_sum": "identical", "scaled": "identical"}
    assert done.results["downloaded_bytes"] == 0
    assert "building" not in done.text

    done = project("run", "--threads", "1").expect(0)
    assert done.verdicts == {"long_sum": "close", "scaled": "identical"}
    assert done.results["downloaded_bytes"] > 0

    project.write("lib/library.py", "GAIN = 1.001\n")
    done = project("run").expect(1, "FAILED mine::scaled[float32]", "elements past the limit; worst at [")
    assert done.verdicts == {"long_sum": "identical", "scaled": "failed"}
    assert done.results["downloaded_bytes"] == 0  # the cache has them by now

    project.write("lib/library.py", "GAIN = 1.0\n")
    project.suite(LONG_SUM, SCALED.replace("tanh", "sigmoid"))
    assert project("run").expect(1, "STALE mine::scaled").verdicts == {
        "long_sum": "identical",
        "scaled": "stale",
    }


@pytest.mark.slow
def test_an_image_that_went_through_the_registry_gives_the_same_bits_everywhere(project, site):
    def digests(*arguments, **environment):
        done = project(
            "run", "--suite", "smoke", "--golden", REPOSITORY / "golden", *arguments, **environment
        )
        assert "building" not in done.expect(0).text
        return done, {name: case["produced"]["digest"] for name, case in done.cases.items()}

    project("images", "build").expect(0, "docker, ")
    (pushed,) = project("images", "push", "--json").expect(0).json["images"]
    name, digest = pushed["name"], pushed["image"]["digest"]
    site.docker.images.remove(name)
    project("images", "list").expect(0, f"{name}  no ")

    by_digest = f"{name.rpartition(':')[0]}@{digest}"
    project.write("ready.yaml", f"matrix: {{cpu: native, torch: 2.13.0, image: '{by_digest}'}}")
    done, in_docker = digests("--matrix", "ready.yaml")
    done.expect(0, f"pulling {by_digest}")
    assert (done.cell["image"]["digest"], done.cell["image"]["id"]) == (digest, pushed["image"]["id"])
    assert json.loads(done.cell["image"]["labels"]["org.goldmatrix.recipe"])["torch"] == "2.13.0+cpu"
    assert len(in_docker) > 40

    project("images", "pull").expect(0, digest)
    project("images", "pull", "--runtime", site.needs("apptainer")).expect(0, ".sif")
    for runtime in map(site.needs, ("podman", "apptainer")):
        done, found = digests("--runtime", runtime)
        assert (done.cell["runtime"].split()[:2], found) == ([runtime, name], in_docker)
    project.write("matrix.yaml", "matrix: {cpu: native, torch: 2.13.0}")
    done, found = digests("--runtime", "venv", GOLDMATRIX_CACHE=str(servers.CACHE / "cache"))
    assert (done.cell["runtime"].split()[0], found) == ("venv", in_docker)


# Podman and Apptainer each take minutes to convert the image with torch.
# To convert the image for Podman and Apptainer takes minutes.
each_engine = pytest.mark.parametrize(
    "runtime", [name if name == "docker" else pytest.param(name, marks=pytest.mark.slow) for name in ENGINES]
)


@each_engine
def test_a_container_has_no_secret_network_or_write_access_and_survives_crashes(
    project, site, bucket, runtime
):
    text = "it's $(text), `too`: $HOME"
    project.write(
        "matrix.yaml",
        (project.folder / "matrix.yaml")
        .read_text()
        .replace("lib}", f"'a,b:c', env: {{TEXT: {json.dumps(text)}}}}}"),
    )
    project.write("a,b:c/library.py", f"TEXT = {text!r}")
    project.suite(
        """
        @case
        def crashes(t):
            import ctypes
            ctypes.string_at(0)

        @case(timeout=1)
        def hangs(t):
            time.sleep(600)

        @case
        def sealed(t):
            import library, shutil, socket
            assert not [name for name, value in os.environ.items() if "AWS_" in name or "hunter2" in value]
            assert os.environ["TEXT"] == library.TEXT
            print("passed:", os.environ["HUB_TOKEN"], os.environ["HUB_TOKEN"].upper())
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            with socket.create_server(("127.0.0.1", 0)) as server:  # as ranks meet
                socket.create_connection(server.getsockname()).close()
            assert min(shutil.disk_usage(folder).free for folder in ("/dev/shm", "/tmp")) > 1e9
            assert os.access(os.path.expanduser("~"), os.W_OK)
            assert not os.access(__file__, os.W_OK)
            return t.randn(4)
        """
    )
    secrets = {"https_proxy": "http://me:hunter2@127.0.0.1:1", "no_proxy": "*", "APPTAINERENV_OWN": "hunter2"}
    options = ["--runtime", site.needs(runtime), "--pass-env", "HUB_TOKEN"]
    done = project("run", *options, HUB_TOKEN="swordfish", **secrets)
    done.expect(1, "ended by SIGSEGV", "time limit of 1 s")
    assert done.verdicts == {"crashes": "error", "hangs": "error", "sealed": "new"}
    log = next(done.folder.glob("cells/*/cases.log")).read_text()
    assert "in hangs" in log
    assert "passed: *** SWORDFISH" in log


@each_engine
def test_ctrl_c_leaves_no_container(project, site, runtime):
    project.suite(PRODUCT, "@case\ndef waits(t):\n    time.sleep(600)")
    process = project.start("run", "--runtime", site.needs(runtime))
    events = "runs/latest/cells/*/cases/1/events.jsonl"
    wait_until(
        lambda: any(path.read_text().count('"Started"') == 2 for path in project.folder.glob(events)), 600
    )
    process.send_signal(signal.SIGINT)
    assert project.finish(process).expect(130, "INTERRUPTED").results["interrupted"]
    assert runtime != "podman" or site.podman("ps", "--all", "--quiet") == ""


@pytest.mark.slow
def test_a_gpu_cell_that_apptainer_gives_no_gpu_is_exit_3(project, site):
    """Its --nv finds no driver here, and starts the container all the same."""
    site.needs("apptainer")
    (built,) = project("images", "build", "--runtime", "apptainer", "--json").expect(0).json["images"]
    project.write("matrix.yaml", f"matrix: {{gpu: a100, torch: 2.13.0, image: '{built['image']['file']}'}}")
    done = project("run", **machine_with(A100)).expect(3, "this cell needs a GPU, but its torch can use none")
    assert (done.cell["runtime"].split()[0], done.cell["status"], done.cell["cases"]) == (
        "apptainer",
        "unrun",
        [],
    )
