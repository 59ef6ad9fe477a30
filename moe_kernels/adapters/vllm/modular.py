"""Our experts as the middle step of vLLM's modular kernel, between its dispatch and its combine."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ..serving.experts import ServedExperts
from . import known

Shape = tuple[int, ...]


def _settled_earlier(*_: object) -> bool:
    """Only vLLM's own choice of kernel asks these questions. `translate` has answered them."""
    return True


class MoeKernelsExperts(mk.FusedMoEExpertsModular):
    expects_unquantized_inputs = True
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_settled_earlier)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(_settled_earlier)

    def __init__(self, *, layer: RoutedExperts, served: ServedExperts, **configs: Any) -> None:
        super().__init__(**configs)
        self._layer, self._served = layer, served

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    def router_weight_application(self) -> mk.RouterWeightApplication:
        """Weights on the input are ours to apply, which spares a rounding and works for any top-k."""
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self, a1: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, int, int, int, int]:
        rows = self.moe_config.w13_num_shards * self.moe_config.intermediate_size_per_partition
        return len(w1), len(a1), rows, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, topk: int, *_: object) -> tuple[Shape, Shape, Shape]:
        """The first may overlap the output, so all scratch is in the second, counted in activations."""
        size = self._served.workspace_bytes(self._layer, M, topk)
        return (0,), (-(-size // self.moe_config.in_dtype.itemsize),), (M, K)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        workspace2: torch.Tensor,
        **rest: object,
    ) -> None:
        if unknown := known.CALL.unknown(rest | {"post_gemm2_hook": self.post_gemm2_hook}, {}):
            raise RuntimeError(
                f"moe_kernels cannot apply {', '.join(unknown)} in {self._layer.layer_name}. "
                "Start without MOE_KERNELS."
            )
        call = {"expert_map": expert_map, "out": output, "workspace": workspace2}
        self._served.experts(self._layer, hidden_states, topk_weights, topk_ids, **call)
