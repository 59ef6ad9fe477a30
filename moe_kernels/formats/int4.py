"""Nibbles, the even column in the low one. A value is `(code - zero_point) * scale`, by groups of a row."""

import torch

from .base import Format
from .fragments import Tensors
from .scales import Scaling

ZERO_POINT = 8  # of weights that bring none
_STEPS = 7.5  # from zero to a group's amax


def _decode(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).float()


def _encode(matrix: torch.Tensor, scaling: Scaling) -> Tensors:
    """Scales are bf16, which either 16-bit type of token can be multiplied by unrounded."""
    assert scaling.block is not None
    groups = matrix.unflatten(1, (-1, scaling.block[1]))
    scale = (groups.abs().amax(-1) / _STEPS).bfloat16()
    step = scale.float()[..., None]
    codes = (torch.where(step > 0, groups / step, 0).round() + ZERO_POINT).clamp(0, 15).flatten(1).byte()
    return {"data": codes[:, 0::2] | codes[:, 1::2] << 4, "scale": scale}


FORMAT = Format(
    name="int4",
    dtypes=(torch.uint8,),
    options=("zero_point",),
    codes="uint4",
    packing=2,
    decode_codes=_decode,
    zero_point=ZERO_POINT,
    group=2,
    group_scale="float",
    float_scale="global_scale",  # only once repacked
    variants={f"int4-g{group}": Scaling("block", (1, group)) for group in (32, 128)},
    encode=_encode,
    low_precision="fp8",
)
