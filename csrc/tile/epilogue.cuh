// Scales, biases and activates a tile's sums, and writes them as rows of tokens, a box of them in each pass.
//
// A family's own epilogue puts these steps together.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "moe/quantize.cuh"
#include "staging.cuh"

namespace moe {

template <class C>
struct Epilogue : Staging<C> {
  using Staging<C>::args, Staging<C>::staged;
  using P = typename C::P;
  using Q = Quantizer<typename C::Operand>;
  // On the way to 8 bits, bf16 has the range that fp16 might lack.
  using Staged = std::conditional_t<C::kQuantizeOutput, bf16, typename P::Element>;

  const int warp;
  typename P::RowTerms terms[2][2];  // [subtile][row g or g + 8]
  bool adapts;                       // whether any row of the call has deltas

  // Called before the mainloop, which hides the loads.
  MOE_DEVICE void prefetch(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = C::first_channel(tile, i / 2) + 16 * warp + i % 2 * 8 + lane_id() / 4;
      terms[i / 2][i % 2] = terms_of(tile, i / 2, channel);
    }
  }

  // Also brings the rows' adapters to L1.
  MOE_DEVICE void prefetch_deltas(const Tile& tile) const {
    const int token = 32 * warp + lane_id();
    if (adapts && has_deltas(tile, token)) prefetch_span<2 * kTileRows>(deltas_of(tile, token));
  }

  // Rows that belong to no group.
  MOE_DEVICE void zero_from(int64_t row) {
    constexpr int kChunks = P::kChannels / 8, kThreads = 32 * C::kConsumerWarps;
    const int64_t end = int64_t{args.rows} * kChunks;
    for (int64_t i = row * kChunks + blockIdx.x * kThreads + 32 * warp + lane_id(); i < end;
         i += gridDim.x * kThreads)
      reinterpret_cast<uint4*>(args.output)[i] = {};
  }

 protected:
  MOE_DEVICE int consumer() const { return warp / 4; }

  // Before the first pass.
  template <int kSums>
  MOE_DEVICE void complete(const Tile& tile, float (&sums)[2][kSums]) {
#pragma unroll
    for (int i = 0; C::kStageAmax && i < 4; ++i)
      terms[i / 2][i % 2].scale *= Q::scale(1.0f, args.weights.input_scale);
    if (C::kLora && adapts) add_deltas(tile, sums);
  }

  MOE_DEVICE typename P::RowTerms terms_of(const Tile& tile, int subtile, int channel) const {
    auto its = P::row_terms(args.weights, tile.expert, C::half_of(subtile), min(channel, P::kChannels - 1));
    if (C::split_of(tile) > 0) its.bias = {};
    return its;
  }

  MOE_DEVICE bool has_deltas(const Tile& tile, int token) const {
    return token < tile.rows && C::split_of(tile) == 0 &&
           __ldca(args.adapter_of_row + tile.first_row + token) >= 0;
  }

  // Their eight slabs are those of the warps.
  MOE_DEVICE const uint8_t* deltas_of(const Tile& tile, int token) const {
    return args.deltas + int64_t{tile.first_row + token} * Deltas<P>::kRowBytes +
           tile.weight_tile / C::kSplits * 2 * kTileRows;
  }

