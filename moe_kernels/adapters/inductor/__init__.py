"""An opt-in Inductor pass that brings our GEMM into graphs which were written for PyTorch's."""

import hashlib
from pathlib import Path

import torch
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from ...runtime.dispatch import resolve
from ...version import __version__
from . import candidates, rewrite

__all__ = ["disable", "enable"]


def _is_inference() -> bool:
    """AOTAutograd calls a graph "inference" unless it is the forward or backward half of a training one."""
    return not any(name.endswith(("forward", "backward")) for name in get_aot_compilation_context()[0])


class _Pass(CustomGraphPass):
    def __init__(self, backend: str, earlier: object) -> None:
        self.backend, self.earlier = backend, earlier  # a pass, several or None, as Inductor was given

    def _earlier_passes(self) -> list:
        if isinstance(self.earlier, list | tuple):
            return list(self.earlier)
        return [] if self.earlier is None else [self.earlier]

    def __call__(self, graph: torch.fx.Graph) -> None:  # type: ignore[override]
        for earlier in self._earlier_passes():
            earlier(graph)
        if _is_inference():
            rewrite.replace_grouped_matmuls(graph, self.backend)
        candidates.offer(self.backend if _is_inference() else None)

    def uuid(self) -> object:
        """Keys Inductor's caches. None turns them off, as an earlier pass without an id would have."""
        earlier = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier_passes()]
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        own = __version__, self.backend, hashlib.sha256(sources).digest()
        return (*own, *earlier) if all(earlier) else None


def enable(*, backend: str = "auto") -> None:
    """Applies to every inference graph that is compiled from now on, after any pass already installed.

    `torch.nn.functional.grouped_mm` becomes ours, with a following bias or activation folded in. Under
    `max-autotune`, ours is also a candidate for `mm` and `addmm`.
    """
    backend = resolve(backend)
    disable()
    config.post_grad_custom_pre_pass = _Pass(backend, config.post_grad_custom_pre_pass)


def disable() -> None:
    """Graphs that are already compiled keep their kernels."""
    if isinstance(installed := config.post_grad_custom_pre_pass, _Pass):
        config.post_grad_custom_pre_pass = installed.earlier  # type: ignore[assignment]
    candidates.offer(None)
