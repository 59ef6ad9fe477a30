"""`moe-kernels build`: it foresees what loading a model asks for, and its folder needs no compiler."""

import argparse
import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from problems import H100

from moe_kernels import Activation, ExpertWeights, Routing, measure
from moe_kernels.adapters import forecast
from moe_kernels.adapters.deployment import Deployment
from moe_kernels.checkpoint import describe, inventory
from moe_kernels.checkpoint.families import FAMILIES
from moe_kernels.cli import main, model_options
from moe_kernels.common.checks import MAX_EXPERTS, MAX_TOP_K
from moe_kernels.cutlass import launch, logits, sm90
from moe_kernels.jit import build, export, stamp, toolchain
from moe_kernels.spec.activation import IDENTITY, LAYER_ACTIVATIONS
from moe_kernels.spec.partition import Part, cut_w2, cut_w13
from moe_kernels.spec.problems import LogitsProblem, MatmulProblem, Options, layer_problem
from moe_kernels.spec.weights import repack

SHAPE = ["--shape", "8,128,128", "--top-k", "2"]
QWEN = {
    "model_type": "qwen2_moe",
    "num_hidden_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 256,
    "norm_topk_prob": True,
}


def layer_source(w13, w2, routing=Routing(2), experts=8, routes=True, shared=None):  # noqa: B008
    options = Options(oracle.SILU, False, None, False, "cutlass")
    spec = routing.spec(experts) if routes else None
    problem = layer_problem(torch.bfloat16, repack(w13), repack(w2), routing.top_k, spec, options)
    if shared is not None:
        alone = layer_problem(torch.bfloat16, *shared, 1, None, options)
        problem = dataclasses.replace(problem, shared=alone)
    return launch.LayerPacker(sm90.RULES, problem, H100).source


def emitted(folder, *arguments):
    assert main(["build", *arguments, "--emit-source", "--out", str(folder)]) == 0
    return {path.stem for path in folder.glob("*.cu")}


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_shapes_foresee_every_rank(format, tmp_path):
    named = ["--format", format.replace("dense", "bf16")]
    keys = emitted(
        tmp_path, "--shape", "8,128,1408", "--top-k", "2", "--tp", "2", "--grouped-mm", "8,1408,128", *named
    )
    w13, w2 = oracle.random_experts(format, 8, 128, 1408)
    uneven = [Part("intermediate", rank, 2).channels(1408, w2.format) for rank in range(2)]
    sources = [
        layer_source(cut_w13(w13, channels, gated=True), cut_w2(w2, channels), routes=routes)
        for channels in (*uneven, range(704))
        for routes in (True, False)
    ]
    operands = [w2, ExpertWeights.dense(w2.data.mT.contiguous().mT)] if format == "dense" else [repack(w2)]
    for weights in operands:
        problem = MatmulProblem(weights.device, torch.bfloat16, torch.bfloat16, weights.spec(), IDENTITY)
        sources.append(launch.MatmulPacker(sm90.RULES, problem, H100).source)
    assert {build.key(source, "90a") for source in sources} <= keys


def test_a_configuration_foresees_the_shared_expert_and_a_share_of_the_experts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    keys = emitted(tmp_path / "out", str(tmp_path), "--ep", "2")
    gate = Routing(1, scoring="sigmoid", renormalize=False)
    sources = [
        layer_source(*oracle.random_experts("dense", 4, 128, 64), routes=routes) for routes in (True, False)
    ]
    sources.append(layer_source(*oracle.random_experts("dense", 1, 128, 256), gate, 1))
    matrices = (torch.bfloat16, 8), (torch.float32, 8), (torch.bfloat16, 1)
    sources += [
        logits.source(sm90.RULES.chip, LogitsProblem(None, torch.bfloat16, *each, 128, False))
        for each in matrices
    ]
    assert {build.key(source, "90a") for source in sources} == keys


def test_each_rank_of_adapters_is_built_beside_the_plain_layer(tmp_path):
    plain = emitted(tmp_path / "plain", *SHAPE)
    keys = emitted(tmp_path / "adapted", *SHAPE, "--lora-rank", "8", "--lora-rank", "32")
    options = Options(oracle.SILU, False, None, False, "cutlass")
    problems = (
        dataclasses.replace(
            layer_problem(torch.bfloat16, *oracle.random_experts("dense"), 2, spec, options), lora_rank=rank
        )
        for spec in (Routing(2).spec(8), None)
        for rank in (8, 32)
    )
    assert keys - plain == {
        build.key(launch.LayerPacker(sm90.RULES, each, H100).source, "90a") for each in problems
    }
    assert len(keys) == len(plain) + 4


