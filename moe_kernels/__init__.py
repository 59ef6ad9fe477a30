"""Fast mixture-of-experts layers and grouped GEMMs. Names outside `__all__` are unstable."""

from typing import TYPE_CHECKING

from .activation import Activation
from .backend import Declined
from .dispatch import FallbackWarning
from .functional import fused_experts, fused_moe
from .gemm import grouped_mm
from .layer import FusedMoE
from .lists import grouped_gemm
from .plan import expert_plan
from .routing import Routing
from .version import __version__
from .weights import ExpertWeights
from .workspace import workspace_bytes

__all__ = [
    "Activation",
    "Declined",
    "ExpertWeights",
    "FallbackWarning",
    "FusedMoE",
    "Routing",
    "__version__",
    "expert_plan",
    "fused_experts",
    "fused_moe",
    "grouped_gemm",
    "grouped_mm",
    "tune",
    "workspace_bytes",
]

if TYPE_CHECKING:
    from .tuning import tune
else:

    def __getattr__(name: str) -> object:
        """The tuner imports the compiler's driver, which most programs never need."""
        if name != "tune":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .tuning import tune

        return tune
