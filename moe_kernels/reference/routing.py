"""`Routing` in PyTorch operations, which never wait for a GPU."""

import math
from collections.abc import Callable
from operator import gt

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
_FEW_TOKENS = 32  # whose best logits Python checks sooner than PyTorch settles their ties
_SAFE_LOGIT = 64.0  # within this, no sum of scores is zero


def _best(keys: torch.Tensor, count: int) -> torch.Tensor:
    """Indices of the largest keys. Unlike `topk`, a stable sort settles ties."""
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _nan_last(keys: torch.Tensor) -> torch.Tensor:
    return torch.where(keys.isnan(), -math.inf, keys + 0.0)  # the sum turns -0 into 0


def _choose(
    spec: RoutingSpec, logits: torch.Tensor, scores: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    # Scores rise with logits, which keep apart what the scores would round together.
    keys = _nan_last(logits if bias is None else scores + bias)
    if spec.top_groups < spec.groups:
        grouped = keys.unflatten(-1, (spec.groups, -1))
        size = grouped.shape[-1]
        worth = _nan_last(grouped.topk(1 if bias is None else min(2, size)).values.sum(-1))
        kept = _best(worth, spec.top_groups).sort().values
        eligible = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(-2)
        return eligible.gather(-1, _best(keys.gather(-1, eligible), spec.top_k))
    return _best(keys, spec.top_k)


def _look_up(table: torch.Tensor, token_ids: torch.Tensor, experts: int) -> torch.Tensor:
    """-1 where a token or its entry is out of range."""
    known = (token_ids >= 0) & (token_ids < len(table))
    ids = table[token_ids * known].long()
    return torch.where(known[..., None] & (ids >= 0) & (ids < experts), ids, -1)


def route(
    spec: RoutingSpec,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    expert_scale: torch.Tensor | None = None,
    table: torch.Tensor | None = None,
    token_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float().nan_to_num(torch.finfo(torch.float32).min)  # padding rows get finite weights
    scores = SCORES[spec.scoring](logits)
    if table is None:
        weights = scores.gather(-1, ids := _choose(spec, logits, scores, bias))
    else:
        assert token_ids is not None
        ids = _look_up(table, token_ids, spec.experts)
        weights = scores.gather(-1, ids.clamp(min=0)) * (ids >= 0)
    if spec.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    weights = weights * spec.scale
    return weights if expert_scale is None else weights * expert_scale[ids], ids.int()


def _route_tokens(spec: RoutingSpec, tokens: Scored) -> tuple[torch.Tensor, torch.Tensor]:
    return route(spec, tokens.logits, tokens.score_bias, tokens.expert_scale, tokens.table, tokens.token_ids)


def route_quickly(spec: RoutingSpec, tokens: Scored) -> tuple[torch.Tensor, torch.Tensor]:
    """`route`, at a third of its cost if a CPU sees a few tokens with no tie, NaN or infinity to settle."""
    logits, top_k = tokens.logits, spec.top_k
    has_tensors = spec.has_bias or spec.has_expert_scale or spec.has_table
    is_plain = not has_tensors and spec.top_groups == spec.groups and top_k < spec.experts
    if is_plain and logits.is_cpu and logits.shape[0] <= _FEW_TOKENS:
        best, ids = logits.topk(top_k + 1)
        if all(all(map(gt, [_SAFE_LOGIT, *row], [*row, -_SAFE_LOGIT])) for row in best.tolist()):
            ids = ids[:, :top_k]
            weights = SCORES[spec.scoring](logits.float()).gather(-1, ids)
            if spec.renormalize:
                weights /= weights.sum(-1, keepdim=True)
            return weights if spec.scale == 1 else weights * spec.scale, ids
    return _route_tokens(spec, tokens)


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
        weights, ids = _route_tokens(problem.routing, tokens)
    else:
        weights, ids = tokens.weights, tokens.ids
    return weights.float().reshape(-1, 1), local_ids(ids, tokens.expert_map, problem.w2.experts).flatten()
