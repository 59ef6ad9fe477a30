"""The optional autotuner. `moe_kernels.tuned` stores and applies what it finds."""

from .search import Ranking, tune, tune_problems

__all__ = ["Ranking", "tune", "tune_problems"]
