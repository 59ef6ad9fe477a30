"""Files written by compressed-tensors and by ModelOpt hold the values that those libraries decode."""

import json

import library_files
import oracle
import pytest
import torch
from safetensors.torch import load_file
from tiny_families import assert_holds, edit_json, quantize_files, tiny_model
from transformers import AutoModelForCausalLM

from moe_kernels import FusedMoE, checkpoint
from moe_kernels.adapters.transformers import convert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(config.json|safetensors)")]
EXPERT = "model.layers.0.mlp.experts.{}"


@pytest.fixture
def model():
    return tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128, num_hidden_layers=1)


def edit_group(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group.update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def compressed_tensors(preset, **options):
    pytest.importorskip("compressed_tensors", reason="needs compressed-tensors; see .ci/steps/models.sh")
    return library_files.CompressedTensors(preset, **options)


def save_compressed(model, preset, folder):
    """Returns the values that the library decodes."""
    packer = compressed_tensors(preset)
    model.save_pretrained(folder)
    values = quantize_files(folder, packer, None)
    packer.declare(folder)
    return values


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("FP8", "fp8-tensor"),
        ("FP8_DYNAMIC", "fp8-channel"),
        ("FP8_BLOCK", "fp8-block"),
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4"),
        ("MXFP4A16", "mxfp4"),
    ],
)
def test_compressed_tensors(model, preset, format, tmp_path):
    values = save_compressed(model, preset, tmp_path)
    layer, description = FusedMoE.from_pretrained(tmp_path), checkpoint.describe(tmp_path)
    assert_holds(layer, values, EXPERT, rtol=2**-7 if "fp4" in format else 1e-6)  # it decodes FP4 in bf16
    assert description.format == format
    assert [w.spec() for w in description.empty_weights()] == [layer.w13.spec(), layer.w2.spec()]


@pytest.mark.parametrize(
    ("preset", "options", "format", "precision"),
    [
        ("W4A16", {"group_size": 32}, "int4-g32", "16bit"),
        ("W4A16", {"actorder": "weight"}, "int4-g128", "16bit"),
        ("W4A16_ASYM", {}, "int4-g128", "16bit"),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4-channel", "16bit"),
        ("W4A16_ASYM", {"strategy": "tensor", "group_size": None}, "int4-tensor", "16bit"),
        ("W4AFP8", {}, "int4-g128", "fp8"),  # a byte for each value
        ("W4AFP8", {"format": "pack-quantized"}, "int4-g128", "fp8"),
        ("W4A8", {}, "int4-g128", "16bit"),  # meant for int8 activations, which fp8 would round more than
        ("W8A16", {}, "int8-g128", "16bit"),
        ("W8A8", {}, "int8-channel", "int8"),
        ("W8A8", {"strategy": "tensor"}, "int8-tensor", "int8"),
        ("MXFP8", {}, "mxfp8", "fp8"),
        ("MXFP4XFP8", {}, "mxfp4", "fp8"),
    ],
)
def test_granites_experts_by_compressed_tensors(preset, options, format, precision, tmp_path):
    values = library_files.write_granite(tmp_path, compressed_tensors(preset, **options))
    layer, description = FusedMoE.from_pretrained(tmp_path), checkpoint.describe(tmp_path)
    assert_holds(layer, values, library_files.EXPERT)
    assert (description.format, layer.activation_precision) == (format, precision)
    assert [w.spec() for w in description.empty_weights()] == [layer.w13.spec(), layer.w2.spec()]


@pytest.mark.filterwarnings("ignore:.*was not calibrated")  # mxfp8 needs no calibration
def test_granites_experts_in_mxfp8_by_modelopt(tmp_path):
    pytest.importorskip("modelopt", reason="needs nvidia-modelopt; see .ci/steps/models.sh")
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    library_files.export_granite_in_mxfp8(tmp_path)
    tensors, layer = load_file(tmp_path / "model.safetensors"), FusedMoE.from_pretrained(tmp_path)
    values = {
        name: MXFP8QTensor(data.shape, torch.float32, data).dequantize(scale=tensors[f"{name}_scale"])
        for name, data in tensors.items()
        if ".experts." in name and name.endswith(".weight")
    }
    assert (layer.w2.format, layer.activation_precision) == ("mxfp8", "fp8")
    assert_holds(layer, values, library_files.EXPERT)
    assert oracle.error(layer.w13.dequantize(), library_files.granite_block(12, 2)[1].double()) < 0.03


