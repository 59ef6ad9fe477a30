// A tile kernel on chips without wgmma and TMA: its width and its shared memory.
#pragma once

#include "tile/stage.cuh"

namespace moe {

// That fit each of so many CTAs on an SM, beside its queue of tiles.
template <class Shape>
constexpr int stages_within(int ctas) {
  constexpr int kBytes =
      2 * Shape::kSubtileBytes + Shape::kPanels * Shape::kPanelBytes + sizeof(StageScales<Shape>);
  return (shared_bytes_each(ctas) - 2 * sizeof(Tile)) / (kBytes + sizeof(Tile));
}

// The widest tile of at most kMost tokens that leaves room for two stages, and registers to widen tokens.
template <class P, Role kRole, int kMost, class Router>
constexpr auto widest_shape() {
  using Shape = TileShape<P, kRole, kMost, 1, Router>;
  if constexpr (stages_within<Shape>(1) >= 2 && (kMost < 128 || !Shape::kWiden))
    return Shape{};
  else
    return widest_shape<P, kRole, kMost - 32, Router>();
}

template <class P, Role kRole, int kMostTokens, bool kCombines_, int kSplits_, class Router = NoRouter>
struct TileConfig : decltype(widest_shape<P, kRole, kMostTokens, Router>()) {
  using Shape = decltype(widest_shape<P, kRole, kMostTokens, Router>());
  static constexpr bool kCombines = kCombines_, kNarrow = Shape::kTileN <= 32;
  static_assert(!kCombines && kSplits_ == 1 && Shape::kTileN % 32 == 0);

  static constexpr int kThreads = 32 * Shape::kConsumerWarps;  // all of them copy and multiply
  // Narrow tiles share an SM where each can keep two stages in flight: one decodes while the other waits.
  // Those that widen tokens would then spill.
  static constexpr int kCtasPerSm = kNarrow && !Shape::kWiden && stages_within<Shape>(2) >= 3 ? 2 : 1;
  // For what can be loaded ahead: a tile's scales and biases, and in narrow tiles the experts' ends.
  static constexpr bool kHasSpareRegisters =
      kNarrow ? kCtasPerSm == 1 || P::kExperts <= 128 : !Shape::kQuantized && !Shape::kWiden;
  static constexpr int kStages = stages_within<Shape>(kCtasPerSm);
  static constexpr int kQueue = kStages + 2;  // each stage may be another tile's
  // The epilogue's boxes take the place of the weights in the tile's last stage.
  static constexpr int kPasses = kStages;
  static_assert(sizeof(typename Shape::Boxes) <= 2 * Shape::kSubtileBytes);

  // A tile's tokens are rounded up to kGrain, and each such width has a mainloop of its own. Wide ones whose
  // sums are made in parts would then spill: they have one, which skips the tokens that a tile lacks.
  static constexpr bool kInParts = Shape::kPromote || Shape::kQuantized, kSkips = kInParts && !kNarrow;
  static constexpr int kGrain = kNarrow ? 8 : kSkips ? Shape::kTileN : 16;
  using Sums = float[2][Shape::kTileN / 2];

  struct Shared {
    uint8_t tokens[kStages][Shape::kPanels][Shape::kPanelBytes];
    uint8_t weights[kStages][2][Shape::kSubtileBytes];
    StageScales<Shape> scales[kStages];
    Tile queue[kQueue];

    MOE_DEVICE auto& boxes(int stage) { return reinterpret_cast<typename Shape::Boxes&>(weights[stage]); }
  };

  MOE_DEVICE static void sync_both_consumers() { __syncthreads(); }
};

}  // namespace moe
