"""Between JAX's arrays and PyTorch's tensors, in which the rest of the package describes weights."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def torch_dtype(name: str, array: jax.Array) -> torch.dtype:
    if not hasattr(array, "dtype") or not hasattr(array, "shape"):
        raise TypeError(f"{name}: expected an array, got {type(array).__name__}")
    if not isinstance(dtype := getattr(torch, str(array.dtype), None), torch.dtype):
        raise ValueError(f"{name}: dtype {array.dtype} is not supported")
    return dtype


def outline(name: str, array: jax.Array) -> torch.Tensor:
    """A tensor without values, for the checks and for `spec()`."""
    dtype = torch_dtype(name, array)
    return torch.empty(array.shape, dtype=dtype, device="meta")


def to_torch(name: str, array: jax.Array) -> torch.Tensor:
    """A copy on the host. It goes as bytes, since NumPy and PyTorch share no 8-bit float."""
    dtype = torch_dtype(name, array)
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name}: expected values, got a tracer; make quantised weights outside jax.jit")
    if not array.size:  # no view can be taken of it
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    octets = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.from_numpy(octets).view(dtype).view(array.shape)


def from_torch(tensor: torch.Tensor) -> jax.Array:
    dtype = getattr(jnp, str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return jnp.zeros(tensor.shape, dtype)
    octets = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return jnp.array(octets.view(dtype).reshape(tensor.shape))
