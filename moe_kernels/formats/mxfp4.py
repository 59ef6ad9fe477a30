"""e2m1 values under a power-of-two (e8m0) scale per 32 columns."""

import torch

from . import e2m1
from .base import Format
from .fragments import ILLEGAL, Fragments, Tensors
from .scales import Scaling, fit_e8m0, from_e8m0

GROUP = 32


def _encode(matrix: torch.Tensor, _: Scaling) -> Tensors:
    values, scale = fit_e8m0(matrix, GROUP, e2m1.MAX)
    return {"data": e2m1.encode(values), "scale": scale}


def _recode(groups: torch.Tensor, scale: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """Each expert's largest scale becomes its float scale, and the others count down from 254."""
    largest = scale.amax((1, 2))
    below = largest[:, None, None] - scale
    spread = torch.where(largest == 255, ILLEGAL, (below * ((groups & 0x77) != 0).any(-1)).amax((1, 2)))
    return {"data": groups, "scale": 254 - below, "global_scale": from_e8m0(largest)}, spread


def _restore(recoded: torch.Tensor, global_scale: torch.Tensor) -> Tensors:
    largest = (global_scale.view(torch.int32) >> 23).to(torch.uint8)
    return {"scale": largest[:, None, None] - (254 - recoded)}


FORMAT = Format(
    name="mxfp4",
    **e2m1.CODES,
    group=GROUP,
    group_scale="e8m0",
    float_scale="global_scale",  # only once repacked
    variants={"mxfp4": Scaling()},
    encode=_encode,
    repacking=Fragments(GROUP, _recode, _restore),
    low_precision="fp8",
    policy=("fp4.cuh", "Fp4<{element}, 32>"),
)
