// One sweep over the nodes settles what each value is made of. Questions about where it goes are short walks.
#include "formats/onnx/import/flow.h"

#include "formats/onnx/import/ops/random.h"

namespace cotan::onnx {
namespace {

/// How many values one walk goes through. It bounds the work where many tensors feed one long chain.
constexpr size_t kMaxFollowed = 256;

bool reads_values(const NodeDef& node, size_t input) {
  return !is_any(node, {"Shape", "Size", "RandomNormalLike", "RandomUniformLike"}) &&
         !(node.op_type == "CastLike" && input == 1);
}

/// Whether the importer needs this input's value.
bool is_decisive(const NodeDef& node, size_t input) {
  if (is_any(node, {"Range", "ConstantOfShape", "If"})) return true;
  if (node.op_type == "Loop") return input < 2;
  if (is_any(node, {"Pad", "OneHot", "TopK", "Compress", "Dropout", "SequenceAt", "Unpack"})) return input == 1;
  return input > 0 &&
         is_any(node, {"Reshape", "Expand", "Tile", "Slice", "DynamicSlice", "Split", "Resize", "Upsample"});
}

/// Whether each element of the result stands for many of the input, as a norm's statistics do.
bool is_summary(const NodeDef& node) {
  return node.op_type.starts_with("Reduce") || node.op_type.starts_with("Global") || node.op_type.ends_with("oftmax");
}

}  // namespace

bool is_any(const NodeDef& node, std::initializer_list<std::string_view> op_types) {
  return std::find(op_types.begin(), op_types.end(), node.op_type) != op_types.end();
}

bool is_linear(const NodeDef& node) {
  return is_any(node, {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "FusedConv", "ConvTranspose",
                       "MatMulNBits", "MatMulBnb4"});
}

bool is_layer(const NodeDef& node) {
  return is_linear(node) || is_norm(node) ||
         is_any(node, {"PRelu", "LSTM", "GRU", "RNN", "GroupedMatMul", "CausalConvWithState"});
}

bool is_rearrangement(const NodeDef& node) {
  return is_any(node, {"Identity", "Cast", "CastLike", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze",
                       "Expand", "Tile", "Slice", "Split", "Pad", "Resize"});
}

bool is_selection(const NodeDef& node) {
  return is_rearrangement(node) || is_any(node, {"Gather", "Concat", "Where", "Clip", "MaxPool", "AveragePool"});
}

/// The metadata reads "['', 'encoder', ..., 'encoder.layer.0.query', 'linear']", and a name
/// "/encoder/layer.0/query/MatMul".
std::string module_path(const NodeDef& node) {
  if (const size_t end = node.name_scopes.rfind("', '"); end != std::string::npos && end > 0) {
    const size_t start = node.name_scopes.rfind('\'', end - 1) + 1;
    return node.name_scopes.substr(start, end - start);
  }
  const size_t end = node.name.rfind('/');
  if (!node.name.starts_with('/') || end == 0) return "";
  // A child of a container repeats the container's name: "/layer1/layer1.0/conv1" is "layer1.0.conv1".
  std::string path, previous;
  for (size_t start = 1; start <= end; start = node.name.find('/', start) + 1) {
    const std::string part = node.name.substr(start, node.name.find('/', start) - start);
    path += !previous.empty() && part.starts_with(previous + ".") ? part.substr(previous.size())
                                                                  : (path.empty() ? "" : ".") + part;
    previous = part;
  }
  return path;
}

Flow::Flow(GraphDef& graph) {
  for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) {
    if (!tensor.value) return;
    stored_[name] = &tensor.value;
    if (tensor.type == ElementType::Int64 || tensor.type == ElementType::Int32) positions_.insert(name);
  });
  for (const ValueInfo& input : graph.inputs) {
    if (stored_.contains(input.name)) continue;
    raw_[input.name] = {};
    if (input.type == ElementType::Int64 || input.type == ElementType::Int32) positions_.insert(input.name);
  }
  for_each_graph(graph, [&](const GraphDef& each) {
    for (const ValueInfo& input : each.inputs) {
      if (!stored_.contains(input.name)) data_.insert(input.name);
    }
    for (const NodeDef& node : each.nodes) add(node);
    for (const ValueInfo& output : each.outputs) outputs_.insert(output.name);
  });
  mark_decisive(graph);
}

void Flow::add(const NodeDef& node) {
  if (node.outputs.empty()) return;
  bool reads_data = is_random(node) || is_any(node, {"If", "Loop", "Scan"});
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i].empty() || !reads_values(node, i)) continue;
    uses_[node.inputs[i]].push_back({&node, i});
    reads_data |= is_data(node.inputs[i]);
  }
  const std::optional<Adjustments> raw = reads_data ? raw_result(node) : std::nullopt;
  const bool is_positional = gives_positions(node);
  for (const std::string& output : node.outputs) {
    producers_[output] = &node;
    if (reads_data) data_.insert(output);
    if (raw) raw_[output] = *raw;
    if (is_positional) positions_.insert(output);
  }
}

