"""One entrant on one case, in a process of its own: it is built, checked, then timed on request."""

import hashlib
import logging
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from . import reference
from .cases import DEVICE, ON_GPU, Case
from .entrants import Entrant
from .inputs import calls
from .ours import Unserved
from .reference import Inputs
from .weights import random_layer

TURN_MS = 25  # long against the clock's resolution, short against the GPU's power limiter
BURST = 20  # eager calls: so few that the launch queue never fills


def capture(forward: Callable, inputs: list[Inputs], pool: object) -> tuple[Callable[[], None], torch.Tensor]:
    """A function that makes all the calls, and the tensor in which it leaves the last one's result."""
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            for call in inputs:
                out = forward(*call)
        return graph.replay, out
    out = forward(*inputs[-1])

    @torch.inference_mode()
    def replay() -> None:
        for call in inputs:
            out.copy_(forward(*call))

    return replay, out


def digest(rows: torch.Tensor) -> str:
    return hashlib.sha256(rows.contiguous().view(torch.uint8).cpu().numpy()).hexdigest()[:16]


def prepare(case: Case, entrant: Entrant, token_counts: list[int]) -> tuple[dict, dict]:
    """Per token count: the graph, with all that it points to; and the error, floor and digest."""
    with DEVICE:
        layer = random_layer(case)
        inputs = {tokens: calls(layer, tokens) for tokens in token_counts}
        floors = {tokens: reference.floor_us(layer, batch) for tokens, batch in inputs.items()}
        last_calls = [batch[-1] for batch in inputs.values()]
        wanted = dict(zip(inputs, reference.answers(layer, last_calls), strict=True))
        torch.cuda.empty_cache()
        forward = entrant.build(layer)
    del layer
    torch.cuda.empty_cache()
    graphs, facts, pool = {}, {}, torch.cuda.graph_pool_handle() if ON_GPU else None
    for tokens in sorted(token_counts, reverse=True):  # the largest first: workspaces never regrow
        forward(*(t.clone() for t in inputs[tokens][0]))
        replay, out = capture(forward, inputs[tokens], pool)
        out.fill_(math.nan)
        replay()
        out = reference.valid_rows(case, out, inputs[tokens][-1])
        graphs[tokens] = replay, inputs[tokens], forward
        facts[tokens] = {"error": reference.error(out, wanted[tokens]), "floor_us": floors[tokens]}
        if entrant.is_ours:
            facts[tokens]["digest"] = digest(out)
    return graphs, facts


def replay_ms(replay: Callable[[], None], repeats: int) -> float:
    if not ON_GPU:
        begin = time.perf_counter()
        for _ in range(repeats):
            replay()
        return 1e3 * (time.perf_counter() - begin) / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()
    start.record()
    for _ in range(repeats):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def host_us(forward: Callable, call: Inputs) -> float:
    """The time until an eager call returns: the median of one turn's bursts. It leaves the GPU idle."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    forward(*call)
    wait()
    samples, end = [], time.perf_counter() + TURN_MS / 1e3
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(BURST):
            forward(*call)
        samples.append((time.perf_counter() - start) / BURST)
        wait()
    return 1e6 * statistics.median(samples)


def serve(case: Case, entrant: Entrant, token_counts: list[int], pipe: Connection) -> None:
    """Sends (facts, our version) or why it cannot start. Then answers each ("us" or "host_us", tokens)."""
    logging.disable(logging.WARNING)
    try:
        with torch.inference_mode():
            graphs, facts = prepare(case, entrant, token_counts)
        pipe.send((facts, sys.modules["moe_kernels"].__version__ if entrant.is_ours else None))
    except Exception as failure:
        pipe.send(str(failure) if isinstance(failure, Unserved) else traceback.format_exc(-6))
        return
    while True:
        figure, tokens = pipe.recv()
        replay, inputs, forward = graphs[tokens]
        if figure == "host_us":
            with torch.inference_mode():
                pipe.send(host_us(forward, inputs[0]))
        else:
            repeats = math.ceil(TURN_MS / replay_ms(replay, 1))
            pipe.send(1e3 * replay_ms(replay, repeats) / len(inputs))
