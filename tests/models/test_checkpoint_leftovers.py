"""Every tensor of an MoE block, and every key that bears on it, is used, harmless, or named."""

import functools
import json

import oracle
import pytest
import torch
import transformers
from tiny_families import CONFIGS, assert_matches, config_of, edit_json, edit_tensors, seeded, tiny_model

from moe_kernels import FusedMoE
from moe_kernels.checkpoint import CheckpointError, describe
from moe_kernels.checkpoint.pretrained import Checkpoint

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
LAYER = "model.layers.1."
_shared_model = functools.cache(tiny_model)


def saved(folder, family, tensors=None, **keys):
    _shared_model(family).save_pretrained(folder)
    edit_tensors(folder, lambda old: old.update({LAYER + n: t for n, t in (tensors or {}).items()}))
    edit_json(folder / "config.json", **keys)
    return _shared_model(family).model.layers[1]


def configured(folder, family, **keys):
    config_of(family).save_pretrained(folder)
    edit_json(folder / "config.json", **keys)
    return folder


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "mlp.shared_expert.up_proj.weight"),
        ("qwen3_moe", "mlp.gate.e_score_correction_bias"),
        ("qwen3_moe", "mlp.gate.weight_scale"),
        ("qwen3_moe", "mlp.experts.gate_up_proj"),
        ("qwen3_moe", "mlp.experts.post_norm.weight"),
        ("qwen3_moe", "mlp.experts.11.up_proj.weight"),
        ("qwen3_moe", "mlp.experts.2.up_proj.lora_A.weight"),
        ("qwen2_moe", "mlp.shared_expert_gate.scale"),
        ("deepseek_v3", "mlp.shared_expert_gate.weight"),
        ("deepseek_v3", "mlp.gate.tid2eid"),
        ("mixtral", "block_sparse_moe.e_score_correction_bias"),
        ("mixtral", "mlp.up_proj.weight"),
        ("granitemoe", "shared_mlp.input_linear.weight"),
        ("granitemoe", "block_sparse_moe.bias"),
        ("gpt_oss", "mlp.router.scale"),
        ("llama4_text", "feed_forward.experts.norm.weight"),
    ],
)
def test_a_tensor_that_would_go_unread_is_named(family, name, tmp_path):
    saved(tmp_path, family, {name: torch.ones(8)})
    with pytest.raises(CheckpointError, match=f"model.safetensors: {LAYER}{name}: "):
        FusedMoE.from_pretrained(tmp_path, layer=1)


def test_harmless_tensors(tmp_path):
    tensors = {
        "mlp.gate.e_score_correction_bias": torch.zeros(8),
        "mlp.gate.input_scale": torch.ones(1),
        "mlp.tokens_per_expert": torch.ones(8),
        "mlp.shared_expert.up_proj.weight": torch.ones(0, 64),
        "mlp_norm.weight": torch.ones(64),
    }
    assert_matches(tmp_path, saved(tmp_path, "qwen3_moe", tensors))


def test_the_experts_alone_need_only_their_own_tensors_to_be_known(tmp_path):
    block = saved(tmp_path, "qwen3_moe", {"mlp.gate.scale": torch.ones(8)}).mlp
    assert torch.equal(Checkpoint(tmp_path).experts(1, "cpu", torch.float32)[1].data, block.experts.down_proj)
    saved(tmp_path, "qwen3_moe", {"mlp.experts.scale": torch.ones(8)})
    with pytest.raises(CheckpointError, match=r"experts\.scale"):
        Checkpoint(tmp_path).experts(1, "cpu", torch.float32)


@pytest.mark.parametrize("name", ["experts.gate_up_proj_bias", "experts.down_proj_bias", "router.bias"])
def test_gpt_oss_needs_each_of_its_biases(name, tmp_path):
    saved(tmp_path, "gpt_oss")
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{LAYER}mlp.{name}"))
    with pytest.raises(CheckpointError, match=f"{name[:-5]}.*bias"):
        FusedMoE.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize("key", ["swiglu_alpha", "hidden_act_alpha"])
def test_gpt_oss_takes_its_alpha_and_limit_from_the_configuration(key, tmp_path):
    saved(tmp_path, "gpt_oss", **{"swiglu_alpha": None, "swiglu_limit": 3} | {key: 0.5})
    layer = tiny_model("gpt_oss").model.layers[1]
    layer.mlp.experts.alpha, layer.mlp.experts.limit = 0.5, 3.0
    assert_matches(tmp_path, layer)


