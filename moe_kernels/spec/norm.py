"""What some models do to each expert's output before they weight it."""

from dataclasses import KW_ONLY, dataclass, replace

import torch

from ..common.checks import FLOATS, check_tensor, check_type

NORM_TENSORS = ("weight", "input_weight")
NEEDS_WHOLE_ROWS = "a norm after each expert needs its whole output, so shard by experts"


@dataclass(frozen=True, eq=False)
class ExpertNorm:
    """`rms(y * input_weight) * weight` for an expert's output `y`, where `rms(v)` is
    `v / sqrt(mean(v^2) + eps)`, in float32.

    Each weight is `[E, H]` over the local experts, or `[H]` if they share it, or None for ones.
    """

    eps: float = 1e-6
    _: KW_ONLY
    weight: torch.Tensor | None = None
    input_weight: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if not 2.0**-126 <= self.eps < 2.0**127:  # without one, a row of zeros would give NaN
            raise ValueError(f"eps: expected a positive number within float32's range, got {self.eps}")
        object.__setattr__(self, "eps", float(self.eps))
        for name, tensor in self._tensors().items():
            check_tensor(name, tensor, FLOATS)
            object.__setattr__(self, name, tensor.detach())

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in NORM_TENSORS if (tensor := getattr(self, name)) is not None}

    def _checked(self, experts: int, hidden: int, device: torch.device) -> "ExpertNorm":
        """As kernels read it: with contiguous weights."""
        copies = {}
        for name, tensor in self._tensors().items():
            shape = (hidden,) if tensor.dim() == 1 else (experts, hidden)
            check_tensor(f"norm_{name}", tensor, FLOATS, shape, device)
            if not tensor.is_contiguous():
                copies[name] = tensor.contiguous()
        return replace(self, **copies) if copies else self  # type: ignore[arg-type]

    def _of(self, experts: range) -> "ExpertNorm":
        """For a shard that holds only these."""
        stacks = {name: tensor for name, tensor in self._tensors().items() if tensor.dim() == 2}
        cut = {name: stack[experts.start : experts.stop].clone() for name, stack in stacks.items()}
        return replace(self, **cut)  # type: ignore[arg-type]


def eps_of(norm: ExpertNorm | None) -> float | None:
    """Of a caller's `expert_norm`."""
    if norm is None:
        return None
    check_type("expert_norm", norm, ExpertNorm)
    return norm.eps