def test_a_server_gets_its_own_variants_and_no_others(tmp_path):
    config = {
        "model_type": "glm4_moe",
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "hidden_size": 128,
    }
    config |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_group": 1}
    config |= {"topk_group": 1, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights, fused = (oracle.random_experts("dense", experts, 128, 64) for experts in (8, 9))
    routings = [Routing(2, scoring="sigmoid", bias=torch.zeros(8), scale=scale) for scale in (2.5, 1.0)]
    unrouted, everything = (
        layer_source(*weights, routes=False),
        emitted(tmp_path / "all", str(tmp_path), "--tp", "2"),
    )
    in_vllm = []
    for shared in (None, oracle.random_experts("dense", 1, 128, 64)):
        in_vllm += [layer_source(*weights, routing, shared=shared) for routing in routings]
        in_vllm.append(layer_source(*weights, routes=False, shared=shared))
    wanted = {
        "vllm": in_vllm,
        "sglang": [
            unrouted,
            layer_source(*weights, routings[0]),
            layer_source(*fused, Routing(3), 9, routes=False),
        ],
    }
    for server, sources in wanted.items():
        keys = emitted(tmp_path / server, str(tmp_path), "--tp", "2", "--framework", server)
        assert {build.key(source, "90a") for source in sources} == keys < everything


def test_each_layer_and_shared_expert_is_built_in_its_own_format(tmp_path):
    block = "model.layers.{}.mlp.{}"
    algorithms = {
        block.format(0, "experts"): "NVFP4",
        block.format(1, "experts"): "FP8_PER_CHANNEL_PER_TOKEN",
        block.format(3, "experts.gate_up_proj"): "FP8_PER_CHANNEL_PER_TOKEN",
        block.format(3, "experts.down_proj"): "NVFP4",
        block.format(0, "shared_expert"): "FP8_PER_CHANNEL_PER_TOKEN",
        block.format(1, "shared_expert"): "NVFP4",
    }
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    declared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = QWEN | {"num_hidden_layers": 4, "moe_intermediate_size": 128, "quantization_config": declared}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def weights(up, down, experts, width):
        w13, w2 = (
            ExpertWeights.quantize(values, format) if format else ExpertWeights.dense(values.bfloat16())
            for format, values in (
                (up, torch.ones(experts, 2 * width, 128)),
                (down, torch.ones(experts, 128, width)),
            )
        )
        if up == "nvfp4":  # gate and up have a scale each in a checkpoint
            w13 = ExpertWeights.nvfp4(w13.data, w13.scale, torch.ones(experts, 2))
        return w13, w2

    gate, formats = Routing(1, scoring="sigmoid", renormalize=False), ("nvfp4", "fp8-channel", None)
    sources = [layer_source(*weights("fp8-channel", "nvfp4", 8, 128))]
    sources += [layer_source(*weights(format, format, 8, 128)) for format in formats]
    sources += [layer_source(*weights(format, format, 1, 256), gate, 1) for format in formats]
    keys = emitted(tmp_path / "out", str(tmp_path))
    assert [build.key(source, "90a") in keys for source in sources] == [True] * 7


def test_a_family_with_transposed_stacks_is_foreseen_in_both_orders(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(QWEN | {"model_type": "llama4", "intermediate_size": 64})
    )
    with pytest.warns(UserWarning, match="runs as if"):  # of Qwen's keys
        problems = inventory.layer_problems(describe(tmp_path))
    assert {problem.w2.strides[1:] for problem in problems} == {(64, 1), (1, 128)}


def compressed(bits, group, inputs=None):
    weights = {"type": "int", "num_bits": bits, "group_size": group}
    groups = {"g": {"weights": weights, "input_activations": inputs and {"type": inputs}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("declared", "arguments", "format", "precision"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, [], "int4-g64-zp", "16bit"),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, [], "int4-row", "16bit"),  # with bf16 scales
        (compressed(4, 32), ["--dtype", "bf16"], "int4-g32", "16bit"),
        (compressed(4, 128, "float"), [], "int4-g128", "fp8"),
        (compressed(8, 64), [], "int8-g64", "16bit"),
        (compressed(8, -1, "int"), [], "int8-channel", "int8"),
        ({"quant_method": "mxfp8"}, [], "mxfp8", "fp8"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, [], "mxfp4", "fp8"),
        (None, ["--format", "int4-g128", "--activation-precision", "fp8"], "int4-g128", "fp8"),
    ],
)
def test_a_configuration_foresees_groups_zero_points_and_precision(
    declared, arguments, format, precision, tmp_path
):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(QWEN | sizes | {"quantization_config": declared}))
    model_options.add_arguments(parser := argparse.ArgumentParser())
    model = model_options.description(parser.parse_args([str(tmp_path), *arguments]))
    w13, w2 = oracle.random_experts(format, 8, 256, 512)
    ranks = cut_w13(w13, range(256, 512), gated=True), cut_w2(w2, range(256, 512))
    options = Options(oracle.SILU, False, precision, False, "cutlass")
    posed = layer_problem(torch.bfloat16, *ranks, 2, Routing(2).spec(8), options)
    assert dataclasses.replace(posed, device=torch.device("meta")) in inventory.layer_problems(model, tp=2)
    packed = (repack(weights, posed.wants_fp8_layout) for weights in ranks)
    source = launch.LayerPacker(
        sm90.RULES, layer_problem(torch.bfloat16, *packed, 2, posed.routing, options), H100
    ).source
    assert build.key(source, "90a") in emitted(tmp_path / "out", str(tmp_path), "--tp", "2", *arguments)


