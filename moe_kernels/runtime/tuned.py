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
from ..common.checks import check_choice
from ..common.errors import Declined
from ..common.memory import ceil_power_of_2
from ..cutlass import chips
from ..jit import cache
from ..jit.paths import named_by
from ..spec.family import Stacks
from ..spec.problems import LayerProblem
from ..spec.tokens import Routed
from ..spec.workspace import MAX_CHUNK_TOKENS

if TYPE_CHECKING:
    from ..cutlass.rules import Schedule

VERSION = 2
KERNELS = "generation 1"  # changes only if a schedule comes to mean another kernel than it was measured as
_NAME = "tuning.json"
_BACKENDS = ("cutlass", "triton", "torch")  # as the dispatcher, which imports this, names them
_COUNTS = {str(1 << power) for power in range(MAX_CHUNK_TOKENS.bit_length())}
_LARGEST_SETTING = 2**31 - 1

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
    if named := named_by("MOE_KERNELS_TUNING"):
        return named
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
    """Today's, then version 1's. They name the routed experts alone, which are what the tuner times."""
    device = torch.cuda.get_device_name(place) if (place := problem.device).type == "cuda" else place.type
    if (chip := chips.named()) and not chip.has_wgmma:
        device += f" as {chip}"
    problem = dataclasses.replace(problem, device=torch.device("meta"), routing=None, shared=None)
    texts = json.dumps(_facts(problem), sort_keys=True), compat.problem_in_tuning_v1(problem)
    return [f"{device}/{hashlib.sha256(text.encode()).hexdigest()[:20]}" for text in texts]


def _ignore(file: Path, reason: object) -> None:
    warnings.warn(f"moe_kernels ignores tuning results in {file}: {reason}", stacklevel=1)


def parse(file: Path) -> dict[str, Any]:
    """Its entries by key; none if it does not exist. Raises ValueError with the reason if it is unusable."""
    try:
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and content.get("version") == 1 and "problems" in content:
            content = {"version": VERSION, "problems": compat.tuning_from_v1(content["problems"])}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError, AttributeError) as error:
        raise ValueError(f"it cannot be read ({error})") from error
    if not isinstance(content, dict) or not isinstance(content.get("problems"), dict):
        raise ValueError("it is not a tuning file")
    if content.get("version") != VERSION:
        raise ValueError(f"it has format {content.get('version')!r}, and this release reads 1 to {VERSION}")
    return content["problems"]


def _read(file: Path) -> dict[str, Any] | None:
    """None if it is there, but unusable."""
    try:
        return parse(file)
    except ValueError as reason:
        _ignore(file, reason)
        return None


def _setting(tokens: str, fields: Any) -> Setting | None:
    from ..cutlass.rules import Schedule

    if tokens not in _COUNTS:
        raise ValueError(f"tokens: expected a power of two up to {MAX_CHUNK_TOKENS}, got {tokens!r}")
    if fields is None:
        return None
    check_choice("backend", backend := fields["backend"], _BACKENDS)
    if fields["schedule"] is None:
        return Setting(backend)
    if backend != "cutlass":
        raise ValueError(f"schedule: the {backend} back end has none")
    schedule = Schedule.from_json(fields["schedule"])  # its kernels are looked up among the layer's
    for name, value in schedule.settings().items():
        most = 1 if isinstance(getattr(type(schedule), name), bool) else _LARGEST_SETTING
        if not 0 <= value <= most:
            raise ValueError(f"{name}: expected 0 to {most}, got {value}")
    return Setting(backend, schedule)


def _settings(file: Path, entry: Any) -> dict[int, Setting | None]:
    try:
        if entry["kernels"] != KERNELS:
            _ignore(file, f"they are for {entry['kernels']}, and this is {KERNELS}; tune again")
            return {}
        return {int(tokens): _setting(tokens, fields) for tokens, fields in entry["tokens"].items()}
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

    def _for(self, tokens: Routed) -> Any:
        found = self._kernels.get(ceil_power_of_2(tokens.x.shape[0])) if tokens.expert_map is None else None
        return self._default if found is None else found[1]

    def __call__(self, tokens: Routed, weights: Stacks, out: torch.Tensor, workspace: Any) -> None:
        self._for(tokens)(tokens, weights, out, workspace)

    def repeater(self, tokens: Routed, weights: Stacks) -> Any:
        kernel = self._for(tokens)
        return kernel.repeater(tokens, weights) if hasattr(kernel, "repeater") else None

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
