// The consumers' part of the epilogue. They leave their results to the storers, and go on to the next tile.
#pragma once

#include "config.cuh"
#include "tile/epilogue.cuh"

namespace moe {

template <class C>
struct HandingEpilogue : Epilogue<C> {
  using Base = Epilogue<C>;
  using Base::shared;

  Cursor<C::kPasses> pass;
  uint32_t unannounced;  // by lane: a finished tile's expert and rows, or 0

  template <int kSums>
  MOE_DEVICE void store(const Tile& tile, float (&sums)[2][kSums]) {
    constexpr int kPasses = ceil_div(2 * kSums, C::kBoxTokens);
    Base::complete(tile, sums);
    if constexpr (C::kQuantizeOutput) {
      quantize_from<0, kPasses>(tile, sums);
    } else {
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        hand_over([&] { Base::stage_boxes(pass.index, sums, i * C::kBoxTokens); });
    }
  }

  // One pass, whose boxes `stage` fills.
  template <class Stage>
  MOE_DEVICE void hand_over(Stage stage) {
    shared.drained[pass.index].wait(pass.phase ^ 1);
    stage();
    __syncwarp();
    if (lane_id() == 0) shared.staged[pass.index].arrive();
    pass.advance();
  }

  // Tells down that a tile's 8-bit results can be read. That holds up the consumers as long as a load from
  // DRAM would, so wide tiles put it off until the last two waves, unless decoding needs the register.
  MOE_DEVICE void announce(const Tile& tile) {
    static_assert(C::kTileN < 256);
    if (!Base::args.rows_done) return;
    const int count = __popc(__ballot_sync(kAllLanes, unannounced));
    if (lane_id() == count && tile.rows) unannounced = 256 * tile.expert + tile.rows;
    if (!C::Format::kDecoded && count < 31 && tile.rows > C::kBoxTokens && tile.left > 2 * gridDim.x) return;
    C::sync_both_consumers();
    if (Base::warp == 0 && unannounced)
      add_to_count(Base::args.rows_done + unannounced / 256, unannounced % 256 * kTileConsumers);
    unannounced = 0;
  }

 private:
  template <class>
  friend struct FlippedTile;

  // As many passes at once as there is room for, since each is one long chain of latencies.
  template <int kFirst, int kEnd, int kSums>
  MOE_DEVICE void quantize_from(const Tile& tile, float (&sums)[2][kSums]) const {
    constexpr int kCount = cute::min(kEnd - kFirst, cute::min(C::kPasses, 4 / C::kOutputAtoms));
    C::sync_both_consumers();
#pragma unroll
    for (int i = 0; i < kCount; ++i) Base::stage_boxes(i, sums, (kFirst + i) * C::kBoxTokens);
    Base::template quantize_out<kCount>(0, tile, kFirst * C::kBoxTokens);
    if constexpr (kFirst + kCount < kEnd) quantize_from<kFirst + kCount, kEnd>(tile, sums);
  }
};

}  // namespace moe
