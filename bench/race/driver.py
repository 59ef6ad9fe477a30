"""Starts a wave of lanes together, then gives them turns."""

import contextlib
import multiprocessing
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from multiprocessing.connection import Connection

from .cases import CASES
from .entrants import Entrant
from .lane import TURN_MS, serve
from .results import Row

Lane = tuple[str, Entrant]  # the name of a case, and who runs it
MOST_HOST_TOKENS = 512  # beyond that the GPU's time hides the host's


def judged(row: Row) -> Row:
    case = CASES[row["case"]]
    return row | {"set": case.set, "format": case.format, "right": row["error"] <= case.tolerance}


def label(lane: Lane) -> str:
    return f"{lane[1].name} on {lane[0]}"


def take_turns(pipes: dict[Lane, Connection], figure: str, tokens: int, rounds: int) -> dict[Lane, float]:
    """The median of each lane that lived through all rounds."""
    times: dict[Lane, list[float]] = {lane: [] for lane in pipes}
    for lane in list(times) * rounds:
        if figure == "us":
            time.sleep(TURN_MS / 1e3)  # lets the power limiter forget the previous entrant
        with contextlib.suppress(EOFError, ConnectionError):
            pipes[lane].send((figure, tokens))
            times[lane].append(pipes[lane].recv())
    return {lane: statistics.median(samples) for lane, samples in times.items() if len(samples) == rounds}


def race(lanes: list[Lane], options: Namespace) -> Iterator[tuple[list[Row], dict[str, str]]]:
    """For each case, the rows of the lanes that finished, and the version of each checkout of ours."""
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    counts = {case: options.tokens or list(CASES[case].token_counts) for case, _ in lanes}
    try:
        for case, entrant in lanes:
            pipes[case, entrant], theirs = context.Pipe()
            worker = context.Process(target=serve, args=(CASES[case], entrant, counts[case], theirs))
            worker.start()
            workers.append(worker)
            theirs.close()
        start, ready, versions = time.monotonic(), {}, {}
        for (lane, pipe), worker in zip(pipes.items(), workers, strict=True):
            reply, left = "its process died", max(0, start + options.patience - time.monotonic())
            with contextlib.suppress(EOFError):
                reply = pipe.recv() if pipe.poll(left) else "not ready in time"
            if isinstance(reply, str):
                worker.kill()
                print(f"{label(lane)} did not start: {reply[-2000:]}", flush=True)
                continue
            ready[lane], version = reply
            if version:
                versions[Entrant("moe_kernels", lane[1].checkout).name] = version
            print(f"{label(lane)} ready after {time.monotonic() - start:.0f} s", flush=True)
        for case, its_counts in counts.items():
            its_pipes = {lane: pipes[lane] for lane in ready if lane[0] == case}
            yield time_case(its_pipes, ready, its_counts, options), versions
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def time_case(
    pipes: dict[Lane, Connection], facts: dict[Lane, dict], counts: list[int], options: Namespace
) -> list[Row]:
    turns = [("us", tokens) for tokens in counts]
    turns += [("host_us", tokens) for tokens in counts if options.host and tokens <= MOST_HOST_TOKENS]
    for figure, tokens in turns:
        asked = [lane for lane in pipes if figure == "us" or lane[1].is_ours]
        medians = take_turns({lane: pipes[lane] for lane in asked}, figure, tokens, options.rounds)
        for lane in asked:
            if lane in medians:
                facts[lane][tokens][figure] = medians[lane]
            else:
                print(f"{label(lane)} died at {tokens} tokens", flush=True)
                del pipes[lane]
    return [
        judged({"case": case, "entrant": entrant.name, "tokens": tokens} | facts[case, entrant][tokens])
        for case, entrant in pipes
        for tokens in counts
    ]
