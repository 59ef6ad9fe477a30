// The layer for a few tokens: two GEMVs that stream weights straight into registers, with no plan.
//
// Every CTA of up routes the tokens for itself; their activations stay in shared memory.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "moe/quantize.cuh"
#include "worker.cuh"

namespace moe {

// Brings rows into shared memory. The first warps route meanwhile, so the last do the work.
template <class C>
struct GemvInput {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr int kRowBytes = 2 * C::P::kK;

  const GemvArgs& args;
  uint8_t* rows;
  uint64_t* arrived;

  // A barrier must follow. Past K, inputs must be zero like the weights.
  MOE_DEVICE void prepare() const {
    if (threadIdx.x == 0) Barrier::init(arrived, 1), cutlass::arch::fence_view_async_shared();
    for (int byte = kRowBytes; byte < C::kInputBytes && threadIdx.x < C::input_rows(args); byte += 16)
      *reinterpret_cast<uint4*>(rows + threadIdx.x * C::kInputStride + byte) = {};
  }

  MOE_DEVICE void start(int first, int count) const {
    if (threadIdx.x == C::kThreads - 1) Barrier::arrive_and_expect_tx(arrived, count * kRowBytes);
    wait_for_predecessor();
#pragma unroll 1
    for (int row = C::kWarps - 1 - warp_id(); row < count; row += C::kWarps) {
      if (cute::elect_one_sync())
        cute::SM90_BULK_COPY_G2S::copy(args.input + (first + row) * kRowBytes, arrived,
                                       rows + row * C::kInputStride, kRowBytes);
    }
  }

  MOE_DEVICE void wait(int phase) const { Barrier::wait(arrived, phase); }

  // In place of those two, for fp8 tokens. A barrier must follow.
  MOE_DEVICE void widen() const {
    constexpr int kChunks = C::P::kK / 8, kRouters = 32 * kGemvTokens, kThreads = C::kThreads - kRouters;
    const TokenScales& scales = args.token_scales;
    wait_for_predecessor();
    if (threadIdx.x < kRouters) return;
    for (int i = threadIdx.x - kRouters; i < args.tokens * C::kTokenScales; i += kThreads) {
      const int token = i / C::kTokenScales, group = i % C::kTokenScales;
      reinterpret_cast<float*>(rows + token * C::kInputStride + C::kInputBytes)[group] =
          __ldcg(scales.data + token * scales.row_stride + group * scales.group_stride);
    }
#pragma unroll 4
    for (int i = threadIdx.x - kRouters; i < args.tokens * kChunks; i += kThreads)
      reinterpret_cast<uint4*>(rows + i / kChunks * C::kInputStride)[i % kChunks] =
          widen_fp8<typename C::P::Element>(__ldcg(reinterpret_cast<const uint2*>(args.input) + i));
  }
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void gemv_kernel(const __grid_constant__ GemvArgs args) {
  using Round = typename C::Round;
  extern __shared__ __align__(16) uint8_t rows[];
  __shared__ Choices choices;
  __shared__ uint64_t rows_arrived;
  const GemvInput<C> input{args, rows, &rows_arrived};
  const int warp = warp_id();

  // Up has published the routing before it releases down, so down loads weights while up ends.
  if constexpr (C::kDown) {
    if (const uint32_t pair = threadIdx.x - 32; pair < args.tokens * C::Router::kTopK)
      choices.slots[pair] = bit_cast<Slot>(__ldcg(reinterpret_cast<const int2*>(args.choices->slots) + pair));
    if (C::kShard && threadIdx.x == C::kThreads - 1) choices.counts = __ldcg(&args.choices->counts);
  }
  input.prepare();
  __syncthreads();

  const bool publishes = !C::kDown && blockIdx.x == gridDim.x - 1;  // the CTA with the least work
  if constexpr (!C::kDown) {
    if constexpr (C::kTokenScales > 0)
      input.widen();
    else
      input.start(0, args.tokens);
    if (warp < (C::kShard ? kGemvTokens : args.tokens)) {
      const Slot slot = warp < args.tokens ? C::Router::route(args.routing, warp) : Slot{-1};
      Round::write(choices, warp, slot);
      if (publishes) Round::write(*args.choices, warp, slot);
    }
    __syncthreads();
  }

#pragma unroll 1
  for (int first_token = 0, phase = 0;; phase ^= C::kDown) {
    const Round round(choices, first_token, args.round_pairs);
    GemvWorker<C> worker(args, round, rows);
    const bool busy = worker.start(warp);
    if (busy) worker.fetch();
    if (publishes) __threadfence(), __syncthreads();
    release_successor();
    if constexpr (C::kDown) input.start(round.first_pair, round.pairs);
    if constexpr (C::kTokenScales == 0) input.wait(phase);
    if (busy) worker.run();
    __syncthreads();
    if constexpr (C::kDown) {
      worker.store_combined();
    } else {
      worker.prefetch_for_down();
      worker.store_activated();
    }
    if (!C::kShard || (first_token = round.end_token) >= args.tokens) return;
    __syncthreads();
  }
}

template <class C>
struct GemvLaunch {
  static void load() { allow_shared_memory(gemv_kernel<C>, 220 * 1024); }

  static void run(const GemvArgs& args, size_t shared_bytes, const Device& device) {
    launch(gemv_kernel<C>, {device.sms, C::kThreads, shared_bytes}, device, args);
  }
};

}  // namespace moe
