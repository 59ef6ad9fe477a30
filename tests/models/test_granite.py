"""A real model: one of its layers on the hidden states of real text, and its generation.

MOE_KERNELS_GRANITE_LAYER names a folder that `PYTHONPATH=tests python THIS_FILE FOLDER` made, for a
machine that cannot reach the hub.
"""

import os
import sys
from pathlib import Path

import oracle
import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_kernels import ExpertWeights, FusedMoE

MODEL, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 512
TEXT = Path(__file__).parents[2] / "LICENSE"
ROUNDED = [(format, "fp8") for format in ("fp8-tensor", "fp8-channel", "fp8-block", "mxfp4", "int4-g128")]
CASES = [*((format, "16bit") for format in oracle.FORMATS), *ROUNDED, ("int8-channel", "int8")]


def load_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    return model, AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def make_folder(folder):
    """The layer, what Transformers in float32 feeds it (rounded to bf16), and its answer for 8 tokens."""
    model, tokenizer = load_model()
    del model.model.layers[LAYER + 1 :]
    block, seen = model.model.layers[LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0].bfloat16()))
    prompt = tokenizer(" ".join(TEXT.read_text().split()), return_tensors="pt").input_ids[:, :TOKENS]
    model.model(prompt, use_cache=False)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"x": seen[0], "y": block(seen[0][None, :8].float())[0]}, folder / "states.safetensors")
    FusedMoE.from_pretrained(MODEL, layer=LAYER, backend="torch").save(folder / "layer.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if given := os.environ.get("MOE_KERNELS_GRANITE_LAYER"):
        return Path(given)
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the hub, or a folder in MOE_KERNELS_GRANITE_LAYER")
    make_folder(made := tmp_path_factory.mktemp("granite"))
    return made


@pytest.mark.slow
@pytest.mark.parametrize(("format", "precision"), CASES)
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("torch", "cpu"),
        pytest.param("cutlass", "cuda", marks=[pytest.mark.gpu, pytest.mark.hopper]),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_a_real_layer_on_real_hidden_states(folder, backend, device, format, precision):
    real = FusedMoE.load(folder / "layer.safetensors", device=device, backend="torch")
    x = load_file(folder / "states.safetensors")["x"].to(device)
    weights = [
        w if format == "dense" else ExpertWeights.quantize(w.data, format) for w in (real.w13, real.w2)
    ]
    layer = FusedMoE(*weights, real.routing, backend=backend, activation_precision=precision)
    logits = x.float() @ real.router.weight.float().T
    wanted = oracle.moe(x, logits, *weights, real.routing)
    # The first token is an outlier that outweighs many others, so batches are also measured without it.
    batches = {
        "1": slice(1),
        "1 later": slice(300, 301),
        "8": slice(8),
        "512": slice(512),
        "511 later": slice(1, 512),
    }
    errors = {
        name: oracle.error(layer(x[rows], logits[rows]), wanted[rows]) for name, rows in batches.items()
    }
    print(f"\n{backend} {format} {precision}:", ", ".join(f"{name}: {e:.2%}" for name, e in errors.items()))
    if precision != "int8":
        assert max(errors.values()) < (0.01 if precision == "16bit" else 0.06), errors
        return
    # int8 lacks the range for that outlier, so the kernels are held to what any such rounding costs.
    ideal = oracle.moe(x, logits, *weights, real.routing, precision=precision)
    least = {name: oracle.error(ideal[rows], wanted[rows]) for name, rows in batches.items()}
    print("rounded in float64:", ", ".join(f"{name}: {e:.2%}" for name, e in least.items()))
    assert all(errors[name] < 1.1 * least[name] for name in batches), errors


@pytest.mark.slow
def test_the_loaded_layer_matches_transformers(folder):
    states = load_file(folder / "states.safetensors")
    layer = FusedMoE.load(folder / "layer.safetensors", backend="torch").float()
    assert oracle.error(layer(states["x"][:8].float()), states["y"]) < 1e-5


@pytest.mark.slow
def test_greedy_tokens_match_eager_in_float32():
    from moe_kernels.adapters.transformers import explain

    model, tokenizer = load_model()
    prompt = tokenizer("The three primary colours of light are", return_tensors="pt")
    wanted = model.generate(**prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False)
    model.set_experts_implementation("moe_kernels")
    assert explain(model).startswith("moe_kernels serves 24 of 24")
    assert torch.equal(
        model.generate(**prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False), wanted
    )


if __name__ == "__main__":
    make_folder(Path(sys.argv[1]))
