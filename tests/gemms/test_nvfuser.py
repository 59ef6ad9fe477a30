"""nvFuser's calls against float64, from bytes decoded here. On Hopper they cost four builds."""

import functools
import types

import oracle
import pytest
import torch

from moe_kernels import expert_plan
from moe_kernels.adapters import nvfuser
from moe_kernels.cutlass.stock import blocks

ROWS = (0, 1, 127, 129, 0, 300, 0)
N, K = 144, 160  # neither fills a tile of scales
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
CUTLASS = pytest.param(("cuda", "cutlass"), id="cutlass", marks=pytest.mark.hopper)
PLACES = [
    pytest.param(("cpu", "auto"), id="torch-cpu"),
    pytest.param(("cuda", "torch"), id="torch-gpu", marks=pytest.mark.gpu),
    CUTLASS,
]


@pytest.fixture(params=PLACES)
def nvf(request):
    """The module's functions on one back end, taking and giving CPU tensors."""
    device, backend = request.param

    def move(value, device):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            value.view(torch.uint8).to(device).view(value.dtype) if value.itemsize == 1 else value.to(device)
        )

    def call(name, *args, **kwargs):
        kwargs = {key: move(value, device) for key, value in kwargs.items()}
        result = getattr(nvfuser, name)(*(move(arg, device) for arg in args), **kwargs, backend=backend)
        return tuple(move(part, "cpu") for part in result) if isinstance(result, tuple) else result.cpu()

    return types.SimpleNamespace(**{name: functools.partial(call, name) for name in nvfuser.__all__})


def places(rows, columns):
    """Where each scale lies, as the cuBLAS manual gives it."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * -(-columns // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def laid_out(scales):
    rows, columns = scales.shape
    result = torch.zeros(rows + -rows % 128, columns + -columns % 4, dtype=torch.uint8)
    result.view(-1)[places(rows, columns)] = scales
    return result


def nvfp4_values(data, scales):
    data = data.view(torch.uint8).long()
    values = E2M1[torch.stack([data % 16, data // 16], -1).flatten(1)]
    scales = scales.view(torch.uint8).flatten()[places(len(data), values.shape[1] // 16)]
    return values * scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, 1)


def random_bytes(low, high, *shape, seed):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def random_nvfp4(rows, k, seed):
    """(data, swizzled scales, values). Every code and every finite scale occurs."""
    data, scales = (
        random_bytes(0, 256, rows, k // 2, seed=seed),
        random_bytes(0, 127, rows, k // 16, seed=seed + 1),
    )
    scales = laid_out(scales)
    return data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn), nvfp4_values(data, scales)


def random_mxfp8(rows, k, seed):
    data = (64 * oracle.randn(rows, k, seed=seed)).to(torch.float8_e4m3fn)
    scales = random_bytes(110, 126, rows, k // 32, seed=seed + 1)
    values = data.double() * (2 ** (scales.double() - 127)).repeat_interleave(32, 1)
    return data, laid_out(scales).view(torch.float8_e8m0fnu), values


def concatenated(tensors, join=torch.cat):
    return join([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


def description(rows=ROWS, n=N, k=K, unrouted=0):
    """[ab_strides, c_strides, problem_sizes, expert_offsets], and sf_offsets."""
    ids = torch.arange(len(rows) + 1).repeat_interleave(torch.tensor([*rows, unrouted]))
    plan = expert_plan(ids, len(rows), n, k)
    strides = [torch.full((len(rows),), side) for side in (k, n)]
    return [*strides, plan.problem_sizes, plan.expert_offsets], plan.sf_offsets


def assert_product(got, a, b, alpha=1.0):
    """Each element to the rounding of its dtype, and of a float32 sum."""
    want, magnitude = alpha * a.double() @ b.double().T, abs(alpha) * a.double().abs() @ b.double().abs().T
    assert got.shape == want.shape
    assert ((got - want).abs() <= torch.finfo(got.dtype).eps / 2 * want.abs() + 4e-6 * magnitude).all()


def nvfp4_groups():
    """The arguments of nvfp4_scaled_grouped_mm, and each group's operands."""
    lefts = [random_nvfp4(rows, K, 10 * group) for group, rows in enumerate(ROWS)]
    rights = [random_nvfp4(N, K, 10 * group + 5) for group in range(len(ROWS))]
    (a, a_scales, a_values), (b, b_scales, b_values) = zip(*lefts, strict=True), zip(*rights, strict=True)
    alphas, (shared, sf_offsets) = oracle.randn(len(ROWS)) / 1e3, description()
    tensors = (
        concatenated(a),
        concatenated(b, torch.stack),
        concatenated(a_scales),
        concatenated(b_scales, torch.stack),
    )
    return [*tensors, alphas, *shared, sf_offsets], list(
        zip(a_values, b_values, alphas.tolist(), strict=True)
    )


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 10), (0, 4)])
def test_the_swizzle_and_its_inverse(shape):
    scales = random_bytes(0, 127, 2, *shape, seed=0)
    swizzled = nvfuser.swizzle(scales.view(torch.float8_e4m3fn))
    assert swizzled.dtype == torch.float8_e4m3fn
    assert torch.equal(swizzled.view(torch.uint8), torch.stack([laid_out(part) for part in scales]))
    assert torch.equal(nvfuser.unswizzle(swizzled, *shape).view(torch.uint8), scales)


