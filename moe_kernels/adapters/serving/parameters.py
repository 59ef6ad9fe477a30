"""One projection's weights, kept in the parameters of a framework's layer.

Both frameworks call them `w13_*` and `w2_*`, with the checkpoint's own suffixes. The framework stays their
owner: it offloads them, moves single experts between ranks and loads new values into them. So they are
looked up on every call, and a translated or repacked projection takes their place instead of lying beside.
"""

import dataclasses
from typing import Any

import torch
from torch import nn

from ...common.memory import round_up
from ...formats.base import CHECKPOINT
from ...spec.weights import ExpertWeights, as_checkpoint
from .schemes import Scheme
from .storage import SUFFIXES

_DIVIDING_SUFFIX = "weight_global_scale"
_LARGE_FIELDS = ("data", "scale", "zero_point")


class Parameters:
    def __init__(self, layer: nn.Module, prefix: str, scheme: Scheme, **facts: Any) -> None:
        """Of a layer that is not yet processed. `facts` are any `block` or `interleaved`."""

        def present(suffixes: tuple[str, ...]) -> list[str]:
            names = (f"{prefix}_{suffix}" for suffix in suffixes)
            return [name for name in names if getattr(layer, name, None) is not None]

        self._prefix, self._scheme, self._facts = prefix, scheme, facts
        self._spare = present(scheme.spare)
        self._loaded: dict[str, str] = {}  # the parameter that the loader fills, for each field
        for field, suffixes in SUFFIXES.items():
            if names := [name for name in present(suffixes) if name not in self._spare]:
                self._loaded[field] = names[0]
        self._as_loaded = {name: getattr(layer, name).data.to("meta") for name in self.names}
        self._live: dict[str, str] = {}  # the parameter that the kernels read
        self._replaced: list[str] = []  # fields whose loaded parameter we have overwritten or emptied
        self._empty: dict[str, torch.Tensor] = {}  # fields that a layout keeps only for their shape and dtype
        self._outline: ExpertWeights | None = None  # the stored weights, on the meta device

    @property
    def names(self) -> list[str]:
        """Of the loaded parameters that we account for."""
        return [*self._loaded.values(), *self._spare]

    @property
    def layout(self) -> str | None:
        return None if self._outline is None else self._outline.layout

    def is_converted(self, layer: nn.Module) -> bool:
        """Whether the parameters have left the loader's form. Every conversion changes a shape or a dtype."""
        return not all(_is_like(getattr(layer, name), like) for name, like in self._as_loaded.items())

    def read(self, layer: nn.Module) -> ExpertWeights:
        """What the loader has left."""
        scheme, tensors = self._scheme, {f: getattr(layer, name).data for f, name in self._loaded.items()}
        if scheme.variant is not None:
            interleaved = self._facts.get("interleaved", False)
            data, bias = tensors["data"], tensors.get("bias")
            return ExpertWeights.quantize(data, scheme.variant, bias, interleaved=interleaved)
        for field in tensors.keys() & scheme.packing.keys():
            tensors[field] = scheme.packing[field].ours(tensors[field])
        if self._loaded.get("global_scale", "").endswith(_DIVIDING_SUFFIX):
            tensors["global_scale"] = 1 / tensors["global_scale"]
        return ExpertWeights._checked(scheme.format, **tensors, **self._facts)

    def outline(self) -> ExpertWeights | None:
        """What `read` will give, on the meta device. None if it has to look at the values."""
        empty = nn.Module()
        vars(empty).update(self._as_loaded)
        try:
            return self.read(empty)
        except (RuntimeError, ValueError):
            return None

    def store(self, layer: nn.Module, weights: ExpertWeights) -> None:
        """Storing again keeps every address, so captured graphs stay valid."""
        converts = weights.layout != CHECKPOINT or self._scheme.packing or self._scheme.variant
        replaceable = [field for field in _LARGE_FIELDS if converts and field in self._loaded]
        self._empty = {field: tensor for field, tensor in weights.tensors().items() if not tensor.numel()}
        self._live, self._replaced = {}, []
        for field, tensor in weights.tensors().items():
            if field in self._empty:
                continue
            name = self._loaded.get(field)
            if name is None or getattr(layer, name).data_ptr() != tensor.data_ptr():
                if name is not None and field in replaceable:
                    self._replaced.append(field)
                else:
                    name = f"{self._prefix}_prepared_{field}"
                _overwrite(layer, name, tensor)
            self._live[field] = name
        absorbed = [field for field in replaceable if field not in self._live]  # now among the codes
        self._replaced += absorbed
        self._release(layer, [*(self._loaded[field] for field in absorbed), *self._spare])
        self._outline = weights.map(lambda tensor: tensor.to("meta"))

    def _release(self, layer: nn.Module, names: list[str]) -> None:
        """They become empty. A view of the codes would hold those if they were offloaded."""
        for name in names:
            getattr(layer, name).data = getattr(layer, name).data.new_empty(0)

    def _behind_the_codes(self, layer: nn.Module, names: list[str]) -> dict[str, torch.Tensor]:
        """Places for these in their loaded form, as far as the repacked codes' memory has room to spare."""
        data, places = self._loaded["data"], {}
        memory, end = getattr(layer, data).untyped_storage(), self._as_loaded[data].nbytes
        for name in names:
            like = self._as_loaded[name]
            if (start := round_up(end, like.itemsize)) + like.nbytes <= memory.nbytes():
                places[name], end = _place(memory, start, like), start + like.nbytes
        return places

    def fetch(self, layer: nn.Module) -> ExpertWeights:
        """What `store` was given, wherever the framework has it now."""
        if self._outline is None:
            raise RuntimeError("this MoE layer was called before its weights were loaded and processed")
        tensors = dict(self._empty)
        for field, name in self._live.items():
            tensor, like = getattr(layer, name).data, getattr(self._outline, field)
            if not _is_like(tensor, like):
                if field in self._replaced or tensor.nbytes != like.nbytes:
                    raise RuntimeError(f"{name} is being reloaded: finish the update before the next call")
                tensor = tensor.view(like.dtype).view(like.shape)
            tensors[field] = tensor
        return dataclasses.replace(self._outline, **tensors)  # type: ignore[arg-type]

    def restore(self, layer: nn.Module) -> None:
        """Undoes a conversion in place, values included, since an update need not bring every tensor.

        Weights that we have quantised stay so: the model might not fit otherwise.
        """
        if self._scheme.variant is not None or not self.is_converted(layer):
            return
        checkpoint, packing = as_checkpoint(self.fetch(layer)), self._scheme.packing
        released = [name for name in self.names if not getattr(layer, name).numel()]
        places = self._behind_the_codes(layer, released)
        for name in released:
            if name not in places:
                places[name] = torch.empty_like(self._as_loaded[name], device=checkpoint.device)
            getattr(layer, name).data = places[name]
        for field in self._replaced:
            parameter, like = getattr(layer, self._loaded[field]), self._as_loaded[self._loaded[field]]
            values = getattr(checkpoint, field)
            values = (packing[field].theirs(values) if field in packing else values).contiguous().view(-1)
            # Codes change their dtype by their bytes. Scales may have been widened, exactly.
            values = (values.view(like.dtype) if values.nbytes == like.nbytes else values).view(like.shape)
            if field in self._live:
                parameter.data, values = _place(parameter.untyped_storage(), 0, like), values.clone()
            parameter.data.copy_(values)


def _is_like(tensor: torch.Tensor, like: torch.Tensor) -> bool:
    return tensor.shape == like.shape and tensor.dtype == like.dtype


def _place(memory: torch.UntypedStorage, start: int, like: torch.Tensor) -> torch.Tensor:
    """`start` is in bytes."""
    flat = like.new_empty(0, device=memory.device).set_(memory, start // like.itemsize, (like.numel(),), (1,))
    return flat.view(like.shape)


def _overwrite(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Keeps the parameter object, which carries the loader, and its memory if that has the right size."""
    parameter = getattr(layer, name, None)
    if parameter is None:
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    elif parameter.untyped_storage().nbytes() == tensor.nbytes and parameter.device == tensor.device:
        parameter.data = _place(parameter.untyped_storage(), 0, tensor).copy_(tensor)
    else:
        parameter.data = tensor
