"""Seeded layers and inputs."""

from typing import Any

import torch

from ..common.checks import check_choice
from ..formats import VARIANTS
from ..formats.dense import DTYPES
from ..layer import FusedMoE
from ..spec.routing import Routing
from ..spec.switches import switch
from ..spec.weights import ExpertWeights

FORMATS = (*DTYPES, *VARIANTS)


def in_format(
    data: torch.Tensor, format: str, bias: torch.Tensor | None = None, *, interleaved: bool = False
) -> ExpertWeights:
    """`data [E, N, K]` rounded to one of `FORMATS`."""
    check_choice("format", format, FORMATS)
    if format in DTYPES:
        return ExpertWeights.dense(data.to(DTYPES[format]), bias, interleaved=interleaved)
    return ExpertWeights.quantize(data, format, bias, interleaved=interleaved)


def random_weights(
    format: str, shape: tuple[int, int, int], *, device: torch.device | str, bias: bool = False, seed: int = 0
) -> ExpertWeights:
    """Normal weights `[E, N, K]` that keep the variance of their input."""
    generator, dtype = torch.Generator(device).manual_seed(seed), DTYPES.get(format, torch.bfloat16)

    def normal(size: tuple[int, ...], std: float) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(0, std, generator=generator)

    data, biases = normal(shape, shape[2] ** -0.5), normal(shape[:2], 0.1) if switch("bias", bias) else None
    return in_format(data, format, biases)


def random_layer(
    format: str,
    experts: int,
    hidden: int,
    intermediate: int,
    routing: Routing,
    *,
    device: torch.device | str,
    bias: bool = False,
    **options: Any,
) -> FusedMoE:
    """`options` are those of `FusedMoE`."""
    rows = intermediate * (2 if "activation" not in options or options["activation"].gated else 1)
    w13 = random_weights(format, (experts, rows, hidden), device=device, bias=bias, seed=0)
    w2 = random_weights(format, (experts, hidden, intermediate), device=device, bias=bias, seed=1)
    return FusedMoE(w13, w2, routing, **options)


def random_inputs(
    layer: FusedMoE, tokens: int, *, count: int | None = None
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """`count` pairs of tokens and router logits; by default, enough to cycle through the experts.

    The logits are the router's if the layer has one. Otherwise some experts are more popular than
    others, as in a trained model.
    """
    (experts, hidden, _), device = layer.w2.shape, layer.w2.device
    dtype = layer.w13._token_dtype or layer.w2._token_dtype or torch.bfloat16
    generator = torch.Generator(device).manual_seed(tokens)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device)

    popularity, pairs = 0.3 * normal(experts), []
    for _ in range(count or (16 if tokens <= 128 else 4 if tokens <= 2048 else 2)):
        x = normal(tokens, hidden).to(dtype)
        pairs.append((x, normal(tokens, experts) + popularity if layer.router is None else layer.router(x)))
    return pairs
