"""Replaces PyTorch's grouped matmul, and what can be folded into it, with our operation."""

import dataclasses
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...runtime import ops
from ...spec.activation import IDENTITY
from ...spec.tokens import Grouped
from .epilogues import activation_after, bias_after
from .serving import blank_weights, serves

aten = torch.ops.aten
_ARGUMENTS = ("self", "mat2", "offs", "bias", "out_dtype")


def _call(graph: Graph, operation: Any, *arguments: Any, **options: Any) -> Node:
    node = graph.call_function(operation, arguments, options)
    node.meta["val"] = operation(*map_arg(arguments, lambda source: source.meta["val"]), **options)
    return node


def _bias_by_group(graph: Graph, bias: Node, groups: int, n: int) -> Node:
    rows = _call(graph, aten.expand.default, _call(graph, aten.reshape.default, bias, [-1, n]), [groups, n])
    return _call(graph, aten.clone.default, rows, memory_format=torch.contiguous_format)


def _replace(product: Node, backend: str) -> bool:
    graph, value = product.graph, product.meta["val"]
    given: dict[str, Any] = dict(zip(_ARGUMENTS, product.args, strict=False)) | product.kwargs
    a, b = given["self"], given["mat2"]
    matrices = b.meta["val"]
    # On a GPU, PyTorch pads rows to 16 bytes, and later views may count on its strides.
    if matrices.dim() != 3 or given.get("bias") or value.dtype != matrices.dtype or not value.is_contiguous():
        return False
    if blank_weights(matrices.shape, matrices.stride(), value.dtype, bias=False) is None:
        return False
    groups, _, n = matrices.shape

    total, bias = bias_after(product) or (product, None)
    last, activation = activation_after(total, n) or (total, IDENTITY)
    weights = blank_weights(matrices.shape, matrices.stride(), value.dtype, bias is not None)
    if weights is None or not serves(weights, value.device, activation, backend):
        return False
    with graph.inserting_before(last):
        tensors: dict[str, Any] = {"data": _call(graph, aten.permute.default, b, [0, 2, 1])}
        tensors["bias"] = bias and _bias_by_group(graph, bias, groups, n)
        weights = dataclasses.replace(weights, **tensors)
        tokens = Grouped(a, given.get("offs"))
        arguments = ops.matmul_arguments(tokens, weights, activation, value.dtype, backend)
        last.replace_all_uses_with(_call(graph, torch.ops.moe_kernels.grouped_mm.default, *arguments))
    return True


def replace_grouped_matmuls(graph: Graph, backend: str) -> None:
    products = graph.find_nodes(op="call_function", target=aten._grouped_mm.default)
    if replaced := sum(_replace(product, backend) for product in products):
        counters["moe_kernels"]["grouped_mm"] += replaced
        graph.eliminate_dead_code()
