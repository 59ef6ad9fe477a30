"""From the quantisers' ways of storing integer weights to ours, with any leading dimensions.

Ours is `[..., N, K/2]` uint8 nibbles for 4 bits and `[..., N, K]` int8 for 8, under `[..., N, K/G]` scales
and uint8 zero points. Theirs are int32 words of unsigned fields, the first in the lowest bits. Zero points
come back as those fields, so the symmetric one is `2 ** (bits - 1)`; int8 weights can have no other.
GPTQ and AWQ keep their scales as `[..., K/G, N]`, which is `scales.mT` here.
"""

import torch

from ..common.memory import has_values

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight rows lies


def _bytes(words: torch.Tensor) -> torch.Tensor:
    if words.dtype != torch.int32:
        raise ValueError(f"expected words of int32, got {words.dtype}")
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """`[..., W]` to uint8 `[..., W, 32/bits]`."""
    if bits not in (4, 8):
        raise ValueError(f"bits: expected 4 or 8, got {bits}")
    fields = _bytes(words)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1).flatten(-2)
    return fields.unflatten(-1, (-1, 32 // bits))


def paired(codes: torch.Tensor) -> torch.Tensor:
    """uint8 `[..., K]` of 4 bits each, to bytes `[..., K/2]`. The even column is the low nibble."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def compressed_weights(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """compressed-tensors' `weight_packed` `[..., N, K*bits/32]`. With 4 bits, the result may be a view."""
    if bits not in (4, 8):
        raise ValueError(f"bits: expected 4 or 8, got {bits}")
    return _bytes(packed) if bits == 4 else (_bytes(packed) ^ 0x80).view(torch.int8)


def compressed_zero_points(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Its `weight_zero_point` `[..., N*bits/32, K/G]`. Rows that only fill the last word are kept."""
    return _fields(packed.mT, bits).flatten(-2).mT.contiguous()


def gptq_weights(qweight: torch.Tensor, bits: int) -> torch.Tensor:
    """`[..., K*bits/32, N]`."""
    return compressed_weights(qweight.mT, bits)


def gptq_zero_points(qzeros: torch.Tensor, bits: int, *, v1: bool, borrowed: bool = False) -> torch.Tensor:
    """`[..., K/G, N*bits/32]`. Version 1 stores one less, so a zero point of 0 is a field of all ones.

    Writers disagree on what that does to the word's later fields. AutoGPTQ overwrites them with ones,
    GPTQModel up to 7.7 subtracts from the whole word, so that they are `borrowed` from, and its later
    source leaves them alone. Unless that is known to be the second, such a word raises `ValueError`.
    """
    fields, top = _fields(qzeros, bits), (1 << bits) - 1
    if v1 and borrowed:
        fields = _fields(qzeros + 0xFFFFFFFF // top, bits)
    elif v1:
        if has_values(fields) and (fields[..., :-1] == top).any():
            raise ValueError(
                f"a GPTQ v1 zero point is stored as {top}, which quantisers use in different ways; "
                "save the model as gptq_v2"
            )
        fields = (fields + 1) & top
    return fields.flatten(-2).mT.contiguous()


def awq_zero_points(qzeros: torch.Tensor) -> torch.Tensor:
    """`[..., K/G, N/8]`, of AWQ's 4-bit `gemm` version."""
    return _fields(qzeros, 4)[..., _AWQ_FIELDS].flatten(-2).mT.contiguous()


def awq_weights(qweight: torch.Tensor) -> torch.Tensor:
    """`[..., K, N/8]`. Each column of codes is packed as a group's zero points are."""
    return awq_zero_points(qweight[..., 0::2, :]) | awq_zero_points(qweight[..., 1::2, :]) << 4


def signed_nibbles(data: torch.Tensor) -> torch.Tensor:
    """`w4afp8`'s bytes `[..., N, K/2]` of two's complement, to codes under the default zero point."""
    return data.view(torch.uint8) ^ 0x88


def groups_are_in_order(g_idx: torch.Tensor, group: int) -> bool:
    """Whether `[..., K]` puts each column k in group `k // group`. A `group` of -1 is the whole row."""
    columns = g_idx.shape[-1]
    return bool(
        (g_idx == torch.arange(columns, device=g_idx.device) // (group if group > 0 else columns)).all()
    )
