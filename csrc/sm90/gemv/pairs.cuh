// Which (token, slot) pairs a GEMV works on, and how they share the reading of their experts.
//
// Only pairs with a local expert count. They are numbered in the order of tokens and slots.
#pragma once

#include "moe/routing.cuh"
#include "sm90/args.hpp"

namespace moe {

// The routing of all tokens, in up's and down's shared memory and between the two.
struct Choices {
  uint8_t counts[kGemvTokens];  // of each token's pairs
  Slot slots[kGemvPairs];       // those pairs, from `token * kTopK` on

  // By the token's warp, whose lanes hold its slots.
  template <int kTopK>
  MOE_DEVICE void write(int token, const Slot& slot) {
    const uint32_t local = __ballot_sync(kAllLanes, slot.expert >= 0);
    if (slot.expert >= 0) slots[token * kTopK + __popc(local & (1u << lane_id()) - 1)] = slot;
    if (lane_id() == 0) counts[token] = __popc(local);
  }
};

// The next tokens whose pairs are at most `most`, which is from kTopK to 32. A shard is given room for the
// pairs that it expects, and takes a second round only if far more come.
template <int kTopK>
class Round {
 public:
  MOE_DEVICE Round(const Choices& choices, int first_token, int most)
      : first_token(first_token), choices_(choices) {
    const uint64_t all = *reinterpret_cast<const uint64_t*>(choices.counts);
    const uint64_t later = all & kAllBytes << 8 * first_token;
    end_token = bytes_up_to(later * kEachByte, most);
    ends_ = (later & kAllBytes >> 64 - 8 * end_token) * kEachByte;
    first_pair = (all - later) * kEachByte >> 56, pairs = ends_ >> 56;
  }

  // From here on, pairs count from the round's first.
  MOE_DEVICE int start_of(int token) const { return ends_ << 8 >> 8 * token & 255; }
  MOE_DEVICE int end_of(int token) const { return ends_ >> 8 * token & 255; }
  MOE_DEVICE uint32_t pairs_of(int token) const { return below(end_of(token)) - below(start_of(token)); }
  MOE_DEVICE int token_of(int pair) const { return min(bytes_up_to(ends_, pair), kGemvTokens - 1); }
  MOE_DEVICE const Slot& slot(int token, int pair) const {
    return choices_.slots[token * kTopK + pair - start_of(token)];
  }

  int first_token, end_token, first_pair, pairs;

 private:
  // A product with the first sums each byte with those below it.
  static constexpr uint64_t kEachByte = 0x0101010101010101, kAllBytes = ~uint64_t{0};

  MOE_DEVICE static int bytes_up_to(uint64_t bytes, int most) {
    return __popcll((128 + most) * kEachByte - bytes & 128 * kEachByte);
  }
  MOE_DEVICE static uint32_t below(int bit) { return __funnelshift_lc(kAllLanes, 0, bit); }

  const Choices& choices_;
  uint64_t ends_;  // byte t: the round's pairs up to those of token t
};

// A visit reads an expert once for all the tokens that chose it. Lane p of every warp describes pair p.
class Visits {
 public:
  template <int kTopK>
  MOE_DEVICE Visits(const Round<kTopK>& round, int tokens) {
    const int token = round.token_of(lane_id());
    expert_ = lane_id() < round.pairs ? round.slot(token, lane_id()).expert : -1;
    uint32_t pairs = 1u << lane_id();  // of this one's visit
    const uint32_t below = pairs - 1;
    if (tokens > 1) {
      // A token has one column, so its second choice of an expert is a visit of its own.
      const uint32_t same = __match_any_sync(kAllLanes, expert_);
      const bool repeat = same & below & round.pairs_of(token);
      const uint32_t repeats = __ballot_sync(kAllLanes, repeat);
      if (!repeat) pairs = same & ~repeats;
    }
    const uint32_t firsts = __ballot_sync(kAllLanes, expert_ >= 0 && !(pairs & below));
    count = __popc(firsts);
    mine = expert_ < 0 ? -1 : __popc(firsts & ~pairs & (pairs - 1));
  }

  MOE_DEVICE uint32_t pairs(int visit) const { return __ballot_sync(kAllLanes, mine == visit); }
  MOE_DEVICE int expert(int visit) const { return __reduce_max_sync(kAllLanes, mine == visit ? expert_ : 0); }

  int count, mine;  // mine: -1 if there is no such pair

 private:
  int expert_;
};

}  // namespace moe
