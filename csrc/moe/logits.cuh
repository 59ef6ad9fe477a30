// The router's GEMM for a few tokens, straight from global memory: all that counts is its latency.
//
// A CTA has `side` weight rows by as many tokens, and all of K. A small side spreads the loads over more
// SMs, and the MMA's other rows and columns then take further parts of K, so its diagonal blocks are what
// counts.
#pragma once

#include "args.hpp"
#include "common/device.cuh"

namespace moe {

constexpr int kLogitsWarps = 16;

MOE_DEVICE float load_bias(const LogitsArgs& args, int expert) {
  float bias = 0.0f;
  if (args.bias) with_type(args.bias, args.bias_dtype, [&](auto* typed) { bias = __ldcg(typed + expert); });
  return bias;
}

// Eight columns of a weight row and of a token. The sums are the MMA's upper and lower half together.
template <class Element, class Weight>
struct LogitsChunk {
  uint4 weights[sizeof(Weight) / 2], token;

  MOE_DEVICE void load(const uint4* weight_row, const uint4* token_row, int chunk) {
#pragma unroll
    for (int i = 0; i < sizeof(Weight) / 2; ++i)
      weights[i] = __ldcg(weight_row + chunk * (sizeof(Weight) / 2) + i);
    token = __ldcg(token_row + chunk);
  }

  MOE_DEVICE void multiply(float (&d)[4]) const {
    if constexpr (sizeof(Weight) == 2) {
      mma_16x8x16<Element>({weights[0].x, 0, weights[0].y, 0}, token.x, token.y, d);
      mma_16x8x16<Element>({0, weights[0].z, 0, weights[0].w}, token.z, token.w, d);
    } else {
      // Tokens are exact in tf32, and two of those hold a weight but for its last bit.
      const auto high = [](uint32_t bits) { return bits + 0x1000 & 0xffffe000; };
      const auto low = [&](uint32_t bits) {
        return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits)));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t first = word(weights[i / 2], i % 2 * 2), second = word(weights[i / 2], i % 2 * 2 + 1);
        const uint2 two = bit_cast<uint2>(unpack<Element>(word(token, i)));
        cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(d[0], d[1], d[2], d[3], high(first), low(first),
                                                 high(second), low(second), two.x, two.y, d[0], d[1], d[2],
                                                 d[3]);
      }
    }
  }
};

template <class Element, class Weight, int kExperts, int kK>
__global__ __launch_bounds__(32 * kLogitsWarps,
                             1) void logits_gemv_kernel(const __grid_constant__ LogitsArgs args) {
  constexpr int kChunks = kK / 8, kUnroll = 4;
  __shared__ float2 parts[kLogitsWarps][8][4];
  const int side = args.side, log_side = __ffs(side) - 1, row_tiles = (kExperts + side - 1) >> log_side;
  const int first_row = blockIdx.x % row_tiles * side, first_token = blockIdx.x / row_tiles * side;
  const int place = lane_id() / 4 & side - 1, last_token = args.tokens - 1;
  const uint8_t* weights =
      args.weight + int64_t{min(first_row + place, kExperts - 1)} * (kK * sizeof(Weight));
  const uint8_t* token = args.x + int64_t{min(first_token + place, last_token)} * (2 * kK);

  release_successor();
  // The predecessor may yet write the weights, so they come no further than L2.
  if (first_token == 0 && threadIdx.x % 4 == 0 && threadIdx.x < 4 * side)
    prefetch_bytes(weights, kK * sizeof(Weight));
  wait_for_predecessor();

  const int warp_chunks = 32 >> log_side, step = kLogitsWarps * warp_chunks;
  const int mine = (lane_id() / 4 >> log_side) * 4 + lane_id() % 4;
  int first = warp_id() * warp_chunks;
  LogitsChunk<Element, Weight> chunks[kUnroll];
  const auto fetch = [&] {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      chunks[u] = {};
      if (const int chunk = first + u * step + mine; chunk < kChunks)
        chunks[u].load(reinterpret_cast<const uint4*>(weights), reinterpret_cast<const uint4*>(token), chunk);
    }
  };
  fetch();

  const int my_row = threadIdx.x & side - 1, my_token = threadIdx.x >> log_side;
  const bool stores =
      my_token < side && first_row + my_row < kExperts && first_token + my_token <= last_token;
  const float bias = stores ? load_bias(args, first_row + my_row) : 0.0f;

  float2 sums{};
#pragma unroll 1
  for (;; fetch()) {
    float d[4] = {};
#pragma unroll
    for (const auto& chunk : chunks) chunk.multiply(d);
    sums.x += d[0] + d[2], sums.y += d[1] + d[3];
    if ((first += kUnroll * step) >= kChunks) break;
  }
  parts[warp_id()][lane_id() / 4][lane_id() % 4] = sums;
  __syncthreads();

  if (!stores) return;
  float sum = 0.0f;
#pragma unroll 1
  for (int block = 0; block < 8; block += side) {
#pragma unroll
    for (const auto& part : parts)
      sum += reinterpret_cast<const float*>(part[block + my_row])[block + my_token];
  }
  with_type(args.out, args.out_dtype, [&](auto* typed) {
    typed[int64_t{first_token + my_token} * kExperts + first_row + my_row] = sum + bias;
  });
}

template <class Element, class Weight, int kExperts, int kK>
struct LogitsGemv {
  static constexpr auto kKernel = logits_gemv_kernel<Element, Weight, kExperts, kK>;

  static void load() { allow_shared_memory(kKernel, 0), prefer_shared_memory(kKernel); }

  static void run(const LogitsArgs& args) {
    launch(kKernel, {ceil_div(kExperts, args.side) * ceil_div(args.tokens, args.side), 32 * kLogitsWarps},
           args, args);
  }
};

template <class Gemms>  // its `Variants`
struct Logits {
  static void load() { Gemms::load(); }
  static void run(const LogitsArgs& args) { Gemms::run(args.variant, args); }
};

}  // namespace moe
