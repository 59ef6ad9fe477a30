"""The same bits on any stream, thread and device, in another process, and in any batch."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
import torch
from targets import assert_steady, capture, formats

from moe_kernels import Routing, grouped_mm
from moe_kernels.runtime import dispatch, runner

SOME_FORMATS = formats("dense", "fp8-block", "nvfp4")


@SOME_FORMATS
def test_two_side_streams(gpu_target, format):
    case = gpu_target.case(format)
    inputs = [case.inputs(tokens, seed=tokens) for tokens in (4, 200)]
    want = [case.check(*pair) for pair in inputs]
    streams, got = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(100):
        for stream, (x, logits), y in zip(streams, inputs, want, strict=True):
            with torch.cuda.stream(stream):
                late = torch.full_like(x, torch.nan)
                torch.cuda._sleep(200_000)  # work sent to any other stream would read the NaN
                got.append((case.layer(late.copy_(x), logits), y))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in got)


def test_four_threads_starting_cold(target, monkeypatch):
    if target.interpreted:
        pytest.skip("Triton's interpreter is not thread-safe")
    monkeypatch.setattr(runner, "_runners", {})
    monkeypatch.setattr(dispatch, "_kernels", {})
    case = target.case()
    inputs = [case.inputs(tokens, seed=tokens) for tokens in (1, 4, 40, 70)]
    rounds = 100 if target.device == "cuda" else 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: [case.layer(*pair) for _ in range(rounds)], inputs))
    for pair, outputs in zip(inputs, results, strict=True):
        want = case.check(*pair)
        assert all(torch.equal(y, want) for y in outputs)


def test_grouped_mm_as_a_threads_first_use_of_the_gpu(gpu_target):
    weights, _ = oracle.random_experts("dense", device="cuda")
    a, offs = gpu_target.randn(40, 128, dtype=torch.bfloat16), gpu_target.tensor(range(5, 45, 5), torch.int32)
    want = grouped_mm(a, weights, offs, backend=gpu_target.backend)
    out = torch.empty_like(want)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(grouped_mm, a, weights, offs, out=out, backend=gpu_target.backend).result()
    assert torch.equal(out, want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(gpu_target):
    case = gpu_target.case()
    x, logits = case.inputs(70)
    want = case.check(x, logits)
    y = case.layer.to("cuda:1")(x.to("cuda:1"), logits.to("cuda:1"))
    assert y.device.index == 1 and torch.cuda.current_device() == 0 and torch.equal(y.cpu(), want.cpu())


def digests(target, calls):
    shape, tokens = ((64, 2048, 256), 512) if target.device == "cuda" else ((16, 64, 32), 40)
    case = target.case(shape=shape, routing=Routing(8))
    inputs = case.inputs(tokens)
    outputs = [case.check(*inputs)] + [case.layer(*inputs) for _ in range(calls - 1)]
    return {hashlib.sha256(y.view(torch.uint8).cpu().numpy()).hexdigest() for y in outputs}


def test_repeated_calls(target):
    assert len(digests(target, 2 if target.interpreted else 50)) == 1


@pytest.mark.slow
def test_another_process(target):
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    simulate = "import pytest, simulator.family; simulator.family.install(pytest.MonkeyPatch()); "
    program = (
        f"import sys; sys.path[:0] = {folders!r}; from targets import Target; {simulate * target.simulated}"
        f"from {Path(__file__).stem} import digests; print(*digests({target!r}, 1))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert {printed.split()[-1]} == digests(target, 1)


@SOME_FORMATS
@pytest.mark.parametrize("invariant", [False, True])
def test_one_token_in_different_batches(target, format, invariant):
    case = target.case(format, batch_invariant=invariant)
    token, token_logits = case.inputs(1, seed=1)
    alone = case.check(token, token_logits)
    for tokens in (7, 64, 257) + (5000,) * (target.device == "cuda"):
        x, logits = case.inputs(tokens)
        x[[0, -1]], logits[[0, -1]] = token, token_logits
        y = case.check(x, logits)[[0, -1]]
        assert (case.layer.routing(logits)[1][[0, -1]] == case.layer.routing(token_logits)[1]).all()
        assert not invariant or (y == alone).all()


def test_batch_invariance_covers_the_router_and_the_shared_expert(target):
    shared = torch.nn.Linear(128, 128, device=target.device, dtype=torch.bfloat16).requires_grad_(False)
    case = target.case(router=target.randn(8, 128) / 11, shared_expert=shared, batch_invariant=True)
    x, _ = case.inputs(130)
    y = case.layer(x)
    for rows in (slice(0), slice(1), slice(60, 67), slice(129, 130)):
        assert torch.equal(case.layer(x[rows]), y[rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "tokens", "options"),
    [
        ("dense", 4, {}),
        ("dense", 200, {}),
        ("fp8-block", 8, {}),
        ("fp8-block", 64, {}),
        ("nvfp4", 2, {}),  # down starts beside up
        ("nvfp4", 40, {}),
        ("fp8-block", 600, {"shape": (128, 2048, 256), "routing": Routing(8)}),  # down combines
    ],
)
def test_soak(gpu_target, format, tokens, options, combining):
    """140,000 replays in all, with changing routing, beside a stream that competes for the chip."""
    case = gpu_target.case(format, **options)
    x, logits = case.inputs(tokens)
    routings = [case.inputs(tokens, seed=seed)[1] for seed in range(16)]
    routings[0][:, :2] += 20
    want = [case.check(x, routing) for routing in routings]
    graph, y = capture(lambda: case.layer(x, logits))
    assert_steady(graph, y, want, lambda which: logits.copy_(routings[which]), 20_000)
