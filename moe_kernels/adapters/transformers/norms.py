"""Recognises the norm that an experts module applies to each expert's output."""

from typing import Any, NamedTuple

import torch

from ...reference.norm import normalize
from ...spec.norm import ExpertNorm
from .sketches import Sketch, sketch_of

# How the interface declares it, and where its models keep it.
NAMES = frozenset({"has_post_expert_norm", "_apply_post_expert_norm", "post_expert_norm"})


class NormForm(NamedTuple):
    """How the `weight` of a module's `post_expert_norm` enters an `ExpertNorm`."""

    field: str
    offset: int  # 1 for a weight that is centred on zero

    def of(self, experts: Any) -> ExpertNorm:
        module = experts.post_expert_norm
        return ExpertNorm(
            module.eps, **{self.field: module.weight.float() + 1 if self.offset else module.weight}
        )


_FORMS = [NormForm(field, offset) for field in ("weight", "input_weight") for offset in (0, 1)]


def norm_sketch(experts: Any) -> Sketch | None:
    """None if it has no norm, or one that cannot be probed."""
    own = experts.__dict__
    if own.get("has_post_expert_norm") is not True or "_apply_post_expert_norm" in own:
        return None
    return sketch_of(experts._modules.get("post_expert_norm"), has_parameters=True)


def form_of(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> NormForm | None:
    """The one that gives what the module does for these `rows`, from these experts."""
    if list(experts.post_expert_norm._parameters) != ["weight"]:
        return None
    theirs = experts._apply_post_expert_norm(rows.clone(), ids)
    ours = ((form, normalize(form.of(experts), rows.clone(), ids)) for form in _FORMS)
    return next((form for form, result in ours if torch.allclose(result, theirs, rtol=1e-4, atol=0)), None)
