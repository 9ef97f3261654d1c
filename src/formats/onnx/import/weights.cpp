// Tells weights from the other tensors that a file stores. Each tensor is followed to the nodes where it meets the
// model's data, and is judged by its role there and, where that is plain arithmetic, by its values.
#include "formats/onnx/import/weights.h"

#include <set>
#include <unordered_set>

#include "formats/onnx/import/tensor_patterns.h"
#include "formats/onnx/untrained.h"
#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::onnx {
namespace {

/// Smaller tensors that never meet the data may decide a shape, as Resize's scales do, and so must be constants.
constexpr int64_t kMaxShapeElements = 2 * kMaxRank;
/// How many values one tensor is followed through. It bounds the work where many tensors feed one long chain.
constexpr size_t kMaxFollowed = 256;

constexpr std::string_view kStatistics = "batch-norm statistics";
constexpr std::string_view kRotary = "a rotary or sinusoidal table";
constexpr std::string_view kMask = "a mask";
constexpr std::string_view kScale = "a quantization scale";
constexpr std::string_view kSetting = "a setting of the op that reads it";
constexpr std::string_view kInitialState = "an initial state";
constexpr std::string_view kStandardises = "only standardises an input";
constexpr std::string_view kScalar = "a scalar factor or epsilon";
constexpr std::string_view kFiller = "stands in for absent weights";

struct Role {
  std::string_view op_type;
  size_t first_input, last_input;
  std::string_view reason;
};
// clang-format off
constexpr Role kFixedRoles[] = {
    {"BatchNormalization", 3, 4, kStatistics}, {"RotaryEmbedding", 1, 3, kRotary}, {"GroupQueryAttention", 7, 8, kRotary},
    {"Sin", 0, 0, kRotary}, {"Cos", 0, 0, kRotary},
    {"QuantizeLinear", 1, 2, kScale}, {"DequantizeLinear", 1, 2, kScale}, {"QLinearMatMul", 1, 7, kScale},
    {"QLinearConv", 1, 7, kScale}, {"MatMulNBits", 2, 3, kScale},
    {"LSTM", 5, 6, kInitialState}, {"GRU", 5, 5, kInitialState}, {"RNN", 5, 5, kInitialState},
    {"Resize", 1, 3, kSetting}, {"Upsample", 1, 1, kSetting}, {"Range", 0, 2, kSetting}, {"Clip", 1, 2, kSetting},
    {"Pow", 1, 1, kSetting}, {"Pad", 2, 2, kSetting}, {"Dropout", 1, 1, kSetting}, {"OneHot", 1, 2, kSetting},
    {"NegativeLogLikelihoodLoss", 2, 2, kSetting}, {"SoftmaxCrossEntropyLoss", 2, 2, kSetting},
    {"Equal", 0, 1, kSetting}, {"Less", 0, 1, kSetting}, {"LessOrEqual", 0, 1, kSetting}, {"Greater", 0, 1, kSetting},
    {"GreaterOrEqual", 0, 1, kSetting}, {"GridSample", 1, 1, kSetting}, {"STFT", 2, 2, kSetting},
};
// clang-format on

bool is_any(const NodeDef& node, std::initializer_list<std::string_view> op_types) {
  return std::find(op_types.begin(), op_types.end(), node.op_type) != op_types.end();
}
bool is_arithmetic(const NodeDef& node) { return is_any(node, {"Add", "Sub", "Mul", "Div"}); }
bool is_linear(const NodeDef& node) { return is_any(node, {"MatMul", "Gemm", "Conv", "ConvTranspose"}); }
/// Whether the result holds the elements of the first input, rearranged.
bool is_rearrangement(const NodeDef& node) {
  return is_any(node, {"Identity", "Cast", "CastLike", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze",
                       "Expand", "Tile", "Slice", "Split", "Pad", "Resize"});
}

struct Use {
  const NodeDef* node;
  size_t input;
};

/// How values flow through a model. Subgraphs share one set of names, which at worst merges two branches' uses.
class Flow {
 public:
  explicit Flow(GraphDef& graph) {
    for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) { stored_[name] = &tensor; });
    for (const ValueInfo& input : graph.inputs) {
      if (!stored_.contains(input.name)) raw_.insert(input.name);
    }
    for_each_graph(graph, [&](const GraphDef& each) {
      for (const ValueInfo& input : each.inputs) {
        if (!stored_.contains(input.name)) data_.insert(input.name);
      }
      for (const NodeDef& node : each.nodes) add(node);
      for (const ValueInfo& output : each.outputs) outputs_.insert(output.name);
    });
  }

  /// Where a tensor, or what is computed from stored tensors alone, meets the data or an op that gives it a role.
  std::vector<Use> meetings(const std::string& name) const {
    std::vector<Use> found;
    walk(name, [&](const Use& use) {
      const bool meets = !fixed_role(use).empty() || is_data(use.node->outputs[0]);
      if (meets) found.push_back(use);
      return !meets;
    });
    return found;
  }

  /// Why the tensor is not a weight at this place, or nothing if it is one.
  std::string_view objection(const Use& use, const Tensor& value, bool suspect_fillers) const {
    const NodeDef& node = *use.node;
    if (const std::string_view role = fixed_role(use); !role.empty()) return role;
    if (gives_angles(node)) return kRotary;
    if (is_filler(node, value, suspect_fillers)) return kFiller;
    // An exporter may spread one zero over the channels, for every convolution that has no bias.
    if (value.shape().rank() == 0 &&
        (is_any(node, {"Conv", "ConvTranspose"}) || node.op_type.ends_with("Normalization")))
      return kScalar;
    if (is_linear(node) || node.op_type == "PRelu" || node.op_type.ends_with("Normalization")) return {};
    if (is_arithmetic(node) && scales_integer_product(use)) return kScale;
    if (value.element_count() == 1) return is_bias_of_one_column(use) ? "" : kScalar;
    if (is_sinusoid_table(value)) return kRotary;
    if (is_mask(value)) return kMask;
    return standardises(use, value) ? kStandardises : "";
  }

  bool is_output(const std::string& name) const { return outputs_.contains(name); }
  std::span<const Use> uses(std::string_view name) const {
    const auto found = uses_.find(name);
    return found == uses_.end() ? std::span<const Use>() : found->second;
  }

 private:
  static bool reads_values(const NodeDef& node, size_t input) {
    return !is_any(node, {"Shape", "Size"}) && !(node.op_type == "CastLike" && input == 1);
  }

  static std::string_view fixed_role(const Use& use) {
    for (const Role& role : kFixedRoles) {
      if (role.op_type == use.node->op_type && use.input >= role.first_input && use.input <= role.last_input) {
        return role.reason;
      }
    }
    return {};
  }

  void add(const NodeDef& node) {
    if (node.outputs.empty()) return;
    bool reads_data = is_any(node, {"If", "Loop", "Scan"});
    size_t data_inputs = 0, raw_inputs = 0;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i].empty() || !reads_values(node, i)) continue;
      uses_[node.inputs[i]].push_back({&node, i});
      data_inputs += is_data(node.inputs[i]);
      raw_inputs += raw_.contains(node.inputs[i]);
    }
    reads_data |= data_inputs > 0;
    for (const std::string& output : node.outputs) {
      producers_[output] = &node;
      if (reads_data) data_.insert(output);
      if (data_inputs == 1 && raw_inputs == 1 && (is_arithmetic(node) || is_rearrangement(node))) raw_.insert(output);
    }
  }

  bool is_data(std::string_view name) const { return data_.contains(name); }

  const NodeDef* producer(std::string_view name) const {
    const auto found = producers_.find(name);
    return found == producers_.end() ? nullptr : found->second;
  }

  /// Visits the uses of a value, and goes on to the results of those for which `visit` gives true.
  void walk(const std::string& name, const std::function<bool(const Use&)>& visit) const {
    std::vector<std::string_view> seen = {name};
    for (size_t next = 0; next < std::min(seen.size(), kMaxFollowed); ++next) {
      for (const Use& use : uses(seen[next])) {
        if (!visit(use)) continue;
        for (const std::string& output : use.node->outputs) {
          if (std::find(seen.begin(), seen.end(), output) == seen.end()) seen.push_back(output);
        }
      }
    }
  }

  /// Whether the node's result goes to both Sin and Cos, as positions times frequencies do.
  bool gives_angles(const NodeDef& node) const {
    bool sine = false, cosine = false;
    walk(node.outputs[0], [&](const Use& use) {
      sine |= use.node->op_type == "Sin";
      cosine |= use.node->op_type == "Cos";
      return is_rearrangement(*use.node) || use.node->op_type == "Concat";
    });
    return sine && cosine;
  }

  /// Exporters give a norm that has no weights ones and zeros, and spell group norm as a reshaped instance norm.
  bool is_filler(const NodeDef& node, const Tensor& value, bool suspect_fillers) const {
    const NodeDef* before = node.inputs.empty() ? nullptr : producer(node.inputs[0]);
    const bool is_group_norm = node.op_type == "InstanceNormalization" && before && before->op_type == "Reshape";
    return (suspect_fillers || is_group_norm) && value.element_count() > 1 && is_uniform(value);
  }

  /// The node that computes the other operand of an arithmetic op.
  const NodeDef* partner(const Use& use) const {
    return use.node->inputs.size() == 2 ? producer(use.node->inputs[1 - use.input]) : nullptr;
  }

  bool scales_integer_product(const Use& use) const {
    const NodeDef* other = partner(use);
    return other && other->op_type == "DynamicQuantizeLinear";
  }

  bool is_bias_of_one_column(const Use& use) const {
    const NodeDef* product = use.node->op_type == "Add" ? partner(use) : nullptr;
    if (!product || product->op_type != "MatMul" || product->inputs.size() != 2) return false;
    const auto weight = stored_.find(product->inputs[1]);
    if (weight == stored_.end()) return false;
    const Shape& shape = weight->second->value.shape();
    return shape.rank() == 1 || (shape.rank() == 2 && shape[1] == 1);
  }

  /// Whether it shifts or scales a raw input on its way to the first real layer.
  bool standardises(const Use& use, const Tensor& value) const {
    const NodeDef& node = *use.node;
    if (!is_arithmetic(node) || !raw_.contains(node.outputs[0])) return false;
    // A mean may be a whole image, but a table that is added or multiplied is more likely a position embedding.
    const bool is_vector =
        std::count_if(value.shape().begin(), value.shape().end(), [](int64_t n) { return n > 1; }) <= 1;
    if (!is_vector && !(is_any(node, {"Sub", "Div"}) && use.input == 1)) return false;
    bool reaches_layer = false;
    walk(node.outputs[0], [&](const Use& next) {
      reaches_layer |= is_linear(*next.node) || is_any(*next.node, {"LSTM", "GRU", "RNN", "BatchNormalization"});
      return raw_.contains(next.node->outputs[0]);
    });
    return reaches_layer;
  }

  std::unordered_map<std::string_view, const StoredTensor*> stored_;
  std::unordered_map<std::string_view, const NodeDef*> producers_;
  std::unordered_map<std::string_view, std::vector<Use>> uses_;
  std::unordered_set<std::string_view> data_;  ///< Depends on the values of the model's inputs.
  std::unordered_set<std::string_view> raw_;   ///< An input that has only been rearranged, shifted and scaled.
  std::unordered_set<std::string_view> outputs_;
};

