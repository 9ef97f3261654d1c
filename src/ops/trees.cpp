// Ensembles of decision trees. The decomposition takes all rows down all trees at once, a level at a time.
#include "ops/trees.h"

#include <cmath>

#include "ops/family.h"

namespace cotan {
namespace {

Types infer_tree_ensemble(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  const Forest& forest = *attributes<TreeEnsembleAttributes>(node).forest;
  const TensorType& x = operands[0];
  check.is_float(x);
  check(x.shape.rank() == 2 && x.shape[1] >= forest.features, "its trees read rows of {} features, but were given {}",
        forest.features, x.shape);
  return {{{x.shape[0], forest.targets}, x.dtype}};
}

/// Which numbers of a type have keys above some key.
struct Bound {
  double number;
  bool is_included;
};

/// It is never the number next to zero, which some devices would take for zero.
template <class T>
Bound bound_above(int64_t key) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  if (key < -Forest::kInfinity) return {-kInfinity, true};
  if (key >= Forest::kInfinity) return {kInfinity, false};
  const double number = std::copysign(std::bit_cast<double>(std::abs(key)), static_cast<double>(key));
  T below = static_cast<T>(number);
  if (below > number) below = std::nextafter(below, -kInfinity);
  return below == -std::numeric_limits<T>::denorm_min() ? Bound{0, true} : Bound{below, false};
}

/// A forest's slots, with a constant for each of their fields.
struct SlotTables {
  Value feature, bound, includes_bound, missing_goes_right, pair, leaf;
};

SlotTables tabulate(const Forest& forest, Graph& graph, DType dtype) {
  std::vector<int32_t> features, includes, missing, pairs, leaves;
  std::vector<double> bounds;
  for (const Forest::Slot& slot : forest.slots) {
    const Bound bound = dtype == DType::F64 ? bound_above<double>(slot.key) : bound_above<float>(slot.key);
    features.push_back(static_cast<int32_t>(forest.columns[slot.column].feature));
    bounds.push_back(bound.number);
    includes.push_back(bound.is_included);
    missing.push_back(forest.columns[slot.column].key_if_missing > slot.key);
    pairs.push_back(static_cast<int32_t>(slot.pair));
    leaves.push_back(slot.is_leaf() ? static_cast<int32_t>(slot.leaf()) : 0);
  }
  const auto table = [&](const auto& fields, DType type = DType::I32) {
    return graph.constant(Tensor(fields, {std::ssize(fields)}).cast(type));
  };
  return {.feature = table(features),
          .bound = table(bounds, dtype),
          .includes_bound = table(includes, DType::Bool),
          .missing_goes_right = table(missing, DType::Bool),
          .pair = table(pairs),
          .leaf = table(leaves)};
}

/// [rows, trees].
Value find_leaves(const Forest& forest, const Value& x) {
  const SlotTables slots = tabulate(forest, x.graph(), x.dtype());
  std::vector<int32_t> roots;
  for (const Forest::Root& root : forest.roots) roots.push_back(static_cast<int32_t>(root.slot));
  const int64_t trees = std::ssize(roots);
  Value at = broadcast_to(x.graph().constant(Tensor(roots, {trees})), {x.shape()[0], trees});
  for (uint32_t left = std::ranges::max(forest.roots, {}, &Forest::Root::depth).depth; left > 0; --left) {
    const Value number = gather_along(x, gather(slots.feature, at), 1), bound = gather(slots.bound, at);
    const Value is_above = where(gather(slots.includes_bound, at), number >= bound, number > bound);
    const Value goes_right = where(is_nan(number), gather(slots.missing_goes_right, at), is_above);
    at = gather(slots.pair, at) + cast(goes_right, DType::I32);
  }
  return gather(slots.leaf, at);
}

Values decompose_tree_ensemble(const Application& op) {
  const Forest& forest = *op.attributes<TreeEnsembleAttributes>().forest;
  const Value x = widen(op[0]), leaves = find_leaves(forest, x);
  const Value weights = gather(op.graph.constant(forest.weights.cast(x.dtype())), leaves);
  const bool sums = forest.combine == Trees::Combine::Sum;
  const int64_t width = weights.shape()[2];
  if (width == forest.targets) return {cast(sums ? sum(weights, {1}) : reduce_max(weights, {1}), op.type().dtype)};

  const Value firsts = op.graph.constant(Tensor(forest.first_targets, {std::ssize(forest.first_targets), 1}));
  const Value targets = gather(firsts, leaves) + op.graph.iota({width}, 0, DType::I32);
  const Value y = scatter_along(op.graph.full(op.type().shape, sums ? 0 : -INFINITY, x.dtype()), flatten(targets, 1),
                                flatten(weights, 1), 1, sums ? ScatterMode::Add : ScatterMode::Max);
  return {cast(y, op.type().dtype)};
}

Values batch_tree_ensemble(const Application& op, const Mapped& /*mapped*/, int64_t size) {
  const int64_t rows = op[0].shape()[1];
  const Value y = emit(OpKind::TreeEnsemble, {reshape(op[0], {size * rows, op[0].shape()[2]})}, op.node.attributes);
  return {reshape(y, {size, rows, y.shape()[1]})};
}

}  // namespace

std::string describe(const TreeEnsembleAttributes& ensemble) { return ensemble.forest->identity; }

Ops tree_ops() {
  return {{.kind = OpKind::TreeEnsemble,
           .name = "tree_ensemble",
           .infer = infer_tree_ensemble,
           .decompose = decompose_tree_ensemble,
           .backward = [](const Application& /*op*/, const Value& /*cotangent*/) { return Values(1); },
           .batch = batch_tree_ensemble}};
}

Value tree_ensemble(const Value& x, std::shared_ptr<const Forest> forest) {
  return emit(OpKind::TreeEnsemble, {x}, make_attributes(TreeEnsembleAttributes{std::move(forest)}));
}

}  // namespace cotan
