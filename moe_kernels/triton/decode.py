"""From a tile of stored weights to the values that the tensor cores multiply. All are exact."""

import triton
import triton.language as tl

from .numerics import INTERPRETED, narrow, widen


@triton.jit
def _e2m1(packed: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Bytes `[rows, K/2]` under 16-bit scales `[rows, groups]` to values `[rows, K]` of the scales' type.

    A byte becomes one register of two floats. Placed at the foot of a float's exponent, a code reads as
    its value times 2^(1 - bias), which one multiplication undoes.
    """
    DTYPE: tl.constexpr = scale.dtype
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 1
    UNBIAS: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - 1)
    rows: tl.constexpr = packed.shape[0]
    groups: tl.constexpr = scale.shape[1]
    byte = packed.to(tl.int32)
    pairs = byte * (0x1001 << SHIFT) & (0x70007 << SHIFT) | byte * (0x1001 << 12) & -0x7FFF8000
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    codes = codes.reshape(rows, groups, 2 * packed.shape[1] // groups)
    if INTERPRETED:
        values = narrow(widen(codes) * UNBIAS * widen(scale)[:, :, None], DTYPE)
    else:
        values = codes * tl.full((), UNBIAS, DTYPE) * scale[:, :, None]
    return values.reshape(rows, 2 * packed.shape[1])


@triton.jit
def _convert(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype != DTYPE:
        values = narrow(widen(values), DTYPE)
    return values


@triton.jit
def _group_scales(scale: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """In a 16-bit type that holds each product with a code."""
    if W.group_scale == "e4m3":  # that has six significant bits, and lies within fp16's range
        scale = _convert(scale, DTYPE if DTYPE.is_bf16() else tl.float16)
    else:  # a bf16 exponent, except that 0 and 255, for 2^-127 and NaN, need a mantissa bit
        tl.static_assert(W.group_scale == "e8m0", "unknown group scale")
        exponent = scale.to(tl.int16)
        bits = exponent << 7 | tl.where((exponent + 1) & 0xFE == 0, 0x40, 0).to(tl.int16)
        scale = bits.to(tl.bfloat16, bitcast=True)
    return scale


@triton.jit
def decode(codes: tl.tensor, scale: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """By the format's `codes` and `group_scale`. Its float scale multiplies the sums."""
    if W.codes == "e2m1":
        codes = _e2m1(codes, _group_scales(scale, W, DTYPE))
    else:
        tl.static_assert(W.codes == "native", "unknown codes")
        tl.static_assert(scale is None, "unknown group scale")
    return _convert(codes, DTYPE)
