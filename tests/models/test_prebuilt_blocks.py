"""`moe-kernels build` makes each library that a real whole block asks for."""

import oracle
import pytest
import torch
from problems import H100
from tiny_families import first_block, fp8_blocks, quantize_files, tiny_model

from moe_kernels import ExpertLoRA, FusedMoE
from moe_kernels.adapters.transformers import convert
from moe_kernels.cli import main
from moe_kernels.cutlass import launch, logits, sm90
from moe_kernels.jit import build
from moe_kernels.runtime import dispatch
from moe_kernels.spec.problems import LogitsProblem

X = oracle.randn(1, 3, 256, dtype=torch.bfloat16)


def wide_model(family):
    width = "intermediate_size" if family == "llama4_text" else "moe_intermediate_size"
    return tiny_model(family, hidden_size=256, **{width: 128}).bfloat16()


@pytest.fixture
def posed(monkeypatch):
    """The problems that reach the dispatcher from now on."""
    seen, inner = set(), dispatch._build
    monkeypatch.setattr(
        dispatch, "_build", lambda problem, family: seen.add(problem) or inner(problem, family)
    )
    monkeypatch.setattr("moe_kernels.runtime.runner._runners", {})
    monkeypatch.setattr("moe_kernels.runtime.logits._choices", {})
    return seen


def assert_built(posed, folder, *arguments):
    assert main(["build", str(folder), *arguments, "--emit-source", "--out", str(folder / "out")]) == 0
    keys = {path.stem for path in (folder / "out").glob("*.cu")}
    for problem in posed:
        if isinstance(problem, LogitsProblem):
            assert build.key(logits.source(sm90.RULES.chip, problem), "90a") in keys, problem
        elif problem.routing is not None:  # whose library also takes the caller's ids
            source = launch.LayerPacker(sm90.RULES, sm90.FAMILY.laid_out(problem), H100).source
            assert build.key(source, "90a") in keys, problem
    assert any(getattr(problem, "shared", None) for problem in posed)
    assert any(isinstance(problem, LogitsProblem) for problem in posed)


@pytest.mark.parametrize(
    ("family", "quantized", "batch_invariant"),
    [
        ("qwen2_moe", None, True),
        ("deepseek_v3", "", False),
        ("deepseek_v3", r"\.experts\.", False),
        ("llama4_text", None, False),
        ("nemotron_h", None, False),
    ],
)
def test_from_pretrained(family, quantized, batch_invariant, posed, tmp_path):
    wide_model(family).save_pretrained(tmp_path)
    if quantized is not None:
        declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        quantize_files(tmp_path, fp8_blocks, declared, only=quantized)
    layer = FusedMoE.from_pretrained(tmp_path, batch_invariant=batch_invariant)
    layer(X)
    down = torch.zeros(1, 8, 8, 128, dtype=X.dtype), torch.zeros(1, 8, 256, 8, dtype=X.dtype)
    layer(X, lora=ExpertLoRA(None, None, *down), lora_ids=torch.zeros(1, 3, dtype=torch.int32))
    real = {each for each in posed if each.batch_invariant == batch_invariant}  # once it has joined its layer
    assert_built(real, tmp_path, "--lora-rank", "8", *["--batch-invariant"] * batch_invariant)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen2_moe", "nvfp4"), ("deepseek_v3", "fp8-block"), ("llama4_text", None)]
)
@torch.no_grad()
def test_convert(family, format, posed, tmp_path):
    (model := wide_model(family)).save_pretrained(tmp_path)
    convert(model, format)
    first_block(model)(X)
    real = {each for each in posed if each.dtype == X.dtype}  # the probes' are in float32
    assert_built(real, tmp_path, *["--format", format] * bool(format))
