// A warp finds one token's experts: from its logits, or from ids that the caller chose.
#pragma once

#include "common.cuh"

namespace moe {

enum FloatType : int64_t { kBf16, kFp16, kFp32 };

struct RoutingArgs {
  const void* logits;  // [tokens, kLogits], or null if ids and weights are given
  const float* score_bias;
  const void* ids;  // [tokens, kTopK]
  const void* weights;
  FloatType float_type;  // of logits or weights
  int64_t id_bytes;
  const int* expert_map;  // from global to local ids, or null
  int64_t map_size;
};

// One of a token's kTopK choices. Lane i holds the i-th.
struct alignas(8) Slot {
  int expert;  // local; -1 adds nothing
  float weight;
};

// `Spec` is generated: kExperts (local), kTopK, kWeightInput, and the fields of Python's `Routing` over
// kLogits experts (0 if ids are always given).
template <class Spec>
struct Router : Spec {
  static constexpr int kPerLane =
      Spec::kLogits ? ceil_div(Spec::kLogits, 32) : 1;  // expert 32j + lane is the j-th

  MOE_DEVICE static Slot route(const RoutingArgs& args, int token) {
    int64_t id = -1;
    float weight[1] = {};
    if (Spec::kLogits > 0 && args.logits) {
      const Slot chosen = choose(args, token);
      id = chosen.expert, weight[0] = chosen.weight;
    } else if (lane_id() < Spec::kTopK) {
      const int pair = token * Spec::kTopK + lane_id();
      id = args.id_bytes == 8 ? __ldcg(static_cast<const int64_t*>(args.ids) + pair)
                              : __ldcg(static_cast<const int*>(args.ids) + pair);
      load_floats<Spec::kTopK>(weight, args.weights, args.float_type, token);
    }
    if (args.expert_map) id = 0 <= id && id < args.map_size ? __ldcg(args.expert_map + id) : -1;
    return {0 <= id && id < Spec::kExperts ? static_cast<int>(id) : -1, weight[0]};
  }

 private:
  template <int kWidth, int kCount>
  MOE_DEVICE static void load_floats(float (&values)[kCount], const void* matrix, FloatType type, int row) {
    const auto load = [&](const auto* typed) {
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        values[j] = __ldcg(typed + row * kWidth + min(32 * j + lane_id(), kWidth - 1));
    };
    if (type == kFp32)
      load(static_cast<const float*>(matrix));
    else if (type == kBf16)
      load(static_cast<const __nv_bfloat16*>(matrix));
    else
      load(static_cast<const __half*>(matrix));
  }

  // Keys compare as their floats do, with NaN as minus infinity. Key 0, below all of them, is "not eligible".
  MOE_DEVICE static uint32_t key_of(float value) {
    const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0f);
    return bits ^ (static_cast<int>(bits) >> 31 | 0x80000000);
  }
  MOE_DEVICE static float value_of(uint32_t key) {
    return __uint_as_float(key ^ (static_cast<int>(~key) >> 31 | 0x80000000));
  }

  MOE_DEVICE static uint32_t largest(const uint32_t (&keys)[kPerLane]) {
    uint32_t mine = 0;
#pragma unroll
    for (uint32_t key : keys) mine = max(mine, key);
    return __reduce_max_sync(kAllLanes, mine);
  }

