"""False alarms and missed faults of the judge, beside four other rules.

    python benchmarks/judge/measure.py FOLDER tuning|held-out [PYTHON...]

Every result comes from the real command. Each PYTHON adds an honest release. FOLDER keeps finished runs.
"""

import json
import random
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from _alterations import FAULTS
from trial import KINDS, TUNING

from goldmatrix.portable import tensors
from goldmatrix.runners.local.host import Host

FOLDER, RELEASES = Path(sys.argv[1], sys.argv[2]).resolve(), sys.argv[3:]
CHOSEN = {"tuning": TUNING, "held-out": KINDS[len(TUNING) :]}[sys.argv[2]]
TARGETS = {"cpu": ["--cpu", "native"], "tf32": ["--gpu", "a100", "--precision", "tf32", "--emulate"]}
ORDERS = ["plain_loop", "backward_loop", "eight_lanes", "split_k", "winograd_or_fft", "statistics_in_a_loop"]
DEFAULTS = {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}


class Result(NamedTuple):
    target: str
    kind: str
    case: str
    verdict: str
    margin: float
    dtype: str
    outputs: dict


def load(folder, digest):
    found, _ = tensors.read(tensors.path_in(folder / "tensors", digest))
    return {name: tensor.values() for name, tensor in found.items()}


def run(target, name, arguments=(), plan=None, command="validate", dtype=""):
    out = FOLDER / f"{target}-{name}"
    if not (out / "done").exists():
        trial = out.with_name(f"{out.name}.json")
        trial.write_text(json.dumps(plan))
        call = ["env", f"TRIAL={trial}", sys.executable, "-m", "goldmatrix", command, "--out", out]
        call += ["--suite", Path(__file__).with_name("trial.py"), "--golden", FOLDER / "golden"]
        call += arguments or TARGETS[target]
        call += [word for kind in CHOSEN for word in ("-k", f"::{kind}[{dtype}")]
        for option, default in (("--python", sys.executable), ("--threads", "1")):
            if option not in arguments:
                call += [option, default]
        done = subprocess.run(call, cwd=FOLDER, capture_output=True, text=True)
        assert done.returncode in (0, 1, 3), done.stdout + done.stderr
        (out / "done").write_text(done.stdout)
    (cell,) = json.loads((out / "results.json").read_text())["cells"]
    assert cell["complete"], f"{out}: {cell['reason']}"
    assert not (errors := [c["reason"] for c in cell["cases"] if c["verdict"] == "error"]), (
        f"{out}: {errors[0]}"
    )
    kind, ran = plan["name"] if plan else name, [case for case in cell["cases"] if case["produced"]]
    if command == "update-golden" and target == "cpu":
        REFERENCES.update({c["id"]: load(out, c["produced"]["reference"]["digest"]) for c in ran})
    return [
        Result(
            target,
            kind,
            c["id"],
            c["verdict"],
            c["margin"],
            c["produced"]["dtype"],
            load(out, c["produced"]["digest"]),
        )
        for c in ran
    ]


def run_all(jobs):
    with ThreadPoolExecutor(Host().cores) as pool:
        return [result for results in pool.map(lambda job: run(*job), jobs) for result in results]


def altered(target, name, strengths=None, suffix=""):
    return target, name + suffix, (), {"name": name, "strengths": strengths or dict.fromkeys(REFERENCES, 1)}


def honest_jobs():
    for isa in Host().cpus[1:]:
        yield from (("cpu", f"{isa}-{n}", ["--cpu", isa, "--threads", str(n)]) for n in (1, 2, 3))
    for number, python in enumerate(RELEASES):
        # Older releases sum halves in half precision, which is a fault.
        yield "cpu", f"release-{number}", ["--cpu", "native", "--python", python], None, "validate", "float32"
    yield from (altered(target, name) for target in TARGETS for name in ORDERS)
    yield from (
        altered("tf32", name) for name in ("split_k_in_half", "sixteen_parts_in_half", "truncated_to_tf32")
    )
    for gpu in ("a100", "h100", "l40s", "b200"):
        for precision in ("tf32", "tf32conv", "strict")[gpu == "a100" :]:
            yield "tf32", f"{gpu}-{precision}", ["--gpu", gpu, "--precision", precision, "--emulate"]


