"""The families of the `cutlass` back end."""

from ..spec.family import Family
from . import chips, sm80, sm90
from .family import family
from .stock import blackwell
from .stock import family as stock

RULES = {sm90.RULES.chip: sm90.RULES, **sm80.RULES}  # of our own, by chip


def own(place: chips.Place) -> Family:
    return family(RULES[chips.in_use(place)])


def in_order(place: chips.Place) -> list[Family]:
    """Blackwell's native kernels serve little, but that with instructions which ours do not use."""
    return [blackwell.FAMILY, own(place), stock.FAMILY]
