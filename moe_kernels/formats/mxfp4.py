"""e2m1 values under a power-of-two (e8m0) scale per 32 columns."""

from functools import partial

import torch

from . import e2m1, microscaling
from .base import Format
from .fragments import BF16_LAYOUT, BF16_SPREAD, FP8_LAYOUT, LAYOUT, Fragments, Tensors
from .microscaling import GROUP
from .scales import Scaling

_recode = partial(microscaling.recode, magnitudes=0xFF ^ e2m1.SIGNS)
_fragments = partial(Fragments, group=GROUP, restore=microscaling.restore, scale_order=e2m1.SCALE_ORDER[:4])


def _encode(matrix: torch.Tensor, _: Scaling) -> Tensors:
    values, scale = microscaling.fit(matrix, e2m1.MAX)
    return {"data": e2m1.encode(values), "scale": scale}


FORMAT = Format(
    name="mxfp4",
    **e2m1.CODES,
    group=GROUP,
    group_scale="e8m0",
    float_scale="global_scale",  # only once repacked
    variants={"mxfp4": Scaling()},
    encode=_encode,
    repacking=_fragments(layouts={LAYOUT: 24, BF16_LAYOUT: BF16_SPREAD}, recode=_recode, places=e2m1.PLACES),
    fp8_repacking=_fragments(
        layouts={FP8_LAYOUT: 11},  # so far down, a scaled code is still a normal e4m3
        recode=partial(_recode, by_row=True),
        granularity="channel",
        run=2,
        places=e2m1.FP8_PLACES,
    ),
    low_precision="fp8",
    policy=("fp4.cuh", "Mxfp4<{element}, {operand}, {for_fp8}>"),
)
