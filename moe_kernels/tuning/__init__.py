"""The optional autotuner. `runtime/tuned.py` stores and applies what it finds."""

from .search import Ranking, tune, tune_problems

__all__ = ["Ranking", "tune", "tune_problems"]