def errors(result):
    """The RMS and the largest error of each output."""
    sizes = []
    for name, right in REFERENCES[result.case].items():
        unit = np.abs(right) if "::relative_" in result.case else 1
        error = np.nan_to_num(np.abs(result.outputs[name] - right) / unit, nan=np.inf)
        sizes += [np.sqrt(np.mean(error**2)), error.max()]
    return np.array(sizes)


def rounding(result):
    """The errors that the reference would have if it were off by a quarter of a last place."""
    share = 1 + tensors.FLOATS[result.dtype].roundoff / 2
    return errors(result._replace(outputs={n: v * share for n, v in REFERENCES[result.case].items()}))


def within(result, rtol, atol):
    golden = GOLDENS[result.target, result.case].outputs
    return all(np.allclose(result.outputs[name], golden[name], rtol, atol) for name in golden)


RULES = {
    "goldmatrix": lambda r: r.verdict == "failed",
    "`assert_close` defaults": lambda r: not within(r, *DEFAULTS[r.dtype]),
    "rtol = atol = 1e-4": lambda r: not within(r, 1e-4, 1e-4),
    "rtol = atol = 1e-2": lambda r: not within(r, 1e-2, 1e-2),
    "3 times the golden's error": lambda r: (errors(r) > 3 * errors(GOLDENS[r.target, r.case]))[1::2].any(),
}


def times_noise(result):
    return float((errors(result) / NOISE[result.target, result.case]).max())


def planted():
    """Each fault as it comes, and then at the strengths that should make it so many times the noise."""
    found = latest = run_all(altered(target, name) for target in TARGETS for name in FAULTS)
    strengths = defaultdict(lambda: 1.0)
    for attempt, times_wanted in enumerate([(10, 30), (3, 10)], 1):
        plans = defaultdict(dict)
        for r in latest:
            if 2 < (times := times_noise(r)) < np.inf:
                strengths[r[:3]] *= random.Random(f"{r[:3]}{attempt}").uniform(*times_wanted) / times
                plans[r.target, r.kind][r.case] = strengths[r[:3]]
        latest = run_all(altered(*key, plan, f"-{attempt}") for key, plan in plans.items())
        found = found + latest
    return found


def share(results, rule):
    hits = sum(map(rule, results))
    return f"{hits:,} of {len(results):,} ({hits / max(1, len(results)):.2%})"


def report(honest, faults):
    bands = [
        [r for r in faults if low <= times_noise(r) < high] for low, high in ((10, 30), (10, 1e999), (3, 10))
    ]
    bands[1] += [r for r in faults if times_noise(r) == np.inf]
    print("| rule | false alarms | caught, 10 to 30 times | 10 times or more | 3 to 10 times |")
    print("|---|---|---|---|---|")
    for name, rule in RULES.items():
        print(f"| {name} | {' | '.join(share(results, rule) for results in (honest, *bands))} |")
    for r in honest:
        if r.verdict == "failed":
            print(f"false alarm: {r.target} {r.kind} {r.case}")
    missed = defaultdict(list)
    for r in bands[1]:
        if r.verdict != "failed":
            missed[r.target, r.case, r.verdict].append(times_noise(r))
    for key, sizes in sorted(missed.items()):
        print(f"missed: {' '.join(key)}: {len(sizes)}, up to {max(sizes):.0f} times")


FOLDER.mkdir(parents=True, exist_ok=True)
REFERENCES, NOISE = {}, {}
GOLDENS = {
    (r.target, r.case): r for target in TARGETS for r in run(target, "golden", command="update-golden")
}
HONEST = run_all(honest_jobs())
for r in [*GOLDENS.values(), *HONEST]:
    NOISE[r.target, r.case] = np.maximum(NOISE.get((r.target, r.case), rounding(r)), errors(r))
# A fault that changes no more than correct rounding does, such as TF32 where it is allowed, doesn't count.
PLANTED = [r for r in planted() if times_noise(r) >= 3]

report(HONEST, PLANTED)
OTHER_BITS = sum(r.verdict != "identical" for r in HONEST)
print(f"\n{len(HONEST):,} honest results, {OTHER_BITS:,} of them with other bits than their golden")
print(f"Their largest margin is {max(r.margin or 0 for r in HONEST):.2f}")
print(f"{len(PLANTED):,} faults of {len({r.kind for r in PLANTED})} kinds")
