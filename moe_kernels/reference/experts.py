"""A loop over experts, each decoded to float32 in its turn. Only the result is rounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import linear, pad

from .. import formats
from ..backend import LayerCall, LayerProblem, MatmulProblem
from ..weights import ExpertWeights
from .activation import activate
from .routing import local_ids, route

# A matmul's order of summation depends on its height. Where a row's bits must not depend on its
# neighbours, every matmul is this high.
_FIXED_HEIGHT = 32


def _decode(weights: ExpertWeights, expert: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    bias = None if weights.bias is None else weights.bias[expert].float()
    return formats.decode(weights, expert).contiguous(), bias


def _rows_by_expert(ids: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert with the indices of its rows. A CUDA graph cannot know them, so it visits all."""
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():
        everything = torch.arange(len(ids), device=ids.device)
        yield from ((expert, everything) for expert in range(experts))
        return
    sorted_ids, order = ids.sort(stable=True)
    present, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, rows in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, rows


@dataclass(frozen=True)
class Layer:
    problem: LayerProblem

    def describe(self, tokens: int) -> str:
        return "a float32 loop over experts"

    def __call__(self, call: LayerCall) -> None:
        with torch.autocast(call.x.device.type, enabled=False):
            call.out.copy_(self._sum_of_experts(call))

    def _sum_of_experts(self, call: LayerCall) -> torch.Tensor:
        problem, (tokens, hidden) = self.problem, call.x.shape
        weights, ids = call.weights, call.ids
        if weights is None or ids is None:
            assert problem.routing is not None and call.logits is not None
            weights, ids = route(problem.routing, call.logits, call.score_bias)
        ids = local_ids(ids, call.expert_map, problem.w2.experts).flatten()
        weights = weights.float().reshape(-1, 1)
        y = call.x.new_zeros(len(ids), hidden, dtype=torch.float32)
        for expert, pairs in _rows_by_expert(ids, problem.w2.experts):
            x = call.x[pairs // problem.top_k].float()
            if problem.weight_input:
                rows = self._expert(call, expert, x * weights[pairs])
            else:
                rows = self._expert(call, expert, x) * weights[pairs]
            y[pairs] = torch.where(ids[pairs, None] == expert, rows, y[pairs])
        total, *others = y.view(tokens, problem.top_k, hidden).unbind(1)
        return sum(others, total)

    def _expert(self, call: LayerCall, expert: int, x: torch.Tensor) -> torch.Tensor:
        up, down = _decode(call.w13, expert), _decode(call.w2, expert)

        def apply(rows: torch.Tensor) -> torch.Tensor:
            return linear(activate(self.problem.activation, linear(rows, *up), call.w13.interleaved), *down)

        if not self.problem.batch_invariant and len(call.x) > _FIXED_HEIGHT:
            return apply(x)
        blocks = pad(x, (0, 0, 0, -len(x) % _FIXED_HEIGHT)).split(_FIXED_HEIGHT)
        return torch.cat([apply(block) for block in blocks])[: len(x)]


@dataclass(frozen=True)
class Matmul:
    problem: MatmulProblem

    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        rows = torch.arange(len(a), dtype=torch.int32, device=a.device)
        groups = torch.searchsorted(ends.cummax(0).values, rows, right=True)
        out.zero_()
        with torch.autocast(a.device.type, enabled=False):
            for group, rows in _rows_by_expert(groups, len(ends)):
                product = linear(a[rows].float(), *_decode(weights, group))
                result = activate(self.problem.activation, product, weights.interleaved).to(out.dtype)
                out[rows] = torch.where(groups[rows, None] == group, result, out[rows])
