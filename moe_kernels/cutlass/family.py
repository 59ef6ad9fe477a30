"""Our own kernels for one chip, as the dispatcher sees them."""

from functools import cache, partial

import torch

from ..common.errors import Declined
from ..formats.fragments import Inexact
from ..jit import build
from ..spec.family import Family
from ..spec.problems import LayerProblem, LogitsProblem, MatmulProblem
from ..spec.weights import ExpertWeights, repack
from . import chips, launch, logits, support
from .rules import Rules


def _prepare(weights: ExpertWeights, for_fp8: bool) -> ExpertWeights:
    try:
        packed = repack(weights, for_fp8)
    except Inexact as reason:
        raise Declined(f"its decode of {weights.format} would not be exact: {reason}") from reason
    if packed is not weights:
        support.check_weights("weights", packed.spec(), torch.bfloat16, gated=weights.interleaved)
    return packed


@cache
def family(rules: Rules) -> Family:
    """It is asked only where its chip is in use."""
    chip = rules.chip
    return Family(
        kernels={
            LayerProblem: partial(launch.Layer, rules),
            MatmulProblem: partial(launch.Matmul, rules),
            LogitsProblem: partial(logits.Logits, chip),
        },
        wrong_chip=chips.wrong_device,
        wrong_capability=chips.wrong_capability,
        check=partial(support.check, chip),
        check_tools=lambda device: build.check_tools(chips.arch_in_use(device)),
        takes_shared=True,
        takes_lora=True,
        prepare=lambda weights, for_fp8: _prepare(weights, for_fp8 and chip.has_fp8),
        foresee=lambda projection, for_fp8: projection.repacked(for_fp8 and chip.has_fp8),
    )
