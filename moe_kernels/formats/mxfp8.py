"""e4m3 values under a power-of-two (e8m0) scale per 32 columns."""

import torch

from .base import Format
from .fragments import Tensors
from .scales import E4M3_MAX, Scaling, fit_e8m0, to_e4m3

GROUP = 32


def _encode(matrix: torch.Tensor, _: Scaling) -> Tensors:
    values, scale = fit_e8m0(matrix, GROUP, E4M3_MAX)
    return {"data": to_e4m3(values), "scale": scale}


FORMAT = Format(
    name="mxfp8",
    dtypes=(torch.float8_e4m3fn,),
    decode_codes=lambda data: data.view(torch.float8_e4m3fn).float(),  # block-scaled operands are bytes
    group=GROUP,
    group_scale="e8m0",
    float_scale="global_scale",  # only once repacked
    variants={"mxfp8": Scaling()},
    encode=_encode,
    cutlass_type="mx_float8_t<cutlass::float_e4m3_t>",
)
