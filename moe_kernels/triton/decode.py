"""From a tile of stored weights to the values that the tensor cores multiply.

All are exact, but for an integer times a float scale, which is rounded once.
"""

import triton
import triton.language as tl

from .numerics import INTERPRETED, narrow, subtract, widen

E2M1_IN_E4M3 = tl.constexpr(2.0**-6)  # what `decode` leaves such values multiplied by


@triton.jit
def _columns(even: tl.tensor, odd: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`[rows, K]` from the low bits of two `[rows, K/2]`."""
    BITS: tl.constexpr = tl.int8 if DTYPE.is_fp8() else tl.int16
    return tl.interleave(even.to(BITS), odd.to(BITS)).to(DTYPE, bitcast=True)


@triton.jit
def _spread(groups: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """`[rows, groups]` over `[rows, COLUMNS]`.

    Reshaping the values would do as well, but Triton for sm_100 fails on a dot of reshaped short groups.
    """
    ROWS: tl.constexpr = groups.shape[0]
    COUNT: tl.constexpr = groups.shape[1]
    return groups[:, :, None].broadcast_to(ROWS, COUNT, COLUMNS // COUNT).reshape(ROWS, COLUMNS)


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
def _e2m1_in_e4m3(packed: tl.tensor) -> tl.tensor:
    """The same placing, in a byte. The caller undoes it on the sums."""
    byte = packed.to(tl.int32)
    nibbles = byte & 0xF | byte << 4 & 0xF00
    pairs = nibbles << 2 & 0x1C1C | nibbles << 4 & 0x8080
    return _columns(pairs, pairs >> 8, tl.float8e4nv)


@triton.jit
def _uint4(packed: tl.tensor, zero_points: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Bytes `[rows, K/2]` less any zero points `[rows, groups]`, as `[rows, K]` of a 16-bit type.

    A code becomes the mantissa of the power of two at which floats are one apart.
    """
    BASE: tl.constexpr = 1 << DTYPE.fp_mantissa_width
    BASE_BITS: tl.constexpr = (DTYPE.exponent_bias + DTYPE.fp_mantissa_width) * BASE
    pairs = packed.to(tl.int32) * 0x1001 & 0xF000F | BASE_BITS * 0x10001
    values = _columns(pairs, pairs >> 16, DTYPE)
    if zero_points is None:
        values = subtract(values, tl.full((), BASE + W.zero_point, tl.float32))
    else:  # bf16 cannot hold every sum of the two
        values = subtract(values, tl.full((), BASE, tl.float32))
        values = subtract(values, _spread(zero_points.to(tl.float32), values.shape[1]))
    return values


@triton.jit
def _convert(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype != DTYPE:
        values = narrow(widen(values), DTYPE)
    return values


@triton.jit
def _group_scales(scale: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Bytes in a 16-bit type that holds each product with a code. Floats stay as they are."""
    if W.group_scale == "e4m3":  # that has six significant bits, and lies within fp16's range
        scale = _convert(scale, DTYPE if DTYPE.is_bf16() else tl.float16)
    elif W.group_scale == "e8m0":  # a bf16 exponent, but 0 and 255, for 2^-127 and NaN, need a mantissa bit
        exponent = scale.to(tl.int16)
        bits = exponent << 7 | tl.where((exponent + 1) & 0xFE == 0, 0x40, 0).to(tl.int16)
        scale = bits.to(tl.bfloat16, bitcast=True)
    else:
        tl.static_assert(scale.dtype.is_floating(), "unknown group scale")
    return scale


@triton.jit
def _scaled(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`[rows, K]` times `[rows, groups]`."""
    if INTERPRETED or scale.dtype != DTYPE:
        values = narrow(widen(values) * _spread(widen(scale), values.shape[1]), DTYPE)
    else:
        values = _convert(values, DTYPE) * _spread(scale, values.shape[1])
    return values


@triton.jit
def sum_scales(scale: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Block or group scales in float32, for the sums of codes that were decoded without them."""
    return widen(_group_scales(scale, W, tl.float32))


@triton.jit
def decode(
    codes: tl.tensor, scale: tl.tensor, zero_points: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """By the format's `codes` and `group_scale`. `scale` and `zero_points` are `[rows, groups]` or None."""
    if W.codes == "e2m1" and DTYPE.is_fp8():
        codes = _e2m1_in_e4m3(codes)
    elif W.codes == "e2m1":
        codes = _e2m1(codes, _group_scales(scale, W, DTYPE))
    else:
        if W.codes == "uint4":
            codes = _uint4(codes, zero_points, W, DTYPE if DTYPE.is_bf16() else tl.float16)
        else:
            tl.static_assert(W.codes == "native", "unknown codes")
        if scale is not None:
            codes = _scaled(codes, _group_scales(scale, W, DTYPE), DTYPE)
    return _convert(codes, DTYPE)
