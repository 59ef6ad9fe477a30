"""Where each family of models keeps an MoE layer, and how it routes. Tensor names follow `layers.N.`."""

from dataclasses import dataclass, replace

from ..spec.routing import Routing

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Family:
    """Where it lists several names, the published one is first, then Transformers 5's in memory."""

    blocks: tuple[str, ...] = ("mlp.",)  # the other names follow this, except those of the shared expert
    routers: tuple[str, ...] = ("gate",)
    score_bias: str | None = None
    float32_router: bool = False
    scoring: str = "softmax"
    renormalize: bool = True
    reads_norm_topk_prob: bool = False  # which then overrides `renormalize`
    grouped: bool = False  # reads n_group, topk_group and routed_scaling_factor
    weight_input: bool = False
    width: str = "intermediate_size"  # the key of config.json
    # Experts are either apart, under `experts.E.`, or stacked with gate and up in one tensor.
    aparts: tuple[tuple[str, str, str], ...] = (PROJECTIONS,)
    stacks: tuple[tuple[str, str], ...] = (STACKS,)
    transposed: bool = False  # stacked tensors are [E, K, N]
    either_order: bool = False  # their shapes say whether they are
    interleaved: bool = False
    biased: bool = False
    activation: str | None = None  # None: hidden_act
    reads_swiglu_limit: bool = False  # beside hidden_act
    shared: str | None = None
    shared_names: tuple[str, ...] = PROJECTIONS  # two names: gate and up are one tensor
    shared_width: str | None = None  # None: the routed width times n_shared_experts
    shared_gate: str | None = None

    @property
    def shared_routing(self) -> Routing:
        return Routing(1) if self.shared_gate is None else Routing(1, scoring="sigmoid", renormalize=False)


_MIXTRAL = Family(blocks=("block_sparse_moe.", "mlp."), aparts=(("w1", "w3", "w2"), PROJECTIONS))
_QWEN3 = Family(width="moe_intermediate_size", renormalize=False, reads_norm_topk_prob=True)
_QWEN2 = replace(
    _QWEN3,
    shared="mlp.shared_expert.",
    shared_width="shared_expert_intermediate_size",
    shared_gate="mlp.shared_expert_gate",
)
_DEEPSEEK = Family(
    width="moe_intermediate_size",
    score_bias="gate.e_score_correction_bias",
    float32_router=True,
    scoring="sigmoid",
    reads_norm_topk_prob=True,
    grouped=True,
    reads_swiglu_limit=True,
    shared="mlp.shared_experts.",
)
_GRANITE = Family(
    blocks=("block_sparse_moe.",),
    routers=("router.layer", "router"),
    stacks=(("input_linear", "output_linear"), STACKS),
)
_GRANITE_SHARED = replace(
    _GRANITE, shared="shared_mlp.", shared_names=_GRANITE.stacks[0], shared_width="shared_intermediate_size"
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Family(
        routers=("router",), transposed=True, interleaved=True, biased=True, activation="swiglu_oai"
    ),
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE_SHARED,
    "granitemoeshared": _GRANITE_SHARED,
    "kimi_k2": _DEEPSEEK,
    "llama4_text": Family(
        blocks=("feed_forward.",),
        routers=("router",),
        scoring="sigmoid",
        renormalize=False,
        weight_input=True,
        transposed=True,
        shared="feed_forward.shared_expert.",
        shared_width="intermediate_size",
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": replace(_MIXTRAL, scoring="sigmoid", score_bias="e_score_correction_bias"),
    "mixtral": _MIXTRAL,
    "olmoe": replace(_QWEN3, width="intermediate_size"),
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe_text": replace(_QWEN2, renormalize=True, reads_norm_topk_prob=False),
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, renormalize=True),
    "qwen3_vl_moe_text": Family(width="moe_intermediate_size", either_order=True),
}
# All that lies under any of these, in a layer with experts, is taken to be part of its MoE block.
BLOCKS = ("mlp.", "block_sparse_moe.", "feed_forward.", "shared_mlp.", "shared_expert")
# What precedes a layer's number: in a language model, a multimodal one, and one saved without its head.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "", "language_model.")
STEMS = tuple(f"{root}layers." for root in _ROOTS)
