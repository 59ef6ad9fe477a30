// Which decoder an instruction goes to. Branches are the parser's, which knows the labels.
#pragma once

#include "asynchronous.hpp"
#include "collectives.hpp"
#include "floats.hpp"
#include "matrices.hpp"

namespace simulator {

inline Lanes every_lane(Warp&, Lanes lanes) { return lanes; }

inline void decode_arithmetic(Statement& s) {
  const Type type = s.take_type();
  type.is_float() ? decode_float(s, type) : decode_integer(s, type);
}

inline void decode_set_predicate(Statement& s) {
  const int combination = s.choose({"and", "or", "xor"});
  if (combination < 0) return decode_arithmetic(s);
  const Register d = s[0], other = s[3], compared = s.kernel.allocate(false);
  s.operands[0] = {{compared}}, s.operands.pop_back();
  decode_arithmetic(s);
  s.lanewise([=](bool a, bool b) { return std::array{a & b, a | b, a ^ b}[combination]; },
             {d, compared, other});
}

inline void decode_set(Statement& s) {
  const Type to = s.take_type();
  decode_float_comparison(s, to, s.take_type());
}

inline void decode_fault(Statement& s, const char* what) {
  s.modifiers.clear();
  s.emit([=](Warp&, Lanes lanes) { throw Fault{what, std::countr_zero(lanes)}; });
}

inline void decode(Statement& s) {
  using Decoder = void (*)(Statement&);
  static const auto kDecoders = [] {
    const std::pair<std::vector<std::string>, Decoder> families[] = {
        {{"mov"}, decode_move},
        {{"selp"}, decode_select},
        {{"setp"}, decode_set_predicate},
        {{"set"}, decode_set},
        {{"cvt"}, decode_conversion},
        {{"prmt"}, decode_permute},
        {{"lop3"}, decode_lookup_logic},
        {{"shf"}, decode_funnel_shift},
        {{"dp2a", "dp4a"}, decode_dot_product},
        {{"vadd2", "vsub2", "vabsdiff2", "vmin2", "vmax2", "vadd4", "vsub4", "vabsdiff4", "vmin4", "vmax4"},
         decode_video},
        {{"ld", "ldu", "st"}, decode_load_or_store},
        {{"atom", "red"}, decode_atomic},
        {{"cvta"}, decode_address_conversion},
        {{"discard"}, decode_discard},
        {{"cp"}, decode_asynchronous},
        {{"mbarrier"}, decode_mbarrier},
        {{"shfl"}, decode_shuffle},
        {{"vote"}, decode_vote},
        {{"match"}, decode_match},
        {{"redux"}, decode_warp_reduction},
        {{"activemask"}, decode_active_mask},
        {{"bar", "barrier"}, decode_barrier},
        {{"ldmatrix"}, decode_load_matrices},
        {{"movmatrix"}, decode_move_matrix},
        {{"mma"}, decode_mma},
        {{"prefetch", "fence", "membar"}, [](Statement& s) { s.modifiers.clear(); }},
        {{"nanosleep"}, [](Statement& s) { s.take("u32"), s.emit_yielding(every_lane); }},
        {{"ret", "exit"}, [](Statement& s) { s.take("uni"), s.emit_branch(every_lane, Instruction::kExit); }},
        {{"trap", "brkpt"}, [](Statement& s) { decode_fault(s, "the kernel trapped"); }},
        {{"call"}, [](Statement& s) { decode_fault(s, "unsupported instruction: call"); }},
    };
    std::map<std::string, Decoder> decoders;
    for (const auto& [names, decoder] : families)
      for (const auto& name : names) decoders[name] = decoder;
    return decoders;
  }();
  kDecoders.contains(s.name) ? kDecoders.at(s.name)(s) : decode_arithmetic(s);
  require(s.modifiers.empty());
}

}  // namespace simulator
