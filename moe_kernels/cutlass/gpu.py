"""What schedules need to know of the GPU at hand. It comes from the driver, which JAX has too."""

import ctypes
import functools
import re
from typing import NamedTuple

# Values of CUdevice_attribute.
_SM_KHZ, _SMS, _MEMORY_KHZ, _BUS_BITS, _L2_BYTES = 13, 16, 36, 37, 38
_H100_BUS_BITS = 5120


class Gpu(NamedTuple):
    name: str
    sms: int
    sm_khz: int
    memory_khz: int
    bus_bits: int
    l2_bytes: int

    @property
    def bytes_per_clock(self) -> float:
        """That its memory, at the double rate, delivers to each SM."""
        return 2 * self.memory_khz * self.bus_bits / 8 / self.sm_khz / self.sms

    @property
    def products_per_clock(self) -> int:
        """Of a Hopper's SM, in 16 bits. Only its name tells that an H20 has a quarter of the rate."""
        return 512 if re.search(r"\bH20\b", self.name) else 2048

    @property
    def wants_long_fetches(self) -> bool:
        """Fetching 256 bytes of a row at once is 3% faster than 128 from an H100's five stacks of memory, and
        4% slower from an H200's six."""
        return self.bus_bits == _H100_BUS_BITS


@functools.cache
def gpu_at(index: int) -> Gpu:
    driver, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(256)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed for GPU {index} with error {status}")

    def attribute(which: int) -> int:
        call("cuDeviceGetAttribute", ctypes.byref(value := ctypes.c_int()), which, device)
        return value.value

    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    return Gpu(name.value.decode(), *map(attribute, (_SMS, _SM_KHZ, _MEMORY_KHZ, _BUS_BITS, _L2_BYTES)))
