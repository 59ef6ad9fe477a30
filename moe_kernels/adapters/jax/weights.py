"""`moe_kernels.ExpertWeights` as a pytree of JAX arrays."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import torch

from ...common.checks import check_choice, check_type
from ...common.errors import Declined
from ...cutlass import sm90
from ...formats import traits
from ...formats.base import CHECKPOINT, TENSOR_NAMES
from ...spec.problems import PRECISIONS, input_precision
from ...spec.switches import switch
from ...spec.weights import ExpertWeights as Native
from ...spec.weights import as_checkpoint
from . import arrays
from .device import hopper

_FACTS = ("format", "shape", "block", "interleaved", "layout")


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertWeights:
    """Stacked matrices `[E, N, K]`. The class methods are those of `moe_kernels.ExpertWeights`.

    Only `dense` can be traced. The others check and normalise their values on the host, once.
    """

    format: str
    shape: tuple[int, int, int]
    data: jax.Array
    scale: jax.Array | None = None
    global_scale: jax.Array | None = None
    bias: jax.Array | None = None
    input_scale: jax.Array | None = None
    zero_point: jax.Array | None = None
    block: tuple[int, int] | None = None
    interleaved: bool = False
    layout: str = CHECKPOINT
    transposed: bool = False  # `data` is `[E, K, N]`

    @classmethod
    def dense(
        cls,
        data: jax.Array,
        bias: jax.Array | None = None,
        *,
        interleaved: bool = False,
        transposed: bool = False,
    ) -> "ExpertWeights":
        """With `transposed`, `data` is `[E, K, N]`, as `jax.lax.ragged_dot` takes it."""
        transposed = switch("transposed", transposed)
        matrices = arrays.outline("data", data)
        matrices = matrices.mT if transposed and matrices.dim() == 3 else matrices
        biases = None if bias is None else arrays.outline("bias", bias)
        checked = Native.dense(matrices, biases, interleaved=interleaved)
        return cls(**_facts(checked), data=data, bias=bias, transposed=transposed)

    @classmethod
    def fp8(
        cls,
        data: jax.Array,
        scale: jax.Array,
        bias: jax.Array | None = None,
        *,
        block: tuple[int, int] | None = None,
        input_scale: jax.Array | None = None,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, bias=bias, input_scale=input_scale)
        return cls.from_torch(Native.fp8(**tensors, block=block, interleaved=interleaved))

    @classmethod
    def nvfp4(
        cls,
        data: jax.Array,
        scale: jax.Array,
        global_scale: jax.Array,
        bias: jax.Array | None = None,
        *,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, global_scale=global_scale, bias=bias)
        return cls.from_torch(Native.nvfp4(**tensors, interleaved=interleaved))

    @classmethod
    def mxfp4(
        cls, data: jax.Array, scale: jax.Array, bias: jax.Array | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, bias=bias)
        return cls.from_torch(Native.mxfp4(**tensors, interleaved=interleaved))

    @classmethod
    def int8(
        cls, data: jax.Array, scale: jax.Array, bias: jax.Array | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, bias=bias)
        return cls.from_torch(Native.int8(**tensors, interleaved=interleaved))

    @classmethod
    def int4(
        cls,
        data: jax.Array,
        scale: jax.Array,
        bias: jax.Array | None = None,
        *,
        zero_point: jax.Array | None = None,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, bias=bias, zero_point=zero_point)
        return cls.from_torch(Native.int4(**tensors, interleaved=interleaved))

    @classmethod
    def mxfp8(
        cls, data: jax.Array, scale: jax.Array, bias: jax.Array | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, scale=scale, bias=bias)
        return cls.from_torch(Native.mxfp8(**tensors, interleaved=interleaved))

    @classmethod
    def quantize(
        cls, data: jax.Array, format: str, bias: jax.Array | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        tensors = _on_host(data=data, bias=bias)
        return cls.from_torch(Native.quantize(**tensors, format=format, interleaved=interleaved))

    @classmethod
    def from_torch(cls, weights: Native) -> "ExpertWeights":
        """A copy on JAX's default device, in the checkpoint layout."""
        check_type("weights", weights, Native)
        return cls._copy_of(as_checkpoint(weights))

    @classmethod
    def _copy_of(cls, weights: Native) -> "ExpertWeights":
        copies: dict[str, Any] = {name: arrays.from_torch(t) for name, t in weights.tensors().items()}
        return cls(**_facts(weights), **copies)

    def prepare(self, *, activation_precision: str | None = None) -> "ExpertWeights":
        """Repacked, if JAX's devices are Hoppers and their kernels read this format in another layout."""
        check_choice("activation_precision", activation_precision, (None, *PRECISIONS))
        if traits(self.format).repacking is None or self.layout != CHECKPOINT:
            return self
        for_fp8 = input_precision(activation_precision or "16bit", self.format) == "fp8"
        try:
            hopper()
            return self._copy_of(sm90.FAMILY.prepare(self._native(arrays.to_torch), for_fp8))
        except Declined:
            return self

    def _arrays(self) -> dict[str, jax.Array]:
        return {name: array for name in TENSOR_NAMES if (array := getattr(self, name)) is not None}

    def _native(self, convert: Callable[[str, jax.Array], Any] = arrays.outline) -> Native:
        """The experts are counted afresh, since `shard_map` and `scan` cut a pytree's arrays."""
        tensors = {name: convert(name, array) for name, array in self._arrays().items()}
        if self.transposed and isinstance(tensors["data"], torch.Tensor):
            tensors["data"] = tensors["data"].mT
        return Native(**_facts(dataclasses.replace(self, shape=self._shape())), **tensors)

    def _shape(self) -> tuple[int, int, int]:
        (_, n, k), stored = self.shape, self.data.shape
        outlines: dict[str, Any] = {name: arrays.outline(name, a) for name, a in self._arrays().items()}
        wanted = (k, n) if self.transposed else Native(**_facts(self), **outlines).spec().data_shape[1:]
        if stored[1:] != wanted or any(array.shape[:1] != stored[:1] for array in self._arrays().values()):
            shapes = {name: list(array.shape) for name, array in self._arrays().items()}
            raise ValueError(
                f"weights: expected whole experts of {n} by {k}, as many in each array, got {shapes}"
            )
        return stored[0], n, k


def _facts(weights: ExpertWeights | Native) -> dict[str, Any]:
    return {name: getattr(weights, name) for name in _FACTS}


def _on_host(**named: jax.Array | None) -> dict[str, Any]:
    return {name: arrays.to_torch(name, array) for name, array in named.items() if array is not None}


jax.tree_util.register_dataclass(ExpertWeights, list(TENSOR_NAMES), [*_FACTS, "transposed"])
