// Importers for ensembles of trees. `TreeEnsemble` lists branches and leaves apart, and the two older ops name each
// node by its tree and its id.
#include "ops/trees.h"

#include <cmath>
#include <unordered_set>

#include "formats/onnx/import/ops/ml.h"
#include "formats/onnx/import/prepared.h"

namespace cotan::onnx {
namespace {

enum class Aggregate { Average, Sum, Min, Max };

/// A list that the file may give as floats, or as a tensor in the attribute of that name or with "_as_tensor".
std::vector<double> numbers(const Call& op, const std::string& name) {
  for (const Attribute* attribute : {op.node.find(name), op.node.find(name + "_as_tensor")}) {
    if (!attribute || attribute->tensors.empty()) continue;
    op.check(attribute->tensors[0].type != ElementType::String, "\"{}\" must be numbers", name);
    return attribute->tensors[0].value.to_vector<double>();
  }
  const std::vector<float> values = op.reals(name);
  return {values.begin(), values.end()};
}

template <class List>
List of_size(const Call& op, std::string_view name, List list, size_t size) {
  op.check(list.size() == size, "\"{}\" has {} entries, where {} are needed", name, list.size(), size);
  return list;
}
Ints integers(const Call& op, const std::string& name, size_t size) { return of_size(op, name, op.ints(name), size); }

Ints missing_flags(const Call& op, size_t size) {
  constexpr const char* kName = "nodes_missing_value_tracks_true";
  return op.ints(kName).empty() ? Ints(size) : integers(op, kName, size);
}

/// Finds the older ops' nodes by their trees and ids.
class NamedNodes {
 public:
  NamedNodes(const Call& op, const Ints& trees, const Ints& ids) : op_(op) {
    for (size_t place = 0; place < trees.size(); ++place) sorted_.push_back({{trees[place], ids[place]}, place});
    if (!std::ranges::is_sorted(sorted_)) std::ranges::sort(sorted_);
    const auto twice = std::ranges::adjacent_find(sorted_, {}, &Entry::first);
    if (twice != sorted_.end()) op.check(false, "tree {} has two nodes {}", twice->first.first, twice->first.second);
  }

  /// `near` is the place of a node of that tree. Exporters count ids up by one, which spares the search.
  size_t find(int64_t tree, int64_t id, size_t near) const {
    const Name name{tree, id};
    const size_t guess = near + static_cast<size_t>(id) - static_cast<size_t>(sorted_[near].first.second);
    if (guess < sorted_.size() && sorted_[guess].first == name) return sorted_[guess].second;
    const auto found = std::ranges::lower_bound(sorted_, name, {}, &Entry::first);
    op_.check(found != sorted_.end() && found->first == name, "tree {} has no node {}", tree, id);
    return found->second;
  }

