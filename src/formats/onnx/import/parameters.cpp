// Declares an opened model's parameters in a graph: one for each weight, however often the file stores it.
#include "formats/onnx/import/weights.h"
#include "ir/graph_state.h"
#include "transforms/training_mode.h"

namespace cotan::onnx {
namespace {

/// A pattern that names a second name of a weight, or a node that reads that, means the weight.
void add_names(ParamOptions& options, const std::string& name, const ParamOptions& other) {
  options.aliases.push_back(name);
  for (const std::string& alias : other.aliases) {
    if (std::ranges::find(options.aliases, alias) == options.aliases.end()) options.aliases.push_back(alias);
  }
}

class Declarer {
 public:
  Declarer(const Source& source, Graph& graph) : source_(source), graph_(graph), pinned_(mode_of(graph).pinned) {
    for (const StoredTensor* tensor : source.weights) tensors_[tensor->parameter] = tensor;
  }

  std::unordered_map<std::string_view, Value> run() && {
    std::unordered_map<std::string_view, const Tie*> copies;
    std::unordered_map<std::string_view, ParamOptions> shared;
    const auto is_input = [&](const std::string& name) { return is_overridden(source_, graph_, name); };
    std::vector<Tie> ties = pinned_ ? ties_as_stored() : ties_as_given();
    std::erase_if(ties, [&](const Tie& tie) { return is_input(tie.name) || is_input(tie.original); });
    add_ties(graph_, ties);
    for (const Tie& tie : ties) {
      if (tie.is_apart) continue;
      copies[tie.name] = &tie;
      ParamOptions& options = shared.try_emplace(tie.original, options_of(tie.original)).first->second;
      add_names(options, tie.name, options_of(tie.name));
      if (!pinned_) options.note += (options.note.empty() ? "tied to \"" : " and \"") + tie.name + "\"";
    }
    for (const StoredTensor* tensor : source_.weights) {
      const std::string& name = tensor->parameter;
      if (!copies.contains(name) && !is_input(name))
        declare(*tensor, shared.contains(name) ? shared.at(name) : options_of(name));
    }
    for (const Tie& tie : ties) {
      if (copies.contains(tie.name))
        values_[tensors_.at(tie.name)->parameter] = across(tie, values_.at(tie.original), tie.shape);
    }
    return std::move(values_);
  }

 private:
  const ParamOptions& options_of(const std::string& name) const {
    const auto own = source_.parameters.find(name);
    if (own != source_.parameters.end()) return own->second;
    return std::ranges::find(source_.tied, name, [](const TiedCopy& copy) { return copy.tie.name; })->options;
  }

  std::vector<Tie> ties_as_given() const {
    std::map<std::string_view, std::vector<Tie>> groups;
    for (const TiedCopy& copy : source_.tied) groups[copy.tie.original].push_back(copy.tie);
    std::vector<Tie> ties;
    for (auto& [original, group] : groups) {
      part_by_given_values(graph_, group, tensors_.at(original)->value.type());
      ties.insert(ties.end(), group.begin(), group.end());
    }
    return ties;
  }

  /// One parameter for each tensor of the file: tied copies are apart, and what the exporter merged is one.
  std::vector<Tie> ties_as_stored() const {
    std::vector<Tie> ties;
    for (const TiedCopy& copy : source_.tied) ties.emplace_back(copy.tie).is_apart = true;
    for (const Separation& each : source_.separations) {
      if (tensors_.contains(each.name) && tensors_.contains(each.original))
        ties.push_back({each.name, each.original, tensors_.at(each.name)->value.shape()});
    }
    return ties;
  }

  void declare(const StoredTensor& tensor, const ParamOptions& options) {
    const std::string& name = tensor.parameter;
    if (!pinned_) {
      values_[name] = graph_.param(name, tensor.value, options);
    } else if (!pinned_->all.contains(name)) {
      values_[name] = graph_.constant(tensor.value);
    } else {
      ParamOptions as_before = options;
      as_before.trainable = pinned_->changed.contains(name);
      values_[name] = graph_.param(name, tensor.value, as_before);
    }
  }

  const Source& source_;
  Graph& graph_;
  const PinnedParams* pinned_;
  std::unordered_map<std::string_view, const StoredTensor*> tensors_;
  std::unordered_map<std::string_view, Value> values_;
};

}  // namespace

bool is_overridden(const Source& source, const Graph& graph, const std::string& name) {
  constexpr int64_t kFirstWithDefaults = 4;  // older files must list every stored tensor as an input
  return is_fed(graph, name) && source.file.ir_version >= kFirstWithDefaults &&
         std::ranges::count(source.graph.inputs, name, &ValueInfo::name) > 0;
}

std::unordered_map<std::string_view, Value> declare_weights(const Source& source, Graph& graph) {
  if (auto* told = mode_of(graph).constants) told->insert(source.constants.begin(), source.constants.end());
  return Declarer(source, graph).run();
}

}  // namespace cotan::onnx
