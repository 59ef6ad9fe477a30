"""The JAX adapter against float64 and `ragged_dot`: in plain JAX on the CPU, and on the Hopper kernels."""

import os
import pickle

import oracle
import pytest
import torch

from moe_kernels import Activation, Declined, FallbackWarning, Routing

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the GPU
jax = pytest.importorskip("jax", reason="needs the jax extra")

from jax import numpy as jnp  # noqa: E402

from moe_kernels.adapters.jax import ExpertWeights, fused_moe, grouped_mm, handler  # noqa: E402
from moe_kernels.adapters.jax.arrays import from_torch, to_torch  # noqa: E402

TOP_2 = Routing(2)
FORMATS = *oracle.FORMATS, "int4-g64-zp"
HOPPER = [pytest.mark.gpu, pytest.mark.hopper]
SIZES = [40, 0, 1, 130, 0, 17, 64, 3]  # and rows to spare after them


def on_both(*formats):
    """Every format in plain JAX, and these on Hopper."""
    cases = [pytest.param("jax", format, marks=pytest.mark.slow) for format in FORMATS]
    cases += [pytest.param("cutlass", format, marks=HOPPER) for format in formats]
    return pytest.mark.parametrize(("backend", "format"), cases)


def converted(weights, backend):
    weights = ExpertWeights.from_torch(weights)
    return weights.prepare() if backend == "cutlass" else weights


def layer_inputs(tokens, experts=8, dtype=torch.bfloat16):
    return oracle.randn(tokens, 128, seed=tokens, dtype=dtype), oracle.randn(tokens, experts, seed=1)


def matmul_inputs(rows=300):
    lhs, rhs = oracle.randn(rows, 128, dtype=torch.bfloat16), oracle.random_weights("dense", 8, 256, 128)
    return from_torch(lhs), from_torch(rhs.data.mT), jnp.array(SIZES)


@on_both("dense", "nvfp4")
def test_fused_moe(backend, format):
    w13, w2 = oracle.random_experts(format)
    weights = converted(w13, backend), converted(w2, backend)
    run = jax.jit(lambda *arguments: fused_moe(*arguments, TOP_2, backend=backend))
    libraries = set()
    for tokens in (3, 200) if backend == "cutlass" else (37,):
        x, logits = layer_inputs(tokens)
        y = run(from_torch(x), from_torch(logits), *weights)
        oracle.assert_close(to_torch("y", y), oracle.moe(x, logits, w13, w2, TOP_2), oracle.tolerance(format))
        libraries.add(handler.library_name.cache_info().misses)
    assert len(libraries) == 1


@on_both()
def test_grouped_mm_of_expert_weights(backend, format):
    a, weights = (
        oracle.randn(300, 128, dtype=torch.bfloat16),
        oracle.random_weights(format, 8, 256, 128, bias=True),
    )
    run = jax.jit(lambda *arguments: grouped_mm(*arguments, activation=oracle.SILU, backend=backend))
    y = run(from_torch(a), converted(weights, backend), jnp.array(SIZES))
    expected = oracle.grouped_mm(a, weights, torch.tensor(SIZES).cumsum(0).tolist(), oracle.SILU)
    oracle.assert_close(to_torch("y", y), expected)


@pytest.mark.parametrize("backend", ["auto", pytest.param("cutlass", marks=HOPPER)])
def test_grouped_mm_matches_ragged_dot(backend):
    lhs, rhs, sizes = matmul_inputs()
    y = jax.jit(lambda a, b, sizes: grouped_mm(a + a, b, sizes, backend=backend) / 2)(lhs, rhs, sizes)
    expected = jax.lax.ragged_dot(lhs, rhs, sizes, preferred_element_type=jnp.float32)
    grouped = sum(SIZES)
    assert y.dtype == lhs.dtype and not y[grouped:].any()
    oracle.assert_close(to_torch("y", y[:grouped]), to_torch("expected", expected[:grouped]).double(), 0.004)


