"""Signed bytes under a float32 scale for each row, or for each group of a row's columns."""

import torch

from ..common.checks import FLOATS, check_tensor
from .base import Format
from .scales import Scaling


def _check(shape: tuple[int, ...], device: torch.device, scale: torch.Tensor, block: tuple | None) -> dict:
    """Groups are blocks one row high. A `block` that is given, as by a reload, may have been cut."""
    check_tensor("scale", scale, FLOATS, device=device)
    experts, n, k = shape
    if block is None and scale.dim() == 3:
        if not (groups := scale.shape[2]) or k % groups:
            raise ValueError(f"scale: expected groups that divide K = {k}, got {groups} of them")
        scale, block = scale.squeeze(2), (1, k // groups) if groups > 1 else None
    check_tensor("scale", scale, FLOATS, (experts, *Scaling("channel", block).shape(n, k)))
    return {"scale": scale.detach().float().contiguous(), "block": block}


def _encode(matrix: torch.Tensor, scaling: Scaling) -> dict[str, torch.Tensor]:
    values, scale = scaling.fit(matrix, 127)
    return {"data": values.round().to(torch.int8), "scale": scale}


FORMAT = Format(
    name="int8",
    dtypes=(torch.int8,),
    options=("block",),
    check_others=_check,
    float_scale="scale",
    variants={"int8-channel": Scaling("channel")},
    encode=_encode,
    low_precision="int8",
    policy=("int8.cuh", "Int8<{element}, {operand}>"),
)
