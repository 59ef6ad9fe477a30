"""All of the Blackwell path but its GEMM instructions: on the CPU, and on Hopper by decoding."""

import dataclasses

import oracle
import pytest
import torch

from moe_kernels import Activation, ExpertWeights, Routing
from moe_kernels.cli import blackwell as trials
from moe_kernels.cli import doctor, selftest
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass.stock import blackwell, chip, lists
from moe_kernels.formats.blocks import DENSE, NVFP4
from moe_kernels.reference import blocks as reference
from moe_kernels.runtime import dispatch
from moe_kernels.spec.activation import IDENTITY
from moe_kernels.spec.problems import MatmulProblem, Options, ScaledProblem, layer_problem
from moe_kernels.spec.tokens import Chosen, Grouped, Scored

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]
GPU, ROUTING = torch.device("cuda", 0), Routing(2)


def problem_of(w13, w2, activation=oracle.SILU, weight_input=False, precision="fp4"):
    options = Options(activation, weight_input, precision, False, "cutlass")
    return layer_problem(torch.bfloat16, w13, w2, 2, ROUTING.spec(w2.shape[0]), options)


def run_layer(x, w13, w2, activation=oracle.SILU, weight_input=False, **routed):
    problem, out = problem_of(w13, w2, activation, weight_input), torch.empty_like(x)
    if x.is_cuda:
        layer = blackwell.layer_kernel(problem)
    else:
        products = (ScaledProblem(x.device, NVFP4, torch.uint8, x.dtype, *w.shape[1:]) for w in (w13, w2))
        layer = blackwell.Fp4Layer(problem, reference.Converter(), *map(reference.Matmul, products))
    layer((Scored if "logits" in routed else Chosen)(x, None, **routed), (w13, w2), out, None)
    return out


def rounded(rows):
    """To nvfp4 and back, each row under a global scale of its own."""
    return ExpertWeights.quantize(rows.float()[:, None], "nvfp4").dequantize()[:, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("activation", "interleaved", "weight_input"),
    [
        (oracle.SILU, False, False),
        (Activation("swiglu_oai"), True, False),
        (Activation("relu2", gated=False), False, True),
    ],
)
def test_the_fp4_layer_rounds_each_gemms_input_and_little_else(device, activation, interleaved, weight_input):
    w13, w2 = oracle.random_experts(
        "nvfp4", 4, 96, 160, gated=activation.gated, interleaved=interleaved, bias=True
    )
    if activation.gated:
        w13 = dataclasses.replace(w13, global_scale=w13.global_scale.view(4, -1) * torch.tensor([1.0, 0.4]))
    x = oracle.randn(40, 96).bfloat16()
    weights, ids = oracle.route(ROUTING, oracle.randn(40, 4, seed=1))
    ids[::7, 0], ids[ids == 2] = -1, 9
    want = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(4):
        for slot in range(2):
            if (mine := ids[:, slot] == expert).any():
                weight = weights[mine, slot, None]
                up = oracle.project(w13, expert, rounded(x[mine] * weight if weight_input else x[mine]))
                down = oracle.project(w2, expert, rounded(oracle.activate(activation, up, interleaved)))
                want[mine] += down if weight_input else down * weight
    moved = (w.map(lambda tensor: tensor.to(device)) for w in (w13, w2))
    routed = {"weights": weights.float().to(device), "ids": ids.to(device)}
    got = run_layer(x.to(device), *moved, activation, weight_input, **routed).cpu()
    # The first product is rounded to bf16, which tips a few values of the second's input to the next code.
    assert oracle.error(got, want) < 0.04
    assert oracle.error(got, oracle.experts(x, w13, w2, weights, ids, activation, weight_input)) < 0.25


