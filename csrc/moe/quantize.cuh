// Rounding of activations to fp8 or int8, eight 16-bit elements at a time, and the way back.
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

  // Of each run of kLanes, in all of them.
  template <int kLanes>
  MOE_DEVICE static float largest_of_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value = larger(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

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

// Two e4m3 codes in fp16. Without the instruction for it, the toolkit's conversion branches and loops.
MOE_DEVICE uint32_t e4m3_to_fp16(uint16_t pair) {
  if constexpr (kHasFp8) return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  const uint32_t high = __byte_perm(pair, 0, 0x1404), magnitude = high >> 1 & 0x3f803f80;
  const uint32_t nan = (magnitude + 0x00800080) & 0x40004000;  // only all ones carry so far
  return bit_cast<uint32_t>(
      __hmul2(bit_cast<__half2>((high & 0x80008000) | magnitude | nan), __float2half2_rn(0x1p8f)));
}

// Eight e4m3 codes, exactly, and NaN as NaN.
template <class Element>
MOE_DEVICE uint4 widen_fp8(const uint2& codes) {
  const auto two = [](uint16_t pair) {
    const uint32_t halves = e4m3_to_fp16(pair);
    const float2 values = unpack<fp16>(halves);
    return std::is_same_v<Element, fp16> ? halves : pack<Element>(values.x, values.y);
  };
  return {two(codes.x), two(codes.x >> 16), two(codes.y), two(codes.y >> 16)};
}

// A CTA of kThreads has a team for each kTeamThreads, and a team rounds one token at a time. One scale for
// the whole token spares up's mainloop the scaling of columns: e4m3 has the range for it, and int8
// checkpoints are made for it.
template <class Element, class Operand, int kHidden, int kThreads>
struct TokenRounder {
  // Small teams leave SMs free for up to start on, where it may start early.
  static constexpr int kTeamThreads = !kHasDependentLaunch || kHidden > 4096 ? 128 : kHidden > 2048 ? 64 : 32;
  static constexpr int kTeams = kThreads / kTeamThreads;

  MOE_DEVICE static int team() { return threadIdx.x / kTeamThreads; }

  // Must also part two tokens.
  MOE_DEVICE static void sync_team() {
    if constexpr (kTeamThreads == 32)
      __syncwarp();
    else
      asm volatile("bar.sync %0, %1;" ::"r"(1 + team()), "n"(kTeamThreads) : "memory");
  }

  MOE_DEVICE static void run(const Element* token, const float* static_scale, uint8_t* codes,
                             float* its_scale) {
    using Q = Quantizer<Operand>;
    __shared__ float largest_of_warp[kTeams][kTeamThreads / 32];
    const int member = threadIdx.x % kTeamThreads;
    uint4 values[ceil_div(kHidden / 8, kTeamThreads)];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < sizeof(values) / 16; ++i) {
      values[i] =
          __ldcg(reinterpret_cast<const uint4*>(token) + min(i * kTeamThreads + member, kHidden / 8 - 1));
      largest = Q::larger(largest, Q::template amax<Element>(values[i]));
    }
    largest_of_warp[team()][member / 32] =
        __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
    sync_team();
#pragma unroll
    for (float other : largest_of_warp[team()]) largest = Q::larger(largest, other);

    const float scale = Q::scale(largest, static_scale), inverse = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < sizeof(values) / 16; ++i)
      if (const int chunk = i * kTeamThreads + member; chunk < kHidden / 8)
        reinterpret_cast<uint2*>(codes)[chunk] = Q::template round<Element>(values[i], inverse);
    if (member == 0) *its_scale = scale;
  }
};

}  // namespace moe
