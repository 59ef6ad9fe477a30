"""`moe-kernels check`: what it says from a configuration is what loading then does."""

import json
import re

import pytest

from moe_kernels.cli import main

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 5,
    "mlp_only_layers": [2],
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_size": 256,
    "moe_intermediate_size": 1408,
}


@pytest.fixture
def check(tmp_path, capsys):
    """(exit status, output)"""

    def run(*arguments, **changes):
        (tmp_path / "config.json").write_text(json.dumps(QWEN | changes))
        status = main(["check", str(tmp_path), *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


def test_layers_formats_and_each_ranks_shape(check):
    declared = FP8 | {"modules_to_not_convert": ["model.layers.3.mlp"]}
    status, report = check("--json", "--tp", "2", "--ep", "4", "--chip", "H200", quantization_config=declared)
    assert (status, report["served"], report["total"], report["chip"]) == (0, 4, 4, "sm_90")
    fp8, dense = report["groups"]
    assert fp8 == {
        "layers": [0, 1, 4],
        "format": "fp8-block",
        "backend": "cutlass",
        "activation_precision": "fp8",
        "shapes": [{"experts": 2, "top_k": 2, "hidden": 256, "intermediate": n} for n in (768, 640)],
        "declined": {},
        "refusal": None,
        "notes": [],
        "router": "cutlass",
        "shared_expert": None,
    }
    assert (dense["layers"], dense["format"], dense["activation_precision"]) == ([3], "dense", "16bit")


@pytest.mark.parametrize(
    ("arguments", "changes", "said"),
    [
        (
            ["--chip", "sm_87"],
            {},
            "on triton.*cutlass declines: it has no kernels for compute capability 8.7",
        ),
        (["--chip", "b200"], {}, "on triton.*cutlass declines: on Blackwell it serves only nvfp4"),
        (["--chip", "sm_75"], {}, "on torch.*triton declines: the GPU is sm_75"),
        ([], {"dtype": "float32"}, "on triton.*bf16 or fp16 activations"),
        ([], {"moe_intermediate_size": 100}, "on triton.*multiples of 8"),
    ],
)
def test_a_slower_back_end_comes_with_the_reason(check, arguments, changes, said):
    status, text = check(*arguments, **changes)
    assert status == 3 and re.search(f"serves 4 of 4.*layers 0-1, 3-4: dense {said}", text, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "changes", "said"),
    [
        ([], {}, "router on cutlass\n    shared expert fused"),
        (["--chip", "a100"], {}, "router on cutlass\n    shared expert fused"),
        (["--chip", "sm_87"], {}, "router on torch\n    shared expert apart: the triton kernels"),
        ([], {"shared_expert_intermediate_size": 100}, "shared expert apart: .*multiples of 8"),
    ],
)
def test_the_router_and_the_shared_expert(check, arguments, changes, said):
    shared = {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 256}
    assert re.search(said, check(*arguments, **shared | changes)[1])


@pytest.mark.parametrize(
    ("chip", "backend", "precision"),
    [
        ("80", "auto", "16bit"),
        ("a100", "triton", "16bit"),
        ("SM_87", "auto", "16bit"),
        ("89", "triton", "fp8"),
    ],
)
def test_activations_are_fp8_only_where_the_chip_has_that(check, chip, backend, precision, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_BACKEND", backend)
    assert f"activations down to {precision}" in check("--chip", chip, quantization_config=FP8)[1]


def test_a_layer_that_cannot_be_read_is_not_served(check):
    layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": a} for n, a in enumerate(["NVFP4", "W3A3"])}
    with pytest.warns(UserWarning, match="W3A3"):
        status, text = check(
            quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        )
    assert status == 4 and "serves 3 of 4" in text and "layer 0: nvfp4 on cutlass" in text
    assert re.search("layer 1: not served: .*W3A3", text)


def test_a_named_back_end_is_the_only_one_asked(check, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "cutlass")
    status, text = check("--chip", "sm_87")
    assert status == 4 and "not served: the cutlass back end cannot serve this: it has no kernels" in text


@pytest.mark.parametrize(
    ("arguments", "changes", "cause"),
    [
        ([], {"model_type": "llama"}, "model_type llama is not a known family"),
        (["--ep", "9"], {}, "8 experts"),
        (["--ep", "2", "--all-to-all", "deepep"], {}, "--all-to-all goes with --framework"),
        (["--framework", "vllm", "--all-to-all", "deepep_v2"], {}, "an --ep above 1"),
        (["--framework", "transformers"], {"model_type": "llama"}, "has no module of experts"),
        (["--framework", "transformers"], {"model_type": "novel"}, "novel"),
    ],
)
def test_what_cannot_be_answered_is_an_error(check, arguments, changes, cause):
    status, text = check(*arguments, **changes)
    assert status == 1 and text.startswith("moe-kernels: error:") and cause in text


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({}, 0, "layers 0-1, 3-4: dense on cutlass"),
        ({"quantization_config": FP8}, 0, "fp8-block on cutlass"),
        ({"model_type": "phimoe"}, 0, "serves 5 of 5"),  # which from_pretrained refuses
        ({"model_type": "gpt_oss"}, 3, "cutlass declines: it cannot read w13"),  # transposed and interleaved
        ({"model_type": "llama4_text"}, 4, "ignores experts_implementation; convert serves it"),
        ({"quantization_config": {"quant_method": "awq"}}, 4, "does not hand awq experts over"),
    ],
)
@pytest.mark.parametrize("tp", ["1", "2"])
def test_transformers_is_asked_itself(check, changes, status, said, tp):
    found, text = check("--framework", "transformers", "--tp", tp, **changes)
    assert found == status and said in text


