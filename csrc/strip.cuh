// The layer for a few tokens: two launches that stream weights straight into registers, with no plan.
//
// Every CTA routes the tokens for itself and keeps their activations in shared memory. A visit is an
// expert with up to eight of its (token, slot) pairs, the columns of an m16n8k16 MMA. An item is a strip
// of 16 weight rows in one visit. A CTA has a run of items; each is cut along K into segments, which are
// dealt to the warps and added in a fixed order. Down's CTAs have whole strips, so they also combine.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "launch.cuh"
#include "projection.cuh"
#include "routing.cuh"

namespace moe {

constexpr int kMaxStripPairs = 128;

struct StripArgs {
  RoutingArgs routing;
  Weights weights;
  const uint8_t* input;  // up: [tokens, K]; down: [pairs, K]
  void* output;          // up: [pairs, channels]; down: [tokens, channels]
  int tokens;
  int segments;  // depends on the token count alone, so a token's bits do not depend on the others' values
};

struct Visits {
  alignas(16) int16_t expert_of_pair[kMaxStripPairs];
  float weight_of_pair[kMaxStripPairs];
  uint8_t visit_of_pair[kMaxStripPairs];
  int16_t expert[kMaxStripPairs];
  alignas(8) int8_t pairs[kMaxStripPairs][8];  // -1 in unused columns
  uint32_t leaders[kMaxStripPairs / 32];       // bit p: pair p is a visit's first

  // Returns the number of visits.
  template <class Router, int kWarps>
  MOE_DEVICE int build(const RoutingArgs& routing, int tokens) {
    const int pair = threadIdx.x, count = tokens * Router::kTopK;
    if (pair < kMaxStripPairs) reinterpret_cast<int64_t*>(pairs)[pair] = -1;
    for (int token = warp_id(); token < tokens; token += kWarps) {
      const Slot slot = Router::route(routing, token);
      if (lane_id() < Router::kTopK) {
        expert_of_pair[token * Router::kTopK + lane_id()] = slot.expert;
        weight_of_pair[token * Router::kTopK + lane_id()] = slot.weight;
      }
    }
    __syncthreads();

    const int mine = pair < count ? expert_of_pair[pair] : -1;
    int column = 0, leader = pair;
    if (pair < kMaxStripPairs) {
      for (int first = 0; mine >= 0 && first < pair; first += 8) {
        const uint4 eight = *reinterpret_cast<const uint4*>(expert_of_pair + first);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const bool same = first + i < pair && (word(eight, i / 2) >> i % 2 * 16 & 0xffff) == mine;
          if (same && column++ % 8 == 0) leader = first + i;
        }
      }
      if ((column %= 8) == 0) leader = pair;
      leaders[pair / 32] = __ballot_sync(kAllLanes, mine >= 0 && column == 0);
    }
    __syncthreads();

    if (mine >= 0) {
      const int visit = leaders_before(leader);
      visit_of_pair[pair] = visit, pairs[visit][column] = pair;
      if (column == 0) expert[visit] = mine;
    }
    __syncthreads();
    return leaders_before(kMaxStripPairs);
  }

 private:
  MOE_DEVICE int leaders_before(int pair) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kMaxStripPairs / 32; ++i)
      count += __popc(leaders[i] & __funnelshift_lc(kAllLanes, 0, max(pair - 32 * i, 0)));
    return count;
  }
};

// `Shape` is generated: kWarps, kBatch (units of each row that a lane loads at once) and kCtasPerSm.
template <class P, class Router, class Shape, bool kDown>
struct StripGemm {
  using Format = typename P::Format;
  using Element = typename P::Element;
  using Mma = std::conditional_t<std::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;