def test_grouped_mm(nvf):
    a, b = oracle.randn(sum(ROWS) + 3, K).bfloat16(), oracle.randn(len(ROWS), N, K, seed=1).bfloat16()
    *parts, rest = nvf.grouped_mm(a, b, *description(unrouted=3)[0]).split([*ROWS, 3])
    for got, rows, weights in zip(parts, a.split([*ROWS, 3]), b, strict=False):
        assert_product(got, rows, weights)
    assert rest.dtype == torch.bfloat16 and not rest.any()
    assert nvf.grouped_mm(a[:0], b, *description((0,) * len(ROWS))[0]).shape == (0, N)
    assert not nvf.grouped_mm(a, b, *description((0,) * len(ROWS))[0]).any()


def test_groups_may_come_in_any_order_with_gaps(nvf):
    a, b = oracle.randn(40, K).bfloat16(), oracle.randn(2, N, K, seed=1).bfloat16()
    *shared, _ = description((7, 9))[0]
    got = nvf.grouped_mm(a, b, *shared, torch.tensor([30, 3], dtype=torch.int32))
    assert_product(got[30:37], a[30:37], b[0])
    assert_product(got[3:12], a[3:12], b[1])
    assert got.any(1).sum() == 16


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("groups_at_a_time", [2, 100])
def test_nvfp4_scaled_grouped_mm(nvf, out_dtype, groups_at_a_time, monkeypatch):
    monkeypatch.setattr(blocks, "_DECODED_BYTES", groups_at_a_time * 2 * N * K)
    arguments, operands = nvfp4_groups()
    got = nvf.nvfp4_scaled_grouped_mm(*arguments, out_dtype)
    assert got.dtype == out_dtype
    for part, group in zip(got.split(ROWS), operands, strict=True):
        assert_product(part, *group)


@pytest.mark.parametrize("rows", [0, 1, 127, 129])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_scaled_mm(nvf, rows, out_dtype):
    for function, make in ((nvf.nvfp4_scaled_mm, random_nvfp4), (nvf.mxfp8_scaled_mm, random_mxfp8)):
        (a, a_scales, left), (b, b_scales, right) = make(rows, K, 0), make(N, K, 2)
        got = function(a, b, a_scales, b_scales, torch.tensor(0.3), out_dtype)
        assert got.dtype == out_dtype
        assert_product(got, left, right, 0.3)


