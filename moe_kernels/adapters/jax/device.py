"""Whether JAX computes on Hopper GPUs."""

import jax

from ...backend import Declined


def hopper_sms() -> int:
    """The processors of each. A program is traced before its devices are known, so all must be alike."""
    devices = jax.local_devices()
    kinds = {(getattr(d, "compute_capability", None), getattr(d, "core_count", 0)) for d in devices}
    if len(kinds) != 1 or (kind := kinds.pop())[0] != "9.0":
        names = ", ".join(sorted({device.device_kind for device in devices}))
        raise Declined(f"it needs NVIDIA Hopper GPUs of one kind, and JAX has {names}")
    return kind[1]
