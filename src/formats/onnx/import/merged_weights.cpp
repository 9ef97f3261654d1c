// Takes apart the parameters that an exporter merged because they were equal. One exporter leaves an Identity node
// under each name that it dropped. The other lets all readers read one tensor, just as for a layer that is used twice.
#include <numeric>
#include <set>
#include <utility>

#include "formats/onnx/import/prepare.h"
#include "formats/onnx/import/sharing.h"
#include "formats/onnx/import/tensor_patterns.h"
#include "ir/format.h"
#include "ir/same_data.h"

namespace cotan::onnx {
namespace {

using Reads = std::vector<Use>;

/// Sorts reads into groups, each of which reads one parameter.
class Grouping {
 public:
  Grouping(const Reads& reads, const Flow& flow) : reads_(reads), flow_(flow), leaders_(reads.size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
    for (const Use& read : reads) paths_.insert(module_path(*read.node));
    for (size_t read = 0; read < reads.size(); ++read) {
      join_same_layer(read);
      join_same_formula(read);
    }
  }

  /// In the order of their first reads.
  std::vector<Reads> groups() {
    std::map<size_t, Reads> by_leader;
    for (size_t read = 0; read < reads_.size(); ++read) by_leader[leader(read)].push_back(reads_[read]);
    std::vector<Reads> groups;
    for (auto& [first, reads] : by_leader) groups.push_back(std::move(reads));
    return groups;
  }

 private:
  size_t leader(size_t read) {
    while (leaders_[read] != read) read = leaders_[read] = leaders_[leaders_[read]];
    return read;
  }
  void join(size_t a, size_t b) {
    const size_t first = leader(a), second = leader(b);
    leaders_[std::max(first, second)] = std::min(first, second);
  }

  /// The second call of the module "norm" may be named "norm_1".
  std::string module_of(const NodeDef& node) const {
    const std::string path = module_path(node);
    const size_t end = path.find_last_not_of("0123456789");
    const bool is_repeat =
        node.name_scopes.empty() && end != std::string::npos && end + 1 < path.size() && path[end] == '_';
    return is_repeat && paths_.contains(path.substr(0, end)) ? path.substr(0, end) : path;
  }

  void join_same_layer(size_t read) {
    const Use& use = reads_[read];
    const auto join_by = [&](const std::string& key) { join(read, first_by_key_.emplace(key, read).first->second); };
    if (is_any(*use.node, {"Slice", "Split"})) return join_by("parts");
    if (const std::string path = module_of(*use.node); !path.empty())
      return join_by(fmt::format("{} {} {}", path, use.node->op_type, is_arithmetic(*use.node) ? 0 : use.input));
    for (const Place& place : places_of(use, flow_)) {
      const auto [first, landmark] = first_by_place_.try_emplace(place.key, read, place.landmark).first->second;
      if (landmark != place.landmark) join(read, first);
    }
  }

  /// One formula may read its parameter twice, as g a + (1 - g) b and x + sin(a x)^2 / a do. Its reads do different
  /// things, and their results come together within a few steps.
  void join_same_formula(size_t read) {
    constexpr int kMostSteps = 6;
    const Use& use = reads_[read];
    if (is_layer(*use.node)) return;
    int steps = 0;
    const auto visit = [&](const NodeDef& node) {
      const size_t first = first_by_node_.emplace(&node, read).first->second;
      if (may_share_formula(reads_[first], use)) join(read, first);
    };
    visit(*use.node);
    flow_.walk(use.result(), [&](const Use& next) {
      if (is_layer(*next.node) || ++steps > kMostSteps) return false;
      visit(*next.node);
      return true;
    });
  }

