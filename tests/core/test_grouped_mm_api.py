import itertools

import oracle
import pytest
import torch
from targets import capture, every_format, exhaustive

from moe_kernels import Activation, ExpertWeights, expert_plan, grouped_mm

ENDS = [0, 1, 128, 128, 257]  # groups of 0, 1, 127, 0 and 129 rows, then 3 rows in none


def operands(target, format="dense", n=144, k=160, dtype=torch.bfloat16, **options):
    weights = oracle.random_weights(format, len(ENDS), n, k, dtype=dtype, device=target.device, **options)
    return target.randn(260, k, dtype=dtype, seed=50), weights, target.tensor(ENDS, torch.int32)


@every_format
def test_expert_weights(target, format):
    a, weights, offs = operands(target, format)
    y = grouped_mm(a, weights.prepare(backend=target.backend), offs, backend=target.backend)
    oracle.assert_close(y, oracle.grouped_mm(a, weights, ENDS))
    assert y.dtype == a.dtype and not y[257:].any()


@pytest.mark.parametrize("order", ["k-major", "n-major"])
def test_a_tensor_in_either_memory_order(target, order):
    a, weights, offs = operands(target)
    b = weights.data.mT if order == "k-major" else weights.data.mT.contiguous()
    oracle.assert_close(grouped_mm(a, b, offs, backend=target.backend), oracle.grouped_mm(a, weights, ENDS))
    batched = grouped_mm(a.view(5, 52, -1), b, backend=target.backend)
    oracle.assert_close(batched, a.view(5, 52, -1).double() @ b.double())


def test_it_agrees_with_pytorch():
    a, b = oracle.randn(64, 32, dtype=torch.bfloat16), oracle.randn(3, 32, 16, dtype=torch.bfloat16, seed=1)
    offs = torch.tensor([16, 16, 64], dtype=torch.int32)
    oracle.assert_close(grouped_mm(a, b, offs), torch.nn.functional.grouped_mm(a, b, offs=offs).double())


@pytest.mark.parametrize(
    "activation",
    [
        "gelu",
        Activation("silu"),
        *map(
            exhaustive, ["silu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh", "hardswish", "leaky_relu"]
        ),
        exhaustive(Activation("swiglu_oai")),
    ],
    ids=lambda activation: activation if isinstance(activation, str) else f"gated-{activation.name}",
)
def test_bias_and_activation_in_fp16(target, activation):
    a, weights, offs = operands(target, n=160, dtype=torch.float16, bias=True)
    y = grouped_mm(a, weights.data.mT, offs, bias=weights.bias, activation=activation, backend=target.backend)
    full = Activation(activation, gated=False) if isinstance(activation, str) else activation
    oracle.assert_close(y, oracle.grouped_mm(a, weights, ENDS, full), 0.002)
    assert not y[257:].any()


def test_float32_results(target):
    a, weights, offs = operands(target)
    y = grouped_mm(a, weights, offs, out_dtype=torch.float32, backend=target.or_fallback)
    assert y.dtype == torch.float32
    oracle.assert_close(y, oracle.grouped_mm(a, weights, ENDS), 1e-5)


def test_sizes_with_no_alignment(target):
    a, weights, offs = operands(target, n=100, k=50)
    y = grouped_mm(a, weights.data.mT, offs, backend=target.or_fallback)
    oracle.assert_close(y, oracle.grouped_mm(a, weights, ENDS))


def test_out_may_be_strided_or_overlap_a(target):
    a, weights, offs = operands(target)
    want, wide = grouped_mm(a, weights, offs, backend=target.backend), a.new_zeros(260, 200)
    for out in (wide[:, 1:145], a.view(-1)[: want.numel()].view_as(want)):
        assert grouped_mm(a, weights, offs, out=out, backend=target.backend) is out
        assert torch.equal(out, want)
    assert not wide[:, 145:].any()


