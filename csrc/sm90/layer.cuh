// The whole layer behind one C call: lays out the scratch and launches the kernels.
#pragma once

#include <algorithm>

#include "gemv/kernel.cuh"
#include "moe/batches.cuh"
#include "moe/norm.cuh"
#include "moe/plan.cuh"
#include "tile/kernel.cuh"

namespace moe {

// Down, and the combine unless down has done it.
template <class C>
struct DownGemm {
  using Router = typename C::Router;
  using Element = typename C::P::Element;
  using Separate = std::conditional_t<Router::kNorm, NormedCombine<Router, Element, C::P::kChannels>,
                                      Combine<Router, Element, C::P::kChannels, C::kSplits>>;
  static_assert(!Router::kNorm || (!C::kCombines && C::kSplits == 1), "a norm needs whole rows");

  static void load() { TileGemm<C>::load(), Separate::load(); }

  static void run(TileArgs args, Scratch scratch, const LayerArgs& layer) {
    args.output = scratch.take<uint8_t>(size_t{2} * C::kSplits * args.rows * C::P::kChannels);
    args.combine.y = reinterpret_cast<const uint4*>(args.output);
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

  static void run(TileArgs args, Scratch, const LayerArgs& layer) {
    args.output = layer.out, args.capacity = layer.batches.capacity;
    TileGemm<C>::run(args, layer);
    if constexpr (C::Router::kNorm) Norm::run(args.combine.out, layer.batches, layer.norm, layer);
  }
};

// The last four are the `Variants` of each projection's kernels.
template <class Router, class Up, class Down, class TiledUp, class TiledDown, class GemvUp, class GemvDown>
struct Layer {
  static constexpr int kHidden = Up::kK, kIntermediate = Down::kK, kExperts = Router::kExperts;
  static constexpr int kDownTiles = ceil_div(kHidden, kTileRows);
  using Operand = typename Up::Format::Operand;
  static constexpr bool kQuantized = sizeof(Operand) == 1, kRoundsTokens = kQuantized && !Router::kFp8Group;
  using Route =
      std::conditional_t<Router::kBatched,
                         BatchPlanner<Router, typename Up::Element, Operand, kRoundsTokens * kHidden>,
                         Planner<Router, typename Up::Element, Operand, kRoundsTokens * kHidden>>;

  static void load() { Route::load(), TiledUp::load(), TiledDown::load(), GemvUp::load(), GemvDown::load(); }

  static void run(const LayerArgs& args) {
    (args.schedule.gemv ? run_gemv : run_tiles)(args, args.schedule, {args.scratch, args.scratch_bytes});
  }

 private:
  // Those that are polled keep out of the others' cache line.
  struct Progress {
    int tiles_taken[2];  // by up and by down
    alignas(128) int rows_done[kExperts];
    alignas(128) int sweeps_done[kDownTiles];
  };

  static void run_gemv(const LayerArgs& args, const Schedule& schedule, Scratch scratch) {
    const int tokens = args.tokens;
    Choices* choices = scratch.take<Choices>(1);
    uint8_t* h = scratch.take<uint8_t>(2 * tokens * Router::kTopK * kIntermediate);
    const int round_pairs = schedule.round_pairs;
    GemvArgs up{args.routing, args.w13, args.x, h, choices, tokens, round_pairs};
    up.token_scales = args.x_scale;
    up.next_weights = args.w2.data, up.next_stride = Down::kExpertStride;
    up.next_bytes = (Down::kLines - 1) * Down::kLineStride;  // the last line may be shorter than its stride
    GemvUp::run(schedule.up_variant, up, schedule.up_shared_bytes, args);
    const GemvArgs down{args.routing, args.w2, h, args.out, choices, tokens, round_pairs};
    GemvDown::run(schedule.down_variant, down, schedule.down_shared_bytes, args);
  }

  static void run_tiles(const LayerArgs& args, const Schedule& schedule, Scratch scratch) {
    const Plan plan = Route::allocate(args.tokens, sizeof(Progress) / 4, scratch);
    const size_t pairs = size_t{Router::kTopK} * plan.tokens,
                 h_bytes = pairs * kIntermediate * sizeof(Operand);
    auto* progress = reinterpret_cast<Progress*>(plan.progress);
    uint8_t* h = scratch.take<uint8_t>(h_bytes);

    TileArgs up{};
    up.ends = plan.ends, up.rows = pairs, up.weights_read_once = schedule.weights_read_once;
    up.rows_done = schedule.overlap ? progress->rows_done : nullptr;
    up.done_per_row = kTileConsumers * ceil_div(Up::kRows, kTileRows);
    up.amax_stride = round_up(pairs + kExperts + 1, 2);
    up.amax = scratch.take<bf16>(kQuantized ? up.amax_stride * ceil_div(kIntermediate, kQuantGroup) : 0);
    TileArgs down = up;
    if constexpr (Router::kBatched)
      Route::run(plan, args.batches, args.x, args.w13.input_scale, args);
    else
      Route::run(plan, args.routing, args.x, args.w13.input_scale, args);

    up.weights = args.w13, up.stages_in_flight = schedule.up_stages_in_flight;
    up.tiles_taken = &progress->tiles_taken[0], up.guess_first_tile = schedule.guess_first_tile;
    up.tokens = kRoundsTokens ? plan.quantized : args.x;
    up.capacity = kRoundsTokens ? args.batches.window : args.batches.capacity;
    up.token_scales = kRoundsTokens ? TokenScales{plan.token_scale, args.batches.window, 1} : args.x_scale;
    up.token_of_row = plan.token_of_row, up.row_weights = plan.row_weight;
    up.output = h, up.static_output_scale = args.w2.input_scale;
    TiledUp::run(schedule.up_variant, up, args);

    down.weights = args.w2, down.stages_in_flight = schedule.down_stages_in_flight;
    down.tiles_taken = &progress->tiles_taken[1], down.tokens = h;
    down.sweep_width = std::clamp<int64_t>(schedule.sweep_width, 1, kDownTiles);
    down.sweeps_done = progress->sweeps_done;
    CombineArgs& combine = down.combine;
    combine.row_of_pair = plan.row_of_pair, combine.weight = plan.weight, combine.tokens = plan.tokens;
    combine.h = h, combine.h_lines = h_bytes / 128, combine.discard = schedule.discard_scratch;
    combine.out = reinterpret_cast<uint4*>(args.out);
    TiledDown::run(schedule.down_variant, down, scratch, args);
  }
};

}  // namespace moe
