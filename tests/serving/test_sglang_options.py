"""Every option of SGLang's layer is classified, and one that is not leaves the layer to SGLang."""

import dataclasses
from pathlib import Path

import pytest
import sglang_rig
import torch
from expert_checkpoints import BACKEND, DEVICE, KINDS, Checkpoint
from framework_source import arguments, set_by_models, set_on_self
from sglang_rig import build, call, load, routed_inputs
from targets import repack_on_the_cpu

from moe_kernels import Activation
from moe_kernels.adapters import sglang as adapter
from moe_kernels.adapters.serving.options import attributes, members

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _started():
    sglang_rig.start()


def assert_left(layer, reason, runner="triton"):
    assert type(layer.quant_method).__module__.startswith("sglang.")
    assert layer.runner_backend.value == runner
    assert layer.runner is None or layer.runner.runner_backend.value == runner
    assert f"1 left to SGLang ({reason}" in adapter.explain(layer)


def test_every_option_is_classified():
    from sglang.srt import models
    from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher import deepep, mooncake
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import TopKOutputFormat
    from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

    from moe_kernels.adapters.sglang import known

    folders = [Path(folder) for folder in models.__path__]
    passed = arguments(DispatchMoeRunnerCore.run_from_dispatch) - {"dispatch_output", "quant_info"}
    added = set_by_models(folders, "(?<!shared_)experts") | set_on_self(FusedMoE) | set_on_self(DeepEPMoE)
    dispatched = (
        deepep.DeepEPNormalDispatchOutput,
        deepep.DeepEPLLDispatchOutput,
        mooncake.MooncakeDispatchOutput,
    )
    found = {
        known.ARGUMENTS: arguments(FusedMoE.__init__),
        known.CONFIG: {field.name for field in dataclasses.fields(MoeRunnerConfig)}
        | set_by_models(folders, "runner_config"),
        known.ADDITIONS: added - set(attributes(build(Checkpoint("bf16")))) | {"forward"},
        known.METHOD: set(members(FusedMoEMethodBase)),
        known.CALL: {*StandardDispatchOutput._fields, *passed} - {"runner_config"},
        known.DISPATCHED: passed.union(*(kind._fields for kind in dispatched)) - {"runner_config"},
    }
    assert not {(table.owner, name) for table, names in found.items() for name in names ^ table.classified}
    assert [format.name for format in TopKOutputFormat] == ["STANDARD", "BYPASSED", "PACKED"]


def test_the_options_of_ordinary_models_are_served():
    from sglang.srt.layers.moe.utils import RoutingMethodType

    checkpoint, given = Checkpoint("fp8-block"), routed_inputs(9)
    layer = build(
        checkpoint,
        routing_method_type=RoutingMethodType.DeepSeekV3,
        enable_qwen35_fp8_deferred_finalize=True,
        allow_fp8_blockwise_tail=True,
        serves_fused_mxfp4=False,
        uses_expert_location=False,
        reduce_results=True,
        inplace=False,
    )
    layer.forward, layer._minimax_activation = layer.forward, "swiglu"
    assert load(layer, checkpoint).quant_method.served.backend == BACKEND
    checkpoint.check(call(layer, *given), checkpoint.experts(*given))


def test_an_unknown_argument_is_served_only_at_its_default(monkeypatch):
    from moe_kernels.adapters.sglang import known

    monkeypatch.setattr(known.ARGUMENTS, "accepted", known.ARGUMENTS.accepted - {"reduce_results"})
    assert build(Checkpoint("bf16"), reduce_results=False).runner_backend.value == "moe_kernels"
    assert_left(build(Checkpoint("bf16"), reduce_results=True), "FusedMoE's reduce_results")


def test_an_unknown_hook_counts_once_a_method_overrides_it(monkeypatch):
    from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    monkeypatch.setattr(FusedMoEMethodBase, "after_gemm", lambda *_: None, raising=False)
    assert build(Checkpoint("bf16")).runner_backend.value == "moe_kernels"
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "after_gemm", lambda *_: 1, raising=False)
    assert_left(build(Checkpoint("bf16")), "the method's after_gemm")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("moe_runner_config", "gemm1_alpha", 3.0, "the gated activation silu"),
        ("moe_runner_config", "use_tp_all_gather_activation", True, "MoeRunnerConfig's use_tp_all"),
        ("moe_runner_config", "gain", 2.0, "MoeRunnerConfig's gain"),
        ("", "post_expert_norm", torch.nn.Tanh(), "the layer's post_expert_norm"),
        ("quant_method", "finalize", print, "the layer's finalize"),
    ],
)
def test_a_layer_that_its_model_changes_goes_back(owner, name, value, reason, monkeypatch):
    checkpoint = Checkpoint("bf16")
    layer, strict = build(checkpoint), build(checkpoint)
    for each in (layer, strict):
        setattr(getattr(each, owner) if owner else each, name, value)
    assert_left(load(layer, checkpoint), reason)
    monkeypatch.setenv("MOE_KERNELS_STRICT", "1")
    with pytest.raises(RuntimeError, match=f"MOE_KERNELS_STRICT.*{reason}"):
        load(strict, checkpoint)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_can_go_back(kind, monkeypatch):
    """SGLang's processing needs its compiled kernels, so it is only seen to be called."""
    checkpoint, processed = Checkpoint(kind), []
    layer = build(checkpoint)
    layer.new_option, stock = True, type(layer.quant_method).__bases__[-1]
    monkeypatch.setattr(stock, "process_weights_after_loading", lambda _, layer: processed.append(layer))
    runner = "marlin" if kind in ("modelopt-nvfp4", "ct-nvfp4") else "triton"
    assert_left(load(layer, checkpoint), "the layer's new_option", runner)
    assert processed == [layer]