@pytest.mark.gpu
@pytest.mark.hopper
def test_hopper_calls_are_custom_calls_that_reuse_donated_buffers():
    w13, w2 = map(ExpertWeights.from_torch, oracle.random_experts("dense"))
    x, logits = map(from_torch, layer_inputs(200))
    expected, address = fused_moe(x, logits, w13, w2, TOP_2), x.unsafe_buffer_pointer()
    run = jax.jit(lambda *arguments: fused_moe(*arguments, TOP_2, in_place=True), donate_argnums=0)
    program = run.lower(x, logits, w13, w2).compile().as_text()
    assert handler.TARGET in program and "python_gpu_callback" not in program and " copy(" not in program
    y = run(x, logits, w13, w2)
    assert y.unsafe_buffer_pointer() == address and (y == expected).all()

    lhs, rhs, sizes = matmul_inputs()
    with pytest.warns(FallbackWarning, match="float32"):
        wide = grouped_mm(lhs, rhs, sizes, preferred_element_type=jnp.float32)
    on_cpu = jax.jit(grouped_mm)(*jax.device_put((lhs, rhs, sizes), jax.devices("cpu")[0]))
    oracle.assert_close(to_torch("y", on_cpu), to_torch("wide", wide).double())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("routing", "activation", "options"),
    [
        (
            Routing(2, scoring="sigmoid", groups=4, top_groups=2, scale=2.5, bias=oracle.randn(8)),
            oracle.SILU,
            {},
        ),
        (Routing(3, groups=2, renormalize=False), Activation("gelu_tanh", limit=1), {"dtype": torch.float16}),
        (
            Routing(1, scoring="sigmoid", renormalize=False, weight_input=True),
            Activation("relu2", gated=False),
            {},
        ),
        (TOP_2, Activation("swiglu_oai"), {"bias": True, "interleaved": True}),
        (TOP_2, Activation("swiglu_step", limit=0.7), {}),
        (TOP_2, oracle.activation("situ"), {}),
    ],
    ids=["deepseek", "groups", "llama4", "gpt-oss", "step", "situ"],
)
def test_plain_jax_follows_every_option(routing, activation, options):
    w13, w2 = oracle.random_experts("dense", gated=activation.gated, **options)
    x, logits = layer_inputs(12, dtype=w13.data.dtype)
    run = jax.jit(lambda *arguments: fused_moe(*arguments, routing, activation=activation, backend="jax"))
    y = run(
        from_torch(x.view(3, 4, -1)),
        from_torch(logits.view(3, 4, -1)),
        *map(ExpertWeights.from_torch, (w13, w2)),
    )
    oracle.assert_close(to_torch("y", y).view(12, -1), oracle.moe(x, logits, w13, w2, routing, activation))


@pytest.mark.slow
def test_ranks_with_an_expert_map_sum_to_the_layer():
    (w13, w2), (x, logits) = oracle.random_experts("fp8-channel"), layer_inputs(20)
    stacked = jax.tree.map(
        lambda a: a.reshape(2, 4, *a.shape[1:]), [*map(ExpertWeights.from_torch, (w13, w2))]
    )
    maps = jnp.array([[0, 1, 2, 3, -1, -1, -1, -1], [-1, -1, -1, -1, 0, 1, 2, 3]], jnp.int32)

    def rank(part):
        return fused_moe(
            from_torch(x), from_torch(logits), *part[0], TOP_2, expert_map=part[1], backend="jax"
        )

    y = jax.lax.map(rank, (stacked, maps)).astype(jnp.float32).sum(0)
    oracle.assert_close(to_torch("y", y), oracle.moe(x, logits, w13, w2, TOP_2))


@pytest.mark.parametrize("format", FORMATS[1:])
def test_constructors_take_what_checkpoints_store(format):
    weights = oracle.random_weights(format, 2, 256, 128, bias=True)
    given = {name: from_torch(tensor) for name, tensor in weights.tensors().items()}
    made = getattr(ExpertWeights, weights.format)(**given)
    assert made._native().spec() == weights.spec()
    assert all((getattr(made, name) == array).all() for name, array in given.items())


def test_pickles_from_before_zero_points_load():
    weights = ExpertWeights.from_torch(oracle.random_weights("int8-channel", 2, 8, 16))
    del vars(weights)["zero_point"]
    loaded = pickle.loads(pickle.dumps(weights))
    assert loaded.zero_point is None and len(jax.tree.leaves(loaded)) == 2
    assert (loaded.data == weights.data).all() and loaded._native().spec() == weights._native().spec()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8], ids=str)
def test_empty_arrays_keep_their_shape_and_dtype(dtype):
    back = to_torch("scale", from_torch(torch.empty(2, 0, 4, dtype=dtype)))
    assert (back.shape, back.dtype) == ((2, 0, 4), dtype)


def test_bad_input_is_named():
    lhs, rhs, sizes = matmul_inputs()
    w13, w2 = map(ExpertWeights.from_torch, oracle.random_experts("dense"))
    cut = jax.tree.map(lambda array: array[:, :64], w13)
    for error, message, call in [
        (ValueError, "lhs: expected shape", lambda: grouped_mm(lhs[:, :64], rhs, sizes)),
        (ValueError, "group_sizes: expected shape", lambda: grouped_mm(lhs, rhs, sizes[:3])),
        (ValueError, "out: expected shape", lambda: grouped_mm(lhs, rhs, sizes, out=lhs)),
        (ValueError, "whole experts of 256 by 128", lambda: grouped_mm(lhs, cut, sizes)),
        (NotImplementedError, "group_offset", lambda: grouped_mm(lhs, rhs, sizes, group_offset=sizes)),
        (TypeError, "w13: expected", lambda: fused_moe(lhs, lhs[:, :8], rhs, w2, TOP_2)),
        (ValueError, "or an expert_map", lambda: fused_moe(lhs, lhs[:, :9], w13, w2, TOP_2)),
        (
            Declined,
            "batch invariant",
            lambda: fused_moe(lhs, lhs[:, :8], w13, w2, TOP_2, batch_invariant=True, backend="jax"),
        ),
        (ValueError, "transposed: expected True", lambda: ExpertWeights.dense(rhs, transposed="false")),
        (TypeError, "outside jax.jit", lambda: jax.jit(lambda a: ExpertWeights.quantize(a, "nvfp4"))(rhs)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert grouped_mm(lhs[:0], rhs, 0 * sizes).shape == (0, 256)
    assert fused_moe(lhs[:0], lhs[:0, :8], w13, w2, TOP_2).shape == (0, 128)
