"""Attaching to a framework's internals, and noticing when they have moved."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from ...version import __version__


@dataclass(frozen=True)
class Framework:
    name: str
    tested: str  # version

    def version(self) -> str:
        try:
            return metadata.version(self.name.lower()).partition("+")[0]
        except metadata.PackageNotFoundError:
            return "of an unknown version"

    def warn_if_untested(self, logger: logging.Logger) -> None:
        if (found := self.version()) != self.tested:
            logger.warning(
                "moe_kernels %s was tested with %s %s, but this is %s %s",
                *(__version__, self.name, self.tested, self.name, found),
            )

    def missing(self, hook: object) -> RuntimeError:
        return RuntimeError(
            f"moe_kernels {__version__} cannot attach to {self.name} {self.version()}: {hook}. "
            f"Install {self.name} {self.tested}, or start without moe_kernels."
        )

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise self.missing(error) from error


def require(owner: object, *names: str) -> None:
    """An override of something that no longer exists would never be called."""
    for name in names:
        getattr(owner, name)


@functools.cache
def _with_mixin(mixin: type, stock: type) -> type:
    return type(stock)(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})


def take_over(method: object, mixin: type) -> None:
    """Puts `mixin` in front of a quantisation method's class. The loaders branch on its name, so it stays."""
    stock: type = type(method)
    method.__class__ = _with_mixin(mixin, stock)
