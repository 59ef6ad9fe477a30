"""Which of a model's files holds each tensor."""

import re
from pathlib import Path

from .files import CheckpointError, ModelFiles, read_json, warn
from .tensors import Entry, TensorFile

MAX_INDEX_BYTES = 128 << 20
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.*?)(\d{1,6})-of-(\d{1,6})\.safetensors")


def _read_index(index: Path) -> dict[str, str]:
    shard_of = read_json(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise CheckpointError(f"{index}: expected a weight_map from tensor names to file names")
    return shard_of


def _is_one_of_several(single: Path, index: Path) -> bool:
    """If the index does not name the file, one of the two was left by an earlier save."""
    try:
        shards = set(_read_index(index).values())
    except CheckpointError:
        shards = set()
    if single.name not in shards:
        warn(
            f"{single}: lies beside {index.name}, which does not name it. As in Transformers, this file is "
            "read and the index is not; remove whichever is stale"
        )
    return single.name in shards and len(shards) > 1


def _check_whole(folder: Path, shards: list[str]) -> None:
    """With no index, nothing else would show that a missing shard held a bias."""
    sets: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        sets.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    for (stem, count), numbers in sets.items():
        if missing := set(range(1, count + (0 not in numbers))) - numbers:  # some count from 0
            raise CheckpointError(f"{folder}: shard {min(missing)} of the {count} named {stem}* is missing")


class ModelTensors:
    """All of a model's tensors by name. An index's shard is fetched when one of its own is asked for."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._open: dict[str, TensorFile] = {}
        self._shard_of: dict[str, str] = {}
        single, index = files.find(_SINGLE), files.find(_INDEX)
        if index and (not single or _is_one_of_several(single, index)):
            self.path, self._shard_of = index, _read_index(index)
        elif single:
            self.path = single
            self._add(single)
        elif shards := files.local_shards():
            self.path = files.config().parent
            _check_whole(self.path, shards)
            for shard in shards:
                self._add(files.shard(shard, self.path))
        else:
            raise CheckpointError(
                f"{files.name}: has neither {_SINGLE} nor {_INDEX} (pickled weights are never read)"
            )

    def _add(self, path: Path) -> None:
        self._open[path.name] = TensorFile(path)
        for name in self._open[path.name].names():
            if (other := self._shard_of.setdefault(name, path.name)) != path.name:
                raise CheckpointError(f"{path}: {name} is also in {other}, and no index says which counts")

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def under(self, prefix: str | tuple[str, ...]) -> list[str]:
        return [name for name in self._shard_of if name.startswith(prefix)]

    def unlisted(self, prefix: str | tuple[str, ...]) -> list[Entry]:
        """The tensors that the shards opened so far hold, though the index leaves them out."""
        held = ((file, name) for file in self._open.values() for name in file.names())
        return [file[name] for file, name in held if name.startswith(prefix) and name not in self]

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise CheckpointError(f"{self.path}: has no tensor {name}")
        if (shard := self._shard_of[name]) not in self._open:
            self._open[shard] = TensorFile(self._files.shard(shard, self.path))
        return self._open[shard][name]
