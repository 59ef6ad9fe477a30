"""How router logits become experts and their weights."""

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass

import torch

from ..common.checks import FLOATS, MAX_EXPERTS, MAX_TOP_K, check_choice, check_count, check_tensor
from .switches import switch


@dataclass(frozen=True)
class RoutingSpec:
    """A `Routing` over `experts` logits, without its tensor: all that a kernel is built from."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    has_bias: bool


@dataclass(frozen=True, eq=False)
class Routing:
    """Scores the logits in fp32, picks the `top_k` best experts, and weights them by their scores.

    `bias` is added to the scores for the choice alone. With `groups`, only experts of the
    `top_groups` best groups can be chosen; a group counts as much as its two best experts if there
    is a bias, else as its best. Ties go to the lower id, and NaN ranks as minus infinity. The weights
    are made to sum to one if `renormalize`, then multiplied by `scale`. They multiply each expert's
    output, or its input if `weight_input`.
    """

    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias: torch.Tensor | None = None
    weight_input: bool = False

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, MAX_TOP_K)
        check_choice("scoring", self.scoring, ("softmax", "sigmoid", "sqrtsoftplus"))
        check_count("groups", self.groups, MAX_EXPERTS)
        check_count("top_groups", self.top_groups, self.groups)
        object.__setattr__(self, "renormalize", switch("renormalize", self.renormalize))
        object.__setattr__(self, "weight_input", switch("weight_input", self.weight_input))
        if not -math.inf < self.scale < math.inf:
            raise ValueError(f"scale: expected a finite number, got {self.scale}")
        if self.bias is not None:
            check_tensor("bias", self.bias, FLOATS, ("experts",))
            object.__setattr__(self, "bias", self.bias.detach().float().contiguous())

    def spec(self, experts: int) -> RoutingSpec:
        check_count("experts", experts, MAX_EXPERTS)
        if experts % self.groups:
            raise ValueError(f"groups: expected a divisor of the {experts} experts, got {self.groups}")
        if self.top_k > (eligible := experts // self.groups * self.top_groups):
            raise ValueError(f"top_k: expected at most the {eligible} eligible experts, got {self.top_k}")
        if self.bias is not None:
            check_tensor("bias", self.bias, FLOATS, (experts,))
        recipe = self.scoring, bool(self.renormalize), self.groups, self.top_groups, float(self.scale)
        return RoutingSpec(experts, self.top_k, *recipe, has_bias=self.bias is not None)

    def _signature(self) -> Hashable:
        """Equal for routings of one `spec()`, and much quicker to make and to hash."""
        return self.scoring, self.renormalize, self.groups, self.top_groups, self.scale, self.bias is None

    def __call__(self, router_logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns float32 weights and int32 ids, both `[T, top_k]`, best expert first."""
        from ..functional import route

        return route(self, router_logits)
