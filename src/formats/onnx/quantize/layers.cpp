// Finds a model's layers, decides which of them to quantize, and folds batch norms into those.
#include "formats/onnx/quantize/layers.h"

#include <cmath>

#include "formats/onnx/import/roles.h"
#include "ir/fail.h"
#include "ir/stowage.h"

namespace cotan::onnx {
namespace {

using Constant = Wiring::Constant;
using Kind = Layer::Kind;

constexpr int64_t kLeastDepth = 8;        // shorter rows are mostly raw features, whose ranges have nothing in common
constexpr int64_t kLeastTableWidth = 16;  // narrower ones hold such as biases by position, and weigh little
constexpr int64_t kRoundingOpset = 11;    // it quantizes the bias of a MatMul by itself, with a Round

bool is_float_matrix(const Constant* constant) {
  return constant && is_float(constant->dtype) && is_float(constant->stored->value.dtype()) &&
         constant->stored->value.shape().rank() >= 2;
}

/// One that the op uses as weights.
const Constant* weights_of(const NodeDef& node, const Wiring& wiring) {
  constexpr std::string_view kOps[] = {
      "MatMul", "Gemm", "Conv",      "Gather",      "ConvTranspose",          "DeformConv", "Einsum", "RNN",
      "GRU",    "LSTM", "Attention", "FusedMatMul", "EmbedLayerNormalization"};
  if (std::ranges::find(kOps, node.op_type) == std::end(kOps) || node.inputs.size() < 2 || node.outputs.empty())
    return nullptr;
  if (is_float_matrix(wiring.constant(node.inputs[1]))) return wiring.constant(node.inputs[1]);
  for (size_t i = 0; i < (node.op_type == "Gemm" ? 1 : node.inputs.size()); ++i)
    if (is_float_matrix(wiring.constant(node.inputs[i]))) return wiring.constant(node.inputs[i]);
  return nullptr;
}

/// Moves a batch norm that follows the layer into its bias, and gives the factors for its rows.
std::vector<float> fold_norm(Layer& layer, int64_t channels, const Wiring& wiring) {
  const NodeDef* norm = wiring.only_reader(layer.output);
  if (!norm || norm->op_type != "BatchNormalization" || norm->inputs.size() != 5 || norm->outputs.size() != 1 ||
      integer_of(*norm, "training_mode", 0) != 0)
    return {};
  const auto values = [&](int input) { return wiring.channel_values(norm->inputs[input], channels); };
  std::vector<float> factors = values(1), shifts = values(2);
  const std::vector<float> means = values(3), variances = values(4);
  if (factors.empty() || shifts.empty() || means.empty() || variances.empty()) return {};

  const double epsilon = real_of(*norm, "epsilon", 1e-5F);
  for (int64_t i = 0; i < channels; ++i) {
    factors[i] /= std::sqrt(variances[i] + epsilon);
    shifts[i] += ((layer.bias ? layer.bias.data<float>()[i] : 0) - means[i]) * factors[i];
  }
  layer.bias = Tensor(shifts, {channels});
  layer.norm = norm;
  layer.output = norm->outputs[0];
  return factors;
}

/// Takes the bias of a Conv or a Gemm, where that is all that it adds, and then a batch norm.
std::vector<float> absorb_shifts(Layer& layer, int64_t channels, const Wiring& wiring) {
  const NodeDef& node = *layer.node;
  if (layer.kind == Kind::Table || node.op_type == "MatMul") return {};
  if (real_of(node, "alpha", 1) != 1 || real_of(node, "beta", 1) != 1) return {};
  if (const std::string bias = input_of(node, 2); !bias.empty()) {
    const std::vector<float> values = wiring.channel_values(bias, channels);
    if (values.empty()) return {};
    layer.bias = Tensor(values, {channels});
  }
  return fold_norm(layer, channels, wiring);
}

}  // namespace

Wiring::Wiring(const GraphDef& graph, const Wiring* outer) : outer_(outer) {
  for (const StoredTensor& stored : graph.initializers)
    constants_[stored.name] = {&stored, stored.name, stored.value.dtype()};
  for (const ValueInfo& output : graph.outputs) outputs_.insert(output.name);
  for (const NodeDef& node : graph.nodes) {
    for_each_read(node, [&](const std::string& name) { readers_[name].push_back(&node); });
    if (node.domain.empty() && node.outputs.size() == 1) follow(node);
  }
}

void Wiring::follow(const NodeDef& node) {
  const std::string& output = node.outputs[0];
  if (const Attribute* value = node.find("value"); node.op_type == "Constant" && value && !value->tensors.empty()) {
    constants_[output] = {value->tensors.data(), output, value->tensors[0].value.dtype()};
    return;
  }
  const Constant* source = constant(input_of(node, 0));
  if (!source) return;
  Constant result = *source;
  if (node.op_type == "Cast") {
    const std::optional<DType> to = to_dtype(static_cast<ElementType>(integer_of(node, "to", 0)));
    if (!to || !is_float(*to)) return;
    result.dtype = *to;
  } else if (node.op_type == "Transpose" && result.stored->value.shape().rank() == 2) {
    result.is_transposed ^= integer_of(node, "perm", 1) == 1;
  } else if (node.op_type != "Identity") {
    return;
  }
  constants_[output] = result;
}

const Constant* Wiring::constant(const std::string& name) const {
  const auto found = constants_.find(name);
  if (found != constants_.end()) return &found->second;
  return outer_ ? outer_->constant(name) : nullptr;
}

std::vector<float> Wiring::channel_values(const std::string& name, int64_t channels) const {
  const Constant* found = constant(name);
  if (!found || found->is_transposed) return {};
  const Tensor& value = found->stored->value;
  const bool fits = value.shape() == Shape{channels} || value.shape() == Shape{1, channels};
  return fits ? value.to_vector<float>() : std::vector<float>();
}

const NodeDef* Wiring::only_reader(const std::string& name) const {
  const auto found = readers_.find(name);
  if (found == readers_.end() || found->second.size() != 1 || is_output(name)) return nullptr;
  return found->second[0]->domain.empty() ? found->second[0] : nullptr;
}

Tensor Matrix::weights() const {
  const int64_t height = rows(), width = depth();
  const Tensor source = Stowage::lease(stored).cast(DType::F32);
  Tensor result = Tensor::empty({height, width});
  const float* from = source.data<float>().data();
  float* to = result.mutable_data<float>().data();
  constexpr int64_t kBand = 16;  // rows that are filled together, so that a transposed read uses whole cache lines
  for (int64_t first = 0; first < height; first += kBand) {
    for (int64_t column = 0; column < width; ++column) {
      for (int64_t row = first; row < std::min(first + kBand, height); ++row) {
        const float weight = from[is_transposed ? column * height + row : row * width + column];
        to[row * width + column] = factors.empty() ? weight : weight * factors[row];
      }
    }
  }
  for (const float weight : result.data<float>())
    require(std::isfinite(weight), "weights must be finite, but \"{}\" holds {}", name, weight);
  return result;
}

Layers::Layers(const Source& source, Quantization quantization, bool is_calibrated)
    : source_(source), quantization_(quantization) {
  search(source.graph, nullptr, is_calibrated);
  tie_copies();
}

const Layer* Layers::of(const NodeDef& node) const {
  const auto found = quantized_.find(&node);
  return found == quantized_.end() ? nullptr : found->second;
}

void Layers::spare(const Layer& layer) {
  Layer& own = *quantized_.at(layer.node);
  own.is_sensitive = true;
  if (own.kind == Kind::Product) return;
  own.objection = "the output is too sensitive to its rounding";
  own.matrix = nullptr;
  folded_.erase(own.norm);
  quantized_.erase(own.node);
}

void Layers::search(const GraphDef& graph, const Wiring* outer, bool is_calibrated) {
  const Wiring wiring(graph, outer);
  for (const NodeDef& node : graph.nodes) {
    consider(node, wiring, is_calibrated);
    for (const Attribute& attribute : node.attributes)
      for (const GraphDef& inner : attribute.graphs) search(inner, &wiring, false);  // its values cannot be observed
  }
}

void Layers::consider(const NodeDef& node, const Wiring& wiring, bool is_calibrated) {
  const Constant* weights = weights_of(node, wiring);
  if (!weights) return;
  const Shape& stored = weights->stored->value.shape();
  const Kind kind = is_op(node, "Gather") ? Kind::Table : (is_op(node, "Conv") ? Kind::Convolution : Kind::Product);
  Layer& layer =
      layers_.emplace_back(Layer{&node, kind, weights->is_transposed ? Shape{stored[1], stored[0]} : stored});
  layer.input = node.inputs[kind == Kind::Table ? 1 : 0];
  layer.objection = weights == wiring.constant(layer.input) && (is_op(node, "MatMul") || is_op(node, "Gemm"))
                        ? "its weights are the left operand"
                        : objection(layer, *weights, is_calibrated);
  if (!layer.objection.empty()) return;

  const bool reads_columns = kind == Kind::Product && integer_of(node, "transB", 0) == 0;
  layer.dtype = weights->dtype;
  layer.output = node.outputs[0];
  std::vector<float> factors = absorb_shifts(layer, layer.shape[reads_columns ? 1 : 0], wiring);
  layer.matrix = &matrix_for(*weights, weights->is_transposed != reads_columns, std::move(factors));
  (kind == Kind::Table ? layer.matrix->is_gathered : layer.matrix->is_multiplied) = true;
  quantized_[&node] = &layer;
  if (layer.norm) folded_.insert(layer.norm);
}

std::string Layers::objection(const Layer& layer, const Constant& weights, bool is_calibrated) const {
  const NodeDef& node = *layer.node;
  const Shape& shape = layer.shape;
  if (const auto found = source_.parameters.find(weights.stored->parameter); found != source_.parameters.end()) {
    for (const std::string_view note : {kRotary, kPositions, kMask, kStandardises})
      if (found->second.note == note) return fmt::format("it is no learned weight: {}", note);
  }
  if (shape.element_count() == 0) return "it is empty";
  if (layer.kind == Kind::Table) {
    if (shape.rank() != 2 || (integer_of(node, "axis", 0) + 2) % 2 != 0) return "it takes no rows of a matrix";
    return shape[1] < kLeastTableWidth ? fmt::format("its rows have under {} weights", kLeastTableWidth) : "";
  }
  if (layer.kind == Kind::Convolution) {
    if (quantization_ != Quantization::Int8) return "only int8 quantizes convolutions";
    const bool is_depthwise = shape[1] == 1 && integer_of(node, "group", 1) > 1;
    return is_depthwise && !is_calibrated ? "a depthwise convolution gains only with data to calibrate on" : "";
  }
  if (!is_op(node, "MatMul") && !is_op(node, "Gemm")) return fmt::format("{} is not quantized", node.op_type);
  if (shape.rank() != 2) return "its weights are a batch of matrices";
  if (is_calibrated && node.op_type == "MatMul" && node.opset < kRoundingOpset)
    return fmt::format("ONNX Runtime needs opset {} for a calibrated MatMul", kRoundingOpset);
  const int64_t depth = shape[integer_of(node, "transB", 0) == 0 ? 0 : 1];
  return depth < kLeastDepth ? fmt::format("it has under {} inputs", kLeastDepth) : "";
}

Matrix& Layers::matrix_for(const Constant& weights, bool is_transposed, std::vector<float> factors) {
  Matrix* own = nullptr;
  Matrix*& matrix = factors.empty() ? shared_[{weights.stored, is_transposed}] : own;
  if (!matrix)
    matrix = &matrices_.emplace_back(Matrix{weights.name, weights.stored->value, is_transposed, std::move(factors)});
  return *matrix;
}

/// An exporter stores a tied embedding twice, once transposed for the last layer.
void Layers::tie_copies() {
  for (Matrix& table : matrices_) {
    if (!table.is_gathered) continue;
    for (Layer& layer : layers_) {
      const Matrix* own = layer.matrix;
      if (!own || own->is_gathered || layer.kind != Kind::Product) continue;
      if (own->rows() != table.rows() || own->depth() != table.depth()) continue;
      if (!std::ranges::equal(own->weights().data<float>(), table.weights().data<float>())) continue;
      layer.matrix = &table;
      table.is_multiplied = true;
    }
  }
}

}  // namespace cotan::onnx
