// A consumer warpgroup's products for one tile: two atoms of weights by up to kTileN tokens, over all of K.
#pragma once

#include "config.cuh"
#include "wgmma.cuh"

namespace moe {

template <class C>
struct Mainloop {
  using P = typename C::P;
  using Format = typename C::Format;

  static constexpr int kSteps = 4 * C::kPanels;  // wgmmas for each atom and stage

  typename C::Shared& shared;
  const int warp;  // 0 to 7; a warp has rows 16 * warp onwards of both subtiles
  Cursor<C::kStages> stage;

  // Runs the narrowest loop that covers the tile, and calls `finish` on its sums.
  template <int kWidth = 8, class Finish>
  MOE_DEVICE void run(int rows, const Finish& finish) {
    if constexpr (kWidth < C::kTileN) {
      constexpr int kNext = kWidth < 16 ? 16 : kWidth + 16;
      if (rows > kWidth) return run<kNext>(rows, finish);
    }
    float sums[2][kWidth / 2] = {};
    if constexpr (C::kPromote)
      promote<kWidth>(sums);
    else if constexpr (Format::kDecoded && kWidth <= 16)
      decode_for_few<kWidth>(sums);
    else if constexpr (Format::kDecoded)
      decode_and_accumulate<kWidth>(sums);
    else
      accumulate<kWidth>(sums);

    // The tile's last stage is still held.
    const int last = (stage.index ? stage.index : C::kStages) - 1;
    const auto multiply = [&](int i, float scale) { sums[0][i] *= scale, sums[1][i] *= scale; };
    if constexpr (C::kTokenScales) for_each_sum<kWidth>(shared.scales[last].tokens, multiply);
    if constexpr (C::kRowWeights) for_each_sum<kWidth>(shared.scales[last].row_weights, multiply);
    release(last);
    finish(sums);
  }

 private:
  // Hands wgmma the weights of one atom: a descriptor, or fragments decoded from the stage.
  struct DescribedAtom {
    Descriptor first;

    MOE_DEVICE DescribedAtom(const uint8_t* subtile, int warp)
        : first(Descriptor::of(subtile) + warp / 4 * (C::kSubtileBytes / 2)) {}
    MOE_DEVICE Descriptor operand(int step) const { return first + step * (P::kTransposed ? 16 * 128 : 32); }
  };

  template <class F>
  struct DecodedAtom {
    typename F::SharedRow top, bottom;

    MOE_DEVICE DecodedAtom(const uint8_t* subtile, int warp)
        : top(subtile + 2 * warp * C::kEightRowBytes), bottom(subtile + (2 * warp + 1) * C::kEightRowBytes) {}
    MOE_DEVICE uint4 operand(int step) const {
      const uint2 upper = top.decode(step), lower = bottom.decode(step);
      uint4 fragment = {upper.x, lower.x, upper.y, lower.y};
      // Keeps the decode ahead of the arrive.
      asm volatile("" : "+r"(fragment.x), "+r"(fragment.y), "+r"(fragment.z), "+r"(fragment.w));
      return fragment;
    }
  };

  using Atom = std::conditional_t<Format::kDecoded, DecodedAtom<Format>, DescribedAtom>;
  using WeightOperand = std::conditional_t<Format::kDecoded, uint4, Descriptor>;
  template <int kWidth>
  using Mma = Wgmma<typename C::Operand, kWidth, P::kTransposed>;

  MOE_DEVICE Atom atom(int subtile) const { return {shared.weights[stage.index][subtile], warp}; }

  MOE_DEVICE Descriptor tokens(int step) const {
    return Descriptor::of(shared.tokens[stage.index]) + (step / 4 * C::kPanelBytes + step % 4 * 32);
  }

  // Gathered rows are in shared memory when their barrier fires, so like CUTLASS's own cp.async mainloop
  // this has no proxy fence, which would cost up to 1%.
  MOE_DEVICE void wait_until_full() { shared.full[stage.index].wait(stage.phase); }

