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
from ..runtime import dispatch
from ..runtime.seeded import SeededLayer, error_bound
from ..runtime.tuned import Setting
from ..spec.problems import LayerProblem
from ..spec.tokens import LayerTokens

_SLACK = 2  # a row's error over the bound for a whole batch


class Bench:
    """One problem's weights."""

    def __init__(self, problem: LayerProblem) -> None:
        torch.manual_seed(0)
        self._layer, self._inputs = SeededLayer(problem), functools.lru_cache(1)(self._make_inputs)

    def _make_inputs(self, count: int) -> tuple[list[LayerTokens], torch.Tensor]:
        """Enough to keep the weights out of L2, some experts more popular; and the first one's answer."""
        problem = self._layer.problem
        torch.manual_seed(count)
        popularity = 0.3 * torch.randn(problem.w2.experts, device=problem.device)
        batches = max(2, min(16, 8192 // count)) if problem.device.type == "cuda" else 1
        inputs = [self._layer.tokens(count, popularity) for _ in range(batches)]
        return inputs, self._layer.expected(inputs[0])

    def _checked_timer(self, setting: Setting, count: int) -> Callable[[], float]:
        layer, (inputs, expected) = self._layer, self._inputs(count)
        kernel = setting.kernel(layer.problem, count, dispatch.untuned_kernel)
        layer.check(kernel, inputs[0], expected, _SLACK * error_bound(layer.problem))
        is_loop = setting.backend == "torch"  # which is slow, and reads its ids on the host
        calls = [(torch.empty_like(tokens.x), tokens) for tokens in (inputs[:1] if is_loop else inputs)]
        return measure.timer(
            lambda out, tokens: kernel(tokens, layer.weights, out, None), calls, graph=not is_loop
        )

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
