"""Recognises the bias and the activation that follow a matmul in a decomposed graph."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.nn import functional

from ...spec.activation import Activation

_Function = Callable[[torch.Tensor], torch.Tensor]
# A function comes before any other that is its beginning.
_FUNCTIONS: dict[str, _Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def bias_after(product: Node) -> tuple[Node, Node] | None:
    """(the sum, the bias), if the product's only use is to have the same row added to all of a group's."""
    if len(product.users) != 1:
        return None
    (total,) = product.users
    if total.target != torch.ops.aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (bias,) = (node for node in total.all_input_nodes if node is not product)
    row, value = bias.meta["val"], product.meta["val"]
    if not isinstance(row, torch.Tensor) or not all(isinstance(size, int) for size in row.shape):
        return None
    n = value.shape[-1]
    shapes = [(n,), (1, n)] + ([(1, 1, n), (value.shape[0], 1, n)] if value.dim() == 3 else [])
    return (total, bias) if row.dtype == value.dtype and tuple(row.shape) in shapes else None


def _gated(function: _Function, axis: int, swapped: bool) -> _Function:
    def apply(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, axis)
        return up * function(gate) if swapped else function(gate) * up

    return apply


def _spellings(rank: int, n: int) -> Iterator[tuple[Activation, _Function]]:
    for name, function in _FUNCTIONS.items():
        yield Activation(name, gated=False), function
    if n % 2 == 0:
        for name in ("silu", "gelu", "gelu_tanh"):
            for axis, swapped in ((-1, False), (-1, True), (rank - 1, False)):
                yield Activation(name), _gated(_FUNCTIONS[name], axis, swapped)


@functools.cache
def _patterns(dtype: torch.dtype, rank: int, n: int) -> list[tuple[Activation, Graph]]:
    """Traced with Inductor's own decompositions, so that they follow it from version to version."""
    example = torch.empty((2,) * (rank - 1) + (n,), dtype=dtype, device="cpu")
    return [
        (activation, fwd_only(lambda x: function(x), [example]).graph)  # noqa: B023
        for activation, function in _spellings(rank, n)
    ]


def activation_after(source: Node, n: int) -> tuple[Node, Activation] | None:
    """(its result, the activation), if nothing else uses `source [..., n]` or a value on the way."""
    value = source.meta["val"]
    for activation, pattern in _patterns(value.dtype, value.dim(), n):
        for match in SubgraphMatcher(pattern, remove_overlapping_matches=False).match(source.graph):
            if match.placeholder_nodes == [source] and set(source.users) <= set(match.nodes_map.values()):
                return match.returning_nodes[0], activation
    return None
