"""How an option that we have not classified is told from its default. Needs neither framework."""

import dataclasses

import pytest
import torch

from moe_kernels.adapters.serving.options import Known, attributes, optional
from moe_kernels.adapters.serving.policy import Unserved

KNOWN = Known("Layer", honoured="size", harmless="hint", lacking="norm")


@dataclasses.dataclass
class Config:
    size: int
    hint: str = ""
    norm: torch.Tensor | None = None
    fused: bool = True
    gain: float = 1.0
    hooks: list = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    "change", [{"norm": torch.ones(2)}, {"fused": False}, {"gain": 0.0}, {"gain": None}, {"hooks": [print]}]
)
def test_only_a_value_other_than_the_default_is_refused(change):
    KNOWN.check_fields(Config(3, "any", gain=1))
    with pytest.raises(Unserved, match=f"^Layer's {next(iter(change))}$"):
        KNOWN.check_fields(Config(3, **change))


def test_arguments_count_by_position_and_by_name():
    def build(self, size, gain=1.0, **others): ...

    KNOWN.check_call(build, object(), 3, 1.0, new=None)
    with pytest.raises(Unserved, match="Layer's gain, new"):
        KNOWN.check_call(build, object(), 3, 2.0, new=0)


@pytest.mark.parametrize("value", [0, torch.ones(2), torch.nn.Parameter(torch.ones(2)), torch.nn.Tanh()])
def test_whatever_is_added_to_a_module_is_seen(value):
    layer = torch.nn.Linear(2, 2)
    born_with = list(attributes(layer))
    layer.hint, layer.off = "any", False
    KNOWN.check_additions(layer.eval(), born_with)
    layer.new = value
    with pytest.raises(Unserved, match="Layer's new"):
        KNOWN.check_additions(layer, born_with)


def test_a_property_that_fails_is_not_taken_for_absent():
    class Method:
        @property
        def block(self):
            return self.renamed

    assert optional(Method(), "absent") is None
    with pytest.raises(AttributeError, match="renamed"):
        optional(Method(), "block")
