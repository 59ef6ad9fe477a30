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
def decode_fp8(data: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Its scales multiply the sums."""
    return _convert(data, DTYPE)


@triton.jit
def decode_nvfp4(packed: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A code times a scale has six significant bits and lies within fp16's range."""
    return _convert(_e2m1(packed, _convert(scale, DTYPE if DTYPE.is_bf16() else tl.float16)), DTYPE)


@triton.jit
def decode_mxfp4(packed: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A scale is a bf16 exponent, except that 0 and 255, for 2^-127 and NaN, need a mantissa bit."""
    exponent = scale.to(tl.int16)
    bits = exponent << 7 | tl.where((exponent + 1) & 0xFE == 0, 0x40, 0).to(tl.int16)
    return _convert(_e2m1(packed, bits.to(tl.bfloat16, bitcast=True)), DTYPE)
