"""Compiles Hopper libraries, which needs no GPU, and reads ptxas's report on them."""

import dataclasses
import itertools
import re

import problems
import pytest
import torch
from machine_code import needs_nvcc, sass
from problems import LAYERS

from moe_kernels.cutlass import logits, source, support
from moe_kernels.cutlass.sm90 import RULES
from moe_kernels.cutlass.sm90.kernels import NARROW, tilings
from moe_kernels.jit import build
from moe_kernels.spec.problems import LogitsProblem

pytestmark = needs_nvcc
QUICK = ("nvfp4",)


def check_build(text, tmp_path, kernels):
    report = build.compile_source(text, tmp_path / "kernels.so")
    spills = re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill stores", report, re.DOTALL)
    assert len(spills) == kernels
    assert [name for name, count in spills if int(count)] == []
    assert re.findall(r"\(C75\d\d\).*", report) == []  # serialised wgmma, or an ignored setmaxnreg

    code = sass(tmp_path / "kernels.so")
    # Where ptxas has dropped a batch of wgmmas, it leaves one without operands.
    assert "GMMA" in code and "gdesc[URZ]" not in code
    # A stage that ldmatrix has read needs a fence before its release, or TMA can overwrite it too soon.
    for kernel in re.findall(r"Function : \w*tile_kernel.*?(?=Function :|\Z)", code, re.DOTALL):
        steps = re.findall(r"LDSM|FENCE.VIEW.ASYNC|SYNCS.ARRIVE", kernel)
        assert ("LDSM", "SYNCS.ARRIVE") not in itertools.pairwise(steps)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LAYERS]
)
def test_a_layer_builds_without_spills_or_serialised_wgmma(name, tmp_path):
    problem = LAYERS[name]()
    support.check_layer(problem)
    kernels = RULES.layer_kernels(problem)
    if name not in QUICK:  # a wider kernel has all the loops of the narrow one
        up, down = (
            tuple(t for t in ts if t != NARROW) or ts for ts in (kernels.up_tilings, kernels.down_tilings)
        )
        kernels = dataclasses.replace(kernels, up_tilings=up, down_tilings=down)
    route_place_combine = 2 + len({tiling.splits for tiling in kernels.down_tilings})
    count_and_norm = 1 + (problem.norm_eps is not None)
    count = count_and_norm if problem.arrival.batched else route_place_combine
    count += sum(map(len, vars(kernels).values())) + 2 * bool(problem.shared) + 4 * bool(problem.lora_rank)
    check_build(source.layer_source(RULES, problem, kernels), tmp_path, count)


@pytest.mark.slow
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_router_builds_without_spills_or_serialised_wgmma(weight_dtype, tmp_path):
    text = logits.source(
        RULES.chip, LogitsProblem(problems.GPU, torch.bfloat16, weight_dtype, 256, 7168, False)
    )
    check_build(text, tmp_path, text.count("LogitsGem"))


@pytest.mark.slow
def test_a_transposed_matmul_builds_without_spills_or_serialised_wgmma(tmp_path):
    spec = dataclasses.replace(problems.weights("dense", 8, 512, 2048), strides=(512 * 2048, 1, 512))
    built = tilings(spec, None)
    check_build(source.matmul_source(RULES, problems.matmul(spec)), tmp_path, len(built))
