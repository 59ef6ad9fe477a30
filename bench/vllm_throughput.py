"""Tokens a second of vLLM with and without moe_kernels, with dummy weights.

The model is Qwen3-30B-A3B, or with --shared-expert one with its attention and Qwen3.5-35B-A3B's MoE blocks.
Every engine has its own process. They start together, then take turns, so each is timed alone and under the
same clocks. Then one layer is timed. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .race import vllm_setup

QWEN3_30B: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
WITH_SHARED_EXPERT = QWEN3_30B | {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,  # under a sigmoid gate
    "num_experts": 256,
    "num_hidden_layers": 40,
}
# The second leaves the router and the shared expert to vLLM, which shows what taking them is worth.
STOCK, EXPERTS_ONLY, OURS = "vLLM", "with our routed experts", "with moe_kernels"
FORMATS = ("bf16", "fp8-block")
DISTINCT_LAYERS = 6  # of experts: 3.6 GB even in fp8, so no layer finds its weights in a cache
PROMPT_TOKENS, LEAD_IN_STEPS = 16, 4
PREFILL_PROMPTS = 4
BLOCK_GAIN = 1.15  # the target at batch 1, with a shared expert
ALLOWED_US, ALLOWED_SHARE = 3, 0.03  # what vLLM's layer may add to ours: the larger of the two

Engines = dict[str, Callable[..., Any]]


def model_config(format: str, options: argparse.Namespace) -> dict[str, Any]:
    """Only the experts are quantised, so all else runs on the same kernels in both formats."""
    model = WITH_SHARED_EXPERT if options.shared_expert else QWEN3_30B
    if format == "bf16":
        return model
    others = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate"]
    layers = range(model["num_hidden_layers"])
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": ["lm_head"] + [f"model.layers.{i}.{name}" for i in layers for name in others],
    }
    return model | {"quantization_config": quantization}


def share_experts_between_layers() -> None:
    """Lets four engines of full depth fit on one GPU."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    build, built = RoutedExperts.__init__, []

    @functools.wraps(build)  # the adapter reads its signature
    def build_and_share(layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        if len(built) >= DISTINCT_LAYERS:
            twin = built[-DISTINCT_LAYERS]
            layer.w13_weight.data, layer.w2_weight.data = twin.w13_weight.data, twin.w2_weight.data
        built.append(layer)

    RoutedExperts.__init__ = build_and_share


def weights_of(experts: Any, name: str) -> Any:
    """vLLM's own parameters, in place."""
    from moe_kernels import ExpertWeights

    data, scale = getattr(experts, f"{name}_weight"), getattr(experts, f"{name}_weight_scale_inv", None)
    return ExpertWeights.dense(data) if scale is None else ExpertWeights.fp8(data, scale)


class Engine:
    def __init__(self, folder: Path, format: str, options: argparse.Namespace) -> None:
        from vllm import LLM

        folder.joinpath("config.json").write_text(json.dumps(model_config(format, options)))
        share_experts_between_layers()
        self.steps, self.prefill, batch = options.steps, options.prefill, max(options.batches)
        length = PROMPT_TOKENS + LEAD_IN_STEPS + options.steps + 16
        cached = max((batch + 1) * (length + 16), options.prefill + 32 * (PREFILL_PROMPTS + 1))
        graphs = {"cudagraph_capture_sizes": options.batches}
        warm_ups = ("enable_flashinfer_autotune", "enable_jit_warmup", "enable_cutedsl_warmup")
        self.llm = LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            attention_backend="TRITON_ATTN",
            kernel_config={"moe_backend": options.moe_backend, **dict.fromkeys(warm_ups, False)},
            compilation_config=graphs
            if options.compile
            else graphs | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
            enable_prefix_caching=False,
            max_model_len=max(length, options.prefill // PREFILL_PROMPTS + 1),
            max_num_seqs=max(batch, PREFILL_PROMPTS),
            max_num_batched_tokens=max(length, batch * PROMPT_TOKENS, options.prefill),
            kv_cache_memory_bytes=cached * (100 << 10),  # a token takes 96 KiB
            gpu_memory_utilization=0.05,  # with the line above, this only has to be free at the start
        )
        for size in options.batches:
            self._seconds(size, LEAD_IN_STEPS)
        self.prefill_tokens_per_second()  # all engines compile their kernels at the same time

    def _seconds(self, batch: int, steps: int, prompt_tokens: int = PROMPT_TOKENS) -> float:
        from vllm import SamplingParams

        tokens = random.Random(batch).sample(range(QWEN3_30B["vocab_size"]), batch * prompt_tokens)
        prompts = [{"prompt_token_ids": tokens[index::batch]} for index in range(batch)]
        greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        self.llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    def tokens_per_second(self, batch: int) -> float:
        """The difference of two runs leaves out the prompts."""
        short, long = (self._seconds(batch, LEAD_IN_STEPS + steps) for steps in (0, self.steps))
        return batch * self.steps / (long - short)

    def prefill_tokens_per_second(self) -> float:
        """All prompts make one step."""
        return self.prefill / self._seconds(PREFILL_PROMPTS, 1, self.prefill // PREFILL_PROMPTS)

    def explain(self) -> str:
        def kernel(model: Any) -> str:
            if os.environ["MOE_KERNELS"] == "1":
                from moe_kernels.adapters.vllm import explain

                return explain(model)
            experts = model.model.layers[0].mlp.experts.routed_experts
            return type(experts.quant_method.moe_kernel.fused_experts).__name__

        return self.llm.apply_model(kernel)[0]

    def block_microseconds(self, tokens: int) -> float:
        """From hidden states to hidden states, in one layer."""
        import torch
        from vllm.forward_context import set_forward_context

        from moe_kernels import measure

        config = self.llm.llm_engine.vllm_config

        @torch.inference_mode()
        def time_block(model: Any) -> float:
            block = model.model.layers[0].mlp
            like = block.gate.weight
            inputs = [(like.new_empty(tokens, like.shape[1]).normal_(),) for _ in range(16)]
            is_padding = like.new_zeros(tokens, dtype=torch.bool)

            def call(x: torch.Tensor) -> torch.Tensor:
                with set_forward_context(None, config, num_tokens=tokens, is_padding=is_padding):
                    return block(x)

            timer = measure.timer(call, inputs)
            return 1e6 * statistics.median(timer() for _ in range(5))

        return self.llm.apply_model(time_block)[0]

    def layer_microseconds(self, tokens: int) -> tuple[float, float]:
        """From logits to hidden states: (inside vLLM's layer, by itself)."""
        import torch
        from vllm.forward_context import set_forward_context

        from moe_kernels import FusedMoE, Routing, measure

        config = self.llm.llm_engine.vllm_config

        @torch.inference_mode()
        def compare(model: Any) -> tuple[float, float]:
            theirs = model.model.layers[0].mlp.experts
            experts, gate = theirs.routed_experts, theirs.gate
            alone = FusedMoE(weights_of(experts, "w13"), weights_of(experts, "w2"), Routing(experts.top_k))
            inputs = measure.random_inputs(alone, tokens)
            is_padding = inputs[0][0].new_zeros(tokens, dtype=torch.bool)

            def inside(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                with set_forward_context(None, config, num_tokens=tokens, is_padding=is_padding):
                    return theirs(x, logits)

            theirs.gate = None  # the logits are given
            assert measure.relative_error(inside(*inputs[0]), alone(*inputs[0])) < 0.01
            timers = measure.timer(inside, inputs), measure.timer(alone, inputs)
            theirs.gate = gate
            samples = [[timer() for timer in timers] for _ in range(5)]
            first, second = (1e6 * statistics.median(column) for column in zip(*samples, strict=True))
            return first, second

        return self.llm.apply_model(compare)[0]


def tuning_tables() -> str:
    """Also the other way: for the MoE blocks with a shared expert, vLLM has only an H100's table."""
    folder = vllm_setup.tuning_tables()
    vllm_setup.lend_tables(folder, vllm_setup.H100, vllm_setup.H200, layers="E=256,N=512,")
    return folder


def serve(format: str, variant: str, options: argparse.Namespace, pipe: Connection) -> None:
    os.environ["MOE_KERNELS"] = os.environ["MOE_KERNELS_STRICT"] = str(int(variant != STOCK))
    settings = vllm_setup.ENVIRONMENT | {
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_TUNED_CONFIG_FOLDER": tuning_tables(),
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    if variant == EXPERTS_ONLY:
        from moe_kernels.adapters.serving import block

        block.why_slower = lambda *_: "for comparison"
    with tempfile.TemporaryDirectory() as model:
        engine = Engine(Path(model), format, options)
        with contextlib.suppress(EOFError):
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(engine, method)(*arguments))


def start(format: str, variant: str, options: argparse.Namespace) -> Callable[..., Any]:
    """Returns a function that calls a method of the engine, in its process."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=serve, args=(format, variant, options, far), daemon=True).start()
    far.close()

    def ask(*request: object) -> Any:
        near.send(request)
        return near.recv()

    return ask


def build_kernels() -> None:
    """Those of the bf16 block, side by side, while the engines import vLLM. They find them in the cache."""
    import torch

    from moe_kernels import Activation, ExpertWeights, Routing
    from moe_kernels.runtime import dispatch
    from moe_kernels.spec.problems import LogitsProblem, Options, layer_problem

    sizes = "num_experts", "hidden_size", "moe_intermediate_size", "num_experts_per_tok"
    (experts, hidden, width, top_k), dtype = map(WITH_SHARED_EXPERT.get, sizes), torch.bfloat16
    device, options = torch.device("cuda", 0), Options(Activation(), False, None, False, "cutlass")

    def posed(count: int, top_k: int, routing: Any) -> Any:
        shapes = (count, 2 * width, hidden), (count, hidden, width)
        weights = (ExpertWeights.dense(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes)
        return dataclasses.replace(layer_problem(dtype, *weights, top_k, routing, options), device=device)

    routed = posed(experts, top_k, Routing(top_k).spec(experts))
    whole = dataclasses.replace(routed, shared=posed(1, 1, None))
    with ThreadPoolExecutor() as pool:  # an engine reports whatever is declined
        for problem in (routed, whole, LogitsProblem(device, dtype, dtype, experts, hidden, False)):
            pool.submit(dispatch.kernel, problem, "cutlass")


def gain(label: str, engines: Engines, rounds: int, *request: object) -> float:
    """Prints a row, and returns our rate over vLLM's."""
    _, *results = (  # the first may compile kernels
        [engine(*request) for engine in engines.values()] for _ in range(1 + rounds)
    )
    columns = dict(zip(engines, zip(*results, strict=True), strict=True))
    rates = {variant: statistics.median(column) for variant, column in columns.items()}
    stock, spread = rates.pop(STOCK), max(max(column) / min(column) - 1 for column in columns.values())
    others = ", ".join(f"{variant} {rate:.0f} ({rate / stock:.3f}x)" for variant, rate in rates.items())
    print(f"{label}: {STOCK} {stock:.0f} tokens/s, {others}; rounds differ by up to {spread:.1%}", flush=True)
    return rates[OURS] / stock


def compare(format: str, engines: Engines, options: argparse.Namespace) -> bool:
    """Prints the rows of one format, and returns whether they meet the targets."""
    met = True
    for batch in options.batches:
        target = BLOCK_GAIN if options.shared_expert and batch == 1 else 1
        met &= gain(f"{format} batch {batch}", engines, options.rounds, "tokens_per_second", batch) > target
    label = f"{format} prefill of {options.prefill} tokens"
    met &= gain(label, engines, options.rounds, "prefill_tokens_per_second") > 1
    if options.shared_expert:
        for tokens in options.batches:
            times = (
                f"{name} {engine('block_microseconds', tokens):.1f} us" for name, engine in engines.items()
            )
            print(f"{format} block at {tokens} tokens:", ", ".join(times), flush=True)
        return met
    for tokens in options.batches:
        inside, alone = engines[OURS]("layer_microseconds", tokens)
        print(f"{format} layer at {tokens} tokens: {inside:.1f} us in vLLM, {alone:.1f} us alone", flush=True)
        met &= inside - alone <= max(ALLOWED_US, ALLOWED_SHARE * alone)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared-expert", action="store_true")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, help="both, or bf16 with --shared-expert")
    parser.add_argument("--prefill", type=int, default=8192, help=f"tokens, in {PREFILL_PROMPTS} prompts")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--steps", type=int, default=48, help="of decoding, in each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--moe-backend", default="triton", help="vLLM's own kernel")
    parser.add_argument("--compile", action="store_true", help="use vLLM's compiler, which needs torch 2.14")
    parser.add_argument(
        "--after", type=Path, help="start the engines now, but time them once this file exists"
    )
    options = parser.parse_args()
    formats = options.formats or FORMATS[: 1 if options.shared_expert else None]
    variants = (STOCK, EXPERTS_ONLY, OURS) if options.shared_expert else (STOCK, OURS)

    started = {
        format: {variant: start(format, variant, options) for variant in variants} for format in formats
    }
    if options.shared_expert and "bf16" in formats:
        build_kernels()
    failed = set()
    for format, engines in started.items():
        try:
            for variant, engine in engines.items():
                print(f"{format}, {variant}: {engine('explain')}", flush=True)
        except (EOFError, OSError):
            print(f"{format}: an engine did not start", flush=True)
            failed.add(format)
    while options.after and not options.after.exists():
        time.sleep(0.2)
    for format in formats:
        try:
            if format not in failed and not compare(format, started[format], options):
                failed.add(format)
        except (EOFError, OSError):
            print(f"{format}: an engine has died", flush=True)
            failed.add(format)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