/// "encoder.layer.0.query", from the metadata "['', 'encoder', ..., 'encoder.layer.0.query', 'linear']" or from the
/// name "/encoder/layer.0/query/MatMul".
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

Strings aliases_of(const std::string& name, const std::vector<Use>& meetings, const Flow& flow) {
  Strings aliases;
  const auto add = [&](const std::string& alias) {
    if (!alias.empty() && std::find(aliases.begin(), aliases.end(), alias) == aliases.end()) aliases.push_back(alias);
  };
  for (const Use& use : std::span(meetings).first(std::min(meetings.size(), kMaxFollowed))) {
    add(use.node->name);
    add(module_path(*use.node));
  }
  // An exporter that merges equal tensors leaves the names that it dropped on Identity nodes.
  for (const Use& use : flow.uses(name)) {
    if (use.node->op_type == "Identity") add(use.node->outputs[0]);
  }
  return aliases;
}

struct Candidate {
  const std::string* name;
  StoredTensor* tensor;
  bool is_initializer;
};

/// Whether PyTorch's exporter computed the tensor. What a model itself stores keeps its own name.
bool is_folded(std::string_view name) {
  constexpr std::string_view kPrefix = "val_";
  return name.starts_with(kPrefix) && name.find_first_not_of("0123456789", kPrefix.size()) == std::string_view::npos;
}

