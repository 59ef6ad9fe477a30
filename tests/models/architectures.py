"""A tiny instance of each MoE architecture of the installed Transformers, found by reading its source.

A model is built on the meta device, with its vision tower and all. Only its last layer with experts gets
values, so nothing else needs to be small, and Transformers' own code names the tensors that it saves.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

HIDDEN, LATENT, EXPERTS, LAYERS, VOCABULARY = 64, 48, 12, 5, 40
_EXPERTS_CLASS = re.compile(
    rb"^class \w+(Experts|CDMoE|NaiveMoe)\(nn\.Module|^@use_experts_impl", re.MULTILINE
)
_AUTO = ("MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "TOKEN_CLASSIFICATION")
_BLOCKS = ("block_sparse_moe", "feed_forward", "mixer", "mlp")
_TOWERS = ("vision_config", "audio_config")
_TOWER_WIDTHS = ("text_hidden_size", "out_hidden_size", "adapter_out_dim")
_SMALL = 1 << 17  # elements: larger tensors of the layer, which are attention's, are left out

# Each applies where the configuration has the key. No two sizes are alike, so none passes for another,
# except that twice the experts' width is the hidden size, so no shape betrays a wrong transpose.
_SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads num_key_value_heads mamba_n_heads": 2,
    "n_routed_experts num_local_experts num_experts moe_num_experts": EXPERTS,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size share_expert_dim": 96,
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size": 80,
    "n_shared_experts num_shared_experts moe_num_shared_experts": 2,
    "moe_hidden_size": LATENT,
    "enable_moe_block": True,
}
# Unlike any default, and such that each changes the result.
_UNUSUAL = {
    "n_group num_expert_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "routed_scaling_factor route_scale moe_routed_scaling_factor": 1.75,
    "router_scaling_factor moe_router_scaling_factor output_multiplier": 0.625,
    "swiglu_limit mlp_gate_softcap": 0.75,
    "swiglu_alpha mlp_up_softcap": 1.25,
    "swiglu_limits expert_swiglu_limit_list": [0, 0, 0, 2, 0.5],
    "swiglu_limits_shared share_expert_swiglu_limit_list": [0, 0, 0, 0, 0.875],
    "rms_norm_eps": 0.125,
    "post_norm_eps": 0.25,
    "moe_latent_size": LATENT,
    "mlp_bias use_bias": True,
    "expert_selection_fn": "sigmoid",
    "scoring_func": "sqrtsoftplus",
}
_FLIPPED = ("norm_topk_prob", "moe_renormalize", "use_expert_bias")
# What an architecture needs beside those, in both variants.
_OWN = {
    "deepseek_v4": {"n_shared_experts": 1, "norm_topk_prob": True, "vocab_size": VOCABULARY},
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1)},
    "deepseek_v2": {"norm_topk_prob": False},
    "diffusion_gemma": {"layer_types": ["full_attention"] * LAYERS},
    "gemma4": {"layer_types": ["full_attention"] * LAYERS},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYERS},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
    "nemotron_h": {"layers_block_type": ["mlp", "moe", "mlp", "moe", "mlp"]},
}
# And in the unusual one.
_OWN_UNUSUAL = {"deepseek_v4": {"mlp_layer_types": ["moe"] * (LAYERS - 1) + ["hash_moe"]}}


@functools.cache
def architectures():
    """The names of their folders."""
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    return sorted({path.parent.name for path in sources if _EXPERTS_CLASS.search(path.read_bytes())})


def model_types(architecture):
    """The whole model's first."""
    module_of = configuration_auto.model_type_to_module_name
    return sorted(
        (t for t in configuration_auto.CONFIG_MAPPING_NAMES if module_of(t) == architecture), key=len
    )


def _model_class(architecture):
    for kind in _AUTO:
        names = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")
        for model_type in model_types(architecture):
            if model_type in names:
                return model_type, getattr(transformers, names[model_type])
    raise LookupError(f"{architecture}: no model class of Transformers' {_AUTO}")


