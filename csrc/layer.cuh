// The whole layer behind one C call: lays out the scratch and launches the kernels.
#pragma once

#include <algorithm>

#include "combine.cuh"
#include "formats/dense.cuh"
#include "formats/fp4.cuh"
#include "formats/fp8.cuh"
#include "plan.cuh"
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
  int64_t strips, up_variant, down_variant, overlap, guess_first_tile, weights_read_once, discard_scratch;
  int64_t up_stages_in_flight, down_stages_in_flight, sweep_width;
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

// Down, and the combine unless down has done it.
template <class C>
struct DownGemm {
  static constexpr auto kCombine =
      combine_kernel<typename C::Router, typename C::P::Element, C::P::kChannels, C::kSegments>;

  static void load() { TileGemm<C>::load(), allow_shared_memory(kCombine, 0); }

  static void run(TileArgs args, Scratch scratch, const Device& device) {
    args.output = scratch.take<uint8_t>(size_t{2} * C::kSegments * args.rows * C::P::kChannels);
    args.combine.y = reinterpret_cast<const uint4*>(args.output);
    TileGemm<C>::run(args, device);
    if (C::kCombines) return;
    const int warps = args.combine.tokens * C::kWeightTiles;
    launch(kCombine, {ceil_div(warps, kCombineWarps), 32 * kCombineWarps}, device, args.combine);
  }
};

template <class Router, class Up, class Down, class UpTilings, class DownTilings, class UpStrips,
          class DownStrips>
struct Layer;

template <class Router, class Up, class Down, class... UpTilings, class... DownTilings, class... UpStrips,
          class... DownStrips>
