"""Grouped GEMMs whose groups are known only on the device, and the conversions of their operands."""

from typing import Any

import torch

from ...common.checks import dtype_name
from ...common.errors import Declined
from ...formats import blocks
from ...formats.base import Format
from ...formats.blocks import NVFP4, Groups, Operand
from ...jit import args
from ...spec.problems import ConversionProblem, ScaledProblem
from . import chip, source
from .reader import MAX_SIDE

_CONVERSIONS = args.enum("Conversion")
_DECODED_BYTES = 1 << 29  # of B at a time, unless one group's is larger


def _pack_rows(groups: int, rows: int, scale_rows: int = 0, *tensors: torch.Tensor | None) -> bytes:
    named = dict(zip(("sizes", "offsets", "scale_offsets"), (*tensors, None, None, None), strict=False))
    return args.packer("Rows")(groups=groups, rows=rows, scale_rows=scale_rows, **named)


def _rows(rows: int, scales: torch.Tensor | None, groups: Groups | None) -> bytes:
    """Of A."""
    if rows > MAX_SIDE:
        raise ValueError(f"a: expected no more rows than the limit of {MAX_SIDE}, got {rows}")
    if groups is None:
        return _pack_rows(1, rows)
    return _pack_rows(len(groups.offsets), rows, 0 if scales is None else len(scales), *groups[:3])


def _stacked_rows(stack: torch.Tensor, groups: Groups | None) -> bytes:
    """Of B."""
    return _pack_rows(len(stack), len(stack) * stack.shape[1], 0, None if groups is None else groups.sizes)


class Converter:
    def __init__(self, problem: ConversionProblem) -> None:
        if chip.capability(problem.device) < (8, 0):
            raise Declined("it needs compute capability 8.0 or later")
        self._program = chip.program(source.blocks_source(), problem.device, 80)

    def _run(self, conversion: str, rows: bytes, k: int, **tensors: torch.Tensor | None) -> None:
        tensors = {"data": None, "global_scales": None} | tensors
        self._program("BlockArgs", 0, b"", conversion=_CONVERSIONS[conversion], rows=rows, k=k, **tensors)

    def quantize(self, x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None) -> Operand:
        data, scales = blocks.zeros_for(x, groups)
        name, rows = dtype_name(x.dtype), _rows(len(x), scales, groups)
        self._run(name, rows, x.shape[1], plain=x, data=data, scales=scales, global_scales=global_scales)
        return Operand(data, scales)

    def swizzle(self, scales: torch.Tensor, groups: Groups) -> torch.Tensor:
        count, n, columns = scales.shape
        shape = blocks.padded_shape(n, columns)
        new = scales.new_empty if shape == (n, columns) else scales.new_zeros  # padding must not be NaN
        result = new((count, *shape), dtype=torch.uint8)
        rows = _stacked_rows(scales, groups)
        self._run("swizzle", rows, columns * NVFP4.group, plain=scales, scales=result)
        return result

    def decode(self, format: Format, operand: Operand, k: int, groups: Groups | None) -> Operand:
        """To bf16. Rows that no group needs are left as garbage."""
        data, scales = operand
        rows = _rows(len(data), scales, groups) if data.dim() == 2 else _stacked_rows(data, groups)
        result = data.new_empty((*data.shape[:-1], k), dtype=torch.bfloat16)
        self._run(format.name, rows, k, plain=result, data=data, scales=scales)
        return Operand(result)


class Matmul:
    """Hopper has no block-scaled instruction, so there both operands are first decoded to bf16."""

    def __init__(self, problem: ScaledProblem) -> None:
        device, format, dtype, out_dtype, n, k, k_major = self._problem = problem
        element = format if format.is_quantized else dtype
        capability = chip.capability(device)
        arch = 90 if capability == (9, 0) else chip.blackwell_arch(device)
        if arch is None or (arch == 120 and format.low_precision != "fp4"):
            raise Declined("it has no {} kernel on compute capability {}.{}".format(format.name, *capability))
        if element == torch.float32:
            raise Declined("it takes no float32 operands")
        self._converter = Converter(ConversionProblem(device)) if arch == 90 and format.is_quantized else None
        element = torch.bfloat16 if self._converter else element
        step = 32 if isinstance(element, Format) else 8
        if n % 8 or k % step or max(n, k) > MAX_SIDE:
            raise Declined(f"it needs N and K to be multiples of 8 and {step}, not {n} and {k}")
        self._program = chip.program(source.groups_source(arch, element, out_dtype, k_major), device, arch)

    def __call__(
        self, a: Operand, b: Operand, alphas: torch.Tensor | None, groups: Groups | None, out: torch.Tensor
    ) -> None:
        if self._converter is None:
            return self._multiply(_rows(len(out), a.scales, groups), a, b, alphas, groups, out)
        format, n, k = self._problem.format, self._problem.n, self._problem.k
        decoded, step = self._converter.decode(format, a, k, groups), max(1, _DECODED_BYTES // (2 * n * k))
        for first in range(0, len(b.data), step):
            data, scales, factors, *fields = (
                None if tensor is None else tensor[first : first + step]
                for tensor in (*b, alphas, *(groups or ()))
            )
            part = Groups._make(fields) if fields else None
            weights = self._converter.decode(format, Operand._make((data, scales)), k, part)
            self._multiply(_rows(len(out), a.scales, part), decoded, weights, factors, part, out)
            del weights  # before the next are allocated

    def _multiply(
        self, rows: bytes, a: Operand, b: Operand, alphas: Any, groups: Groups | None, out: torch.Tensor
    ) -> None:
        members = {"rows": rows, "n": self._problem.n, "k": self._problem.k, "alphas": alphas, "d": out}
        members |= {name: getattr(groups, name, None) for name in ("ab_strides", "c_strides")}
        members.update(a=a.data, b=b.data, a_scales=a.scales, b_scales=b.scales)
        self._program("GroupArgs", len(b.data), **members)
