"""Quantised checkpoints hold the values that Transformers' packers, or each format's definition, give."""

from types import SimpleNamespace

import oracle
import pytest
import torch
from safetensors.torch import load_file
from tiny_families import (
    assert_holds,
    block_output,
    edit_json,
    edit_tensors,
    fp8_blocks,
    quantize_files,
    save_gpt_oss_in_mxfp4,
    tiny_model,
)
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moe_kernels import ExpertWeights, FusedMoE, checkpoint
from moe_kernels.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
EXPERT, SHARED = "model.layers.1.mlp.experts.{}", "model.layers.1.mlp.shared_experts"
E4M3 = torch.float8_e4m3fn


def load_and_check(folder, values, format):
    layer = FusedMoE.from_pretrained(folder)
    assert_holds(layer, values, EXPERT)
    assert_holds(layer.shared_expert, values, SHARED)
    description = checkpoint.describe(folder)
    assert description.format == format
    for part, shared in ((layer, False), (layer.shared_expert, True)):
        assert [w.spec() for w in description.empty_weights(shared=shared)] == [
            part.w13.spec(),
            part.w2.spec(),
        ]
    return layer


@pytest.fixture
def folder(tmp_path):
    tiny_model("deepseek_v3", hidden_size=256, moe_intermediate_size=192).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("block", "scale_fmt"), [((64, 32), "float"), ((64, 64), "ue8m0")])
def test_transformers_fp8_blocks(folder, block, scale_fmt):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(matrix):
        data, scale = Fp8Quantize(quantizer).convert({"p.weight": matrix}).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(data, scale, torch.float32)
        return {"weight": data, "weight_scale_inv": scale}, values

    load_and_check(folder, quantize_files(folder, pack, config.to_dict()), "fp8-block")


def fp8_tensor(matrix):
    scale = matrix.abs().max() / 448
    data = (matrix / scale).to(E4M3)
    return {"weight": data, "weight_scale": scale, "input_scale": 10 * scale}, data.float() * scale


def nvfp4(matrix):
    weights = ExpertWeights.quantize(matrix[None], "nvfp4")
    tensors = {"weight": weights.data[0], "weight_scale": weights.scale[0], "input_scale": torch.tensor(1.0)}
    return tensors | {"weight_scale_2": weights.global_scale[0]}, oracle.matrix(weights, 0)


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def test_gate_and_up_keep_their_own_grids_when_they_end_within_a_block(folder):
    layer = load_and_check(folder, quantize_files(folder, fp8_blocks, BLOCKS), "fp8-block")
    assert (layer.w13.block, layer.w2.block) == ((64, 128), (128, 128))


def test_gate_and_up_keep_their_own_scalars_and_the_largest_input_scale_serves(folder):
    values = quantize_files(folder, fp8_tensor, {"quant_method": "fp8", "activation_scheme": "static"})
    layer = load_and_check(folder, values, "fp8-tensor")
    assert (layer.w13.scale[:, 0] != layer.w13.scale[:, 1]).all()
    assert (layer.w13.input_scale == 10 * layer.w13.scale.max()).all()


def test_modelopts_own_config_file(folder):
    values = quantize_files(folder, nvfp4, None)
    (folder / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    )
    load_and_check(folder, values, "nvfp4")


def fp8_channels(matrix):
    weights = ExpertWeights.quantize(matrix[None], "fp8-channel")
    return {"weight": weights.data[0], "weight_scale": weights.scale[0]}, oracle.matrix(weights, 0)


def fp8_blocks_in_4d(matrix):
    tensors, values = fp8_blocks(matrix)
    return {
        "weight": tensors["weight"],
        "weight_scale": tensors["weight_scale_inv"][:, None, :, None],
    }, values


@pytest.mark.parametrize(
    ("algorithm", "pack", "format"),
    [
        ("W4A16_NVFP4", nvfp4, "nvfp4"),
        ("FP8_PER_CHANNEL_PER_TOKEN", fp8_channels, "fp8-channel"),
        ("FP8_PB_WO", fp8_blocks_in_4d, "fp8-block"),
    ],
)
def test_modelopts_other_algorithms_in_a_mixed_model(folder, algorithm, pack, format):
    layers = {"model.layers.1.self_attn.o_proj": "INT4_AWQ", "model.layers.1.mlp.experts": algorithm}
    declared = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {k: {"quant_algo": v} for k, v in layers.items()},
    }
    layer = load_and_check(folder, quantize_files(folder, pack, declared), format)
    assert layer.activation_precision == ("16bit" if algorithm == "FP8_PB_WO" else None)


