// Takes rows down the trees of a Forest.
//
// A step is three loads that wait for each other, and no jump. So eight walks go side by side, each in a register:
// eight rows down one tree, or, for the rows that are left over, one row down eight trees. Vector gathers would do the
// same loads, and are slower on most processors. A tile's rows first become keys, laid out so that one address serves
// all eight:
//
//   keys[group][column][row in the group]
//
// A row's weights are combined in the order of the trees, so its result is the same however the work is cut.
#include "ops/trees.h"

#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kWalks = 8;             // with the two tables, as many as there are registers for
constexpr uint32_t kStepsPerCheck = 4;    // asking whether all have arrived costs about half a step
constexpr int64_t kTileBytes = 96 << 10;  // of keys, which stay in L2 beside the tree that is being read
constexpr int64_t kLeastOwnRows = 64;     // a thread with fewer would fetch each tree for little use
constexpr double kCyclesPerStep = 3;

using Slot = Forest::Slot;
using Walks = std::array<const Slot*, kWalks>;

/// Walk i reads its keys from `keys + i * kKeyStride`.
template <int64_t kKeyStride>
[[gnu::always_inline]] inline void descend(const Slot* slots, const int64_t* keys, uint32_t depth, Walks& at) {
  for (uint32_t left = depth; left > 0; --left) {
    COTAN_UNROLL
    for (int64_t walk = 0; walk < kWalks; ++walk) {
      const Slot& slot = *at[walk];
      at[walk] = slots + slot.pair + (keys[slot.column * kWalks + walk * kKeyStride] > slot.key);
    }
    if (left % kStepsPerCheck != 0) continue;
    int64_t least_key = INT64_MAX;
    COTAN_UNROLL
    for (const Slot* slot : at) least_key = std::min(least_key, slot->key);
    if (least_key >= Forest::kFirstLeaf) return;
  }
}

/// The keys of some rows.
struct Tile {
  const Forest& forest;
  int64_t* keys;
  int64_t rows;

  int64_t* keys_of(int64_t row) const {
    return keys + (row - row % kWalks) * std::ssize(forest.columns) + row % kWalks;
  }

  template <class T>
  void fill(const T* x, int64_t features) const {
    for (int64_t row = 0; row < rows; ++row, x += features) {
      int64_t* key = keys_of(row);
      for (const auto [feature, key_if_missing] : forest.columns) {
        *key = std::isnan(x[feature]) ? key_if_missing : Forest::key_of(x[feature]);
        key += kWalks;
      }
    }
  }

  /// Calls `arrive(tree, row, leaf)` for each row and each of those trees, and for one row in the order of the trees.
  template <class Arrive>
  void walk(int64_t first_tree, int64_t end_tree, Arrive arrive) const {
    const Slot* slots = forest.slots.data();
    const int64_t grouped = rows - rows % kWalks, columns = std::ssize(forest.columns);
    for (int64_t tree = first_tree; tree < end_tree && grouped > 0; ++tree) {
      const Forest::Root root = forest.roots[tree];
      for (int64_t row = 0; row < grouped; row += kWalks) {
        Walks at;
        COTAN_UNROLL
        for (const Slot*& slot : at) slot = slots + root.slot;
        descend<1>(slots, keys + row * columns, root.depth, at);
        COTAN_UNROLL
        for (int64_t walk = 0; walk < kWalks; ++walk) arrive(tree, row + walk, at[walk]->leaf());
      }
    }
    for (int64_t tree = first_tree; tree < end_tree; tree += kWalks) {
      for (int64_t row = grouped; row < rows; ++row) {
        Walks at;
        uint32_t depth = 0;
        COTAN_UNROLL
        for (int64_t walk = 0; walk < kWalks; ++walk) {
          const Forest::Root root = forest.roots[std::min(tree + walk, end_tree - 1)];
          at[walk] = slots + root.slot;
          depth = std::max(depth, root.depth);
        }
        descend<0>(slots, keys_of(row), depth, at);
        COTAN_UNROLL
        for (int64_t walk = 0; walk < kWalks; ++walk) {
          if (tree + walk < end_tree) arrive(tree + walk, row, at[walk]->leaf());
        }
      }
    }
  }
};

