"""Conversions and products that give the same values on every chip and in the interpreter.

The interpreter holds bf16 and fp8 as integers, multiplies them as such and rounds them wrongly. There
these functions work on the bits.
"""

import triton
import triton.language as tl

from . import chip

INTERPRETED = tl.constexpr(chip.INTERPRETED)
E4M3_MAX = tl.constexpr(448.0)
INT8_MAX = tl.constexpr(127.0)
FLOAT32_TINY = tl.constexpr(2.0**-126)
FLOAT32_MAX = tl.constexpr((2 - 2.0**-23) * 2.0**127)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32, exactly. uint8 stands for e4m3 on a chip that lacks the type."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.uint8 or (INTERPRETED and x.dtype == tl.float8e4nv):
        # At the foot of a half's exponent, a byte reads as its value times 2^-8.
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        half = tl.where(bits & 0x3F80 == 0x3F80, 0x7E00, bits).to(tl.int16).to(tl.float16, bitcast=True)
        x = half.to(tl.float32) * 256.0
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest value, ties to even. e4m3 saturates; for int8, the value has to fit."""
    if DTYPE.is_int():  # floats of this size are one apart, so the sum's lowest bits are the integer
        x = (x + 1.5 * 2.0**23).to(tl.int32, bitcast=True)
    elif INTERPRETED and DTYPE.is_bf16():
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(DTYPE, bitcast=True)
    elif INTERPRETED and DTYPE.is_fp8():
        # Times 2^-120, e4m3's exponents are float32's lowest, subnormals included.
        bits = (tl.minimum(tl.abs(x), E4M3_MAX) * 2.0**-120).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFFF + (bits >> 20 & 1) >> 20, 0x7F)
        x = (bits | x.to(tl.uint32, bitcast=True) >> 31 << 7).to(tl.uint8).to(DTYPE, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In the type of `a`, which has to hold the float32 `b`."""
    return narrow(widen(a) - b, a.dtype) if INTERPRETED else a - b.to(a.dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b.T`, in int32 for integers and else in float32."""
    SUMS: tl.constexpr = tl.int32 if a.dtype.is_int() else tl.float32
    if INTERPRETED and a.dtype.is_floating():
        a = widen(a)
        b = widen(b)
    return tl.dot(a, tl.trans(b), total, input_precision=PRECISION, out_dtype=SUMS)
