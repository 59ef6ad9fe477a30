"""A model's perplexity on a text, with its experts in each weight format, or from quantised checkpoints."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_kernels import FusedMoE, checkpoint, measure
from moe_kernels.adapters.transformers import convert
from moe_kernels.adapters.transformers.modules import find_experts


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(ids[None], labels=ids[None], use_cache=False).loss for ids in windows]
    return torch.stack(losses).mean().exp().item()


def load_experts(model: torch.nn.Module, source: str, device: torch.device) -> None:
    """The routed experts of a checkpoint, in place of the converted model's own."""
    for (_, _, experts), layer in zip(find_experts(model), checkpoint.describe(source).layers, strict=True):
        experts.layer = FusedMoE.from_pretrained(source, layer=layer, device=device, dtype=model.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, formats = parser.add_argument, [name for name in measure.FORMATS if name != "fp16"]
    add("text", type=Path, help="a UTF-8 file; runs of white space count as one space")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--formats", nargs="*", choices=formats, default=formats)
    add("--checkpoints", nargs="+", default=[], metavar="MODEL", help="quantised copies of --model")
    add("--windows", type=int, default=4, help="spread evenly over the text")
    add("--length", type=int, default=512, help="tokens in a window")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the activations")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.windows, args.length) < 1:
        parser.error("--windows and --length must be positive")

    text = " ".join(args.text.read_text(encoding="utf-8-sig").split())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if (share := len(ids) // args.windows) < args.length:
        parser.error(f"{args.text} has {len(ids)} tokens, fewer than {args.windows} windows of {args.length}")
    start = (share - args.length) // 2
    windows = ids[: share * args.windows].view(args.windows, share)[:, start : start + args.length]
    for case in (*args.formats, *args.checkpoints):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
        convert(model, case if case in args.formats and case != "bf16" else None)
        if case not in args.formats:
            load_experts(model, case, args.device)
        print(f"{case:12} {perplexity(model, windows.to(args.device)):.3f}", flush=True)
        del model


if __name__ == "__main__":
    main()