  // Removes the largest key, of equal ones that of the lowest id, and returns the id.
  MOE_DEVICE static int take(uint32_t (&keys)[kPerLane], uint32_t best) {
    int id = INT_MAX;
#pragma unroll
    for (int j = kPerLane - 1; j >= 0; --j) id = keys[j] == best ? 32 * j + lane_id() : id;
    id = __reduce_min_sync(kAllLanes, id);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) keys[j] = id == 32 * j + lane_id() ? 0 : keys[j];
    return id;
  }

  // Of the first kLanes lanes, in each of them.
  template <int kLanes>
  MOE_DEVICE static float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  MOE_DEVICE static void drop_worst_groups(uint32_t (&keys)[kPerLane]) {
    static_assert(Spec::kGroups <= 32, "a lane ranks each group");
    constexpr int kSize = Spec::kLogits ? Spec::kLogits / Spec::kGroups : 1;
    uint32_t worth[Spec::kGroups], my_worth = 0;
#pragma unroll
    for (int group = 0; group < Spec::kGroups; ++group) {
      uint32_t first = 0, second = 0;  // of this lane's members
#pragma unroll
      for (int j = group * kSize / 32; j < ceil_div((group + 1) * kSize, 32); ++j) {
        const uint32_t key = kSize % 32 == 0 || (32 * j + lane_id()) / kSize == group ? keys[j] : 0;
        second = max(second, min(first, key)), first = max(first, key);
      }
      worth[group] = __reduce_max_sync(kAllLanes, first);
      if constexpr (Spec::kBias && kSize > 1) {
        const bool tied = __popc(__ballot_sync(kAllLanes, first == worth[group])) > 1;
        const uint32_t runner_up =
            __reduce_max_sync(kAllLanes, first == worth[group] && !tied ? second : first);
        worth[group] = key_of(value_of(worth[group]) + value_of(runner_up));
      }
      if (lane_id() == group) my_worth = worth[group];
    }
    int better = 0;
#pragma unroll
    for (int group = 0; group < Spec::kGroups; ++group)
      better += worth[group] > my_worth || (worth[group] == my_worth && group < lane_id());
    const uint32_t kept = __ballot_sync(kAllLanes, better < Spec::kTopGroups);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) keys[j] = kept >> (32 * j + lane_id()) / kSize % 32 & 1 ? keys[j] : 0;
  }

  MOE_DEVICE static Slot choose(const RoutingArgs& args, int token) {
    const auto exists = [](int j) { return Spec::kLogits % 32 == 0 || 32 * j + lane_id() < Spec::kLogits; };
    float values[kPerLane], bias[kPerLane];
    uint32_t keys[kPerLane];
    if constexpr (Spec::kBias) load_floats<Spec::kLogits>(bias, args.score_bias, kFp32, 0);
    load_floats<Spec::kLogits>(values, args.logits, args.float_type, token);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) keys[j] = exists(j) ? key_of(values[j]) : 0;

    float top = 0.0f, total = 1.0f;  // of the softmax, whose denominator cancels in renormalised weights
    if constexpr (!Spec::kSigmoid) top = value_of(largest(keys));
    if constexpr (!Spec::kSigmoid && (Spec::kBias || !Spec::kRenormalize)) {
      total = 0.0f;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) total += exists(j) ? expf(values[j] - top) : 0.0f;
      total = warp_sum<32>(total);
    }
    const auto score = [&](float logit) {
      return Spec::kSigmoid ? __fdividef(1.0f, 1.0f + expf(-logit)) : __fdividef(expf(logit - top), total);
    };
    // Without a bias the logits decide: they keep apart what the scores would round together.
    if constexpr (Spec::kBias) {
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        values[j] = score(values[j]);
        keys[j] = exists(j) ? key_of(values[j] + bias[j]) : 0;
      }
    }
    if constexpr (Spec::kTopGroups < Spec::kGroups) drop_worst_groups(keys);

    int id = -1;
    uint32_t key = 0;
#pragma unroll
    for (int slot = 0; slot < Spec::kTopK; ++slot) {
      const uint32_t best = largest(keys);
      const int taken = take(keys, best);
      if (lane_id() == slot) id = taken, key = best;
    }

    float weight = Spec::kBias ? 0.0f : score(value_of(key));
    if constexpr (Spec::kBias) {
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const float theirs = __shfl_sync(kAllLanes, values[j], id);
        if (id >> 5 == j) weight = theirs;
      }
    }
    if (id < 0) weight = 0.0f;
    if constexpr (Spec::kRenormalize)
      weight = __fdividef(weight, fmaxf(warp_sum<Spec::kTopK>(weight), FLT_MIN));
    return {id, weight * Spec::kScale};
  }
};

}  // namespace moe
