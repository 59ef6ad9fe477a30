// The grouped GEMM for many tokens: persistent, warp-specialised, with the weights as wgmma's M operand.
//
// Tokens lie along N, which comes in steps of 8, so an expert costs what its tokens cost and is never
// padded to a tile. A token's bits depend on the split of K, but on neither the tile nor the batch.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "combiner.cuh"
#include "common/tensor_map.cuh"
#include "flipped.cuh"
#include "guess.cuh"
#include "producer.cuh"
#include "storer.cuh"

namespace moe {

template <class C>
MOE_DEVICE void consume(const TileArgs& args, typename C::Shared& shared, int warp) {
  TileReader<C> reader;
  Mainloop<C> mainloop{shared, warp};
  HandingEpilogue<C> epilogue{{{args, shared}, warp}};

  if constexpr (C::kLora) epilogue.adapts = args.deltas && load_acquire(args.any_adapter);

  Tile tile;
  while (true) {
    tile = reader.next(shared);
    if (tile.expert < 0) break;
    if constexpr (C::kLora) epilogue.prefetch_deltas(tile);
    if (const int rows = __shfl_sync(kAllLanes, tile.rows, 0); !C::is_flipped(rows)) {
      epilogue.prefetch(tile);
      mainloop.run(rows, [&](auto& sums) { epilogue.store(tile, sums); });
    } else if constexpr (C::kFlips) {
      FlippedTile<C>{mainloop, epilogue, tile}.run();
    }
    if constexpr (C::kQuantizeOutput) epilogue.announce(tile);
  }
  if constexpr (C::kQuantizeOutput) epilogue.announce(tile);  // any that were put off
  if constexpr (C::kRole == Role::matmul) epilogue.zero_from(tile.first_row);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    tile_kernel(const __grid_constant__ TileArgs args) {
  extern __shared__ __align__(1024) uint8_t tile_memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(tile_memory);
  const int warp = warp_id();

  if (threadIdx.x == 0) {
    for (auto& barrier : shared.full) barrier.init(Producer<C>::kArrivals);
    for (auto& barrier : shared.empty) barrier.init(C::kConsumerWarps);
    for (auto& barrier : shared.staged) barrier.init(C::kConsumerWarps);
    for (auto& barrier : shared.drained) barrier.init(cute::max(C::kStorers, 1));
    for (auto& barrier : shared.queued) barrier.init(1);
  }
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&args.weight_map);
    if constexpr (!C::kGather) cute::prefetch_tma_descriptor(&args.token_map);
    if constexpr (!C::kQuantizeOutput) cute::prefetch_tma_descriptor(&args.output_map);
  }
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  if (C::kUp && warp == C::kThreads / 32 - 1 && cute::elect_one_sync()) guess_weights<C>(args, shared);
  __syncwarp();

  // Up releases down only now, so down finds the plan complete and need not wait to load weights.
  // The kernel for up's deltas does likewise for up, which needs those only in its epilogue.
  if (C::kLora && C::kWaits && args.deltas)
    load_acquire(args.any_adapter);
  else if constexpr (C::kWaits)
    wait_for_predecessor();
  release_successor();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    Producer<C> producer{args, shared};
    if (warp == 0) {
      producer.load_weights();
    } else if (warp > C::kTokenWarps) {
      if constexpr (C::kStorers > 0) Storer<C>(args, shared, 3 - warp).run();
    } else if constexpr (C::kGather) {
      producer.gather_tokens(warp - 1);
    } else {
      producer.stream_tokens();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (C::kLora && C::kWaits) outlast_predecessor();
  } else if (!C::kCombines || warp < 4 + C::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    consume<C>(args, shared, warp - 4);
  } else if constexpr (C::kCombines) {
    cutlass::arch::warpgroup_reg_dealloc<C::kCombinerRegisters>();
    combine_sweeps<C>(args, warp % 4);
  }
}

template <class C>
struct TileGemm {
  using P = typename C::P;
  using Format = typename C::Format;

  static void load() { allow_shared_memory(tile_kernel<C>, sizeof(typename C::Shared)); }

  static void run(TileArgs args, const Device& device) {
    args.weight_map = weight_map(args);
    const int batched_rows = (P::kExperts - 1) * args.capacity + args.rows / P::kExperts;
    if constexpr (!C::kGather)
      args.token_map = row_map(args.tokens, C::kTokenRowBytes, C::kBatchedInput ? batched_rows : args.rows);
    if constexpr (!C::kQuantizeOutput)
      args.output_map =
          row_map(args.output, 2 * P::kChannels, C::kBatchedOutput ? batched_rows : C::kSplits * args.rows);
    launch(tile_kernel<C>, {C::kCtasPerSm * device.sms, C::kThreads, sizeof(typename C::Shared)}, device,
           args);
  }

 private:
  static CUtensorMap weight_map(const TileArgs& args) {
    const uint8_t* data = args.weights.data;
    if constexpr (P::kTransposed) {
      return tensor_map<4>(data, {2 * P::kChannels, P::kK, P::kHalves, P::kExperts},
                           {P::kLineStride, 2 * P::kChannels, P::kExpertStride},
                           {128, Format::kChunkK, 1, 1});
    } else {
      const bool is_short = args.short_fetches || C::kCombines;  // whose y would evict the rest
      return lines_map<P>(data, C::kSubtileRows, 1,
                          is_short ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    }
  }

  static CUtensorMap row_map(const uint8_t* rows, uint32_t row_bytes, uint32_t count) {
    return tensor_map<2>(rows, {row_bytes, count}, {row_bytes}, {128, C::kBoxTokens});
  }
};

}  // namespace moe
