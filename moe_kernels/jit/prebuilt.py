"""Looks for a library in the folders that MOE_KERNELS_PREBUILT names. It only ever reads them."""

import os
from pathlib import Path

from ..version import __version__
from . import cache, stamp
from .paths import expanded


def folders() -> list[Path]:
    return [expanded(name) for name in os.environ.get("MOE_KERNELS_PREBUILT", "").split(os.pathsep) if name]


def find(key: str) -> Path | None:
    return next(filter(None, (cache.find(folder, key) for folder in folders())), None)


def why_unusable(folder: Path) -> str | None:
    try:
        os.listdir(folder)
    except OSError as error:
        return f"{folder} cannot be read: {error.strerror}"
    return (
        f"{folder} is not used, since other users can write to it"
        if cache.is_open_to_others(folder)
        else None
    )


def why_missing(folder: Path, key: str, sources: str) -> str:
    """`sources` is what this package would stamp a library with."""
    if reason := why_unusable(folder):
        return reason
    names = sorted(library.name for library in folder.glob("*.so"))
    if damaged := [name for name in names if name.startswith(key)]:
        return f"{folder / damaged[0]} is damaged"
    stamps = list(filter(None, (stamp.read(folder / name) for name in names)))
    if stamps and all((found.package, found.sources) != (__version__, sources) for found in stamps):
        return f"{folder} was built by {stamps[0]}, and this is moe_kernels {__version__} (sources {sources})"
    return f"{folder} has no kernels for this problem; add them with `moe-kernels build`"
