"""The chips that our own kernels are written for, and which of them a GPU is taken to be."""

import os
from dataclasses import dataclass, replace

import torch

from ..common.checks import check_choice
from ..spec.problems import PRECISIONS, LayerProblem

Capability = tuple[int, int]
Place = torch.device | Capability  # the second is that of a GPU that need not be here
_FP8_MMA, _WGMMA = (8, 9), (9, 0)


def precision_on(capability: Capability, precision: str) -> str:
    """Activations stay in 16 bits unless it multiplies the type that they may be rounded to."""
    return precision if capability >= _FP8_MMA or PRECISIONS[precision] != "fp8" else "16bit"


@dataclass(frozen=True)
class Chip:
    capability: Capability
    features: Capability  # whose instructions its kernels use
    shared_kb: int  # of an SM, as in the toolkit's cuda_occupancy.h
    sms: int  # of its usual card. A GEMV's K is split for so many; a launch has those of the GPU at hand.

    def __str__(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies that. All of them multiply int8."""
        return self.features >= _FP8_MMA

    @property
    def has_wgmma(self) -> bool:
        return self.features == _WGMMA

    @property
    def defines(self) -> str:
        """For `csrc/common/launch.cuh`."""
        return "#define MOE_ARCH {}{}0\n#define MOE_SHARED_KB {}\n".format(*self.features, self.shared_kb)

    def arch_on(self, card: Capability) -> str:
        """What its kernels are compiled for, to run there."""
        return "{}{}".format(*card) + "a" * self.has_wgmma

    def limited(self, problem: LayerProblem) -> LayerProblem:
        shared = problem.shared and self.limited(problem.shared)
        return replace(problem, precision=precision_on(self.features, problem.precision), shared=shared)


HOPPER = Chip((9, 0), _WGMMA, 228, 132)
MMA_CHIPS = (
    Chip((8, 0), (8, 0), 164, 108),  # A100
    Chip((8, 6), (8, 0), 100, 82),  # RTX 3090
    Chip((8, 9), _FP8_MMA, 100, 128),  # RTX 4090
    Chip((12, 0), _FP8_MMA, 100, 170),  # RTX 5090
    Chip((12, 1), _FP8_MMA, 100, 48),  # DGX Spark
)
CHIPS = {str(chip): chip for chip in (*MMA_CHIPS, HOPPER)}


def named() -> Chip | None:
    if name := os.environ.get("MOE_KERNELS_CHIP"):
        check_choice("MOE_KERNELS_CHIP", name, tuple(CHIPS))
    return CHIPS[name] if name else None


def own(card: Capability | None) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.capability == card), None)


def card_of(place: Place) -> Capability | None:
    """Only an NVIDIA GPU has one."""
    if not isinstance(place, torch.device):
        return place
    return torch.cuda.get_device_capability(place) if place.type == "cuda" and not torch.version.hip else None


def in_use(place: Place) -> Chip:
    """Whose kernels are tried there. Where none can run, Hopper's are the ones to decline."""
    return named() or own(card_of(place)) or HOPPER


def arch_in_use(place: Place) -> str:
    chip = in_use(place)
    return chip.arch_on(card_of(place) or chip.capability)


def wrong_capability(card: Capability) -> str | None:
    """Why the kernels in use cannot run there."""
    chip, number = in_use(card), "{}.{}".format(*card)
    if (its := own(card)) and its.shared_kb < chip.shared_kb and not chip.has_wgmma:
        return f"MOE_KERNELS_CHIP is {chip}, whose kernels need more shared memory than {its} has"
    if card == _WGMMA or (card >= chip.features and not chip.has_wgmma):
        return None
    if named():
        return f"MOE_KERNELS_CHIP is {chip}, whose kernels cannot run on compute capability {number}"
    return f"it has no kernels for compute capability {number}"


def wrong_device(device: torch.device) -> str | None:
    if (card := card_of(device)) is None:
        return f"it needs an NVIDIA GPU, and the weights are on {device}"
    return wrong_capability(card)
