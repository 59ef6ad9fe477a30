"""Empty work, and expert ids that are lopsided, repeated or name no expert."""

import oracle
import pytest
import torch
from targets import TOP_2, every_format, formats

from moe_kernels import fused_experts, fused_moe, grouped_mm

REPEATS = pytest.mark.parametrize("repeats", [1, 40])  # a few tokens take a path of their own


@every_format
def test_no_tokens(target, format):
    case = target.case(format)
    x, logits = case.inputs(0)
    weights, ids = TOP_2(logits)
    assert weights.shape == ids.shape == (0, 2)
    for y in (case.layer(x, logits), case.layer.experts(x, weights, ids), case.layer(x[None], logits)[0]):
        assert (y.shape, y.dtype) == ((0, 128), x.dtype)
    case.check(*case.inputs(4))


@every_format
def test_every_token_goes_to_the_same_two_experts(target, format):
    case = target.case(format)
    x, logits = case.inputs(257)
    logits[:, 3:5] += 20
    case.check(x, logits)


def test_empty_groups_and_rows_after_the_last(target):
    a = torch.ones(10, 64, dtype=torch.bfloat16, device=target.device)
    b = target.tensor([1, 2, 3, 4], torch.bfloat16)[:, None, None].repeat(1, 64, 64)

    def product(ends, rows=10):
        return grouped_mm(a[:rows], b, target.tensor(ends, torch.int32), backend=target.backend)

    for ends, want in (([0, 3, 3, 7], [128] * 3 + [256] * 4 + [0] * 3), ([0, 0, 0, 0], [0] * 10)):
        assert product([2, 4, 6, 10]).all()
        assert product(ends).tolist() == [[value] * 64 for value in want]
    assert product([0, 0, 0, 0], rows=0).shape == (0, 64)


@every_format
@REPEATS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_that_name_no_expert(target, format, repeats, dtype):
    case = target.case(format)
    wild = 2**32 + 1 if dtype == torch.int64 else -(2**31)
    ids = target.tensor([[0, -1], [-1, wild], [8, 2], [2**31 - 1, -7]] * repeats, dtype)
    x, _ = case.inputs(len(ids))
    weights = torch.full(ids.shape, 0.5, device=target.device)
    y = case.check(x, weights, ids)
    assert not y[1::2].any()
    assert torch.equal(case.run(x, weights.masked_fill((ids < 0) | (ids > 7), torch.nan), ids), y)
    assert not case.run(x, weights, torch.full_like(ids, -1)).any()


@formats("dense", "nvfp4")
@REPEATS
def test_expert_map(target, format, repeats):
    case = target.case(format)
    x, logits = case.inputs(4 * repeats)
    ids = target.tensor([[0, 5], [1, 2], [-1, 7], [9, 4]] * repeats)
    weights = torch.full(ids.shape, 0.5, device=target.device)
    routed, given = [], []
    for first, dtype in ((0, torch.int32), (4, torch.int64)):
        w13, w2 = (
            w.map(lambda t, first=first: t[first : first + 4]) for w in (case.layer.w13, case.layer.w2)
        )
        absent = -1 if dtype == torch.int32 else 2**32
        local = target.tensor([e - first if first <= e < first + 4 else absent for e in range(8)], dtype)
        routed.append(fused_moe(x, logits, w13, w2, TOP_2, expert_map=local, backend=target.backend))
        given.append(fused_experts(x, w13, w2, weights, ids, expert_map=local, backend=target.backend))
    assert not given[1][1].any()
    oracle.assert_close(given[1], case.expected(x, weights, ids.masked_fill(ids < 4, -1)), case.allowed)
    oracle.assert_close(given[0].double() + given[1], case.expected(x, weights, ids), case.allowed)
    oracle.assert_close(routed[0].double() + routed[1], case.expected(x, logits), case.allowed)


@every_format
@pytest.mark.parametrize("tokens", [1, 8, 130])
def test_one_expert_twice_in_a_row(target, format, tokens):
    case = target.case(format)
    x, _ = case.inputs(tokens)
    case.check(x, target.tensor([[0.25, 0.75]] * tokens), target.tensor([[3, 3]] * tokens))