  static constexpr int kWarps = Shape::kWarps, kThreads = 32 * kWarps, kBatch = Shape::kBatch,
                       kCtasPerSm = Shape::kCtasPerSm;
  static constexpr int kStripChannels = 16 / P::kHalves;  // gated: 8 gate rows, then their 8 up rows
  static constexpr int kStrips = P::kChannels / kStripChannels;
  static constexpr int kUnits = ceil_div(P::kK, Format::kUnitK);
  static constexpr int kInputStride =
      2 * kUnits * Format::kUnitK + 16;  // bytes; the 16 spread rows over the banks
  static constexpr int kMaxSharedBytes = 220 * 1024;

  __host__ __device__ static int input_rows(int tokens) { return kDown ? tokens * Router::kTopK : tokens; }

  static void load();
  static void run(const StripArgs& args, const Device& device);

  const StripArgs& args;
  Visits& visits;
  uint8_t* input;   // [input rows][kInputStride]
  float* partials;  // [strip of this CTA][pair][segment][16 rows]
  uint32_t visit_count, first_item, items, first_strip;

  // What a warp has in flight: kBatch units of its task, for the rows g (0) and g + 8 (1) of each lane.
  struct Batch {
    uint32_t task, unit, strip, visit;
    const uint8_t* lines[2];
    const float* block_scales[2];
    typename P::RowTerms terms[2];
    typename Format::StripRow rows[kBatch][2];
    float scales[kBatch][2];
  };

  MOE_DEVICE void share_out() {
    const uint32_t grains = kDown ? kStrips : kStrips * visit_count, grain = kDown ? visit_count : 1;
    const uint32_t first = grains * blockIdx.x / gridDim.x, last = grains * (blockIdx.x + 1) / gridDim.x;
    first_item = first * grain, items = (last - first) * grain;
    first_strip = kDown ? first : first / max(visit_count, 1u);
  }

