"""A layer's problem bound to its kernel: checks each call's tensors once and feeds the kernel in chunks."""

import functools

import torch

from . import dispatch, workspace
from .activation import Activation
from .backend import LayerCall, LayerProblem
from .checks import FLOATS, INTEGERS, MAX_EXPERTS, MAX_TOP_K, check_choice, check_count, check_tensor
from .routing import RoutingSpec
from .weights import ExpertWeights


def layer_problem(
    dtype: torch.dtype,
    w13: ExpertWeights,
    w2: ExpertWeights,
    activation: Activation,
    top_k: int,
    routing: RoutingSpec | None,
    weight_input: bool,
    precision: str | None,
    batch_invariant: bool,
) -> LayerProblem:
    """Checks that the parts of a layer fit together."""
    for name, value, kind in (
        ("w13", w13, ExpertWeights),
        ("w2", w2, ExpertWeights),
        ("activation", activation, Activation),
    ):
        if not isinstance(value, kind):
            raise TypeError(f"{name}: expected {kind.__name__}, got {type(value).__name__}")
    experts, hidden, intermediate = w2.shape
    check_count("experts", experts, MAX_EXPERTS)
    check_count("top_k", top_k, MAX_TOP_K)
    check_choice("activation_precision", precision, (None, "16bit", "fp8", "fp4"))
    if w13.shape != (wanted := (experts, (1 + activation.gated) * intermediate, hidden)):
        raise ValueError(
            f"w13: expected shape {list(wanted)} for w2 of shape {list(w2.shape)} and "
            f"{'a gated' if activation.gated else 'an ungated'} activation, got {list(w13.shape)}"
        )
    if w13.device != w2.device:
        raise ValueError(f"w2: expected weights on {w13.device}, as w13 is, got them on {w2.device}")
    if w2.interleaved or (w13.interleaved and not activation.gated):
        raise ValueError("interleaved: only a gated w13 has gate and up rows to alternate")
    for name, weights in (("w13", w13), ("w2", w2)):
        if weights.format == "dense" and weights.data.dtype != dtype:
            raise ValueError(f"x: expected dtype {weights.data.dtype}, as {name} has, got {dtype}")
    precision = precision or ("fp8" if w13.format == w2.format == "fp8" else "16bit")
    return LayerProblem(
        w13.device,
        dtype,
        w13.spec(),
        w2.spec(),
        activation,
        top_k,
        routing,
        weight_input,
        precision,
        batch_invariant,
    )


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned to 16 bytes; copied only if it must be."""
    if is_packed(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


class Runner:
    def __init__(self, problem: LayerProblem, backend: str) -> None:
        self.problem = problem
        self.choice = dispatch.layer_kernel(problem, backend)

    def __call__(
        self,
        x: torch.Tensor,
        w13: ExpertWeights,
        w2: ExpertWeights,
        *,
        logits: torch.Tensor | None = None,
        score_bias: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        ids: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        scratch: torch.Tensor | None = None,
    ) -> torch.Tensor:
        problem, device = self.problem, self.problem.device
        hidden, top_k = problem.w2.n, problem.top_k
        check_tensor("x", x, (problem.dtype,), (*x.shape[:-1], hidden), device)
        rows = packed(x).view(-1, hidden)
        tokens = len(rows)

        def per_token(
            name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], width: int
        ) -> torch.Tensor:
            flat = isinstance(tensor, torch.Tensor) and tensor.dim() == 2
            check_tensor(name, tensor, dtypes, (tokens, width) if flat else (*x.shape[:-1], width), device)
            return tensor.contiguous().view(tokens, width)

        map_size: int | str = "experts"
        if logits is not None:
            assert problem.routing is not None
            map_size = problem.routing.experts
            if expert_map is None and map_size != problem.w2.experts:
                raise ValueError(
                    f"router_logits: expected {problem.w2.experts} experts, or an expert_map, got {map_size}"
                )
            logits = per_token("router_logits", logits, FLOATS, map_size)
            if score_bias is not None:
                check_tensor("bias", score_bias, FLOATS, device=device)
        else:
            assert weights is not None and ids is not None
            weights, ids = (
                per_token("weights", weights, FLOATS, top_k),
                per_token("ids", ids, INTEGERS, top_k),
            )
        if expert_map is not None:
            check_tensor("expert_map", expert_map, INTEGERS, (map_size,), device)
            expert_map = expert_map.int().contiguous()
        if out is not None:
            check_tensor("out", out, (problem.dtype,), x.shape, device)
        if scratch is not None:
            scratch = self._check_scratch(scratch, workspace.workspace_bytes(w13, w2, tokens, top_k))
        result = (
            out if out is not None and is_packed(out) else torch.empty(x.shape, dtype=x.dtype, device=device)
        )

        if tokens:
            call = LayerCall(
                rows, w13, w2, result.view(-1, hidden), logits, score_bias, weights, ids, expert_map, scratch
            )
            with torch.cuda.device(device if device.type == "cuda" else -1):
                for chunk in _chunks(call, workspace.chunk_tokens(w2, top_k)):
                    self.choice.served(chunk)
        return result if out is None or out is result else out.copy_(result)

    def _check_scratch(self, scratch: torch.Tensor, needed: int) -> torch.Tensor:
        check_tensor("workspace", scratch, (torch.uint8, torch.int8, *FLOATS), device=self.problem.device)
        if not is_packed(scratch) or scratch.nbytes < needed:
            raise ValueError(
                f"workspace: expected {needed} contiguous bytes aligned to 16, got {scratch.nbytes}"
                f"{'' if is_packed(scratch) else ' that are not'}"
            )
        return scratch.view(-1).view(torch.uint8)


def _chunks(call: LayerCall, most: int) -> list[LayerCall]:
    """Equal parts, so that none is small. Their starts stay aligned."""
    tokens = len(call.x)
    if tokens <= most:
        return [call]
    size = min(most // 8 * 8, -(-tokens // -(-tokens // most) // 8) * 8) or 1

    def part(start: int) -> LayerCall:
        def cut(tensor: torch.Tensor | None) -> torch.Tensor | None:
            return None if tensor is None else tensor[start : start + size]

        return LayerCall(
            call.x[start : start + size],
            call.w13,
            call.w2,
            call.out[start : start + size],
            cut(call.logits),
            call.score_bias,
            cut(call.weights),
            cut(call.ids),
            call.expert_map,
            call.workspace,
        )

    return [part(start) for start in range(0, tokens, size)]


runner_for = functools.cache(Runner)
