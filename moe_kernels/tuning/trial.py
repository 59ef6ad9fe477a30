"""What the tuner's child process does: checks and times settings on seeded weights."""

import functools
import gc
import math
import os
import signal
import statistics
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import torch

from .. import measure
from ..common.errors import Declined
from ..common.memory import made_current
from ..formats.base import CHECKPOINT
from ..formats.fragments import FP8_LAYOUT
from ..formats.scales import Scaling
from ..measure.timing import Inputs
from ..reference.routing import route
from ..runtime import dispatch
from ..runtime.tuned import Setting
from ..spec.family import Kernel
from ..spec.norm import ExpertNorm
from ..spec.problems import LayerProblem
from ..spec.projection import Projection
from ..spec.tokens import Scored
from ..spec.weights import ExpertWeights, allocate, repack


def seeded_weights(spec: Projection, device: torch.device) -> ExpertWeights:
    """Weights of this `spec()` that keep the variance of their input."""
    format, std = spec.traits, spec.k**-0.5
    scaling = next(iter(format.variants.values()), Scaling())
    if format.has_free_groups:
        scaling = Scaling("block", (1, spec.group))
    with device:
        weights = allocate(spec)
        for expert in range(spec.experts):
            parts = {"data": std * torch.randn(spec.n, spec.k), "bias": 0.1 * torch.randn(spec.n)}
            parts |= {"input_scale": torch.tensor(0.1), "zero_point": torch.tensor(format.zero_point)}
            if format.encode is not None:
                parts |= format.encode(parts["data"], scaling)
            for name, stack in weights.tensors().items():
                if name == format.float_scale:  # of any granularity
                    parts[name] = parts[name].mean() * (0.5 + torch.rand(stack.shape[1:]))
                stack[expert] = parts[name]
    return weights if spec.layout == CHECKPOINT else repack(weights, spec.layout == FP8_LAYOUT)


class Bench:
    """One problem's weights."""

    def __init__(self, problem: LayerProblem) -> None:
        torch.manual_seed(0)
        self._problem = problem
        self._weights = [seeded_weights(spec, problem.device) for spec in (problem.w13, problem.w2)]
        biased = problem.routing is not None and problem.routing.has_bias
        self._bias = 0.01 * torch.randn(problem.w2.experts, device=problem.device) if biased else None
        self._norm = None if problem.norm_eps is None else ExpertNorm(problem.norm_eps)
        self._inputs = functools.lru_cache(1)(self._make_inputs)

    def _run(self, kernel: Kernel, x: torch.Tensor, logits: torch.Tensor, out: torch.Tensor) -> None:
        kernel(Scored(x, None, logits, self._bias, norm=self._norm), self._weights, out, None)

    def _make_inputs(self, tokens: int) -> tuple[Inputs, torch.Tensor]:
        """Enough to keep the weights out of L2, some experts more popular; and the first one's answer."""
        problem, inputs = self._problem, []
        torch.manual_seed(tokens)
        with problem.device:
            popularity = 0.3 * torch.randn(problem.w2.experts)
            for _ in range(max(2, min(16, 8192 // tokens)) if problem.device.type == "cuda" else 1):
                x = torch.randn(tokens, problem.w2.n).to(problem.dtype)
                inputs.append((x, torch.randn(tokens, len(popularity)) + popularity, torch.empty_like(x)))
        expected = torch.empty_like(x, dtype=torch.float32)
        self._run(dispatch.untuned_kernel(problem, "torch"), *inputs[0][:2], expected)
        return inputs, expected

    def _is_decided(self, logits: torch.Tensor) -> torch.Tensor:
        """For each token, whether its experts are too far ahead for a rounding to choose others."""
        spec, nudge = self._problem.routing, 1e-3 * torch.randn_like(logits)
        assert spec is not None
        first, second = (route(spec, logits + step, self._bias)[1].sort().values for step in (nudge, -nudge))
        return (first == second).all(1)

    def _checked_timer(self, setting: Setting, tokens: int) -> Callable[[], float]:
        problem, (inputs, expected) = self._problem, self._inputs(tokens)
        run = functools.partial(self._run, setting.kernel(problem, tokens, dispatch.untuned_kernel))
        out = inputs[0][2].fill_(math.nan)
        run(*inputs[0])
        is_rounded = bool(problem.input_precision(problem.w13) or problem.input_precision(problem.w2))
        # Row by row, so that one wrong row cannot hide among many. Single rows vary, hence twice the bound.
        norms = expected.norm(dim=1)
        errors = (out - expected).norm(dim=1) / norms.clamp(min=norms.mean())
        error = (errors * self._is_decided(inputs[0][1])).max().item()
        if not error <= 2 * measure.error_bound(fp8=is_rounded):
            raise Declined(f"it is wrong: a row is {error:.1%} from float32")
        is_loop = setting.backend == "torch"  # which is slow, and reads its ids on the host
        return measure.timer(run, inputs[:1] if is_loop else inputs, graph=not is_loop)

    def seconds(self, settings: Sequence[Setting], tokens: int, samples: int) -> list[float]:
        """The settings take turns, so that a drifting clock treats them alike."""
        self._inputs(tokens)
        timers = [self._checked_timer(setting, tokens) for setting in settings]
        turns = [[sample() for sample in timers] for _ in range(samples)]
        return [statistics.median(times) for times in zip(*turns, strict=True)]


def serve(connection: Connection) -> None:
    """Answers each request with (seconds or a reason, whether this process can go on)."""
    bench, current = None, None
    while True:
        try:
            problem, limit, *request = connection.recv()
        except EOFError:
            return
        signal.alarm(math.ceil(limit) + 10)  # ends a hang even if the parent has been killed
        try:
            with made_current(problem.device):
                if bench is None or problem != current:
                    bench = None
                    gc.collect()  # frees its weights first
                    bench, current = Bench(problem), problem
                connection.send((bench.seconds(*request), True))
        except Declined as reason:
            connection.send((str(reason), True))
        except Exception as error:  # a CUDA error lasts as long as the process
            connection.send((f"it crashed: {type(error).__name__}: {error}".partition("\n")[0], False))
            os._exit(1)
        signal.alarm(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
