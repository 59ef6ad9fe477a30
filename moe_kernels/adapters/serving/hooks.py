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
    tested: tuple[str, ...]  # versions, the newest last

    def version(self) -> str:
        try:
            return metadata.version(self.name.lower()).partition("+")[0]
        except metadata.PackageNotFoundError:
            return "of an unknown version"

    @property
    def logger(self) -> logging.Logger:
        """Only those under the framework's name reach its output."""
        return logging.getLogger(f"{self.name.lower()}.moe_kernels")

    @property
    def remedy(self) -> str:
        newest = f"{self.name.lower()}=={self.tested[-1]}"
        return f"Install {self.name} {' or '.join(self.tested)} (pip install {newest})"

    def warn_if_untested(self) -> None:
        if (found := self.version()) not in self.tested:
            untested = f"moe_kernels {__version__} was not tested with {self.name} {found}"
            self.logger.warning("%s. %s.", untested, self.remedy)

    def missing(self, hook: object) -> RuntimeError:
        return RuntimeError(
            f"moe_kernels {__version__} cannot attach to {self.name} {self.version()}: {hook}. "
            f"{self.remedy}, or start without moe_kernels."
        )

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise self.missing(error) from error


VLLM, SGLANG = Framework("vLLM", tested=("0.35.0", "0.36.0")), Framework("SGLang", tested=("1.0.1",))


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
    return type(stock)(stock.__name__, bases, {"__module__": mixin.__module__, "_stock": stock})


def take_over(method: object, mixin: type) -> None:
    """Puts `mixin` in front of a quantisation method's class. The loaders branch on its name, so it stays."""
    stock: type = type(method)
    method.__class__ = _with_mixin(mixin, stock)


def stock_class(method: object) -> type:
    """The class that the framework gave a method, whether or not we have taken it over."""
    return vars(type(method)).get("_stock", type(method))


def let_go(method: object) -> None:
    """Undoes `take_over`."""
    method.__class__ = stock_class(method)
