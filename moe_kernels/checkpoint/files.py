"""A model's files, in a folder or on the hub, where each is downloaded only when it is asked for."""

import json
import os
import re
import sys
import traceback
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

PathLike = str | os.PathLike[str]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError):
    """A file cannot be used. The message names it, and the cause."""


def warn(message: str) -> None:
    """For what may be wrong, or may not. It is shown at the caller's own line."""
    callers = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe())), 1)
    ours = [
        level for level, frame in callers if frame.f_globals.get("__name__", "").startswith("moe_kernels.")
    ]
    warnings.warn(message, stacklevel=ours[-1] + 1)


def check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def parse_json(path: Path, text: bytes | str, **options: Any) -> dict[str, Any]:
    """From bytes, `json` finds the encoding and skips a byte-order mark."""
    try:
        value = json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: expected a JSON object, got {type(value).__name__}")
    return value


def read_json(path: Path, limit: int) -> dict[str, Any]:
    if (size := path.stat().st_size) > limit:
        raise CheckpointError(f"{path}: {size} bytes is over the limit of {limit} for such a file")
    text = path.read_bytes()
    check_not_pointer(path, text)
    return parse_json(path, text)


def _stays_inside(path: Path, folder: Path) -> bool:
    """The hub's cache links `snapshots/COMMIT/...` to `blobs/`; no other link may lead out."""
    folder = folder.resolve()
    if path.resolve().is_relative_to(folder):
        return True
    blobs = [parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots"]
    return path.is_symlink() and (path.parent / path.readlink()).parent.resolve() in map(Path.resolve, blobs)


class ModelFiles:
    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(model), revision
        folder = Path(model).expanduser()
        self._folder = folder if self.name and folder.is_dir() else None
        if self._folder is None and folder.is_file():
            raise CheckpointError(f"{self.name}: expected a model's folder or hub name, got a file")
        if self._folder is None and not (isinstance(model, str) and _HUB_NAME.fullmatch(model)):
            raise CheckpointError(f"{self.name}: no such folder")

    def find(self, name: str) -> Path | None:
        if self._folder is None:
            return self._download(name)
        return path if os.path.isfile(path := self._folder / name) else None  # for any name, however long

    def config(self) -> Path:
        if path := self.find("config.json"):
            return path
        if self._folder is None:
            raise CheckpointError(
                f"{self.name}: not a folder, and neither the hub nor its cache gave config.json"
            )
        raise CheckpointError(f"{self._folder / 'config.json'}: no such file")

    def local_shards(self) -> list[str]:
        """Not those on the hub, which would all have to be downloaded to find a layer. No hidden files."""
        paths = self._folder.glob("[!.]*.safetensors") if self._folder else ()
        return sorted(path.name for path in paths)

    def shard(self, name: str, index: Path) -> Path:
        """A file that `index` names."""
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name:
            raise CheckpointError(f"{index}: {name!r} lies outside the model")
        if relative.suffix != ".safetensors":
            raise CheckpointError(f"{index}: {name!r} is not a safetensors file, and nothing else is read")
        if (path := self.find(name)) is None:
            absent = "is missing" if self._folder else "came from neither the hub nor its cache"
            raise CheckpointError(f"{self.name}/{name}: this shard {absent}, though {index.name} names it")
        if self._folder is not None and not _stays_inside(path, self._folder):
            raise CheckpointError(f"{index}: {name!r} is a link to {path.resolve()}, outside the model")
        return path

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            reason = " ".join(str(error).split())
            raise CheckpointError(
                f"{self.name}: not a folder, and the hub refused {name} ({reason})"
            ) from None
        # Later files come from the same commit, whose name the cache gives to their folder.
        self._revision = path.parents[len(PurePosixPath(name).parts) - 1].name
        return path
