// The whole layer behind one C call: lays out the scratch and launches the kernels.
#pragma once

#include "combine.cuh"
#include "formats/dense.cuh"
#include "formats/fp4.cuh"
#include "formats/fp8.cuh"
#include "strip.cuh"
#include "tile/kernel.cuh"

namespace moe {

// Every field is 8 bytes wide; moe_kernels/cutlass/launch.py packs them in this order.
struct LayerArgs {
  Device device;
  const uint8_t* x;
  uint8_t* out;
  int64_t tokens;
  uint8_t* scratch;
  int64_t scratch_bytes;
  RoutingArgs routing;
  Weights w13, w2;
  // Python's `Schedule`.
  int64_t strips, up_variant, down_variant, overlap, weights_read_once, discard_scratch;
};

class Scratch {
 public:
  Scratch(uint8_t* start, size_t bytes) : next_(reinterpret_cast<uintptr_t>(start)), end_(next_ + bytes) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t start = (next_ + 255) / 256 * 256;
    if ((next_ = start + count * sizeof(T)) > end_) throw std::runtime_error("the workspace is too small");
    return reinterpret_cast<T*>(start);
  }

 private:
  uintptr_t next_, end_;
};

template <class Router, class Up, class Down, class UpTilings, class DownTilings, class UpStrips,
          class DownStrips>
struct Layer;

template <class Router, class Up, class Down, class... UpTilings, class... DownTilings, class... UpStrips,
          class... DownStrips>
struct Layer<Router, Up, Down, List<UpTilings...>, List<DownTilings...>, List<UpStrips...>,
             List<DownStrips...>> {
  using Element = typename Up::Element;
  using TiledUp = Variants<TileGemm<TileConfig<Up, UpTilings, Role::up, Router::kWeightInput>>...>;
  using TiledDown = Variants<TileGemm<TileConfig<Down, DownTilings, Role::down>>...>;
  using StripUp = Variants<StripGemm<StripConfig<Up, Router, UpStrips, false>>...>;
  using StripDown = Variants<StripGemm<StripConfig<Down, Router, DownStrips, true>>...>;

  static constexpr int kHidden = Up::kK, kIntermediate = Down::kK, kExperts = Router::kExperts;
  static constexpr bool kFp8 = std::is_same_v<typename Up::Format::Operand, e4m3>;
  static constexpr auto kRoute = route_kernel<Router, Element, kFp8 * kHidden>;
  static constexpr auto kPlace = place_kernel<Router, kFp8>;
  static constexpr auto kCombine = combine_kernel<Router, Element, kHidden>;

  static void load() {
    TiledUp::load(), TiledDown::load(), StripUp::load(), StripDown::load();
    allow_shared_memory(kRoute, 0), allow_shared_memory(kPlace, 0), allow_shared_memory(kCombine, 0);
  }

  static void run(const LayerArgs& args) { args.strips ? run_strips(args) : run_tiles(args); }

 private:
  static void run_strips(const LayerArgs& args) {
    const int tokens = args.tokens;
    Scratch scratch(args.scratch, args.scratch_bytes);
    Slot* slots = scratch.take<Slot>(tokens * Router::kTopK);
    uint8_t* h = scratch.take<uint8_t>(2 * tokens * Router::kTopK * kIntermediate);
    StripUp::run(args.up_variant, StripArgs{args.routing, args.w13, args.x, h, slots, tokens}, args.device);
    StripDown::run(args.down_variant, StripArgs{args.routing, args.w2, h, args.out, slots, tokens},
                   args.device);
  }

  static Plan make_plan(int tokens, Scratch& scratch) {
    const size_t pairs = tokens * Router::kTopK;
    Plan plan{tokens};
    plan.slice_tokens = round_up(ceil_div(tokens, kMaxSlices), kRouteThreads / 32);
    plan.slices = ceil_div(tokens, plan.slice_tokens);
    plan.counts = scratch.take<int>(plan.slices * kExperts);
    plan.ranked = scratch.take<int2>(pairs);
    plan.weight = scratch.take<float>(pairs);
    plan.row_of_pair = scratch.take<int>(pairs);
    plan.token_of_row = scratch.take<int>(pairs);
    plan.row_scale = scratch.take<float>(pairs);
    plan.ends = scratch.take<int>(kExperts);
    plan.progress = reinterpret_cast<int*>(scratch.take<Progress<kExperts>>(1));
    plan.quantized = scratch.take<uint8_t>(kFp8 ? size_t{kHidden} * tokens : 0);
    plan.token_scale = scratch.take<float>(kFp8 ? tokens : 0);
    return plan;
  }

  static void run_tiles(const LayerArgs& args) {
    Scratch scratch(args.scratch, args.scratch_bytes);
    const Plan plan = make_plan(args.tokens, scratch);
    const size_t pairs = plan.tokens * Router::kTopK;
    const size_t h_bytes = pairs * kIntermediate * (kFp8 ? 1 : 2);
    uint8_t* h = scratch.take<uint8_t>(h_bytes);
    float* h_scales = scratch.take<float>(kFp8 ? pairs * ceil_div(kIntermediate, kQuantGroup) : 0);
    uint8_t* y = scratch.take<uint8_t>(pairs * kHidden * 2);
    auto* progress = reinterpret_cast<Progress<kExperts>*>(plan.progress);

    // A static scale describes the weighted token, but tokens are rounded before they are weighted.
    const float* static_scale = Router::kWeightInput ? nullptr : args.w13.input_scale;
    const int quantizers = kFp8 ? ceil_div(plan.tokens, kRouteThreads / kQuantizeThreads) : 0;
    launch(kRoute, {plan.slices + quantizers, kRouteThreads}, args.device, plan, args.routing,
           reinterpret_cast<const Element*>(args.x), static_scale);
    launch(kPlace, {plan.slices, kPlaceThreads}, args.device, plan);

    TileArgs up{};
    up.ends = plan.ends, up.rows = pairs;
    up.rows_done = args.overlap ? progress->rows_done : nullptr;
    up.done_per_row = 2 * ceil_div(Up::kRows, 256);  // consumers, and tiles of weights
    up.weights_read_once = args.weights_read_once;
    TileArgs down = up;

    up.weights = args.w13, up.tiles_taken = &progress->tiles_taken[0];
    up.tokens = kFp8 ? plan.quantized : args.x, up.token_of_row = plan.token_of_row;
    up.token_scales = plan.row_scale;
    up.output = h, up.output_scales = h_scales, up.static_output_scale = args.w2.input_scale;
    TiledUp::run(args.up_variant, up, args.device);

    down.weights = args.w2, down.tiles_taken = &progress->tiles_taken[1];
    down.tokens = h, down.token_scales = h_scales, down.output = y;
    TiledDown::run(args.down_variant, down, args.device);

    const CombineArgs combine{h, reinterpret_cast<const uint4*>(y), reinterpret_cast<uint4*>(args.out),
                              static_cast<int>(h_bytes / 128), args.discard_scratch != 0};
    const int warps = plan.tokens * ceil_div(kHidden, kCombineChannels);
    launch(kCombine, {ceil_div(warps, kCombineWarps), 32 * kCombineWarps}, args.device, plan, combine);
  }
};

}  // namespace moe
