// A full fp8 tile with the tokens as wgmma's M operand. The bits are the same.
//
// Where tokens have a scale in every stage, a lane would read 32 of them along N, and the wgmmas already keep
// shared memory busy: that takes up to 40% longer. Along M it reads two. An up also rounds its results
// without staging them, which counts if K is short.
#pragma once

#include "epilogue.cuh"
#include "mainloop.cuh"

namespace moe {

// A warp has 16 tokens, and all channels: sum 4j + 2h + b of lane 4g + t is its token 8h + g, and channel
// 8j + 2t + b of a subtile.
template <class C>
struct FlippedTile {
  using P = typename C::P;
  using Mma = Wgmma<e4m3, C::kSubtileRows>;
  using Q = Quantizer<e4m3>;
  using Staged = typename HandingEpilogue<C>::Staged;
  static constexpr int kSums = C::kSubtileRows / 2, kSteps = Mainloop<C>::kSteps;

  Mainloop<C>& loop;
  HandingEpilogue<C>& epilogue;
  const Tile& tile;
  float sums[2][kSums] = {};

  MOE_DEVICE void run() {
#pragma unroll 1
    for (int block = 0; block < C::kBlocks; ++block, loop.stage.advance()) {
      loop.wait_until_full();
      multiply_stage();
      loop.release(loop.stage.index, block < C::kBlocks - 1);
    }
    const auto& last = loop.shared.scales[loop.previous_stage()];
    if constexpr (C::kTokenScales) multiply_by(last.tokens);
    if constexpr (C::kRowWeights) multiply_by(last.row_weights);
    loop.release(loop.previous_stage());
    if constexpr (C::kLora) add_deltas();
    if constexpr (C::kQuantizeOutput)
      quantize_out();
    else
      stage_boxes();
  }

 private:
  MOE_DEVICE int token(int h) const { return 16 * loop.warp + 8 * h + lane_id() / 4; }

  MOE_DEVICE static float scale_of(int token, const StageScales<typename C::Shape>& scales) {
    if constexpr (C::kUp) return C::kGroupScales ? scales.tokens[token_scale_place(token)] : 1.0f;
    return reinterpret_cast<const bf16*>(scales.amax + amax_pair_place(token / 2))[token % 2];
  }

  // As `StageScales::apply_tokens` does.
  MOE_DEVICE void multiply_by(const float* of_tokens) {
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      float& sum = sums[i / kSums][i % kSums];
      sum = __fmul_rn(sum, of_tokens[token_scale_place(token(i / 2 % 2))]);
    }
  }

  MOE_DEVICE void multiply_stage() {
    const auto& scales = loop.shared.scales[loop.stage.index];
    const float token_scales[] = {scale_of(token(0), scales), scale_of(token(1), scales)};
#pragma unroll
    for (int subtile = 0; subtile < 2; ++subtile) {
      const Descriptor weights = Descriptor::of(loop.shared.weights[loop.stage.index][subtile]);
      const float scale = P::kBlockScales ? scales.weights[0][8 * subtile] : 1.0f;
      float partial[kSums];
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        Mma::multiply(loop.tokens(step) + loop.warp / 4 * C::kAtomRows * 128, weights + 32 * step, partial,
                      step > 0);
      cute::warpgroup_commit_batch();
      const float factors[] = {scale * token_scales[0], scale * token_scales[1]};
      cute::warpgroup_wait<0>();
      Mma::pin(partial);
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums[subtile][i] = fmaf(partial[i], factors[i / 2 % 2], sums[subtile][i]);
      Mma::pin(sums[subtile]);
    }
  }

  MOE_DEVICE int channel(int subtile, int j) const { return C::first_channel(tile, subtile) + 8 * j; }

  // What h's codes still lack.
  MOE_DEVICE float gain() const { return C::kUp ? 1.0f : Q::scale(1.0f, epilogue.args.weights.input_scale); }

  MOE_DEVICE float with_terms(int subtile, int i, float gain) const {
    auto terms = epilogue.terms_of(tile, subtile, channel(subtile, i / 4) + lane_id() % 4 * 2 + i % 2);
    terms.scale *= gain;
    return terms.apply(sums[subtile][i]);
  }