@pytest.mark.parametrize("precision", [None, "16bit"])
def test_fp8_meant_for_weights_alone_keeps_16_bit_activations(model, precision, tmp_path):
    save_compressed(model, "FP8_DYNAMIC", tmp_path)
    if precision:
        edit_group(tmp_path, input_activations=None)
    assert FusedMoE.from_pretrained(tmp_path).activation_precision == precision


@pytest.mark.parametrize(
    ("targets", "ignore"),
    [
        (("Linear", "re:.*experts.*"), []),
        (("re:.*experts.*", "Linear"), []),
        (("re:.*self_attn.*", r"re:.*mlp\..*_proj$"), []),
        (("re:.*mlp.*", "re:.*experts.*"), []),
        (("re:model.*", "re:experts"), []),
        (("Linear", "re:.*down_proj"), []),
        (("model.layers.0.mlp.experts.0.up_proj", "re:.*"), []),
        (("Linear", "re:.*attn.*"), ["re:.*mlp.experts"]),
        (("Linear", "re:.*attn.*"), ["re:.*mlp.gate$", "lm_head"]),
        (("re:.*attn.*", "lm_head"), []),
    ],
)
def test_targets_are_matched_as_by_compressed_tensors(model, targets, ignore, tmp_path):
    pytest.importorskip("compressed_tensors", reason="needs compressed-tensors; see .ci/steps/models.sh")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    holder = expert = torch.nn.Module()
    for name in EXPERT.format(0).split("."):
        expert.add_module(name, expert := torch.nn.Module())
    expert.up_proj, expert.down_proj = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    groups = {"FP8_DYNAMIC": [targets[0]], "NVFP4A16": [targets[1]]}
    config = QuantizationConfig(config_groups=groups, ignore=ignore)
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config.model_dump(mode="json"))
    apply_quantization_config(holder, config)
    schemes = (getattr(linear, "quantization_scheme", None) for linear in expert.children())
    wanted = [{4: "nvfp4", 8: "fp8"}[scheme.weights.num_bits] if scheme else "dense" for scheme in schemes]
    assert [weights.format for weights in checkpoint.describe(tmp_path).empty_weights()] == wanted


@pytest.mark.parametrize(("preset", "format"), [("NVFP4A16", "nvfp4"), ("W4A16", "int4"), ("W8A16", "int8")])
def test_convert_packs_again_what_transformers_expanded(model, preset, format, tmp_path):
    values = save_compressed(model, preset, tmp_path)
    edit_group(tmp_path, targets=["re:.*experts.*_proj$"])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert convert(loaded) == 1
    layer = loaded.model.layers[0].mlp.experts.layer
    assert layer.w2.format == format
    assert_holds(layer, values, EXPERT, rtol=2**-7)


@pytest.mark.parametrize(
    ("recipe", "format"), [("FP8_DEFAULT_CFG", "fp8-tensor"), ("NVFP4_DEFAULT_CFG", "nvfp4")]
)
def test_modelopt_export(model, recipe, format, tmp_path):
    pytest.importorskip("modelopt", reason="needs nvidia-modelopt; see .ci/steps/models.sh")
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model.config.architectures = [type(model).__name__]
    original = model.model.layers[0].mlp.experts.gate_up_proj.detach().clone()
    quantization.quantize(
        model.bfloat16(), getattr(quantization, recipe), lambda m: m(torch.arange(64)[None])
    )
    export_hf_checkpoint(model, export_dir=tmp_path)
    tensors, values = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name and name.endswith(".weight")]:
        data, scale = tensors[name], tensors[f"{name}_scale"]
        if format == "fp8-tensor":
            values[name] = data.float() * scale
        else:
            packed = NVFP4QTensor((len(data), 2 * data.shape[1]), torch.float32, data)
            values[name] = packed.dequantize(
                scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16}
            )
    layer = FusedMoE.from_pretrained(tmp_path)
    assert checkpoint.describe(tmp_path).format == format
    assert_holds(layer, values, EXPERT)
    assert oracle.error(layer.w13.dequantize(), original) < (0.11 if format == "nvfp4" else 0.03)