def compressed(weights, inputs=None):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


INT4, GPTQ = {"num_bits": 4, "group_size": 128}, {"quant_method": "gptq", "bits": 4, "group_size": 128}
BLOCKS = compressed({"type": "float", "strategy": "block", "block_structure": [128, 128]}, {"type": "float"})


@pytest.mark.parametrize(
    ("arguments", "declared", "status", "said"),
    [
        ("vllm --tp 2", FP8, 0, "fp8-block on cutlass.*intermediate 704"),
        ("vllm --tp 8", FP8, 0, "intermediate 256"),  # 176, in whole blocks
        ("vllm --tp 2", BLOCKS, 0, "intermediate 768"),
        ("sglang --tp 2", FP8, 0, "intermediate 704"),
        ("sglang --tp 8", FP8, 4, "blocks of 128x128 in shards of 176"),
        ("sglang --tp 2", BLOCKS, 4, "blocks of 128x128 in shards of 704"),
        ("vllm --tp 3", None, 4, "1408, which 3 ranks cannot split evenly"),
        ("vllm --ep 3", None, 0, "3 experts, top 2.*2 experts, top 2"),
        ("sglang --ep 3", None, 4, "8 experts, which 3 ranks cannot split evenly"),
        ("vllm --tp 2 --ep 2", None, 4, "either the width or the experts"),
        ("sglang --tp 2 --ep 2", None, 0, "4 experts, top 2, hidden 256, intermediate 704"),
        ("vllm --tp 8", GPTQ, 4, "groups of 128 in 256 columns, and in 176 of 1408"),
        ("vllm", GPTQ | {"desc_act": True}, 4, "order of activations"),
        ("sglang", GPTQ | {"sym": False}, 0, "note: asymmetric GPTQ needs --quantization moe_wna16"),
        ("vllm", compressed(INT4 | {"symmetric": False}), 0, "int4-g128 on cutlass"),
        ("sglang", compressed(INT4 | {"symmetric": False}), 4, "zero points, which SGLang does not load"),
        ("vllm", compressed(INT4, {"type": "float"}), 4, "multiples of 256"),
        ("vllm --chip a100", FP8, 0, "fp8-block on cutlass, activations down to 16bit"),
        ("vllm --chip sm_87", None, 3, "dense on triton"),
        ("sglang --chip l40s", GPTQ, 0, "int4-g128 on cutlass"),
        ("sglang --chip sm_87", GPTQ, 4, "int4 weights, which would run on triton"),
        ("vllm --chip b200", FP8, 4, "sm_100, on which we are not known to be as fast"),
        (
            "vllm --ep 2 --all-to-all deepep_low_latency",
            FP8,
            0,
            "top 1, hidden 2048.*from batched fp8 tokens",
        ),
        ("vllm --ep 2 --all-to-all deepep_v2", GPTQ, 0, "top 2, hidden 256, intermediate 1408\n +router"),
        ("vllm --ep 2 --chip a100 --all-to-all nixl_ep", FP8, 0, "from batched tokens"),
        ("sglang --ep 2 --chip a100 --all-to-all nixl", FP8, 0, "from batched tokens"),
        ("vllm --ep 2 --all-to-all moonep", None, 4, "the moonep dispatcher"),
        ("sglang --ep 2 --all-to-all deepep", FP8, 0, "from batched fp8 tokens.*top 2.*from fp8 tokens"),
        ("sglang --ep 2 --all-to-all nixl", None, 0, "top 1, hidden 256.*from batched tokens"),
        ("sglang --ep 2 --all-to-all deepep_v2", FP8, 4, "the deepep_v2 dispatcher"),
        ("sglang --ep 2 --tp 2 --all-to-all deepep", FP8, 4, "splits only the experts"),
    ],
)
def test_a_server_splits_and_loads_in_its_own_way(check, arguments, declared, status, said):
    found, text = check("--framework", *arguments.split(), quantization_config=declared)
    assert found == status and re.search(said, text, re.DOTALL), text


