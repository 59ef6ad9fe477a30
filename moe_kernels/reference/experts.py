"""A loop over experts, in float32. On a CPU, 16-bit weights and results have 16-bit rows between the steps.

A few tokens take about as long in PyTorch's calls as in their arithmetic, so none is made without need.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import gt

import torch
from torch.nn.functional import linear, pad

from ..common.memory import ceil_div
from ..common.torch_internals import is_autocasting
from ..spec.family import Stacks
from ..spec.problems import LayerProblem, MatmulProblem
from ..spec.routing import RoutingSpec
from ..spec.tokens import Chosen, Grouped, Scored
from ..spec.weights import decode
from .activation import activate
from .product import Projector, Runs, room
from .routing import choices, route

# A matmul's order of summation depends on its height. Where a row's bits must not depend on its
# neighbours, every matmul is this high.
_FIXED_HEIGHT = 32
_MAX_CPU_HEIGHT = 512  # a higher one is no quicker for each row
_FEW_TOKENS, _FEW_PAIRS = 32, 64
_SAFE_LOGIT = 64.0  # within this, no sum of scores is zero
_ROUTING_BYTES = 32  # of temporaries, for each logit
_ACTIVATION_TEMPORARIES = 6


def _in_parts(most: int, *tensors: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    if tensors[0].shape[0] <= most:
        return [tensors]
    return zip(*(tensor.split(max(1, most)) for tensor in tensors), strict=True)


def _without_autocast(tensor: torch.Tensor) -> contextlib.AbstractContextManager:
    return torch.autocast(tensor.device.type, enabled=False) if is_autocasting() else contextlib.nullcontext()


def _is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _rows_by_expert(ids: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert with the indices of its rows. A CUDA graph cannot know them, so it visits all."""
    if _is_captured(ids):
        everything = torch.arange(len(ids), device=ids.device)
        yield from ((expert, everything) for expert in range(experts))
        return
    sorted_ids, order = ids.sort(stable=True)
    present, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, rows in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, rows


def _batches(ids: torch.Tensor, experts: int, most: int, mixed: bool) -> Iterator[tuple[torch.Tensor, Runs]]:
    """The indices of at most `most` rows at a time, by expert. If `mixed`, small experts share a batch."""
    if _is_captured(ids):
        for expert, rows in _rows_by_expert(ids, experts):
            yield from ((part, {expert: len(part)}) for part in rows.split(most))
        return
    sorted_ids, order = ids.sort(stable=True)
    counts = {expert: len([*same]) for expert, same in itertools.groupby(sorted_ids.tolist())}
    start, height = counts.pop(-1, 0), 0
    runs: Runs = {}
    for expert, count in counts.items():
        for done in range(0, count, most):
            size = min(most, count - done)
            if runs and not (mixed and height + size <= most):
                yield order[start : start + height], runs
                start, height, runs = start + height, 0, {}
            runs[expert] = size
            height += size
    if runs:
        yield order[start:] if start else order, runs


def _route(spec: RoutingSpec, tokens: Scored) -> tuple[torch.Tensor, torch.Tensor]:
    """`route`, at a third of its cost if a CPU sees a few tokens with no tie, NaN or infinity to settle."""
    logits, (count, experts), top_k = tokens.logits, tokens.logits.shape, spec.top_k
    is_plain = not spec.has_bias and spec.top_groups == spec.groups and spec.scoring in ("softmax", "sigmoid")
    if is_plain and logits.is_cpu and count <= _FEW_TOKENS and top_k < experts:
        best, ids = logits.topk(top_k + 1)
        if all(all(map(gt, [_SAFE_LOGIT, *row], [*row, -_SAFE_LOGIT])) for row in best.tolist()):
            logits, ids = logits.float(), ids[:, :top_k]
            weights = (logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()).gather(-1, ids)
            weights = weights / weights.sum(-1, keepdim=True) if spec.renormalize else weights
            return weights if spec.scale == 1 else weights * spec.scale, ids
    return route(spec, logits, tokens.score_bias)


