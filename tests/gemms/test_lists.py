"""`grouped_gemm` against float64. On a GPU, each kernel and dtype below costs one build."""

import ctypes
import functools
import random
import struct

import oracle
import pytest
import torch

from moe_kernels import Activation, grouped_gemm
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass.stock import TileConfig, tiles
from moe_kernels.cutlass.stock import lists as stock
from moe_kernels.reference.lists import Loop
from moe_kernels.spec import activation as activations
from moe_kernels.spec.activation import IDENTITY
from moe_kernels.spec.problems import ListProblem

gpu, hopper = pytest.mark.gpu, pytest.mark.hopper
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
ACTIVATIONS = [name for name in activations.ACTIVATIONS if name not in activations.ALWAYS_GATED]
WIDE = TileConfig(90, (128, 256, 64), stages=3, cluster=(2, 1))
# device, dtype, whether B is the transpose of a contiguous [N, K], options
KERNELS = [
    pytest.param(("cpu", torch.bfloat16, False, {}), id="torch-cpu"),
    pytest.param(("cuda", torch.float16, True, {"backend": "torch"}), id="torch-gpu", marks=gpu),
    pytest.param(("cuda", torch.float16, False, {"backend": "cutlass"}), id="default", marks=gpu),
    pytest.param(("cuda", torch.bfloat16, True, {"config": WIDE}), id="sm90-wide", marks=hopper),
    pytest.param(("cuda", torch.float16, False, {"config": tiles.default_config(80)}), id="sm80", marks=gpu),
]
ALIGNED = [(128, 128, 128), (1, 8, 8), (129, 264, 72), (127, 128, 520), (0, 64, 64), (300, 512, 256)]
RAGGED = [(5, 1, 1), (33, 7, 64), (64, 64, 13), (4, 0, 8), (9, 24, 0), (0, 0, 0), (130, 129, 131), (8, 8, 8)]


def problems(sizes, device="cpu", dtype=torch.bfloat16, k_major=False, seed=0):
    """Every product has entries of about 1."""
    draw = functools.partial(oracle.randn, device=device)
    As, Bs, Cs = [], [], []
    for index, (m, n, k) in enumerate(sizes, 1000 * seed):
        As.append((draw(m, k, seed=3 * index) / max(k, 1) ** 0.5).to(dtype))
        Bs.append((draw(n, k, seed=3 * index + 1).T if k_major else draw(k, n, seed=3 * index + 1)).to(dtype))
        Cs.append(draw(m, n, seed=3 * index + 2, dtype=dtype))
    return As, Bs, Cs


def assert_right(results, As, Bs, Cs=None, alpha=1.0, beta=0.0, activation=None):
    """Each element to its dtype's rounding, and float32's in the sum."""
    assert len(results) == len(As)
    for index, (got, a, b) in enumerate(zip(results, As, Bs, strict=True)):
        want = alpha * a.double() @ b.double() + (beta * Cs[index].double() if beta else 0)
        if activation is not None:
            named = Activation(activation, gated=False) if isinstance(activation, str) else activation
            want = oracle.activate(named, want)
        assert got.is_contiguous()
        assert got.dtype == (torch.bfloat16 if a.itemsize == 1 else a.dtype)
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-4)


@pytest.fixture(params=KERNELS)
def kernel(request):
    """(makes problems, runs them)"""
    *form, options = request.param
    return (lambda sizes, seed=0: problems(sizes, *form, seed)), functools.partial(grouped_gemm, **options)


def test_sizes_of_every_kind(kernel):
    make, run = kernel
    many = [tuple(random.Random(i).choices((8, 16, 72, 136), k=3)) for i in range(150)]
    for sizes in (ALIGNED, ALIGNED + RAGGED, ALIGNED[:1], many):
        As, Bs, Cs = make(sizes)
        assert_right(run(As, Bs), As, Bs)
        assert_right(run(As, Bs, Cs, alpha=0.5, beta=-2), As, Bs, Cs, 0.5, -2)
    As, Bs, _ = make([(0, 64, 64)])
    assert run(As, Bs)[0].shape == (0, 64)


