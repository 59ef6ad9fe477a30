"""Files written by compressed-tensors and by ModelOpt hold the values that those libraries decode."""

import json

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


def calibrate(linear):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    matrix, arguments = linear.weight.data, linear.quantization_scheme.weights
    rows, columns = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
    groups = matrix.view(rows, len(matrix) // rows, columns, -1)
    overall = None
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.data = generate_gparam(matrix.min(), matrix.max())
    scale, _ = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, global_scale=overall)
    linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).data.fill_(0.25)


def save_compressed(model, preset, folder):
    """Returns the values that the library decodes."""
    pytest.importorskip("compressed_tensors", reason="needs compressed-tensors; see .ci/steps/models.sh")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    compressors = []

    def pack(matrix):
        holder = torch.nn.Sequential(torch.nn.Linear(*matrix.shape[::-1], bias=False))
        holder[0].weight.data = matrix
        apply_quantization_config(holder, QuantizationConfig(config_groups={preset: ["Linear"]}))
        calibrate(holder[0])
        compressors.append(ModelCompressor.from_pretrained_model(holder))
        compressors[-1].compress_model(holder)
        packed = {name: tensor.clone() for name, tensor in holder[0].state_dict().items()}
        compressors[-1].decompress_model(holder)
        return packed, holder[0].weight.data

    model.save_pretrained(folder)
    values = quantize_files(folder, pack, None)
    compressors[0].update_config(folder)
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


def test_convert_packs_again_what_transformers_expanded(model, tmp_path):
    values = save_compressed(model, "NVFP4A16", tmp_path)
    edit_group(tmp_path, targets=["re:.*experts.*_proj$"])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert convert(loaded) == 1
    layer = loaded.model.layers[0].mlp.experts.layer
    assert layer.w2.format == "nvfp4"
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
