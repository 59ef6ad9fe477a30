"""The opt-in pass, under the real Inductor."""

import oracle
import pytest
import torch
from targets import exhaustive
from torch._inductor import config
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from moe_kernels.adapters import inductor

pytestmark = pytest.mark.slow
OURS = "moe_kernels::grouped_mm"
RESHAPES = {"aten::permute", "aten::view", "aten::reshape", "aten::expand", "aten::clone"}


@pytest.fixture(autouse=True)
def enabled(target):
    if target.interpreted:
        pytest.skip("the pass does not depend on the back end, and the interpreter is slow")
    torch.compiler.reset()
    inductor.enable(backend=target.backend)
    with torch._functorch.config.patch(enable_autograd_cache=False), config.patch(fx_graph_cache=False):
        yield
    inductor.disable()


def operands(target):
    """a, b, offs, bias"""
    weights = oracle.random_weights("dense", 5, 160, 160, device=target.device, bias=True)
    a = target.randn(80, 160, dtype=torch.bfloat16, seed=50)
    return a, weights.data.mT, target.tensor([16, 32, 48, 64, 80], torch.int32), weights.bias[0].clone()


def compile_and_compare(function, *inputs):
    """Returns the operations that compute something in the graph that Inductor lowers."""
    names = set()

    def record(graph):
        names.update(node.target.name() for node in graph.nodes if hasattr(node.target, "name"))

    with config.patch(post_grad_custom_post_pass=record):
        got = torch.compile(function, fullgraph=True)(*inputs)
    oracle.assert_close(got.detach(), function(*inputs).detach().double())
    return names - RESHAPES


def swiglu(y, bias):
    gate, up = y.chunk(2, -1)
    return functional.silu(gate) * up


EPILOGUES = {
    "plain": lambda y, bias: y,
    "bias-gelu": lambda y, bias: functional.gelu(y + bias),
    "swiglu": swiglu,
    "bias-first": lambda y, bias: bias + y,
    "silu": lambda y, bias: functional.silu(y),
    "gelu-tanh": lambda y, bias: functional.gelu(y, approximate="tanh"),
    "relu": lambda y, bias: y.relu(),
    "relu2": lambda y, bias: y.relu().square(),
    "sigmoid": lambda y, bias: y.sigmoid(),
    "tanh": lambda y, bias: y.tanh(),
}


@pytest.mark.parametrize("epilogue", [*list(EPILOGUES)[:3], *map(exhaustive, list(EPILOGUES)[3:])])
def test_the_matmul_is_replaced_and_its_epilogue_folded(target, epilogue):
    def function(a, b, offs, bias):
        return EPILOGUES[epilogue](functional.grouped_mm(a, b, offs=offs), bias)

    inputs = operands(target)
    torch._dynamo.mark_dynamic(inputs[0], 0)
    assert compile_and_compare(function, *inputs) == {OURS}


@pytest.mark.exhaustive
def test_a_bias_for_each_group_of_a_batched_matmul(target):
    a, b, _, _ = operands(target)
    bias = target.randn(5, 1, 160, dtype=torch.bfloat16)
    names = compile_and_compare(
        lambda a, b, bias: functional.grouped_mm(a, b) + bias, a.view(5, 16, -1), b, bias
    )
    assert names == {OURS}


@pytest.mark.parametrize(
    "rest",
    [lambda y, a: functional.silu(y) + y, lambda y, a: y + a, lambda y, a: torch.add(y, a[0], alpha=2)],
    ids=["used-twice", "residual", "scaled-bias"],
)
def test_what_is_no_epilogue_stays_in_the_graph(target, rest):
    a, b, offs, _ = operands(target)
    names = compile_and_compare(
        lambda a, b, offs: rest(functional.grouped_mm(a, b, offs=offs), a), a, b, offs
    )
    assert names >= {OURS, "aten::add.Tensor"}


def test_training_graphs_and_unserved_forms_are_left_alone(target):
    a, b, offs, _ = operands(target)

    def product(a, b):
        return functional.grouped_mm(a, b, offs=offs)

    assert OURS not in compile_and_compare(product, a.T.contiguous(), a)  # the form that splits K
    assert OURS not in compile_and_compare(product, a.requires_grad_(), b)


def test_an_earlier_pass_still_runs_and_comes_back(target):
    inductor.disable()
    seen = []
    with config.patch(post_grad_custom_pre_pass=(earlier := lambda graph: seen.append(graph))):
        inductor.enable(backend=target.backend)
        a, b, offs, _ = operands(target)
        assert OURS in compile_and_compare(lambda a, b: functional.grouped_mm(a, b, offs=offs), a, b)
        inductor.disable()
        assert len(seen) == 1 and config.post_grad_custom_pre_pass is earlier


@pytest.mark.parametrize("ours_is_faster", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
@config.patch(force_disable_caches=True)  # or earlier timings would decide
def test_dense_matmuls_go_to_the_faster_candidate(target, with_bias, ours_is_faster, monkeypatch):
    measure, timed = AlgorithmSelectorCache.benchmark_choice, []

    def rigged(choice, *arguments):
        timed.append(choice.name)
        return measure(choice, *arguments) + 1000 * ((choice.name == "moe_kernels_mm") != ours_is_faster)

    monkeypatch.setattr(AlgorithmSelectorCache, "benchmark_choice", staticmethod(rigged))
    a, b, _, bias = operands(target)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
    inputs = a, b[0].T, bias if with_bias else None
    got, (code,) = run_and_get_code(torch.compile(lambda *t: functional.linear(*t), options=options), *inputs)
    oracle.assert_close(got, functional.linear(*inputs).double())
    assert "moe_kernels_mm" in timed and ("moe_kernels_mm(" in code) == ours_is_faster
