"""The file of tuning results, and the kernel that follows it.

The file is JSON: `{"version": 1, "problems": {KEY: {"about": ..., "kernels": ..., "tokens": {N: SETTING}}}}`.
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

from .backend import Declined, LayerCall, LayerKernel, LayerProblem
from .version import __version__

if TYPE_CHECKING:
    from .cutlass.config import Schedule

VERSION = 1
_NAME = "tuning.json"

KernelOf = Callable[[LayerProblem, str], LayerKernel]  # by the name of its back end


@dataclass(frozen=True)
class Setting:
    backend: str
    schedule: "Schedule | None" = None  # of the cutlass back end

    def kernel(self, problem: LayerProblem, tokens: int, kernel_of: KernelOf) -> LayerKernel:
        from .cutlass.variants import Pinned

        default = kernel_of(problem, self.backend)
        return default if self.schedule is None else Pinned(problem, self.schedule, tokens)

    def __str__(self) -> str:
        return self.backend if self.schedule is None else f"{self.backend}: {self.schedule}"


def ceiling(tokens: int) -> int:
    return 1 << (tokens - 1).bit_length()


def path(*, to_write: bool = False) -> Path | None:
    from .cutlass import cache

    if named := os.environ.get("MOE_KERNELS_TUNING"):
        return Path(named)
    if to_write:
        return cache.folder() / _NAME
    folders = cache.readable_folders() if os.name == "posix" else ()
    return next((folder / _NAME for folder in folders if (folder / _NAME).exists()), None)


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _key(problem: LayerProblem) -> str:
    """Routing is left out, so that frameworks which route by themselves find the same results."""
    facts = dataclasses.replace(problem, device=torch.device("meta"), routing=None)
    return f"{_device_name(problem.device)}/{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}"


def _kernels_version() -> str:
    from .cutlass.build import sources_digest

    return f"moe_kernels {__version__} (sources {sources_digest()})"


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
    elif content.get("version") != VERSION:
        _ignore(file, f"it has format {content.get('version')}, and this release reads {VERSION}")
    else:
        return content["problems"]
    return None


def _settings(file: Path, entry: Any) -> dict[int, Setting | None]:
    from .cutlass.variants import from_json

    try:
        if entry["kernels"] != _kernels_version():
            _ignore(file, f"they are for {entry['kernels']}, and this is {_kernels_version()}; tune again")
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
    file = path()
    entry = file and (_read(file) or {}).get(_key(problem))
    return {} if file is None or entry is None else _settings(file, entry)


def save(problem: LayerProblem, about: str, tokens: int, setting: Setting | None) -> Path:
    """Adds one result, atomically, to whatever other processes have saved."""
    from .cutlass import cache

    file, key = path(to_write=True), _key(problem)
    assert file is not None
    file.parent.mkdir(parents=True, exist_ok=True)
    with cache.locked(file):
        if (problems := _read(file)) is None:
            problems = {}
            file.with_name(f"{file.name}.old").write_bytes(file.read_bytes())
        settings = (_settings(file, problems[key]) if key in problems else {}) | {tokens: setting}
        by_tokens = {count: each and dataclasses.asdict(each) for count, each in sorted(settings.items())}
        problems[key] = {"about": about, "kernels": _kernels_version(), "tokens": by_tokens}
        partial = file.with_name(f"{file.name}.{os.getpid()}")
        partial.write_text(json.dumps({"version": VERSION, "problems": problems}, indent=1))
        partial.replace(file)
    return file


class Tuned:
    """Calls with an `expert_map` load the experts otherwise than the tuner did, and keep the default."""

    def __init__(self, default: LayerKernel, kernels: dict[int, tuple[str, LayerKernel]]) -> None:
        self._default, self._kernels = default, kernels

    def __call__(self, call: LayerCall) -> None:
        found = self._kernels.get(ceiling(call.x.shape[0]))
        (self._default if found is None or call.expert_map is not None else found[1])(call)

    def describe(self, tokens: int) -> str:
        if (found := self._kernels.get(ceiling(tokens))) is None:
            return self._default.describe(tokens)
        return f"tuned to {found[0]}, {found[1].describe(tokens)}"


def apply(problem: LayerProblem, backend: str, allowed: Collection[str], kernel_of: KernelOf) -> LayerKernel:
    """The kernel of `backend`, except where tuning found a faster one among the `allowed` back ends."""
    default, kernels = kernel_of(problem, backend), {}
    allowed = tuple([backend] if problem.batch_invariant else allowed)  # back ends sum in different orders
    for tokens, setting in load(problem).items():
        if setting and setting.backend in allowed:
            try:
                kernels[tokens] = setting.backend, setting.kernel(problem, tokens, kernel_of)
            except Declined as reason:
                warnings.warn(f"moe_kernels cannot use a tuning result: {reason}", stacklevel=1)
    return Tuned(default, kernels) if kernels else default
