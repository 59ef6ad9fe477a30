// Groups of consecutive rows, known only on the device, and where their block scales lie.
#pragma once

#include "args.hpp"

namespace moe::stock {

// Block scales lie in tiles of 128 rows by 4 columns, in which rows 32 apart are neighbours.
__host__ __device__ constexpr int64_t padded_rows(int64_t rows) { return (rows + 127) / 128 * 128; }
__host__ __device__ constexpr int64_t padded_columns(int64_t columns) { return (columns + 3) / 4 * 4; }
__host__ __device__ constexpr int64_t swizzled(int64_t row, int64_t column, int64_t columns) {
  return row / 128 * 128 * padded_columns(columns) + column / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
         column % 4;
}

struct Span {
  int64_t first, count, first_scale;  // rows; always within bounds
  bool sound;                         // it is what was asked for
};

__device__ inline Span span_of(const Rows& all, int group) {
  const auto& [groups, rows, scale_rows, sizes, offsets, scale_offsets] = all;
  const int64_t each = rows / groups, wanted = sizes ? sizes[3 * group] : each;
  if (wanted <= 0) return {0, 0, 0, true};
  if (!offsets) return {group * each, each, group * padded_rows(each), true};
  const int64_t first = offsets[group];
  if (first < 0 || first >= rows) return {0, 0, 0, false};
  const int64_t count = min(wanted, rows - first);
  if (!scale_offsets) return {first, count, 0, count == wanted};
  const int64_t first_scale = scale_offsets[group], room = scale_rows / 128 * 128;
  if (first_scale < 0 || first_scale % 128 || first_scale + count > room)
    return {first, min(count, room), 0, false};
  return {first, count, first_scale, count == wanted};
}

}  // namespace moe::stock
