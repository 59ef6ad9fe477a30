// e4m3 weights as the checkpoint has them. See dense.cuh for the interface.
#pragma once

#include "dense.cuh"

namespace moe {

// With `Operand_` = e4m3 the tile kernel takes quantised tokens. Otherwise, and always in the strip
// kernel, the weights are widened in registers, which is exact.
template <class Element_, class Operand_>
struct Fp8 {
  using Element = Element_;
  using Operand = Operand_;
  static constexpr float kGain = 1.0f;
  static constexpr int kRowsPerLine = 1;
  static constexpr int kStageK = 128, kStageLineBytes = 128;
  static constexpr bool kDecoded = !std::is_same_v<Operand, e4m3>;
  static constexpr int kUnitK = 64, kRun = 16;

  // The low (0) or high (1) two bytes of `four`.
  MOE_DEVICE static uint32_t widen(uint32_t four, int which) {
    if constexpr (std::is_same_v<Element, fp16>) {
      return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(four >> 16 * which, __NV_E4M3));
    } else {
      // Sign-extended and moved to the foot of bf16's exponent, a code reads as its value times 2^-120.
      uint32_t extended;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(four), "r"(which ? 0xb3a2 : 0x9180));
      const auto tiny = bit_cast<__nv_bfloat162>(extended << 4 & 0x87f087f0);
      return bit_cast<uint32_t>(__hmul2(tiny, bit_cast<__nv_bfloat162>(0x7b807b80u)));
    }
  }

  struct TileRow {
    const uint8_t* row;  // 128 bytes, whose 16-byte chunks are swizzled by the row number

    MOE_DEVICE TileRow(const uint8_t* eight_rows)
        : row(eight_rows + lane_id() / 4 * 128 + lane_id() % 4 / 2 * 4) {}
    MOE_DEVICE uint2 decode(int step) const {
      const auto* words = reinterpret_cast<const uint32_t*>(row + (step ^ lane_id() / 4) * 16);
      return {widen(words[0], lane_id() % 2), widen(words[2], lane_id() % 2)};
    }
  };

  struct StripRow : Dense<Element>::StripRow {
    MOE_DEVICE uint2 decode(int step) const {
      return {widen(word(this->values, step), 0), widen(word(this->values, step), 1)};
    }
  };
};

}  // namespace moe
