"""Block-scaled grouped GEMMs in PyTorch operations. The groups are read on the host."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..common.memory import round_up
from ..formats import blocks, e2m1
from ..formats.blocks import NVFP4, TILE_ROWS, Groups, Operand
from ..formats.scales import to_e4m3
from ..spec.problems import ScaledProblem
from .lists import float32_product


def _spans(
    groups: Groups | None, rows: int, scales: torch.Tensor | None
) -> Iterator[tuple[int, slice, slice]]:
    """Each group that has rows, with them and its rows of scales."""
    if groups is None:
        yield 0, slice(None), slice(None)
        return
    firsts, counts = groups.offsets.tolist(), groups.sizes[:, 0].tolist()
    scale_firsts = firsts if groups.scale_offsets is None else groups.scale_offsets.tolist()
    for group, (first, count, scale_first) in enumerate(zip(firsts, counts, scale_firsts, strict=True)):
        if count <= 0:
            continue
        if not 0 <= first <= rows - count:
            raise ValueError(
                f"expert_offsets: expected groups within {rows} rows, "
                f"got {count} from row {first} in group {group}"
            )
        scale_end = scale_first + round_up(count, TILE_ROWS)
        if scales is not None and (scale_first % TILE_ROWS or scale_first < 0 or scale_end > len(scales)):
            raise ValueError(
                f"sf_offsets: expected whole tiles of {TILE_ROWS} within {len(scales)} rows of scales, "
                f"got rows {scale_first} to {scale_end} in group {group}"
            )
        yield group, slice(first, first + count), slice(scale_first, scale_end)


def _check_widths(groups: Groups, group: int, n: int, k: int) -> None:
    assert groups.ab_strides is not None and groups.c_strides is not None
    for name, got, wanted in (
        ("problem_sizes", groups.sizes[group, 1:].tolist(), [n, k]),
        ("ab_strides", groups.ab_strides[group].item(), k),
        ("c_strides", groups.c_strides[group].item(), n),
    ):
        if got != wanted:
            raise ValueError(f"{name}: expected {wanted} for N={n} and K={k}, got {got} in group {group}")


@dataclass(frozen=True)
class Matmul:
    problem: ScaledProblem

    def _decode(self, operand: Operand, rows: slice | int, scale_rows: slice | int) -> torch.Tensor:
        data = operand.data[rows]
        if operand.scales is None:
            return data
        format = self.problem.format
        scales = blocks.unswizzle(operand.scales[scale_rows], len(data), self.problem.k // format.group)
        return format.decode(data, scales).bfloat16()  # exact

    def __call__(
        self, a: Operand, b: Operand, alphas: torch.Tensor | None, groups: Groups | None, out: torch.Tensor
    ) -> None:
        for group, rows, scale_rows in _spans(groups, len(out), a.scales):
            weights = self._decode(b, group, group)
            if groups is not None and groups.ab_strides is not None:
                _check_widths(groups, group, *weights.shape)
            product = float32_product(self._decode(a, rows, scale_rows), weights.T)
            out[rows] = product if alphas is None else product * alphas[group]


class Converter:
    def quantize(self, x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None) -> Operand:
        data, scales = blocks.zeros_for(x, groups)
        for group, rows, scale_rows in _spans(groups, len(x), scales):
            values = x[rows].float().unflatten(1, (-1, NVFP4.group))
            scale = to_e4m3(values.abs().amax(-1) / e2m1.MAX * global_scales[group])
            step = scale.float()[..., None]
            scaled = torch.where(step > 0, values * global_scales[group] / step, 0)
            data[rows] = e2m1.encode(scaled.flatten(1))
            scales[scale_rows] = blocks.swizzle(scale.view(torch.uint8))
        return Operand(data, scales)

    def swizzle(self, scales: torch.Tensor, groups: Groups) -> torch.Tensor:
        return blocks.swizzle(scales.view(torch.uint8))