  MOE_DEVICE bool start_task(Batch& batch, uint32_t task) const {
    const uint32_t item = task >> (__ffs(args.segments) - 1);
    if (item >= items) return false;
    batch.task = task, batch.unit = (task & (args.segments - 1)) * kBatch;
    batch.strip = (first_item + item) / visit_count, batch.visit = (first_item + item) % visit_count;
    const int expert = visits.expert[batch.visit];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int half = P::kGated ? h : 0,
                channel = batch.strip * kStripChannels + (P::kGated ? 0 : 8 * h) + lane_id() / 4;
      batch.lines[h] = P::line(args.weights, expert, half, channel);
      batch.terms[h] = P::row_terms(args.weights, expert, half, channel);
      if constexpr (P::kBlockScales)
        batch.block_scales[h] = P::block_scales(args.weights, expert, half, channel);
    }
    return true;
  }

  // Units under one block scale, where a batch holds whole blocks.
  static constexpr int kScaleUnits =
      P::kBlockScales && P::kBlockK / Format::kUnitK % 2 == 0 && kBatch % 2 == 0 && kUnits % 2 == 0 ? 2 : 1;

  MOE_DEVICE static bool exists(uint32_t unit) { return kUnits % kBatch == 0 || unit < kUnits; }

  MOE_DEVICE void fetch(Batch& batch) const {
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int u = i % kBatch, h = i / kBatch;
      if (!exists(batch.unit + u)) continue;
      batch.rows[u][h].load(batch.lines[h], batch.unit + u);
      if (P::kBlockScales && u % kScaleUnits == 0)
        batch.scales[u][h] = __ldg(batch.block_scales[h] + (batch.unit + u) * Format::kUnitK / P::kBlockK);
    }
  }

  // Columns 32 * index onwards of a unit, in the order in which the format's lanes hold them.
  MOE_DEVICE static uint4 token_fragments(const uint8_t* unit, int index) {
    uint4 v;
    if constexpr (Format::kRun == 2) {
      cute::SM75_U32x4_LDSM_N::copy(
          *reinterpret_cast<const cute::uint128_t*>(unit + 64 * index + lane_id() / 8 * 16), v.x, v.y, v.z,
          v.w);
    } else {
      v = *reinterpret_cast<const uint4*>(unit + lane_id() % 4 * 2 * Format::kRun + 16 * index);
    }
    return v;
  }

  // Sum 2h + b of lane 4g + t is row g + 8h, column 2t + b.
  MOE_DEVICE void multiply(const Batch& batch, float (&sums)[4]) const {
    const int pair = max(visits.pairs[batch.visit][Format::kRun == 2 ? lane_id() % 8 : lane_id() / 4], 0);
    const uint8_t* row =
        input + (kDown ? pair : pair / Router::kTopK) * kInputStride + batch.unit * 2 * Format::kUnitK;
    float partial[4] = {};
    float (&d)[4] = P::kBlockScales ? partial : sums;
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (!exists(batch.unit + u)) break;
#pragma unroll
      for (int index = 0; index < Format::kUnitK / 32; ++index) {
        const uint4 tokens = token_fragments(row + u * 2 * Format::kUnitK, index);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 top = batch.rows[u][0].decode(2 * index + i),
                      bottom = batch.rows[u][1].decode(2 * index + i);
          Mma::fma(d[0], d[1], d[2], d[3], top.x, bottom.x, top.y, bottom.y, word(tokens, 2 * i),
                   word(tokens, 2 * i + 1), d[0], d[1], d[2], d[3]);
        }
      }
      if (P::kBlockScales && (u + 1) % kScaleUnits == 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i] = fmaf(partial[i], batch.scales[u + 1 - kScaleUnits][i / 2], sums[i]), partial[i] = 0.0f;
      }
    }
  }

  MOE_DEVICE float* partials_of(int strip, int pair) const {
    return partials + (strip * args.tokens * Router::kTopK + pair) * args.segments * 16;
  }

  MOE_DEVICE void end_task(const Batch& batch, float (&sums)[4]) const {
    const int segment = batch.task & (args.segments - 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int pair = visits.pairs[batch.visit][lane_id() % 4 * 2 + i % 2]; pair >= 0) {
        const float sum = !kDown && Router::kWeightInput ? sums[i] * visits.weight_of_pair[pair] : sums[i];
        const auto& terms = batch.terms[i / 2];
        partials_of(batch.strip - first_strip, pair)[16 * segment + i / 2 * 8 + lane_id() / 4] =
            segment ? terms.scaled(sum) : terms.apply(sum);
      }
      sums[i] = 0.0f;
    }
  }

  MOE_DEVICE float total(int strip, int pair, int row) const {
    float sum = 0.0f;
#pragma unroll 4
    for (int segment = 0; segment < args.segments; ++segment)
      sum += partials_of(strip, pair)[16 * segment + row];
    return sum;
  }

  MOE_DEVICE void store_activated() const {
    const uint32_t pairs = args.tokens * Router::kTopK,
                   strips = items ? (first_item + items - 1) / visit_count + 1 - first_strip : 0;
    for (uint32_t i = threadIdx.x; i < strips * pairs * kStripChannels; i += kThreads) {
      const uint32_t row = i % kStripChannels, pair = i / kStripChannels % pairs,
                     strip = i / kStripChannels / pairs;
      const uint32_t item = (first_strip + strip) * visit_count + visits.visit_of_pair[pair];
      if (visits.expert_of_pair[pair] < 0 || item - first_item >= items) continue;
      const float value = P::kGated ? P::activate(total(strip, pair, row), total(strip, pair, row + 8))
                                    : P::activate(total(strip, pair, row));
      static_cast<Element*>(args.output)[pair * P::kChannels + (first_strip + strip) * kStripChannels + row] =
          Element(value);
    }
  }

  MOE_DEVICE void store_combined() const {
    const uint32_t strips = kStrips * (blockIdx.x + 1) / gridDim.x - first_strip;
    for (uint32_t i = threadIdx.x; i < strips * args.tokens * 16; i += kThreads) {
      const uint32_t row = i % 16, token = i / 16 % args.tokens, strip = i / 16 / args.tokens;
      float sum = 0.0f;
#pragma unroll
      for (int slot = 0; slot < Router::kTopK; ++slot) {
        const int pair = token * Router::kTopK + slot;
        const float added =
            fmaf(Router::kWeightInput ? 1.0f : visits.weight_of_pair[pair], total(strip, pair, row), sum);
        if (visits.expert_of_pair[pair] >= 0) sum = added;
      }
      static_cast<Element*>(args.output)[token * P::kChannels + (first_strip + strip) * 16 + row] =
          Element(sum);
    }
  }
};

