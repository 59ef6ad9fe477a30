"""Runs Transformers' own experts modules on their own weights, with no copy.

No tensor is kept between calls: offloading, parallelism and `.to` all replace a module's tensors.
"""

from typing import Any

import torch

from ...formats import mxfp8
from ...formats.scales import E8M0
from ...functional import fused_experts
from ...gemm import grouped_mm
from ...reference.norm import normalize
from ...spec.activation import Activation
from ...spec.norm import ExpertNorm
from ...spec.weights import ExpertWeights
from .norms import NormForm

Pair = tuple[ExpertWeights, ExpertWeights]


def _fp8(experts: Any, name: str, data: torch.Tensor) -> ExpertWeights:
    scale, block = getattr(experts, f"{name}_scale_inv"), experts.block_size
    if data.dtype == torch.int8:
        return ExpertWeights.mxfp4(data.view(torch.uint8), scale)
    if block and tuple(block) == (1, mxfp8.GROUP) and scale.dtype in E8M0 and data.shape[2] % block[1] == 0:
        return ExpertWeights.mxfp8(data, scale)
    if block is None:
        scale = scale.flatten(1)
    elif name == "gate_up_proj" and scale.shape[1] == 2:  # a row of blocks each, however few rows they have
        block = data.shape[1] // 2, block[1]
    input_scale = None
    if experts.activation_scheme == "static":
        input_scale = getattr(experts, f"{name if name == 'down_proj' else 'gate_up_proj'}_activation_scale")
    return ExpertWeights.fp8(data, scale, block=block and tuple(block), input_scale=input_scale)


def _projection(experts: Any, name: str, interleaved: bool) -> ExpertWeights:
    data = getattr(experts, name)
    if data.element_size() == 1:
        return _fp8(experts, name, data)
    data = data.mT if experts.is_transposed else data
    bias = getattr(experts, f"{name}_bias").contiguous() if experts.has_bias else None
    return ExpertWeights("dense", tuple(data.shape), data, bias=bias, interleaved=interleaved)


def weights_of(experts: Any) -> Pair:
    """Views of the module's parameters."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    w13 = _projection(experts, name, experts.has_gate and not experts.is_concatenated)
    return w13, _projection(experts, "down_proj", False)


def _unfused(
    experts: Any,
    x: torch.Tensor,
    pair: Pair,
    norm: ExpertNorm | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    backend: str,
) -> torch.Tensor:
    """The module's own gate between two grouped GEMMs. Another rank's slots sort last, and give zeros."""
    w13, w2 = pair
    sorted_ids, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(1, w2.shape[0] + 1, device=x.device), out_int32=True)
    rows = grouped_mm(x[order // ids.shape[1]], w13, ends, backend=backend)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = grouped_mm(rows, w2, ends, backend=backend)
    if norm is not None:
        rows = normalize(norm, rows.float(), sorted_ids.clamp(max=w2.shape[0] - 1))
    rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
    return (rows * weights.float()[..., None]).sum(1)


def compute(
    experts: Any,
    activation: Activation | None,
    norm_form: NormForm | None,
    hidden_states: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    backend: str = "auto",
) -> torch.Tensor:
    (w13, w2), x = weights_of(experts), hidden_states
    if w13._token_dtype not in (None, x.dtype):
        x = x.to(w13.data.dtype)
    norm = None if norm_form is None else norm_form.of(experts)
    is_trained = w13.data.requires_grad or w2.data.requires_grad
    is_trained |= norm is not None and experts.post_expert_norm.weight.requires_grad
    if torch.is_grad_enabled() and not x.requires_grad and is_trained:
        x = x.detach().requires_grad_()  # so that training the experts alone raises too
    if activation is None:
        y = _unfused(experts, x, (w13, w2), norm, weights, ids, backend)
    else:
        y = fused_experts(x, w13, w2, weights, ids, activation=activation, expert_norm=norm, backend=backend)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
