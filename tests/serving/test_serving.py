"""What the two adapters share, and their entry points. Needs neither framework."""

import abc
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import families
import oracle
import pytest
import torch
from expert_checkpoints import addresses, held_bytes
from targets import repack_on_the_cpu

import moe_kernels_plugins
from moe_kernels import Activation, Routing, reference
from moe_kernels.adapters.serving import amd, groups, hooks, policy, speed, storage
from moe_kernels.adapters.serving.experts import ServedExperts, check_limits
from moe_kernels.adapters.serving.forecast import TESTED_FAMILIES
from moe_kernels.adapters.serving.parameters import Parameters
from moe_kernels.adapters.serving.schemes import Scheme
from moe_kernels.common.errors import Declined
from moe_kernels.jit import cache, toolchain
from moe_kernels.runtime import dispatch
from moe_kernels.spec.arrival import PLAIN, Arrival
from moe_kernels.spec.family import Family
from moe_kernels.spec.problems import LayerProblem

Base = abc.ABCMeta("Base", (abc.ABC,), {})  # as the frameworks' methods have
ROUTING = Routing(2)
X, LOGITS = oracle.randn(5, 96, dtype=torch.bfloat16), oracle.randn(5, 4, seed=1)


def random_experts(format, seed=0):
    """Neither width fills the blocks of the repacked layout."""
    return oracle.random_experts(format, 4, 96, 160, bias=True, seed=seed)


def loaded(projections):
    """A module with the parameters of a framework's layer."""
    layer, suffixes = (
        torch.nn.Module(),
        {"data": "weight", "scale": "weight_scale", "global_scale": "weight_scale_2"},
    )
    for prefix, weights in zip(("w13", "w2"), projections, strict=True):
        for field, tensor in weights.tensors().items():
            parameter = torch.nn.Parameter(tensor.clone(), requires_grad=False)
            layer.register_parameter(f"{prefix}_{suffixes.get(field, field)}", parameter)
    return layer


def serve(layer, format, precision=None, **others):
    options = {
        "dtype": torch.bfloat16,
        "activation": oracle.SILU,
        "activation_precision": precision,
        "weight_input": False,
        "batch_invariant": False,
    }
    projections = (Parameters(layer, prefix, Scheme(format)) for prefix in ("w13", "w2"))
    return ServedExperts(*projections, name="layers.3", **options, **others)


def update(layer, served, projections):
    served.restore(layer)
    for name, parameter in loaded(projections).named_parameters():
        getattr(layer, name).data.copy_(parameter)


@pytest.fixture(autouse=True)
def _repacking(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "torch")
    repack_on_the_cpu(monkeypatch)


@pytest.mark.parametrize("format", ["dense", "nvfp4", "mxfp4"])
def test_one_copy_stays_in_one_place_through_an_update(format):
    layer, new = loaded(random_experts(format)), random_experts(format, seed=1)
    served = serve(layer, format)
    served.prepare(layer, 2, ROUTING, 4)
    before = addresses(served, layer)
    update(layer, served, new)
    served.prepare(layer, 2, ROUTING, 4)
    assert oracle.error(served.moe(layer, X, LOGITS, ROUTING), oracle.moe(X, LOGITS, *new, ROUTING)) < 0.01
    assert addresses(served, layer) == before
    assert held_bytes(layer) < 1.001 * sum(weights.nbytes for weights in served.weights(layer))


def test_an_update_works_after_the_parameters_were_moved():
    layer, new = loaded(random_experts("nvfp4")), random_experts("nvfp4", seed=1)
    served = serve(layer, "nvfp4")
    served.prepare(layer, 2)
    for parameter in layer.parameters():
        parameter.data = parameter.data.clone()
    update(layer, served, new)
    served.prepare(layer, 2)
    assert oracle.error(served.moe(layer, X, LOGITS, ROUTING), oracle.moe(X, LOGITS, *new, ROUTING)) < 0.01


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_moving_the_repacked_weights_frees_their_old_memory(format):
    layer = loaded(random_experts(format))
    serve(layer, format).prepare(layer, 2)
    before = held_bytes(layer)
    layer.w13_weight.data = layer.w13_weight.data.clone()
    assert held_bytes(layer) == before


