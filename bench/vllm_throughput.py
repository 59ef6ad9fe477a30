"""Decoding speed of vLLM with and without moe_kernels, on Qwen3-30B-A3B with dummy weights.

Every engine has its own process. They start together, then take turns, so each is timed alone and under the
same clocks. Then our layer is timed inside vLLM's and by itself. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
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
FORMATS = ("bf16", "fp8-block")
DISTINCT_LAYERS = 6  # of experts: 3.6 GB even in fp8, so no layer finds its weights in a cache
PROMPT_TOKENS, LEAD_IN_STEPS = 16, 4
ALLOWED_US, ALLOWED_SHARE = 3, 0.03  # what vLLM's layer may add to ours: the larger of the two


def model_config(format: str) -> dict[str, Any]:
    """Only the experts are quantised, so all else runs on the same kernels in both formats."""
    if format == "bf16":
        return QWEN3_30B
    others = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate"]
    layers = range(QWEN3_30B["num_hidden_layers"])
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": ["lm_head"] + [f"model.layers.{i}.{name}" for i in layers for name in others],
    }
    return QWEN3_30B | {"quantization_config": quantization}


def share_experts_between_layers() -> None:
    """Lets four engines of full depth fit on one GPU."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    build, built = RoutedExperts.__init__, []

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

        folder.joinpath("config.json").write_text(json.dumps(model_config(format)))
        share_experts_between_layers()
        self.steps, batch = options.steps, max(options.batches)
        length = PROMPT_TOKENS + LEAD_IN_STEPS + options.steps + 16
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
            max_model_len=length,
            max_num_seqs=batch,
            max_num_batched_tokens=max(length, batch * PROMPT_TOKENS),
            kv_cache_memory_bytes=(batch + 1) * (length + 16) * (100 << 10),  # a token takes 96 KiB
            gpu_memory_utilization=0.05,  # with the line above, this only has to be free at the start
        )
        for size in options.batches:
            self._seconds(size, LEAD_IN_STEPS)

    def _seconds(self, batch: int, steps: int) -> float:
        from vllm import SamplingParams

        tokens = random.Random(batch).sample(range(QWEN3_30B["vocab_size"]), batch * PROMPT_TOKENS)
        prompts = [{"prompt_token_ids": tokens[index::batch]} for index in range(batch)]
        greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        self.llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    def tokens_per_second(self, batch: int) -> float:
        """The difference of two runs leaves out the prompts."""
        short, long = (self._seconds(batch, LEAD_IN_STEPS + steps) for steps in (0, self.steps))
        return batch * self.steps / (long - short)

    def explain(self) -> str:
        def kernel(model: Any) -> str:
            if os.environ["MOE_KERNELS"] == "1":
                from moe_kernels.adapters.vllm import explain

                return explain(model)
            experts = model.model.layers[0].mlp.experts.routed_experts
            return type(experts.quant_method.moe_kernel.fused_experts).__name__

        return self.llm.apply_model(kernel)[0]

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


def serve(format: str, ours: bool, options: argparse.Namespace, pipe: Connection) -> None:
    os.environ["MOE_KERNELS"] = os.environ["MOE_KERNELS_STRICT"] = str(int(ours))
    settings = vllm_setup.ENVIRONMENT | {
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_TUNED_CONFIG_FOLDER": vllm_setup.tuning_tables(),
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as model:
        engine = Engine(Path(model), format, options)
        with contextlib.suppress(EOFError):
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(engine, method)(*arguments))


def start(format: str, ours: bool, options: argparse.Namespace) -> Callable[..., Any]:
    """Returns a function that calls a method of the engine, in its process."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=serve, args=(format, ours, options, far), daemon=True).start()
    far.close()

    def ask(*request: object) -> Any:
        near.send(request)
        return near.recv()

    return ask


def compare(
    format: str, stock: Callable[..., Any], ours: Callable[..., Any], options: argparse.Namespace
) -> bool:
    """Prints the rows of one format, and returns whether they meet the targets."""
    met = True
    for batch in options.batches:
        _, *rounds = (  # the first may compile kernels
            [engine("tokens_per_second", batch) for engine in (stock, ours)]
            for _ in range(1 + options.rounds)
        )
        before, after = map(statistics.median, zip(*rounds, strict=True))
        spread = max(max(rates) / min(rates) - 1 for rates in zip(*rounds, strict=True))
        print(
            f"{format} batch {batch}: vLLM {before:.0f} tokens/s, with moe_kernels {after:.0f} "
            f"({after / before:.3f}x; rounds differ by up to {spread:.1%})",
            flush=True,
        )
        met &= after > before
    for tokens in options.batches:
        inside, alone = ours("layer_microseconds", tokens)
        print(f"{format} layer at {tokens} tokens: {inside:.1f} us in vLLM, {alone:.1f} us alone", flush=True)
        met &= inside - alone <= max(ALLOWED_US, ALLOWED_SHARE * alone)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--steps", type=int, default=48, help="of decoding, in each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--moe-backend", default="triton", help="vLLM's own kernel")
    parser.add_argument("--compile", action="store_true", help="use vLLM's compiler, which needs torch 2.14")
    parser.add_argument(
        "--after", type=Path, help="start the engines now, but time them once this file exists"
    )
    options = parser.parse_args()

    pairs = {format: [start(format, ours, options) for ours in (False, True)] for format in options.formats}
    failed = set()
    for format, engines in pairs.items():
        try:
            print(f"{format}:", " against ".join(engine("explain") for engine in engines), flush=True)
        except (EOFError, OSError):
            print(f"{format}: an engine did not start", flush=True)
            failed.add(format)
    while options.after and not options.after.exists():
        time.sleep(0.2)
    for format in options.formats:
        try:
            if format not in failed and not compare(format, *pairs[format], options):
                failed.add(format)
        except (EOFError, OSError):
            print(f"{format}: an engine has died", flush=True)
            failed.add(format)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
