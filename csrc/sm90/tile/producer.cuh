// The producer warpgroup. Its first warp picks tiles and loads their weights; the next load tokens.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "config.cuh"
#include "moe/quantize.cuh"

namespace moe {

template <class C>
struct Producer {
  using P = typename C::P;
  using Format = typename C::Format;

  static constexpr bool kScaledTokens = C::kTokenScales || C::kGroupScales;
  static constexpr bool kAsyncTokenCopies = C::kGather || C::kStageAmax || kScaledTokens;
  static constexpr int kArrivals =
      1 + (P::kBlockScales ? 32 : 0) + !C::kGather + (kAsyncTokenCopies + C::kWiden) * C::kTokenThreads;

  const TileArgs& args;
  typename C::Shared& shared;
  Cursor<C::kStages> stage;

  MOE_DEVICE void load_weights() {
    // Combiners wait for other CTAs' tiles, so none may be kept for a CTA that has yet to start.
    int number = blockIdx.x;
    if (C::kCombines && lane_id() == 0) number = atomicAdd(args.tiles_taken, 1);
    constexpr int kWeightTiles = C::kWeightTiles * C::kSplits;
    Scheduler<P::kExperts, kWeightTiles, C::kTileN, C::kEvenRows> scheduler(
        args.ends, args.rows, C::kCombines ? args.sweep_width : kWeightTiles);
    if constexpr (C::kWaits) number = spread_over_ctas(scheduler.tiles());
    Cursor<C::kQueue> head;
    for (;; head.advance()) {
      const Tile tile = scheduler.find(__shfl_sync(kAllLanes, number, 0));
      if (lane_id() == 0) {
        shared.queue[head.index] = tile;
        shared.queued[head.index].arrive();
      }
      if (tile.expert < 0) return;

      // Combiners need L2 for y, even if some weights are then read twice.
      const uint64_t policy = args.weights_read_once || C::kCombines ? kEvictFirst : kEvictNormal;
#pragma unroll 1
      for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
        // Late, so that the CTA nearest its end gets the next tile, but early enough to hide the round trip.
        if (block == max(C::kBlocks - 2, 0) && args.tiles_taken && lane_id() == 0)
          number = atomicAdd(args.tiles_taken, 1);
        wait_until_empty();
        limit_stages_in_flight();
        if (cute::elect_one_sync()) {
          shared.full[stage.index].arrive_and_expect_tx(2 * C::kSubtileBytes);
          for_each_box(tile, first_block(tile) + block, [&](int offset, auto... place) {
            cute::SM90_TMA_LOAD_4D::copy(&args.weight_map, full_barrier(), policy,
                                         shared.weights[stage.index][0] + offset, place...);
          });
        }
        if constexpr (P::kBlockScales)
          scales().copy_weights(args, tile, first_block(tile) + block), arrive_when_copied();
      }
      if constexpr (!C::kCombines) number += gridDim.x;
    }
  }