def test_a_call_before_or_during_loading_raises():
    layer = loaded(random_experts("nvfp4"))
    served = serve(layer, "nvfp4")
    with pytest.raises(RuntimeError, match="before its weights were loaded"):
        served.moe(layer, X, LOGITS, ROUTING)
    served.prepare(layer, 2)
    served.restore(layer)
    with pytest.raises(RuntimeError, match="w13_weight is being reloaded"):
        served.moe(layer, X, LOGITS, ROUTING)


def test_an_update_that_needs_another_layout_raises():
    layer, new = loaded(random_experts("mxfp4")), random_experts("mxfp4", seed=1)
    served = serve(layer, "mxfp4")
    served.prepare(layer, 2)
    new[0].scale[0, 0, 0] -= 40
    update(layer, served, new)
    with pytest.raises(Declined, match=r"layers\.3: .*another layout"):
        served.prepare(layer, 2)


def test_one_line_counts_the_layers_by_their_fate(caplog, monkeypatch):
    monkeypatch.delenv("MOE_KERNELS_BACKEND")
    layer = loaded(random_experts("dense"))
    served = serve(layer, "dense")
    served.prepare(layer, 2)
    policy.report(logging.getLogger("test"), "vLLM", [served, "LoRA", served, "two\nlines", "LoRA"])
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.message.startswith(
        f"moe_kernels serves 2 of 5 MoE layers: 2 on {served.backend} (cutlass: "
    )
    assert record.message.endswith("), 2 left to vLLM (LoRA), 1 left to vLLM (two lines)")
    assert policy.summary("vLLM", []) == "moe_kernels serves 0 of 0 MoE layers"


@pytest.mark.parametrize(
    "layer", [(torch.float64, 8, 2), (torch.bfloat16, 4096, 2), (torch.bfloat16, 64, 33)]
)
def test_layers_beyond_our_limits_are_left_before_any_weight_exists(layer):
    with pytest.raises(policy.Unserved):
        check_limits(*layer)


@pytest.mark.parametrize("bases", [(Base,), (type("Plain", (), {}), Base)], ids=["abstract", "plain-first"])
def test_a_method_is_taken_over_whatever_its_first_base(bases):
    stock = type(Base)("Stock", bases, {"owner": "theirs"})
    method = stock()
    hooks.take_over(method, type(Base)("Mixin", (Base,), {"owner": "ours"}))
    assert (method.owner, type(method).__name__) == ("ours", "Stock")
    hooks.let_go(method)
    assert type(method) is stock


@pytest.mark.parametrize(
    ("group", "shard", "count"), [(128, 256, 1), (128, 192, 2), (128, 96, 4), (-1, 48, 1)]
)
def test_a_cut_group_is_divided_no_further_than_needed(group, shard, count):
    scheme = Scheme("int4", grouping=SimpleNamespace(group_size=group))
    assert groups.repeats(scheme, 256, 768, shard) == count


@pytest.mark.parametrize("sizes", [(256, 768, 48), (192, 768, 768), (256, 320, 160)])
def test_groups_that_no_division_fits_are_left(sizes):
    with pytest.raises(policy.Unserved, match="groups of 128"):
        groups.repeats(Scheme("int4", grouping=SimpleNamespace(group_size=128)), *sizes)


def test_activations_and_formats_are_judged_without_a_framework():
    from moe_kernels.adapters.sglang.activations import activation as in_sglang
    from moe_kernels.adapters.vllm.activations import activation as in_vllm

    assert in_vllm("swiglustep") == in_sglang("silu", clamp=7) == Activation("swiglu_step")
    with pytest.raises(policy.Unserved, match="limit: expected a positive number"):
        in_sglang("silu", clamp=0)  # SGLang would clamp everything to zero
    for format in ("dense", "mxfp4", "nvfp4"):
        outline = loaded(random_experts(format)).to("meta")
        assert storage.recognise(dict(outline.named_parameters())) == format


def test_the_docs_list_the_families_that_are_tested():
    docs = Path(__file__).parents[2] / "docs/serving.md"
    assert f"\n\n{families.table()}\n\n" in docs.read_text(), families.table()


def test_the_check_command_knows_which_families_are_tested():
    assert {name for family in families.FAMILIES for name in family.model_types.split()} == set(
        TESTED_FAMILIES
    )


