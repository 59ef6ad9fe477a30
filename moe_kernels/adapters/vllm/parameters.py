"""What vLLM's offloader and reloader expect of a parameter that we have repacked."""

import math

from torch import nn

from ...spec.weights import ExpertWeights
from ..serving import parameters


class Parameters(parameters.Parameters):
    def store(self, layer: nn.Module, weights: ExpertWeights) -> None:
        before = [(parameter, parameter.data_ptr()) for parameter in layer.parameters(recurse=False)]
        super().store(layer, weights)
        for parameter, address in before:
            if parameter.numel() and parameter.data_ptr() != address:
                # It now lies on the device. vLLM offloads it again if it has lost this mark.
                vars(parameter).pop("_vllm_is_uva_offloaded", None)

    def _empty_scale(self, layer: nn.Module, weights: ExpertWeights) -> None:
        """A direct reload, which excludes offloading, views each parameter's storage in its loaded shape.

        So there the scales point into the repacked memory, at the place where the checkpoint's codes end.
        """
        data, scale = (getattr(layer, self._loaded[field]) for field in ("data", "scale"))
        if not hasattr(scale, "_ckpt"):
            return super()._empty_scale(layer, weights)
        codes = math.prod(weights.shape) // weights.spec().traits.packing
        scale.data = scale.data.new_empty(0).set_(data.untyped_storage(), codes, (0,), (1,))