  // Applies the terms first, and leaves some that change nothing.
  template <int kSums>
  MOE_DEVICE void add_deltas(const Tile& tile, float (&sums)[2][kSums]) {
    wait_for_predecessor();  // which makes them
    const uint8_t* mine = deltas_of(tile, lane_id() % 4 * 2) + 64 * warp + lane_id() / 4 * 8;
    constexpr int kMine = kSums / 2,
                  kBatch = kSums <= 64 && C::kCtasPerSm == 1 ? 16 : 4;  // tokens of this lane
    uint32_t adapted[ceil_div(kMine, 8)];  // a bit for each token from this lane's first on
#pragma unroll
    for (int i = 0; i < ceil_div(kMine, 8); ++i) adapted[i] = has_deltas(tile, 32 * i + lane_id());
#pragma unroll
    for (uint32_t& bits : adapted) bits = __ballot_sync(kAllLanes, bits) >> lane_id() % 4 * 2;
#pragma unroll
    for (int first = 0; first < kMine; first += kBatch) {
      uint2 deltas[kBatch] = {};
#pragma unroll
      for (int i = first; i < min(first + kBatch, kMine); ++i)
        if (const int token = i / 2 * 8 + i % 2; adapted[i / 8] >> token % 32 & 1)
          deltas[i - first] = __ldcg(reinterpret_cast<const uint2*>(mine + token * Deltas<P>::kRowBytes));
#pragma unroll
      for (int j = 2 * first; j < 2 * min(first + kBatch, kMine); ++j) {
        const int i = j / 2, subtile = j % 2;
        const float2 two = unpack<typename P::Element>(subtile ? deltas[i - first].y : deltas[i - first].x);
        float* sum = sums[subtile] + i / 2 * 4 + i % 2;
        sum[0] = __fadd_rn(terms[subtile][0].apply(sum[0]), two.x);
        sum[2] = __fadd_rn(terms[subtile][1].apply(sum[2]), two.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) terms[i / 2][i % 2] = {1.0f / C::Format::kGain, {}};
  }

  template <int kSums>
  MOE_DEVICE void stage_boxes(int pass, const float (&sums)[2][kSums], int first) const {
    stage_16_tokens(pass, sums, first);
    if (first + 16 < 2 * kSums) stage_16_tokens(pass, sums, first + 16);
  }

  template <int kSums>
  MOE_DEVICE void stage_16_tokens(int pass, const float (&sums)[2][kSums], int first) const {
#pragma unroll
    for (int atom = 0; atom < C::kOutputAtoms; ++atom) {
      const auto result = [&](int i) {
        const float value = terms[atom][i / 2 % 2].apply(sums[atom][first / 2 + i]);
        if constexpr (P::kGated) return P::activate(value, terms[1][i / 2 % 2].apply(sums[1][first / 2 + i]));
        return P::activate(value);
      };
      const auto pair = [&](int i) {
        return 2 * i < kSums ? pack<Staged>(result(2 * i), result(2 * i + 1)) : 0;
      };
#if MOE_ARCH >= 900
      uint4& target =
          staged(pass, consumer(), atom, first % C::kBoxTokens + lane_id() / 16 * 8 + lane_id() % 8,
                 warp % 4 * 2 + lane_id() / 8 % 2);
      cute::SM90_U16x8_STSM_T::copy(pair(0), pair(1), pair(2), pair(3),
                                    reinterpret_cast<cute::uint128_t&>(target));
#else
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4& target = staged(pass, consumer(), atom, first % C::kBoxTokens + i / 2 * 8 + lane_id() / 4,
                               warp % 4 * 2 + i % 2);
        cute::SM75_U32x1_MOVM_T::copy(pair(i), (&target.x)[lane_id() % 4]);
      }
#endif
    }
  }

  MOE_DEVICE void store_amax(const Tile& tile, int token, int channel, float amax) const {
    args.amax[channel / kQuantGroup * args.amax_stride + first_amax(tile) + token] =
        bf16(args.static_output_scale ? 1.0f : amax);
  }

  // Of kCount passes from `pass` on. A subtile is one group of scales. Eight lanes share a token, 16 channels
  // each.
  template <int kCount>
  MOE_DEVICE void quantize_out(int pass, const Tile& tile, int first) const {
    static_assert(C::kSubtileRows == kQuantGroup);
    constexpr int kAtoms = C::kOutputAtoms;
    C::sync_both_consumers();
    const int in_box = 4 * warp + lane_id() / 8, part = lane_id() % 8;
    const auto channel_of = [&](int i) { return C::first_channel(tile, i % kAtoms) + 16 * part; };
    uint4 values[kCount * kAtoms][2];
    float largest[kCount * kAtoms];
#pragma unroll
    for (int i = 0; i < kCount * kAtoms; ++i) {
      auto& [low, high] = values[i];
      low = staged(pass + i / kAtoms, part / 4, i % kAtoms, in_box, part % 4 * 2);
      high = staged(pass + i / kAtoms, part / 4, i % kAtoms, in_box, part % 4 * 2 + 1);
      const float mine = Q::larger(Q::template amax<bf16>(low), Q::template amax<bf16>(high));
      largest[i] = Q::template largest_of_lanes<8>(channel_of(i) < P::kChannels ? mine : 0.0f);
    }
#pragma unroll
    for (int i = 0; i < kCount * kAtoms; ++i) {
      const int token = first + i / kAtoms * C::kBoxTokens + in_box, channel = channel_of(i);
      if (token >= tile.rows || channel >= P::kChannels) continue;
      const float inverse = __fdividef(1.0f, Q::scale(largest[i], args.static_output_scale));
      const uint2 rounded[] = {Q::template round<bf16>(values[i][0], inverse),
                               Q::template round<bf16>(values[i][1], inverse)};
      *reinterpret_cast<uint4*>(args.output + int64_t{tile.first_row + token} * P::kChannels + channel) =
          bit_cast<uint4>(rounded);
      if (part == 0) store_amax(tile, token, channel, largest[i]);
    }
  }
};

}  // namespace moe
