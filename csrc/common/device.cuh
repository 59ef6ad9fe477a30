// Element types and the few primitives that every kernel uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cutlass/numeric_types.h>

#include <cfloat>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

#include "launch.cuh"

#define MOE_DEVICE __device__ __forceinline__

namespace moe {

using bf16 = cutlass::bfloat16_t;
using fp16 = cutlass::half_t;
using e4m3 = cutlass::float_e4m3_t;

constexpr uint32_t kAllLanes = 0xffffffff;
constexpr uint64_t kEvictNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint64_t kEvictFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Exact below 2^21, at a fifth of the latency of an integer division.
MOE_DEVICE int quick_div(int dividend, int divisor) {
  float quotient;
  asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend + 0.5f), "f"(float(divisor)));
  return quotient;
}

MOE_DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is uniform.
MOE_DEVICE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Every kernel may start before its predecessor in the stream ends. Until it has waited, it writes
// nothing, and reads only what was final before the predecessor released it, from L2 (`__ldcg`). Those
// that follow the tiled up GEMM may wait for counts instead. Before sm_90, kernels simply run in turn.
MOE_DEVICE void wait_for_predecessor() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}
MOE_DEVICE void release_successor() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// For a kernel that has not waited: its end then implies its predecessor's. Other CTAs make room meanwhile.
MOE_DEVICE void outlast_predecessor() {
  if (blockIdx.x == gridDim.x - 1) wait_for_predecessor();
}

// A position in a ring of stages and their barriers.
template <int kSize>
struct Cursor {
  int index = 0;
  uint32_t phase = 0;

  MOE_DEVICE void advance() {
    if (++index == kSize) index = 0, phase ^= 1;
  }
};

// Later loads may go through L1, as after a wait.
MOE_DEVICE int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Releases what this thread has written, or has seen written.
MOE_DEVICE void add_to_count(int* counter, int count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// Acquires what those who added to the counter had written.
MOE_DEVICE void wait_for_count(const int* counter, int wanted) {
  while (load_acquire(counter) != wanted) __nanosleep(100);
}

template <class To, class From>
MOE_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Unlike fminf and fmaxf, these keep a NaN.
MOE_DEVICE float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
MOE_DEVICE float at_least(float x, float limit) { return -at_most(-x, -limit); }

MOE_DEVICE uint32_t bits_below(int bit) { return __funnelshift_lc(kAllLanes, 0, bit); }

MOE_DEVICE uint32_t word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Two 16-bit elements in one register, the first in its low half.
template <class Element>
MOE_DEVICE uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<Element, bf16>)
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  return bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

template <class Element>
MOE_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, bf16>)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return __half22float2(bit_cast<__half2>(pair));
}

// Eight channels of a row, in fp32.
struct Octet {
  float values[8];

  template <class Element>
  MOE_DEVICE static Octet of(const uint4& packed) {
    const auto two = [&](int i) { return unpack<Element>(word(packed, i)); };
    const float2 pairs[] = {two(0), two(1), two(2), two(3)};
    return bit_cast<Octet>(pairs);
  }

  template <class Element>
  MOE_DEVICE static Octet load(const uint4* address) {
    return of<Element>(__ldcg(address));
  }

  MOE_DEVICE float dot(const Octet& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  template <class Element>
  MOE_DEVICE uint4 packed() const {
    const auto two = [&](int i) { return pack<Element>(values[2 * i], values[2 * i + 1]); };
    return {two(0), two(1), two(2), two(3)};
  }
};

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, bf16>, __nv_bfloat162, __half2>;

// Sum 2h + b of lane 4g + t is weight row g + 8h, token 2t + b.
template <class Element>
MOE_DEVICE void mma_16x8x16(const uint4& weights, uint32_t tokens_low, uint32_t tokens_high, float* d) {
  using Atom = std::conditional_t<std::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;
  Atom::fma(d[0], d[1], d[2], d[3], weights.x, weights.y, weights.z, weights.w, tokens_low, tokens_high, d[0],
            d[1], d[2], d[3]);
}

// Four 8x8 matrices of 16-bit elements; lane 8m + r names row r of matrix m.
MOE_DEVICE uint4 load_matrices(const uint8_t* row) {
  uint4 v;
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), v.x, v.y, v.z, v.w);
  return v;
}

// A copy to shared memory of 16 or 8 bytes, or of zeros. The next 128 bytes of a row come to L2 with 16.
// One that is not `wanted` is left out without a branch, which would cut a mainloop in two.
template <int kBytes = 16>
MOE_DEVICE void copy_async(void* target, const void* source, bool inside = true, uint32_t wanted = true) {
  const uint32_t to = cute::cast_smem_ptr_to_uint(target), bytes = inside ? kBytes : 0;
  if constexpr (kBytes == 16)
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;}" ::
            "r"(to),
        "l"(source), "r"(bytes), "r"(wanted)
        : "memory");
  else
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;}" ::
            "r"(to),
        "l"(source), "r"(bytes), "r"(wanted)
        : "memory");
}

template <class Word>
MOE_DEVICE void copy_word(const Word& from, Word& to) {
  cute::SM80_CP_ASYNC_CACHEALWAYS<Word>::copy(from, to);
}

// To L2, by each lane for itself.
template <int kBytes>
MOE_DEVICE void prefetch_span(const void* address) {
#pragma unroll
  for (int byte = 0; byte < kBytes; byte += 64)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint8_t*>(address) + byte));
}

// To L2, by one lane, in multiples of 16.
MOE_DEVICE void prefetch_bytes(const void* address, uint32_t bytes) {
  if constexpr (kHasBulkCopies)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

MOE_DEVICE int64_t load_id(const void* ids, int64_t bytes, int index) {
  return bytes == 8 ? __ldcg(static_cast<const int64_t*>(ids) + index)
                    : __ldcg(static_cast<const int*>(ids) + index);
}

template <class T, class Like>
using ConstLike = std::conditional_t<std::is_const_v<Like>, const T, T>;

// Calls `use` with the array as one of its own type.
template <class Void, class Use>
MOE_DEVICE void with_type(Void* array, Dtype type, Use use) {
  if (type == Dtype::float32)
    use(static_cast<ConstLike<float, Void>*>(array));
  else if (type == Dtype::bfloat16)
    use(static_cast<ConstLike<__nv_bfloat16, Void>*>(array));
  else
    use(static_cast<ConstLike<__half, Void>*>(array));
}

// Of the first kLanes lanes, in each of them.
template <int kLanes = 32, class T>
MOE_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Inclusive scan over the first kLanes lanes of a warp.
template <int kLanes = 32, class Op>
MOE_DEVICE int warp_scan(int value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value = op(value, below);
  }
  return value;
}

template <int kLanes = 32>
MOE_DEVICE int warp_prefix_sum(int value) {
  return warp_scan<kLanes>(value, [](int a, int b) { return a + b; });
}

template <int kLanes = 32>
MOE_DEVICE int warp_prefix_max(int value) {
  return warp_scan<kLanes>(value, [](int a, int b) { return max(a, b); });
}

}  // namespace moe
