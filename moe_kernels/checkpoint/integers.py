"""One matrix of int4 or int8 weights, from the tensors of any quantiser's convention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ..common.checks import FLOATS
from ..common.memory import ceil_div
from ..formats import conventions
from .files import CheckpointError
from .schemes import Scheme
from .tensors import Entry

# The input's are for static activations. Ours are scaled for each token, which rounds no more.
_ROLES = {"data", "scale", "zero_point", "g_idx", "shape", "bias", "input_scale", "input_zero_point"}


@dataclass(frozen=True)
class _Storage:
    """Of codes `[N, K]`, or of zero points `[N, K/G]`."""

    translate: Callable[[torch.Tensor, int], torch.Tensor]  # given the bits
    packed: int | None  # the dimension whose fields share an element
    transposed: bool = False

    def shape(self, rows: int, columns: int, fields: int) -> tuple[int, ...]:
        sizes = [
            ceil_div(size, fields) if dim == self.packed else size for dim, size in enumerate((rows, columns))
        ]
        return tuple(sizes[::-1] if self.transposed else sizes)


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    fields = values.short() + (1 << bits - 1)
    if (fields >> bits).any():
        raise ValueError(f"holds values that do not fit the declared {bits} bits")
    return fields.byte()


def _from_bytes(values: torch.Tensor, bits: int) -> torch.Tensor:
    return values if bits == 8 else conventions.paired(_unsigned(values, bits))


def _gptq_zero_points(*, v1: bool, borrowed: bool = False) -> _Storage:
    return _Storage(partial(conventions.gptq_zero_points, v1=v1, borrowed=borrowed), 0, True)


_GPTQ = _Storage(conventions.gptq_weights, 1, True)
# By `Scheme.storage` and the tensor's dtype. Scales are transposed where the codes are.
_CODES = {
    ("compressed-tensors", torch.int32): _Storage(conventions.compressed_weights, 1),
    ("compressed-tensors", torch.int8): _Storage(_from_bytes, None),
    **{(name, torch.int32): _GPTQ for name in ("gptq", "gptq_borrowed", "gptq_v2")},
    ("awq", torch.int32): _Storage(lambda words, _: conventions.awq_weights(words), 0, True),
    ("w4afp8", torch.int8): _Storage(lambda pairs, _: conventions.signed_nibbles(pairs), 1),
}
_ZERO_POINTS = {
    ("compressed-tensors", torch.int32): _Storage(conventions.compressed_zero_points, 0),
    ("compressed-tensors", torch.int8): _Storage(_unsigned, None),
    ("gptq", torch.int32): _gptq_zero_points(v1=True),
    ("gptq_borrowed", torch.int32): _gptq_zero_points(v1=True, borrowed=True),
    ("gptq_v2", torch.int32): _gptq_zero_points(v1=False),
    ("awq", torch.int32): _Storage(lambda words, _: conventions.awq_zero_points(words), 0, True),
}
_STORAGES = {"data": _CODES, "zero_point": _ZERO_POINTS}


@dataclass(frozen=True)
class Integers:
    """The tensors of one expert's `[N, K]`, taken to follow `scheme`."""

    entries: dict[str, Entry]  # by role
    n: int
    k: int
    scheme: Scheme

    @property
    def _bits(self) -> int:
        return 8 // self.scheme.traits.packing

    @property
    def _group(self) -> int:
        return self.scheme.block[1] if self.scheme.block else self.k

    @property
    def _grid(self) -> tuple[int, int]:
        return 1 if self.scheme.granularity == "tensor" else self.n, ceil_div(self.k, self._group)

    def _storage(self, role: str) -> _Storage:
        return _STORAGES[role][str(self.scheme.storage), self.entries[role].dtype]

    def fault(self) -> CheckpointError | None:
        """Why they cannot, as far as their dtypes and shapes tell."""
        entries, scheme, data = self.entries, self.scheme, self.entries["data"]
        for role in entries.keys() - _ROLES:
            return entries[role].error(f"does not belong with {scheme.format} weights")
        for role in ("scale", "zero_point")[: 1 + scheme.zero_points]:
            if role not in entries:
                return data.error(f"holds {scheme.format} values, but their {role} is missing")
        if scheme.ordered and "g_idx" not in entries:
            return data.error("its groups are declared to be activation-ordered, but its g_idx is missing")
        if self.k % scheme.traits.packing:
            return data.error(f"{scheme.format} needs an even number of columns, not {self.k}")
        wanted: dict[str, tuple[int, ...]] = {"g_idx": (self.k,)}
        for role, sizes in (("data", (self.n, self.k)), ("zero_point", self._grid)):
            if (entry := entries.get(role)) is None:
                continue
            if (scheme.storage, entry.dtype) not in _STORAGES[role]:
                return entry.error(f"{entry.dtype} is not how {scheme.storage} stores {scheme.format}")
            wanted[role] = self._storage(role).shape(*sizes, 8 * entry.dtype.itemsize // self._bits)
        wanted["scale"] = self._grid[::-1] if self._storage("data").transposed else self._grid
        for role, shape in wanted.items():
            if role in entries and _squeezed(entries[role].shape) != _squeezed(shape):
                return entries[role].error(
                    f"expected shape {list(shape)} for a matrix of shape {[self.n, self.k]} in the declared "
                    f"{scheme.format}, got {list(entries[role].shape)}"
                )
        if (scale := entries["scale"]).dtype not in FLOATS:
            return scale.error(f"expected float scales, got {scale.dtype}")
        return None

    def _translated(self, role: str, rows: int, columns: int) -> torch.Tensor:
        """Without the fields that only fill a last word."""
        entry, storage = self.entries[role], self._storage(role)
        stored = entry.read().view(storage.shape(rows, columns, 8 * entry.dtype.itemsize // self._bits))
        try:
            return storage.translate(stored, self._bits)[:rows]
        except ValueError as error:
            raise entry.error(error) from None

    def _regridded(self, grid: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(0, self.k, self.scheme.group(self.k), device="cpu")
        return grid[:, columns // self._group].expand(self.n, -1)

    def read(self) -> dict[str, torch.Tensor]:
        """`data`, `scale` and any `zero_point` of one expert, as `ExpertWeights` takes them."""
        entries, grid = self.entries, self._grid
        if "g_idx" in entries and not conventions.groups_are_in_order(
            entries["g_idx"].read().flatten(), self._group
        ):
            raise entries["g_idx"].error(
                "activation-ordered groups (desc_act, or actorder: group) are not supported; "
                "quantise with static groups, or actorder: weight"
            )
        if "shape" in entries and (said := entries["shape"].read().flatten().tolist()[-2:]) != [
            self.n,
            self.k,
        ]:
            raise entries["shape"].error(f"expected {[self.n, self.k]}, from config.json, got {said}")
        scale = entries["scale"].read()
        scale = scale.view(grid[::-1]).T if self._storage("data").transposed else scale.view(grid)
        data = self._translated("data", self.n, self.k)[:, : self.k // self.scheme.traits.packing]
        tensors = {"data": data, "scale": self._regridded(scale)}
        if "zero_point" in entries:
            zero_point, middle = self._translated("zero_point", *grid), 1 << self._bits - 1
            if self.scheme.zero_points:
                tensors["zero_point"] = self._regridded(zero_point)
            elif (zero_point != middle).any():  # some loaders would use them, and some would not
                raise entries["zero_point"].error(
                    f"the weights are declared symmetric, but these zero points are not all {middle}"
                )
        return tensors


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
