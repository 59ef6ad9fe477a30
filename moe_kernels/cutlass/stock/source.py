"""Writes the C++ that instantiates one kernel of `csrc/stock/`."""

import functools
import hashlib
from typing import NamedTuple

import torch

from ..build import CSRC
from .tiles import TileConfig, default_config, shared_bytes, shared_limit


class _Element(NamedTuple):
    type: str
    bits: int
    scale_block: int = 0


_ELEMENTS: dict[torch.dtype | str, _Element] = {
    torch.float32: _Element("float", 32),
    torch.bfloat16: _Element("cutlass::bfloat16_t", 16),
    torch.float16: _Element("cutlass::half_t", 16),
    torch.float8_e4m3fn: _Element("cutlass::float_e4m3_t", 8),
    "mxfp8": _Element("cutlass::mx_float8_t<cutlass::float_e4m3_t>", 8, 32),
    "nvfp4": _Element("cutlass::nv_float4_t<cutlass::float_e2m1_t>", 4, 16),
}


@functools.cache
def headers_digest() -> str:
    headers = sorted((CSRC / "stock").glob("*.hpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()[:20]


def _library(headers: list[str], definitions: str, entry: str) -> str:
    includes = "".join(f'#include "stock/{header}.hpp"\n' for header in headers)
    return f"""// Headers: {headers_digest()}
{includes}
using namespace moe::stock;
{definitions}
using Entry = {entry};

MOE_EXPORT const char* moe_load() {{ return moe::guarded(Entry::load); }}
MOE_EXPORT const char* moe_run(const char* bytes) {{ return moe::guarded([&] {{ Entry::run(bytes); }}); }}
"""


def _schedules(arch: int, element: torch.dtype | str, pingpong: bool) -> str:
    if arch == 80:
        return ""
    if arch == 120:
        mainloop, epilogue = "collective::KernelScheduleAuto", "collective::EpilogueScheduleAuto"
    else:
        style = "1Sm" if arch == 100 else "Pingpong" if pingpong else "Cooperative"
        suffix = {"nvfp4": "Nvf4Sm100", "mxfp8": "Mxf8f6f4Sm100"}.get(str(element), "Sm100" * (arch == 100))
        mainloop, epilogue = (
            f"KernelPtrArrayTmaWarpSpecialized{style}{suffix}",
            f"PtrArrayTmaWarpSpecialized{style}",
        )
    return f"""
  using Arch = cutlass::arch::Sm{arch};
  using Schedule = cutlass::gemm::{mainloop};
  using EpilogueSchedule = cutlass::epilogue::{epilogue};"""


def _config(
    arch: int, config: TileConfig, element: torch.dtype | str, out: torch.dtype, k_major: bool, is_list: bool
) -> str:
    (m, n, k), operand = config.tile, _ELEMENTS[element]
    k, shared = (
        (128, shared_limit((12, 0))) if arch == 120 else (k * 16 // operand.bits, shared_bytes(config))
    )
    schedules = _schedules(arch, element, config.pingpong)
    return f"""
struct Config {{
  using Element = {operand.type};
  using Out = {_ELEMENTS[out].type};
  using LayoutB = cutlass::layout::{"ColumnMajor" if k_major else "RowMajor"};{schedules}
  static constexpr int kBits = {operand.bits}, kScaleBlock = {operand.scale_block};
  static constexpr int kTileM = {m}, kTileN = {n}, kTileK = {k}, kStages = {config.stages or 0};
  static constexpr int kClusterM = {config.cluster[0]}, kClusterN = {config.cluster[1]};
  static constexpr int kSharedBytes = {shared};
  static constexpr bool kList = {str(is_list).lower()};
}};"""


def list_source(config: TileConfig, element: torch.dtype, out: torch.dtype, k_major: bool) -> str:
    """`k_major`: consecutive elements of B run along K."""
    kernel = "Multistage" if config.arch == 80 else "Collective"
    definitions = _config(config.arch, config, element, out, k_major, is_list=True)
    return _library([kernel.lower(), "list"], definitions, f"ListOf<{kernel}<Config>>")


def groups_source(arch: int, element: torch.dtype | str, out: torch.dtype, k_major: bool = True) -> str:
    """`element` is a dtype or a block-scaled format."""
    definitions = _config(arch, default_config(min(arch, 100)), element, out, k_major, is_list=False)
    return _library(["collective", "groups"], definitions, "GroupsOf<Config, Collective<Config>>")


def blocks_source() -> str:
    return _library(["blocks"], "", "Blocks")


def reader_source() -> str:
    return f"""// Headers: {headers_digest()}
#include "stock/reader.hpp"

extern "C" __attribute__((visibility("default")))
bool moe_read(const moe::stock::ReadArguments* args, int* out) {{ return moe::stock::read_list(args, out); }}
"""
