"""What we replace in a layer's quantisation method. Creating and loading the weights stay SGLang's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.base import CombineInput, DispatchOutput
from sglang.srt.layers.moe.topk import TopKConfig, TopKOutputFormat
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend, current_moe_backends
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_device, get_exec

from moe_kernels_plugins import SGLANG_BACKEND

from ...spec.routing import Routing
from ..serving import balancing
from ..serving.experts import ADAPTERS, ServedExperts
from ..serving.groups import refined
from ..serving.options import attributes, optional
from ..serving.policy import Unserved
from . import all_to_all, arguments, known, routing, schemes, translate
from .fallback import LOADING, hand_back

OVERRIDES = ("create_moe_runner", "get_moe_runner_backend", "get_moe_quant_info", *LOADING, "apply")
BACKEND = RegisteredMoeRunnerBackend(SGLANG_BACKEND)


def _slots(config: MoeRunnerConfig) -> int:
    """Of each row in our call."""
    return 1 if config.no_combine else config.top_k or 1


class Method(FusedMoEMethodBase):
    load_up_proj_weight_first = False
    when_prepared: Callable[[], None] | None = None
    model_scales = False  # applies the routed scaling that it has also asked of the runner
    top_k_config: TopKConfig | None = None  # of its block, if that has no use for the result
    routing: Routing | None = None  # if we have had that top-k bypassed

    def create_weights(self, layer: FusedMoE, **sizes: Any) -> None:
        planned = schemes.plan(layer, self)
        if optional(self, "is_fp4_expert"):  # as SGLang's FP4 runners ask for them
            sizes["fp4_scale_dtype"] = torch.float8_e8m0fnu
        with refined(planned, translate.group_repeats(planned, layer), sizes) as finer:
            super().create_weights(layer=layer, **finer)

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        config = self.moe_runner_config = moe_runner_config
        self.load_up_proj_weight_first = False  # a compressed-tensors scheme may have set it
        self.runner = MoeRunner(BACKEND, config)
        self._all_to_all = all_to_all.backend()
        self.lora_rank = 0 if current_moe_backends().is_draft else arguments.lora_rank()
        self.served = self._translate(layer)

    def note_construction(self, layer: FusedMoE) -> None:
        self._born_with = list(attributes(layer)), [*attributes(self), "_born_with", *vars(Method)]

    def judge_again(self, layer: FusedMoE) -> None:
        """Models change a finished layer: GigaChat its activation, Inkling its rows' order."""
        for owner, names in zip((layer, self), self._born_with, strict=True):
            known.ADDITIONS.check_additions(owner, names)
        translate.check_layer(layer)
        self.served = self._translate(layer)

    def _translate(self, layer: FusedMoE) -> ServedExperts:
        config, scheme = layer.moe_runner_config, schemes.scheme(layer, self)
        translate.check_scheme(scheme, layer)
        served = ServedExperts(
            *translate.parameters(layer, scheme),
            name=layer.layer_name or f"MoE layer {layer.layer_id}",
            dtype=config.params_dtype,
            activation=translate.activation(config),
            activation_precision=scheme.precision,
            weight_input=config.apply_router_weight_on_input,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
            arrivals=all_to_all.arrivals(self._all_to_all, layer, scheme),
        )
        served.check_names(layer, harmless=("blockscale_swizzled",))  # room for another kernel's layout
        if self.lora_rank:
            if layer.num_fused_shared_experts:
                raise Unserved(
                    "LoRA on experts beside a fused shared one, for which SGLang's buffers have no room; "
                    "pass --disable-shared-experts-fusion"
                )
            device = torch.empty(0, device=get_device().device).device  # the weights may be offloaded
            served.check_adapters(None, device, _slots(config), self.lora_rank)
        return served

    def get_moe_runner_backend(self, layer: FusedMoE) -> RegisteredMoeRunnerBackend:
        return BACKEND

    def get_moe_quant_info(self, layer: FusedMoE, runner_backend: RegisteredMoeRunnerBackend) -> Any:
        """The LoRA manager only looks at this tensor's device."""
        return SimpleNamespace(w13_weight=self.served.weights(layer)[0].data.new_empty(0))

    @property
    def routed_scale(self) -> float:
        """The routed scaling that is the runner's, without an all-to-all."""
        scale = self.moe_runner_config.routed_scaling_factor
        return 1 if scale is None or self.model_scales else scale

    def _recipe(self, layer: FusedMoE) -> Routing | None:
        if not routing.can_be_bypassed():
            return None
        try:
            recipe = routing.recipe(self.top_k_config, layer, self._all_to_all, self.routed_scale)
        except Unserved as reason:
            self.served.parts["top-k"] = str(reason)
            return None
        self.served.parts["top-k"] = None
        return recipe

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        config, balanced = self.moe_runner_config, all_to_all.balanced_ranks(layer)
        announce, self.when_prepared = self.when_prepared, None
        top_k, recipe = _slots(config), self.routing
        try:
            if first := not self.served.backend:
                self.judge_again(layer)
                self.served.check_values(layer)
                recipe = self._recipe(layer)
                if self.lora_rank:
                    translate.build_for_adapters(layer, self.served, top_k, recipe, self.lora_rank)
                    self.served.parts[ADAPTERS] = None
        except Unserved as reason:
            balancing.insist(None, balanced, layer.layer_name)
            hand_back(layer, reason)
            layer.quant_method.process_weights_after_loading(layer)
        else:
            self.served.prepare(layer, top_k, recipe, layer.num_experts, balanced=balanced)
            if first:
                all_to_all.connect(self._all_to_all, layer, self.served)
            if recipe is not None and self.top_k_config is not None:  # the layer can no longer go back
                self.routing, self.top_k_config.output_format = recipe, TopKOutputFormat.BYPASSED
        if announce is not None:
            announce()

    def restore_weights_before_loading(self, layer: FusedMoE) -> None:
        self.served.restore(layer)

    def apply(self, layer: FusedMoE, dispatch_output: DispatchOutput) -> CombineInput:
        return self.runner.run(dispatch_output, self)