def test_four_bit_weights_stay_with_the_server_if_no_kernel_can_be_built_or_found(monkeypatch, tmp_path):
    def no_nvcc(arch):
        raise Declined("no nvcc")

    for name in ("MOE_KERNELS_BACKEND", "MOE_KERNELS_PREBUILT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cache, "readable_folders", lambda: [tmp_path])
    monkeypatch.setattr(toolchain, "find_nvcc", no_nvcc)
    with pytest.raises(policy.Unserved, match=r"nvfp4 weights, which would run on triton \(cutlass: no nvcc"):
        speed.check_speed("nvfp4", (9, 0))
    speed.check_speed("fp8", (9, 0))
    speed.check_speed("nvfp4", (9, 0), is_here=False)
    (tmp_path / "cached.so").touch()
    speed.check_speed("nvfp4", (9, 0))


@pytest.mark.parametrize("form", ["adapters", "batched"])
def test_a_back_end_is_chosen_only_if_it_serves_every_form_of_call(form, monkeypatch):
    def plain_only(problem):
        if problem.lora_rank or problem.arrival.batched:
            raise Declined("its kernel failed a check")
        return reference.experts.Layer(problem)

    picky = Family(kernels={LayerProblem: plain_only}, takes_lora=True)
    monkeypatch.setattr(
        dispatch, "_families", lambda name, _: [reference.FAMILY if name == "torch" else picky]
    )
    monkeypatch.delenv("MOE_KERNELS_BACKEND")
    arrivals = (PLAIN, Arrival(batched=True))[: 1 + (form == "batched")]
    served = serve(layer := loaded(random_experts("dense")), "dense", arrivals=arrivals)
    served.prepare(layer, 2, lora_rank=16 * (form == "adapters"))
    assert served.describe().startswith("on torch (cutlass: its kernel failed a check")


def test_a_mistyped_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS", "yes please")
    with pytest.raises(ValueError, match="MOE_KERNELS: expected 0 or 1, got 'yes please'"):
        moe_kernels_plugins.vllm()


def test_without_the_switch_the_entry_points_import_nothing(monkeypatch):
    monkeypatch.delenv("MOE_KERNELS", raising=False)
    program = """
import sys, types, moe_kernels_plugins as plugins
plugins.vllm()
plugins._sglang_published(None, types.SimpleNamespace(moe_runner_backend="auto"), role="scheduler")
assert not {"torch", "moe_kernels", "vllm", "sglang"} & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=Path(moe_kernels_plugins.__file__).parents[1]
    )


def test_a_layer_that_could_not_take_fp8_activations_takes_any_update(repacking_on_the_cpu):
    first, second = random_experts("mxfp4"), random_experts("mxfp4", seed=1)
    first[1].scale[3, 5, 1] -= 16
    served = serve(layer := loaded(first), "mxfp4", "fp8")
    served.prepare(layer, 2)
    assert "fp8 activations" in served.describe()
    update(layer, served, second)
    served.prepare(layer, 2)
    oracle.assert_close(served.moe(layer, X, LOGITS, ROUTING), oracle.moe(X, LOGITS, *second, ROUTING))


@pytest.mark.parametrize(
    ("variable", "value"), [("MOE_KERNELS_BACKEND", "triton"), ("MOE_KERNELS_STRICT", "1")]
)
def test_on_amd_insisting_overrules_the_doubt_about_speed_and_nothing_else(variable, value, monkeypatch):
    monkeypatch.delenv("MOE_KERNELS_BACKEND", raising=False)
    assert not amd.obstacles(True, AITER=True)
    amd.check_format("mxfp4")

    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(policy.Unserved, match=r"^AMD, on which .*MOE_KERNELS_BACKEND overrules this"):
        policy.check_obstacles(amd.obstacles(False, AITER=False))
    monkeypatch.setenv(variable, value)
    policy.check_obstacles(amd.obstacles(False, AITER=False))
    amd.check_format("dense"), amd.check_format("fp8")
    assert amd.request() == "triton"
    with pytest.raises(policy.Unserved, match="AITER on AMD"):
        policy.check_obstacles(amd.obstacles(False, AITER=True))
    with pytest.raises(policy.Unserved, match="an all-to-all dispatcher on AMD"):
        policy.check_obstacles(amd.obstacles(True, AITER=False))
    with pytest.raises(policy.Unserved, match="mxfp4 weights on AMD"):
        amd.check_format("mxfp4")
