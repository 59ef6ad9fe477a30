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
from ..spec.activation import Activation
from ..spec.arrival import arrival_of
from ..spec.linear import Linear
from ..spec.problems import Options
from ..spec.routing import ROUTING_TENSORS, Routing
from ..spec.shared import stacks_of
from ..spec.tokens import Batched, Chosen, Grouped, LayerTokens, Scored, check_token_ids
from ..spec.weights import ExpertWeights
from . import logits as router_gemm
from .runner import layer_runner, matmul_runner, matmul_shape
from .schemas import (
    ACTIVATION_SCHEMA,
    CAPS_SCHEMA,
    FP8_TOKENS,
    LAYER_END,
    LAYER_SCHEMA,
    LORA_SCHEMA,
    ROUTING_FIELDS,
    SHARED_SCHEMA,
    Arguments,
    read_activation,
    read_layer,
    read_lora,
    read_norm,
    read_shared,
    read_weights,
    weights_schema,
    write_activation,
    write_layer,
    write_lora,
    write_norm,
    write_routing,
    write_shared,
    write_weights,
)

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


@torch.library.custom_op("moe_kernels::refuse_backward", mutates_args=())
def _refuse_backward(grad: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """An operation, so that it raises when a backward pass runs and not when one is merely traced."""
    raise NotImplementedError(_INFERENCE_ONLY)


_refuse_backward.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


def _wanted(given: Any) -> Any:
    """The shape and dtype of its gradient, if it needs one; a list of those for a list of tensors."""
    if isinstance(given, list | tuple) and given and isinstance(given[0], torch.Tensor):
        return list(map(_wanted, given))
    return (given.shape, given.dtype) if getattr(given, "requires_grad", False) else None


def note_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.wanted = list(map(_wanted, inputs))


def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    def refuse(wanted: Any) -> Any:
        return (
            list(map(refuse, wanted))
            if isinstance(wanted, list)
            else wanted and _refuse_backward(grad, *wanted)
        )

    return tuple(map(refuse, ctx.wanted))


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
    (w13, w2, options), x, logits = read_layer(given), given["x"], given["router_logits"]
    tensors = {field: given[name] for name, field in ROUTING_TENSORS.items()}
    routing = Routing(**tensors, **{name: given[name] for name in ROUTING_FIELDS})
    tokens = Scored.by(routing, x, given["expert_map"], logits, given["token_ids"], read_norm(given))
    tokens.shared = shared = read_shared(given) if "shared_fields" in given else None
    call = routing.top_k, routing, logits.shape[-1], options
    runner = layer_runner(x.dtype, w13, w2, *call, shared=shared, lora_rank=read_lora(given, tokens))
    return runner.run(tokens, stacks_of(w13, w2, shared))


def _run_unrouted(given: Arguments, tokens: Chosen | Batched, top_k: int, lora_rank: int = 0) -> torch.Tensor:
    (w13, w2, options), x = read_layer(given), tokens.x
    tokens.norm, tokens.x_scale = read_norm(given), given["x_scale"]
    arrival = arrival_of(x, tokens.x_scale, batched=isinstance(tokens, Batched))
    dtype = given["out_dtype"] or x.dtype
    return layer_runner(dtype, w13, w2, top_k, None, 0, options, arrival, None, lora_rank).run(
        tokens, (w13, w2)
    )


def _run_experts(given: Arguments) -> torch.Tensor:
    tokens = Chosen(given["x"], given["expert_map"], given["weights"], given["ids"])
    return _run_unrouted(given, tokens, tokens.ids.shape[-1], read_lora(given, tokens))


def _run_batched(given: Arguments) -> torch.Tensor:
    return _run_unrouted(given, Batched(given["x"], given["counts"], given["expected_rows"]), 1)


def _check_devices(x: torch.Tensor, *others: Any) -> None:
    """A fake also runs when only some tensors are on the meta device, which must not pass for a result."""
    for tensor in others:
        if isinstance(tensor, torch.Tensor) and tensor.device != x.device:
            raise ValueError(
                f"x: expected a tensor on {tensor.device} like the others, got one on {x.device}"
            )


def _fake_layer(given: Arguments) -> torch.Tensor:
    _check_devices(x := given["x"], *given.values(), *given.get("shared_tensors", ()))
    return x.new_empty(x.shape, dtype=given.get("out_dtype"))


def _fake_logits(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, dtype: torch.dtype, *_: Any
) -> torch.Tensor:
    _check_devices(x, weight, bias)
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)


