"""What a call asks for, its right answer, and the least time that it could take."""

import math
import statistics
from typing import NamedTuple

import torch

from .cases import LORA_RANK, Case, card
from .formats import FORMATS, Matrix
from .weights import Layer, Shared

CHECKED_ROWS = 128
# Ceilings: read bandwidth in bytes/s, dense matrix rates in FLOP/s.
BANDWIDTH, RATE_16BIT, RATE_8BIT = {"h100": 3.15e12, "h200": 4.5e12}, 800e12, 1500e12

Inputs = tuple[torch.Tensor, ...]


def route(layer: Layer, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(weights, expert ids) of every token."""
    k, recipe = layer.case.top_k, layer.case.recipe
    if recipe.scoring == "softmax":
        best, ids = logits.topk(k)
        return best.softmax(-1), ids
    scores = logits.sigmoid() if recipe.scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()
    groups = (scores + layer.score_bias).unflatten(1, (recipe.groups, -1))
    dropped = groups.topk(2).values.sum(-1).topk(recipe.groups - recipe.top_groups, largest=False).indices
    groups.scatter_(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
    ids = groups.flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    return recipe.scale * weights / weights.sum(-1, keepdim=True), ids


def valid_rows(case: Case, rows: torch.Tensor, call: Inputs) -> torch.Tensor:
    return rows[torch.arange(case.capacity, device=rows.device) < call[2][:, None]] if case.capacity else rows


class Work(NamedTuple):
    """What a call asks for, token by token. -1 is an expert on another rank, or no adapter."""

    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    adapters: torch.Tensor


def work(layer: Layer, call: Inputs) -> Work:
    case, x = layer.case, call[0]
    if case.capacity:
        x = valid_rows(case, x.float() * call[1].repeat_interleave(128, 2), call)
        ids = torch.arange(case.experts).repeat_interleave(call[2])[:, None]
        weights = torch.ones(ids.shape)
    else:
        weights, ids = route(layer, call[1] if layer.router is None else x.float() @ layer.router.float().T)
    adapters = call[2] if layer.lora else torch.full_like(ids[:, 0], -1)
    return Work(x, weights, ids.where(ids < case.local_experts, -1), adapters)


def answer(layer: Layer, work: Work) -> torch.Tensor:
    """In float32."""
    x, recipe = work.x.float(), layer.case.recipe

    def project(matrix: Matrix, e: int, rows: torch.Tensor) -> torch.Tensor:
        return rows @ matrix.expert(e).T + (0 if matrix.bias is None else matrix.bias[e].float())

    def adapt(a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, adapters: torch.Tensor) -> torch.Tensor:
        deltas = (b.float() @ a.float()).flatten(1, -2)
        return sum((adapters == i)[:, None] * (rows @ delta.T) for i, delta in enumerate(deltas))

    def expert(owner: Layer | Shared, e: int, token: torch.Tensor | slice) -> torch.Tensor:
        lora, both = layer.lora, project(owner.w13, e, x[token])
        if lora:
            both += adapt(lora.a13[:, e], lora.b13[:, e], x[token], work.adapters[token])
        gate, up = both.chunk(2, -1)
        if recipe.limit:
            gate, up = gate.clamp(max=recipe.limit), up.clamp(-recipe.limit, recipe.limit)
        if recipe.activation == "swiglu_oai":
            hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            hidden = torch.nn.functional.silu(gate) * up
        out = project(owner.w2, e, hidden)
        return out + adapt(lora.a2[:, e], lora.b2[:, e], hidden, work.adapters[token]) if lora else out

    out = torch.zeros_like(x)
    for e in work.ids[work.ids >= 0].unique().tolist():
        token, slot = torch.where(work.ids == e)
        out.index_add_(0, token, expert(layer, e, token) * work.weights[token, slot, None])
    if shared := layer.shared:
        gate = 1 if shared.gate is None else (x @ shared.gate.float()).sigmoid()[:, None]
        out += gate * expert(shared, 0, slice(None))
    return out


def sample(rows: torch.Tensor) -> torch.Tensor:
    """Rows from all over the batch; an odd step meets every position within a tile."""
    return rows[:: len(rows) // CHECKED_ROWS | 1]


def answers(layer: Layer, calls: list[Inputs]) -> tuple[torch.Tensor, ...]:
    """The sampled rows of each call's answer, from one pass over the experts."""
    samples = [[sample(field).clone() for field in work(layer, call)] for call in calls]
    rows = answer(layer, Work(*map(torch.cat, zip(*samples, strict=True))))
    return rows.split([len(x) for x, *_ in samples])


def error(rows: torch.Tensor, wanted: torch.Tensor) -> float:
    """Of all valid rows against one of `answers`: relative, in the L2 norm."""
    return (
        float((sample(rows).float() - wanted).norm() / wanted.norm()) if rows.isfinite().all() else math.inf
    )


def floor_us(layer: Layer, inputs: list[Inputs]) -> float:
    """The longer of reading the chosen weights once and of doing the arithmetic."""
    case, format = layer.case, FORMATS[layer.case.format]
    size, shared = 3 * case.hidden * case.intermediate, bool(case.shared)
    router = 0 if layer.router is None else layer.router.numel()
    adapter = 3 * LORA_RANK * (case.hidden + case.intermediate)
    rate = RATE_16BIT if format.activations == "16bit" else RATE_8BIT
    moved, seconds = [], []
    for call in inputs:
        x, _, ids, adapters = work(layer, call)
        local = ids >= 0
        adapted = (ids + case.experts * adapters[:, None])[local & (adapters[:, None] >= 0)]
        weights = (len(ids[local].unique()) + shared) * size * format.bytes_per_weight
        rows = case.hidden * (call[0].itemsize * int(local.any(1).sum()) + 2 * len(x))
        moved.append(weights + rows + 2 * (router + len(adapted.unique()) * adapter))
        experts = (int(local.sum()) + shared * len(x)) * size
        seconds.append(2 * experts / rate + 2 * (len(x) * router + len(adapted) * adapter) / RATE_16BIT)
    return 1e6 * max(statistics.fmean(moved) / BANDWIDTH[card()], statistics.fmean(seconds))
