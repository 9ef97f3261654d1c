// An update is written into a copy of the file, beside the layer's own nodes, and that copy is then built. So what is
// trained, what runs and what is saved are one graph.
//
//   x ─┬─ the layer, as it was ───── (DequantizeLinear) ─ Add ─ (QuantizeLinear) ─ y
//      └─ (DequantizeLinear) ─ MatMul A^T ─ MatMul B^T ───┘
//
// The nodes in brackets are for layers that read or give codes.
#include "formats/onnx/import/updates.h"

#include <set>

#include "formats/onnx/import/prepare.h"
#include "formats/onnx/import/scope.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kIrWithoutListedInitializers = 4;

struct UpdatedLayer {
  const LinearLayer* layer;
  std::string weight;
};
using UpdatedLayers = std::map<const NodeDef*, UpdatedLayer>;

/// Appends the layer's last node, and the update after it.
void write_update(const UpdatedLayer& updated, NodeDef last, std::vector<NodeDef>& nodes) {
  const LinearLayer& layer = *updated.layer;
  const std::string& result = layer.result.name;
  // The nodes lie in the layer's module, by their names and metadata, so that the same patterns find them.
  const auto add = [&](const char* op_type, std::string_view role, Strings inputs, const Strings& more = {}) {
    inputs.insert(inputs.end(), more.begin(), more.end());
    nodes.push_back({.op_type = op_type,
                     .inputs = std::move(inputs),
                     .outputs = {fmt::format("{}#{}", result, role)},
                     .name = fmt::format("{}#{}", layer.product->display_name(), role),
                     .other_fields = layer.product->other_fields});
    return nodes.back().outputs[0];
  };
  const auto as_floats = [&](std::string_view role, const std::string& name, const Activations& like) {
    return like.quantization.empty() ? name : add("DequantizeLinear", role, {name}, like.quantization);
  };
  const auto times = [&](const std::string& x, const std::string& role, const char* suffix) {
    std::string factor = add("Transpose", role + "_transposed", {updated.weight + suffix});
    if (layer.floats != ElementType::Float) {
      factor = add("Cast", role + "_cast", {factor});
      nodes.back().attributes = {
          {.name = "to", .type = Attribute::Type::Int, .ints = {static_cast<int64_t>(layer.floats)}}};
    }
    return add("MatMul", role, {x, factor});
  };
  const std::string frozen = last.outputs[0] = result + "#frozen";
  nodes.push_back(std::move(last));
  const std::string narrow = times(as_floats("input", layer.input.name, layer.input), "lora_a", kUpdateA);
  const std::string update = times(narrow, "lora_b", kUpdateB);
  const std::string sum = add("Add", "updated", {as_floats("dequantized", frozen, layer.result), update});
  if (!layer.result.quantization.empty()) add("QuantizeLinear", "quantized", {sum}, layer.result.quantization);
  nodes.back().outputs = {result};
}

/// `copy` is a copy of `original`, whose nodes `layers` names.
void write_updates(const GraphDef& original, const UpdatedLayers& layers, GraphDef& copy) {
  std::vector<NodeDef> nodes;
  for (size_t i = 0; i < original.nodes.size(); ++i) {
    const NodeDef& node = original.nodes[i];
    for (size_t a = 0; a < node.attributes.size(); ++a) {
      for (size_t g = 0; g < node.attributes[a].graphs.size(); ++g)
        write_updates(node.attributes[a].graphs[g], layers, copy.nodes[i].attributes[a].graphs[g]);
    }
    if (const auto found = layers.find(&node); found != layers.end()) {
      write_update(found->second, std::move(copy.nodes[i]), nodes);
    } else {
      nodes.push_back(std::move(copy.nodes[i]));
    }
  }
  copy.nodes = std::move(nodes);
}

void add_factors(const UpdatableWeight& weight, int64_t rank, Source& source) {
  ParamOptions named{.aliases = source.parameters.at(weight.name).aliases};
  named.aliases.push_back(weight.name);
  for (const auto& [suffix, axis] : {std::pair(kUpdateA, 0), std::pair(kUpdateB, 1)}) {
    const std::string name = weight.name + suffix;
    source.file.graph.initializers.push_back(
        {name, ElementType::Float, Tensor::zeros(weight.shape.with(axis, rank)).frozen(), {}, name});
    source.parameters[name] = named;
  }
}

/// Fills in `graph`, `numberings` and `weights`, with the verdicts that the original's tensors got.
void finish_opening(Source& source) {
  source.graph = inline_functions(source.file);
  std::set<std::string_view> tied;
  for (const TiedCopy& copy : source.tied) tied.insert(copy.tie.name);
  for_each_stored(source.graph, [&](const std::string&, StoredTensor& tensor) {
    if (source.parameters.contains(tensor.parameter) || tied.contains(tensor.parameter)) {
      source.weights.push_back(&tensor);
    } else {
      tensor.parameter.clear();
    }
  });
  source.numberings = number_graphs(source.graph);
}

/// The source with the updates that the graph is given. Null if there are none.
std::shared_ptr<const Source> with_updates(const Source& source, std::span<const WeightWithLayers> weights,
                                           const Graph& graph) {
  const auto is_updated = [&](const WeightWithLayers& each) { return given_rank(graph, each.weight) > 0; };
  if (std::ranges::none_of(weights, is_updated)) return nullptr;
  const auto updated = std::make_shared<Source>();
  updated->origin = source.origin;
  updated->file = source.file;
  updated->file.ir_version = std::max(source.file.ir_version, kIrWithoutListedInitializers);
  updated->parameters = source.parameters;
  updated->tied = source.tied;
  updated->separations = source.separations;
  updated->constants = source.constants;
  updated->may_draw = source.may_draw;
  updated->accepted.offer(source.accepted.get());
  UpdatedLayers layers;
  for (const WeightWithLayers& each : weights) {
    if (!is_updated(each)) continue;
    add_factors(each.weight, given_rank(graph, each.weight), *updated);
    for (const LinearLayer& layer : each.layers) layers[layer.last] = {&layer, each.weight.name};
  }
  write_updates(source.file.graph, layers, updated->file.graph);
  finish_opening(*updated);
  return updated;
}

}  // namespace

void build_with_updates(const std::shared_ptr<const Source>& source, std::span<const WeightWithLayers> weights,
                        Graph& graph) {
  const std::shared_ptr<const Source> updated = with_updates(*source, weights, graph);
  build(updated ? updated : source, graph);
  if (updated) source->accepted.offer(updated->accepted.get());
  for (const WeightWithLayers& each : weights) offer_update(graph, each.weight);
}

}  // namespace cotan::onnx
