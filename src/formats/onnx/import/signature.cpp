// Reads the lists of names in an importer's row, and compares a node with them.
#include "formats/onnx/import/signature.h"

#include <fmt/ranges.h>

namespace cotan::onnx {
namespace {

std::vector<std::string_view> words(std::string_view text) {
  std::vector<std::string_view> found;
  for (size_t start = 0; start < text.size(); start += found.back().size() + 1)
    found.push_back(text.substr(start, text.find(' ', start) - start));
  return found;
}

/// The standard leaves names that start with two underscores to tools, and opset 1 had a hint on reusing memory.
bool is_remark(const Attribute& attribute) {
  return attribute.name.starts_with("__") || attribute.name == "consumed_inputs";
}

std::string value_of(const Attribute& attribute) {
  return fmt::format("{}{}{}", fmt::join(attribute.ints, ","), fmt::join(attribute.floats, ","),
                     fmt::join(attribute.strings, ","));
}

/// Empty if the attribute is allowed.
std::string describe_if_unknown(const Attribute& attribute, std::string_view known) {
  if (is_remark(attribute)) return {};
  for (const std::string_view word : words(known)) {
    if (word == attribute.name) return {};
    if (!word.starts_with(attribute.name + "=")) continue;
    const std::string_view only = word.substr(attribute.name.size() + 1);
    return value_of(attribute) == only ? "" : fmt::format("a \"{}\" other than {}", attribute.name, only);
  }
  return fmt::format("the attribute \"{}\"", attribute.name);
}

}  // namespace

Strings unknown_parts(const NodeDef& node, const Importer& importer) {
  Strings parts;
  const size_t known_inputs = importer.inputs == "..." ? node.inputs.size() : words(importer.inputs).size();
  for (size_t input = known_inputs; input < node.inputs.size(); ++input) {
    if (!node.inputs[input].empty()) parts.push_back(fmt::format("input {}", input));
  }
  for (const Attribute& attribute : node.attributes) {
    std::string part = describe_if_unknown(attribute, importer.attributes);
    if (node.find(attribute.name) != &attribute) part = fmt::format("a second attribute \"{}\"", attribute.name);
    if (!part.empty()) parts.push_back(std::move(part));
  }
  return parts;
}

}  // namespace cotan::onnx
