// Checks trees as a model states them, and lays them out as a Forest.
#include <xxhash.h>

#include <cmath>
#include <map>

#include "ops/trees.h"

namespace cotan {
namespace {

constexpr int64_t kMostDepth = 16384;  // the decomposition has a dozen ops for each level
constexpr int64_t kMostSlots = 1 << 30;
constexpr int64_t kMostTargets = 1 << 20;
// Each leaf gets as many weights as the widest has, and a small file must not ask for gigabytes.
constexpr int64_t kFreeWeights = 1 << 22, kMostWeightsPerVote = 256;

void check_index(std::string_view role, int64_t index, int64_t count) {
  if (index < 0 || index >= count) fail(ErrorKind::BadFile, "{} {} is outside 0 to {}", role, index, count - 1);
}

void check_limit(std::string_view what, int64_t count, int64_t limit) {
  if (count > limit) fail(ErrorKind::Unsupported, "its trees have {} {}, past the limit, {}", count, what, limit);
}

/// A test as the keys after which its outcome turns.
struct Cuts {
  bool first_outcome;
  Ints keys;

  /// Between the cuts before `place` and that one.
  bool outcome(size_t place) const { return first_outcome != (place % 2 == 1); }
};

Cuts cuts_around(const std::vector<double>& members) {
  Ints keys;
  for (const double member : members) {
    if (!std::isnan(member)) keys.push_back(Forest::key_of(member));
  }
  std::ranges::sort(keys);
  Cuts cuts{false};
  for (const int64_t key : keys) {
    if (cuts.keys.empty() || cuts.keys.back() != key) cuts.keys.insert(cuts.keys.end(), {key - 1, key});
  }
  if (keys.empty()) cuts.keys = {Forest::kInfinity};
  return cuts;
}

Cuts cuts_of(const Trees::Branch& branch) {
  using enum Trees::Test;
  if (branch.test == Member) return cuts_around(branch.members);
  if (std::isnan(branch.threshold)) return {branch.test == Unequal, {Forest::kInfinity}};
  const int64_t key = Forest::key_of(branch.threshold);
  switch (branch.test) {
    case AtMost: return {true, {key}};
    case Below: return {true, {key - 1}};
    case AtLeast: return {false, {key - 1}};
    case Above: return {false, {key}};
    default: return {branch.test == Unequal, {key - 1, key}};
  }
}

/// Lays out each branch after those below it, so a subtree lies together.
class Layout {
 public:
  Layout(const Trees& trees, Forest& forest)
      : trees_(trees), forest_(forest), states_(trees.branches.size()), subtrees_(trees.branches.size()) {}

  void add_tree(Trees::Link root) {
    for (std::vector<Trees::Link> pending{root}; !pending.empty();) {
      const auto [index, is_leaf] = pending.back();
      check_index(is_leaf ? "leaf" : "node", index, is_leaf ? trees_.leaves : std::ssize(trees_.branches));
      if (is_leaf || states_[index] == State::Placed) {
        pending.pop_back();
      } else if (states_[index] == State::Entered) {
        subtrees_[index] = place_branch(trees_.branches[index]);
        states_[index] = State::Placed;
      } else {
        enter(index, pending);
      }
    }
    const Subtree tree = subtree(root);
    check_limit("levels", tree.depth, kMostDepth);
    forest_.roots.push_back({place(tree.top), tree.depth});
  }

 private:
  enum class State : uint8_t { Unseen, Entered, Placed };
  struct Subtree {
    Forest::Slot top;  ///< Each parent gets a copy.
    uint32_t depth;
  };

  void enter(int64_t index, std::vector<Trees::Link>& pending) {
    states_[index] = State::Entered;
    for (const Trees::Link below : {trees_.branches[index].if_false, trees_.branches[index].if_true}) {
      const bool is_branch = !below.is_leaf && below.index >= 0 && below.index < std::ssize(states_);
      if (is_branch && states_[below.index] == State::Entered) fail(ErrorKind::BadFile, "a tree has a cycle");
      pending.push_back(below);
    }
  }

  Subtree subtree(Trees::Link link) const {
    return link.is_leaf ? Subtree{{.key = Forest::kFirstLeaf + link.index}, 0} : subtrees_[link.index];
  }

  uint32_t place(Forest::Slot slot) {
    const auto at = static_cast<uint32_t>(forest_.slots.size());
    check_limit("nodes", at, kMostSlots);
    if (slot.is_leaf()) slot.pair = at;
    forest_.slots.push_back(slot);
    return at;
  }

  uint32_t column_of(int64_t feature, int64_t key_if_missing) {
    check_index("feature", feature, INT32_MAX);
    const auto [known, is_new] = columns_.try_emplace({feature, key_if_missing}, columns_.size());
    if (is_new) forest_.columns.push_back({feature, key_if_missing});
    forest_.features = std::max(forest_.features, feature + 1);
    return known->second;
  }