def assert_quantized(data, scales, x, global_scale, slack=1e-6):
    """Each scale is the nearest e4m3 to amax / 6, and each value the nearest that its scale allows."""
    (rows, k), x = x.shape, x.double() * global_scale
    assert (data.dtype, data.shape) == (torch.float4_e2m1fn_x2, (rows, k // 2))
    steps = scales.view(torch.uint8).flatten()[places(rows, k // 16)].view(torch.float8_e4m3fn).double()
    wanted = (x.unflatten(1, (-1, 16)).abs().amax(-1) / 6).clamp(max=448)
    assert ((steps - wanted).abs() <= (wanted / 16).clamp(min=2**-10) + slack * wanted).all()
    steps = steps.repeat_interleave(16, 1)
    nearest = (x[..., None] - steps[..., None] * E2M1).abs().amin(-1)
    assert ((nvfp4_values(data, scales) - x).abs() <= nearest + slack * (steps + x.abs())).all()


@pytest.mark.parametrize("rows", [0, 1, 127, 129])
def test_nvfp4_scaled_mm_blockscale(nvf, rows):
    (a, a_scales, left), (b, b_scales, right) = random_nvfp4(rows, K, 0), random_nvfp4(N, K, 2)
    data, scales = nvf.nvfp4_scaled_mm_blockscale(
        a, b, a_scales, b_scales, torch.tensor([1e-3]), torch.tensor(0.4)
    )
    assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, (rows + -rows % 128, 12))
    assert_quantized(data, scales, 1e-3 * left @ right.T, 0.4, slack=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_quantiser_lays_out_each_group(nvf, dtype):
    x = (oracle.randn(sum(ROWS), K) * torch.logspace(-4, 3, sum(ROWS))[:, None]).to(dtype)
    x[5, :16] = 0
    (*_, sizes, offsets), sf_offsets = description()
    global_scales = torch.linspace(1, 9, len(ROWS))
    data, scales = nvf.quantize_nvfp4(
        x, global_scales, problem_sizes=sizes, expert_offsets=offsets, sf_offsets=sf_offsets
    )
    for rows, first, first_scale, global_scale in zip(ROWS, offsets, sf_offsets, global_scales, strict=True):
        part = slice(first, first + rows)
        assert_quantized(data[part], scales[first_scale:], x[part], global_scale)


def test_the_quantiser_rounds_ties_to_even_and_keeps_nan(nvf):
    row = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    x = torch.tensor([row + [-value for value in row], [torch.nan] + [1.0] * 15])
    values = nvfp4_values(*nvf.quantize_nvfp4(x, 1.0))
    assert values[0].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0, -1, -1, -2, -2, -4, -4]
    assert values[1].isnan().all()


# Which argument, a wrong value for group 2, and the name in the error.
MISFITS = [
    (5, K // 2, "ab_strides"),
    (6, N + 8, "c_strides"),
    (7, (127, N, K * 2), "problem_sizes"),
    (9, 64, "sf_offsets"),
    (9, 1 << 20, "sf_offsets"),
]


@pytest.mark.parametrize(
    ("argument", "value", "name"), [*MISFITS, (8, -1, "expert_offsets"), (8, 500, "expert_offsets")]
)
def test_a_group_that_does_not_fit_raises_on_the_cpu(argument, value, name):
    arguments, _ = nvfp4_groups()
    arguments[argument][2] = torch.tensor(value)
    with pytest.raises(ValueError, match=f"{name}: expected .* in group 2"):
        nvfuser.nvfp4_scaled_grouped_mm(*arguments, torch.bfloat16)


@pytest.mark.parametrize("nvf", [CUTLASS], indirect=True)
@pytest.mark.parametrize(("argument", "value", "name"), MISFITS)
def test_a_group_that_does_not_fit_is_nan_on_the_gpu(nvf, argument, value, name):
    arguments, operands = nvfp4_groups()
    arguments[argument][2] = torch.tensor(value)
    parts = nvf.nvfp4_scaled_grouped_mm(*arguments, torch.bfloat16).split(ROWS)
    assert parts[2].isnan().all()
    assert_product(parts[3], *operands[3])


@pytest.mark.hopper
def test_a_graph_replays_with_new_groups():
    a, b = (oracle.randn(*shape, device="cuda").bfloat16() for shape in ((256, K), (2, N, K)))
    shared, graph = [t.cuda() for t in description((256, 0))[0]], torch.cuda.CUDAGraph()
    nvfuser.grouped_mm(a, b, *shared, backend="cutlass")
    with torch.cuda.graph(graph):
        got = nvfuser.grouped_mm(a, b, *shared, backend="cutlass")
    for tensor, new in zip(shared, description((127, 129))[0], strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_product(got[:127], a[:127], b[0])
    assert_product(got[127:], a[127:], b[1])


@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        (0, lambda a: a.view(torch.int8), "a: expected dtype float4_e2m1fn_x2 or uint8"),
        (1, lambda b: b[..., :8], r"b: expected shape \[G, N, 80\]"),
        (2, lambda s: s[:, :10], r"a_blockscale: expected shape \[rows, 12\]"),
        (2, lambda s: s[:100], "a_blockscale: expected each group's rows padded to 128"),
        (3, lambda s: s[:, :N], r"b_blockscale: expected shape \[7, 256, 12\]"),
        (4, torch.Tensor.double, "alphas: expected dtype float32"),
        (5, torch.Tensor.int, "ab_strides: expected dtype int64"),
        (7, lambda sizes: sizes[1:], r"problem_sizes: expected shape \[7, 3\]"),
        (10, lambda _: torch.int8, "out_dtype: expected one of"),
    ],
)
def test_refusals(argument, change, message):
    arguments = [*nvfp4_groups()[0], torch.float16]
    arguments[argument] = change(arguments[argument])
    with pytest.raises(ValueError, match=message):
        nvfuser.nvfp4_scaled_grouped_mm(*arguments)


def test_quantising_and_multiplying_compile_whole():
    def product(x, w):
        (a, a_scales), (b, b_scales) = nvfuser.quantize_nvfp4(x, 4.0), nvfuser.quantize_nvfp4(w, 8.0)
        return nvfuser.nvfp4_scaled_mm(a, b, a_scales, b_scales, 1 / 32, torch.float32)

    x, w = oracle.randn(5, K), oracle.randn(N, K, seed=1)
    got = torch.compile(product, fullgraph=True, backend="aot_eager")(x, w)
    assert torch.equal(got, product(x, w))
    assert oracle.error(got, x.double() @ w.double().T) < 0.15  # two operands, each rounded by 10%


def test_a_backward_pass_raises():
    got = nvfuser.grouped_mm(torch.ones(2, K, requires_grad=True), torch.ones(1, N, K), *description((2,))[0])
    with pytest.raises(NotImplementedError, match="inference only"):
        got.sum().backward()
