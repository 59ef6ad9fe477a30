"""The grouped kernels that CUTLASS ships: for lists of unequal problems, block-scaled operands and Blackwell.

Tile configurations follow the kernels, and may change in any release.
"""

from .tiles import TileConfig, tile_configs

__all__ = ["TileConfig", "tile_configs"]
