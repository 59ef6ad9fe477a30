"""A layer split over the ranks of a `torch.distributed` group."""

from typing import Any, cast

import torch
from torch import distributed

from .checkpoint.files import PathLike
from .checkpoint.frame import FramedMoE, FramedShard
from .checkpoint.pretrained import Checkpoint
from .common.checks import FLOATS, check_choice, check_tensor, check_type
from .layer import FusedMoE
from .runtime.loading import LoadsWhole
from .spec.norm import NEEDS_WHOLE_ROWS
from .spec.partition import Part, cut_w2, cut_w13
from .spec.weights import as_checkpoint

__all__ = ["ShardedMoE", "shard"]

Group = Any  # a ProcessGroup, or None for all ranks; builds without torch.distributed lack the class


def _part(group: Group, by: str, tokens: str) -> Part:
    check_choice("tokens", tokens, ("replicated", "local"))
    if not (distributed.is_available() and distributed.is_initialized()):
        raise RuntimeError("group: call torch.distributed.init_process_group first")
    if (rank := distributed.get_rank(group)) < 0:
        raise ValueError("group: this process is not one of its ranks")
    return Part(by, rank, distributed.get_world_size(group))


class ShardedMoE(LoadsWhole):
    """One rank's part of a layer, in `local`. Every rank of the group must make every call.

    With `tokens="replicated"`, all ranks pass the same tokens and one all-reduce gives each the whole
    result. With `tokens="local"`, each passes its own, which visit their experts' ranks by all-to-all.
    The router and the shared expert are whole on every rank. Made by `shard` or `from_pretrained`.
    """

    expert_map: torch.Tensor | None
    _owners: torch.Tensor | None

    def __init__(self, local: FusedMoE, experts: int, part: Part, group: Group, tokens: str) -> None:
        super().__init__()
        if local.expert_norm is not None and part.by == "intermediate" and part.ranks > 1:
            raise ValueError(f"by: {NEEDS_WHOLE_ROWS}")
        # The shared expert is added after the ranks' results are, so that it counts once.
        self.shared_expert, local.shared_expert = local.shared_expert, None
        self.local, self.group, self.tokens = local, group, tokens
        self._part, self._experts = part, experts
        expert_map = owners = None
        if part.by == "experts":
            shares = [len(Part(part.by, rank, part.ranks).experts(experts)) for rank in range(part.ranks)]
            owners = torch.arange(part.ranks).repeat_interleave(torch.tensor(shares)).to(local.w2.device)
            mine = owners == part.rank
            expert_map = torch.where(mine, mine.cumsum(0) - 1, -1).int()
        self.register_buffer("expert_map", expert_map, persistent=False)
        self.register_buffer("_owners", owners, persistent=False)

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        group: Group = None,
        *,
        by: str = "experts",
        tokens: str = "replicated",
        layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "ShardedMoE":
        """As `FusedMoE.from_pretrained` and then `shard`, but no rank ever holds more than its part."""
        part, checkpoint = _part(group, by, tokens), Checkpoint(model, revision)
        local = checkpoint.layer(layer, part, device or torch.get_default_device(), dtype, **options)
        return cls(local, checkpoint.model.experts, part, group, tokens)

    def forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        *,
        token_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.tokens == "replicated":
            y = self._all_reduce(
                self.local(x, router_logits, token_ids=token_ids, expert_map=self.expert_map)
            )
        else:
            check_type("x", x, torch.Tensor)
            logits = self.local._logits(x) if router_logits is None else router_logits
            y = self._all_to_all(x, logits, token_ids)
        return y if self.shared_expert is None else y.add_(self.local._beside(self.shared_expert, x))

    def _all_reduce(self, y: torch.Tensor) -> torch.Tensor:
        if y.numel():
            distributed.all_reduce(y.detach(), group=self.group)
        return y

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(arrived, rows.detach().contiguous(), received, sent, group=self.group)
        return arrived

    def _all_to_all(
        self, x: torch.Tensor, logits: torch.Tensor, token_ids: torch.Tensor | None
    ) -> torch.Tensor:
        """A token goes once to each rank that has any of its experts, and returns as their sum."""
        ranks, hidden = self._part.ranks, self.local.w2.shape[1]
        check_tensor("x", x, FLOATS, (*x.shape[:-1], hidden), self.local.w2.device)
        check_tensor("router_logits", logits, FLOATS, (*x.shape[:-1], self._experts), x.device)
        if torch.is_grad_enabled() and x.requires_grad:  # the exchange would cut the gradient off silently
            raise NotImplementedError(
                "moe_kernels is for inference only: call this layer under torch.no_grad()"
            )
        rows = x.reshape(-1, hidden)
        chosen = self.local.routing(logits.detach(), token_ids=token_ids)
        weights, ids = (pairs.reshape(-1, pairs.shape[-1]) for pairs in chosen)
        visits = torch.full((ranks, len(rows)), self._owners is None, device=x.device)
        if self._owners is not None:
            visits.scatter_(0, self._owners[ids.long()].T, True)  # an id of -1 makes a needless visit
        counts, travellers = visits.sum(1), visits.nonzero()[:, 1]
        sent, received = counts.tolist(), self._exchange(counts, [1] * ranks, [1] * ranks).tolist()

        choices = torch.cat([weights.view(torch.int32), ids], 1)  # in one message
        weights, ids = self._exchange(choices[travellers], sent, received).chunk(2, 1)
        guests = self._exchange(rows[travellers], sent, received)
        sums = self.local.experts(guests, weights.view(torch.float32), ids, expert_map=self.expert_map)
        returned = self._exchange(sums, received, sent)

        total = torch.zeros(rows.shape, dtype=torch.float32, device=x.device)
        for tokens, part in zip(travellers.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, tokens, part.float())  # a rank at a time, so the order is fixed
        return total.to(returned.dtype).view(x.shape)

    def extra_repr(self) -> str:
        return f"by={self._part.by}, rank {self._part.rank} of {self._part.ranks}, tokens={self.tokens}"


def shard(
    layer: FusedMoE, group: Group = None, *, by: str = "experts", tokens: str = "replicated"
) -> ShardedMoE:
    """A copy of this rank's `"experts"`, or of its share of every expert's `"intermediate"` width."""
    part, (experts, _, width) = _part(group, by, tokens), layer.w2.shape
    norm = layer.expert_norm
    if by == "experts":
        mine = part.experts(experts)
        norm = norm and norm._of(mine)
        w13, w2 = (w.map(lambda stack: stack[mine.start : mine.stop].clone()) for w in (layer.w13, layer.w2))
    else:
        channels = part.channels(width, layer.w2.format)
        w13 = cut_w13(as_checkpoint(layer.w13), channels, gated=layer.activation.gated)
        w2 = cut_w2(as_checkpoint(layer.w2), channels)
    kept = ("activation", "router", "shared_expert", "activation_precision", "batch_invariant")
    options = {name: getattr(layer, name) for name in kept}
    local = FusedMoE(w13, w2, layer.routing, expert_norm=norm, backend=layer._requested, **options)
    routed = ShardedMoE(local, experts, part, group, tokens)
    return cast(ShardedMoE, FramedShard(layer.frame, routed)) if isinstance(layer, FramedMoE) else routed
