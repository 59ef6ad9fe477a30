"""The layer as plain functions, for frameworks that own the weights."""

import torch

from .activation import SILU, Activation
from .checks import FLOATS, INTEGERS, check_tensor
from .dispatch import resolve
from .reference import routing as reference
from .routing import Routing
from .runner import layer_problem, runner_for
from .weights import ExpertWeights


def route(routing: Routing, router_logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor(
        "router_logits", router_logits, FLOATS, device=None if routing.bias is None else routing.bias.device
    )
    return reference.route(routing.spec(router_logits.shape[-1]), router_logits, routing.bias)


def fused_moe(
    x: torch.Tensor,
    router_logits: torch.Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    routing: Routing,
    *,
    activation: Activation = SILU,
    backend: str = "auto",
    activation_precision: str | None = None,
    batch_invariant: bool = False,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Routes `x [..., H]` by `router_logits [..., E]` and sums the experts. Options as in `FusedMoE`."""
    check_tensor("x", x, FLOATS)
    check_tensor("router_logits", router_logits, FLOATS)
    spec = routing.spec(router_logits.shape[-1])
    problem = layer_problem(
        x.dtype,
        w13,
        w2,
        activation,
        routing.top_k,
        spec,
        routing.weight_input,
        activation_precision,
        batch_invariant,
    )
    return runner_for(problem, resolve(backend))(
        x,
        w13,
        w2,
        logits=router_logits,
        score_bias=routing.bias,
        expert_map=expert_map,
        out=out,
        scratch=workspace,
    )


def fused_experts(
    x: torch.Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    weight_input: bool = False,
    activation: Activation = SILU,
    backend: str = "auto",
    activation_precision: str | None = None,
    batch_invariant: bool = False,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sums the experts `ids [..., k]` under `weights`. An id that names no local expert adds nothing."""
    check_tensor("x", x, FLOATS)
    check_tensor("ids", ids, INTEGERS)
    problem = layer_problem(
        x.dtype, w13, w2, activation, ids.shape[-1], None, weight_input, activation_precision, batch_invariant
    )
    return runner_for(problem, resolve(backend))(
        x, w13, w2, weights=weights, ids=ids, expert_map=expert_map, out=out, scratch=workspace
    )
