"""Whether the rules that choose kernels carry over to other token counts and loads of the experts.

Prints microseconds and, in brackets, the time over the floor. The exit status is 1 if fewer tokens ever take
noticeably longer than more.
"""

import argparse
import functools
import itertools
import sys

import torch

from moe_kernels import FusedMoE, measure
from moe_kernels.measure.floor import seconds_for

from .arguments import positive
from .race import ours
from .race.cases import DEVICE, ON_GPU, names_in

TOKENS = (1, 2, 4, 8, 17, 32, 64, 128, 300, 512, 1000, 2048, 8192) if ON_GPU else (2, 17)
LOADS = ("even", "skewed", "shard")  # skewed: one expert has a quarter of the rows
RANKS = 8  # of a shard, whose ids name the experts of all
NOTICEABLE = 1.03


def routed_inputs(layer: FusedMoE, tokens: int, load: str) -> list[tuple[torch.Tensor, ...]]:
    """(x, weights, ids). The rank of a shard has the first experts."""
    inputs, experts = [], layer.w2.shape[0]
    for x, logits in measure.random_inputs(layer, tokens):
        weights, ids = layer.routing(logits)
        place = torch.randperm(ids.numel(), device=ids.device).view_as(ids)
        if load == "skewed":
            ids = ids.masked_fill(place % 4 == 0, 0)
        elif load == "shard":
            ids = ids + (place + len(inputs)) % RANKS * experts
        inputs.append((x, weights, ids))
    return inputs


def floor_seconds(layer: FusedMoE, inputs: list[tuple[torch.Tensor, ...]]) -> float:
    """From the rates measured on this device."""
    local = [ids[ids < layer.w2.shape[0]] for _, _, ids in inputs]
    chosen, rows = (sum(map(len, lists)) / len(local) for lists in (map(torch.unique, local), local))
    return seconds_for(layer, inputs[0][0], chosen, rows)


def seconds(layer: FusedMoE, inputs: list[tuple[torch.Tensor, ...]], load: str) -> float:
    experts = layer.w2.shape[0]
    names = torch.arange(RANKS * experts, dtype=torch.int32, device=DEVICE)
    expert_map = names.masked_fill(names >= experts, -1) if load == "shard" else None
    return measure.seconds_per_call(
        lambda *routed: layer.experts(*routed, expert_map=expert_map), inputs, samples=1
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = names_in("core", "others") if ON_GPU else names_in("tiny")
    parser.add_argument("--layers", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| layer | load | " + " | ".join(map(str, args.tokens)) + " |")
    inversions = []
    build = functools.lru_cache(1)(ours.named)
    for name, load in itertools.product(args.layers, LOADS):
        layer, times, cells = build(name), [], []
        for tokens in args.tokens:
            inputs = routed_inputs(layer, tokens, load)
            times.append(seconds(layer, inputs, load))
            cells.append(f"{1e6 * times[-1]:.1f} ({times[-1] / floor_seconds(layer, inputs):.2f})")
        print(f"| {name} | {load} | " + " | ".join(cells) + " |", flush=True)
        for (few, first), (many, second) in itertools.combinations(
            sorted(zip(args.tokens, times, strict=True)), 2
        ):
            if first > NOTICEABLE * second:
                inversions.append(
                    f"{name}, {load}: {few} tokens take {first / second:.2f}x as long as {many}"
                )
    print("\n".join(inversions) or "fewer tokens never take noticeably longer")
    return int(bool(inversions))


if __name__ == "__main__":
    sys.exit(main())