@pytest.mark.parametrize("kernel", KERNELS[2:], indirect=True)
def test_more_tiles_than_sms(kernel):
    make, run = kernel
    As, Bs, Cs = make([(2100, 2056, 200), (1000, 3000, 1032)])
    assert_right(run(As, Bs, Cs, beta=1), As, Bs, Cs, beta=1)


def test_activations(kernel):
    make, run = kernel
    As, Bs, Cs = make(ALIGNED + RAGGED)
    for activation in (*ACTIVATIONS, Activation("leaky_relu", gated=False, alpha=0.2, limit=1.5)):
        results = run(As, Bs, Cs, alpha=3, beta=1, activation=activation)
        assert_right(results, As, Bs, Cs, 3, 1, activation)


def test_nan_stays_in_its_row_and_c_is_unread_without_beta(kernel):
    make, run = kernel
    As, Bs, Cs = make(ALIGNED)
    assert_right(run(As, Bs, [c.fill_(torch.nan) for c in Cs]), As, Bs)
    As[2][5, 0] = torch.nan
    for activation in ACTIVATIONS:
        spoilt = [result.isnan() for result in run(As, Bs, activation=activation)]
        assert spoilt[2][5].all(), activation
        assert sum(int(mask.sum()) for mask in spoilt) == 264


def strided(As, Bs, Cs):
    """The same values, at odd addresses, inside larger matrices, transposed, or broadcast."""

    def inside(tensor, before, after):
        if tensor.stride(1) != 1:
            return inside(tensor.T, before, after).T
        room = tensor.new_full((len(tensor), before + tensor.shape[1] + after), torch.nan)
        return room[:, before : before + tensor.shape[1]].copy_(tensor)

    As, Bs, Cs = (
        [
            inside(t, *gaps)
            for t, gaps in zip(ts, [(8, 8), (1, 7), (3, 5), (0, 1), (1, 7), (0, 0)], strict=True)
        ]
        for ts in (As, Bs, Cs)
    )
    As[5] = As[5].T.contiguous().T
    Bs[5] = Bs[5].T.contiguous().T if Bs[5].is_contiguous() else Bs[5].contiguous()
    Cs[5] = Cs[5][:1].expand_as(Cs[5])
    return As, Bs, Cs


def test_strides_and_addresses(kernel):
    make, run = kernel
    As, Bs, Cs = strided(*make(ALIGNED))
    assert_right(run(As, Bs, Cs, beta=1), As, Bs, Cs, beta=1)


def test_a_second_list_of_the_same_shapes_leaves_the_first_results(kernel):
    make, run = kernel
    first, second = make(ALIGNED)[:2], make(ALIGNED, seed=1)[:2]
    results = run(*first), run(*second), run(*first)
    assert_right(results[0], *first)
    assert_right(results[1], *second)
    assert all(map(torch.equal, results[0], results[2]))


@pytest.mark.parametrize("kernel", KERNELS[2:], indirect=True)
def test_a_graph_replays_on_new_values(kernel):
    make, run = kernel
    (As, Bs, _), graph = make(ALIGNED + RAGGED), torch.cuda.CUDAGraph()
    run(As, Bs)
    with torch.cuda.graph(graph):
        results = run(As, Bs)
    for a in As:
        a.neg_()
    graph.replay()
    assert_right(results, As, Bs)


@pytest.mark.parametrize("kernel", [KERNELS[0], KERNELS[3]], indirect=True)
def test_e4m3_operands_give_bf16(kernel):
    make, run = kernel
    As, Bs, Cs = make(ALIGNED + RAGGED)
    As, Bs = ([t.to(torch.float8_e4m3fn) for t in ts] for ts in (As, Bs))
    assert_right(run(As, Bs, Cs, alpha=0.25, beta=1), As, Bs, Cs, 0.25, 1)