def _changes(architecture, usual, unusual):
    """`usual` is the default configuration, as a dictionary."""
    values = _SIZES | (_UNUSUAL if unusual else {})
    changes = {key: value for keys, value in values.items() for key in keys.split() if key in usual}
    if "intermediate_size" in usual:
        changes["intermediate_size"] = 112 if "moe_intermediate_size" in usual else 32
    if unusual:
        changes |= {key: not usual[key] for key in _FLIPPED if key in usual}
    else:
        for key in ("n_group", "num_expert_group"):
            changes |= {key: 3, "topk_group": 1} if (usual.get(key) or 1) > 1 else {}
    return changes | _OWN.get(architecture, {}) | (_OWN_UNUSUAL.get(architecture, {}) if unusual else {})


def _fitted(tower):
    """Some configurations check that an encoder's output is as wide as the text model."""
    return tower and tower | {key: HIDDEN for key in _TOWER_WIDTHS if key in tower}


def tiny_config(architecture, model_type, unusual):
    def options(usual):
        if "thinker_config" in usual:
            return {"thinker_config": options(usual["thinker_config"]), "enable_audio_output": False}
        if "text_config" in usual:
            towers = {name: _fitted(usual[name]) for name in _TOWERS if name in usual}
            text = usual["text_config"] or transformers.CONFIG_MAPPING[f"{model_type}_text"]().to_dict()
            if model_type == "diffusion_gemma":  # it needs one, and older releases have no default
                towers["vision_config"] = {"model_type": "gemma4_vision"}
            return towers | {"text_config": {"model_type": text["model_type"]} | options(text)}
        return _changes(architecture, usual, unusual)

    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**options(kind().to_dict()))


@dataclass
class Tiny:
    model: torch.nn.Module
    layers: tuple[int, ...]  # the numbers of those with experts
    layer: torch.nn.Module  # the last of them
    tensors: dict  # its own, under their names in the model

    def save(self, folder, *, published):
        self.model.save_pretrained(folder, state_dict=dict(self.tensors), save_original_format=published)

    @torch.no_grad()
    def block(self, x, token_ids):
        """What the layer's MoE block makes of `x [batch, length, H]`."""
        layer = self.layer
        if hasattr(layer, "experts"):  # Gemma 4 has no module for it
            _, weights, ids = layer.router(rows := x.flatten(0, 1))
            y = layer.experts(layer.pre_feedforward_layernorm_2(rows), ids, weights)
            return layer.post_feedforward_layernorm_2(y).view(x.shape)
        block = next(getattr(layer, name) for name in _BLOCKS if hasattr(layer, name))
        y = block(x, token_ids) if getattr(block, "is_hash", False) else block(x)
        y = (y[0] if isinstance(y, tuple) else y).view(x.shape)
        return y + layer.shared_mlp(x) if getattr(layer, "shared_mlp", None) else y


def _randomise(layer):
    """Every parameter and buffer, so that a dropped bias, scale or norm shows."""
    generator, state = torch.Generator().manual_seed(0), {}
    for name, tensor in layer.state_dict().items():
        if not tensor.is_floating_point():  # a table of different experts for each token id
            state[name] = torch.rand(len(tensor), EXPERTS, generator=generator).argsort()[
                :, : tensor.shape[1]
            ]
        elif tensor.numel() <= _SMALL:
            mean = 1.0 if "scale" in name or "norm" in name else 0.0
            state[name] = torch.empty(tensor.shape).normal_(mean, 0.15, generator=generator)
    layer.load_state_dict(state, strict=False, assign=True)
    return state


def tiny(architecture, *, unusual, model_type=None):
    """`unusual` moves every key of the recipe from its default."""
    if model_type is None:
        model_type, kind = _model_class(architecture)
    else:
        kind = getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config = tiny_config(architecture, model_type, unusual)
    with torch.device("meta"):
        model = kind._from_config(config, experts_implementation="eager", dtype=torch.float32).eval()
    names = (re.match(r"(.*layers\.(\d+))\.(\w+\.)?(experts|router)\.", name) for name in model.state_dict())
    layers = {int(found[2]): found[1] for found in names if found and not re.search("vis|mtp", found[1])}
    layer = model.get_submodule(prefix := layers[max(layers)])
    tensors = {f"{prefix}.{name}": tensor for name, tensor in _randomise(layer).items()}
    return Tiny(model, tuple(layers), layer, tensors)
