// Numbers the tiles of all experts, and finds the tile behind a number.
#pragma once

#include "../common.cuh"

namespace moe {

struct alignas(16) Tile {
  int expert;       // -1: there are no more, and first_row is where the last expert ends
  int weight_tile;  // which rows of the weights
  int first_row;    // which tokens, as rows in expert order
  int rows;
  int expert_rows;
};

// A warp walks the experts 32 at a time, a lane each, so tile numbers must not decrease.
//
// An expert's rows are split evenly into parts of at most kCap. Tiles that share weights are adjacent,
// in bands of parts whose tokens stay in L2.
template <int kExperts, int kWeightTiles, int kCap>
class Scheduler {
  static constexpr int kBand = 16, kGrain = 16;

 public:
  // Ends that decrease or pass `rows` are clamped, so any offsets are safe.
  MOE_DEVICE Scheduler(const int* ends, int rows) : ends_(ends), rows_(rows), next_end_(load_end(0)) {}

  MOE_DEVICE Tile find(uint32_t number) {
    const int column = number / kWeightTiles;  // a column is all the tiles of one part
    while (column >= from_lane(31, columns_end_)) {
      if (first_expert_ + 32 >= kExperts) return {-1, 0, from_lane(31, end_)};
      advance();
    }
    const int owner = __ffs(__ballot_sync(kAllLanes, column < columns_end_)) - 1;
    const uint32_t rows = from_lane(owner, count_), columns = ceil_div(rows, kCap);
    const uint32_t local = number - (from_lane(owner, columns_end_) - columns) * kWeightTiles;
    const uint32_t band = local / (kBand * kWeightTiles), in_band = local % (kBand * kWeightTiles);
    const uint32_t band_columns = min(kBand, columns - band * kBand);

    const uint32_t part = band * kBand + in_band % band_columns;
    const uint32_t grains = ceil_div(rows, kGrain), each = grains / columns, extra = grains % columns;
    const auto start_of = [&](uint32_t part) -> int {
      return min((part * each + min(part, extra)) * kGrain, rows);
    };
    return {first_expert_ + owner, static_cast<int>(in_band / band_columns),
            from_lane(owner, end_ - count_) + start_of(part), start_of(part + 1) - start_of(part),
            static_cast<int>(rows)};
  }

 private:
  MOE_DEVICE static int from_lane(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }

  MOE_DEVICE int load_end(int first_expert) const {
    return first_expert + lane_id() < kExperts ? __ldcg(ends_ + first_expert + lane_id()) : 0;
  }

  MOE_DEVICE void advance() {
    const int start = from_lane(31, end_);
    end_ = warp_scan(min(max(next_end_, start), rows_), [](int a, int b) { return max(a, b); });
    first_expert_ += 32;
    next_end_ = load_end(first_expert_ + 32);
    const int below = __shfl_up_sync(kAllLanes, end_, 1);
    count_ = end_ - (lane_id() ? below : start);
    columns_end_ = from_lane(31, columns_end_) + warp_prefix_sum(ceil_div(count_, kCap));
  }

  const int* ends_;
  int rows_, next_end_;
  int first_expert_ = -32, end_ = 0, count_ = 0, columns_end_ = 0;
};

}  // namespace moe
