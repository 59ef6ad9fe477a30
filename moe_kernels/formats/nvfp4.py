"""e2m1 values under an e4m3 scale per 16 columns and a float32 scale per expert or half."""

import torch

from ..common.checks import FLOATS, check_tensor
from . import e2m1
from .base import Format
from .fragments import ILLEGAL, LAYOUT, Fragments, Tensors
from .scales import E4M3_MAX, Scaling, scale_for, to_e4m3

GROUP = 16


def _check(shape: tuple[int, int, int], device: torch.device, global_scale: torch.Tensor) -> Tensors:
    check_tensor("global_scale", global_scale, FLOATS, device=device)
    experts, n, _ = shape
    scale = global_scale[:, 0] if global_scale.shape == (experts, 1) else global_scale
    if scale.shape != (experts,) and (scale.shape != (experts, 2) or n % 2):
        raise ValueError(
            f"global_scale: expected shape [{experts}] or [{experts}, 2], got {list(scale.shape)}"
        )
    return {"global_scale": scale.detach().float().contiguous()}


def _encode(matrix: torch.Tensor, _: Scaling) -> Tensors:
    groups = matrix.unflatten(1, (-1, GROUP))
    largest = groups.abs().amax(-1)
    global_scale = scale_for(largest.max(), e2m1.MAX * E4M3_MAX)
    scale = to_e4m3(largest / e2m1.MAX / global_scale)
    step = scale.float()[..., None]
    data = e2m1.encode(torch.where(step > 0, groups / global_scale / step, 0).flatten(1))
    return {"data": data, "scale": scale, "global_scale": global_scale}


def _recode(tensors: Tensors) -> tuple[Tensors, torch.Tensor]:
    """e4m3 as unsigned e5m3 with bias 22, in which no scale is subnormal. Its sign moves to the codes."""
    scale = tensors["scale"].view(torch.uint8)
    groups, scale = tensors["data"] ^ (scale >> 7)[..., None] * e2m1.SIGNS, scale & 0x7F
    recoded = ((scale.view(torch.float8_e4m3fn).float() * 2**7).half().view(torch.int16) >> 7).to(torch.uint8)
    spread = (scale == 0x7F).flatten(1).any(1) * ILLEGAL
    return {"data": groups * (scale != 0)[..., None], "scale": recoded}, spread


def _restore(tensors: Tensors) -> Tensors:
    scale = (tensors["scale"].to(torch.int16) << 7).view(torch.float16).float() * 2**-7
    return {"scale": scale.to(torch.float8_e4m3fn), "global_scale": tensors["global_scale"]}


FORMAT = Format(
    name="nvfp4",
    **e2m1.CODES,
    tensors=("data", "scale", "global_scale"),
    check_others=_check,
    group=GROUP,
    group_scale="e4m3",
    float_scale="global_scale",
    variants={"nvfp4": Scaling("tensor")},
    encode=_encode,
    repacking=Fragments(
        layouts={LAYOUT: 0},
        recode=_recode,
        restore=_restore,
        places=e2m1.PLACES,
        group=GROUP,
        scale_order=e2m1.SCALE_ORDER,
    ),
    low_precision="fp4",
    policy=("fp4.cuh", "Nvfp4<{element}>"),
    cutlass_type="nv_float4_t<cutlass::float_e2m1_t>",
)
