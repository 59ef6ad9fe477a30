"""One expert's matrix, from the tensors that any quantiser's convention stores for it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..common.checks import FLOATS, check_tensor
from ..formats import traits
from ..formats.scales import E8M0
from ..spec.weights import ExpertWeights
from .files import CheckpointError
from .integers import Integers
from .schemes import Scheme
from .shards import ModelTensors
from .tensors import Entry

# What follows a projection's name, a dot or underscore, and perhaps `weight_`; and that tensor's part.
_ROLES = {
    "": "data",
    "weight": "data",
    "packed": "data",
    "blocks": "data",
    "qweight": "data",
    "scale": "scale",
    "scale_inv": "scale",  # multiplies, despite its name
    "scales": "scale",
    "scale_2": "global_scale",
    "global_scale": "global_divisor",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "input_global_scale": "fp4_input_scale",
    "bias": "bias",
    "zero_point": "zero_point",
    "qzeros": "zero_point",
    "g_idx": "g_idx",
    "shape": "shape",
    "input_zero_point": "input_zero_point",
}
# The roles that a format may have beside those it needs. FP4 input scales serve FP4 activations alone.
_OPTIONAL = {"fp8": {"input_scale"}, "nvfp4": {"input_scale", "fp4_input_scale"}}


@dataclass(frozen=True)
class Matrix:
    """The tensors of a projection `[N, K]`: of one expert, or of `stacked` experts."""

    entries: dict[str, Entry]  # by role
    n: int
    k: int
    stacked: int | None = None
    transposed: bool = False
    halves: int = 1  # 2 if it holds both gate and up
    interleaved: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.entries["data"].dtype not in FLOATS

    @property
    def _holds_integers(self) -> bool:
        """Some quantisers call FP4's bytes int8 too, but their scales are bytes."""
        dtype, scale = self.entries["data"].dtype, self.entries.get("scale")
        return dtype == torch.int32 or (dtype == torch.int8 and (scale is None or scale.dtype.itemsize > 1))

    @property
    def _format(self) -> str:
        """Of floats. mxfp8 counts as fp8, which may have such scales too."""
        data, scale = self.entries["data"], self.entries.get("scale")
        if not self.is_quantized:
            return "dense"
        if data.dtype == torch.float8_e4m3fn:
            return "fp8"
        if data.dtype not in (torch.uint8, torch.int8) or scale is None:
            raise data.error(f"{data.dtype} with these scales is no supported weight format")
        return "mxfp4" if scale.dtype in E8M0 else "nvfp4"

    def scheme(self, declared: Iterable[Scheme]) -> Scheme | None:
        """The first declared scheme that the tensors follow, or None if they are not quantised."""
        return self._integer_scheme(declared) if self._holds_integers else self._float_scheme(declared)

    def _integers(self, expert: int, scheme: Scheme) -> Integers:
        entries = {role: self._entry(role, expert) for role in self.entries}
        return Integers(entries, self.n, self.k, scheme)

    def _integer_scheme(self, declared: Iterable[Scheme]) -> Scheme:
        data, faults = self.entries["data"], []
        if self.transposed:
            raise data.error("integer weights in this model_type's transposed stacks are not supported")
        for scheme in (scheme for scheme in declared if scheme.storage):
            if (fault := self._integers(0, scheme).fault()) is None:
                return scheme
            faults.append(fault)
        raise (
            faults[0]
            if faults
            else data.error("holds integers, which the model's configuration does not declare")
        )

    def _float_scheme(self, declared: Iterable[Scheme]) -> Scheme | None:
        data, format = self.entries["data"], self._format
        roles = {role.replace("divisor", "scale") for role in self.entries} - {"data", "bias"}
        needed = set(traits(format).tensors[1:])
        if missing := needed - roles:
            raise data.error(f"holds {format} values, but their {min(missing)} is missing")
        for role, entry in self.entries.items():
            if role.replace("divisor", "scale") in roles - needed - _OPTIONAL.get(format, set()):
                raise entry.error(f"does not belong with {format} weights")
        if not needed:
            return None
        names = (format, "mxfp8") if format == "fp8" else (format,)
        candidates = [scheme for scheme in declared if scheme.traits.name in names]
        if not candidates:
            raise data.error(f"holds {format} values, which the model's configuration does not declare")
        for scheme in candidates:
            if traits(format).float_scale != "scale" or self._fits(scheme):
                return scheme
        scale = self.entries["scale"]
        raise scale.error(
            f"shape {list(scale.shape)} is not that of the declared {candidates[0].format} scales "
            f"for a matrix of shape {[self.n, self.k]}"
        )

    def _fits(self, scheme: Scheme) -> bool:
        scale = self._entry("scale", 0)
        sizes = [size for size in (scale.shape[::-1] if self.transposed else scale.shape) if size != 1]
        if scheme.traits.group_scale:
            groups, rest = divmod(self.k, scheme.traits.group)
            return (
                scale.dtype in E8M0 and not rest and sizes == [size for size in (self.n, groups) if size != 1]
            )
        if scheme.block is not None:
            grid = math.ceil(self.n / scheme.block[0]), math.ceil(self.k / scheme.block[1])
            return sizes == [size for size in grid if size != 1]
        return sizes == [self.n] if scheme.granularity == "channel" else sizes in ([], [self.halves])

    def _entry(self, role: str, expert: int) -> Entry:
        entry = self.entries[role]
        if self.stacked is None or entry.shape in ((), (1,)) or role == "shape":  # these serve all experts
            return entry
        if entry.shape[0] != self.stacked:
            raise entry.error(
                f"expected {self.stacked} experts, as config.json says, got shape {list(entry.shape)}"
            )
        return entry.row(expert)

    @property
    def _blocked(self) -> bool:
        """gpt-oss's MXFP4 is `[N, K/32, 16]`, though its bf16 is transposed."""
        return self.entries["data"].name.endswith("_blocks")

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        k = self.k // traits(self._format).packing
        return (self.n, k // 16, 16) if self._blocked else (k, self.n) if self.transposed else (self.n, k)

    @property
    def has_its_shape(self) -> bool:
        """Integers have one order alone, and their scheme checks it."""
        return self._holds_integers or self._entry("data", 0).shape == self._stored_shape

    def read(self, expert: int, scheme: Scheme | None, dtype: torch.dtype) -> ExpertWeights:
        """Weights `[1, N, K]` on the CPU. `dtype` is that of dense values and biases."""
        stored = self._entry("data", expert)
        if scheme and scheme.storage:
            parts = self._integers(expert, scheme).read()
            parts |= {"bias": self._entry("bias", expert).read()} if "bias" in self.entries else {}
        else:
            parts = self._floats(expert)
        try:
            weights = self._weights({role: part[None] for role, part in parts.items()}, scheme, dtype)
        except ValueError as error:
            raise stored.error(error) from None
        scale = weights.scale if traits(weights.format).has_free_groups else weights._float_scale
        if scale is not None and not scale.isfinite().all():
            stored.warn("its scale is not finite, so neither are its expert's results")
        return weights

    def _floats(self, expert: int) -> dict[str, torch.Tensor]:
        stored, wanted = self._entry("data", expert), self._stored_shape
        transposed = self.transposed and not self._blocked
        if stored.shape != wanted:
            raise stored.error(
                f"expected {list(wanted)} for an expert, from config.json, got {list(stored.shape)}"
            )
        parts = {role: self._entry(role, expert).read() for role in self.entries}
        parts = {role: t.T if transposed and t.dim() == 2 else t for role, t in parts.items()}
        return parts | {"data": parts["data"].flatten(1)}

    def _weights(
        self, parts: dict[str, torch.Tensor], scheme: Scheme | None, dtype: torch.dtype
    ) -> ExpertWeights:
        for role in parts.keys() & {"bias", "global_divisor"}:  # the conversions below would hide it
            check_tensor(role, parts[role], (*FLOATS, torch.float64))
        data, bias = parts["data"], parts["bias"].to(dtype) if "bias" in parts else None
        if scheme is None:
            return ExpertWeights.dense(data.to(dtype), bias, interleaved=self.interleaved)
        format, scale, others = scheme.traits, parts["scale"], dict[str, Any]()
        if scheme.storage:
            others.update(scale=scale, zero_point=parts.get("zero_point"))
            return ExpertWeights._checked(format.name, data, bias, self.interleaved, **others)
        if format.float_scale == "scale":
            rows = () if scheme.block is None else (math.ceil(self.n / scheme.block[0]),)
            scale = scale.reshape(1, *rows, -1)
            scale = scale.expand(1, self.halves) if scheme.granularity == "tensor" else scale
        if "global_scale" in format.tensors:
            whole = parts["global_scale"] if "global_scale" in parts else 1 / parts["global_divisor"].float()
            others["global_scale"] = whole.reshape(1, -1).repeat(1, self.halves if whole.numel() == 1 else 1)
        if "input_scale" in parts and "input_scale" in format.options:
            others["input_scale"] = parts["input_scale"].reshape(1, -1)
        codes = data.view(format.dtypes[-1])
        others.update(scale=scale, block=scheme.block)
        return ExpertWeights._checked(format.name, codes, bias, self.interleaved, **others)


def entries_of(tensors: ModelTensors, names: Iterable[str], projection: str) -> dict[str, Entry]:
    """Those of `names` that belong to `projection`, by role. One that is not understood is refused."""
    entries: dict[str, Entry] = {}
    for name in names:
        if name == projection or name.startswith((f"{projection}.", f"{projection}_")):
            role = _ROLES.get(name[len(projection) + 1 :].removeprefix("weight_"))
            if role is None or role in entries:
                raise tensors[name].error(
                    "an unknown tensor of an expert: this quantisation is not supported"
                )
            entries[role] = tensors[name]
    if "data" not in entries:
        raise CheckpointError(f"{tensors.path}: has no weights for {projection}")
    return entries
