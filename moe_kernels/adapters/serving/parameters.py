"""One projection's weights, kept in the parameters of a framework's layer.

Both frameworks call them `w13_*` and `w2_*`, with the checkpoint's own suffixes. The framework stays their
owner: it offloads them, moves single experts between ranks and loads new values into them. So they are
looked up on every call, and a repacked projection takes their place instead of lying beside them.
"""

import dataclasses
from typing import Any

import torch
from torch import nn

from ...formats.base import CHECKPOINT
from ...spec.weights import ExpertWeights, as_checkpoint

_SUFFIXES = {
    "data": ("weight_packed", "weight"),
    "scale": ("weight_scale_inv", "weight_scale"),  # both multiply
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "bias": ("bias", "weight_bias"),
}
_DIVIDING_SUFFIX = "weight_global_scale"


class Parameters:
    def __init__(self, layer: nn.Module, prefix: str, **facts: Any) -> None:
        """`facts` are what the tensors do not say: the `format`, and any `block` or `interleaved`."""
        self._prefix, self._facts = prefix, facts
        self._loaded: dict[str, str] = {}  # the parameter that the loader fills, for each field
        for field, suffixes in _SUFFIXES.items():
            names = (f"{prefix}_{suffix}" for suffix in suffixes)
            if name := next((name for name in names if getattr(layer, name, None) is not None), None):
                self._loaded[field] = name
        self._live: dict[str, str] = {}  # the parameter that the kernels read
        self._outline: ExpertWeights | None = None  # the stored weights, on the meta device

    @property
    def names(self) -> list[str]:
        """Of the loaded parameters that are read."""
        return list(self._loaded.values())

    @property
    def layout(self) -> str | None:
        return None if self._outline is None else self._outline.layout

    def is_repacked(self, layer: nn.Module) -> bool:
        if self._outline is None or self._outline.layout == CHECKPOINT:
            return False
        return bool(getattr(layer, self._loaded["data"]).shape == self._outline.data.shape)

    def read(self, layer: nn.Module) -> ExpertWeights:
        """What the loader has left."""
        tensors = {field: getattr(layer, name).data for field, name in self._loaded.items()}
        if self._loaded.get("global_scale", "").endswith(_DIVIDING_SUFFIX):
            tensors["global_scale"] = 1 / tensors["global_scale"]
        return ExpertWeights._checked(**tensors, **self._facts)

    def store(self, layer: nn.Module, weights: ExpertWeights) -> None:
        """Storing again keeps every address, so captured graphs stay valid."""
        for field, tensor in weights.tensors().items():
            name = self._loaded.get(field)
            if name is None or getattr(layer, name).data_ptr() != tensor.data_ptr():
                if name is None or field not in ("data", "scale") or weights.layout == CHECKPOINT:
                    name = f"{self._prefix}_prepared_{field}"
                _overwrite(layer, name, tensor)
            self._live[field] = name
        if weights.scale is None and "scale" in self._loaded:
            self._empty_scale(layer, weights)
        self._outline = weights.map(lambda tensor: tensor.to("meta"))

    def _empty_scale(self, layer: nn.Module, weights: ExpertWeights) -> None:
        """This layout keeps the scales among the codes. A view would hold those if they were offloaded."""
        scale = getattr(layer, self._loaded["scale"])
        scale.data = scale.data.new_empty(0)

    def fetch(self, layer: nn.Module) -> ExpertWeights:
        """What `store` was given, wherever the framework has it now."""
        if self._outline is None:
            raise RuntimeError("this MoE layer was called before its weights were loaded and processed")
        tensors = {}
        for field, name in self._live.items():
            tensor, like = getattr(layer, name).data, getattr(self._outline, field)
            if tensor.shape != like.shape or tensor.dtype != like.dtype:
                if tensor.nbytes != like.nbytes:
                    raise RuntimeError(f"{name} is being reloaded: finish the update before the next call")
                tensor = tensor.view(like.dtype).view(like.shape)
            tensors[field] = tensor
        return dataclasses.replace(self._outline, **tensors)

    def restore(self, layer: nn.Module) -> None:
        """Undoes a repacking in place, values included, since an update need not bring every tensor."""
        if not self.is_repacked(layer):
            return
        checkpoint = as_checkpoint(self.fetch(layer))
        room = getattr(layer, self._loaded["data"]).data.view(-1).view(torch.uint8)
        for field in ("data", "scale"):
            values = getattr(checkpoint, field)
            place, room = room[: values.nbytes].view(values.dtype), room[values.nbytes :]
            getattr(layer, self._loaded[field]).data = place.view(values.shape).copy_(values)


def _overwrite(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Keeps the parameter object, which carries the loader, and its memory if that has the right size."""
    parameter = getattr(layer, name, None)
    if parameter is None:
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    elif parameter.untyped_storage().nbytes() == tensor.nbytes and parameter.device == tensor.device:
        memory = tensor.new_empty(0).set_(parameter.untyped_storage())
        parameter.data = memory.view(tensor.shape).copy_(tensor)
    else:
        parameter.data = tensor
