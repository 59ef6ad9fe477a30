"""Transformers 5. Importing this module registers `experts_implementation="moe_kernels"`."""

from . import releases

try:
    import transformers
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ImportError(
        f"this adapter needs Transformers 5.17 or later ({releases.REMEDY}): {error}"
    ) from error

from .conversion import convert
from .in_place import NAME, experts_forward
from .report import explain

__all__ = ["convert", "explain"]

releases.warn_if_untested(transformers.__version__)
ExpertsInterface.register(NAME, experts_forward)
FP8ExpertsInterface.register(NAME, experts_forward)
