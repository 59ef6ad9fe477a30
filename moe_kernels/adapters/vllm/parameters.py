"""What vLLM's offloader and reloader expect of a parameter that we have converted."""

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

    def _release(self, layer: nn.Module, names: list[str]) -> None:
        """A direct reload, which excludes offloading, views each parameter's storage in its loaded shape.

        So there they point behind the checkpoint's codes in the repacked memory, or else keep their own.
        """
        if not hasattr(getattr(layer, self._loaded["data"]), "_ckpt"):
            return super()._release(layer, names)
        places = self._behind_the_codes(layer, names)
        for name in names:
            parameter = getattr(layer, name)
            parameter.data = places.get(name, parameter.data).view(-1)[:0]
