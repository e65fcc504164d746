"""What references cost: a first run and a failing run, each beside a run against stored goldens.

    python benchmarks/first_run.py FOLDER [blocks|training|ops|distilgpt2]...

FOLDER keeps the recorded goldens. ``distilgpt2`` needs transformers, and the Hugging Face hub.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1]).resolve()
SUITES = {
    "blocks": """
from torch import nn
from goldmatrix import case

@case(params={"n": range(60)})
def block(t, n):
    layer = t.module(nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True))
    x = t.randn(2, 32, 64).requires_grad_()
    y = layer(x)
    y.backward(t.randn(y.shape))
    return {"y": y, "dx": x.grad, "dw": layer.linear1.weight.grad}
""",
    "training": """
import os, torch
from torch import nn
from goldmatrix import case

@case(params={"activation": ["gelu", "relu"], "optimiser": ["AdamW", "SGD"]})
def train(t, activation, optimiser):
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation, batch_first=True)
    net = t.module(nn.Sequential(layer, nn.Linear(32, 10)))
    step, losses = getattr(torch.optim, optimiser)(net.parameters(), lr=3e-3), []
    for _ in range(20):
        scores = net(t.randn(4, 16, 32)) * float(os.environ.get("PLANTED", 1))
        losses.append(nn.functional.cross_entropy(scores.flatten(0, 1), t.randint(0, 10, 64)))
        step.zero_grad()
        losses[-1].backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        step.step()
    return {"losses": torch.stack(losses), "head": net[1].weight.detach().clone()}
""",
    "distilgpt2": """
from goldmatrix import case
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
text = AutoTokenizer.from_pretrained(NAME)(["Two GPUs gave other numbers. Is that TF32, or is it a bug?"])
model = AutoModelForCausalLM.from_pretrained(NAME)

@case(dtypes=["float32", "bfloat16"])
def whole(t):
    return t.module(model, keep_weights=True)(t.tensor(text.input_ids))
""",
}


def goldmatrix(command, name, golden, *options, code=0, **environment):
    """Its wall time and its CPU time. The cache starts empty, so that no run gains from another."""
    shutil.rmtree(FOLDER / "cache", ignore_errors=True)
    (FOLDER / golden).mkdir(exist_ok=True)
    suite = f"{name}.py" if name in SUITES else name
    arguments = [command, "--python", sys.executable, "--suite", suite, "--golden", golden, *options]
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "goldmatrix", *arguments],
        cwd=FOLDER,
        env=os.environ | environment | {"GOLDMATRIX_CACHE": str(FOLDER / "cache")},
        capture_output=True,
        text=True,
    )
    wall, after = time.perf_counter() - start, os.times()
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    print(name, command, *options, done.stderr.splitlines()[-1], file=sys.stderr)
    return wall, sum(after[2:4]) - sum(before[2:4])


def beside_a_stored_run(work, name, aim, golden, rounds=3, **options):
    if not (FOLDER / name / "reference").exists():
        print(
            f"| recording `{name}` | {goldmatrix('update-golden', name, name)[1]:.0f} s of CPU time | | | |"
        )
    pairs = [
        (goldmatrix("run", name, golden, **options), goldmatrix("run", name, name)) for _ in range(rounds)
    ]
    ours, stored = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    print(f"| {work} | {ours:.1f} s | {stored:.1f} s | {ours / stored:.2f} | {aim} |", flush=True)


def blocks():
    beside_a_stored_run("a first run of 60 transformer blocks with gradients", "blocks", 2.5, "nothing")


def training():
    work = "a failing run of four 20-step training cases"
    beside_a_stored_run(work, "training", 3, "training", code=1, PLANTED="1.01")


def ops():
    beside_a_stored_run("a first run of `ops`", "ops", 2.5, "nothing", rounds=1)


def distilgpt2():
    shutil.rmtree(FOLDER / "gpt", ignore_errors=True)
    seconds = sum(goldmatrix(command, "distilgpt2", "gpt")[1] for command in ("update-golden", "run"))
    print(f"| recording and judging distilgpt2 in two dtypes | {seconds:.0f} s of CPU time | | | 60 s |")
    for stack in ("--cpu avx2", "--cpu generic", "--gpu a100 --precision tf32 --emulate"):
        goldmatrix("run", "distilgpt2", "gpt", "--strict", *stack.split())


FOLDER.mkdir(parents=True, exist_ok=True)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for name, text in SUITES.items():
    (FOLDER / f"{name}.py").write_text(text)
print("| work | time | a run against stored goldens | ratio | aim |\n|---|---|---|---|---|")
for part in (blocks, training, ops, distilgpt2):
    if part.__name__ in (sys.argv[2:] or [part.__name__]):
        part()
