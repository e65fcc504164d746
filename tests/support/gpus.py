import os
from pathlib import Path

FAKE_GPU = Path(__file__).with_name("fake_gpu")
A100 = "NVIDIA A100-SXM4-40GB"


def machine_with(*names):
    """The environment of a machine whose nvidia-smi lists these GPUs."""
    visible = ",".join(map(str, range(len(names))))
    path = f"{FAKE_GPU}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "FAKE_GPUS": "\n".join(names), "CUDA_VISIBLE_DEVICES": visible}
