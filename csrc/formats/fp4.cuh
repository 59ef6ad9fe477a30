// nvfp4 (kGroup = 16) and mxfp4 (32), decoded exactly. moe_kernels/formats/fragments.py gives the
// layout, and dense.cuh the interface.
#pragma once

#include "common/device.cuh"

namespace moe {

template <class Element_, int kGroup>
struct Fp4 {
  using Element = Element_;
  using Operand = Element;
  static constexpr bool kNv = kGroup == 16, kBf16 = std::is_same_v<Element, bf16>;
  static constexpr float kGain = kNv ? 128.0f : 0.5f;
  static constexpr int kRowsPerLine = 8;
  static constexpr int kCodeBytes = 512, kScaleBytes = 128 / kGroup;  // of a block, and of each of its rows
  static constexpr int kChunkK = 128, kChunkBytes = kCodeBytes + 8 * kScaleBytes;
  static constexpr bool kDecoded = true;
  static constexpr int kUnitK = 128, kRun = 2;

  // Pair 0 to 3 of a word, with each code at the foot of the exponent: its value times 2^-126 in
  // bf16, or 2^-14 in fp16. The multiplications copy bits to places where they do not collide.
  MOE_DEVICE static Pair<Element> codes_of(uint32_t word, int pair) {
    const uint32_t moved = pair == 3 ? (word & 0x001b001b) * 0x1084 : __funnelshift_r(word, word, 3 * pair);
    const uint32_t placed = moved & 0x81c081c0;
    return bit_cast<Pair<Element>>(kBf16 ? placed : placed * 9 & 0x8e008e00);
  }

  // Bytes 0 and 2 (`odd`: 1 and 3) of a word as the scales that bring those codes to weight / kGain.
  MOE_DEVICE static Pair<Element> scales_of(uint32_t word, bool odd) {
    if constexpr (kNv && kBf16) {
      asm("lop3.b32 %0, %1, 0x0ff00ff0, 0x70007000, 0xea;"
          : "=r"(word)
          : "r"(odd ? word >> 4 : word << 4));  // (a & b) | c
      return bit_cast<Pair<Element>>(word);
    }
    if constexpr (kNv || kBf16) return bit_cast<Pair<Element>>((odd ? word >> 1 : word << 7) & 0x7f807f80);
    // Exponents below fp16's range belong to all-zero groups.
    return bit_cast<Pair<Element>>(__vsubus2((odd ? word >> 8 : word) & 0x00ff00ff, 0x00e000e0) << 10);
  }

  struct Row {
    struct alignas(kScaleBytes) ScaleWords {
      uint32_t words[kScaleBytes / 4];
    };
    uint4 codes;
    ScaleWords scales;

    MOE_DEVICE static ScaleWords scales_in(const uint8_t* block) {
      return reinterpret_cast<const ScaleWords*>(block + kCodeBytes)[lane_id() / 4];
    }

    MOE_DEVICE uint2 decode(int step) const {
      const int group = step * 16 / kGroup;
      const auto two = scales_of(scales.words[group / 4], group / 2 % 2);
      const auto scale = group % 2 ? Pair<Element>(two.y, two.y) : Pair<Element>(two.x, two.x);
      const auto pair = [&](int half) {
        return bit_cast<uint32_t>(__hmul2(codes_of(word(codes, step / 2), step % 2 * 2 + half), scale));
      };
      return {pair(0), pair(1)};
    }
  };

  struct SharedRow : Row {
    MOE_DEVICE explicit SharedRow(const uint8_t* block)
        : Row{reinterpret_cast<const uint4*>(block)[lane_id()], Row::scales_in(block)} {}
  };

  struct GlobalRow : Row {
    MOE_DEVICE void load(const uint8_t* line, int unit) {
      this->codes = load_streaming(line + unit * kChunkBytes + 16 * lane_id());
      this->scales = Row::scales_in(line + unit * kChunkBytes);
    }
  };
};

}  // namespace moe
