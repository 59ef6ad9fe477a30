"""How router logits become experts and their weights."""

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass

import torch

from ..common.checks import FLOATS, INTEGERS, MAX_EXPERTS, MAX_TOP_K, check_choice, check_count, check_tensor
from .switches import switch

# Its fields that hold tensors, under their names in a layer's `state_dict` and in the operations.
ROUTING_TENSORS = {"score_bias": "bias", "expert_scale": "expert_scale", "routing_table": "table"}


def as_int32(ids: torch.Tensor) -> torch.Tensor:
    """Contiguous. No id of an expert wraps into range."""
    return (ids.clamp(-1, MAX_EXPERTS).int() if ids.dtype == torch.int64 else ids).contiguous()


@dataclass(frozen=True)
class RoutingSpec:
    """A `Routing` over `experts` logits, without its tensors: all that a kernel is built from."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    has_bias: bool
    has_expert_scale: bool = False
    has_table: bool = False


@dataclass(frozen=True, eq=False)
class Routing:
    """Scores the logits in fp32, picks the `top_k` best experts, and weights them by their scores.

    `bias` is added to the scores for the choice alone. With `groups`, only experts of the
    `top_groups` best groups can be chosen; a group counts as much as its two best experts if there
    is a bias, else as its best. Ties go to the lower id, and NaN ranks as minus infinity. The weights
    are made to sum to one if `renormalize`, then multiplied by `scale` and by their expert's
    `expert_scale`. They multiply each expert's output, or its input if `weight_input`.

    With a `table [vocabulary, top_k]`, a token's experts are its row of that, and calls need `token_ids`.
    A token outside the vocabulary, or an entry that names no expert, has the id -1 and no weight.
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
    expert_scale: torch.Tensor | None = None
    table: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, MAX_TOP_K)
        check_choice("scoring", self.scoring, ("softmax", "sigmoid", "sqrtsoftplus"))
        check_count("groups", self.groups, MAX_EXPERTS)
        check_count("top_groups", self.top_groups, self.groups)
        object.__setattr__(self, "renormalize", switch("renormalize", self.renormalize))
        object.__setattr__(self, "weight_input", switch("weight_input", self.weight_input))
        if not -math.inf < self.scale < math.inf:
            raise ValueError(f"scale: expected a finite number, got {self.scale}")
        for name in ("bias", "expert_scale"):
            if (tensor := getattr(self, name)) is not None:
                check_tensor(name, tensor, FLOATS, ("experts",))
                object.__setattr__(self, name, tensor.detach().float().contiguous())
        if self.table is not None:
            check_tensor("table", self.table, INTEGERS, ("vocabulary", self.top_k))
            if not self.table.shape[0]:
                raise ValueError("table: expected a row for each token id, got none")
            if self.bias is not None or self.top_groups < self.groups:
                raise ValueError("table: it makes the choice, so takes neither a bias nor groups")
            object.__setattr__(self, "table", as_int32(self.table))

    def spec(self, experts: int) -> RoutingSpec:
        check_count("experts", experts, MAX_EXPERTS)
        if experts % self.groups:
            raise ValueError(f"groups: expected a divisor of the {experts} experts, got {self.groups}")
        if self.top_k > (eligible := experts // self.groups * self.top_groups):
            raise ValueError(f"top_k: expected at most the {eligible} eligible experts, got {self.top_k}")
        for name in ("bias", "expert_scale"):
            if (tensor := getattr(self, name)) is not None:
                check_tensor(name, tensor, FLOATS, (experts,))
        recipe = self.scoring, bool(self.renormalize), self.groups, self.top_groups, float(self.scale)
        held = self.bias is not None, self.expert_scale is not None, self.table is not None
        return RoutingSpec(experts, self.top_k, *recipe, *held)

    def _signature(self) -> Hashable:
        """Equal for routings of one `spec()`, and much quicker to make and to hash."""
        return (
            self.scoring, self.renormalize, self.groups, self.top_groups, self.scale,
            self.bias is None, self.expert_scale is None, self.table is None,
        )  # fmt: skip

    def __call__(
        self, router_logits: torch.Tensor, *, token_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns float32 weights and int32 ids, both `[T, top_k]`: best expert first, or as in the table."""
        from ..functional import route

        return route(self, router_logits, token_ids)
