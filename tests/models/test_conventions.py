"""Each quantiser's packing, on words that are written out here. The packers' tests use the real libraries."""

import pytest
import torch

from moe_kernels.formats import conventions


def words(*values):
    """One row for each value, under a leading dimension."""
    return torch.tensor(values).to(torch.int32).view(1, -1, 1)


def test_compressed_tensors_and_gptq_put_the_first_field_lowest():
    packed = words(0x76543210, 0xFEDCBA98)
    nibbles, signed = (
        [[0x10, 0x32, 0x54, 0x76], [0x98, 0xBA, 0xDC, 0xFE]],
        [[-112, -78, -44, -10], [24, 58, 92, 126]],
    )
    for bits, expected in ((4, nibbles), (8, signed)):
        assert conventions.compressed_weights(packed, bits).tolist() == [expected]
        assert conventions.gptq_weights(packed.mT, bits).tolist() == [expected]
    assert conventions.compressed_zero_points(packed, 4).tolist() == [[[row] for row in range(16)]]
    assert conventions.gptq_zero_points(packed, 4, v1=False).tolist() == [
        [[row, row + 8] for row in range(8)]
    ]
    assert conventions.compressed_zero_points(words(0x80808080), 8).tolist() == [[[128]] * 4]


def test_awq_interleaves_its_rows():
    packed = words(0x75316420, 0xFDB9ECA8)
    assert conventions.awq_zero_points(packed).tolist() == [[[row, row + 8] for row in range(8)]]
    assert conventions.awq_weights(packed).tolist() == [[[row | row + 8 << 4] for row in range(8)]]


def test_twos_complement_nibbles():
    assert conventions.signed_nibbles(torch.tensor([0x70, -0x08], dtype=torch.int8)).tolist() == [0xF8, 0x70]


def test_gptq_v1_stores_one_less_and_its_writers_disagree_about_zero():
    def read(word, bits=4, **options):
        return conventions.gptq_zero_points(words(word), bits, v1=True, **options).flatten().tolist()

    assert read(0xFEDCBA98) == read(0xFEDCBA98, borrowed=True) == [9, 10, 11, 12, 13, 14, 15, 0]
    assert read(0x7F7F7F7F, 8) == [128] * 4
    assert read(0x88888108 - 0x11111111, borrowed=True) == [8, 0, 1, 8, 8, 8, 8, 8]
    with pytest.raises(ValueError, match="stored as 15"):
        read(0x88888108 - 0x11111111)


def test_groups_in_order():
    g_idx = torch.tensor([[0, 0, 1, 1, 2]] * 2)
    assert conventions.groups_are_in_order(g_idx, 2) and conventions.groups_are_in_order(g_idx * 0, -1)
    assert not conventions.groups_are_in_order(g_idx, 3) and not conventions.groups_are_in_order(
        g_idx.flip(1), 2
    )


def test_other_words_and_widths_are_refused():
    with pytest.raises(ValueError, match="int32"):
        conventions.gptq_weights(words(1).short(), 4)
    for translate in (conventions.compressed_weights, conventions.compressed_zero_points):
        with pytest.raises(ValueError, match="bits"):
            translate(words(1), 3)
