"""A layer's problem bound to its kernel: checks each call's tensors and feeds the kernel in chunks.

A decode step takes a few microseconds, so every line of `Runner.__call__` counts.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from . import dispatch
from .activation import Activation
from .backend import LayerCall, LayerProblem
from .checks import (
    FLOATS,
    INTEGERS,
    MAX_EXPERTS,
    MAX_TOP_K,
    check_choice,
    check_count,
    check_tensor,
    check_type,
)
from .memory import is_packed, made_current, overlap, packed
from .routing import Routing, RoutingSpec
from .weights import ExpertWeights
from .workspace import MAX_BYTES, chunk_tokens, workspace_bytes

_CHUNK_STEP = 8  # so many rows of any width are a multiple of 16 bytes
_WORKSPACE_DTYPES = (torch.uint8, torch.int8, *FLOATS)


class Options(NamedTuple):
    activation: Activation
    weight_input: bool
    precision: str | None
    batch_invariant: bool
    backend: str  # as `dispatch.layer_kernel` takes it


def layer_problem(
    dtype: torch.dtype,
    w13: ExpertWeights,
    w2: ExpertWeights,
    top_k: int,
    routing: RoutingSpec | None,
    options: Options,
) -> LayerProblem:
    """Checks that the parts of a layer fit together."""
    activation = options.activation
    check_type("activation", activation, Activation)
    experts, hidden, intermediate = w2.shape
    check_count("experts", experts, MAX_EXPERTS)
    check_count("top_k", top_k, MAX_TOP_K)
    check_choice("activation_precision", options.precision, (None, "16bit", "fp8", "fp4"))
    if w13.shape != (wanted := (experts, (1 + activation.gated) * intermediate, hidden)):
        raise ValueError(
            f"w13: expected shape {list(wanted)} for w2 of shape {list(w2.shape)} and "
            f"{'a gated' if activation.gated else 'an ungated'} activation, got {list(w13.shape)}"
        )
    if chunk_tokens(w2, top_k) < _CHUNK_STEP:
        raise ValueError(
            f"w2: expected a layer in which {_CHUNK_STEP} tokens fit the limit of {MAX_BYTES} bytes of "
            f"scratch, got shape {list(w2.shape)} at top_k={top_k}"
        )
    if w13.device != w2.device:
        raise ValueError(f"w2: expected weights on {w13.device}, as w13 is, got them on {w2.device}")
    if w2.interleaved or (w13.interleaved and not activation.gated):
        raise ValueError("interleaved: only a gated w13 has gate and up rows to alternate")
    if dtype not in FLOATS:
        raise ValueError(f"x: expected dtype bfloat16 or float16 or float32, got {dtype}")
    for name, weights in (("w13", w13), ("w2", w2)):
        if weights.format == "dense" and weights.data.dtype != dtype:
            raise ValueError(f"x: expected dtype {weights.data.dtype}, as {name} has, got {dtype}")
    return LayerProblem(
        w13.device,
        dtype,
        w13.spec(),
        w2.spec(),
        activation,
        top_k,
        routing,
        bool(options.weight_input),
        options.precision or ("fp8" if w13.format == w2.format == "fp8" else "16bit"),
        bool(options.batch_invariant),
    )


class Runner:
    def __init__(self, problem: LayerProblem, chunk: int, backend: str) -> None:
        self.problem, self.chunk = problem, chunk
        self.choice = dispatch.layer_kernel(problem, backend)
        self._kernel, self._device, self._hidden = self.choice.served, problem.device, problem.w2.n
        self._gpu = problem.device.index if problem.device.type == "cuda" else None
        self._experts = 0 if problem.routing is None else problem.routing.experts

    def __call__(
        self,
        x: torch.Tensor,
        w13: ExpertWeights,
        w2: ExpertWeights,
        logits: torch.Tensor | None,
        score_bias: torch.Tensor | None,
        weights: torch.Tensor | None,
        ids: torch.Tensor | None,
        expert_map: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        """`x` has the problem's dtype. Either `logits` is given, or `weights` and `ids` are."""
        problem, device, hidden, shape = self.problem, self._device, self._hidden, x.shape
        if not shape or shape[-1] != hidden or x.device != device:
            check_tensor("x", x, FLOATS, (*shape[:-1], hidden), device)
        x = packed(x)
        flat = len(shape) == 2
        rows = x if flat else x.view(-1, hidden)
        tokens = shape[0] if flat else rows.shape[0]

        if logits is not None:
            if expert_map is None and self._experts != problem.w2.experts:
                raise ValueError(
                    f"router_logits: expected {problem.w2.experts} experts, or an expert_map, "
                    f"got {self._experts}"
                )
            logits = self._per_token("router_logits", logits, FLOATS, shape, (tokens, self._experts))
            if score_bias is not None and (
                score_bias.device != device or score_bias.numel() != self._experts
            ):
                check_tensor("bias", score_bias, FLOATS, (self._experts,), device)
        else:
            weights = self._per_token("weights", weights, FLOATS, shape, (tokens, problem.top_k))
            ids = self._per_token("ids", ids, INTEGERS, shape, (tokens, problem.top_k))
        if expert_map is not None:
            expert_map = self._expert_map(expert_map, "experts" if logits is None else self._experts)
        result = torch.empty_like(x) if out is None else self._destination(out, x)
        if workspace is not None:
            workspace = self._workspace(workspace, workspace_bytes(w13, w2, tokens, problem.top_k), x, result)

        sums = result if flat else result.view(-1, hidden)
        call = LayerCall(rows, w13, w2, sums, logits, score_bias, weights, ids, expert_map, workspace)
        if 0 < tokens <= self.chunk and (self._gpu is None or self._gpu == torch._C._cuda_getDevice()):
            self._kernel(call)
        elif tokens:
            with made_current(device):
                for part in _chunks(call, self.chunk):
                    self._kernel(part)
        return result if out is None or out is result else out.copy_(result)

    def _per_token(
        self,
        name: str,
        tensor: torch.Tensor | None,
        dtypes: tuple[torch.dtype, ...],
        x_shape: torch.Size,
        flat: tuple[int, int],
    ) -> torch.Tensor:
        """Has the leading dimensions of `x`, or those flattened; the second is returned."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor.shape != flat or tensor.dtype not in dtypes or tensor.device != self._device:
            wanted = flat if tensor.dim() == 2 else (*x_shape[:-1], flat[1])
            check_tensor(name, tensor, dtypes, wanted, self._device)
            tensor = tensor.reshape(flat)
        return tensor.contiguous()

    def _expert_map(self, expert_map: torch.Tensor, size: int | str) -> torch.Tensor:
        check_tensor("expert_map", expert_map, INTEGERS, (size,), self._device)
        if not expert_map.numel():
            raise ValueError("expert_map: expected an entry for each expert, got none")
        if expert_map.dtype == torch.int64:
            expert_map = expert_map.clamp(-1, MAX_EXPERTS).int()  # so that no entry wraps into range
        return expert_map.contiguous()

    def _destination(self, out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """`out`, if a kernel can write there."""
        check_tensor("out", out, (x.dtype,), x.shape, self._device)
        direct = is_packed(out) and (not overlap(out, x) or out.data_ptr() == x.data_ptr())
        return out if direct else torch.empty_like(x)

    def _workspace(
        self, scratch: torch.Tensor, needed: int, x: torch.Tensor, out: torch.Tensor
    ) -> torch.Tensor:
        check_tensor("workspace", scratch, _WORKSPACE_DTYPES, None, self._device)
        if not is_packed(scratch) or scratch.nbytes < needed:
            raise ValueError(
                f"workspace: expected {needed} contiguous bytes aligned to 16, got {scratch.nbytes}"
                f"{'' if is_packed(scratch) else ' that are not'}"
            )
        if overlap(scratch, x) or overlap(scratch, out):
            raise ValueError("workspace: expected memory of its own, got some that x or out also uses")
        if scratch.dtype == torch.uint8 and scratch.dim() == 1:
            return scratch
        return scratch.view(-1).view(torch.uint8)


def _chunks(call: LayerCall, most: int) -> Iterator[LayerCall]:
    """Nearly equal parts, so that none is small, each starting on an aligned row."""
    steps = -(-len(call.x) // _CHUNK_STEP)
    parts = -(-steps // (most // _CHUNK_STEP))
    for part in range(parts):
        rows = slice(*(steps * edge // parts * _CHUNK_STEP for edge in (part, part + 1)))
        per_token = {name: getattr(call, name) for name in ("x", "out", "logits", "weights", "ids")}
        yield dataclasses.replace(call, **{name: t[rows] for name, t in per_token.items() if t is not None})


_runners: dict[Hashable, Runner] = {}


def runner_for(
    dtype: torch.dtype,
    w13: ExpertWeights,
    w2: ExpertWeights,
    top_k: int,
    routing: Routing | None,
    experts: int,
    options: Options,
) -> Runner:
    """`experts` is the width of the logits, if there is a `routing`."""
    key = dtype, w13._signature, w2._signature, top_k, routing and routing._signature(), experts, options
    runner = _runners.get(key)
    if runner is None:
        problem = layer_problem(dtype, w13, w2, top_k, routing.spec(experts) if routing else None, options)
        runner = _runners[key] = Runner(problem, chunk_tokens(w2, top_k), options.backend)
    return runner
