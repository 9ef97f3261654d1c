// Choosing the sizes at which a file is fitted and checked.
#pragma once

#include <random>

#include "formats/onnx/export/domain.h"
#include "formats/onnx/export/formulas.h"

namespace cotan::onnx {

using Samples = std::vector<Sample>;

/// Beyond this an axis is probed only as far as that costs next to nothing.
inline constexpr int64_t kLongestUsual = 1 << 20;

struct BuildCost {
  double bytes = 0, seconds = 0;
};

/// Each function gives the samples that the model accepts, and that no earlier call gave.
class Probes {
 public:
  Probes(Sampler& sampler, const Domain& domain);

  /// Each move alone, in leaps up to `longest`. A further call goes on from there.
  Samples far(int64_t longest);
  /// All moves at once at some hundreds, where no op has a special case; or else the base. `far` comes first.
  Sample large();
  /// The base, and each move alone beside it and at its shortest.
  Samples near();
  /// Each move alone at small lengths, at round ones, and beside the graph's own numbers. A small graph gets more.
  Samples sweep();
  /// All moves at once, at equal lengths and at random ones.
  Samples mixed(int count);
  /// Some moves in leaps while the rest are short, so that each pair is seen long and short in every combination.
  /// A small graph gets more combinations, and more short lengths. `far` and `near` come first.
  Samples corners();
  /// The points beside a threshold, or on the way there. Its term has an entry for each of `fitted`.
  /// Refuses the model if the threshold is beyond what any move reaches alone.
  Samples around(const Threshold& threshold, const std::vector<Point>& fitted);
  /// The base with other values in the inputs that the builder reads.
  Samples other_decisions();
  /// Each axis that only moves with others, alone at 1, where it broadcasts against them.
  Samples broadcasting();

  /// The length at which `far` gave up, for each move whose builds grew too costly. Otherwise nothing.
  std::optional<int64_t> cut_short_at(size_t move) const;

 private:
  using Moves = std::vector<size_t>;

  /// The lengths of a move that are known to be accepted.
  struct Reach {
    int64_t least, most;
    int64_t leap = 4;  ///< What `most` is multiplied by next: 0 if the model refuses more, and 1 if it costs too much.
    bool may_be_empty = false;
  };

  /// Tries the nearest multiple of the move's unit, if the length itself is refused.
  std::optional<Sample> build(const Move& move, const Point& from, int64_t length);
  void add(std::optional<Sample> sample, Samples& samples);
  void add_along(size_t move, const Point& from, int64_t length, Samples& samples);
  /// Finds where the model begins to refuse, by halving. Gives the last length that it accepts.
  int64_t find_edge(const Move& move, int64_t accepted, int64_t refused);
  void climb(size_t move, int64_t longest, Samples& samples);
  /// The base with all other moves as near to this length as the model allows.
  Point shortened(const Moves& but, int64_t length);
  void climb_together(const Moves& moves, Point sizes, Samples& samples);

  Sampler& sampler_;
  const Domain& domain_;
  BuildCost base_cost_;
  std::vector<Reach> reaches_;
  std::set<Point> given_;
  std::mt19937_64 random_;
};

}  // namespace cotan::onnx
