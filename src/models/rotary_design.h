// How fast a decoder turns each pair of a head's elements as the position grows.
#pragma once

#include "cotan/graph.h"
#include "models/settings.h"

namespace cotan::models {

/// Pair i turns by base^(-2 i / size) at each position. A scaling slows some pairs, to reach a longer context.
struct RotaryDesign {
  enum class Scaling {
    None,
    Linear,    ///< All pairs, by `factor`.
    Dynamic,   ///< The base grows with a sequence that is longer than `original_context`.
    Llama3,    ///< By `factor` those that turn under `few_turns` times in `original_context`, and none that turn over
               ///< `many_turns` times. Between those it is linear in the turns.
    Yarn,      ///< The same, but linear in the pair's number.
    LongRope,  ///< By `divisors`, or by `long_divisors` in a sequence that is longer than `original_context`.
  };

  int64_t size = 0;  ///< So many of a head's first elements turn.
  double base = 10000;
  Scaling scaling = Scaling::None;
  double factor = 1;
  int64_t original_context = 0;
  double few_turns = 1;     ///< `low_freq_factor`, or `beta_slow`.
  double many_turns = 32;   ///< `high_freq_factor`, or `beta_fast`.
  bool rounds_ramp = true;  ///< Whether Yarn's ramp starts and ends at whole pairs.
  /// One for each pair, or none. They apply under any scaling, so GGUF's `rope_freqs` go here.
  std::vector<double> divisors;
  std::vector<double> long_divisors;
  double amplitude = 1;  ///< Multiplies the cosines and sines.
};

/// By how much each pair is slowed in a sequence within the original context.
std::vector<double> slowdowns_of(const RotaryDesign& rotary);

struct Rotation {
  Value cos, sin;  ///< f32[B, S, size / 2].
};
/// For integer `positions` [B, S]. Only `Dynamic` and `LongRope` read the sequences' `lengths`, which broadcast to
/// those. Null lengths are within the original context.
Rotation rotation_at(const RotaryDesign& rotary, const Value& positions, const Value& lengths);

}  // namespace cotan::models
