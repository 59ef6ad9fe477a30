"""A layer whose model does more around its routed experts than add a shared one."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..common.checks import FLOATS, check_tensor, check_type
from ..common.torch_internals import is_autocasting, is_hooked
from ..layer import FusedMoE, beside
from ..runtime import ops
from ..runtime.routers import linear_of
from ..runtime.runner import WORKSPACE_IN_USE
from ..shared import SharedExpert
from ..spec.stored import may_overlap

Rows = Callable[[torch.Tensor], torch.Tensor]


class Frame(nn.Module):
    """`last(after(experts(before(x), router(x))) + shared_expert(x))`, for `x [..., hidden]`."""

    def __init__(self, hidden: int, layer: FusedMoE, **modules: nn.Module | None) -> None:
        super().__init__()
        self.hidden, self.batch_invariant = hidden, layer.batch_invariant
        # Not the layer itself, whose weights a shard of it must not keep alive.
        self._offered = layer._options, layer._requested, layer._usual_call(layer._parts)[0]
        self.router, self.shared_expert = modules["router"], modules["shared_expert"]
        self.before, self.after, self.last = modules["before"], modules["after"], modules["last"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shared_expert" and isinstance(value, SharedExpert):
            value = value._taking(*self._offered)
        super().__setattr__(name, value)

    def _run(self, module: Rows | None, x: torch.Tensor) -> torch.Tensor:
        return x if module is None else beside(module, x, self.batch_invariant)

    def _logits(self, x: torch.Tensor, backend: str) -> torch.Tensor:
        router = self.router
        if type(router) is nn.Sequential and len(router) == 2 and not is_hooked(router):  # after a norm
            x, router = self._run(router[0], x), router[1]
        if is_autocasting() or (matrix := linear_of(router, x.dtype)) is None:
            return self._run(router, x)
        return ops.router_logits(x, matrix, backend, self.batch_invariant)

    def forward(
        self,
        experts: Callable[..., torch.Tensor],
        backend: str,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        **call: Any,
    ) -> torch.Tensor:
        check_type("x", x, torch.Tensor)
        check_tensor("x", x, FLOATS, (*x.shape[:-1], self.hidden))
        logits = self._logits(x, backend) if logits is None else logits
        y = self._run(self.after, experts(self._run(self.before, x), logits, **call))
        if self.shared_expert is not None:
            y = y + self._run(self.shared_expert, x)
        return self._run(self.last, y)


class FramedMoE(FusedMoE):
    """As a `FusedMoE` it is the routed experts alone. Its router and shared expert are in `frame`."""

    frame: Frame

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("router", "shared_expert") and "frame" in self._modules:
            raise AttributeError(f"{name}: this layer runs that of its frame, so set frame.{name}")
        super().__setattr__(name, value)

    def forward(  # type: ignore[override]
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, **call: Any
    ) -> torch.Tensor:
        if call.get("expert_map") is not None:
            raise ValueError("expert_map: what follows these experts needs the sum of them all; use shard()")
        out, workspace = call.pop("out", None), call.get("workspace")
        # The experts may never see `x`, which the shared expert reads after them.
        are_tensors = isinstance(x, torch.Tensor) and isinstance(workspace, torch.Tensor)
        if are_tensors and not ops.is_observed(x) and may_overlap(call["workspace"], x):
            warnings.warn(WORKSPACE_IN_USE, stacklevel=1)
            del call["workspace"]
        return ops.deliver(self.frame(super().forward, self.backend, x, router_logits, **call), out)


class FramedShard(nn.Module):
    """One rank's routed experts, in the whole of the frame."""

    def __init__(self, frame: Frame, routed: nn.Module) -> None:
        super().__init__()
        self.frame, self.routed = frame, routed

    @property
    def local(self) -> Any:
        return self.routed.local

    @property
    def expert_map(self) -> Any:
        return self.routed.expert_map

    def forward(
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, **call: Any
    ) -> torch.Tensor:
        return self.frame(self.routed, self.local.backend, x, router_logits, **call)
