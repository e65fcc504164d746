"""``goldmatrix audit``, through the real command."""

import re
import signal
import subprocess
import sys

import pytest
import torch

from support.audits import audit, findings, marked
from support.workspace import REPOSITORY, Workspace, wait_until

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ISA = torch.backends.cpu.get_cpu_capability()
# The faults of this release, on this CPU.
FAULTS = [
    "native_batch_norm_backward",
    "finite",
    *["fmod"] * (ISA != "DEFAULT"),
    *[ATTENTION] * (ISA == "AVX512"),
]
WRONG_SOFTMAX = """
def wrong(x, dim, _):
    return (x - x.logsumexp(dim, True)) * (1 + 1e-4 * (x.dtype == torch.float32))

kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_log_softmax", wrong, "CPU")
"""


def script(workspace, text, *options, **environment):
    workspace.write("train.py", "import torch\n" + re.sub(r"(?m)^ {8}", "", text))
    return workspace("audit", *options, "--", sys.executable, "train.py", **environment)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("healthy") / "project")
    return workspace, audit(workspace, "healthy.py", options=["--save-suite", "seen"])


def test_a_healthy_program_passes_and_keeps_its_bits(healthy):
    workspace, done = healthy
    bare = subprocess.run(
        [sys.executable, "healthy.py"], cwd=workspace.folder, capture_output=True, text=True
    )
    done.expect(0, "PASSED: no finding", "in 6 steps", "don't repeat each other", "aten._to_sparse")
    assert (bare.stdout.count("\n"), done.text[: len(bare.stdout)]) == (7, bare.stdout)
    checked = {
        re.match(r"audit::([\w.]+)", case["id"])[1] for case in done.cell["cases"] if case["comparisons"]
    }
    of_threads_and_fused_layers = {"erf", "_transformer_encoder_layer_fwd", "mkldnn_rnn_layer_backward"}
    assert checked >= {
        "convolution_backward",
        "_foreach_addcdiv_",
        "argmax",
        "mine.cube",
        *of_threads_and_fused_layers,
    }
    assert any(name.startswith("addmm[bfloat16,Net.head") for name in done.cases)  # under inference_mode
    assert sum(path.stat().st_size for path in done.folder.rglob("*.*")) < 2e6
    assert "Not checked:" in (done.folder / "report.md").read_text()


def test_the_saved_suite_passes_fails_a_wrong_kernel_and_holds_no_data(healthy):
    workspace, _ = healthy
    text = (workspace.folder / "suites" / "seen.py").read_text()
    assert "strides=[" in text
    assert not re.search(r"[1-9]\.\d{4}|0\.0*[1-9]\d{4}", text.partition("\ncall(")[2])
    workspace.write("suites/seen.py", text + WRONG_SOFTMAX)
    done = workspace("run", "--suite", "seen").expect(1)
    wrong = {
        name.partition("[")[0]
        for name, verdict in done.verdicts.items()
        if verdict not in ("new", "inconclusive")
    }
    assert (wrong, len(done.verdicts) > 80) == ({"log_softmax"}, True)
    workspace("audit", "--save-suite", "seen", "--", "true").expect(2, "suites/seen.py has that name")


def test_real_faults_are_named_with_their_line_and_step_though_the_program_then_fails(workspace):
    issue = "{case: 'audit::finite', kind: invariant, reason: we know}"
    workspace.write("golden/known-issues.yaml", f"issues: [{issue}]")
    done = audit(workspace, "faulty.py", "crash").expect(
        3, "the program ended with exit code 5", "INCOMPLETE"
    )
    assert findings(done) == {(name, *marked("faulty.py", name)) for name in FAULTS if name != "finite"}
    done.expect(3, "in the backward pass of Net.norm (InstanceNorm2d), at faulty.py:16, step 1")
    finite = done.cases[f"finite[faulty.py:{min(marked('faulty.py', 'finite'))}]"]
    assert finite["verdict"] == "known"
    assert "reached the loss at step 6\nThe first infinity is in the result of aten.log" in finite["notes"][0]

    reproducer = workspace.folder / re.search(r"Next: python (\S+)", done.text)[1]
    alone = subprocess.run([sys.executable, reproducer], capture_output=True, text=True)
    assert "times what rounding can explain" in alone.stderr
    assert 'type="failed"' in (done.folder / "junit.xml").read_text()
    workspace("explain", "runs/latest", "fmod").expect(2, "is an audit")