@pytest.mark.skipif(DEVICE != "cpu", reason="SGLang's kernels are absent")
def test_a_layer_that_went_back_runs():
    checkpoint, (x, weights, ids) = Checkpoint("bf16"), routed_inputs(9)
    layer, given = build(checkpoint), (x, weights.clamp(max=1), ids.clamp(min=0).long())
    layer.new_option = True
    assert_left(load(layer, checkpoint), "the layer's new_option")
    checkpoint.check(call(layer, *given), checkpoint.experts(*given))


def test_the_log_names_what_sent_a_layer_back(caplog):
    from moe_kernels.adapters.sglang.hooks import _build_model

    checkpoint = Checkpoint("bf16")
    model = _build_model(lambda: torch.nn.ModuleList([build(checkpoint), build(checkpoint)]))
    model[1].new_option = True
    for layer in model:
        load(layer, checkpoint)
    assert caplog.text.count("serves 1 of 2 MoE layers") == 1
    assert "1 left to SGLang (the layer's new_option)" in caplog.text


def test_a_parameter_that_we_would_not_read_leaves_the_layer(monkeypatch):
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def create_weights(self, layer, stock=UnquantizedFusedMoEMethod.create_weights, **sizes):
        stock(self, layer, **sizes)
        layer.w2_gain = torch.nn.Parameter(torch.ones(8))

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "create_weights", create_weights)
    assert_left(load(build(Checkpoint("bf16")), Checkpoint("bf16")), "the parameters w2_gain")


def test_a_later_change_that_we_can_follow_is_followed():
    checkpoint, given = Checkpoint("bf16", activation=Activation("silu", limit=0.5)), routed_inputs(9)
    layer = build(checkpoint)
    layer.moe_runner_config.swiglu_limit, layer.moe_runner_config.routed_scaling_factor = 0.5, 2.5
    checkpoint.check(call(load(layer, checkpoint), *given), 2.5 * checkpoint.experts(*given))


@pytest.mark.parametrize("repacked", [False, True])
@pytest.mark.parametrize("kind", ["modelopt-nvfp4", "ct-nvfp4", "bf16"])
def test_inklings_rows_alternate_for_modelopt_nvfp4_alone(kind, repacked, monkeypatch):
    from sglang.srt.layers.quantization.modelopt_quant import deinterleave_w13
    from sglang.srt.model_loader.loader import DefaultModelLoader

    if repacked:
        repack_on_the_cpu(monkeypatch)
    layer, given = build(Checkpoint(kind)), routed_inputs(9)
    layer.inference_moe_w13_interleaved = True
    for checkpoint in (Checkpoint(kind), Checkpoint(kind, seed=1)):  # the second is an update
        DefaultModelLoader.restore_weights_before_loading(layer, torch.device(DEVICE))
        sglang_rig._fill(layer, checkpoint)
        for parameter in (layer.w13_weight, layer.w13_weight_scale) if kind == "modelopt-nvfp4" else ():
            halves = parameter.data.view(torch.uint8)
            alternating = torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)
            assert torch.equal(deinterleave_w13(alternating), halves)
            halves.copy_(alternating)
        DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
        checkpoint.check(call(layer, *given), checkpoint.experts(*given))
        assert layer.quant_method.served.backend == BACKEND


@pytest.mark.parametrize("kind", ["bf16", "modelopt-nvfp4"])
def test_inkling_counts_as_served_only_where_it_calls_the_layer(kind):
    from sglang.srt.configs.inkling import InklingModelConfig
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.models.inkling_common.moe import InklingMoE

    from moe_kernels.adapters.sglang.hooks import _build_model

    sizes = {"hidden_size": 256, "intermediate_size": 256, "n_routed_experts": 8, "num_experts_per_tok": 2}
    config = InklingModelConfig(**sizes, n_shared_experts=0)
    with set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
        block = _build_model(InklingMoE, config, 0, quant_config=sglang_rig.quant_config(kind))
    if kind == "bf16":
        assert_left(block.experts, "Inkling's own kernel reads these weights")
    else:
        assert "serves 1 of 1" in adapter.explain(block)


def test_nothing_that_comes_with_a_call_is_dropped():
    from sglang.srt.layers.moe.token_dispatcher.standard import GatheredMxfp8Scale
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    checkpoint, (x, weights, ids) = Checkpoint("bf16"), routed_inputs(9)
    layer, chosen = load(build(checkpoint), checkpoint), StandardTopKOutput(weights, ids, None)
    checkpoint.check(layer(x, chosen, (x, x)), checkpoint.experts(x, weights, ids))
    with pytest.raises(RuntimeError, match="cannot apply hidden_states_scale"):
        layer(x, chosen, GatheredMxfp8Scale(x))
    given = layer.dispatcher.dispatch(x, chosen), layer.quant_method, layer.moe_runner_config
    with pytest.raises(RuntimeError, match="cannot apply hooks"):
        layer.runner.runner_core.run_from_dispatch(*given, hooks=object())
    with pytest.raises(RuntimeError, match="cannot apply tuple"):
        layer(x, (weights, ids))
