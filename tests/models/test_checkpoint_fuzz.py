"""Seeded damage to what we parse: each input loads right, or raises our own error."""

import copy
import json
import os
import random
import re
import warnings

import oracle
import pytest
import safetensors
import torch
from architectures import architectures, model_types, tiny
from safetensors.torch import save
from tiny_families import block_output, edit_json, fp8_blocks, quantize_files, tiny_model

from moe_kernels import FusedMoE, Routing
from moe_kernels.checkpoint import CheckpointError, describe
from moe_kernels.checkpoint.families import REFUSED
from moe_kernels.checkpoint.tensors import TensorFile

pytestmark = pytest.mark.filterwarnings("ignore:.*(config.json|safetensors)")
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))  # more for a longer search
ODD = [None, True, False, 0, 1, 2, 3, -1, 64, 2**31, 2**61, 10**400, 0.5, 1e12, float("nan"), float("inf")]
ODD += [
    "",
    "1",
    "*",
    "re:(",
    "F4",
    "U8",
    "F32",
    "\0",
    "\ud800",
    [],
    [0],
    [0, 0],
    [1, 1],
    [[]],
    [0, 2**61, 2**61],
]
ODD += [{}, {"a": 1}, ["a"], [None]]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def with_a_changed_value(document, rng):
    document = copy.deepcopy(document)
    holder, key = rng.choice(everywhere := list(places(document)))
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1:
            other, other_key = rng.choice(everywhere)
            holder[key] = copy.deepcopy(other[other_key])
        case 2 if type(holder[key]) is int:
            holder[key] += rng.choice([-4, -1, 1, 4])
        case _:
            holder[key] = rng.choice(ODD)
    return document


def with_changed_bytes(content, end, rng):
    at, count = rng.randrange(end), rng.randint(1, 4)
    new = rng.choice([b"", rng.randbytes(count), content[at : at + count] * 2, b"%d" % rng.randrange(10)])
    return content[:at] + new + content[at + count :]


