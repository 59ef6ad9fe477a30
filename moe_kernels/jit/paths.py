"""Paths from the environment."""

import os
from pathlib import Path


def expanded(text: str) -> Path:
    """A shell leaves `~` alone in quotes, in a Dockerfile and in a service's file.

    Unlike `Path.expanduser`, this does not raise for a user who has no home.
    """
    return Path(os.path.expanduser(text))


def named_by(variable: str) -> Path | None:
    return expanded(text) if (text := os.environ.get(variable)) else None
