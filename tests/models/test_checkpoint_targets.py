"""In a model of several formats, each module has the one whose targets match it."""

import oracle
import pytest
import torch
from tiny_families import assert_holds, config_of, edit_json, fp8_blocks, quantize_files, tiny_model

from moe_kernels import ExpertWeights, FusedMoE
from moe_kernels.checkpoint import CheckpointError, describe

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}
INT4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}
W8A16 = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
W8A8 = W8A16 | {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}
INT3 = {"weights": {"type": "int", "num_bits": 3, "group_size": 32}}
FP8_GROUPS = {"weights": {"type": "float", "num_bits": 8, "group_size": 64}}
MXFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}
FP8_INPUTS = {"input_activations": W8A8["input_activations"]}
ROUTED, SHARED, ATTENTION = r"re:.*\.experts\.\d+", "re:.*shared_experts", "re:.*self_attn"


def compressed(groups, **keys):
    groups = {str(i): group | {"targets": [target]} for i, (target, group) in enumerate(groups.items())}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | keys


def modelopt(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def packer(format):
    def pack(matrix):
        weights = ExpertWeights.quantize(matrix[None], format)
        names = {"data": "weight", "scale": "weight_scale", "global_scale": "weight_scale_2"}
        return {names[name]: t[0] for name, t in weights.tensors().items()}, oracle.matrix(weights, 0)

    return pack


def described(folder, declared, family="deepseek_v3", **keys):
    config_of(family).save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=declared, **keys)
    return describe(folder)


@pytest.fixture
def folder(tmp_path):
    tiny_model("deepseek_v3", first_k_dense_replace=0).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("declared", "routed", "shared", "precision"),
    [
        (compressed({ATTENTION: W8A16, r"re:.*mlp\..*_proj$": NVFP4}), "nvfp4", "nvfp4", None),
        (compressed({SHARED: W8A16, ROUTED: W8A8}), "fp8-channel", "fp8", None),
        (compressed({SHARED: W8A8, "Linear": W8A16}), "fp8-channel", "fp8", "16bit"),
        (compressed({"Linear": W8A8, "RoutedExperts": NVFP4}), "nvfp4", "fp8", None),
        (compressed({ROUTED: NVFP4, ATTENTION: INT4}), "nvfp4", "dense", None),
        (compressed({ATTENTION: W8A16}), "dense", "dense", None),
        (compressed({"Linear": W8A16}, ignore=[ROUTED]), "dense", "fp8", None),
        (modelopt({"model.layers.1.self_attn.o_proj": "FP8_PB_WO"}), "dense", "dense", None),
        (modelopt({"*.shared_experts": "FP8_PB_WO", "*.experts": "NVFP4"}), "nvfp4", "fp8", None),
        (
            modelopt({"model.layers.2.mlp.experts": "FP8", "layers.1.mlp.experts": "NVFP4"}),
            "nvfp4",
            None,
            None,
        ),
        (
            modelopt({"mtp.layers.1.mlp.experts": "NEW", "model.layers.1.mlp.experts.5.w": "FP8"}),
            "fp8-tensor",
            None,
            None,
        ),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.mlp.shared_experts*"]}, "nvfp4", "dense", None),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.*"]}, "dense", "dense", None),
        (BLOCKS | {"modules_to_not_convert": ["gate", "mlp.shared_experts"]}, "fp8-block", "dense", None),
        (BLOCKS | {"ignored_layers": ["model.layers.1.mlp.experts"]}, "dense", "fp8", None),
        (BLOCKS | {"store_dtype": "mxfp4"}, "mxfp4", "fp8", "fp8"),
        ({"quant_method": "mxfp4"}, "mxfp4", "mxfp4", None),
        (compressed({"Linear": MXFP4}), "mxfp4", "mxfp4", None),
        (compressed({"Linear": MXFP4 | FP8_INPUTS}), "mxfp4", "mxfp4", "fp8"),
        (compressed({"re:.*down_proj": MXFP4, "Linear": MXFP4 | FP8_INPUTS}), "mxfp4", "mxfp4", "16bit"),
        (compressed({"re:.*down_proj": W8A8, "Linear": INT4 | FP8_INPUTS}), "int4-g32", "fp8", "fp8"),
        (compressed({ROUTED: INT4, "Linear": W8A8}), "int4-g32", "fp8", "16bit"),
        (modelopt({"*.shared_experts": "FP8", "model.layers.1.mlp.experts": "MXFP8"}), "mxfp8", "fp8", "fp8"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "nvfp4", "mxfp8", None),
        (BLOCKS | {"expert_dtype": "fp8"}, "fp8-block", "fp8", None),
    ],
)
def test_a_description_follows_the_experts_own_entry(declared, routed, shared, precision, tmp_path):
    model = described(tmp_path, declared)
    assert (model.format, model.activation_precision) == (routed, precision)
    assert shared in (None, model.empty_weights(shared=True)[1].format)


