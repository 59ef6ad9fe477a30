"""Compiles a generated source into a shared library, once for each user and toolchain."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from ..backend import Declined
from . import cache, toolchain

CSRC = (Path(__file__).parent.parent / "csrc").resolve()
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


@functools.cache
def _headers_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(CSRC.rglob("*.cuh")))).digest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def compile_source(source: str, library: Path, arch: str = "90a") -> str:
    """Returns the compiler's report of registers, spills and serialised wgmma."""
    nvcc, cutlass = toolchain.find_nvcc(), toolchain.find_cutlass()
    # nvcc passes paths through a shell, so it is given only plain relative ones.
    with tempfile.TemporaryDirectory(prefix="building-", dir=library.parent) as name:
        work = Path(name)
        (work / "kernels.cu").write_text(source)
        (work / "csrc").symlink_to(CSRC)
        (work / "cutlass-include").symlink_to(cutlass.include.absolute())
        (work / "cuda-lib").symlink_to(
            nvcc.path.resolve().parent.parent / "lib"
        )  # where the wheel has cudart
        command = [str(nvcc.path.absolute()), *_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
        command += ["-Icsrc", "-Icutlass-include", "-Lcuda-lib", "kernels.cu", "-o", "kernels.so"]
        result = subprocess.run(
            command,
            cwd=work,
            env=os.environ | {"TMPDIR": "."},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        library.with_suffix(".log").write_text(f"{source}\n{result.stdout}")
        if result.returncode:
            lines = result.stdout.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise Declined(
                f"nvcc {toolchain.dotted(nvcc.version)} failed: {cause} (see {library.with_suffix('.log')})"
            )
        cache.publish(work / "kernels.so", library)
    return result.stdout


def library_for(source: str, arch: str = "90a") -> Path:
    """Builds it unless the cache has it."""
    versions = toolchain.find_nvcc().version, toolchain.find_cutlass().version
    library = (
        cache.folder() / f"{_digest(source, arch, _FLAGS, _headers_digest())}-{_digest(versions)[:8]}.so"
    )
    if not cache.is_whole(library):
        try:
            with cache.locked(library):
                if not cache.is_whole(library):
                    compile_source(source, library, arch)
        except OSError as error:
            raise Declined(f"its kernels could not be built in {library.parent}: {error}") from error
    return library