  /// A norm that is spelled out also has two equal tensors in one formula: it subtracts a mean and adds a bias, and
  /// multiplies by a gain over the root of a variance.
  bool may_share_formula(const Use& a, const Use& b) const {
    const auto is_statistic = [&](const Use& use) {
      const auto is_root = [](const Use& next) { return next.node->op_type == "Sqrt"; };
      const bool centres = use.node->op_type == "Sub" && use.input == 1 && flow_.is_data(use.partner());
      return centres || is_root(use) || (!flow_.is_data(use.result()) && flow_.feeds(use.result(), is_root));
    };
    if (is_statistic(a) || is_statistic(b)) return false;
    const bool is_function_of_it = a.node->inputs.size() == 1 && !is_rearrangement(*a.node);  // such as sigmoid(g)
    return a.node->op_type != b.node->op_type || a.node == b.node || is_function_of_it;
  }

  const Reads& reads_;
  const Flow& flow_;
  std::vector<size_t> leaders_;
  std::set<std::string> paths_;
  std::map<std::string, size_t> first_by_key_;
  std::map<std::string, std::pair<size_t, const NodeDef*>> first_by_place_;
  std::map<const NodeDef*, size_t> first_by_node_;
};

/// What PyTorch would have called the parameter, if the node tells its module.
std::string name_for(const Use& read, const std::string& original) {
  constexpr const char* kSlots[] = {"", "weight", "bias", "running_mean", "running_var"};
  const std::string path = module_path(*read.node);
  if (path.empty()) return original;
  const bool has_slot = is_layer(*read.node) && read.input > 0 && read.input < (is_norm(*read.node) ? 5 : 3);
  const std::string own = original.substr(original.rfind('.') + 1);
  return path + "." + (has_slot ? kSlots[read.input] : read.node->op_type == "Add" ? "bias" : own);
}

class Planner {
 public:
  explicit Planner(Model& file) : graph_(file.graph), flow_(file.graph), provenances_(file) {
    for_each_graph(graph_, [&](const GraphDef& each) {
      for (const StoredTensor& tensor : each.initializers) taken_.insert(tensor.name);
      for (const ValueInfo& input : each.inputs) taken_.insert(input.name);
      for (const NodeDef& node : each.nodes) taken_.insert(node.outputs.begin(), node.outputs.end());
    });
    const auto renames_stored = [&](const NodeDef& node) {
      return node.op_type == "Identity" && node.inputs.size() == 1 && flow_.stored(node.inputs[0]);
    };
    // These two have said all that they merged, so what they read twice is shared.
    has_exact_reads_ = provenances_.is_from_cotan() ||
                       (provenances_.is_from_pytorch() && std::ranges::any_of(graph_.nodes, renames_stored));
  }

  /// Adds all the tensor's parameters but the one that keeps its name.
  void add_parts(const std::string& name, const Tensor& value, bool is_initializer, std::vector<Separation>& parts) {
    if (!value || !is_float(value.dtype()) || value.element_count() == 0 || flow_.uses(name).size() < 2) return;
    const Provenance provenance = provenances_.of(name, is_initializer);
    if (provenance == Provenance::Literal || (provenance == Provenance::Generated && value.shape().rank() == 0)) return;

    // A single number is always even, so there the number itself must be one that parameters start at.
    const double first = element_at(value, 0);
    const bool is_fill = value.element_count() > 1 ? is_uniform(value) : is_familiar(first);
    const bool may_be_fill = is_fill || (value.element_count() == 1 && is_short_decimal(first));
    Reads renamings, direct;
    for (const Use& use : flow_.uses(name)) {
      const bool renames =
          use.node->op_type == "Identity" && place_of(use) && !use.result().empty() && !flow_.is_output(use.result());
      (renames && (may_be_fill || are_in_one_stack(name, use.result())) ? renamings : direct).push_back(use);
    }
    add_renamed_parts(name, renamings, direct, parts);
    // The branches of a model that has two ways to run read the same weights.
    const bool is_plain = std::ranges::all_of(direct, [&](const Use& use) { return place_of(use).has_value(); });
    // The exporter makes up one tensor of ones for all the norms that have no weights.
    const bool is_made_up =
        is_folded(name) && std::ranges::all_of(direct, [](const Use& use) { return is_norm(*use.node); });
    if (is_fill && direct.size() > 1 && is_plain && !is_made_up && !has_exact_reads_)
      add_direct_parts(name, direct, parts);
  }

