"""The manual's example, on the real model from the Hugging Face hub."""

import json
import re
import sys

import pytest

from support.servers import cached, call
from support.workspace import MATRIX, REPOSITORY

pytestmark = pytest.mark.compat


def test_ten_lines_guard_a_pretrained_model(workspace):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / "cases.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "from_pretrained" in block)
    assert len(example.splitlines()) <= 10
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "transformers==5.27.1", "--target"]
    packages = cached("transformers", lambda folder: call(*pip, folder))
    workspace.write("matrix.yaml", f"{MATRIX}worker: {{pythonpath: [{json.dumps(str(packages))}]}}")
    workspace.write("suites/mine.py", example)
    workspace("update-golden", "-k", "float32").expect(0, "1 added")

    workspace.write("suites/faulty.py", "import torch\ntorch.nn.LayerNorm.eps = property(lambda _: 1e-3)")
    workspace.write("suites/mine.py", f"{example}import faulty\n")
    workspace("run", "-k", "float32").expect(1, "FAILED mine::embeddings[float32]")
