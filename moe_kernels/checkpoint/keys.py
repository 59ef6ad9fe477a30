"""The keys of a configuration that bear on the MoE block, but that its family does not read.

Each is harmless, repeats what the layer does anyway, or is named to the user.
"""

import re
from typing import Any

from .config import Config

_BEARS = re.compile(
    r"expert|moe|rout(e|ing)|topk|swiglu|scor(ing|e)_f|^shared_(inter|mlp)|^n_group$|^hidden_act|^mlp_.*cap$"
    r"|hash_layers|situ_|^compression_config$"
)
_HARMLESS = re.compile(
    r"loss|jitter|dropout|^output_router_logits$"  # training
    r"|^index|^mtp_|^vision_"  # sparse attention, the draft head and the image encoder
    r"|^dspark_|^audio_|^talker_"  # another draft head, and the other parts of a multimodal model
    r"|experts_implementation|router_dtype$|fp32_combine$|^moe_norm_min$"  # which change only the rounding
    r"|^shared_moe_mode$"  # MiniMax states it with no shared expert
)
# Recipes of other families. Some loaders apply these to any model whose configuration has them.
_UNSUPPORTED = re.compile(
    r"swiglu_(alpha|beta)|swiglu_limit(s|_list)|softcap|situ_|latent_size|hash_layers|zero_expert_num"
    r"|post_expert_norm|moe_sparsity_config"
)


def _is_off(value: Any) -> bool:
    return not any(value) if isinstance(value, list) else not value


def _agrees(value: Any, implied: Any) -> bool:
    """A list has an entry for each layer."""
    entries = value if isinstance(value, list) else [value]
    return all(entry == implied for entry in entries) or (_is_off(value) and _is_off(implied))


def check_unread(config: Config, implied: dict[str, Any]) -> None:
    """`implied` is what the layer does, under each key by which some family says it.

    Where a key disagrees, or is unknown, the family's own code ignores it too. So that is only a warning.
    """
    for key, value in config.values.items():
        if key in config.asked or value is None or not _BEARS.search(key) or _HARMLESS.search(key):
            continue
        if _agrees(value, implied.get(key)):
            continue
        if _UNSUPPORTED.search(key):
            raise config.error(f"{key} is {value!r:.80}, which is not supported for this model_type")
        if key in implied:
            config.warn(f"{key} is {value!r:.80}, but this model_type runs as if it were {implied[key]!r}")
        else:
            config.warn(
                f"{key} is {value!r:.80}, which may bear on the experts but is unknown, so is ignored"
            )
