// Sorting a model's nodes, inlining its functions, and checking that all of it can be imported.
#include "formats/onnx/import/prepare.h"

#include <queue>
#include <set>
#include <unordered_map>

#include "formats/onnx/import/signature.h"
#include "formats/onnx/number_formats.h"
#include "formats/onnx/reader.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kOldestOpset = 7;  // older ones broadcast by other rules
/// A later version may give an op a new meaning. ONNX Runtime's own domain adds attributes and inputs instead.
constexpr std::pair<std::string_view, int64_t> kNewestOpsets[] = {
    {"", 29}, {kMlDomain, 5}, {kTrainingDomain, 1}, {"ai.onnx.preview", 1}};
constexpr std::string_view kBlockedDomain = "com.microsoft.nchwc";
constexpr int kMaxCallDepth = 64;  // each level of a model's modules may be a function

void sort_nodes(std::vector<NodeDef>& nodes) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& output : nodes[i].outputs) {
      if (!output.empty() && !producers.emplace(output, i).second) {
        fail(ErrorKind::BadFile, "two nodes compute \"{}\"", output);
      }
    }
  }
  std::vector<std::vector<size_t>> readers(nodes.size());
  std::vector<size_t> waiting(nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for_each_read(nodes[i], [&](const std::string& name) {
      const auto producer = producers.find(name);
      if (producer == producers.end()) return;
      readers[producer->second].push_back(i);
      ++waiting[i];
    });
    if (waiting[i] == 0) ready.push(i);
  }
  std::vector<NodeDef> sorted;
  sorted.reserve(nodes.size());
  while (!ready.empty()) {
    const size_t next = ready.top();
    ready.pop();
    sorted.push_back(std::move(nodes[next]));
    for (const size_t reader : readers[next]) {
      if (--waiting[reader] == 0) ready.push(reader);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] > 0) fail(ErrorKind::BadFile, "node \"{}\" depends on a cycle", nodes[i].display_name());
  }
  nodes = std::move(sorted);
}

/// Gives the attributes that refer to the caller's their values, and drops those that have none.
void bind_attributes(NodeDef& node, const NodeDef& caller, const FunctionDef& function) {
  std::vector<Attribute> bound;
  for (Attribute& attribute : node.attributes) {
    for (GraphDef& graph : attribute.graphs) {
      for (NodeDef& inner : graph.nodes) bind_attributes(inner, caller, function);
    }
    const Attribute* given = attribute.reference.empty() ? &attribute : caller.find(attribute.reference);
    for (const Attribute& fallback : function.defaults) {
      if (!given && fallback.name == attribute.reference) given = &fallback;
    }
    if (given) bound.emplace_back(*given).name = attribute.name;
  }
  node.attributes = std::move(bound);
}

class Inliner {
 public:
  explicit Inliner(const Model& model) {
    for (const FunctionDef& function : model.functions) {
      functions_[{function.domain, function.name, function.overload}] = &function;
    }
  }

  /// The nodes that `expand` would go through. Functions that call each other twice grow exponentially, and this
  /// refuses them before any is copied.
  size_t measure(const std::vector<NodeDef>& nodes, int depth) {
    check_depth(depth);
    if (const auto known = sizes_.find(&nodes); known != sizes_.end()) return known->second;
    size_t size = nodes.size();
    for (const NodeDef& node : nodes) {
      const auto function = functions_.find({node.domain, node.op_type, node.overload});
      if (function != functions_.end()) size += measure(function->second->nodes, depth + 1);
      for (const Attribute& attribute : node.attributes) {
        for (const GraphDef& graph : attribute.graphs) size += measure(graph.nodes, depth + 1);
      }
      check_size(size);
    }
    return sizes_[&nodes] = size;
  }

  void expand(std::vector<NodeDef>& nodes, const Opsets& opsets, int depth) {
    check_depth(depth);
    check_size(node_count_ += nodes.size());  // `measure` cannot see a graph that is passed on as an attribute
    std::vector<NodeDef> expanded;
    expanded.reserve(nodes.size());
    for (NodeDef& node : nodes) {
      const auto function = functions_.find({node.domain, node.op_type, node.overload});
      if (function != functions_.end()) {
        std::vector<NodeDef> body = instantiate(*function->second, node);
        Opsets inner = function->second->opsets;
        inner.insert(opsets.begin(), opsets.end());
        expand(body, inner, depth + 1);
        std::move(body.begin(), body.end(), std::back_inserter(expanded));
        continue;
      }
      if (const auto opset = opsets.find(node.domain); opset != opsets.end()) node.opset = opset->second;
      for (Attribute& attribute : node.attributes) {
        for (GraphDef& graph : attribute.graphs) expand(graph.nodes, opsets, depth + 1);
      }
      expanded.push_back(std::move(node));
    }
    nodes = std::move(expanded);
  }

 private:
  static void check_depth(int depth) {
    if (depth > kMaxCallDepth)
      fail(ErrorKind::Unsupported, "its functions nest deeper than the limit, {}", kMaxCallDepth);
  }
  static void check_size(size_t nodes) {
    if (nodes > kMaxNodes)
      fail(ErrorKind::Unsupported, "its functions expand to more than the limit, {} nodes", kMaxNodes);
  }

