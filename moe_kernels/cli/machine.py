"""Facts about this installation. Where something is missing, its entry says why under "problem"."""

import os
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from ..common.errors import Declined
from ..jit import cache, toolchain
from ..version import __version__
from . import settings

FRAMEWORKS = ("vllm", "sglang", "transformers", "jax")
_SETTINGS = ("MOE_KERNELS", "TRITON_INTERPRET", "CUDA_HOME", "CUDA_VISIBLE_DEVICES")


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _gpu(index: int) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "name": gpu.name,
        "architecture": gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
        "processors": gpu.multi_processor_count,
        "memory_bytes": gpu.total_memory,
    }


def _tool(find: Callable[[], toolchain.Tool]) -> dict[str, Any]:
    return _or_problem(
        lambda: {"version": toolchain.dotted((tool := find()).version), "path": str(tool.path)}
    )


def _cache() -> dict[str, Any]:
    folder = cache.folder()
    libraries = list(folder.glob("*.so"))
    return {
        "path": str(folder),
        "libraries": len(libraries),
        "damaged": sum(not cache.is_whole(library) for library in libraries),
        "bytes": sum(library.stat().st_size for library in libraries),
    }


def _or_problem(find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return find()
    except (Declined, OSError) as reason:
        return {"problem": str(reason)}


def facts() -> dict[str, Any]:
    return {
        "versions": {
            "moe_kernels": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": _installed("triton"),
        },
        "runtime": torch.version.hip or torch.version.cuda,
        "driver": toolchain.dotted(driver) if (driver := toolchain.driver_version()) else None,
        "gpus": [_gpu(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())],
        "nvcc": _tool(toolchain.find_nvcc),
        "cutlass": _tool(toolchain.find_cutlass),
        "cache": _or_problem(_cache),
        "frameworks": {name: _installed(name) for name in FRAMEWORKS},
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)},
        "setting_problems": settings.problems(),
    }
