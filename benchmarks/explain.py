"""Times ``explain`` on a pretrained MiniLM whose layer norm has a wrong epsilon, and the run that fails.

python benchmarks/explain.py    # needs transformers, and the Hugging Face hub
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITE = """
import os, torch
from goldmatrix import case
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
text = AutoTokenizer.from_pretrained(NAME)(["Is that TF32, or a bug?"])
model = AutoModel.from_pretrained(NAME)
if "PLANTED" in os.environ:
    right = torch.nn.functional.layer_norm
    torch.nn.functional.layer_norm = lambda x, shape, weight, bias, eps: right(x, shape, weight, bias, 1e-5)

@case
def embeddings(t):
    return t.module(model, keep_weights=True)(t.tensor(text.input_ids)).last_hidden_state
"""
STACK = ["--python", sys.executable, "--suite", "mine.py"]


def seconds(code, *arguments, **environment):
    start, command = time.perf_counter(), [sys.executable, "-m", "goldmatrix", *arguments]
    done = subprocess.run(command, cwd=FOLDER, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    print(done.stdout, file=sys.stderr)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as FOLDER:
    Path(FOLDER, "mine.py").write_text(SUITE)
    seconds(0, "update-golden", *STACK)
    run = seconds(1, "run", *STACK, PLANTED="1")
    explain = seconds(0, "explain", "runs/latest", "embeddings", PLANTED="1")
    print(f"explain: {explain:.1f} s; the failing run: {run:.1f} s; ratio {explain / run:.1f}")
