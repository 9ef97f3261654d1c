// A graph as text, and in Graphviz's language.
#include "ir/node.h"

namespace cotan {
namespace {

/// In double quotes, with nothing left that could end the string or steer a terminal.
std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += static_cast<unsigned char>(letter) < ' ' || letter == '\x7f' ? '?' : letter;
  }
  return result + '"';
}

std::string reference(const Graph& graph, ValueId id) {
  const bool has_several = graph.nodes()[id.node].results.size() > 1;
  return has_several ? fmt::format("%{}.{}", id.node, id.result) : fmt::format("%{}", id.node);
}

std::string result_types(const Node& node) {
  std::string text;
  for (const TensorType& type : node.results) text += (text.empty() ? "" : ", ") + to_string(type);
  return text;
}

}  // namespace

std::string to_string(const Graph& graph) {
  std::string text = fmt::format("graph {}\n", in_quotes(graph.name()));
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    text += fmt::format("  %{} = {}", index++, node.kind);
    for (const ValueId operand : node.operands) text += ' ' + reference(graph, operand);
    if (node.attributes && !node.attributes->text.empty()) text += fmt::format(" ({})", node.attributes->text);
    text += fmt::format(" : {}{}\n", result_types(node), node.name.empty() ? "" : ' ' + in_quotes(node.name));
  }
  for (const auto& update : graph.updates()) {
    text += fmt::format("  update {} = {}\n", reference(graph, update.param), reference(graph, update.value));
  }
  for (const auto& output : graph.outputs()) {
    text += fmt::format("  output {} = {}\n", in_quotes(output.name), reference(graph, output.id));
  }
  return text;
}

std::string to_dot(const Graph& graph) {
  std::string text = fmt::format("digraph {} {{\n  node [shape=box, fontname=monospace];\n", in_quotes(graph.name()));
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    const std::string name = node.name.empty() ? "" : fmt::format(" + \"\\n\" + {}", in_quotes(node.name));
    text += fmt::format("  n{} [label=\"{}\\n{}\"{}{}];\n", index, node.kind, result_types(node), name,
                        node.operands.empty() ? ", style=rounded" : "");
    for (const ValueId operand : node.operands) text += fmt::format("  n{} -> n{};\n", operand.node, index);
    ++index;
  }
  for (const auto& update : graph.updates()) {
    text += fmt::format("  n{} -> n{} [style=dashed, constraint=false];\n", update.value.node, update.param.node);
  }
  for (const auto& output : graph.outputs()) {
    text += fmt::format("  n{0} [label={1}, style=bold];\n  n{2} -> n{0};\n", index++, in_quotes(output.name),
                        output.id.node);
  }
  return text + "}\n";
}

}  // namespace cotan
