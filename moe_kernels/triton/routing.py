"""The layer's first kernel: from logits, or from the caller's choice, to local ids and float32 weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div, ceil_power_of_2
from ..spec.problems import LayerProblem
from ..spec.tokens import Chosen, Scored
from .chip import Chip
from .launch import Launch, as_constant, follow_predecessor
from .numerics import FLOAT32_MAX, FLOAT32_TINY, widen
from .plan import write_entries

_OUT = tl.constexpr(-0x7FFFFFFF)  # below the key of minus infinity
# The kernel's first arguments, and the fields of a call that they are.
_GIVEN = {
    "logits": "logits",
    "bias": "score_bias",
    "expert_scale": "expert_scale",
    "routing_table": "table",
    "token_ids": "token_ids",
    "given_ids": "ids",
    "given_weights": "weights",
    "expert_map": "expert_map",
}


class Choice(NamedTuple):
    """Where the kernel writes. With a table, it makes every pair a tile of its own, and no sort follows."""

    ids: torch.Tensor  # int32 [T, k]; the number of local experts where a slot adds nothing
    weights: torch.Tensor  # float32 [T, k]
    order: torch.Tensor | None
    table: torch.Tensor | None


@triton.jit
def _to_key(x: tl.tensor) -> tl.tensor:
    """An integer that sorts as `x` does, with NaN as minus infinity. A warp reduces integers in one step."""
    bits = tl.where(x == x, x, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _first_best(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Along the last axis, the lowest index among the largest keys."""
    AXIS: tl.constexpr = len(keys.shape) - 1
    return tl.min(tl.where(keys == tl.max(keys, AXIS, keep_dims=True), index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _drop_groups(keys: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """`keys` is `[tokens, groups, members]`, padded with `_OUT`."""
    group = tl.arange(0, keys.shape[1])[None, :]
    worth = tl.max(keys, 2)
    if ROUTING.has_bias and ROUTING.experts > ROUTING.groups:
        member = tl.arange(0, keys.shape[2])[None, None, :]
        second = tl.max(tl.where(member == _first_best(keys, member), _OUT, keys), 2)
        worth = tl.where(group < ROUTING.groups, _to_key(_from_key(worth) + _from_key(second)), _OUT)
    for _ in range(ROUTING.top_groups):
        worth = tl.where(group == _first_best(worth, group), _OUT, worth)
    return tl.where((worth == _OUT)[:, :, None], keys, _OUT)


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    log1p = tl.where(e < 2**-5, e * (1 - e * (0.5 - e * (1 / 3 - e / 4))), tl.log(1 + e))  # 1 + e rounds
    return tl.sqrt(tl.maximum(x, 0.0) + log1p)


@triton.jit
def _scores(x: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.scoring == "softmax":
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    elif ROUTING.scoring == "sigmoid":
        scores = tl.sigmoid(x)
    else:
        scores = _sqrt_softplus(x)
    return scores


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scale: tl.tensor,
    routing_table: tl.tensor,
    token_ids: tl.tensor,
    vocabulary: int,
    token: tl.tensor,
    slot: tl.tensor,
    ROUTING: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Experts lie in `GROUPS` runs of `MEMBERS` columns, both padded to a power of two."""
    TOKENS: tl.constexpr = token.shape[0]
    SIZE: tl.constexpr = ROUTING.experts // ROUTING.groups if GROUPS > 1 else ROUTING.experts
    column = tl.arange(0, GROUPS * MEMBERS)[None, :]
    expert = column // MEMBERS * SIZE + column % MEMBERS
    real = (column % MEMBERS < SIZE) & (expert < ROUTING.experts)
    x = widen(tl.load(logits + token * ROUTING.experts + expert, real))
    # Padding rows get finite weights.
    x = tl.where(x > -FLOAT32_MAX, tl.minimum(x, FLOAT32_MAX), -FLOAT32_MAX)
    x = tl.where(real, x, float("-inf"))
    scores = _scores(x, ROUTING)
    if ROUTING.has_table:
        row = tl.load(token_ids + token).to(tl.int64)
        known = (row >= 0) & (row < vocabulary)
    else:
        if ROUTING.has_bias:  # without one the logits rank, and keep apart what scores would round together
            x = scores + widen(tl.load(bias + expert, real))
        keys = tl.where(real, _to_key(x), _OUT)
        if GROUPS > 1:
            keys = _drop_groups(keys.reshape(TOKENS, GROUPS, MEMBERS), ROUTING)
            keys = keys.reshape(TOKENS, GROUPS * MEMBERS)

    ids = tl.zeros((TOKENS, slot.shape[1]), tl.int32)
    weights = tl.zeros((TOKENS, slot.shape[1]), tl.float32)
    for place in range(ROUTING.top_k):
        if ROUTING.has_table:  # which has no groups, so that a column is an expert
            best = tl.load(routing_table + row * ROUTING.top_k + place, known, -1)
            best = tl.where((best >= 0) & (best < ROUTING.experts), best, -1)
            id = best
        else:
            best = _first_best(keys, column)
            keys = tl.where(column == best, _OUT, keys)
            id = best // MEMBERS * SIZE + best % MEMBERS
        score = tl.sum(tl.where(column == best, scores.to(tl.int32, bitcast=True), 0), 1, keep_dims=True)
        ids = tl.where(slot == place, id, ids)
        weights = tl.where(slot == place, score.to(tl.float32, bitcast=True), weights)
    if ROUTING.renormalize:
        total = tl.sum(weights, 1, keep_dims=True)
        weights /= tl.where(total < FLOAT32_TINY, FLOAT32_TINY, total)
    weights *= ROUTING.scale
    if ROUTING.has_expert_scale:
        weights *= tl.load(expert_scale + ids, ids >= 0, 0.0)
    return ids, weights


@triton.jit(
    do_not_specialize=["tokens", "experts", "map_size", "vocabulary"],
    # Alignment changes the layout, and with it the order of the softmax's sum.
    do_not_specialize_on_alignment=list(_GIVEN),
)
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scale: tl.tensor,
    routing_table: tl.tensor,
    token_ids: tl.tensor,
    given_ids: tl.tensor,
    given_weights: tl.tensor,
    expert_map: tl.tensor,
    local_ids: tl.tensor,
    local_weights: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    tokens: int,
    experts: int,
    map_size: int,
    vocabulary: int,
    ROUTING: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_predecessor(CHAINED)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    pair = token * TOP_K + slot
    real = (token < tokens) & (slot < TOP_K)
    if logits is not None:
        row = tl.minimum(token, tokens - 1)
        ids, weights = _route(
            logits,
            bias,
            expert_scale,
            routing_table,
            token_ids,
            vocabulary,
            row,
            slot,
            ROUTING,
            GROUPS,
            MEMBERS,
        )
    else:
        ids = tl.load(given_ids + pair, real, -1)
        weights = widen(tl.load(given_weights + pair, real))
    if expert_map is not None:
        ids = tl.load(expert_map + ids, real & (ids >= 0) & (ids < map_size), -1)
    live = (ids >= 0) & (ids < experts)
    ids = tl.where(live, ids, experts).to(tl.int32)
    tl.store(local_ids + pair, ids, real)
    tl.store(local_weights + pair, weights, real)
    if table is not None:
        tl.store(order + pair, pair, real)
        write_entries(table, pair, ids, pair, live.to(tl.int32), real)


def choose(problem: LayerProblem, call: Scored | Chosen, choice: Choice, chip: Chip) -> Launch:
    routing = problem.routing if isinstance(call, Scored) else None
    groups = members = 1
    if routing is not None:
        groups = routing.groups if routing.top_groups < routing.groups else 1
        groups, members = ceil_power_of_2(groups), ceil_power_of_2(routing.experts // groups)
    tokens, map_size = len(call.x), 0 if call.expert_map is None else len(call.expert_map)
    given = (getattr(call, field, None) for field in _GIVEN.values())
    table = getattr(call, "table", None)
    sizes = tokens, problem.w2.experts, map_size, 0 if table is None else len(table)
    slots = ceil_power_of_2(problem.top_k)
    constants = routing and as_constant(routing), groups, members, problem.top_k, slots
    return Launch(
        _choose,
        ceil_div(tokens, chip.tokens_per_program),
        (*given, *choice, *sizes, *constants, chip.tokens_per_program),
        warps=ceil_div(groups * members, 1024),
    )
