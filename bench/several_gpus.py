"""Compares a vLLM or SGLang server with and without moe_kernels: tokens a second, and what it writes.

Give the command that starts the server on its own kernels. It is started twice, on 127.0.0.1:

    python -m bench.several_gpus -- vllm serve MODEL -dp 8 -ep --all2all-backend deepep_low_latency
"""

import argparse
import contextlib
import itertools
import json
import operator
import os
import signal
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_TOPICS = ("tides", "compilers", "the Silk Road", "vaccines", "chess", "inflation", "volcanoes", "jazz")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def request(url: str, body: dict[str, Any] | None = None) -> Any:
    data = body and json.dumps(body).encode()
    with _DIRECT.open(
        urllib.request.Request(url, data or None, {"Content-Type": "application/json"})
    ) as reply:
        return json.loads(reply.read() or "null")


@contextlib.contextmanager
def server(command: list[str], ours: bool) -> Iterator[str]:
    """Gives its address once it answers. Strictness keeps us from comparing the server with itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    is_sglang = any("sglang" in os.path.basename(word) for word in command[:3])
    flags = ["--host", "127.0.0.1", "--port", str(port)]
    flags += ["--moe-runner-backend", "moe_kernels"] * (ours and is_sglang)
    variables = dict.fromkeys(("MOE_KERNELS", "MOE_KERNELS_STRICT"), str(int(ours)))
    process = subprocess.Popen([*command, *flags], env=os.environ | variables, start_new_session=True)
    try:
        while True:
            if process.poll() is not None:
                raise SystemExit(f"the server {'with' if ours else 'without'} moe_kernels did not start")
            with contextlib.suppress(OSError):
                request(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            while True:  # until its workers have given back the GPUs
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(1)


def generate(url: str, requests: int, tokens: int) -> tuple[float, list[list[str]]]:
    """(tokens a second, each request's tokens)"""
    body = {"model": request(f"{url}/models")["data"][0]["id"], "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": 1}
    prompts = [f"Chapter {n + 1} of a book on {_TOPICS[n % len(_TOPICS)]}.\n\n" for n in range(requests)]
    start = time.perf_counter()
    with ThreadPoolExecutor(requests) as pool:
        replies = list(
            pool.map(lambda prompt: request(f"{url}/completions", body | {"prompt": prompt}), prompts)
        )
    texts = [reply["choices"][0]["logprobs"]["tokens"] for reply in replies]
    return sum(map(len, texts)) / (time.perf_counter() - start), texts


def agreement(texts: list[list[str]], others: list[list[str]]) -> float:
    """The share of equal tokens, among those that follow the same text."""
    equal = compared = 0
    for text, other in zip(texts, others, strict=True):
        same = sum(itertools.takewhile(bool, map(operator.eq, text, other)))
        equal, compared = equal + same, compared + min(same + 1, len(text))
    return equal / compared


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="+")
    parser.add_argument("--requests", type=int, default=256, help="at once")
    parser.add_argument("--tokens", type=int, default=256, help="that each asks for")
    options = parser.parse_args()

    runs = []
    for ours in (False, True):
        with server(options.command, ours) as url:
            _, *rounds = (generate(url, options.requests, options.tokens) for _ in range(4))  # one warms up
        runs.append((statistics.median(rate for rate, _ in rounds), [texts for _, texts in rounds]))
    (before, stock), (after, with_us) = runs
    print(f"tokens/s: {before:.0f} without moe_kernels, {after:.0f} with ({after / before:.3f}x)")
    print(f"greedy tokens that agree: {agreement(stock[0], with_us[0]):.2%}")
    print(f"between two rounds without moe_kernels: {agreement(stock[0], stock[1]):.2%}")


if __name__ == "__main__":
    main()
