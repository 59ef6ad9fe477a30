// The router's GEMM for many tokens. Its few weight rows make few tiles, so the CTAs of a cluster share a
// tile's K, and add their parts in a fixed order.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "args.hpp"
#include "common/tensor_map.cuh"
#include "moe/logits.cuh"
#include "wgmma.cuh"

namespace moe {

struct LogitsTileArgs : LogitsArgs {
  CUtensorMap weight_map, token_map;
};

// Two warpgroups have 64 weight rows each, and a last warp loads. A stage is 64 columns.
template <class Element, class Weight, int kExperts, int kK, int kTokens>
struct LogitsTile {
  using Mma = Wgmma<Element, kTokens>;
  static constexpr int kRows = kLogitsRows, kConsumers = 256, kThreads = kConsumers + 32;
  static constexpr int kAllRows = kExperts, kRowTiles = ceil_div(kExperts, kRows), kSteps = ceil_div(kK, 64);
  static constexpr int kPanels = sizeof(Weight) / 2;  // of 128 bytes

  struct Stage {
    uint8_t weights[kPanels][kRows][128], tokens[kTokens][128];
  };
  // Clusters seldom fill a GPU at one CTA to an SM, so two fit if their registers do.
  static constexpr int kCtasPerSm = kPanels == 1 && kTokens < 128 ? 2 : 1;
  static constexpr int kStages = (224 << 10) / kCtasPerSm / sizeof(Stage);

  struct Shared {
    union {
      Stage stages[kStages];
      float sums[kTokens][kRows + 4];  // padded for the banks
    };
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];
  };

  const LogitsTileArgs& args;
  Shared& shared;
  const int splits = args.splits, split = cute::block_rank_in_cluster(), tile = blockIdx.x / splits;
  const int first_row = tile % kRowTiles * kRows, first_token = tile / kRowTiles * kTokens;
  const int first_step = split * kSteps / splits, steps = (split + 1) * kSteps / splits - first_step;

  // The predecessor may yet write the weights, so they come no further than L2.
  MOE_DEVICE void prefetch() const {
    cute::prefetch_tma_descriptor(&args.token_map), cute::prefetch_tma_descriptor(&args.weight_map);
    for (int i = 0; first_token == 0 && i < kPanels * min(steps, 2 * kStages); ++i)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&args.weight_map, (first_step * kPanels + i) * 16, first_row);
  }

  MOE_DEVICE void produce() const {
    Cursor<kStages> at;
    for (int step = first_step; step < first_step + steps; ++step, at.advance()) {
      Stage& stage = shared.stages[at.index];
      auto* full = reinterpret_cast<uint64_t*>(&shared.full[at.index]);
      shared.empty[at.index].wait(at.phase ^ 1);
      shared.full[at.index].arrive_and_expect_tx(sizeof(Stage));
      cute::SM90_TMA_LOAD_2D::copy(&args.token_map, full, kEvictNormal, stage.tokens, 16 * step, first_token);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        cute::SM90_TMA_LOAD_2D::copy(&args.weight_map, full, kEvictNormal, stage.weights[panel],
                                     16 * (step * kPanels + panel), first_row);
    }
  }

  MOE_DEVICE void consume(int warp) const {
    float sums[kTokens / 2] = {};
    Cursor<kStages> at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.full[at.index].wait(at.phase);
      multiply(shared.stages[at.index], warp, sums);
      if (lane_id() == 0) shared.empty[at.index].arrive();
    }
    cutlass::arch::NamedBarrier::sync(kConsumers, 0);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      shared.sums[i / 4 * 8 + lane_id() % 4 * 2 + i % 2][16 * warp + i / 2 % 2 * 8 + lane_id() / 4] = sums[i];
  }

  // Each CTA adds up a run of the tokens, and a thread has one expert.
  template <int kSplits = 1>
  MOE_DEVICE void store(float bias) const {
    if constexpr (kSplits < 8)
      if (splits > kSplits) return store<2 * kSplits>(bias);
    constexpr int kOwn = kTokens / kSplits, kAtOnce = kConsumers / kRows,
                  kBatch = cute::min(kOwn / kAtOnce, 16 / kSplits);
    const int row = threadIdx.x % kRows;
#pragma unroll 1
    for (int first = split * kOwn + threadIdx.x / kRows; first < (split + 1) * kOwn;
         first += kBatch * kAtOnce) {
      float totals[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kSplits; ++i) {
        float* part = &shared.sums[first + i % kBatch * kAtOnce][row];
        totals[i % kBatch] +=
            kSplits == 1 ? *part : *static_cast<float*>(__cluster_map_shared_rank(part, i / kBatch));
      }
      with_type(args.out, args.out_dtype, [&](auto* typed) {
        typed += int64_t{first_token + first} * kExperts + first_row + row;
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          if (first_token + first + i * kAtOnce < args.tokens)
            typed[i * kAtOnce * kExperts] = totals[i] + bias;
      });
    }
  }

  // The tensor cores' sums truncate, so they end with the stage.
  template <class WeightsOf>
  MOE_DEVICE static void add_product(const Stage& stage, WeightsOf weights_of, float scale, float* sums) {
    float partial[kTokens / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      Mma::multiply(weights_of(step), Descriptor::of(stage.tokens) + 32 * step, partial, step > 0);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    Mma::pin(partial);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = fmaf(partial[i], scale, sums[i]);
    Mma::pin(sums);
  }

  MOE_DEVICE static void multiply(const Stage& stage, int warp, float* sums) {
    if constexpr (kPanels == 1) {
      const Descriptor first = Descriptor::of(stage.weights) + warp / 4 * 64 * 128;
      add_product(stage, [&](int step) { return first + 32 * step; }, 1.0f, sums);
    } else {
      // Three `Element`s hold a float exactly, each what the one before left. The gain keeps that in fp16's
      // range.
      constexpr float kGain = 2048.0f;
      float2 rest[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = 16 * warp + i % 2 * 8 + lane_id() / 4, byte = i / 2 % 4 * 32 + lane_id() % 4 * 8;
        rest[i] = *reinterpret_cast<const float2*>(&stage.weights[i / 8][row][byte ^ row % 8 * 16]);
      }
      float scale = 1.0f;
#pragma unroll
      for (int term = 0; term < 3; ++term, scale /= kGain) {
        uint32_t pairs[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 taken = unpack<Element>(pairs[i] = pack<Element>(rest[i].x, rest[i].y));
          rest[i] = {(rest[i].x - taken.x) * kGain, (rest[i].y - taken.y) * kGain};
          asm volatile("" : "+r"(pairs[i]));  // ahead of the arrive
        }
        const auto fragment = [&](int step) {
          return uint4{pairs[4 * step], pairs[4 * step + 1], pairs[4 * step + 2], pairs[4 * step + 3]};
        };
        add_product(stage, fragment, scale, sums);
      }
    }
  }
};

