// Plans which values of a graph are bytes, and writes the ops on those in the QDQ form.
#include "formats/onnx/quantize/calibrated.h"

#include <cmath>

#include "formats/onnx/quantize/spelling.h"
#include "ir/fail.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kPerChannelOpset = 13;    // before it, only ONNX Runtime's own domain has a scale for each channel
constexpr float kLeastStep = 1e-6F / 255;   // for a value that the data leaves at zero
constexpr float kLargestBiasCode = 0x1p30;  // leaves the sum of the products half of an i32

bool is_among(const NodeDef& node, std::initializer_list<std::string_view> op_types) {
  return node.domain.empty() && std::ranges::find(op_types, node.op_type) != op_types.end();
}

/// Whether it is a ReLU, or a clip to fixed bounds around zero. Bytes that span only its results do the same.
bool only_clamps(const NodeDef& node, const Wiring& wiring) {
  if (node.op_type != "Clip") return node.op_type == "Relu";
  const auto bound = [&](size_t input, std::string_view attribute, float otherwise) {
    if (input_of(node, input).empty()) return real_of(node, attribute, otherwise);
    const Wiring::Constant* constant = wiring.constant(node.inputs[input]);
    return constant && constant->stored->value.element_count() == 1 ? constant->stored->value.item<float>() : NAN;
  };
  return bound(1, "min", -INFINITY) <= 0 && bound(2, "max", INFINITY) > 0;
}

/// ONNX Runtime fuses any average pool between bytes into an op that refuses dilations, and that counts the overhang of
/// `ceil_mode` as padding.
bool must_average_floats(const NodeDef& node) {
  if (!is_op(node, "AveragePool")) return false;
  if (integer_of(node, "ceil_mode", 0) != 0 && integer_of(node, "count_include_pad", 0) != 0) return true;
  const Attribute* dilations = node.find("dilations");
  return dilations && std::ranges::any_of(dilations->ints, [](int64_t dilation) { return dilation != 1; });
}

/// Its own, or what the next node adds, which ONNX Runtime takes for one. May be empty.
std::vector<float> bias_of(const Layer& layer, const Wiring& wiring) {
  if (layer.bias) return layer.bias.to_vector<float>();
  const NodeDef* next = wiring.only_reader(layer.output);
  if (!next || next->op_type != "Add") return {};
  return wiring.channel_values(input_of(*next, next->inputs[0] == layer.output ? 1 : 0), layer.matrix->rows());
}

}  // namespace

Calibrated::Calibrated(const GraphDef& graph, const Layers& layers, Emitter& out, Storage& storage)
    : wiring_(graph, nullptr), out_(out), storage_(storage) {
  for (const NodeDef& node : graph.nodes) plan(node, layers.of(node));
}

void Calibrated::set_ranges(Ranges ranges) {
  ranges_ = std::move(ranges);
  for (const auto& [node, step] : steps_)
    if (step.layer) make_room_for_bias(*step.layer);
}

Strings Calibrated::rounded_for(const Layer& layer) const {
  const auto found = steps_.find(layer.node);
  if (found == steps_.end()) return {};
  return found->second.gives_bytes ? Strings{layer.input, found->second.output} : Strings{layer.input};
}

void Calibrated::plan(const NodeDef& node, const Layer* layer) {
  if (layer && layer->kind != Layer::Kind::Table && !storage_.is_in_groups(*layer)) {
    Step& step = steps_[&node] = {layer, {layer->input}, layer->output, layer->dtype};
    observe(layer->input);
    step.gives_bytes = layer->kind == Layer::Kind::Convolution;
    return plan_result(step);
  }
  const bool computes = is_among(node, {"Add", "Concat", "AveragePool", "GlobalAveragePool"});
  const bool selects = is_among(node, {"MaxPool", "Flatten", "Reshape", "Transpose"});
  if (!(computes || selects) || node.inputs.empty() || node.outputs.size() != 1 || wiring_.is_output(node.outputs[0]))
    return;

  // It joins in only if that rounds no input for its sake alone.
  const Strings inputs = computes ? node.inputs : Strings{node.inputs[0]};
  const auto result = std::ranges::find_if(inputs, [&](const std::string& input) { return results_.contains(input); });
  const auto has_bytes = [&](const std::string& input) { return ranged_by_.contains(input); };
  if (result == inputs.end() || !std::ranges::all_of(inputs, has_bytes)) return;
  Step& step = steps_[&node] = {nullptr, inputs, node.outputs[0], results_.at(*result)};
  step.gives_bytes = !must_average_floats(node);
  if (computes) return plan_result(step);
  ranged_by_[step.output] = ranged_by_.at(inputs[0]);
  results_[step.output] = step.dtype;
}

