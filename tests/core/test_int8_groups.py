"""int8 under a scale for each group of a row's columns. Scales by row run with every other format."""

import oracle
import pytest
import torch
from targets import TORCH

from moe_kernels import ExpertWeights, FusedMoE, grouped_mm
from moe_kernels.spec.partition import cut_w2, cut_w13


def grouped(n, k, group, device, **options):
    """Neighbouring scales differ widely, so that a misplaced one shows."""
    codes = (40 * oracle.randn(8, n, k, seed=n, device=device)).clamp(-128, 127).to(torch.int8)
    scale = oracle.randn(8, n, k // group, seed=k, device=device).exp() * k**-0.5 / 100
    return ExpertWeights.int8(codes, scale.half(), **options)


def case_of(target, group, interleaved=False):
    w13, w2 = (
        grouped(512, 384, group, target.device, interleaved=interleaved),
        grouped(384, 256, group, target.device),
    )
    return target.case_of(w13, w2)


@pytest.mark.parametrize(("group", "interleaved"), [(32, False), (64, True), (128, False)])
def test_groups_in_the_layer(target, group, interleaved):
    case = case_of(target, group, interleaved)
    assert case.w2.block == (1, group)
    for tokens in (1, 3, 40) if target.interpreted else (1, 3, 40, 700):
        case.check(*case.inputs(tokens))


def test_groups_in_grouped_mm(target):
    weights, a = grouped(272, 256, 128, target.device), target.randn(90, 256, dtype=torch.float16)
    ends = [0, 1, 9, 9, 30, 31, 88, 88]
    product = grouped_mm(a, weights, target.tensor(ends), backend=target.backend)
    oracle.assert_close(product, oracle.grouped_mm(a, weights, ends))


def test_a_shard_that_cuts_a_group_is_saved_and_reloaded(tmp_path):
    whole, channels = case_of(TORCH, 64), range(32, 136)
    case = TORCH.case_of(cut_w13(whole.w13, channels, gated=True), cut_w2(whole.w2, channels))
    assert torch.equal(case.w2.dequantize(), whole.w2.dequantize()[..., 32:136])
    case.layer.load_state_dict(case.layer.state_dict())
    case.layer.save(tmp_path / "layer")
    inputs = case.inputs(5)
    assert torch.equal(FusedMoE.load(tmp_path / "layer")(*inputs), case.check(*inputs))


def test_one_group_is_a_scale_for_each_row():
    assert grouped(16, 64, 64, "cpu").granularity == "channel"


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        (torch.uint8, (2, 16), "data: expected dtype int8"),
        (torch.int8, (2,), r"scale: expected shape \[2, 16\]"),
        (torch.int8, (2, 8, 2), r"scale: expected shape \[2, 16, 2\]"),
        (torch.int8, (2, 16, 3), "groups that divide K = 64"),
        (torch.int8, (2, 16, 0), "groups that divide K = 64"),
    ],
)
def test_tensors_that_do_not_fit_are_named(dtype, shape, message):
    with pytest.raises(ValueError, match=message):
        ExpertWeights.int8(torch.zeros(2, 16, 64, dtype=dtype), torch.ones(shape))
