"""`Routing` in PyTorch operations, with no host synchronisation."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import softplus

from ..spec.problems import LayerProblem
from ..spec.routing import RoutingSpec
from ..spec.tokens import Chosen, Scored

SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def _best(keys: torch.Tensor, count: int) -> torch.Tensor:
    """Indices of the largest keys. Unlike `topk`, a stable sort settles ties."""
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _nan_last(keys: torch.Tensor) -> torch.Tensor:
    return torch.where(keys.isnan(), -math.inf, keys + 0.0)  # the sum turns -0 into 0


def route(
    spec: RoutingSpec, logits: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float().nan_to_num(torch.finfo(torch.float32).min)  # padding rows get finite weights
    scores = SCORES[spec.scoring](logits)
    # Scores rise with logits, which keep apart what the scores would round together.
    keys = _nan_last(logits if bias is None else scores + bias)
    if spec.top_groups < spec.groups:
        grouped = keys.unflatten(-1, (spec.groups, -1))
        size = grouped.shape[-1]
        worth = _nan_last(grouped.topk(1 if bias is None else min(2, size)).values.sum(-1))
        kept = _best(worth, spec.top_groups).sort().values
        eligible = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(-2)
        ids = eligible.gather(-1, _best(keys.gather(-1, eligible), spec.top_k))
    else:
        ids = _best(keys, spec.top_k)
    weights = scores.gather(-1, ids)
    if spec.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return weights * spec.scale, ids.int()


def local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> torch.Tensor:
    """int64 indices into the local experts, and -1 for every slot that adds nothing."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def choices(problem: LayerProblem, tokens: Scored | Chosen) -> tuple[torch.Tensor, torch.Tensor]:
    """Of every (token, slot) pair: its float32 weight `[pairs, 1]`, and its `local_ids`."""
    if isinstance(tokens, Scored):
        assert problem.routing is not None
        weights, ids = route(problem.routing, tokens.logits, tokens.score_bias)
    else:
        weights, ids = tokens.weights, tokens.ids
    return weights.float().reshape(-1, 1), local_ids(ids, tokens.expert_map, problem.w2.experts).flatten()
