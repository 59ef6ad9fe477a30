"""Adapters on the experts, through SGLang's real LoRA manager, against merged weights."""

import dataclasses
from unittest import mock

import foresight
import pytest
import sglang_lora
import sglang_rig
import torch
from expert_checkpoints import BACKEND, TOP_K, Checkpoint, captured
from sglang_lora import RANK, Adapter, Server, expected
from sglang_rig import build, load, routed_inputs
from targets import repack_on_the_cpu

from moe_kernels import Activation, Declined, reference
from moe_kernels.adapters import sglang as adapter
from moe_kernels.spec.problems import LayerProblem

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _started():
    sglang_lora.start()


def served(checkpoint, initial=(), **options):
    server = Server(load(build(checkpoint, **options), checkpoint), checkpoint, initial)
    said = adapter.explain(server.model)
    assert f"1 on {BACKEND}" in said and "with LoRA" in said
    return server


def check(server, checkpoint, adapters, lengths=None, scale=1, weight_input=False):
    tokens = server.schedule(adapters, lengths)
    given = routed_inputs(len(tokens))
    checkpoint.check(server(*given), scale * expected(checkpoint, *given, tokens, weight_input))


@pytest.mark.parametrize("backend", ["csgmv", "triton", "torch_native"])
def test_adapters_come_and_go(backend):
    """There are three slots. Each newcomer takes one in which a larger adapter has been."""
    sglang_lora.start(lora_backend=backend)
    checkpoint = Checkpoint("bf16")
    first, second = Adapter(checkpoint, RANK, 1), Adapter(checkpoint, RANK, 2, alpha=8)
    small, partial = Adapter(checkpoint, 4, 3, alpha=8), Adapter(checkpoint, 8, 4, only=["down_proj"])
    server = served(checkpoint, [first], routed_scaling_factor=2.5)
    with foresight.recording() as asked:
        check(server, checkpoint, [first, None, first], [3, 2, 4], scale=2.5)
        server.load(second, small, partial)
        check(server, checkpoint, [second, None, first, second], scale=2.5)
        check(server, checkpoint, [None, small, first], [2, 5, 2], scale=2.5)
        server.unload(first)
        check(server, checkpoint, [partial, small, second], [3, 3, 3], scale=2.5)  # the base's slot too
        check(server, checkpoint, [None, None], scale=2.5)
    assert not asked  # every kernel was built at start-up


@pytest.mark.parametrize(
    ("kind", "options", "activation"),
    [
        *((kind, {}, Activation("silu")) for kind in ("fp8-block", "modelopt-nvfp4", "mxfp4", "gpt-oss")),
        *((kind, {}, Activation("silu")) for kind in ("ct-int4-g32", "ct-w8a8", "online-fp8")),
        ("bf16", {"activation": "relu2", "is_gated": False}, Activation("relu2", gated=False)),
        (  # SGLang interleaves the rows of b, though not those of the weights
            "bf16",
            {"gemm1_alpha": 1.2, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False},
            Activation("swiglu_oai", alpha=1.2),
        ),
        ("bf16", {"apply_router_weight_on_input": True}, Activation("silu")),
    ],
)
def test_formats_and_activations(kind, options, activation, monkeypatch):
    repack_on_the_cpu(monkeypatch)
    checkpoint = Checkpoint(kind, activation=activation)
    mine = Adapter(checkpoint, 8, 1)
    server, on_input = served(checkpoint, [mine], **options), "apply_router_weight_on_input" in options
    check(server, checkpoint, [mine, None], [6, 3], weight_input=on_input)


def test_factors_that_all_experts_share():
    checkpoint = Checkpoint("bf16")
    large, small = (Adapter(checkpoint, rank, rank, shared=True) for rank in (RANK, 8))
    server = served(checkpoint, [large, small])
    assert server.block.experts.gate_up_lora_a_weights.shape[1] == 1
    check(server, checkpoint, [large, None, small], [3, 3, 3])


def test_no_combine():
    checkpoint, (x, weights, ids) = Checkpoint("bf16"), routed_inputs(5)
    mine = Adapter(checkpoint, RANK, 1)
    server = served(checkpoint, [mine], no_combine=True, inplace=False)
    tokens, ones = server.schedule([None, mine], [2, 3]), torch.ones_like(weights[:, :1])
    slots = [expected(checkpoint, x, ones, ids[:, [slot]], tokens) for slot in range(TOP_K)]
    checkpoint.check(server(x, weights, ids), torch.stack(slots, 1))


