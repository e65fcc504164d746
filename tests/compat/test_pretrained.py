"""The manual's page on guarding a model, with the real one from the Hugging Face hub."""

import json
import sys
from pathlib import Path

import pytest

from support.manual import follow
from support.servers import cached, call

pytestmark = [pytest.mark.compat, pytest.mark.slow]


def _install(folder):
    call(sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, "transformers==5.27.1")
    # This compiles the few modules that are needed. A worker keeps no bytecode.
    call(sys.executable, "-c", "from transformers import AutoModel, AutoTokenizer, BertModel", cwd=folder)


def test_a_pretrained_model_is_recorded_passes_elsewhere_and_fails_when_broken(tmp_path, bucket):
    packages = cached("transformers", _install)
    # The tests' own torch, to save making a venv.
    changes = {"runtime: venv": f"python: {json.dumps(sys.executable)}", "s3://goldens/models": bucket.url}
    changes["goldmatrix explain"] = "true"  # it takes minutes, and the tutorial has it too
    page = "how-to/guard-your-model.md"
    follow(page, tmp_path, Path(sys.executable).parent, changes, PYTHONPATH=str(packages))
    assert len(bucket.keys()) == 2
