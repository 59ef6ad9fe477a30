"""Compiles the mma.sync kernels for each chip, which needs no GPU, and reads what came out."""

import dataclasses
import re

import problems
import pytest
import torch
from machine_code import needs_nvcc, sass

from moe_kernels.cutlass import chips, families, logits, source, support
from moe_kernels.jit import build
from moe_kernels.spec.problems import LogitsProblem

pytestmark = [needs_nvcc, pytest.mark.slow]

# Every format, and every kind of tile, on some chip. sm_86 has sm_80's instructions in sm_89's memory.
BUILDS = {
    "sm_80": ["bf16", "int4", "mxfp4", "int8-int8", "fp8-tokens-nvfp4", "lora"],
    "sm_86": ["fp16", "fp8-block", "mxfp8", "int8-groups", "batched-widened"],
    "sm_89": ["shared", "fp8-fine-blocks", "int4-w4a8", "batched-fp8", "lora-fp8", "fp8-widened"],
    "sm_120": ["nvfp4", "mxfp4-w4a8", "fp8-tokens", "lora"],
    "sm_121": ["fp8-channel", "int4-fp16"],
}
GEMV_STATIC_BYTES = 7 << 10  # what its opt-in leaves; the tiles assert their own size
# wgmma, TMA and bulk copies, stmatrix, clusters and dependent launch.
ONLY_ON_HOPPER = r"GMMA|UTMA|UBLK|STSM|UCGABAR|ACQBULK|PREEXIT"


def built(text, chip, tmp_path, card=None):
    """Its SASS. ptxas itself refuses an instruction that the card lacks, and CUTLASS makes it a trap."""
    report = build.compile_source(text, tmp_path / "kernels.so", chip.arch_on(card or chip.capability))
    kernels = re.findall(
        r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (.*?)\n", report, re.DOTALL
    )
    assert kernels and [name for name, spilt, _ in kernels if int(spilt)] == []
    for name, _, used in kernels:
        static = sum(map(int, re.findall(r"(\d+) bytes smem", used)))
        assert static <= (GEMV_STATIC_BYTES if "moe11gemv_kernel" in name else 48 << 10), name
    code = sass(tmp_path / "kernels.so")
    assert "BPT" not in code
    return code


def layer_source(chip, name):
    support.check(chip, problem := problems.LAYERS[name]())
    return source.layer_source(families.RULES[chip], problem)


@pytest.mark.parametrize(("chip", "name"), [(chip, name) for chip in BUILDS for name in BUILDS[chip]])
def test_a_layer_builds_without_spills_or_traps(chip, name, tmp_path):
    chip = chips.CHIPS[chip]
    code = built(layer_source(chip, name), chip, tmp_path)
    assert "LDGSTS" in code and "MMA" in code
    problem = problems.LAYERS[name]()
    assert ("QMMA" in code) == (chip.has_fp8 and problem.precision == "fp8")
    assert ("IMMA" in code) == (problem.precision == "int8")


def test_a_hopper_that_stands_in_uses_none_of_its_own_features(tmp_path):
    chip = chips.CHIPS["sm_80"]
    code = built(layer_source(chip, "lora"), chip, tmp_path, card=(9, 0))
    assert "sm_90" in code and re.findall(ONLY_ON_HOPPER, code) == []


def test_a_transposed_matmul_builds_without_spills_or_traps(tmp_path):
    chip = chips.CHIPS["sm_86"]
    spec = dataclasses.replace(problems.weights("dense", 8, 512, 2048), strides=(512 * 2048, 1, 512))
    text = source.matmul_source(families.RULES[chip], problems.matmul(spec))
    assert "LDSM.16.MT88" in built(text, chip, tmp_path)


def test_a_router_builds_without_spills_or_traps(tmp_path):
    chip, problem = (
        chips.CHIPS["sm_80"],
        LogitsProblem(problems.GPU, torch.bfloat16, torch.float32, 256, 7168, False),
    )
    assert "TF32" in built(logits.source(chip, problem), chip, tmp_path)
