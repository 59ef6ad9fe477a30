"""The same operations in plain JAX. Quantised weights are decoded to the activations' dtype."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from ...formats import traits
from ...spec.activation import IDENTITY, Activation
from ...spec.problems import LayerProblem
from ...spec.routing import RoutingSpec
from .weights import ExpertWeights

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FUNCTIONS: dict[str, Callable[[Array, Any], Array]] = {
    "silu": lambda x, _: nn.silu(x),
    "gelu": lambda x, _: nn.gelu(x, approximate=False),
    "gelu_tanh": lambda x, _: nn.gelu(x, approximate=True),
    "relu": lambda x, _: nn.relu(x),
    "relu2": lambda x, _: nn.relu(x) ** 2,
    "swiglu_oai": lambda x, f: x * nn.sigmoid(f.alpha * x),
    "swiglu_step": lambda x, f: jnp.minimum(nn.silu(x), f.limit),
    "situ": lambda x, f: f.gate_cap * jnp.tanh(x / f.gate_cap) * nn.sigmoid(x),
    "sigmoid": lambda x, _: nn.sigmoid(x),
    "tanh": lambda x, _: jnp.tanh(x),
    "hardswish": lambda x, _: nn.hard_swish(x),
    "leaky_relu": lambda x, f: nn.leaky_relu(x, f.alpha),
    "identity": lambda x, _: x,
}


def _per_row(weights: ExpertWeights, scale: Array) -> Array:
    """Spreads a scale for each expert, half or row over `[E, N, 1]`."""
    scale = scale.reshape(len(scale), -1)
    repeats = weights.shape[1] // scale.shape[1]
    return (jnp.tile(scale, repeats) if weights.interleaved else scale.repeat(repeats, 1))[..., None]


def _nibbles(packed: Array) -> Array:
    return jnp.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)


_CODES: dict[str, Callable[[Array], Array]] = {
    "native": lambda data: data,
    "e2m1": lambda data: jnp.array([*_E2M1, *(-value for value in _E2M1)])[_nibbles(data)],
    "uint4": _nibbles,
}
_GROUP_SCALES: dict[str, Callable[[Array], Array]] = {
    "e4m3": lambda scale: lax.bitcast_convert_type(scale, jnp.float8_e4m3fn),
    "e8m0": lambda scale: lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu),
    "float": lambda scale: scale,
}


def _decode(weights: ExpertWeights) -> Array:
    """float32 `[E, N, K]`."""
    format, (_, n, k), block = traits(weights.format), weights.shape, weights.block
    values = _CODES[format.codes](weights.data).astype(jnp.float32)
    if format.group_scale is not None:
        groups = _GROUP_SCALES[format.group_scale](jnp.asarray(weights.scale)).astype(jnp.float32)
        zero = format.zero_point if weights.zero_point is None else weights.zero_point[..., None]
        values = ((values.reshape(*groups.shape, -1) - zero) * groups[..., None]).reshape(values.shape)
    if format.float_scale not in format.tensors:
        return values
    scale = getattr(weights, format.float_scale)
    grid = scale.repeat(block[0], 1).repeat(block[1], 2)[:, :n, :k] if block else _per_row(weights, scale)
    return values * grid


def _activate(activation: Activation, rows: Array, interleaved: bool) -> Array:
    limit, gate = activation.limit, rows
    if activation.gated:
        gate, up = (rows[:, 0::2], rows[:, 1::2]) if interleaved else jnp.split(rows, 2, 1)
    capped = gate if limit is None or activation.name == "swiglu_step" else jnp.minimum(gate, limit)
    result = _FUNCTIONS[activation.name](capped, activation)
    if not activation.gated:
        return result
    up = up if limit is None else up.clip(-limit, limit)
    up = up if (cap := activation.up_cap) is None else cap * jnp.tanh(up / cap)
    return result * (up + 1 if activation.name == "swiglu_oai" else up)


def project(
    a: Array, weights: ExpertWeights, sizes: Array, activation: Activation, precision: Any = None
) -> Array:
    """In float32. Rows after the last group are zero."""
    matrices = _decode(weights).astype(a.dtype) if traits(weights.format).is_quantized else weights.data
    matrices = matrices if weights.transposed else matrices.swapaxes(1, 2)
    rows = lax.ragged_dot(a, matrices, sizes, precision, jnp.float32)
    groups = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(a)), side="right")
    if weights.bias is not None:
        rows += weights.bias.take(groups, 0, mode="clip").astype(jnp.float32)
    return jnp.where(groups[:, None] < len(sizes), _activate(activation, rows, weights.interleaved), 0)


def _best(keys: Array, count: int) -> Array:
    """Ties go to the lower index, and NaN ranks as minus infinity."""
    return lax.top_k(jnp.where(jnp.isnan(keys), -jnp.inf, jnp.where(keys == 0, 0, keys)), count)[1]


def _route(spec: RoutingSpec, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    logits = jnp.nan_to_num(logits.astype(jnp.float32), nan=jnp.finfo(jnp.float32).min)
    rules = {"softmax": nn.softmax, "sigmoid": nn.sigmoid, "sqrtsoftplus": lambda x: jnp.sqrt(nn.softplus(x))}
    scores = rules[spec.scoring](logits)
    keys = logits if bias is None else scores + bias
    if spec.top_groups < spec.groups:
        size = spec.experts // spec.groups
        grouped = jnp.where(jnp.isnan(keys), -jnp.inf, keys).reshape(-1, spec.groups, size)
        worth = lax.top_k(grouped, 1 if bias is None else min(2, size))[0].sum(-1)
        kept = _best(worth, spec.top_groups).sort()
        eligible = (kept[..., None] * size + jnp.arange(size)).reshape(len(keys), -1)
        ids = jnp.take_along_axis(eligible, _best(jnp.take_along_axis(keys, eligible, 1), spec.top_k), 1)
    else:
        ids = _best(keys, spec.top_k)
    weights = jnp.take_along_axis(scores, ids, 1)
    if spec.renormalize:
        weights /= jnp.maximum(weights.sum(1, keepdims=True), jnp.finfo(jnp.float32).tiny)
    return weights * spec.scale, ids


def moe(problem: LayerProblem, x: Array, logits: Array, *rest: Any) -> Array:
    w13, w2, score_bias, expert_map = rest
    assert problem.routing is not None
    experts, top_k = problem.w2.experts, problem.top_k
    weights, ids = (array.reshape(-1) for array in _route(problem.routing, logits, score_bias))
    ids = ids if expert_map is None else expert_map[ids]
    ids = jnp.where((ids >= 0) & (ids < experts), ids, experts)  # other ranks' pairs sort last
    order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=experts + 1)[:-1].astype(jnp.int32)
    weights = jnp.where(ids < experts, weights, 0)[order, None]
    rows = x[order // top_k]
    if problem.weight_input:
        rows = (rows * weights).astype(x.dtype)
    rows = project(rows, w13, sizes, problem.activation).astype(x.dtype)
    rows = project(rows, w2, sizes, IDENTITY)
    rows = (rows if problem.weight_input else rows * weights)[jnp.argsort(order)]
    return rows.reshape(len(x), top_k, -1).sum(1).astype(x.dtype)
