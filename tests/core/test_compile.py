"""The operations under opcheck, torch.compile, export and AOTInductor, bit for bit as in eager calls."""

import io

import pytest
import torch
from targets import TOP_2, TORCH
from torch.utils._python_dispatch import TorchDispatchMode

from moe_kernels import Activation, ExpertWeights, Routing, fused_experts, fused_moe, grouped_mm

SOME_FORMATS = pytest.mark.parametrize("format", ["dense", "fp8-block", "nvfp4"])
TOKENS = torch.export.Dim("tokens", max=1 << 20)


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if "target" in request.fixturenames and request.getfixturevalue("target").interpreted:
        pytest.skip("tracing does not depend on the back end, and the interpreter is slow")
    torch.compiler.reset()


class Everything(torch.nn.Module):
    """Each way into the package."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, logits):
        routed = self.layer(x, logits)
        weights, ids = logits.topk(2)
        return routed, self.layer.experts(x, weights, ids)


def functions(case):
    w13, w2, backend = case.layer.w13, case.layer.w2, case.target.backend

    def call(x, logits, offs):
        weights, ids = logits.topk(2)
        return (
            fused_moe(x, logits, w13, w2, Routing(2), backend=backend),
            fused_experts(x, w13, w2, weights, ids, out=torch.empty_like(x), backend=backend),
            grouped_mm(x, w2, offs, backend=backend),
        )

    return call


def assert_equal(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "moe_kernels":
            self.calls.append((operation, arguments))
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_opcheck(target, format):
    case = target.case(format)
    with Recorder() as recorder:
        functions(case)(*case.inputs(9), target.tensor(range(1, 9)))
    assert len({operation for operation, _ in recorder.calls}) == 3
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    for operation, arguments in recorder.calls:
        # The check of the schema compares inputs with allclose, which has no fp8.
        has_fp8 = any(getattr(argument, "dtype", None) == torch.float8_e4m3fn for argument in arguments)
        torch.library.opcheck(operation, arguments, test_utils=checks[has_fp8:])


@SOME_FORMATS
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_full_graph_serves_every_token_count(target, format):
    case, offs = target.case(format), target.tensor([0, 1, 1, 2, 3, 3, 4, 60])
    for eager, extra in ((Everything(case.layer), ()), (functions(case), (offs,))):
        compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)
        for tokens in (5, 2, 8, 70, 128):
            inputs = (*case.inputs(tokens), *extra)
            assert_equal(compiled(*inputs), eager(*inputs))


def test_every_option_survives_tracing():
    routing = Routing(
        3, scoring="sigmoid", groups=4, top_groups=2, scale=2.5, bias=TORCH.randn(8), weight_input=True
    )
    options = {"routing": routing, "activation": Activation("swiglu_oai", limit=1.0), "batch_invariant": True}
    shared = torch.nn.Linear(128, 128, dtype=torch.bfloat16)
    case = TORCH.case(
        "fp8-block", router=TORCH.randn(8, 128), shared_expert=shared, bias=True, interleaved=True, **options
    )
    x, expert_map = case.inputs(6)[0].view(2, 3, 128), torch.arange(8).flip(0)
    with torch.no_grad():
        compiled = torch.compile(case.layer, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, expert_map=expert_map), case.layer(x, expert_map=expert_map))


def test_weights_may_be_wrapped_inside_the_graph():
    case = TORCH.case()

    def call(x, logits, w13, w2):
        y = fused_moe(x, logits, ExpertWeights.dense(w13), ExpertWeights.dense(w2), TOP_2)
        return y, grouped_mm(y.expand(8, -1, -1), w2.mT, bias=w2[:, 0], activation="gelu")

    inputs = *case.inputs(4), case.w13.data, case.w2.data
    assert_equal(torch.compile(call, backend="aot_eager", fullgraph=True)(*inputs), call(*inputs))


def test_a_compiled_layer_follows_a_reload_and_a_cast():
    case, other = TORCH.case(), TORCH.case(seed=1)
    compiled, (x, logits) = torch.compile(case.layer, backend="aot_eager", fullgraph=True), case.inputs(4)
    compiled(x, logits)
    case.layer.load_state_dict(other.layer.state_dict())
    assert torch.equal(compiled(x, logits), other.layer(x, logits))
    case.layer.half()
    assert torch.equal(compiled(x.half(), logits), other.layer.half()(x.half(), logits))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wanted", ["x", "logits", "weights", "b", "bias"])
def test_a_backward_pass_raises(wanted, compiled):
    case = TORCH.case()
    x, logits = case.inputs(8)
    weights, ids = TOP_2(logits)
    b, bias = case.w2.data.clone(), torch.zeros(8, 128)
    {"x": x, "logits": logits, "weights": weights, "b": b, "bias": bias}[wanted].requires_grad_()

    def call():
        products = grouped_mm(x.detach()[:, None], b, bias=bias)[:, 0]
        return case.layer(x, logits) + case.layer.experts(x.detach(), weights, ids) + products

    y = (torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call)()
    with pytest.raises(NotImplementedError, match="inference only"):
        y.sum().backward()


def export(case, **options):
    shapes = ({0: TOKENS}, {0: TOKENS})
    return torch.export.export(Everything(case.layer), case.inputs(5), dynamic_shapes=shapes, **options)


@SOME_FORMATS
@pytest.mark.parametrize("strict", [False, True])
def test_export(target, format, strict):
    case, file = target.case(format), io.BytesIO()
    torch.export.save(export(case, strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for tokens in (1, 70):
        assert_equal(loaded(*case.inputs(tokens)), Everything(case.layer)(*case.inputs(tokens)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_inductor_with_cuda_graphs(target, format):
    case = target.case(format)
    eager = Everything(case.layer)
    compiled = torch.compile(eager, mode="reduce-overhead", fullgraph=True, dynamic=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        for seed, tokens in enumerate((4, 4, 4, 70, 70, 70, 4)):
            torch.compiler.cudagraph_mark_step_begin()
            assert_equal(compiled(*case.inputs(tokens, seed)), eager(*case.inputs(tokens, seed)))
    assert target.device == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.slow
def test_an_aot_inductor_package(target, tmp_path):
    case = target.case("nvfp4")
    path = torch._inductor.aoti_compile_and_package(export(case), package_path=str(tmp_path / "moe.pt2"))
    loaded = torch._inductor.aoti_load_package(path)
    for tokens in (2, 70):
        assert_equal(loaded(*case.inputs(tokens)), Everything(case.layer)(*case.inputs(tokens)))