def multiply_on_the_host(dtype, k_major, name, problems, arguments, count, epilogue):
    """What `list.hpp` and its kernel do with their arguments, which alone tell it where the matrices are."""
    assert (name, problems, len(arguments)) == ("ListArgs", count, count * (24 + 32))
    alpha, beta = struct.unpack_from("2f", epilogue)
    sizes = torch.frombuffer(bytearray(arguments), dtype=torch.int32)[: 6 * count].view(count, 6).tolist()
    addresses = struct.unpack(f"{4 * count}Q", arguments[-32 * count :])

    def matrix(address, rows, columns, leading, dtype):
        assert columns and not any(
            x % 16 for x in (address, columns * dtype.itemsize, leading * dtype.itemsize)
        )
        memory = (ctypes.c_char * (((rows - 1) * leading + columns) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (leading, 1))

    for index, (m, n, k, lda, ldb, ldc) in enumerate(sizes):
        if m and n:
            a, b, c, d = addresses[index::count]
            b = matrix(b, n, k, ldb, dtype).T if k_major else matrix(b, k, n, ldb, dtype)
            c = matrix(c, m, n, ldc, torch.bfloat16).double()
            total = alpha * matrix(a, m, k, lda, dtype).double() @ b.double() + (beta * c if beta else 0)
            matrix(d, m, n, n, torch.bfloat16).copy_(total)


def launch_on_the_host(monkeypatch, dtype, k_major):
    monkeypatch.setattr(stock, "choose", lambda *_: (WIDE, dtype))
    monkeypatch.setattr(
        stock.chip, "program", lambda *_: functools.partial(multiply_on_the_host, dtype, k_major)
    )
    return stock.Launch(ListProblem(torch.device("cpu"), dtype, k_major, None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "read_as", "k_major"),
    [(BF16, BF16, False), (BF16, BF16, True), (E4M3, BF16, False), (E4M3, E4M3, True)],
)
def test_the_kernels_arguments_describe_aligned_copies_of_the_problems(given, read_as, k_major, monkeypatch):
    launch, awkward = (
        launch_on_the_host(monkeypatch, read_as, k_major),
        strided(*problems(ALIGNED, k_major=k_major)),
    )
    alone = [
        [[t] for t in problem]
        for lists in (awkward, problems(RAGGED))
        for problem in zip(*lists, strict=True)
    ]
    for As, Bs, Cs in (problems(ALIGNED, k_major=k_major), problems(ALIGNED + RAGGED), awkward, *alone):
        As, Bs = ([t.to(given) for t in ts] for ts in (As, Bs))
        assert_right(launch(As + Bs, len(As), 2, 0, IDENTITY), As, Bs, alpha=2)
        assert_right(launch(As + Bs + Cs, len(As), 1, -1, IDENTITY), As, Bs, Cs, beta=-1)


@pytest.mark.slow
def test_the_reader_takes_aligned_problems_in_place_and_no_misfit(monkeypatch):
    launch, (As, Bs, Cs) = launch_on_the_host(monkeypatch, BF16, False), problems(ALIGNED)
    tensors, count = [*As, *map(torch.nn.Parameter, Bs), *Cs], len(As)
    addresses = struct.pack(f"{len(tensors)}Q", *(tensor.data_ptr() for tensor in tensors))
    assert launch._reader.read(tensors, count).endswith(addresses)
    for index in (2, count + 2, 2 * count + 2):
        tensor = tensors[index]
        for misfit in (tensor.half(), tensor[None], tensor[8:], tensor[:, 8:], tensor.to("meta")):
            with pytest.raises(ValueError, match=r"s\[2\]: expected"):
                launch([*tensors[:index], misfit, *tensors[index + 1 :]], count, 1, 1, IDENTITY)


def test_an_empty_list():
    assert grouped_gemm([], []) == []


def test_float32_under_autocast_keeps_its_precision():
    As, Bs, _ = problems(ALIGNED, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert_right(grouped_gemm(tuple(As), tuple(Bs)), As, Bs)


def test_it_compiles_whole():
    As, Bs, Cs = problems(ALIGNED[:3])
    compiled = torch.compile(grouped_gemm, fullgraph=True, backend="aot_eager")
    assert_right(compiled(As, Bs, Cs, beta=2.0, activation="silu"), As, Bs, Cs, 1, 2, "silu")


def test_a_pinned_config_reaches_the_back_end_through_a_compiled_graph(monkeypatch):
    def kernel(backend, device, dtype, k_major, config):
        assert (backend, config) == ("cutlass", WIDE)
        return Loop(ListProblem(device, dtype, k_major, config))

    monkeypatch.setattr("moe_kernels.runtime.lists._kernel", kernel)
    As, Bs, _ = problems(ALIGNED[:2])
    compiled = torch.compile(
        lambda As, Bs: grouped_gemm(As, Bs, config=WIDE), fullgraph=True, backend="aot_eager"
    )
    assert_right(compiled(As, Bs), As, Bs)


def test_a_backward_pass_raises():
    As, Bs, _ = problems(ALIGNED[:3])
    Bs[1].requires_grad_()
    results = grouped_gemm(As, Bs)
    assert_right(results, As, Bs)
    with pytest.raises(NotImplementedError, match="inference only"):
        results[1].sum().backward()


A, B, C = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((2, 8), (8, 4), (2, 4)))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A[None], [B]), {}, TypeError, "As: expected a list of tensors, got Tensor"),
        (([A], [B, B]), {}, ValueError, "Bs: expected 1 tensors"),
        (([A, A], [B, None]), {}, TypeError, r"Bs\[1\]: expected a tensor"),
        (([A, A], [B, B.T]), {}, ValueError, r"Bs\[1\]: expected shape \[8, N\], got \[4, 8\]"),
        (([A, A.half()], [B, B]), {}, ValueError, r"As\[1\]: expected dtype bfloat16"),
        (([A.int()], [B.int()]), {}, ValueError, r"As\[0\]: expected dtype"),
        (([A[0]], [B]), {}, ValueError, r"As\[0\]: expected shape \[M, K\]"),
        (([A], [B.to("meta")]), {}, ValueError, r"Bs\[0\]: expected a tensor on cpu"),
        (([A], [B], [C.T]), {"beta": 1}, ValueError, r"Cs\[0\]: expected shape \[2, 4\]"),
        (([A], [B]), {"beta": 1}, ValueError, "Cs: expected a list of tensors for beta=1"),
        (([A], [B]), {"alpha": C}, TypeError, "alpha: expected a number"),
        (([A], [B]), {"activation": "swish"}, ValueError, "activation: expected one of"),
        (([A], [B]), {"activation": Activation()}, ValueError, "gated=False"),
        (([A], [B]), {"backend": "cutlass"}, Declined, "needs an NVIDIA GPU"),
        (([A], [B]), {"backend": "triton"}, Declined, "no kernel for this call"),
        (([A], [B]), {"config": WIDE}, Declined, "needs an NVIDIA GPU"),
        (([A], [B]), {"config": (128, 128, 64)}, TypeError, "config: expected TileConfig"),
        (([A], [B]), {"config": WIDE, "backend": "torch"}, ValueError, "only the cutlass back end"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        grouped_gemm(*arguments, **options)


def test_forcing_triton_elsewhere_does_not_break_it(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "triton")
    assert_right(grouped_gemm([A + 1], [B + 1]), [A + 1], [B + 1])


@gpu
def test_an_illegal_config_is_refused_by_its_limit():
    with pytest.raises(ValueError, match=r"config: it needs \d+ bytes of shared memory"):
        grouped_gemm([A.cuda()], [B.cuda()], config=TileConfig(80, (128, 256, 64), stages=8))