def planned(folder):
    """The command that `make` would run for each source."""
    plan = subprocess.check_output(["make", "-n", "CUTLASS=."], cwd=folder, text=True).splitlines()
    return {path.stem: line for path in folder.glob("*.cu") for line in plan if path.name in line}


def test_a_second_emit_adds_to_the_makefile(tmp_path):
    first, makefile = emitted(tmp_path, *SHAPE), tmp_path / "Makefile"
    makefile.write_text(f"EXTRA_FLAGS = -DMINE\n{makefile.read_text()}")
    both = emitted(tmp_path, "--grouped-mm", "2,128,128")
    assert first < both == set(planned(tmp_path))
    assert all("-DMINE" in command for command in planned(tmp_path).values())
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
    text = makefile.read_text()
    emitted(tmp_path, *SHAPE)
    assert makefile.read_text() == text and times == {path: path.stat().st_mtime_ns for path in times}


def test_earlier_targets_keep_the_headers_of_their_own_version(tmp_path):
    first = emitted(tmp_path, *SHAPE)
    (header := tmp_path / "csrc/layer/layer.cuh").write_text("// another version's\n")
    emitted(tmp_path, "--grouped-mm", "2,128,128")
    assert header.read_text() == "// another version's\n"
    for key, command in planned(tmp_path).items():
        searched = next(flag[2:] for flag in command.split() if flag.startswith("-I"))
        wanted = header if key in first else build.CSRC / "layer/layer.cuh"
        assert (tmp_path / searched / "layer/layer.cuh").read_text() == wanted.read_text()


