"""A tensor-parallel shard that cuts through groups gets finer ones, each with its parent's scale."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .policy import Unserved
from .schemes import Scheme

FINEST = 32  # columns under one scale, as in moe_wna16 and the servers' finer grids of fp8 blocks
_BY_GROUP = ("weight_scale", "weight_scale_inv", "weight_zero_point", "scales", "qzeros")


def finer(group: int, hidden: int, intermediate: int, shard: int) -> int:
    """The size of a group, for a rank that holds `shard` of the intermediate channels."""
    size = math.gcd(group, shard)
    if hidden % group or intermediate % group or size < min(group, FINEST):
        raise Unserved(f"groups of {group} in {hidden} columns, and in {shard} of {intermediate}")
    return size


def repeats(scheme: Scheme | None, hidden: int, intermediate: int, shard: int) -> int:
    """Into how many a group must be divided."""
    if scheme is None or scheme.grouping is None or (group := scheme.grouping.group_size or -1) < 0:
        return 1
    return group // finer(group, hidden, intermediate, shard)


@contextlib.contextmanager
def refined(scheme: Scheme | None, count: int, sizes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Surrounds a method's `create_weights`, and gives its arguments. `count` is from `repeats`."""
    if scheme is None or count == 1:
        yield sizes
        return
    scheme.grouping.group_size //= count
    try:
        yield sizes | {"weight_loader": _repeating(sizes["weight_loader"], count, scheme.group_axis)}
    finally:
        scheme.grouping.group_size *= count


def _repeating(loader: Callable[..., Any], count: int, axis: int) -> Callable[..., Any]:
    @functools.wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, weight_name: str, *args: Any, **kwargs: Any) -> Any:
        if weight_name.endswith(_BY_GROUP):
            loaded_weight = loaded_weight.repeat_interleave(count, axis)
        return loader(param, loaded_weight, weight_name, *args, **kwargs)

    return load
