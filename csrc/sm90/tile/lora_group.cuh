// A CTA makes the deltas of a group: rows with one expert and one adapter. Their bits do not depend on it.
//
// One ring of stages brings first a with the rows, which shrinks them to the rank, and then b. The factors
// come by TMA: beside the tile kernels an SM has so little L1 that its own loads get 20 GB/s from DRAM.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/tensor_map.cuh"
#include "moe/lora.cuh"

namespace moe {

struct GroupArgs : DeltaArgs {
  CUtensorMap a_maps[2];
};

template <class P, int kRank>
class LoraGroup {
 public:
  static constexpr int kRows = 32, kStages = 3;  // rows at most
  using State = Cursor<kStages>;

 private:
  using Element = typename P::Element;
  static constexpr int kRankSteps = ceil_div(kRank, 16), kRankBytes = 2 * kRank, kBudget = 32 << 10;

  // Shrinking. A stage has kDepth columns: swizzled panels of the halves' a, then the rows, padded for the
  // banks.
  static constexpr int kStrips = P::kHalves * kRankSteps, kBlocks = kRows / 8, kLines = 16 * kStrips + kRows;
  static constexpr int kDepth = 512 * kLines <= kBudget ? 256 : 256 * kLines <= kBudget ? 128 : 64;
  static constexpr int kPanels = kDepth / 64, kPanelBytes = 16 * kStrips * 128,
                       kBoxBytes = kPanelBytes / P::kHalves;
  static constexpr int kRowBytes = 2 * kDepth + 16, kRowsAtOnce = kLoraThreads / (kDepth / 8);
  static constexpr int kShrinkSteps = ceil_div(P::kK, kDepth);
  static constexpr int kWarpsDown = cute::min(cute::bit_ceil(unsigned{kStrips}), unsigned{kLoraWarps});
  static constexpr int kWarpsAcross = kLoraWarps / kWarpsDown;
  static constexpr int kWarpStrips = ceil_div(kStrips, kWarpsDown),
                       kWarpBlocks = ceil_div(kBlocks, kWarpsAcross);

  // Expanding. A stage has the rows of b for kSlabs slabs, which are a run of each half's.
  static constexpr int kSlabs = kRank <= 16 ? 32 : kRank <= 32 ? 16 : 8, kRun = 32 * kSlabs / P::kHalves;
  static constexpr int kSteps = kShrinkSteps + ceil_div(P::kChannels, kRun);

 public:
  struct Shared {
    uint8_t stages[kStages][round_up(
        cute::max(kPanels * kPanelBytes + kRows * kRowBytes, 32 * kSlabs * kRankBytes), 1024)];
    Element shrunk[P::kHalves][kRows][16 * kRankSteps + 8];  // a·row
    cutlass::arch::ClusterTransactionBarrier full[kStages];

    // A barrier must follow.
    MOE_DEVICE void prepare() {
      if (threadIdx.x < kStages) full[threadIdx.x].init(1), cutlass::arch::fence_view_async_shared();
    }
  };

  // Past the rank and past K, the maps give zeros.
  static void describe(GroupArgs& args, uint64_t adapters) {
    const auto size = [](int64_t stride, uint64_t count) { return stride ? count : 1; };
    const auto step = [](int64_t stride) -> uint64_t { return stride ? stride : 16; };
    for (int half = 0; half < P::kHalves; ++half)
      if (const Factor& a = args.factors[half].a; a.data)
        args.a_maps[half] = tensor_map<4>(
            a.data, {2 * P::kK, kRank, size(a.expert_stride, P::kExperts), size(a.adapter_stride, adapters)},
            {static_cast<uint64_t>(a.row_stride), step(a.expert_stride), step(a.adapter_stride)},
            {128, 16 * kRankSteps, 1, 1});
  }

  MOE_DEVICE static void prefetch(const GroupArgs& args) {
    if (threadIdx.x < P::kHalves && args.factors[threadIdx.x].a.data)
      cute::prefetch_tma_descriptor(args.a_maps + threadIdx.x);
  }

  MOE_DEVICE LoraGroup(Shared& shared, const GroupArgs& args, int adapter, int expert, int rows)
      : shared_(shared), args_(args), adapter_(adapter), expert_(expert), rows_(rows), warp_(warp_id()) {}

  // Row i is the `LoraRow` `row_of(i)` times `weight_of(i)`, and its deltas are row `places[i]` of all.
  // `used` goes on from group to group, with a barrier between them.
  template <class RowOf, class WeightOf>
  MOE_DEVICE void run(Cursor<kStages>& used, RowOf row_of, WeightOf weight_of, const int* places) const {
    decltype(row_of(0)) rows[kRows / kRowsAtOnce];  // of which this thread copies a chunk in each step
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) rows[i] = row_of(min(my_row(i), rows_ - 1));
    prefetch_b();
    Cursor<kStages> filled = used;
    const auto load_past_a = [&](int step) {
      if (step < kSteps) load_b(filled.index, (step - kShrinkSteps) * kRun);
    };
    const auto wait = [&] { cute::cp_async_wait<kStages - 2>(), __syncthreads(); };

