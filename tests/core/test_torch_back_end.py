"""The `torch` back end's own ways to multiply, its scratch, and where it must stay exact."""

import itertools

import oracle
import pytest
import torch
from targets import TORCH, Target, capture

from moe_kernels import ExpertWeights, Routing, workspace_bytes
from moe_kernels.reference import experts, product, sums
from moe_kernels.runtime import dispatch, runner
from moe_kernels.spec.tokens import Scored

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["native", "emulated"])
def any_cpu(request, monkeypatch):
    monkeypatch.setattr(runner, "_runners", {})  # kernels ask once, when they are built
    monkeypatch.setattr(dispatch, "_kernels", {})
    emulated = request.param == "emulated"
    monkeypatch.setattr(product, "_is_emulated", lambda dtype: emulated and dtype != torch.float32)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("room", [1 << 20, 1 << 12])
@pytest.mark.parametrize("shape", [(8, 64, 32), (8, 36, 20)], ids=str)
def test_every_way_to_cut_the_work(any_cpu, dtype, room, shape, monkeypatch):
    for module in (experts, product, sums):
        monkeypatch.setattr(module, "room", lambda device: room)
    case = TORCH.case(shape=shape, dtype=dtype, bias=True, interleaved=True)
    case.allowed = {torch.bfloat16: 0.01, torch.float16: 0.002, torch.float32: 1e-5}[dtype]
    for tokens in (1, 5, 90):
        x, logits = case.inputs(tokens)
        want = case.check(x, logits)
        assert torch.equal(case.run(x, *case.layer.routing(logits)), want)
        assert torch.equal(case.layer(x, logits, out=x), want)


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


@pytest.mark.parametrize(
    ("shape", "top_k", "tokens", "options"),
    [
        ((2, 1024, 1024), 2, 20, {}),  # an expert in float32 is larger than the workspace
        ((2, 1024, 1024), 1, 3, {"batch_invariant": True}),
        ((4, 1024, 8), 4, 2000, {}),
        ((4, 1024, 8), 4, 2000, {"dtype": torch.float16, "bias": True}),
        ((4, 1024, 8), 4, 1000, {"dtype": torch.float32}),
        ((2, 8, 2048), 1, 2000, {"activation": oracle.Activation("swiglu_oai")}),
        ((4, 1024, 8), 1, 4000, {}),  # the sums are as large as the rows
        ((8, 8, 8), 8, 30000, {}),  # the indices outweigh the rows
        ((512, 8, 8), 1, 1500, {}),  # the logits outweigh the rows
    ],
)
def test_scratch_stays_within_the_workspace(any_cpu, shape, top_k, tokens, options):
    case = TORCH.case(shape=shape, routing=Routing(top_k), **options)
    x, logits = case.inputs(tokens)
    assert peak_bytes(lambda: case.layer(x, logits, out=x)) <= workspace_bytes(
        case.w13, case.w2, tokens, top_k
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float32_out_is_exact(dtype, tokens, device):
    """The tuner judges its candidates by it."""
    case = Target("torch", device).case(dtype=dtype)
    x, logits = case.inputs(tokens)
    out, problem = torch.empty(x.shape, device=device), case.layer._runner(dtype, 2, 8).problem
    dispatch.untuned_kernel(problem, "torch")(Scored(x, None, logits), (case.w13, case.w2), out, None)
    oracle.assert_close(out, case.expected(x, logits), 1e-5)


@pytest.mark.parametrize("tokens", [1, 70])
def test_float16_may_be_passed_between_the_steps(any_cpu, tokens):
    w13, w2 = oracle.random_experts("dense", dtype=torch.float16)
    case = TORCH.case_of(w13, ExpertWeights.dense(w2.data / 256), dtype=torch.float16)
    x, logits = case.inputs(tokens)
    x[0] *= 400  # its h is beyond 65504
    want = case.expected(x, logits)
    oracle.assert_close(case.layer(x, logits, out=x), want, 0.002)


def test_routing_weights_may_lie_below_float16():
    w13, w2 = oracle.random_experts("dense", dtype=torch.float16)
    case = TORCH.case_of(w13, ExpertWeights.dense(w2.data * 1024), dtype=torch.float16)
    x, logits = case.inputs(5)
    weights, ids = case.layer.routing(logits)
    case.allowed = 0.002
    case.check(x, weights * 2**-20, ids)


@pytest.mark.parametrize("any_cpu", ["native"], indirect=True)
@pytest.mark.parametrize("tokens", [2, 128])
def test_a_native_cpu_multiplies_each_projection_in_one_call(any_cpu, tokens):
    case = TORCH.case(shape=(8, 512, 256), routing=Routing(4))
    x, logits = case.inputs(tokens)
    with torch.profiler.profile() as profile:
        y = case.layer(x, logits)
    assert [event.name for event in profile.events()].count("aten::_grouped_mm") == 2
    oracle.assert_close(y, case.expected(x, logits))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 70])
def test_a_captured_dense_layer(tokens):
    case = Target("torch", "cuda").case(bias=True)
    x, logits = case.inputs(tokens)
    graph, y = capture(lambda: case.layer(x, logits))
    logits.neg_()
    graph.replay()
    oracle.assert_close(y, case.expected(x, logits))
