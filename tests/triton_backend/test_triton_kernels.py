"""What is particular to the Triton back end, in the interpreter and on a GPU."""

import dataclasses

import oracle
import pytest
import torch
from targets import Target

from moe_kernels import ExpertWeights, FallbackWarning, Routing, fused_moe, grouped_mm
from moe_kernels.common.errors import Declined
from moe_kernels.runtime import dispatch, runner
from moe_kernels.spec.activation import ACTIVATIONS, IDENTITY
from moe_kernels.spec.problems import MatmulProblem
from moe_kernels.spec.tokens import Grouped
from moe_kernels.spec.weights import repack
from moe_kernels.triton.chip import INTERPRETED, chip_of
from moe_kernels.triton.gemm import Gemm
from moe_kernels.triton.matmul import Matmul
from moe_kernels.triton.plan import sort_pairs, table_entries
from moe_kernels.triton.quantize import quantize

E4M3 = torch.float8_e4m3fn
INTERPRETER = pytest.param(
    Target("triton", "cpu"),
    marks=[pytest.mark.slow, pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")],
)
GPU = Target("triton", "cuda")


@pytest.fixture(params=[INTERPRETER, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def on(request):
    return request.param


def chip(on):
    return chip_of(torch.device(on.device))


def check_matmul(on, weights, sizes, activation=IDENTITY, dtype=torch.bfloat16, values=None, **other_chip):
    """Groups of these sizes, then three rows of no group. A float32 result shows any inexact decode.

    `values` are weights that hold what the decoder is to give, if that is not exact.
    """
    ends = on.tensor(sizes).cumsum(0).int()
    a = on.randn(sum(sizes) + 3, weights.shape[2], dtype=dtype, seed=7)
    out = a.new_full((len(a), weights.shape[1] // (1 + activation.gated)), torch.nan, dtype=torch.float32)
    problem = MatmulProblem(a.device, dtype, torch.float32, weights.spec(), activation)
    Matmul(problem, dataclasses.replace(chip(on), **other_chip))(Grouped(a, ends), [weights], out, None)
    products = [
        oracle.project(values or weights, group, rows) for group, rows in enumerate(a[:-3].split(sizes))
    ]
    assert (
        oracle.error(out[:-3], oracle.activate(activation, torch.cat(products), weights.interleaved)) < 1e-4
    )
    assert (out[-3:] == 0).all()


@pytest.mark.parametrize("format", ["dense", "fp8-channel", "fp8-block", "nvfp4", "mxfp4"])
def test_every_token_tile_with_ragged_edges(on, format):
    case = on.case(format, (3, 288, 96), bias=True)
    x, logits = case.inputs(4)  # the fp8 error of one narrow token varies too much to be judged alone
    singly = torch.cat([case.run(*token) for token in zip(x.split(1), logits.split(1), strict=True)])
    assert oracle.error(singly, case.expected(x, logits)) <= case.allowed
    for tokens in (9, 27, 70, 200):
        case.check(*case.inputs(tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "fp8-channel", "fp8-block", "nvfp4", "mxfp4"])
def test_the_tiles_of_large_layers(format):
    case = GPU.case(format, (64, 2048, 1280), routing=Routing(4))
    for tokens in (1, 64, 256, 640, 3000):
        x, logits = case.inputs(tokens)
        assert torch.equal(case.check(x, logits), case.run(x, logits))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "precision", "dtype"),
    [
        ("int4-g32", None, torch.bfloat16),
        ("int4-g64-zp", None, torch.float16),
        ("int4-g128-zp", None, torch.bfloat16),
        ("mxfp8", None, torch.bfloat16),
        ("int8-channel", "int8", torch.bfloat16),
        ("int8-g128", "int8", torch.float16),
        ("int4-g128-zp", "fp8", torch.bfloat16),
        ("mxfp4", "fp8", torch.float16),
    ],
    ids=str,
)
def test_the_tiles_of_large_integer_and_mixed_layers(format, precision, dtype):
    options = {"routing": Routing(4), "dtype": dtype, "activation_precision": precision}
    case = GPU.case(format, (32, 2048, 1280), **options)
    for tokens in (2, 128, 1500):
        x, logits = case.inputs(tokens)
        assert torch.equal(case.check(x, logits), case.run(x, logits))


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_tall_fp8_tile_of_long_and_busy_experts():
    case = GPU.case("fp8-channel", (4, 4096, 4096), bias=True)
    case.check(*case.inputs(700))
    assert case.layer.explain(tokens=700).count("128 tokens x 128 rows") == 2


def test_the_widest_tile(on):
    weights = oracle.random_weights("dense", 2, 400, 600, device=on.device, bias=True)
    check_matmul(on, weights, [150, 60], oracle.SILU, capability=80)


@pytest.mark.parametrize("format", ["fp8-channel", "fp8-block", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_chip_without_fp8_widens_it(on, format, dtype):
    weights = oracle.random_weights(format, 2, 72, 160, device=on.device)
    check_matmul(on, weights, [5, 9], dtype=dtype, capability=80)


@pytest.mark.parametrize("capability", [80, 89])
def test_every_fp8_code_is_widened_exactly(on, capability):
    codes = torch.arange(256, device=on.device).to(torch.uint8).view(E4M3)
    weights = ExpertWeights.fp8(codes.view(1, 256, 1), on.tensor([1.0]))
    a, out = on.tensor([[1.0]], torch.bfloat16), on.randn(1, 256)
    problem = MatmulProblem(a.device, a.dtype, out.dtype, weights.spec(), IDENTITY)
    pretended = dataclasses.replace(chip(on), capability=min(capability, chip(on).capability))
    Matmul(problem, pretended)(Grouped(a, on.tensor([1], torch.int32)), [weights], out, None)
    torch.testing.assert_close(out[0], codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("format", "byte"), [("nvfp4", 0x7F), ("mxfp4", 0xFF), ("mxfp8", 0xFF)])
def test_a_nan_block_scale_spoils_its_row_alone(on, format, byte):
    weights = oracle.random_weights(format, 1, 8, 64, device=on.device)
    weights.scale.view(torch.uint8)[0, 3, 1] = byte
    out = grouped_mm(on.randn(1, 2, 64, dtype=torch.bfloat16), weights, backend="triton")
    assert out[0].isnan().tolist() == [[row == 3 for row in range(8)]] * 2


def test_negative_nvfp4_scales(on):
    weights = oracle.random_weights("nvfp4", 2, 72, 160, device=on.device)
    weights.scale.view(torch.uint8)[:, ::3] |= 0x80
    check_matmul(on, weights, [5, 9])


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_fp16_tokens_under_e8m0_scales_beyond_fp16(on, format):
    weights = oracle.random_weights(format, 2, 72, 160, device=on.device)
    weights.scale.sub_(60)
    check_matmul(on, weights, [5, 9], dtype=torch.float16)


@pytest.mark.parametrize(
    ("format", "dtype", "scale_dtype", "is_rounded"),
    [
        ("int4-g2-zp", torch.bfloat16, torch.float32, True),
        ("int4-g32", torch.bfloat16, torch.bfloat16, True),
        ("int4-g64-zp", torch.float16, torch.float16, True),
        ("int4-g32-zp", torch.float16, torch.bfloat16, False),
        ("int4-g6", torch.bfloat16, torch.float16, False),
        ("int4-g96-zp", torch.float16, torch.float32, False),
        ("int4-g64", torch.float32, torch.bfloat16, False),
        ("int4-row-zp", torch.bfloat16, torch.float16, False),
    ],
    ids=str,
)
def test_int4_of_any_group_under_scales_of_any_sign(on, format, dtype, scale_dtype, is_rounded):
    weights = oracle.random_weights(format, 2, 72, 192, device=on.device, bias=True)
    scale = weights.scale * on.randn(*weights.scale.shape, seed=5).round()  # a third are zero
    weights = dataclasses.replace(weights, scale=scale.to(scale_dtype))
    exact = torch.stack([oracle.matrix(weights, expert) for expert in range(2)])
    rounded = ExpertWeights.dense(exact.to(dtype), weights.bias) if is_rounded else None
    check_matmul(on, weights, [5, 9], oracle.SILU, dtype, rounded)


def check_one_hot_tokens(on, weights, dtype, columns):
    """Each reads a column, which has to come out exactly. `dtype` is also what is multiplied."""
    _, n, k = weights.shape
    tokens = torch.eye(k, device=on.device)[columns].to(dtype)
    out, table = on.randn(len(tokens), n), on.tensor([[0, 0, len(tokens)]], torch.int32)
    gemm = Gemm(weights.spec(), IDENTITY, dtype, chip(on))
    gemm.launch(gemm.tile(16, None), tokens, weights, out, table).run(chip(on))
    assert torch.equal(out.double(), oracle.matrix(weights, 0).T[columns])


def need_fp8(on):
    if not chip(on).has_fp8:
        pytest.skip("this GPU has no fp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E4M3], ids=str)
@pytest.mark.parametrize("group", [32, 128, 48])
def test_every_int4_code_against_every_zero_point(on, group, dtype):
    """In fp8, those above 16 take a second pass, so the others are also tried alone."""
    if dtype == E4M3:
        need_fp8(on)
    row, column = torch.arange(256, device=on.device)[:, None], torch.arange(2 * group, device=on.device)
    codes = ((row + column) % 16).byte()[None]
    zero_point = torch.cat([row % 17, row], 1).byte()[None]
    scale = ((row % 5 - 2.0).exp2() * on.tensor([1, -2])).half()[None]
    weights = ExpertWeights.int4(codes[..., 0::2] | codes[..., 1::2] << 4, scale, zero_point=zero_point)
    check_one_hot_tokens(on, weights, dtype, slice(-16, None))
    small = dataclasses.replace(weights, zero_point=zero_point % 17)
    check_one_hot_tokens(on, small, dtype, slice(16))


def test_every_mxfp4_code_is_exact_in_fp8(on):
    need_fp8(on)
    data = torch.arange(256 * 32, device=on.device).view(1, 32, 256).mT.remainder(257).byte()
    scale = (torch.arange(512, device=on.device) % 240 + 8).byte().view(1, 256, 2)
    check_one_hot_tokens(on, ExpertWeights.mxfp4(data.contiguous(), scale), E4M3, slice(24, 40))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_mxfp8_code_is_exact(on, dtype):
    codes = (torch.arange(256, device=on.device)[:, None] + 16 * torch.arange(64, device=on.device)) % 256
    codes = codes.masked_fill(codes % 128 == 127, 0).byte()[None]  # NaN
    scale = (torch.arange(512, device=on.device) % 230 + 12).byte().view(1, 256, 2)
    check_one_hot_tokens(on, ExpertWeights.mxfp8(codes.view(E4M3), scale), dtype, slice(24, 40))


@pytest.mark.parametrize(
    ("format", "precision", "dtype", "operand"),
    [
        ("int8-channel", "int8", torch.bfloat16, "int8"),
        ("int4-g32", "fp8", torch.float16, "float8_e4m3fn"),
        ("int8-g48", "int8", torch.float16, "int8"),
        ("int4-g16", "fp8", torch.bfloat16, "bfloat16"),
        ("mxfp4", "fp8", torch.bfloat16, "float8_e4m3fn"),
        ("int4-row-zp", "fp8", torch.bfloat16, "float8_e4m3fn"),
    ],
    ids=str,
)
def test_8_bit_activations_keep_tokens_apart(on, format, precision, dtype, operand):
    if precision == "fp8":
        need_fp8(on)
    options = {"dtype": dtype, "bias": True, "activation_precision": precision, "batch_invariant": True}
    case = on.case(format, (2, 192, 96), **options)
    assert case.layer.explain(tokens=20).count(f" on {operand}") == 2
    x, logits = case.inputs(20)
    x[4] = 0
    clean = case.check(x, logits)
    x[0, 7], x[1, 100], x[2, 191] = torch.nan, torch.inf, -torch.inf
    spoilt = case.run(x[:9], logits[:9])
    assert not spoilt[:3].isfinite().any() and torch.equal(spoilt[3:], clean[3:9])


@pytest.mark.parametrize("block", [(1, 32), (24, 40), (7, 3), (512, 512)], ids=str)
def test_any_fp8_block(on, block):
    scale = on.randn(2, -(-100 // block[0]), -(-90 // block[1]), seed=1).exp() / 10
    weights = ExpertWeights.fp8(on.randn(2, 100, 90, dtype=E4M3), scale, block=block)
    check_matmul(on, weights, [5, 9], oracle.SILU)


@pytest.mark.parametrize("format", ["dense", "fp8-block", "mxfp4", "int4-g48-zp"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["transposed", "scattered"])
def test_any_strides(on, format, interleaved, layout):
    weights = oracle.random_weights(format, 2, 80, 96, device=on.device, bias=True, interleaved=interleaved)
    data = weights.data.mT.contiguous().mT
    if layout == "scattered":  # and off every alignment
        data = data.new_empty(2, 161, 3 * data.shape[2])[:, 1::2, 1::3].copy_(data)
    check_matmul(on, dataclasses.replace(weights, data=data), [20, 3], oracle.SILU)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(on, name):
    weights = oracle.random_weights("dense", 1, 24, 32, device=on.device, bias=True)
    check_matmul(on, weights, [6], oracle.activation(name, limit=1.5))


def test_more_groups_than_one_load_of_their_ends(on):
    sizes = [0] * 520
    sizes[3], sizes[511], sizes[519] = 2, 18, 1
    check_matmul(on, oracle.random_weights("dense", 520, 8, 16, device=on.device), sizes)


@pytest.mark.parametrize(
    ("pairs", "experts", "height"), [(5, 9, 16), (300, 3, 16), (9000, 2, 16), (4100, 7, 128)]
)
def test_the_table_covers_each_live_pair_once(on, pairs, experts, height):
    ids = (on.randn(pairs).abs() * experts / 2).int().clamp(max=experts)
    order = torch.full_like(ids, -1)
    table = ids.new_full((table_entries(pairs, experts, height) + 1, 3), 12345678)
    sort_pairs(ids, order, table, experts, height).run(chip(on))
    *entries, margin = table.tolist()
    ids, order = ids.tolist(), order.tolist()
    covered = [
        (pair, expert) for expert, first, rows in entries for pair in order[first : first + max(rows, 0)]
    ]
    assert sorted(covered) == [(pair, expert) for pair, expert in enumerate(ids) if expert < experts]
    assert max(rows for *_, rows in entries) <= height and margin == [12345678] * 3


@pytest.mark.parametrize("width", [100, 9000])
def test_rounding_to_fp8_in_place(on, width):
    need_fp8(on)
    rows = (on.randn(5, width) * (3 * on.randn(5, width, seed=1)).exp()).bfloat16()
    values, scales = rows.float(), on.randn(5, 1)
    quantize(rows, None, rows.view(E4M3), scales, chip(on)).run(chip(on))
    torch.testing.assert_close(scales, values.abs().amax(1, keepdim=True) / 448, rtol=1e-6, atol=0)
    exact = values / scales
    half_step = (exact.abs().log2().floor().clamp(min=-6) - 4).exp2()
    assert ((rows.view(E4M3)[:, :width].float() - exact).abs() <= 1.001 * half_step).all()


def test_rounding_to_int8_in_place(on):
    rows = (on.randn(5, 9000) * on.randn(5, 1, seed=1).mul(9).exp()).bfloat16()
    values, scales = rows.double(), on.randn(5, 1)
    quantize(rows, None, rows.view(torch.int8), scales, chip(on)).run(chip(on))
    torch.testing.assert_close(scales.double(), values.abs().amax(1, keepdim=True) / 127, rtol=1e-6, atol=0)
    assert ((rows.view(torch.int8)[:, :9000] - values / scales).abs() <= 0.5001).all()


def test_float32_rows_outgrow_the_workspace_and_run_in_halves(on):
    case = on.case("dense", (2, 1024, 8), dtype=torch.float32, routing=Routing(2))
    x, logits = case.inputs(1101)
    assert oracle.error(case.run(x, logits), case.expected(x, logits)) < 1e-5


def test_groups_that_are_no_power_of_two(on):
    routing = Routing(4, scoring="sigmoid", groups=3, top_groups=2, bias=0.3 * on.randn(15), scale=2.5)
    case = on.case("dense", (15, 32, 16), routing=routing)
    case.check(*case.inputs(40))


@pytest.mark.parametrize(("format", "for_fp8"), [("nvfp4", False), ("mxfp4", True), ("int4-g32-zp", False)])
def test_repacked_weights_are_served_with_a_warning_that_names_the_cure(on, format, for_fp8, monkeypatch):
    monkeypatch.setattr(runner, "_runners", {})
    dispatch._warn_once.cache_clear()
    case, other = (on.case(format, seed=seed) for seed in (0, 1))
    w13, w2 = repack(case.w13, for_fp8), repack(case.w2, for_fp8)
    x, logits = case.inputs(5)
    with pytest.warns(FallbackWarning, match=r"prepare\(backend='triton'\)"):
        y = fused_moe(x, logits, w13, w2, Routing(2), backend="triton")
    assert torch.equal(y, case.check(x, logits))

    for name, tensor in repack(other.w2, for_fp8).tensors().items():  # a reload in place
        getattr(w2, name).copy_(tensor)
    ends = on.tensor([0, 2, 2, 2, 3, 3, 3, 5], torch.int32)
    oracle.assert_close(
        grouped_mm(x, w2, ends, backend="triton"), oracle.grouped_mm(x, other.w2, ends.tolist())
    )


@pytest.mark.skipif(INTERPRETED, reason="the interpreter serves the CPU")
def test_the_cpu_is_declined_with_the_cure():
    with pytest.raises(Declined, match="TRITON_INTERPRET=1"):
        Target("triton", "cpu").case()


@pytest.mark.gpu
def test_a_graph_may_be_the_first_to_need_a_tile():
    case = GPU.case("fp8-block", (5, 384, 128))  # a shape of its own, so that nothing is loaded yet
    case.check(*case.inputs(1))
    x, logits = case.inputs(200)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.layer(x, logits)
    for seed in range(1, 4):
        for static, new in zip((x, logits), case.inputs(200, seed), strict=True):
            static.copy_(new)
        graph.replay()
        assert torch.equal(out, case.check(x, logits))
