import os
import signal

import pytest
from hypothesis import settings

from support import containers, servers
from support.workspace import Workspace

# Tests share the cores. Threads that spin while they wait make some of them twenty times slower.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Or else each of the hundreds of commands would compile goldmatrix anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Under nohup, commands would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _sealed_off(tmp_path_factory):
    """No test may reach the user's store, engine, GPU or cache, or a cloud's metadata service."""
    nowhere = tmp_path_factory.mktemp("nowhere")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(
                (
                    "AWS_",
                    "GOLDMATRIX_STORE",
                    "GOLDMATRIX_WEBHOOK",
                    "CI_",
                    "GITLAB_",
                    "GIT_AUTHOR_NAME",
                    "FORCE_COLOR",
                )
            ):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{servers.free_port()}")
        patch.setenv("AWS_CONFIG_FILE", str(nowhere / "config"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(nowhere / "credentials"))
        patch.setenv("DOCKER_HOST", f"unix://{nowhere}/docker.sock")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GOLDMATRIX_CACHE", str(nowhere / "cache"))
        for name, value in containers.podman_settings(nowhere).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "project")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def site():
    with containers.site() as running:
        yield running


@pytest.fixture
def bucket(minio, monkeypatch):
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left with one at the end."""
    slow = (
        "containers",
        "acceptance",
        "suites",
        "pretrained",
        "install",
        "slurm",
        "images",
        "source_build",
        "aarch64",
    )
    ranks = {f"test_{name}": rank for rank, name in enumerate(slow)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))
