"""The two places where we step into vLLM: a layer's choice of method, and the end of loading."""

import functools
import os
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import utils as loading

from ..serving.experts import ServedExperts
from ..serving.hooks import VLLM, require, take_over
from ..serving.policy import Unserved, leave, report
from . import translate
from .method import OVERRIDES, Method

_REASON = "_moe_kernels_unserved"


def attach() -> None:
    require(FusedMoEMethodBase, *OVERRIDES)
    stock_method, stock_finalize = RoutedExperts._get_quant_method, loading.finalize_model_weights

    @functools.wraps(stock_method)
    def get_quant_method(layer: RoutedExperts, *args: Any, **kwargs: Any) -> FusedMoEMethodBase:
        def without_kernel() -> FusedMoEMethodBase:
            with skip_checkpoint_backend_selection():
                return stock_method(layer, *args, **kwargs)

        try:
            translate.check_layer(layer, get_current_vllm_config())
            method = without_kernel()
            translate.weight_format(method)
        except Unserved as reason:
            setattr(layer, _REASON, leave(layer.layer_name, str(reason)))
            return stock_method(layer, *args, **kwargs)
        if translate.pad_to_whole_blocks(method):
            method = without_kernel()
        take_over(method, Method)
        return method

    @functools.wraps(stock_finalize)
    def finalize_model_weights(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock_finalize(model, *args, **kwargs)
        report(VLLM.logger, VLLM.name, census(model))

    RoutedExperts._get_quant_method = get_quant_method
    loading.finalize_model_weights = finalize_model_weights
    # vLLM's own variables enter the key of its compile cache and are sent to Ray workers.
    for variable in ("MOE_KERNELS", "MOE_KERNELS_STRICT", "MOE_KERNELS_BACKEND"):
        envs.environment_variables[variable] = functools.partial(os.getenv, variable, "")


def census(model: nn.Module) -> list[ServedExperts | str]:
    def fate(layer: RoutedExperts) -> ServedExperts | str:
        if isinstance(layer.quant_method, Method):
            return layer.quant_method.served
        own_choice = f"{type(layer).__name__} chose {type(layer.quant_method).__name__} by itself"
        return getattr(layer, _REASON, None) or leave(layer.layer_name, own_choice)

    return [fate(layer) for layer in model.modules() if isinstance(layer, RoutedExperts)]