    float sums[kWarpStrips][kWarpBlocks][2][4] = {};  // two chains, since each MMA waits for the one before
#pragma unroll 1
    for (int step = 1 - kStages; step < kShrinkSteps; ++step) {
      if (step >= 0) wait();
      const int ahead = step + kStages - 1;
      ahead < kShrinkSteps ? (load_a(filled.index, ahead), load_rows(filled.index, ahead, rows))
                           : load_past_a(ahead);
      cute::cp_async_fence(), filled.advance();
      if (step >= 0) shrink(arrived(used), sums), used.advance();
    }
    keep(sums, weight_of);
#pragma unroll 1
    for (int step = kShrinkSteps; step < kSteps; ++step) {
      wait();
      load_past_a(step + kStages - 1);
      cute::cp_async_fence(), filled.advance();
      expand(arrived(used), (step - kShrinkSteps) * kSlabs, places), used.advance();
    }
  }

 private:
  MOE_DEVICE static int my_row(int i) { return threadIdx.x / (kDepth / 8) + i * kRowsAtOnce; }
  MOE_DEVICE bool has(int half) const { return !P::kGated || args_.factors[half].a.data; }
  MOE_DEVICE bool issues() const { return warp_ == kLoraWarps - 1 && cute::elect_one_sync(); }
  MOE_DEVICE uint64_t* barrier(int stage) const { return reinterpret_cast<uint64_t*>(shared_.full + stage); }

  MOE_DEVICE const uint8_t* arrived(const Cursor<kStages>& used) const {
    shared_.full[used.index].wait(used.phase);
    return shared_.stages[used.index];
  }

  // By the thread that issues, after a barrier: TMA may then overwrite what others have read or written.
  MOE_DEVICE void expect(int stage, int bytes) const {
    cutlass::arch::fence_view_async_shared();
    shared_.full[stage].arrive_and_expect_tx(bytes);
  }

  MOE_DEVICE bool is_bulk(int half) const {
    return has(half) && args_.factors[half].b.row_stride == kRankBytes;
  }

  // The ring reaches b last, and would wait for DRAM again.
  MOE_DEVICE void prefetch_b() const {
    if (warp_ < P::kHalves && is_bulk(warp_) && lane_id() == 0)
      prefetch_bytes(matrix_of(args_.factors[warp_].b, adapter_, expert_),
                     cute::min(2 * kRun, int{P::kChannels}) * kRankBytes);
  }

  MOE_DEVICE void load_a(int stage, int step) const {
    if (!issues()) return;
    expect(stage, (has(0) + (P::kGated && has(1))) * kPanels * kBoxBytes);
#pragma unroll
    for (int i = 0; i < kPanels * P::kHalves; ++i) {
      const int panel = i / P::kHalves, half = i % P::kHalves;
      if (const Factor& a = args_.factors[half].a; has(half))
        cute::SM90_TMA_LOAD_4D::copy(args_.a_maps + half, barrier(stage), kEvictNormal,
                                     shared_.stages[stage] + i * kBoxBytes, 16 * (step * kPanels + panel), 0,
                                     a.expert_stride ? expert_ : 0, a.adapter_stride ? adapter_ : 0);
    }
  }

