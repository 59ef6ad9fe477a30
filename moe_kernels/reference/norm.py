"""`ExpertNorm` in PyTorch operations."""

import torch

from ..spec.norm import ExpertNorm


def normalize(norm: ExpertNorm, rows: torch.Tensor, experts: torch.Tensor | int) -> torch.Tensor:
    """In place, on float32 `rows [M, H]` that came from these local `experts`."""

    def times(weight: torch.Tensor | None) -> torch.Tensor:
        return rows if weight is None else rows.mul_(weight if weight.dim() == 1 else weight[experts])

    times(norm.input_weight).mul_(rows.square().mean(1, keepdim=True).add_(norm.eps).rsqrt_())
    return times(norm.weight)
