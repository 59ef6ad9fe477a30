// The whole layer behind one C call: lays out the scratch and launches the kernels.
#pragma once

#include <algorithm>
#include <array>

#include "args.hpp"
#include "deltas.cuh"
#include "family.cuh"
#include "gemv/deltas.cuh"
#include "gemv/kernel.cuh"
#include "moe/batches.cuh"
#include "moe/norm.cuh"
#include "moe/plan.cuh"

namespace moe {

// Down, and the combine unless down has done it.
template <class C>
struct DownGemm {
  using Router = typename C::Router;
  using Element = typename C::P::Element;
  using Separate = std::conditional_t<Router::kNorm, NormedCombine<Router, Element, C::P::kChannels>,
                                      Combine<Router, Element, C::P::kChannels, C::kSplits>>;
  static_assert(!Router::kNorm || (!C::kCombines && C::kSplits == 1), "a norm needs whole rows");
  static_assert(!Router::kShared || (!Router::kNorm && C::kSplits == 1));

  static void load() { TileGemm<C>::load(), Separate::load(); }

  static void run(const TileArgs& args, const LayerArgs& layer) {
    TileGemm<C>::run(args, layer);
    if constexpr (Router::kNorm)
      Separate::run({args.combine, args.ends, layer.norm}, layer);
    else if (!C::kCombines)
      Separate::run(args.combine, layer);
  }
};

// Down for batched rows, which writes the result itself.
template <class C>
struct BatchedDownGemm {
  using Norm = NormBatches<C::P::kExperts, typename C::P::Element, C::P::kChannels>;
  static_assert(!C::kCombines && C::kSplits == 1);

  static void load() {
    TileGemm<C>::load();
    if constexpr (C::Router::kNorm) Norm::load();
  }

  static void run(TileArgs args, const LayerArgs& layer) {
    args.output = layer.out, args.capacity = layer.batches.capacity;
    TileGemm<C>::run(args, layer);
    if constexpr (C::Router::kNorm) Norm::run(args.combine.out, layer.batches, layer.norm, layer);
  }
};

// What up and down both need. The `output` is h.
template <class Up, class Down>
TileArgs between_gemms(const int* ends, size_t rows, int* rows_done, Scratch& scratch) {
  constexpr int kBytes = sizeof(typename Up::Format::Operand);
  TileArgs args{};
  args.ends = ends, args.rows = rows, args.output = scratch.take<uint8_t>(rows * Down::kK * kBytes);
  args.rows_done = rows_done, args.done_per_row = kTileConsumers * ceil_div(Up::kRows, kTileRows);
  args.amax_stride = round_up(rows + Up::kExperts + 1, 2);
  args.amax = scratch.take<bf16>(kBytes == 1 ? args.amax_stride * ceil_div(Down::kK, kQuantGroup) : 0);
  return args;
}

// A shared expert's own tiles: batched rows, of one expert. Up runs beside the routed experts', and
// down follows it as soon as it can.
template <class UpConfig, class DownConfig>
struct SharedTiles {
  using Up = typename UpConfig::P;
  using Down = typename DownConfig::P;

  static void load() { TileGemm<UpConfig>::load(), TileGemm<DownConfig>::load(); }

  static void run(const LayerArgs& args, const Plan& plan, const int* ends, int* rows_done, uint8_t* y,
                  Scratch& scratch) {
    TileArgs up = between_gemms<Up, Down>(ends, plan.tokens, rows_done, scratch);
    up.short_fetches = args.schedule.short_fetches;
    TileArgs down = up;
    up.weights = args.shared.w13, up.static_output_scale = args.shared.w2.input_scale;
    up.tokens = UpConfig::kQuantized ? plan.quantized : args.x, up.token_scales = {plan.token_scale};
    launch_tiles<UpConfig>(up, args);
    down.weights = args.shared.w2, down.tokens = up.output, down.output = y;
    launch_tiles<DownConfig>(down, args);
  }

 private:
  template <class C>
  static void launch_tiles(TileArgs args, const Device& device) {
    const int64_t tiles = ceil_div(args.rows, C::kTileN) * C::kWeightTiles;
    args.weights_read_once = args.rows <= C::kTileN;
    TileGemm<C>::run(args, {device.stream, std::min(tiles, device.sms)});
  }
};

template <class Down_>
struct NoSharedTiles {
  using Down = Down_;

