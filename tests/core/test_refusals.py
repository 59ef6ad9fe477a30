"""Bad input raises before any kernel runs, and names the argument, what was expected and what came."""

import math

import oracle
import pytest
import torch
from targets import TOP_2, TORCH

from moe_kernels import Activation, ExpertWeights, FusedMoE, Routing, fused_experts, fused_moe

W13, W2 = oracle.random_experts("dense", 8, 16, 8)
X, LOGITS = oracle.randn(4, 16, dtype=torch.bfloat16), oracle.randn(4, 8)
WEIGHTS, IDS = TOP_2(LOGITS)
SCRATCH = torch.empty(5 << 20, dtype=torch.uint8)


def zeros(*shape):
    return ExpertWeights.dense(torch.zeros((), dtype=torch.bfloat16).expand(shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.half()}, "x: expected dtype .*bfloat16, as w13 has, got .*float16"),
        ({"x": X.int()}, "x: expected dtype .*got .*int32"),
        ({"x": X[:, :8]}, r"x: expected shape \[4, 16\], got \[4, 8\]"),
        ({"x": X[0, 0]}, r"x: expected shape \[16\], got \[\]"),
        ({"x": X.tolist()}, "x: expected Tensor, got list"),
        ({"x": X.to("meta")}, "x: expected a tensor on cpu.*got one on meta"),
        ({"router_logits": LOGITS[:3]}, r"router_logits: expected shape \[4, 8\], got \[3, 8\]"),
        ({"router_logits": LOGITS[:, :7]}, "router_logits: expected 8 experts, or an expert_map, got 7"),
        ({"router_logits": LOGITS.double()}, "router_logits: expected dtype .*got float64"),
        ({"router_logits": LOGITS[0, 0]}, "router_logits: expected at least one dimension"),
        ({"router_logits": None}, "router_logits: expected .*got None"),
        ({"expert_map": torch.arange(7)}, r"expert_map: expected shape \[8\], got \[7\]"),
        (
            {"expert_map": torch.arange(8, device="meta")},
            "expert_map: expected a tensor on cpu, got one on meta",
        ),
        ({"out": X.float()}, "out: expected dtype bfloat16, got float32"),
        ({"out": X[:3]}, r"out: expected shape \[4, 16\], got \[3, 16\]"),
        ({"workspace": SCRATCH[:99]}, r"workspace: expected \d+ contiguous bytes aligned to 16, got 99"),
        ({"workspace": SCRATCH[1:]}, "workspace: expected .*aligned to 16, got .* that are not"),
        (
            {"workspace": SCRATCH, "out": SCRATCH[:128].view(torch.bfloat16).view(4, 16)},
            "workspace: expected memory of its own",
        ),
    ],
)
def test_calls(changes, message):
    layer, arguments = FusedMoE(W13, W2, TOP_2), {"x": X, "router_logits": LOGITS} | changes
    for call in (layer, lambda **arguments: fused_moe(w13=W13, w2=W2, routing=TOP_2, **arguments)):
        with pytest.raises((ValueError, TypeError), match=message):
            call(**arguments)
    oracle.assert_close(layer(X, LOGITS), oracle.moe(X, LOGITS, W13, W2, TOP_2))


