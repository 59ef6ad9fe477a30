// mxfp8, decoded exactly to 16 bits. A word is a lane's four columns of one step.
#pragma once

#include "fp8.cuh"
#include "fragments.cuh"

namespace moe {

template <class Element>
struct Mxfp8Row {
  static constexpr int kColumns = 64, kRun = 2, kGroupBytes = 16;

  uint4 codes;
  RowField<2> groups;

  MOE_DEVICE static RowField<2> groups_in(const uint8_t* tail) { return RowField<2>::in(tail); }

  MOE_DEVICE uint2 decode(int step) const {
    const auto scale = both(powers_of_two<Element, 7>(groups.words[0], step / 2), false);
    const auto pair = [&](int which) {
      return bit_cast<uint32_t>(__hmul2(from_e4m3<Element>(word(codes, step), which), scale));
    };
    return {pair(0), pair(1)};
  }
};

template <class Element>
struct Mxfp8 : Fragments<Element, Element, Mxfp8Row<Element>> {
  static constexpr float kGain = 0x1p-7f;
};

}  // namespace moe
