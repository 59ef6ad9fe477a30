"""Expert load balancing copies experts' bytes between ranks, so all must hold a layer in the same layout."""

from collections.abc import Hashable

from torch import distributed

from .policy import Unserved

Ranks = distributed.ProcessGroup | None  # on the CPU; None if no expert will move


def agree(layout: Hashable, ranks: Ranks) -> bool:
    """A collective: every rank asks for every layer."""
    if ranks is None:
        return True
    layouts: list[Hashable] = [None] * ranks.size()
    distributed.all_gather_object(layouts, layout, ranks)
    return len(set(layouts)) == 1


def insist(layout: Hashable, ranks: Ranks, name: str) -> None:
    """A rank that leaves the layer to the framework has no `layout`."""
    if not agree(layout, ranks):
        raise Unserved(
            f"the ranks would hold {name} in different layouts, between which load balancing cannot move "
            "experts. Start without load balancing, or without moe_kernels."
        )
