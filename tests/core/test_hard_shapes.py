"""Sizes that are no multiple of a tile, and sizes that pass 2^31 elements or the limits of a grid."""

import itertools

import oracle
import pytest
import torch
from targets import exhaustive

from moe_kernels import Activation, ExpertWeights, Routing, workspace_bytes
from moe_kernels.spec import workspace

RAGGED = [
    ("dense", 96, 704, True),
    ("dense", 1856, 96, False),
    ("fp8-block", 704, 96, True),
    ("fp8-channel", 96, 1856, False),
    ("nvfp4", 96, 704, False),
    ("mxfp4", 2880, 2880, True),
]
OTHERS = [
    ("dense", *sizes)
    for sizes in itertools.product((96, 704, 1856, 2880), (96, 704, 1856, 2880), (True, False))
]


@pytest.mark.parametrize(
    ("format", "hidden", "intermediate", "gated"),
    RAGGED
    + [pytest.param(*c, marks=[pytest.mark.exhaustive, pytest.mark.slow]) for c in OTHERS if c not in RAGGED],
)
def test_ragged_widths(target, format, hidden, intermediate, gated):
    if target.device == "cpu" and format != "dense" and hidden * intermediate > 10**6:
        hidden, intermediate = hidden % 256 + 128, intermediate % 256  # as ragged, in far less time
    case = target.case(
        format, (3, hidden, intermediate), activation=Activation("silu", gated=gated), bias=True
    )
    for tokens in (1, 127, 129):
        case.check(*case.inputs(tokens))


@pytest.mark.parametrize(
    ("format", "hidden", "intermediate"), [("dense", 50, 21), exhaustive("fp8-block", 131, 7)]
)
def test_widths_that_are_no_multiple_of_anything(target, format, hidden, intermediate):
    case = target.case(format, (3, hidden, intermediate), backend=target.or_fallback)
    for tokens in (1, 33):
        case.check(*case.inputs(tokens))


def check_both_ends(case, tokens):
    x, logits = case.inputs(tokens)
    y = case.layer(x, logits)
    for rows in (slice(64), slice(tokens // 2 - 32, tokens // 2 + 32), slice(-64, None)):
        oracle.assert_close(y[rows], case.expected(x[rows], logits[rows]), case.allowed)


@pytest.mark.parametrize(("hidden", "intermediate"), [(8192, 128), (128, 4096)])
def test_activations_past_2_to_the_31_elements(gpu_target, hidden, intermediate):
    check_both_ends(gpu_target.case(shape=(8, hidden, intermediate), routing=Routing(8)), 33000)


def test_weights_past_2_to_the_31_elements(gpu_target):
    def spread(weights):
        data = weights.data.new_zeros(520, *weights.shape[1:])
        data[[0, 519]] = weights.data
        return ExpertWeights.dense(data)

    case = gpu_target.case_of(*map(spread, oracle.random_experts("dense", 2, 2048, 1024, device="cuda")))
    for tokens in (4, 200):
        x, logits = case.inputs(tokens)
        logits[:, [0, 519]] += 20
        case.check(x, logits)


@pytest.mark.parametrize(("shape", "top_k", "tokens"), [((8, 64, 32), 8, 8192), ((8, 128, 128), 2, 70000)])
def test_more_rows_than_a_grid_axis_holds(gpu_target, shape, top_k, tokens):
    case = gpu_target.case(shape=shape, routing=Routing(top_k))
    case.check(*case.inputs(tokens))


def test_a_million_tokens_in_bounded_scratch(gpu_target):
    case = gpu_target.case()
    check_both_ends(case, 1 << 20)
    x, logits = case.inputs(1 << 20)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.layer(x, logits, out=x)
    rounding = 4 << 20  # the allocator's
    assert (
        torch.cuda.max_memory_allocated() - before
        <= workspace_bytes(case.w13, case.w2, 1 << 20, 2) + rounding
    )


@pytest.mark.parametrize("format", ["dense", "fp8"])
def test_scratch_grows_linearly_up_to_its_cap(format):
    def weights(n, k):
        if format == "dense":
            return ExpertWeights.dense(torch.empty(256, n, k, device="meta"))
        data = torch.empty(256, n, k, dtype=torch.float8_e4m3fn, device="meta")
        return ExpertWeights.fp8(data, torch.empty(256, device="meta"))

    counts = [0, 1, 8, 1000, 8192, 81920, 1 << 20]
    sizes = [workspace_bytes(weights(4096, 7168), weights(7168, 2048), tokens, 8) for tokens in counts]
    assert sizes == sorted(sizes) and sizes[-1] == sizes[-2] <= workspace.MAX_BYTES
    for tokens, size in zip(counts, sizes, strict=True):
        assert size <= 1.1 * 2 * tokens * 8 * (7168 + 2048) + (16 << 20)