 private:
  /// Nothing for a node of a subgraph.
  std::optional<size_t> place_of(const Use& use) const {
    const NodeDef *begin = graph_.nodes.data(), *end = begin + graph_.nodes.size();
    if (std::less()(use.node, begin) || !std::less()(use.node, end)) return std::nullopt;
    return use.node - begin;
  }

  /// The exporter folds a + epsilon, which rounds to a, and then merges the two. Such a divisor is no new parameter.
  bool is_guarded_divisor(const Use& renaming) const {
    const auto divides = [](const Use& use) {
      return use.node->op_type == "Reciprocal" || (use.node->op_type == "Div" && use.input == 1);
    };
    return provenances_.of(renaming.result(), /*is_initializer=*/true) == Provenance::Generated &&
           std::ranges::all_of(flow_.uses(renaming.result()), divides);
  }

  /// For each guarded divisor, the name under which the rest of its formula reads the tensor, if it does.
  std::map<std::string_view, std::string_view> hosts_of_divisors(const Reads& renamings, Reads reads) const {
    std::set<std::string_view> divisors;
    for (const Use& renaming : renamings) {
      if (is_guarded_divisor(renaming)) divisors.insert(renaming.result());
      std::ranges::copy(flow_.uses(renaming.result()), std::back_inserter(reads));
    }
    std::map<std::string_view, std::string_view> hosts;
    if (divisors.empty()) return hosts;
    const auto is_divisor = [&](const Use& read) { return divisors.contains(read.operand()); };
    for (const Reads& group : Grouping(reads, flow_).groups()) {
      const auto host = std::ranges::find_if_not(group, is_divisor);
      for (const Use& read : group) {
        if (host != group.end() && is_divisor(read)) hosts.emplace(read.operand(), host->operand());
      }
    }
    return hosts;
  }

  void add_renamed_parts(const std::string& name, const Reads& renamings, const Reads& direct,
                         std::vector<Separation>& parts) const {
    const auto hosts = hosts_of_divisors(renamings, direct);
    bool is_name_kept = !direct.empty();
    for (const Use& use : renamings) {
      if (hosts.contains(use.result()) || !std::exchange(is_name_kept, true)) continue;
      Separation& part = parts.emplace_back(Separation{use.result(), name, {{*place_of(use), use.input}}, *use.node});
      for (const Use& other : renamings) {
        const auto host = hosts.find(other.result());
        if (host != hosts.end() && host->second == part.name) part.reads.emplace_back(*place_of(other), other.input);
      }
    }
  }

  void add_direct_parts(const std::string& name, const Reads& direct, std::vector<Separation>& parts) {
    std::vector<Reads> groups = Grouping(direct, flow_).groups();
    const auto owner = std::ranges::find(groups, name, [&](const Reads& reads) { return name_for(reads[0], name); });
    groups.erase(owner == groups.end() ? groups.begin() : owner);
    int number = 1;
    for (const Reads& reads : groups) {
      Separation& part = parts.emplace_back(Separation{name_for(reads[0], name), name});
      while (!taken_.insert(part.name).second) part.name = fmt::format("{}_{}", name, ++number);
      for (const Use& read : reads) part.reads.emplace_back(*place_of(read), read.input);
    }
  }

