// The producer warpgroup. Its first warp picks tiles and loads their weights; the others load tokens.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "config.cuh"

namespace moe {

template <class C>
struct Producer {
  using P = typename C::P;
  using Format = typename C::Format;

  static constexpr bool kAsyncTokenCopies = C::kGather || C::kStageTokenScales;
  static constexpr int kArrivals =
      1 + (P::kBlockScales ? 32 : 0) + !C::kGather + (kAsyncTokenCopies ? C::kTokenThreads : 0);

  const TileArgs& args;
  typename C::Shared& shared;
  Cursor<C::kStages> stage;

  MOE_DEVICE void load_weights() {
    Scheduler<P::kExperts, C::kWeightTiles, C::kCap> scheduler(args.ends, args.rows);
    Cursor<C::kPosts> post;
    for (int number = blockIdx.x;; post.advance()) {
      const Tile tile = scheduler.find(number);
      if (lane_id() == 0) {
        shared.posts[post.index] = tile;
        shared.posted[post.index].arrive();
      }
      if (tile.expert < 0) return;

      const uint64_t policy = args.weights_read_once ? kEvictFirst : kEvictNormal;
#pragma unroll 1
      for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
        // Late, so that the CTA nearest its end gets the next tile, but early enough to hide the round trip.
        if (block == max(C::kBlocks - 2, 0) && args.tiles_taken && lane_id() == 0)
          number = atomicAdd(args.tiles_taken, 1);
        wait_until_empty();
        if (cute::elect_one_sync()) {
          shared.full[stage.index].arrive_and_expect_tx(2 * C::kSlabBytes);
          copy_slab(tile, 0, block, policy), copy_slab(tile, 1, block, policy);
        }
        if constexpr (P::kBlockScales) copy_weight_scales(tile, block);
      }
      number = __shfl_sync(kAllLanes, number, 0) + gridDim.x;
    }
  }

  // Up's tokens: warps take turns at groups of eight rows, with eight lanes to the 128 bytes of a row.
  MOE_DEVICE void gather_tokens(int warp) {
    constexpr int kTurns = ceil_div(C::kCap, 24);
    const int row = 8 * warp + lane_id() / 8, chunk = lane_id() % 8;  // of the first turn, and 4 rows on
    const uint32_t place = cute::cast_smem_ptr_to_uint(shared.tokens) + 128 * row + 16 * (chunk ^ row % 8);
    TileReader<C> reader;
    for (Tile tile; (tile = reader.next(shared)).expert >= 0;) {
      const int turns = (tile.rows - 8 * warp + 23) / 24;
      uint32_t offsets[kTurns][2];  // a group's surplus rows repeat the last
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i) {
        const uint32_t token =
            __ldcg(args.token_of_row + tile.first_row + min(row + i / 2 * 24 + i % 2 * 4, tile.rows - 1));
        offsets[i / 2][i % 2] = token * C::kTokenRowBytes;
      }
#pragma unroll 1
      for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
        const int start = block * C::kPanels * 128 + 16 * chunk;
        const uint32_t target = place + stage.index * sizeof(shared.tokens[0]);
        wait_until_empty();
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (turn >= turns) break;
#pragma unroll
          for (int i = 0; i < 2 * C::kPanels; ++i) {
            const int lower = i % 2, panel = i / 2;
            const bool inside = P::kK % Format::kStageK == 0 || start + 128 * panel < C::kTokenRowBytes;
            copy_chunk((target ^ 64 * lower) + (24 * turn + 4 * lower) * 128 + panel * C::kPanelBytes,
                       args.tokens + start + 128 * panel, offsets[turn][lower], inside);
          }
        }
        if (C::kFinalTokenScales && block == C::kBlocks - 1)
          copy_token_scales(tile, args.token_scales, 32 * warp + lane_id());
        arrive_when_copied();
      }
    }
  }

  // Tokens that already lie in expert order. A box's surplus rows only spoil unused columns.
  MOE_DEVICE void stream_tokens() {
    if (C::kRole == Role::down && !args.rows_done) wait_for_predecessor();
    TileReader<C> reader;
    int ready_expert = -1;
    for (Tile tile; (tile = reader.next(shared)).expert >= 0;) {
      if (C::kRole == Role::down && args.rows_done && tile.expert != ready_expert) wait_for_expert(tile);
      ready_expert = tile.expert;
      const int boxes = ceil_div(tile.rows, kBoxTokens);
#pragma unroll 1
      for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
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
                                           tile.first_row + box * kBoxTokens);
          }
        }
        if constexpr (C::kStageTokenScales) {
          copy_token_scales(tile, args.token_scales + block * args.rows, lane_id());
          arrive_when_copied();
        }
      }
    }
    if constexpr (C::kRole == Role::down) wait_for_predecessor();  // so that down's end implies up's
  }

 private:
  MOE_DEVICE uint64_t* full_barrier() { return reinterpret_cast<uint64_t*>(&shared.full[stage.index]); }
  MOE_DEVICE void wait_until_empty() { shared.empty[stage.index].wait(stage.phase ^ 1); }
  MOE_DEVICE void arrive_when_copied() { cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier()); }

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

  // Tensor maps count in units of 8 bytes.
  MOE_DEVICE void copy_slab(const Tile& tile, int slab, int block, uint64_t policy) {
    const auto copy = [&](int offset, int inner, int outer) {
      uint8_t* target = shared.weights[stage.index][slab] + offset;
      cute::SM90_TMA_LOAD_4D::copy(&args.weight_map, full_barrier(), policy, target, inner, outer,
                                   C::half_of(slab), tile.expert);
    };
    const int channel = C::first_channel(tile, slab);
    if constexpr (P::kTransposed) {
      copy(0, channel / 4, block * Format::kStageK);
      copy(C::kSlabBytes / 2, (channel + C::kAtomRows) / 4, block * Format::kStageK);
    } else {
      copy(0, block * (Format::kStageLineBytes / 8), channel / Format::kRowsPerLine);
    }
  }

  // Past an edge the weights are zero, and take the last real scale.
  MOE_DEVICE void copy_weight_scales(const Tile& tile, int block) {
    const int slab = lane_id() / 8 % 2,
              channel = min(C::first_channel(tile, slab) + lane_id() % 8 * 16, P::kChannels - 1);
    const float* scales = P::block_scales(args.weights, tile.expert, C::half_of(slab), channel);
#pragma unroll
    for (int part = lane_id() / 16; part < C::kPromotions; part += 2) {
      const int column =
          min((block * Format::kStageK + part * C::kPromoteK) / P::kBlockK, P::kScaleColumns - 1);
      cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(scales[column],
                                                   shared.scales[stage.index].weights[part][lane_id() % 16]);
    }
    arrive_when_copied();
  }

  MOE_DEVICE void copy_token_scales(const Tile& tile, const float* scales, int thread) {
#pragma unroll 1
    for (int row = thread; row < tile.rows; row += C::kTokenThreads)
      cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(scales[tile.first_row + row],
                                                   shared.scales[stage.index].tokens[token_scale_place(row)]);
  }

  // Cannot deadlock: down starts only when every CTA of up is running.
  MOE_DEVICE void wait_for_expert(const Tile& tile) {
    for (int done;; __nanosleep(100)) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(done)
                   : "l"(args.rows_done + tile.expert)
                   : "memory");
      if (done == tile.expert_rows * args.done_per_row) break;
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
    __syncwarp();
  }
};

}  // namespace moe
