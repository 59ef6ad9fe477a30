"""A problem's weights and tokens made from random numbers, on which its kernels can be tried."""

import dataclasses
import math
from typing import Any

import torch

from .. import reference
from ..common.errors import Declined
from ..common.memory import ceil_div
from ..formats.base import CHECKPOINT
from ..formats.fragments import FP8_LAYOUT
from ..formats.scales import Scaling
from ..reference.routing import choices
from ..spec.arrival import FP8
from ..spec.family import Kernel
from ..spec.linear import Linear
from ..spec.lora import ExpertLoRA
from ..spec.norm import ExpertNorm
from ..spec.problems import LayerProblem, Options
from ..spec.projection import Projection
from ..spec.shared import Shared
from ..spec.tokens import Batched, Chosen, LayerTokens, Scored
from ..spec.weights import ExpertWeights, allocate, repack

# The most relative error that a right layer shows, by what its activations are rounded to.
ERROR_BOUNDS = {None: 0.01, "fp8": 0.06, "int8": 0.06, "fp4": 0.25}
_ADAPTERS = 2  # with the tokens that have none, a kernel's fewest tokens show them all


def _normal(*shape: int) -> torch.Tensor:
    """Frameworks change the default dtype while they load."""
    return torch.randn(shape, dtype=torch.float32)


def seeded_weights(spec: Projection, device: torch.device, distinct: int | None = None) -> ExpertWeights:
    """Weights of this `spec()` that keep the variance of their input. Experts repeat after `distinct`."""
    format, std, distinct = spec.traits, spec.k**-0.5, min(distinct or spec.experts, spec.experts)
    scaling = next(iter(format.variants.values()), Scaling())
    if format.has_free_groups:
        scaling = Scaling("block", (1, spec.group))
    with device:
        weights = allocate(spec)
        for expert in range(distinct):
            parts = {"data": std * _normal(spec.n, spec.k), "bias": 0.1 * _normal(spec.n)}
            parts |= {"input_scale": torch.tensor(0.1), "zero_point": torch.tensor(format.zero_point)}
            if format.encode is not None:
                parts |= format.encode(parts["data"], scaling)
            for name, stack in weights.tensors().items():
                if name == format.float_scale:  # of any granularity
                    parts[name] = parts[name].mean() * (0.5 + torch.rand(stack.shape[1:]))
                target = stack[expert::distinct]
                own = tuple(slice(None if stride else 1) for stride in target.stride())  # if it is expanded
                target[own] = parts[name].expand_as(target)[own]
    return weights if spec.layout == CHECKPOINT else repack(weights, spec.layout == FP8_LAYOUT)


def seeded_lora(problem: LayerProblem, distinct: int | None = None) -> ExpertLoRA:
    """Adapters that change each matrix by half its size. Experts repeat after `distinct`."""
    (experts, hidden, width), rank, halves = problem.w2.shape, problem.lora_rank, 1 + problem.activation.gated
    distinct = min(distinct or experts, experts)

    def factor(*shape: int) -> torch.Tensor:
        values = _normal(_ADAPTERS, distinct, *shape) * (2 * shape[-1]) ** -0.5
        return values.to(problem.dtype)[:, torch.arange(experts) % distinct]

    with problem.device:
        up = factor(halves, rank, hidden), factor(halves, width, rank)
        return ExpertLoRA(*up, factor(rank, width), factor(hidden, rank))._checked(problem)


def error_bound(problem: LayerProblem, kernel: Kernel | None = None) -> float:
    """Activations are rounded to 8 bits at most, unless the `kernel` says otherwise."""
    if getattr(kernel, "rounds_to_fp4", False):
        return ERROR_BOUNDS["fp4"]
    bound = ERROR_BOUNDS[problem.input_precision(problem.w13) or problem.input_precision(problem.w2)]
    return max(bound, error_bound(problem.shared)) if problem.shared else bound