  // Predicated by hand: a branch between decoded wgmmas makes ptxas serialise them.
  MOE_DEVICE void release(int index, bool wanted = true) {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     cute::cast_smem_ptr_to_uint(&shared.empty[index])),
                 "r"(int{wanted && lane_id() == 0})
                 : "memory");
  }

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

  // Spelt in two ways, or the compiler would keep the first subtile's results, in registers that it does not
  // have.
  MOE_DEVICE static float2 unpack_again(uint32_t pair, int subtile) {
    if (subtile) return unpack<bf16>(pair);
    return {__uint_as_float(__byte_perm(pair, 0, 0x1044)), __uint_as_float(__byte_perm(pair, 0, 0x3244))};
  }

  // Of this lane's row, g or g + 8.
  MOE_DEVICE float block_scale(int part, int subtile, int below) const {
    const int index =
        C::kScaleRows > 1 ? 8 * subtile + warp : 16 * (8 * subtile + warp) + below + lane_id() / 4;
    return P::kBlockScales ? shared.scales[stage.index].weights[part][index] : 1.0f;
  }

  // One batch of wgmmas: kCount steps of both atoms.
  template <int kWidth, int kCount>
  MOE_DEVICE void issue(const Atom (&atoms)[2], int first, float (&sums)[2][kWidth / 2]) const {
    WeightOperand weights[kCount][2];
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) weights[i / 2][i % 2] = atoms[i % 2].operand(first + i / 2);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      Mma<kWidth>::multiply(weights[i / 2][i % 2], tokens(first + i / 2), sums[i % 2], true);
    cute::warpgroup_commit_batch();
  }

  // The tensor cores sum all of K, straight from shared memory, with two stages in flight.
  template <int kWidth>
  MOE_DEVICE void accumulate(float (&sums)[2][kWidth / 2]) {
    Mma<kWidth>::pin(sums[0]), Mma<kWidth>::pin(sums[1]);
#pragma unroll 1
    for (int block = 0, previous = 0; block < C::kBlocks; ++block, previous = stage.index, stage.advance()) {
      wait_until_full();
      issue<kWidth, kSteps>({atom(0), atom(1)}, 0, sums);
      cute::warpgroup_wait<1>();
      release(previous, block > 0);
    }
    cute::warpgroup_wait<0>();
    Mma<kWidth>::pin(sums[0]), Mma<kWidth>::pin(sums[1]);
  }

  // The same from registers: two steps are in flight while the next two are decoded. The loop drains at
  // each stage's end, since ptxas would reserve fragments that cross a back edge for the whole kernel.
  template <int kWidth>
  MOE_DEVICE void decode_and_accumulate(float (&sums)[2][kWidth / 2]) {
    Mma<kWidth>::pin(sums[0]), Mma<kWidth>::pin(sums[1]);
#pragma unroll 1
    for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
      wait_until_full();
      const Atom atoms[] = {atom(0), atom(1)};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        issue<kWidth, 2>(atoms, step, sums);
        if (step > 0) cute::warpgroup_wait<1>();
      }
      cute::warpgroup_wait<0>();
      release(stage.index, block < C::kBlocks - 1);
    }
    Mma<kWidth>::pin(sums[0]), Mma<kWidth>::pin(sums[1]);
  }

  // A wgmma from registers holds its warp scheduler far longer than the mma.sync that does a narrow
  // one's work, and decoding needs those issue slots. Both give the same bits.
  template <int kWidth>
  MOE_DEVICE void decode_for_few(float (&sums)[2][kWidth / 2]) {
#pragma unroll 1
    for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
      wait_until_full();
      const Atom atoms[] = {atom(0), atom(1)};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const int row = lane_id() % 8, chunk = step % 4 * 2 + lane_id() / 8;
        const uint4 weights[][2] = {{atoms[0].operand(step), atoms[0].operand(step + 1)},
                                    {atoms[1].operand(step), atoms[1].operand(step + 1)}};
#pragma unroll
        for (int first = 0; first < kWidth; first += 8) {
          const uint4 eight =
              load_matrices(&shared.tokens[stage.index][step / 4][128 * (first + row) + 16 * (chunk ^ row)]);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            mma_16x8x16<typename C::Operand>(weights[i % 2][i / 2], word(eight, i / 2 * 2),
                                             word(eight, i / 2 * 2 + 1), sums[i % 2] + first / 2);
        }
      }
      // No wgmma has waited for these reads, and the arrive alone would let TMA overtake them.
      cutlass::arch::fence_view_async_shared();
      release(stage.index, block < C::kBlocks - 1);
    }
  }

  // The tensor cores sum kPromoteK columns, which are then scaled and added in fp32. Meanwhile the other
  // consumer has the tensor cores.
  template <int kWidth>
  MOE_DEVICE void promote(float (&sums)[2][kWidth / 2]) {
    constexpr int kBatch = kSteps / C::kPromotions;
#pragma unroll 1
    for (int block = 0; block < C::kBlocks; ++block, stage.advance()) {
      wait_until_full();
      uint4 amax[ceil_div(kWidth, 32)];  // in 16 bits, so that they can stay for both subtiles
#pragma unroll
      for (int turn = 0; turn < 2 * C::kPromotions; ++turn) {
        const int subtile = turn % 2, part = turn / 2;
#pragma unroll
        for (int i = 0; C::kStageAmax && subtile == 0 && i < ceil_div(kWidth, 32); ++i)
          amax[i] = reinterpret_cast<const uint4*>(shared.scales[stage.index].amax)[4 * i + lane_id() % 4];
        WeightOperand weights[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) weights[i] = atom(subtile).operand(part * kBatch + i);
        float partial[kWidth / 2];

        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Mma<kWidth>::multiply(weights[i], tokens(part * kBatch + i), partial, i > 0);
        cute::warpgroup_commit_batch();

        const float scales[] = {block_scale(part, subtile, 0), block_scale(part, subtile, 8)};
        cute::warpgroup_wait<0>();
        Mma<kWidth>::pin(partial);

#pragma unroll
        for (int i = 0; i < kWidth / 2; i += 4) {
          const float2 two =
              C::kStageAmax ? unpack_again(word(amax[i / 16], i / 4 % 4), subtile) : float2{1.0f, 1.0f};
#pragma unroll
          for (int j = i; j < i + 4; ++j)
            sums[subtile][j] =
                fmaf(partial[j], scales[j / 2 % 2] * (j % 2 ? two.y : two.x), sums[subtile][j]);
        }
        Mma<kWidth>::pin(sums[subtile]);
      }
      release(stage.index, block < C::kBlocks - 1);
    }
  }
};

}  // namespace moe