@pytest.mark.parametrize("target", ["re:.*block_sparse_moe.experts.*w[123]$", r"re:.*mlp\.experts.*_proj$"])
def test_targets_may_use_the_names_on_disk_or_in_memory(target, tmp_path):
    assert described(tmp_path, compressed({"Linear": W8A8, target: NVFP4}), "mixtral").format == "nvfp4"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (compressed({ATTENTION: W8A8, ROUTED: INT3}), "3-bit integers are not supported"),
        (compressed({ATTENTION: W8A8, "Linear": FP8_GROUPS}), r"not supported \(float8 by group\)"),
        (compressed({"re:(": W8A8}), r"'\(' is no regular expression"),
        (compressed({"Linear": W8A8}, moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (
            modelopt({"*.shared_experts": "FP8", "model.layers.1.mlp.experts": "INT4_AWQ"}),
            "quant_algo INT4_AWQ",
        ),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (BLOCKS | {"store_dtype": "int4"}, "store_dtype int4 is not supported"),
    ],
)
def test_experts_in_an_unknown_format_are_refused_by_name(declared, message, tmp_path):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        described(tmp_path, declared)


@pytest.mark.parametrize(
    "declared",
    [
        compressed({r"re:.*experts.*w[123]$": W8A8, "re:.*_proj$": INT4}),
        compressed({r"re:.*experts.*w[123]$": W8A8, "re:.*_proj$": W8A16}),
        compressed({"Linear": W8A8}, ignore=["re:.*gate"]),
        compressed({"Linear": W8A8}, ignore=["re:.*_proj$"]),
        compressed({"Linear": W8A8, "re:.*_proj$": INT4}),
    ],
)
def test_patterns_for_attention_and_the_router_miss_mixtrals_experts(tmp_path, declared):
    model = described(tmp_path, declared, "mixtral")
    assert [weights.format for weights in model.empty_weights()] == ["fp8", "fp8"]
    assert model.activation_precision is None


def test_each_layer_and_shared_expert_loads_in_its_own_format(folder):
    groups = {r"re:.*\.0\.mlp\.experts": NVFP4, r"re:.*\.1\.mlp\.experts": W8A16, SHARED: W8A8}
    values = quantize_files(folder, packer("nvfp4"), None, r"\.0\.mlp\.experts")
    values |= quantize_files(folder, packer("fp8-channel"), compressed(groups), r"\.1\.mlp|shared")
    for number, precision in enumerate([None, "16bit"]):
        layer = FusedMoE.from_pretrained(folder, layer=number)
        assert_holds(layer, values, f"model.layers.{number}.mlp.experts.{{}}")
        assert_holds(layer.shared_expert, values, f"model.layers.{number}.mlp.shared_experts")
        assert (layer.activation_precision, layer.shared_expert.activation_precision) == (precision, None)


def test_fp4_experts_in_an_fp8_model(folder):
    values = quantize_files(folder, packer("mxfp4"), None, r"\.experts")
    values |= quantize_files(folder, fp8_blocks, BLOCKS, "shared")
    edit_json(folder / "config.json", expert_dtype="fp4")
    layer = FusedMoE.from_pretrained(folder)
    assert_holds(layer, values, "model.layers.0.mlp.experts.{}")
    assert_holds(layer.shared_expert, values, "model.layers.0.mlp.shared_experts")
    assert describe(folder).format == "mxfp4"
    assert (layer.activation_precision, layer.shared_expert.activation_precision) == ("fp8", None)


def test_one_layer_in_an_unknown_format_does_not_refuse_the_others(folder):
    declared = modelopt({"model.layers.0.mlp.experts": "NVFP4", "model.layers.1.mlp.experts": "NVFP4_NEW"})
    values = quantize_files(folder, packer("nvfp4"), declared, r"\.experts")
    with pytest.warns(UserWarning, match=r"routed experts of layers \[1\]: quant_algo NVFP4_NEW"):
        assert_holds(FusedMoE.from_pretrained(folder), values, "model.layers.0.mlp.experts.{}")
        with pytest.raises(CheckpointError, match="quant_algo NVFP4_NEW is not supported"):
            FusedMoE.from_pretrained(folder, layer=1)


@pytest.mark.parametrize(("groups", "said"), [({ROUTED: NVFP4}, "is nvfp4"), ({}, "is not quantised")])
def test_tensors_that_follow_another_modules_scheme_are_named(folder, groups, said):
    declared = compressed({ATTENTION: W8A8, "lm_head": W8A16} | groups)
    values = quantize_files(folder, packer("fp8-channel"), declared, r"\.experts")
    with pytest.warns(UserWarning, match=f"read as the fp8-channel that it holds; .* says it {said}"):
        layer = FusedMoE.from_pretrained(folder, dtype=torch.bfloat16)
    assert_holds(layer, values, "model.layers.0.mlp.experts.{}")
    assert layer.activation_precision == "16bit"
