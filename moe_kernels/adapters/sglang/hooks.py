"""The two places where we step into SGLang: the construction of a layer, and that of a model.

No quantisation method of SGLang hands its work to an outside runner, so registering one is not enough.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.runner import register_moe_runner_core
from sglang.srt.layers.moe.utils import MoeRunnerBackend, current_moe_backends, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_exec, get_model, get_spec
from torch import nn

from moe_kernels_plugins import SGLANG_BACKEND

from ..serving.experts import ServedExperts
from ..serving.hooks import SGLANG, require, take_over
from ..serving.policy import Unserved, leave, report
from . import translate
from .method import LOADING, OVERRIDES, Core, Method

_REASON = "_moe_kernels_unserved"


@functools.cache
def attach() -> None:
    require(FusedMoEMethodBase, *OVERRIDES)
    hooks = {
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__": _build_layer,
        "sglang.srt.model_loader.loader._initialize_model": _build_model,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    if lost := hooks.keys() - HookRegistry._patched:  # SGLang only logs a failure
        raise SGLANG.missing(f"cannot hook {', '.join(sorted(lost))}")
    register_moe_runner_core(SGLANG_BACKEND, Core)


def step_aside_if_needed() -> None:
    """Some features shape the whole model by the runner's name, so they get SGLang's default name back."""
    try:
        translate.check_server()
    except Unserved as reason:
        leave("this server", str(reason))
        SGLANG.logger.warning("moe_kernels serves no MoE layers: all are left to SGLang (%s)", reason)
        if get_exec().moe.moe_runner_backend == SGLANG_BACKEND:
            get_context().override(
                SGLANG_BACKEND, moe_runner_backend="auto", _moe_runner_backend_explicitly_set=False
            )
        if get_spec().speculative_moe_runner_backend == SGLANG_BACKEND:
            get_context().override(SGLANG_BACKEND, speculative_moe_runner_backend="auto")


@contextlib.contextmanager
def _as_if_chosen(backend: MoeRunnerBackend) -> Iterator[None]:
    backends = msgspec.structs.replace(
        current_moe_backends(), runner_backend=backend, runner_backend_explicit=not backend.is_auto()
    )
    with get_model().override(moe_backends=backends):
        yield


class _Undecided:
    """Stands in for a layer's method until the layer is complete enough to be judged."""

    def create_weights(self, layer: FusedMoE, **sizes: Any) -> None:
        translate.check_layer(layer)
        # The weights are created and loaded as for Triton: in the checkpoint's order, unpadded.
        with _as_if_chosen(MoeRunnerBackend.TRITON):
            method = _checkpoint_method(layer)
            translate.weight_format(layer, method)
            take_over(method, Method)
            layer.quant_method = method
            method.create_weights(layer=layer, **sizes)


def _checkpoint_method(layer: FusedMoE) -> FusedMoEMethodBase:
    if layer.quant_config is None:
        return UnquantizedFusedMoEMethod()
    # Before Blackwell, ModelOpt's nvfp4 can only be constructed for Marlin, which loads as Triton does.
    for backend in (MoeRunnerBackend.TRITON, MoeRunnerBackend.MARLIN):
        try:
            with _as_if_chosen(backend):
                method = layer.quant_config.get_quant_method(layer, layer.layer_name)
        except (AssertionError, NotImplementedError, ValueError) as error:
            refusal = error
        else:
            return UnquantizedFusedMoEMethod() if method is None else method
    raise Unserved(f"the {layer.quant_config.get_name()} format: {refusal}")


def _build_layer(build: Callable[..., None], layer: FusedMoE, *args: Any, **kwargs: Any) -> None:
    if get_moe_runner_backend().value != SGLANG_BACKEND:
        return build(layer, *args, **kwargs)
    try:
        if (given := kwargs.get("quant_method")) is not None:
            raise Unserved(f"the model's own {type(given).__name__}")
        build(layer, *args, **kwargs | {"quant_method": _Undecided()})
        # As with Triton, the scaling is the runner's: not every model looks at this flag.
        layer.should_fuse_routed_scaling_factor_in_topk = False
    except Unserved as unserved:
        reason = leave(kwargs.get("prefix") or "an MoE layer", str(unserved))
        vars(layer).pop("scheme", None)
        with _as_if_chosen(MoeRunnerBackend.AUTO):
            build(layer, *args, **kwargs)
        setattr(layer, _REASON, reason)
        # These ask for the runner's name again, long after the layer was built.
        for name in (*LOADING, "apply"):
            stock = getattr(layer.quant_method, name)
            setattr(layer.quant_method, name, _as_if_chosen(MoeRunnerBackend.AUTO)(stock))


def _build_model(build: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model, backends = build(*args, **kwargs), current_moe_backends()
    asked = backends.runner_backend.value if backends.is_draft else get_exec().moe.moe_runner_backend
    if asked != SGLANG_BACKEND:
        return model
    methods = []
    for block in model.modules():
        for layer in block.children():
            if isinstance(layer, FusedMoE) and isinstance(layer.quant_method, Method):
                methods.append(layer.quant_method)
                if translate.scales_by_itself(block):
                    layer.quant_method.routed_scale = 1.0
    announce = functools.partial(report, SGLANG.logger, SGLANG.name, census(model))
    if methods:
        methods[-1].when_prepared = announce  # the back ends are known only then
    else:
        announce()
    return model


def census(model: nn.Module) -> list[ServedExperts | str]:
    def fate(layer: FusedMoE) -> ServedExperts | str:
        if isinstance(layer.quant_method, Method):
            return layer.quant_method.served
        ignored = "SGLang did not apply --moe-runner-backend to this layer"
        return getattr(layer, _REASON, None) or leave(layer.layer_name, ignored)

    return [fate(layer) for layer in model.modules() if isinstance(layer, FusedMoE)]