@pytest.mark.slow
def test_a_fault_of_a_huge_call_is_found_in_a_slice(workspace):
    done = audit(workspace, "faulty.py", "more").expect(1, "of [64, 4, 256, 256]")
    assert findings(done) == {(name, *marked("faulty.py", name)) for name in (*FAULTS, "native_batch_norm")}


def test_a_compiled_region_stays_compiled_and_is_checked_forward_and_backward(workspace):
    done = script(
        workspace,
        """
        from torch._dynamo.backends.common import aot_autograd

        def scaling(factor):
            return lambda graph, _: lambda *x: [y if y is None else y * factor for y in graph(*x)]

        def function(x, w):
            return (x @ w).tanh()

        x, w = torch.randn(8, 16), torch.randn(16, 4, requires_grad=True)
        right = torch.compile(lambda *a: function(*a).relu(), backend="aot_eager")
        forward = torch.compile(lambda *a: function(*a), backend=scaling(1.001))
        backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=scaling(1.001))
        backward = torch.compile(lambda *a: function(*a) * 2, backend=backend)
        noisy = torch.compile(lambda *a: function(*a) + torch.rand(4), backend="aot_eager")
        for compiled in right, forward, backward, noisy:
            compiled(x, w).sum().backward()
        print("ratio", round((forward(x, w).norm() / function(x, w).norm()).item(), 4))
        """,
    ).expect(1, "ratio 1.001", "torch.compile at train.py:16: it draws random values")
    assert {name: verdict for name, verdict in done.verdicts.items() if name.startswith("compiled")} == {
        "compiled[float32,train.py:12]": "new",
        "compiled[float32,train.py:12,backward]": "new",
        "compiled[float32,train.py:13]": "failed",
        "compiled[float32,train.py:15]": "new",
        "compiled[float32,train.py:15,backward]": "failed",
    }


def test_an_emulated_gpu_shows_where_tf32_loses_every_digit(workspace):
    text = """
        torch.manual_seed(0)
        u = torch.nn.functional.normalize(torch.randn(128, 1), dim=0)
        half, a = torch.randn(128, 128) / 11, torch.randn(128, 6)
        half[:, :1] = 1000 * u
        b, a = (half.double() @ half.double().T).float(), a - (u * (u * a).sum(0))
        torch.backends.cuda.matmul.allow_tf32 = True
        a.T @ b
        x = torch.randn(999) + 1000
        x.square().mean() - x.mean().square()
        """
    done = script(workspace, text, "--gpu", "a100", "--emulate")
    switch = "torch.backends.cuda.matmul.allow_tf32 = False"
    done.expect(0, f"no digit: aten.mm at train.py:9\n    TF32. To mend it: {switch}")
    done.expect(0, "aten.sub at train.py:11\n    cancellation in float32", "Emulated")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("x = torch.from_numpy(x.numpy() * float('nan'))", "It came with the input of aten.addmm in Linear"),
        (
            "more = (net.bias * 0).sqrt().sum()",
            "in the result of aten.div in the backward pass, at train.py:10",
        ),
        ("optimiser.param_groups[0]['lr'] = float('inf')", "so the optimiser's step made it, at train.py:13"),
    ],
    ids=["data", "gradient", "optimiser"],
)
def test_the_origin_of_a_nan_is_named(workspace, fault, message):
    text = f"""
        net = torch.nn.Linear(4, 4)
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(1, 10):
            x, more = torch.randn(2, 4), 0
            if step == 8:
                print("past the limit of steps")
            if step == 3:
                {fault}
            optimiser.zero_grad()
            (net(x).relu().sum() + more).backward()
            optimiser.step()
        """
    done = script(workspace, text, "--steps", "5")
    done.expect(1, "at step 3", message, "in the first 5 steps", "past the limit of steps")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loss = (w * torch.nan).sum()\nif loss.isfinite(): loss.backward()", "reached the loss"),
        ("w.norm().sqrt().backward()\nwith torch.no_grad(): w -= w.grad / 0", "reached a weight"),
    ],
    ids=["skipped", "by hand"],
)
def test_a_nan_is_found_without_a_backward_pass_or_an_optimiser(workspace, text, message):
    script(workspace, f"w = torch.eye(3).requires_grad_()\n{text}\n").expect(1, message)


