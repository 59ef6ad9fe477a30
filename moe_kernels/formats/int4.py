"""Nibbles, the even column in the low one. A value is `(code - zero_point) * scale`, by groups of a row."""

from functools import partial

import torch

from .base import Format
from .conventions import paired
from .fragments import BF16_LAYOUT, BF16_SPREAD, FP8_LAYOUT, ILLEGAL, LAYOUT, Fragments, Tensors
from .scales import Scaling

ZERO_POINT = 8  # of weights that bring none
_STEPS = 7.5  # from zero to a group's amax
_MAX_ZERO_POINT = 16  # that `csrc/formats/int4.cuh` subtracts exactly; GPTQ's 15 + 1
_SCALE_BINADE = 11  # repacked scales lie below 2^11, so that a weight fits fp16
_FP16_SPREAD = 24  # from there down to its subnormals


def _decode(packed: torch.Tensor) -> torch.Tensor:
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)  # each nibble gets a byte
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8).float()


def _encode(matrix: torch.Tensor, scaling: Scaling) -> Tensors:
    """Scales are bf16, which either 16-bit type of token can be multiplied by unrounded."""
    assert scaling.block is not None
    groups = matrix.unflatten(1, (-1, scaling.block[1]))
    scale = (groups.abs().amax(-1) / _STEPS).bfloat16()
    step = scale.float()[..., None]
    codes = (torch.where(step > 0, groups / step, 0).round() + ZERO_POINT).clamp(0, 15).flatten(1).byte()
    return {"data": paired(codes), "scale": scale}


def _recode(tensors: Tensors) -> tuple[Tensors, torch.Tensor]:
    """A power of two for each expert brings its largest scale just below 2^11."""
    scale, zero_point = tensors["scale"].float(), tensors.get("zero_point")
    top = scale.abs().amax((1, 2), keepdim=True).frexp().exponent.clamp(min=_SCALE_BINADE - 126)
    global_scale = (top - _SCALE_BINADE + 127 << 23).view(torch.float32)
    recoded = (scale / global_scale).to(tensors["scale"].dtype)
    is_legal = (recoded * global_scale == scale) & scale.isfinite()
    zeros: torch.Tensor | int = 0x11 * ZERO_POINT  # a byte of two weights that are zero
    if zero_point is not None:
        is_legal &= zero_point <= _MAX_ZERO_POINT
        zeros = 0x11 * zero_point[..., None].short()
    matters = (tensors["data"] != zeros).any(-1) & (scale != 0)
    spread = torch.where(is_legal, (top - scale.frexp().exponent) * matters, ILLEGAL).amax((1, 2))
    return {"scale": recoded, "global_scale": global_scale[:, 0, 0]}, spread


def _restore(tensors: Tensors) -> Tensors:
    return {"scale": (tensors["scale"] * tensors["global_scale"][:, None, None]).to(tensors["scale"].dtype)}


def _places(*nibbles: int) -> tuple[int, ...]:
    return tuple(4 * nibble + bit for nibble in nibbles for bit in range(4))


_fragments = partial(
    Fragments,
    recode=_recode,
    restore=_restore,
    illegal=f"a scale that is not finite or cannot be rescaled, or a zero point above {_MAX_ZERO_POINT}",
)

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
    # The low nibbles of a word are its first 16 columns' and the high ones the next 16's: for 16-bit MMAs a
    # pair lies in the two halves, and for fp8 the four of a register lie in the four bytes.
    repacking=_fragments(
        layouts={LAYOUT: _FP16_SPREAD, BF16_LAYOUT: BF16_SPREAD}, places=_places(0, 4, 2, 6, 1, 5, 3, 7)
    ),
    fp8_repacking=_fragments(
        layouts={FP8_LAYOUT: _FP16_SPREAD}, run=2, places=_places(0, 2, 4, 6, 1, 3, 5, 7), least_span=128
    ),
    low_precision="fp8",
    policy=("int4.cuh", "Int4<{element}, {operand}, {for_fp8}, {span}, {scale}, {zero_points}>"),
)
