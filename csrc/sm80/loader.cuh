// Fills the ring of stages by cp.async, and goes on from one tile into the next without a pause.
#pragma once

#include "config.cuh"
#include "moe/quantize.cuh"

namespace moe {

// All threads fill a stage together, with eight lanes to 128 bytes of a row or a line, 32 of which are a
// turn. The first warp also draws the tiles, and tells the others through the queue.
template <class C>
class Loader {
  using P = typename C::P;
  using Format = typename C::Format;
  static constexpr int kTokenTurns = C::kTileN / 32, kLineTurns = kTileRows / Format::kRowsPerLine / 32;
  static constexpr int kLineCopies = ceil_div(Format::kChunkBytes, 128);
  static constexpr int kWeightCopies = kLineTurns * kLineCopies;

 public:
  static constexpr int kCopies = kWeightCopies + kTokenTurns;  // that a thread makes for a stage

  MOE_DEVICE Loader(const TileArgs& args, typename C::Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), scheduler_(args.ends, args.rows, C::kWeightTiles) {
    if (warp == 0) enqueue(head_, blockIdx.x);
    __syncthreads();
    turn_to(tile());
  }

  // Does all that is not due at every stage, and returns how many stages may be copied before the next call.
  // A barrier must part two calls.
  MOE_DEVICE int prepare() {
    if (block_ == C::kBlocks && rows_ > 0) head_.advance(), turn_to(tile());
    if (rows_ == 0) return C::kBlocks;
    if (block_ + 2 < C::kBlocks) return C::kBlocks - 2 - block_;
    if (warp_ == 0) draw();
    return 1;
  }

  // Into the next stage, which all threads have left. Weights come first: a tile's first tokens have yet to
  // be looked up.
  MOE_DEVICE void copy(int i) {
    if (i == 0 && rows_ > 0) copy_scales();
    i < kWeightCopies ? copy_weights(i / kLineCopies, i % kLineCopies) : copy_tokens(i - kWeightCopies);
    if (i == kCopies - 1) end_stage();
  }

  // fp8 tokens arrive in the first half of their chunks. A thread widens its own, so no barrier need precede.
  MOE_DEVICE void widen(int stage, int rows) const {
    asm volatile("" ::: "memory");  // CuTe's wait does not say that memory changes
#pragma unroll
    for (int turn = 0; turn < kTokenTurns && row(turn) < rows; ++turn)
#pragma unroll
      for (auto& panel : shared_.tokens[stage]) {
        uint8_t* own = panel + swizzled(turn);
        *reinterpret_cast<uint4*>(own) = widen_fp8<typename P::Element>(*reinterpret_cast<uint2*>(own));
      }
  }

 private:
  MOE_DEVICE static uint32_t row(int turn) { return threadIdx.x / 8 + 32 * turn; }
  MOE_DEVICE static uint32_t chunk() { return threadIdx.x % 8; }
  MOE_DEVICE static uint32_t swizzled(int turn) { return 128 * row(turn) + 16 * (chunk() ^ row(0) % 8); }
  MOE_DEVICE const Tile& tile() const { return shared_.queue[head_.index]; }

  MOE_DEVICE void enqueue(Cursor<C::kQueue> place, int number) const {
    const Tile found = scheduler_.find(number);
    if (lane_id() == 0) shared_.queue[place.index] = found;
  }

  // In a tile's last two stages: late, so that the CTA nearest its end gets the next tile, but a stage before
  // the number is needed.
  MOE_DEVICE void draw() {
    // threadIdx.x is 0: at an address that it knows to be uniform, ptxas would wait for the sum at once.
    if (block_ == max(C::kBlocks - 2, 0) && lane_id() == 0)
      drawn_ = args_.tiles_taken ? atomicAdd(args_.tiles_taken + threadIdx.x, 1) : drawn_ + gridDim.x;
    if (block_ == C::kBlocks - 1) {
      Cursor<C::kQueue> next = head_;
      next.advance();
      enqueue(next, gridDim.x + __shfl_sync(kAllLanes, drawn_, 0));
    }
    __syncwarp();
  }

  MOE_DEVICE void end_stage() {
    line_ += P::kTransposed ? Format::kChunkK * P::kLineStride : Format::kChunkBytes;
    cute::cp_async_fence(), stage_.advance(), ++block_;
  }