def test_a_shared_expert_may_stay_unquantised(folder):
    def routed_only(matrix):
        return ({"weight": matrix}, matrix) if 384 in matrix.shape else nvfp4(matrix)

    values = quantize_files(folder, routed_only, NVFP4)
    layer = FusedMoE.from_pretrained(folder)
    assert (layer.w2.format, layer.shared_expert.w2.format) == ("nvfp4", "dense")
    assert_holds(layer.shared_expert, values, SHARED)


def test_llama4_stays_stacked_and_transposed_under_modelopt(tmp_path):
    tiny_model("llama4_text").save_pretrained(tmp_path)
    wanted = {}

    def edit(tensors):
        for projection in ("gate_up_proj", "down_proj"):
            name = f"model.layers.1.feed_forward.experts.{projection}"
            weights = ExpertWeights.quantize(tensors[name].mT, "nvfp4")
            wanted[projection] = ExpertWeights.nvfp4(weights.data, weights.scale, torch.full((8,), 0.003))
            tensors[name], tensors[f"{name}_weight_scale"] = weights.data.mT, weights.scale.mT
            tensors[f"{name}_weight_scale_2"] = torch.tensor(0.003)

    edit_tensors(tmp_path, edit)
    edit_json(tmp_path / "config.json", quantization_config=NVFP4)
    layer = FusedMoE.from_pretrained(tmp_path)
    assert torch.equal(layer.w13.dequantize(), wanted["gate_up_proj"].dequantize())
    assert torch.equal(layer.w2.dequantize(), wanted["down_proj"].dequantize())


def test_gpt_oss_in_mxfp4_matches_transformers_decoding(tmp_path):
    save_gpt_oss_in_mxfp4(tmp_path)
    tensors, model = load_file(tmp_path / "model.safetensors"), tiny_model("gpt_oss").bfloat16().float()
    for projection in ("gate_up_proj", "down_proj"):
        name = f"model.layers.1.mlp.experts.{projection}"
        model.get_parameter(name).data = convert_moe_packed_tensors(
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"], dtype=torch.float32
        )
    layer, x = FusedMoE.from_pretrained(tmp_path, layer=1), oracle.randn(2, 9, 64)
    assert (layer.w13.format, layer.activation_precision) == ("mxfp4", None)
    assert oracle.error(layer(x), block_output(model.model.layers[1], x)) < 1e-5
    assert [w.spec() for w in checkpoint.describe(tmp_path).empty_weights()] == [
        layer.w13.spec(),
        layer.w2.spec(),
    ]


DOWN = f"{EXPERT.format(3)}.down_proj"
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


@pytest.mark.parametrize("value", [None, torch.nan, torch.inf])
@pytest.mark.parametrize("projection", ["gate", "up", "down"])
def test_an_expert_without_a_sound_input_scale_makes_its_projection_dynamic(folder, projection, value):
    values, name = quantize_files(folder, fp8_tensor, STATIC), f"{EXPERT.format(3)}.{projection}_proj"

    def edit(tensors):
        del tensors[f"{name}.input_scale"]
        tensors.update({} if value is None else {f"{name}.input_scale": torch.tensor(value)})

    edit_tensors(folder, edit)
    with pytest.warns(UserWarning, match=rf"{name}.*input.scale.*scaled dynamically"):
        layer = FusedMoE.from_pretrained(folder)
    assert_holds(layer, values, EXPERT)
    assert [w.input_scale is None for w in (layer.w13, layer.w2)] == [
        projection != "down",
        projection == "down",
    ]
    assert layer(oracle.randn(9, 256)).isfinite().all()


