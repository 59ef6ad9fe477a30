"""A small module as constants that a cache and a compiler can take, from which a probe rebuilds it."""

import gc
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

OPAQUE = ...  # stands for a value that is not plain, which may have no hash, and which no cache should keep
_PLAIN = frozenset({type(None), bool, int, float, str})
_TRACES_VARS = torch.__version__ >= "2.13"  # compares as a version
_OF_ANY_MODULE = frozenset({*vars(nn.Module()), "_is_hf_initialized"})

# Its class, its attributes with their values, its parameters with their ranks, and its children's sketches.
Sketch = tuple[Any, ...]


@torch.compiler.assume_constant_result
def _names_among_instances(cls: type) -> tuple[str, ...]:
    """An earlier Dynamo can ask a module for an attribute, but neither list them nor pass the module out."""
    instances = (each for each in gc.get_referrers(cls) if type(each) is cls)
    return tuple(sorted(set().union(*map(vars, instances))))


def values_of(module: Any, unread: Collection[str], expected: tuple[str, ...] = ()) -> tuple[Any, ...]:
    """Its attributes but the `unread`, as pairs. The `expected` are looked for even if no module has them."""
    own = names = module.__dict__
    if not _TRACES_VARS and torch.compiler.is_dynamo_compiling():
        others = [name for name in _names_among_instances(type(module)) if name not in expected]
        names = [name for name in (*expected, *others) if name not in unread and name in own]
    return tuple([(n, own[n] if type(own[n]) in _PLAIN else OPAQUE) for n in names if n not in unread])


def sketch_of(module: Any, *, has_parameters: bool = False) -> Sketch | None:
    """None if it holds anything that a sketch would lose."""
    if not isinstance(module, nn.Module) or module._forward_hooks or module._forward_pre_hooks:
        return None
    values = values_of(module, _OF_ANY_MODULE)
    parameters: list[tuple[str, Any]] = list(module._parameters.items())
    children = tuple([(name, sketch_of(child)) for name, child in module._modules.items()])
    if module._buffers or any(v is OPAQUE for _, v in values) or any(child is None for _, child in children):
        return None
    if any(not has_parameters or t is None or hasattr(type(t), "__tensor_flatten__") for _, t in parameters):
        return None
    return type(module), values, tuple([(name, tensor.dim()) for name, tensor in parameters]), children


def rebuild(sketch: Sketch, tensor_of: Callable[[int], torch.Tensor]) -> Any:
    """`tensor_of` makes a parameter of a given rank."""
    cls, values, ranks, children = sketch
    module: Any = object.__new__(cls)  # its constructor may want a whole configuration
    nn.Module.__init__(module)
    vars(module).update(values, training=False)
    module._parameters.update((name, tensor_of(rank)) for name, rank in ranks)
    module._modules.update((name, rebuild(child, tensor_of)) for name, child in children)
    return module
