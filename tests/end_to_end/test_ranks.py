"""Real process groups: each invariant is broken as people break it, and ranks die and hang."""

import subprocess
import sys

import pytest

from support.workspace import Workspace, is_running

HEAD = """
import pathlib
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.distributed import DistributedSampler
from goldmatrix import invariants

def on_ranks(n=4, **options):
    return case(ranks=n, start="fork", **{"reference": None, **options})
"""

INVARIANTS = """
both = on_ranks(params={"right": [True, False]})

@both
def noise(t, right):
    torch.manual_seed(7 + t.rank * right)
    invariants.distinct_across_ranks(torch.randn(8), "the noise")

@both
def shards(t, right):
    sampler = DistributedSampler(range(30), seed=7 + t.rank * (not right))
    invariants.disjoint_and_complete(sampler, 30, "the shards", padded=True)

@both
def padding(t, right):
    invariants.disjoint_and_complete(DistributedSampler(range(30)), 30, "the shards", padded=right)

@both
def gradient(t, right):
    net = DistributedDataParallel(t.module(torch.nn.Linear(4, 4)))
    (net if right else net.module)(t.randn(4, 4)[t.rank]).sum().backward()
    invariants.equal_on_all_ranks({n: p.grad for n, p in net.module.named_parameters()}, "the gradients")

@both
def timesteps_within(t, right):
    torch.manual_seed(t.rank // 2 if right else t.rank)
    invariants.equal_within_groups(torch.randint(1000, (8,)), t.rank // 2, "the timesteps")

@both
def timesteps_across(t, right):
    torch.manual_seed(t.rank // 2)
    if not right:
        torch.manual_seed(0)  # later code seeds again
    invariants.equal_within_groups(torch.randint(1000, (8,)), t.rank // 2, "the timesteps")

@case(params={"right": [True, False]}, reference=None)
def epochs(t, right):
    draws = {f"epoch {n}": torch.randn(4, generator=torch.Generator().manual_seed(n * right)) for n in (0, 1)}
    invariants.distinct(draws, "the noise")

@case(params={"right": [True, False]}, reference=None)
def rerun(t, right):
    draw = lambda: torch.randn(4, generator=torch.Generator().manual_seed(1) if right else None)
    invariants.equal({"the run": draw(), "the rerun": draw()}, "the noise")

@on_ranks(params={"right": [True, False]}, reference=lambda t, right: t.randn(4, 9).sum(0))
def total(t, right):
    x = t.randn(4, 9)[t.rank] * (1 if right or t.rank else 1.001)
    dist.all_reduce(x)
    return x
"""


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("ranks") / "project")
    workspace.suite(HEAD, INVARIANTS)
    cases = workspace("run").expect(1).cases
    return {(name.partition("[")[0], "right=True" in name): case for name, case in cases.items()}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("noise", "the noise: rank 1 has the same values as rank 0"),
        ("shards", "given to no rank"),
        ("padding", "the shards: of 30 indices, 2 given out more than once"),
        ("gradient", "the gradients: rank 1 differs from rank 0, in weight"),
        ("timesteps_within", "the timesteps within group 0: rank 1 differs from rank 0"),
        ("timesteps_across", "the timesteps: group 1 has the same values as group 0"),
        ("epochs", "the noise: epoch 1 has the same values as epoch 0"),
        ("rerun", "the noise: the rerun differs from the run"),
        ("total", "rank3.output: 9 of 9 elements past the limit"),
    ],
)
def test_it_holds_when_done_right_and_fails_when_broken(judged, name, reason):
    assert (judged[name, True]["verdict"], judged[name, False]["verdict"]) == ("new", "failed")
    assert reason in judged[name, False]["reason"]


def test_a_dead_or_hung_rank_costs_one_case_and_leaves_no_process(workspace):
    faults = """
        def note(t):
            with open("pids", "a") as file:
                print(os.getpid(), file=file)
            dist.barrier()

        @on_ranks(2, timeout=40, params={"fault": ["none", "again", "dies", "raises", "skips"]})
        def meets(t, fault):
            note(t)
            if t.rank == 1 and fault == "dies":
                os.kill(os.getpid(), 9)
            if t.rank == 1 and fault == "raises":
                raise ValueError("only here")
            if t.rank == 1 and fault == "skips":
                skip("only here")
            if fault == "skips":
                return 0
            invariants.equal_on_all_ranks(1, "one")

        @on_ranks(2)
        def skips_late(t):
            time.sleep(3 * t.rank)
            skip("everywhere")

        @on_ranks(2, timeout=3)
        def hangs(t):
            note(t)
            time.sleep(600 * t.rank)
            dist.barrier()

        @on_ranks(2)
        def after(t):
            invariants.equal_on_all_ranks(1, "one")
    """
    workspace.suite(HEAD, faults)
    done = workspace("run").expect(1, "rank 1: its process died", "rank 1 skipped, but not all did")
    done.expect(1, "ValueError: only here", "time limit of 3 s")
    assert list(done.verdicts.values()) == [
        "new",
        "new",
        "error",
        "error",
        "error",
        "skipped",
        "error",
        "new",
    ]
    pids = (workspace.folder / "pids").read_text().split()
    assert set(pids[:2]) == set(pids[2:4]), "the group was not reused"
    assert not any(map(is_running, pids))


def test_the_invariants_work_in_a_program_of_one_s_own(tmp_path):
    program = f"""if True:
        import sys, torch, torch.distributed as dist
        from goldmatrix import invariants
        meeting = "{(tmp_path / "meeting").as_uri()}"
        dist.init_process_group("gloo", meeting, world_size=2, rank=int(sys.argv[1]))
        torch.manual_seed(0)
        try:
            invariants.distinct_across_ranks(torch.randn(4), "the noise")
        except invariants.InvariantError as error:
            print(error)
        dist.destroy_process_group()
    """
    command = [
        "env",
        f"GLOO_SOCKET_IFNAME={'lo0' if sys.platform == 'darwin' else 'lo'}",
        sys.executable,
        "-c",
    ]
    ranks = [subprocess.Popen([*command, program, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    said = [rank.communicate(timeout=120)[0] for rank in ranks]
    assert said == ["the noise: rank 1 has the same values as rank 0\n"] * 2
