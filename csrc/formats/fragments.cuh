// What repacked formats share. moe_kernels/formats/fragments.py gives the layout, and dense.cuh the
// interface.
#pragma once

#include "dense.cuh"

namespace moe {

constexpr int kCodeBytes = 512;  // of a block; its scales and zero points follow

// This lane's row of a field that has kBytes for each of a block's eight rows.
template <int kBytes>
struct alignas(kBytes < 4    ? 4
               : kBytes < 16 ? kBytes
                             : 16) RowField {
  uint32_t words[ceil_div(kBytes, 4)];

  MOE_DEVICE static RowField in(const uint8_t* field) {
    if constexpr (kBytes == 1) return {field[lane_id() / 4]};
    if constexpr (kBytes == 2) return {reinterpret_cast<const uint16_t*>(field)[lane_id() / 4]};
    return reinterpret_cast<const RowField*>(field)[lane_id() / 4];
  }
};

// (word & mask) | bits in one instruction, where the compiler would take one for each constant.
MOE_DEVICE uint32_t mask_into(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// One half of a pair, twice. Packed arithmetic does this for nothing.
template <class Two>
MOE_DEVICE Two both(const Two& two, bool second) {
  return second ? Two(two.y, two.y) : Two(two.x, two.x);
}

// Bytes 0 and 2 (`odd`: 1 and 3) of a word of recoded e8m0 scales, as powers of two. The largest, 254,
// becomes 2^127 in bf16 and 2^kTop in fp16, where those that fall below the range belong to all-zero groups.
template <class Element, int kTop = 15>
MOE_DEVICE Pair<Element> powers_of_two(uint32_t word, bool odd) {
  if constexpr (std::is_same_v<Element, bf16>)
    return bit_cast<Pair<Element>>((odd ? word >> 1 : word << 7) & 0x7f807f80);
  return bit_cast<Pair<Element>>(__vsubus2((odd ? word >> 8 : word) & 0x00ff00ff, (239 - kTop) * 0x10001)
                                 << 10);
}

// A `Row` is a lane's part of a block of Row::kColumns columns: `codes`, and the `groups` that
// `Row::groups_in(the block's Row::kGroupBytes)` reads. Its `decode` serves `Operand`.
template <class Element, class Operand_, class Row>
struct Fragments : Dense<Element> {
  using Operand = Operand_;
  static constexpr int kRowsPerLine = 8, kBlockBytes = kCodeBytes + round_up(Row::kGroupBytes, 16);
  static constexpr int kUnitK = Row::kColumns, kRun = Row::kRun;
  static constexpr int kChunkK = 128, kChunkBytes = kChunkK / kUnitK * kBlockBytes;
  static constexpr bool kDecoded = true;

  struct StripRow : Row {
    MOE_DEVICE static int of_lane() { return lane_id() / 4; }
    MOE_DEVICE void read(const uint8_t* eight_rows, int unit) {
      const uint8_t* block = eight_rows + unit * kBlockBytes;
      this->codes = reinterpret_cast<const uint4*>(block)[lane_id()];
      this->groups = Row::groups_in(block + kCodeBytes);
    }
  };

  struct SharedRow {
    StripRow blocks[kChunkK / kUnitK];

    MOE_DEVICE explicit SharedRow(const uint8_t* eight_rows) {
#pragma unroll
      for (int i = 0; i < kChunkK / kUnitK; ++i) blocks[i].read(eight_rows, i);
    }
    MOE_DEVICE uint2 decode(int step) const {
      constexpr int kSteps = kUnitK * sizeof(Operand) / 32;
      return blocks[step / kSteps].decode(step % kSteps);
    }
    MOE_DEVICE float scale() const { return blocks[0].scale(); }
  };
};

}  // namespace moe