def test_a_careless_program_gets_no_false_alarm_and_keeps_its_own_error(workspace):
    text = """
        import numpy, threading
        numpy.seterr(all="raise")
        (torch.randn(64, 64) * 100).softmax(1)
        torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.randn(3, 4))
        def serve(): pass
        threading.Thread(target=serve, daemon=True).start()
        for rate in 0.1, 0.01:  # each trial has the same seed
            torch.manual_seed(0)
            net = torch.nn.Linear(8, 8)
            optimiser = torch.optim.SGD(net.parameters(), rate, foreach=True)
            for _ in range(3):
                loss = net(net(torch.randn(8, 8))).sum()
                loss.backward(retain_graph=True)
                optimiser.step()
        try:
            loss.backward()
        except RuntimeError as error:
            exit(str(error))
        """
    done = script(workspace, text).expect(
        3, "modified by an inplace operation", "serve(): it runs in a daemon"
    )
    assert (findings(done), "goldmatrix failed" in done.text) == (set(), False)


def test_a_fused_optimiser_may_round_a_moment_that_cancels(workspace):
    text = """
        torch.manual_seed(0)
        w, first = torch.randn(2000, requires_grad=True), torch.randn(2000)
        adam = torch.optim.AdamW([w], fused=True)
        w.grad = first
        adam.step()
        w.grad = first * -0.8999
        adam.step()
        """
    cases = script(workspace, text).expect(0).cases
    assert sum("_fused_adamw_" in name for name in cases) == 2


def test_a_device_of_another_kind_is_audited(workspace):
    text = """
        import python_device
        torch.randn(70).to("toy").exp().tanh()
        """
    done = script(workspace, text, PYTHONPATH=str(REPOSITORY / "tests" / "support"), TOY_FAULTS="tanh")
    assert (findings(done.expect(1)), done.cell["target"][:3]) == ({("tanh", 4)}, "toy")


def test_what_checks_nothing_is_no_pass(workspace):
    workspace.write("own/sitecustomize.py", "print('the site ran')")
    program = [
        "--",
        sys.executable,
        "-c",
        "import sys; print('fine', sys.argv)",
        "--token=hunter2hunter2",
        "",
    ]
    done = workspace("audit", *program, PYTHONPATH="own").expect(3, "the site ran", "fine", "no process")
    assert not any("hunter2" in path.read_text() for path in done.folder.glob("*.*"))
    script(workspace, "torch.ones(3, dtype=torch.float64).exp()").expect(3, "no call of the program could be")
    workspace("audit", "train.py").expect(2, "Put python before a script")
    workspace("audit", "--gpu", "a100", "true").expect(2, "go together")
    workspace("audit", "--gpu", "t4", "--emulate", "true").expect(2, "no model of the t4")
    workspace("audit", "--save-suite", "../x", "true").expect(2, "no name for a suite")


def test_a_signal_reaches_the_program_and_the_findings_so_far_are_kept(workspace):
    workspace.write(
        "train.py",
        """
        import pathlib, time, torch
        torch.log(-torch.ones(1, requires_grad=True)).backward()
        pathlib.Path("ready").touch()
        time.sleep(600)
        """,
    )
    process = workspace.start("audit", "--", sys.executable, "train.py")
    wait_until((workspace.folder / "ready").exists)
    process.send_signal(signal.SIGTERM)
    workspace.finish(process).expect(130, "INTERRUPTED: 1 finding so far", "the signal 'Terminated'")


def test_a_process_that_lost_the_audit_is_no_pass_though_an_earlier_one_was_audited(workspace):
    workspace.write("train.py", "import torch; (torch.randn(8, 8) @ torch.randn(8, 8)).exp()")
    job = f"{sys.executable} train.py; PYTHONPATH=src {sys.executable} train.py --password=hunter2"
    done = workspace("audit", "--", "bash", "-c", job).expect(
        3, "train.py '--password=***'' used torch without"
    )
    assert "hunter2" not in done.text
