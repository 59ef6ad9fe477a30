// Brings a warp's weights from DRAM, ahead of their use, through a ring of its own in shared memory.
//
// Loads into registers would stop while the warp multiplies, and leave no room for two CTAs on an SM.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "config.cuh"

namespace moe {

// Where a turn is within its task, and the task among the CTA's.
struct alignas(16) Place {
  uint32_t task, unit, strip, pairs;  // a bit for each pair that the task's visit serves
};

// What comes with a turn's weights, for each row of the strip.
template <class C>
struct Turn {
  using P = typename C::P;

  Place place;
  uint64_t arrived;
  float block_scales[P::kBlockScales ? C::kUnroll / C::kScaleUnits : 1][P::kBlockScales ? 16 : 1];
  // Only with a task's last turn.
  float scales[P::kRowScales ? 16 : 1];
  uint32_t biases[P::kBiased ? 16 : 1];  // the word that has it

  // By a warp.
  MOE_DEVICE void copy_terms(const Weights& weights, int expert, const Place& its) {
    const int row = lane_id() % 16, half = C::half_of(row), channel = C::channel_of(its.strip, row);
    if constexpr (P::kBlockScales) {
      const float* of_row = P::block_scales(weights, expert, half, channel);
#pragma unroll
      for (int first = 0; first < C::kUnroll; first += 2 * C::kScaleUnits)
        if (const int u = first + lane_id() / 16 * C::kScaleUnits; u < C::kUnroll && C::has_unit(its.unit, u))
          copy_word(of_row[(its.unit + u) * C::Format::kUnitK / P::kBlockK],
                    block_scales[u / C::kScaleUnits][row]);
    }
    if (!C::ends_task(its.unit) || lane_id() >= 16) return;
    if constexpr (P::kRowScales) copy_word(P::row_scale(weights, expert, half, channel), scales[row]);
    if constexpr (P::kBiased) {
      const auto address = reinterpret_cast<uintptr_t>(P::bias(weights, expert, half, channel));
      copy_word(*reinterpret_cast<const uint32_t*>(address & ~uintptr_t{3}), biases[row]);
    }
  }

  MOE_DEVICE typename P::RowTerms terms(const Weights& weights, int row) const {
    typename P::RowTerms its{P::kRowScales ? scales[row] : 1.0f};
    if constexpr (P::kBiased) {
      const auto* like = P::bias(weights, 0, C::half_of(row), C::channel_of(0, row));  // whole words away
      its.bias = reinterpret_cast<decltype(like)>(biases +
                                                  row)[reinterpret_cast<uintptr_t>(like) % 4 / sizeof(*like)];
    }
    return its;
  }
};

template <class C>
struct Turns {
  Turn<C> of_warp[C::kWarps][kGemvTurns];

  // A barrier must follow.
  MOE_DEVICE void prepare(const GemvArgs& args) {
#if MOE_ARCH >= 900
    if (lane_id() < kGemvTurns)
      cutlass::arch::ClusterBarrier::init(&of_warp[threadIdx.x / 32][lane_id()].arrived, 1);
    if (threadIdx.x == 32) cute::prefetch_tma_descriptor(&args.weight_map);
    cutlass::arch::fence_view_async_shared();
#endif
  }
};

// All that lasts from one round's stream to the next.
template <class C>
struct Ring {
  uint8_t* weights;
  Turn<C>* turns;
  Cursor<kGemvTurns> head;

  MOE_DEVICE Ring(const GemvArgs& args, uint8_t* memory, Turns<C>& all)
      : weights(memory + warp_id() * args.ring_bytes), turns(all.of_warp[warp_id()]) {}

  MOE_DEVICE uint8_t* chunk(int turn, int index) const {
    return weights + (turn * C::kChunks + index) * C::kChunkPlace;
  }
};

template <class C>
class TurnStream {
  using P = typename C::P;
  using Format = typename C::Format;
  static constexpr bool kCopiesWords = !kHasBulkCopies || P::kBlockScales || P::kRowScales || P::kBiased;

 public:
  // The CTA has `items` from `first_item` on.
  MOE_DEVICE TurnStream(const GemvArgs& args, const Visits& visits, Ring<C>& ring, int first_item, int items)
      : args_(args), visits_(visits), ring_(ring), first_item_(first_item), tasks_(items * C::kSplits) {}

  // Asks for the first turns of a task, and of the warp's later ones.
  template <class Meanwhile>
  MOE_DEVICE void start(uint32_t task, Meanwhile meanwhile) {
    begin(task);
    Cursor<kGemvTurns> tail = ring_.head;
#pragma unroll 1
    for (int i = 0; i < kGemvTurns; ++i, tail.advance()) {
      fill(tail.index);
      if (i == 0) meanwhile();
    }
  }