 private:
  using Name = std::pair<int64_t, int64_t>;
  using Entry = std::pair<Name, size_t>;
  const Call& op_;
  std::vector<Entry> sorted_;
};

Trees::Test test_named(const Call& op, std::string_view mode) {
  constexpr std::string_view kModes[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                         "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
  const auto* found = std::ranges::find(kModes, mode);
  op.check(found != std::end(kModes), "a node has the unknown mode \"{}\"", mode);
  return static_cast<Trees::Test>(found - kModes);
}

/// A tree's first node is its root. `voter` is "class" or "target", with which the attributes of the votes begin.
Trees read_named_nodes(const Call& op, const std::string& voter) {
  const Ints tree_ids = op.ints("nodes_treeids");
  const size_t count = tree_ids.size();
  op.check(count > 0, "it has no trees");
  const NamedNodes nodes(op, tree_ids, integers(op, "nodes_nodeids", count));
  const Strings modes = of_size(op, "nodes_modes", op.texts("nodes_modes"), count);
  const std::vector<double> thresholds = of_size(op, "nodes_values", numbers(op, "nodes_values"), count);
  const Ints features = integers(op, "nodes_featureids", count), missing = missing_flags(op, count);
  const Ints trues = integers(op, "nodes_truenodeids", count), falses = integers(op, "nodes_falsenodeids", count);

  Trees trees;
  std::vector<Trees::Link> links;
  int64_t branches = 0;
  for (const std::string& mode : modes)
    links.push_back(mode == "LEAF" ? Trees::Link{trees.leaves++, true} : Trees::Link{branches++, false});
  trees.branches.reserve(branches);
  std::unordered_set<int64_t> seen;
  for (size_t i = 0; i < count; ++i) {
    const int64_t tree = tree_ids[i];
    if ((i == 0 || tree != tree_ids[i - 1]) && seen.insert(tree).second) trees.roots.push_back(links[i]);
    if (links[i].is_leaf) continue;
    trees.branches.push_back({.feature = features[i],
                              .test = test_named(op, modes[i]),
                              .threshold = thresholds[i],
                              .is_true_if_missing = missing[i] != 0,
                              .if_true = links[nodes.find(tree, trues[i], i)],
                              .if_false = links[nodes.find(tree, falses[i], i)]});
  }

  const Ints targets = op.ints(voter + "_ids");
  const Ints voting_trees = integers(op, voter + "_treeids", targets.size());
  const Ints voting_nodes = integers(op, voter + "_nodeids", targets.size());
  const std::vector<double> weights = of_size(op, voter + "_weights", numbers(op, voter + "_weights"), targets.size());
  for (size_t i = 0, place = 0; i < targets.size(); ++i) {
    place = nodes.find(voting_trees[i], voting_nodes[i], place);
    // Some converters give branches weights too, which no row ever gets.
    if (links[place].is_leaf) trees.votes.push_back({links[place].index, targets[i], weights[i]});
  }
  return trees;
}

Trees read_branches_and_leaves(const Call& op) {
  const Ints features = op.ints("nodes_featureids"), targets = op.ints("leaf_targetids");
  const size_t count = features.size();
  const std::vector<double> modes = of_size(op, "nodes_modes", numbers(op, "nodes_modes"), count);
  const std::vector<double> thresholds = of_size(op, "nodes_splits", numbers(op, "nodes_splits"), count);
  const Ints trues = integers(op, "nodes_truenodeids", count), true_leaves = integers(op, "nodes_trueleafs", count);
  const Ints falses = integers(op, "nodes_falsenodeids", count), false_leaves = integers(op, "nodes_falseleafs", count);
  const Ints missing = missing_flags(op, count);
  const std::vector<double> members = numbers(op, "membership_values");
  const std::vector<double> weights = of_size(op, "leaf_weights", numbers(op, "leaf_weights"), targets.size());

  Trees trees{.leaves = std::ssize(targets), .targets = op.integer("n_targets")};
  for (const int64_t root : op.ints("tree_roots")) trees.roots.push_back({root, false});
  auto next_set = members.begin();
  for (size_t i = 0; i < count; ++i) {
    op.check(modes[i] >= 0 && modes[i] <= static_cast<int>(Trees::Test::Member), "a node has the unknown mode {}",
             modes[i]);
    trees.branches.push_back({.feature = features[i],
                              .test = static_cast<Trees::Test>(modes[i]),
                              .threshold = thresholds[i],
                              .is_true_if_missing = missing[i] != 0,
                              .if_true = {trues[i], true_leaves[i] != 0},
                              .if_false = {falses[i], false_leaves[i] != 0}});
    if (trees.branches.back().test != Trees::Test::Member) continue;
    op.check(next_set != members.end(), "\"membership_values\" has too few sets");
    const auto end = std::find_if(next_set, members.end(), [](double member) { return std::isnan(member); });
    trees.branches.back().members.assign(next_set, end);
    next_set = end == members.end() ? end : end + 1;
  }
  for (int64_t leaf = 0; leaf < trees.leaves; ++leaf) trees.votes.push_back({leaf, targets[leaf], weights[leaf]});
  return trees;
}

/// A minimum is the maximum of the negated weights.
std::shared_ptr<const Forest> forest_for(Aggregate aggregate, Trees trees, DType dtype) {
  if (aggregate >= Aggregate::Min) trees.combine = Trees::Combine::Max;
  if (aggregate == Aggregate::Min) {
    for (Trees::Vote& vote : trees.votes) vote.weight = -vote.weight;
  }
  return make_forest(trees, dtype);
}

Value aggregated(Aggregate aggregate, const Value& x, const std::shared_ptr<const Forest>& forest) {
  Value y = tree_ensemble(x, forest);
  if (aggregate == Aggregate::Sum) return y;
  if (aggregate == Aggregate::Average) return y / forest->roots.size();
  return where(equal(y, -INFINITY), 0, aggregate == Aggregate::Min ? -y : y);
}

Value with_base_values(const Call& op, const Value& scores, const std::vector<double>& base) {
  op.check(base.size() <= 1 || std::ssize(base) == scores.shape()[1], "it has {} base values for {} scores",
           base.size(), scores.shape()[1]);
  return base.empty() ? scores : scores + op.constant(base, scores.dtype());
}

Value ensemble(const Call& op) {
  const int64_t aggregate = op.integer("aggregate_function", 1), transform = op.integer("post_transform", 0);
  op.check(aggregate >= 0 && aggregate <= static_cast<int>(Aggregate::Max), "aggregate_function is {}", aggregate);
  op.check(transform >= 0 && transform <= static_cast<int>(PostTransform::Probit), "post_transform is {}", transform);
  op.check.is_float(op[0].type());
  const Value x = samples_of(op, true);
  const auto kind = static_cast<Aggregate>(aggregate);
  const auto& forest = prepared(op, [&] { return forest_for(kind, read_branches_and_leaves(op), x.dtype()); });
  return cast(apply(static_cast<PostTransform>(transform), aggregated(kind, x, forest)), op[0].dtype());
}

Value regressor(const Call& op) {
  constexpr Aggregate kAggregates[] = {Aggregate::Sum, Aggregate::Average, Aggregate::Min, Aggregate::Max};
  const Aggregate kind = kAggregates[op.choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"})];
  const Value x = samples_of(op, true);
  const auto& forest = prepared(op, [&] {
    Trees trees = read_named_nodes(op, "target");
    trees.targets = op.integer("n_targets");
    return forest_for(kind, std::move(trees), x.dtype());
  });
  const Value scores = with_base_values(op, aggregated(kind, x, forest), numbers(op, "base_values"));
  return transform_targets(op, cast(scores, DType::F32));
}

struct Classifier {
  std::shared_ptr<const Forest> forest;
  bool has_negative_weights;
};

/// Exporters give a binary classifier one score, the second class's, and file its votes under the first.
Classifier read_classifier(const Call& op, DType dtype) {
  Trees trees = read_named_nodes(op, "class");
  trees.targets = class_count(op);
  const auto is_for_first = [](const Trees::Vote& vote) { return vote.target == 0; };
  if (trees.targets == 2 && std::ranges::all_of(trees.votes, is_for_first)) trees.targets = 1;
  return {make_forest(trees, dtype),
          std::ranges::any_of(trees.votes, [](const Trees::Vote& vote) { return vote.weight < 0; })};
}

Items classifier(const Call& op) {
  const Value x = samples_of(op, true);
  const Classifier& model = prepared(op, [&] { return read_classifier(op, x.dtype()); });
  const bool has_one_score = model.forest->targets < class_count(op);
  std::vector<double> base = numbers(op, "base_values");
  if (has_one_score && base.size() == 2) base.pop_back();
  const Value scores = with_base_values(op, tree_ensemble(x, model.forest), base), narrow = cast(scores, DType::F32);
  const PostTransform transform = post_transform_of(op);
  if (!has_one_score) return {labels_at(op, argmax(scores)), apply(transform, narrow)};

  // Nothing but its weights says whether that score is a probability or a margin.
  const bool is_probability =
      !model.has_negative_weights && (transform == PostTransform::None || transform == PostTransform::Probit);
  const Value is_second = squeeze(scores > (is_probability ? 0.5 : 0), {1});
  return {labels_at(op, cast(is_second, DType::I64)),
          is_probability ? apply(transform, concat({1 - narrow, narrow}, 1)) : signed_scores(op, narrow)};
}

constexpr Importer kImporters[] = {
    {"TreeEnsemble", ensemble, "x",
     "aggregate_function leaf_targetids leaf_weights membership_values n_targets nodes_falseleafs nodes_falsenodeids "
     "nodes_featureids nodes_hitrates nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs "
     "nodes_truenodeids post_transform tree_roots",
     kMlDomain},
    {"TreeEnsembleClassifier", classifier, "x",
     "base_values base_values_as_tensor class_ids class_nodeids class_treeids class_weights class_weights_as_tensor "
     "classlabels_int64s classlabels_strings nodes_falsenodeids nodes_featureids nodes_hitrates "
     "nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids "
     "nodes_truenodeids nodes_values nodes_values_as_tensor post_transform",
     kMlDomain},
    {"TreeEnsembleRegressor", regressor, "x",
     "aggregate_function base_values base_values_as_tensor n_targets nodes_falsenodeids nodes_featureids "
     "nodes_hitrates nodes_hitrates_as_tensor nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids "
     "nodes_truenodeids nodes_values nodes_values_as_tensor post_transform target_ids target_nodeids target_treeids "
     "target_weights target_weights_as_tensor",
     kMlDomain},
};

}  // namespace

Importers tree_importers() { return kImporters; }

}  // namespace cotan::onnx
