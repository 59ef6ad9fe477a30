"""What the configurations of GPTQ and AWQ declare. GPTQModel writes both, with the same overrides."""

import re
from collections.abc import Callable
from typing import Any

import torch

from . import targets
from .config import Config
from .schemes import Declaration, Unsupported, Verdict, excluded, integer_scheme
from .targets import Target

_FORMAT_KEYS = ("checkpoint_format", "format", "version")
# Keys that change what the tensors mean, with the values that do not.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "pack_dtype": ("int32", "torch.int32"),
    "is_marlin_format": (False,),
    "rotation": ("",),
    "adapter": ({},),
}
_BORROWING = (0, 9), (7, 7)  # GPTQModel's first and last releases that are known to; see `gptq_zero_points`


def _spelt(config: Config, *keys: str) -> str:
    return next((key for key in keys if key in config), keys[0])


def _formats(config: Config) -> set[str]:
    return {config.get(key, str).lower() for key in _FORMAT_KEYS if key in config}


def merged(config: Config, beside: Config) -> Config:
    """The quantiser's own file may say more than the copy in config.json, such as that it is version 2."""
    if (ours := _formats(config)) and (theirs := _formats(beside)) and ours != theirs:
        raise config.error(f"the format is {'/'.join(sorted(ours))}, but {beside.path.name} disagrees")
    return Config(config.path, beside.values | {k: v for k, v in config.values.items() if v is not None})


def _borrows(config: Config) -> bool:
    writers = " ".join(config.section("meta").names("quantizer")).lower()
    release = re.search(r"\bgptqmodel:(\d{1,9})\.(\d{1,9})", writers)
    return release is not None and _BORROWING[0] <= (int(release[1]), int(release[2])) <= _BORROWING[1]


def _scheme(config: Config, storage: str, *, zero_points: bool) -> Verdict:
    for key, plain in _PLAIN.items():
        if key in config and config.values[key] not in plain:
            return Unsupported(f"{key} {config.values[key]!r:.80} is not supported")
    bits = config.get(_spelt(config, "bits", "w_bit"), int)
    group = config.get(_spelt(config, "group_size", "q_group_size"), int)
    ordered = config.get("desc_act", bool, False)
    return integer_scheme(
        storage, bits, group, zero_points=zero_points, ordered=ordered, scale_dtype=torch.half
    )


def _gptq_scheme(config: Config) -> Verdict:
    if (formats := _formats(config) or {"gptq"}) not in ({"gptq"}, {"gptq_v2"}):
        return Unsupported(
            f"GPTQ's format {'/'.join(sorted(formats))} is not supported; gptq and gptq_v2 are"
        )
    storage = "gptq_borrowed" if formats == {"gptq"} and _borrows(config) else formats.pop()
    return _scheme(config, storage, zero_points=not config.get("sym", bool, True))


def _awq_scheme(config: Config) -> Verdict:
    if others := (_formats(config) - {"gemm"}) | ({config.get("backend", str, "").lower()} & {"llm-awq"}):
        return Unsupported(f"AWQ's version {min(others)} is not supported; gemm is")
    if (bits := config.get(_spelt(config, "bits", "w_bit"), int)) != 4:
        return Unsupported(f"{bits}-bit AWQ is not supported; 4 bits are")
    return _scheme(config, "awq", zero_points=config.get("zero_point", bool, True))


def _listed(config: Config) -> Target:
    """Optimum's list, of lists, of the modules that it quantised."""
    key = "modules_in_block_to_quantize"
    names = [
        name for each in config.get(key, list, []) for name in Config(config.path, {key: each}).names(key)
    ]
    return targets.wildcards(names) if names else targets.anything


def _declaration(config: Config, scheme: Callable[[Config], Verdict]) -> Declaration:
    """The first expression of `dynamic` that matches a module excludes it (`-:`), or overrides its keys."""
    dynamic, rules = config.section("dynamic"), list[tuple[Target, Verdict]]()
    for pattern in dynamic.values:
        target = targets.name_or_regex(config, ["re:" + re.sub(r"^[-+]:", "", pattern)])
        if pattern.startswith("-:"):
            rules.append((target, None))
        else:
            rules.append(
                (target, scheme(Config(config.path, config.values | dynamic.section(pattern).values)))
            )
    return Declaration([*rules, (_listed(config), scheme(config))], ignored=excluded(config))


def gptq(config: Config, model: Config) -> Declaration:
    return _declaration(config, _gptq_scheme)


def awq(config: Config, model: Config) -> Declaration:
    return _declaration(config, _awq_scheme)