@pytest.mark.parametrize(
    ("ends", "dtype"),
    [
        ([100, 50, 120, 0, 200], torch.int32),
        ([-5, -(2**31), 10, 2**31 - 1, 20], torch.int32),
        ([-(2**32) + 9, 10, 2**32 + 20, 30, 40], torch.int64),
    ],
)
def test_offsets_that_fall_or_overshoot(target, ends, dtype):
    a, weights, _ = operands(target)
    around = a.new_full((262, 144), torch.nan)
    grouped_mm(a, weights, target.tensor(ends, dtype), out=around[1:-1], backend=target.backend)
    oracle.assert_close(around[1:-1], oracle.grouped_mm(a, weights, ends))
    assert around[[0, -1]].isnan().all()


def test_offsets_stay_on_the_device(gpu_target):
    a, weights, offs = operands(gpu_target)
    graph, y = capture(lambda: grouped_mm(a, weights, offs, backend=gpu_target.backend))
    offs.copy_(torch.tensor(ends := [30, 30, 31, 200, 260]))
    graph.replay()
    oracle.assert_close(y, oracle.grouped_mm(a, weights, ends))


A, B, OFFS = torch.ones(4, 8), torch.ones(2, 8, 5), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": B[0, 0]}, r"b: expected shape \[K, N\], or \[G, K, N\]"),
        ({"a": A.half()}, "a: expected dtype float32, got float16"),
        ({"a": A[:, :7]}, r"a: expected shape \[M, 8\], got \[4, 7\]"),
        ({"offs": None}, r"a: expected shape \[2, M, 8\], got \[4, 8\]"),
        ({"offs": OFFS[:1]}, r"offs: expected shape \[2\], got \[1\]"),
        ({"offs": OFFS.float()}, "offs: expected dtype int32 or int64, got float32"),
        ({"offs": OFFS.to("meta")}, "offs: expected a tensor on cpu, got one on meta"),
        ({"bias": torch.ones(5)}, r"bias: expected shape \[2, 5\], got \[5\]"),
        ({"b": ExpertWeights.dense(B.mT, B[:, 0]), "bias": B[:, 0]}, "bias: given twice"),
        ({"activation": Activation("silu")}, "b: expected an even N for a gated activation, got 5"),
        ({"activation": "swish"}, "activation: expected one of .*got 'swish'"),
        ({"out_dtype": torch.int8}, "out_dtype: expected one of .*got torch.int8"),
        ({"out": torch.ones(4, 4)}, r"out: expected shape \[4, 5\], got \[4, 4\]"),
        ({"a": A[:1].expand(2**31, 8)}, "a: expected no more rows than the limit of 2147482624"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        grouped_mm(**{"a": A, "b": B, "offs": OFFS} | changes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ids", [[], [2, 0, -1, 2, 4, 2**32, 0, 2], [3] * 129 + [1] * 128 + [0]], ids=len)
def test_expert_plan(device, ids):
    plan = expert_plan(torch.tensor(ids, dtype=torch.int64, device=device).view(-1, 2), 4, 64, 32)
    rows = [ids.count(expert) for expert in range(4)]
    assert all(tensor.dtype == torch.int32 and tensor.device.type == device for tensor in plan)
    assert plan.problem_sizes.tolist() == [[m, 64, 32] for m in rows]
    assert plan.expert_offsets.tolist() == [0, *itertools.accumulate(rows[:-1])]
    assert plan.sf_offsets.tolist() == [0, *itertools.accumulate(-(-m // 128) * 128 for m in rows[:-1])]
    assert plan.order.tolist() == sorted(range(len(ids)), key=lambda i: ids[i] if 0 <= ids[i] < 4 else 4)


@pytest.mark.gpu
def test_expert_plan_can_be_captured():
    ids = torch.zeros(3, 2, dtype=torch.int32, device="cuda")
    graph, plan = capture(lambda: expert_plan(ids, 3, 64, 32))
    ids[0] = 2
    graph.replay()
    assert plan.expert_offsets.tolist() == [0, 4, 4] and plan.order.tolist() == [2, 3, 4, 5, 0, 1]
