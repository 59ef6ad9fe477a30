"""Finds where a list's matrices lie (`csrc/stock/reader.hpp`), and copies those that no kernel can read."""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from ...common.errors import Declined
from ...common.memory import round_up
from ...jit import args, build
from . import source

MAX_SIDE = args.constant("kMaxSide")
_DLPACK_CODES = {torch.float16: 2, torch.bfloat16: 4, torch.float8_e4m3fn: 10}
_EXCHANGE_API = struct.Struct("2I5P")  # a version, the previous table, and functions: we want the fourth


def _view_function() -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = unwrap(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    major, *_, view = _EXCHANGE_API.unpack(ctypes.string_at(table, _EXCHANGE_API.size))
    if major != 1 or not view:
        raise Declined(f"it cannot read tensors through this PyTorch's DLPack {major}")
    return view


@functools.cache
def _read_function() -> Callable[[bytes, ctypes.Array], bool]:
    try:
        read = ctypes.PyDLL(str(build.library_for(source.reader_source(), build.HOST))).moe_read
    except OSError as error:
        raise Declined(f"its kernels could not be loaded: {error}") from error
    read.argtypes, read.restype = [ctypes.c_char_p] * 2, ctypes.c_bool
    return read


def _readable(matrix: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """In `dtype`, padded with zeros to this shape, with aligned rows; copied only if it must be."""
    leading, inner = matrix.stride()
    aligned = matrix.data_ptr() % 16 == leading * dtype.itemsize % 16 == 0
    if (
        (matrix.shape, matrix.dtype, inner) == ((rows, columns), dtype, 1)
        and aligned
        and columns <= leading <= MAX_SIDE
    ):
        return matrix
    copy = matrix.new_zeros(rows, columns, dtype=dtype)
    copy[: matrix.shape[0], : matrix.shape[1]] = matrix
    return copy


class Reader:
    """For a kernel that takes `dtype`, and a B whose consecutive elements run along K if `k_major`."""

    def __init__(self, dtype: torch.dtype, c_dtype: torch.dtype, k_major: bool) -> None:
        self._dtype, self._c_dtype, self._k_major = dtype, c_dtype, k_major
        code, c_code = (_DLPACK_CODES[type] | 8 * type.itemsize << 8 | 1 << 16 for type in (dtype, c_dtype))
        item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value
        fixed = {"view": _view_function(), "item": item, "k_major": k_major, "dtype": code, "c_dtype": c_code}
        self._pack, self._read = functools.partial(args.packer("ReadArgs"), **fixed), _read_function()

    def read(self, tensors: list[torch.Tensor], count: int) -> bytes | None:
        """Each problem's m, n, k, lda, ldb and ldc, then each tensor's address; or None if any is amiss."""
        arguments = self._pack(list=id(tensors), count=count, operands=len(tensors) // count)
        out = ctypes.create_string_buffer(24 * count + 8 * len(tensors))
        try:
            return out.raw if self._read(arguments, out) else None
        except RuntimeError:  # a tensor that DLPack cannot describe, such as one on the meta device
            return None

    def readable(self, tensors: list[torch.Tensor], count: int) -> list[torch.Tensor]:
        """Problems that fit together, with N and K padded until `read` takes them."""
        tensors, step = tensors.copy(), 16 // self._dtype.itemsize
        for index in range(count):
            a, b, *c = tensors[index::count]
            (m, k), n = a.shape, b.shape[1]
            if max(m, n, k) > MAX_SIDE:
                raise ValueError(f"As[{index}], Bs[{index}]: expected no side above the limit of {MAX_SIDE}")
            n, k = round_up(n, 8), max(round_up(k, step), step)
            tensors[index::count] = (
                _readable(a, m, k, self._dtype),
                _readable(b.T, n, k, self._dtype).T if self._k_major else _readable(b, k, n, self._dtype),
                *(_readable(addend, m, n, self._c_dtype) for addend in c),
            )
        return tensors
