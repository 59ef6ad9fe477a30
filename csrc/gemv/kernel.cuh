// The layer for a few tokens: two GEMVs that stream the weights, with no plan.
//
// Every CTA of up routes the tokens for itself; their activations stay in shared memory.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "shared.cuh"

namespace moe {

// `S` is the shared expert's `GemvConfig`, or void.
template <class C, class S>
__global__ __maxnreg__(C::kRegisters) void gemv_kernel(const __grid_constant__ GemvArgs args,
                                                       const __grid_constant__
                                                       typename SharedGemv<S>::Args shared_args) {
  using Round = typename C::Round;
  constexpr bool kLeadsPair = C::kPaired && !C::kDown;
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ typename SharedGemv<S>::State shared_state;
  __shared__ Choices choices;
  __shared__ Turns<C> turns;
  __shared__ uint64_t rows_arrived;
  const GemvInput<C> input{args, memory + args.input_offset, &rows_arrived};
  const SharedGemv<S> shared(shared_args, shared_state, memory, &rows_arrived);
  const int warp = warp_id();
  if constexpr (kLeadsPair) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();  // even if it needs fewer
  const auto find_adapted = [&] {
    if (C::kLora && warp == C::kWarps - 1)
      choices.find_adapted(args.routing.lora_ids, args.deltas ? args.tokens : 0);
  };

  // Up has published the routing before it releases down, so down loads weights while up ends.
  if constexpr (C::kDown) {
    if (const uint32_t pair = threadIdx.x - 32; pair < args.tokens * C::Router::kTopK)
      choices.slots[pair] = load_slot(args.choices->slots + pair);
    if (C::kShard && threadIdx.x == C::kThreads - 1) choices.counts = __ldcg(&args.choices->counts);
    find_adapted();
  }
  input.prepare(cute::max(int{C::kInputBytes}, int{SharedGemv<S>::kInputBytes}));
  turns.prepare(args);
  shared.prepare();
  __syncthreads();

  const bool publishes = !C::kDown && blockIdx.x == gridDim.x - 1;  // the CTA with the least work
  if constexpr (!C::kDown) {
    if constexpr (C::kTokenScales > 0)
      input.widen();
    else
      input.start(0, args.tokens);
    if (warp < (C::kShard ? kGemvTokens : args.tokens)) {
      const Slot slot = warp < args.tokens ? C::Router::route(args.routing, warp) : Slot{-1};
      Round::write(choices, warp, slot);
      if (publishes) Round::write(*args.choices, warp, slot);
    }
    find_adapted();
    if (publishes) shared.publish_weights(args.routing.gate);
    if (publishes) __threadfence();  // now, while it is quick: behind the weights it takes microseconds
    shared.run();
    __syncthreads();
  }

  // Once, and not in each of a shard's rounds.
  if (C::kDown && C::kShard) shared.start_input(), shared.run(), shared.finish();

  Ring<C> ring(args, memory, turns);
#pragma unroll 1
  for (int first_token = 0, phase = 0;; phase ^= C::kDown) {
    const Round round(choices, first_token, args.round_pairs);
    GemvWorker<C> worker(args, round, memory, ring, SharedGemv<S>::kBusyCtas);
    const auto start_input = [&] { input.start(round.first_pair, round.pairs); };
    const bool busy = worker.start(warp, [&] {
      if constexpr (C::kDown && !C::kPaired) start_input();
    });
    if (!kLeadsPair || !busy) release_successor();  // else after its last load, which down's would hold up
    if constexpr (C::kDown && C::kPaired) start_input();  // which is long in coming
    if (C::kDown && !C::kShard) shared.start_input();
    if constexpr (C::kTokenScales == 0) input.wait(phase);
    if (busy) worker.template run<kLeadsPair>();
    if (C::kDown && !C::kShard) shared.run(), shared.finish();
    __syncthreads();
    if constexpr (C::kDown) {
      worker.store_combined(choices.adapted, [&](int token, int i) { return shared.output(token, i); });
    } else {
      if (!C::kPaired || args.tokens > 1) worker.prefetch_for_down();
      worker.store_activated(choices.adapted);
      if (first_token == 0) shared.store_activated();
    }
    if (!C::kShard || (first_token = round.end_token) >= args.tokens) return;
    __syncthreads();
  }
}

template <class C, class S>
struct GemvLaunch {
  static constexpr int kStaticBytes =
      round_up(sizeof(Choices) + sizeof(Turns<C>) + sizeof(typename SharedGemv<S>::State) + 64, 1024);

  static void load() {
    allow_shared_memory(gemv_kernel<C, S>, shared_bytes_each(1) - kStaticBytes);
    prefer_shared_memory(gemv_kernel<C, S>);
  }

  static void run(const GemvArgs& args, const GemvArgs& shared, const GemvMemory& memory,
                  const Device& device) {
    const size_t bytes = std::max<int64_t>(memory.size, C::kLeastBytes);
    launch(gemv_kernel<C, S>, {device.sms, C::kThreads, bytes}, device,
           placed_at<C>(args, memory, memory.input, memory.partials), SharedGemv<S>::placed(shared, memory));
  }
};

}  // namespace moe
