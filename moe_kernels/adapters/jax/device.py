"""Whether JAX computes on Hopper GPUs."""

import jax

from ...common.errors import Declined
from ...cutlass.gpu import Gpu, gpu_at


def hopper() -> Gpu:
    """A program is traced before its devices are known, so all must be alike."""
    devices = jax.local_devices()
    kinds = sorted({device.device_kind for device in devices})
    if len(kinds) != 1 or getattr(devices[0], "compute_capability", None) != "9.0":
        raise Declined(f"it needs NVIDIA Hopper GPUs of one kind, and JAX has {', '.join(kinds)}")
    return gpu_at(devices[0].local_hardware_id)