@pytest.mark.parametrize("device", DEVICES)
def test_no_token_affects_another(device):
    w13, w2 = oracle.random_experts("nvfp4", 4, 96, 160, device=device)
    x, logits = oracle.randn(9, 96, device=device).bfloat16(), oracle.randn(9, 4, seed=1, device=device)
    before = run_layer(x, w13, w2, logits=logits)
    x[0, 0], x[1] = torch.nan, 1e4 * x[1]
    after = run_layer(x, w13, w2, logits=logits)
    assert after[0].isnan().all()
    assert oracle.error(after[2:], before[2:].double()) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_grouped_mm_with_offsets_that_decrease_and_overshoot(device):
    weights = oracle.random_weights("dense", 4, 144, 160, device=device)
    a = oracle.randn(200, 160, device=device).bfloat16()
    problem = MatmulProblem(a.device, a.dtype, a.dtype, weights.spec(), IDENTITY)
    product = ScaledProblem(a.device, DENSE, a.dtype, a.dtype, 144, 160)
    kernel = (
        blackwell.matmul_kernel(problem) if a.is_cuda else blackwell.DenseMatmul(reference.Matmul(product))
    )
    for ends in ([-5, 129, 3, 999], [1, 1, 128, 150]):
        ends, out = torch.tensor(ends, dtype=torch.int32, device=device), a.new_full((200, 144), torch.nan)
        kernel(Grouped(a, ends), [weights], out, None)
        oracle.assert_close(out, oracle.grouped_mm(a, weights, ends))


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        pytest.param("cpu", "torch", marks=pytest.mark.slow),
        pytest.param("cuda", "cutlass", marks=pytest.mark.hopper),
    ],
)
@pytest.mark.parametrize("name", trials.TRIALS)
def test_the_doctors_trials_pass_on_sound_kernels(device, backend, name):
    assert selftest.try_kernel(name, torch.device(device), backend).status == "ok"


def test_one_wrong_row_fails_a_trial(monkeypatch):
    want = torch.ones(100_000, 8)
    got = want.index_fill(0, torch.tensor(5), 0.0)
    monkeypatch.setitem(trials.TRIALS, "groups-bf16", (lambda *_: (got, want), 0.004))
    assert selftest.try_kernel("groups-bf16", torch.device("cpu"), "torch").status == "wrong"


@pytest.fixture
def b200(monkeypatch, tmp_path):
    """A GPU's name and compute capability, and an empty cache. Nothing is ever launched."""
    monkeypatch.setenv("MOE_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA B200")
    try:
        chip.is_checked(GPU)
    except Declined as reason:
        pytest.skip(str(reason))


def test_unchecked_kernels_are_declined_with_the_cure(b200):
    w13, w2 = oracle.random_experts("nvfp4")
    with pytest.raises(Declined, match="run `moe-kernels doctor`"):
        dispatch.untuned_kernel(dataclasses.replace(problem_of(w13, w2), device=GPU), "cutlass")
    with pytest.raises(Declined, match='activation_precision="fp4"'):
        dispatch.untuned_kernel(
            dataclasses.replace(problem_of(w13, w2, precision=None), device=GPU), "cutlass"
        )
    dense = oracle.random_weights("dense", 2, 128, 128).spec()
    with pytest.raises(Declined, match="run `moe-kernels doctor`"):
        dispatch.untuned_kernel(
            MatmulProblem(GPU, torch.bfloat16, torch.bfloat16, dense, IDENTITY), "cutlass"
        )


def test_a_norm_that_must_be_batch_invariant_is_left_to_triton():
    problem = dataclasses.replace(problem_of(*oracle.random_experts("nvfp4")), norm_eps=1e-6)
    assert dispatch.foresee(problem, (10, 0), "cutlass").backend == "cutlass"
    with pytest.raises(Declined, match="its norm is not batch-invariant"):
        dispatch.foresee(dataclasses.replace(problem, batch_invariant=True), (10, 0), "cutlass")


def test_lists_take_the_sm80_kernel_until_the_check(b200):
    assert lists.choose(GPU, torch.float16, None)[0].arch == 80
    chip.record_check(GPU, passed=True)
    assert lists.choose(GPU, torch.float16, None)[0].arch == 100


def test_a_check_holds_for_one_model_of_gpu(b200, monkeypatch):
    chip.record_check(GPU, passed=True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GB200")
    assert not chip.is_checked(GPU)


def test_the_doctor_opens_the_gate_only_if_every_trial_passes(b200, monkeypatch):
    for worst, opened in (("ok", True), ("wrong", False), ("ok", True), ("declined", False)):

        def run_checks(backend, names, *_, worst=worst):
            return [selftest.Check(backend, name, worst if name == "list-fp8" else "ok") for name in names]

        monkeypatch.setattr(doctor, "run_checks", run_checks)
        assert [check.format for check in doctor._try_blackwell(GPU, 1)] == list(trials.TRIALS)
        assert chip.is_checked(GPU) == opened


def test_other_machines_have_no_trials():
    assert doctor._try_blackwell(torch.device("cpu"), 1) == []