template <class Gemm, class P, class Router, bool kDown>
__global__ __launch_bounds__(Gemm::kThreads,
                             Gemm::kCtasPerSm) void strip_kernel(const __grid_constant__ StripArgs args) {
  extern __shared__ __align__(16) uint8_t strip_memory[];
  __shared__ Visits visits;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  __shared__ uint64_t input_arrived;
  const int rows = Gemm::input_rows(args.tokens);
  Gemm gemm{args, visits, strip_memory, reinterpret_cast<float*>(strip_memory + rows * Gemm::kInputStride)};

  if (threadIdx.x == 0) {
    Barrier::init(&input_arrived, 1);
    Barrier::arrive_and_expect_tx(&input_arrived, rows * 2 * P::kK);
    cutlass::arch::fence_view_async_shared();
  }
  // Past K, inputs must be zero like the weights.
  for (int byte = 2 * P::kK; byte < Gemm::kInputStride - 16 && threadIdx.x < rows; byte += 16)
    *reinterpret_cast<uint4*>(gemm.input + threadIdx.x * Gemm::kInputStride + byte) = {};
  __syncthreads();

  const auto copy_input = [&] {
    wait_for_predecessor();
    release_successor();
    // The last warps first, since the first ones route.
    for (int row = Gemm::kWarps - 1 - warp_id(); row < rows; row += Gemm::kWarps) {
      if (cute::elect_one_sync())
        cute::SM90_BULK_COPY_G2S::copy(args.input + row * 2 * P::kK, &input_arrived,
                                       gemm.input + row * Gemm::kInputStride, 2 * P::kK);
    }
  };

  // Up releases down after its own wait, so down may route, and load its first weights, while up runs.
  if constexpr (!kDown) copy_input();
  gemm.visit_count = visits.build<Router, Gemm::kWarps>(args.routing, args.tokens);
  gemm.share_out();
  typename Gemm::Batch batch;
  bool busy = gemm.start_task(batch, warp_id());
  if (busy) gemm.fetch(batch);
  if constexpr (kDown) copy_input();
  Barrier::wait(&input_arrived, 0);

  float sums[4] = {};
  while (busy) {
    gemm.multiply(batch, sums);
    batch.unit += args.segments * Gemm::kBatch;
    if (batch.unit >= Gemm::kUnits) {
      gemm.end_task(batch, sums);
      if (!gemm.start_task(batch, batch.task + Gemm::kWarps)) break;
    }
    gemm.fetch(batch);
  }
  __syncthreads();
  if constexpr (kDown)
    gemm.store_combined();
  else
    gemm.store_activated();
}

template <class P, class Router, class Shape, bool kDown>
void StripGemm<P, Router, Shape, kDown>::load() {
  allow_shared_memory(strip_kernel<StripGemm, P, Router, kDown>, kMaxSharedBytes);
}

template <class P, class Router, class Shape, bool kDown>
void StripGemm<P, Router, Shape, kDown>::run(const StripArgs& args, const Device& device) {
  const size_t strips = ceil_div(kStrips, device.sms) + !kDown;  // the most that a CTA touches
  const size_t bytes =
      input_rows(args.tokens) * kInputStride + strips * args.tokens * Router::kTopK * args.segments * 64;
  launch(strip_kernel<StripGemm, P, Router, kDown>, {device.sms, kThreads, bytes}, device, args);
}

}  // namespace moe
