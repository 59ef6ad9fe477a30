"""The record that describes a weight format to the rest of the package."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..common.checks import check_tensor
from .fragments import FP8_LAYOUT, Fragments
from .scales import GROUP_SCALES, Scaling

CHECKPOINT = "checkpoint"  # the layout in which weights arrive and leave
TENSOR_NAMES = ("data", "scale", "global_scale", "bias", "input_scale", "zero_point")


@dataclass(frozen=True, eq=False, kw_only=True)
class Format:
    """A weight is its code less any zero point, times any group scale, times any float scale.

    Kernels apply a group scale while they decode, and a float scale to their sums.
    """

    name: str
    dtypes: tuple[torch.dtype, ...]  # that `data` may have; packed codes are kept as the last
    tensors: tuple[str, ...] = ("data", "scale")  # that a checkpoint must have
    options: tuple[str, ...] = ()  # the constructor's others, beside `bias` and `interleaved`
    check_others: Callable[..., dict[str, Any]] | None = None  # (shape, device, all but codes and groups)

    codes: str = "native"  # the dtype tells their values; or else what Triton and JAX are to decode
    packing: int = 1  # codes in an element of `data`
    decode_codes: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float
    zero_point: int = 0  # unless the weights have a tensor of that name, with one for each group
    group: int = 1  # columns under one group scale, which is `scale`; float ones may cover any multiple
    group_scale: str | None = None  # its type, from `GROUP_SCALES`
    float_scale: str | None = None  # the name of the float32 tensor, whose shape is a `Scaling`

    variants: Mapping[str, Scaling] = field(default_factory=dict)  # as `quantize` names them
    encode: Callable[[torch.Tensor, Scaling], dict[str, torch.Tensor]] | None = None  # float32 [N, K]
    repacking: Fragments | None = None  # if our CUDA kernels want another layout
    fp8_repacking: Fragments | None = None  # and yet another, beside fp8 activations
    low_precision: str | None = None  # of activations that tensor cores can multiply its codes by
    default_precision: str = "16bit"  # of activations
    policy: tuple[str, str] | None = None  # a header in `csrc/formats/`, and its type with gaps to fill
    cutlass_type: str | None = None  # of a block-scaled operand of CUTLASS's stock kernels

    @property
    def is_quantized(self) -> bool:
        return "scale" in self.tensors

    @property
    def has_free_groups(self) -> bool:
        """Whether each stack has its own group size and dtype of scales."""
        return self.group_scale == "float"

    @property
    def layouts(self) -> tuple[str, ...]:
        repackings = (repacking for repacking in (self.repacking, self.fp8_repacking) if repacking)
        return CHECKPOINT, *(layout for repacking in repackings for layout in repacking.layouts)

    def fragments(self, layout: str) -> Fragments | None:
        return (
            None if layout == CHECKPOINT else self.fp8_repacking if layout == FP8_LAYOUT else self.repacking
        )

    def check(self, data: torch.Tensor, **others: Any) -> dict[str, Any]:
        """A stack's shape and tensors, as `ExpertWeights` holds them, from any form that a user may give."""
        check_tensor("data", data, self.dtypes, ("experts", "N", "K" if self.packing == 1 else "K/2"))
        shape = _, _, k = (*data.shape[:2], data.shape[2] * self.packing)
        if k % self.group:
            raise ValueError(f"data: expected K to be a multiple of {self.group}, got {k}")
        allowed = self.tensors[1:] + self.options
        if surplus := [name for name, value in others.items() if value is not None and name not in allowed]:
            raise ValueError(f"{surplus[0]}: {self.name} weights have none")
        others = {name: others.get(name) for name in allowed}
        fields = {
            "shape": shape,
            "data": data.detach().view(self.dtypes[-1]) if self.packing > 1 else data.detach(),
        }
        if self.group_scale is not None:
            fields |= self._check_groups(
                shape, data.device, others.pop("scale"), others.pop("zero_point", None)
            )
        return fields | (self.check_others(shape, data.device, **others) if self.check_others else {})

    def _check_groups(
        self, shape: tuple[int, ...], device: torch.device, scale: Any, zero_point: Any
    ) -> dict[str, torch.Tensor]:
        (experts, n, k), dtypes = shape, GROUP_SCALES[str(self.group_scale)].dtypes
        groups = "K/G" if self.has_free_groups else k // self.group
        check_tensor("scale", scale, dtypes, (experts, n, groups), device)
        if k and (not scale.shape[2] or k % (scale.shape[2] * self.group)):
            raise ValueError(f"scale: expected even groups that divide K = {k}, got {scale.shape[2]} of them")
        tensors = {"scale": scale.detach().view(dtypes[0]) if scale.itemsize == 1 else scale.detach()}
        if zero_point is not None:
            check_tensor("zero_point", zero_point, (torch.uint8,), scale.shape, device)
            tensors["zero_point"] = zero_point.detach()
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def decode(
        self, data: torch.Tensor, scale: torch.Tensor | None, zero_point: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One matrix in float32, before its float scale."""
        values = self.decode_codes(data)
        if self.group_scale is None or scale is None:
            return values
        groups = values.unflatten(1, (scale.shape[1], values.shape[1] // max(1, scale.shape[1])))
        if self.zero_point:
            groups -= self.zero_point if zero_point is None else zero_point[..., None]
        return groups.mul_(GROUP_SCALES[self.group_scale].decode(scale)[..., None]).flatten(1)