  // Applies the terms first.
  MOE_DEVICE void add_deltas() {
    const float its_gain = gain();
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) sums[i % 2][i / 2] = with_terms(i % 2, i / 2, its_gain);
    if (!epilogue.adapts) return;
    wait_for_predecessor();  // which makes them
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!epilogue.has_deltas(tile, token(h))) continue;
      const uint4* mine = reinterpret_cast<const uint4*>(epilogue.deltas_of(tile, token(h))) + lane_id() % 4;
#pragma unroll
      for (int slab = 0; slab < 8; ++slab) {
        const Octet deltas = Octet::load<typename P::Element>(mine + 4 * slab);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums[i / 2 % 2][4 * (2 * slab + i % 2) + 2 * h + i / 4] += deltas.values[i];
      }
    }
    __syncwarp();
  }

  // Two channels of token h, from those of `channel(atom, j)`.
  MOE_DEVICE uint32_t result(int atom, int j, int h, float gain = 1.0f) const {
    const auto value = [&](int subtile, int b) {
      const int i = 4 * j + 2 * h + b;
      return C::kLora ? sums[subtile][i] : with_terms(subtile, i, gain);
    };
    const auto activated = [&](int b) {
      if constexpr (P::kGated) return P::activate(value(0, b), value(1, b));
      return P::activate(value(atom, b));
    };
    return pack<Staged>(activated(0), activated(1));
  }

  // As `Storer::box_of` has them.
  MOE_DEVICE void stage_boxes() {
    const float gain = this->gain();
    const int warp = loop.warp % 4, consumer = loop.warp / 4;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int atom = pass / 2, first = pass % 2 * 8;
      epilogue.hand_over([&] {
#pragma unroll
        for (int j = first; j < first + 8; j += 2) {
          uint4& target = epilogue.staged(epilogue.pass.index, consumer, warp / 2,
                                          warp % 2 * 16 + lane_id() % 16, j % 8 + lane_id() / 16);
          cute::SM90_U32x4_STSM_N::copy(result(atom, j, 0, gain), result(atom, j, 1, gain),
                                        result(atom, j + 1, 0, gain), result(atom, j + 1, 1, gain),
                                        reinterpret_cast<cute::uint128_t&>(target));
        }
      });
    }
  }

  // Lane t of four gets word t of each.
  MOE_DEVICE static void transpose(uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int distance = 1 + i / 2, low = i % 2 * (3 - distance), high = low + distance;
      const bool upper = lane_id() & distance;
      const uint32_t theirs = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? theirs : words[low], words[high] = upper ? words[high] : theirs;
    }
  }

  // Four lanes have all of a token's group, so it is rounded where it is.
  MOE_DEVICE void quantize_out() const {
    const TileArgs& args = epilogue.args;
#pragma unroll
    for (int i = 0; i < 2 * C::kOutputAtoms; ++i) {
      const int atom = i / 2, h = i % 2;
      const auto pair = [&](int j) {
        return P::kChannels % C::kTileChannels == 0 || channel(atom, j) < P::kChannels ? result(atom, j, h)
                                                                                       : 0;
      };
      uint4 values[4];
      float largest = 0.0f;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        values[k] = {pair(4 * k), pair(4 * k + 1), pair(4 * k + 2), pair(4 * k + 3)};
        largest = Q::larger(largest, Q::amax<bf16>(values[k]));
      }
      largest = Q::largest_of_lanes<4>(largest);
      const float inverse = __fdividef(1.0f, Q::scale(largest, args.static_output_scale));
      uint8_t* row = args.output + int64_t{tile.first_row + token(h)} * P::kChannels;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 low = Q::round<bf16>(values[2 * half], inverse),
                    high = Q::round<bf16>(values[2 * half + 1], inverse);
        uint32_t codes[] = {low.x, low.y, high.x, high.y};  // two channels of j, and two of j + 1
        transpose(codes);
        const auto four = [&](int first, int bytes) {
          return __byte_perm(codes[first], codes[first + 1], bytes);
        };
        if (const int first = channel(atom, 8 * half + lane_id() % 4 * 2);
            token(h) < tile.rows && first < P::kChannels)
          *reinterpret_cast<uint4*>(row + first) = {four(0, 0x5410), four(2, 0x5410), four(0, 0x7632),
                                                    four(2, 0x7632)};
      }
      if (lane_id() % 4 == 0 && token(h) < tile.rows && channel(atom, 0) < P::kChannels)
        epilogue.store_amax(tile, token(h), channel(atom, 0), largest);
    }
  }
};

}  // namespace moe
