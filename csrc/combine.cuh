// Sums each token's rows of down's output: in fp32, in the order of its slots.
#pragma once

#include "plan.cuh"

namespace moe {

constexpr int kCombineWarps = 4;
constexpr int kCombineChannels = 256;  // of one token, for each warp

struct CombineArgs {
  const uint8_t* h;  // [pairs, intermediate], no longer needed
  const uint4* y;    // [pairs, hidden]
  uint4* out;
  int h_lines;   // of 128 bytes
  bool discard;  // h and y from L2, once read
};

// Drops 128 bytes from L2 unwritten. Scattered among the next kernel's reads, the write-backs of dead
// scratch would cost DRAM several times their size.
MOE_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

template <class Router, class Element, int kHidden>
__global__ __launch_bounds__(32 * kCombineWarps, 4) void combine_kernel(const Plan plan,
                                                                        const CombineArgs args) {
  constexpr int kChunks = kHidden / 8, kTopK = Router::kTopK,
                kWarpsPerToken = ceil_div(kHidden, kCombineChannels);
  release_successor();
  const uint32_t warp = blockIdx.x * kCombineWarps + threadIdx.x / 32, token = warp / kWarpsPerToken;
  const int chunk = warp % kWarpsPerToken * 32 + lane_id();
  const bool has_slot = token < plan.tokens && lane_id() < kTopK;
  const int my_row = has_slot ? __ldcg(plan.row_of_pair + token * kTopK + lane_id()) : -1;
  const float my_weight =
      has_slot && !Router::kWeightInput ? __ldcg(plan.weight + token * kTopK + lane_id()) : 1.0f;
  wait_for_predecessor();

  int rows[kTopK];
  uint4 values[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    rows[slot] = __shfl_sync(kAllLanes, my_row, slot);
    values[slot] =
        rows[slot] < 0 || chunk >= kChunks ? uint4{} : __ldcs(args.y + rows[slot] * kChunks + chunk);
  }
  float2 sums[4] = {};
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    const float weight = __shfl_sync(kAllLanes, my_row < 0 ? 0.0f : my_weight, slot);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 value = unpack<Element>(word(values[slot], i));
      sums[i] = {fmaf(weight, value.x, sums[i].x), fmaf(weight, value.y, sums[i].y)};
    }
  }
  const auto result = [&](int i) { return pack<Element>(sums[i].x, sums[i].y); };
  if (token < plan.tokens && chunk < kChunks)
    args.out[token * kChunks + chunk] = {result(0), result(1), result(2), result(3)};

  if (!args.discard) return;
  __syncwarp();
  if constexpr (kHidden % 64 == 0) {
#pragma unroll
    for (int first = 0; first < kTopK; first += 8) {
      const int row = __shfl_sync(kAllLanes, my_row, first + lane_id() % 8);
      if (row >= 0 && chunk < kChunks) discard_line(args.y + row * kChunks + chunk / 8 * 8);
    }
  }

  for (uint32_t line = 32 * warp + lane_id(); line < args.h_lines; line += gridDim.x * blockDim.x)
    discard_line(args.h + size_t{line} * 128);
}

}  // namespace moe
