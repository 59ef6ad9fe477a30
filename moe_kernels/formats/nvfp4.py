"""e2m1 values under an e4m3 scale per 16 columns and a float32 scale per expert or half."""

import torch

from . import e2m1
from .scales import E4M3_MAX, scale_for, to_e4m3
from .stored import Stored

GROUP = 16


def decode(weights: Stored, expert: int) -> torch.Tensor:
    assert weights.scale is not None and weights.global_scale is not None
    groups = e2m1.decode(weights.data[expert]).unflatten(1, (-1, GROUP))
    values = (groups * weights.scale[expert].float()[..., None]).flatten(1)
    return values * weights.per_row(weights.global_scale[expert])


def encode(matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    groups = matrix.unflatten(1, (-1, GROUP))
    largest = groups.abs().amax(-1)
    global_scale = scale_for(largest.max(), e2m1.MAX * E4M3_MAX)
    scale = to_e4m3(largest / e2m1.MAX / global_scale)
    step = scale.float()[..., None]
    data = e2m1.encode(torch.where(step > 0, groups / global_scale / step, 0).flatten(1))
    return {"data": data, "scale": scale, "global_scale": global_scale}
