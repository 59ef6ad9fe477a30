"""One of our layers rebuilt as vLLM's, on vLLM's own kernels. The weights go through its loader."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_kernels import Activation, ExpertWeights, FusedMoE, Routing
from moe_kernels.formats import as_checkpoint

os.environ["MOE_KERNELS"] = "0"
os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or vLLM rounds fp8 weights again
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

GPT_OSS = Activation("swiglu_oai")


@functools.cache
def _join_a_world_of_one(device: torch.device) -> None:
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager

    distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    init_workspace_manager(device)


def _quant_config(weights: ExpertWeights, gpt_oss: bool) -> Any:
    from vllm.model_executor.layers.quantization import get_quantization_config as named

    if weights.format == "dense":
        return None
    if weights.format == "mxfp4":
        return named("gpt_oss_mxfp4" if gpt_oss else "mxfp4")()
    if weights.format == "nvfp4":
        return named("modelopt_fp4")(is_checkpoint_nvfp4_serialized=True)
    if weights.block is not None:
        return named("fp8")(weight_block_size=list(weights.block))
    if weights.granularity != "channel":
        raise NotImplementedError("fp8 with a scale per tensor is not translated for vLLM")
    scheme = {
        side: {"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": strategy == "token"}
        for side, strategy in (("weights", "channel"), ("input_activations", "token"))
    }
    groups = {"experts": scheme | {"targets": ["Linear"]}}
    return named("compressed-tensors").from_config({"format": "float-quantized", "config_groups": groups})


def _router_options(routing: Routing) -> dict[str, Any]:
    options = {
        "scoring_func": routing.scoring,
        "renormalize": routing.renormalize,
        "e_score_correction_bias": routing.bias,
        "routed_scaling_factor": routing.scale,
        "apply_router_weight_on_input": routing.weight_input,
    }
    if routing.groups > 1 or routing.scale != 1:  # vLLM's plain router does not scale
        options |= {
            "use_grouped_topk": True,
            "num_expert_group": routing.groups,
            "topk_group": routing.top_groups,
        }
    return options


def _checkpoint(w13: ExpertWeights, w2: ExpertWeights) -> Iterator[tuple[str, torch.Tensor]]:
    """A tensor for each expert and projection, under the names that checkpoints use."""
    for projection, weights, half in (("gate_proj", w13, 0), ("up_proj", w13, 1), ("down_proj", w2, None)):
        by_row = {"weight": weights.data}
        if weights.scale is not None:
            scale = weights.scale if weights.scale.dim() == 3 else weights.scale[..., None]
            by_row["weight_scale_inv" if weights.block else "weight_scale"] = scale
        for expert in range(weights.shape[0]):
            prefix = f"{expert}.{projection}"
            for name, stack in by_row.items():
                yield f"{prefix}.{name}", stack[expert] if half is None else stack[expert].chunk(2)[half]
            if weights.global_scale is not None:
                yield f"{prefix}.weight_scale_2", weights.global_scale[expert].flatten()[-1 if half else 0]
                yield f"{prefix}.input_scale", torch.ones(())


def _load_gpt_oss(experts: torch.nn.Module, prefix: str, weights: ExpertWeights) -> None:
    for suffix, stack in (("weight", weights.data), ("weight_scale", weights.scale), ("bias", weights.bias)):
        if stack is None:
            continue
        parameter = getattr(experts, name := f"{prefix}_{suffix}")
        for expert, rows in enumerate(stack):
            if prefix == "w13" and not weights.interleaved:
                rows = torch.stack(rows.chunk(2), 1).flatten(0, 1)
            parameter.weight_loader(parameter, rows, name, f"gpt_oss_{prefix}", expert)


def stock_layer(
    layer: FusedMoE, backend: str = "auto"
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """From tokens and router logits to the routed experts' sum. `backend` is vLLM's `--moe-backend`."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.utils.torch_utils import set_default_torch_dtype

    w13, w2 = as_checkpoint(layer.w13), as_checkpoint(layer.w2)
    (count, hidden, intermediate), options = w2.shape, _router_options(layer.routing)
    dtype = w2.data.dtype if w2.format == "dense" else torch.bfloat16
    if gpt_oss := layer.activation == GPT_OSS and w13.format == "mxfp4":
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        options |= {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}
    elif (
        layer.activation != Activation("silu")
        or w13.interleaved
        or w13.bias is not None
        or w2.bias is not None
    ):
        raise NotImplementedError("only plain SiLU layers and gpt-oss's in mxfp4 are translated for vLLM")

    config = VllmConfig()
    config.kernel_config.moe_backend = backend
    config.scheduler_config.max_num_batched_tokens = 8192
    options |= {
        "params_dtype": dtype,
        "quant_config": _quant_config(w13, gpt_oss),
        "prefix": "layers.0.experts",
    }
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
        _join_a_world_of_one(w2.device)
        try:
            with w2.device:
                moe = FusedMoEFactory(count, layer.routing.top_k, hidden, intermediate, **options)
        except ValueError as refusal:
            raise NotImplementedError(f"vLLM's {backend} back end: {refusal}") from refusal
        experts = moe.routed_experts
        if gpt_oss:
            _load_gpt_oss(experts, "w13", w13)
            _load_gpt_oss(experts, "w2", w2)
        else:
            list(moe.load_weights(_checkpoint(w13, w2)))
        experts.quant_method.process_weights_after_loading(experts)

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(x)):
            return moe(x, logits)

    return forward