struct Layer<Router, Up, Down, List<UpTilings...>, List<DownTilings...>, List<UpStrips...>,
             List<DownStrips...>> {
  using Element = typename Up::Element;
  using TiledUp = Variants<TileGemm<TileConfig<Up, UpTilings, Role::up, Router>>...>;
  using TiledDown = Variants<DownGemm<TileConfig<Down, DownTilings, Role::down, Router>>...>;
  using StripUp = Variants<StripGemm<StripConfig<Up, Router, UpStrips, false>>...>;
  using StripDown = Variants<StripGemm<StripConfig<Down, Router, DownStrips, true>>...>;

  static constexpr int kHidden = Up::kK, kIntermediate = Down::kK, kExperts = Router::kExperts;
  static constexpr bool kFp8 = std::is_same_v<typename Up::Format::Operand, e4m3>;
  static constexpr auto kRoute = route_kernel<Router, Element, kFp8 * kHidden>;
  static constexpr auto kPlace = place_kernel<Router>;

  static void load() {
    TiledUp::load(), TiledDown::load(), StripUp::load(), StripDown::load();
    allow_shared_memory(kRoute, 0), allow_shared_memory(kPlace, 0);
  }

  static void run(const LayerArgs& args) { args.strips ? run_strips(args) : run_tiles(args); }

 private:
  static constexpr int kColumns = ceil_div(kHidden, kCombineChannels);

  // Those that are polled keep out of the others' cache line.
  struct Progress {
    int tiles_taken[2];  // by up and by down
    alignas(128) int rows_done[kExperts];
    alignas(128) int sweeps_done[kColumns];
  };

  static void run_strips(const LayerArgs& args) {
    const int tokens = args.tokens;
    Scratch scratch(args.scratch, args.scratch_bytes);
    Slot* slots = scratch.take<Slot>(tokens * Router::kTopK);
    uint8_t* h = scratch.take<uint8_t>(2 * tokens * Router::kTopK * kIntermediate);
    StripArgs up{args.routing, args.w13, args.x, h, slots, tokens};
    up.next_weights = args.w2.data, up.next_stride = Down::kExpertStride;
    up.next_bytes = (Down::kLines - 1) * Down::kLineStride;  // the last line may be shorter than its stride
    StripUp::run(args.up_variant, up, args.device);
    StripDown::run(args.down_variant, StripArgs{args.routing, args.w2, h, args.out, slots, tokens},
                   args.device);
  }

  static Plan make_plan(int tokens, Scratch& scratch) {
    constexpr int kWarps = kRouteThreads / 32;  // a token each at a time
    const size_t pairs = tokens * Router::kTopK;
    Plan plan{tokens};
    if ((plan.one_cluster = tokens <= kClusterSlices * kWarps)) {
      plan.slices = tokens <= kWarps ? 1 : kClusterSlices;
      plan.slice_tokens = ceil_div(tokens, plan.slices);
    } else {
      plan.slice_tokens = round_up(ceil_div(tokens, kMaxSlices), kWarps);
      plan.slices = ceil_div(tokens, plan.slice_tokens);
    }
    if (plan.slice_tokens * Router::kTopK > UINT16_MAX) throw std::runtime_error("too many tokens to count");
    plan.counts = scratch.take<uint16_t>(plan.slices * kExperts);
    plan.ranked = scratch.take<int2>(pairs);
    plan.weight = scratch.take<float>(pairs);
    plan.row_of_pair = scratch.take<int>(pairs);
    plan.token_of_row = scratch.take<int>(pairs);
    plan.row_weight = scratch.take<float>(pairs);
    plan.ends = scratch.take<int>(kExperts);
    plan.progress = reinterpret_cast<int*>(scratch.take<Progress>(1));
    plan.progress_words = sizeof(Progress) / 4;
    plan.quantized = scratch.take<uint8_t>(kFp8 ? size_t{kHidden} * tokens : 0);
    plan.token_scale = scratch.take<float>(kFp8 ? tokens : 0);
    return plan;
  }

  static void run_plan(const LayerArgs& args, const Plan& plan) {
    // A static scale describes the weighted token, but tokens are rounded before they are weighted.
    const float* static_scale = Router::kWeightInput ? nullptr : args.w13.input_scale;
    const int quantizers = kFp8 ? ceil_div(plan.tokens, kRouteThreads / kQuantizeThreads) : 0;
    const unsigned cluster = plan.one_cluster ? plan.slices : 1;
    launch(kRoute, {round_up(plan.slices + quantizers, cluster), kRouteThreads, 0, cluster}, args.device,
           plan, args.routing, reinterpret_cast<const Element*>(args.x), static_scale);
    if (!plan.one_cluster) launch(kPlace, {plan.slices, kPlaceThreads}, args.device, plan);
  }

  static void run_tiles(const LayerArgs& args) {
    Scratch scratch(args.scratch, args.scratch_bytes);
    const Plan plan = make_plan(args.tokens, scratch);
    const size_t pairs = plan.tokens * Router::kTopK;
    const size_t h_bytes = pairs * kIntermediate * (kFp8 ? 1 : 2);
    uint8_t* h = scratch.take<uint8_t>(h_bytes);
    const int peak_stride = round_up(pairs + kExperts + 1, 2);
    bf16* peaks = scratch.take<bf16>(kFp8 ? peak_stride * ceil_div(kIntermediate, kQuantGroup) : 0);
    auto* progress = reinterpret_cast<Progress*>(plan.progress);
    run_plan(args, plan);

    TileArgs up{};
    up.ends = plan.ends, up.rows = pairs, up.weights_read_once = args.weights_read_once;
    up.rows_done = args.overlap ? progress->rows_done : nullptr;
    up.done_per_row = 2 * ceil_div(Up::kRows, 256);  // consumers, and tiles of weights
    up.peaks = peaks, up.peak_stride = peak_stride;
    TileArgs down = up;

    up.weights = args.w13, up.stages_in_flight = args.up_stages_in_flight;
    up.tiles_taken = &progress->tiles_taken[0], up.guess_first_tile = args.guess_first_tile;
    up.tokens = kFp8 ? plan.quantized : args.x, up.token_of_row = plan.token_of_row;
    up.token_scales = plan.token_scale, up.row_weights = plan.row_weight;
    up.output = h, up.static_output_scale = args.w2.input_scale;
    TiledUp::run(args.up_variant, up, args.device);

    down.weights = args.w2, down.stages_in_flight = args.down_stages_in_flight;
    down.tiles_taken = &progress->tiles_taken[1];
    down.tokens = h;
    down.sweep_width = std::clamp<int64_t>(args.sweep_width, 1, kColumns);
    down.sweeps_done = progress->sweeps_done;
    CombineArgs& combine = down.combine;
    combine.row_of_pair = plan.row_of_pair, combine.weight = plan.weight, combine.tokens = plan.tokens;
    combine.h = h, combine.h_lines = h_bytes / 128, combine.discard = args.discard_scratch;
    combine.out = reinterpret_cast<uint4*>(args.out);
    TiledDown::run(args.down_variant, down, scratch, args.device);
  }
};

}  // namespace moe
