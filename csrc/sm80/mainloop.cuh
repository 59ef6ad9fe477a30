// A warp's products for one stage, by mma.sync: 16 weight rows of both subtiles, by the tile's tokens.
#pragma once

#include <cute/arch/mma_sm89.hpp>

#include "loader.cuh"

namespace moe {

// 16 weight rows by 8 tokens by 32 bytes of K.
template <class Operand>
MOE_DEVICE void mma_step(const uint4& weights, uint32_t tokens_low, uint32_t tokens_high, float* d) {
  const auto multiply = [&](auto atom, auto* sums) {
    atom.fma(sums[0], sums[1], sums[2], sums[3], weights.x, weights.y, weights.z, weights.w, tokens_low,
             tokens_high, sums[0], sums[1], sums[2], sums[3]);
  };
  static_assert(kHasFp8 || !std::is_same_v<Operand, e4m3>, "this chip does not multiply fp8");
  if constexpr (std::is_same_v<Operand, e4m3>)
    multiply(cute::SM89_16x8x32_F32E4M3E4M3F32_TN{}, d);
  else if constexpr (std::is_same_v<Operand, int8_t>)
    multiply(cute::SM80_16x8x32_S32S8S8S32_TN{}, reinterpret_cast<uint32_t*>(d));
  else
    mma_16x8x16<Operand>(weights, tokens_low, tokens_high, d);
}

// For the first 8 * kEights tokens. Short of skipping, it has no branch, so that loads, copies and decoding
// hide among the MMAs. (ptxas would turn a short one into predicates, and an MMA that is off still takes
// time.)
//
// A part is the steps under one scale, or else a single step. Its weights stay in registers while the tokens
// pass them, a group of 16 at a time.
template <class C, int kEights>
class Mainloop {
  using P = typename C::P;
  using Format = typename C::Format;
  using Sums = typename C::Sums;
  static constexpr int kPanelSteps = 4, kSteps = kPanelSteps * C::kPanels, kGroups = ceil_div(kEights, 2);
  static constexpr int kPartSteps = C::kInParts ? cute::min(kSteps / C::kPromotions, kPanelSteps) : 1;
  static constexpr int kParts = kSteps / kPartSteps;

  // Sums of int8 grow on the bits of a float whose last place is 1, so that a subtraction converts them: that
  // is four times as fast, and a part's sum stays within 2^22.
  static constexpr float kZero = std::is_same_v<typename C::Operand, int8_t> ? 0x1.8p23f : 0.0f;

  // A turn is a step of a group. Tokens are loaded so many turns early, and weights so many parts.
  static constexpr int kPartTurns = kPartSteps * kGroups, kTurns = kParts * kPartTurns;
  static constexpr int kTokensAhead = 2, kWeightsAhead = C::kInParts ? 0 : 1;

  // A later stage is copied in bursts, since a warp stalls on a long one, but wide tiles have no registers
  // for several. They come early enough to arrive in time.
  static constexpr int kCopies = Loader<C>::kCopies, kBursts = C::kNarrow ? 3 : 1;
  static constexpr int kCopyTurns = kTurns / (C::kStages > 2 ? 2 : 4);

 public:
  MOE_DEVICE Mainloop(const typename C::Shared& shared, int stage, int warp)
      : shared_(shared),
        stage_(stage),
        warp_(warp),
        atoms_{{shared.weights[stage][0], warp}, {shared.weights[stage][1], warp}} {}

