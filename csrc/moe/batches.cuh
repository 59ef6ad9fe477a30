// Rows that come batched by expert need no sort: only their counts are summed. Kernels that visit every row
// have a few CTAs for each expert, which loop, so that unused capacity costs nothing.
#pragma once

#include <algorithm>

#include "norm.cuh"
#include "plan.cuh"

namespace moe {

constexpr int kBatchThreads = 512;

MOE_DEVICE int rows_in_window(const Batches& batches, int expert) {
  return min(max(__ldcg(batches.counts + expert) - batches.first, int64_t{0}), batches.window);
}

// In all: enough to fill the GPU, even if half the experts have no rows.
inline int batch_ctas(const Batches& batches, int experts, int rows_at_once, const Device& device) {
  return experts * std::min(ceil_div(batches.window, rows_at_once), ceil_div(4 * device.sms, experts));
}

// With kQuantizedHidden, the CTAs after the first round the rows to `Operand`: `window` for each expert.
template <int kExperts, class Element, class Operand, int kQuantizedHidden>
__global__ __launch_bounds__(kBatchThreads, 2) void count_kernel(const Plan plan, const Batches batches,
                                                                 const Element* x,
                                                                 const float* static_scale) {
  release_successor();
  wait_for_predecessor();
  if (blockIdx.x == 0 && warp_id() == 0) {
    for (int first = 0, before = 0; first < kExperts; first += 32) {
      const int expert = first + lane_id();
      const int end = before + warp_prefix_sum(expert < kExperts ? rows_in_window(batches, expert) : 0);
      if (expert < kExperts) plan.ends[expert] = end;
      before = __shfl_sync(kAllLanes, end, 31);
    }
  } else if (blockIdx.x == 0) {
    for (int i = threadIdx.x - 32; i < plan.progress_words; i += kBatchThreads - 32) plan.progress[i] = 0;
  } else if constexpr (kQuantizedHidden > 0) {
    using Rounder = TokenRounder<Element, Operand, kQuantizedHidden, kBatchThreads>;
    const int expert = (blockIdx.x - 1) % kExperts, rows = rows_in_window(batches, expert);
    for (int row = (blockIdx.x - 1) / kExperts * Rounder::kTeams + Rounder::team(); row < rows;
         row += (gridDim.x - 1) / kExperts * Rounder::kTeams, Rounder::sync_team()) {
      const int64_t from = expert * batches.capacity + row, to = expert * batches.window + row;
      Rounder::run(x + from * kQuantizedHidden, static_scale, plan.quantized + to * kQuantizedHidden,
                   plan.token_scale + to);
    }
  }
}

// Stands in for `Planner`.
template <class Router, class Element, class Operand, int kQuantizedHidden>
struct BatchPlanner {
  static constexpr auto kCount = count_kernel<Router::kExperts, Element, Operand, kQuantizedHidden>;

  static void load() { allow_shared_memory(kCount, 0); }

  static Plan allocate(int rows, int progress_words, Scratch& scratch) {
    Plan plan{rows};
    plan.allocate_for_gemms(Router::kExperts, progress_words, kQuantizedHidden, scratch);
    return plan;
  }

  static void run(const Plan& plan, const Batches& batches, const void* x, const float* static_scale,
                  const Device& device) {
    constexpr int kTeams = TokenRounder<Element, Operand, kQuantizedHidden, kBatchThreads>::kTeams;
    const int quantizers = kQuantizedHidden ? batch_ctas(batches, Router::kExperts, kTeams, device) : 0;
    launch(kCount, {1 + quantizers, kBatchThreads}, device, plan, batches, static_cast<const Element*>(x),
           static_scale);
  }
};

// In place, a row for each warp.
template <int kExperts, class Element, int kHidden>
__global__ __launch_bounds__(32 * kNormWarps) void norm_batches_kernel(uint4* out, const Batches batches,
                                                                       const NormArgs norm) {
  release_successor();
  wait_for_predecessor();
  const int expert = blockIdx.x % kExperts, rows = rows_in_window(batches, expert);
  for (int row = blockIdx.x / kExperts * kNormWarps + warp_id(); row < rows;
       row += gridDim.x / kExperts * kNormWarps) {
    uint4* y = out + (expert * batches.capacity + row) * (kHidden / 8);
    const NormedRow<Element, kHidden> normed{norm, y, expert};
    const float factor = normed.inverse_rms();
    for (int chunk = lane_id(); chunk < kHidden / 8; chunk += 32) {
      Octet result{};
      normed.add_to(result, factor, chunk);
      y[chunk] = result.packed<Element>();
    }
  }
}

template <int kExperts, class Element, int kHidden>
struct NormBatches {
  static constexpr auto kKernel = norm_batches_kernel<kExperts, Element, kHidden>;

  static void load() { allow_shared_memory(kKernel, 0); }

  static void run(uint4* out, const Batches& batches, const NormArgs& norm, const Device& device) {
    launch(kKernel, {batch_ctas(batches, kExperts, kNormWarps, device), 32 * kNormWarps}, device, out,
           batches, norm);
  }
};

}  // namespace moe
