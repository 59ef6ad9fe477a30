"""Arguments, and the layer's modules, that share memory."""

import oracle
import pytest
import torch
from targets import TOP_2, TORCH
from torch import nn

from moe_kernels import ExpertWeights, Routing, fused_experts, grouped_mm, workspace_bytes
from moe_kernels.runtime import runner
from moe_kernels.spec.tokens import Scored

SHARED = {
    "identity": (nn.Identity(), lambda x: x),
    "view": (lambda x: x[:1].expand_as(x), lambda x: x[:1]),
    "in-place": (nn.ReLU(inplace=True), torch.relu),
}


@pytest.mark.parametrize("shared", SHARED)
@pytest.mark.parametrize("out", ["none", "x", "strided-x", "shifted"])
def test_a_shared_expert_that_returns_or_changes_its_input(target, shared, out):
    module, function = SHARED[shared]
    case = target.case(shared_expert=module)
    x, logits = case.inputs(4)
    want, memory = case.expected(x, logits) + function(x.double()), x.new_zeros(8, 128)
    x = (memory[::2] if out == "strided-x" else memory[:4]).copy_(x)
    out = {"none": None, "shifted": memory[2:6]}.get(out, x)
    y = case.layer(x, logits, out=out)
    assert out is None or y is out
    oracle.assert_close(y, want)


@pytest.mark.parametrize("shared", ["identity", "in-place"])
def test_the_same_when_compiled(shared):
    module, function = SHARED[shared]
    case = TORCH.case(shared_expert=module)
    x, logits = case.inputs(4)
    want = case.expected(x, logits) + function(x.double())
    torch.compiler.reset()
    torch.compile(lambda x: case.layer(x, logits, out=x), fullgraph=True, backend="eager")(x)
    oracle.assert_close(x, want)


def test_a_router_that_writes_to_its_input_is_named():
    case = TORCH.case(router=lambda x: x.relu_()[:, :8])
    with pytest.warns(UserWarning, match="router: it wrote to its input"):
        case.layer(case.inputs(4)[0])


def within(memory, tensor):
    """A copy of `tensor` at the start of `memory`."""
    return memory.view(-1).view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view_as(tensor).copy_(tensor)


def test_out_over_the_logits_of_a_later_chunk(target):
    case = target.case()
    (x, logits), weights = case.inputs(24), (case.layer.w13, case.layer.w2)
    problem = case.layer._runner(x.dtype, 2, 8).problem
    out = torch.empty_like(x)
    runner.Runner(problem, 8, target.backend, weights).run(Scored(x, None, within(out, logits)), weights, out)
    oracle.assert_close(out, case.expected(x, logits))


@pytest.mark.parametrize("name", ["weights", "ids", "expert_map", "w13", "w2", "bias"])
@pytest.mark.parametrize("option", ["out", "workspace"])
def test_out_or_workspace_over_another_input(target, name, option):
    w13, w2 = oracle.random_experts("dense", device=target.device, bias=True)
    x = target.randn(40, 128, dtype=torch.bfloat16)
    weights, ids = TOP_2(target.randn(40, 8, seed=1))
    want = oracle.experts(x, w13, w2, weights, ids)
    memory = x.new_zeros(workspace_bytes(w13, w2, 40, 2), dtype=torch.uint8)
    given = {"weights": weights, "ids": ids, "expert_map": target.tensor(range(8), torch.int32)}
    given |= {"w13": w13.data, "w2": w2.data, "bias": w2.bias}
    original, given[name] = given[name], within(memory, given[name])
    given["w13"] = ExpertWeights.dense(given["w13"], w13.bias)
    given["w2"] = ExpertWeights.dense(given["w2"], given.pop("bias"))
    if option == "out":
        y = fused_experts(x, **given, out=memory[: x.nbytes].view(x.dtype).view_as(x), backend=target.backend)
    else:
        with pytest.warns(UserWarning, match="workspace: it is not used"):
            y = fused_experts(x, **given, workspace=memory, backend=target.backend)
        assert torch.equal(memory[: original.nbytes], original.flatten().view(torch.uint8))
    oracle.assert_close(y, want)


@pytest.mark.filterwarnings("error:workspace")
def test_a_workspace_over_the_logits_the_score_bias_or_a_shared_experts_input(target):
    case = target.case(routing=Routing(2, bias=target.randn(8) / 8), shared_expert=nn.Identity())
    layer, (x, logits) = case.layer, case.inputs(4)
    want, size = case.expected(x, logits) + x.double(), workspace_bytes(case.w13, case.w2, 4, 2)
    memory = x.new_zeros(size + 1024, dtype=torch.uint8)
    oracle.assert_close(layer(x, within(memory[size:], logits), workspace=memory), want)  # beyond its need

    def check(*inputs):
        with pytest.warns(UserWarning, match="workspace: it is not used"):
            oracle.assert_close(layer(*inputs, workspace=memory), want)

    check(x, within(memory, logits))
    check(within(memory, x.T.contiguous()).T, logits)
    layer.score_bias = within(memory, layer.score_bias)
    check(x, logits)


@pytest.mark.parametrize("name", ["b", "offs", "bias"])
def test_grouped_mm_with_out_over_another_input(target, name):
    weights, ends = oracle.random_weights("dense", 2, 128, 128, device=target.device, bias=True), [100, 260]
    a, out = (target.randn(260, 128, dtype=torch.bfloat16) for _ in range(2))
    given = {"b": weights.data, "offs": target.tensor(ends, torch.int32), "bias": weights.bias}
    given[name] = within(out, given[name])
    assert grouped_mm(a, given.pop("b").mT, **given, out=out, backend=target.backend) is out
    oracle.assert_close(out, oracle.grouped_mm(a, weights, ends))


def test_a_state_dict_that_views_the_layer_itself(target):
    case = target.case(shape=(8, 128, 128), activation=oracle.Activation("relu", gated=False))
    case.w13, case.w2 = (weights.map(torch.clone) for weights in (case.w2, case.w13))
    case.layer.load_state_dict({"w13_data": case.layer.w2_data, "w2_data": case.layer.w13_data})
    case.check(*case.inputs(4))
