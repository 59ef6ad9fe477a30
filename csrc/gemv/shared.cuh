// The shared expert within the GEMVs, in its own width and format.
//
// It does not depend on the routing. So its weights come to L2 while the router runs, and its up is done
// while the first warps route.
#pragma once

#include "input.cuh"
#include "moe/shared.cuh"

namespace moe {

// `S` is its `GemvConfig`. Up reads the routed experts' input.
template <class S>
class SharedGemv {
  using P = typename S::P;
  using Round = typename S::Round;

 public:
  using Args = GemvArgs;
  static constexpr int kInputBytes = S::kDown ? 0 : S::kInputBytes;  // that it needs of that input
  static constexpr int kBusyCtas = S::kDown ? 0 : S::kStrips;        // unless that is all of them

  struct State {
    Choices choices;
    uint64_t rows_arrived;
    Turns<S> turns;
  };

  static Args placed(GemvArgs args, const GemvMemory& memory) {
    return placed_at<S>(args, memory, S::kDown ? memory.shared_input : memory.input, memory.shared_partials);
  }

  MOE_DEVICE SharedGemv(const GemvArgs& args, State& state, uint8_t* memory, uint64_t* routed_arrived)
      : args_(args),
        choices_(state.choices),
        turns_(state.turns),
        memory_(memory),
        input_{args, memory + args.input_offset, S::kDown ? &state.rows_arrived : routed_arrived} {}

  // A barrier must follow.
  MOE_DEVICE void prepare() const {
    if (const uint32_t token = threadIdx.x - 256; token < args_.tokens)
      choices_.slots[token] = S::kDown ? load_slot(args_.choices->slots + token) : Slot{0};
    turns_.prepare(args_);
    if constexpr (S::kDown) {
      input_.prepare();
    } else {
      prefetch(args_.weights.data, P::kExpertBytes);
      prefetch(args_.next_weights, args_.next_bytes);
    }
  }

  // For down, by warps that do not route.
  MOE_DEVICE void publish_weights(const SharedGate& gate) const {
    for (uint32_t token = warp_id() - kGemvTokens; token < args_.tokens; token += S::kWarps - kGemvTokens) {
      const float weight = shared_weight<typename P::Element, P::kK>(gate, args_.input, token);
      if (lane_id() == 0) args_.choices->slots[token] = {0, weight};
    }
  }

  MOE_DEVICE void start_input() const { input_.start(0, args_.tokens); }

  // The last warps have the least else to do. A barrier must follow.
  MOE_DEVICE void run() const {
    const Round round(choices_, 0, args_.tokens);
    Ring<S> ring(args_, memory_, turns_);
    GemvWorker<S> worker(args_, round, memory_, ring);
    if (!worker.start(S::kWarps - 1 - warp_id(), [] {})) return;
    input_.wait(0);
    worker.run();
  }

  MOE_DEVICE void store_activated() const {
    const Round round(choices_, 0, args_.tokens);
    Ring<S> ring(args_, memory_, turns_);
    GemvWorker<S>(args_, round, memory_, ring).store_activated(0);
  }

  // Of this CTA's i-th channel. Both downs deal their strips alike.
  MOE_DEVICE float output(int token, int i) const {
    return choices_.slots[token].weight * GemvWorker<S>::total(args_, memory_, i / 16, token, i % 16);
  }

  // No copy may outlive its CTA.
  MOE_DEVICE void finish() const { input_.wait(0); }

 private:
  // By all CTAs together, and about as much as DRAM gives before the routing is known.
  MOE_DEVICE static void prefetch(const uint8_t* data, int64_t bytes) {
    const int offset = (blockIdx.x * S::kWarps + warp_id()) * kWarpPrefetch;
    if (offset + kWarpPrefetch <= bytes && lane_id() == 0) prefetch_once(data + offset);
  }

  const GemvArgs& args_;
  Choices& choices_;
  Turns<S>& turns_;
  uint8_t* memory_;
  const GemvInput<S> input_;
};

template <>
struct SharedGemv<void> {
  struct Args {};
  struct State {};
  static constexpr int kInputBytes = 0, kBusyCtas = 0;

  static Args placed(const GemvArgs&, const GemvMemory&) { return {}; }

  MOE_DEVICE SharedGemv(const Args&, State&, uint8_t*, uint64_t*) {}
  MOE_DEVICE void prepare() const {}
  MOE_DEVICE void publish_weights(const SharedGate&) const {}
  MOE_DEVICE void start_input() const {}
  MOE_DEVICE void run() const {}
  MOE_DEVICE void store_activated() const {}
  MOE_DEVICE float output(int, int) const { return 0.0f; }
  MOE_DEVICE void finish() const {}
};

}  // namespace moe
