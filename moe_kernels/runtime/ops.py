"""The `torch.library` operations, through which compilers, tracers and autograd see our kernels.

Exported programs store these schemas: an argument may be added at the end, with a default, and none
may change. Plain eager inference does not come this way, since the dispatcher would double its cost.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..common.checks import FLOATS, check_tensor
from ..common.torch_internals import dispatch_modes, in_forward_ad, is_jit_tracing
from ..spec.activation import Activation
from ..spec.problems import Options
from ..spec.routing import Routing
from ..spec.tokens import Chosen, Grouped, Scored
from ..spec.weights import ExpertWeights
from .runner import layer_runner, matmul_runner, matmul_shape

# Fixed by the stored schemas. Zero points, like any later tensor, go at the end of each operation.
WEIGHT_TENSORS = ("data", "scale", "global_scale", "bias", "input_scale")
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


# Each description crosses the dispatcher as a run of plain arguments: a schema, a writer and a reader.


def _weights_schema(name: str) -> str:
    optional = ", ".join(f"Tensor? {name}_{tensor}" for tensor in WEIGHT_TENSORS[1:])
    return (
        f"Tensor {name}_data, {optional}, str {name}_format, str {name}_layout, int[] {name}_shape, "
        f"int[] {name}_block, bool {name}_interleaved"
    )


def _write_weights(w: ExpertWeights) -> tuple[Any, ...]:
    tensors = (getattr(w, name) for name in WEIGHT_TENSORS)
    return *tensors, w.format, w.layout, list(w.shape), list(w.block or (0, 0)), w.interleaved


def _read_weights(arguments: Iterator[Any], zero_point: torch.Tensor | None) -> ExpertWeights:
    tensors: dict[str, Any] = dict(zip(WEIGHT_TENSORS, arguments, strict=False), zero_point=zero_point)
    format, layout, shape, block, interleaved = islice(arguments, 5)
    block = tuple(block) if block[0] else None
    return ExpertWeights(format, tuple(shape), **tensors, block=block, interleaved=interleaved, layout=layout)


def _zero_points_schema(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_zero_point=None" for name in names)


ACTIVATION_SCHEMA = "str activation, bool gated, float? alpha, float? limit"


def write_activation(activation: Activation) -> tuple[Any, ...]:
    return activation.name, activation.gated, activation.alpha, activation.limit


def read_activation(arguments: Iterator[Any]) -> Activation:
    name, gated, alpha, limit = islice(arguments, 4)
    return Activation(name, gated=gated, alpha=alpha, limit=limit)


_LAYER_SCHEMA = (
    f"Tensor? expert_map, {_weights_schema('w13')}, {_weights_schema('w2')}, {ACTIVATION_SCHEMA}, "
    "bool weight_input, str? activation_precision, bool batch_invariant, str backend"
)


def _write_layer(w13: ExpertWeights, w2: ExpertWeights, options: Options) -> tuple[Any, ...]:
    return *_write_weights(w13), *_write_weights(w2), *write_activation(options.activation), *options[1:]


def _read_layer(arguments: Iterator[Any], *zero_points: Any) -> tuple[ExpertWeights, ExpertWeights, Options]:
    w13, w2 = (_read_weights(arguments, zero_point) for zero_point in zero_points)
    return w13, w2, Options(read_activation(arguments), *islice(arguments, 4))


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


_ROUTING_OPTIONS = ("scoring", "renormalize", "groups", "top_groups", "scale")


def _run_moe(
    x: torch.Tensor, logits: torch.Tensor, expert_map: torch.Tensor | None, *rest: Any
) -> torch.Tensor:
    arguments = iter(rest[:-2])
    w13, w2, options = _read_layer(arguments, *rest[-2:])
    bias, top_k, *recipe = arguments
    routing = Routing(top_k, bias=bias, **dict(zip(_ROUTING_OPTIONS, recipe, strict=True)))
    runner = layer_runner(x.dtype, w13, w2, top_k, routing, logits.shape[-1], options)
    return runner.run(Scored(x, expert_map, logits, routing.bias), (w13, w2))


def _run_experts(
    x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, expert_map: torch.Tensor | None, *rest: Any
) -> torch.Tensor:
    w13, w2, options = _read_layer(iter(rest), *rest[-2:])
    runner = layer_runner(x.dtype, w13, w2, ids.shape[-1], None, 0, options)
    return runner.run(Chosen(x, expert_map, weights, ids), (w13, w2))


def _fake_layer(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Also runs when only some tensors are on the meta device, which must not pass for a result."""
    for tensor in rest:
        if isinstance(tensor, torch.Tensor) and tensor.device != x.device:
            raise ValueError(
                f"x: expected a tensor on {tensor.device} like the others, got one on {x.device}"
            )
    return x.new_empty(x.shape)


def _run_matmul(a: torch.Tensor, offs: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    arguments = iter(rest[:-1])
    weights, activation = _read_weights(arguments, rest[-1]), read_activation(arguments)
    tokens = Grouped(a, offs)
    return matmul_runner(tokens, weights, activation, *arguments).run(tokens, (weights,))


def _fake_matmul(a: torch.Tensor, offs: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    arguments = iter(rest)
    shape = matmul_shape(Grouped(a, offs), _read_weights(arguments, rest[-1]), read_activation(arguments))
    return a.new_empty(shape, dtype=next(arguments))


_LAYER_END = _zero_points_schema("w13", "w2")
define(
    "fused_moe",
    f"Tensor x, Tensor router_logits, {_LAYER_SCHEMA}, Tensor? score_bias, int top_k, str scoring, "
    f"bool renormalize, int groups, int top_groups, float scale, {_LAYER_END}",
    _run_moe,
    _fake_layer,
)
define(
    "fused_experts",
    f"Tensor x, Tensor weights, Tensor ids, {_LAYER_SCHEMA}, {_LAYER_END}",
    _run_experts,
    _fake_layer,
)
_MATMUL_SCHEMA = f"Tensor a, Tensor? offs, {_weights_schema('b')}, {ACTIVATION_SCHEMA}"
define(
    "grouped_mm",
    f"{_MATMUL_SCHEMA}, ScalarType out_dtype, str backend, {_zero_points_schema('b')}",
    _run_matmul,
    _fake_matmul,
)


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    check_tensor("out", out, (result.dtype,), result.shape, result.device)
    return out.copy_(result)


def call_layer(
    tokens: Scored | Chosen, w13: ExpertWeights, w2: ExpertWeights, routing: Any, options: Options, out: Any
) -> torch.Tensor:
    """`routing` matters for logits alone."""
    check_tensor("x", tokens.x, FLOATS)
    layer, end = (tokens.expert_map, *_write_layer(w13, w2, options)), (w13.zero_point, w2.zero_point)
    if isinstance(tokens, Chosen):
        return deliver(
            torch.ops.moe_kernels.fused_experts(tokens.x, tokens.weights, tokens.ids, *layer, *end), out
        )
    recipe = routing.scoring, routing.renormalize, routing.groups, routing.top_groups, float(routing.scale)
    arguments = tokens.x, tokens.logits, *layer, tokens.score_bias, routing.top_k, *recipe, *end
    return deliver(torch.ops.moe_kernels.fused_moe(*arguments), out)


def matmul_arguments(
    tokens: Grouped, weights: ExpertWeights, activation: Activation, out_dtype: torch.dtype, request: str
) -> tuple[Any, ...]:
    """Those of `torch.ops.moe_kernels.grouped_mm`."""
    described = *_write_weights(weights), *write_activation(activation)
    return tokens.x, tokens.ends, *described, out_dtype, request, weights.zero_point
