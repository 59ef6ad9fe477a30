"""Adapters on the experts, through vLLM's real LoRA manager, against merged weights."""

import dataclasses

import foresight
import oracle
import pytest
import torch
import vllm_rig
from expert_checkpoints import BACKEND, DEVICE, Checkpoint, captured, inputs
from targets import repack_on_the_cpu
from test_vllm_options import assert_left, stock_kernel  # noqa: F401
from vllm_block import Block, always_faster
from vllm_lora import BY_EXPERT, SHARED, STACKED, Adapter, Managed, with_lora
from vllm_rig import Layer, engine_config

from moe_kernels import Activation, reference
from moe_kernels.adapters import vllm as adapter

pytestmark = pytest.mark.slow
both_paths = pytest.mark.parametrize("fused", [True, False], ids=["our-routing", "vllm-routing"])
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="would only cost more builds on a GPU")
MIXED = [1, 0, 2, 2, 1, 0, 1]


@pytest.fixture(autouse=True)
def _started(monkeypatch):
    vllm_rig.start()
    repack_on_the_cpu(monkeypatch)


def serving(checkpoint, fused=True, form=BY_EXPERT, **options):
    """With three adapters, of which two fit the slots."""
    config = with_lora(engine_config(fused_routing=fused), enable_moe_shared_loras=form == SHARED)
    managed = Managed(Layer(checkpoint, config, **options), checkpoint, stacked=form == STACKED)
    assert adapter.explain(managed.layer.model).endswith(f"1 on {BACKEND} with LoRA")
    assert managed.layer.moe.is_monolithic == fused
    for number, rank in ((1, 8), (2, 16), (3, 4)):
        managed.add(Adapter(number, checkpoint, form, rank))
    return managed


def check(managed, numbers, call=None, seed=0):
    x, logits = inputs(len(numbers), seed)
    managed.select(numbers)
    managed.checkpoint.check((call or managed)(x, logits), want := managed.want(x, logits, numbers))
    if any(numbers):  # or a dropped adapter would pass
        assert oracle.error(managed.want(x, logits, [0] * len(numbers)), want) > 0.15


@on_the_cpu
@both_paths
def test_adapters_come_and_go_while_it_runs(fused):
    managed = serving(Checkpoint("bf16"), fused)
    with foresight.recording() as late:
        for numbers in (MIXED, [0, 0, 0], [2], [3, 2, 0, 3], MIXED):
            check(managed, numbers)
        managed.manager.remove_adapter(1)
        managed.add(Adapter(4, managed.checkpoint))
        check(managed, [4, 2, 4, 0])
    assert late == []


@on_the_cpu
@pytest.mark.parametrize(
    "kind", ["fp8-block", "modelopt-nvfp4", "gpt-oss", "ct-int4-g32", "awq", "online-fp8"]
)
def test_over_quantised_weights(kind):
    check(serving(Checkpoint(kind), fused=kind != "awq"), MIXED)


@on_the_cpu
@pytest.mark.parametrize(
    ("kind", "width", "form"),
    [("bf16", 256, SHARED), ("bf16", 256, STACKED), ("gpt-oss", 256, STACKED), ("mxfp4", 192, STACKED)],
)
def test_each_form_of_adapter(kind, width, form):
    """The last has a padded width."""
    check(serving(Checkpoint(kind, intermediate=width), form=form), MIXED)


@on_the_cpu
def test_experts_without_a_gate(monkeypatch):
    from test_vllm_families import _GPU

    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", _GPU)  # for 0.35
    checkpoint = Checkpoint("bf16", activation=Activation("relu2", gated=False))
    check(serving(checkpoint, activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None)), MIXED)


@on_the_cpu
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_adapters_outlast_a_reload(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    managed = serving(Checkpoint("ct-int4-g32"))
    check(managed, MIXED)
    managed.layer.reload(update := Checkpoint("ct-int4-g32", seed=1))
    managed.checkpoint = update
    for each in managed.adapters.values():
        each.merged = each.merge(update)
    check(managed, MIXED)


@on_the_cpu
@both_paths
def test_the_kernels_for_adapters_can_be_built_ahead_of_time(fused):
    with foresight.recording() as asked:
        serving(checkpoint := Checkpoint("bf16"), fused)
    (rank,) = {problem.lora_rank for problem in asked} - {0}
    assert foresight.unforeseen(asked, foresight.model_of(checkpoint), "vllm", lora_ranks=[rank]) == []


@on_the_cpu
def test_nothing_is_built_where_no_adapter_can_touch_the_experts(monkeypatch):
    always_faster(monkeypatch)
    config = with_lora(engine_config(), target_modules=["down_proj"], fully_sharded_loras=True)
    with foresight.recording() as asked:
        layer = Block(config=config)
        managed = Managed(layer, layer.checkpoint)
    assert not any(getattr(problem, "lora_rank", 0) for problem in asked)
    assert adapter.explain(layer.model).endswith(
        "1 on torch with the router without the shared expert (LoRA)"
    )
    assert managed.block.experts is layer.moe and layer.moe.is_monolithic


@on_the_cpu
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"fully_sharded_loras": True, "target_modules": ["experts"]}, "fully sharded LoRA"),
        ({"max_lora_rank": 256}, "LoRA of rank 256, above 128"),
        ({"lora_dtype": torch.float16}, "LoRA in torch.float16"),
    ],
)
@pytest.mark.usefixtures("stock_kernel")
def test_what_we_cannot_apply_stays_with_vllm(settings, reason):
    assert_left(Layer(Checkpoint("bf16"), with_lora(engine_config(), **settings)), reason)


@on_the_cpu
@pytest.mark.parametrize("kind", ["bf16", "gpt-oss", "ct-int4-g32"])
@pytest.mark.usefixtures("stock_kernel")
def test_a_back_end_without_adapters_is_found_before_the_weights_are_loaded(kind, monkeypatch):
    from moe_kernels.adapters.vllm.selection import no_kernel_chosen

    monkeypatch.setattr(reference, "FAMILY", dataclasses.replace(reference.FAMILY, takes_lora=False))
    with no_kernel_chosen():
        layer = Layer(Checkpoint(kind), with_lora(engine_config()), load=False)
    assert_left(layer, "LoRA of rank 16: the torch back end cannot serve this: its kernels do not apply")


@pytest.mark.hopper
@both_paths
def test_a_graph_follows_the_slots_and_the_adapters(fused):
    managed = serving(Checkpoint("bf16"), fused)
    check(managed, [1, 2, 0] * 100)  # as vLLM's profiling run, this sizes the workspace
    for tokens in (1, 4, 40):
        managed.select([1] * tokens)
        replay = captured(managed, *inputs(tokens))
        for seed, numbers in enumerate(([2, 0, 1], [3, 2], [0], [1, 1, 0, 3])):
            check(managed, (numbers * tokens)[:tokens], replay, seed)
    check(managed, [0] * 5)
