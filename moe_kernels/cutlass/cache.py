"""Where built libraries are kept, and how one is known to be whole."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..backend import Declined

_DIGEST_BYTES = 32


def _candidates() -> Iterator[Path]:
    if named := os.environ.get("MOE_KERNELS_CACHE"):
        yield Path(named)
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe_kernels")
    yield Path(tempfile.gettempdir(), f"moe_kernels-{os.getuid()}")


def folder() -> Path:
    """The first cache folder that this user, and nobody else, can write to: its contents are run."""
    reasons = []
    for candidate in _candidates():
        try:
            candidate.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = candidate.stat()
        except OSError as error:
            reasons.append(f"{candidate}: {error.strerror}")
            continue
        if status.st_uid != os.getuid() or status.st_mode & 0o002:
            reasons.append(f"{candidate}: other users can write to it")
        elif not os.access(candidate, os.W_OK):
            reasons.append(f"{candidate}: read-only")
        else:
            return candidate.absolute()
    raise Declined(f"there is no usable cache folder ({'; '.join(reasons)}); set MOE_KERNELS_CACHE")


def is_whole(library: Path) -> bool:
    """A library ends with the digest of the rest, which the loader ignores."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def publish(built: Path, library: Path) -> None:
    """Atomically; `built` lies on the same file system."""
    digest = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:
        file.write(digest)
    built.replace(library)


@contextlib.contextmanager
def locked(library: Path) -> Iterator[None]:
    """Spares other processes the same build. It dies with its holder, and safety does not rest on it."""
    import fcntl  # POSIX only, as the kernels are

    with library.with_suffix(".lock").open("w") as file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
