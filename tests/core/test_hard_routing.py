"""Ties, values that are not finite, and unusual numbers of experts."""

import math

import oracle
import pytest
import torch
from targets import TOP_2, capture, every_format

from moe_kernels import Routing

TOKENS = (4, 70)  # a few tokens take a path of their own
NAN, INF = math.nan, math.inf


def check_choice(case, row, ids):
    """The layer and its `Routing` both send tokens with these logits to `ids`, at equal weights."""
    for tokens in TOKENS:
        (x, _), logits = case.inputs(tokens), case.target.tensor([row] * tokens, torch.float32)
        weights, chosen = case.layer.routing(logits)
        assert chosen.tolist() == [ids] * tokens and weights.tolist() == [[0.5, 0.5]] * tokens
        oracle.assert_close(case.run(x, logits), case.expected(x, weights, chosen))


@pytest.mark.parametrize(
    ("row", "ids"),
    [
        ([0] * 8, [0, 1]),
        ([-0.0, -0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], [0, 1]),
        ([1, 3, 3, 3, 0, 0, 0, 0], [1, 2]),
        ([e in (31, 32, 383) for e in range(384)], [31, 32]),
    ],
)
def test_ties_go_to_the_lower_id(target, row, ids):
    check_choice(target.case(shape=(8, 128, 128) if len(row) == 8 else (len(row), 64, 32)), row, ids)


@pytest.mark.parametrize(
    "row",
    [[NAN] * 8, [0, NAN, *range(6)], [0, INF, *range(6)], [-INF] * 8, [-INF] * 7 + [1]],
    ids=["all-nan", "one-nan", "one-inf", "all-minus-inf", "one-finite"],
)
def test_one_row_of_bad_logits_harms_no_other(target, row):
    case = target.case()
    for tokens in TOKENS:
        x, logits = case.inputs(tokens)
        clean, others = case.run(x, logits), target.tensor([t != 1 for t in range(tokens)])
        logits[1] = target.tensor(row)
        first, second = TOP_2(logits)[1][1].tolist()
        assert first != second and {first, second} <= set(range(8))
        assert torch.equal(case.run(x, logits)[others], clean[others])


@pytest.mark.parametrize(
    ("row", "ids"),
    [
        ([NAN] * 8, [0, 1]),
        ([-INF] * 8, [0, 1]),
        ([0, NAN, 2, NAN, 2, 0, 0, 0], [2, 4]),
        ([0, INF, 2, NAN, -INF, INF, 0, 0], [1, 5]),
    ],
)
def test_logits_that_are_not_finite_get_finite_weights(target, row, ids):
    check_choice(target.case(), row, ids)


@every_format
@pytest.mark.parametrize("garbage", [NAN, INF])
def test_padding_rows_harm_no_other(target, format, garbage):
    case = target.case(format)
    for tokens in (8, 70):
        x, logits = case.inputs(tokens)
        x[5:], logits[5:] = garbage, garbage
        oracle.assert_close(case.run(x, logits)[:5], case.expected(x[:5], logits[:5]), case.allowed)


@every_format
def test_padding_rows_in_a_replayed_graph(gpu_target, format):
    case = gpu_target.case(format)
    x, logits = case.inputs(8)
    graph, y = capture(lambda: case.layer(x, logits))
    for garbage in (NAN, INF):
        x[5:], logits[5:] = garbage, garbage
        graph.replay()
        oracle.assert_close(y[:5], case.expected(x[:5], logits[:5]), case.allowed)


def test_a_dropped_group_never_beats_a_negative_score(target):
    bias = target.tensor([-2, -2, -1, -1.25, -3, -3, -3, -3])
    routing = Routing(2, scoring="sigmoid", groups=4, top_groups=1, bias=bias)
    check_choice(target.case(routing=routing), [0] * 8, [2, 3])


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k", "biased"),
    [
        (60, 3, 2, 4, True),
        (160, 8, 3, 6, False),
        (256, 8, 4, 8, True),
        (64, 32, 5, 7, True),
        (200, 1, 1, 9, False),
    ],
)
def test_many_ties_within_and_between_groups(target, experts, groups, top_groups, top_k, biased):
    if target.interpreted and experts > 64:
        pytest.skip("too slow in the interpreter")
    bias = target.tensor([0.0] * experts) if biased else None
    routing = Routing(top_k, scoring="sigmoid", groups=groups, top_groups=top_groups, bias=bias)
    case = target.case(shape=(experts, 64, 32), routing=routing)
    for tokens in TOKENS:
        x, logits = case.inputs(tokens)
        case.check(x, logits.floor().clamp(0, 3))


@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (60, 4), (160, 6), (384, 8), (512, 10), (896, 16), (8, 8), (2048, 32)]
)
def test_numbers_of_experts(target, experts, top_k):
    if target.interpreted and experts > 160:
        pytest.skip("too slow in the interpreter")
    case = target.case(shape=(experts, 64, 32), routing=Routing(top_k))
    for tokens in TOKENS:
        x, random_logits = case.inputs(tokens)
        logits = torch.linspace(-9, -1, experts, device=target.device).repeat(tokens, 1)
        assert case.layer.routing(logits)[1][0].tolist() == list(range(experts))[::-1][:top_k]
        case.check(x, logits)
        if target.device == "cuda" or tokens * top_k < 100:
            case.check(x, random_logits)


@pytest.mark.parametrize("biased", [False, True])
def test_sqrt_softplus_far_from_zero(target, biased):
    bias = 0.01 * target.randn(8) if biased else None
    case = target.case(routing=Routing(2, scoring="sqrtsoftplus", bias=bias, scale=1.5))
    for tokens in TOKENS:
        x, logits = case.inputs(tokens)
        for shift in (0, -4, -30, 200):
            case.check(x, logits + shift)
