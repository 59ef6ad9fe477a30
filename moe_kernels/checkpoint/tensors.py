"""Reads tensors, or single experts of them, from safetensors files.

The `safetensors` library maps a whole file, and every page that it touches stays resident beside our
copy. Plain reads keep a process's memory at the size of the layer.
"""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .files import CheckpointError, check_not_pointer, parse_json, warn

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def _bytes(count: int) -> torch.Tensor:
    """Large buffers are pages of their own, which go back to the system at once. `malloc` hoards them."""
    if count < 1 << 20:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, count, access=mmap.ACCESS_COPY), dtype=torch.uint8)


@dataclass(frozen=True)
class Entry:
    """A tensor on disk."""

    path: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    def error(self, cause: object) -> CheckpointError:
        return CheckpointError(f"{self.path}: {self.name}: {cause}")

    def warn(self, cause: object) -> None:
        warn(f"{self.path}: {self.name}: {cause}")

    def row(self, index: int) -> "Entry":
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Entry(self.path, self.name, self.dtype, self.shape[1:], self.offset + index * step)

    def rows(self, run: range) -> "Entry":
        return Entry(self.path, self.name, self.dtype, (len(run), *self.shape[1:]), self.row(run[0]).offset)

    def read(self) -> torch.Tensor:
        data = _bytes(math.prod(self.shape) * self.dtype.itemsize)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != len(data):
                raise self.error("the file ends within this tensor")
        return data.view(self.dtype).view(self.shape)


def _naturals(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**62 for value in values)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise ValueError(f"{key} is given twice")
    return values


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        with path.open("rb") as file:
            start = file.read(32)
            check_not_pointer(path, start)
            if len(start) > 8 and start[8:9] != b"{":
                raise CheckpointError(f"{path}: not a safetensors file")
            if (length := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
                raise CheckpointError(
                    f"{path}: a header of {length} bytes is over the limit of {MAX_HEADER_BYTES}"
                )
            self._data_start = 8 + length
            self._check_size(size, self._data_start)
            file.seek(8)
            self._header = parse_json(path, file.read(length), object_pairs_hook=_once_each)
        self.metadata = self._header.pop("__metadata__", None)
        for name, facts in self._header.items():
            spans = facts.get("data_offsets") if isinstance(facts, dict) else None
            if not (_naturals(spans) and len(facts["data_offsets"]) == 2 and _naturals(facts.get("shape"))):
                raise CheckpointError(f"{path}: {name}: the header gives no valid shape and offsets")
        self._check_spans(size)

    def _check_spans(self, size: int) -> None:
        """The format has no checksum. That its tensors fill the file exactly is the one sign of a shift."""
        spans = sorted((facts["data_offsets"], name) for name, facts in self._header.items())
        end, before, unowned = 0, "", 0
        for (first, last), name in spans:
            if last < first:
                raise CheckpointError(f"{self.path}: {name}: it ends before it begins")
            if first < min(end, last):
                raise CheckpointError(f"{self.path}: damaged: {name} overlaps {before}")
            if last > end:
                end, before, unowned = last, name, unowned + first - end
        self._check_size(size, needed := self._data_start + end)
        if size > needed:
            raise CheckpointError(f"{self.path}: damaged: it has {size} bytes, but its header says {needed}")
        if unowned:
            warn(f"{self.path}: {unowned} bytes between its tensors belong to none, so it may be damaged")

    def _check_size(self, size: int, needed: int) -> None:
        if size < needed:
            raise CheckpointError(f"{self.path}: truncated: it has {size} bytes of at least {needed}")

    def names(self) -> list[str]:
        return list(self._header)

    def __getitem__(self, name: str) -> Entry:
        if name not in self._header:
            raise CheckpointError(f"{self.path}: has no tensor {name}")
        facts = self._header[name]
        (begin, end), shape, kind = facts["data_offsets"], facts["shape"], str(facts.get("dtype"))
        if kind == "F4" and shape:  # its shape counts nibbles
            kind, shape = "U8", [*shape[:-1], shape[-1] // 2]
        if kind not in _DTYPES:
            raise CheckpointError(f"{self.path}: {name}: dtype {kind} is not supported")
        entry = Entry(self.path, name, _DTYPES[kind], tuple(shape), self._data_start + begin)
        too_large = math.prod(filter(None, shape)) >= 2**60  # for PyTorch, even if it is empty
        if too_large or end - begin != math.prod(shape) * entry.dtype.itemsize:
            raise entry.error(f"{end - begin} bytes do not make a {kind} tensor of shape {shape}")
        return entry
