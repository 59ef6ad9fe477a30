"""Builds `csrc/xla/handler.hpp`, registers it with XLA, and tells it of each library."""

import ctypes
import functools
from pathlib import Path

import jax
import jaxlib

from ...jit import build
from ...jit.export import Unit
from ...jit.library import open_library

TARGET = "moe_kernels_v1"  # the number versions the attributes, which compiled programs store


def unit() -> Unit:
    text = (build.CSRC / "xla/handler.hpp").read_text().replace("#pragma once\n", "")
    label = f"the XLA handler for jaxlib {jaxlib.__version__}"
    return Unit(label, f"// {label}\n{text}", build.HOST, Path(jax.ffi.include_dir()))


@functools.cache
def _handler() -> ctypes.CDLL:
    _, source, arch, include = unit()
    handler = open_library(build.library_for(source, arch, include))
    handler.moe_add_library.restype = None
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.moe_handler), platform="CUDA")
    return handler


@functools.cache
def library_name(source: str) -> str:
    """Builds and loads the library, and returns the name under which the handler knows it."""
    name, library = build.key(source, "90a"), open_library(build.library_for(source))
    _handler().moe_add_library(name.encode(), library.moe_load, library.moe_run)
    return name
