"""e4m3 values under a power-of-two (e8m0) scale per 32 columns."""

from functools import partial

import torch

from . import microscaling
from .base import Format
from .fragments import BF16_LAYOUT, BF16_SPREAD, LAYOUT, Fragments, Tensors
from .microscaling import GROUP
from .scales import E4M3_MAX, Scaling, to_e4m3


def _encode(matrix: torch.Tensor, _: Scaling) -> Tensors:
    values, scale = microscaling.fit(matrix, E4M3_MAX)
    return {"data": to_e4m3(values), "scale": scale}


def _restore(tensors: Tensors) -> Tensors:
    return microscaling.restore(tensors) | {"data": tensors["data"].view(torch.float8_e4m3fn)}


FORMAT = Format(
    name="mxfp8",
    dtypes=(torch.float8_e4m3fn,),
    decode_codes=lambda data: data.view(torch.float8_e4m3fn).float(),  # block-scaled operands are bytes
    group=GROUP,
    group_scale="e8m0",
    float_scale="global_scale",  # only once repacked
    variants={"mxfp8": Scaling()},
    encode=_encode,
    repacking=Fragments(
        layouts={LAYOUT: 21, BF16_LAYOUT: BF16_SPREAD},
        recode=partial(microscaling.recode, magnitudes=0x7F),
        restore=_restore,
        columns=64,
        run=2,
        group=GROUP,
    ),
    policy=("mxfp8.cuh", "Mxfp8<{element}>"),
    cutlass_type="mx_float8_t<cutlass::float_e4m3_t>",
)
