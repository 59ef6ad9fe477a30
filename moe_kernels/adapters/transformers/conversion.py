"""Replaces a loaded model's experts with prepared, and if asked quantised, ones."""

import contextlib
import dataclasses
import logging
import re
import warnings
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.integrations.moe import _default_apply_gate

from ...checkpoint import CheckpointError
from ...checkpoint.pretrained import Checkpoint
from ...common.checks import check_choice
from ...formats import VARIANTS
from ...layer import FusedMoE
from ...runtime.dispatch import resolve
from ...spec.activation import Activation
from ...spec.routing import Routing
from ...spec.weights import ExpertWeights, decode
from .gating import activation_of
from .in_place import weights_of
from .modules import Experts, Llama4Moe, find_experts, is_class, top_k_of, uses_interface

_logger = logging.getLogger(__name__)
_EXPANDED = [name for name, format in VARIANTS.items() if format.packing > 1]  # by Transformers' loaders
Pair = tuple[ExpertWeights, ExpertWeights]


class _Unserved(Exception):
    """A layer stays as it is, for this reason."""


class _Llama4View(SimpleNamespace):
    """Llama 4's experts, with the flags that Transformers' interface would give them."""

    has_gate = is_concatenated = is_transposed = True
    has_bias = False
    _apply_gate = _default_apply_gate


def _packed_checkpoint(model: Any) -> Checkpoint | None:
    """The files that the model came from, if they hold 4-bit experts."""
    config = getattr(model, "config", None)
    with contextlib.suppress(CheckpointError):
        source = Checkpoint(getattr(config, "name_or_path", ""), getattr(config, "_commit_hash", None))
        return source if source.model.format in _EXPANDED else None
    return None


def _packed(source: Checkpoint, name: str, device: torch.device, dtype: torch.dtype) -> Pair:
    if (number := re.search(r"layers\.(\d+)\.", name)) is None:
        raise _Unserved("its name has no layer number to look up in the checkpoint")
    return source.experts(int(number[1]), device, dtype)


def _same_values(packed: ExpertWeights, loaded: ExpertWeights) -> bool:
    """False if the weights were changed after loading, as by merging an adapter."""
    if packed.shape != loaded.shape or (packed.bias is None) != (loaded.bias is None):
        return False
    if packed.bias is not None and loaded.bias is not None and (packed.bias != loaded.bias).any():
        return False
    readings = [packed]
    if packed.global_scale is not None:  # Transformers 5.17 loses those of compressed-tensors' experts
        readings.append(dataclasses.replace(packed, global_scale=torch.ones_like(packed.global_scale)))
    # Loaders decode in bf16. Zeros must match exactly, and those show even a slight change.
    return any(
        all(
            torch.allclose(decode(reading, expert), matrix.float(), rtol=2**-6, atol=1e-7)
            for expert, matrix in enumerate(loaded.data)
        )
        for reading in readings
    )


def _read(name: str, parent: nn.Module, experts: Any, source: Checkpoint | None) -> tuple[Pair, Activation]:
    if is_class(experts, "Mxfp4GptOssExperts"):  # whose tensors are swizzled for another kernel
        if source is None:
            raise _Unserved("its MXFP4 checkpoint cannot be read")
        router = parent.get_parameter("router.weight")
        return _packed(source, name, router.device, router.dtype), source.model.activation
    if is_class(experts, "Llama4TextExperts") and is_class(parent, "Llama4TextMoe"):
        experts = _Llama4View(**experts._parameters, _modules=experts._modules)
    elif not uses_interface(experts):
        raise _Unserved(f"{type(experts).__name__} is not a known kind of experts")
    if type(experts.down_proj.data) is not torch.Tensor or experts.down_proj.is_meta:
        raise _Unserved("its weights are offloaded or distributed")
    if (activation := activation_of(experts)) is None:
        raise _Unserved("the kernels do not know its gate")
    w13, w2 = (weights.map(torch.Tensor.detach) for weights in weights_of(experts))
    if source is not None and w13._token_dtype and w2._token_dtype:
        packed = _packed(source, name, w2.device, w2.data.dtype)
        if all(map(_same_values, packed, (w13, w2))):
            return packed, activation
        warnings.warn(f"{name} differs from its 4-bit checkpoint, so that is not used", stacklevel=3)
    return (w13, w2), activation


def _in_format(weights: ExpertWeights, format: str | None) -> ExpertWeights:
    if format in (None, weights.format, f"{weights.format}-{weights.granularity}"):
        return weights.map(torch.Tensor.contiguous)
    assert format is not None
    values = weights.data if weights._token_dtype else weights.dequantize()
    try:
        return ExpertWeights.quantize(values, format, weights.bias, interleaved=weights.interleaved)
    except ValueError as error:
        raise _Unserved(error) from None


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "Transformers could not load converted experts back, and would start them at random: "
        "save the model before convert, or a layer with FusedMoE.save"
    )


@torch.no_grad()
def convert(
    model: nn.Module,
    format: str | None = None,
    *,
    backend: str = "auto",
    activation_precision: str | None = None,
    batch_invariant: bool = False,
) -> int:
    """Converts the model in place, a layer at a time, and returns how many layers moe_kernels serves.

    `format` is one of `ExpertWeights.quantize`. Without one, the experts keep their values, and those
    that Transformers expanded from a 4-bit checkpoint return to its packed form. A layer that cannot be
    converted stays as it is, with a warning. The other options are those of `FusedMoE`.
    """
    check_choice("format", format, (None, *VARIANTS))
    options: dict[str, Any] = {
        "activation_precision": activation_precision,
        "batch_invariant": batch_invariant,
    }
    backend, source = resolve(backend), _packed_checkpoint(model)
    names = [name for name, _, _ in find_experts(model)]  # no modules, so that each old one is freed in turn
    unserved: dict[str, list[str]] = {}
    for name in names:
        block = name.rpartition(".")[0]
        parent, experts = model.get_submodule(block), model.get_submodule(name)
        llama4 = is_class(parent, "Llama4TextMoe")
        try:
            if isinstance(experts, Experts):
                old = experts.layer
                weights, activation, routing = (old.w13, old.w2), old.activation, old.routing
            else:
                weights, activation = _read(name, parent, experts, source)
                routing = Routing(top_k_of(parent))
            if llama4:
                routing = Routing(routing.top_k, scoring="sigmoid", renormalize=False, weight_input=True)
            w13, w2 = (_in_format(projection, format) for projection in weights)
        except _Unserved as reason:
            unserved.setdefault(str(reason), []).append(name)
            continue
        converted = Experts(FusedMoE(w13, w2, routing, activation=activation, backend=backend, **options))
        if is_class(experts, "Mxfp4GptOssExperts"):
            vars(parent).pop("forward", None)  # the quantiser's, which calls its own kernels
        if llama4:
            model.set_submodule(block, Llama4Moe(parent, converted).train(parent.training))
        else:
            model.set_submodule(name, converted.train(experts.training))
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = _refuse_to_save

    served = sum(isinstance(experts, Experts) for _, _, experts in find_experts(model))
    summary = f"moe_kernels serves {served} of the {len(names)} MoE layers of this {type(model).__name__}"
    if unserved or not served:
        reasons = (f"; {len(left)} from {left[0]} on left unchanged: {why}" for why, left in unserved.items())
        warnings.warn(summary + "".join(reasons), stacklevel=3)
    _logger.info(summary)
    return served
