"""Taking over a block's router and shared expert, beside routed experts that are prepared.

Both stay the framework's modules and keep their weights, so its loaders and reloads work as before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...common.errors import Declined
from ...common.torch_internals import is_hooked
from ...runtime import dispatch, logits, ops
from ...runtime.apart import Apart
from ...spec.activation import SILU
from ...spec.linear import Linear
from ...spec.shared import Shared
from ...spec.weights import ExpertWeights
from . import probes
from .experts import ServedExperts
from .linears import Matrix, check_plain
from .options import optional
from .policy import Unserved, check_obstacles, probing

ROUTER, SHARED = "the router", "the shared expert"
_UP_NAMES = ("gate_up_proj", "up_proj")


def why_slower(
    part: Linear | Shared, backend: str, routed: ExpertWeights, build: Callable[[], dispatch.Choice[Any]]
) -> str | None:
    """Why the framework, with its second stream, is the faster one. `routed` is the routed experts' w2."""
    if backend != "cutlass":
        return "ours is faster only on cutlass"
    if isinstance(part, Linear) and part.weight.dtype == torch.float32:
        return "float32 weights"
    if isinstance(part, Shared) and (part.w2.format, part.w2.block) != (routed.format, routed.block):
        return "another format than the routed experts'"
    choice = build()
    return choice.served.reason if isinstance(choice.served, Apart) else choice.declined.get("cutlass")


@contextlib.contextmanager
def attempt(served: ServedExperts, part: str) -> Iterator[None]:
    """Notes for the log whether `part` was taken. Leaving one is no fault, even for MOE_KERNELS_STRICT."""
    try:
        with probing("its tensors"):
            yield
    except (Unserved, Declined) as reason:
        served.parts[part] = str(reason)
    else:
        served.parts[part] = None


class Router:
    """Gives the logits of a linear `module`, in the dtype in which it gives them. Else raises `Unserved`."""

    def __init__(self, served: ServedExperts, layer: nn.Module, module: nn.Module) -> None:
        routed, dtype = served.weights(layer)[1], served.dtype
        check_plain(module, served.device)
        self._module, self._dtype = module, dtype
        self._has_bias = optional(module, "bias") is not None
        self._options = served.backend, served.options.batch_invariant
        x = torch.zeros(1, routed.shape[1], dtype=dtype, device=served.device)
        weight, bias, _ = matrix = self._matrix()
        check_obstacles(
            {
                "a bias that is added elsewhere": self._has_bias and optional(module, "skip_bias_add"),
                "a matrix that we would have to copy": matrix.checked("router", x).weight is not weight,
            }
        )
        if reason := why_slower(matrix, served.backend, routed, self._build):
            raise Unserved(reason)
        self._dtype = probes.logits_dtype(module, weight, bias, dtype)
        self(x)  # the first call must not come during the capture of a graph

    def _matrix(self) -> Linear:
        module: Any = self._module
        return Linear(module.weight.data, module.bias.data if self._has_bias else None, self._dtype)

    def _build(self) -> dispatch.Choice[Any]:
        return logits.choose(self._dtype, self._matrix().weight, *self._options)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return ops.router_logits(x, self._matrix(), *self._options)


class SharedExpert:
    """Reads an `mlp` for the `shared=` of `ServedExperts`, whose kernels it builds. Else raises `Unserved`.

    `gate` is the linear layer whose sigmoid weights the output, and `mlp` applies it. We add that rank's
    output, times `scale`, to its routed experts'.
    """

    def __init__(
        self,
        served: ServedExperts,
        layer: nn.Module,
        mlp: nn.Module,
        gate: nn.Module | None = None,
        *,
        scale: float = 1.0,
    ) -> None:
        routed, children = served.weights(layer)[1], dict(mlp.named_children())
        up = next((children[name] for name in _UP_NAMES if name in children), None)
        if up is None or (down := children.get("down_proj")) is None:
            raise Unserved(f"no gate_up_proj and down_proj in {type(mlp).__name__}")
        linears = [up, down] if gate is None else [up, down, gate]
        self._matrices = [Matrix(linear, served.device) for linear in linears]
        read = {parameter for linear in linears for parameter in linear.parameters()}
        unread = [name for name, parameter in mlp.named_parameters() if parameter not in read]
        check_obstacles(
            {
                f"the parameters {', '.join(unread)}": unread,
                "hooks on it": any(map(is_hooked, mlp.modules())),
                "a gate that is not one row of floats": any(
                    each.fetch().shape[1] != 1 or each.fetch().scale is not None
                    for each in self._matrices[2:]
                ),
            }
        )
        self._dtype, self._scale = served.dtype, scale
        self._options = served.options._replace(weight_input=False)

        @functools.cache
        def build() -> dispatch.Choice[Any]:
            """The probe runs the framework's kernels, which may need compiling, so it waits for the rule."""
            candidates = self._options.activation, SILU
            found = probes.shared_activation(mlp, self._matrices, candidates, self._dtype)
            self._options = self._options._replace(activation=found)
            return served.runner(layer, self.fetch()).choice

        if reason := why_slower(self.fetch(), served.backend, routed, build):
            raise Unserved(reason)
        build()
        served.warm_up(layer, shared=self.fetch())

    def fetch(self) -> Shared:
        """For one call."""
        up, down, *gate = (matrix.fetch() for matrix in self._matrices)
        weighting = Linear(gate[0].data[0], None, self._dtype) if gate else None
        return Shared(up, down, self._options, weighting, self._scale)
