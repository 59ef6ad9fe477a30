// Sums each token's rows of down's output: in fp32, in the order of its slots.
#pragma once

#include "plan.cuh"

namespace moe {

constexpr int kCombineThreads = 256;

// A thread has eight channels of one token.
template <class Router, class Element, int kHidden>
__global__ __launch_bounds__(kCombineThreads) void combine_kernel(const Plan plan, const uint4* y,
                                                                  uint4* out) {
  constexpr int kChunks = kHidden / 8, kTopK = Router::kTopK;
  release_successor();
  const uint32_t index = blockIdx.x * kCombineThreads + threadIdx.x;
  const int token = min(index / kChunks, plan.tokens - 1), chunk = index % kChunks;

  int rows[kTopK];
  float weights[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    rows[slot] = __ldcg(plan.row_of_pair + token * kTopK + slot);
    weights[slot] = Router::kWeightInput ? 1.0f : __ldcg(plan.weight + token * kTopK + slot);
  }
  wait_for_predecessor();
  if (index / kChunks >= plan.tokens) return;

  uint4 values[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot)
    values[slot] = rows[slot] < 0 ? uint4{} : __ldcs(y + rows[slot] * kChunks + chunk);
  uint32_t result[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 sum = {};
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const float2 value = unpack<Element>(word(values[slot], i));
      const float weight = rows[slot] < 0 ? 0.0f : weights[slot];
      sum = {fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y)};
    }
    result[i] = pack<Element>(sum.x, sum.y);
  }
  out[index] = bit_cast<uint4>(result);
}

}  // namespace moe