class Layer:
    """On a CPU it keeps within `workspace_bytes`, apart from the experts that it has to decode."""

    def __init__(self, problem: LayerProblem) -> None:
        self.problem = problem
        self._is_decoded = problem.w13.traits.is_quantized or problem.w2.traits.is_quantized
        is_exact = problem.device.type != "cpu" or problem.batch_invariant or self._is_decoded
        self._dtype = torch.float32 if is_exact else problem.dtype  # of the rows between the steps

    def describe(self, tokens: int) -> str:
        return "a float32 loop over experts" if self._dtype == torch.float32 else "a loop over experts"

    def __call__(self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: object) -> None:
        """A float32 `out` asks for the exact answer."""
        problem, (count, hidden) = self.problem, out.shape
        with _without_autocast(out), torch.set_grad_enabled(False):  # weights may be parameters
            inputs = tokens.x, *self._choices(tokens)
            if torch.float32 not in (self._dtype, out.dtype):
                return self._sum_in_16_bits(*inputs, stacks, out)
            # Float32 rows are twice as large as the workspace allows for.
            spare = room(out) // 2 + 4 * (problem.w13.n + problem.w2.k) * hidden * self._is_decoded
            most = max(ceil_div(count, 2), spare // (4 * hidden * problem.top_k))
            for x, weights, ids, result in _in_parts(most, *inputs, out):
                result.copy_(self._exact_sum(x, weights, ids, stacks))

    def _choices(self, tokens: Scored | Chosen) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 weights, and local ids or -1, both `[T, top_k]`."""
        problem, count = self.problem, tokens.x.shape[0]
        width = tokens.logits.shape[1] if isinstance(tokens, Scored) else problem.top_k
        if count > (most := 2 * room(tokens.x) // (_ROUTING_BYTES * width)):
            parts = (self._choices(tokens.rows(slice(i, i + most))) for i in range(0, count, most))
            weights, ids = map(torch.cat, zip(*parts, strict=True))
        elif isinstance(tokens, Scored) and problem.routing and tokens.expert_map is None:
            weights, ids = _route(problem.routing, tokens)
        else:
            weights, ids = (pairs.view(count, -1) for pairs in choices(problem, tokens))
        return weights, ids

    def _exact_sum(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, stacks: Stacks
    ) -> torch.Tensor:
        """In slot order."""
        return functools.reduce(
            torch.Tensor.add_, self._rows(x, weights, ids, stacks, torch.float32).unbind(1)
        )

    def _sum_in_16_bits(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, stacks: Stacks, out: torch.Tensor
    ) -> None:
        y = self._rows(x, weights, ids, stacks, self._dtype)
        if self._dtype == torch.float16 and not math.isfinite(y.sum()):
            # A step may have passed its range, though the token's result does not.
            for tokens in y.amax((1, 2)).sub_(y.amin((1, 2))).isfinite().logical_not_().nonzero().split(64):
                tokens = tokens[:, 0]
                exact = self._exact_sum(x[tokens], weights[tokens], ids[tokens], stacks)
                y[tokens] = 0
                y[tokens, 0] = exact.half()
        torch.sum(y, 1, out=out)

    def _rows(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, stacks: Stacks, dtype: torch.dtype
    ) -> torch.Tensor:
        """The weighted result of every pair, `[T, top_k, H]`."""
        problem, (experts, hidden, width), (count, top_k) = self.problem, self.problem.w2.shape, ids.shape
        padded = problem.batch_invariant or (count <= _FIXED_HEIGHT and dtype == torch.float32)
        # The workspace has a 16-bit row of h for each pair, of which only one batch's exist at a time.
        row_bytes = 16 * hidden + 4 * width * (dtype.itemsize + 1)  # the temporaries of a batch
        most = max(1, (2 * room(x) + 2 * width * count * top_k) // row_bytes)
        most = _FIXED_HEIGHT if padded else min(most, _MAX_CPU_HEIGHT) if x.is_cpu else most
        weights, both = weights.reshape(-1, 1), [Projector(stack) for stack in stacks]
        if dtype != torch.float32 and count * top_k <= min(most, _FEW_PAIRS):
            chosen = list(itertools.chain(*ids.tolist()))
            if -1 not in chosen:
                return self._few_rows(x, weights, chosen, *both).view(count, top_k, hidden)
        y, ids = x.new_zeros(count * top_k, hidden, dtype=dtype), ids.flatten()
        for pairs, runs in _batches(ids, experts, most, mixed=not padded):
            rows, weight = x.index_select(0, pairs.floor_divide(top_k)), weights.index_select(0, pairs)
            if padded:
                rows, weight = (pad(tensor, (0, 0, 0, most - len(pairs))) for tensor in (rows, weight))
                rows = self._experts(rows.float(), weight, dict.fromkeys(runs, most), *both)
                rows = rows[: len(pairs)]
            else:
                rows = self._experts(rows.to(dtype), weight, runs, *both)
            if _is_captured(ids):
                rows = torch.where(ids[pairs, None] == min(runs), rows, y[pairs])
            y.index_copy_(0, pairs, rows)
        return y.view(count, top_k, hidden)

    def _few_rows(
        self, x: torch.Tensor, weights: torch.Tensor, ids: list[int], *both: Projector
    ) -> torch.Tensor:
        """One batch, in the order of the pairs. Python sorts so few sooner than PyTorch does."""
        top_k, runs = self.problem.top_k, dict.fromkeys(ids, 1)
        if len(runs) == len(ids):
            return self._experts(torch.cat([x] * top_k, 1).view(len(ids), -1), weights, runs, *both)
        order = sorted(range(len(ids)), key=ids.__getitem__)
        runs = {expert: ids.count(expert) for expert in sorted(runs)}
        pairs, tokens = torch.tensor([order, [pair // top_k for pair in order]], device="cpu").unbind()
        rows = self._experts(x.index_select(0, tokens), weights.index_select(0, pairs), runs, *both)
        return torch.empty_like(rows).index_copy_(0, pairs, rows)

    def _experts(
        self, rows: torch.Tensor, weights: torch.Tensor, runs: Runs, up: Projector, down: Projector
    ) -> torch.Tensor:
        """The weighted results of `rows`, which it may overwrite."""
        problem = self.problem
        h = self._activated(up(rows.mul_(weights) if problem.weight_input else rows, runs))
        return down(h, runs) if problem.weight_input else down(h, runs).mul_(weights)

    def _activated(self, rows: torch.Tensor) -> torch.Tensor:
        problem = self.problem
        parts = _in_parts(room(rows) // (_ACTIVATION_TEMPORARIES * rows.itemsize * problem.w2.k), rows)
        h = [activate(problem.activation, part, problem.w13.interleaved) for (part,) in parts]
        return torch.cat(h) if len(h) > 1 else h[0]


@dataclass(frozen=True)
class Matmul:
    problem: MatmulProblem

    def __call__(self, tokens: Grouped, stacks: Stacks, out: torch.Tensor, workspace: None) -> None:
        a, ends, (weights,) = tokens.x, tokens.ends, stacks
        groups = _groups(ends, len(a))
        out.zero_()
        with _without_autocast(a):
            for group, rows in _rows_by_expert(groups, len(ends)):
                bias = None if weights.bias is None else weights.bias[group].float()
                product = linear(a[rows].float(), decode(weights, group).contiguous(), bias)
                result = activate(self.problem.activation, product, weights.interleaved).to(out.dtype)
                out[rows] = torch.where(groups[rows, None] == group, result, out[rows])


def _groups(ends: torch.Tensor, count: int) -> torch.Tensor:
    """That of each of `count` indices. Each end counts as the largest so far."""
    indices = torch.arange(count, device=ends.device)
    return torch.searchsorted(ends.cummax(0).values.long(), indices, right=True)


def split_k_products(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each group that may have a share of K, with that share of `a @ b` in float32."""
    groups = _groups(ends, len(b))
    for group, inner in _rows_by_expert(groups, len(ends)):
        mine = groups[inner] == group  # not all, in a CUDA graph
        left, right = torch.where(mine, a[:, inner], 0), torch.where(mine[:, None], b[inner], 0)
        with _without_autocast(a):
            product = left.float() @ right.float()
        yield group, product
