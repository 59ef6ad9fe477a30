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

    @property
    def logger(self) -> logging.Logger:
        """Only those under the framework's name reach its output."""
        return logging.getLogger(f"{self.name.lower()}.moe_kernels")

    def warn_if_untested(self) -> None:
        if (found := self.version()) != self.tested:
            tested = f"moe_kernels {__version__} was tested with {self.name} {self.tested}"
            self.logger.warning("%s, but this is %s %s", tested, self.name, found)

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


VLLM, SGLANG = Framework("vLLM", tested="0.35.0"), Framework("SGLang", tested="1.0.1")


def require(owner: object, *names: str) -> None:
    """An override of something that no longer exists would never be called."""
    for name in names:
        getattr(owner, name)


@functools.cache
def _with_mixin(mixin: type, stock: type) -> type:
    """An object changes class only if both add `__dict__` to the same root. The first base sees to that."""
    root = stock
    while root.__dictoffset__ and root.__base__:
        root = root.__base__
    bases = type("Layout", (root,), {}), mixin, stock
    return type(stock)(stock.__name__, bases, {"__module__": mixin.__module__})


def take_over(method: object, mixin: type) -> None:
    """Puts `mixin` in front of a quantisation method's class. The loaders branch on its name, so it stays."""
    stock: type = type(method)
    method.__class__ = _with_mixin(mixin, stock)


def stock_class(method: object) -> type:
    """Of a method that was taken over."""
    return type(method).__bases__[-1]


def let_go(method: object) -> None:
    """Undoes `take_over`."""
    method.__class__ = stock_class(method)
