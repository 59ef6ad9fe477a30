"""Times Transformers' experts module, and a whole model, on moe_kernels and on its own implementations.

The model is a few random layers of Qwen3-30B-A3B's size. The exit status is 1 if our result is wrong.
"""

import argparse
import json
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from moe_kernels import ExpertWeights, fused_experts, measure

from .arguments import positive
from .race.cases import DEVICE

PEERS = ("grouped_mm", "batched_mm")
TOP_K, DTYPE = 8, torch.bfloat16


def build_kernels(args: argparse.Namespace) -> None:
    def zeros(*shape: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=args.device)

    w13 = ExpertWeights.dense(zeros(args.experts, 2 * args.intermediate, args.hidden))
    w2 = ExpertWeights.dense(zeros(args.experts, args.hidden, args.intermediate))
    fused_experts(zeros(1, args.hidden), w13, w2, zeros(1, TOP_K), zeros(1, TOP_K, dtype=torch.int64))


def random_model(args: argparse.Namespace) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        num_hidden_layers=args.layers,
        num_experts=args.experts,
        num_experts_per_tok=TOP_K,
        hidden_size=args.hidden,
        moe_intermediate_size=args.intermediate,
        head_dim=128,
        norm_topk_prob=True,
        vocab_size=args.vocabulary,
    )
    torch.manual_seed(0)
    with args.device:
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def entrants(args: argparse.Namespace, tokens: int) -> list[str]:
    """`batched_mm` copies an expert's weights for each of its tokens: 150 GB at 2048 of them."""
    copied = tokens * TOP_K * 3 * args.hidden * args.intermediate * DTYPE.itemsize
    return ["moe_kernels", *(name for name in PEERS if name != "batched_mm" or copied < 16 << 30)]


def time_experts(model: torch.nn.Module, args: argparse.Namespace, tokens: int) -> dict:
    """Microseconds, from a CUDA graph and called eagerly. The entrants take turns."""
    block, inputs, timers = model.model.layers[0].mlp, [], {}
    for _ in range(16 if tokens <= 128 else 4):
        x = torch.randn(tokens, args.hidden, dtype=DTYPE, device=args.device)
        _, weights, ids = block.gate(x)
        inputs.append((x, ids, weights))
    names, results = entrants(args, tokens), {}
    for name in names:
        model.set_experts_implementation(name)
        results[name] = block.experts(*inputs[0])
        for mode in ("graph", "eager"):
            timers[name, mode] = measure.timer(block.experts, inputs, graph=mode == "graph")
    samples = {key: [] for key in timers}
    for name, mode in list(timers) * 3:
        model.set_experts_implementation(name)
        samples[name, mode].append(1e6 * timers[name, mode]())
    row = {
        mode: {name: statistics.median(samples[name, mode]) for name in names} for mode in ("graph", "eager")
    }
    return row | {"difference": measure.relative_error(results["moe_kernels"], results["grouped_mm"])}


def tokens_per_second(model: torch.nn.Module, args: argparse.Namespace) -> dict:
    """Eager, as `generate` runs by default. On a GPU it decodes `grouped_mm` models with `batched_mm`.

    The host binds decoding, and its speed drifts, so the entrants take turns and each keeps its best.
    """
    prompt = torch.randint(args.vocabulary, (1, max(args.tokens)), device=args.device)
    phases = {"prefill": (prompt, 1), "decode": (prompt[:, :1], args.new_tokens)}
    best = {name: dict.fromkeys(phases, 0.0) for name in ("moe_kernels", "grouped_mm")}
    for name in list(best) * args.rounds:
        model.set_experts_implementation(name)
        for phase, (ids, new) in phases.items():
            options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
            start = time.perf_counter()
            model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
            rate = (ids.shape[1] + new - 1) / (time.perf_counter() - start)
            best[name][phase] = max(best[name][phase], rate)
    return best


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {
        "layers": 4,
        "experts": 128,
        "hidden": 2048,
        "intermediate": 768,
        "vocabulary": 151936,
        "new-tokens": 32,
        "rounds": 10,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 2048])
    parser.add_argument("--device", type=torch.device, default=DEVICE)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    with ThreadPoolExecutor(1) as pool:  # nvcc runs while Transformers starts
        built = pool.submit(build_kernels, args)
        model = random_model(args)
        built.result()
    from moe_kernels.adapters.transformers import explain

    # cuDNN's attention builds a plan for each new length, which would outweigh all else in decoding.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.set_experts_implementation("moe_kernels")
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU"
    print(device, explain(model), sep="\n")
    report = {"device": device, "experts_us": {}}
    for tokens in args.tokens:
        row = report["experts_us"][tokens] = time_experts(model, args, tokens)
        for mode in ("graph", "eager"):
            speedup = min(row[mode].get(name, math.inf) for name in PEERS) / row[mode]["moe_kernels"]
            times = ", ".join(f"{name} {us:.1f} us" for name, us in row[mode].items())
            print(f"experts, {tokens} tokens, {mode}: {times}; {speedup:.2f}x the better peer", flush=True)
        print(f"experts, {tokens} tokens: {row['difference']:.2%} from grouped_mm's result")
    report["tokens_per_second"] = tokens_per_second(model, args)
    for name, rates in report["tokens_per_second"].items():
        shown = ", ".join(f"{phase} {rate:.1f}" for phase, rate in rates.items())
        print(f"{args.layers} layers on {name}, tokens/s: {shown}")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))
    # Each result is within 1% of float32.
    return int(any(row["difference"] > 0.02 for row in report["experts_us"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