/// Nothing for a constant.
std::optional<ParamOptions> judge(const Candidate& candidate, const Flow& flow, bool suspect_fillers) {
  const Tensor& value = candidate.tensor->value;
  const std::vector<Use> meetings = flow.meetings(*candidate.name);
  ParamOptions options{.trainable = false, .aliases = aliases_of(*candidate.name, meetings, flow)};
  if (const std::optional<std::string> note = untrained_note(*candidate.tensor)) {
    options.note = *note;
    return options;
  }
  if (!is_float(value.dtype())) {
    options.note = "integer weights";
    return !meetings.empty() && value.element_count() > kMaxShapeElements ? std::optional(options) : std::nullopt;
  }
  for (const Use& use : meetings) {
    if (options.note != kStatistics) {
      const bool is_suspect = candidate.is_initializer
                                  ? is_folded(*candidate.name) && use.node->op_type.ends_with("Normalization")
                                  : suspect_fillers;
      const std::string_view objection = flow.objection(use, value, is_suspect);
      if (!objection.empty()) options.note = objection;
    }
  }
  if (meetings.empty() && !flow.is_output(*candidate.name)) options.note = "never meets the model's inputs";
  options.trainable = options.note.empty() && value.element_count() > 0;
  if (options.trainable) {
    if (value.shape().rank() == 1 && meetings.size() > 1) {
      options.note = fmt::format("one vector for {} nodes: if the exporter merged equal ones, they now train as one",
                                 meetings.size());
    }
    return options;
  }
  if (options.note == kStatistics || options.note == kStandardises) return options;
  // As constants, these let a causal mask or a norm without weights be recognised.
  if (is_folded(*candidate.name) && (options.note == kMask || is_uniform(value))) return std::nullopt;
  const bool may_decide_shape = meetings.empty() || options.note == kSetting;
  const bool is_small = value.element_count() <= (may_decide_shape ? kMaxShapeElements : 1);
  return candidate.is_initializer && !is_small ? std::optional(options) : std::nullopt;
}

