"""e2m1 values under a power-of-two (e8m0) scale per 32 columns."""

import torch

from . import e2m1
from .scales import from_e8m0, scale_for
from .stored import Stored

GROUP = 32


def decode(weights: Stored, expert: int) -> torch.Tensor:
    assert weights.scale is not None
    groups = e2m1.decode(weights.data[expert]).unflatten(1, (-1, GROUP))
    return (groups * from_e8m0(weights.scale[expert])[..., None]).flatten(1)


def encode(matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each scale is the smallest power of two under which no value saturates."""
    groups = matrix.unflatten(1, (-1, GROUP))
    bits = scale_for(groups.abs().amax(-1), e2m1.MAX).view(torch.int32)
    scale = (bits + 0x7FFFFF >> 23).to(torch.uint8)
    return {"data": e2m1.encode((groups / from_e8m0(scale)[..., None]).flatten(1)), "scale": scale}
