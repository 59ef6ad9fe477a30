"""Arguments, and types of them, that several commands share."""

import argparse

import torch

from ..cutlass import chips

OWN_CHIPS = {10 * major + minor for major, minor in (chip.capability for chip in chips.CHIPS.values())}
_CARDS = {"a100": "80", "l40s": "89", "h100": "90", "h200": "90", "b200": "100"}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def token_counts(text: str) -> list[int]:
    return [positive(count.strip()) for count in text.split(",")]


def chip(text: str) -> int:
    """A compute capability, as in 80, sm_80 or a100."""
    if not (number := _CARDS.get(name := text.lower(), name.removeprefix("sm_"))).isdecimal():
        raise argparse.ArgumentTypeError(
            f"expected one such as 80, sm_80 or {', '.join(_CARDS)}, got {text!r}"
        )
    return int(number)


def _device(text: str) -> torch.device:
    """`auto` is the first GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(text, text)
    if name not in (present := ["cpu", *gpus]):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(present)}, not {text!r}")
    return torch.device(name)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="auto", help="cpu, cuda or cuda:N")
