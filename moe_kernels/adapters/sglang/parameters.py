"""SGLang lets an update reach a parameter's loader without announcing it first."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ...spec.weights import ExpertWeights
from ..serving import parameters


class Parameters(parameters.Parameters):
    def store(self, layer: nn.Module, weights: ExpertWeights) -> None:
        if self.layout is None and (self._scheme.packing or self._scheme.variant):
            for parameter in (getattr(layer, name) for name in self.names):
                if hasattr(parameter, "weight_loader"):
                    parameter.weight_loader = self._guarded(layer, parameter.weight_loader)
        super().store(layer, weights)

    def _guarded(self, layer: nn.Module, loader: Callable[..., Any]) -> Callable[..., Any]:
        """Where only the dtype has changed, the loader would copy values that mean something else."""
        remedy = "update from disk or inside an update session"
        if self._scheme.variant:
            remedy = "weights that were quantised while loading cannot be updated"

        @functools.wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            if self.is_converted(layer):
                raise RuntimeError(f"moe_kernels has converted the weights of {layer.layer_name}: {remedy}")
            return loader(*args, **kwargs)

        return load
