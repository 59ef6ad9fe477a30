"""Which of a model's layers have experts. Families say it in many ways, and none contradicts another."""

from .config import Config
from .family import Family

_MAX_LAYERS = 4096
_HASH = "hash_moe"
_WITH_EXPERTS = ("sparse", "moe", _HASH, "E")  # the last in Nemotron-H's string of letters
_DENSE_PREFIX_KEYS = (
    "num_dense_layers",
    "num_dense_blocks",
    "moe_layer_start_index",
    "first_k_dense_replace",
)
_STEP_KEYS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
_LIST_KEYS = ("moe_layers", "moe_layers_enum", "moe_layer_freq")


def _kinds(config: Config, family: Family) -> list[object] | None:
    if (key := config.spelling(family.layer_kinds_keys)) not in config:
        return None
    return list(config.get(key, str if isinstance(config.values[key], str) else list))


def _numbers(config: Config, key: str) -> list[object]:
    if not isinstance(text := config.values[key], str):
        return config.get(key, list)
    try:
        return [int(number) for number in text.split(",") if number.strip()]
    except ValueError:
        raise config.error(f"{key}: expected numbers between commas, got {text!r:.80}") from None


def _by_rule(config: Config, layers: range) -> list[int]:
    first = config.count(config.spelling(_DENSE_PREFIX_KEYS), 0, least=0)
    last = config.count("moe_layer_end_index", -1, least=-1)
    steps, dense = [config.count(key, 1) for key in _STEP_KEYS], config.get("mlp_only_layers", list, [])
    period = config.count(config.spelling(("expert_layer_period", "moe_layer_freq")), 1)
    offset = config.count("expert_layer_offset", 0, least=0)
    return [
        i
        for i in layers[first : None if last < 0 else last + 1]
        if all((i + 1) % step == 0 for step in steps) and i % period == offset and i not in dense
    ]


def moe_layers(config: Config, family: Family) -> tuple[int, ...]:
    config.asked.update(_DENSE_PREFIX_KEYS, _STEP_KEYS, _LIST_KEYS)  # a list overrides the others
    if not (config.get("enable_moe_block", bool, True) and config.get("use_moe", bool, True)):
        return ()
    if (kinds := _kinds(config, family)) is not None:  # it may go on into the draft head
        count = config.count("num_hidden_layers", len(kinds), most=_MAX_LAYERS)
        return tuple(i for i, kind in enumerate(kinds[:count]) if kind in _WITH_EXPERTS)
    layers = range(config.count("num_hidden_layers", most=_MAX_LAYERS))
    if (key := config.spelling(_LIST_KEYS[:2])) in config:
        listed = _numbers(config, key)
        return tuple(i for i in layers if i in listed)
    if isinstance(flags := config.values.get("moe_layer_freq"), list):
        return tuple(i for i, flag in zip(layers, flags, strict=False) if flag)
    return tuple(_by_rule(config, layers))


def hash_layers(config: Config, family: Family) -> set[int]:
    """Those in which a table of token ids chooses the experts."""
    kinds = _kinds(config, family)
    hashed = {i for i, kind in enumerate(kinds or ()) if kind == _HASH}
    if family.table is None:
        if hashed:
            raise config.error(f"{_HASH} layers are not supported for this model_type")
        return hashed
    count = config.count("num_hash_layers", least=0, most=_MAX_LAYERS)
    return set(range(count)) if kinds is None else hashed
