// What the tile kernels of every chip have in common: their arguments, and how a tile is cut up and scaled.
#pragma once

#include <cuda.h>

#include "args.hpp"
#include "common/projection.cuh"
#include "moe/combine.cuh"
#include "moe/lora.cuh"
#include "moe/scheduler.cuh"

namespace moe {

// What a tile kernel is used for.
enum class Role {
  up,      // gathers its tokens, unless they are batched; may quantise its output
  down,    // starts on an expert as soon as up has finished it; may combine
  matmul,  // stands alone; zeroes the rows after the last group
};

constexpr int kTileConsumers = 2;  // warpgroups that multiply

struct TileArgs {
#if MOE_ARCH == 900
  CUtensorMap weight_map, token_map, output_map;
#endif
  Weights weights;
  bool weights_read_once;  // they are then the first to leave L2
  bool short_fetches;      // or else a load brings the next stage's part of its lines into L2 too
  int stages_in_flight;    // 0: as many as there are
  const int* ends;         // [experts]: where each expert's rows end
  int rows;                // at least the last end
  const uint8_t* tokens;
  uint8_t* output;

  // Up and down.
  int capacity;      // if batched, the rows from one expert to the next: in up's tokens, and in down's output
  int* tiles_taken;  // deals tiles on demand; null deals them in turn
  int* rows_done;    // [experts], from up to down; null makes down wait for all of up
  int done_per_row;  // what a finished row has added to it
  // With 8-bit tokens, from up to down: the amax of each 128 channels of h, which the largest code stands
  // for. [channels / 128, amax_stride], at `first_amax`.
  bf16* amax;
  int amax_stride;

  // Up.
  Guess guess;
  const int* token_of_row;
  TokenScales token_scales;
  const float* row_weights;  // the router's, if they multiply the input
  const float* static_output_scale;

  // A down that combines.
  int sweep_width;   // in weight tiles
  int* sweeps_done;  // like rows_done, from its storers to its combiners
  CombineArgs combine;

  // With adapters. `deltas` is null if they leave this projection alone.
  const uint8_t* deltas;
  const int *adapter_of_row, *any_adapter;
};

struct NoRouter {
  static constexpr bool kWeightInput = false, kBatched = false, kShared = false;
  static constexpr int kFp8Group = 0, kLoraRank = 0;
};

// A tile has at most kTileN tokens. Only down may cut K into kSplits with tiles of their own, which the
// combine adds.
template <class P_, Role kRole_, int kTileN_, int kSplits_, class Router_>
struct TileShape {
  using P = P_;
  using Router = Router_;
  using Format = typename P::Format;
  using Operand = typename Format::Operand;
  static constexpr int kTileN = kTileN_, kSplits = kSplits_;
  static constexpr Role kRole = kRole_;
  static constexpr bool kLora = Router::kLoraRank > 0;

  // A tile is two subtiles of 128 weight rows (gate and up, if gated). Each consumer has a 64-row atom of
  // both, and each of its warps 16 of those rows. Sum 4j + 2h + b of lane 4g + t is its row 8h + g, and token
  // 8j + 2t + b.
  static constexpr int kConsumerWarps = 4 * kTileConsumers, kSubtileRows = kTileRows / 2, kAtomRows = 64;
  static constexpr int kBoxTokens = cute::min(kTileN, 32);  // that a pass of the epilogue takes
  static constexpr int kOutputAtoms = P::kGated ? 1 : 2;
  static constexpr int kTileChannels = kOutputAtoms * kSubtileRows;
  static constexpr int kWeightTiles = ceil_div(P::kChannels, kTileChannels);
  static constexpr int kBlocks = ceil_div(P::kK, Format::kChunkK) / kSplits;  // stages that a tile takes

  static constexpr bool kQuantized = sizeof(Operand) == 1;
  static constexpr bool kUp = kRole == Role::up, kQuantizeOutput = kUp && kQuantized;
  static constexpr bool kBatchedInput = kUp && Router::kBatched, kBatchedOutput = !kUp && Router::kBatched;
  // Beside weights that take none, fp8 tokens are widened on their way into the stage. Their scales are not.
  static constexpr bool kFp8Tokens = kUp && Router::kFp8Group > 0, kWiden = kFp8Tokens && !kQuantized;
  // Scales of tokens that change along K come with every stage, and the others with a tile's last.
  static constexpr bool kStageAmax = kRole == Role::down && kQuantized;
  static constexpr bool kGroupScales = kFp8Tokens && Router::kFp8Group < P::kK;
  static constexpr bool kTokenScales = (kQuantizeOutput || kFp8Tokens) && !kGroupScales;
  static constexpr bool kRowWeights = kUp && Router::kWeightInput;
  // The tensor cores sum only kPromoteK columns before fp32 takes over: where scales change along K, and
  // in fp8, whose truncating sums lose over 6% of a layer's result at K = 4096 if nothing cancels. One
  // unscaled block must not be promoted: that is a plain copy, which ptxas 13.0 moves past the next wgmma.
  // Sums of int8 are exact until they overflow.
  static constexpr int kBlocksInOneSum = std::is_same_v<Operand, e4m3> ? 1 : kQuantized ? 1024 : kBlocks;
  static constexpr bool kPromote =
      P::kBlockScales || Format::kScalesSums || kStageAmax || kGroupScales || kBlocks > kBlocksInOneSum;
  static constexpr int kPromoteK =
      P::kBlockScales && P::kBlockK < Format::kChunkK ? P::kBlockK : Format::kChunkK;
  static constexpr int kPromotions = Format::kChunkK / kPromoteK;
  // The weight rows under one of a stage's scales: a warp's 16, if the blocks allow.
  static constexpr int kScaleRows = P::kBlockRows % (P::kInterleaved ? 32 : 16) ? 1 : 16;

  // In a stage, rows of 128 bytes have their 16-byte chunks swizzled by the row number. A panel is such a row
  // of each token.
  static constexpr int kSubtileBytes = kSubtileRows / 8 * P::kEightRowBytes;
  static constexpr int kPanels = Format::kChunkK * sizeof(Operand) / 128;
  static constexpr int kPanelBytes = kTileN * 128, kBoxBytes = kBoxTokens * 128;
  // In global memory.
  static constexpr int kTokenRowBytes = P::kK * (kWiden ? 1 : sizeof(Operand));

  using Boxes = uint8_t[kTileConsumers][kOutputAtoms][kBoxBytes];  // the results of one pass

  static_assert(kTileN % kBoxTokens == 0 && (!kGroupScales || Router::kFp8Group % Format::kChunkK == 0));
  static_assert(kSplits == 1 || (kRole == Role::down && P::kK % (kSplits * Format::kChunkK) == 0));

  MOE_DEVICE static int half_of(int subtile) { return P::kGated ? subtile : 0; }
  MOE_DEVICE static int first_channel(const Tile& tile, int subtile) {
    return tile.weight_tile / kSplits * kTileChannels + (P::kGated ? 0 : subtile * kSubtileRows);
  }
  MOE_DEVICE static int split_of(const Tile& tile) { return tile.weight_tile % kSplits; }
};

MOE_DEVICE int batched_row(const TileArgs& args, const Tile& tile) {
  return tile.expert * args.capacity + tile.row_in_expert;
}

}  // namespace moe
