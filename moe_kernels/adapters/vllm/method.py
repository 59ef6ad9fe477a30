"""What we replace in a layer's quantisation method. Creating and loading the weights stay vLLM's."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

from ...spec.arrival import PLAIN
from ...spec.routing import Routing
from ...spec.shared import Shared
from ..serving import balancing
from ..serving.experts import ServedExperts
from ..serving.groups import refined
from ..serving.options import attributes
from ..serving.policy import Unserved, probing
from . import fallback, known, lora, modular, schemes, translate

OVERRIDES = ("process_weights_after_loading", "is_monolithic", "apply", "apply_monolithic", "supports_eplb")
_NEVER_PADDED = 2  # tokens: vLLM captures graphs for 1 and 2


class Method(FusedMoEMethodBase):
    """Routes and computes in one call ("monolithic") where that is safe, else behind vLLM's router."""

    supports_pre_processed_weights = False
    accepts_quantized_input = False
    supports_eplb = True
    _routing: Routing | None = None

    @property
    def is_monolithic(self) -> bool:
        return self._routing is not None

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        self._config, self._sizes = get_current_vllm_config(), sizes
        planned = schemes.plan(layer, self)
        count = translate.group_repeats(planned, self.moe)
        with probing("the checkpoint's method"), refined(planned, count, sizes) as arguments:
            super().create_weights(layer, **arguments)
        if self.moe.hidden_dim != self.moe.hidden_dim_unpadded:  # for a dispatcher; no loader writes there
            for name, parameter in layer.named_parameters(recurse=False):
                if name.startswith(("w13_", "w2_")) and parameter.dim() == 3:
                    parameter.data.zero_()
        self.experts_cls = modular.MoeKernelsExperts
        self.served = self._translate(layer)

    def note_construction(self, layer: RoutedExperts) -> None:
        self._born_with = list(attributes(layer)), [*attributes(self), "_born_with"]

    def _judge_again(self, layer: RoutedExperts) -> None:
        """The model may have changed the layer since it was built."""
        for owner, names in zip((layer, self), self._born_with, strict=True):
            known.ADDITIONS.check_additions(owner, names)
        translate.check_layer(layer, self._config)
        self.served = self._translate(layer)
        self.served.check_values(layer)
        if rank := lora.expected_rank(layer, self._config):
            self.served.check_adapters(layer, next(layer.parameters()).device, translate.slots(layer), rank)

    def _translate(self, layer: RoutedExperts) -> ServedExperts:
        scheme = schemes.scheme(layer, self, self._config)
        translate.check_scheme(scheme, self.moe)
        dispatcher, hidden = translate.dispatcher(self.moe), self.moe.hidden_dim
        arrival = dispatcher.arrival(scheme.format, scheme.precision, hidden, translate.capability())
        if rank := lora.expected_rank(layer, self._config):
            lora.check(self.moe, self._config, rank)
            arrival = PLAIN  # adapters multiply the tokens before any rounding
        served = ServedExperts(
            *translate.parameters(layer, self, scheme),
            name=layer.layer_name,
            dtype=self.moe.in_dtype,
            activation=translate.activation(self.moe),
            activation_precision=scheme.precision,
            weight_input=layer.apply_router_weight_on_input,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            arrivals=(arrival,),
        )
        served.check_names(layer, harmless=("e_score_correction_bias",))
        if rank:
            served.check_adapters(
                None, torch.empty(0, device=self.moe.device).device, translate.slots(layer), rank
            )
        return served

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Empty, so that nothing takes these weights for those of one of vLLM's kernels."""
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if not isinstance(layer, RoutedExperts):  # LoRA's wrapper shows a reload our method as its own
            return
        balanced = translate.balanced_ranks(self.moe)
        if first := not self.served.backend:
            try:
                self._judge_again(layer)
            except Unserved as reason:
                balancing.insist(None, balanced, layer.layer_name)
                with set_current_vllm_config(self._config):
                    fallback.hand_back(layer, reason, self._sizes)
                    return layer.quant_method.process_weights_after_loading(layer)
            runner = self._config.compilation_config.static_forward_context[layer.layer_name]
            routing = translate.routing(layer, runner.router, self._config)
        else:
            routing = self._routing and dataclasses.replace(self._routing, bias=layer.e_score_correction_bias)
        slots, rank = translate.slots(layer), lora.expected_rank(layer, self._config)
        self.served.prepare(layer, slots, routing, self.moe.num_experts, balanced=balanced, lora_rank=rank)
        self._routing = routing and dataclasses.replace(routing, bias=None)
        if first and routing is None:
            self._build_modular_kernel(layer)

    def _build_modular_kernel(self, layer: RoutedExperts) -> None:
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        with set_current_vllm_config(self._config):
            self.moe_kernel = modular.kernel(layer, self.served)

    @contextlib.contextmanager
    def being_adapted(self, layer: RoutedExperts) -> Iterator[None]:
        """While LoRA's wrapper is made. It wants a modular kernel, to which it later gives the factors.

        It also puts a method in our place that knows only plain weights, and could not fuse the routing.
        """
        if not lora.expected_rank(layer, self._config):
            raise Unserved(
                f"moe_kernels did not expect adapters on {layer.layer_name}. Add experts to "
                "--lora-target-modules, or start without MOE_KERNELS."
            )
        if self.moe_kernel is None:
            self._build_modular_kernel(layer)
        routing, self._routing = self._routing, None
        yield
        del layer.quant_method  # that one is a module, and only a module could be assigned over it
        layer.quant_method, self._routing = self, routing

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        *,
        shared: Shared | None = None,
    ) -> torch.Tensor:
        routing, tokens = self._routing, len(x)
        assert routing is not None
        if layer.e_score_correction_bias is not None:
            routing = dataclasses.replace(routing, bias=layer.e_score_correction_bias)
        if tokens > _NEVER_PADDED and (is_padding := get_moe_padding_mask(tokens)) is not None:
            # Rows that only fill a graph follow the first token, so no expert is read for their sake.
            router_logits = torch.where(is_padding[:, None], router_logits[:1], router_logits)
        call = {"expert_map": layer.expert_map, "workspace": self._workspace(layer, tokens, routing.top_k)}
        if self.moe_kernel is not None:  # only for adapters
            call |= self.moe_kernel.fused_experts.lora_options(tokens)
        return self.served.moe(layer, x, router_logits, routing, shared=shared, **call)

    def _workspace(self, layer: RoutedExperts, tokens: int, top_k: int) -> torch.Tensor | None:
        if not is_workspace_manager_initialized():
            return None
        size = self.served.workspace_bytes(layer, tokens, top_k)
        return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]

    def apply_with_shared(
        self, layer: RoutedExperts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, shared: Shared
    ) -> torch.Tensor:
        """Behind vLLM's router, for tokens that stay on this rank, so the modular kernel has no work."""
        out = torch.empty_like(x)
        call = {"topk_weights": weights, "topk_ids": ids, "a1q_scale": None, "output": out}
        call |= {"expert_map": layer.expert_map, "workspace2": self._workspace(layer, *ids.shape)}
        self.moe_kernel.fused_experts.apply(hidden_states=x, shared=shared, **call)
        return out

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        w13, w2 = self.served.weights(layer)
        return self.moe_kernel.apply(
            x,
            w13.data,
            w2.data,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