/// A language model's output layer is often its embedding, which exporters store a second time, transposed.
void flag_tied_copies(Source& source) {
  std::unordered_map<uint64_t, const StoredTensor*> originals;
  for (const StoredTensor* tensor : source.weights) {
    ParamOptions& options = source.parameters.at(tensor->parameter);
    if (!options.trainable || tensor->value.shape().rank() != 2 || is_uniform(tensor->value)) continue;
    const auto [original, is_first] = originals.emplace(matrix_fingerprint(tensor->value), tensor);
    if (is_first) continue;
    const auto remark = [](const std::string& other) {
      return fmt::format("tied copy of \"{}\": the file stores both, so they train apart", other);
    };
    options.note = remark(original->second->parameter);
    source.parameters.at(original->second->parameter).note = remark(tensor->parameter);
  }
}

void check_names(const Strings& trainable, const std::vector<Candidate>& candidates, const GraphDef& graph) {
  if (trainable.empty()) return;
  Strings known;
  for (const ValueInfo& input : graph.inputs) known.push_back(input.name);
  for (const Candidate& candidate : candidates) {
    if (is_float(candidate.tensor->value.dtype())) known.push_back(candidate.tensor->parameter);
  }
  const std::set<std::string_view> lookup(known.begin(), known.end());
  for (const std::string& name : trainable) {
    require(lookup.contains(name), "\"{}\" is not an input or a stored float tensor; {}", name, suggest(name, known));
  }
}

}  // namespace

void name_parameters(GraphDef& graph) {
  std::unordered_set<std::string> taken;
  for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) {
    const DType dtype = tensor.value.dtype();
    // Quantized weights are parameters too, so that what is computed from them is shared by all signatures.
    if (!tensor.value || !(is_float(dtype) || dtype == DType::I8 || dtype == DType::U8)) return;
    tensor.parameter = name;
    while (tensor.parameter.empty() || !taken.insert(tensor.parameter).second) {
      tensor.parameter = fmt::format("{}#{}", tensor.parameter, taken.size());
    }
  });
}

void choose_weights(Source& source, const Strings& trainable) {
  const Flow flow(source.graph);
  std::vector<Candidate> candidates;
  bool has_initializers = false;
  for_each_stored(source.graph, [&](const std::string& name, StoredTensor& tensor) {
    const bool is_initializer = &name == &tensor.name;
    if (!tensor.parameter.empty()) candidates.push_back({&name, &tensor, is_initializer});
    has_initializers |= is_initializer && tensor.value.shape().rank() > 1;
  });
  check_names(trainable, candidates, source.graph);

  const std::set<std::string_view> forced(trainable.begin(), trainable.end());
  for (const Candidate& candidate : candidates) {
    std::string& name = candidate.tensor->parameter;
    // A file that keeps its weights in initializers has none in a Constant node that is all one value.
    std::optional<ParamOptions> options = judge(candidate, flow, has_initializers);
    if (forced.contains(name) && !(options && options->trainable)) {
      options = ParamOptions{.aliases = aliases_of(*candidate.name, flow.meetings(*candidate.name), flow)};
    }
    if (!options) {
      name.clear();
      continue;
    }
    source.parameters[name] = *std::move(options);
    source.weights.push_back(candidate.tensor);
  }
  flag_tied_copies(source);
}

}  // namespace cotan::onnx
