"""Argument checks whose errors name the argument, what was expected and what came."""

from collections.abc import Collection, Sequence

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
MAX_EXPERTS = 2048
MAX_TOP_K = 32


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _either(choices: Collection[object]) -> str:
    return " or ".join(map(dtype_name, choices))


def _fits(sizes: torch.Size, shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for axis, wanted in enumerate(shape):  # a generator would take twice as long
        if not isinstance(wanted, str) and wanted != sizes[axis]:
            return False
    return True


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name}: expected dtype {_either(dtypes)}, got {dtype_name(tensor.dtype)}")
    if shape is not None and not _fits(tensor.shape, shape):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")


def check_width(name: str, tensor: torch.Tensor) -> int:
    """Returns the size of the last dimension."""
    if isinstance(tensor, torch.Tensor) and (shape := tensor.shape):
        return shape[-1]
    check_type(name, tensor, torch.Tensor)
    raise ValueError(f"{name}: expected at least one dimension, got a scalar")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected {kind.__name__}, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name}: expected an integer from 1 to the limit of {most}, got {value!r}")