class SeededLayer:
    """It draws from PyTorch's generator for the problem's device."""

    def __init__(self, problem: LayerProblem, distinct: int | None = None) -> None:
        self.problem = problem
        self.weights = [seeded_weights(spec, problem.device, distinct) for spec in (problem.w13, problem.w2)]
        self._shared = None
        if (shared := problem.shared) is not None:
            own = SeededLayer(shared).weights
            gate = (_normal(1, problem.w2.n) * problem.w2.n**-0.5).to(problem.device, problem.dtype)
            options = Options(shared.activation, False, shared.precision, shared.batch_invariant, "torch")
            self._shared = Shared(own[0], own[1], options, Linear(gate, None, torch.float32))
            self.weights += own
        self._norm = None if problem.norm_eps is None else ExpertNorm(problem.norm_eps)
        self._lora = seeded_lora(problem, distinct) if problem.lora_rank else None

    def tokens(self, count: int, popularity: torch.Tensor | float = 0.0) -> LayerTokens:
        """`popularity` is added to the logits. A shard holds the first of the experts. Batches are full."""
        problem, routing, local = self.problem, self.problem.routing, self.problem.w2.experts
        with problem.device:
            if problem.arrival.batched:
                (x, scale), counts = self._rows(local, count), torch.full((local,), count)
                batched = Batched(x, counts, norm=self._norm, x_scale=scale)
                batched.flatten(problem)
                return batched
            x, scale = self._rows(count)
            ids = torch.randint(local, (count, problem.top_k), dtype=torch.int32)
            optional: dict[str, Any] = {"norm": self._norm, "x_scale": scale, "lora": self._lora}
            optional["shared"] = self._shared
            if self._lora is not None:
                optional["lora_ids"] = torch.arange(1, count + 1, dtype=torch.int32) % (_ADAPTERS + 1) - 1
            if routing is None:
                return Chosen(x, None, _normal(*ids.shape).softmax(1), ids, **optional)
            experts = routing.experts
            tokens = Scored(x, None, _normal(count, experts) + popularity, **optional)
            if experts != local:
                tokens.expert_map = torch.arange(experts, dtype=torch.int32)
            if routing.has_bias:
                tokens.score_bias = 0.01 * _normal(experts)
            if routing.has_expert_scale:
                tokens.expert_scale = (0.1 * _normal(experts)).exp()
            if routing.has_table:
                tokens.table, tokens.token_ids = ids % experts, torch.randperm(count)
            return tokens

    def _rows(self, *leading: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """And their scales, if they arrive in fp8."""
        hidden, group = self.problem.w2.n, self.problem.arrival.fp8_group
        if not group:
            return _normal(*leading, hidden).to(self.problem.dtype), None
        return _normal(*leading, hidden).to(FP8), (0.3 * _normal(*leading, ceil_div(hidden, group))).exp()

    def expected(self, tokens: LayerTokens) -> torch.Tensor:
        out = torch.empty_like(tokens.x, dtype=torch.float32)
        reference.FAMILY.kernels[LayerProblem](self.problem)(tokens, self.weights[:2], out, None)
        if (shared := self.problem.shared) and self._shared and (gate := self._shared.gate):
            weight = (tokens.x.float() @ gate.weight.float().T).sigmoid()
            everyone = Chosen(tokens.x, None, weight, torch.zeros_like(weight, dtype=torch.int32))
            reference.FAMILY.kernels[LayerProblem](shared)(everyone, self.weights[2:], y := out.clone(), None)
            out += y
        return out

    def _is_decided(self, tokens: LayerTokens) -> torch.Tensor | bool:
        """For each token, whether its experts are too far ahead for a rounding to choose others."""
        if not isinstance(tokens, Scored):
            return True
        nudge = 1e-3 * torch.randn_like(tokens.logits)
        nudged = (dataclasses.replace(tokens, logits=tokens.logits + step) for step in (nudge, -nudge))
        first, second = (choices(self.problem, each)[1].view(len(nudge), -1).sort().values for each in nudged)
        return (first == second).all(1)

    def check(self, kernel: Kernel, tokens: LayerTokens, expected: torch.Tensor, bound: float) -> None:
        """Row by row, so that one wrong row cannot hide among many."""
        out = torch.full_like(tokens.x, math.nan, dtype=self.problem.dtype)
        kernel(tokens, self.weights, out, None)
        norms = expected.norm(dim=1)
        errors = (out - expected).norm(dim=1) / norms.clamp(min=norms.mean()).clamp(min=1e-30)
        error = (errors * self._is_decided(tokens)).max().item()
        if not error <= bound:
            raise Declined(f"it is wrong: a row is {error:.1%} from float32")