def _read_matmul(given: Arguments) -> tuple[Grouped, ExpertWeights, Activation]:
    return Grouped(given["a"], given["offs"]), read_weights("b", given), read_activation(given)


def _run_matmul(given: Arguments) -> torch.Tensor:
    tokens, weights, activation = _read_matmul(given)
    runner = matmul_runner(tokens, weights, activation, given["out_dtype"], given["backend"])
    return runner.run(tokens, (weights,))


def _fake_matmul(given: Arguments) -> torch.Tensor:
    return given["a"].new_empty(matmul_shape(*_read_matmul(given)), dtype=given["out_dtype"])


_MOE_SCHEMA = (
    f"Tensor x, Tensor router_logits, Tensor? expert_map, {LAYER_SCHEMA}, Tensor? score_bias, int top_k, "
    f"str scoring, bool renormalize, int groups, int top_groups, float scale, {LAYER_END}, "
    "Tensor? expert_scale=None, Tensor? routing_table=None, Tensor? token_ids=None, "
    f"{LORA_SCHEMA}"
)
by_name("fused_moe", _MOE_SCHEMA, _run_moe, _fake_layer)
by_name("fused_block", f"{SHARED_SCHEMA}, {_MOE_SCHEMA}", _run_moe, _fake_layer)
by_name(
    "fused_experts",
    f"Tensor x, Tensor weights, Tensor ids, Tensor? expert_map, {LAYER_SCHEMA}, {LAYER_END}, {FP8_TOKENS}, "
    f"{LORA_SCHEMA}",
    _run_experts,
    _fake_layer,
)
by_name(
    "batched_experts",
    f"Tensor x, Tensor counts, SymInt? expected_rows, {LAYER_SCHEMA}, {LAYER_END}, {FP8_TOKENS}",
    _run_batched,
    _fake_layer,
)
define(
    "router_logits",
    "Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, str backend, bool batch_invariant",
    lambda x, weight, bias, dtype, *options: router_gemm.run(x, Linear(weight, bias, dtype), *options),
    _fake_logits,
)
_MATMUL_NAMES = by_name(
    "grouped_mm",
    f"Tensor a, Tensor? offs, {weights_schema('b')}, {ACTIVATION_SCHEMA}, ScalarType out_dtype, "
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
    layer = write_layer(w13, w2, options) | write_norm(tokens.norm)
    if tokens.x_scale is None:
        check_tensor("x", tokens.x, FLOATS)
    else:
        layer |= {"x_scale": tokens.x_scale, "out_dtype": dtype}
    if isinstance(tokens, Batched):
        check_tensor("counts", tokens.counts, INTEGERS)
        result = torch.ops.moe_kernels.batched_experts(tokens.x, tokens.counts, tokens.expected_rows, **layer)
        return deliver(result, out)
    layer["expert_map"] = tokens.expert_map
    if tokens.lora is not None:
        layer |= write_lora(tokens.lora, tokens.lora_ids)
    if isinstance(tokens, Chosen):
        return deliver(
            torch.ops.moe_kernels.fused_experts(tokens.x, tokens.weights, tokens.ids, **layer), out
        )
    layer |= write_routing(routing, tokens.token_ids)
    if tokens.table is not None:
        check_token_ids(tokens.token_ids, tokens.x.shape[:-1], tokens.x.device)
    if tokens.shared is not None:
        layer |= write_shared(tokens.shared)
        return deliver(
            torch.ops.moe_kernels.fused_block(x=tokens.x, router_logits=tokens.logits, **layer), out
        )
    return deliver(torch.ops.moe_kernels.fused_moe(tokens.x, tokens.logits, **layer), out)


def router_logits(x: torch.Tensor, router: Linear, backend: str, batch_invariant: bool) -> torch.Tensor:
    """Through its operation only if that is needed."""
    if not is_observed(x, router.weight, router.bias):
        return router_gemm.run(x, router, backend, batch_invariant)
    check_tensor("x", x, FLOATS)
    return torch.ops.moe_kernels.router_logits(x, *router, backend, batch_invariant)


def matmul_arguments(
    tokens: Grouped, weights: ExpertWeights, activation: Activation, out_dtype: torch.dtype, request: str
) -> tuple[Any, ...]:
    """Those of `torch.ops.moe_kernels.grouped_mm`, in their order."""
    given = {"a": tokens.x, "offs": tokens.ends, "out_dtype": out_dtype, "backend": request}
    given |= write_weights("b", weights) | write_activation(activation)
    return tuple(given[name] for name in _MATMUL_NAMES)
