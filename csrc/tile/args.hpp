// Read by Python too: see common/args.hpp.
#pragma once

#include <cstdint>

namespace moe {

constexpr int kTileRows = 256;     // of the weights, gate and up together
constexpr int kGuessBytes = 8192;  // in a piece

// What up may prefetch while the plan is made: so many pieces in all, and each CTA one in so many clocks.
struct Guess {
  int64_t pieces, clocks;
};

}  // namespace moe
