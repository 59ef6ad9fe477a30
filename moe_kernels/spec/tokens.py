"""How rows reach a GEMM: a class for each layout, which checks its own tensors."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from ..common.checks import FLOATS, INTEGERS, check_tensor
from ..common.memory import ceil_div, packed
from .activation import Activation
from .lora import ExpertLoRA
from .norm import ExpertNorm
from .problems import LayerProblem, MatmulProblem
from .routing import Routing, as_int32
from .shared import Shared
from .workspace import CHUNK_STEP

MAX_ROWS = 2**31 - 1024  # so that rounding up to a tile stays within 32 bits
_UNHINTED_ROWS = 40

AnyTokens = TypeVar("AnyTokens", bound="Tokens")


@dataclass(slots=True)
class Tokens:
    """Made from a caller's tensors. Kernels see it after `flatten`, as its fields' comments describe it."""

    x: torch.Tensor  # [T, K], aligned to 16 bytes

    per_row: ClassVar[tuple[str, ...]] = ()  # the fields that are cut when it runs in chunks
    in_place: ClassVar[bool] = False  # whether the result may take the place of `x`

    def flatten(self, problem: Any) -> Sequence[int]:
        """Checks the tensors, whose `x` has the problem's dtype, and makes them contiguous.

        Returns the shape of the result.
        """
        raise NotImplementedError

    def beside_x(self) -> tuple[torch.Tensor | None, ...]:
        """The other tensors that a kernel reads."""
        raise NotImplementedError

    def rows(self: AnyTokens, part: slice) -> AnyTokens:
        given = ((name, getattr(self, name)) for name in self.per_row)
        return dataclasses.replace(self, **{name: rows[part] for name, rows in given if rows is not None})

    def chunks(self: AnyTokens, out: torch.Tensor, most: int) -> Iterator[tuple[AnyTokens, torch.Tensor]]:
        """Each with its result. They are nearly equal, so that none is small, and start on aligned rows."""
        steps = ceil_div(len(out), CHUNK_STEP)
        parts = ceil_div(steps, most // CHUNK_STEP)
        for part in range(parts):
            rows = slice(*(steps * edge // parts * CHUNK_STEP for edge in (part, part + 1)))
            yield self.rows(rows), out[rows]


@dataclass(slots=True)
class _ForLayer(Tokens):
    norm: ExpertNorm | None = dataclasses.field(default=None, kw_only=True)  # if the problem has a `norm_eps`
    # float32 [rows, groups] with any strides, if the problem has an `fp8_group`; `arrival_of` has checked it.
    x_scale: torch.Tensor | None = dataclasses.field(default=None, kw_only=True)

    in_place = True

    def _optional(self) -> tuple[torch.Tensor | None, ...]:
        norm = self.norm
        return (self.x_scale,) if norm is None else (self.x_scale, norm.weight, norm.input_weight)

    def _spread_scale(self, *rows: int) -> None:
        if (scale := self.x_scale) is not None:
            is_single = scale.numel() == 1
            self.x_scale = (
                scale.view(1).expand(*rows, 1) if is_single else scale.reshape(*rows, scale.shape[-1])
            )


@dataclass(slots=True)
class Routed(_ForLayer):
    """Each row goes to `top_k` experts. An id outside `expert_map` (without one, outside the local
    experts), or one that maps outside the local experts, adds nothing whatever its weight."""

    expert_map: torch.Tensor | None  # int32, from global to local ids
    # Where the problem has them. The shared expert's weights are to be taken from the kernel's `Stacks`.
    shared: Shared | None = dataclasses.field(default=None, kw_only=True)
    lora: ExpertLoRA | None = dataclasses.field(default=None, kw_only=True)
    # int32 or int64 [T]; one that names no adapter means none.
    lora_ids: torch.Tensor | None = dataclasses.field(default=None, kw_only=True)

    def _beside_routing(self) -> tuple[torch.Tensor | None, ...]:
        others = self.expert_map, *self._optional()
        if self.shared is not None and self.shared.gate is not None:
            others += (self.shared.gate.weight,)
        return others if self.lora is None else (*others, self.lora_ids, *self.lora._tensors())

    def _flatten(self, problem: LayerProblem, experts: int | str) -> torch.Size:
        x, hidden = self.x, problem.w2.n
        if not (shape := x.shape) or shape[-1] != hidden or x.device != problem.device:
            check_tensor("x", x, (x.dtype,), (*shape[:-1], hidden), problem.device)
        if self.x_scale is not None:
            self._spread_scale(shape[:-1].numel())
        if len(shape) != 2:
            self.x = packed(x).view(-1, hidden)
        elif not x.is_contiguous() or x.data_ptr() % 16:
            self.x = packed(x)
        if (expert_map := self.expert_map) is not None:
            check_tensor("expert_map", expert_map, INTEGERS, (experts,), problem.device)
            if not expert_map.numel():
                raise ValueError("expert_map: expected an entry for each expert, got none")
            self.expert_map = as_int32(expert_map)
        if self.norm is not None:
            self.norm = self.norm._checked(problem.w2.experts, hidden, problem.device)
        if (shared := self.shared) is not None and shared.gate is not None:
            gate = shared.gate.checked("shared_expert.gate", x)
            self.shared = shared if gate is shared.gate else shared._replace(gate=gate)
        if self.lora is not None:
            self.lora = self.lora._checked(problem)
            self.lora_ids = _one_per_token("lora_ids", self.lora_ids, shape[:-1], problem.device)
        return shape


def _per_token(
    name: str, tensor: torch.Tensor, dtypes: tuple, x_shape: torch.Size, width: int, device: torch.device
) -> torch.Tensor:
    """Has the leading dimensions of `x`, or those flattened; the second is returned."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    flat = x_shape[0] if len(x_shape) == 2 else x_shape[:-1].numel(), width
    if tensor.shape != flat or tensor.dtype not in dtypes or tensor.device != device:
        check_tensor(name, tensor, dtypes, flat if tensor.dim() == 2 else (*x_shape[:-1], width), device)
        tensor = tensor.reshape(flat)
    return tensor.contiguous()


