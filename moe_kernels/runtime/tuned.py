"""The file of tuning results, and the kernel that follows it.

The file is JSON: `{"version": 2, "problems": {KEY: {"about": ..., "kernels": ..., "tokens": {N: SETTING}}}}`.
`N` is a power of two, and its setting serves more than N/2 tokens and at most N. It is null where the
default won.
"""

import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import compat
from ..common.errors import Declined
from ..common.memory import ceil_power_of_2
from ..jit import cache
from ..spec.family import Stacks
from ..spec.problems import LayerProblem
from ..spec.tokens import Routed

if TYPE_CHECKING:
    from ..cutlass.sm90.schedule import Schedule

VERSION = 2
KERNELS = "generation 1"  # changes only if a schedule comes to mean another kernel than it was measured as
_NAME = "tuning.json"

KernelOf = Callable[[LayerProblem, str], Any]  # by the name of its back end


@dataclass(frozen=True)
class Setting:
    backend: str
    schedule: "Schedule | None" = None  # of the cutlass back end

    def kernel(self, problem: LayerProblem, tokens: int, kernel_of: KernelOf) -> Any:
        from ..cutlass.sm90.variants import Pinned

        default = kernel_of(problem, self.backend)
        return default if self.schedule is None else Pinned(problem, self.schedule, tokens)

    def __str__(self) -> str:
        return self.backend if self.schedule is None else f"{self.backend}: {self.schedule}"


def path(*, to_write: bool = False) -> Path | None:
    if named := os.environ.get("MOE_KERNELS_TUNING"):
        return Path(named)
    if to_write:
        return cache.folder() / _NAME
    folders = cache.readable_folders() if os.name == "posix" else ()
    return next((folder / _NAME for folder in folders if (folder / _NAME).exists()), None)


def _facts(value: Any) -> object:
    """Without fields that have their default, so that a new one changes no key."""
    if not dataclasses.is_dataclass(value):
        return str(value)
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: _facts(given) for field, given in fields if given != field.default}


def _keys(problem: LayerProblem) -> list[str]:
    """Today's, then version 1's. Without routing, so that frameworks which route find the results too."""
    device = torch.cuda.get_device_name(place) if (place := problem.device).type == "cuda" else place.type
    problem = dataclasses.replace(problem, device=torch.device("meta"), routing=None)
    texts = json.dumps(_facts(problem), sort_keys=True), compat.problem_in_tuning_v1(problem)
    return [f"{device}/{hashlib.sha256(text.encode()).hexdigest()[:20]}" for text in texts]


def _ignore(file: Path, reason: object) -> None:
    warnings.warn(f"moe_kernels ignores tuning results in {file}: {reason}", stacklevel=1)


def _read(file: Path) -> dict[str, Any] | None:
    """None if it is there, but unusable."""
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        _ignore(file, f"it cannot be read ({error})")
        return None
    if not isinstance(content, dict) or not isinstance(content.get("problems"), dict):
        _ignore(file, "it is not a tuning file")
    elif content.get("version") == 1:
        return compat.tuning_from_v1(content["problems"])
    elif content.get("version") != VERSION:
        _ignore(file, f"it has format {content.get('version')}, and this release reads 1 to {VERSION}")
    else:
        return content["problems"]
    return None


def _settings(file: Path, entry: Any) -> dict[int, Setting | None]:
    from ..cutlass.sm90.variants import from_json

    try:
        if entry["kernels"] != KERNELS:
            _ignore(file, f"they are for {entry['kernels']}, and this is {KERNELS}; tune again")
            return {}
        return {
            int(tokens): fields
            and Setting(fields["backend"], fields["schedule"] and from_json(fields["schedule"]))
            for tokens, fields in entry["tokens"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        _ignore(file, f"an entry is damaged ({error!r})")
        return {}


def load(problem: LayerProblem) -> dict[int, Setting | None]:
    if (file := path()) is None or not (problems := _read(file)):
        return {}
    return next((_settings(file, problems[key]) for key in _keys(problem) if key in problems), {})


def save(problem: LayerProblem, about: str, tokens: int, setting: Setting | None) -> Path:
    """Adds one result, atomically, to whatever other processes have saved."""
    file, keys = path(to_write=True), _keys(problem)
    assert file is not None
    file.parent.mkdir(parents=True, exist_ok=True)
    with cache.locked(file):
        if (problems := _read(file)) is None:
            problems = {}
            file.with_name(f"{file.name}.old").write_bytes(file.read_bytes())
        entries = [problems.pop(key) for key in keys if key in problems]
        settings = (_settings(file, entries[0]) if entries else {}) | {tokens: setting}
        by_tokens = {count: each and dataclasses.asdict(each) for count, each in sorted(settings.items())}
        problems[keys[0]] = {"about": about, "kernels": KERNELS, "tokens": by_tokens}
        partial = file.with_name(f"{file.name}.{os.getpid()}")
        partial.write_text(json.dumps({"version": VERSION, "problems": problems}, indent=1))
        partial.replace(file)
    return file


class Tuned:
    """Calls with an `expert_map` load the experts otherwise than the tuner did, and keep the default."""

    def __init__(self, default: Any, kernels: dict[int, tuple[str, Any]]) -> None:
        self._default, self._kernels = default, kernels

    def __call__(self, tokens: Routed, weights: Stacks, out: torch.Tensor, workspace: Any) -> None:
        found = self._kernels.get(ceil_power_of_2(out.shape[0])) if tokens.expert_map is None else None
        (self._default if found is None else found[1])(tokens, weights, out, workspace)

    def describe(self, tokens: int) -> str:
        if (found := self._kernels.get(ceil_power_of_2(tokens))) is None:
            return self._default.describe(tokens)
        return f"tuned to {found[0]}, {found[1].describe(tokens)}"


def apply(
    problem: LayerProblem, default: Any, backend: str, allowed: Collection[str], kernel_of: KernelOf
) -> Any:
    """The `default` kernel of `backend`, except where tuning found a faster one on an `allowed` one."""
    kernels = {}
    allowed = tuple([backend] if problem.batch_invariant else allowed)  # back ends sum in different orders
    for tokens, setting in load(problem).items():
        if setting and setting.backend in allowed:
            try:
                kernels[tokens] = setting.backend, setting.kernel(problem, tokens, kernel_of)
            except Declined as reason:
                warnings.warn(f"moe_kernels cannot use a tuning result: {reason}", stacklevel=1)
    return Tuned(default, kernels) if kernels else default
