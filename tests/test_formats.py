import oracle
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_kernels import ExpertWeights
from moe_kernels.formats import e2m1, fragments
from moe_kernels.spec.weights import as_checkpoint, repack

QUANTIZATION_ERROR = {
    "fp8-tensor": 0.03,
    "fp8-channel": 0.03,
    "fp8-block": 0.03,
    "nvfp4": 0.1,
    "mxfp4": 0.125,
    "int8-channel": 0.008,
    "int4-g32": 0.1,
    "mxfp8": 0.03,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", QUANTIZATION_ERROR)
def test_quantize_then_dequantize(format, device):
    data = oracle.randn(3, 200, 160, device=device)
    data[1], data[2, :, :32] = 0, 0
    weights = ExpertWeights.quantize(data, format)
    values = weights.dequantize()
    assert oracle.error(values, torch.stack([oracle.matrix(weights, e) for e in range(3)])) < 1e-7
    assert oracle.error(values, data.double()) < QUANTIZATION_ERROR[format]
    assert not values[1].any() and not values[2, :, :32].any()


def test_e2m1_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 100.0, -0.26, -7.0])
    assert e2m1.decode(e2m1.encode(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("format", "k", "for_fp8"),
    [
        *((format, 160, False) for format in (*oracle.GROUPED, "int4-g16-zp", "int4-g80", "int4-row-zp")),
        *((format, 160, True) for format in ("mxfp4", "int4-row")),
        *(("int4-g256-zp", 512, for_fp8) for for_fp8 in (False, True)),
    ],
)
def test_fragments_unpack_to_the_checkpoint(format, k, for_fp8, interleaved, device):
    weights = oracle.random_weights(format, 3, 44, k, interleaved=interleaved, device=device)
    packed = repack(weights, for_fp8)
    assert packed.spec() == weights.spec().repacked(for_fp8)
    assert packed.data.shape == packed.spec().data_shape
    assert packed.spec().unpacked() == as_checkpoint(packed).spec() == weights.spec()
    restored = as_checkpoint(packed).tensors()
    assert restored.keys() == weights.tensors().keys()
    for name, tensor in weights.tensors().items():
        assert restored[name].dtype == tensor.dtype and restored[name].is_contiguous()
        assert torch.equal(restored[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("format", oracle.GROUPED)
def test_fragments_unpack_from_any_strides(format):
    weights = oracle.random_weights(format, 3, 44, 160)
    turned = repack(weights).map(lambda t: t.mT.contiguous().mT if t.dim() == 4 else t)
    assert torch.equal(turned.dequantize(), weights.dequantize())


@pytest.mark.parametrize("format", oracle.GROUPED)
def test_unpacking_neither_copies_from_the_host_nor_waits_as_a_cuda_graph_demands(format):
    class OnTheDevice(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten.index.Tensor  # as a list of indices gives
            assert all(leaf.is_meta for leaf in tree_leaves(args) if torch.is_tensor(leaf)), func
            return func(*args, **kwargs or {})

    packed = repack(oracle.random_weights(format, 3, 44, 160)).map(lambda tensor: tensor.to("meta"))
    with OnTheDevice():  # and a meta tensor has no value to wait for
        assert as_checkpoint(packed).layout == "checkpoint"


def test_fragments_refuse_what_they_would_round():
    data, scale = (
        torch.full((1, 8, 32), 0x11, dtype=torch.uint8),
        torch.full((1, 8, 2), 127, dtype=torch.uint8),
    )
    for low, layout in ((103, fragments.LAYOUT), (102, fragments.BF16_LAYOUT)):
        scale[0, 0, 0] = low
        assert repack(ExpertWeights.mxfp4(data, scale)).layout == layout
    scale[0, 0, 0] = 20
    with pytest.raises(fragments.Inexact, match=r"span 2\^107"):
        repack(ExpertWeights.mxfp4(data, scale))
    for nan in (0x7F, 0xFF):
        with pytest.raises(fragments.Inexact, match="NaN"):
            repack(ExpertWeights.nvfp4(data, torch.full((1, 8, 4), nan, dtype=torch.uint8), torch.ones(1)))


@pytest.mark.parametrize(
    ("scale", "zero_point", "code", "outcome"),
    [
        (-(2.0**-24), 16, 1, fragments.LAYOUT),
        (2.0**-25, 0, 1, fragments.BF16_LAYOUT),
        (2.0**-120, 8, 1, r"span 2\^120"),
        (2.0**-120, 1, 1, fragments.LAYOUT),  # whose weights are all zero
        (0.0, 8, 1, fragments.LAYOUT),
        (torch.nan, 8, 1, "not finite"),
        (torch.inf, 8, 1, "not finite"),
        (1.0, 17, 1, "a zero point above 16"),
    ],
)
def test_int4_is_repacked_only_where_that_is_exact(scale, zero_point, code, outcome):
    scales, zero_points = torch.ones(1, 8, 2), torch.full((1, 8, 2), 8, dtype=torch.uint8)
    scales[0, 0, 0], zero_points[0, 0, 0] = scale, zero_point
    data = torch.full((1, 8, 32), 0x11 * code, dtype=torch.uint8)
    weights = ExpertWeights.int4(data, scales, zero_point=zero_points)
    if outcome.startswith(fragments.LAYOUT):
        assert repack(weights).layout == outcome
        assert torch.equal(repack(weights).dequantize(), weights.dequantize())
    else:
        with pytest.raises(fragments.Inexact, match=outcome):
            repack(weights)
