"""Strides, alignment, graphs and the lifetime of memory."""

import dataclasses

import oracle
import pytest
import torch
from targets import TOP_2, capture, every_format, formats

from moe_kernels import ExpertWeights, FusedMoE


def column_slice(tensor):
    wide = torch.cat([tensor, tensor], -1)
    return wide[..., : tensor.shape[-1]]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.mT.contiguous().mT


@formats("dense", "fp8-block", "nvfp4")
@pytest.mark.parametrize("layout", [column_slice, misaligned, transposed])
def test_layouts_of_the_inputs(target, format, layout):
    case = target.case(format)
    layer, (x, logits) = case.layer, case.inputs(4)
    for call, arguments in ((layer, (x, logits)), (layer.experts, (x, *TOP_2(logits)))):
        want = call(*arguments)
        for index, argument in enumerate(arguments):
            assert torch.equal(call(*arguments[:index], layout(argument), *arguments[index + 1 :]), want)


def test_an_expanded_token(target):
    case = target.case()
    x, logits = case.inputs(4)
    assert torch.equal(case.layer(x[:1].expand(4, -1), logits), case.layer(x[:1].repeat(4, 1), logits))


@pytest.mark.parametrize("format", ["fp8-channel", "fp8-block", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("layout", [column_slice, misaligned])
def test_layouts_of_the_scales(target, format, layout):
    case = target.case(format)
    build = getattr(ExpertWeights, case.w13.format)
    other = target.case_of(*(build(**w.tensors() | {"scale": layout(w.scale)}) for w in (case.w13, case.w2)))
    for tokens in (4, 70):
        inputs = case.inputs(tokens)
        assert torch.equal(other.run(*inputs), case.run(*inputs))


@formats("dense", "fp8-block", "mxfp4")
def test_weights_of_every_second_expert(target, format):
    pair = oracle.random_experts(format, 16, device=target.device)
    build = getattr(ExpertWeights, pair[0].format)
    case = target.case_of(*(build(**{name: t[::2] for name, t in w.tensors().items()}) for w in pair))
    for tokens in (4, 70):
        case.check(*case.inputs(tokens))


@formats("dense", "fp8-block", "nvfp4")
def test_misaligned_weights(target, format):
    pair = oracle.random_experts(format, device=target.device)
    moved = (dataclasses.replace(w, data=misaligned(w.data)) for w in pair)
    case = target.case_of(*moved, backend=target.or_fallback)
    case.check(*case.inputs(4))


@every_format
def test_inputs_and_earlier_outputs_stay_unchanged(target, format):
    case = target.case(format)
    x, logits = case.inputs(4)
    y = case.layer(x, logits)
    watched = [x, logits, y, *case.layer.buffers()]
    before = [tensor.clone() for tensor in watched]
    case.layer(*case.inputs(4, seed=1))
    assert torch.equal(x, case.inputs(4)[0]) and torch.equal(logits, case.inputs(4)[1])
    assert all(
        torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(watched, before, strict=True)
    )


@every_format
@pytest.mark.parametrize("tokens", [8, 200])
def test_a_graph_outlives_larger_calls_and_the_allocator_cache(gpu_target, format, tokens):
    case = gpu_target.case(format)
    x, logits = case.inputs(tokens)
    graph, y = capture(lambda: case.layer(x, logits))
    case.check(*case.inputs(4096))
    torch.cuda.empty_cache()
    markers = [
        torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (512, 1 << 16, 5 << 20) * 4
    ]
    for tensor, new in zip((x, logits), case.inputs(tokens, seed=1), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert torch.equal(y, case.check(x, logits))
    assert all((marker == 7).all() for marker in markers)


@formats("dense", "fp8-block", "nvfp4")
def test_a_forward_call_never_waits_for_the_device(gpu_target, format):
    case = gpu_target.case(format)
    inputs = [case.inputs(tokens) for tokens in (1, 300)]
    want = [case.layer(x, logits) for x, logits in inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = [case.layer(x, logits) for x, logits in inputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, want))


@pytest.mark.gpu
def test_the_torch_back_end_can_be_captured():
    w13, w2 = oracle.random_experts("nvfp4", device="cuda")
    layer = FusedMoE(w13, w2, TOP_2, backend="torch")
    x, logits = oracle.randn(4, 128, device="cuda", dtype=torch.bfloat16), oracle.randn(4, 8, device="cuda")
    graph, y = capture(lambda: layer(x, logits))
    logits.neg_()
    graph.replay()
    oracle.assert_close(y, oracle.moe(x, logits, w13, w2, TOP_2))


@formats("nvfp4")
def test_preparing_keeps_one_copy(gpu_target, format):
    gpu_target.case(format, (64, 1024, 1024))  # an untried chip checks its kernel once, on weights of its own
    start = torch.cuda.memory_allocated()
    pairs = [oracle.random_experts(format, 64, 1024, 1024, device="cuda") for _ in range(4)]
    one = sum(weights.nbytes for weights in pairs[0])
    torch.cuda.reset_peak_memory_stats()
    layers = [FusedMoE(*pairs.pop(), TOP_2, backend=gpu_target.backend) for _ in range(4)]
    assert layers[0].w13.nbytes + layers[0].w2.nbytes <= 1.03 * one
    assert torch.cuda.memory_allocated() - start <= 1.03 * 4 * one
    assert torch.cuda.max_memory_allocated() - start <= 6 * one  # the layer in hand, and temporaries


@every_format
def test_reloading_under_a_graph(gpu_target, format):
    case = gpu_target.case(format)
    x, logits = case.inputs(8)
    graph, y = capture(lambda: case.layer(x, logits))
    for seed in (1, 2):
        fresh = gpu_target.case(format, seed=seed)
        case.layer.load_state_dict(fresh.layer.state_dict())
        graph.replay()
        assert torch.equal(y, fresh.check(x, logits)) and torch.equal(y, case.layer(x, logits))