@pytest.mark.parametrize(
    ("weights", "ids", "message"),
    [
        (IDS, WEIGHTS, "weights: expected dtype .*got int32"),
        (WEIGHTS, WEIGHTS, "ids: expected dtype int32 or int64, got float32"),
        (WEIGHTS[:, :1], IDS, r"weights: expected shape \[4, 2\], got \[4, 1\]"),
        (None, IDS, "weights: expected a tensor, got NoneType"),
        (torch.ones(4, 33), torch.ones(4, 33, dtype=torch.int32), "top_k: .*the limit of 32, got 33"),
    ],
)
def test_routing_from_the_caller(weights, ids, message):
    for call in (FusedMoE(W13, W2, TOP_2).experts, lambda x, *routed: fused_experts(x, W13, W2, *routed)):
        with pytest.raises((ValueError, TypeError), match=message):
            call(X, weights, ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w13": W13.data}, "w13: expected ExpertWeights, got Tensor"),
        ({"w13": W2, "w2": W13}, r"w13: expected shape \[8, 32, 16\] .*got \[8, 16, 8\]"),
        ({"w2": W2.map(lambda t: t.to("meta"))}, "w2: expected weights on cpu, as w13 is, got them on meta"),
        ({"w2": ExpertWeights.dense(W2.data, interleaved=True)}, "interleaved: only a gated w13"),
        ({"routing": 2}, "routing: expected Routing, got int"),
        ({"activation": "silu"}, "activation: expected Activation, got str"),
        ({"activation": Activation("relu", gated=False)}, "w13: .*an ungated activation"),
        ({"activation_precision": "int4"}, "activation_precision: expected one of .*got 'int4'"),
        ({"backend": "cublas"}, "backend: expected one of .*got 'cublas'"),
        ({"router": torch.ones(16, 8)}, r"router: expected shape \[experts, 16\], got \[16, 8\]"),
        ({"shared_expert": W2}, "shared_expert: expected a module, got ExpertWeights"),
        ({"w13": zeros(2049, 16, 16), "w2": zeros(2049, 16, 8)}, "experts: .*the limit of 2048, got 2049"),
        ({"w13": zeros(8, 16, 2**27), "w2": zeros(8, 2**27, 8)}, "w2: .*the limit of 2147483648 bytes"),
    ],
)
def test_layers(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FusedMoE(**{"w13": W13, "w2": W2, "routing": TOP_2} | changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Routing(33), "top_k: .*the limit of 32, got 33"),
        (lambda: Routing(2, scoring="tanh"), "scoring: expected one of .*got 'tanh'"),
        (lambda: Routing(2, groups=2, top_groups=3), "top_groups: .*limit of 2, got 3"),
        (lambda: Routing(2, scale=math.nan), "scale: expected a finite number, got nan"),
        (lambda: Routing(2, groups=3)(LOGITS), "groups: expected a divisor of the 8 experts, got 3"),
        (lambda: Routing(3, groups=4)(LOGITS), "top_k: expected at most the 2 eligible experts, got 3"),
        (lambda: Routing(2, bias=torch.ones(7))(LOGITS), r"bias: expected shape \[8\], got \[7\]"),
        (lambda: Activation("silu(x)"), "activation: expected one of"),
        (lambda: Activation("silu", alpha=2), "alpha: silu takes none, got 2"),
        (lambda: Activation("silu", limit=0), "limit: expected a positive number, got 0"),
        (lambda: Activation("situ"), "gate_cap: situ needs one, got None"),
        (lambda: Activation("situ", gate_cap=4, up_cap=0), "up_cap: expected a number from .* got 0"),
        (lambda: Activation("situ", gate_cap=math.inf), "gate_cap: expected a number from .* got inf"),
        (lambda: Activation("silu", up_cap=25), "up_cap: silu takes none, got 25"),
        (lambda: Activation("swiglu_step", gated=False), "gated: swiglu_step needs a gate"),
        (lambda: Activation("swiglu_oai", alpha=math.inf), "alpha: expected a finite number, got inf"),
    ],
)
def test_descriptions(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_short_bias_is_refused_after_a_good_one_was_served():
    fused_moe(X, LOGITS, W13, W2, Routing(2, bias=torch.ones(8)))
    with pytest.raises(ValueError, match=r"bias: expected shape \[8\], got \[7\]"):
        fused_moe(X, LOGITS, W13, W2, Routing(2, bias=torch.ones(7)))


def test_tensors_left_on_the_cpu(gpu_target):
    case = gpu_target.case()
    (x, logits), (cpu_x, cpu_logits) = case.inputs(4), TORCH.case().inputs(4)
    for name, arguments in (("x", (cpu_x, logits)), ("router_logits", (x, cpu_logits))):
        with pytest.raises(ValueError, match=f"{name}: expected a tensor on cuda:0, got one on cpu"):
            case.layer(*arguments)
    case.check(x, logits)
