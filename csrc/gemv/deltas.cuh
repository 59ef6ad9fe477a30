// What adapters add to the GEMVs' sums, as `Element`s [pairs][halves][channels].
//
// One SM would take as long over a pair's factors as the GPU over half the weights, so a cluster has a pair.
// Its warps share out the rows of a, every CTA gets all their sums, and its threads share out the rows of b.
// On a chip without clusters, one large CTA has to do.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "moe/lora.cuh"
#include "pairs.cuh"

namespace moe {

struct PairDeltaArgs : DeltaArgs {
  RoutingArgs routing;
  const Choices* choices;  // for down's
};

template <class P, int kRank>
struct PairDeltas {
  using Element = typename P::Element;
  static constexpr int kCtas = kHasClusters ? 8 : 1, kThreads = kHasClusters ? 256 : 1024,
                       kWarps = kCtas * kThreads / 32;
  static constexpr int kLines = P::kHalves * kRank, kParts = cute::max(kWarps / kLines, 1);  // of a, and of K

  struct Shared {
    float parts[kLines][kParts];
    alignas(16) float shrunk[kLines];
  };

  const DeltaArgs& args;
  Shared& shared;
  const int adapter, expert;
  const uint32_t thread = blockIdx.x % kCtas * kThreads + threadIdx.x;

  MOE_DEVICE static float* in_cta(int rank, float* address) {
#if MOE_ARCH >= 900
    address = static_cast<float*>(__cluster_map_shared_rank(address, rank));
#endif
    return address;
  }

  // Null if there is none.
  MOE_DEVICE const uint4* row_of(const Factor& factor, uint32_t row) const {
    const uint8_t* matrix = matrix_of(factor, adapter, expert);
    return matrix ? reinterpret_cast<const uint4*>(matrix + row * factor.row_stride) : nullptr;
  }
  MOE_DEVICE const uint4* a(uint32_t line) const {
    return row_of(args.factors[line / kRank].a, line % kRank);
  }
  MOE_DEVICE const uint4* b(uint32_t row) const {
    return row_of(args.factors[row / P::kChannels].b, row % P::kChannels);
  }

  MOE_DEVICE void prefetch(bool also_a) const {
    if (also_a && thread % 32 == 0 && thread / 32 < kLines && a(thread / 32))
      prefetch_bytes(a(thread / 32), 2 * P::kK);
#pragma unroll 1
    for (uint32_t row = thread; row < P::kRows; row += 32 * kWarps)
      if (const uint4* first = b(row)) prefetch_span<2 * kRank>(first);
  }

  template <class Row>
  MOE_DEVICE void shrink(const Row& row, float weight) const {
    constexpr int kChunks = P::kK / 8, kStep = 32 * kParts, kUnroll = cute::min(ceil_div(kChunks, kStep), 4);
#pragma unroll 1
    for (uint32_t job = thread / 32; job < kLines * kParts; job += kWarps) {
      const uint4* line = a(job / kParts);
      float sum = 0.0f;
#pragma unroll 1
      for (int first = job % kParts * 32 + lane_id(); line && first < kChunks; first += kUnroll * kStep) {
        uint4 weights[kUnroll], values[kUnroll];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const int chunk = min(first + u * kStep, kChunks - 1);
          weights[u] = __ldcg(line + chunk), values[u] = row.load(chunk);
        }
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const float more = Octet::of<Element>(weights[u]).dot(Octet::of<Element>(values[u]));
          sum += kChunks % (kUnroll * kStep) == 0 || first + u * kStep < kChunks ? more : 0.0f;
        }
      }
      sum = warp_sum(sum);
      if (lane_id() < kCtas) *in_cta(lane_id(), shared.parts[0] + job) = sum;
    }
    kHasClusters ? cute::cluster_sync() : __syncthreads();
    if (threadIdx.x < kLines) {
      float sum = 0.0f;
#pragma unroll
      for (const float part : shared.parts[threadIdx.x]) sum += part;
      shared.shrunk[threadIdx.x] = sum * weight;
    }
    __syncthreads();
  }

  MOE_DEVICE void expand(int pair) const {
#pragma unroll 1
    for (uint32_t row = thread; row < P::kRows; row += 32 * kWarps) {
      const Octet* shrunk = reinterpret_cast<const Octet*>(shared.shrunk + row / P::kChannels * kRank);
      float sum = 0.0f;
      if (const uint4* line = b(row)) {
#pragma unroll 4
        for (int chunk = 0; chunk < kRank / 8; ++chunk)
          sum += Octet::load<Element>(line + chunk).dot(shrunk[chunk]);
      }
      reinterpret_cast<Element*>(args.deltas)[pair * P::kRows + row] = Element(sum);
    }
  }
};

template <class P, class Router, bool kDown>
__global__ __launch_bounds__(PairDeltas<P, Router::kLoraRank>::kThreads,
                             kHasClusters
                                 ? 4
                                 : 1) void pair_delta_kernel(const __grid_constant__ PairDeltaArgs args) {
  using Body = PairDeltas<P, Router::kLoraRank>;
  __shared__ typename Body::Shared shared;
  const int pair = blockIdx.x / Body::kCtas, token = pair / Router::kTopK;
  release_successor();
  // The others' shared memory exists.
  if constexpr (kHasClusters) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  if constexpr (!kDown) wait_for_predecessor();
  if (const int adapter = adapter_of(args.routing.lora_ids, token); adapter >= 0) {
    Slot slot;
    if constexpr (kDown) {
      slot = load_slot(args.choices->slots + pair);
    } else {
      slot = Router::route(args.routing, token);  // by every warp
      slot = bit_cast<Slot>(__shfl_sync(kAllLanes, bit_cast<uint64_t>(slot), pair % Router::kTopK));
    }
    if (slot.expert >= 0) {
      const Body body{args, shared, adapter, slot.expert};
      body.prefetch(kDown);
      if constexpr (kDown) wait_for_predecessor();
      body.shrink(token_row<P, kDown ? 0 : Router::kFp8Group>(args, kDown ? pair : token),
                  !kDown && Router::kWeightInput ? slot.weight : 1.0f);
      body.expand(pair);
    }
  }
  if constexpr (kDown) outlast_predecessor();
}

template <class P, class Router, bool kDown>
struct PairDeltaLaunch {
  using Body = PairDeltas<P, Router::kLoraRank>;
  static constexpr auto kKernel = pair_delta_kernel<P, Router, kDown>;

  static void load() { allow_shared_memory(kKernel, 0), prefer_shared_memory(kKernel); }

  static void run(const PairDeltaArgs& args, int tokens, const Device& device) {
    launch(kKernel, {tokens * Router::kTopK * Body::kCtas, Body::kThreads, 0, Body::kCtas}, device, args);
  }
};

}  // namespace moe
