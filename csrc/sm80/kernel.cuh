// The grouped GEMM for many tokens, on mma.sync and cp.async: persistent, with the weights as the M operand.
//
// An expert costs what its tokens cost, in steps of 8 or 16. A token's bits depend on neither the tile nor
// the batch. Launches run in turn, so down never waits for an expert.
#pragma once

#include "mainloop.cuh"
#include "tile/epilogue.cuh"

namespace moe {

template <class C>
struct RingEpilogue : Epilogue<C> {
  using Base = Epilogue<C>;

  // Through the tile's last `stage`, which is not filled again before the next barrier.
  MOE_DEVICE void store(const Tile& tile, int stage, typename C::Sums& sums) {
    this->shared.scales[stage].apply_tokens(sums);
    Base::complete(tile, sums);
#pragma unroll
    for (int first = 0; first < C::kTileN; first += C::kBoxTokens) {
      if (first >= tile.rows) break;
      __syncthreads();
      Base::stage_boxes(stage, sums, first);
      if constexpr (C::kQuantizeOutput)
        Base::template quantize_out<1>(stage, tile, first);
      else
        copy_out(stage, tile, first);
    }
  }

  // Each consumer's threads store its boxes, eight lanes to a row.
  MOE_DEVICE void copy_out(int stage, const Tile& tile, int first) const {
    __syncthreads();
    const int chunk = lane_id() % 8, rows = min(tile.rows - first, C::kBoxTokens);
#pragma unroll
    for (int atom = 0; atom < C::kOutputAtoms; ++atom) {
      const int channel = C::first_channel(tile, atom) + Base::consumer() * C::kAtomRows + 8 * chunk;
      if (channel >= C::P::kChannels) continue;
#pragma unroll 1
      for (int token = this->warp % 4 * 4 + lane_id() / 8; token < rows; token += 16)
        *Base::output_at(Base::first_output_row(tile) + first + token, channel) =
            Base::staged(stage, Base::consumer(), atom, token, chunk);
    }
  }
};

// Calls `run` with the eights of tokens, as a constant, of the narrowest mainloop that covers `rows`.
template <class C, int kLeast = 1, int kMost = C::kTileN / C::kGrain, class Run>
MOE_DEVICE void with_eights(int rows, Run run) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost)
    run(cute::Int<kMost * C::kGrain / 8>{});
  else if (rows <= kMiddle * C::kGrain)
    with_eights<C, kLeast, kMiddle>(rows, run);
  else
    with_eights<C, kMiddle + 1, kMost>(rows, run);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    tile_kernel(const __grid_constant__ TileArgs args) {
  extern __shared__ __align__(1024) uint8_t tile_memory[];
  // Through a shuffle, or from sm_90 on the address would be looked up anew at every stage.
  auto& shared = *static_cast<typename C::Shared*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, cute::cast_smem_ptr_to_uint(tile_memory), 0)));
  const int warp = warp_id();
  RingEpilogue<C> epilogue{{{args, shared}, warp}};
  if constexpr (C::kLora) epilogue.adapts = args.deltas && __ldcg(args.any_adapter);

  Loader<C> loader(args, shared, warp);
#pragma unroll 1
  for (int stage = 0; stage < C::kStages - 1; ++stage) {
    loader.prepare();
#pragma unroll
    for (int i = 0; i < Loader<C>::kCopies; ++i) loader.copy(i);
    __syncthreads();
  }

  Cursor<C::kStages> stage;
  for (Cursor<C::kQueue> head;; head.advance()) {
    const Tile& tile = shared.queue[head.index];
    const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
    if (rows == 0) {
      if constexpr (C::kRole == Role::matmul) epilogue.zero_from(tile.first_row);
      return;
    }
    if constexpr (C::kHasSpareRegisters) epilogue.prefetch(tile);
    if constexpr (C::kLora) epilogue.prefetch_deltas(tile);

    typename C::Sums sums = {};
    int last;
#pragma unroll 1
    for (int block = 0; block < C::kBlocks;) {
      const int end = min(block + loader.prepare(), C::kBlocks);
      with_eights<C>(rows, [&](auto eights) {
#pragma unroll 1
        do {
          cute::cp_async_wait<C::kStages - 2>();
          if constexpr (C::kWiden) loader.widen(stage.index, rows);
          __syncthreads();
          Mainloop<C, eights>(shared, last = stage.index, warp).multiply(rows, sums, loader);
          stage.advance();
        } while (++block < end);
      });
    }
    if constexpr (!C::kHasSpareRegisters) epilogue.prefetch(tile);
    epilogue.store(Tile{tile}, last, sums);
  }
}

template <class C>
struct TileGemm {
  static_assert(sizeof(typename C::Shared) <= shared_bytes_each(C::kCtasPerSm));

  static void load() { allow_shared_memory(tile_kernel<C>, sizeof(typename C::Shared)); }

  static void run(const TileArgs& args, const Device& device) {
    launch(tile_kernel<C>, {C::kCtasPerSm * device.sms, C::kThreads, sizeof(typename C::Shared)}, device,
           args);
  }
};

}  // namespace moe
