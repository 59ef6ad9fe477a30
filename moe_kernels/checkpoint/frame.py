"""A layer whose model does more around its routed experts than add a shared one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..common.checks import FLOATS, check_tensor, check_type
from ..layer import FusedMoE, _at_fixed_height
from ..runtime import ops

Rows = Callable[[torch.Tensor], torch.Tensor]


class Frame(nn.Module):
    """`last(after(experts(before(x), router(x))) + shared_expert(x))`, for `x [..., hidden]`."""

    def __init__(self, hidden: int, batch_invariant: bool, **modules: nn.Module | None) -> None:
        super().__init__()
        self.hidden, self.batch_invariant = hidden, batch_invariant
        self.router, self.shared_expert = modules["router"], modules["shared_expert"]
        self.before, self.after, self.last = modules["before"], modules["after"], modules["last"]

    def _run(self, module: Rows | None, x: torch.Tensor) -> torch.Tensor:
        if module is None:
            return x
        return _at_fixed_height(module, x) if self.batch_invariant else module(x)

    def forward(
        self, experts: Callable[..., torch.Tensor], x: torch.Tensor, logits: torch.Tensor | None, **call: Any
    ) -> torch.Tensor:
        check_type("x", x, torch.Tensor)
        check_tensor("x", x, FLOATS, (*x.shape[:-1], self.hidden))
        logits = self._run(self.router, x) if logits is None else logits
        y = self._run(self.after, experts(self._run(self.before, x), logits, **call))
        if self.shared_expert is not None:
            y = y + self._run(self.shared_expert, x)
        return self._run(self.last, y)


class FramedMoE(FusedMoE):
    """As a `FusedMoE` it is the routed experts alone. Its router and shared expert are in `frame`."""

    frame: Frame

    def forward(  # type: ignore[override]
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, **call: Any
    ) -> torch.Tensor:
        if call.get("expert_map") is not None:
            raise ValueError("expert_map: what follows these experts needs the sum of them all; use shard()")
        out = call.pop("out", None)
        return ops.deliver(self.frame(super().forward, x, router_logits, **call), out)


class FramedShard(nn.Module):
    """One rank's routed experts, in the whole of the frame."""

    def __init__(self, frame: Frame, routed: nn.Module) -> None:
        super().__init__()
        self.frame, self.routed = frame, routed

    def forward(
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, **call: Any
    ) -> torch.Tensor:
        return self.frame(self.routed, x, router_logits, **call)
