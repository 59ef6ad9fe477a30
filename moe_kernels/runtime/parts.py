"""The descriptions that hold a layer's tensors, and the names that those have as its buffers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..formats.base import TENSOR_NAMES
from ..spec.norm import NORM_TENSORS, ExpertNorm
from ..spec.routing import ROUTING_TENSORS, Routing
from ..spec.weights import ExpertWeights, as_checkpoint

# For each buffer, the part that holds it and its field there.
PLACES = {f"{side}_{name}": (side, name) for side in ("w13", "w2") for name in TENSOR_NAMES}
PLACES |= {name: ("routing", field) for name, field in ROUTING_TENSORS.items()}
PLACES |= {f"norm_{name}": ("norm", name) for name in NORM_TENSORS}


class Parts(NamedTuple):
    w13: ExpertWeights
    w2: ExpertWeights
    routing: Routing
    norm: ExpertNorm | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        held = {name: getattr(getattr(self, part), field, None) for name, (part, field) in PLACES.items()}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def holding(self, tensors: Mapping[str, Any]) -> "Parts":
        """The same descriptions around other tensors, as far as those are given. Weights are not checked."""
        changes: dict[str, dict[str, Any]] = {}
        for name in self.tensors():
            if name in tensors:
                part, field = PLACES[name]
                changes.setdefault(part, {})[field] = tensors[name]
        parts = ((getattr(self, part), changes.get(part)) for part in ("w13", "w2", "routing", "norm"))
        return Parts(*[dataclasses.replace(part, **fields) if fields else part for part, fields in parts])

    def as_checkpoint(self) -> "Parts":
        return self._replace(w13=as_checkpoint(self.w13), w2=as_checkpoint(self.w2))

    def beside_weights(self) -> "Parts":
        """With the routing's and the norm's tensors on the device of the weights."""
        small = {name: t for name, t in self.tensors().items() if PLACES[name][0] in ("routing", "norm")}
        return self.holding({name: tensor.to(self.w13.device) for name, tensor in small.items()})

    def is_castable(self, name: str) -> bool:
        """Dense weights and their biases follow the module's dtype; all else keeps its own."""
        part, field = PLACES[name]
        return part in ("w13", "w2") and (field == "bias" or getattr(self, part)._token_dtype is not None)