  static void load() {}
};

// After the projections come the `Variants` of their kernels.
template <class Router, class Up, class Down, class TiledUp, class TiledDown, class GemvUp, class GemvDown,
          class Shared = NoSharedTiles<Down>>
struct Layer {
  using Slots = AllSlots<Router>;
  static constexpr int kHidden = Up::kK, kIntermediate = Down::kK;
  static constexpr int kDownTiles = ceil_div(kHidden, kTileRows);
  using Element = typename Up::Element;
  using Operand = typename Up::Format::Operand;
  static constexpr bool kRoundsTokens = sizeof(Operand) == 1 && !Router::kFp8Group,
                        kLora = Router::kLoraRank > 0;
  using Route =
      std::conditional_t<Router::kBatched, BatchPlanner<Router, Element, Operand, kRoundsTokens * kHidden>,
                         Planner<Slots, Element, Operand, kHidden, kRoundsTokens>>;

  static void load() {
    Route::load(), TiledUp::load(), TiledDown::load(), GemvUp::load(), GemvDown::load(), Shared::load();
    if constexpr (kLora) {
      SortedDeltaLaunch<Up, Router, false>::load(), SortedDeltaLaunch<Down, Router, true>::load();
      PairDeltaLaunch<Up, Router, false>::load(), PairDeltaLaunch<Down, Router, true>::load();
    }
  }

  static void run(const LayerArgs& args) {
    (args.schedule.gemv ? run_gemv : run_tiles)(args, args.schedule, {args.scratch, args.scratch_bytes});
  }

 private:
  // Those that are polled keep out of the others' cache line.
  struct Progress {
    int tiles_taken[2], shares_taken[2];  // by up and by down, and by the kernels for their deltas
    alignas(128) int rows_done[Router::kExperts + Router::kShared];
    alignas(128) int sweeps_done[kDownTiles];
  };

  // Of up or down. Its `deltas` are null if no adapter touches that.
  template <bool kDown>
  static DeltaArgs delta_args(const LayerArgs& args, const uint8_t* input, size_t rows, Scratch& scratch) {
    using P = std::conditional_t<kDown, Down, Up>;
    DeltaArgs deltas{
        {kDown ? args.lora.down : args.lora.gate, kDown ? Factors{} : args.lora.up}, input, args.x_scale};
    if (deltas.factors[0].a.data || deltas.factors[1].a.data)
      deltas.deltas = scratch.take<uint8_t>(rows * Deltas<P>::kRowBytes);
    return deltas;
  }

  template <bool kDown>
  static void adapt(GemvArgs& gemv, const LayerArgs& args, Scratch& scratch) {
    if constexpr (kLora) {
      const PairDeltaArgs deltas{delta_args<kDown>(args, gemv.input, gemv.round_pairs, scratch), args.routing,
                                 gemv.choices};
      if ((gemv.deltas = deltas.deltas))
        PairDeltaLaunch<std::conditional_t<kDown, Down, Up>, Router, kDown>::run(deltas, gemv.tokens, args);
    }
  }

  template <bool kDown>
  static void adapt(TileArgs& gemm, const Plan& plan, const LayerArgs& args, Scratch& scratch) {
    if constexpr (kLora) {
      const int rows = gemm.rows;
      SortedDeltaArgs deltas{{delta_args<kDown>(args, kDown ? gemm.tokens : args.x, rows, scratch)},
                             plan.ends,
                             plan.adapter_of_row,
                             plan.any_adapter,
                             rows};
      deltas.shares_taken = reinterpret_cast<Progress*>(plan.progress)->shares_taken + kDown;
      deltas.token_of_row = plan.token_of_row, deltas.row_weights = plan.row_weight;
      deltas.rows_done = gemm.rows_done, deltas.done_per_row = gemm.done_per_row;
      deltas.amax = reinterpret_cast<const __nv_bfloat16*>(gemm.amax), deltas.amax_stride = gemm.amax_stride;
      deltas.static_scale = args.w2.input_scale;
      gemm.adapter_of_row = plan.adapter_of_row, gemm.any_adapter = plan.any_adapter;
      if ((gemm.deltas = deltas.deltas))
        SortedDeltaLaunch<std::conditional_t<kDown, Down, Up>, Router, kDown>::run(
            deltas, args.routing.lora_ids.adapters, args);
    }
  }

