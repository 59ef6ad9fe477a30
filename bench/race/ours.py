"""moe_kernels as an entrant. It is imported late, so that each process can choose its checkout."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .cases import CASES, DEVICE
from .formats import FORMATS, Matrix
from .weights import Layer, random_layer

if TYPE_CHECKING:
    from moe_kernels import ExpertWeights, FusedMoE


class Unserved(Exception):
    """A case that this version of the package cannot run."""


def import_from(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import moe_kernels

    if Path(moe_kernels.__file__).parent != checkout / "moe_kernels":
        raise ImportError(f"expected moe_kernels from {checkout}, got {moe_kernels.__file__}")


def offered(owner: object, name: str, what: str) -> Any:
    if not hasattr(owner, name):
        raise Unserved(f"this version has no {what}")
    return getattr(owner, name)


def weights(m: Matrix) -> "ExpertWeights":
    from moe_kernels import ExpertWeights

    if m.format == "bf16":
        return ExpertWeights.dense(m.data, bias=m.bias)
    make = offered(ExpertWeights, m.format.partition("-")[0], f"{m.format} weights")
    scales = (m.scale,) if m.global_scale is None else (m.scale, m.global_scale)
    options = {} if m.zero_point is None else {"zero_point": m.zero_point}
    return make(m.data, *scales, bias=m.bias, **options)


def fused_moe(layer: Layer, **options: Any) -> "FusedMoE":
    """`options` are those of `FusedMoE`."""
    import moe_kernels
    from moe_kernels import Activation, FusedMoE, Routing

    case, recipe, shared = layer.case, layer.case.recipe, layer.shared
    if shared:
        shared = moe_kernels.SharedExpert(weights(shared.w13), weights(shared.w2), gate=shared.gate)
    groups = {"groups": recipe.groups, "top_groups": recipe.top_groups}
    return FusedMoE(
        weights(layer.w13),
        weights(layer.w2),
        Routing(case.top_k, scoring=recipe.scoring, scale=recipe.scale, bias=layer.score_bias, **groups),
        activation=Activation(recipe.activation, limit=recipe.limit),
        router=layer.router,
        shared_expert=shared,
        activation_precision=FORMATS[case.format].activations,
        **options,
    )


def named(case: str, backend: str = "auto") -> "FusedMoE":
    """A case as our layer, for the other benchmarks."""
    with DEVICE:
        layer = random_layer(CASES[case])
    return fused_moe(layer, backend=backend)


def moe_kernels_layer(layer: Layer, backend: str) -> Callable:
    """`moe_kernels:BACKEND`, with `+sm_80` for another chip's kernels."""
    backend, _, chip = backend.partition("+")
    if chip:
        os.environ["MOE_KERNELS_CHIP"] = chip
    import moe_kernels

    case = layer.case
    if case.capacity:
        batched = offered(moe_kernels, "batched_experts", "batched rows")
        w13, w2 = (weights(m).prepare(backend=backend) for m in (layer.w13, layer.w2))
        options = {} if backend == "auto" else {"backend": backend}
        return lambda x, scale, counts, rows: batched(
            x, w13, w2, counts, x_scale=scale, expected_rows=int(rows), **options
        )
    try:
        moe = fused_moe(layer, backend=backend)
    except (ValueError, moe_kernels.Declined) as refusal:
        raise Unserved(f"this version refuses the layer: {refusal}") from refusal
    if case.ranks > 1:
        expert_map = torch.arange(case.experts, dtype=torch.int32)
        expert_map[case.local_experts :] = -1
        return lambda x, logits: moe(x, logits, expert_map=expert_map)
    if layer.lora:
        lora = moe_kernels.ExpertLoRA(*layer.lora)
        return lambda x, logits, ids: moe(x, logits, lora=lora, lora_ids=ids)
    return moe
