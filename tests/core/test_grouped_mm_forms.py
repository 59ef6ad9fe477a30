"""The forms of `grouped_mm` whose `b` is one matrix."""

import itertools

import oracle
import pytest
import torch
from targets import capture

from moe_kernels import Activation, Declined, grouped_mm

BF16 = {"dtype": torch.bfloat16}
ENDS = [[16, 16, 96], [0, 7, 50], [40, -3, 2**31 - 1]]


def spans(ends):
    return itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(ends, max)]))


def split_k(a, b, ends):
    return torch.stack([a[:, part].double() @ b[part].double() for part in spans(ends)])


def split_n(a, b, ends):
    out = a.new_zeros(a.shape[1], b.shape[1], dtype=torch.float64)
    for matrix, part in zip(a, spans(ends), strict=True):
        out[:, part] = matrix.double() @ b[:, part].double()
    return out


@pytest.mark.parametrize("ends", ENDS, ids=str)
@pytest.mark.parametrize("order", [lambda t: t, lambda t: t.mT.contiguous().mT], ids=["rows", "columns"])
def test_groups_that_share_out_k_or_n(target, ends, order):
    a, b = target.randn(3, 128, 96, **BF16), order(target.randn(96, 96, seed=1, **BF16))
    offs = target.tensor(ends, torch.int32)
    y = grouped_mm(order(a), b, offs, backend=target.backend)
    oracle.assert_close(y, split_n(a, b, ends))
    assert y.is_contiguous() and y.dtype == a.dtype
    oracle.assert_close(grouped_mm(order(a[0]), b, offs), split_k(a[0], b, ends))


@pytest.mark.parametrize("shapes", [[(48, 48), (48, 48)], [(3, 8, 48), (48, 48)], [(3, 8, 48), (3, 48, 16)]])
def test_they_agree_with_pytorch(shapes):
    a, b = (oracle.randn(*shape, seed=seed, **BF16) for seed, shape in enumerate(shapes))
    offs = torch.tensor([16, 24, 48], dtype=torch.int32) if b.dim() == 2 else None
    oracle.assert_close(grouped_mm(a, b, offs), torch.nn.functional.grouped_mm(a, b, offs=offs).double())


def test_options():
    a, b, bias, ends = (
        oracle.randn(3, 5, 9, **BF16),
        oracle.randn(9, 6, **BF16),
        oracle.randn(3, 6),
        [2, 2, 5],
    )
    offs, silu, out = torch.tensor(ends), Activation("silu"), torch.empty(3, 5, 3)
    assert grouped_mm(a[0], b, offs, bias=bias, activation=silu, out=out) is out
    want = oracle.activate(silu, (split_k(a[0], b, ends) + bias[:, None]).flatten(0, 1))
    oracle.assert_close(out.flatten(0, 1), want, 1e-5)
    y = grouped_mm(a, b, offs, activation="relu", out_dtype=torch.float32)
    oracle.assert_close(y, split_n(a, b, ends).relu(), 1e-5)
    with torch.autocast("cpu"):
        assert grouped_mm(a.float(), b, offs).dtype == grouped_mm(a[0].float(), b, offs).dtype == b.dtype
    assert grouped_mm(a[:, :0], b, offs).shape == (0, 6) and grouped_mm(a, b[:, :0], offs).shape == (5, 0)
    assert grouped_mm(a[0, :0], b, offs).shape == (3, 0, 6) and not grouped_mm(a[0, :, :0], b[:0], offs).any()


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
def test_tracing_and_gradients(shape):
    a, b, offs = oracle.randn(*shape), oracle.randn(8, 6, seed=1), torch.tensor([2, 6])
    torch.compiler.reset()
    compiled = torch.compile(grouped_mm, fullgraph=True, backend="eager")
    assert torch.equal(compiled(a, b, offs), grouped_mm(a, b, offs))
    with pytest.raises(NotImplementedError, match="inference only"):
        grouped_mm(a, b.requires_grad_(), offs).sum().backward()


def test_both_can_be_captured(gpu_target):
    a, b = gpu_target.randn(3, 128, 96, **BF16), gpu_target.randn(96, 96, seed=1, **BF16)
    offs = gpu_target.tensor(ENDS[0], torch.int32)
    graph, (by_n, by_k) = capture(
        lambda: (grouped_mm(a, b, offs, backend=gpu_target.backend), grouped_mm(a[0], b, offs))
    )
    offs.copy_(torch.tensor(ENDS[1]))
    graph.replay()
    oracle.assert_close(by_n, split_n(a, b, ENDS[1]))
    oracle.assert_close(by_k, split_k(a[0], b, ENDS[1]))


A, B, OFFS = torch.ones(2, 4, 8), torch.ones(8, 5), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": None}, "offs: expected a tensor, since b is one matrix"),
        ({"offs": OFFS[:1]}, r"offs: expected shape \[2\]"),
        ({"a": A.half()}, "a: expected dtype float32"),
        ({"a": A[..., 1:]}, r"a: expected shape \[G, M, 8\]"),
        ({"a": A[0, 0]}, r"a: expected shape \[M, 8\]"),
        ({"bias": B[:2]}, "bias: groups that share out N"),
        ({"activation": Activation("silu")}, "activation: groups that share out N"),
        ({"a": A[0], "activation": Activation("silu")}, "b: expected an even N"),
        ({"a": A[0], "bias": B[0]}, r"bias: expected shape \[2, 5\]"),
        ({"a": A[0], "backend": "triton"}, "triton back end cannot serve this: .* share out K"),
        ({"out": B}, r"out: expected shape \[4, 5\]"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, Declined), match=message):
        grouped_mm(**{"a": A, "b": B, "offs": OFFS} | changes)