  MOE_DEVICE void multiply(int rows, Sums& sums, Loader<C>& loader) const {
    Part parts[kParts];
    uint4 tokens[kTurns];
    if constexpr (kWeightsAhead) parts[0] = load_part(0);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int first = part * kPartTurns, end = C::kSkips ? first + kPartTurns : kTurns;
#pragma unroll
      for (int turn = first; turn < first + kTokensAhead; ++turn)
        if (C::kSkips || part == 0) tokens[turn] = load_tokens(turn);
      if (const int next = part + kWeightsAhead; next < kParts) parts[next] = load_part(next);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (C::kSkips && group > 0 && 16 * group >= rows) break;
        float partial[2][8];
#pragma unroll
        for (int i = 0; i < 16; ++i) partial[i % 2][i / 2] = kZero;
#pragma unroll
        for (int step = 0; step < kPartSteps; ++step) {
          const int turn = first + group * kPartSteps + step;
          if (const int next = turn + kTokensAhead; next < end) tokens[next] = load_tokens(next);
          copy_in(turn, loader);
#pragma unroll
          for (int i = 0; i < 2 * eights_of(group); ++i) {
            const int subtile = i % 2, eight = i / 2;
            float* its_sums = (C::kInParts ? partial[subtile] : sums[subtile] + 8 * group) + 4 * eight;
            mma_step<typename C::Operand>(parts[part].operands[step][subtile], word(tokens[turn], 2 * eight),
                                          word(tokens[turn], 2 * eight + 1), its_sums);
          }
        }
        if constexpr (C::kInParts) promote(partial, parts[part], group, sums);
      }
    }
  }

 private:
  // Weights that the tensor cores take as they lie.
  struct PlainAtom {
    const uint8_t* first;
    uint32_t chunk;  // this lane's in the first step, swizzled

    MOE_DEVICE PlainAtom(const uint8_t* subtile, int warp) {
      const int row = lane_id() % 8, right = lane_id() / 16, below = lane_id() / 8 % 2;
      first =
          subtile + 128 * (P::kTransposed ? warp / 4 * 64 + 8 * right + row : 16 * warp + 8 * below + row);
      chunk = (P::kTransposed ? warp % 4 * 2 + below : right) ^ row;
    }
    MOE_DEVICE uint4 operand(int step) const {
      if constexpr (!P::kTransposed) return load_matrices(first + 16 * (chunk ^ 2 * step));
      uint4 v;
      const auto* row = reinterpret_cast<const cute::uint128_t*>(first + 16 * 128 * step + 16 * chunk);
      cute::SM75_U16x8_LDSM_T::copy(*row, v.x, v.y, v.z, v.w);
      return v;
    }
  };
  using Atom = std::conditional_t<Format::kDecoded, DecodedAtom<C>, PlainAtom>;

  struct Part {
    uint4 operands[kPartSteps][2];
    float scales[2][2];  // [subtile][row g or g + 8]
  };

  MOE_DEVICE static int eights_of(int group) { return min(kEights - 2 * group, 2); }

  MOE_DEVICE static void copy_in(int turn, Loader<C>& loader) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      if (const int burst = i * kBursts / kCopies; burst * kCopyTurns / kBursts == turn) loader.copy(i);
  }

  MOE_DEVICE Part load_part(int number) const {
    Part part;
#pragma unroll
    for (int i = 0; i < 2 * kPartSteps; ++i)
      part.operands[i / 2][i % 2] = atoms_[i % 2].operand(kPartSteps * number + i / 2);
#pragma unroll
    for (int i = 0; C::kInParts && i < 4; ++i)
      part.scales[i / 2][i % 2] = shared_.scales[stage_].of_row(
          atoms_[i / 2], number * C::kPromotions / kParts, i / 2, warp_, i % 2 * 8);
    return part;
  }

  // Two words of each eight.
  MOE_DEVICE uint4 load_tokens(int turn) const {
    const int group = turn / kPartSteps % kGroups, step = turn / kPartTurns * kPartSteps + turn % kPartSteps;
    const int row = lane_id() % 8 + lane_id() / 16 * 8;
    uint32_t own = 128 * row + 16 * (lane_id() / 8 % 2 + step % kPanelSteps * 2 ^ lane_id() % 8);
    asm("" : "+r"(own));  // or each load would work out its own address
    const uint8_t* first = shared_.tokens[stage_][step / kPanelSteps] + own + 16 * 128 * group;
    if (eights_of(group) == 2) return load_matrices(first);
    uint4 v{};
    cute::SM75_U32x2_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(first), v.x, v.y);
    return v;
  }

  // Of this lane's two tokens among these eight.
  MOE_DEVICE float2 token_scales(int eight) const {
    const auto& scales = shared_.scales[stage_];
    if constexpr (C::kStageAmax) return unpack<bf16>(scales.amax[amax_pair_place(4 * eight + lane_id() % 4)]);
    if constexpr (C::kGroupScales)
      return *reinterpret_cast<const float2*>(scales.tokens +
                                              token_scale_place(8 * eight + lane_id() % 4 * 2));
    return {1.0f, 1.0f};
  }

  MOE_DEVICE void promote(const float (&partial)[2][8], const Part& part, int group, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 8 * eights_of(group); ++i) {
      const int j = i / 2, subtile = i % 2;
      const float2 two = token_scales(2 * group + j / 4);
      const float scale = part.scales[subtile][j / 2 % 2] * (j % 2 ? two.y : two.x);
      float& sum = sums[subtile][8 * group + j];
      sum = fmaf(partial[subtile][j] - kZero, scale, sum);
    }
  }

  const typename C::Shared& shared_;
  const int stage_, warp_;
  const Atom atoms_[2];
};

}  // namespace moe
