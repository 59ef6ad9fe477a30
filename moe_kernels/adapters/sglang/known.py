"""Every option and hook of SGLang's MoE layer. A test fails if a tested version has another."""

from ..serving.options import Known

_RECIPE = """top_k params_dtype activation is_gated apply_router_weight_on_input no_combine no_combine_rows
    routed_scaling_factor gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit
    gate_up_interleaved layer_id"""
# Sizes that the tensors repeat, a permission to overwrite the input, and a hint for kernels that route.
_HINTS = "num_experts hidden_size num_fused_shared_experts inplace routing_method_type"

ARGUMENTS = Known(
    "FusedMoE",
    honoured=f"{_RECIPE} quant_config quant_method prefix with_bias",
    # The layer's own and its loader's, and a permission that only FlashInfer's runner uses.
    harmless=f"""{_HINTS} intermediate_size reduce_results serves_fused_mxfp4 use_presharded_weights
        use_weight_loader_fused uses_expert_location allow_fp8_blockwise_tail
        enable_qwen35_fp8_deferred_finalize""",
)
CONFIG = Known(
    "MoeRunnerConfig",
    honoured=f"{_RECIPE} num_local_experts no_combine_keep_router_weight layer",
    harmless=f"{_HINTS} intermediate_size_per_partition runner_backend",
    lacking="use_tp_all_gather_activation silu_mul_keep_fp32",
)
# Set on a finished layer or its method.
ADDITIONS = Known(
    "the layer",
    honoured="inference_moe_w13_interleaved deprecate_flag deepep_mode",
    # An offloader's `forward` calls the layer's own. Then the loader's, and those of kernels that do not run.
    harmless="""forward use_padded_loading loaded_intermediate_size
        _minimax_activation _skip_aiter_moe_shuffle fp8_activations use_w4afp8""",
    lacking="post_expert_norm use_megamoe _identity",
)
METHOD = Known(
    "the method",
    honoured="""create_moe_runner get_moe_runner_backend process_weights_after_loading
        restore_weights_before_loading apply runner create_weights""",
    # They serve kernels that route, and LoRA.
    harmless="get_moe_routing_method_type get_triton_quant_info get_moe_quant_info",
)
# What the runner and the dispatcher pass. The tokens come unrounded beside `hidden_states_pre_quant`.
CALL = Known(
    "the call",
    honoured="hidden_states topk_output",
    harmless="hidden_states_pre_quant",
    lacking="hidden_states_scale hooks",
)
# What an all-to-all dispatcher passes instead. We count each expert's rows ourselves.
DISPATCHED = Known(
    "the call",
    honoured="hidden_states hidden_states_scale topk_ids topk_weights masked_m expected_m",
    harmless="num_recv_tokens_per_expert",
    lacking="per_token_scale hooks",
)
# Models that demand one of SGLang's runners by name: the `model_type`, and how its architectures start.
NAMING_A_RUNNER = {
    "beam": "BeamFor",
    "ergo": "ErgoFor",
    "flint": "FlintFor",
    "nemotron_shortcut": "NemotronShortcutFor",
}
