"""Our own kernels for Ampere, Ada and RTX Blackwell, on mma.sync and cp.async."""

from ..chips import MMA_CHIPS, Chip
from ..rules import Rules
from . import schedule


def _rules(chip: Chip) -> Rules:
    return Rules(
        chip=chip,
        layer_tilings=lambda problem: (schedule.TILINGS, schedule.TILINGS),
        shared_tilings=lambda shared: (schedule.WIDE, schedule.WIDE),
        schedule_tiles=schedule.schedule_tiles,
        matmul_tilings=lambda weights: schedule.TILINGS,
        schedule_matmul=lambda weights, tilings, rows, gpu: (schedule.choose_tiling(rows), False),
    )


RULES = {chip: _rules(chip) for chip in MMA_CHIPS}