void Calibrated::plan_result(Step& step) {
  step.gives_bytes &= !wiring_.is_output(step.output);
  if (!step.gives_bytes) return;
  const NodeDef* next = wiring_.only_reader(step.output);
  if (next && only_clamps(*next, wiring_) && !wiring_.is_output(next->outputs[0])) {
    absorbed_.insert(next);
    step.output = next->outputs[0];
  }
  observe(step.output);
  results_[step.output] = step.dtype;
}

void Calibrated::observe(const std::string& value) {
  if (ranged_by_.emplace(value, value).second) observed_.push_back(value);
}

/// Zero has a code of its own, which padding and ReLU need.
Calibrated::Coding Calibrated::coding_of(const std::string& value) const {
  const Range& range = ranges_.at(ranged_by_.at(value));
  const float scale = std::max(range.step(), kLeastStep);
  return {scale, static_cast<int>(std::lrint(-range.least / scale))};
}

/// A bias is counted in the product of two scales. Where training has let a channel's weights die, that is too fine.
void Calibrated::make_room_for_bias(const Layer& layer) {
  std::vector<float> least = bias_of(layer, wiring_);
  if (least.empty()) return;
  for (float& bias : least) {
    require(std::isfinite(bias), "the bias of node \"{}\" holds {}", layer.node->display_name(), bias);
    bias = std::abs(bias) / kLargestBiasCode / coding_of(layer.input).scale;
  }
  storage_.require_scales(*layer.matrix, least);
}

std::string Calibrated::add_coder(const std::string& op_type, Strings inputs, AttributeList attributes) {
  if (out_.opset() < kPerChannelOpset) return add_microsoft(out_, op_type, std::move(inputs), std::move(attributes));
  return out_.add(op_type, std::move(inputs), std::move(attributes));
}

std::string Calibrated::round_trip(const std::string& value, const std::string& floats) {
  const Coding coding = coding_of(value);
  const std::string scale = out_.scalar(coding.scale, DType::F32), zero = out_.scalar(coding.zero, DType::U8);
  return add_coder("DequantizeLinear", {add_coder("QuantizeLinear", {floats, scale, zero}), scale, zero});
}

std::string Calibrated::rounded_input(const std::string& value, DType dtype) {
  if (!rounded_.contains(value)) rounded_[value] = round_trip(value, converted(out_, value, dtype, DType::F32));
  return rounded_[value];
}

std::string Calibrated::dequantized(const std::string& name, const std::string& codes, const Tensor& scales,
                                    DType dtype, int axis) {
  const Strings inputs{codes, storage_.store(name + "_scales", scales),
                       storage_.store(name + "_zeros", Tensor::zeros(scales.shape(), dtype))};
  return add_coder("DequantizeLinear", inputs, {integer_attribute("axis", axis)});
}

void Calibrated::add_weights(const Layer& layer, NodeDef& node) {
  const auto [codes, scales] = storage_.bytes(layer);
  const std::string& name = layer.matrix->name;
  node.inputs[1] = dequantized(name, codes, scales, DType::I8, layer.kind == Layer::Kind::Product ? 1 : 0);
  std::erase_if(node.attributes, [](const Attribute& attribute) { return attribute.name == "transB"; });
  if (!layer.bias) {
    if (!input_of(node, 2).empty()) node.inputs[2] = converted(out_, node.inputs[2], layer.dtype, DType::F32);
    return;
  }
  std::vector<float> steps = scales.to_vector<float>();
  std::vector<int32_t> counts;
  for (float& step : steps) {
    step *= coding_of(layer.input).scale;
    counts.push_back(std::lrint(double{layer.bias.data<float>()[counts.size()]} / step));
  }
  const std::string bias = storage_.store(name + "_bias_quantized", Tensor(counts, scales.shape()));
  node.inputs.resize(3);
  node.inputs[2] = dequantized(name + "_bias", bias, Tensor(steps, scales.shape()), DType::I32, 0);
}

bool Calibrated::rewrite(const NodeDef& original) {
  const auto found = steps_.find(&original);
  if (found == steps_.end()) return absorbed_.contains(&original);
  const Step& step = found->second;

  NodeDef node = original;
  for (size_t i = 0; i < step.inputs.size(); ++i) node.inputs[i] = rounded_input(step.inputs[i], step.dtype);
  if (step.layer) add_weights(*step.layer, node);
  if (is_op(node, "AveragePool") && !must_average_floats(node))
    std::erase_if(node.attributes, [](const Attribute& attribute) { return attribute.name == "dilations"; });
  std::string result = node.outputs[0] = out_.claim(step.output + "_unrounded");
  out_.graph().nodes.push_back(std::move(node));

  if (must_average_floats(original)) result = out_.add("Sum", {result});  // parts it from the next QuantizeLinear
  if (step.gives_bytes) result = round_trip(step.output, result);
  converted(out_, result, DType::F32, step.dtype);
  out_.graph().nodes.back().outputs[0] = step.output;
  if (step.gives_bytes) rounded_[step.output] = step.dtype == DType::F32 ? step.output : result;
  return true;
}

}  // namespace cotan::onnx
