// Numbers the tiles of all experts, and finds the tile behind a number.
#pragma once

#include "common/device.cuh"

namespace moe {

struct alignas(16) Tile {
  int expert;            // -1: there are no more, and first_row is where the last expert ends
  uint32_t weight_tile;  // which rows of the weights
  int first_row;         // which tokens, as rows in expert order
  int rows;
  int expert_rows;
  int sweep;
  int row_in_expert;  // of the first
  int left;           // tiles from this one on
};

// Where 8-bit h has the amax of a tile's rows. Experts are padded so that every tile starts on a whole pair.
MOE_DEVICE int first_amax(const Tile& tile) { return (tile.first_row + tile.expert + 1) & ~1; }

// An expert's rows are split into parts of at most kPartRows: evenly up to kEvenRows, and beyond into full
// ones and a rest. A sweep goes over the parts of all experts, for `width` of the weight tiles. Tiles that
// share weights are adjacent, in bands of parts whose tokens stay in L2.
//
// One warp does the work. Each lane sums up a run of experts; all lanes then search the run that has a tile.
// Unless it kHolds the run's ends in registers, that takes a round trip to L2.
template <int kExperts, int kWeightTiles, int kPartRows, int kEvenRows, bool kHolds = true>
class Scheduler {
  static constexpr int kBand = 16, kGrain = 16, kRun = ceil_div(kExperts, 32), kLanes = kRun < 32 ? kRun : 32;
  static constexpr bool kInRegisters = kHolds && kRun <= 12;

 public:
  // Ends that decrease or pass `rows` are clamped, so any offsets are safe.
  MOE_DEVICE Scheduler(const int* ends, int rows, int width) : ends_(ends), rows_(rows), width_(width) {
    int end = 0, parts = 0;
#pragma unroll 16
    for (int j = 0; j < kRun; ++j) {
      const int its_end = load_end(lane_id(), j);
      if constexpr (kInRegisters) held_[j] = its_end;
      end = max(end, its_end);
    }
    first_row_ = end = from_below(warp_prefix_max(end), 0);
#pragma unroll 16
    for (int j = 0; j < kRun; ++j) {
      const int its_end = max(kInRegisters ? held_[j] : load_end(lane_id(), j), end);
      parts += parts_of(its_end - end), end = its_end;
    }
    first_part_ = warp_prefix_sum(parts) - parts;
    parts_ = from_lane(31, first_part_ + parts), last_end_ = from_lane(31, end);
  }

  MOE_DEVICE int tiles() const { return parts_ * kWeightTiles; }

  MOE_DEVICE Tile find(uint32_t number) const {
    if (number >= tiles()) return {-1, 0, last_end_, 0, 0, -1};
    const int left = tiles() - number;
    const uint32_t sweep = width_ == kWeightTiles ? 0 : number / (parts_ * width_);
    const uint32_t width = min(width_, kWeightTiles - sweep * width_);
    number -= sweep * parts_ * width_;
    const Expert expert = expert_with(number / width);
    number -= expert.first_part * width;

    Tile tile{expert.id, sweep * width_ + number, expert.first_row, expert.rows, expert.rows};
    tile.sweep = sweep, tile.left = left;
    if (expert.rows <= kPartRows) return tile;

    const uint32_t parts = parts_of(expert.rows);
    const uint32_t band = number / (kBand * width), in_band = number % (kBand * width);
    const uint32_t band_parts = min(kBand, parts - band * kBand), part = band * kBand + in_band % band_parts;
    const uint32_t grains = ceil_div(expert.rows, kGrain), each = grains / parts, extra = grains % parts;
    const auto start_of = [&](uint32_t part) -> int {
      return min(expert.rows > kEvenRows ? part * kPartRows : (part * each + min(part, extra)) * kGrain,
                 expert.rows);
    };
    tile.weight_tile = sweep * width_ + in_band / band_parts;
    tile.row_in_expert = start_of(part), tile.rows = start_of(part + 1) - start_of(part);
    tile.first_row += tile.row_in_expert;
    return tile;
  }

 private:
  struct Expert {
    int id, first_part, first_row, rows;
  };

  MOE_DEVICE static int from_lane(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }
  MOE_DEVICE static int from_below(int value, int for_first_lane) {
    const int below = __shfl_up_sync(kAllLanes, value, 1);
    return lane_id() ? below : for_first_lane;
  }
  MOE_DEVICE static int parts_of(uint32_t rows) { return (rows + kPartRows - 1) / kPartRows; }

  MOE_DEVICE int load_end(int run, int j) const {
    return j < kRun && run * kRun + j < kExperts ? min(__ldcg(ends_ + run * kRun + j), rows_) : 0;
  }

  // Lane j gets that of the run's expert `first + j`.
  MOE_DEVICE int spread_ends(int run, int first) const {
    if constexpr (!kInRegisters) return load_end(run, first + lane_id());
    int end = 0;
#pragma unroll
    for (int j = 0; j < sizeof(held_) / 4; ++j)
      if (const int theirs = from_lane(run, held_[j]); lane_id() == j) end = theirs;
    return end;
  }

  MOE_DEVICE Expert expert_with(int part) const {
    const int run = 31 - __clz(__ballot_sync(kAllLanes, first_part_ <= part));
    int row = from_lane(run, first_row_), parts_before = from_lane(run, first_part_);
    for (int first = 0;; first += 32) {
      const int end = warp_prefix_max<kLanes>(max(spread_ends(run, first), row));
      const int start = from_below(end, row);
      const int parts = parts_of(end - start), parts_end = parts_before + warp_prefix_sum<kLanes>(parts);
      if (const int lane = __ffs(__ballot_sync(kAllLanes, part < parts_end)) - 1; kRun <= 32 || lane >= 0)
        return {run * kRun + first + lane, from_lane(lane, parts_end - parts), from_lane(lane, start),
                from_lane(lane, end - start)};
      row = from_lane(31, end), parts_before = from_lane(31, parts_end);
    }
  }

  const int* ends_;
  const int rows_;
  const uint32_t width_;
  int held_[kInRegisters ? kRun : 1];  // the ends of this lane's run
  int first_row_, first_part_;         // of this lane's run
  int last_end_, parts_;               // of all experts
};

}  // namespace moe
