// int4 under a float scale, and perhaps a zero point, for every kSpan columns. moe_kernels/formats/int4.py
// says where the nibbles lie. Scales are below 2^11, and zero points at most 16.
#pragma once

#include "fragments.cuh"

namespace moe {

template <class Element, class Operand, bool kForFp8, int kSpan, class Scale, bool kZeroPoints>
struct Int4Row {
  static constexpr bool kBf16 = std::is_same_v<Element, bf16>;
  static constexpr int kColumns = 128, kRun = kForFp8 ? 4 : 2, kGroups = kColumns / kSpan;
  static constexpr int kGroupBytes = 8 * kGroups * (sizeof(Scale) + kZeroPoints);
  using Two = Pair<Element>;

  struct Groups {
    RowField<kGroups * sizeof(Scale)> scales;
    RowField<kGroups> zero_points;
  };

  uint4 codes;
  Groups groups;

  MOE_DEVICE static Groups groups_in(const uint8_t* tail) {
    Groups groups{decltype(Groups::scales)::in(tail), {}};
    if constexpr (kZeroPoints) groups.zero_points = RowField<kGroups>::in(tail + 8 * kGroups * sizeof(Scale));
    return groups;
  }

  MOE_DEVICE uint2 decode(int step) const {
    if constexpr (std::is_same_v<Operand, e4m3>)
      return {in_fp8(word(codes, step)), in_fp8(word(codes, step) >> 4)};
    else
      return scaled(step);
  }

  // What sums of fp8 products are multiplied by.
  MOE_DEVICE float scale() const { return floats(0).x; }

 private:
  // Of groups 2 * index and the next, as are `scales` and `zero_points`.
  MOE_DEVICE float2 floats(int index) const {
    const uint32_t* words = groups.scales.words;
    if constexpr (sizeof(Scale) == 2) return unpack<Scale>(words[index]);
    return {__uint_as_float(words[2 * index]), __uint_as_float(words[2 * index + (kGroups > 1)])};
  }

  MOE_DEVICE Two scales(int index) const {
    if constexpr (std::is_same_v<Scale, Element>) return bit_cast<Two>(groups.scales.words[index]);
    return bit_cast<Two>(pack<Element>(floats(index).x, floats(index).y));
  }

  MOE_DEVICE uint32_t zero_points(int index) const {
    if constexpr (kZeroPoints && kGroups == 1) return groups.zero_points.words[0];
    return kZeroPoints ? __byte_perm(groups.zero_points.words[index / 2], 0, index % 2 ? 0x4342 : 0x4140)
                       : 0x00080008;
  }

  MOE_DEVICE static Two bf16_power(int exponent) { return bit_cast<Two>((exponent + 127 << 7) * 0x10001); }

  // A nibble is used where it lies, low or high. In bf16 it is a subnormal there, in units of 2^-133 or 16
  // times that. In fp16 it is set into the power of two that makes its last place 1. Either way the
  // difference from the zero point is exact, and only the product rounds.
  MOE_DEVICE uint2 scaled(int step) const {
    const int group = step * 16 / kSpan, high = step % 2;
    const uint32_t place = high ? 16 : 1, base = kBf16 ? 0 : high ? 0x54005400 : 0x64006400;
    const Two stored = scales(group / 2);
    const Two scale = both(kBf16 ? __hmul2(stored, bf16_power(116 - 4 * high)) : stored, group % 2);
    constexpr bool kFused = kBf16 && !kZeroPoints;  // 8 times a scale is exact
    const Two zero = both(
        kFused ? __hmul2(stored, -bf16_power(-14)) : bit_cast<Two>(zero_points(group / 2) * place + base),
        group % 2);
    const auto pair = [&](uint32_t bytes) {
      const Two code =
          bit_cast<Two>(kBf16 ? bytes & 0x000f000f * place : mask_into(bytes, 0x000f000f * place, base));
      return bit_cast<uint32_t>(kFused ? __hfma2(code, scale, zero) : __hmul2(__hsub2(code, zero), scale));
    };
    const uint32_t eight = word(codes, step / 2);
    if constexpr (kForFp8) return {pair(__byte_perm(eight, 0, 0x1100)), pair(__byte_perm(eight, 0, 0x3322))};
    return {pair(eight), pair(eight >> 8)};
  }

  // The low nibbles of a word. As e4m3, the bytes 0 to 16 are those integers times 2^-9.
  MOE_DEVICE uint32_t in_fp8(uint32_t eight) const {
    const uint32_t four = eight & 0x0f0f0f0f, zero = (zero_points(0) & 0xff) * 0x01010101;
    return __vabsdiffu4(four, zero) | zero + 0x7f7f7f7f - four & 0x80808080;
  }
};

template <class Element, class Operand, bool kForFp8, int kSpan, class Scale, bool kZeroPoints>
struct Int4 : Fragments<Element, Operand, Int4Row<Element, Operand, kForFp8, kSpan, Scale, kZeroPoints>> {
  static constexpr bool kScalesSums = std::is_same_v<Operand, e4m3>;
  static constexpr float kGain = kScalesSums ? 0x1p9f : std::is_same_v<Element, bf16> ? 0x1p17f : 1.0f;
  static_assert(!kScalesSums || (kForFp8 && kSpan == 128));
};

}  // namespace moe
