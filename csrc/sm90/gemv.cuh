// The layer for a few tokens: two GEMVs that stream weights straight into registers, with no plan.
//
// Every CTA of up routes the tokens for itself; their activations stay in shared memory. A strip is the 16
// weight rows of an m16n8k16 MMA, whose column t is token t. An item is a strip of one chosen expert, and a
// CTA has a run of items. Each is cut along K into splits, which are dealt to the warps and added in a fixed
// order. Down's CTAs have all the experts of their strips, so they also combine.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "args.hpp"
#include "common/projection.cuh"
#include "moe/routing.cuh"

namespace moe {

struct GemvArgs {
  RoutingArgs routing;
  Weights weights;
  const uint8_t* input;  // up: [tokens, K]; down: [pairs, K]
  void* output;          // up: [pairs, channels]; down: [tokens, channels]
  Slot* slots;           // [pairs]: the routing, from up to down
  int tokens;            // at most 8, and at most 32 (token, slot) pairs
  // For up: down's weights, and the bytes between its experts and within one.
  const uint8_t* next_weights;
  int64_t next_stride, next_bytes;
};

// Exact below 2^21, at a fifth of the latency of an integer division.
MOE_DEVICE int quick_div(int dividend, int divisor) { return __fdividef(dividend + 0.5f, divisor); }

// A visit reads an expert once for all the tokens that chose it. Lane p of every warp describes pair p.
template <int kTopK>
class Visits {
 public:
  MOE_DEVICE Visits(int expert, int tokens) : expert_(expert), pairs_(1u << lane_id()) {
    const uint32_t below = pairs_ - 1;
    if (tokens > 1) {
      // A token has one column, so its second choice of an expert is a visit of its own.
      const uint32_t same = __match_any_sync(kAllLanes, expert);
      const bool repeat = same & below & pairs_of(lane_id() / kTopK);
      const uint32_t repeats = __ballot_sync(kAllLanes, repeat);
      if (!repeat) pairs_ = same & ~repeats;
    }
    const uint32_t firsts = __ballot_sync(kAllLanes, expert >= 0 && !(pairs_ & below));
    count = __popc(firsts);
    mine = expert < 0 ? -1 : __popc(firsts & ~pairs_ & (pairs_ - 1));
  }

  MOE_DEVICE uint32_t pairs(int visit) const { return __ballot_sync(kAllLanes, mine == visit); }
  MOE_DEVICE int expert(int visit) const { return __reduce_max_sync(kAllLanes, mine == visit ? expert_ : 0); }

  // Which of a visit's pairs is this token's, or -1.
  MOE_DEVICE static int pair_of(uint32_t pairs, int token) { return __ffs(pairs & pairs_of(token)) - 1; }

  int count, mine;  // mine: -1 if the pair adds nothing

 private:
  MOE_DEVICE static uint32_t pairs_of(int token) {
    return __funnelshift_lc(0, kAllLanes >> (32 - kTopK), token * kTopK);
  }

  int expert_;
  uint32_t pairs_;
};

// A lane loads kUnroll units of each row at once, and K is cut into kSplits. Python lays out the shared
// memory, since it has to know which token counts fit: the strides are in bytes and in floats.
template <class P_, class Router_, bool kDown_, int kUnroll_, int kSplits_, int kInputStride_,
          int kPartialStride_>
struct GemvConfig {
  using P = P_;
  using Router = Router_;
  static constexpr bool kDown = kDown_;
  static constexpr int kUnroll = kUnroll_, kSplits = kSplits_;
  static constexpr int kInputStride = kInputStride_, kPartialStride = kPartialStride_;
  static constexpr int kWarps = kGemvWarps, kThreads = 32 * kWarps;
  static constexpr int kStripChannels = 16 / P::kHalves;  // gated: 8 gate rows, then their 8 up rows
  static constexpr int kStrips = P::kChannels / kStripChannels;
  static constexpr int kUnits = ceil_div(P::kK, P::Format::kUnitK);
  static constexpr int kInputBytes = 2 * kUnits * P::Format::kUnitK;  // of a row, padded to whole units

  MOE_DEVICE static int input_rows(int tokens) { return kDown ? tokens * Router::kTopK : tokens; }

