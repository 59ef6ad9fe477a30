"""The experts of a framework's layer, from loading to the call."""

import torch
from torch import nn

from ... import dispatch
from ...activation import Activation
from ...backend import Declined
from ...checks import FLOATS, MAX_EXPERTS, MAX_TOP_K
from ...functional import fused_experts, fused_moe
from ...routing import Routing
from ...runner import Options, layer_problem
from ...weights import ExpertWeights
from ...workspace import workspace_bytes
from .parameters import Encoding, Projection
from .policy import Unserved, strict


def check_limits(dtype: torch.dtype, experts: int, top_k: int) -> None:
    """Within these, some back end serves every layer."""
    if dtype not in FLOATS:
        raise Unserved(f"activations in {dtype}")
    if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
        raise Unserved(f"more than {MAX_EXPERTS} experts, or more than {MAX_TOP_K} to a token")


class ServedExperts:
    """Holds no tensor and no reference to the layer, which every method is given."""

    def __init__(
        self,
        layer: nn.Module,
        w13: Encoding,
        w2: Encoding,
        *,
        name: str,
        dtype: torch.dtype,
        activation: Activation,
        weight_input: bool,
        batch_invariant: bool,
    ) -> None:
        self._projections = Projection(layer, "w13", w13), Projection(layer, "w2", w2)
        self._name, self._dtype, self._activation = name, dtype, activation
        self._weight_input, self._batch_invariant = weight_input, batch_invariant
        self.backend = ""  # chosen by the first `prepare`
        self.declined: dict[str, str] = {}  # the reason of each faster back end

    def prepare(self, layer: nn.Module, top_k: int, routing: Routing | None = None, logits: int = 0) -> None:
        """Follows every load. Calls will route by `routing` over `logits` experts, or else bring ids."""
        if all(projection.is_repacked(layer) for projection in self._projections):
            return
        first = not self.backend
        w13, w2 = (projection.read(layer) for projection in self._projections)
        wanted = self.backend or ("cutlass" if strict() else dispatch.resolve("auto"))
        options = Options(self._activation, self._weight_input, None, self._batch_invariant, wanted)
        problem = layer_problem(
            self._dtype, w13, w2, top_k, routing.spec(logits) if routing else None, options
        )
        try:
            choice = dispatch.prepare_layer(problem, w13, w2, wanted)
        except Declined as reason:
            cause = " (MOE_KERNELS_STRICT is set)" if strict() else ""
            raise Declined(f"{self._name}: {reason}{cause}") from None
        layouts = [projection.layout for projection in self._projections]
        if not first and layouts != [weights.layout for weights in choice.served]:
            raise Declined(
                f"{self._name}: the new weights' scales need another layout than the kernels were built "
                "for; restart from the new checkpoint"
            )
        for projection, weights in zip(self._projections, choice.served, strict=True):
            projection.store(layer, weights)
        if first:
            self.backend, self.declined = choice.backend, choice.declined
            self._warm_up(layer, top_k, routing, logits)

    def _warm_up(self, layer: nn.Module, top_k: int, routing: Routing | None, logits: int) -> None:
        """The first call builds the kernels, and must not come during the capture of a graph."""
        w2 = self.weights(layer)[1]
        x = torch.zeros(1, w2.shape[1], dtype=self._dtype, device=w2.device)
        if routing is None:
            ids = x.new_zeros(1, top_k, dtype=torch.int32)
            self.experts(layer, x, ids.float(), ids)
        else:
            nowhere = x.new_full((logits,), -1, dtype=torch.int32) if logits != w2.shape[0] else None
            self.moe(layer, x, x.new_zeros(1, logits), routing, expert_map=nowhere)

    def restore(self, layer: nn.Module) -> None:
        """Precedes a reload, if the framework does not rebuild the parameters itself."""
        for projection in self._projections:
            projection.restore(layer)

    def weights(self, layer: nn.Module) -> tuple[ExpertWeights, ExpertWeights]:
        w13, w2 = self._projections
        return w13.fetch(layer), w2.fetch(layer)

    def workspace_bytes(self, layer: nn.Module, tokens: int, top_k: int) -> int:
        return workspace_bytes(*self.weights(layer), tokens, top_k)

    def moe(
        self,
        layer: nn.Module,
        x: torch.Tensor,
        logits: torch.Tensor,
        routing: Routing,
        *,
        expert_map: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        w13, w2 = self.weights(layer)
        return fused_moe(
            x,
            logits,
            w13,
            w2,
            routing,
            activation=self._activation,
            backend=self.backend,
            batch_invariant=self._batch_invariant,
            expert_map=expert_map,
            workspace=workspace,
        )

    def experts(
        self,
        layer: nn.Module,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        w13, w2 = self.weights(layer)
        return fused_experts(
            x,
            w13,
            w2,
            weights,
            ids,
            weight_input=self._weight_input,
            activation=self._activation,
            backend=self.backend,
            batch_invariant=self._batch_invariant,
            expert_map=expert_map,
            out=out,
            workspace=workspace,
        )

    def describe(self) -> str:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.declined.items())
        return f"on {self.backend}" + (f" ({reasons})" if reasons else "")
