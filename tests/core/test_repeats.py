"""Eager calls that are like an earlier one skip its checks. Nothing that those would have caught may pass."""

import copy
import pickle

import oracle
import pytest
import torch
from targets import on_our_kernels

from moe_kernels import Routing
from moe_kernels.runtime.runner import Runner
from moe_kernels.runtime.tuned import Tuned
from moe_kernels.spec.tokens import Scored

pytestmark = on_our_kernels


def check(case, x, *routed):
    got = (case.layer if len(routed) == 1 else case.layer.experts)(x, *routed)
    flat = [tensor.flatten(0, -2) for tensor in (x, *routed)]
    assert got.shape == x.shape and got.is_contiguous()
    oracle.assert_close(got.flatten(0, -2), case.expected(*flat), case.allowed)


@pytest.mark.parametrize("leading", [(3,), (20,), (2, 3)])
@pytest.mark.parametrize("by_ids", [False, True])
def test_a_repeat_reads_its_own_tensors(target, leading, by_ids, monkeypatch):
    case = target.case()
    for seed in range(3):
        x, logits = (rows.unflatten(0, leading) for rows in case.inputs(torch.Size(leading).numel(), seed))
        check(case, x, *(case.layer.routing(logits) if by_ids else [logits]))
        monkeypatch.setattr(Runner, "run", None)


def test_tensors_that_differ_in_more_than_their_address_are_checked_anew(target):
    case = target.case()
    x, logits = case.inputs(4)
    weights, ids = case.layer.routing(logits)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for _ in range(2):
        for given in (x, unaligned, x.T.contiguous().T):
            for routed in ([logits], [logits.T.contiguous().T], [logits.half()]):
                check(case, given, *routed)
        for chosen in (ids.int(), ids.long(), ids.T.contiguous().T):
            check(case, x, weights, chosen)
    with pytest.raises(ValueError, match="router_logits"):
        case.layer(x, logits[:3])
    with pytest.raises(TypeError, match="weights"):
        case.layer.experts(x, None, ids)


def test_repeats_follow_replaced_weights_and_a_bias_that_must_be_converted(target):
    bias = target.randn(8)
    case, other = target.case(routing=Routing(2, scoring="sigmoid", bias=bias)), target.case(seed=1)
    inputs = case.inputs(4)
    check(case, *inputs)
    case.layer.w2_data.data, case.w2 = other.layer.w2_data, other.w2
    check(case, *inputs)
    case.layer.score_bias.data = bias.half()
    for _ in range(2):
        case.layer.score_bias.neg_()
        check(case, *inputs)


def test_repeats_notice_another_view_of_a_buffers_memory(target):
    pool = (3 * target.randn(16)).bfloat16().float()  # so both halves of each are finite
    case = target.case(routing=Routing(2, scoring="sigmoid", bias=pool[:8]))
    inputs = case.inputs(4)
    for view in (pool[:8], pool[::2], pool[:8], pool.view(torch.bfloat16)[:8]):
        case.layer.score_bias.data = view
        check(case, *inputs)
    case.layer.score_bias.data = pool[:8]
    check(case, *inputs)
    case.layer.score_bias.data = pool[:4]
    with pytest.raises(ValueError, match="bias"):
        case.layer(*inputs)


def test_a_tuned_layer_repeats_where_its_kernel_can(target):
    case = target.case()
    x, logits = case.inputs(4)
    check(case, x, logits)
    kernel, weights = next(iter(case.layer._runners.values())).choice.served, (case.layer.w13, case.layer.w2)
    tuned = Tuned(kernel, {2: ("a kernel that cannot", print)})
    assert torch.equal(tuned.repeater(Scored(x, None, logits), weights)(x, logits), case.layer(x, logits))
    assert tuned.repeater(Scored(x[:2], None, logits[:2]), weights) is None


def test_copies_of_a_layer_do_not_repeat_its_calls(target):
    case = target.case()
    inputs = case.inputs(4)
    check(case, *inputs)
    original, copies = case.layer, [copy.deepcopy(case.layer), pickle.loads(pickle.dumps(case.layer))]
    case.w2 = case.w2.map(torch.clone)
    original.w2_data.zero_()
    for case.layer in copies:
        check(case, *inputs)
