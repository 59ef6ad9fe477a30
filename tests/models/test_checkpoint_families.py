"""Models written by Transformers load in each way that their files may be arranged."""

import json
import subprocess
import sys

import oracle
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny_families import (
    assert_matches,
    block_output,
    config_of,
    edit_json,
    edit_tensors,
    rename_tensors,
    seeded,
    tiny_model,
)

from moe_kernels import FusedMoE

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
X = oracle.randn(2, 9, 64)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert_matches(tmp_path, model.model.layers[1])


@pytest.mark.parametrize("transposed", [True, False], ids=["as published", "as in memory"])
@pytest.mark.parametrize("width", [32, 48, 64], ids=["square w13", "oblong", "square w2"])
def test_the_shapes_of_qwen3_vl_say_if_it_is_transposed(width, transposed, tmp_path):
    text = config_of("qwen3_vl_moe_text", moe_intermediate_size=width).to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 8}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    model = seeded(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=False)
    if transposed:
        edit_tensors(tmp_path, lambda ts: ts.update({n: t.mT for n, t in ts.items() if ".experts." in n}))
    assert_matches(tmp_path, model.model.language_model.layers[1])


@pytest.mark.parametrize("family", ["granitemoe", "granitemoeshared", "llama4_text", "gpt_oss", "mixtral"])
def test_any_family_may_have_tensors_for_each_expert(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, save_original_format=False)

    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            (root, _, projection), whole = name.rpartition("."), tensors.pop(name)
            suffix = "bias" if projection.endswith("bias") else "weight"
            for expert, part in enumerate(whole):
                part = part.T if family in ("llama4_text", "gpt_oss") and suffix == "weight" else part
                halves = (part[::2], part[1::2]) if family == "gpt_oss" else part.chunk(2)
                parts = {"down": part} if "down" in projection else {"gate": halves[0], "up": halves[1]}
                tensors.update({f"{root}.{expert}.{p}_proj.{suffix}": t for p, t in parts.items()})

    edit_tensors(tmp_path, split)
    assert_matches(tmp_path, model.model.layers[1])
    if family.startswith("granite"):
        rename_tensors(tmp_path, r"router\.weight", "router.layer.weight")
        assert_matches(tmp_path, model.model.layers[1])


@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("qwen3_5_moe", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}),
        (
            "llama4",
            {
                "num_hidden_layers": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_attention_heads": 2,
                "projector_input_dim": 8,
                "projector_output_dim": 8,
                "vision_output_dim": 8,
            },
        ),
    ],
)
def test_a_multimodal_model_gives_its_text_layers(family, vision, tmp_path):
    text = config_of(f"{family}_text").to_dict()
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = seeded(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    decoder_layer = next(module for name, module in model.named_modules() if name.endswith("layers.1"))
    assert oracle.error(FusedMoE.from_pretrained(tmp_path, layer=1)(X), block_output(decoder_layer, X)) < 1e-5


def test_only_the_layers_own_shards_are_needed(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    shard_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shard_of.items() if ".1.block_sparse_moe." in name}
    others = set(shard_of.values()) - needed
    assert len(needed) > 1 and others
    for shard in others:
        (tmp_path / shard).unlink()
    layer = FusedMoE.from_pretrained(tmp_path, layer=1)
    assert oracle.error(layer(X), block_output(model.model.layers[1], X)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_dtype_leaves_a_float32_router_and_score_bias(dtype, tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    layer, x = FusedMoE.from_pretrained(tmp_path, dtype=dtype), X.to(dtype)
    assert layer.w13.data.dtype == layer.shared_expert.w2.data.dtype == layer(x).dtype == dtype
    assert torch.equal(layer.routing.bias, model.model.layers[1].mlp.gate.e_score_correction_bias)
    assert oracle.error(layer(x), block_output(model.model.layers[1], x.float())) < 0.01


_PEAK = """
import sys, torch
from moe_kernels import FusedMoE

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024

FusedMoE.from_pretrained(sys.argv[1])  # pages in the code
before = peak()
layer = FusedMoE.from_pretrained(sys.argv[2])
print((peak() - before) / (layer.w13.nbytes + layer.w2.nbytes))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_little_more_than_the_layer(tmp_path):
    """With Mixtral's 8 experts, where one expert too many weighs most."""
    tiny_model("mixtral").save_pretrained(tmp_path / "small")
    config_of("mixtral", hidden_size=2048, intermediate_size=2048).save_pretrained(tmp_path)
    block = "model.layers.0.block_sparse_moe"
    names = [f"{block}.experts.{expert}.w{number}.weight" for expert in range(8) for number in (1, 2, 3)]
    tensors = {name: torch.ones(2048, 2048, dtype=torch.bfloat16) for name in names}
    save_file(tensors | {f"{block}.gate.weight": torch.ones(8, 2048)}, tmp_path / "model.safetensors")
    ratio = float(subprocess.check_output([sys.executable, "-c", _PEAK, tmp_path / "small", tmp_path]))
    print(f"peak memory: {ratio:.2f} of the layer")
    assert 0.9 < ratio < 1.2