  const GraphDef& graph_;
  const Flow flow_;
  const Provenances provenances_;
  std::unordered_set<std::string> taken_;
  bool has_exact_reads_;
};

bool is_constant_node(const NodeDef& node) {
  return node.op_type == "Constant" && node.outputs.size() == 1 && node.attributes.size() == 1 &&
         node.attributes[0].tensors.size() == 1;
}

/// The main graph's stored tensors, by the names that nodes use.
std::map<std::string, Tensor> stored_values(const GraphDef& graph) {
  std::map<std::string, Tensor> values;
  for (const StoredTensor& tensor : graph.initializers) values[tensor.name] = tensor.value;
  for (const NodeDef& node : graph.nodes) {
    if (is_constant_node(node)) values[node.outputs[0]] = node.attributes[0].tensors[0].value;
  }
  return values;
}

}  // namespace

std::vector<Separation> find_merged(Model& file) {
  std::vector<Separation> parts;
  Planner planner(file);
  for (const StoredTensor& tensor : file.graph.initializers) planner.add_parts(tensor.name, tensor.value, true, parts);
  for (const NodeDef& node : file.graph.nodes) {
    if (is_constant_node(node)) planner.add_parts(node.outputs[0], node.attributes[0].tensors[0].value, false, parts);
  }
  return parts;
}

/// Stores each copy as its original is stored, and drops the node that stood for it.
void separate(GraphDef& graph, std::span<const Separation> separations) {
  std::multimap<std::string, const std::string*> copies;
  std::set<std::string> replaced;
  for (const Separation& each : separations) {
    copies.emplace(each.original, &each.name);
    replaced.insert(each.name);
    for (const auto& [node, input] : each.reads) graph.nodes[node].inputs[input] = each.name;
  }
  std::erase_if(graph.nodes,
                [&](const NodeDef& node) { return !node.outputs.empty() && replaced.contains(node.outputs[0]); });
  const auto copy_among = [&]<class Item>(std::vector<Item>& items, const auto& name_of) {
    std::vector<Item> all;
    for (Item& item : items) {
      const std::string original = name_of(item) ? *name_of(item) : "";
      const size_t place = all.size();
      all.push_back(std::move(item));
      for (auto [copy, end] = copies.equal_range(original); copy != end; ++copy)
        *name_of(all.emplace_back(Item(all[place]))) = *copy->second;
    }
    items = std::move(all);
  };
  copy_among(graph.initializers, [](StoredTensor& tensor) { return &tensor.name; });
  copy_among(graph.inputs, [](ValueInfo& input) { return &input.name; });  // old files list their initializers there
  copy_among(graph.nodes, [](NodeDef& node) { return is_constant_node(node) ? node.outputs.data() : nullptr; });
  for (NodeDef& node : graph.nodes) {
    if (is_constant_node(node) && replaced.contains(node.outputs[0])) node.name.clear();  // names must differ
  }
}

void merge_again(Model& file, std::span<const Separation> separations) {
  if (separations.empty()) return;
  GraphDef& graph = file.graph;
  const std::map<std::string, Tensor> values = stored_values(graph);
  std::map<std::string, const Separation*> merged;
  for (const Separation& each : separations) {
    if (same_data(values.at(each.name), values.at(each.original))) merged[each.name] = &each;
  }
  std::erase_if(graph.initializers, [&](const StoredTensor& tensor) { return merged.contains(tensor.name); });
  std::erase_if(graph.inputs, [&](const ValueInfo& input) { return merged.contains(input.name); });
  std::erase_if(graph.nodes,
                [&](const NodeDef& node) { return is_constant_node(node) && merged.contains(node.outputs[0]); });
  for (NodeDef& node : graph.nodes) {
    for (std::string& input : node.inputs) {
      const auto found = merged.find(input);
      if (found == merged.end()) continue;
      // A copy that had a node keeps its readers, but for the divisors that were made to follow it.
      if (!found->second->identity || node.op_type == "Identity") input = found->second->original;
    }
  }
  // In the order of their places, each node goes back to where it was, or as near as the others' absence allows.
  std::map<size_t, const NodeDef*> identities;
  for (const auto& [name, each] : merged) {
    if (each->identity) identities[each->reads[0].first] = &*each->identity;
  }
  for (const auto& [place, node] : identities)
    graph.nodes.insert(graph.nodes.begin() + std::min(place, graph.nodes.size()), *node);
  sort_nodes(file);
}

}  // namespace cotan::onnx
