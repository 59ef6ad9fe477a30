"""`tensor.data = other` after a first call, as offloaders and weight updates do it."""

import copy
import dataclasses

import oracle
import pytest
import torch
from targets import TOP_2, TORCH, formats

from moe_kernels import Routing, fused_experts, fused_moe, grouped_mm


def restrided(tensor):
    """The same values: transposed in memory if it is a stack of matrices, else with gaps."""
    if tensor.dim() == 3:
        return tensor.mT.contiguous().mT
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@formats("dense", "fp8-block")
@pytest.mark.parametrize("which", ["data", "others"])
def test_buffers_with_other_strides(target, format, which):
    case = target.case(format, bias=True, backend=target.or_fallback)
    other = target.case(format, bias=True, seed=1, backend=target.or_fallback)
    inputs = case.inputs(4)
    case.check(*inputs)
    for name, buffer in case.layer.named_buffers():
        new = other.layer.get_buffer(name)
        buffer.data = restrided(new) if name.endswith("_data") == (which == "data") else new
    case.w13, case.w2 = other.w13, other.w2
    case.check(*inputs)


def test_new_strides_at_the_same_address(target):
    case = target.case(backend=target.or_fallback)
    inputs = case.inputs(4)
    case.check(*inputs)
    case.w2 = case.w2.map(lambda data: data.mT.clone())
    case.layer.w2_data.data = case.layer.w2_data.mT
    case.check(*inputs)


@pytest.mark.parametrize("change", [torch.Tensor.clone, restrided, torch.Tensor.bfloat16])
def test_the_score_bias_is_followed(target, change):
    case = target.case(routing=Routing(2, bias=target.tensor([0.0] * 8)))
    layer, (x, logits) = case.layer, case.inputs(4)

    def check():
        want = oracle.moe(x, logits, case.w13, case.w2, Routing(2, bias=layer.score_bias))
        oracle.assert_close(layer(x, logits), want)

    layer.w2_data = layer.w2_data.clone()
    check()
    layer.score_bias.data = change(target.tensor([0.0] * 6 + [4.0] * 2))
    check()
    layer.score_bias[:2] = 8
    check()


def test_a_strided_scale_is_reloaded_and_saved(target):
    case, other = target.case("fp8-channel"), target.case("fp8-channel", seed=1)
    case.layer.w2_scale = restrided(case.layer.w2_scale)
    case.check(*case.inputs(4))
    case.layer.load_state_dict(other.layer.state_dict())
    assert torch.equal(case.layer.state_dict()["w2_scale"], other.w2.scale)
    other.layer = copy.deepcopy(case.layer)
    assert torch.equal(case.run(*case.inputs(4)), other.check(*case.inputs(4)))


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("dense", "w2_data", lambda t: t[:4], "w2_data: expected shape"),
        ("dense", "w13_data", lambda t: t.view(torch.float16), "x: expected dtype torch.float16"),
        ("dense", "w13_bias", lambda t: t[1:], "w13_bias: expected shape"),
        ("fp8-block", "w13_data", lambda t: t.view(torch.uint8), "w13_data: expected dtype"),
        ("fp8-channel", "w2_scale", lambda t: t[:, :5].clone(), "w2_scale: expected shape"),
        ("mxfp4", "w2_scale", torch.Tensor.float, "w2_scale: expected dtype"),
        ("nvfp4", "w2_global_scale", lambda t: t.new_empty(0), "w2_global_scale: expected shape"),
    ],
)
def test_a_tensor_that_no_longer_fits_is_named(format, name, change, message):
    case = TORCH.case(format, bias=True)
    layer, inputs = case.layer, case.inputs(4)
    w13, w2 = layer.w13, layer.w2
    calls = lambda: layer(*inputs), lambda: fused_moe(*inputs, w13, w2, TOP_2)
    want = [call() for call in calls]
    buffer = layer.get_buffer(name)
    old, buffer.data = buffer.data, change(buffer)
    assert name in layer.state_dict()
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
    buffer.data = old
    assert all(torch.equal(call(), y) for call, y in zip(calls, want, strict=True))


def test_a_buffer_that_is_gone_is_named():
    case = TORCH.case(bias=True)
    case.layer.w2_bias = None
    with pytest.raises(TypeError, match="w2_bias: expected Tensor, got NoneType"):
        case.layer(*case.inputs(4))


@pytest.mark.parametrize("format", ["dense", "fp8-channel"])
def test_the_functions_follow_their_weights(target, format):
    pair, new = (oracle.random_experts(format, device=target.device, bias=True, seed=s) for s in (0, 1))
    x, logits = target.randn(12, 128, dtype=torch.bfloat16), target.randn(12, 8, seed=1)
    options, ends = {"backend": target.or_fallback}, [0, 1, 3, 3, 7, 8, 9, 12]

    def check(w13, w2):
        want, allowed = oracle.moe(x, logits, w13, w2, TOP_2), oracle.tolerance(format)
        oracle.assert_close(fused_moe(x, logits, *pair, TOP_2, **options), want, allowed)
        oracle.assert_close(fused_experts(x, *pair, *TOP_2(logits), **options), want, allowed)
        y = grouped_mm(x, pair[1], target.tensor(ends), **options)
        oracle.assert_close(y, oracle.grouped_mm(x, w2, ends))

    check(*pair)
    for weights, source in zip(pair, new, strict=True):
        for name, tensor in weights.tensors().items():
            tensor.data = restrided(getattr(source, name))
    check(*new)


def test_every_second_expert_by_map(target):
    pair = oracle.random_experts("fp8-channel", 16, device=target.device)
    case = target.case_of(*(weights.map(lambda tensor: tensor[::2]) for weights in pair))
    case.check(*case.inputs(4))


def test_a_bias_assigned_a_view_of_itself(target):
    case = target.case(bias=True)
    inputs = case.inputs(4)
    case.check(*inputs)
    case.layer.w2_bias = case.layer.w2_bias[:1].expand(8, -1)
    case.w2 = dataclasses.replace(case.w2, bias=case.layer.w2_bias.contiguous())
    case.check(*inputs)


def test_a_16_bit_scale_moves_with_its_layer():
    case = TORCH.case("fp8-channel")
    case.layer.w2_scale = case.layer.w2_scale.bfloat16()
    case.w2 = dataclasses.replace(case.w2, scale=case.layer.w2_scale.float())
    case.layer.to("cpu")
    case.check(*case.inputs(4))


@pytest.mark.parametrize("tokens", [1, 70])
def test_weights_that_require_a_gradient(target, tokens):
    case = target.case()
    x, logits = case.inputs(tokens)
    want = case.expected(x, logits)
    pair = [weights.map(torch.nn.Parameter) for weights in (case.w13, case.w2)]
    oracle.assert_close(fused_moe(x, logits, *pair, TOP_2, backend=target.backend), want)
    case.layer.w2_data.requires_grad_()
    oracle.assert_close(case.layer(x, logits), want)