  // Past K they must be zero, like a. Rows that do not exist spoil only their own sums.
  template <class Row, int kCount>
  MOE_DEVICE void load_rows(int stage, int step, const Row (&rows)[kCount]) const {
    const uint32_t in_stage = threadIdx.x % (kDepth / 8), chunk = step * (kDepth / 8) + in_stage;
    const bool inside = P::kK % kDepth == 0 || chunk < P::kK / 8;
    uint4 decoded[kCount];
#pragma unroll
    for (int i = 0; !Row::kPlain && i < kCount; ++i) decoded[i] = rows[i].load(inside ? chunk : 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto& target = reinterpret_cast<uint4*>(shared_.stages[stage] + kPanels * kPanelBytes +
                                              my_row(i) * kRowBytes)[in_stage];
      if constexpr (!Row::kPlain)
        target = inside ? decoded[i] : uint4{};
      else if (my_row(i) < rows_)
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            reinterpret_cast<const uint4*>(rows[i].codes)[chunk], target, inside);
    }
  }

  // Channels that do not exist get garbage, which no one stores. Rows with gaps between them are too short
  // for TMA.
  MOE_DEVICE void load_b(int stage, int first_channel) const {
    const uint32_t bytes = min(kRun, P::kChannels - first_channel) * kRankBytes;
    const bool is_issuer = issues();
    if (is_issuer) expect(stage, (is_bulk(0) + (P::kGated && is_bulk(1))) * bytes);
#pragma unroll
    for (int half = 0; half < P::kHalves; ++half) {
      const Factor& b = args_.factors[half].b;
      const uint8_t* source = matrix_of(b, adapter_, expert_) + first_channel * b.row_stride;
      uint8_t* target = shared_.stages[stage] + half * kRun * kRankBytes;
      if (is_bulk(half)) {
        if (is_issuer) cute::SM90_BULK_COPY_G2S::copy(source, barrier(stage), target, bytes);
        continue;
      }
#pragma unroll 1
      for (uint32_t byte = 16 * threadIdx.x; has(half) && byte < bytes; byte += 16 * kLoraThreads)
        cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(
            *reinterpret_cast<const uint4*>(source + byte / kRankBytes * b.row_stride + byte % kRankBytes),
            *reinterpret_cast<uint4*>(target + byte));
    }
  }

  // Calls `visit(i, j, strip, block)` on this warp's MMAs.
  template <class Visit>
  MOE_DEVICE void for_each_mma(Visit visit) const {
#pragma unroll
    for (int n = 0; n < kWarpStrips * kWarpBlocks; ++n) {
      const int i = n / kWarpBlocks, j = n % kWarpBlocks;
      const int strip = warp_ % kWarpsDown + i * kWarpsDown, block = warp_ / kWarpsDown + j * kWarpsAcross;
      if (strip < kStrips && 8 * block < rows_) visit(i, j, strip, block);
    }
  }

  template <class Sums>
  MOE_DEVICE void shrink(const uint8_t* stage, Sums& sums) const {
    for_each_mma([&](int i, int j, int strip, int block) {
      const uint8_t* rows =
          stage + kPanels * kPanelBytes + (8 * block + lane_id() % 8) * kRowBytes + lane_id() / 8 * 16;
      const auto a = [&](int step) {
        const int chunk = step % 4 * 2 + lane_id() / 16;
        return load_matrices(stage + step / 4 * kPanelBytes + (16 * strip + lane_id() % 16) * 128 +
                             16 * (chunk ^ lane_id() % 8));
      };
#pragma unroll
      for (int step = 0; step < kDepth / 16; step += 2) {
        const uint4 eight = load_matrices(rows + 32 * step);
        mma_16x8x16<Element>(a(step), eight.x, eight.y, sums[i][j][0]);
        mma_16x8x16<Element>(a(step + 1), eight.z, eight.w, sums[i][j][1]);
      }
    });
  }

  template <class Sums, class WeightOf>
  MOE_DEVICE void keep(const Sums& sums, WeightOf weight_of) const {
    for_each_mma([&](int i, int j, int strip, int block) {
#pragma unroll
      for (int n = 0; n < 4; ++n)
        if (const int row = 8 * block + lane_id() % 4 * 2 + n % 2; row < rows_)
          shared_.shrunk[strip / kRankSteps][row][strip % kRankSteps * 16 + n / 2 * 8 + lane_id() / 4] =
              Element((sums[i][j][0][n] + sums[i][j][1][n]) * weight_of(row));
    });
  }

  // Here the rows are the MMA's M operand, so that a lane has a run of one row's deltas.
  MOE_DEVICE void expand(const uint8_t* stage, int first_slab, const int* places) const {
    constexpr int kTurns = cute::min(kSlabs / kLoraWarps, 2);  // slabs that a warp has at once
    constexpr int kBatches = kSlabs / (kTurns * kLoraWarps);
#pragma unroll 1
    for (uint32_t job = 0; job / kBatches * 16 < rows_; ++job) {
      const int first_row = job / kBatches * 16, slab = job % kBatches * kTurns * kLoraWarps + warp_;
      float d[kTurns][2][2][4] = {};  // [side][eight channels]
#pragma unroll
      for (int i = 0; i < 2 * kRankSteps; ++i) {
        const int step = i / 2, side = i % 2, half = P::kGated ? side : 0;
        if (!has(half)) continue;
        const Element* ranks = shared_.shrunk[half][first_row + lane_id() % 16];
        const uint4 rows =
            load_matrices(reinterpret_cast<const uint8_t*>(ranks + 16 * step + lane_id() / 16 * 8));
        // Past the rank, the rows hold zeros, and any of b's values will do beside them.
        const int byte = min(32 * step + lane_id() / 16 * 16, kRankBytes - 16);
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          const int channel = Deltas<P>::first_channel(slab + turn * kLoraWarps, side) + lane_id() % 16;
          const uint4 b = load_matrices(stage + (half * kRun + channel) * kRankBytes + byte);
          mma_16x8x16<Element>(rows, b.x, b.z, d[turn][side][0]);
          mma_16x8x16<Element>(rows, b.y, b.w, d[turn][side][1]);
        }
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = first_row + 8 * h + lane_id() / 4;
        if (row >= rows_) break;
        uint4* target = reinterpret_cast<uint4*>(args_.deltas + int64_t{places[row]} * Deltas<P>::kRowBytes) +
                        4 * (first_slab + slab) + lane_id() % 4;
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (first_slab + slab + turn * kLoraWarps < Deltas<P>::kSlabs)
            target[4 * turn * kLoraWarps] = Deltas<P>::packed(d[turn], h);
        }
      }
      __syncwarp();
    }
  }

  Shared& shared_;
  const GroupArgs& args_;
  const int adapter_, expert_, rows_;
  const uint32_t warp_;
};

}  // namespace moe
