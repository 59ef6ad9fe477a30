// A CTA's part of one round of a GEMV.
#pragma once

#include "stream.cuh"

namespace moe {

constexpr int kWarpPrefetch = 2560;  // bytes: of all warps together, about what DRAM gives in a microsecond

// For weights that are read once.
MOE_DEVICE void prefetch_once(const uint8_t* address) {
  if constexpr (kHasBulkCopies)
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
                 "n"(kWarpPrefetch), "l"(kEvictFirst));
}

template <class C>
class GemvWorker {
  using P = typename C::P;
  using Format = typename P::Format;
  using Element = typename P::Element;
  using Round = typename C::Round;
  static constexpr int kTopK = C::Router::kTopK, kUnroll = C::kUnroll, kSplits = C::kSplits;
  static constexpr bool kPromote = P::kBlockScales || C::kTokenScales;
  static constexpr int kScaleUnits = C::kScaleUnits;

  // Of the items, and the strips that they belong to.
  struct Part {
    int first_item, items, first_strip, strips;

    MOE_DEVICE Part(int visits, int busy) {
      const int grains = C::kStrips * (C::kDown ? 1 : visits), grain = C::kDown ? visits : 1;
      const int share = quick_div(grains + gridDim.x - 1, gridDim.x);
      const uint32_t relieved = min(busy, share * gridDim.x - grains);
      const int first = min(share * blockIdx.x - min(blockIdx.x, relieved), grains);
      const int count = min(share - (blockIdx.x < relieved), grains - first);
      first_item = first * grain, items = count * grain;
      first_strip = C::kDown ? first : quick_div(first, visits);
      strips = C::kDown ? count : count ? quick_div(first + count - 1, visits) + 1 - first_strip : 0;
    }
  };

 public:
  // The first `busy` CTAs have had other work, and take a grain less as far as the others have room.
  MOE_DEVICE GemvWorker(const GemvArgs& args, const Round& round, uint8_t* memory, Ring<C>& ring,
                        int busy = 0)
      : args_(args),
        round_(round),
        memory_(memory),
        visits_(round, args.tokens),
        part_(visits_.count, busy),
        stream_(args, visits_, ring, part_.first_item, part_.items) {}

  // Begins to load a task, and the warp's later ones. False if the CTA has no such task.
  // `meanwhile` follows the first turn, so that its own loads do not queue behind all of them.
  template <class Meanwhile>
  MOE_DEVICE bool start(uint32_t task, Meanwhile meanwhile) {
    return stream_.start(task, meanwhile), !stream_.is_empty();
  }

  // Works them off. With kReleases, the successor may start once no more loads follow.
  template <bool kReleases = false>
  MOE_DEVICE void run() {
    float sums[4] = {};
#pragma unroll 1
    do {
      if (kReleases && stream_.has_asked_for_all()) release_successor();
      const Turn<C>& turn = stream_.oldest();
      const Place place = turn.place;
      multiply(turn, place, sums);
      if (C::ends_task(place.unit)) keep(turn, place, sums);
      stream_.replace_oldest();
    } while (!stream_.is_empty());
  }

  // Keeps DRAM busy for the 2 us from up's last load to down's first. More would hold up the end of up,
  // which queues behind it. The last visits are those that down reaches last.
  MOE_DEVICE void prefetch_for_down() const {
    const int warp = blockIdx.x * C::kWarps + warp_id();
    const int warps_per_visit = quick_div(gridDim.x * C::kWarps, visits_.count / 2 + 1) + 1;
    const int back = quick_div(warp, warps_per_visit),
              offset = (warp - back * warps_per_visit) * kWarpPrefetch;
    const uint8_t* start = args_.next_weights + visits_.expert(visits_.count - 1 - back) * args_.next_stride;
    if (back < visits_.count && offset + kWarpPrefetch <= args_.next_bytes && lane_id() == 0)
      prefetch_once(start + offset);
  }

  // A lane has one pair, and a warp one channel at a time. `adapted` is as in `Choices`.
  MOE_DEVICE void store_activated(uint32_t adapted) const {
#pragma unroll 1
    for (int i = warp_id(); i < part_.strips * C::kStripChannels; i += C::kWarps) {
      const int strip = i / C::kStripChannels, row = i % C::kStripChannels, pair = lane_id();
      const uint32_t item = (part_.first_strip + strip) * visits_.count + visits_.mine - part_.first_item;
      if (visits_.mine < 0 || item >= part_.items) continue;
      const int channel = part_.first_strip * C::kStripChannels + i;
      const auto sum = [&](int half) {
        const float plain = total(args_, memory_, strip, pair, row + 8 * half);
        if (!C::kLora || !(adapted >> round_.token_of(pair) & 1)) return plain;
        return plain + delta(pair, half * P::kChannels + channel);
      };
      static_cast<Element*>(args_.output)[(round_.first_pair + pair) * P::kChannels + channel] =
          Element(P::kGated ? P::activate(sum(0), sum(1)) : P::activate(sum(0)));
    }
  }

  // `beside(token, i)` is added to the CTA's i-th channel.
  template <class Beside>
  MOE_DEVICE void store_combined(uint32_t adapted, Beside beside) const {
    const int token = warp_id();
    if (token < round_.first_token || token >= min(round_.end_token, args_.tokens)) return;
#pragma unroll 1
    for (int i = lane_id(); i < 16 * part_.strips; i += 32) {
      float sum = beside(token, i);
#pragma unroll
      for (int pair = round_.start_of(token), slot = 0; slot < kTopK;
           ++slot, ++pair) {  // without a branch, loads overlap
        const float weight = C::Router::kWeightInput ? 1.0f : round_.slot(token, pair).weight;
        float y = total(args_, memory_, i / 16, C::kShard ? min(pair, args_.round_pairs - 1) : pair, i % 16);
        if (C::kLora && adapted >> token & 1) y += delta(pair, 16 * part_.first_strip + i);
        const float added = fmaf(weight, y, sum);
        sum = round_.adds(token, pair) ? added : sum;
      }
      static_cast<Element*>(args_.output)[token * P::kChannels + 16 * part_.first_strip + i] = Element(sum);
    }
  }

