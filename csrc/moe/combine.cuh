// Sums each token's rows of down's output: in fp32, in the order of its slots.
#pragma once

#include "common/device.cuh"

namespace moe {

constexpr int kCombineWarps = 4;
constexpr int kCombineChannels = 256;  // for each warp

struct CombineArgs {
  const int* row_of_pair;
  const float* weight;  // [pairs]
  const uint8_t* h;     // [pairs, intermediate]
  const uint4* y;       // [splits of K, pairs, hidden]
  uint4* out;
  int tokens;
  int h_lines;   // of 128 bytes
  bool discard;  // h and y from L2, once read
};

// Drops 128 bytes from L2 unwritten. Scattered among later reads, the write-backs of dead scratch would
// cost DRAM several times their size.
MOE_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// With `__ldcs`, whose lines leave L2 before the results that wait there, a long combine takes 7% longer.
MOE_DEVICE uint4 load_past_l1(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// By `warps` warps together, once down has read all of it.
MOE_DEVICE void discard_h(const CombineArgs& args, uint32_t warp, uint32_t warps) {
  for (uint32_t line = 32 * warp + lane_id(); args.discard && line < args.h_lines; line += 32 * warps)
    discard_line(args.h + size_t{line} * 128);
}

// A warp's job: kTokens tokens by kCombineChannels channels. Lane p describes the p-th of their rows in y.
template <class Router, class Element, int kHidden, int kTokens, int kSplits = 1>
class CombineJob {
  static constexpr int kChunks = kHidden / 8, kTokenRows = Router::kTopK * kSplits,
                       kRows = kTokens * kTokenRows;
  static_assert(kRows <= 32);

 public:
  // Reads only the plan.
  MOE_DEVICE CombineJob(const CombineArgs& args, int first_token, int column)
      : first_token_(first_token), chunk_(32 * column + lane_id()) {
    const int pair = first_token * Router::kTopK + lane_id() / kSplits, pairs = args.tokens * Router::kTopK;
    const bool exists = lane_id() < kRows && pair < pairs;
    row_ = exists ? __ldcg(args.row_of_pair + pair) : -1;
    if (row_ >= 0) row_ += lane_id() % kSplits * pairs;
    weight_ = exists && (!Router::kWeightInput || Router::is_shared(lane_id() % kTokenRows))
                  ? __ldcg(args.weight + pair)
                  : 1.0f;
  }

  MOE_DEVICE void run(const CombineArgs& args) const {
    uint4 values[kRows];
#pragma unroll
    for (int p = 0; p < kRows; ++p) {
      const int row = __shfl_sync(kAllLanes, row_, p);
      values[p] = row < 0 || chunk_ >= kChunks ? uint4{} : load_past_l1(args.y + row * kChunks + chunk_);
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      Octet sums{};
#pragma unroll
      for (int p = token * kTokenRows; p < (token + 1) * kTokenRows; ++p) {
        const float weight = __shfl_sync(kAllLanes, row_ < 0 ? 0.0f : weight_, p);
        const Octet row = Octet::of<Element>(values[p]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums.values[i] = fmaf(weight, row.values[i], sums.values[i]);
      }
      if (first_token_ + token < args.tokens && chunk_ < kChunks)
        args.out[(first_token_ + token) * kChunks + chunk_] = sums.packed<Element>();
    }

    if (kHidden % 64 || !args.discard) return;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kRows; first += 8) {
      const int row = __shfl_sync(kAllLanes, row_, first + lane_id() % 8);
      if (row >= 0 && chunk_ < kChunks) discard_line(args.y + row * kChunks + chunk_ / 8 * 8);
    }
  }

 private:
  int first_token_, chunk_, row_;
  float weight_;
};

// For a down that does not combine.
template <class Router, class Element, int kHidden, int kSplits>
__global__ __launch_bounds__(32 * kCombineWarps, 4) void combine_kernel(const CombineArgs args) {
  constexpr uint32_t kColumns = ceil_div(kHidden, kCombineChannels);
  release_successor();
  const uint32_t warp = blockIdx.x * kCombineWarps + threadIdx.x / 32;
  const CombineJob<Router, Element, kHidden, 1, kSplits> job(args, warp / kColumns, warp % kColumns);
  wait_for_predecessor();
  job.run(args);
  discard_h(args, warp, gridDim.x * kCombineWarps);
}

template <class Router, class Element, int kHidden, int kSplits>
struct Combine {
  static constexpr auto kKernel = combine_kernel<Router, Element, kHidden, kSplits>;

  static void load() { allow_shared_memory(kKernel, 0); }

  static void run(const CombineArgs& args, const Device& device) {
    const int warps = args.tokens * ceil_div(kHidden, kCombineChannels);
    launch(kKernel, {ceil_div(warps, kCombineWarps), 32 * kCombineWarps}, device, args);
  }
};

}  // namespace moe
