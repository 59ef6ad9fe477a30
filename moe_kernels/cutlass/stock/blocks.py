"""Grouped GEMMs whose groups are known only on the device, and the conversions of their operands."""

import struct

import torch

from ...backend import Declined
from ...formats import blocks
from ...formats.blocks import BLOCKS, Groups, Operand
from . import chip, source
from .reader import MAX_SIDE

# In the order of `Blocks::All` in csrc/stock/blocks.hpp: two decoders, the swizzle, three quantisers.
_OPERATIONS = ("nvfp4", "mxfp8", "swizzle", torch.bfloat16, torch.float16, torch.float32)
_DECODED_BYTES = 1 << 29  # of B at a time, unless one group's is larger


def _pack(*fields: torch.Tensor | int | None) -> bytes:
    numbers = (field.data_ptr() if isinstance(field, torch.Tensor) else field or 0 for field in fields)
    return struct.pack(f"{len(fields)}Q", *numbers)


def _rows(rows: int, scales: torch.Tensor | None, groups: Groups | None) -> bytes:
    """`Rows` in csrc/stock/rows.hpp, for A."""
    if rows > MAX_SIDE:
        raise ValueError(f"a: expected no more rows than the limit of {MAX_SIDE}, got {rows}")
    if groups is None:
        return _pack(1, rows, 0, None, None, None)
    return _pack(len(groups.offsets), rows, 0 if scales is None else len(scales), *groups[:3])


def _stacked_rows(stack: torch.Tensor, groups: Groups | None) -> bytes:
    """The same for B."""
    return _pack(len(stack), len(stack) * stack.shape[1], 0, groups and groups.sizes, None, None)


class Converter:
    def __init__(self, device: torch.device) -> None:
        if chip.capability(device) < (8, 0):
            raise Declined("it needs compute capability 8.0 or later")
        self._program = chip.program(source.blocks_source(), device, 80)

    def _run(
        self, operation: object, rows: bytes, k: int, plain: torch.Tensor, *others: torch.Tensor | None
    ) -> None:
        self._program(_pack(_OPERATIONS.index(operation)) + rows + _pack(k, plain, *others))

    def quantize(self, x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None) -> Operand:
        data, scales = blocks.zeros_for(x, groups)
        self._run(x.dtype, _rows(len(x), scales, groups), x.shape[1], x, data, scales, global_scales)
        return Operand(data, scales)

    def swizzle(self, scales: torch.Tensor, groups: Groups) -> torch.Tensor:
        count, n, columns = scales.shape
        shape = blocks.padded_shape(n, columns)
        new = scales.new_empty if shape == (n, columns) else scales.new_zeros  # padding must not be NaN
        result = new((count, *shape), dtype=torch.uint8)
        self._run(
            "swizzle", _stacked_rows(scales, groups), columns * BLOCKS["nvfp4"], scales, None, result, None
        )
        return result

    def decode(self, format: str, operand: Operand, k: int, groups: Groups | None) -> Operand:
        """To bf16. Rows that no group needs are left as garbage."""
        data, scales = operand
        rows = _rows(len(data), scales, groups) if data.dim() == 2 else _stacked_rows(data, groups)
        result = data.new_empty((*data.shape[:-1], k), dtype=torch.bfloat16)
        self._run(format, rows, k, result, data, scales, None)
        return Operand(result)


class Matmul:
    """Hopper has no block-scaled instruction, so there both operands are first decoded to bf16."""

    def __init__(
        self,
        device: torch.device,
        format: torch.dtype | str,
        out_dtype: torch.dtype,
        n: int,
        k: int,
        k_major: bool = True,
    ) -> None:
        capability = chip.capability(device)
        arch = 90 if capability == (9, 0) else chip.blackwell_arch(device)
        if arch is None or (arch == 120 and format != "nvfp4"):
            raise Declined("it has no kernel for {} on compute capability {}.{}".format(format, *capability))
        if format == torch.float32:
            raise Declined("it takes no float32 operands")
        self._converter = Converter(device) if arch == 90 and format in BLOCKS else None
        element = torch.bfloat16 if self._converter else format
        step = 32 if element in BLOCKS else 8
        if n % 8 or k % step or max(n, k) > MAX_SIDE:
            raise Declined(f"it needs N and K to be multiples of 8 and {step}, not {n} and {k}")
        self._format, self._n, self._k = format, n, k
        self._program = chip.program(source.groups_source(arch, element, out_dtype, k_major), device, arch)

    def __call__(
        self, a: Operand, b: Operand, alphas: torch.Tensor | None, groups: Groups | None, out: torch.Tensor
    ) -> None:
        if self._converter is None:
            return self._multiply(_rows(len(out), a.scales, groups), a, b, alphas, groups, out)
        format, step = str(self._format), max(1, _DECODED_BYTES // (2 * self._n * self._k))
        decoded = self._converter.decode(format, a, self._k, groups)
        for first in range(0, len(b.data), step):
            data, scales, factors, *fields = (
                None if tensor is None else tensor[first : first + step]
                for tensor in (*b, alphas, *(groups or ()))
            )
            part = Groups._make(fields) if fields else None
            weights = self._converter.decode(format, Operand._make((data, scales)), self._k, part)
            self._multiply(_rows(len(out), a.scales, part), decoded, weights, factors, part, out)
            del weights  # before the next are allocated

    def _multiply(
        self,
        rows: bytes,
        a: Operand,
        b: Operand,
        alphas: torch.Tensor | None,
        groups: Groups | None,
        out: torch.Tensor,
    ) -> None:
        strides = (None, None) if groups is None else (groups.ab_strides, groups.c_strides)
        tensors = _pack(self._n, self._k, a.data, b.data, out, a.scales, b.scales, alphas, *strides)
        self._program(rows + tensors, len(b.data))
