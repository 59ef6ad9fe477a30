"""Checks a call when it is traced, and chooses between the kernels and plain JAX."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...common.checks import FLOATS, INTEGERS, check_choice, check_tensor, check_type, check_width
from ...common.errors import Declined, FallbackWarning
from ...cutlass.gpu import Gpu
from ...formats.base import CHECKPOINT
from ...spec.activation import SILU, Activation, as_activation
from ...spec.problems import MatmulProblem, Options, layer_problem
from ...spec.routing import Routing
from ...spec.switches import switch
from ...spec.tokens import MAX_ROWS, Grouped
from . import arrays, device, kernels, plain
from .weights import ExpertWeights

_BACKENDS = ("auto", "cutlass", "jax")

Function = Callable[..., jax.Array]


def _choose(
    backend: str, build: Callable[[Gpu], Function], fallback: Function, *weights: ExpertWeights
) -> Function:
    """Plain JAX cannot read repacked weights."""
    check_choice("backend", backend, _BACKENDS)
    repacked = any(matrices.layout != CHECKPOINT for matrices in weights)
    if backend == "jax":
        if repacked:
            raise Declined("the jax back end cannot serve this: the weights were repacked by prepare()")
        return fallback
    gpu = None
    try:
        kernel = build(gpu := device.hopper())
    except Declined as reason:
        if backend == "cutlass" or repacked:
            raise Declined(f"the cutlass back end cannot serve this: {reason}") from None
        if gpu is not None:
            warnings.warn(f"moe_kernels falls back to plain JAX ({reason})", FallbackWarning, stacklevel=3)
        return fallback
    if backend == "cutlass" or repacked:
        return kernel
    # Arrays may yet lie on the CPU of a machine with Hoppers.
    return lambda *operands: jax.lax.platform_dependent(*operands, cuda=kernel, default=fallback)


def grouped_mm(
    lhs: jax.Array,
    rhs: jax.Array | ExpertWeights,
    group_sizes: jax.Array,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    activation: Activation | str | None = None,
    out: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`jax.lax.ragged_dot`: `lhs [M, K]` times `rhs [G, K, N]`, or `ExpertWeights [G, N, K]` transposed.

    Rows after the last group are zero. A string `activation` is elementwise; a gated `Activation` halves
    N. The result takes the memory of `out`, if that is donated or no longer needed.
    """
    if group_offset is not None:
        raise NotImplementedError("group_offset: not supported, as in jax.lax.ragged_dot")
    activation = as_activation(activation)
    if not isinstance(rhs, ExpertWeights):
        check_tensor("rhs", arrays.outline("rhs", rhs), FLOATS, ("G", "K", "N"))
        check_tensor("lhs", arrays.outline("lhs", lhs), FLOATS)
        common = jnp.result_type(lhs, rhs)
        lhs, rhs = lhs.astype(common), ExpertWeights.dense(rhs.astype(common), transposed=True)
    a, weights, sizes = arrays.outline("lhs", lhs), rhs._native(), arrays.outline("group_sizes", group_sizes)
    check_tensor("lhs", a, (own,) if (own := weights._token_dtype) else FLOATS, ("M", weights.shape[2]))
    check_tensor("group_sizes", sizes, INTEGERS, weights.shape[:1])
    if len(a) > MAX_ROWS:
        raise ValueError(f"lhs: expected no more rows than the limit of {MAX_ROWS}, got {len(a)}")
    dtype = lhs.dtype if preferred_element_type is None else preferred_element_type
    like = jax.ShapeDtypeStruct(Grouped(a, sizes).result_shape(weights.shape, a.device, activation), dtype)
    out_dtype = arrays.torch_dtype("preferred_element_type", like)  # type: ignore[arg-type]
    check_choice("preferred_element_type", out_dtype, FLOATS)
    if out is not None:
        check_tensor("out", arrays.outline("out", out), (out_dtype,), like.shape)
    if not len(a):
        return jnp.zeros(like.shape, like.dtype)

    def fallback(a: jax.Array, weights: ExpertWeights, sizes: jax.Array, _: object) -> jax.Array:
        return plain.project(a, weights, sizes, activation, precision).astype(like.dtype)

    problem = MatmulProblem(torch.device("meta"), a.dtype, out_dtype, weights.spec(), activation)
    run = _choose(backend, lambda gpu: kernels.matmul(problem, gpu), fallback, rhs)
    result = run(lhs, rhs, group_sizes.astype(jnp.int32), out)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def fused_moe(
    x: jax.Array,
    router_logits: jax.Array,
    w13: ExpertWeights,
    w2: ExpertWeights,
    routing: Routing,
    *,
    activation: Activation = SILU,
    score_bias: jax.Array | None = None,
    expert_map: jax.Array | None = None,
    activation_precision: str | None = None,
    batch_invariant: bool = False,
    in_place: bool = False,
    backend: str = "auto",
) -> jax.Array:
    """As `moe_kernels.fused_moe`. `score_bias` is `Routing`'s bias as an array, so that it can be traced.

    With `in_place`, the result takes the memory of `x`, if that is donated or no longer needed.
    """
    for name, weights in (("w13", w13), ("w2", w2)):
        if not isinstance(weights, ExpertWeights):
            raise TypeError(f"{name}: expected {__package__}.ExpertWeights, got {type(weights)}")
    check_type("routing", routing, Routing)
    if routing.table is not None or routing.expert_scale is not None:
        raise NotImplementedError("routing: the JAX adapter takes neither a table nor an expert_scale")
    batch_invariant, in_place = switch("batch_invariant", batch_invariant), switch("in_place", in_place)
    up, down, tokens = w13._native(), w2._native(), arrays.outline("x", x)
    logits = arrays.outline("router_logits", router_logits)
    experts = check_width("router_logits", logits)
    check_tensor("x", tokens, FLOATS, (*x.shape[:-1], down.shape[1]))
    check_tensor("router_logits", logits, FLOATS, (*x.shape[:-1], experts))
    if expert_map is not None:
        check_tensor("expert_map", arrays.outline("expert_map", expert_map), (torch.int32,), (experts,))
    elif experts != down.shape[0]:
        raise ValueError(f"router_logits: expected {down.shape[0]} experts, or an expert_map, got {experts}")
    if routing.bias is not None:
        if score_bias is not None:
            raise ValueError("score_bias: given twice, here and in routing")
        score_bias = arrays.from_torch(routing.bias)
    if score_bias is not None:
        check_tensor("score_bias", arrays.outline("score_bias", score_bias), FLOATS, (experts,))
        score_bias = score_bias.astype(jnp.float32)
    spec = dataclasses.replace(routing.spec(experts), has_bias=score_bias is not None)
    options = Options(activation, routing.weight_input, activation_precision, batch_invariant, "cutlass")
    problem = layer_problem(tokens.dtype, up, down, routing.top_k, spec, options)
    if not x.size:
        return jnp.asarray(x)

    def build(gpu: Gpu) -> Function:
        kernel = kernels.layer(problem, gpu)
        return lambda *operands: kernel(*operands, in_place)

    if batch_invariant and backend == "jax":
        raise Declined("the jax back end cannot serve this: XLA's matmuls are not batch invariant")
    backend = "cutlass" if batch_invariant and backend == "auto" else backend
    run = _choose(backend, build, lambda *operands: plain.moe(problem, *operands), w13, w2)
    flat = x.reshape(-1, x.shape[-1]), router_logits.reshape(-1, experts)
    return run(*flat, w13, w2, score_bias, expert_map).reshape(x.shape)
