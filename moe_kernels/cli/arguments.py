"""Argument types that several commands share."""

import argparse

import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def token_counts(text: str) -> list[int]:
    return [positive(count.strip()) for count in text.split(",")]


def device(text: str) -> torch.device:
    """`auto` is the first GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(text, text)
    if name not in (present := ["cpu", *gpus]):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(present)}, not {text!r}")
    return torch.device(name)
