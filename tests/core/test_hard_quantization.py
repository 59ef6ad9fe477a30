"""Scales that are zero, split, misshapen or too small, and the order and clamps of gate and up."""

import itertools

import oracle
import pytest
import torch
from targets import exhaustive

from moe_kernels import Activation, ExpertWeights, Routing

E4M3 = torch.float8_e4m3fn
TOKENS = (4, 64)  # a few tokens take a path of their own


def first_column(target, tokens):
    x = torch.zeros(tokens, 128, dtype=torch.bfloat16, device=target.device)
    x[:, 0] = 1
    return x


def identity(target):
    return torch.eye(128, device=target.device).repeat(8, 1, 1)


def assert_everywhere(case, value):
    """With the identity as w2, every output is the activation."""
    for tokens in TOKENS:
        y = case.run(first_column(case.target, tokens), case.inputs(tokens)[1])
        assert (y.float() / value - 1).abs().max() < 0.015


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", exhaustive("fp8-tensor")])
def test_zeros_under_a_dynamic_scale(target, format):
    w13, w2 = oracle.random_experts(format, 8, 256, 128, device=target.device)
    w13.data[5].view(torch.uint8).zero_()
    case = target.case_of(w13, w2)
    for tokens in TOKENS:
        x, logits = case.inputs(tokens)
        x[0], x[1, :128], x[2] = 0, 0, 1e-37
        logits[3, 5] = logits[3].max() + 0.1
        assert not case.check(x, logits)[0].any()
        assert not case.run(torch.zeros_like(x), logits).any()


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("interleaved", [False, exhaustive(True)])
def test_gate_and_up_keep_their_own_scales(target, format, interleaved):
    def stored(values, scale, **options):
        if format == "fp8":
            return ExpertWeights.fp8(values.to(E4M3), scale, **options)
        codes = 2 * values.to(torch.uint8)  # code 2 is 1.0
        ones = torch.ones_like(values[..., ::16]).to(E4M3)
        return ExpertWeights.nvfp4(codes[..., 0::2] | codes[..., 1::2] << 4, ones, scale, **options)

    ones = torch.ones(8, 256, 128, device=target.device)
    w13 = stored(ones, target.tensor([[1.0, 4.0]] * 8), interleaved=interleaved)
    assert_everywhere(target.case_of(w13, stored(identity(target), target.tensor([1.0] * 8))), 2.924)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_block_scales_of_every_expert_at_ragged_sizes(target, format):
    generator = torch.Generator().manual_seed(0)

    def draw(most, *shape):
        return torch.randint(most, shape, generator=generator, dtype=torch.uint8).to(target.device)

    def weights(n, k):
        if format == "mxfp4":
            return ExpertWeights.mxfp4(draw(256, 3, n, k // 2), 126 + draw(3, 3, n, k // 32))
        scale = (2.0 ** (draw(3, 3, n, k // 16).float() - 1)).to(E4M3)
        return ExpertWeights.nvfp4(draw(256, 3, n, k // 2), scale, target.tensor([1.0] * 3))

    case = target.case_of(weights(192, 2880), weights(2880, 96))
    ids = target.tensor([[0, -1]] + [[1, -1]] * 127 + [[-1, 2]] * 129)
    case.check(case.inputs(257)[0] / 128, torch.ones_like(ids, dtype=torch.float32), ids)
    assert torch.equal(case.layer.state_dict()["w2_scale"].view(torch.uint8), case.w2.scale.view(torch.uint8))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.ones(8, 4, 2), r"scale: expected shape .*\[8, 2, 4\].*got \[8, 4, 2\]"),
        (torch.ones(7, 2, 4), r"scale: expected shape .*\[8, 2, 4\].*got \[7, 2, 4\]"),
        (torch.ones(8, 2, 4, dtype=torch.int32), "scale: expected dtype .*float32.*got int32"),
    ],
)
def test_misshapen_fp8_scales_are_refused(scale, message):
    with pytest.raises(ValueError, match=message):
        ExpertWeights.fp8(torch.zeros(8, 256, 512, dtype=E4M3), scale)


def test_float_scales_are_refused_for_mxfp4():
    with pytest.raises(ValueError, match=r"scale: expected dtype uint8 or float8_e8m0fnu, got float16"):
        ExpertWeights.mxfp4(
            torch.zeros(8, 4, 32, dtype=torch.uint8), torch.ones(8, 4, 2, dtype=torch.float16)
        )


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_static_scale_saturates(target, tokens):
    w13, w2 = (
        ExpertWeights.fp8(w.data, w.scale, input_scale=target.tensor(1.0))
        for w in oracle.random_experts("fp8-tensor", device=target.device)
    )
    case = target.case_of(w13, w2)
    x, logits = case.inputs(tokens)
    clean = case.check(x, logits)
    x[0, 3] = 1000
    y = case.run(x, logits)
    assert torch.equal(y[1:], clean[1:])

    def first_row(x_limit, hidden_limit):
        total, row = 0, x[:1].clamp(max=x_limit)
        for weight, expert in zip(
            *(t[0].tolist() for t in oracle.route(case.layer.routing, logits)), strict=True
        ):
            hidden = oracle.activate(oracle.SILU, oracle.project(w13, expert, row))
            total += weight * oracle.project(w2, expert, hidden.clamp(-hidden_limit, hidden_limit))
        return total

    # A kernel may keep either input in 16 bits, and then does not saturate it.
    limits = itertools.product([448, torch.inf], repeat=2)
    assert min(oracle.error(y[:1], first_row(*pair)) for pair in limits) < case.allowed


@pytest.mark.parametrize(
    ("gate", "up", "limit", "interleaved", "want"),
    [
        (20, 20, 10, False, 99.995),
        (20, -20, 10, False, -99.995),
        (2, 3, None, False, 5.285),
        (2, 3, None, True, 5.285),
    ],
)
def test_order_and_clamps_of_gate_and_up(target, gate, up, limit, interleaved, want):
    rows = target.tensor([gate, up] * 128 if interleaved else [gate] * 128 + [up] * 128, torch.bfloat16)
    w13 = ExpertWeights.dense(rows[:, None].repeat(8, 1, 128), interleaved=interleaved)
    w2 = ExpertWeights.dense(identity(target).bfloat16())
    assert_everywhere(target.case_of(w13, w2, activation=Activation("silu", limit=limit)), want)


def test_a_static_scale_does_not_clip_a_token_before_it_is_weighted(target):
    w13, w2 = oracle.random_experts("fp8-tensor", device=target.device)
    w13 = ExpertWeights.fp8(w13.data, w13.scale, input_scale=target.tensor(1.0))
    case = target.case_of(w13, w2, routing=Routing(2, weight_input=True))
    x, logits = case.inputs(64)
    x[:, 3] = 1000
    weights, ids = case.layer.routing(logits)
    case.check(x, torch.full_like(weights, 0.25), ids)


@pytest.mark.parametrize("hidden", [128, 4096])
def test_long_fp8_sums_of_one_sign(gpu_target, hidden):
    """Tensor cores that truncate while they sum lose most where nothing cancels."""
    w13, w2 = (w.data.abs() for w in oracle.random_experts("dense", 2, hidden, 128, device="cuda"))
    case = gpu_target.case_of(*(ExpertWeights.quantize(w, "fp8-channel") for w in (w13, w2)))
    x, logits = case.inputs(100)
    error = oracle.error(case.check(x.abs(), logits), case.expected(x.abs(), logits))
    print(f"one sign, {gpu_target}, H={hidden}: {error:.2%}")