def test_input_scales_of_zero_matter_only_if_there_is_no_other(folder):
    quantize_files(folder, fp8_tensor, STATIC)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.input_scale"].zero_())
    assert (FusedMoE.from_pretrained(folder).w2.input_scale > 0).all()
    edit_tensors(folder, lambda ts: [t.zero_() for n, t in ts.items() if "down_proj.input_scale" in n])
    with pytest.warns(UserWarning, match="no expert's input_scale is positive"):
        assert FusedMoE.from_pretrained(folder).w2.input_scale is None


@pytest.mark.parametrize(
    ("pack", "declared", "scale"), [(fp8_tensor, STATIC, "weight_scale"), (nvfp4, NVFP4, "weight_scale_2")]
)
def test_a_weights_scale_that_is_not_finite_is_named(folder, pack, declared, scale):
    quantize_files(folder, pack, declared)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.{scale}"].fill_(torch.nan))
    with pytest.warns(UserWarning, match=f"{DOWN}.weight: its scale is not finite"):
        FusedMoE.from_pretrained(folder)


def nvfp4_with_a_divisor(matrix):
    tensors, values = nvfp4(matrix)
    divisor = 1 / tensors["weight_scale_2"]
    kept = {"weight_scale": tensors["weight_scale"], "input_global_scale": torch.tensor(1.0)}
    return kept | {"weight_packed": tensors["weight"], "weight_global_scale": divisor}, values


@pytest.mark.parametrize("dropped", ["", "_weight"])
@pytest.mark.parametrize(
    ("pack", "declared"),
    [(nvfp4, NVFP4), (nvfp4_with_a_divisor, NVFP4), (fp8_tensor, STATIC), (fp8_blocks, BLOCKS)],
)
def test_the_suffixes_of_stacks_may_lack_the_word_weight(tmp_path, pack, declared, dropped):
    tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128).save_pretrained(tmp_path)
    values, root = quantize_files(tmp_path, pack, declared), "model.layers.1.mlp.experts"

    def stack(tensors):
        for suffix in pack(torch.ones(128, 128))[0]:
            for whole, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
                own = [[tensors.pop(f"{root}.{e}.{part}.{suffix}") for part in parts] for e in range(8)]
                name = f"{root}.{whole}{f'_{suffix}'.removeprefix(dropped)}"
                tensors[name] = torch.stack([torch.cat(torch.atleast_1d(each)) for each in own])

    edit_tensors(tmp_path, stack)
    assert_holds(FusedMoE.from_pretrained(tmp_path, layer=1), values, EXPERT)


@pytest.mark.parametrize(
    ("pack", "declared", "edit", "message"),
    [
        (fp8_blocks, None, None, "holds fp8 values, which the model's configuration does not declare"),
        (nvfp4, BLOCKS, None, "holds nvfp4 values, which"),
        (fp8_blocks, BLOCKS | {"weight_block_size": [64, 64]}, None, "not that of the declared fp8-block"),
        (fp8_blocks, {"quant_method": "fp8"}, None, "not that of the declared fp8-tensor"),
        (
            fp8_blocks,
            BLOCKS,
            lambda t: t.pop(f"{DOWN}.weight_scale_inv"),
            "3.down_proj.weight.*scale is missing",
        ),
        (nvfp4, NVFP4, lambda t: t.pop(f"{DOWN}.weight_scale_2"), "global_scale is missing"),
        (
            nvfp4,
            NVFP4,
            lambda t: t.update({f"{DOWN}.weight_g_idx": torch.ones(1)}),
            "weight_g_idx: does not belong with nvfp4",
        ),
        (nvfp4, NVFP4, lambda t: t.update({f"{DOWN}.weight": torch.ones(256, 192)}), "not belong with dense"),
        (
            nvfp4,
            NVFP4,
            lambda t: t.update({f"{DOWN}.bias": torch.ones(256)}),
            "3.down_proj.weight: is not stored like",
        ),
        (nvfp4, NVFP4, lambda t: t.update({f"{DOWN}.weight_scale": torch.ones(256, 12)}), "expected dtype"),
    ],
)
def test_a_layout_is_never_guessed(folder, pack, declared, edit, message):
    quantize_files(folder, pack, declared)
    if edit:
        edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{message}"):
        FusedMoE.from_pretrained(folder)
