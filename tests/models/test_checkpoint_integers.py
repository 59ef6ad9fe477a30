"""int4, int8 and mxfp8 checkpoints, packed here from each convention's definition.

`test_checkpoint_packers.py` and `serving/test_vllm_packers.py` read files from the libraries' own code.
"""

import json
import shutil

import oracle
import pytest
import torch
from tiny_families import assert_holds, edit_json, edit_tensors, fp8_blocks, quantize_files, tiny_model

from moe_kernels import FusedMoE
from moe_kernels.checkpoint import CheckpointError, describe
from moe_kernels.checkpoint.pretrained import Checkpoint
from moe_kernels.spec.partition import Part

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
EXPERT, SHARED = "model.layers.1.mlp.experts.{}", "model.layers.1.mlp.shared_experts"
DOWN = f"{EXPERT.format(3)}.down_proj"
FP8_INPUTS, INT8_INPUTS = ({"type": kind, "num_bits": 8, "dynamic": True} for kind in ("float", "int"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = tiny_model(
        "deepseek_v3", hidden_size=128, moe_intermediate_size=96, n_routed_experts=4, n_group=2
    )
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def draw(matrix, bits, group, symmetric, dtype, least=0):
    """Any unsigned codes, zero points and scales for such a matrix; each column's group; and their values."""
    (n, k), generator = matrix.shape, torch.Generator().manual_seed(int(matrix.abs().float().sum() * 1000))
    g_idx = torch.arange(k) // (k if group == -1 else group)
    codes, grid = torch.randint(1 << bits, (n, k), generator=generator), (n, int(g_idx[-1]) + 1)
    zeros = (
        torch.full(grid, 1 << bits - 1) if symmetric else torch.randint(least, 16, grid, generator=generator)
    )
    scale = ((0.5 + torch.rand(grid, generator=generator)) / (4 << bits)).to(dtype)
    return codes, zeros, scale, g_idx, (codes - zeros[:, g_idx]) * scale.double()[:, g_idx]


def words(fields, bits, order=None):
    """Along the last dimension."""
    fields = fields.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def compressed(bits, group, symmetric=True, inputs=None, *, packed=True, **keys):
    def pack(matrix):
        codes, zeros, scale, _, values = draw(matrix, bits, group, symmetric, torch.bfloat16)
        tensors = {"weight": (codes - (1 << bits - 1)).char(), "weight_zero_point": (zeros - 8).char()}
        if packed:
            tensors = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T}
            tensors["weight_shape"] = torch.tensor(matrix.shape)
        if symmetric:
            del tensors["weight_zero_point"]
        return tensors | {"weight_scale": scale}, values

    weights = {"type": "int", "num_bits": bits, "group_size": group, "symmetric": symmetric} | keys
    groups = {"g": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return pack, {"quant_method": "compressed-tensors", "config_groups": groups}


def gptq(bits, group, sym=True, least=1, **keys):
    def pack(matrix):
        codes, zeros, scale, g_idx, values = draw(matrix, bits, group, sym, torch.half, least)
        # Summed, so that a zero point of 0 borrows from the next, as in GPTQModel.
        qzeros = words(zeros.T - int("gptq_v2" not in keys.values()), bits)
        tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scale.T, "g_idx": g_idx.int()}
        return tensors | {"bias": torch.zeros(len(matrix)).half()}, values

    return pack, {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym} | keys


def awq(group, **keys):
    def pack(matrix):
        codes, zeros, scale, _, values = draw(matrix, 4, group, False, torch.half)
        qweight, qzeros = (words(fields.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for fields in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, values

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"} | keys


def mxfp8(suffix, **declared):
    def pack(matrix):
        data, exponents = (100 * matrix).to(torch.float8_e4m3fn), (120 + 20 * matrix[:, ::32]).byte()
        values = data.double() * 2 ** (exponents.double() - 127).repeat_interleave(32, 1)
        return {"weight": data, suffix: exponents}, values

    return pack, declared


MX_GROUP = {"weights": {"type": "float", "num_bits": 8, "group_size": 32}}
MX_BLOCKS = {"quant_method": "fp8", "weight_block_size": [1, 32]}
GPTQMODEL = {"quantizer": ["gptqmodel:2.2.0"]}
CASES = {
    "W4A16": (compressed(4, 32), "int4-g32", "16bit"),
    "W4A16 ragged": (compressed(4, 64, False), "int4-g64", "16bit"),
    "W4A16 by channel": (compressed(4, -1, False), "int4-channel", "16bit"),
    "W4A16 static order": (compressed(4, 32, actorder="static"), "int4-g32", "16bit"),
    "W4A8": (compressed(4, 32, inputs=FP8_INPUTS), "int4-g32", "fp8"),
    "W4A8 in bytes": (compressed(4, 32, False, FP8_INPUTS, packed=False), "int4-g32", "fp8"),
    "W4A8 for int8 inputs": (compressed(4, 32, inputs=INT8_INPUTS), "int4-g32", "16bit"),
    "W8A16 ragged": (compressed(8, 64), "int8-g64", "16bit"),
    "W8A8": (compressed(8, -1, inputs=INT8_INPUTS, packed=False), "int8-channel", "int8"),
    "W8A8 asymmetric inputs": (
        compressed(8, -1, inputs=INT8_INPUTS | {"symmetric": False}),
        "int8-channel",
        "16bit",
    ),
    "W8A8 grouped inputs": (compressed(8, 32, inputs=INT8_INPUTS | {"group_size": 32}), "int8-g32", "16bit"),
    "gptq": (gptq(4, 32), "int4-g32", "16bit"),
    "gptq asymmetric": (gptq(4, 128, False), "int4-g128", "16bit"),
    "gptq with zero points of 0": (gptq(4, 32, False, 0, meta=GPTQMODEL), "int4-g32", "16bit"),
    "gptq v2": (gptq(4, 64, False, 0, checkpoint_format="gptq_v2"), "int4-g64", "16bit"),
    "gptq by channel": (gptq(4, -1, desc_act=True), "int4-channel", "16bit"),
    "gptq static groups": (gptq(4, 32, desc_act=True, static_groups=True), "int4-g32", "16bit"),
    "gptq int8": (gptq(8, 32), "int8-g32", "16bit"),
    "awq": (awq(32), "int4-g32", "16bit"),
    "mxfp8": (mxfp8("weight_scale_inv", quant_method="mxfp8"), "mxfp8", "fp8"),
    "mxfp8 as fp8": (mxfp8("weight_scale_inv", **MX_BLOCKS), "mxfp8", "fp8"),
    "mxfp8 by ModelOpt": (mxfp8("weight_scale", quant_algo="MXFP8"), "mxfp8", "fp8"),
    "mxfp8 for weights": (
        mxfp8("weight_scale", quant_method="compressed-tensors", config_groups={"g": MX_GROUP}),
        "mxfp8",
        None,
    ),
}


def load_and_check(folder, values):
    layer, model = FusedMoE.from_pretrained(folder), describe(folder)
    for part, prefix in ((layer, EXPERT), (layer.shared_expert, SHARED)):
        assert_holds(part, values, prefix)
        assert [w.spec() for w in model.empty_weights(shared=prefix == SHARED)] == [
            part.w13.spec(),
            part.w2.spec(),
        ]
    assert layer.activation_precision == model.activation_precision
    return layer


@pytest.mark.parametrize(("case", "format", "precision"), CASES.values(), ids=CASES)
def test_each_convention_loads_saves_and_splits(folder, case, format, precision):
    layer = load_and_check(folder, values := quantize_files(folder, *case))
    assert (describe(folder).format, layer.activation_precision) == (format, precision)

    layer.save(folder / "layer")
    again, x = FusedMoE.load(folder / "layer"), oracle.randn(5, 128, dtype=torch.bfloat16)
    assert_holds(again, values, EXPERT)
    assert again.activation_precision == precision and torch.equal(again(x), layer(x))

    parts = [Checkpoint(folder).layer(1, Part("intermediate", rank, 2), "cpu", None) for rank in range(2)]
    assert torch.equal(torch.cat([part.w2.dequantize() for part in parts], 2), layer.w2.dequantize())
    gates = torch.cat([part.w13.dequantize().chunk(2, 1)[0] for part in parts], 1)
    assert torch.equal(gates, layer.w13.dequantize()[:, :96])


def test_w4afp8_has_fp8_beside_its_routed_experts(folder):
    def pack(matrix):
        codes, _, scale, _, values = draw(matrix, 4, 128, True, torch.float32)
        pairs = (codes[:, 0::2] - 8) % 16 + 16 * (codes[:, 1::2] - 8)
        return {"weight": pairs.char(), "weight_scale_inv": scale, "input_scale": torch.ones(1)}, values

    values = quantize_files(folder, pack, None, r"\.experts")
    values |= quantize_files(folder, fp8_blocks, {"quant_method": "w4afp8"}, "shared")
    edit_tensors(
        folder, lambda ts: ts.update({f"{EXPERT.format(3)}.w2.input_scale": ts.pop(f"{DOWN}.input_scale")})
    )
    layer = load_and_check(folder, values)
    assert (layer.w2.format, layer.activation_precision, layer.shared_expert.w2.format) == (
        "int4",
        "fp8",
        "fp8",
    )


def test_blocks_of_1x32_under_float_scales_stay_fp8(folder):
    def pack(matrix):
        data, scale = (100 * matrix).to(torch.float8_e4m3fn), matrix[:, ::32].float()
        return {"weight": data, "weight_scale_inv": scale}, data.double() * scale.repeat_interleave(32, 1)

    values, layer = quantize_files(folder, pack, MX_BLOCKS), FusedMoE.from_pretrained(folder)
    assert_holds(layer, values, EXPERT)
    assert (layer.w2.format, layer.w2.block) == ("fp8", (1, 32))


def plain(matrix):
    return {"weight": matrix}, matrix


def test_gptqs_overrides_and_exclusions(folder):
    dynamic = {"-:.*shared_experts": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": -1}, "-:.*down": {}}
    values = quantize_files(folder, plain, None, "shared")
    values |= quantize_files(folder, gptq(8, -1)[0], None, r"\.experts.*down")
    values |= quantize_files(folder, *gptq(4, 32, dynamic=dynamic), r"\.experts")
    layer = load_and_check(folder, values)
    assert [w.format for w in (layer.w13, layer.w2, layer.shared_expert.w2)] == ["int4", "int8", "dense"]


LISTED = [["self_attn.q_proj"], ["mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"]]


@pytest.mark.parametrize(
    "case",
    [gptq(4, 32, modules_in_block_to_quantize=LISTED), awq(32, modules_to_not_convert=["mlp.experts"])],
)
def test_routed_experts_may_be_left_unquantised(folder, case):
    values = quantize_files(folder, plain, None) | quantize_files(folder, *case, "shared")
    layer = load_and_check(folder, values)
    assert (layer.w2.format, layer.shared_expert.w2.format) == ("dense", "int4")


@pytest.mark.parametrize("expert", [0, 3])
def test_one_unquantised_expert_expands_its_projection(folder, expert):
    values = quantize_files(folder, plain, None)
    values |= quantize_files(folder, *awq(32), rf"^(?!.*\.{expert}\.down)")
    with pytest.warns(UserWarning, match=rf"{expert}\.down_proj.weight: is not quantised"):
        layer = FusedMoE.from_pretrained(folder)
    assert (layer.w13.format, layer.w2.format) == ("int4", "dense")
    assert_holds(
        layer, {name: v.float().bfloat16() if "down" in name else v for name, v in values.items()}, EXPERT
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_stacks_of_integers_load_unless_the_family_transposes_them(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=False)
    (pack, declared), values = compressed(4, 32, False), {}

    def edit(tensors):
        for name in [name for name in tensors if "layers.1." in name and ".experts." in name]:
            packed, decoded = zip(*map(pack, stack := tensors.pop(name)), strict=True)
            tensors |= {
                f"{name}_{suffix}": torch.stack([each[suffix] for each in packed]) for suffix in packed[0]
            }
            tensors[f"{name}_weight_shape"] = torch.tensor(stack.shape)
            values[name.rpartition(".")[2]] = torch.stack(decoded).float()

    edit_tensors(tmp_path, edit)
    edit_json(tmp_path / "config.json", quantization_config=declared)
    if family == "llama4_text":
        with pytest.raises(CheckpointError, match="transposed stacks are not supported"):
            FusedMoE.from_pretrained(tmp_path, layer=1)
    else:
        layer = FusedMoE.from_pretrained(tmp_path, layer=1)
        assert torch.equal(layer.w13.dequantize(), values["gate_up_proj"])
        assert torch.equal(layer.w2.dequantize(), values["down_proj"])


V2 = {"bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq_v2"}


@pytest.mark.parametrize(
    ("pack", "declared", "name", "beside"),
    [
        (gptq(4, 32, False, format="gptq_v2")[0], None, "quantize_config.json", V2),
        (gptq(4, 32, False, format="gptq_v2")[0], gptq(4, 32, False)[1], "quantize_config.json", V2),
        (awq(32)[0], None, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
        (plain, None, "quant_config.json", {"of": "another tool"}),
    ],
)
def test_the_quantisers_own_file(folder, pack, declared, name, beside):
    (folder / name).write_text(json.dumps(beside))
    load_and_check(folder, quantize_files(folder, pack, declared))


def test_two_files_that_disagree_on_the_version_are_refused(folder):
    quantize_files(folder, *gptq(4, 32, False, checkpoint_format="gptq"))
    (folder / "quantize_config.json").write_text(json.dumps(V2))
    with pytest.raises(CheckpointError, match=r"the format is gptq, but quantize_config\.json disagrees"):
        describe(folder)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (gptq(3, 32), "3-bit integers are not supported"),
        (gptq(8, 32, False), "asymmetric int8 weights are not supported"),
        (gptq(4, 0), "group_size 0 is not supported"),
        (gptq(4, 32, checkpoint_format="marlin"), "GPTQ's format marlin is not supported"),
        (gptq(4, 32, is_marlin_format=True), "is_marlin_format True is not supported"),
        (gptq(4, 32, pack_dtype="int16"), "pack_dtype 'int16' is not supported"),
        (gptq(4, 32, rotation="hadamard"), "rotation 'hadamard' is not supported"),
        (gptq(4, 32, dynamic={"+:.*experts": {"bits": 2}}), "2-bit integers are not supported"),
        (gptq(4, 32, dynamic={"-:(": {}}), "is no regular expression"),
        (awq(32, version="gemv"), "AWQ's version gemv is not supported"),
        (awq(32, backend="llm-awq"), "AWQ's version llm-awq is not supported"),
        (awq(32, bits=8), "8-bit AWQ is not supported"),
        (compressed(8, 32, False), "asymmetric int8 weights are not supported"),
        (compressed(8, None, strategy="block"), r"not supported \(int8 by block\)"),
    ],
)
def test_a_configuration_is_refused_by_name(folder, case, message):
    edit_json(folder / "config.json", quantization_config=case[1])
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        describe(folder)


def put(suffix, tensor):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": tensor})


def drop(suffix):
    return lambda tensors: tensors.pop(f"{DOWN}.{suffix}")


SHUFFLED = (torch.arange(96) % 3).int()


@pytest.mark.parametrize(
    ("case", "changes", "edit", "message"),
    [
        (gptq(4, 32, desc_act=True), {}, put("g_idx", SHUFFLED), "g_idx: activation-ordered groups"),
        (gptq(4, 32), {}, put("g_idx", SHUFFLED), "g_idx: activation-ordered groups"),
        (gptq(4, 32, desc_act=True), {}, drop("g_idx"), "activation-ordered, but its g_idx is missing"),
        (compressed(4, 32), {}, put("weight_g_idx", SHUFFLED), "g_idx: activation-ordered groups"),
        (compressed(4, 32, actorder="group"), {}, None, "activation-ordered, but its g_idx is missing"),
        (gptq(4, 32, False, 0), {}, None, "qzeros: a GPTQ v1 zero point is stored as 15"),
        (gptq(4, 32, False, 0, meta={"quantizer": "gptqmodel:8.0.0"}), {}, None, "stored as 15"),
        (gptq(4, 32, False), {"sym": True}, None, "declared symmetric, but these zero points are not all 8"),
        (gptq(4, 32), {"checkpoint_format": "gptq_v2"}, None, "zero points are not all 8"),
        (gptq(4, 32), {"group_size": 64}, None, r"expected shape \[2, 24\] .* int4-g64, got \[4, 24\]"),
        (gptq(4, 32), {"bits": 8}, None, "qweight: expected shape"),
        (gptq(4, 32), {"quant_method": "awq"}, None, "qweight: expected shape"),
        (awq(32), {"quant_method": "fp8"}, None, "holds integers, which the model's configuration does not"),
        (awq(32), {}, drop("qzeros"), "their zero_point is missing"),
        (awq(32), {}, put("qzeros", torch.ones(3, 16)), "float32 is not how awq stores int4-g32"),
        (awq(32), {}, put("scales", torch.ones(3, 128).int()), "expected float scales"),
        (awq(32), {}, put("weight_scale_2", torch.ones(1)), "does not belong with int4-g32"),
        (awq(32), {}, put("pre_quant_scale", torch.ones(96)), "an unknown tensor of an expert"),
        (compressed(4, 32), {}, put("weight_shape", torch.tensor([128, 95])), r"expected \[128, 96\]"),
        (
            compressed(4, 32, packed=False),
            {},
            put("weight", torch.full((128, 96), 8).char()),
            "declared 4 bits",
        ),
        (
            awq(32),
            {},
            lambda ts: ts.update(
                {"model.layers.1.mlp.gate.qweight": ts.pop("model.layers.1.mlp.gate.weight")}
            ),
            "a quantised router",
        ),
    ],
)
def test_tensors_are_never_misread(folder, case, changes, edit, message):
    quantize_files(folder, case[0], case[1] | changes)
    if edit:
        edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: .*{message}"):
        FusedMoE.from_pretrained(folder)


def test_a_scale_that_is_not_finite_is_named(folder):
    quantize_files(folder, *awq(32))
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.scales"].fill_(torch.inf))
    with pytest.warns(UserWarning, match=f"{DOWN}.qweight: its scale is not finite"):
        FusedMoE.from_pretrained(folder)
