"""What mxfp4 and mxfp8 share: a power-of-two (e8m0) scale for every 32 columns."""

import torch

from .fragments import ILLEGAL, Tensors
from .scales import from_e8m0, scale_for

GROUP = 32


def fit(matrix: torch.Tensor, top: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix under the smallest scales that keep it within `top`, and those."""
    groups = matrix.unflatten(1, (-1, GROUP))
    bits = scale_for(groups.abs().amax(-1), top).view(torch.int32)
    scale = (bits + 0x7FFFFF >> 23).to(torch.uint8)
    return (groups / from_e8m0(scale)[..., None]).flatten(1), scale


def recode(tensors: Tensors, magnitudes: int, by_row: bool = False) -> tuple[Tensors, torch.Tensor]:
    """The largest scale of each expert or row becomes its float scale, and the others count down from 254.

    `magnitudes` are the bits of a byte of codes that are no signs.
    """
    scale = tensors["scale"].view(torch.uint8)
    largest = scale.amax(2 if by_row else (1, 2), keepdim=True)
    below, matters = largest - scale, (tensors["data"] & magnitudes).amax(-1) != 0
    spread = torch.where(scale.amax((1, 2)) == 255, ILLEGAL, (below * matters).amax((1, 2)).int())
    global_scale = from_e8m0(largest[..., 0] if by_row else largest[:, 0, 0])
    return {"scale": 254 - below, "global_scale": global_scale}, spread


def restore(tensors: Tensors) -> Tensors:
    largest = (tensors["global_scale"].view(torch.int32) >> 23).to(torch.uint8)
    return {"scale": largest.view(len(largest), -1, 1) - (254 - tensors["scale"])}
