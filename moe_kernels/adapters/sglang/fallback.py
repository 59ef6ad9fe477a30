"""Leaving a layer to SGLang."""

import contextlib
from collections.abc import Iterator

import msgspec
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import MoeRunnerBackend, current_moe_backends
from sglang.srt.runtime_context import get_model

from ..serving.hooks import let_go
from ..serving.options import optional
from ..serving.policy import Unserved, leave
from . import schemes, translate

REASON = "_moe_kernels_unserved"
LOADING = ("process_weights_after_loading", "restore_weights_before_loading")
_ONLY_UNDER_AUTO = ("gptq_marlin", "awq_marlin")
_SUITED = (MoeRunnerBackend.TRITON, MoeRunnerBackend.MARLIN, None)  # W4A8's methods need no runner


@contextlib.contextmanager
def as_if_chosen(backend: MoeRunnerBackend, *, explicit: bool = False) -> Iterator[None]:
    backends = msgspec.structs.replace(
        current_moe_backends(), runner_backend=backend, runner_backend_explicit=explicit
    )
    with get_model().override(moe_backends=backends):
        yield


def settle(layer: FusedMoE, backend: MoeRunnerBackend, reason: str) -> None:
    """The method asks for the runner's name again, long after the layer was built."""
    setattr(layer, REASON, reason)
    for name in (*LOADING, "apply"):
        setattr(layer.quant_method, name, as_if_chosen(backend)(getattr(layer.quant_method, name)))


def is_loaded_our_way(layer: FusedMoE) -> bool:
    """Neither Triton's runner nor Marlin's reads divided groups, mxfp8, or an fp8 method's FP4 experts. Nor
    do they follow an all-to-all."""
    method = layer.quant_method
    if not isinstance(layer.dispatcher, StandardDispatcher):
        return True
    is_divided = translate.group_repeats(schemes.plan(layer, method), layer) > 1
    return bool(is_divided or optional(method, "use_mxfp8") or optional(method, "is_fp4_expert"))


def hand_back(layer: FusedMoE, unserved: Unserved) -> None:
    """For a layer that is loaded but not processed.

    Its weights and its model's routing suit Triton's and Marlin's runners, so it gets one of those.
    """
    method, config = layer.quant_method, layer.moe_runner_config
    reason = leave(layer.layer_name, str(unserved))
    settings = optional(method, "quant_config")
    asked = (
        MoeRunnerBackend.AUTO
        if settings and settings.get_name() in _ONLY_UNDER_AUTO
        else MoeRunnerBackend.TRITON
    )
    let_go(method)
    del method.runner
    with as_if_chosen(asked, explicit=not asked.is_auto()):
        method.create_moe_runner(layer, config)
        backend = method.get_moe_runner_backend(layer)
    if backend not in _SUITED or is_loaded_our_way(layer):
        raise Unserved(
            f"moe_kernels cannot serve {layer.layer_name} ({reason}), and learned of it after the weights "
            "were loaded in another form than SGLang's kernel needs. Choose another --moe-runner-backend."
        )
    layer.runner, layer.runner_backend, config.runner_backend = method.runner, backend, backend
    settle(layer, backend or asked, reason)
