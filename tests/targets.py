"""A back end on a device, and seeded layers for it.

Every distinct problem costs `cutlass` a build, so tests stay with the default layer where they can.
"""

import os
from dataclasses import dataclass

import oracle
import pytest
import torch

from moe_kernels import Activation, Declined, ExpertWeights, FusedMoE, Routing, reference, workspace_bytes
from moe_kernels.cutlass import chips
from moe_kernels.formats.fragments import Inexact
from moe_kernels.spec.weights import repack

CHIP = chips.in_use(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
TOP_2 = Routing(2)
_FP8_SAMPLE = 12  # tokens
_MARGIN = 256  # elements on either side of a buffer that must come back untouched


@dataclass(frozen=True)
class Target:
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}_{self.device}"

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    @property
    def simulated(self):
        return (self.backend, self.device) == ("cutlass", "cpu")

    @property
    def lacks_fp8(self):
        return self.backend == "cutlass" and not CHIP.has_fp8

    @property
    def has_hoppers_kernels(self):
        return self.backend == "cutlass" and CHIP.has_wgmma

    @property
    def or_fallback(self):
        """The back end to ask for where `cutlass` may decline."""
        return "auto" if self.backend == "cutlass" else self.backend

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randn(self, *shape, **options):
        return oracle.randn(*shape, device=self.device, **options)

    def case(self, format="dense", shape=(8, 128, 128), *, routing=TOP_2, activation=oracle.SILU, **options):
        """`shape` is (E, H, I). Options go to `oracle.random_experts` or else to the layer."""
        own = {
            name: options.pop(name) for name in ("dtype", "bias", "interleaved", "seed") if name in options
        }
        w13, w2 = oracle.random_experts(format, *shape, gated=activation.gated, device=self.device, **own)
        dtype = own.get("dtype", torch.bfloat16)
        return self.case_of(w13, w2, routing=routing, activation=activation, dtype=dtype, **options)

    def case_of(self, w13, w2, *, routing=TOP_2, activation=oracle.SILU, dtype=torch.bfloat16, **options):
        layer = FusedMoE(w13, w2, routing, activation=activation, **({"backend": self.backend} | options))
        allowed = oracle.tolerance(w13.format, options.get("activation_precision"))
        return Case(self, layer, w13, w2, activation, dtype, allowed)


@dataclass
class Case:
    """A layer beside the weights it was made from, in the checkpoint layout."""

    target: Target
    layer: FusedMoE
    w13: ExpertWeights
    w2: ExpertWeights
    activation: Activation
    dtype: torch.dtype
    allowed: float

    def inputs(self, tokens, seed=0):
        """(x, logits)"""
        experts, hidden, _ = self.w2.shape
        x = self.target.randn(tokens, hidden, seed=100 + seed, dtype=self.dtype)
        return x, self.target.randn(tokens, experts, seed=200 + seed)

    def run(self, x, *routed, **options):
        """Takes logits, or weights and ids. Output and scratch start as NaN, between margins."""
        top_k = self.layer.routing.top_k if len(routed) == 1 else routed[1].shape[-1]
        size = workspace_bytes(self.w13, self.w2, x.shape[:-1].numel(), top_k)
        scratch = torch.full((size + 2 * _MARGIN,), 255, dtype=torch.uint8, device=x.device)
        results = x.new_full((x.numel() + 2 * _MARGIN,), torch.nan)
        out = results[_MARGIN:-_MARGIN].view(x.shape)
        call = self.layer if len(routed) == 1 else self.layer.experts
        assert call(x, *routed, out=out, workspace=scratch[_MARGIN:-_MARGIN], **options) is out
        for margin in (slice(_MARGIN), slice(-_MARGIN, None)):
            assert results[margin].isnan().all() and (scratch[margin] == 255).all()
        return out

    def expected(self, x, *routed, **token_ids):
        routing, norm = self.layer.routing, self.layer.expert_norm
        weights, ids = oracle.route(routing, *routed, **token_ids) if len(routed) == 1 else routed
        return oracle.experts(
            x, self.w13, self.w2, weights, ids, self.activation, routing.weight_input, norm=norm
        )

    def check(self, x, *routed, **token_ids):
        """The rounding error of one narrow 8-bit token varies too much, so several calls are pooled."""
        calls = -(-_FP8_SAMPLE // len(x)) if self.w13.format == "fp8" or self.allowed > 0.01 else 1
        samples = [x, *(x.roll(shift, 1) for shift in range(1, calls))]
        results = [self.run(sample, *routed, **token_ids) for sample in samples]
        expected = [self.expected(sample, *routed, **token_ids) for sample in samples]
        oracle.assert_close(torch.cat(results), torch.cat(expected), self.allowed)
        return results[0]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def formats(*built):
    """Parametrises over every format, of which only these are worth a build."""
    return pytest.mark.parametrize("format", [f if f in built else exhaustive(f) for f in oracle.FORMATS])


def repack_on_the_cpu(monkeypatch):
    """Has the torch back end, which reads every layout, repack as the cutlass one does."""

    def prepare(weights, for_fp8):
        try:
            return repack(weights, for_fp8)
        except Inexact as reason:
            raise Declined(str(reason)) from reason

    monkeypatch.setattr(reference.FAMILY, "prepare", prepare)


def capture(call):
    """(graph, its output), after one eager call."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


def assert_steady(graph, y, want, turn_to, replays):
    """After `turn_to(i)`, a replay leaves `want[i]` in `y`, while another stream competes for the chip."""
    busy, square = torch.cuda.Stream(), oracle.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    changed = torch.zeros_like(y, dtype=torch.bool)
    torch.cuda.synchronize()
    for step in range(replays):
        if step % 8 == 0:
            with torch.cuda.stream(busy):
                square @ square
        turn_to(which := step * step // 7 % len(want))
        graph.replay()
        changed |= y != want[which]
    torch.cuda.synchronize()
    assert not changed.any()


every_format = formats(*oracle.FORMATS)

TORCH = Target("torch", "cpu")
_wrong_gpu = chips.wrong_device(torch.device("cuda")) if torch.cuda.is_available() else None
_CUTLASS = pytest.param(
    Target("cutlass", "cuda"),
    marks=[pytest.mark.gpu, pytest.mark.skipif(bool(_wrong_gpu), reason=str(_wrong_gpu))],
)
GPU_TARGETS = [_CUTLASS, pytest.param(Target("triton", "cuda"), marks=pytest.mark.gpu)]
_no_interpreter = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)
_no_chip = pytest.mark.skipif(
    CHIP.has_wgmma, reason="the simulator needs MOE_KERNELS_CHIP to name a chip without wgmma"
)
_SIMULATED = pytest.param(Target("cutlass", "cpu"), marks=[pytest.mark.slow, _no_chip])
on_our_kernels = pytest.mark.parametrize("target", [_SIMULATED, _CUTLASS], ids=str)
EVERY_TARGET = [
    TORCH,
    _SIMULATED,
    pytest.param(Target("triton", "cpu"), marks=[pytest.mark.slow, _no_interpreter]),
    *GPU_TARGETS,
]
