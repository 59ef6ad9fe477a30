// Rounding of activations to fp8, eight 16-bit elements at a time.
#pragma once

#include "common/device.cuh"

namespace moe {

constexpr int kQuantGroup = 128;  // channels of h that share one fp8 scale

// Ignores NaN, which then stays NaN and spoils only its own token.
template <class Element>
MOE_DEVICE float largest_magnitude(const uint4& values) {
  const auto magnitude = [](uint32_t pair) { return __habs2(bit_cast<Pair<Element>>(pair)); };
  const auto both = __hmax2(__hmax2(magnitude(values.x), magnitude(values.y)),
                            __hmax2(magnitude(values.z), magnitude(values.w)));
  return __hmax(both.x, both.y);
}

// Never zero or subnormal, so its reciprocal is finite.
MOE_DEVICE float fp8_scale(float largest, const float* static_scale) {
  return fmaxf(static_scale ? *static_scale : largest * (1.0f / 448), FLT_MIN);
}

// Saturates at 448.
template <class Element>
MOE_DEVICE uint2 to_fp8(const uint4& values, float inverse_scale) {
  const auto two = [=](uint32_t pair) -> uint32_t {
    const float2 v = unpack<Element>(pair);
    return __nv_cvt_float2_to_fp8x2({v.x * inverse_scale, v.y * inverse_scale}, __NV_SATFINITE, __NV_E4M3);
  };
  return {two(values.x) | two(values.y) << 16, two(values.z) | two(values.w) << 16};
}

}  // namespace moe
