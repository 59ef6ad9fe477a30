"""What a layer's dispatcher will hand us, and what we ask of it."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_deepep_mode, get_moe_a2a_backend
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_exec, get_parallel

from ...spec.arrival import PLAIN, Arrival
from ..serving.arrivals import wants_fp8
from ..serving.balancing import Ranks
from ..serving.experts import ServedExperts
from ..serving.policy import Unserved, check_obstacles
from ..serving.schemes import Scheme
from . import dispatchers
from .arguments import capability

LOCAL_IDS = "_moe_kernels_local_ids"
_IS_FP8 = {"bf16": False, "fp8": True, "int8": True}  # --deepep-dispatcher-output-dtype; a GPU has no int8


def backend() -> str:
    """Of the model under construction: a draft may have its own."""
    return str(get_moe_a2a_backend().value)


def _bf16_switch(name: str) -> Any:
    """Some dispatchers ask no layer, and send fp8 unless a variable is set."""
    return getattr(envs, f"SGLANG_{name.upper()}_EP_BF16_DISPATCH") if name in dispatchers.BATCHING else None


def _users_choice(name: str) -> bool | None:
    """Whether the tokens are to travel in fp8, if the user has said."""
    if (switch := _bf16_switch(name)) is not None:
        return not switch.get() if switch.is_set() else None
    if (dtype := get_exec().moe.deepep_dispatcher_output_dtype) == "auto":
        return False if envs.SGLANG_DEEPEP_BF16_DISPATCH.get() else None
    if dtype not in _IS_FP8:
        raise Unserved(f"tokens dispatched in {dtype}")
    return _IS_FP8[dtype]


def arrivals(name: str, layer: FusedMoE, scheme: Scheme) -> tuple[Arrival, ...]:
    """Every form in which the dispatcher of this `name` will bring the tokens."""
    if name == "none":
        return (PLAIN,)
    config = layer.moe_runner_config
    check_obstacles(
        {
            f"the {name} dispatcher": name not in dispatchers.SERVED,
            f"{name} without DeepGEMM, on which SGLang insists": not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM,
            f"{name} with activations in {config.params_dtype}": config.params_dtype != torch.bfloat16,
            f"{name} with no_combine": config.no_combine,
        }
    )
    packs_scales = deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0  # as e8m0, four to a word
    if (in_fp8 := _users_choice(name)) is None:
        in_fp8 = (
            wants_fp8(scheme.format, scheme.precision, layer.hidden_size, capability()) and not packs_scales
        )
    check_obstacles({"fp8 tokens under packed e8m0 scales": in_fp8 and packs_scales})
    return dispatchers.arrivals(get_deepep_mode().value, in_fp8, config.apply_router_weight_on_input)


def needs_deep_gemm(layer: FusedMoE) -> bool:
    """Of a layer that is left to SGLang. Under `auto`, one in 16 bits gets Triton's runner, which follows no
    all-to-all. Without us, the user would have named DeepGEMM's."""
    is_stranded = backend() == "deepep" and layer.runner_backend == MoeRunnerBackend.TRITON
    is_unquantized = isinstance(layer.quant_method, UnquantizedFusedMoEMethod)
    return is_stranded and is_unquantized and deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM


def router_scales(layer: FusedMoE) -> bool:
    """Whether the model is to fold its routed scaling into the routing weights.

    Without an all-to-all the scaling is the runner's, as with Triton: not every model looks at this flag.
    After one, no runner scales. Some models then do (DeepSeek, GLM) and others do not (Nemotron-H, Kimi K3),
    but all of both kinds heed the flag. Only the first kind fuses a shared expert, beside which DeepSeek V4's
    hash router cannot scale.
    """
    return backend() != "none" and not layer.num_fused_shared_experts


def connect(name: str, layer: FusedMoE, served: ServedExperts) -> None:
    """For a layer that we are certain to serve."""
    if isinstance(layer, DeepEPMoE):
        layer.deprecate_flag = True  # or it runs kernels of its own, and never calls its method
    dtype, device = "fp8" if served.arrivals[0].fp8_group else "bf16", served.weights(layer)[1].device
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": dtype})
    if (switch := _bf16_switch(name)) is not None and not switch.is_set() and dtype == "bf16":
        for send in ("dispatch", "dispatch_a"):  # for this layer alone: the model's others may want fp8
            setattr(layer.dispatcher, send, switch.override(True)(getattr(layer.dispatcher, send)))
    # Dispatchers make the ids local. This map changes none, and its length tells the kernels how many are
    # remote. It is a buffer, so that SGLang restores it after it has released the weights' memory.
    ids, local = torch.arange(layer.num_experts, dtype=torch.int32, device=device), layer.num_local_experts
    expert_map = ids.where(ids < local, -1) if local < len(ids) else None
    layer.register_buffer(LOCAL_IDS, expert_map, persistent=False)


def balanced_ranks(layer: FusedMoE) -> Ranks:
    will_move = get_exec().moe.enable_eplb and layer.uses_expert_location and layer.moe_ep_size > 1
    return get_parallel().moe_ep_group.cpu_group if will_move else None