  MOE_DEVICE bool is_empty() const { return pending_ == 0; }
  MOE_DEVICE bool has_asked_for_all() const { return next_.task >= tasks_; }

  // Waits for the oldest turn.
  MOE_DEVICE const Turn<C>& oldest() const {
    const Turn<C>& turn = ring_.turns[ring_.head.index];
    if constexpr (kCopiesWords) cute::cp_async_wait<kGemvTurns - 1>();
    if constexpr (kHasBulkCopies) cutlass::arch::ClusterBarrier::wait(&turn.arrived, ring_.head.phase);
    __syncwarp();
    return turn;
  }

  // The lane's row g (0) or g + 8 (1), in unit u of the oldest turn.
  MOE_DEVICE typename Format::StripRow row(int u, int h) const {
    typename Format::StripRow its;
    its.read(ring_.chunk(ring_.head.index, u / C::kChunkUnits) + h * P::kEightRowBytes, u % C::kChunkUnits);
    return its;
  }

  // Only once MMAs have used all that was read of the oldest, since TMA could overtake a read.
  MOE_DEVICE void replace_oldest() {
    __syncwarp();
    --pending_, fill(ring_.head.index), ring_.head.advance();
  }

 private:
  MOE_DEVICE void begin(uint32_t task) {
    if ((next_.task = task) >= tasks_) return;
    const int item = first_item_ + task / C::kSplits;
    next_.unit = task % C::kSplits * C::kUnroll, next_.strip = quick_div(item, visits_.count);
    const int visit = item - next_.strip * visits_.count;
    expert_ = visits_.expert(visit), next_.pairs = visits_.pairs(visit);
  }

  MOE_DEVICE void fill(int index) {
    if (!has_asked_for_all()) {
      copy_weights(index), ring_.turns[index].copy_terms(args_.weights, expert_, next_), ++pending_;
      if (C::ends_task(next_.unit))
        begin(next_.task + C::kWarps);
      else
        next_.unit += C::kSplits * C::kUnroll;
    }
    if constexpr (kCopiesWords) cute::cp_async_fence();
  }

#if MOE_ARCH >= 900
  MOE_DEVICE void copy_weights(int index) const {
    if (!cute::elect_one_sync()) return;
    Turn<C>& turn = ring_.turns[index];
    turn.place = next_;
    const int chunks = C::kUnits % C::kUnroll
                           ? min(ceil_div(C::kUnits - next_.unit, C::kChunkUnits), C::kChunks)
                           : C::kChunks;
    cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(&turn.arrived,
                                                                   chunks * 2 * P::kEightRowBytes);
#pragma unroll
    for (int i = 0; i < C::kChunks; ++i)
      if (i == 0 || i < chunks)
        cute::SM90_TMA_LOAD_4D::copy(&args_.weight_map, &turn.arrived, kEvictFirst, ring_.chunk(index, i),
                                     (next_.unit / C::kChunkUnits + i) * (Format::kChunkBytes / 8),
                                     next_.strip * (C::kStripChannels / Format::kRowsPerLine), 0, expert_);
  }
#else
  MOE_DEVICE void copy_weights(int index) const {
    constexpr int kLinePieces = Format::kChunkBytes / 16, kPieces = 2 * P::kEightRowBytes / 16;
    if (lane_id() == 0) ring_.turns[index].place = next_;
#pragma unroll
    for (int first = 0; first < kPieces; first += 32) {
      const int piece = first + lane_id(), row = piece / kLinePieces * Format::kRowsPerLine;
      const int byte = next_.unit / C::kChunkUnits * Format::kChunkBytes + piece % kLinePieces * 16;
      const uint8_t* line = P::line(args_.weights, expert_, C::half_of(row), C::channel_of(next_.strip, row));
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const int its_byte = byte + i * Format::kChunkBytes;
        copy_async(ring_.chunk(index, i) + 16 * (piece ^ row % 8), line + its_byte, true,
                   piece < kPieces && (C::kUnits % C::kUnroll == 0 || its_byte < P::kLineBytes));
      }
    }
  }
#endif

  const GemvArgs& args_;
  const Visits visits_;
  Ring<C>& ring_;
  const int first_item_;
  const uint32_t tasks_;
  int pending_ = 0;
  Place next_;  // to be asked for
  int expert_;  // of that one
};

}  // namespace moe
