"""SGLang's real layer and all-to-all dispatchers over a stand-in for DeepEP: in one process, and in two."""

import functools
from unittest import mock

import all_to_all
import pytest
import sglang_dispatch
import sglang_dispatch_rank as rank
import sglang_rig
import torch
from all_to_all import KINDS
from expert_checkpoints import BACKEND, DEVICE, EXPERTS, TOP_K, Checkpoint, captured
from sglang_dispatch import MODES, connected
from sglang_rig import routed_inputs
from stand_ins.deep_ep_buffers import IdlePeer

from moe_kernels.adapters import sglang as adapter
from moe_kernels.adapters.serving import experts

pytestmark = pytest.mark.slow


def first_of_two(checkpoint):
    with sglang_rig.as_rank(0, "ep"):
        return sglang_dispatch.loaded(checkpoint)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_one_rank_beside_an_idle_peer(mode, kind):
    """A prefill and a decode. On a GPU the decode is replayed from a CUDA graph, if the mode allows one."""
    checkpoint, given, fresh = Checkpoint(kind), routed_inputs(9), routed_inputs(9, seed=1)

    def check(got, x, weights, ids):
        sent = all_to_all.as_sent(x, KINDS[kind])
        checkpoint.check(got, checkpoint.experts(sent, weights, all_to_all.first_ranks(ids)))

    with connected(mode, IdlePeer()):
        layer = first_of_two(checkpoint)
        check(sglang_dispatch.call(layer, *given, is_prefill=True), *given)
        decode = functools.partial(sglang_dispatch.call, layer, is_prefill=False)
        if DEVICE == "cuda" and mode != "normal":
            decode = captured(decode, *given)
        check(decode(*fresh), *fresh)
    assert layer.quant_method.served.backend == BACKEND


@pytest.mark.parametrize(("dispatcher", "is_prefill"), [("none", True), ("deepep", True), ("deepep", False)])
def test_the_kernels_learn_how_many_rows_to_expect(dispatcher, is_prefill):
    function = "fused_experts" if is_prefill else "batched_experts"
    with connected("auto", IdlePeer(), moe_a2a_backend=dispatcher):
        layer = first_of_two(Checkpoint("bf16"))
        with mock.patch.object(experts, function, wraps=getattr(experts, function)) as call:
            sglang_dispatch.call(layer, *routed_inputs(8), is_prefill=is_prefill)
    if is_prefill:
        assert call.call_args.kwargs["expert_map"].tolist() == [0, 1, 2, 3, -1, -1, -1, -1]
        assert any(buffer is call.call_args.kwargs["expert_map"] for buffer in layer.buffers())
    else:
        assert call.call_args.kwargs["expected_rows"] == 2 * 8 * TOP_K // EXPERTS + 1


_DTYPE = "deepep_dispatcher_output_dtype"


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "reason"),
    [
        (
            "bf16",
            {},
            {"apply_router_weight_on_input": True},
            "weights on the input, which low-latency dispatch",
        ),
        ("fp8-block", {}, {"no_combine": True}, "deepep with no_combine"),
        ("fp8-block", {_DTYPE: "nvfp4"}, {}, "tokens dispatched in nvfp4"),
    ],
)
def test_what_cannot_work_stays_with_sglang(kind, arguments, options, reason):
    with connected("low_latency", **arguments):
        layer = sglang_rig.build(Checkpoint(kind), **options)
    assert type(layer.quant_method).__module__.startswith("sglang.") and layer.runner_backend.is_deep_gemm()
    assert layer.deprecate_flag and f"1 left to SGLang ({reason}" in adapter.explain(layer)


@pytest.mark.parametrize(
    ("setting", "arguments", "said"),
    [
        (("ENABLE_JIT_DEEPGEMM", False), {}, "left to SGLang (deepep without DeepGEMM"),
        (("DEEPGEMM_SCALE_UE8M0", True), {_DTYPE: "fp8"}, "left to SGLang (fp8 tokens under packed e8m0"),
    ],
)
def test_deepgemms_settings_bind_the_dispatcher(setting, arguments, said):
    with (
        connected("normal", **arguments),
        mock.patch(f"sglang.srt.layers.deep_gemm_wrapper.{setting[0]}", setting[1]),
    ):
        assert said in adapter.explain(sglang_rig.build(Checkpoint("fp8-block")))


def test_a_16_bit_server_that_stays_with_sglang_gets_a_runner_that_follows_deepep(caplog):
    with connected("low_latency", enable_single_batch_overlap=True):
        layer = sglang_rig.build(Checkpoint("bf16"))
    assert "all are left to SGLang (single-batch overlap" in caplog.text
    assert layer.runner_backend.is_deep_gemm() and layer.deprecate_flag


def test_where_scales_would_come_packed_the_tokens_come_in_bf16():
    checkpoint, given = Checkpoint("fp8-block"), routed_inputs(9)
    with connected("normal"), mock.patch("sglang.srt.layers.deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0", True):
        layer = sglang_dispatch.loaded(checkpoint)
        checkpoint.check(sglang_dispatch.call(layer, *given, is_prefill=True), checkpoint.experts(*given))
    assert not layer.quant_method.served.arrivals[0].fp8_group


def test_a_layer_that_its_model_changes_is_built_again_for_sglangs_runner():
    from moe_kernels.adapters.sglang.hooks import _build_model

    def model():
        layer = sglang_rig.build(Checkpoint("bf16"))
        layer.post_expert_norm = torch.nn.Tanh()
        return torch.nn.Sequential(layer)

    with connected("auto"):
        built = _build_model(model)
    assert built[0].runner_backend.is_deep_gemm()
    assert "1 left to SGLang (the layer's post_expert_norm)" in adapter.explain(built)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return all_to_all.two_ranks("sglang_dispatch_rank.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("mode", "kind"), rank.CASES)
def test_two_ranks_get_their_own_tokens_results(ranks, mode, kind):
    all_to_all.check(ranks, f"{mode} {kind}", MODES[mode], rank.CASES[mode, kind])


@pytest.mark.parametrize("name", rank.SETTINGS)
def test_other_dispatchers_and_the_users_choice_of_dtype(ranks, name):
    mode, kind, in_fp8, *_ = rank.SETTINGS[name]
    all_to_all.check(ranks, name, MODES[mode], in_fp8, is_foreseen=in_fp8 == KINDS[kind])


def test_weights_on_the_input_are_ours_to_apply(ranks):
    all_to_all.check(ranks, "on the input", MODES["normal"], True, is_foreseen=False)


@pytest.mark.parametrize("kind", KINDS)
def test_redundant_experts_move_between_the_ranks(ranks, kind):
    assert all_to_all.check_moved(ranks, f"moved {kind}") == (kind == "deepseek-v4")


def test_one_ranks_scales_decide_the_layout_of_both(ranks):
    assert not all_to_all.check_moved(ranks, "moved between layouts")