  MOE_DEVICE void turn_to(const Tile& tile) {
    block_ = 0;
    if ((rows_ = __shfl_sync(kAllLanes, tile.rows, 0)) == 0) return;  // uniform, as the compiler then knows
    if constexpr (P::kTransposed) {
      channel_ = C::first_channel(tile, 0) + 8 * chunk();
      line_ = args_.weights.data + tile.expert * P::kExpertStride + row(0) * P::kLineStride + 2 * channel_;
    } else {
      const uint32_t first = row(0) * Format::kRowsPerLine, subtile = first / C::kSubtileRows;
      channel_ = C::first_channel(tile, subtile) + first % C::kSubtileRows;
      line_ = P::line(args_.weights, tile.expert, C::half_of(subtile), channel_) + 16 * chunk();
    }
    const int first_row = C::kBatchedInput ? batched_row(args_, tile) : tile.first_row;
#pragma unroll
    for (int turn = 0; turn < kTokenTurns; ++turn) {
      const int place = first_row + min(row(turn), rows_ - 1);
      tokens_[turn] = C::kUp && !C::kBatchedInput ? __ldcg(args_.token_of_row + place) : place;
    }
  }

  // Rows that a tile lacks, of either operand, spoil only their own sums. But past K both must be zero: stale
  // bytes could be NaN.
  MOE_DEVICE void copy_weights(int turn, int copy) const {
    uint8_t* stage = shared_.weights[stage_.index][0];
    const int subtile = turn / 4, half = C::half_of(subtile);
    const auto exists = [&](int on) {
      return rows_ > 0 && (P::kChannels % C::kTileChannels == 0 || channel_ + on < P::kChannels);
    };
    if constexpr (P::kTransposed) {  // an atom's 64 channels are a row, and two turns are its K
      const int on = (subtile - half) * C::kSubtileRows + turn / 2 % 2 * C::kAtomRows, column = turn % 2 * 32;
      const bool within_k =
          P::kK % Format::kChunkK == 0 || block_ * Format::kChunkK + column + row(0) < P::kK;
      copy_async(stage + swizzled(turn), line_ + (column * P::kLineStride + 2 * (half * P::kChannels + on)),
                 within_k, exists(on));
    } else {
      const int on = 32 * turn - half * C::kSubtileRows;
      const uint32_t byte = 128 * copy + 16 * chunk();
      const bool within_k =
          P::kLineBytes % Format::kChunkBytes == 0 || block_ * Format::kChunkBytes + byte < P::kLineBytes;
      copy_async(stage + (Format::kRowsPerLine == 1 ? swizzled(turn) : row(0) * Format::kChunkBytes + byte),
                 line_ + (128 * copy + half * P::kStepToUpHalf + on * P::kStepToNextLine), within_k,
                 exists(on) && byte < Format::kChunkBytes);
    }
  }

  MOE_DEVICE void copy_tokens(int turn) const {
    constexpr int kBytes = C::kWiden ? 8 : 16;
    const uint32_t byte = kBytes * (8 * C::kPanels * block_ + chunk());
    const uint8_t* source = args_.tokens + byte + uint64_t{tokens_[turn]} * C::kTokenRowBytes;
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel)
      copy_async<kBytes>(shared_.tokens[stage_.index][panel] + swizzled(turn), source + 8 * kBytes * panel,
                         P::kK % Format::kChunkK == 0 || byte + 8 * kBytes * panel < C::kTokenRowBytes,
                         row(turn) < rows_);
  }

  MOE_DEVICE void copy_scales() const {
    if (P::kBlockScales && warp_ == 1) scales().copy_weights(args_, tile(), block_);
    if (C::kStageAmax && warp_ == 2) scales().copy_amax(args_, tile(), block_);
    if (chunk() > 0 || (!C::kGroupScales && block_ < C::kBlocks - 1)) return;
#pragma unroll
    for (int turn = 0; turn < kTokenTurns && row(turn) < rows_; ++turn) {
      if constexpr (C::kTokenScales || C::kGroupScales)
        scales().copy_token(args_, tile(), row(turn), C::kBatchedInput ? row(turn) : tokens_[turn], block_);
      if constexpr (C::kRowWeights) scales().copy_row_weight(args_, tile(), row(turn));
    }
  }

  MOE_DEVICE auto& scales() const { return shared_.scales[stage_.index]; }

  const TileArgs& args_;
  typename C::Shared& shared_;
  const int warp_;
  const Scheduler<P::kExperts, C::kWeightTiles, C::kTileN, INT_MAX, C::kNarrow && C::kHasSpareRegisters>
      scheduler_;
  int drawn_ = blockIdx.x - gridDim.x;  // a tile's number, less those that the CTAs start with
  Cursor<C::kQueue> head_;
  Cursor<C::kStages> stage_;

  // The tile that is being loaded, which has no rows if there are no more, and this thread's first turn in
  // it.
  uint32_t block_, rows_, channel_;
  const uint8_t* line_;
  uint32_t tokens_[kTokenTurns];  // as rows of the input
};

}  // namespace moe
