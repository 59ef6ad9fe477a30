"""Where built libraries are kept, and how one is known to be whole."""

import contextlib
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import Declined
from .paths import expanded, named_by

_DIGEST_BYTES = 32
_WORK_PREFIX = "building-"
_ABANDONED_SECONDS = 24 * 3600


def candidates() -> Iterator[Path]:
    if named := named_by("MOE_KERNELS_CACHE"):
        yield named
    home = named_by("XDG_CACHE_HOME") or expanded("~/.cache")
    if home.is_absolute():  # else this user has no home
        yield home / "moe_kernels"
    with contextlib.suppress(FileNotFoundError):  # no temporary folder is writable
        yield Path(tempfile.gettempdir(), f"moe_kernels-{os.getuid()}")


def _is_personal(group: int, owner: int) -> bool:
    """Many systems give each user a group of their own, and make new folders writable by it."""
    import grp  # POSIX only, as the kernels are
    import pwd

    try:
        entry, user = grp.getgrgid(group), pwd.getpwuid(owner).pw_name
    except KeyError:
        return False
    return entry.gr_name == user and set(entry.gr_mem) <= {user}


def is_open_to_others(folder: Path) -> bool:
    """Whether anyone but its owner could put a library there, which would then be run."""
    status = folder.stat()
    by_group = status.st_mode & stat.S_IWGRP and not _is_personal(status.st_gid, status.st_uid)
    return bool(by_group or status.st_mode & stat.S_IWOTH)


def is_private(folder: Path) -> bool:
    """A link counts too, since its owner could point it elsewhere."""
    mine = folder.stat().st_uid == os.getuid() and folder.lstat().st_uid in (0, os.getuid())
    return mine and not is_open_to_others(folder)


def why_unusable(candidate: Path) -> str | None:
    """Makes the folder, if it can."""
    try:
        candidate.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(candidate):
            return f"{candidate}: other users can write to it"
    except OSError as error:
        return f"{candidate}: {error.strerror}"
    return None if os.access(candidate, os.W_OK) else f"{candidate}: read-only"


def folder() -> Path:
    """The first cache folder that this user, and nobody else, can write to."""
    reasons: list[str] = []
    for candidate in candidates():
        if reason := why_unusable(candidate):
            reasons.append(reason)
            continue
        if reasons and os.environ.get("MOE_KERNELS_CACHE"):
            warnings.warn(f"MOE_KERNELS_CACHE is unusable ({reasons[0]}); using {candidate}", stacklevel=1)
        return candidate.absolute()
    raise Declined(f"there is no usable cache folder ({'; '.join(reasons)}); set MOE_KERNELS_CACHE")


def readable_folders() -> Iterator[Path]:
    """The private ones that exist, read-only or not."""
    for candidate in candidates():
        if os.path.isdir(candidate) and is_private(candidate):
            yield candidate


def is_whole(library: Path) -> bool:
    """A library ends with the digest of the rest, which the loader ignores."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def find(folder: Path, prefix: str) -> Path | None:
    """A whole library whose name starts so."""
    if not os.path.isdir(folder) or is_open_to_others(folder):
        return None
    return next(filter(is_whole, sorted(folder.absolute().glob(f"{prefix}*.so"))), None)


def publish(built: Path, library: Path) -> None:
    """Atomically; `built` lies on the same file system."""
    digest = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:
        file.write(digest)
    built.replace(library)


@contextlib.contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """Also clears away those that killed builds left long ago."""
    for old in parent.glob(f"{_WORK_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS and (old / "csrc").is_symlink():
                shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=_WORK_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextlib.contextmanager
def locked(path: Path, waiting: str | None = None) -> Iterator[None]:
    """Spares other processes the same work. Unlike a lock file, `flock` dies with its holder.

    `waiting` is logged if another holds it.
    """
    import fcntl  # POSIX only

    with path.with_suffix(".lock").open("w") as file:
        with contextlib.suppress(OSError):  # some network file systems have none; safety rests on renames
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting:
                    logging.getLogger("moe_kernels").warning("%s", waiting)
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