def _per_expert(name: str, tensor: torch.Tensor, experts: int, device: torch.device) -> torch.Tensor:
    if tensor.device != device or tensor.numel() != experts or tensor.dtype != torch.float32:
        check_tensor(name, tensor, FLOATS, (experts,), device)
        tensor = tensor.float()
    return tensor.contiguous()


def _check_ids(name: str, ids: Any, leading: Sequence[int], device: torch.device) -> None:
    """They have the `leading` dimensions of the tokens, or those flattened."""
    check_tensor(name, ids, INTEGERS, None, device)
    check_tensor(name, ids, INTEGERS, (math.prod(leading),) if ids.dim() == 1 else leading)


def _one_per_token(name: str, ids: Any, leading: Sequence[int], device: torch.device) -> torch.Tensor:
    _check_ids(name, ids, leading, device)
    return (ids if ids.dim() == 1 else ids.reshape(-1)).contiguous()


def check_token_ids(token_ids: Any, leading: Sequence[int], device: torch.device) -> None:
    if token_ids is None:
        raise ValueError("token_ids: expected a tensor, since this routing has a table, got None")
    _check_ids("token_ids", token_ids, leading, device)


@dataclass(slots=True)
class Scored(Routed):
    """The kernels choose the experts."""

    logits: torch.Tensor  # [T, routing.experts], in any of `FLOATS`
    score_bias: torch.Tensor | None = None  # float32 [routing.experts]
    expert_scale: torch.Tensor | None = None  # the same
    table: torch.Tensor | None = None  # int32 [vocabulary, top_k]
    token_ids: torch.Tensor | None = None  # int32 or int64 [T], beside a table

    per_row = ("x", "logits", "token_ids", "lora_ids")

    @staticmethod
    def by(
        routing: Routing,
        x: torch.Tensor,
        expert_map: torch.Tensor | None,
        logits: torch.Tensor,
        token_ids: torch.Tensor | None,
        norm: ExpertNorm | None,
    ) -> "Scored":
        """A routing without a table ignores `token_ids`, so that a model can pass them to every layer."""
        table = routing.table
        token_ids = None if table is None else token_ids
        tokens = Scored(x, expert_map, logits, routing.bias, routing.expert_scale, table, token_ids)
        tokens.norm = norm  # a keyword to a class costs a dict
        return tokens

    def flatten(self, problem: LayerProblem) -> torch.Size:
        assert problem.routing is not None
        experts, device = problem.routing.experts, problem.device
        shape = self._flatten(problem, experts)
        if self.expert_map is None and experts != (local := problem.w2.experts):
            raise ValueError(f"router_logits: expected {local} experts, or an expert_map, got {experts}")
        self.logits = _per_token("router_logits", self.logits, FLOATS, shape, experts, device)
        if self.score_bias is not None:
            self.score_bias = _per_expert("bias", self.score_bias, experts, device)
        if self.expert_scale is not None:
            self.expert_scale = _per_expert("expert_scale", self.expert_scale, experts, device)
        if self.table is not None:
            check_tensor("table", self.table, INTEGERS, ("vocabulary", problem.top_k), device)
            check_token_ids(token_ids := self.token_ids, shape[:-1], device)
            assert token_ids is not None
            self.table, self.token_ids = as_int32(self.table), token_ids.reshape(-1).contiguous()
        return shape

    def beside_x(self) -> tuple[torch.Tensor | None, ...]:
        routing = self.score_bias, self.expert_scale, self.table, self.token_ids
        return self.logits, *routing, *self._beside_routing()


