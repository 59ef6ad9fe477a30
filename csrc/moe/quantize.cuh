// Rounding of activations to fp8 or int8, eight 16-bit elements at a time.
#pragma once

#include "common/device.cuh"

namespace moe {

constexpr int kQuantGroup = 128;  // channels of h that share one scale

template <class Operand>
struct Quantizer {
  static constexpr bool kInteger = std::is_same_v<Operand, int8_t>;

  // A NaN must spoil its own token, and no other. In fp8 it stays NaN, so the amax ignores it. int8 has none,
  // so it spoils the amax.
  MOE_DEVICE static float larger(float a, float b) { return kInteger ? at_least(a, b) : fmaxf(a, b); }

  template <class Element>
  MOE_DEVICE static float amax(const uint4& values) {
    const auto magnitude = [](uint32_t pair) { return __habs2(bit_cast<Pair<Element>>(pair)); };
    const auto max2 = [](auto a, auto b) { return kInteger ? __hmax2_nan(a, b) : __hmax2(a, b); };
    const auto both =
        max2(max2(magnitude(values.x), magnitude(values.y)), max2(magnitude(values.z), magnitude(values.w)));
    return kInteger ? __hmax_nan(both.x, both.y) : __hmax(both.x, both.y);
  }

  // Never zero or subnormal, so its reciprocal is finite.
  MOE_DEVICE static float scale(float amax, const float* static_scale) {
    return larger(static_scale ? *static_scale : amax * (1.0f / (kInteger ? 127 : 448)), FLT_MIN);
  }

  // fp8 saturates. int8 has no static scale, and so no need to.
  template <class Element>
  MOE_DEVICE static uint2 round(const uint4& values, float inverse_scale) {
    const auto two = [=](uint32_t pair) -> uint32_t {
      const float2 v = unpack<Element>(pair);
      if constexpr (!kInteger)
        return __nv_cvt_float2_to_fp8x2({v.x * inverse_scale, v.y * inverse_scale}, __NV_SATFINITE,
                                        __NV_E4M3);
      // The last place of 1.5 * 2^23 is 1, so the sum's low byte is the code.
      const auto code = [=](float value) { return __float_as_uint(fmaf(value, inverse_scale, 0x1.8p23f)); };
      return __byte_perm(code(v.x), code(v.y), 0x40);
    };
    const auto four = [=](uint32_t first, uint32_t second) {
      return kInteger ? __byte_perm(two(first), two(second), 0x5410) : two(first) | two(second) << 16;
    };
    return {four(values.x, values.y), four(values.z, values.w)};
  }
};

}  // namespace moe