def test_rows_that_pad_a_batch_have_no_adapter():
    checkpoint, given = Checkpoint("bf16"), routed_inputs(8)
    mine = Adapter(checkpoint, RANK, 1)
    server = served(checkpoint, [mine])
    tokens = server.schedule([None, mine], [2, 3])
    checkpoint.check(server(*given), expected(checkpoint, *given, tokens + [None] * 3))


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_the_shards_of_two_ranks_add_up(split):
    checkpoint, given, total = Checkpoint("bf16"), routed_inputs(9), 0
    mine = Adapter(checkpoint, 8, 1)
    for rank in range(2):
        with sglang_rig.as_rank(rank, split):
            server = served(checkpoint, [mine])
            tokens = server.schedule([mine, None], [6, 3])
            total += server(*given).float()
    checkpoint.check(total, expected(checkpoint, *given, tokens))


def test_adapters_outlast_an_update_of_the_weights(monkeypatch):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    repack_on_the_cpu(monkeypatch)
    checkpoint, update = Checkpoint("mxfp4"), Checkpoint("mxfp4", seed=1)
    mine = Adapter(checkpoint, RANK, 1)
    server, device = served(checkpoint, [mine]), torch.device(sglang_rig.DEVICE)
    DefaultModelLoader.restore_weights_before_loading(server.model, device)
    sglang_rig._fill(server.block.experts.base_layer, update)
    DefaultModelLoader.postprocess_weights(server.model, device)
    check(server, update, [mine, None], [6, 3])


def test_what_a_graph_would_record_follows_later_batches():
    """A capture has no adapters. A replay reads the same memory, so that call's tensors must stay live."""
    checkpoint, given = Checkpoint("bf16"), routed_inputs(4)
    server, mine = served(checkpoint), Adapter(checkpoint, 8, 1)
    experts = server.block.experts.quant_method.served
    with server.capturing(4), mock.patch.object(experts, "experts", wraps=experts.experts) as call:
        server(*given)
    server.load(mine)
    for batch in ([mine, None, mine, mine], [None, mine]):
        tokens = server.schedule(batch) + [None] * (4 - len(batch))
        replayed = experts.experts(*call.call_args.args, **call.call_args.kwargs)
        checkpoint.check(replayed, expected(checkpoint, *given, tokens))


@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_batch_without_adapters_takes_the_plain_kernels_unless_bits_must_not_change(is_invariant):
    sglang_lora.start(enable_deterministic_inference=is_invariant)
    server = served(checkpoint := Checkpoint("bf16"))
    experts = server.block.experts.quant_method.served
    with mock.patch.object(experts, "experts", wraps=experts.experts) as call:
        check(server, checkpoint, [None, None])
    assert ("lora" in call.call_args.kwargs) == is_invariant


@pytest.mark.hopper
def test_a_graph_follows_the_adapters():
    checkpoint = Checkpoint("bf16")
    server, large, small = served(checkpoint), Adapter(checkpoint, RANK, 1), Adapter(checkpoint, 8, 2)
    with server.capturing(4):
        replay = captured(server, *routed_inputs(4))

    def check_replay(batch, seed):
        given, tokens = routed_inputs(4, seed), server.schedule(batch) + [None] * (4 - len(batch))
        checkpoint.check(replay(*given), expected(checkpoint, *given, tokens))

    check_replay([None] * 4, 1)
    server.load(large)
    check_replay([large, None, large, large], 2)
    server.unload(large)
    server.load(small)
    check_replay([None, small, small], 3)
    check(server, checkpoint, [small, None], [150, 50])


@pytest.mark.parametrize("kind", ["bf16", "fp8-block"])
def test_the_kernels_for_adapters_can_be_built_ahead_of_time(kind):
    with foresight.recording() as asked:
        served(checkpoint := Checkpoint(kind))
    assert any(problem.lora_rank for problem in asked)
    assert foresight.unforeseen(asked, foresight.model_of(checkpoint), "sglang", lora_ranks=[RANK]) == []


@pytest.mark.parametrize("targets", [["q_proj", "o_proj"], ["down_proj"]])
def test_nothing_is_built_for_adapters_that_cannot_reach_the_experts(targets, caplog):
    sglang_lora.start(lora_target_modules=targets)
    checkpoint, given = Checkpoint("bf16"), routed_inputs(9)
    with foresight.recording() as asked:
        server = Server(load(build(checkpoint), checkpoint), checkpoint)
        checkpoint.check(server(*given), checkpoint.experts(*given))
    said = adapter.explain(server.model)
    assert not any(problem.lora_rank for problem in asked) and "serves 1 of 1" in said and "LoRA" not in said
    assert ("since gate_up_proj is not among the LoRA targets" in caplog.text) == ("down_proj" in targets)


