"""The mixture-of-experts layer as a module."""

import torch
from torch import nn

from . import dispatch
from .activation import SILU, Activation
from .backend import LayerProblem
from .checks import FLOATS, INTEGERS, check_tensor
from .routing import Routing
from .runner import Runner, layer_problem, runner_for
from .weights import ExpertWeights


class FusedMoE(nn.Module):
    """Routes tokens to experts, applies `w2(activation(w13(x)))` and sums the weighted results.

    `router` is a module from tokens to logits; with one, the layer can be called on tokens alone.
    `shared_expert` is a module whose output is added. `activation_precision` ("16bit", "fp8", "fp4") is
    the lowest precision that activations may be rounded to: by default fp8 for fp8 weights, else 16-bit.
    With `batch_invariant`, a token's output has the same bits whatever else is in the batch.
    """

    def __init__(
        self,
        w13: ExpertWeights,
        w2: ExpertWeights,
        routing: Routing,
        *,
        activation: Activation = SILU,
        router: nn.Module | None = None,
        shared_expert: nn.Module | None = None,
        backend: str = "auto",
        activation_precision: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.w13, self.w2, self.routing, self.activation = w13, w2, routing, activation
        self.router, self.shared_expert = router, shared_expert
        self.activation_precision, self.batch_invariant = activation_precision, batch_invariant
        self._requested = dispatch.resolve(backend)
        self._runners: dict[tuple[torch.dtype, int, int | None], Runner] = {}
        choice = dispatch.prepare_layer(self._usual_problem(), w13, w2, self._requested)
        (self.w13, self.w2), self.backend, self._declined = choice.served, choice.backend, choice.declined

    def _problem(self, dtype: torch.dtype, top_k: int, experts: int | None) -> LayerProblem:
        spec = None if experts is None else self.routing.spec(experts)
        return layer_problem(
            dtype,
            self.w13,
            self.w2,
            self.activation,
            top_k,
            spec,
            self.routing.weight_input,
            self.activation_precision,
            self.batch_invariant,
        )

    def _usual_problem(self) -> LayerProblem:
        dtype = next((w.data.dtype for w in (self.w13, self.w2) if w.format == "dense"), torch.bfloat16)
        experts = self.w2.shape[0] if self.routing.bias is None else len(self.routing.bias)
        routable = (
            experts % self.routing.groups == 0
            and experts // self.routing.groups * self.routing.top_groups >= self.routing.top_k
        )
        return self._problem(dtype, self.routing.top_k, experts if routable else None)

    def _runner(self, dtype: torch.dtype, top_k: int, experts: int | None) -> Runner:
        key = dtype, top_k, experts
        if key not in self._runners:
            self._runners[key] = runner_for(self._problem(*key), self._requested)
        return self._runners[key]

    def forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        *,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_tensor("x", x, FLOATS)
        if router_logits is None:
            if self.router is None:
                raise ValueError("router_logits: expected a tensor, since this layer has no router, got None")
            router_logits = self.router(x)
        check_tensor("router_logits", router_logits, FLOATS)
        shared = None if self.shared_expert is None else self.shared_expert(x)
        y = self._runner(x.dtype, self.routing.top_k, router_logits.shape[-1])(
            x,
            self.w13,
            self.w2,
            logits=router_logits,
            score_bias=self.routing.bias,
            expert_map=expert_map,
            out=out,
            scratch=workspace,
        )
        return y if shared is None else y.add_(shared)

    def experts(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The routed experts alone, for routing done elsewhere."""
        check_tensor("x", x, FLOATS)
        check_tensor("ids", ids, INTEGERS)
        return self._runner(x.dtype, ids.shape[-1], None)(
            x, self.w13, self.w2, weights=weights, ids=ids, expert_map=expert_map, out=out, scratch=workspace
        )

    def explain(self, *, tokens: int = 1) -> str:
        """What runs for this many tokens, and why each faster back end declined. The text is unstable."""
        kernel = dispatch.layer_kernel(self._usual_problem(), self.backend).served
        lines = [f"{self.backend}: {kernel.describe(tokens)}"]
        return "\n".join(lines + [f"{name} declined: {reason}" for name, reason in self._declined.items()])