  // Up's tokens: warps take turns at groups of eight rows, with eight lanes to the 128 bytes of a row.
  MOE_DEVICE void gather_tokens(int warp) {
    constexpr int kScales = ceil_div(C::kTileN, C::kTokenThreads);
    const int thread = 32 * warp + lane_id();
    const int row = 8 * warp + lane_id() / 8, chunk = lane_id() % 8;  // of the first turn, and 4 rows on
    const uint32_t place = cute::cast_smem_ptr_to_uint(shared.tokens) + 128 * row + 16 * (chunk ^ row % 8);
    TileReader<C> reader;
    for (Tile tile; (tile = reader.next(shared)).expert >= 0;) {
      const int turns = ceil_div(tile.rows - 8 * warp, kTurnRows);
      // Surplus rows repeat the last. Given `first + more`, the compiler would keep each in a register.
      const auto token_of = [&](int first, int more) -> uint32_t {
        const int row = first + min(more, tile.rows - 1 - first);
        return C::kBatchedInput ? row : __ldcg(args.token_of_row + tile.first_row + row);
      };
      const uint8_t* tokens =
          args.tokens + (C::kBatchedInput ? int64_t{batched_row(args, tile)} * C::kTokenRowBytes : 0);
      uint32_t offsets[kTurns][2], scaled_tokens[kScales];
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i)
        offsets[i / 2][i % 2] = token_of(row, i / 2 * kTurnRows + i % 2 * 4) * C::kTokenRowBytes;
#pragma unroll
      for (int i = 0; i < kScales * kScaledTokens; ++i)
        scaled_tokens[i] = token_of(thread, i * C::kTokenThreads);
#pragma unroll 1
      for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
        fill_stage(tokens, offsets, turns, block * C::kPanels * 8 + chunk, place);
        if (C::kGroupScales || block == C::kBlocks - 1) {
          auto& staged = scales();
#pragma unroll
          for (int i = 0; i < kScales; ++i) {
            const int row = thread + i * C::kTokenThreads;
            if (row >= tile.rows) break;
            if constexpr (kScaledTokens) scales().copy_token(args, tile, row, scaled_tokens[i], block);
            if constexpr (C::kRowWeights) staged.copy_row_weight(args, tile, row);
          }
        }
        arrive_when_copied();
      }
    }
  }

  // Tokens that already lie in expert order. A box's surplus rows only spoil unused columns.
  MOE_DEVICE void stream_tokens() {
    if (C::kRole == Role::down && !args.rows_done) wait_for_predecessor();
    if constexpr (!C::kWaits && kScaledTokens) load_acquire(args.ends);  // the plan's scales come through L1
    TileReader<C> reader;
    int ready_expert = -1;
    for (Tile tile; (tile = reader.next(shared)).expert >= 0;) {
      if (C::kRole == Role::down && args.rows_done && tile.expert != ready_expert) wait_for_expert(tile);
      ready_expert = tile.expert;
      const int boxes = ceil_div(tile.rows, C::kBoxTokens);
      const int first_row = C::kBatchedInput ? batched_row(args, tile) : tile.first_row;
#pragma unroll 1
      for (int block = first_block(tile); block < first_block(tile) + C::kBlocks; ++block, stage.advance()) {
        wait_until_empty();
        if (cute::elect_one_sync()) {
          shared.full[stage.index].arrive_and_expect_tx(boxes * C::kPanels * C::kBoxBytes);
#pragma unroll 1
          for (int box = 0; box < boxes; ++box) {
#pragma unroll
            for (int panel = 0; panel < C::kPanels; ++panel)
              cute::SM90_TMA_LOAD_2D::copy(&args.token_map, full_barrier(), kEvictNormal,
                                           &shared.tokens[stage.index][panel][box * C::kBoxBytes],
                                           (block * C::kPanels + panel) * 16,
                                           first_row + box * C::kBoxTokens);
          }
        }
        if constexpr (C::kStageAmax) scales().copy_amax(args, tile, block), arrive_when_copied();
        if constexpr (kScaledTokens) {
          const int rows = C::kGroupScales || block == C::kBlocks - 1 ? tile.rows : 0;
#pragma unroll 1
          for (int row = lane_id(); row < rows; row += 32) scales().copy_token(args, tile, row, row, block);
          arrive_when_copied();
        }
      }
    }
    if constexpr (!C::kWaits) outlast_predecessor();
  }

 private:
  static constexpr int kTurnRows = 8 * C::kTokenWarps, kTurns = ceil_div(C::kTileN, kTurnRows);

  // This CTA's first tile. Neighbours often share a GPC, which can take little more than an even share of
  // DRAM's bytes, so those without a tile must not lie together.
  MOE_DEVICE static int spread_over_ctas(int tiles) {
    if (tiles >= gridDim.x) return blockIdx.x;
    const int mine = quick_div(blockIdx.x * tiles, gridDim.x);
    return quick_div((blockIdx.x + 1) * tiles, gridDim.x) > mine ? mine : tiles;
  }

  MOE_DEVICE static int first_block(const Tile& tile) { return C::split_of(tile) * C::kBlocks; }
  MOE_DEVICE auto& scales() { return shared.scales[stage.index]; }
  MOE_DEVICE uint64_t* full_barrier() { return reinterpret_cast<uint64_t*>(&shared.full[stage.index]); }
  MOE_DEVICE void wait_until_empty() { shared.empty[stage.index].wait(stage.phase ^ 1); }
  MOE_DEVICE void arrive_when_copied() { cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier()); }

  // Once DRAM is saturated, more requests only lengthen the queues in which every other load waits too.
  MOE_DEVICE void limit_stages_in_flight() {
    if (args.stages_in_flight <= 0 || args.stages_in_flight >= C::kStages) return;
    const int oldest = stage.index - args.stages_in_flight;
    shared.full[oldest < 0 ? oldest + C::kStages : oldest].wait(stage.phase ^ (oldest < 0));
  }

  // This thread's part of a gather: its rows' chunk `first` and the same of each further panel, where a chunk
  // is 16 bytes in the stage.
  MOE_DEVICE void fill_stage(const uint8_t* tokens, const uint32_t (&offsets)[kTurns][2], int turns,
                             int first, uint32_t place) {
    place += stage.index * sizeof(shared.tokens[0]);
    const auto for_each_chunk = [&](auto visit) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn >= turns) break;