  // Up's and down's, for tokens with `top_k` experts like these.
  template <class ItsDown>
  static std::array<GemvArgs, 2> gemv_args(const LayerArgs& args, const Weights& w13, const Weights& w2,
                                           int top_k, int round_pairs, Scratch& scratch) {
    const int tokens = args.tokens;
    Choices* choices = scratch.take<Choices>(1);
    uint8_t* h = scratch.take<uint8_t>(2 * tokens * top_k * ItsDown::kK);
    GemvArgs up{args.routing, w13, args.x, h, choices, tokens, round_pairs};
    up.token_scales = args.x_scale;
    up.next_weights = w2.data, up.next_stride = ItsDown::kExpertStride;
    up.next_bytes = ItsDown::kExpertBytes;
    return {up, {args.routing, w2, h, args.out, choices, tokens, round_pairs}};
  }

  static void run_gemv(const LayerArgs& args, const Schedule& schedule, Scratch scratch) {
    auto [up, down] = gemv_args<Down>(args, args.w13, args.w2, Router::kTopK, schedule.round_pairs, scratch);
    const auto shared = gemv_args<typename Shared::Down>(args, args.shared.w13, args.shared.w2,
                                                         Router::kShared, args.tokens, scratch);
    adapt<false>(up, args, scratch);
    GemvUp::run(schedule.up_variant, up, shared[0], schedule.up_memory, args);
    adapt<true>(down, args, scratch);
    GemvDown::run(schedule.down_variant, down, shared[1], schedule.down_memory, args);
  }

  static void run_tiles(const LayerArgs& args, const Schedule& schedule, Scratch scratch) {
    const Plan plan = Route::allocate(args.tokens, sizeof(Progress) / 4, scratch);
    const size_t rows = size_t{Router::kTopK} * plan.tokens;
    auto* progress = reinterpret_cast<Progress*>(plan.progress);
    const bool overlap = kHasDependentLaunch && schedule.overlap;  // other chips' tiles count no rows
    TileArgs up = between_gemms<Up, Down>(plan.ends, rows, overlap ? progress->rows_done : nullptr, scratch);
    up.short_fetches = schedule.short_fetches;
    TileArgs down = up;
    if constexpr (Router::kBatched)
      Route::run(plan, args.batches, args.x, args.w13.input_scale, args);
    else
      Route::run(plan, args.routing, args.x, args.w13.input_scale, args);

    up.weights = args.w13, up.stages_in_flight = schedule.up_stages_in_flight;
    up.tiles_taken = &progress->tiles_taken[0], up.guess = schedule.guess;
    up.weights_read_once = schedule.up_read_once;
    up.tokens = kRoundsTokens ? plan.quantized : args.x;
    up.capacity = kRoundsTokens ? args.batches.window : args.batches.capacity;
    up.token_scales = kRoundsTokens ? TokenScales{plan.token_scale, args.batches.window, 1} : args.x_scale;
    up.token_of_row = plan.token_of_row, up.row_weights = plan.row_weight;
    up.static_output_scale = args.w2.input_scale;
    adapt<false>(up, plan, args, scratch);
    TiledUp::run(schedule.up_variant, up, Device{args.stream, args.sms - schedule.shared_sms});

    const size_t y_rows =
        Router::kBatched ? 0 : size_t{Slots::kTopK} * plan.tokens + (schedule.down_splits - 1) * rows;
    down.tokens = up.output, down.output = scratch.take<uint8_t>(2 * y_rows * kHidden);
    if constexpr (Slots::kShared)
      Shared::run(args, plan, plan.ends + Router::kExperts, progress->rows_done + Router::kExperts,
                  down.output + 2 * rows * kHidden, scratch);

    down.weights = args.w2, down.stages_in_flight = schedule.down_stages_in_flight;
    down.tiles_taken = &progress->tiles_taken[1], down.weights_read_once = schedule.down_read_once;
    down.sweep_width = std::clamp<int64_t>(schedule.sweep_width, 1, kDownTiles);
    down.sweeps_done = progress->sweeps_done;
    CombineArgs& combine = down.combine;
    combine.row_of_pair = plan.row_of_pair, combine.weight = plan.weight, combine.tokens = plan.tokens;
    combine.h = down.tokens, combine.h_lines = rows * kIntermediate * sizeof(Operand) / 128;
    combine.y = reinterpret_cast<const uint4*>(down.output), combine.discard = schedule.discard_scratch;
    combine.out = reinterpret_cast<uint4*>(args.out);
    adapt<true>(down, plan, args, scratch);
    TiledDown::run(schedule.down_variant, down, args);
  }
};

}  // namespace moe