@pytest.mark.parametrize("limit", [0.75, 0, None])
def test_deepseeks_limit_clamps_routed_and_shared_experts(limit, tmp_path):
    block, x = saved(tmp_path, "deepseek_v3", swiglu_limit=limit).mlp, oracle.randn(9, 64)

    def mlp(gate, up, down):
        gate, up, most = x @ gate.T, x @ up.T, limit or torch.inf
        return (torch.nn.functional.silu(gate.clamp(max=most)) * up.clamp(-most, most)) @ down.T

    layer, shared = FusedMoE.from_pretrained(tmp_path), block.shared_experts
    wanted = mlp(shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight)
    wanted = wanted + mlp(*block.experts.gate_up_proj[0].chunk(2), block.experts.down_proj[0]) * 2.5
    logits = torch.full((9, 8), -40.0).index_fill(1, torch.tensor(0), 40)
    assert oracle.error(layer(x, logits), wanted.detach()) < 1e-5


@pytest.mark.parametrize("nested", [False, True])
def test_a_null_norm_topk_prob_is_false(nested, tmp_path):
    saved(tmp_path, "deepseek_v3", norm_topk_prob=None)
    config, path = transformers.AutoConfig.from_pretrained(tmp_path), tmp_path / "config.json"
    wanted = seeded(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager"))
    if nested:
        path.write_text(json.dumps({"text_config": json.loads(path.read_text())}))
    assert not assert_matches(tmp_path, wanted.model.layers[1]).routing.renormalize


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        ("float16 fp16 half FP16 torch.float16", torch.float16),
        ("float32 fp32 float", torch.float32),
        ("bfloat16 bf16 auto float8_e4m3fn", torch.bfloat16),
    ],
)
def test_the_names_of_a_dtype(key, names, dtype, tmp_path):
    for name in names.split():
        assert describe(configured(tmp_path, "mixtral", **{key: name})).dtype == dtype


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "dtype", "float64"),
        ("mixtral", "norm_topk_prob", False),
        ("mixtral", "scoring_func", "sigmoid"),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
        ("qwen3_moe", "n_group", 4),
        ("qwen3_moe", "n_shared_experts", 1),
        ("qwen3_moe", "swiglu_limit", 7),
        ("qwen3_moe", "expert_dtype", "fp4"),
        ("qwen3_moe", "router_temperature", 2),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("minimax_m2", "use_routing_bias", False),
        ("gpt_oss", "experts_per_token", 3),
        ("gpt_oss", "hidden_act", "gelu"),
    ],
)
def test_a_key_that_the_family_ignores_is_named(family, key, value, tmp_path):
    with pytest.warns(UserWarning, match=rf"config\.json: {key}.* {value!r}"):
        describe(configured(tmp_path, family, **{key: value}))


@pytest.mark.parametrize(
    "key", ["swiglu_alpha", "swiglu_limits", "mlp_gate_softcap", "moe_latent_size", "num_hash_layers"]
)
def test_another_familys_recipe_is_refused(key, tmp_path):
    describe(configured(tmp_path, "deepseek_v3", **{key: 0}))
    with pytest.raises(CheckpointError, match=f"{key} is 3, which is not supported"):
        describe(configured(tmp_path, "deepseek_v3", **{key: 3}))


# Keys that published files have, and that Transformers' own classes lack.
PUBLISHED = {
    "deepseek_v3": {"aux_loss_alpha": 0.001, "ep_size": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"},
    "glm_moe_dsa": {"moe_router_dtype": "float32", "moe_layer_freq": 1, "index_skip_topk_offset": 3},
    "gpt_oss": {"experts_per_token": 4, "swiglu_limit": 7.0},
    "minimax": {"shared_intermediate_size": [0], "shared_moe_mode": "sigmoid"},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0},
    "qwen3_moe": {"shared_expert_intermediate_size": 0, "top_k": 20},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}


@pytest.mark.parametrize("family", sorted(set(CONFIGS) - {"nemotron_h"}))
def test_a_familys_own_keys_are_all_known(family, tmp_path):
    """This fails when Transformers adds one that seems to bear on the block."""
    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    (tmp_path / "config.json").write_text(json.dumps(config | PUBLISHED.get(family, {})))
    assert describe(tmp_path).hidden == config["hidden_size"]
