"""Integer, mxfp8, W4A8 and online formats through SGLang's real layer and loader."""

import dataclasses
import weakref

import pytest
import sglang_rig
import torch
from expert_checkpoints import BACKEND, ON_OTHER_CHIPS, Checkpoint, addresses, held_bytes, precision
from quantizer_kinds import IN_BOTH, gptq, is_online, packed
from sglang_rig import build, call, load, routed_inputs, shards
from targets import repack_on_the_cpu

from moe_kernels.adapters import sglang as adapter

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _started():
    sglang_rig.start()


def check(layer, checkpoint):
    given = routed_inputs(9)
    assert layer.quant_method.served.backend == BACKEND
    checkpoint.check(call(layer, *given), checkpoint.experts(*given))


def assert_left(layer, reason):
    assert type(layer.quant_method).__module__.startswith("sglang.")
    assert f"1 left to SGLang ({reason}" in adapter.explain(layer)


@pytest.mark.parametrize(
    ("kind", "repacked"),
    [(kind, True) for kind in IN_BOTH] + [(kind, False) for kind in ("ct-int4-row", "awq", "wna16-gptq-v1")],
)
def test_every_value_arrives_and_an_update_keeps_every_address(kind, repacked, monkeypatch):
    if repacked:
        repack_on_the_cpu(monkeypatch)
    layer = load(build(checkpoint := Checkpoint(kind)), checkpoint)
    served = layer.quant_method.served
    before = addresses(served, layer), held_bytes(layer)
    if not is_online(kind):
        load(layer, checkpoint := Checkpoint(kind, seed=1))
    load(layer, None)  # every tensor goes back to the loader's form, and is read again
    checkpoint.check_held(served, layer)
    check(layer, checkpoint)
    assert (addresses(served, layer), held_bytes(layer)) == before


# At 384, the ranks meet inside a group of 128.
@pytest.mark.parametrize(
    ("kind", "intermediate", "split"),
    [(kind, 256, "tp") for kind in IN_BOTH]
    + [(kind, 384, "tp") for kind in ("ct-int4-g128", "ct-w4a8", "w4afp8", "gptq-int4", "awq")]
    + [(kind, 256, "ep") for kind in ("ct-int4-g32", "wna16-awq")],
)
def test_the_shards_of_two_ranks_add_up(kind, intermediate, split):
    checkpoint, given = Checkpoint(kind, intermediate=intermediate), routed_inputs(9)
    first, second = (call(layer, *given) for layer in shards(checkpoint, split))
    checkpoint.check(first + second, checkpoint.experts(*given))


@pytest.mark.parametrize(
    ("kind", "remedy"), [("w4afp8", "inside an update session"), ("online-fp8", "cannot be updated")]
)
def test_an_update_that_would_be_misread_raises(kind, remedy):
    layer = load(build(checkpoint := Checkpoint(kind)), checkpoint)
    with pytest.raises(RuntimeError, match=remedy):
        sglang_rig._fill(layer, Checkpoint(kind, seed=1))
    check(layer, checkpoint)


@pytest.mark.parametrize(
    ("kind", "flag", "wanted"),
    [("gpt-oss", "default", "16bit"), ("gpt-oss", "fp8", "fp8"), ("deepseek-v4", "bf16", "16bit")],
)
def test_mxfp4_follows_the_users_precision(kind, flag, wanted):
    sglang_rig.start(flashinfer_mxfp4_moe_precision=flag)
    layer = load(build(checkpoint := Checkpoint(kind)), checkpoint)
    assert precision(layer.quant_method.served, layer) == wanted


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": gptq(desc_act=True)}, "groups in the order of activations (desc_act)"),
        ({"kind": packed(4, 128, actorder="group")}, "groups in the order of activations"),
        ({"kind": packed(4, 128, symmetric=False)}, "zero points, which SGLang does not load"),
        (
            {"kind": "gptq-int4", "gemm1_alpha": 1.7, "gemm1_clamp_limit": 7},
            "int4 weights under an activation",
        ),
    ],
)
def test_other_schemes_get_sglangs_marlin(options, reason):
    layer = build(Checkpoint("bf16"), **options)
    assert_left(layer, reason)
    assert layer.runner_backend.is_marlin()


def test_sglang_itself_cannot_load_the_zero_points_of_compressed_tensors():
    checkpoint = Checkpoint("ct-int4-zp")
    with pytest.raises(RuntimeError, match="size of tensor"):
        sglang_rig._fill(build(checkpoint), checkpoint)


@pytest.mark.parametrize(("kind", "format"), [("awq", "int4"), ("mxfp4", "mxfp4")])
def test_a_loader_of_processed_weights_keeps_sglangs_method(kind, format, monkeypatch):
    monkeypatch.delenv("MOE_KERNELS_BACKEND", raising=False)
    sglang_rig.start(load_format="sharded_state")
    assert_left(build(Checkpoint(kind)), f"{format} weights under --load-format sharded_state")