#pragma unroll
        for (int i = 0; i < 2 * C::kPanels; ++i) {
          const int lower = i % 2, panel = i / 2, byte = (C::kWiden ? 8 : 16) * (first + 8 * panel);
          visit(turn * 2 * C::kPanels + i,
                (place ^ 64 * lower) + (kTurnRows * turn + 4 * lower) * 128 + panel * C::kPanelBytes,
                tokens + byte, offsets[turn][lower],
                P::kK % Format::kChunkK == 0 || byte < C::kTokenRowBytes);
        }
      }
    };
    if constexpr (!C::kWiden) {
      wait_until_empty();
      for_each_chunk([](int, auto... chunk) { copy_chunk(chunk...); });
    } else {
      uint2 codes[kTurns * 2 * C::kPanels];
      for_each_chunk([&](int i, uint32_t, const uint8_t* base, uint32_t offset, bool inside) {
        codes[i] = inside ? __ldcg(reinterpret_cast<const uint2*>(base + offset)) : uint2{};
      });
      wait_until_empty();
      for_each_chunk([&](int i, uint32_t target, auto...) {
        *static_cast<uint4*>(__cvta_shared_to_generic(target)) = widen_fp8<typename P::Element>(codes[i]);
      });
      cutlass::arch::fence_view_async_shared();
      shared.full[stage.index].arrive();
    }
  }

  // Past K, tokens must be zero like the weights: stale bytes could be NaN. The sum is in the statement,
  // or the compiler would keep every row's 64-bit address in registers.
  MOE_DEVICE static void copy_chunk(uint32_t target, const uint8_t* base, uint32_t offset, bool inside) {
    asm volatile(
        "{ .reg .pred outside; .reg .u64 source;"
        "  setp.eq.u32 outside, %3, 0;"
        "  cvt.u64.u32 source, %2;"
        "  add.u64 source, source, %1;"
        "  cp.async.cg.shared.global [%0], [source], 16, outside; }" ::"r"(target),
        "l"(base), "r"(offset), "r"(int{inside})
        : "memory");
  }

  // Calls `visit(offset in the stage, coordinates in the weights' map...)`, which counts in units of 8 bytes.
  template <class Visit>
  MOE_DEVICE static void for_each_box(const Tile& tile, int block, Visit visit) {
#pragma unroll
    for (int subtile = 0; subtile < 2; ++subtile) {
      const auto box = [&](int offset, int inner, int outer) {
        visit(subtile * C::kSubtileBytes + offset, inner, outer, C::half_of(subtile), tile.expert);
      };
      const int channel = C::first_channel(tile, subtile);
      if constexpr (P::kTransposed) {
        box(0, channel / 4, block * Format::kChunkK);
        box(C::kSubtileBytes / 2, (channel + C::kAtomRows) / 4, block * Format::kChunkK);
      } else {
        box(0, block * (Format::kChunkBytes / 8), channel / Format::kRowsPerLine);
      }
    }
  }

  // Cannot deadlock: down starts only when every CTA of up is running.
  MOE_DEVICE void wait_for_expert(const Tile& tile) {
    wait_for_count(args.rows_done + tile.expert, tile.expert_rows * args.done_per_row);
    asm volatile("fence.proxy.async.global;" ::: "memory");
    __syncwarp();
  }
};

}  // namespace moe