  static_assert((kSplits - 1) * kUnroll < kUnits, "every split has work");
  static_assert(kInputStride >= kInputBytes && kPartialStride >= 16 * kSplits);
};

template <class C>
class GemvWorker {
  using P = typename C::P;
  using Format = typename P::Format;
  using Element = typename P::Element;
  static constexpr int kTopK = C::Router::kTopK, kUnroll = C::kUnroll, kSplits = C::kSplits;
  // Units under one block scale.
  static constexpr int kScaleUnits =
      1 + (P::kBlockScales && P::kBlockK / Format::kUnitK % 2 == 0 && kUnroll % 2 == 0 && C::kUnits % 2 == 0);

 public:
  MOE_DEVICE GemvWorker(const GemvArgs& args, const Slot* slots, const uint8_t* input)
      : args_(args),
        slots_(slots),
        input_(input),
        pair_count_(args.tokens * kTopK),
        visits_(lane_id() < pair_count_ ? slots[lane_id()].expert : -1, args.tokens) {
    const int grains = C::kStrips * (C::kDown ? 1 : visits_.count), grain = C::kDown ? visits_.count : 1;
    const int share = quick_div(grains + gridDim.x - 1, gridDim.x), first = min(share * blockIdx.x, grains);
    const int count = min(share, grains - first);
    first_item_ = first * grain, items_ = count * grain;
    first_strip_ = C::kDown ? first : quick_div(first, visits_.count);
    strips_ = C::kDown ? count : count ? quick_div(first + count - 1, visits_.count) + 1 - first_strip_ : 0;
  }

  // Begins to load a split of an item. False if the CTA has no such task.
  MOE_DEVICE bool start(uint32_t task) {
    if (task / kSplits >= items_) return false;
    const int item = first_item_ + task / kSplits;
    task_ = task, unit_ = task % kSplits * kUnroll, strip_ = quick_div(item, visits_.count);
    const int visit = item - strip_ * visits_.count, expert = visits_.expert(visit);
    pairs_ = visits_.pairs(visit);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int half = P::kGated ? h : 0,
                channel = strip_ * C::kStripChannels + (P::kGated ? 0 : 8 * h) + lane_id() / 4;
      lines_[h] = P::line(args_.weights, expert, half, channel);
      terms_[h] = P::row_terms(args_.weights, expert, half, channel);
      if constexpr (P::kBlockScales) block_scales_[h] = P::block_scales(args_.weights, expert, half, channel);
    }
    return true;
  }

