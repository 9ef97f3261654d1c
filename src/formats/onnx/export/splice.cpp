// Slices an imported file's graph backwards from the tensors that a saved model uses.
#include "formats/onnx/export/splice.h"

#include <unordered_set>

#include "ir/graph_state.h"

namespace cotan::onnx {

Model with_new_weights(const Source& source, const Graph& graph) {
  Model model = source.file;
  for_each_stored(model.graph, [&](const std::string&, StoredTensor& tensor) {
    const Tie* tie = find_tie(graph, tensor.parameter);
    if (source.parameters.contains(tensor.parameter) || (tie && tie->is_apart)) {
      tensor.value = find_param(graph, tensor.parameter)->value;
    } else if (tie) {
      tensor.value = across(*tie, find_param(graph, tie->original)->value, tie->shape);
    }
  });
  return model;
}

Splice::Splice(std::vector<const ImportRecord*> records, const std::vector<Graph>& graphs)
    : records_(std::move(records)),
      graphs_(graphs),
      file_(with_new_weights(*records_[0]->source, graphs[0])),
      is_copied_(file_.graph.nodes.size()) {
  const ImportRecord& record = *records_[0];
  for (const StoredTensor& initializer : file_.graph.initializers) initializers_[initializer.name] = &initializer;
  for (size_t i = 0; i < file_.graph.nodes.size(); ++i) {
    for (const std::string& output : file_.graph.nodes[i].outputs) {
      producers_[output] = i;
      const std::optional<ValueId> found = record.values.find(output);
      if (!found || found->node < record.first_node) continue;
      // Inputs and parameters have names of their own, whichever nodes pass them on.
      const OpKind kind = graphs[0].nodes()[found->node].kind;
      if (kind != OpKind::Input && kind != OpKind::Parameter) labels_.emplace(*found, &output);
    }
  }
}

bool Splice::has(std::string_view name, const Sampled& value) const {
  for (size_t i = 0; i < records_.size(); ++i) {
    if (records_[i]->values.find(name) != value[i].id()) return false;
  }
  return true;
}

bool Splice::has_built(const Value& value) const {
  const uint32_t node = value.id().node;
  return node >= records_[0]->first_node && node < records_[0]->end_node && value.node().kind > OpKind::Parameter;
}

const std::string* Splice::name_of(const Sampled& value) const {
  const std::string* name = nullptr;
  for (auto [label, end] = labels_.equal_range(value[0].id()); label != end; ++label) {
    if (has(*label->second, value)) name = label->second;
  }
  return name;
}

Sampled Splice::value_of(const std::string& name) const {
  Sampled value;
  for (size_t i = 0; i < records_.size(); ++i) {
    const std::optional<ValueId> found = records_[i]->values.find(name);
    if (!found) return {};
    value.push_back(graphs_[i].value(*found));
  }
  return value;
}

std::optional<ElementType> Splice::narrow_type(std::string_view name) const {
  const auto found = records_[0]->narrow_types.find(name);
  return found == records_[0]->narrow_types.end() ? std::nullopt : std::optional(found->second);
}

const StoredTensor* Splice::initializer(const std::string& name) const {
  const auto found = initializers_.find(name);
  return found == initializers_.end() ? nullptr : found->second;
}

std::vector<size_t> Splice::walk(const std::string& name,
                                 const std::function<void(const std::string&)>& visit_source) const {
  std::vector<size_t> nodes;
  std::unordered_set<std::string_view> sources;
  std::unordered_set<size_t> seen;
  const auto reach = [&](const std::string& tensor) {
    const auto producer = producers_.find(tensor);
    if (producer == producers_.end()) {
      if (!is_named(tensor) && sources.insert(tensor).second) visit_source(tensor);
    } else if (!is_copied_[producer->second] && seen.insert(producer->second).second) {
      nodes.push_back(producer->second);
    }
  };
  reach(name);
  for (size_t next = 0; next < nodes.size(); ++next) for_each_read(file_.graph.nodes[nodes[next]], reach);
  std::sort(nodes.begin(), nodes.end());
  return nodes;
}

Strings Splice::missing_sources(const std::string& name) const {
  Strings missing;
  walk(name, [&](const std::string& source) {
    const StoredTensor* stored = initializer(source);
    if (!stored || records_[0]->source->parameters.contains(stored->parameter)) missing.push_back(source);
  });
  return missing;
}

std::string Splice::copy(const std::string& name, Emitter& out) {
  const auto saved_name = [&](const std::string& tensor) {
    const auto [entry, is_new] = names_.try_emplace(tensor);
    if (is_new) entry->second = out.claim(tensor);
    return entry->second;
  };
  const auto copy_constant = [&](const std::string& source) {
    out.graph().initializers.emplace_back(*initializer(source)).name = saved_name(source);
  };
  for (const size_t index : walk(name, copy_constant)) {
    NodeDef node = file_.graph.nodes[index];
    rename_values(node, saved_name);
    node.name = out.claim_node(node.name);
    out.graph().nodes.push_back(std::move(node));
    is_copied_[index] = true;
  }
  return names_.at(name);
}

void Splice::copy_value_infos(GraphDef& graph) const {
  for (const ValueInfo& info : file_.graph.value_infos) {
    const auto is_output = [&](const ValueInfo& output) { return output.name == info.name; };
    const auto saved = names_.find(info.name);
    if (saved == names_.end() || saved->second != info.name) continue;
    if (std::none_of(graph.outputs.begin(), graph.outputs.end(), is_output)) graph.value_infos.push_back(info);
  }
}

}  // namespace cotan::onnx
