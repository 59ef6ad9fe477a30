"""Layers in parts: their arithmetic in one process, and their exchanges between real gloo processes."""

import json
import os
import subprocess
import sys

import oracle
import pytest
import rank_checks
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_checkpoint_integers import awq
from tiny_families import fp8_blocks, quantize_files, save_gpt_oss_in_mxfp4, tiny_model

from moe_kernels import Activation, ExpertWeights, FusedMoE, Routing
from moe_kernels.checkpoint.pretrained import Checkpoint
from moe_kernels.parallel import ShardedMoE
from moe_kernels.spec.partition import Part, cut_w2, cut_w13


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    tiny_model("deepseek_v3", moe_intermediate_size=320).save_pretrained(root / "fp8")
    quantize_files(root / "fp8", fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    tiny_model("deepseek_v3", moe_intermediate_size=320).save_pretrained(root / "awq")
    quantize_files(root / "awq", *awq(64))
    save_gpt_oss_in_mxfp4(root / "mxfp4", intermediate_size=160)
    return root


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def outcomes(request, folder):
    """Each rank's outcome of each check. One set of processes runs them all."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    commands = [
        [sys.executable, rank_checks.__file__, folder, str(rank), str(request.param)]
        for rank in range(request.param)
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("check", [check.__name__ for check in rank_checks.CHECKS])
def test_with_gloo(outcomes, check):
    for outcome in outcomes:
        assert outcome.get(check) == "passed", outcome.get(check, "an earlier check failed")


def parts_of(w13, w2, ranks, gated=True):
    shares = [Part("intermediate", rank, ranks).channels(w2.shape[2], w2.format) for rank in range(ranks)]
    return [(cut_w13(w13, channels, gated=gated), cut_w2(w2, channels)) for channels in shares]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(oracle.FORMATS),
    st.integers(5, 14),
    st.integers(1, 5),
    st.sampled_from(["halves", "interleaved", "ungated"]),
)
def test_the_parts_of_any_width_add_up(format, units, ranks, rows):
    activation, routing = Activation("silu", gated=rows != "ungated"), Routing(2)
    width = 32 * units + (0 if format in oracle.GROUPED else 3 * (units % 3))
    w13, w2 = oracle.random_experts(
        format,
        3,
        32,
        width,
        gated=activation.gated,
        interleaved=rows == "interleaved",
        bias=True,
        dtype=torch.float32,
    )
    x, logits = oracle.randn(4, 32), oracle.randn(4, 3, seed=1)
    parts = parts_of(w13, w2, ranks, activation.gated)
    total = sum(FusedMoE(*part, routing, activation=activation)(x, logits) for part in parts)
    assert oracle.error(total, oracle.moe(x, logits, w13, w2, routing, activation)) < 1e-5


@pytest.mark.parametrize(("width", "ranks"), [(384, 2), (768, 8)])
def test_s2_parts_that_cut_a_scale_block(width, ranks):
    along = torch.tensor([1.0, 2.0, 4.0]).repeat(8, width // 384)
    w13 = ExpertWeights.fp8(
        (oracle.randn(8, 2 * width, 128) / 16).to(torch.float8_e4m3fn), along.repeat(1, 2)[..., None]
    )
    w2 = ExpertWeights.fp8(torch.ones(8, 128, width).to(torch.float8_e4m3fn), along[:, None])
    parts, x, logits = parts_of(w13, w2, ranks), oracle.randn(4, 128), oracle.randn(4, 8, seed=1)
    assert {down.shape[2] for _, down in parts} == {width // ranks}
    if ranks == 2:
        assert parts[1][1].dequantize()[0, 0].tolist() == [2] * 64 + [4] * 128
    total = sum(FusedMoE(*part, Routing(2))(x, logits) for part in parts)
    assert oracle.error(total, oracle.moe(x, logits, w13, w2, Routing(2))) < 1e-5


def test_e5_a_rank_serves_only_its_own_experts(folder):
    source, x = Checkpoint(folder / "fp8"), oracle.randn(4, 64)
    ids, weights, results = torch.tensor([[0, 5], [1, 2], [-1, 7], [9, 4]]), torch.full((4, 2), 0.5), []
    for part in (Part("experts", rank, 2) for rank in range(2)):
        sharded = ShardedMoE(source.layer(1, part, "cpu", torch.float32), 8, part, None, "replicated")
        results.append(sharded.local.experts(x, weights, ids, expert_map=sharded.expert_map))
    whole = source.experts(1, "cpu", torch.float32)
    assert not results[1][1].any()
    assert oracle.error(results[1], oracle.experts(x, *whole, weights, ids.where(ids >= 4, -1))) < 1e-5
    assert oracle.error(sum(results), oracle.experts(x, *whole, weights, ids)) < 1e-5


def test_a_rank_needs_no_shard_of_the_others_experts(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path, max_shard_size="20KB", save_original_format=True)
    index = tmp_path / "model.safetensors.index.json"
    shard_of = json.loads(index.read_text())["weight_map"]
    gone = {name: "absent.safetensors" for name in shard_of if ".experts.0." in name}
    index.write_text(json.dumps({"weight_map": shard_of | gone}))
    assert Checkpoint(tmp_path).layer(0, Part("experts", 1, 2), "cpu", None).w2.shape[0] == 4


def test_splits_that_cannot_be_made():
    with pytest.raises(ValueError, match="at most 3 ranks for 3 experts, got 4"):
        Part("experts", 0, 4).experts(3)
    with pytest.raises(ValueError, match="at most 3 ranks for a width of 96 in mxfp4, got 4"):
        Part("intermediate", 0, 4).channels(96, "mxfp4")
    with pytest.raises(RuntimeError, match="init_process_group"):
        FusedMoE(*oracle.random_experts("dense"), Routing(2)).shard()
