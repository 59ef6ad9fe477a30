// A weight format is a policy of both mainloops. This one, the simplest, documents the interface.
//
// In an MMA fragment, lane 4g + t holds rows g and g + 8. A step is 16 columns, of which a lane holds
// four in two registers; `decode` returns those of one row.
#pragma once

#include "../common.cuh"

namespace moe {

template <class Element_>
struct Dense {
  using Element = Element_;               // of the tokens that come in and the results that go out
  using Operand = Element;                // what the tile kernel's tensor cores multiply
  static constexpr float kGain = 1.0f;    // decoded weights times this are the stored ones
  static constexpr int kRowsPerLine = 1;  // rows that are stored together

  // Tile kernel: a stage holds kStageK columns, which are kStageLineBytes of each line. With kDecoded,
  // `TileRow` brings them into registers; without, wgmma reads the stage itself.
  static constexpr int kStageK = 64, kStageLineBytes = 128;
  static constexpr bool kDecoded = false;

  // Strip kernel: a row is loaded kUnitK columns at a time, and a lane holds runs of kRun of them.
  static constexpr int kUnitK = 32, kRun = 8;

  struct StripRow {
    uint4 values;

    MOE_DEVICE void load(const uint8_t* line, int unit) {
      values = load_streaming(line + 64 * unit + lane_id() % 4 * 16);
    }
    MOE_DEVICE uint2 decode(int step) const { return {word(values, 2 * step), word(values, 2 * step + 1)}; }
  };
};

}  // namespace moe
