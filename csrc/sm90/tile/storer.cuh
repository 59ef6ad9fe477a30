// The warps of the producer warpgroup that write staged results, and tell those who wait for them.
//
// Consumers would wait for each other and for TMA in every pass, and a microsecond or two to publish.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "config.cuh"
#include "tile/staging.cuh"

namespace moe {

template <class C>
class Storer : Staging<C> {
  using Base = Staging<C>;
  using Base::args, Base::shared;
  using P = typename C::P;
  static constexpr int kConsumers = kTileConsumers / C::kStorers;  // that it serves

 public:
  MOE_DEVICE Storer(const TileArgs& args, typename C::Shared& shared, int index)
      : Base{args, shared}, first_consumer_(index * kConsumers), leads_(cute::elect_one_sync()) {}

  // Up tells down of every tile. Down tells its combiners only on leaving a sweep.
  MOE_DEVICE void run() {
    TileReader<C> reader;
    int sweep_rows = 0;
    for (Tile tile = reader.next(shared), next; tile.expert >= 0; tile = next) {
      store(tile);
      if (C::kUp && args.rows_done) publish(args.rows_done + tile.expert, tile.rows);
      next = reader.next(shared), sweep_rows += tile.rows;
      if (C::kCombines && next.sweep != tile.sweep)
        publish(args.sweeps_done + tile.sweep, sweep_rows), sweep_rows = 0;
    }
  }

 private:
  struct Box {
    int token, channel;  // its first, the one within the tile
  };

  // In a flipped tile, a pass takes 64 channels, and a consumer's two boxes are its two halves of tokens.
  MOE_DEVICE static Box box_of(const Tile& tile, int pass, int consumer, int atom) {
    if (C::is_flipped(tile.rows))
      return {consumer * C::kAtomRows + atom * C::kBoxTokens,
              C::first_channel(tile, 0) + pass * C::kAtomRows};
    return {pass * C::kBoxTokens, C::first_channel(tile, atom) + consumer * C::kAtomRows};
  }

  // TMA reads one pass while the next is issued.
  MOE_DEVICE void store(const Tile& tile) {
    const int passes =
        C::is_flipped(tile.rows) ? kTileRows / C::kAtomRows : ceil_div(tile.rows, C::kBoxTokens);
    int previous = 0;
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass, previous = pass_.index, pass_.advance()) {
      shared.staged[pass_.index].wait(pass_.phase);
#pragma unroll
      for (int i = 0; i < kConsumers * C::kOutputAtoms; ++i) {
        const int consumer = first_consumer_ + i / C::kOutputAtoms, atom = i % C::kOutputAtoms;
        store_box(tile, box_of(tile, pass, consumer, atom), consumer, atom);
      }
      if (leads_) cute::tma_store_arrive();
      if (pass > 0) drain<1>(previous);
    }
    drain<0>(previous);
  }

  // Once TMA has read all but the last kPending passes.
  template <int kPending>
  MOE_DEVICE void drain(int index) const {
    __syncwarp();
    if (leads_) cute::tma_store_wait<kPending>(), shared.drained[index].arrive();
  }

  // Whole boxes leave by TMA. A tile's last may reach into the next expert's rows, so eight lanes store each
  // of its rows.
  MOE_DEVICE void store_box(const Tile& tile, const Box& box, int consumer, int atom) const {
    const int rows = tile.rows - box.token, first_row = Base::first_output_row(tile) + box.token;
    if (rows >= C::kBoxTokens) {
      cute::tma_store_fence();
      if (leads_)
        cute::SM90_TMA_STORE_2D::copy(&args.output_map, &Base::staged(pass_.index, consumer, atom, 0, 0),
                                      box.channel / 4, first_row);
      return;
    }
    const int row = lane_id() / 8, chunk = lane_id() % 8, channel = box.channel + 8 * chunk;
    const int rows_from_mine = P::kChannels % C::kTileChannels && channel >= P::kChannels ? 0 : rows - row;
    uint4* target = Base::output_at(first_row + row, channel);
#pragma unroll
    for (int first = 0; first < C::kBoxTokens; first += 8) {
      if (first >= rows) break;
      const uint4 values[] = {Base::staged(pass_.index, consumer, atom, first + row, chunk),
                              Base::staged(pass_.index, consumer, atom, first + row + 4, chunk)};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (first + 4 * i < rows_from_mine) target[(first + 4 * i) * (P::kChannels / 8)] = values[i];
    }
  }

  MOE_DEVICE void publish(int* counter, int rows) const {
    if (!leads_) return;
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    add_to_count(counter, rows * kConsumers);
  }

  const int first_consumer_;
  const bool leads_;
  Cursor<C::kPasses> pass_;
};

}  // namespace moe