@pytest.mark.parametrize("kind", ["wna16-gptq-v1", "wna16-gptq-v2"])
def test_gptqs_extreme_zero_points_are_served_only_where_their_meaning_is_certain(kind):
    checkpoint = Checkpoint(kind)
    weights = checkpoint.projections["down_proj"]
    zero_point = weights.zero_point.clone()
    zero_point[-1, :4, 0] = zero_point.new_tensor([15, 0, 0, 15])
    checkpoint.projections["down_proj"] = dataclasses.replace(weights, zero_point=zero_point)
    layer = load(build(checkpoint), checkpoint)
    if kind.endswith("v1"):
        assert_left(layer, "the weights: ValueError('a GPTQ v1 zero point is stored as 15")
    else:
        checkpoint.check_held(load(layer, None).quant_method.served, layer)


@pytest.mark.parametrize(
    ("kind", "runner"),
    [
        *((kind, "triton") for kind in ("ct-int4-g32", "ct-w8a8", "wna16-awq", "online-fp8")),
        *((kind, "marlin") for kind in ("ct-int8-g128", "gptq-int4", "awq")),
        *((kind, None) for kind in ("ct-w4a8", "w4afp8")),
    ],
)
def test_a_layer_goes_back_as_it_was_loaded(kind, runner, monkeypatch):
    """SGLang's processing needs its compiled kernels, so it is only seen to be called."""
    layer, processed = build(Checkpoint(kind)), []
    layer.new_option, stock = True, type(layer.quant_method).__bases__[-1]
    monkeypatch.setattr(stock, "process_weights_after_loading", lambda _, layer: processed.append(layer))
    assert_left(load(layer, None), "the layer's new_option")
    assert processed == [layer] and getattr(layer.runner_backend, "value", None) == runner


@pytest.mark.parametrize("kind", ["modelopt-mxfp8", "deepseek-v4"])
def test_a_model_that_changes_such_a_layer_is_built_again(kind):
    from moe_kernels.adapters.sglang.hooks import _build_model

    checkpoint, built = Checkpoint(kind), []

    def changing():
        assert all(earlier() is None for earlier in built)  # its memory is free again
        model = torch.nn.ModuleList([build(checkpoint, layer_id=number) for number in range(2)])
        model[1].new_option = True
        built.extend(weakref.ref(parameter) for parameter in model.parameters())
        return model

    model = _build_model(changing)
    assert_left(model[1], "the layer's new_option")
    check(load(model[0], checkpoint), checkpoint)
    assert "serves 1 of 1" in adapter.explain(build(checkpoint, layer_id=1))


def test_a_method_that_holds_other_tensors_is_left(monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    def create_weights(self, layer, stock=Fp8MoEMethod.create_weights, **sizes):
        stock(self, layer, **sizes)
        layer.w13_weight.data = layer.w13_weight.data.to(torch.float8_e5m2)

    monkeypatch.setattr(Fp8MoEMethod, "create_weights", create_weights)
    assert_left(build(Checkpoint("fp8-block")), "weights held as w13_weight float8_e5m2 [8, 512, 256]")


def test_familiar_tensors_that_sglangs_loader_fills_in_its_own_way_are_left():
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sglang_rig, "quant_config", lambda _: Mxfp4Config(is_checkpoint_mxfp4_serialized=False))
        assert_left(build(Checkpoint("bf16")), "quantisation to mxfp4 by SGLang's loader")


@pytest.mark.parametrize("kind", ["modelopt-mxfp8", "deepseek-v4"])
def test_a_layer_that_no_runner_could_take_back_says_so(kind):
    layer = build(Checkpoint(kind))
    layer.new_option = True
    with pytest.raises(RuntimeError, match=r"new_option.*Choose another --moe-runner-backend"):
        load(layer, None)


@pytest.mark.parametrize(("kind", "capability", "reason"), ON_OTHER_CHIPS)
def test_a_layer_that_we_might_slow_down_stays_unless_the_user_insists(kind, capability, reason, monkeypatch):
    from sglang.srt.runtime_context import override_platform

    monkeypatch.delenv("MOE_KERNELS_BACKEND", raising=False)
    with override_platform(is_cuda=True, device_capability=capability):
        line = adapter.explain(build(Checkpoint(kind)))
        assert (f"1 left to SGLang ({reason}" if reason else "serves 1 of 1") in line
        monkeypatch.setenv("MOE_KERNELS_BACKEND", "triton")
        assert "serves 1 of 1" in adapter.explain(build(Checkpoint(kind)))
