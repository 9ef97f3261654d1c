// Naming and appending the nodes of a graph that is being saved.
#include "formats/onnx/export/emitter.h"

#include "ir/fail.h"

namespace cotan::onnx {
namespace {

constexpr size_t kSmallConstantBytes = 128;  // covers scalars, shapes and pads

/// The ops that the exporter writes and opset 7 lacks, or has with other inputs.
constexpr std::pair<std::string_view, int64_t> kFirstOpsets[] = {{"Expand", 8},      {"ConstantOfShape", 9},
                                                                 {"Erf", 9},         {"Sign", 9},
                                                                 {"Where", 9},       {"Mod", 10},
                                                                 {"BitShift", 11},   {"CumSum", 11},
                                                                 {"Equal", 11},      {"GatherElements", 11},
                                                                 {"Pad", 11},        {"Range", 11},
                                                                 {"Round", 11},      {"ScatterElements", 11},
                                                                 {"TopK", 11},       {"DFT", 17},
                                                                 {"BitwiseAnd", 18}, {"BitwiseNot", 18},
                                                                 {"BitwiseOr", 18},  {"BitwiseXor", 18}};

}  // namespace

Attribute integer_attribute(std::string name, int64_t value) {
  return {.name = std::move(name), .type = Attribute::Type::Int, .ints = {value}};
}
Attribute list_attribute(std::string name, Ints values) {
  return {.name = std::move(name), .type = Attribute::Type::Ints, .ints = std::move(values)};
}
Attribute real_attribute(std::string name, double value) {
  return {.name = std::move(name), .type = Attribute::Type::Float, .floats = {static_cast<float>(value)}};
}
Attribute text_attribute(std::string name, std::string value) {
  return {.name = std::move(name), .type = Attribute::Type::String, .strings = {std::move(value)}};
}

void Emitter::need_opset(int64_t version, std::string_view op_type) const {
  if (opset_ >= version) return;
  fail(ErrorKind::Unsupported, "it needs the {} of opset {}, but the imported model has opset {}", op_type, version,
       opset_);
}

std::string Emitter::claim(Names& taken, const std::string& wanted) {
  std::string name = wanted;
  while (!taken.emplace(name, 0).second) name = fmt::format("{}_{}", wanted, ++taken[wanted]);
  return name;
}

std::string Emitter::claim(const std::string& wanted) { return claim(values_, wanted); }
std::string Emitter::claim_node(const std::string& wanted) { return wanted.empty() ? wanted : claim(nodes_, wanted); }

std::string Emitter::add(const std::string& op_type, Strings inputs, AttributeList attributes, size_t outputs) {
  for (const auto& [newer, version] : kFirstOpsets) {
    if (newer == op_type) need_opset(version, op_type);
  }
  NodeDef node{op_type, std::move(inputs), {}, std::move(attributes)};
  while (node.outputs.size() < outputs) node.outputs.push_back(claim(prefix_ + op_type));
  added_[node.outputs.back()];
  node.name = claim_node(node.outputs[0]);
  return graph_.nodes.emplace_back(std::move(node)).outputs.back();
}

void Emitter::name_output(const std::string& tensor, const std::string& name) {
  const auto found = added_.find(tensor);
  (found != added_.end() && found->second.empty() ? found->second : added_[add("Identity", {tensor})]) = name;
}

void Emitter::apply_output_names() {
  for (NodeDef& node : graph_.nodes) {
    rename_values(node, [&](const std::string& name) {
      const auto found = added_.find(name);
      return found == added_.end() || found->second.empty() ? name : found->second;
    });
  }
}

void Emitter::add_initializer(const std::string& name, const Tensor& value) {
  graph_.initializers.push_back({name, to_element_type(value.dtype()), value});
}

std::string Emitter::constant(const Tensor& value) {
  std::string unshared;
  std::string& name =
      value.byte_count() > kSmallConstantBytes
          ? unshared
          : small_constants_[to_string(value.type()).append(static_cast<const char*>(value.raw()), value.byte_count())];
  if (!name.empty()) return name;
  name = claim("constant");
  add_initializer(name, value);
  return name;
}

std::string Emitter::cast(const std::string& input, DType dtype) {
  return add("Cast", {input}, {integer_attribute("to", static_cast<int64_t>(to_element_type(dtype)))});
}

}  // namespace cotan::onnx
