// Importers for those of ONNX Runtime's ops that are the standard's under another name, or a few of those in a row.
#include <span>

#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

using Attributes = std::vector<Attribute>;

/// Builds one node of the standard in the place of `op`.
Items standard(const Call& op, std::string_view op_type, int64_t opset, const Items& inputs, Attributes attributes = {},
               size_t outputs = 1) {
  GraphDef body{.nodes = {{.op_type = std::string(op_type), .name = op.node.display_name(), .opset = opset}}};
  NodeDef& node = body.nodes[0];
  node.attributes = std::move(attributes);
  while (node.inputs.size() < inputs.size())
    body.inputs.push_back({node.inputs.emplace_back(fmt::format("input {}", node.inputs.size()))});
  while (node.outputs.size() < outputs)
    body.outputs.push_back({node.outputs.emplace_back(fmt::format("output {}", node.outputs.size()))});
  return op.run(body, inputs);
}

template <int64_t kOpset, size_t kOutputs = 1>
Items as_in_opset(const Call& op) {
  return standard(op, op.node.op_type, kOpset, op.items(), op.node.attributes, kOutputs);
}

struct FusedActivation {
  std::string_view op_type;
  std::vector<const char*> settings;  ///< The standard's attributes, in the order in which ONNX Runtime lists them.
};

/// `settings` may stop early, or leave some out, which then have their defaults.
Items activate(const Call& op, const Item& x, std::span<const std::optional<float>> settings) {
  constexpr int64_t kOpset = 10;  // the last in which Clip's bounds are attributes
  const FusedActivation known[] = {{"Clip", {"min", "max"}},
                                   {"Elu", {"alpha"}},
                                   {"HardSigmoid", {"alpha", "beta"}},
                                   {"HardSwish"},
                                   {"LeakyRelu", {"alpha"}},
                                   {"Relu"},
                                   {"Selu", {"alpha", "gamma"}},
                                   {"Sigmoid"},
                                   {"Softplus"},
                                   {"Softsign"},
                                   {"Tanh"},
                                   {"ThresholdedRelu", {"alpha"}}};
  const std::string name = op.text("activation", "");
  if (name.empty()) return {x};
  const FusedActivation* found = std::ranges::find(known, name, &FusedActivation::op_type);
  if (found == std::end(known)) op.refuse(fmt::format("the activation \"{}\" is not supported", name));
  Attributes attributes;
  for (size_t i = 0; i < std::min(settings.size(), found->settings.size()); ++i) {
    if (settings[i]) attributes.push_back({found->settings[i], Attribute::Type::Float, {*settings[i]}});
  }
  return standard(op, name, kOpset, {x}, attributes);
}

Items fused_convolution(const Call& op) {
  const Value y = standard(op, "Conv", 11, {op[0], op[1], op.item(2)}, op.node.attributes)[0].tensor;
  const std::vector<float> given = op.reals("activation_params");
  return activate(op, add_optional(y, op.optional(3)), std::vector<std::optional<float>>(given.begin(), given.end()));
}

Items fused_gemm(const Call& op) {
  const auto setting = [&](const char* name) {
    return op.has(name) ? std::optional<float>(op.real(name)) : std::nullopt;
  };
  const char* second = op.has("activation_gamma") ? "activation_gamma" : "activation_beta";
  return activate(op, standard(op, "Gemm", 13, op.items(), op.node.attributes)[0],
                  std::array{setting("activation_alpha"), setting(second)});
}

Items range_with_optional_step(const Call& op) {
  const Value step = op.has_input(2) ? op[2] : full_like(op[0], 1);
  return standard(op, "Range", 11, {reshape(op[0], {}), reshape(op[1], {}), reshape(step, {})});
}

constexpr Importer kImporters[] = {
    {"CausalConvWithState", as_in_opset<27, 2>, "x w bias past",
     "activation channels_last=0 dilation input_channel_offset=0 input_channels=0 ndim=1 state_channels_last=-1 "
     "state_length=0 state_update_capacity=0 state_window=0",
     kMicrosoftDomain},
    {"DynamicSlice", [](const Call& op) { return standard(op, "Slice", 10, op.items()); }, "x starts ends axes"},
    {"ExpandDims", [](const Call& op) { return unsqueeze(op[0], {op.known_int(1)}); }, "x axis", "", kMicrosoftDomain},
    {"FusedConv", fused_convolution, "x w bias summand",
     "activation activation_params auto_pad dilations group kernel_shape pads strides", kMicrosoftDomain},
    {"FusedGemm", fused_gemm, "a b c",
     "activation activation_alpha activation_beta activation_gamma alpha beta transA transB", kMicrosoftDomain},
    {"GatherND", as_in_opset<11>, "x indices", "", kMicrosoftDomain},
    {"GridSample", as_in_opset<16>, "x grid", "align_corners mode padding_mode", kMicrosoftDomain},
    {"LinearAttention", as_in_opset<27, 2>, "query key value past decay beta",
     "chunk_size kv_num_heads q_num_heads scale state_window=0 update_rule", kMicrosoftDomain},
    {"Range", range_with_optional_step, "start limit step", "", kMicrosoftDomain},
    {"Trilu", as_in_opset<14>, "x k", "upper", kMicrosoftDomain},
};

}  // namespace

Importers respelled_importers() { return kImporters; }

}  // namespace cotan::onnx
