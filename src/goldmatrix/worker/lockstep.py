"""Keeps the ranks of a case in step. Each must run it equally often, or their collectives would hang."""

from __future__ import annotations

from typing import Callable

import torch.distributed as dist

# Takes this process's wish, and says whether any rank has it. For a case without ranks, it is ``bool``.
Anyone = Callable[[object], bool]


def any_rank(wish: object) -> bool:
    wishes = [False] * dist.get_world_size()
    dist.all_gather_object(wishes, bool(wish))
    return any(wishes)
