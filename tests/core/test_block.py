"""Hidden states in, hidden states out: the router's GEMM and the shared expert."""

import copy
import pickle
from dataclasses import dataclass

import oracle
import pytest
import torch
from targets import TOP_2, TORCH, Case, assert_steady, capture, exhaustive
from torch import nn

from moe_kernels import Activation, ExpertLoRA, ExpertNorm, FusedMoE, Routing, SharedExpert, workspace_bytes
from moe_kernels.runtime import ops
from moe_kernels.runtime.routers import Router
from moe_kernels.spec.linear import Linear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPE = 8, 256, 128


@dataclass
class Block:
    """A case with a shared expert, beside that one's weights in the checkpoint layout."""

    case: Case
    shared: tuple
    gate: torch.Tensor | None
    allowed: float

    @property
    def layer(self):
        return self.case.layer

    def expected_shared(self, x):
        shared = self.layer.shared_expert
        weight = torch.full((len(x), 1), shared.routing.scale, dtype=torch.float64, device=x.device)
        if self.gate is not None:
            weight *= (x.double() @ self.gate.double()).sigmoid()[:, None]
        ids = torch.zeros_like(weight, dtype=torch.long)
        return oracle.experts(x, *self.shared, weight, ids, shared.activation, norm=shared.expert_norm)

    def check(self, *counts):
        """Few tokens are pooled, since the rounding error of one varies too much."""
        for tokens in counts:
            calls = [self.case.inputs(tokens, seed) for seed in range(-(-12 // tokens))]
            got = torch.cat([self.run(*call) for call in calls])
            x, logits = map(torch.cat, zip(*calls, strict=True))
            oracle.assert_close(got, self.case.expected(x, logits) + self.expected_shared(x), self.allowed)

    def run(self, x, logits, **options):
        """Output and scratch start as NaN."""
        size = workspace_bytes(self.case.w13, self.case.w2, len(x), self.layer.routing.top_k + 8)
        scratch = torch.full((size,), 255, dtype=torch.uint8, device=x.device)
        return self.layer(x, logits, out=torch.full_like(x, torch.nan), workspace=scratch, **options)


def block(target, format="dense", own=None, width=None, *, gate=BF16, shape=SHAPE, shared=None, **options):
    """`own` and `width` are the shared expert's, and `shared` its options."""
    shared, dtype = dict(shared or {}), options.get("dtype", BF16)
    activation = shared.get("activation") or options.get("activation", oracle.SILU)
    made = {"gated": activation.gated, "dtype": dtype, "bias": options.get("bias", False), "seed": 50}
    weights = oracle.random_experts(
        own or format, 1, shape[1], width or shape[2], device=target.device, **made
    )
    gate = gate and target.randn(shape[1], seed=7).mul_(shape[1] ** -0.5).to(gate)
    case = target.case(format, shape, shared_expert=SharedExpert(*weights, gate, **shared), **options)
    precision = shared.get("activation_precision") or options.get("activation_precision")
    return Block(case, weights, gate, max(case.allowed, oracle.tolerance(own or format, precision)))


def is_fused(layer):
    return "apart" not in layer.explain()


def counts(target):
    return (1, 9) if target.interpreted else (1, 2, 3, 4, 5, 17, 130, 700)


@pytest.mark.parametrize(
    ("format", "own", "width", "options"),
    [
        ("dense", None, None, {}),
        ("dense", None, 384, {"gate": None, "bias": True}),
        ("dense", "fp8-channel", 80, {"gate": FP32, "dtype": FP16}),
        ("fp8-block", None, None, {"gate": None}),
        ("fp8-block", None, 256, {}),
        ("fp8-block", "dense", None, {}),
        ("nvfp4", None, None, {}),
        ("int4-g32", "dense", 256, {}),
        ("mxfp4", "fp8-block", None, {"activation_precision": "fp8"}),
        ("dense", "nvfp4", 192, {"shared": {"activation": Activation("relu2", gated=False), "scale": 0.5}}),
        (
            "dense",
            None,
            None,
            {"routing": Routing(1, scoring="sigmoid", renormalize=False, weight_input=True)},
        ),
        exhaustive("int8-channel", None, None, {"activation_precision": "int8"}),
        exhaustive("mxfp8", "int8-channel", 64, {}),
        exhaustive("fp8-tensor", "mxfp4", 256, {"activation": Activation("gelu")}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_shared_expert_of_any_width_and_format(target, format, own, width, options):
    built = block(target, format, own, width, **options)
    built.check(*counts(target))
    assert is_fused(built.layer) == (target.backend == "cutlass")


@pytest.mark.parametrize("own", ["fp8-block", "dense"])
def test_a_down_that_combines_adds_it_too(gpu_target, own, combining):
    built = block(gpu_target, "fp8-block", own, shape=(64, 2048, 256), routing=Routing(8))
    built.check(4, 100, 600, 3000)
    assert not gpu_target.has_hoppers_kernels or "combines=True" in built.layer.explain(tokens=600)


def test_with_an_expert_map_it_is_added_whole(target):
    built = block(target)
    expert_map = target.tensor([*range(8), *[-1] * 56], torch.int32)
    for tokens in (1, 7, 40):
        x, logits = built.case.inputs(tokens)[0], target.randn(tokens, 64)
        weights, ids = oracle.route(TOP_2, logits)
        expected = built.case.expected(x, weights, ids) + built.expected_shared(x)
        oracle.assert_close(built.run(x, logits, expert_map=expert_map), expected)


def test_norms_leave_it_apart(target):
    for built in (
        block(target, expert_norm=ExpertNorm()),
        block(target, shared={"expert_norm": ExpertNorm()}),
    ):
        built.check(3, 20)


def test_in_place_and_in_a_workspace_that_has_no_room_for_it(target):
    built = block(target)
    for tokens in (2, 40):
        x, logits = built.case.inputs(tokens)
        size = workspace_bytes(built.case.w13, built.case.w2, tokens, 2)
        expected, scratch = built.run(x, logits), x.new_empty(size, dtype=torch.uint8)
        assert built.layer(x, logits, out=x, workspace=scratch) is x and x.equal(expected)


def test_called_alone_it_is_a_module(target):
    built = block(target)
    x = built.case.inputs(5)[0]
    oracle.assert_close(built.layer.shared_expert(x), built.expected_shared(x))


def router_inputs(target, experts, hidden, tokens, dtype, weight_dtype):
    weight = target.randn(experts, hidden, seed=1).mul_(hidden**-0.5).to(weight_dtype)
    return (
        target.randn(tokens, hidden, dtype=dtype),
        weight,
        target.randn(experts, seed=2, dtype=weight_dtype),
    )


@pytest.mark.parametrize(
    ("experts", "hidden", "dtype", "weight_dtype"),
    [
        (8, 256, BF16, BF16),
        (256, 7168, BF16, BF16),
        (60, 2888, FP16, FP16),
        (1, 136, BF16, BF16),
        (384, 1024, BF16, FP32),
        (33, 520, FP16, FP32),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_logits_are_float32_sums_rounded_once(target, experts, hidden, dtype, weight_dtype, batch_invariant):
    most = 4100 if target.device == "cuda" else 33
    x, weight, bias = router_inputs(target, experts, hidden, most, dtype, weight_dtype)
    exact = x.double() @ weight.double().T + bias.double()

    def logits(tokens, result):
        return ops.router_logits(x[:tokens], Linear(weight, bias, result), target.backend, batch_invariant)

    noise = hidden**0.5 * torch.finfo(FP32).eps * exact.abs().max().item()  # of so many roundings
    everything = logits(most, FP32)
    for tokens in (n for n in (0, 1, 3, 8, 9, 33, 100, 300, 1000, 2100, 4100) if n <= most):
        sums = logits(tokens, FP32)
        torch.testing.assert_close(sums.double(), exact[:tokens], atol=noise, rtol=0)
        assert not batch_invariant or sums.equal(everything[:tokens])
        rounded = logits(tokens, weight_dtype)
        torch.testing.assert_close(
            rounded.double(), exact[:tokens], atol=noise, rtol=torch.finfo(dtype).eps / 2
        )


def test_a_token_that_is_not_finite_spoils_no_other_logits(target):
    x, weight, _ = router_inputs(target, 8, 256, 20, BF16, BF16)
    router = Linear(weight, None, BF16)
    clean = ops.router_logits(x, router, target.backend, True)
    x[::2] = torch.nan
    assert ops.router_logits(x, router, target.backend, True)[1::2].equal(clean[1::2])


def decided(x, weight, bias=0):
    """Tokens whose two best experts no rounding of the logits changes, and their logits."""
    logits = x.double() @ weight.double().T + bias
    best = logits.topk(3).values
    clear = best[:, 1] - best[:, 2] > 0.05
    return x[clear], logits[clear]


@pytest.mark.parametrize("kind", ["matrix", "float32", "linear", "loaded"])
def test_a_whole_block(target, kind):
    x, weight, bias = router_inputs(target, *SHAPE[:2], 40, BF16, FP32 if kind == "float32" else BF16)
    router = {"loaded": Router(weight, bias, float32=True), "linear": nn.Linear(1, 1)}.get(kind, weight)
    if kind == "linear":
        router.weight, router.bias = nn.Parameter(weight), nn.Parameter(bias)
    built = block(target, router=router)
    x, logits = decided(x, weight, 0 if router is weight else bias)
    with torch.no_grad():
        for rows in (slice(3), slice(None)):
            expected = built.case.expected(x[rows], logits[rows]) + built.expected_shared(x[rows])
            oracle.assert_close(built.layer(x[rows][None])[0], expected)
    assert f"router: on {'torch' if target.backend == 'triton' else target.backend}" in built.layer.explain()


@pytest.mark.parametrize("width", [128, 256])
def test_batch_invariance_needs_no_padding(target, width, monkeypatch):
    x, weight, _ = router_inputs(target, *SHAPE[:2], 40 if target.interpreted else 600, BF16, BF16)
    layer = block(target, width=width, router=weight, batch_invariant=True).layer
    monkeypatch.setattr("moe_kernels.layer.at_fixed_height", None)
    whole = layer(x)
    for rows in (slice(1), slice(3, 7), slice(5, 38)):
        assert layer(x[rows]).equal(whole[rows])


@pytest.mark.parametrize("width", [128, 256])
def test_a_graph_follows_its_inputs_and_new_weights(gpu_target, width):
    _, weight, _ = router_inputs(gpu_target, *SHAPE[:2], 1, BF16, BF16)
    layer = block(gpu_target, width=width, router=weight).layer
    for tokens in (2, 50):
        x = gpu_target.randn(tokens, SHAPE[1], dtype=BF16)
        graph, out = capture(lambda x=x: layer(layer(layer(x))))
        for seed in range(20):
            x.copy_(gpu_target.randn(*x.shape, seed=seed))
            layer.load_state_dict({name: tensor.roll(1, -1) for name, tensor in layer.state_dict().items()})
            graph.replay()
            expected = x
            for _ in range(3):
                expected = layer(expected)
                torch.cuda.synchronize()
            assert out.equal(expected)


def whole_block(target=TORCH, **options):
    x, weight, _ = router_inputs(target, *SHAPE[:2], 6, BF16, BF16)
    return x, block(target, router=weight, **options).layer


@pytest.mark.parametrize("own", ["dense", "fp8-block"])
def test_compiled_and_exported_it_gives_the_same_bits(own):
    shared = {"activation": Activation("swiglu_oai", limit=2.0), "scale": 0.5}
    x, layer = whole_block(own=own, shared=shared, bias=True)
    expected, program = layer(x), torch.export.export(layer, (x,))
    called = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert called == ["moe_kernels.router_logits.default", "moe_kernels.fused_block.default"]
    assert program.module()(x).equal(expected)
    assert torch.compile(layer, backend="aot_eager", fullgraph=True)(x).equal(expected)


@pytest.mark.parametrize("trained", ["x", "router", "gate", "adapter"])
def test_a_backward_pass_is_refused(trained):
    (x, layer), (experts, hidden, width) = whole_block(), SHAPE
    a, b = x.new_ones(1, experts, 8, width), x.new_ones(1, 1, hidden, 8)
    gate = layer.shared_expert.router.weight
    {"x": x, "router": layer.router.weight, "gate": gate, "adapter": b}[trained].requires_grad_()
    with pytest.raises(NotImplementedError, match="inference only"):
        layer(x, lora=ExpertLoRA(a2=a, b2=b), lora_ids=torch.zeros(len(x)).int()).sum().backward()


def test_a_router_without_values_is_refused():
    x, layer = whole_block()
    layer.router.to("meta")
    with pytest.raises(ValueError, match="meta"):
        layer(x)


def test_a_sparse_router_is_called():
    x, layer = whole_block()
    weight, layer.router = layer.router.weight.float(), nn.Linear(1, 1, bias=False)
    layer.router.weight = nn.Parameter(weight.to_sparse(), requires_grad=False)
    x = x.float()
    assert layer.float()(x).equal(layer(x, layer.router(x)))


def test_a_hook_on_all_modules_sees_the_router_and_the_shared_expert():
    (x, layer), seen = whole_block(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(x)
    assert layer.router in seen and layer.shared_expert in seen


def test_its_state_has_the_keys_of_a_layer_of_one():
    x, layer = whole_block(own="nvfp4")
    own = [
        f"shared_expert.{side}_{name}" for side in ("w13", "w2") for name in ("data", "scale", "global_scale")
    ]
    assert {*layer.state_dict()} == {
        "w13_data",
        "w2_data",
        "router.weight",
        "shared_expert.router.weight",
        *own,
    }
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin.shared_expert) is SharedExpert and twin(x).equal(layer(x))


@pytest.mark.parametrize("name", ["router", "shared_expert", "shared_expert.router"])
def test_a_module_with_hooks_is_called(name):
    (x, layer), seen = whole_block(), []
    expected = layer(x)
    layer.get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    oracle.assert_close(layer(x), expected.double())
    assert seen == [name]


def test_it_takes_the_options_of_each_layer_that_it_joins():
    shared = SharedExpert(*oracle.random_experts("dense", 1))
    weights, gelu = oracle.random_experts("dense"), Activation("gelu")
    first = FusedMoE(*weights, TOP_2, shared_expert=shared, activation=gelu, batch_invariant=True)
    second = FusedMoE(*weights, TOP_2, shared_expert=shared)
    assert first.shared_expert is shared and (shared.activation, shared.batch_invariant) == (gelu, True)
    assert second.shared_expert.activation == oracle.SILU and not second.shared_expert.batch_invariant
    assert second.shared_expert.w2.data is shared.w2.data


def test_what_does_not_fit_is_named():
    weights, x = oracle.random_experts("dense"), torch.zeros(1, 128, dtype=BF16)
    with pytest.raises(ValueError, match="w2: expected a stack of one"):
        SharedExpert(*weights)
    with pytest.raises(ValueError, match=r"gate: expected shape \[128\]"):
        SharedExpert(*oracle.random_experts("dense", 1), torch.zeros(64))
    for shared, message in (
        (oracle.random_experts("dense", 1, 64), r"w2: expected shape \[1, 128, I\]"),
        (oracle.random_experts("dense", 1, gated=False), "w13: expected shape"),
        (oracle.random_experts("dense", 1, dtype=FP16), "x: expected dtype"),
    ):
        with pytest.raises(ValueError, match=f"shared_expert: {message}"):
            FusedMoE(*weights, TOP_2, shared_expert=SharedExpert(*shared))(x, x[:, :8])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 40, 600])
def test_soak_with_adapters(gpu_target, tokens, request):
    """Up to nine launches overlap here."""
    if tokens == 600:
        request.getfixturevalue("combining")
    shape = experts, hidden, width = 64, 2048, 256
    _, weight, _ = router_inputs(gpu_target, experts, hidden, 1, BF16, BF16)
    layer = block(gpu_target, "fp8-block", "dense", shape=shape, routing=Routing(8), router=weight).layer
    factors = (2, 16, hidden), (2, width, 16), (16, width), (hidden, 16)
    lora = ExpertLoRA(
        *(gpu_target.randn(4, experts, *sizes, dtype=BF16) / sizes[-1] ** 0.5 for sizes in factors)
    )
    inputs = gpu_target.randn(8, tokens, hidden, dtype=BF16)
    choices = (gpu_target.randn(8, tokens) * 3).int()
    choices[::4] = -1
    want = [layer(x, lora=lora, lora_ids=ids) for x, ids in zip(inputs, choices, strict=True)]
    x, ids = inputs[0].clone(), choices[0].clone()
    graph, y = capture(lambda: layer(x, lora=lora, lora_ids=ids))

    def turn_to(which):
        x.copy_(inputs[which]), ids.copy_(choices[which])

    assert_steady(graph, y, want, turn_to, 4000)


def test_a_linear_router_of_another_dtype_is_refused_by_name():
    case = TORCH.case(router=nn.Linear(128, 8))
    x, _ = case.inputs(3)
    with pytest.raises(ValueError, match=r"router\.weight: expected dtype bfloat16, got float32"):
        case.layer(x)
    with torch.autocast("cpu"), torch.no_grad():
        assert case.layer(x).shape == x.shape
