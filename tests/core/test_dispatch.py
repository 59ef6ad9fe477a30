"""Which back end serves, and how the user finds out."""

import warnings

import oracle
import pytest
import torch
from targets import TOP_2, TORCH, Target

from moe_kernels import FusedMoE, fused_experts, fused_moe, grouped_mm, reference
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass import families
from moe_kernels.jit import cache, toolchain
from moe_kernels.reference.experts import Layer
from moe_kernels.runtime import dispatch, runner
from moe_kernels.spec.family import Family
from moe_kernels.spec.problems import LayerProblem


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    monkeypatch.delenv("MOE_KERNELS_BACKEND", raising=False)
    monkeypatch.setattr(runner, "_runners", {})
    monkeypatch.setattr(dispatch, "_kernels", {})
    dispatch._warn_once.cache_clear()


def test_the_cpu_is_served_without_a_warning_and_explained():
    with warnings.catch_warnings():
        warnings.simplefilter("error", dispatch.FallbackWarning)
        case = TORCH.case(backend="auto")
        case.check(*case.inputs(4))
    running, cutlass, triton = case.layer.explain(tokens=4).splitlines()
    assert running.startswith("torch: ") and "bfloat16, top-2" in running
    assert cutlass.startswith("cutlass declined: ") and triton.startswith("triton declined: ")


def test_a_back_end_asked_for_by_name_raises_its_reason():
    case = TORCH.case(backend="auto")
    (x, logits), w13, w2 = case.inputs(4), case.w13, case.w2
    reason = case.layer.explain().splitlines()[1].removeprefix("cutlass declined: ")
    for demand in (
        lambda: FusedMoE(w13, w2, TOP_2, backend="cutlass"),
        lambda: fused_moe(x, logits, w13, w2, TOP_2, backend="cutlass"),
        lambda: fused_experts(x[:0], w13, w2, *TOP_2(logits[:0]), backend="cutlass"),
        lambda: grouped_mm(x.expand(8, -1, -1), w2, backend="cutlass"),
    ):
        with pytest.raises(Declined, match="the cutlass back end cannot serve this") as raised:
            demand()
        assert reason in str(raised.value)


def test_the_environment_stands_in_for_auto_only(monkeypatch):
    case = TORCH.case()
    arguments = *case.inputs(4), case.w13, case.w2, TOP_2
    want = fused_moe(*arguments)
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "cutlass")
    with pytest.raises(Declined, match="cutlass"):
        fused_moe(*arguments)
    assert torch.equal(fused_moe(*arguments, backend="torch"), want)
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "torch")
    assert "declined" not in TORCH.case(backend="auto").layer.explain()
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"MOE_KERNELS_BACKEND: expected one of .*got 'fastest'"):
        fused_moe(*arguments)


def test_one_build_serves_logits_ids_functions_and_every_token_count(monkeypatch):
    built = []
    monkeypatch.setitem(reference.FAMILY.kernels, LayerProblem, lambda p: built.append(p) or Layer(p))
    case = TORCH.case("nvfp4")
    for dtype, builds in ((torch.bfloat16, 1), (torch.float16, 2)):
        for tokens in (1, 50):
            x, logits = case.inputs(tokens)
            case.layer.experts(x.to(dtype), *TOP_2(logits))
            case.layer(x.to(dtype), logits)
            fused_experts(x.to(dtype), case.w13, case.w2, *TOP_2(logits), backend="torch")
        assert len(built) == builds


def test_explain_follows_a_call_that_falls_further(monkeypatch):
    def bf16_only(problem):
        if problem.dtype != torch.bfloat16:
            raise Declined("it needs bf16")
        return Layer(problem)

    picky = Family(kernels={LayerProblem: bf16_only})
    monkeypatch.setattr(
        dispatch, "_families", lambda name, _: [reference.FAMILY if name == "torch" else picky]
    )
    case = TORCH.case("nvfp4", backend="auto")
    assert case.layer.explain().startswith("cutlass: ")
    x, logits = case.inputs(4)
    case.check(x.half(), logits)
    assert (
        "torch: a float32 loop over experts (float16, top-2)\ncutlass declined: it needs bf16"
        in case.layer.explain()
    )
    assert "in chunks of at most 65536 tokens" in case.layer.explain(tokens=10**6)


def test_a_back_ends_families_are_asked_in_order_and_the_one_for_this_chip_gives_the_reason(monkeypatch):
    def decline(_):
        raise Declined("too wide")

    other_chip = Family(kernels={LayerProblem: Layer}, wrong_chip=lambda _: "another chip")
    asked = [Family(kernels={}), other_chip]
    monkeypatch.setattr(dispatch, "_families", lambda *_: asked)
    for reason, added in (
        ("another chip", Family(kernels={LayerProblem: decline})),
        ("too wide", reference.FAMILY),
    ):
        with pytest.raises(Declined, match=reason):
            TORCH.case(backend="cutlass")
        asked.append(added)
    case = TORCH.case(backend="cutlass")
    case.check(*case.inputs(4))


def test_weights_are_not_repacked_for_kernels_that_cannot_be_had(monkeypatch, tmp_path):
    def no_nvcc(arch):
        raise Declined("no nvcc")

    monkeypatch.setattr(families.own(torch.device("cpu")), "wrong_chip", lambda device: None)
    monkeypatch.setattr(toolchain, "find_nvcc", no_nvcc)
    monkeypatch.setattr(cache, "readable_folders", lambda: [tmp_path])
    monkeypatch.delenv("MOE_KERNELS_PREBUILT", raising=False)
    weights = oracle.random_weights("nvfp4", 2, 128, 128)
    assert weights.prepare() is weights
    assert weights.prepare(backend="cutlass").layout == "fragments"
    with monkeypatch.context() as patch:
        patch.setenv("MOE_KERNELS_PREBUILT", str(tmp_path))
        assert weights.prepare().layout == "fragments"
    (tmp_path / "built-earlier.so").touch()
    assert weights.prepare().layout == "fragments"


@pytest.mark.gpu
def test_a_shape_that_cutlass_declines_warns_once_and_is_right():
    target = Target("auto", "cuda")
    with pytest.warns(
        dispatch.FallbackWarning, match="falls back to its triton back end .cutlass: "
    ) as caught:
        for _ in range(2):
            case = target.case(shape=(3, 50, 21))
            case.check(*case.inputs(4))
    assert sum(warning.category is dispatch.FallbackWarning for warning in caught) == 1
    reason = case.layer.explain().splitlines()[1].removeprefix("cutlass declined: ")
    with pytest.raises(Declined) as raised:
        target.case(shape=(3, 50, 21), backend="cutlass")
    assert case.layer.backend == "triton" and reason in str(raised.value)


@pytest.mark.hopper
@pytest.mark.gpu
def test_scales_that_cutlass_cannot_decode_exactly_go_elsewhere():
    w13, w2 = oracle.random_experts("mxfp4", device="cuda")
    w2.scale[3, 0, 0] = 5
    with pytest.warns(dispatch.FallbackWarning, match="block scales of expert 3"):
        case = Target("auto", "cuda").case_of(w13, w2)
    case.check(*case.inputs(4))
    assert case.layer.backend == "triton" and case.layer.w13.layout == "checkpoint"
