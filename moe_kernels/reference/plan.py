"""Turns expert ids into the arguments of a grouped GEMM, on their device."""

from typing import NamedTuple

import torch

from ..common.checks import INTEGERS, MAX_EXPERTS, check_count, check_tensor
from ..formats.blocks import TILE_ROWS
from .routing import local_ids


class ExpertPlan(NamedTuple):
    expert_offsets: torch.Tensor  # int32 [E]: each expert's first row
    problem_sizes: torch.Tensor  # int32 [E, 3]: its m, n, k
    sf_offsets: torch.Tensor  # int32 [E]: its first row of block scales, each expert padded to 128
    order: torch.Tensor  # int32 [T * top_k]: the index in `ids.flatten()` that each row comes from


def expert_plan(ids: torch.Tensor, num_experts: int, n: int, k: int) -> ExpertPlan:
    """Sorts the slots of `ids` by expert, stably. Ids outside the experts come last, in no group."""
    check_tensor("ids", ids, INTEGERS)
    check_count("num_experts", num_experts, MAX_EXPERTS)
    check_count("n", n, 2**31 - 1)
    check_count("k", k, 2**31 - 1)
    sorted_ids, order = (local_ids(ids.flatten(), None, num_experts) % (num_experts + 1)).sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=ids.device), out_int32=True)
    rows = bounds.diff()
    padded = rows + -rows % TILE_ROWS
    sizes = torch.stack([rows, torch.full_like(rows, n), torch.full_like(rows, k)], 1)
    return ExpertPlan(bounds[:-1], sizes, padded.cumsum(0, dtype=torch.int32) - padded, order.int())
