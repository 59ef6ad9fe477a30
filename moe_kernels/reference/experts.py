"""A loop over experts, each decoded to float32 in its turn. Only the result is rounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import linear, pad

from ..spec.family import Stacks
from ..spec.problems import LayerProblem, MatmulProblem
from ..spec.tokens import Chosen, Grouped, Scored
from ..spec.weights import ExpertWeights, decode
from .activation import activate
from .routing import choices

# A matmul's order of summation depends on its height. Where a row's bits must not depend on its
# neighbours, every matmul is this high.
_FIXED_HEIGHT = 32


def _decode(weights: ExpertWeights, expert: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    bias = None if weights.bias is None else weights.bias[expert].float()
    return decode(weights, expert).contiguous(), bias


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

    def __call__(self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: object) -> None:
        problem = self.problem
        y = out.new_zeros(len(out) * problem.top_k, problem.w2.n, dtype=torch.float32)
        padded = problem.batch_invariant or len(out) <= _FIXED_HEIGHT
        with torch.autocast(out.device.type, enabled=False):
            weights, ids = choices(problem, tokens)
            for expert, pairs in _rows_by_expert(ids, problem.w2.experts):
                x = tokens.x[pairs // problem.top_k].float()
                if problem.weight_input:
                    rows = self._expert(stacks, expert, x * weights[pairs], padded)
                else:
                    rows = self._expert(stacks, expert, x, padded) * weights[pairs]
                y[pairs] = torch.where(ids[pairs, None] == expert, rows, y[pairs])
        total, *others = y.unflatten(0, (-1, problem.top_k)).unbind(1)
        out.copy_(sum(others, total))

    def _expert(self, stacks: Stacks, expert: int, x: torch.Tensor, padded: bool) -> torch.Tensor:
        up, down = (_decode(weights, expert) for weights in stacks)

        def apply(rows: torch.Tensor) -> torch.Tensor:
            return linear(activate(self.problem.activation, linear(rows, *up), stacks[0].interleaved), *down)

        if not padded:
            return apply(x)
        blocks = pad(x, (0, 0, 0, -len(x) % _FIXED_HEIGHT)).split(_FIXED_HEIGHT)
        return torch.cat([apply(block) for block in blocks])[: len(x)]


@dataclass(frozen=True)
class Matmul:
    problem: MatmulProblem

    def __call__(self, tokens: Grouped, stacks: Stacks, out: torch.Tensor, workspace: None) -> None:
        a, ends, (weights,) = tokens.x, tokens.ends, stacks
        rows = torch.arange(len(a), dtype=torch.int32, device=a.device)
        groups = torch.searchsorted(ends.cummax(0).values, rows, right=True)
        out.zero_()
        with torch.autocast(a.device.type, enabled=False):
            for group, rows in _rows_by_expert(groups, len(ends)):
                product = linear(a[rows].float(), *_decode(weights, group))
                result = activate(self.problem.activation, product, weights.interleaved).to(out.dtype)
                out[rows] = torch.where(groups[rows, None] == group, result, out[rows])
