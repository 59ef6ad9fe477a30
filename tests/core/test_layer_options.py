"""Every option of the layer against float64, on every back end."""

import oracle
import pytest
import torch
from targets import TOP_2, every_format, exhaustive, formats

from moe_kernels import Activation, ExpertWeights, Routing, fused_experts, fused_moe
from moe_kernels.runtime import runner
from moe_kernels.spec.tokens import Scored

# Which activation each format is built with. The other pairs are exhaustive.
ACTIVATIONS = {
    "dense": Activation("gelu"),
    "fp8-tensor": Activation("relu"),
    "fp8-channel": Activation("gelu_tanh"),
    "fp8-block": Activation("silu", limit=1.5),
    "nvfp4": Activation("relu2", gated=False),
    "mxfp4": Activation("swiglu_oai", alpha=1.5, limit=2.0),
    "int4-g32": Activation("swiglu_step", limit=0.7),
    "mxfp8": Activation("situ", gate_cap=0.8, up_cap=1.3),
    "int8-channel": Activation("situ", gate_cap=0.5),
}


@every_format
@pytest.mark.parametrize("tokens", [1, 4, 19, 300])
def test_forward(target, format, tokens):
    case = target.case(format)
    x, logits = case.inputs(tokens)
    y = case.check(x, logits)
    assert case.layer.backend == target.backend and y.dtype == x.dtype
    assert torch.equal(case.layer(x, logits), y)


@pytest.mark.parametrize(
    ("format", "activation"),
    [
        pytest.param(format, activation, marks=[] if format == built else pytest.mark.exhaustive)
        for format in oracle.FORMATS
        for built, activation in ACTIVATIONS.items()
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_fp16_with_biases_and_each_activation(target, format, activation):
    interleaved = activation.name == "swiglu_oai"
    case = target.case(format, activation=activation, dtype=torch.float16, bias=True, interleaved=interleaved)
    for tokens in (2, 70):
        case.check(*case.inputs(tokens))


@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": False, "scale": 1.5},
        {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "bias": True},
        {"groups": 2, "top_groups": 1},
        exhaustive({"scoring": "sigmoid", "renormalize": False}),
        exhaustive({"bias": True}),
    ],
    ids=lambda options: "-".join(options),
)
def test_routing(target, options):
    bias = 0.2 * target.randn(24, seed=5) if options.get("bias") else None
    case = target.case(shape=(24, 64, 32), routing=Routing(3, **options | {"bias": bias}))
    for tokens in (3, 70):
        x, logits = case.inputs(tokens)
        case.check(x, logits)
    (weights, ids), (want_weights, want_ids) = (
        case.layer.routing(logits),
        oracle.route(case.layer.routing, logits),
    )
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert torch.equal(ids.long(), want_ids) and oracle.error(weights, want_weights) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_logits_and_routing_weights(target, dtype):
    case = target.case()
    for tokens in (3, 70):
        x, logits = case.inputs(tokens)
        case.check(x, logits.to(dtype))
        weights, ids = TOP_2(logits)
        case.check(x, weights.to(dtype), ids.long())


@formats("dense", "fp8-block")
def test_weights_on_the_input(target, format):
    routing = Routing(2, scoring="sigmoid", renormalize=False, weight_input=True)
    case = target.case(format, routing=routing, bias=True)
    for tokens in (3, 70):
        x, logits = case.inputs(tokens)
        case.check(x, logits)
        case.check(x, *routing(logits))


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", exhaustive("fp8-tensor")])
def test_fp8_weights_with_16_bit_activations(target, format):
    case = target.case(format, activation_precision="16bit")
    assert case.allowed == 0.01
    for tokens in (3, 70):
        case.check(*case.inputs(tokens))


