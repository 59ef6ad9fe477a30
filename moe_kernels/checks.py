"""Argument checks whose errors name the argument, what was expected and what came."""

from collections.abc import Collection, Sequence

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
MAX_EXPERTS = 2048
MAX_TOP_K = 32


def _either(choices: Collection[object]) -> str:
    return " or ".join(str(choice).removeprefix("torch.") for choice in choices)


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
        raise ValueError(f"{name}: expected dtype {_either(dtypes)}, got {_either([tensor.dtype])}")
    if shape is not None and (
        tensor.dim() != len(shape)
        or any(
            not isinstance(want, str) and want != got for want, got in zip(shape, tensor.shape, strict=True)
        )
    ):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name}: expected an integer from 1 to the limit of {most}, got {value!r}")
