"""vLLM's real layers as entrants: `vllm:BACKEND`, as `--moe-backend` names it, and any `+OPTION`."""

import os
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from .cases import ADAPTERS, LORA_RANK, Case
from .formats import FORMATS, Matrix
from .inputs import lora_ids
from .vllm_setup import tuning_tables
from .weights import Layer

MAX_TOKENS, PREFIX = 8192, "model.layers.0.mlp"
OPTIONS = {
    "fp8": {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'},
    "fp8-block": {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3", "group_size": 128}'},
    "int8": {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}'},
    "indexed": {"VLLM_HUMMING_MOE_GEMM_TYPE": "indexed"},
    "streams": {"VLLM_LORA_ENABLE_DUAL_STREAM": "1"},
    "untuned": {},
    "mma": {"DISABLE_MMA_V3": "1"},  # Triton's switch
}


def use_humming_mma() -> None:
    """Humming has no switch for mma.sync on Hopper, so its rules for the A100 take the place of Hopper's."""
    from humming import tune

    class Ampere(tune.Sm80Heuristics):
        @classmethod
        def get_config(cls, *args: Any, **kwargs: Any) -> dict:
            return super().get_config(*args, **kwargs) | {"mma_type": "mma"}

    tune.heuristics_map[90] = Ampere


def quant_config(case: Case, w4a8: bool = False) -> Any:
    from vllm.model_executor.layers.quantization import get_quantization_config as config

    def compressed(packing: str, weights: dict, inputs: str | None = None) -> Any:
        group = {"targets": ["Linear"], "weights": {"num_bits": 8, "symmetric": True} | weights}
        if inputs:
            group["input_activations"] = {"num_bits": 8, "type": inputs, "strategy": "token", "dynamic": True}
        scheme = {"format": f"{packing}-quantized", "config_groups": {"group_0": group}, "ignore": []}
        return config("compressed-tensors").from_config(scheme)

    format = FORMATS[case.format]
    if format.weights == "fp8-block":
        return config("fp8")(weight_block_size=[128, 128])
    if format.weights == "nvfp4":
        return config("modelopt_fp4")(is_checkpoint_nvfp4_serialized=True)
    if format.weights == "mxfp4":
        return config("gpt_oss_mxfp4" if case.family == "gpt-oss" else "mxfp4")()
    if format.weights in ("fp8-channel", "int8"):
        kind = "int" if format.weights == "int8" else "float"
        return compressed(kind, {"type": kind, "strategy": "channel"}, kind)
    if format.weights == "mxfp8":
        groups = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
        return compressed("mxfp8", {"type": "float"} | groups)
    if format.weights == "int4":
        groups = {"strategy": "group", "group_size": format.group, "symmetric": not format.zero_points}
        return compressed("pack", {"type": "int", "num_bits": 4} | groups, "float" if w4a8 else None)
    return None


def load(experts: torch.nn.Module, prefix: str, matrix: Matrix, interleave: bool) -> None:
    """Fill vLLM's parameters, which some back ends pad at the end of each dimension."""
    params = dict(experts.named_parameters())
    sources = {"weight": matrix.data, "bias": matrix.bias, "weight_scale_2": matrix.global_scale}
    sources |= {"weight_scale": matrix.scale, "weight_scale_inv": matrix.scale}
    sources |= {"input_scale": torch.ones(len(matrix.data)), "weight_packed": matrix.data.view(torch.int32)}
    if matrix.zero_point is not None:  # eight rows to a word
        pairs = matrix.zero_point[:, ::2] | matrix.zero_point[:, 1::2] << 4
        sources["weight_zero_point"] = pairs.mT.contiguous().view(torch.int32).mT
    for suffix, source in sources.items():
        target = params.get(f"{prefix}_{suffix}")
        if target is None or source is None:
            continue
        if interleave:
            source = torch.stack(source.chunk(2, 1), 2).flatten(1, 2)
        corner = tuple(slice(size) for size in source.shape)
        target.data[corner] = source[(...,) + (None,) * (target.dim() - source.dim())]


def recipe_options(layer: Layer) -> dict:
    """The arguments that each family's model file gives to the layer."""
    family, recipe = layer.case.family, layer.case.recipe
    if family == "gpt-oss":
        return {"has_bias": True, "activation": "swigluoai"}
    options = {"scoring_func": recipe.scoring, "e_score_correction_bias": layer.score_bias}
    options |= {"routed_scaling_factor": recipe.scale, "swiglu_limit": recipe.limit}
    if family in ("deepseek", "kimi"):
        options.update(use_grouped_topk=True, num_expert_group=recipe.groups, topk_group=recipe.top_groups)
    if recipe.activation == "swiglu_oai":
        options |= {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
    return options


def block_options(layer: Layer, config: Any) -> dict:
    """The router and the shared expert. The layer runs the latter on a second stream for small batches."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

    case, shared = layer.case, layer.shared
    dtype = torch.float32 if case.family == "deepseek" else None
    router = GateLinear(case.hidden, case.experts, out_dtype=dtype, prefix=f"{PREFIX}.gate")
    router.weight.data.copy_(layer.router)
    options = {"gate": router, "router_logits_dtype": dtype}
    if not shared:
        return options
    gate = None
    if shared.gate is not None:
        gate = ReplicatedLinear(case.hidden, 1, bias=False, prefix=f"{PREFIX}.shared_expert_gate")
        gate.weight.data.copy_(shared.gate)
    model = SimpleNamespace(dtype=torch.bfloat16, hf_text_config=None, quantization_config=None)
    with mock.patch.object(config, "model_config", model):
        sizes, prefix = (case.hidden, case.intermediate), f"{PREFIX}.shared_expert"
        mlp = Qwen3MoeMLP(*sizes, "silu", quant_config(case), False, expert_gate=gate, prefix=prefix)
        for linear, matrix in (mlp.gate_up_proj, shared.w13), (mlp.down_proj, shared.w2):
            linear.weight.data.copy_(matrix.data[0])
            if matrix.scale is not None:
                linear.weight_scale_inv.data.copy_(matrix.scale[0])
            linear.quant_method.process_weights_after_loading(linear)
    return options | {"shared_experts": mlp}


def moe_layer(layer: Layer, config: Any, w4a8: bool) -> torch.nn.Module:
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingExpertsBase
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.utils.torch_utils import set_default_torch_dtype

    case, options = layer.case, recipe_options(layer)
    if case.ranks > 1:  # rank 0 of `--tensor-parallel-size N --enable-expert-parallel`, less the all-reduce
        config.parallel_config.enable_expert_parallel = True
        options |= {"tp_size": case.ranks, "reduce_results": False}
    if layer.w13.zero_point is not None:  # vLLM lets Humming have these from AWQ checkpoints alone
        HummingExpertsBase._supports_quant_scheme = staticmethod(lambda *_: True)
    with set_default_torch_dtype(torch.bfloat16):
        moe = FusedMoEFactory(
            case.experts,
            case.top_k,
            case.hidden,
            case.intermediate,
            params_dtype=torch.bfloat16,
            quant_config=quant_config(case, w4a8),
            prefix=f"{PREFIX}.experts",
            **options,
            **({} if layer.router is None else block_options(layer, config)),
        )
    experts = moe.routed_experts
    load(experts, "w13", layer.w13, interleave=case.family == "gpt-oss")
    load(experts, "w2", layer.w2, interleave=False)
    with torch.device("cpu"):
        experts.quant_method.process_weights_after_loading(experts)
    return moe


def batched(moe: torch.nn.Module, case: Case, backend: str) -> Callable:
    """The layer's weights under the kernels that run between low-latency DeepEP's dispatch and combine."""
    from vllm.forward_context import DPMetadata, get_forward_context
    from vllm.model_executor.layers.fused_moe import modular_kernel
    from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe, fused_humming_moe
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    kind = {
        "deep_gemm": batched_deep_gemm_moe.BatchedDeepGemmExperts,
        "humming": fused_humming_moe.BatchedHummingGroupedExperts,
    }[backend]
    weights, e = moe.routed_experts, case.experts
    experts = kind(moe.moe_config, weights.quant_method.moe_quant_config, case.capacity, 1)
    kernel = modular_kernel.FusedMoEKernel(BatchedPrepareAndFinalize(case.capacity, e, 1, 0), experts).impl

    def forward(*call: torch.Tensor) -> torch.Tensor:
        x, scale, counts, rows = call
        tokens = rows * e // case.top_k  # the kernels choose their tiles by the step's token count
        get_forward_context().dp_metadata = DPMetadata(tokens)
        unread = counts.new_empty(int(tokens), case.top_k)
        return kernel._fused_experts(
            torch.bfloat16,
            x,
            scale.contiguous() if backend == "humming" else scale,
            weights.w13_weight,
            weights.w2_weight,
            topk_weights=unread.view(torch.float32),
            topk_ids=unread,
            activation=moe.activation,
            global_num_experts=e,
            local_num_experts=e,
            expert_map=None,
            apply_router_weight_on_input=False,
            expert_tokens_meta=modular_kernel.ExpertTokensMetadata(counts, None),
        )

    return forward


def with_lora(moe: torch.nn.Module, layer: Layer, config: Any) -> Callable:
    """vLLM reads the adapters' ids once a step, outside the layers, so that is not timed."""
    from vllm.lora.layers.fused_moe import FusedMoEWithLoRA
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    adapted = FusedMoEWithLoRA(moe)
    adapted.create_lora_weights(ADAPTERS, config.lora_config)
    for index, (a13, b13, a2, b2) in enumerate(zip(*layer.lora, strict=True)):
        adapted.set_lora(index, [a13[:, 0], a2, a13[:, 1]], [b13[:, 0], b2, b13[:, 1]])
    mapping = PunicaWrapperGPU(MAX_TOKENS, 1, adapted.device, lora_config=config.lora_config)
    mapping.token_mapping_meta.prepare_tensors(lora_ids(MAX_TOKENS))
    adapted.set_mapping(mapping)
    return lambda x, logits, _: adapted(x, logits)


def vllm_layer(layer: Layer, backend: str) -> Callable:
    backend, *options = backend.split("+")
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # would round the weights a second time
    os.environ["MOE_KERNELS"] = "0"  # or our plugin could serve the peer's layer
    for option in options:
        os.environ.update(OPTIONS[option])
    if "untuned" not in options:
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = tuning_tables()
    if "mma" in options:
        use_humming_mma()

    from vllm import distributed
    from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.workspace import init_workspace_manager

    case, config = layer.case, VllmConfig()
    config.kernel_config.moe_backend = backend
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    config.compilation_config.custom_ops += ["+quant_fp8", "+silu_and_mul"]  # CUDA kernels, not compiled ones
    if layer.lora:
        config.lora_config = LoRAConfig(
            max_lora_rank=LORA_RANK, max_loras=ADAPTERS, lora_dtype=torch.bfloat16
        )
    with set_current_vllm_config(config):
        with torch.device("cpu"):
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
        init_workspace_manager(torch.device("cuda", 0))
        run = moe_layer(layer, config, w4a8="fp8" in options)
        if case.capacity:
            run = batched(run, case, backend)
        if layer.lora:
            run = with_lora(run, layer, config)

    def forward(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(x)):
            return run(x, *others or [x])  # a layer with a router takes x in place of the logits

    return forward
