// One projection of all experts: where its rows lie, and what turns their sums into results.
#pragma once

#include "device.cuh"

namespace moe {

enum class Scales { none, tensor, halves, channel, block };

// One special-function operation, where exp and a reciprocal take two.
MOE_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

MOE_DEVICE float times_sigmoid(float x, float argument) {
  return fmaf(0.5f * x, fast_tanh(0.5f * argument), 0.5f * x);
}

MOE_DEVICE float soft_cap(float x, float cap) { return cap * fast_tanh(x * (1.0f / cap)); }

// `Spec` is generated for each problem (moe_kernels/cutlass/specs.py). It holds:
//   Format                       a policy from formats/
//   kExperts, kChannels, kK      a gated projection has two halves of kChannels rows: gate and up
//   kGated, kInterleaved         whether there are two halves, and whether the checkpoint alternates them
//   kLineStride, kExpertStride   in bytes; a line is Format::kRowsPerLine rows, or a column if kTransposed
//   kScales, kBlockRows, kBlockK, Bias (void for none)
//   kActivation, kAlpha, kLimit, kGateCap, kUpCap (0 for none)
template <class Spec>
struct Projection : Spec {
  using Format = typename Spec::Format;
  using Element = typename Format::Element;
  using Bias = typename Spec::Bias;

  static constexpr int kHalves = Spec::kGated ? 2 : 1;
  static constexpr int kRows = kHalves * Spec::kChannels;
  static constexpr bool kBlockScales = Spec::kScales == Scales::block;
  static constexpr bool kRowScales = Spec::kScales != Scales::none && !kBlockScales,
                        kBiased = !std::is_void_v<Bias>;
  static constexpr int kScaleColumns = ceil_div(Spec::kK, Spec::kBlockK);

  // Repacking puts the halves in order; their scales and biases stay as the checkpoint has them.
  static constexpr bool kLinesAlternate = Spec::kInterleaved && Format::kRowsPerLine == 1;
  static constexpr int kLines = Spec::kChannels / Format::kRowsPerLine;  // in each half
  static constexpr int kLineBytes =
      Format::kRowsPerLine > 1 ? Spec::kLineStride : Spec::kK * Format::kChunkBytes / Format::kChunkK;
  static constexpr int kEightRowBytes = Format::kChunkBytes * 8 / Format::kRowsPerLine;  // of a chunk
  // That may surely be read of an expert: its last line can be shorter than the stride.
  static constexpr int64_t kExpertBytes =
      ((Spec::kTransposed ? Spec::kK : kHalves * kLines) - 1) * Spec::kLineStride;
  static constexpr int64_t kStepToNextLine = (kLinesAlternate ? 2 : 1) * Spec::kLineStride;
  static constexpr int64_t kStepToUpHalf = (kLinesAlternate ? 1 : kLines) * Spec::kLineStride;

  MOE_DEVICE static int checkpoint_row(int half, int channel) {
    return Spec::kInterleaved ? 2 * channel + half : half * Spec::kChannels + channel;
  }

  MOE_DEVICE static const uint8_t* line(const Weights& weights, int expert, int half, int channel) {
    return weights.data + expert * int64_t{Spec::kExpertStride} + half * kStepToUpHalf +
           channel / Format::kRowsPerLine * kStepToNextLine;
  }

  // The scales of this row's blocks, along K.
  MOE_DEVICE static const float* block_scales(const Weights& weights, int expert, int half, int channel) {
    const int64_t block_row =
        expert * ceil_div(kRows, Spec::kBlockRows) + checkpoint_row(half, channel) / Spec::kBlockRows;
    return weights.scale + block_row * kScaleColumns;
  }

  // Loaded ahead of use, so nothing is computed from the values until `apply`.
  struct RowTerms {
    float scale;
    std::conditional_t<std::is_void_v<Bias>, float, Bias> bias;

    MOE_DEVICE float scaled(float sum) const { return sum * (scale * Format::kGain); }
    MOE_DEVICE float apply(float sum) const {
      if constexpr (std::is_void_v<Bias>) return scaled(sum);
      // Left to itself, the compiler fuses these for some widths of a tile and not for others.
      return fmaf(sum, scale * Format::kGain, static_cast<float>(bias));
    }
  };

  MOE_DEVICE static const float& row_scale(const Weights& weights, int expert, int half, int channel) {
    const int row = checkpoint_row(half, channel);
    const float* scales = Format::kRowsPerLine > 1 ? weights.global_scale : weights.scale;
    if constexpr (Spec::kScales == Scales::channel) return scales[expert * kRows + row];
    if constexpr (Spec::kScales == Scales::halves)
      return scales[2 * expert + (Spec::kInterleaved ? row % 2 : 2 * row >= kRows)];
    return scales[expert];
  }

  MOE_DEVICE static const Bias* bias(const Weights& weights, int expert, int half, int channel) {
    return static_cast<const Bias*>(weights.bias) + (expert * kRows + checkpoint_row(half, channel));
  }

  MOE_DEVICE static RowTerms row_terms(const Weights& weights, int expert, int half, int channel) {
    RowTerms terms{1.0f, {}};
    if constexpr (kRowScales) terms.scale = __ldg(&row_scale(weights, expert, half, channel));
    if constexpr (kBiased) terms.bias = *bias(weights, expert, half, channel);
    return terms;
  }

  MOE_DEVICE static float activate(float x) {
    using A = Activation;
    if constexpr (Spec::kLimit > 0 && Spec::kActivation != A::swiglu_step) x = at_most(x, Spec::kLimit);
    switch (Spec::kActivation) {
      case A::silu: return times_sigmoid(x, x);
      case A::swiglu_oai: return times_sigmoid(x, Spec::kAlpha * x);
      case A::swiglu_step: return at_most(times_sigmoid(x, x), Spec::kLimit);
      case A::situ: return times_sigmoid(soft_cap(x, Spec::kGateCap), x);
      case A::sigmoid: return times_sigmoid(1.0f, x);
      case A::gelu: return 0.5f * x * (1.0f + erff(0.70710678f * x));
      case A::gelu_tanh: return times_sigmoid(x, x * fmaf(x * x, 0.07135482f, 1.59576912f));
      case A::relu: return at_least(x, 0.0f);
      case A::relu2: return at_least(x, 0.0f) * at_least(x, 0.0f);
      case A::tanh: return fast_tanh(x);
      case A::hardswish: return x * __saturatef(fmaf(x, 1.0f / 6, 0.5f));
      case A::leaky_relu: return x > 0 ? x : Spec::kAlpha * x;
      default: return x;
    }
  }

  MOE_DEVICE static float activate(float gate, float up) {
    if constexpr (Spec::kLimit > 0) up = at_least(at_most(up, Spec::kLimit), -Spec::kLimit);
    if constexpr (Spec::kUpCap > 0) up = soft_cap(up, Spec::kUpCap);
    return activate(gate) * (Spec::kActivation == Activation::swiglu_oai ? up + 1.0f : up);
  }
};

}  // namespace moe