@pytest.mark.parametrize("block", [(32, 32), (64, 64), exhaustive((1, 128))], ids=str)
def test_finer_fp8_blocks_with_e8m0_scales(target, block):
    def refined(weights):
        experts, n, k = weights.shape
        steps = target.randn(experts, n // block[0], k // block[1]).round().clamp(-1, 1)
        return ExpertWeights.fp8(weights.data, (117 + steps).to(torch.uint8), block=block)

    case = target.case_of(*map(refined, oracle.random_experts("fp8-block", device=target.device)))
    for tokens in (3, 70):
        case.check(*case.inputs(tokens))


def test_weights_stored_transposed(target):
    pair = oracle.random_experts("dense", device=target.device)
    case = target.case_of(*(ExpertWeights.dense(w.data.mT.contiguous().mT) for w in pair))
    for tokens in (3, 70):
        case.check(*case.inputs(tokens))


def test_float32_and_mixed_formats(target):
    case = target.case(dtype=torch.float32, backend=target.or_fallback)
    case.check(*case.inputs(5))
    w13, w2 = (oracle.random_experts(f, device=target.device)[i] for i, f in enumerate(["nvfp4", "dense"]))
    case = target.case_of(w13, w2, backend=target.or_fallback)
    case.check(*case.inputs(5))


@every_format
def test_functions_equal_the_module(target, format):
    case = target.case(format)
    layer, (x, logits) = case.layer, case.inputs(5)
    weights, ids = TOP_2(logits)
    y = fused_moe(x, logits, layer.w13, layer.w2, TOP_2, backend=target.backend)
    assert torch.equal(y, layer(x, logits))
    y = fused_experts(x, layer.w13, layer.w2, weights, ids, backend=target.backend)
    assert torch.equal(y, case.check(x, weights, ids))


@formats("nvfp4")
def test_functions_take_unprepared_weights(target, format):
    case = target.case(format)
    x, logits = case.inputs(5)
    y = fused_moe(x, logits, case.w13, case.w2, TOP_2, backend=target.or_fallback)
    oracle.assert_close(y, case.expected(x, logits), case.allowed)


def test_leading_dimensions(target):
    case = target.case()
    layer, (x, logits) = case.layer, case.inputs(6)
    y = layer(x, logits)
    assert torch.equal(layer(x.view(2, 3, -1), logits.view(2, 3, -1)), y.view(2, 3, -1))
    assert torch.equal(layer(x.view(2, 3, -1), logits), y.view(2, 3, -1))
    assert torch.equal(layer(x[0], logits[0]), layer(x[:1], logits[:1])[0])


@formats("dense", "fp8-block", "nvfp4")
@pytest.mark.parametrize("tokens", [3, 70])
def test_out_may_be_x_overlap_it_or_be_strided(target, format, tokens):
    case = target.case(format)
    layer, (x, logits) = case.layer, case.inputs(tokens)
    y = layer(x, logits)
    same, shifted, wide = x.clone(), torch.cat([x, x[:1]]), torch.cat([x, x], 1)
    for source, out in ((same, same), (shifted[:-1], shifted[1:]), (x, wide[:, :128])):
        assert layer(source, logits, out=out) is out and torch.equal(out, y)
    assert torch.equal(wide[:, 128:], x)


def test_router_and_shared_expert(target):
    router = target.randn(8, 128, seed=7) / 11
    shared = torch.nn.Linear(128, 128, device=target.device, dtype=torch.bfloat16).requires_grad_(False)
    case = target.case(router=router, shared_expert=shared)
    x, other_logits = case.inputs(5)
    oracle.assert_close(case.layer(x), case.expected(x, x.double() @ router.double().T) + shared(x))
    oracle.assert_close(case.layer(x, other_logits), case.expected(x, other_logits) + shared(x))
    want = case.layer(x)
    assert torch.equal(case.layer(x, out=x), want)


@pytest.mark.parametrize("most", [8, 21])
def test_large_batches_run_in_aligned_chunks(target, most):
    case = target.case()
    layer, (x, logits) = case.layer, case.inputs(45)
    problem = runner.layer_problem(x.dtype, layer.w13, layer.w2, 2, TOP_2.spec(8), layer._options)
    weights = layer.w13, layer.w2
    y = runner.Runner(problem, most, target.backend, weights).run(Scored(x, None, logits), weights)
    oracle.assert_close(y, case.expected(x, logits))

    narrow = torch.zeros(45, 3, dtype=torch.bfloat16)
    parts = [part for part, _ in Scored(narrow, None, narrow).chunks(narrow, most)]
    assert sum(len(part.x) for part in parts) == 45
    assert all(0 < len(part.x) <= most and part.x.data_ptr() % 16 == 0 for part in parts)
