// The shared memory through which a tile's results leave, a box for each consumer and atom in every pass.
#pragma once

#include "shape.cuh"

namespace moe {

template <class C>
struct Staging {
  const TileArgs& args;
  typename C::Shared& shared;

  // A box is its tokens by an atom's 64 channels, swizzled like a stage.
  MOE_DEVICE uint4& staged(int pass, int consumer, int atom, int token, int chunk) const {
    return reinterpret_cast<uint4*>(shared.boxes(pass)[consumer][atom])[8 * token + (chunk ^ token % 8)];
  }

  MOE_DEVICE int first_output_row(const Tile& tile) const {
    return C::kBatchedOutput ? batched_row(args, tile) : C::split_of(tile) * args.rows + tile.first_row;
  }

  MOE_DEVICE uint4* output_at(int64_t row, int channel) const {
    return reinterpret_cast<uint4*>(args.output) + row * (C::P::kChannels / 8) + channel / 8;
  }
};

}  // namespace moe
