"""Compiles a generated source into a shared library, once for each user and toolchain."""

import functools
import hashlib
import os
import subprocess
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from ..common.errors import Declined
from . import cache, prebuilt, stamp, toolchain

CSRC = (Path(__file__).parent.parent / "csrc").resolve()
HOST = "host"  # in place of an architecture: plain C++, with no device code
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-diag-suppress=177",  # generated constants that a configuration does not use
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xlinker=--exclude-libs=ALL,--strip-all",
    "-Xptxas=-v",
)
_MAX_JOBS = 16  # each takes a gigabyte or two
_failures: dict[Hashable, str] = {}  # every layer of a model would else wait for the same one

Job = TypeVar("Job")


@functools.cache
def _headers_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(CSRC.rglob("*.*")))).digest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def sources_digest() -> str:
    """Changes whenever the kernels do, also between releases."""
    return _digest(_FLAGS, _headers_digest())[:8]


def key(source: str, arch: str) -> str:
    """How a library's name starts. It covers all that goes into it but the toolchain."""
    return _digest(source, arch, _FLAGS, _headers_digest())


def flags(arch: str) -> list[str]:
    return [*_FLAGS, "-x=c++" if arch == HOST else f"-gencode=arch=compute_{arch},code=sm_{arch}"]


def stamped(source: str) -> str:
    return source + stamp.definition(sources_digest())


def compile_source(source: str, library: Path, arch: str = "90a", include: Path | None = None) -> str:
    """Returns the compiler's report of registers, spills and serialised wgmma."""
    nvcc, cutlass = toolchain.find_nvcc(arch), toolchain.find_cutlass()
    # nvcc passes paths through a shell, so it is given only plain relative ones.
    with cache.work_folder(library.parent) as work:
        (work / "kernels.cu").write_text(stamped(source))
        (work / "csrc").symlink_to(CSRC)
        (work / "cutlass-include").symlink_to(cutlass.path.absolute())
        # NVIDIA's wheel has cudart in lib, though its nvcc looks in lib64.
        (work / "cuda-lib").symlink_to(nvcc.path.resolve().parent.parent / "lib")
        command = [str(nvcc.path.absolute()), *flags(arch), "-Icsrc", "-Icutlass-include", "-Lcuda-lib"]
        if nvcc.version >= (13, 0):  # assembles the kernels in parallel, to the same code
            command.append("-Xptxas=--split-compile=8")
        if include is not None:
            (work / "include").symlink_to(include.absolute())
            command.append("-isystem=include")
        result = subprocess.run(
            [*command, "kernels.cu", "-o", "kernels.so"],
            cwd=work,
            env=os.environ | {"TMPDIR": "."},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        log = library.with_suffix(".log")
        log.write_text(f"{source}\n{result.stdout}", errors="replace")
        if result.returncode:
            lines = result.stdout.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise Declined(f"nvcc {toolchain.dotted(nvcc.version)} failed: {cause} (see {log})")
        cache.publish(work / "kernels.so", library)
    return result.stdout


def _compile_once(source: str, library: Path, arch: str, include: Path | None) -> None:
    """A failure stands until the process ends, or is pointed at other tools."""
    settings = sorted(item for item in os.environ.items() if item[0] == "PATH" or item[0].startswith("NVCC_"))
    attempt = library, toolchain.find_nvcc(arch), toolchain.find_cutlass(), *settings
    if attempt in _failures:
        raise Declined(_failures[attempt])
    try:
        compile_source(source, library, arch, include)
    except Declined as reason:
        _failures[attempt] = str(reason)
        raise


def _cached(source: str, arch: str, include: Path | None) -> Path:
    try:
        tools = _digest((toolchain.find_nvcc(arch).version, toolchain.find_cutlass().version))[:8]
        library = cache.folder() / f"{key(source, arch)}-{tools}.so"
    except Declined:  # nothing can be built, so any earlier build is welcome
        for folder in cache.readable_folders():
            if earlier := cache.find(folder, key(source, arch)):
                return earlier
        raise
    if not cache.is_whole(library):
        try:
            with cache.locked(library, f"moe_kernels is waiting for another process to build {library}"):
                if not cache.is_whole(library):
                    _compile_once(source, library, arch, include)
        except OSError as error:
            raise Declined(f"its kernels could not be built in {library.parent}: {error}") from error
    return library


def library_for(source: str, arch: str = "90a", include: Path | None = None) -> Path:
    """Builds it unless a prebuilt folder or the cache has it. `source` names the version of any `include`."""
    name = key(source, arch)
    if library := prebuilt.find(name):
        return library
    missing = "; ".join(prebuilt.why_missing(folder, name, sources_digest()) for folder in prebuilt.folders())
    try:
        library = _cached(source, arch, include)
    except Declined as reason:
        if missing:
            raise Declined(f"MOE_KERNELS_PREBUILT: {missing}; and {reason}") from reason
        raise
    if missing:
        warnings.warn(f"MOE_KERNELS_PREBUILT: {missing}; using the cache instead", stacklevel=1)
    return library


def check_tools(arch: str) -> None:
    """Declines if no library can be had, whatever its source. Builds nothing."""
    if prebuilt.folders():
        return
    try:
        nvcc, _ = toolchain.find_nvcc(arch), toolchain.find_cutlass()
    except Declined:
        if any(any(folder.glob("*.so")) for folder in cache.readable_folders()):
            return
        raise
    if (driver := toolchain.driver_version()) and driver[0] < nvcc.version[0]:
        raise Declined(
            f"the driver runs CUDA up to {toolchain.dotted(driver)}, and so nothing that {nvcc.path} "
            f"({toolchain.dotted(nvcc.version)}) builds; set CUDA_HOME to an older toolkit"
        )


def in_parallel(
    build: Callable[[Job], object], jobs: Iterable[Job], workers: int | None = None
) -> Iterator[tuple[Job, Declined | None]]:
    """Yields each job as it ends, with the reason if it failed. Once closed, it starts no more."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    pool = ThreadPoolExecutor(workers or min(cores, _MAX_JOBS))
    try:
        futures = {pool.submit(build, job): job for job in jobs}
        for future in as_completed(futures):
            try:
                future.result()
            except Declined as reason:
                yield futures[future], reason
            else:
                yield futures[future], None
    finally:
        pool.shutdown(cancel_futures=True)