template <class Tile>
__global__ __launch_bounds__(Tile::kThreads, Tile::kCtasPerSm) void logits_tile_kernel(
    const __grid_constant__ LogitsTileArgs args) {
  extern __shared__ __align__(1024) uint8_t logits_memory[];
  const Tile tile{args, *reinterpret_cast<typename Tile::Shared*>(logits_memory)};
  const int warp = warp_id(), expert = tile.first_row + threadIdx.x % Tile::kRows;
  const bool produces = threadIdx.x == Tile::kConsumers, consumes = 32 * warp < Tile::kConsumers;
  release_successor();
  if (produces) {
    for (auto& barrier : tile.shared.full) barrier.init(1);
    for (auto& barrier : tile.shared.empty) barrier.init(Tile::kConsumers / 32);
    cutlass::arch::fence_view_async_shared();
    tile.prefetch();
  }
  __syncthreads();
  wait_for_predecessor();

  const bool stores = consumes && expert < Tile::kAllRows;
  const float bias = stores ? load_bias(args, expert) : 0.0f;
  if (consumes)
    tile.consume(warp);
  else if (produces)
    tile.produce();
  __syncwarp();
  cute::cluster_sync();
  if (stores) tile.store(bias);
  __syncwarp();
  if (tile.splits > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();  // the others have read its sums
}

template <class Element, class Weight, int kExperts, int kK, int kTokens>
struct LogitsGemm {
  using Tile = LogitsTile<Element, Weight, kExperts, kK, kTokens>;

  static void load() { allow_shared_memory(logits_tile_kernel<Tile>, sizeof(typename Tile::Shared)); }

  static void run(const LogitsArgs& args) {
    constexpr size_t kRowBytes = kK * sizeof(Weight);
    const uint32_t tokens = args.tokens, splits = args.splits;
    const LogitsTileArgs all{
        args, tensor_map<2>(args.weight, {kRowBytes, kExperts}, {kRowBytes}, {128, Tile::kRows}),
        tensor_map<2>(args.x, {2 * kK, tokens}, {2 * kK}, {128, kTokens})};
    const int64_t ctas = int64_t{Tile::kRowTiles} * ceil_div(tokens, kTokens) * splits;
    launch(logits_tile_kernel<Tile>, {ctas, Tile::kThreads, sizeof(typename Tile::Shared), splits}, args,
           all);
  }
};

}  // namespace moe
