// A GEMV's arguments, and how its work is cut up.
//
// A strip is the 16 weight rows of an m16n8k16 MMA, whose column t is token t. An item is a strip of one
// chosen expert, and a CTA has a run of items. Each is cut along K into splits, which are dealt to the warps
// as tasks and added in a fixed order. Down's CTAs have all the experts of their strips, so they also
// combine.
#pragma once

#include "common/projection.cuh"
#include "common/tensor_map.cuh"
#include "pairs.cuh"

namespace moe {

struct GemvArgs {
  RoutingArgs routing;
  Weights weights;
  const uint8_t* input;  // up: [tokens, K]; down: [pairs, K]
  void* output;          // up: [pairs, channels]; down: [tokens, channels]
  Choices* choices;      // from up to down
  int tokens, round_pairs;
  // For up: down's weights, and the bytes between its experts and within one.
  const uint8_t* next_weights;
  int64_t next_stride, next_bytes;
  TokenScales token_scales;  // of fp8 tokens
  const uint8_t* deltas;     // see deltas.cuh; null if no adapter touches this projection
  int ring_bytes, input_offset, partials_offset;  // in shared memory
#if MOE_ARCH >= 900
  CUtensorMap weight_map;
#endif
};

// A warp takes a turn of kUnroll units at once, and K is cut into kSplits. With kPaired, a CTA of down starts
// beside one of up, and has its first weights by the time h is ready. Python lays out the shared memory,
// since it has to know which token counts fit: the strides are in bytes and in floats.
template <class P_, class Router_, bool kDown_, bool kShard_, bool kPaired_, int kUnroll_, int kSplits_,
          int kInputStride_, int kPartialStride_>
struct GemvConfig {
  using P = P_;
  using Router = Router_;
  using Format = typename P::Format;
  using Round = std::conditional_t<kShard_, LocalPairs<Router::kTopK>, AllPairs<Router::kTopK>>;
  static constexpr bool kDown = kDown_, kShard = kShard_, kPaired = kPaired_, kLora = Router::kLoraRank > 0;
  static constexpr int kUnroll = kUnroll_, kSplits = kSplits_;
  static constexpr int kInputStride = kInputStride_, kPartialStride = kPartialStride_;
  static constexpr int kWarps = kGemvWarps, kThreads = 32 * kWarps;
  static constexpr int kStripChannels = 16 / P::kHalves;  // gated: 8 gate rows, then their 8 up rows
  static constexpr int kStrips = P::kChannels / kStripChannels;
  static constexpr int kUnits = ceil_div(P::kK, Format::kUnitK);
  static constexpr int kInputBytes = 2 * kUnits * Format::kUnitK;  // of a row, padded to whole units

  // A turn is copied in chunks, each laid out as in a tile's stage.
  static constexpr int kChunkUnits = Format::kChunkK / Format::kUnitK, kChunks = kUnroll / kChunkUnits;
  static constexpr int kChunkPlace = round_up(2 * P::kEightRowBytes, 128);
  static constexpr int kRingBytes = kGemvTurns * kChunks * kChunkPlace;

  // Units under one block scale.
  static constexpr int kScaleUnits =
      1 + (P::kBlockScales && P::kBlockK / Format::kUnitK % 2 == 0 && kUnits % 2 == 0);

  // Tokens that arrive in fp8 are widened, and their scales follow them in the row.
  static constexpr int kFp8Group = kDown ? 0 : Router::kFp8Group;
  static constexpr int kTokenScales = kFp8Group ? ceil_div(P::kK, cute::max(kFp8Group, 1)) : 0;

  // Two CTAs of one kernel on an SM would take twice as long. A paired up has over half of the registers, and
  // any other over half of the shared memory.
  static constexpr int kRegisters = !kPaired ? 168 : kDown ? 80 : 88;
  static constexpr int kLeastBytes =
      !kHasDependentLaunch || (kPaired && !kDown) ? 0 : shared_bytes_each(2) + 1;

  // Of a row of a strip.
  MOE_DEVICE static int half_of(int row) { return row / kStripChannels; }
  MOE_DEVICE static int channel_of(int strip, int row) {
    return strip * kStripChannels + row % kStripChannels;
  }

  // Of a turn that starts at `unit`.
  MOE_DEVICE static bool has_unit(int unit, int u) { return kUnits % kUnroll == 0 || unit + u < kUnits; }
  MOE_DEVICE static bool ends_task(int unit) {
    return kSplits * kUnroll >= kUnits || unit + kSplits * kUnroll >= kUnits;
  }

  MOE_DEVICE static int input_rows(const GemvArgs& args) { return kDown ? args.round_pairs : args.tokens; }

  static_assert(!kLora || !kShard, "deltas are numbered as all pairs are");
  static_assert((kSplits - 1) * kUnroll < kUnits, "every split has work");
  static_assert(kUnroll % kChunkUnits == 0 && kUnroll % kScaleUnits == 0);
  static_assert(kInputStride >= kInputBytes + 4 * kTokenScales && kPartialStride >= 16 * kSplits);
};

// With the offsets of its input and its partial sums.
template <class C>
GemvArgs placed_at(GemvArgs args, const GemvMemory& memory, int input, int partials) {
  if (memory.ring_bytes < C::kRingBytes) throw std::runtime_error("a GEMV's ring is too small");
  args.ring_bytes = memory.ring_bytes, args.input_offset = input, args.partials_offset = partials;
#if MOE_ARCH >= 900
  args.weight_map = lines_map<typename C::P>(args.weights.data, C::kStripChannels, C::P::kHalves,
                                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
#endif
  return args;
}

}  // namespace moe
