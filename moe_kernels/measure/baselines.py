"""What a layer's routed experts are compared with: float32 for error, PyTorch's kernels for time."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import grouped_mm, linear

from ..layer import FusedMoE
from ..reference.activation import activate
from ..reference.norm import normalize
from ..reference.routing import SCORES
from ..runtime.seeded import ERROR_BOUNDS
from ..spec.routing import Routing
from ..spec.switches import switch
from ..spec.weights import ExpertWeights, decode


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """In the L2 norm; infinite if `got` is not finite."""
    if not got.isfinite().all():
        return math.inf
    return ((got.double() - want).norm() / want.double().norm().clamp(min=1e-300)).item()


def error_bound(*, fp8: bool) -> float:
    """The most `relative_error` that a right layer shows, with activations in fp8 or in 16 bits."""
    return ERROR_BOUNDS["fp8" if switch("fp8", fp8) else None]


def float32_moe(layer: FusedMoE, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The routed experts on dequantised weights, with nothing rounded below float32."""

    def project(weights: ExpertWeights, expert: int, rows: torch.Tensor) -> torch.Tensor:
        bias = None if weights.bias is None else weights.bias[expert].float()
        return linear(rows, decode(weights, expert), bias)

    weights, ids = layer.routing(logits)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        token, slot = torch.where(ids == expert)
        weight = weights[token, slot, None]
        before, after = (weight, 1) if layer.routing.weight_input else (1, weight)
        rows = project(layer.w13, expert, x[token].float() * before)
        rows = project(layer.w2, expert, activate(layer.activation, rows, layer.w13.interleaved))
        rows = rows if layer.expert_norm is None else normalize(layer.expert_norm, rows, expert)
        out.index_add_(0, token, rows * after)
    return out


def _route(routing: Routing, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With `topk`, as models do where they can: it is faster than the stable sort that settles ties."""
    has_tensors = any(tensor is not None for tensor in (routing.bias, routing.expert_scale, routing.table))
    if has_tensors or routing.top_groups < routing.groups:
        return routing(logits)
    weights, ids = SCORES[routing.scoring](logits.float()).topk(routing.top_k)
    weights = weights / weights.sum(1, keepdim=True) if routing.renormalize else weights
    return (weights if routing.scale == 1 else weights * routing.scale), ids


def _bf16_projection(weights: ExpertWeights) -> Callable[..., torch.Tensor]:
    data = weights.data
    if weights._token_dtype != torch.bfloat16:
        data = torch.empty(weights.shape, dtype=torch.bfloat16, device=weights.device)
        for expert, matrix in enumerate(data):
            matrix.copy_(decode(weights, expert))

    def project(rows: torch.Tensor, ends: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        product = grouped_mm(rows, data.mT, offs=ends)
        return product if weights.bias is None else product.add_(weights.bias[ids])

    return project


def pytorch_moe(layer: FusedMoE) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Sort, `grouped_mm`, activation, `grouped_mm` and unsort, on the weights in bf16."""
    up, down, routing = _bf16_projection(layer.w13), _bf16_projection(layer.w2), layer.routing
    norm = layer.expert_norm
    bounds = torch.arange(1, layer.w2.shape[0] + 1, device=layer.w2.device)

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = _route(routing, logits)
        ids, order = ids.flatten().sort()
        ends = torch.searchsorted(ids, bounds, out_int32=True)
        rows, weights = x.bfloat16()[order // routing.top_k], weights.bfloat16().view(-1, 1)[order]
        rows = up(rows * weights if routing.weight_input else rows, ends, ids)
        rows = down(activate(layer.activation, rows, layer.w13.interleaved), ends, ids)
        rows = rows if norm is None else normalize(norm, rows.float(), ids).bfloat16()
        rows = rows if routing.weight_input else rows.mul_(weights)
        return torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), routing.top_k, -1).sum(1)

    return forward
