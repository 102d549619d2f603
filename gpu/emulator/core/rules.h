// The instruction set as a table. Python looks up each instruction in it, and refuses what it lacks.
//
// A pattern is a regular expression for an opcode with its modifiers, in which a dot is only a dot.
// A signature has a letter for each operand, in capitals if it is written:
//   r  up to 32 bits     l  64 bits     p  predicate     a  address     m  member mask     t  branch target
//   s  a sum of wgmma, read and written. They are too many for an Instruction, so its first operand is the row of a
//      list: their count, and then their rows.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "warp.h"

using std::string;

struct Rule {
  string pattern, signature;
  Handler run;
  Flow flow;
};

template <class T>
constexpr char SOURCE = std::is_same_v<T, bool> ? 'p'
                        : sizeof(T) == 8        ? 'l'
                                                : 'r';
template <class T>
constexpr char TARGET = SOURCE<T> - 'a' + 'A';

// Makes a handler of a function of one lane's values. The loop covers all 32 lanes, so that it vectorises,
// which means that the function must be harmless on the garbage that idle lanes hold.
template <class Function, class Call = decltype(&Function::operator())>
struct LaneWise;

template <class Function, class Result, class... Sources>
struct LaneWise<Function, Result (Function::*)(Sources...) const> {
  static constexpr char signature[] = {TARGET<Result>, SOURCE<Sources>..., 0};

  [[gnu::flatten]] static void run(Warp& warp, Instruction& in, Mask lanes) {
    apply(warp, in, lanes, std::index_sequence_for<Sources...>());
  }

  template <size_t... i>
  static void apply(Warp& warp, Instruction& in, Mask lanes, std::index_sequence<i...>) {
    auto result = [&](int lane) { return Function()(warp.read<Sources>(in.operand[i + 1], lane)...); };
    if constexpr (std::is_same_v<Result, bool>) {
      warp.write_predicate(in.operand[0], lanes_where(result), lanes);
    } else {
      alignas(32) Word<Result> values[LANES];
      for (int lane = 0; lane < LANES; ++lane) values[lane] = to_word(result(lane));
      warp.write(in.operand[0], values, lanes);
    }
  }
};

struct Rules {
  std::vector<Rule> all;

  [[gnu::noinline]] void add(const string& pattern, const string& signature, Handler run, Flow flow = Flow::Plain) {
    all.push_back({pattern, signature, run, flow});
  }

  // A "#" in the pattern stands for `type`.
  [[gnu::noinline]] void add_typed(const char* pattern, const char* type, const char* signature, Handler run) {
    string spelt = pattern;
    if (size_t mark = spelt.find('#'); mark != string::npos) spelt.replace(mark, 1, type);
    add(spelt, signature, run);
  }

  template <class Function>
  void lanewise(const char* pattern, const char* type, Function) {
    add_typed(pattern, type, LaneWise<Function>::signature, LaneWise<Function>::run);
  }

  template <class Function>
  void lanewise(const char* pattern, Function function) {
    lanewise(pattern, "", function);
  }
};

inline void do_nothing(Warp&, Instruction&, Mask) {}
