"""The `torch.library` operations, through which compilers, tracers and autograd see our kernels.

Exported programs store these schemas: an argument may be added at the end, with a default, and none
may change. Plain eager inference does not come this way, since the dispatcher would double its cost.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..common.checks import FLOATS, INTEGERS, check_tensor
from ..common.torch_internals import dispatch_modes, in_forward_ad, is_jit_tracing
from ..formats.base import TENSOR_NAMES
from ..spec.activation import Activation
from ..spec.arrival import arrival_of
from ..spec.norm import NORM_TENSORS, ExpertNorm
from ..spec.problems import Options
from ..spec.routing import ROUTING_TENSORS, Routing
from ..spec.tokens import Batched, Chosen, Grouped, LayerTokens, Scored, check_token_ids
from ..spec.weights import ExpertWeights
from .runner import layer_runner, matmul_runner, matmul_shape

_WEIGHT_FIELDS = (*TENSOR_NAMES, "format", "layout", "interleaved")
_ACTIVATION_FIELDS = ("gated", "alpha", "limit", "gate_cap", "up_cap")
_ROUTING_FIELDS = ("top_k", "scoring", "renormalize", "groups", "top_groups", "scale")
_OPTIONS = {
    "weight_input": "weight_input",
    "activation_precision": "precision",
    "batch_invariant": "batch_invariant",
    "backend": "backend",
    "norm_eps": "norm_eps",
}
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_INFERENCE_ONLY = "moe_kernels is for inference only: its operations have no derivative"


def is_observed(*tensors: torch.Tensor | None) -> bool:
    """Whether anything in PyTorch needs to see a call on these tensors."""
    if is_compiling() or dispatch_modes() or is_jit_tracing():
        return True
    may_be_dual = in_forward_ad()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN:
            if isinstance(tensor, torch.Tensor):
                return True
        elif (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_meta:
            return True
        elif may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(_INFERENCE_ONLY)
    return False


# Each description crosses the dispatcher as plain arguments: it has a schema, a writer and a reader.
Arguments = dict[str, Any]  # by their names in the schema


def _weights_schema(side: str) -> str:
    return (
        f"Tensor {side}_data, Tensor? {side}_scale, Tensor? {side}_global_scale, Tensor? {side}_bias, "
        f"Tensor? {side}_input_scale, str {side}_format, str {side}_layout, int[] {side}_shape, "
        f"int[] {side}_block, bool {side}_interleaved"
    )


def _write_weights(side: str, weights: ExpertWeights) -> Arguments:
    sizes = {f"{side}_shape": list(weights.shape), f"{side}_block": list(weights.block or (0, 0))}
    return {f"{side}_{name}": getattr(weights, name) for name in _WEIGHT_FIELDS} | sizes


def _read_weights(side: str, given: Arguments) -> ExpertWeights:
    fields, block = {name: given[f"{side}_{name}"] for name in _WEIGHT_FIELDS}, given[f"{side}_block"]
    return ExpertWeights(
        shape=tuple(given[f"{side}_shape"]), block=tuple(block) if block[0] else None, **fields
    )


ACTIVATION_SCHEMA = "str activation, bool gated, float? alpha, float? limit"
CAPS_SCHEMA = "float? gate_cap=None, float? up_cap=None"


def write_activation(activation: Activation) -> Arguments:
    return {"activation": activation.name} | {name: getattr(activation, name) for name in _ACTIVATION_FIELDS}


def read_activation(given: Arguments) -> Activation:
    return Activation(given["activation"], **{name: given[name] for name in _ACTIVATION_FIELDS})


_LAYER_SCHEMA = (
    f"{_weights_schema('w13')}, {_weights_schema('w2')}, {ACTIVATION_SCHEMA}, "
    "bool weight_input, str? activation_precision, bool batch_invariant, str backend"
)
_LAYER_END = (
    f"Tensor? w13_zero_point=None, Tensor? w2_zero_point=None, {CAPS_SCHEMA}, "
    "float? norm_eps=None, Tensor? norm_weight=None, Tensor? norm_input_weight=None"
)
_FP8_TOKENS = "Tensor? x_scale=None, ScalarType? out_dtype=None"


def _write_layer(w13: ExpertWeights, w2: ExpertWeights, options: Options) -> Arguments:
    weights = _write_weights("w13", w13) | _write_weights("w2", w2)
    settings = {name: getattr(options, field) for name, field in _OPTIONS.items()}
    return weights | write_activation(options.activation) | settings


def _read_layer(given: Arguments) -> tuple[ExpertWeights, ExpertWeights, Options]:
    options = Options(read_activation(given), **{field: given[name] for name, field in _OPTIONS.items()})
    return _read_weights("w13", given), _read_weights("w2", given), options


def _read_norm(given: Arguments) -> ExpertNorm | None:
    if given["norm_eps"] is None:
        return None
    return ExpertNorm(given["norm_eps"], **{name: given[f"norm_{name}"] for name in NORM_TENSORS})


@torch.library.custom_op("moe_kernels::refuse_backward", mutates_args=())
def _refuse_backward(grad: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """An operation, so that it raises when a backward pass runs and not when one is merely traced."""
    raise NotImplementedError(_INFERENCE_ONLY)


_refuse_backward.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


def note_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.wanted = [(x.shape, x.dtype) if getattr(x, "requires_grad", False) else None for x in inputs]


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return tuple(wanted and _refuse_backward(grad, *wanted) for wanted in ctx.wanted)


def define(name: str, schema: str, real: Callable[..., torch.Tensor], fake: Callable[..., Any]) -> None:
    schema = f"({schema}) -> Tensor"
    count = schema.count(",") + 1

    def whole(function: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch leaves out the last arguments where they have their defaults, which are all None."""
        return lambda *arguments: function(*arguments, *[None] * (count - len(arguments)))

    operation = torch.library.custom_op(f"moe_kernels::{name}", whole(real), mutates_args=(), schema=schema)
    operation.register_fake(whole(fake))
    operation.register_autograd(backward, setup_context=note_inputs)


