"""The main job on a real Docker engine, with its goldens on a real S3 server."""

import os
import signal

import pytest

from support import servers
from support.gpus import A100, machine_with
from support.wheels import make_wheel
from support.workspace import PRODUCT, wait_until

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
def engine():
    with servers.docker_engine() as running:
        yield running


@pytest.fixture
def project(workspace, engine):
    workspace.environment["DOCKER_HOST"] = engine.address
    workspace.write("lib/library.py", "GAIN = 1.0\n")
    workspace.write(
        "matrix.yaml",
        f"""
        suites: mine
        matrix: [{{cpu: native, torch: 2.13.0}}]
        images: {{base: "{engine.base}", registry: "{engine.registry}/team"}}
        worker: {{pythonpath: lib}}
        """,
    )
    yield workspace
    assert engine.client.containers.list(all=True) == []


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


def test_a_container_has_no_secret_network_or_write_access_and_survives_crashes(project, bucket):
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
            assert not [name for name in os.environ if name.startswith("AWS_")]
            assert os.listdir("/sys/class/net") == ["lo"]
            assert not os.access(__file__, os.W_OK)
            return t.randn(4)
        """
    )
    done = project("run").expect(1, "ended by SIGSEGV", "time limit of 1 s")
    assert done.verdicts == {"crashes": "error", "hangs": "error", "sealed": "new"}
    assert "in hangs" in next(done.folder.glob("cells/*/cases.log")).read_text()


def test_ctrl_c_leaves_no_container(project):
    project.suite(PRODUCT, "@case\ndef waits(t):\n    time.sleep(600)")
    process = project.start("run")
    events = "runs/latest/cells/*/cases/1/events.jsonl"
    wait_until(
        lambda: any(path.read_text().count('"Started"') == 2 for path in project.folder.glob(events)), 600
    )
    process.send_signal(signal.SIGINT)
    assert project.finish(process).expect(130, "INTERRUPTED").results["interrupted"]


def test_a_base_image_that_cant_be_pulled_is_exit_3(project, engine):
    matrix = project.folder / "matrix.yaml"
    matrix.write_text(matrix.read_text().replace("base:bookworm", "absent:1"))
    project.suite(PRODUCT)
    project("run").expect(3, f"can't pull the base image {engine.registry}/absent:1", "--runtime venv")


@pytest.fixture
def gpu_project(project, engine):
    """Its wheels are empty, since this engine has no GPU to run them on."""
    wheels = project.folder / "wheels"
    make_wheel(wheels, "torch", "2.13.0+cu126", requires=["nvidia-cudnn-cu12==9.10.2.21"])
    make_wheel(wheels, "numpy", "2.0")
    for version in ("9.10.2.21", "9.12.0.46"):
        make_wheel(wheels, "nvidia_cudnn_cu12", version)
    project.write(
        "matrix.yaml",
        f"""
        matrix: [{{gpu: a100, torch: 2.13.0, cuda: 12.6, cudnn: 9.12}}]
        images: {{gpu_base: "{engine.base}", registry: "{engine.registry}/gpu", wheels: wheels}}
        """,
    )
    project.environment |= machine_with(A100)
    return project


def test_a_gpu_cell_gets_its_own_cudnn_and_asks_the_engine_for_its_gpu(gpu_project, engine):
    done = gpu_project("run").expect(3, "NVIDIA Container Toolkit", "capabilities: [[gpu]]")
    image = done.cell["runtime"].split()[1]
    installed = engine.client.containers.run(image, ["ls", "/opt/stack"], network_mode="none", remove=True)
    assert b"nvidia_cudnn_cu12-9.12.0.46.dist-info" in installed
    assert b"9.10.2.21" not in installed


def test_an_image_in_the_registry_is_pulled_and_not_built(gpu_project, engine):
    _, tag, image_id = gpu_project("run").expect(3).cell["runtime"].split()
    assert "error" not in engine.client.images.push(tag)
    engine.client.images.remove(tag)
    done = gpu_project("run").expect(3, f"pulling {tag}")
    assert "building" not in done.text
    assert done.cell["runtime"].split()[1:] == [tag, image_id]
