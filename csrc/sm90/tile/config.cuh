// A tile kernel on Hopper: its warpgroups, registers and shared memory.
#pragma once

#include <cutlass/arch/barrier.h>

#include "sm90/args.hpp"
#include "tile/stage.cuh"

namespace moe {

// Only down may combine (combiner.cuh).
template <class P, Role kRole, int kTileN, bool kCombines_, int kSplits, class Router = NoRouter>
struct TileConfig : TileShape<P, kRole, kTileN, kSplits, Router> {
  using Shape = TileShape<P, kRole, kTileN, kSplits, Router>;
  using Shape::kSubtileRows, Shape::kSubtileBytes, Shape::kPanels, Shape::kPanelBytes;
  using Shape::kUp, Shape::kWiden, Shape::kGroupScales, Shape::kStageAmax, Shape::kPromote;
  using typename Shape::Format;
  static constexpr bool kCombines = kCombines_;
  // For its predecessor, at once. A shared expert's own up runs beside the routed experts', which has done
  // so.
  static constexpr bool kWaits = kRole == Role::matmul || (kUp && !(Router::kShared && Router::kBatched));
  static constexpr bool kGather = kUp && (!Router::kBatched || kWiden);

  // One producer warpgroup and two consumers.
  static constexpr int kThreads = 128 * (1 + kTileConsumers + kCombines);
  static constexpr int kBothConsumersBarrier = 1, kCombinerBarrier = 2;
  // The narrowest tiles share an SM, so that one's epilogue hides behind the other's decoding.
  static constexpr int kCtasPerSm = kTileN <= 32 ? 2 : 1;

  // A tile with more tokens than the widest loop is flipped: see flipped.cuh. A subtile's weights must then
  // share their block scale, and a long K must make up for reading other terms column by column.
  // An up whose tokens have one scale gains only if it is short.
  static constexpr bool kWholeBlocks = P::kBlockRows % kSubtileRows == 0 &&
                                       P::kBlockK % Format::kChunkK == 0 &&
                                       (!P::kGated || (P::kChannels % kSubtileRows == 0 && !P::kInterleaved));
  static constexpr bool kColumnTerms = P::kScales == Scales::channel ||
                                       (P::kScales == Scales::halves && kUp) ||
                                       !std::is_void_v<typename P::Bias>;
  static constexpr bool kShortUp = kUp && P::kBlockScales && !kColumnTerms && P::kK <= 4096;
  static constexpr bool kFlips = (kGroupScales || kStageAmax || kShortUp) &&
                                 std::is_same_v<typename Shape::Operand, e4m3> && !Format::kDecoded &&
                                 kTileN == 128 && (!P::kBlockScales || kWholeBlocks) &&
                                 (!kColumnTerms || P::kK >= 2048);
  static constexpr int kWidestLoop = !kFlips ? kTileN : kGroupScales ? 80 : 96;
  // A flipped tile costs the same however full it is, so only experts that then need none are cut evenly.
  static constexpr int kEvenRows = kFlips ? 2 * kWidestLoop : INT_MAX;

  MOE_DEVICE static bool is_flipped(int rows) { return kFlips && rows > kWidestLoop; }

  // The gather keeps its rows' offsets in registers, and the widest tiles need all that are left.
  static constexpr int kProducerRegisters = kWiden ? 88 : kGather && !kPromote ? 56 : 40;
  static constexpr int kCombinedRows = kCombinedPairs + 2 * Router::kShared;  // as many tokens of top 8
  static constexpr int kCombinerRegisters = 4 * kCombinedRows + 40;
  static constexpr int kWarpgroups = kThreads / 128,
                       kLaunchRegisters = 512 / (kCtasPerSm * kWarpgroups) / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kWarpgroups * kLaunchRegisters - kCombines * kCombinerRegisters - kProducerRegisters) / 16 * 8;

  // The producer warpgroup's first warp loads weights. The next load tokens, and the last store results,
  // unless consumers round those to 8 bits.
  static constexpr int kStorers = Shape::kQuantizeOutput ? 0 : kGather ? 1 : kTileConsumers;
  static constexpr int kTokenWarps = kGather ? 3 - kStorers : 1, kTokenThreads = 32 * kTokenWarps;

  // Stages take what the epilogue's passes leave, and more passes take the rest. A short loop gains more from
  // room for a whole tile's results than from another stage.
  static constexpr int kLeastPasses = kRole == Role::down && kTileN == 128 && Shape::kBlocks <= 6 ? 4 : 2;
  static constexpr int kBudget = shared_bytes_each(kCtasPerSm) - 128;
  static constexpr int kStageBytes =
      2 * kSubtileBytes + kPanels * kPanelBytes + sizeof(StageScales<Shape>) + sizeof(Tile) + 3 * 8;
  static constexpr int kPassBytes = sizeof(typename Shape::Boxes) + sizeof(Tile) + 3 * 8;
  static constexpr int kStages = (kBudget - kLeastPasses * kPassBytes) / kStageBytes;
  static constexpr int kPasses = (kBudget - kStages * kStageBytes) / kPassBytes;
  // The producer is never more tiles ahead of the storers than this, so the queue needs no barrier for its
  // reuse.
  static constexpr int kQueue = kStages + kPasses + 2;

  static_assert(kStages >= 2 && (kCtasPerSm == 1 || kRole == Role::down) && !(kCombines && kSplits > 1));

  struct Shared {
    uint8_t tokens[kStages][kPanels][kPanelBytes];
    typename Shape::Boxes staging[kPasses];
    uint8_t weights[kStages][2][kSubtileBytes];
    StageScales<Shape> scales[kStages];
    Tile queue[kQueue];
    cutlass::arch::ClusterTransactionBarrier full[kStages];  // producers to consumers
    cutlass::arch::ClusterBarrier empty[kStages];            // consumers to producers
    cutlass::arch::ClusterBarrier staged[kPasses];           // consumers to storers
    cutlass::arch::ClusterBarrier drained[kPasses];          // storers to consumers
    cutlass::arch::ClusterBarrier queued[kQueue];            // the scheduler's warp to all others

    MOE_DEVICE typename Shape::Boxes& boxes(int pass) { return staging[pass]; }
  };

  MOE_DEVICE static void sync_both_consumers() {
    cutlass::arch::NamedBarrier::sync(256, kBothConsumersBarrier);
  }
};

template <class Config>
struct TileReader {
  Cursor<Config::kQueue> head;

  MOE_DEVICE Tile next(typename Config::Shared& shared) {
    shared.queued[head.index].wait(head.phase);
    const Tile tile = shared.queue[head.index];
    head.advance();
    return tile;
  }
};

}  // namespace moe