def by_name(name: str, schema: str, real: Callable[..., torch.Tensor], fake: Callable[..., Any]) -> list[str]:
    """As `define`, for functions of `Arguments`. Returns the names in their order."""
    names = [argument.split()[-1].partition("=")[0] for argument in schema.split(",")]

    def named(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(dict(zip(names, arguments, strict=True)))

    define(name, schema, named(real), named(fake))
    return names


def _run_moe(given: Arguments) -> torch.Tensor:
    (w13, w2, options), x, logits = _read_layer(given), given["x"], given["router_logits"]
    tensors = {field: given[name] for name, field in ROUTING_TENSORS.items()}
    routing = Routing(**tensors, **{name: given[name] for name in _ROUTING_FIELDS})
    runner = layer_runner(x.dtype, w13, w2, routing.top_k, routing, logits.shape[-1], options)
    tokens = Scored.by(routing, x, given["expert_map"], logits, given["token_ids"], _read_norm(given))
    return runner.run(tokens, (w13, w2))


def _run_unrouted(given: Arguments, tokens: Chosen | Batched, top_k: int) -> torch.Tensor:
    (w13, w2, options), x = _read_layer(given), tokens.x
    tokens.norm, tokens.x_scale = _read_norm(given), given["x_scale"]
    arrival = arrival_of(x, tokens.x_scale, batched=isinstance(tokens, Batched))
    runner = layer_runner(given["out_dtype"] or x.dtype, w13, w2, top_k, None, 0, options, arrival)
    return runner.run(tokens, (w13, w2))


def _run_experts(given: Arguments) -> torch.Tensor:
    tokens = Chosen(given["x"], given["expert_map"], given["weights"], given["ids"])
    return _run_unrouted(given, tokens, tokens.ids.shape[-1])


def _run_batched(given: Arguments) -> torch.Tensor:
    return _run_unrouted(given, Batched(given["x"], given["counts"], given["expected_rows"]), 1)


def _fake_layer(given: Arguments) -> torch.Tensor:
    """Also runs when only some tensors are on the meta device, which must not pass for a result."""
    x = given["x"]
    for tensor in given.values():
        if isinstance(tensor, torch.Tensor) and tensor.device != x.device:
            raise ValueError(
                f"x: expected a tensor on {tensor.device} like the others, got one on {x.device}"
            )
    return x.new_empty(x.shape, dtype=given.get("out_dtype"))


def _read_matmul(given: Arguments) -> tuple[Grouped, ExpertWeights, Activation]:
    return Grouped(given["a"], given["offs"]), _read_weights("b", given), read_activation(given)


def _run_matmul(given: Arguments) -> torch.Tensor:
    tokens, weights, activation = _read_matmul(given)
    runner = matmul_runner(tokens, weights, activation, given["out_dtype"], given["backend"])
    return runner.run(tokens, (weights,))


def _fake_matmul(given: Arguments) -> torch.Tensor:
    return given["a"].new_empty(matmul_shape(*_read_matmul(given)), dtype=given["out_dtype"])


by_name(
    "fused_moe",
    f"Tensor x, Tensor router_logits, Tensor? expert_map, {_LAYER_SCHEMA}, Tensor? score_bias, int top_k, "
    f"str scoring, bool renormalize, int groups, int top_groups, float scale, {_LAYER_END}, "
    "Tensor? expert_scale=None, Tensor? routing_table=None, Tensor? token_ids=None",
    _run_moe,
    _fake_layer,
)
by_name(
    "fused_experts",
    f"Tensor x, Tensor weights, Tensor ids, Tensor? expert_map, {_LAYER_SCHEMA}, {_LAYER_END}, {_FP8_TOKENS}",
    _run_experts,
    _fake_layer,
)
by_name(
    "batched_experts",
    f"Tensor x, Tensor counts, SymInt? expected_rows, {_LAYER_SCHEMA}, {_LAYER_END}, {_FP8_TOKENS}",
    _run_batched,
    _fake_layer,
)
_MATMUL_NAMES = by_name(
    "grouped_mm",
    f"Tensor a, Tensor? offs, {_weights_schema('b')}, {ACTIVATION_SCHEMA}, ScalarType out_dtype, "
    f"str backend, Tensor? b_zero_point=None, {CAPS_SCHEMA}",
    _run_matmul,
    _fake_matmul,
)


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    check_tensor("out", out, (result.dtype,), result.shape, result.device)
    return out.copy_(result)


def call_layer(
    tokens: LayerTokens,
    w13: ExpertWeights,
    w2: ExpertWeights,
    routing: Any,
    options: Options,
    out: Any,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`routing` matters for logits alone, and the result's `dtype` for fp8 tokens."""
    layer = _write_layer(w13, w2, options)
    if tokens.x_scale is None:
        check_tensor("x", tokens.x, FLOATS)
    else:
        layer |= {"x_scale": tokens.x_scale, "out_dtype": dtype}
    if tokens.norm is not None:
        layer |= {f"norm_{name}": getattr(tokens.norm, name) for name in NORM_TENSORS}
    if isinstance(tokens, Batched):
        check_tensor("counts", tokens.counts, INTEGERS)
        result = torch.ops.moe_kernels.batched_experts(tokens.x, tokens.counts, tokens.expected_rows, **layer)
        return deliver(result, out)
    layer["expert_map"] = tokens.expert_map
    if isinstance(tokens, Chosen):
        return deliver(
            torch.ops.moe_kernels.fused_experts(tokens.x, tokens.weights, tokens.ids, **layer), out
        )
    layer |= {name: getattr(routing, name) for name in _ROUTING_FIELDS}
    layer |= {name: getattr(routing, field) for name, field in ROUTING_TENSORS.items()}
    layer |= {"scale": float(routing.scale), "token_ids": tokens.token_ids}
    if tokens.table is not None:
        check_token_ids(tokens.token_ids, tokens.x.shape[:-1], tokens.x.device)
    return deliver(torch.ops.moe_kernels.fused_moe(tokens.x, tokens.logits, **layer), out)


def matmul_arguments(
    tokens: Grouped, weights: ExpertWeights, activation: Activation, out_dtype: torch.dtype, request: str
) -> tuple[Any, ...]:
    """Those of `torch.ops.moe_kernels.grouped_mm`, in their order."""
    given = {"a": tokens.x, "offs": tokens.ends, "out_dtype": out_dtype, "backend": request}
    given |= _write_weights("b", weights) | write_activation(activation)
    return tuple(given[name] for name in _MATMUL_NAMES)
