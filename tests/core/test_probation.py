"""On a GPU that the tests have not run on, a kernel is checked before it serves. Here every device is one."""

import dataclasses

import oracle
import pytest
import torch
from targets import TORCH, every_format, on_our_kernels

from moe_kernels import (
    Activation,
    Declined,
    ExpertLoRA,
    ExpertNorm,
    Routing,
    SharedExpert,
    fused_experts,
    fused_moe,
    reference,
)
from moe_kernels.runtime import dispatch, probation, runner
from moe_kernels.spec.family import Family
from moe_kernels.spec.problems import LayerProblem

IS_DUE = probation.is_due


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """The problems whose kernels were checked."""
    problems, check = [], probation.check
    monkeypatch.setattr(probation, "is_due", lambda device: True)
    monkeypatch.setattr(
        probation, "check", lambda problem, kernel: problems.append(problem) or check(problem, kernel)
    )
    for module, name in ((dispatch, "_kernels"), (dispatch, "_failed"), (runner, "_runners")):
        monkeypatch.setattr(module, name, {})
    return problems


@pytest.fixture
def as_triton(monkeypatch):
    """Puts the reference in Triton's place, with a `fault` after each call, or `misread` tokens."""

    def install(fault, misread=lambda tokens: tokens):
        class Kernel(reference.experts.Layer):
            def __call__(self, tokens, stacks, out, workspace):
                super().__call__(misread(tokens), stacks, out, workspace)
                fault(out)

        family, stock = Family(kernels={LayerProblem: Kernel}, takes_lora=True), dispatch._families
        monkeypatch.setattr(
            dispatch, "_families", lambda name, place: [family] if name == "triton" else stock(name, place)
        )

    return install


def raising(error):
    def fault(_):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda out: out[1:].mul_(1.05), "a row is 5"),
        (lambda out: out[-1].zero_(), "it is wrong"),
        (lambda out: out[32:, 0].fill_(torch.nan), "a row is nan"),
        (raising(RuntimeError("out of resources\nand more")), "(RuntimeError: out of resources)"),
    ],
)
def test_a_wrong_kernel_leaves_the_layer_to_the_next_back_end(fault, cause, as_triton, checked):
    as_triton(fault)
    for _ in range(2):
        case = TORCH.case(backend="auto")
        case.check(*case.inputs(40))
        explained = case.layer.explain()
        assert (
            case.layer.backend == "torch" and "failed a check on this GPU" in explained and cause in explained
        )
    with pytest.raises(Declined, match="failed a check"):
        TORCH.case(backend="triton")
    assert len(checked) == 1


def test_only_a_kernel_that_rounds_to_fp4_gets_that_bound(as_triton):
    as_triton(lambda out: out.mul_(1.2))
    assert TORCH.case("nvfp4", backend="auto", activation_precision="fp4").layer.backend == "torch"


def test_a_right_kernel_is_checked_once_and_the_random_state_is_kept(as_triton, checked):
    as_triton(lambda out: None)
    state = torch.get_rng_state()
    assert [TORCH.case(backend="auto").layer.backend for _ in range(2)] == ["triton"] * 2
    assert len(checked) == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_expanded_weights_can_be_checked(dimension, as_triton, checked):
    as_triton(lambda out: None)
    w13, w2 = oracle.random_experts("dense")
    case = TORCH.case_of(w13.map(lambda t: t.narrow(dimension, 0, 1).expand_as(t)), w2, backend="triton")
    case.check(*case.inputs(4))
    assert 0 in checked[0].w13.strides


def test_a_lack_of_memory_is_no_verdict(as_triton):
    as_triton(raising(torch.OutOfMemoryError()))
    with pytest.warns(UserWarning, match="no room to check"):
        assert TORCH.case(backend="auto").layer.backend == "triton"


@pytest.fixture
def tried(target, as_triton):
    """The reference is never checked, so it takes Triton's place."""
    if target != TORCH:
        return target
    as_triton(lambda out: None)
    return dataclasses.replace(target, backend="triton")


