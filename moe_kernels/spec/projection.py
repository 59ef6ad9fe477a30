"""A stack of expert matrices without its tensors: all that kernels, loaders and builds ahead of time know."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from .. import formats
from ..common.checks import check_choice
from ..formats.base import CHECKPOINT, Format
from ..formats.fragments import Fragments


@dataclass(frozen=True)
class Projection:
    """`ExpertWeights.spec()` gives one, and `weights.allocate` gives it tensors again."""

    format: str
    layout: str
    experts: int
    n: int
    k: int
    dtype: torch.dtype  # of `data`
    strides: tuple[int, ...] = ()  # of `data`, in elements; by default it is contiguous
    aligned: bool = True  # `data` starts on a multiple of 16 bytes
    granularity: str | None = None  # of the float scale, and its block: see `Scaling`
    block: tuple[int, int] | None = None
    bias_dtype: torch.dtype | None = None
    static_input: bool = False
    interleaved: bool = False
    group_size: int | None = None  # these two are for formats with free groups
    scale_dtype: torch.dtype | None = None
    zero_points: bool = False

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, self.traits.layouts)
        if not self.strides:
            object.__setattr__(self, "strides", torch.empty(self.data_shape, device="meta").stride())

    @property
    def traits(self) -> Format:
        return formats.traits(self.format)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.experts, self.n, self.k

    @property
    def group(self) -> int:
        """The columns under one group scale."""
        return self.group_size or self.traits.group

    @property
    def data_shape(self) -> tuple[int, ...]:
        if (fragments := self.traits.fragments(self.layout)) is None:
            return self.experts, self.n, self.k // self.traits.packing
        group_bytes = (self.scale_dtype or torch.uint8).itemsize + self.zero_points
        return self.experts, *fragments.shape(self.n, self.k, self.group, group_bytes)

    @property
    def has_fp8_layout(self) -> bool:
        fragments = self.traits.fp8_repacking
        return fragments is not None and fragments.span(self.k, self.group) >= fragments.least_span

    def repacking(self, for_fp8: bool) -> Fragments | None:
        return self.traits.fp8_repacking if for_fp8 and self.has_fp8_layout else self.traits.repacking

    def replace(self, **changes: Any) -> "Projection":
        return dataclasses.replace(self, **changes)

    def repacked(self, for_fp8: bool = False) -> "Projection":
        """What `weights.repack` leads to, if the scales are like a real model's."""
        if (fragments := self.repacking(for_fp8)) is None:
            return self
        granularity = self.granularity or fragments.granularity
        return self.replace(
            layout=fragments.layout, dtype=torch.uint8, strides=(), aligned=True, granularity=granularity
        )

    def unpacked(self) -> "Projection":
        """What `weights.as_checkpoint` leads to."""
        if self.layout == CHECKPOINT:
            return self
        format = self.traits
        granularity = self.granularity if format.float_scale in format.tensors else None
        return self.replace(
            layout=CHECKPOINT, dtype=format.dtypes[-1], strides=(), aligned=True, granularity=granularity
        )

    def transposed(self) -> "Projection":
        """Stored as `[E, K, N]`."""
        return self.replace(strides=(self.n * self.k, 1, self.n))
