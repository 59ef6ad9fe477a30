// What formats with a byte for each weight share. See dense.cuh for the interface.
#pragma once

#include "dense.cuh"

namespace moe {

// `Codes::widen(four, which)` turns the low (0) or high (1) two bytes of a word into a pair of elements.
template <class Element, class Operand_, class Codes>
struct Bytewise : Dense<Element> {
  using Operand = Operand_;
  static constexpr int kChunkK = 128, kUnitK = 64, kRun = 16;
  static constexpr bool kDecoded = sizeof(Operand) > 1;

  struct SharedRow {
    const uint8_t* row;  // 128 bytes, whose 16-byte chunks are swizzled by the row number

    MOE_DEVICE SharedRow(const uint8_t* eight_rows)
        : row(eight_rows + lane_id() / 4 * 128 + lane_id() % 4 / 2 * 4) {}
    MOE_DEVICE uint2 decode(int step) const {
      const auto* words = reinterpret_cast<const uint32_t*>(row + (step ^ lane_id() / 4) * 16);
      return {Codes::widen(words[0], lane_id() % 2), Codes::widen(words[2], lane_id() % 2)};
    }
  };

  struct StripRow : Dense<Element>::StripRow {
    MOE_DEVICE uint2 decode(int step) const {
      return {Codes::widen(word(this->values, step), 0), Codes::widen(word(this->values, step), 1)};
    }
  };
};

}  // namespace moe
