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
    page = "how-to/guard-your-model.md"
    follow(page, tmp_path, Path(sys.executable).parent, changes, PYTHONPATH=str(packages))
    assert len(bucket.keys()) == 2


def test_a_model_output_with_its_kv_cache_and_dropout(workspace):
    workspace.suite("""
        from transformers import GPT2Config, GPT2LMHeadModel

        @case(dtypes=["float32", "bfloat16"])
        def gpt(t):
            config = GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4)
            tokens = t.randint(0, 50, (2, 12))
            return t.module(GPT2LMHeadModel(config))(tokens, labels=tokens)
        """)
    done = workspace("run", PYTHONPATH=str(cached("transformers", _install))).expect(0, "2 new")
    outputs = {comparison["output"] for comparison in done.cases["gpt"]["comparisons"]}
    assert outputs == {"loss", "logits", *(f"past_key_values.{n}.{part}" for n in (0, 1) for part in (0, 1))}
