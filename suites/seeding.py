"""The seeding that a distributed diffusion training needs, and whether this stack delivers it.

The sampler needs one seed, the noise needs one for each rank, and a sequence-parallel group needs one of
its own. Each case is also an example of ``goldmatrix.invariants``, to copy for your own training step.
"""

from __future__ import annotations

import hashlib
import random
from typing import Any, Callable

import numpy as np
import torch
from _releases import is_before
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch.utils.data.distributed import DistributedSampler

from goldmatrix import Context, case, invariants

SEED = 1234
# Over gloo, ranks can share a GPU. No golden could hold torch's random values, so there is no reference.
RANKS: dict[str, Any] = {"ranks": 4, "start": "fork", "backend": "gloo", "reference": None}


def seed_rank(t: Context) -> None:
    torch.manual_seed(SEED + t.rank)


def generator_of(t: Context, seed: int) -> torch.Generator:
    """Code that calls torch.manual_seed later can't touch it."""
    return torch.Generator(t.device).manual_seed(seed)


class Draws(Dataset):  # type: ignore[type-arg]
    """Each sample is its index, the loader worker that made it, and random values as for an augmentation."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[int, int, dict[str, float]]:
        worker = get_worker_info()
        draws = {"torch": torch.rand(1, dtype=torch.float64).item(), "numpy": np.random.rand()}
        return index, worker.id if worker else 0, {**draws, "python": random.random()}


def sampler_of(dataset: Draws) -> Any:
    return DistributedSampler(dataset, seed=SEED)


def epochs(t: Context) -> list[list[Any]]:
    seed_rank(t)
    dataset = Draws(16)
    sampler = sampler_of(dataset)
    loader = DataLoader(
        dataset,
        None,
        sampler=sampler,
        num_workers=2,
        multiprocessing_context="fork",
        # Until then, a loader left NumPy's generator the same in all its workers.
        worker_init_fn=(lambda _: np.random.seed(torch.initial_seed() % 2**32)) if is_before("1.9") else None,
    )
    found = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        found.append(list(loader))
    return found


@case(**RANKS)
def weights_start_equal(t: Context) -> None:
    """Also with a seed for each rank, since DDP sends rank 0's."""
    seed_rank(t)
    net = nn.Linear(16, 16).to(t.device)
    invariants.distinct_across_ranks(net.weight, "the weights before DDP")
    ddp = DistributedDataParallel(net, [t.device] if t.device.type == "cuda" else None)
    invariants.equal_on_all_ranks(net.state_dict(), "the weights under DDP")
    ddp(torch.randn(8, 16, device=t.device)).pow(2).mean().backward()
    invariants.equal_on_all_ranks(net.weight.grad, "the gradient")


@case(**RANKS)
def noise_differs(t: Context) -> None:
    seed_rank(t)
    noise = {f"step {step}": torch.randn(256, device=t.device) for step in range(3)}
    invariants.distinct_across_ranks(noise, "the noise")
    invariants.distinct(noise, "the noise")
    invariants.distinct_across_ranks(
        nn.functional.dropout(torch.ones(256, device=t.device)), "the dropout mask"
    )


@case(**RANKS)
def data_differs(t: Context) -> None:
    firsts = {}
    for epoch, samples in enumerate(epochs(t)):
        invariants.distinct_across_ranks([index for index, _, _ in samples], "the samples")
        for _, worker, draws in reversed(samples):
            firsts[f"epoch {epoch}, loader worker {worker}"] = draws
    invariants.distinct_across_ranks(firsts, "the augmentation")
    invariants.distinct(firsts, "the augmentation")


@case(**RANKS)
def a_rerun_repeats(t: Context) -> None:
    runs = {name: [epochs(t), torch.randn(256, device=t.device)] for name in ("the first run", "the rerun")}
    invariants.equal(runs, "the data and the noise")


@case(params={"size": [64, 67]}, **RANKS)
def shards_are_disjoint_and_complete(t: Context, size: int) -> None:
    """Whatever seed each rank has for everything else."""
    seed_rank(t)
    sampler, orders = sampler_of(Draws(size)), {}
    for epoch in range(2):
        sampler.set_epoch(epoch)
        orders[f"epoch {epoch}"] = np.array(list(sampler))
        invariants.disjoint_and_complete(orders[f"epoch {epoch}"], size, "the shards", padded=True)
    invariants.distinct(orders, "the order of the samples")


@case(**RANKS)
def timesteps_follow_the_group(t: Context) -> None:
    """Two ranks hold the halves of one sequence: they share its timestep, and each has its own noise."""
    group = t.rank // 2
    of_group, of_rank = generator_of(t, SEED + group), generator_of(t, SEED + t.world_size + t.rank)
    for _ in range(2):
        torch.manual_seed(SEED)  # as a library or a validation loop may do
        timesteps = torch.randint(1000, (16,), generator=of_group, device=t.device)
        invariants.equal_within_groups(timesteps, group, "the timesteps")
        invariants.distinct_across_ranks(torch.randn(256, generator=of_rank, device=t.device), "the noise")


# Each draw, with the mean and the variance that it should have.
DRAWS: dict[str, tuple[Callable[[Tensor], Tensor], float, float]] = {
    "rand": (torch.rand_like, 1 / 2, 1 / 12),
    "randn": (torch.randn_like, 0, 1),
    "randint": (lambda x: torch.randint_like(x, 10), 4.5, 8.25),
    "dropout": (nn.functional.dropout, 1, 1),
}


@case(params={"draw": list(DRAWS)}, reference=None)
def random_stream(t: Context, draw: str) -> None:
    """Its figure names the stream, so a report can say which devices share one.

    A GPU's values depend on its number of multiprocessors only once a tensor is large enough to fill them.
    """
    function, mean, variance = DRAWS[draw]

    def drawn(seed: int) -> Any:
        torch.manual_seed(seed)
        return function(torch.ones(1 << 21, device=t.device)).cpu().numpy()

    values = drawn(SEED)
    t.figure(f"the random stream of {draw}", hashlib.sha256(values.tobytes()).hexdigest()[:12])
    invariants.equal({"the first draw": values, "a second one": drawn(SEED)}, "with one seed")
    invariants.distinct({"one seed": values, "the next": drawn(SEED + 1)}, "the values")
    found = values.mean(dtype=np.float64), values.var(dtype=np.float64)
    plausible = (
        abs(found[0] - mean) < 0.01 * variance**0.5 and abs(found[1] / variance - 1) < 0.01
    )  # 10 sigma
    invariants.require(
        plausible, f"mean {found[0]:.4g} and variance {found[1]:.4g}, not {mean:.4g} and {variance:.4g}"
    )
