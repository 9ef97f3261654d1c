// Ensembles of decision trees.
//
//   TreeEnsemble   (x [rows, features]) -> y [rows, targets]
//
// Each row goes down each tree, and y combines the weights of the leaves that it reaches, in the order of the trees.
// x is f32 or f64, and is compared exactly. Its derivative is zero.
#pragma once

#include <bit>

#include "ops/op.h"

namespace cotan {

/// Trees as a model states them. Branches may share what lies below them.
struct Trees {
  enum class Test { AtMost, Below, AtLeast, Above, Equal, Unequal, Member };
  enum class Combine { Sum, Max };
  struct Link {
    int64_t index;
    bool is_leaf;
  };
  struct Branch {
    int64_t feature;
    Test test;
    double threshold;
    bool is_true_if_missing;  ///< For NaN.
    Link if_true, if_false;
    std::vector<double> members;
  };
  struct Vote {
    int64_t leaf, target;
    double weight;
  };

  std::vector<Link> roots;
  std::vector<Branch> branches;
  int64_t leaves = 0, targets = 0;
  std::vector<Vote> votes;
  Combine combine = Combine::Sum;  ///< Under `Max`, a target that gets no vote is -inf.
};

/// Trees in which every test is one comparison of integers, so that a row goes down without a jump:
///
///   slot = slots[slot.pair + (key of the row in slot.column > slot.key)]
///
/// A leaf's key is above any row's, and its pair is itself, so a row that has arrived stays.
struct Forest {
  /// Keys are in the order of the numbers. Those of NaN lie just outside the infinities'.
  static constexpr int64_t kInfinity = 0x7FF0'0000'0000'0000;
  static constexpr int64_t kMissingLeft = -kInfinity - 1, kMissingRight = kInfinity + 1, kFirstLeaf = kInfinity + 2;
  static int64_t key_of(double number) {
    const auto bits = std::bit_cast<int64_t>(number);
    return bits < 0 ? -(bits & INT64_MAX) : bits;
  }

  struct Column {
    int64_t feature;
    int64_t key_if_missing;
  };
  struct Slot {
    int64_t key;
    uint32_t column, pair;
    bool is_leaf() const { return key >= kFirstLeaf; }
    int64_t leaf() const { return key - kFirstLeaf; }
  };
  struct Root {
    uint32_t slot, depth;
  };

  std::vector<Column> columns;  ///< At least one.
  std::vector<Slot> slots;
  std::vector<Root> roots;
  /// [leaves, width], for the targets from each leaf's first on.
  Tensor weights;
  std::vector<int32_t> first_targets;
  int64_t features = 0;  ///< As many as a row needs.
  int64_t targets = 0;
  Trees::Combine combine = Trees::Combine::Sum;
  std::string identity;
};

/// Throws `ErrorKind::BadFile` on a cycle or an index out of range. The weights are kept as `dtype`.
std::shared_ptr<const Forest> make_forest(const Trees& trees, DType dtype);

struct TreeEnsembleAttributes {
  std::shared_ptr<const Forest> forest;
};
std::string describe(const TreeEnsembleAttributes& ensemble);

Value tree_ensemble(const Value& x, std::shared_ptr<const Forest> forest);

}  // namespace cotan
