// What a stage holds beside plain operands: weights that must be decoded, and scales.
#pragma once

#include "shape.cuh"

namespace moe {

// A warp's 16 rows of a subtile, as the MMA fragment of each step.
template <class C>
struct DecodedAtom {
  typename C::Format::SharedRow top, bottom;

  MOE_DEVICE DecodedAtom(const uint8_t* subtile, int warp)
      : top(subtile + 2 * warp * C::P::kEightRowBytes),
        bottom(subtile + (2 * warp + 1) * C::P::kEightRowBytes) {}
  MOE_DEVICE uint4 operand(int step) const {
    const uint2 upper = top.decode(step), lower = bottom.decode(step);
    return {upper.x, lower.x, upper.y, lower.y};
  }
};

// Within 16 tokens, the four of a lane lie together.
MOE_DEVICE int token_scale_place(int token) { return token & ~14 | (token & 6) << 1 | (token & 8) >> 2; }

// Within 16 pairs of tokens, the four of a lane lie together.
MOE_DEVICE int amax_pair_place(int pair) { return pair & ~15 | (pair & 3) << 2 | (pair & 12) >> 2; }

// `C` is a `TileShape`. They come by cp.async, and `block` counts the stages of all of K.
template <class C>
struct alignas(16) StageScales {
  using P = typename C::P;
  using Format = typename C::Format;

  float weights[P::kBlockScales ? C::kPromotions : 1][P::kBlockScales ? kTileRows / C::kScaleRows : 4];
  uint32_t amax[C::kStageAmax ? round_up(C::kTileN, 32) / 2 : 4];    // two tokens each; see amax_pair_place
  float tokens[C::kTokenScales || C::kGroupScales ? C::kTileN : 4];  // see token_scale_place
  float row_weights[C::kRowWeights ? C::kTileN : 4];                 // likewise

  // By a warp. Past an edge the weights are zero, and take the last real scale.
  MOE_DEVICE void copy_weights(const TileArgs& args, const Tile& tile, int block) {
#pragma unroll 1
    for (int first = 0; first < kTileRows / C::kScaleRows; first += 16) {
      const int index = first + lane_id() % 16, row = index * C::kScaleRows, subtile = row / C::kSubtileRows;
      const int channel = min(C::first_channel(tile, subtile) + row % C::kSubtileRows, P::kChannels - 1);
      const float* scales = P::block_scales(args.weights, tile.expert, C::half_of(subtile), channel);
#pragma unroll
      for (int part = lane_id() / 16; part < C::kPromotions; part += 2) {
        const int column = (block * Format::kChunkK + part * C::kPromoteK) / P::kBlockK;
        copy_word(scales[min(column, P::kScaleColumns - 1)], weights[part][index]);
      }
    }
  }

  // By a warp.
  MOE_DEVICE void copy_amax(const TileArgs& args, const Tile& tile, int block) {
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(args.amax + block * args.amax_stride + first_amax(tile));
#pragma unroll 1
    for (int pair = lane_id(); 2 * pair < tile.rows; pair += 32)
      copy_word(pairs[pair], amax[amax_pair_place(pair)]);
  }

  // Batched `token`s count from the tile's first.
  MOE_DEVICE void copy_token(const TileArgs& args, const Tile& tile, int row, uint32_t token, int block) {
    const TokenScales& scales = args.token_scales;
    int64_t index = C::kBatchedInput ? token + tile.row_in_expert : token;
    if constexpr (C::kFp8Tokens) index *= scales.row_stride;
    if constexpr (C::kBatchedInput) index += tile.expert * scales.expert_stride;
    if constexpr (C::kGroupScales)
      index += block / (C::Router::kFp8Group / Format::kChunkK) * scales.group_stride;
    copy_word(scales.data[index], tokens[token_scale_place(row)]);
  }

  MOE_DEVICE void copy_row_weight(const TileArgs& args, const Tile& tile, int row) {
    copy_word(args.row_weights[tile.first_row + row], row_weights[token_scale_place(row)]);
  }

  // Of a lane's weight row g + `below`, in a `part` of kPromoteK columns.
  template <class Atom>
  MOE_DEVICE float of_row(const Atom& atom, int part, int subtile, int warp, int below) const {
    if constexpr (Format::kScalesSums) return (below ? atom.bottom : atom.top).scale();
    const int index =
        C::kScaleRows > 1 ? 8 * subtile + warp : 16 * (8 * subtile + warp) + below + lane_id() / 4;
    return P::kBlockScales ? weights[part][index] : 1.0f;
  }

  // Those that come with a tile's last stage.
  template <int kSums>
  MOE_DEVICE void apply_tokens(float (&sums)[2][kSums]) const {
    const auto multiply = [&](int i, float scale) {  // never fused with a bias: see `RowTerms::apply`
      sums[0][i] = __fmul_rn(sums[0][i], scale), sums[1][i] = __fmul_rn(sums[1][i], scale);
    };
    if constexpr (C::kTokenScales) for_each_sum<2 * kSums>(tokens, multiply);
    if constexpr (C::kRowWeights) for_each_sum<2 * kSums>(row_weights, multiply);
  }

 private:
  // Calls `visit(i, scale of sum i's token)`.
  template <int kWidth, class Visit>
  MOE_DEVICE static void for_each_sum(const float* token_scales, Visit visit) {
    const float4* scales = reinterpret_cast<const float4*>(token_scales) + lane_id() % 4;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 8) {
      const float4 four = scales[i / 2];
      visit(i, four.x), visit(i + 1, four.y), visit(i + 2, four.x), visit(i + 3, four.y);
      if constexpr (kWidth > 8)
        visit(i + 4, four.z), visit(i + 5, four.w), visit(i + 6, four.z), visit(i + 7, four.w);
    }
  }
};

}  // namespace moe