  MOE_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * kUnroll; ++i) {
      const int u = i % kUnroll, h = i / kUnroll;
      if (!exists(u)) continue;
      rows_[u][h].load(lines_[h], unit_ + u);
      if (P::kBlockScales && u % kScaleUnits == 0)
        scales_[u][h] = __ldg(block_scales_[h] + (unit_ + u) * Format::kUnitK / P::kBlockK);
    }
  }

  // Works off the task that has been started and fetched, and all the warp's later ones.
  MOE_DEVICE void run() {
    for (float sums[4] = {};; fetch()) {
      multiply(sums);
      if ((unit_ += kSplits * kUnroll) < C::kUnits) continue;
      keep(sums);
      if (!start(task_ + C::kWarps)) return;
    }
  }

  // Keeps DRAM busy for the 2 us from up's last load to down's first. More would hold up the end of up,
  // which queues behind it. The last visits are those that down reaches last.
  MOE_DEVICE void prefetch_for_down() const {
    constexpr int kBytes = 2048;  // for each warp
    const int warp = blockIdx.x * C::kWarps + warp_id();
    const int warps_per_visit = quick_div(gridDim.x * C::kWarps, visits_.count / 2 + 1) + 1;
    const int back = quick_div(warp, warps_per_visit), offset = (warp - back * warps_per_visit) * kBytes;
    const uint8_t* start = args_.next_weights + visits_.expert(visits_.count - 1 - back) * args_.next_stride;
    if (back < visits_.count && offset + kBytes <= args_.next_bytes && lane_id() == 0)
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start + offset),
                   "n"(kBytes), "l"(kEvictFirst));
  }

  // A lane has one pair, and a warp one channel at a time.
  MOE_DEVICE void store_activated() const {
    for (int i = warp_id(); i < strips_ * C::kStripChannels; i += C::kWarps) {
      const int strip = i / C::kStripChannels, row = i % C::kStripChannels, pair = lane_id();
      const uint32_t item = (first_strip_ + strip) * visits_.count + visits_.mine - first_item_;
      if (visits_.mine < 0 || item >= items_) continue;
      const float first = total(strip, pair, row);
      const float value = P::kGated ? P::activate(first, total(strip, pair, row + 8)) : P::activate(first);
      static_cast<Element*>(args_.output)[pair * P::kChannels + first_strip_ * C::kStripChannels + i] =
          Element(value);
    }
  }

  MOE_DEVICE void store_combined() const {
    for (int token = warp_id() % 8, i = warp_id() / 8 * 32 + lane_id();
         token < args_.tokens && i < 16 * strips_; i += C::kWarps / 8 * 32) {
      float sum = 0.0f;
#pragma unroll
      for (int pair = token * kTopK, slot = 0; slot < kTopK; ++slot, ++pair) {
        const float added =
            fmaf(C::Router::kWeightInput ? 1.0f : slots_[pair].weight, total(i / 16, pair, i % 16), sum);
        sum = slots_[pair].expert < 0 ? sum : added;
      }
      static_cast<Element*>(args_.output)[token * P::kChannels + 16 * first_strip_ + i] = Element(sum);
    }
  }

 private:
  MOE_DEVICE bool exists(int u) const { return C::kUnits % kUnroll == 0 || unit_ + u < C::kUnits; }

  // [strip of this CTA][pair][16 rows of each split], after the input.
  MOE_DEVICE float* partials(int strip, int pair) const {
    const uint8_t* first = input_ + C::input_rows(args_.tokens) * C::kInputStride;
    return reinterpret_cast<float*>(const_cast<uint8_t*>(first)) +
           (strip * pair_count_ + pair) * C::kPartialStride;
  }

  MOE_DEVICE float total(int strip, int pair, int row) const {
    float sum = partials(strip, pair)[row];
#pragma unroll
    for (int split = 1; split < kSplits; ++split) sum += partials(strip, pair)[16 * split + row];
    return sum;
  }

  // Columns 32 * index onwards of a unit, in the order in which the format's lanes hold them.
  MOE_DEVICE static uint4 token_fragments(const uint8_t* unit, int index) {
    if constexpr (Format::kRun == 4) {
      const uint2* runs = reinterpret_cast<const uint2*>(unit + 64 * index) + lane_id() % 4;
      return {runs[0].x, runs[0].y, runs[4].x, runs[4].y};
    }
    if constexpr (Format::kRun > 4)
      return *reinterpret_cast<const uint4*>(unit + lane_id() % 4 * 2 * Format::kRun + 16 * index);
    return load_matrices(unit + 64 * index + lane_id() / 8 * 16);
  }

  // Columns without a token take any row.
  MOE_DEVICE void multiply(float (&sums)[4]) const {
    const int pair = max(visits_.pair_of(pairs_, Format::kRun > 2 ? lane_id() / 4 : lane_id() % 8), 0);
    const uint8_t* row =
        input_ + (C::kDown ? pair : pair / kTopK) * C::kInputStride + unit_ * 2 * Format::kUnitK;
    float partial[4] = {};
    float (&d)[4] = P::kBlockScales ? partial : sums;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (!exists(u)) break;
#pragma unroll
      for (int index = 0; index < Format::kUnitK / 32; ++index) {
        const uint4 tokens = token_fragments(row + u * 2 * Format::kUnitK, index);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 top = rows_[u][0].decode(2 * index + i), bottom = rows_[u][1].decode(2 * index + i);
          mma_16x8x16<Element>({top.x, bottom.x, top.y, bottom.y}, word(tokens, 2 * i),
                               word(tokens, 2 * i + 1), d);
        }
      }
      if (P::kBlockScales && (u + 1) % kScaleUnits == 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i] = fmaf(partial[i], scales_[u + 1 - kScaleUnits][i / 2], sums[i]), partial[i] = 0.0f;
      }
    }
  }

  // Moves a finished task's sums to shared memory. The first split brings the bias.
  MOE_DEVICE void keep(float (&sums)[4]) const {
    const int split = task_ % kSplits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int pair = visits_.pair_of(pairs_, lane_id() % 4 * 2 + i % 2); pair >= 0) {
        const float sum = !C::kDown && C::Router::kWeightInput ? sums[i] * slots_[pair].weight : sums[i];
        partials(strip_ - first_strip_, pair)[16 * split + i / 2 * 8 + lane_id() / 4] =
            split ? terms_[i / 2].scaled(sum) : terms_[i / 2].apply(sum);
      }
      sums[i] = 0.0f;
    }
  }

  const GemvArgs& args_;
  const Slot* slots_;
  const uint8_t* input_;  // [input rows][kInputStride]
  const int pair_count_;
  const Visits<kTopK> visits_;
  int first_item_, items_, first_strip_, strips_;

  // The warp's task, and the units of it that are in flight, for the rows g (0) and g + 8 (1) of each lane.
  uint32_t task_, unit_, strip_, pairs_;
  const uint8_t* lines_[2];
  const float* block_scales_[2];
  typename P::RowTerms terms_[2];
  typename Format::GlobalRow rows_[kUnroll][2];
  float scales_[kUnroll][2];
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void gemv_kernel(const __grid_constant__ GemvArgs args) {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  constexpr int kRowBytes = 2 * C::P::kK, kTopK = C::Router::kTopK;
  extern __shared__ __align__(16) uint8_t input[];
  __shared__ Slot slots[32];
  __shared__ uint64_t input_arrived;
  const int rows = C::input_rows(args.tokens), warp = warp_id();

  // Up has published the routing before it releases down, so down loads weights while up ends.
  if (C::kDown && warp == 1 && lane_id() < args.tokens * kTopK)
    slots[lane_id()] = bit_cast<Slot>(__ldcg(reinterpret_cast<const int2*>(args.slots) + lane_id()));
  if (threadIdx.x == 0) {
    Barrier::init(&input_arrived, 1);
    Barrier::arrive_and_expect_tx(&input_arrived, rows * kRowBytes);
    cutlass::arch::fence_view_async_shared();
  }
  // Past K, inputs must be zero like the weights.
  for (int byte = kRowBytes; byte < C::kInputBytes && threadIdx.x < rows; byte += 16)
    *reinterpret_cast<uint4*>(input + threadIdx.x * C::kInputStride + byte) = {};
  __syncthreads();

  const auto copy_input = [&] {
    wait_for_predecessor();
#pragma unroll 1
    for (int row = C::kWarps - 1 - warp; row < rows; row += C::kWarps) {  // the first warps route
      if (cute::elect_one_sync())
        cute::SM90_BULK_COPY_G2S::copy(args.input + row * kRowBytes, &input_arrived,
                                       input + row * C::kInputStride, kRowBytes);
    }
  };
  const bool publishes = !C::kDown && blockIdx.x == gridDim.x - 1;  // the CTA with the least work
  if constexpr (!C::kDown) {
    copy_input();
    if (warp < args.tokens) {
      const Slot slot = C::Router::route(args.routing, warp);
      if (lane_id() < kTopK) slots[warp * kTopK + lane_id()] = slot;
      if (lane_id() < kTopK && publishes) args.slots[warp * kTopK + lane_id()] = slot;
    }
    __syncthreads();
  }

  GemvWorker<C> worker(args, slots, input);
  const bool busy = worker.start(warp);
  if (busy) worker.fetch();
  if (publishes) __threadfence(), __syncthreads();
  release_successor();
  if constexpr (C::kDown) copy_input();
  Barrier::wait(&input_arrived, 0);
  if (busy) worker.run();
  __syncthreads();
  if constexpr (C::kDown) {
    worker.store_combined();
  } else {
    worker.prefetch_for_down();
    worker.store_activated();
  }
}

template <class C>
struct GemvLaunch {
  static void load() { allow_shared_memory(gemv_kernel<C>, 220 * 1024); }

  static void run(const GemvArgs& args, size_t shared_bytes, const Device& device) {
    launch(gemv_kernel<C>, {device.sms, C::kThreads, shared_bytes}, device, args);
  }
};

}  // namespace moe