@pytest.mark.parametrize(
    ("arguments", "libraries"),
    [("vllm --all-to-all deepep_low_latency", 2), ("sglang --all-to-all deepep", 2), ("vllm", 4)],
)
def test_build_makes_a_library_for_each_form_in_which_tokens_arrive(tmp_path, arguments, libraries):
    """Unless a dispatcher is named, vLLM may route in our call, bring ids, or gather fp8 tokens.

    It also has a library for the router.
    """
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"quantization_config": FP8}))
    options = "--ep", "2", "--emit-source", "--out", str(tmp_path / "out"), "--framework"
    assert main(["build", str(tmp_path), *options, *arguments.split()]) == 0
    assert len(list((tmp_path / "out").glob("*.cu"))) == libraries


@pytest.mark.parametrize(
    ("variable", "value", "status", "said"),
    [
        ("MOE_KERNELS_BACKEND", "triton", 3, "on triton"),
        ("MOE_KERNELS_STRICT", "1", 4, "cutlass back end cannot"),
    ],
)
def test_a_user_can_insist_on_a_back_end_in_a_server(check, variable, value, status, said, monkeypatch):
    monkeypatch.setenv(variable, value)
    found, text = check("--framework", "vllm", "--chip", "sm_87", quantization_config=GPTQ)
    assert found == status and said in text


@pytest.mark.parametrize(
    ("server", "changes", "status", "said"),
    [
        ("vllm", {"dtype": "float32"}, 0, "dense on cutlass"),  # which a server runs in 16 bits
        ("sglang", {"hidden_act": "relu"}, 4, "activation relu"),
        ("vllm", {"model_type": "mellum"}, 0, "note: mellum is not tested in this server"),
        (
            "sglang",
            {"model_type": "flint", "shared_expert_intermediate_size": 0},
            4,
            "one of SGLang's runners",
        ),
    ],
)
def test_a_server_and_the_models_recipe(check, server, changes, status, said):
    found, text = check("--framework", server, **changes)
    assert found == status and said in text