std::optional<Flow::Adjustments> Flow::raw_result(const NodeDef& node) const {
  if (is_random(node)) return {};
  if (node.inputs.empty() || is_layer(node) || is_summary(node) || is_any(node, {"If", "Loop", "Scan"})) return {};
  Adjustments done;
  bool reads_vector = false;
  for (size_t i = 0; i < (is_rearrangement(node) ? 1 : node.inputs.size()); ++i) {
    const std::string& input = node.inputs[i];
    if (const auto raw = raw_.find(input); raw != raw_.end()) {
      done = {done.is_shifted || raw->second.is_shifted, done.is_scaled || raw->second.is_scaled};
    } else if (is_data(input)) {
      return {};
    } else if (!input.empty() && !is_position(input)) {
      const Tensor* tensor = stored(input);
      reads_vector |= !tensor || tensor->element_count() > 1;
    }
  }
  if (!reads_vector) {
    // Once a nonlinear op follows them, a shift and a scale are a layer.
    const bool is_adjusted = done.is_shifted || done.is_scaled;
    return !is_adjusted || is_selection(node) || is_arithmetic(node) ? std::optional(done) : std::nullopt;
  }
  if (!is_arithmetic(node) || (done.is_shifted && done.is_scaled)) return {};
  (is_scaling(node) ? done.is_scaled : done.is_shifted) = true;
  return done;
}

bool Flow::gives_positions(const NodeDef& node) const {
  if (is_any(node, {"Range", "Shape", "Size"})) return true;
  if (node.inputs.empty()) return false;
  if (is_rearrangement(node)) return is_position(node.inputs[0]);
  if (!is_arithmetic(node) && !is_any(node, {"Abs", "Neg", "CumSum", "Gather", "Concat"})) return false;
  const auto is_counted = [&](const std::string& input) { return is_position(input); };
  return std::ranges::any_of(node.inputs, is_counted) && std::ranges::all_of(node.inputs, [&](const auto& input) {
           const Tensor* tensor = stored(input);
           return is_counted(input) || (tensor && tensor->element_count() == 1);
         });
}

void Flow::mark_decisive(const GraphDef& graph) {
  std::vector<std::string_view> pending;
  const auto mark = [&](const std::string& name) {
    if (decisive_.insert(name).second) pending.push_back(name);
  };
  for_each_graph(graph, [&](const GraphDef& each) {
    for (const NodeDef& node : each.nodes) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (is_decisive(node, i)) mark(node.inputs[i]);
      }
      const Attribute* body = node.op_type == "Loop" ? node.find("body") : nullptr;
      if (body && !body->graphs.empty() && !body->graphs[0].outputs.empty()) mark(body->graphs[0].outputs[0].name);
    }
  });
  while (!pending.empty()) {
    const NodeDef* node = producer(pending.back());
    pending.pop_back();
    for (size_t i = 0; node && i < node->inputs.size(); ++i) {
      if (reads_values(*node, i)) mark(node->inputs[i]);
    }
  }
}

std::span<const Use> Flow::uses(std::string_view name) const {
  const auto found = uses_.find(name);
  return found == uses_.end() ? std::span<const Use>() : found->second;
}

const NodeDef* Flow::producer(std::string_view name) const {
  const auto found = producers_.find(name);
  return found == producers_.end() ? nullptr : found->second;
}

std::string_view Flow::behind_rearrangements(std::string_view name) const {
  constexpr int kLongestChain = 16;  // the shared names of subgraphs can even make a cycle
  for (int step = 0; step < kLongestChain; ++step) {
    const NodeDef* node = producer(name);
    if (!node || !is_rearrangement(*node) || node->inputs.empty()) break;
    name = node->inputs[0];
  }
  return name;
}

const NodeDef* Flow::source(std::string_view name) const {
  name = behind_rearrangements(name);
  return stored_.contains(name) ? nullptr : producer(name);
}

const Tensor* Flow::stored(std::string_view name) const {
  const auto found = stored_.find(behind_rearrangements(name));
  return found == stored_.end() ? nullptr : found->second;
}

void Flow::walk(std::string_view name, const UseTest& visit) const {
  std::vector<std::string_view> seen = {name};
  for (size_t next = 0; next < seen.size(); ++next) {
    for (const Use& use : uses(seen[next])) {
      if (!visit(use)) continue;
      for (const std::string& output : use.node->outputs) {
        if (seen.size() < kMaxFollowed && std::find(seen.begin(), seen.end(), output) == seen.end())
          seen.push_back(output);
      }
    }
  }
}

bool Flow::reaches(std::string_view name, const UseTest& is_goal, const UseTest& passes) const {
  bool is_reached = false;
  walk(name, [&](const Use& use) {
    is_reached = is_reached || is_goal(use);
    return !is_reached && passes(use);
  });
  return is_reached;
}

bool Flow::feeds(std::string_view name, const UseTest& is_goal) const {
  return reaches(name, is_goal, [](const Use& use) { return use.input == 0 && is_rearrangement(*use.node); });
}

}  // namespace cotan::onnx