  std::vector<NodeDef> instantiate(const FunctionDef& function, const NodeDef& caller) {
    std::map<std::string, std::string> names;
    for (size_t i = 0; i < function.inputs.size(); ++i) {
      names[function.inputs[i]] = i < caller.inputs.size() ? caller.inputs[i] : "";
    }
    std::vector<NodeDef> body = function.nodes;
    std::vector<NodeDef> copies;  // for outputs that are an input or another output
    for (size_t i = 0; i < std::min(function.outputs.size(), caller.outputs.size()); ++i) {
      if (caller.outputs[i].empty()) continue;
      const auto [known, is_new] = names.emplace(function.outputs[i], caller.outputs[i]);
      if (!is_new) copies.push_back({"Identity", {known->second}, {caller.outputs[i]}});
    }
    const std::string prefix = fmt::format("{}#{}/", function.name, ++call_count_);
    for (NodeDef& node : body) {
      node.name = caller.display_name() + "/" + node.display_name();
      rename_values(node, [&](const std::string& name) { return names.emplace(name, prefix + name).first->second; });
      bind_attributes(node, caller, function);
    }
    body.insert(body.end(), copies.begin(), copies.end());
    return body;
  }

  std::map<std::array<std::string_view, 3>, const FunctionDef*> functions_;
  std::map<const std::vector<NodeDef>*, size_t> sizes_;
  size_t node_count_ = 0;
  size_t call_count_ = 0;
};

/// What a model needs and cotan lacks.
struct Gaps {
  std::map<std::string, std::string> ops;    ///< With the first node of each type.
  std::map<std::string, std::string> parts;  ///< Inputs and attributes, likewise.
  std::set<std::string> others;

  void add_tensor(const StoredTensor& tensor) {
    if (!tensor.value) others.insert("tensors of type " + type_name(tensor.type));
  }

  void add_node(const NodeDef& node) {
    const std::string op = node.domain.empty() ? node.op_type : node.domain + "." + node.op_type;
    const Importer* importer = find_importer(node.domain, node.op_type);
    if (node.domain == kBlockedDomain) {
      others.insert(
          "the blocked layout that ONNX Runtime chose for one processor (optimise at its level \"extended\")");
    } else if (!importer) {
      ops.emplace(op, node.display_name());
    } else if (node.domain.empty() && node.opset < kOldestOpset && node.find("broadcast")) {
      others.insert(fmt::format("the broadcasting of opset {} (the oldest is {})", node.opset, kOldestOpset));
    } else {
      for (const std::string& part : unknown_parts(node, *importer))
        parts.emplace(part + " of " + op, node.display_name());
    }
    for (const auto& [domain, newest] : kNewestOpsets) {
      if (node.domain != domain || node.opset <= newest) continue;
      others.insert(
          fmt::format("{}{}opset {} (the newest is {})", domain, domain.empty() ? "" : " ", node.opset, newest));
    }
    for (const Attribute& attribute : node.attributes) {
      for (const StoredTensor& tensor : attribute.tensors) add_tensor(tensor);
    }
  }

  void add_interface(const ValueInfo& info) {
    using enum ValueInfo::Kind;
    if (info.kind == Other) others.insert("sparse, opaque or nested inputs and outputs");
    if (info.type == ElementType::String) {
      if (info.kind != Tensor && info.kind != OptionalTensor) others.insert("sequences and maps of strings");
      return;
    }
    if (info.type != ElementType::Undefined && !value_dtype(info.type)) {
      others.insert("inputs and outputs of type " + type_name(info.type));
    }
  }
};

/// It names a tensor, since no verb lists those of a model that does not open.
std::string advice_to_cut(const GraphDef& graph) {
  std::string advice = ". The option `outputs`, or --cut, opens what comes before them";
  std::set<std::string_view> computed;
  for (const NodeDef& node : graph.nodes) {
    if (!find_importer(node.domain, node.op_type)) {
      const auto is_computed = [&](const std::string& name) { return !name.empty() && computed.contains(name); };
      const auto input = std::ranges::find_if(node.inputs, is_computed);
      return input == node.inputs.end() ? advice : fmt::format("{}, such as \"{}\"", advice, *input);
    }
    computed.insert(node.outputs.begin(), node.outputs.end());
  }
  return advice;
}

}  // namespace

void sort_nodes(Model& model) {
  for_each_mutable_graph(model.graph, [](GraphDef& graph) { sort_nodes(graph.nodes); });
  for (FunctionDef& function : model.functions) sort_nodes(function.nodes);
}

GraphDef inline_functions(const Model& model) {
  Inliner inliner(model);
  inliner.measure(model.graph.nodes, 0);
  GraphDef graph = model.graph;
  inliner.expand(graph.nodes, model.opsets, 0);
  return graph;
}

void check_support(const GraphDef& graph) {
  Gaps gaps;
  for_each_graph(graph, [&](const GraphDef& each) {
    for (const NodeDef& node : each.nodes) gaps.add_node(node);
    for (const StoredTensor& initializer : each.initializers) gaps.add_tensor(initializer);
  });
  std::set<std::string_view> stored;
  for (const StoredTensor& initializer : graph.initializers) stored.insert(initializer.name);
  for (const ValueInfo& input : graph.inputs) {
    if (!stored.contains(input.name)) gaps.add_interface(input);
  }
  for (const ValueInfo& output : graph.outputs) gaps.add_interface(output);

  std::string list;
  for (const auto& [op, node] : gaps.ops) {
    list += fmt::format("{}{} (node \"{}\")", list.empty() ? "these op types: " : ", ", op, node);
  }
  for (const auto& [part, node] : gaps.parts)
    list += fmt::format("{}{} (node \"{}\")", list.empty() ? "" : "; ", part, node);
  for (const std::string& other : gaps.others) list += (list.empty() ? "" : "; ") + other;
  if (list.empty()) return;
  fail(ErrorKind::Unsupported, "cotan does not support {}{}", list, gaps.ops.empty() ? "" : advice_to_cut(graph));
}

}  // namespace cotan::onnx
