"""Every FP4 code under every legal scale, and every finite fp8 or int8 code, comes out exactly.

A one-hot token reads one column of one expert. Each column of an expert holds all of its values.
"""

import oracle
import pytest
import torch

from moe_kernels import Activation, ExpertWeights, Routing, grouped_mm

EXPERTS, SIZE = 32, 128
E4M3 = torch.float8_e4m3fn
pytestmark = [
    pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8", "int8"]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]


def stored(format, codes, scales):
    """`codes` are uint8 `[E, N, K]`, and `scales` the bytes of an FP4 format's blocks."""
    ones = torch.ones(EXPERTS, device=codes.device)
    if format == "fp8":
        return ExpertWeights.fp8(codes.view(E4M3), ones)
    if format == "int8":
        return ExpertWeights.int8(codes.view(torch.int8), ones[:, None].repeat(1, SIZE))
    data = codes[..., 0::2] | codes[..., 1::2] << 4
    return ExpertWeights.nvfp4(data, scales, ones) if format == "nvfp4" else ExpertWeights.mxfp4(data, scales)


def identity(format, device):
    ones = {"nvfp4": (2, 0x38, 16), "mxfp4": (2, 127, 32), "fp8": (0x38, 0, SIZE), "int8": (1, 0, SIZE)}
    code, scale, group = ones[format]
    codes = code * torch.eye(SIZE, dtype=torch.uint8, device=device).repeat(EXPERTS, 1, 1)
    return stored(format, codes, torch.full_like(codes[..., ::group], scale).contiguous())


def table(format, dtype, device):
    """(weights, for each expert a power of two that brings its values into the range of `dtype`)"""
    e, n, k = torch.meshgrid(
        *(torch.arange(size, device=device) for size in (EXPERTS, SIZE, SIZE)), indexing="ij"
    )
    gains = torch.ones(EXPERTS, dtype=torch.float64, device=device)
    if format == "int8":
        return stored(format, ((128 * e + n + 2 * k) % 256).to(torch.uint8), None), gains
    if format == "fp8":
        codes = (16 * e + n + 16 * k) % 256 ^ e % 4
        codes = codes.masked_fill(codes % 128 == 127, 0)  # NaN
        # With both extremes in every 16 rows, a dynamic scale of the activations is 1.
        codes = torch.where(n % 16 == e % 8 * 2, 0x7E, torch.where(n % 16 == e % 8 * 2 + 1, 0xFE, codes))
        return stored(format, codes.to(torch.uint8), None), gains
    group = 16 if format == "nvfp4" else 32
    codes, step = (n + k) % 16, (n // 16 + k // group) % 8
    if format == "nvfp4":
        scales = (8 * e + step) % 127 + e // 16 * 128  # vLLM's dummy weights have negative ones
    else:
        # Products with float16 tokens can only show the scales near 1.
        scales, reach = (
            ((8 * e + step).clamp(max=254), 40) if dtype == torch.bfloat16 else (107 + e + step, 12)
        )
        codes = codes.masked_fill(scales + codes % 8 // 2 > 255, 0)  # beyond float32
        gains = ((127 - scales[:, 0, 0]).clamp(-reach, reach) + 1023 << 52).view(torch.float64)
    return stored(format, codes.to(torch.uint8), scales[..., ::group].to(torch.uint8).contiguous()), gains


def probes(target, weights, gains, dtype, columns):
    """(one-hot tokens, their experts, their exact products), `columns` of them to each expert."""
    experts = torch.arange(EXPERTS, device=target.device).repeat_interleave(columns)
    picked = 37 * torch.arange(len(experts), device=target.device) % SIZE
    x = torch.nn.functional.one_hot(picked, SIZE) * gains[experts, None]
    values = torch.stack([oracle.matrix(weights, expert) for expert in range(EXPERTS)])
    return x.to(dtype), experts, values[experts, :, picked] * gains[experts, None]


def batches(target):
    """(tokens to each expert, the rows of each call)"""
    if target.interpreted:  # too slow for more than a sample
        return [(1, [slice(0, None, 15)])]
    return [(1, [slice(t, t + 1) for t in range(EXPERTS)]), (2, [slice(None)]), (SIZE, [slice(None)])]


def test_the_table_leaves_nothing_out(format, dtype):
    weights, _ = table(format, dtype, "cpu")
    column = 37 * torch.arange(EXPERTS) % SIZE  # what the single tokens read
    if format in ("fp8", "int8"):
        codes = weights.data.view(torch.uint8)[torch.arange(EXPERTS), :, column]
        assert len(codes.unique()) == (254 if format == "fp8" else 256)
        return
    codes = weights.data[torch.arange(EXPERTS), :, column // 2].long() >> column[:, None] % 2 * 4 & 15
    scales = weights.scale.view(torch.uint8)[
        torch.arange(EXPERTS), :, column * weights.scale.shape[2] // SIZE
    ]
    want = 254 * 16 if format == "nvfp4" else 255 * 16 - 12 if dtype == torch.bfloat16 else 39 * 16
    assert len((16 * scales.long() + codes).unique()) == want


@pytest.mark.parametrize("side", ["w13", "w2"])
def test_through_the_layer(target, format, dtype, side):
    (weights, gains), other = table(format, dtype, target.device), identity(format, target.device)
    pair = (weights, other) if side == "w13" else (other, weights)
    router = torch.zeros(EXPERTS, SIZE, dtype=dtype, device=target.device)  # tells the layer its dtype
    case = target.case_of(
        *pair, routing=Routing(1), activation=Activation("relu", gated=False), router=router
    )
    for columns, calls in batches(target):
        x, experts, want = probes(target, weights, gains, dtype, columns)
        for rows in calls:
            routed = torch.ones_like(x[rows, :1]), experts[rows, None]
            # relu passes the positive values of w13, and the negative ones of the negated token.
            y = case.layer.experts(x[rows], *routed) - case.layer.experts(-x[rows], *routed)
            assert torch.equal(y.double(), want[rows])


def test_through_grouped_mm(target, format, dtype):
    weights, gains = table(format, dtype, target.device)
    prepared = weights.prepare(backend=target.backend)
    for columns, calls in batches(target):
        x, experts, want = probes(target, weights, gains, dtype, columns)
        for rows in calls:
            ends = experts[rows].bincount(minlength=EXPERTS).cumsum(0)
            assert torch.equal(
                grouped_mm(x[rows], prepared, ends, backend=target.backend).double(), want[rows]
            )
