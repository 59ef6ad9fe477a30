// nvfp4 and mxfp4, decoded exactly. moe_kernels/formats/e2m1.py says where the bits lie.
#pragma once

#include "fragments.cuh"

namespace moe {

template <class Element, int kGroup>
struct Fp4Row {
  static constexpr bool kNv = kGroup == 16, kBf16 = std::is_same_v<Element, bf16>;
  static constexpr int kColumns = 128, kRun = 2, kGroupBytes = 8 * kColumns / kGroup;
  using Scales = RowField<kColumns / kGroup>;

  uint4 codes;
  Scales groups;

  MOE_DEVICE static Scales groups_in(const uint8_t* tail) { return Scales::in(tail); }

  // Pair 0 to 3 of a word, with each code at the foot of the exponent: its value times 2^-126 in
  // bf16, or 2^-14 in fp16. The multiplications copy bits to places where they do not collide.
  MOE_DEVICE static Pair<Element> codes_of(uint32_t word, int pair) {
    const uint32_t moved = pair == 3 ? (word & 0x001b001b) * 0x1084 : __funnelshift_r(word, word, 3 * pair);
    const uint32_t placed = moved & 0x81c081c0;
    return bit_cast<Pair<Element>>(kBf16 ? placed : placed * 9 & 0x8e008e00);
  }

  // Bytes 0 and 2 (`odd`: 1 and 3) of a word as the scales that bring those codes to weight / kGain.
  MOE_DEVICE static Pair<Element> scales_of(uint32_t word, bool odd) {
    if constexpr (!kNv) return powers_of_two<Element>(word, odd);
    if constexpr (kBf16)
      return bit_cast<Pair<Element>>(mask_into(odd ? word >> 4 : word << 4, 0x0ff00ff0, 0x70007000));
    return bit_cast<Pair<Element>>((odd ? word >> 1 : word << 7) & 0x7f807f80);
  }

  MOE_DEVICE uint2 decode(int step) const {
    const int group = step * 16 / kGroup;
    const auto scale = both(scales_of(groups.words[group / 4], group / 2 % 2), group % 2);
    const auto pair = [&](int half) {
      return bit_cast<uint32_t>(__hmul2(codes_of(word(codes, step / 2), step % 2 * 2 + half), scale));
    };
    return {pair(0), pair(1)};
  }
};

// mxfp4 in the layout for fp8 tokens. The low three bits of each nibble pick a byte from a table.
template <class Element, class Operand>
struct Mxfp4TableRow {
  static constexpr int kColumns = 128, kRun = 4, kGroupBytes = 32;

  uint4 codes;
  RowField<4> groups;

  MOE_DEVICE static RowField<4> groups_in(const uint8_t* tail) { return RowField<4>::in(tail); }

  // These two give the first (0) or last (1) four codes of a word, a byte each.
  MOE_DEVICE static uint32_t signs(uint32_t word, int which) { return word << 4 * which & 0x80808080; }
  MOE_DEVICE static uint32_t look_up(uint32_t word, int which, uint32_t low, uint32_t high) {
    uint32_t picks;  // in a statement, or the compiler would mask each half
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(picks) : "r"(word));
    picks >>= 16 * which;
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(picks) : "r"(low), "r"(high));  // `__byte_perm` would mask again
    return picks;
  }

  MOE_DEVICE uint2 decode(int step) const {
    if constexpr (std::is_same_v<Operand, e4m3>) {
      // The magnitudes times 2^6 in e4m3, whose exponents fall with the group's scale.
      const uint32_t eight = word(codes, step), place = step % 2 * 2 + step / 2;
      const uint32_t scale = __dp4a(groups.words[0], 1u << 8 * place, 0u);  // spares the busier logic unit
      const auto table = [=](uint32_t top, uint32_t ones) {
        return scale * (8 * ones) + (top - 254 * 8 * ones);
      };
      const uint32_t low = table(0x6c686000, 0x01010100), high = table(0x7c787470, 0x01010101);
      return {look_up(eight, 0, low, high) | signs(eight, 0), look_up(eight, 1, low, high) | signs(eight, 1)};
    } else {
      // Twice a magnitude is an integer, which under its sign's byte is a subnormal.
      const uint32_t eight = word(codes, step / 2);
      const uint32_t doubled = look_up(eight, step % 2, 0x03020100, 0x0c080604);
      const auto scale = both(powers_of_two<Element>(groups.words[0], step / 4), step / 2 % 2);
      const auto pair = [&](uint32_t bytes) {
        const uint32_t tiny = __byte_perm(doubled, signs(eight, step % 2), bytes);
        return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<Element>>(tiny), scale));
      };
      return {pair(0x5140), pair(0x7362)};
    }
  }
};

template <class Element>
struct Nvfp4 : Fragments<Element, Element, Fp4Row<Element, 16>> {
  static constexpr float kGain = 128.0f;
};

template <class Element, class Operand, bool kForFp8>
struct Mxfp4 : Fragments<Element, Element, Fp4Row<Element, 32>> {
  static constexpr float kGain = 0.5f;
};

template <class Element, class Operand>
struct Mxfp4<Element, Operand, true> : Fragments<Element, Operand, Mxfp4TableRow<Element, Operand>> {
  static constexpr float kGain = std::is_same_v<Operand, e4m3>   ? 0x1p-6f
                                 : std::is_same_v<Operand, bf16> ? 0x1p5f
                                                                 : 0x1p8f;
};

}  // namespace moe
