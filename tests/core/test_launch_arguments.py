"""The packers that are made from `args.hpp`. Each build also checks their size against the compiler's."""

import dis
import struct

import oracle
import pytest

from moe_kernels import ExpertLoRA
from moe_kernels.cutlass import launch, packing
from moe_kernels.jit import args
from moe_kernels.spec.activation import ACTIVATIONS


def test_members_are_packed_by_name_in_the_structs_order():
    weights, x = oracle.random_weights("nvfp4", 2, 16, 32), oracle.randn(3, 32)
    pack = args.packer("MatmulArgs", "Weights")
    packed = pack(
        weights_read_once=True,
        short_fetches=False,
        variant=2,
        weights=weights,
        ends=None,
        rows=3,
        out=x[1:],
        a=x,
        sms=9,
        stream=7,
    )
    scales = weights.scale.data_ptr(), weights.global_scale.data_ptr()
    start = 7, 9, x.data_ptr(), x[1:].data_ptr(), 3, 0
    assert struct.unpack("14Q", packed) == (*start, weights.data.data_ptr(), *scales, 0, 0, 2, 1, 0)


def test_a_members_word_is_found_within_a_struct_too():
    assert [args.word("MatmulArgs", name) for name in ("stream", "a", "out", "variant")] == [0, 2, 3, 11]
    assert args.word("MatmulArgs", "weights.scale", "Weights") == 7


def test_an_adapters_address_follows_its_storage():
    a, b = oracle.randn(1, 1, 8, 16), oracle.randn(1, 1, 16, 8)
    before = packing.lora(lora := ExpertLoRA(a2=a, b2=b))
    b.untyped_storage().resize_(1 << 20)
    assert struct.pack("P", b.data_ptr()) in packing.lora(lora) != before


def test_a_struct_may_hold_another():
    inner = args.packer("Elementwise")(kind=3, slope=0.5, limit=4)
    assert args.packer("Epilogue")(alpha=1, beta=2, activation=inner) == struct.pack("2fq2f", 1, 2, 3, 0.5, 4)


def test_a_member_that_is_left_out_is_named():
    with pytest.raises(TypeError, match="limit"):
        args.packer("Elementwise")(kind=3, slope=0.5)


@pytest.mark.parametrize("pack", [launch.LayerPacker.pack, launch.MatmulPacker.pack, packing.routing])
def test_packing_a_call_builds_no_dict(pack):
    assert "BUILD_MAP" not in {instruction.opname for instruction in dis.get_instructions(pack)}


def test_enums_and_constants_are_read():
    assert args.enum("Activation").keys() == set(ACTIVATIONS) and args.enum("Dtype")["float32"] == 2
    assert args.constant("kMaxSide") == 2**31 - 1024