@pytest.mark.parametrize("name", ["Makefile", "makefile", "GNUmakefile"])
def test_another_makefile_is_left_alone(name, tmp_path, capsys):
    (tmp_path / name).write_text("all:\n")
    assert main(["build", *SHAPE, "--emit-source", "--out", str(tmp_path)]) == 1
    assert f"{name} was not written by moe-kernels" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "all:\n")]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_the_foreseen_layout_is_the_packed_one(format):
    weights = oracle.random_weights(format, 3, 20, 160)
    assert weights.spec().repacked() == repack(weights).spec()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to build"),
        (SHAPE[:2], "needs --top-k"),
        (["model", *SHAPE], "not both"),
        ([*SHAPE, "--arch", "100"], "capability 10.0; set the MOE_KERNELS_CHIP"),
        (["--shape", "8,128,100", "--top-k", "2"], "multiples of 8"),
        (["--shape", "8,128,128", "--top-k", "9"], "top_k"),
        ([*SHAPE, "--lora-rank", "12"], "multiple of 8"),
        (["--grouped-gemm", "--lora-rank", "8"], "--lora-rank goes with"),
        ([*SHAPE, "--ep", "16"], "at most 8 ranks"),
        ([*SHAPE, "--ep", "3", "--framework", "sglang"], "3 ranks cannot split evenly"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(arguments, message, tmp_path, capsys):
    assert main(["build", *arguments, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_make_turns_emitted_sources_into_a_prebuilt_folder(tmp_path, monkeypatch):
    folder = tmp_path / "géné rées"
    (key,) = emitted(folder, "--grouped-mm", "2,128,128", "--format", "fp8-block")
    subprocess.run(
        ["make", f"NVCC={toolchain.find_nvcc().path}", f"PYTHON={sys.executable}"], cwd=folder, check=True
    )
    monkeypatch.setenv("MOE_KERNELS_PREBUILT", str(folder / "lib"))
    (problem,) = inventory.matmul_problems(2, 128, 128, "fp8-block", torch.bfloat16)
    library = build.library_for(launch.MatmulPacker(sm90.RULES, problem, H100).source)
    assert library == folder / "lib" / f"{key}.so" and stamp.read(library).sources == build.sources_digest()


WITHOUT_NVCC = """
from moe_kernels.jit import toolchain
toolchain._package_folders = lambda name: []  # hides NVIDIA's wheels, and with them CUTLASS
from targets import Target
case = Target("cutlass", "cuda").case()
for tokens in (1, 100):
    case.check(*case.inputs(tokens))
print(case.layer._runner(case.dtype, 2, 8).choice.served._library.path.parent)
"""


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_folder_built_without_a_gpu_runs_without_nvcc(tmp_path):
    folder, unwritable = tmp_path / "noyaux prêts", "/proc/none"
    command = [sys.executable, "-m", "moe_kernels", "build", *SHAPE, "--arch", "90", "--out", folder]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    built = sorted(folder.iterdir())
    bare = dict.fromkeys(["PATH", "CUDA_HOME", "MOE_KERNELS_CACHE", "XDG_CACHE_HOME"], unwritable)
    paths = os.pathsep.join([str(Path(oracle.__file__).parent), *sys.path])
    environment = os.environ | bare | {"MOE_KERNELS_PREBUILT": str(folder), "PYTHONPATH": paths}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_NVCC], env=environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == str(folder), result.stderr
    assert sorted(folder.iterdir()) == built


@pytest.mark.slow
def test_the_command_builds_what_it_can_and_reports_the_rest(tmp_path, monkeypatch, capsys):
    units = [
        export.Unit("sound", "int sound;\n", build.HOST),
        export.Unit("broken", "#error no\n", build.HOST),
    ]
    monkeypatch.setattr("moe_kernels.cli.build._units", lambda _: units)
    assert main(["build", "--out", str(tmp_path)]) == 1
    output = capsys.readouterr()
    assert f"{units[0].key}.so  sound" in output.out and "error: broken: nvcc" in output.err
    (library,) = tmp_path.glob("*.so")
    first = library.stat().st_mtime_ns
    units.pop()
    assert main(["build", "--out", str(tmp_path)]) == 0 and library.stat().st_mtime_ns == first


def test_no_server_keeps_a_model_from_being_built():
    """Whatever the package itself can shard, a server's forecast serves or refuses, and does not raise."""
    draw, built = random.Random(0).choice, 0
    for _ in range(150):
        experts, top_k = draw([(8, 2), (6, 1), (64, MAX_TOP_K), (MAX_EXPERTS, 8)])
        width, activation = draw([96, 160, 256, 1408]), Activation(draw(LAYER_ACTIVATIONS))
        model = inventory.plain_model(experts, draw([128, 160, 384]), width, Routing(top_k), activation)
        model = dataclasses.replace(
            model, model_type=draw(sorted(FAMILIES)), shared_intermediate=draw([0, width])
        )
        model = inventory.in_format(model, draw(measure.FORMATS))
        model = dataclasses.replace(model, _method=draw([None, "fp8", "compressed-tensors"]))
        sizes = {"tp": draw([1, 2, 3, 8]), "ep": draw([1, 1, 4])}
        try:
            inventory.layer_problems(model, **sizes)
        except ValueError:
            continue
        for server in forecast.SERVERS:
            (foreseen,) = forecast.of_description(model, server, Deployment(**sizes))
            assert bool(foreseen.problems) != bool(foreseen.refusal)
            built += bool(foreseen.problems)
    assert built > 40