@dataclass(slots=True)
class Chosen(Routed):
    """The caller has chosen the experts."""

    weights: torch.Tensor  # [T, top_k], in any of `FLOATS`
    ids: torch.Tensor  # [T, top_k], int32 or int64

    per_row = ("x", "x_scale", "weights", "ids", "lora_ids")

    def flatten(self, problem: LayerProblem) -> torch.Size:
        shape = self._flatten(problem, "experts")
        self.weights = _per_token("weights", self.weights, FLOATS, shape, problem.top_k, problem.device)
        self.ids = _per_token("ids", self.ids, INTEGERS, shape, problem.top_k, problem.device)
        return shape

    def beside_x(self) -> tuple[torch.Tensor | None, ...]:
        return self.weights, self.ids, *self._beside_routing()


@dataclass(slots=True)
class Batched(_ForLayer):
    """Each expert has `capacity` rows of `x`, and of `x_scale [E, capacity, groups]`. Only the first `counts`
    of them are read, and only those of the result are written."""

    counts: torch.Tensor  # int32 [E], of any value
    expected_rows: int | None = None  # of an average expert
    capacity: int = 0
    first: int = 0  # a chunk's tensors start at this row of the first expert,
    window: int = 0  # and it serves so many rows of each

    def flatten(self, problem: LayerProblem) -> torch.Size:
        (experts, hidden, _), device, hint = problem.w2.shape, problem.device, self.expected_rows
        check_tensor("x", self.x, (self.x.dtype,), (experts, "capacity", hidden), device)
        check_tensor("counts", self.counts, INTEGERS, (experts,), device)
        if hint is not None and (not isinstance(hint, int) or hint < 0):
            raise ValueError(f"expected_rows: expected None or an integer from 0 on, got {hint!r}")
        shape = self.x.shape
        if experts * shape[1] > MAX_ROWS:
            raise ValueError(
                f"x: expected no more rows than the limit of {MAX_ROWS}, got {experts * shape[1]}"
            )
        self._spread_scale(*shape[:2])
        if self.norm is not None:
            self.norm = self.norm._checked(experts, hidden, device)
        self.x, self.capacity, self.window = packed(self.x).view(-1, hidden), shape[1], shape[1]
        is_narrow = self.counts.dtype == torch.int32
        self.counts = self.counts.contiguous() if is_narrow else self.counts.clamp(0, shape[1]).int()
        return shape

    def beside_x(self) -> tuple[torch.Tensor | None, ...]:
        return self.counts, *self._optional()

    def chunks(self, out: torch.Tensor, most: int) -> Iterator[tuple["Batched", torch.Tensor]]:
        """The first is as large as may be, since the later ones are mostly empty."""
        step = most // len(self.counts)
        for first in range(0, self.capacity, step):
            scale = None if self.x_scale is None else self.x_scale[:, first:]
            window = min(step, self.capacity - first)
            part = dataclasses.replace(self, x=self.x[first:], x_scale=scale, first=first, window=window)
            yield part, out[first:]

    @property
    def mean_rows(self) -> int:
        """Of an expert in this window. Without a hint, a guess that is not slow for any count."""
        rows = _UNHINTED_ROWS if self.expected_rows is None else self.expected_rows - self.first
        return max(1, min(rows, self.window))


LayerTokens = Scored | Chosen | Batched


@dataclass(slots=True)
class Grouped(Tokens):
    """The rows lie in the order of their experts. Those after the last group give zeros."""

    # int32 [G]; each counts as the largest so far, clamped to the rows. None goes with `x [G, M, K]`.
    ends: Any

    def result_shape(
        self, shape: Sequence[int], device: torch.device, activation: Activation
    ) -> tuple[int, ...]:
        """Checks that a caller's tensors fit weights of this shape. Reads no values."""
        (groups, n, k), a, offs, given = shape, self.x, self.ends, self.x.shape
        if offs is None or len(given) != 2 or given[1] != k or a.device != device:
            check_tensor("a", a, FLOATS, (groups, "M", k) if offs is None else ("M", k), device)
        if activation.gated and n % 2:
            raise ValueError(f"b: expected an even N for a gated activation, got {n}")
        width = n // 2 if activation.gated else n
        if offs is None:
            return groups, given[1], width
        check_tensor("offs", offs, INTEGERS, None, device)
        if offs.shape != (groups,):
            check_tensor("offs", offs, INTEGERS, (groups,))
        return given[0], width

    def flatten(self, problem: MatmulProblem) -> tuple[int, ...]:
        shape, offs = self.result_shape(problem.weights.shape, problem.device, problem.activation), self.ends
        if (rows := shape[0] * shape[1] if offs is None else shape[0]) > MAX_ROWS:
            raise ValueError(f"a: expected no more rows than the limit of {MAX_ROWS}, got {rows}")
        self.x = packed(self.x)
        if offs is None:
            self.x, each = self.x.flatten(0, 1), max(shape[1], 1)
            self.ends = torch.arange(each, each * shape[0] + 1, each, dtype=torch.int32, device=self.x.device)
        else:
            self.ends = offs.contiguous() if offs.dtype == torch.int32 else offs.clamp(0, rows).int()
        return shape

    def beside_x(self) -> tuple[torch.Tensor | None, ...]:
        return (self.ends,)
