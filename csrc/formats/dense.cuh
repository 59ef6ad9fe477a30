// A weight format is a policy of every mainloop. This one, the simplest, documents the interface.
//
// In an MMA fragment, lane 4g + t holds rows g and g + 8. A step is 32 bytes of `Operand`s, of which a lane
// holds eight in two registers; `decode` returns those of one row.
#pragma once

#include "common/device.cuh"

namespace moe {

template <class Element_>
struct Dense {
  using Element = Element_;               // of the tokens that come in and the results that go out
  using Operand = Element;                // what a GEMM's tensor cores multiply
  static constexpr float kGain = 1.0f;    // decoded weights times this are the stored ones
  static constexpr int kRowsPerLine = 1;  // rows that are stored together

  // Through shared memory: a line is copied in chunks of kChunkK columns and kChunkBytes. With kDecoded,
  // `SharedRow` brings a chunk into registers; without, the tensor cores can read it as it lies.
  static constexpr int kChunkK = 64, kChunkBytes = 128;
  static constexpr bool kDecoded = false;
  static constexpr bool kScalesSums =
      false;  // a chunk's sums are still to be multiplied by `SharedRow::scale`

  // In a GEMV: four lanes read a unit, 64 bytes or kUnitK columns of a row, in runs of kRun each. `Operand`
  // is then always `Element`.
  static constexpr int kUnitK = 32, kRun = 8;

  struct StripRow {
    uint4 values;

    // Which of eight. Neighbours in the swizzle would share their banks.
    MOE_DEVICE static int of_lane() { return lane_id() / 8 + (lane_id() & 4); }
    MOE_DEVICE void read(const uint8_t* eight_rows, int unit) {
      values = reinterpret_cast<const uint4*>(
          eight_rows)[8 * of_lane() + ((4 * unit + lane_id() % 4) ^ of_lane())];
    }
    MOE_DEVICE uint2 decode(int step) const { return {word(values, 2 * step), word(values, 2 * step + 1)}; }
  };
};

}  // namespace moe
