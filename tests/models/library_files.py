"""Checkpoints from the quantisers' own code, and the real Granite model's experts in them.

`python THIS_FILE KIND FOLDER` writes all of its layers, for `bench/perplexity.py --checkpoints`.
A packer takes a matrix, and gives its tensors by suffix and the values that its library decodes from them.
"""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

MODEL, LAYERS, EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct", 24, 32
BLOCK = "model.layers.{}.block_sparse_moe"
EXPERT = f"{BLOCK.format(0)}.experts.{{}}"


class CompressedTensors:
    """In a preset scheme, with `changes` to its weights' arguments."""

    def __init__(self, preset, format=None, **changes):
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

        self._scheme, self._format = preset_name_to_scheme(preset, ["Linear"]), format
        self._scheme.weights = QuantizationArgs(**self._scheme.weights.model_dump() | changes)

    def __call__(self, matrix):
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        holder = torch.nn.Sequential(torch.nn.Linear(*matrix.shape[::-1], bias=False, device="meta"))
        holder[0].weight = torch.nn.Parameter(matrix)
        apply_quantization_config(holder, QuantizationConfig(config_groups={"group_0": self._scheme}))
        self._calibrate(holder[0])
        self._compressor = ModelCompressor.from_pretrained_model(holder, quantization_format=self._format)
        self._compressor.compress_model(holder)
        packed = {name: tensor.clone() for name, tensor in holder[0].state_dict().items()}
        if holder[0].weight_scale.dtype == torch.bfloat16:  # so that it decodes without rounding
            holder[0].weight_scale.data = holder[0].weight_scale.data.float()
        self._compressor.decompress_model(holder)
        return packed, holder[0].weight.data

    def _calibrate(self, linear):
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        matrix, arguments = linear.weight.data, linear.quantization_scheme.weights
        rows, columns = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
        groups = matrix.view(rows, len(matrix) // rows, columns, -1)
        overall = None
        if hasattr(linear, "weight_global_scale"):
            overall = linear.weight_global_scale.data = generate_gparam(matrix.min(), matrix.max())
        found = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, global_scale=overall)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(linear, name):
                getattr(linear, name).data.copy_(value.view_as(linear.weight_scale))
        for name in ("input_scale", "input_global_scale"):
            if hasattr(linear, name):
                getattr(linear, name).data.fill_(0.25)

    def declare(self, folder):
        self._compressor.update_config(folder)


class Vllm:
    """GPTQ or AWQ, by vLLM's rounding to nearest and its packing functions."""

    def __init__(self, method, bits=4, group=128, *, symmetric, version=1):
        self._declared = {"quant_method": method, "bits": bits, "group_size": group}
        if method == "awq":
            self._declared |= {"zero_point": not symmetric, "version": "gemm"}
        else:
            format = "gptq_v2" if version == 2 else "gptq"
            self._declared |= {"sym": symmetric, "desc_act": False, "checkpoint_format": format}
        self._bits, self._group, self._symmetric, self._less = bits, group, symmetric, int(version == 1)

    def __call__(self, matrix):
        from vllm.model_executor.layers.quantization.utils import quant_utils
        from vllm.scalar_type import ScalarType

        (n, k), bits, middle = matrix.shape, self._bits, 1 << self._bits - 1
        kind = ScalarType.uint(bits, middle * self._symmetric)
        values, codes, scales, zeros = quant_utils.quantize_weights(
            matrix.T.half(), kind, self._group, zero_points=not self._symmetric
        )
        zeros = torch.full(scales.shape, middle) if zeros is None else zeros
        if self._declared["quant_method"] == "awq":
            tensors = {"qzeros": quant_utils.awq_pack(zeros, bits, *zeros.shape)}
            tensors["qweight"] = quant_utils.awq_pack(codes, bits, k, n)
        else:
            tensors = {"qzeros": quant_utils.pack_cols(zeros - self._less, bits, *zeros.shape)}
            tensors["qweight"] = quant_utils.gptq_pack(codes, bits, k, n)
            tensors["g_idx"] = torch.arange(k, dtype=torch.int32) // (k // len(scales))
        return tensors | {"scales": scales}, values.T

    def declare(self, folder):
        config = json.loads((path := folder / "config.json").read_text())
        path.write_text(json.dumps(config | {"quantization_config": self._declared}))


def _config(layers, experts):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    sizes = {"num_hidden_layers": len(layers), "num_local_experts": experts}
    return config | sizes | {"num_experts_per_tok": min(experts, config["num_experts_per_tok"])}


def granite_block(layer, experts):
    """Its router, gate and up, and down, of the first `experts`."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = "router.layer", "input_linear", "output_linear"
        return [file.get_slice(f"{BLOCK.format(layer)}.{name}.weight")[:experts] for name in names]


def write_granite(folder, packer, layers=(12,), experts=2):
    """Those MoE blocks alone, numbered from 0. Returns the last one's values, by the name of the weight."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, layer in enumerate(layers):
        (router, gate_up, down), block = granite_block(layer, experts), BLOCK.format(number)
        tensors, values = {f"{block}.router.layer.weight": router}, {}
        for projection, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            for expert, matrix in enumerate(stack):
                name = f"{block}.experts.{expert}.{projection}_proj"
                packed, values[f"{name}.weight"] = packer(matrix.clone())
                tensors |= {f"{name}.{suffix}": tensor.contiguous() for suffix, tensor in packed.items()}
        save_file(tensors, folder / f"layer{number}.safetensors")
    (folder / "config.json").write_text(json.dumps(_config(layers, experts)))
    packer.declare(folder)
    return values


def export_granite_in_mxfp8(folder, layers=(12,), experts=2):
    """By ModelOpt's exporter, which takes a whole model: all but its MoE blocks is small and random."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**_config(layers, experts) | {"vocab_size": 64})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.01)
    for decoder, layer in zip(model.model.layers, layers, strict=True):
        block = decoder.block_sparse_moe
        stacks = block.router.weight, block.experts.gate_up_proj, block.experts.down_proj
        for stack, real in zip(stacks, granite_block(layer, experts), strict=True):
            stack.data.copy_(real)
    quantization.quantize(model, quantization.MXFP8_DEFAULT_CFG)
    export_hf_checkpoint(model, export_dir=folder)


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    if kind == "modelopt":
        export_granite_in_mxfp8(folder, range(LAYERS), EXPERTS)
    else:
        packer = Vllm(kind, symmetric=kind == "gptq") if kind in ("gptq", "awq") else CompressedTensors(kind)
        write_granite(folder, packer, range(LAYERS), EXPERTS)