template <class T>
class TreeRoutine {
 public:
  explicit TreeRoutine(const Site& site)
      : forest_(attributes<TreeEnsembleAttributes>(site.node).forest),
        weights_(forest_->weights.cast(dtype_of<T>())),
        rows_(site.operands[0].shape[0]),
        features_(site.operands[0].shape[1]),
        trees_(std::ssize(forest_->roots)) {
    double steps = 0;
    for (const Forest::Root& root : forest_->roots) steps += root.depth + 1;
    threads_ = useful_threads(site.threads, steps * static_cast<double>(rows_) * kCyclesPerStep);
    shares_trees_ = threads_ > 1 && rows_ < threads_ * kLeastOwnRows;
    const int64_t row_bytes = std::ssize(forest_->columns) * int64_t{sizeof(int64_t)};
    const int64_t most_rows = std::max(kTileBytes / row_bytes, kWalks);
    const int64_t tiles = round_up(ceil_div(rows_, most_rows), shares_trees_ ? 1 : threads_);
    tile_rows_ = round_up(ceil_div(rows_, tiles), kWalks);
    tile_keys_ = tile_rows_ * std::ssize(forest_->columns);
  }

  size_t scratch_bytes() const {
    return sizeof(int64_t) * (shares_trees_ ? tile_keys_ + trees_ * tile_rows_ : threads_ * tile_keys_);
  }

  void operator()(const Invocation& run) const {
    auto* scratch = static_cast<int64_t*>(run.scratch);
    parallel_for(shares_trees_ ? 1 : threads_, ceil_div(rows_, tile_rows_), [&](int64_t task, int worker) {
      const int64_t first = task * tile_rows_;
      const Tile tile{*forest_, scratch + worker * tile_keys_, std::min(tile_rows_, rows_ - first)};
      tile.fill(run.operand<T>(0) + first * features_, features_);
      run_tile(tile, run.result<T>() + first * forest_->targets);
    });
  }

 private:
  void run_tile(const Tile& tile, T* y) const {
    const T* weights = weights_.data<T>().data();
    const int32_t* firsts = forest_->first_targets.data();
    const int64_t width = weights_.shape()[1], targets = forest_->targets;
    const bool sums = forest_->combine == Trees::Combine::Sum;
    std::fill_n(y, tile.rows * targets, sums ? 0 : -INFINITY);
    if (sums && targets == 1) return visit(tile, [=](int64_t, int64_t row, int64_t leaf) { y[row] += weights[leaf]; });
    if (sums && width == 1)
      return visit(tile, [=](int64_t, int64_t row, int64_t leaf) { y[row * targets + firsts[leaf]] += weights[leaf]; });
    visit(tile, [=](int64_t, int64_t row, int64_t leaf) {
      T* scores = y + row * targets + (width == targets ? 0 : firsts[leaf]);
      const T* own = weights + leaf * width;
      for (int64_t i = 0; i < width; ++i) scores[i] = sums ? scores[i] + own[i] : std::max(scores[i], own[i]);
    });
  }

  /// Threads that share the trees only note the leaves, behind the keys.
  template <class Arrive>
  void visit(const Tile& tile, Arrive arrive) const {
    if (!shares_trees_) return tile.walk(0, trees_, arrive);
    int64_t* leaves = tile.keys + tile_keys_;
    const int64_t rows = tile.rows;
    note_leaves(tile, leaves);
    for (int64_t tree = 0; tree < trees_; ++tree) {
      for (int64_t row = 0; row < rows; ++row) arrive(tree, row, leaves[tree * rows + row]);
    }
  }

  void note_leaves(const Tile& tile, int64_t* leaves) const {
    parallel_for(threads_, ceil_div(trees_, kWalks), [&](int64_t task, int /*worker*/) {
      tile.walk(
          task * kWalks, std::min(task * kWalks + kWalks, trees_),
          [leaves, rows = tile.rows](int64_t tree, int64_t row, int64_t leaf) { leaves[tree * rows + row] = leaf; });
    });
  }

  std::shared_ptr<const Forest> forest_;
  Tensor weights_;
  int64_t rows_, features_, trees_;
  int threads_;
  bool shares_trees_;  ///< Whether each thread takes some of the trees, and not some of the rows.
  int64_t tile_rows_, tile_keys_;
};

template <class T>
Routine lower_as(const Site& site) {
  const TreeRoutine<T> routine(site);
  return {name_of(site), routine.scratch_bytes(), routine};
}

Routine lower_tree_ensemble(const Site& site) {
  return site.dtypes[0] == DType::F64 ? lower_as<double>(site) : lower_as<float>(site);
}

}  // namespace

std::vector<Lowering> tree_lowerings() {
  return {{.kind = OpKind::TreeEnsemble, .lower = lower_tree_ensemble, .takes_f64 = true}};
}

}  // namespace cotan::cpu
