// Keeps DRAM busy while the plan is made, with weights that up is likely to want.
//
// L2 gives the SMs little more than DRAM does, so a tile that lay there whole would leave DRAM idle once
// again. The guess is instead the first rows of many experts, which go by among others' from DRAM.
#pragma once

#include "config.cuh"

namespace moe {

// By one thread of each CTA, until it has a tile. A burst would hold up the plan's own loads.
template <class C>
MOE_DEVICE void guess_weights(const TileArgs& args, const typename C::Shared& shared) {
  using P = typename C::P;
  const uint32_t experts = min(ceil_div(2 * gridDim.x, C::kWeightTiles), P::kExperts);  // of two waves
  uint32_t due = clock();
#pragma unroll 1
  for (uint32_t piece = blockIdx.x; piece < args.guess.pieces; piece += gridDim.x) {
    const uint32_t offset = piece / experts * kGuessBytes;
    if (offset + kGuessBytes > P::kExpertBytes) return;
    prefetch_bytes(args.weights.data + piece % experts * P::kExpertStride + offset, kGuessBytes);
    due += args.guess.clocks;
    do {
      if (shared.queued[0].test_wait(0)) return;
    } while (static_cast<int>(clock() - due) < 0);
  }
}

}  // namespace moe
