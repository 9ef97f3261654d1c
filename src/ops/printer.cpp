// A graph as text, and in Graphviz's language.
#include "ops/loops.h"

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

/// A node's bodies follow it, further in.
std::string as_text(const Graph& graph, const std::string& margin) {
  std::string text = fmt::format("{}graph {}\n", margin, in_quotes(graph.name()));
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    text += fmt::format("{}  %{} = {}", margin, index++, node.kind);
    for (const ValueId operand : node.operands) text += ' ' + reference(graph, operand);
    if (node.attributes && !node.attributes->text.empty()) text += fmt::format(" ({})", node.attributes->text);
    text += fmt::format(" : {}{}\n", result_types(node), node.name.empty() ? "" : ' ' + in_quotes(node.name));
    for (const Body& body : bodies_of(node)) text += as_text(*body, margin + "    ");
  }
  for (const auto& update : graph.updates()) {
    text += fmt::format("  update {} = {}\n", reference(graph, update.param), reference(graph, update.value));
  }
  for (const auto& output : graph.outputs()) {
    text += fmt::format("{}  output {} = {}\n", margin, in_quotes(output.name), reference(graph, output.id));
  }
  return text;
}

/// Each node's name in the drawing is its index after `stem`. A body is a box, from which a line goes to its node.
std::string as_dot(const Graph& graph, const std::string& stem) {
  std::string text;
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    const std::string name = node.name.empty() ? "" : fmt::format(" + \"\\n\" + {}", in_quotes(node.name));
    text += fmt::format("  {}{} [label=\"{}\\n{}\"{}{}];\n", stem, index, node.kind, result_types(node), name,
                        node.operands.empty() ? ", style=rounded" : "");
    for (const ValueId operand : node.operands) text += fmt::format("  {0}{1} -> {0}{2};\n", stem, operand.node, index);
    size_t which = 0;
    for (const Body& body : bodies_of(node)) {
      const std::string inner = fmt::format("{}{}_{}_", stem, index, which++);
      text += fmt::format("  subgraph cluster_{0} {{\n{1}  }}\n  {0}{2} -> {3}{4} [style=dotted];\n", inner,
                          as_dot(*body, inner), body->nodes().size(), stem, index);
    }
    ++index;
  }
  for (const auto& [param, value] : graph.updates())
    text += fmt::format("  {0}{1} -> {0}{2} [style=dashed, constraint=false];\n", stem, value.node, param.node);
  for (const auto& output : graph.outputs()) {
    text += fmt::format("  {0}{1} [label={2}, style=bold];\n  {0}{3} -> {0}{1};\n", stem, index++,
                        in_quotes(output.name), output.id.node);
  }
  return text;
}

}  // namespace

std::string to_string(const Graph& graph) { return as_text(graph, ""); }

std::string to_dot(const Graph& graph) {
  return fmt::format("digraph {} {{\n  node [shape=box, fontname=monospace];\n{}}}\n", in_quotes(graph.name()),
                     as_dot(graph, "n"));
}

}  // namespace cotan