  /// A missing value joins the end that has its outcome. If neither has, it gets a cut of its own.
  Subtree place_branch(const Trees::Branch& branch) {
    Cuts cuts = cuts_of(branch);
    const bool is_like_first = branch.is_true_if_missing == cuts.first_outcome;
    const bool goes_right = !is_like_first && branch.is_true_if_missing == cuts.outcome(cuts.keys.size());
    if (!is_like_first && !goes_right) {
      cuts.keys.insert(cuts.keys.begin(), Forest::kMissingLeft);
      cuts.first_outcome = branch.is_true_if_missing;
    }
    const uint32_t column = column_of(branch.feature, goes_right ? Forest::kMissingRight : Forest::kMissingLeft);
    return place_search(branch, cuts, column, 0, cuts.keys.size());
  }

  /// A binary search among the cuts from `begin` to `end`.
  Subtree place_search(const Trees::Branch& branch, const Cuts& cuts, uint32_t column, size_t begin, size_t end) {
    if (begin == end) return subtree(cuts.outcome(begin) ? branch.if_true : branch.if_false);
    const size_t middle = (begin + end) / 2;
    const Subtree left = place_search(branch, cuts, column, begin, middle);
    const Subtree right = place_search(branch, cuts, column, middle + 1, end);
    const uint32_t pair = place(left.top);
    place(right.top);
    return {{cuts.keys[middle], column, pair}, std::max(left.depth, right.depth) + 1};
  }

  const Trees& trees_;
  Forest& forest_;
  std::vector<State> states_;
  std::vector<Subtree> subtrees_;
  std::map<std::pair<int64_t, int64_t>, uint32_t> columns_;
};

void add_weights(const Trees& trees, DType dtype, Forest& forest) {
  std::vector<int32_t>& firsts = forest.first_targets;
  firsts.assign(trees.leaves, static_cast<int32_t>(trees.targets));
  for (const Trees::Vote& vote : trees.votes) {
    check_index("leaf", vote.leaf, trees.leaves);
    check_index("target", vote.target, trees.targets);
    firsts[vote.leaf] = std::min(firsts[vote.leaf], static_cast<int32_t>(vote.target));
  }
  int64_t width = 1;
  for (const Trees::Vote& vote : trees.votes) width = std::max(width, vote.target - firsts[vote.leaf] + 1);
  for (int32_t& first : firsts) first = std::min(first, static_cast<int32_t>(trees.targets - width));
  check_limit("weights", trees.leaves * width, kFreeWeights + kMostWeightsPerVote * std::ssize(trees.votes));

  const bool sums = trees.combine == Trees::Combine::Sum;
  const Tensor weights = Tensor::full({trees.leaves, width}, sums ? 0 : -INFINITY, DType::F64);
  const std::span<double> elements = weights.mutable_data<double>();
  for (const auto& [leaf, target, weight] : trees.votes) {
    double& element = elements[leaf * width + target - firsts[leaf]];
    element = sums ? element + weight : std::max(element, weight);
  }
  forest.weights = weights.cast(dtype).frozen();
}

std::string identity_of(const Forest& forest) {
  XXH128_hash_t hash{};
  for (const auto part : {std::as_bytes(std::span(forest.columns)), std::as_bytes(std::span(forest.slots)),
                          std::as_bytes(std::span(forest.roots)), std::as_bytes(std::span(forest.first_targets)),
                          std::span(static_cast<const std::byte*>(forest.weights.raw()), forest.weights.byte_count())})
    hash = XXH3_128bits_withSeed(part.data(), part.size(), hash.high64 ^ hash.low64);
  return fmt::format("{} of {} trees hash={:016x}{:016x}", forest.combine == Trees::Combine::Sum ? "sum" : "max",
                     forest.roots.size(), hash.high64, hash.low64);
}

}  // namespace

std::shared_ptr<const Forest> make_forest(const Trees& trees, DType dtype) {
  if (trees.roots.empty()) fail(ErrorKind::BadFile, "it has no trees");
  if (trees.targets < 1) fail(ErrorKind::BadFile, "it has {} targets", trees.targets);
  check_limit("targets", trees.targets, kMostTargets);
  auto forest = std::make_shared<Forest>(Forest{.features = 1, .targets = trees.targets, .combine = trees.combine});
  forest->slots.reserve(2 * trees.branches.size() + trees.roots.size());
  Layout layout(trees, *forest);
  for (const Trees::Link root : trees.roots) layout.add_tree(root);
  if (forest->columns.empty()) forest->columns.push_back({0, Forest::kMissingLeft});  // which leaves read too
  add_weights(trees, dtype, *forest);
  forest->identity = identity_of(*forest);
  return forest;
}

}  // namespace cotan