def test_the_rank_and_the_targets_may_come_from_the_first_adapters():
    from moe_kernels.adapters.sglang.arguments import lora_rank

    checkpoint = Checkpoint("bf16")
    gate, down = Adapter(checkpoint, 8, 1, only=["gate_proj"]), Adapter(checkpoint, 16, 2, only=["down_proj"])
    for arguments, rank in [
        ({"lora_paths": [down.path]}, 0),
        ({"lora_paths": [gate.path, down.path], "enable_lora": False}, 0),
        ({"lora_paths": [gate.path], "lora_target_modules": ["all"]}, 8),
        ({"lora_paths": [f"gate={gate.path}", down.path]}, 16),
    ]:
        sglang_rig.start(**arguments)
        assert lora_rank() == rank
    check(served(checkpoint, [gate, down]), checkpoint, [gate, down], [4, 5])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"max_lora_rank": 256}, "a rank above 128"),
        ({"lora_backend": "triton_v2"}, "--lora-backend triton_v2"),
        ({"moe_a2a_backend": "deepep"}, "an all-to-all"),
        ({"enable_eplb": True}, "experts that move"),
    ],
)
def test_servers_that_stay_with_sglang_only_if_adapters_reach_the_experts(arguments, reason, caplog):
    from sglang.srt.layers.moe.utils import get_moe_runner_backend

    sglang_lora.start(**arguments, lora_target_modules=["q_proj"])
    assert get_moe_runner_backend().value == "moe_kernels"
    sglang_lora.start(**arguments)
    assert get_moe_runner_backend().is_auto() and f"SGLang (LoRA on experts with {reason}" in caplog.text


def assert_left(layer, checkpoint, reason):
    wrapper = Server(layer, checkpoint).block.experts
    assert wrapper._lora_runner.runner_backend.is_triton() and wrapper._lora_runner.lora_enabled
    assert f"1 left to SGLang ({reason}" in adapter.explain(wrapper)


@pytest.mark.skipif(BACKEND != "torch", reason="SGLang's kernels are absent")
def test_a_layer_stays_with_sglang_if_its_back_end_takes_no_adapters(monkeypatch):
    monkeypatch.setattr(reference.FAMILY, "takes_lora", False)
    checkpoint = Checkpoint("bf16")
    assert_left(build(checkpoint), checkpoint, "LoRA of rank 16: the torch back end cannot")
    monkeypatch.setenv("MOE_KERNELS_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"MOE_KERNELS_STRICT.*LoRA of rank 16"):
        build(checkpoint)


@pytest.mark.skipif(BACKEND != "torch", reason="SGLang's kernels are absent")
def test_a_layer_goes_back_if_only_its_kernels_without_adapters_can_be_built(monkeypatch):
    def kernel(problem, stock=reference.FAMILY.kernels[LayerProblem]):
        if problem.lora_rank:
            raise Declined("no compiler")
        return stock(problem)

    monkeypatch.setitem(reference.FAMILY.kernels, LayerProblem, kernel)
    checkpoint = Checkpoint("bf16", intermediate=64)  # no other test has had its kernels built
    layer = build(checkpoint)
    assert "serves 1 of 1" in adapter.explain(layer)
    assert_left(
        load(layer, checkpoint), checkpoint, "LoRA of rank 16: the torch back end cannot serve this: no"
    )


def test_layers_that_the_buffers_do_not_fit_stay_with_sglang(monkeypatch):
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod

    checkpoint = Checkpoint("bf16")
    fused = build(checkpoint, num_fused_shared_experts=1, top_k=TOP_K + 1)
    assert_left(fused, checkpoint, "LoRA on experts beside a fused shared one")
    monkeypatch.setattr(Mxfp4MoEMethod, "process_weights_after_loading", lambda *_: None)  # needs a GPU
    checkpoint = Checkpoint("mxfp4", intermediate=192)
    with sglang_rig.as_rank(0, "tp"), sglang_rig.sized_as_on_a_gpu():
        assert "SGLang (LoRA on padded experts" in adapter.explain(load(build(checkpoint), checkpoint))


def test_nothing_that_comes_with_adapters_is_dropped(monkeypatch):
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
    from sglang.srt.lora.lora_moe_runners import LoRAInfo

    from moe_kernels.adapters.sglang import known

    assert {field.name for field in dataclasses.fields(LoRAInfo)} == known.LORA.classified
    checkpoint, given = Checkpoint("bf16"), routed_inputs(2)
    mine = Adapter(checkpoint, RANK, 1)
    server = served(checkpoint, [mine])
    server.schedule([mine, mine])
    monkeypatch.setattr(known.LORA, "accepted", known.LORA.accepted - {"lora_ranks"})
    with pytest.raises(RuntimeError, match="cannot apply LoRAInfo's lora_ranks"):
        server(*given)
    wrapper = server.block.experts  # as it would be, had SGLang passed our hook by
    wrapper.lora_use_virtual_experts = True  # its other hooks need a GPU to be made
    wrapper._lora_runner = MoeRunner(wrapper._lora_runner_backend, wrapper.moe_runner_config, True)
    with pytest.raises(RuntimeError, match="cannot apply hooks"):
        server(*given)
