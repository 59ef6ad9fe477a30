"""Arguments that Python would take in silence, though the caller may mean something else."""

import numpy
import oracle
import pytest
import torch
from targets import TOP_2

from moe_kernels import Activation, ExpertWeights, FusedMoE, Routing, fused_experts, fused_moe, measure, tune
from moe_kernels.cutlass.stock.tiles import TileConfig

W13, W2 = oracle.random_experts("dense", 4, 32, 32)
X, LOGITS = oracle.randn(3, 32, dtype=torch.bfloat16), oracle.randn(3, 4, seed=1)
CHOICE, CPU = TOP_2(LOGITS), torch.device("cpu")
SWITCHES = [
    ("renormalize", lambda **option: Routing(2, **option)),
    ("weight_input", lambda **option: Routing(2, **option)),
    ("gated", lambda **option: Activation("silu", **option)),
    ("interleaved", lambda **option: ExpertWeights.dense(W13.data, **option)),
    ("interleaved", lambda **option: ExpertWeights.quantize(W13.data, "nvfp4", **option)),
    ("batch_invariant", lambda **option: FusedMoE(W13, W2, TOP_2, **option)),
    ("batch_invariant", lambda **option: fused_moe(X, LOGITS, W13, W2, TOP_2, **option)),
    ("batch_invariant", lambda **option: fused_experts(X, W13, W2, *CHOICE, **option)),
    ("weight_input", lambda **option: fused_experts(X, W13, W2, *CHOICE, **option)),
    ("verbose", lambda **option: tune(FusedMoE(W13, W2, TOP_2), **option)),
    ("pingpong", lambda **option: TileConfig(90, (64, 128, 64), **option)),
    ("fp8", measure.error_bound),
    ("fp8", lambda **option: measure.matmul_rate(CPU, **option)),
    ("bias", lambda **option: measure.random_layer("bf16", 4, 8, 8, TOP_2, device="cpu", **option)),
    ("graph", lambda **option: measure.seconds_per_call(torch.neg, [(X,)], **option)),
]


@pytest.mark.parametrize(("name", "call"), SWITCHES, ids=[name for name, _ in SWITCHES])
def test_text_that_says_no_is_refused(name, call):
    for text in ("false", "False", "0", " off", b"no"):
        with pytest.raises(ValueError, match=f"{name}: expected True or False"):
            call(**{name: text})


def check_renormalize(value, meant):
    weights, _ = Routing(2, renormalize=value)(LOGITS)
    oracle.assert_close(weights, oracle.route(Routing(2, renormalize=meant), LOGITS)[0], 1e-6)


@pytest.mark.parametrize(("value", "meant"), [("true", True), ("", False), ((False,), True), (2, True)])
def test_other_values_keep_their_truth_and_warn(value, meant):
    with pytest.warns(UserWarning, match=f"renormalize: .* taken as {meant}"):
        check_renormalize(value, meant)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 1, None, numpy.False_, numpy.True_, torch.tensor(False)], ids=repr)
def test_plain_truth_values_pass(value):
    check_renormalize(value, bool(value))


def fp8(n, k, grid, **options):
    codes, scale = oracle.randn(2, n, k).to(torch.float8_e4m3fn), oracle.randn(2, *grid, seed=1).exp()
    weights = ExpertWeights.fp8(codes, scale, **options)
    oracle.assert_close(weights.dequantize()[1], oracle.matrix(weights, 1), 1e-6)
    return weights


@pytest.mark.parametrize(
    ("n", "k", "grid", "interleaved", "other"),
    [
        (192, 128, (2, 1), False, "one scale for gate"),
        (130, 16, (2, 1), False, "one scale for gate"),
        (256, 128, (2, 1), True, "one scale for gate"),
        (448, 256, (4, 2), False, "a grid for gate above a grid for up"),
    ],
)
def test_a_scale_that_fits_two_meanings_warns(n, k, grid, interleaved, other):
    with pytest.warns(UserWarning, match=f"scale: .* 128x128 blocks.*{other}"):
        assert fp8(n, k, grid, interleaved=interleaved).block == (128, 128)


@pytest.mark.filterwarnings("error")
def test_a_scale_with_one_meaning_does_not():
    fp8(192, 128, (2, 1), block=(128, 128))
    fp8(192, 128, (2,))
    fp8(256, 128, (2, 1))  # blocks are halves
    fp8(320, 256, (3, 2))
    ExpertWeights.quantize(oracle.randn(2, 192, 128), "fp8-block")
