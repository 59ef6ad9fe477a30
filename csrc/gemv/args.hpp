// Read by Python too: see common/args.hpp.
#pragma once

#include <cstdint>

namespace moe {

constexpr int kGemvWarps = 12;
constexpr int kGemvTurns = 2;    // that a warp's ring holds
constexpr int kGemvTokens = 8;   // the columns of an MMA
constexpr int kGemvPairs = 127;  // they are counted in seven bits

// Of a GEMV's shared memory, in bytes. It starts with a ring for each warp, and the rest are offsets.
struct GemvMemory {
  int64_t ring_bytes, input, partials, shared_input, shared_partials, size;
};

}  // namespace moe