@every_format
def test_every_format_passes(tried, format, checked):
    assert tried.case(format).layer.backend == tried.backend and checked


def test_every_recipe_passes_whatever_the_default_dtype(tried, checked):
    bias, table = tried.randn(8), tried.tensor([[0, 1], [2, 7]])
    torch.set_default_dtype(torch.bfloat16)
    try:
        tried.case(
            routing=Routing(2, scoring="sigmoid", groups=4, top_groups=2, bias=bias, weight_input=True)
        )
        tried.case(routing=Routing(2, table=table, expert_scale=bias), expert_norm=ExpertNorm())
        tried.case("mxfp4", activation=Activation("swiglu_oai"), bias=True, interleaved=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(checked) == 3


def test_a_shard_and_the_callers_ids_pass(tried, checked):
    weights = oracle.random_experts("dense", 2, 128, 128, device=tried.device)
    x, expert_map = tried.randn(1, 128, dtype=torch.bfloat16), tried.tensor([-1] * 30 + [0, 1])
    fused_moe(x, tried.randn(1, 32), *weights, Routing(2), expert_map=expert_map, backend=tried.backend)
    fused_experts(x, *weights, tried.randn(1, 3), tried.tensor([[0, 1, -1]]), backend=tried.backend)
    assert [problem.routing and problem.routing.experts for problem in checked] == [32, None]


@on_our_kernels
def test_a_kernel_that_takes_a_shared_expert_along_is_checked_with_one(target, checked):
    shared = SharedExpert(*oracle.random_experts("dense", 1, 128, 256, device=target.device))
    case = target.case(shared_expert=shared)
    case.layer(*case.inputs(1))
    assert checked[-1].shared is not None and "apart" not in case.layer.explain()

    kernel = dispatch.untuned_kernel(checked[-1], "cutlass")

    def without_its_gate(tokens, *others):
        kernel(dataclasses.replace(tokens, shared=tokens.shared._replace(gate=None)), *others)

    with pytest.raises(Declined, match="it is wrong"):
        probation.check(checked[-1], without_its_gate)


def adapted_call(case):
    lora = ExpertLoRA(*oracle.random_factors(case.w13, case.w2, 1, 16))
    return case.layer(*case.inputs(1), lora=lora, lora_ids=case.target.tensor([0]))


def test_a_problem_with_adapters_is_checked_too(tried, checked):
    adapted_call(tried.case())
    assert [problem.lora_rank for problem in checked] == [0, 16]


def without(*places):
    """Drops these of the adapters' six tensors."""

    def change(tokens):
        kept = [None if place in places else factor for place, factor in enumerate(tokens.lora._tensors())]
        return {"lora": ExpertLoRA._of(kept, 2)}

    return change


@pytest.mark.parametrize(
    "change",
    [
        without(0, 1),
        without(2, 3),
        without(4, 5),
        lambda tokens: {"lora_ids": tokens.lora_ids.clamp(min=0)},
        lambda tokens: {"lora_ids": tokens.lora_ids.clamp(max=0)},
    ],
    ids=["no gate", "no up", "no down", "adapts all", "one adapter"],
)
def test_a_kernel_that_is_wrong_only_with_adapters_is_caught(change, as_triton):
    as_triton(lambda out: None, lambda t: dataclasses.replace(t, **change(t)) if t.lora else t)
    case = TORCH.case(backend="triton")
    with pytest.raises(Declined, match="it is wrong"):
        adapted_call(case)


@pytest.mark.parametrize(
    ("capability", "named", "hip", "capturing", "due"),
    [
        ((9, 0), "", None, False, False),
        ((9, 0), "sm_80", None, False, True),
        ((8, 9), "", None, False, True),
        ((9, 0), "", "7.0", False, True),
        ((8, 0), "", None, True, False),
    ],
)
def test_which_gpus_are_checked(capability, named, hip, capturing, due, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_CHIP", named)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert (IS_DUE(torch.device("cuda")), IS_DUE(torch.device("cpu"))) == (due, False)
