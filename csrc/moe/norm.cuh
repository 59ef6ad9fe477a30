// The combine of a layer that norms each expert's output: a CTA measures a token's rows, then sums them.
#pragma once

#include "args.hpp"
#include "combine.cuh"

namespace moe {

constexpr int kNormWarps = 8;

struct NormedCombineArgs {
  CombineArgs combine;
  const int* ends;  // [experts]: where each expert's rows end
  NormArgs norm;
};

// Eight channels of a row, in fp32.
struct Octet {
  float values[8];

  template <class Element>
  MOE_DEVICE static Octet load(const uint4* address) {
    const uint4 packed = __ldcg(address);
    Octet octet;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<Element>(word(packed, i));
      octet.values[2 * i] = pair.x, octet.values[2 * i + 1] = pair.y;
    }
    return octet;
  }

  MOE_DEVICE void multiply(const NormWeight& weight, int expert, int chunk) {
    if (!weight.data) return;
    with_type(weight.data, weight.dtype, [&](const auto* typed) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= float(__ldcg(typed + expert * weight.stride + 8 * chunk + i));
    });
  }
};

template <class Router, class Element, int kHidden>
__global__ __launch_bounds__(32 * kNormWarps) void normed_combine_kernel(const NormedCombineArgs args) {
  constexpr int kTopK = Router::kTopK, kChunks = kHidden / 8;
  struct Pair {
    int row, expert;
    float factor;  // its routing weight over its root mean square
  };
  __shared__ Pair pairs[kTopK];
  const auto weighted = [&](const Pair& pair, int chunk) {
    Octet octet = Octet::load<Element>(args.combine.y + pair.row * kChunks + chunk);
    octet.multiply(args.norm.input_weight, pair.expert, chunk);
    return octet;
  };

  release_successor();
  wait_for_predecessor();
  for (int slot = warp_id(); slot < kTopK; slot += kNormWarps) {
    const int index = blockIdx.x * kTopK + slot;
    Pair pair{__ldcg(args.combine.row_of_pair + index)};
    if (pair.row >= 0) {
      for (int expert = lane_id(); expert < Router::kExperts; expert += 32)
        pair.expert += __ldcg(args.ends + expert) <= pair.row;
      pair.expert = warp_sum(pair.expert);
      float squares = 0.0f;
      for (int chunk = lane_id(); chunk < kChunks; chunk += 32)
        for (const float value : weighted(pair, chunk).values) squares = fmaf(value, value, squares);
      pair.factor = rsqrtf(warp_sum(squares) * (1.0f / kHidden) + args.norm.eps);
      if constexpr (!Router::kWeightInput) pair.factor *= __ldcg(args.combine.weight + index);
    }
    if (lane_id() == 0) pairs[slot] = pair;
  }
  __syncthreads();

  for (int chunk = threadIdx.x; chunk < kChunks; chunk += 32 * kNormWarps) {
    float sums[8] = {};
    for (const Pair& pair : pairs) {
      if (pair.row < 0) continue;
      Octet octet = weighted(pair, chunk);
      octet.multiply(args.norm.weight, pair.expert, chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(pair.factor, octet.values[i], sums[i]);
    }
    const auto result = [&](int i) { return pack<Element>(sums[2 * i], sums[2 * i + 1]); };
    args.combine.out[blockIdx.x * kChunks + chunk] = {result(0), result(1), result(2), result(3)};
  }
}

template <class Router, class Element, int kHidden>
struct NormedCombine {
  static constexpr auto kKernel = normed_combine_kernel<Router, Element, kHidden>;

  static void load() { allow_shared_memory(kKernel, 0); }

  static void run(const NormedCombineArgs& args, const Device& device) {
    launch(kKernel, {args.combine.tokens, 32 * kNormWarps}, device, args);
  }
};

}  // namespace moe