def split(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def joined(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_a_header_is_read_as_the_safetensors_library_reads_it(tmp_path):
    dtypes = {"a": torch.float32, "b": torch.bfloat16, "c": torch.uint8, "d": torch.int32}
    tensors = {name: (9 * oracle.randn(2, 4) + ord(name)).to(dtype) for name, dtype in dtypes.items()}
    whole, rng, path = save(tensors | {"e": torch.ones(0, 2)}), random.Random(0), tmp_path / "f.safetensors"
    (header, data), agreed = split(whole), 0
    for _ in range(5 * ROUNDS):
        by_value = joined(with_a_changed_value(header, rng), data)
        path.write_bytes(content := rng.choice([by_value, with_changed_bytes(whole, len(whole), rng)]))
        try:
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always")
                file = TensorFile(path)
            ours = {name: file[name].read() for name in file.names()}
        except CheckpointError:
            continue
        try:
            wanted = {name: facts["data"] for name, facts in safetensors.deserialize(content)}
            agreed += 1
        except safetensors.SafetensorError:  # it is stricter, so what we gave must be the true values
            ours = {name: tensor for name, tensor in ours.items() if tensor.numel()}
            assert told or len(ours) == len(tensors), content
            wanted = {name: tensors[name].view(torch.uint8).numpy().tobytes() for name in ours}
        assert {n: t.flatten().view(torch.uint8).numpy().tobytes() for n, t in ours.items()} == wanted, (
            content
        )
    assert agreed > ROUNDS // 10


def test_a_saved_layers_header_and_metadata(tmp_path):
    path, rng = tmp_path / "layer.safetensors", random.Random(1)
    weights = oracle.random_experts("fp8-block", 2, 32, 32)
    shared = FusedMoE(*oracle.random_experts("nvfp4", 1, 32, 32), Routing(1), router=torch.nn.Linear(32, 1))
    routing = Routing(1, scoring="sigmoid", bias=torch.ones(2))
    layer = FusedMoE(*weights, routing, router=oracle.randn(2, 32), shared_expert=shared)
    layer.save(path)
    header, data = split(path.read_bytes())
    facts = json.loads(header["__metadata__"]["moe_kernels"])
    for _ in range(ROUNDS):
        metadata = {"__metadata__": {"moe_kernels": json.dumps(with_a_changed_value(facts, rng))}}
        path.write_bytes(joined(rng.choice([header | metadata, with_a_changed_value(header, rng)]), data))
        try:
            loaded = FusedMoE.load(path)
        except CheckpointError:
            continue
        assert torch.equal(loaded.w2.dequantize(), layer.w2.dequantize())


FP8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
GROUP = {"targets": ["re:.*experts"], "weights": FP8, "input_activations": {"num_bits": 8, "dynamic": True}}
ENTRIES = {"model.layers.1.mlp.experts": {"quant_algo": "FP8_PB_WO", "group_size": 128}}
DECLARED = [
    {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["a"], "store_dtype": "fp8"},
    {"quant_method": "compressed-tensors", "config_groups": {"g": GROUP}, "ignore": ["re:a"], "format": "f"},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": ENTRIES, "exclude_modules": ["a*"]},
]


@pytest.mark.parametrize("declared", DECLARED, ids=["fp8", "compressed-tensors", "modelopt"])
def test_no_quantization_config_gives_other_values(declared, tmp_path):
    tiny_model("deepseek_v3", n_routed_experts=2, n_group=1, topk_group=1).save_pretrained(tmp_path)
    values, rng = quantize_files(tmp_path, fp8_blocks, declared), random.Random(2)
    config = json.loads((path := tmp_path / "config.json").read_text())
    wanted = values["model.layers.1.mlp.experts.1.down_proj.weight"].float()
    for _ in range(ROUNDS // 3):
        path.write_text(json.dumps(config | {"quantization_config": with_a_changed_value(declared, rng)}))
        try:
            layer = FusedMoE.from_pretrained(tmp_path)
        except CheckpointError:
            continue
        torch.testing.assert_close(layer.w2.dequantize()[1], wanted, rtol=1e-6, atol=0)


def test_no_gptq_config_gives_other_values(tmp_path):
    """Of symmetric weights: nothing but the configuration tells an asymmetric model's version."""

    def pack(matrix):
        (n, k), generator = matrix.shape, torch.Generator().manual_seed(0)
        codes, scales = (
            torch.randint(16, (k, n), generator=generator),
            torch.rand(k // 32, n, generator=generator),
        )
        qweight = (codes.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
        tensors = {
            "qweight": qweight,
            "qzeros": torch.full((k // 32, n // 8), 0x77777777).int(),
            "scales": scales,
        }
        tensors["g_idx"] = torch.arange(k).int() // 32  # or a group of 36 would fit these shapes too
        return tensors, ((codes - 8) * scales.repeat_interleave(32, 0)).T

    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    declared |= {
        "dynamic": {"-:.*attn": {}, "+:.*down": {"bits": 4}},
        "meta": {"quantizer": ["gptqmodel:1.0"]},
    }
    declared |= {"modules_in_block_to_quantize": [["mlp"]], "pack_dtype": "int32", "format": "gptq"}
    tiny_model("deepseek_v3", n_routed_experts=2, n_group=1, topk_group=1).save_pretrained(tmp_path)
    wanted = quantize_files(tmp_path, pack, declared)["model.layers.1.mlp.experts.1.up_proj.weight"]
    rng, loaded = random.Random(4), 0
    for _ in range(ROUNDS // 3):
        edit_json(tmp_path / "config.json", quantization_config=with_a_changed_value(declared, rng))
        try:
            layer, loaded = FusedMoE.from_pretrained(tmp_path), loaded + 1
        except CheckpointError:
            continue
        assert torch.equal(layer.w13.dequantize()[1, 32:], wanted)
    assert loaded > ROUNDS // 30


# Keys that no tensor's shape can contradict, and the attribute of Transformers' router that holds each.
RECIPE = {
    "num_experts_per_tok": "top_k",
    "norm_topk_prob": "norm_topk_prob",
    "routed_scaling_factor": "routed_scaling_factor",
    "n_group": "num_group",
    "topk_group": "topk_group",
}


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
def test_a_configuration_gives_the_block_that_it_describes(family, tmp_path):
    model, rng, x = tiny_model(family), random.Random(3), oracle.randn(1, 5, 64)
    model.save_pretrained(tmp_path)
    whole, router = (path := tmp_path / "config.json").read_bytes(), model.model.layers[1].mlp.gate
    defaults, loaded = type(model.config)(), 0
    for _ in range(ROUNDS):
        by_value = json.dumps(with_a_changed_value(json.loads(whole), rng)).encode()
        path.write_bytes(rng.choice([by_value, by_value, with_changed_bytes(whole, len(whole), rng)]))
        try:
            describe(tmp_path)
            layer = FusedMoE.from_pretrained(tmp_path, layer=1)
        except CheckpointError:
            continue
        config, loaded = json.loads(path.read_bytes()), loaded + 1
        for key, attribute in RECIPE.items():
            if hasattr(router, attribute):
                setattr(router, attribute, config.get(key, getattr(defaults, key)))
        assert oracle.error(layer(x), block_output(model.model.layers[1], x)) < 1e-5, config
    assert loaded > ROUNDS // 10


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [a for a in architectures() if not REFUSED.keys() & model_types(a)])
def test_no_familys_configuration_gives_other_weights_or_another_error(architecture, tmp_path):
    model, rng = tiny(architecture, unusual=True), random.Random(architecture)
    model.save(tmp_path, published=True)
    wanted = FusedMoE.from_pretrained(tmp_path, layer=model.layers[-1]).w2.data
    whole = model.model.config.get_text_config().to_dict()
    keys = [
        key for key in whole if re.search("expert|moe|rout|top|glu|cap|group|act|eps|mlp|layer|size", key)
    ]
    for _ in range(ROUNDS // 10):
        rest = {key: value for key, value in whole.items() if key not in keys}
        damaged = with_a_changed_value({key: whole[key] for key in keys}, rng)
        (tmp_path / "config.json").write_text(json.dumps(rest | damaged))
        try:
            layer = FusedMoE.from_pretrained(tmp_path, layer=model.layers[-1])
        except CheckpointError:
            continue
        assert torch.equal(layer.w2.data, wanted), damaged
