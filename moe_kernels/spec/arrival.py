"""The form in which a layer's tokens come. Each form has its own kernels."""

import math
from typing import NamedTuple

import torch

from ..common.checks import check_tensor, check_width, dtype_name
from ..common.memory import ceil_div


class Arrival(NamedTuple):
    """How an all-to-all library has left the tokens."""

    batched: bool = False  # each expert has its own rows, and `top_k` is 1
    fp8_group: int = 0  # if they are e4m3, the columns under each scale: `FP8_GROUP`, or all


FP8, FP8_GROUP = torch.float8_e4m3fn, 128
PLAIN = Arrival()


def arrival_of(x: torch.Tensor, x_scale: torch.Tensor | None, *, batched: bool = False) -> Arrival:
    """Checks that `x_scale` fits `x`: one for each row, one for each 128 of its columns, or one for all."""
    if x_scale is None:
        if x.dtype == FP8:
            raise ValueError("x_scale: expected a tensor, since x is float8_e4m3fn, got None")
        return Arrival(batched) if batched else PLAIN
    if x.dtype != FP8:
        raise ValueError(
            f"x: expected dtype float8_e4m3fn, since there is an x_scale, got {dtype_name(x.dtype)}"
        )
    check_tensor("x_scale", x_scale, (torch.float32,), None, x.device)
    leading, hidden = x.shape[:-1], check_width("x", x)
    rows = (math.prod(leading),) if x_scale.dim() == 2 and not batched else leading  # they may be flat
    if x_scale.numel() == 1 or x_scale.shape == (*rows, 1):
        return Arrival(batched, max(hidden, 1))
    if x_scale.shape != (grouped := (*rows, ceil_div(hidden, FP8_GROUP))):
        shapes = f"{list(grouped)}, {[*rows, 1]} or one value"
        raise ValueError(f"x_scale: expected shape {shapes}, got {list(x_scale.shape)}")
    return Arrival(batched, FP8_GROUP)