  MOE_DEVICE static float total(const GemvArgs& args, uint8_t* memory, int strip, int pair, int row) {
    const float* splits = partials(args, memory, strip, pair) + row;
    float sum = splits[0];
#pragma unroll
    for (int split = 1; split < kSplits; ++split) sum += splits[16 * split];
    return sum;
  }

 private:
  MOE_DEVICE const uint8_t* input_row(int row) const {
    return memory_ + args_.input_offset + row * C::kInputStride;
  }
  MOE_DEVICE float delta(int pair, int row) const {
    return unpack<Element>(__ldcg(reinterpret_cast<const uint16_t*>(args_.deltas) + pair * P::kRows + row)).x;
  }

  // [strip of this CTA][pair][16 rows of each split]
  MOE_DEVICE static float* partials(const GemvArgs& args, uint8_t* memory, int strip, int pair) {
    return reinterpret_cast<float*>(memory + args.partials_offset) +
           (strip * args.round_pairs + pair) * C::kPartialStride;
  }

  // Columns 32 * index onwards of a unit, in the order in which the format's lanes hold them.
  MOE_DEVICE static uint4 token_fragments(const uint8_t* unit, int index) {
    if constexpr (Format::kRun == 4) {
      const uint2* runs = reinterpret_cast<const uint2*>(unit + 64 * index) + lane_id() % 4;
      return {runs[0].x, runs[0].y, runs[4].x, runs[4].y};
    }
    if constexpr (Format::kRun > 4)
      return *reinterpret_cast<const uint4*>(unit + lane_id() % 4 * 2 * Format::kRun + 16 * index);
    return load_matrices(unit + 64 * index + lane_id() / 8 * 16);
  }

  // Which of the task's pairs is this token's, or -1.
  MOE_DEVICE int pair_of(const Place& place, int token) const {
    return __ffs(place.pairs & round_.pairs_of(token)) - 1;
  }

  // Of the strip.
  MOE_DEVICE static int row_of(int sum) { return sum / 2 * 8 + Format::StripRow::of_lane(); }

  // What multiplies sum i of the task's unit u.
  MOE_DEVICE float scale(const Turn<C>& turn, const Place& place, int u, int i) const {
    float scale = P::kBlockScales ? turn.block_scales[u / kScaleUnits][row_of(i)] : 1.0f;
    if constexpr (C::kTokenScales > 0) {
      const uint8_t* row = input_row(min(lane_id() % 4 * 2 + i % 2, args_.tokens - 1));
      scale *= reinterpret_cast<const float*>(
          row + C::kInputBytes)[(place.unit + u) * Format::kUnitK / C::kFp8Group];
    }
    return scale;
  }

  // Columns without a pair take any row.
  MOE_DEVICE void multiply(const Turn<C>& turn, const Place& place, float (&sums)[4]) const {
    const int token = Format::kRun > 2 ? lane_id() / 4 : lane_id() % 8;
    const uint8_t* row = input_row(C::kDown ? max(pair_of(place, token), 0) : min(token, args_.tokens - 1)) +
                         place.unit * 2 * Format::kUnitK;
    float partial[4] = {};
    float (&d)[4] = kPromote ? partial : sums;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u > 0 && !C::has_unit(place.unit, u)) break;
      const typename Format::StripRow rows[] = {stream_.row(u, 0), stream_.row(u, 1)};
#pragma unroll
      for (int index = 0; index < Format::kUnitK / 32; ++index) {
        const uint4 tokens = token_fragments(row + u * 2 * Format::kUnitK, index);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 top = rows[0].decode(2 * index + i), bottom = rows[1].decode(2 * index + i);
          mma_16x8x16<Element>({top.x, bottom.x, top.y, bottom.y}, word(tokens, 2 * i),
                               word(tokens, 2 * i + 1), d);
        }
      }
      if (kPromote && (u + 1) % kScaleUnits == 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i] = fmaf(partial[i], scale(turn, place, u + 1 - kScaleUnits, i), sums[i]), partial[i] = 0.0f;
      }
    }
  }

  // Moves a finished task's sums to shared memory. The first split brings the bias.
  MOE_DEVICE void keep(const Turn<C>& turn, const Place& place, float (&sums)[4]) const {
    const int split = place.task % kSplits;
    const typename P::RowTerms terms[] = {turn.terms(args_.weights, row_of(0)),
                                          turn.terms(args_.weights, row_of(2))};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (const int token = lane_id() % 4 * 2 + i % 2, pair = pair_of(place, token); pair >= 0) {
        const float sum =
            !C::kDown && C::Router::kWeightInput ? sums[i] * round_.slot(token, pair).weight : sums[i];
        partials(args_, memory_, place.strip - part_.first_strip, pair)[16 * split + row_of(i)] =
            split ? terms[i / 2].scaled(sum) : terms[i / 2].apply(sum);
      }
      sums[i] = 0.0f;
    }
  }

  const GemvArgs& args_;
  const Round& round_;
  uint8_t* memory_;  // the CTA's shared memory
  const Visits visits_;
  const Part part_;
  TurnStream<C> stream_;
};

}  // namespace moe
