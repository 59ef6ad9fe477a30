"""Llama 4 is outside Transformers' interface for experts, so `convert` reads and checks its whole block."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import _default_apply_gate

from ...layer import FusedMoE
from ...spec.routing import Routing
from . import miniature, replacing
from .compute import weights_of
from .modules import Experts, Llama4Moe, Unserved, is_class


class _View(SimpleNamespace):
    has_gate = is_concatenated = is_transposed = True
    has_bias = False
    _apply_gate = _default_apply_gate


def view(experts: Any) -> Any:
    """Its experts, with the flags that Transformers' interface would give them."""
    replacing.check_attributes(experts, ("act_fn", "expert_dim"))
    return _View(**experts._parameters, _modules=experts._modules, act_fn=experts.act_fn)


def _routing(top_k: int) -> Routing:
    return Routing(top_k, scoring="sigmoid", renormalize=False, weight_input=True)


def _difference_from_eager(cls: type) -> float:
    from transformers.models.llama4.configuration_llama4 import Llama4TextConfig

    sizes: dict[str, Any] = {"hidden_size": miniature.HIDDEN, "intermediate_size": miniature.WIDTH}
    config = Llama4TextConfig(**sizes, num_local_experts=miniature.EXPERTS, num_experts_per_tok=2)
    with torch.device("meta"):  # so that nothing is drawn from the user's generator
        block = cls(config)
    values = {name: miniature.noise(*tensor.shape) / 4 for name, tensor in block.state_dict().items()}
    block.load_state_dict(values, assign=True)
    w13, w2 = (weights.map(torch.Tensor.detach) for weights in weights_of(view(block.experts)))
    ours = Llama4Moe(block, Experts(FusedMoE(w13, w2, _routing(2), backend="torch")))
    return miniature.difference(*(each.eval()(miniature.tokens()[None])[0] for each in (ours, block)))


@functools.cache
def _refusal(cls: type, *forwards: Any) -> str | None:
    """The methods are in the key because libraries patch them."""
    try:
        error = miniature.isolated(_difference_from_eager, cls)
    except Exception as failure:  # the model's code may raise anything, and the layer must still run
        return f"the comparison with its eager code raised {type(failure).__name__}: {failure}"
    return miniature.complaint(error)


def routing_of(model: nn.Module, name: str) -> Routing:
    """Raises `Unserved` unless `Llama4Moe` computes what the block of this name does."""
    if not name:
        raise Unserved("Llama 4's whole block is replaced, so convert needs a module that holds it")
    block: Any = model.get_submodule(name)
    router = block.router.get_base_layer() if hasattr(block.router, "get_base_layer") else block.router
    if not is_class(router, "Llama4Router"):  # we take its logits, and make the scores ourselves
        raise Unserved(f"its router is a {type(router).__name__}")
    replacing.check_attributes(block, ("top_k", "experts", "router", "shared_expert"))
    replacing.check_hooks(block, replacing.ancestors(model, name)[-1])
    replacing.check_hooks(router, block)
    classes: list[Any] = [type(each) for each in (block, router, block.experts)]
    if refusal := _refusal(classes[0], *(cls.forward for cls in classes)):
        raise Unserved(refusal)
    return _routing(router.top_k)
