// The ops whose bodies are graphs: their rows, their identity and their plain evaluation.
#include "ops/loops.h"

#include <xxhash.h>

#include <cstring>

#include "ir/graph_state.h"
#include "ir/stopping.h"
#include "ops/family.h"

namespace cotan {
namespace {

/// An annotation, which spares other graphs the search for one.
struct HasPlaceholders {};

struct PlaceholderAttributes {};
std::string describe(const PlaceholderAttributes& /*placeholder*/) { return "placeholder"; }

void check_predicate(const Types& operands, const Check& check) {
  check(!operands.empty(), "has no predicate");
  check.has_type(operands[0], {{}, DType::Bool}, "the predicate");
}

/// Checks that the body takes these, and gives the types of its outputs.
Types infer_body(const Graph& body, std::span<const TensorType> arguments, const Check& check) {
  check(body.params().empty() && body.updates().empty(), "a body has parameters of its own");
  check(body.inputs().size() == arguments.size(), "a body takes {} values, but is given {}", body.inputs().size(),
        arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i)
    check.has_type(arguments[i], body.type(body.inputs()[i].id), "what a body is given");
  Types results;
  for (const Graph::Output& output : body.outputs()) results.push_back(body.type(output.id));
  check(!results.empty(), "a body gives nothing");
  return results;
}

Types infer_loop(const Node& node, const Types& operands, const Check& check) {
  const auto& loop = attributes<LoopAttributes>(node);
  const bool is_scan = node.kind == OpKind::Scan;
  check(loop.first_invariant() <= operands.size(), "has too few operands");
  check(loop.length.value_or(is_scan ? -1 : 0) >= 0, "its count of steps is missing or negative");
  if (!is_scan) check_predicate(operands, check);
  Types arguments = operands;
  for (TensorType& x : std::span(arguments).subspan(loop.carries, loop.xs)) {
    check(x.shape.rank() > 0 && x.shape[0] == loop.length, "{} does not have the steps on its first axis", x);
    x.shape = std::span(x.shape.begin() + 1, x.shape.end());
  }

  Types results = infer_body(*loop.body, arguments, check);
  check(results.size() >= loop.carries, "its body gives too few carries");
  check(is_scan || (loop.xs == 0 && loop.carries == results.size()), "takes no xs and gives no ys");
  for (size_t i = 0; i < loop.carries; ++i) check.has_type(results[i], operands[i], "a carry");
  for (TensorType& y : std::span(results).subspan(loop.carries)) y.shape = batched(y.shape, *loop.length);
  return results;
}

Types infer_cond(const Node& node, const Types& operands, const Check& check) {
  const auto& [if_true, if_false] = attributes<CondAttributes>(node);
  check_predicate(operands, check);
  const auto arguments = std::span(operands).subspan(1);
  Types results = infer_body(*if_true, arguments, check);
  const Types others = infer_body(*if_false, arguments, check);
  check(results.size() == others.size(), "one branch gives {} values, and the other {}", results.size(), others.size());
  for (size_t i = 0; i < results.size(); ++i)
    check(results[i] == others[i], "one branch gives {}, and the other {}, as value {}", results[i], others[i], i);
  return results;
}

/// The most that it can take, but a loop without a bound counts one step.
double count_body_flops(const Node& node, const Types& /*operands*/) {
  double most = 0;
  for (const Body& body : bodies_of(node)) most = std::max(most, count_flops(*body));
  const auto* loop = find_attributes<LoopAttributes>(node);
  return loop ? most * static_cast<double>(loop->length.value_or(1)) : most;
}

Tensors evaluate_loop(const Node& node, const Tensors& operands) {
  const auto& loop = attributes<LoopAttributes>(node);
  const Graph& body = *loop.body;
  Tensors arguments = operands, results(loop.carries);
  for (const auto& [shape, dtype] : std::span(node.results).subspan(loop.carries))
    results.push_back(Tensor::empty(shape, dtype));

  const int64_t length = loop.length.value_or(INT64_MAX);
  for (int64_t step = 0; step < length && (node.kind == OpKind::Scan || arguments[0].item<uint8_t>()); ++step) {
    heed_stop();
    const int64_t place = loop.reverse ? length - 1 - step : step;
    for (size_t i = loop.carries; i < loop.first_invariant(); ++i)
      arguments[i] = operands[i].rows(place, place + 1).reshape(body.type(body.inputs()[i].id).shape);
    const Tensors outputs = interpret(body, arguments, {});
    std::copy_n(outputs.begin(), loop.carries, arguments.begin());
    for (size_t i = loop.carries; i < outputs.size(); ++i) {
      const size_t bytes = outputs[i].byte_count();
      if (bytes > 0) std::memcpy(results[i].rows(place, place + 1).mutable_raw(), outputs[i].raw(), bytes);
    }
  }
  std::copy_n(arguments.begin(), loop.carries, results.begin());
  return results;
}

}  // namespace

std::string hash_of_body(const Graph& body) {
  std::string text;
  const auto refer = [&](ValueId id) { text += fmt::format(" {}.{}", id.node, id.result); };
  for (const Node& node : body.nodes()) {
    text += fmt::format("\n{} ({})", node.kind, node.attributes ? node.attributes->text : "");
    for (const TensorType& type : node.results) text += to_string(type);
    std::ranges::for_each(node.operands, refer);
  }
  text += "\ninputs";
  for (const Graph::Input& input : body.inputs()) refer(input.id);
  text += "\noutputs";
  for (const Graph::Output& output : body.outputs()) refer(output.id);
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string describe(const LoopAttributes& loop) {
  return fmt::format("carries={} xs={}{}{}{} body={}", loop.carries, loop.xs,
                     loop.length ? fmt::format(" length={}", *loop.length) : "", loop.reverse ? " reverse" : "",
                     loop.recomputes ? " recomputes" : "", hash_of_body(*loop.body));
}

std::string describe(const CondAttributes& branches) {
  return fmt::format("if_true={} if_false={}", hash_of_body(*branches.if_true), hash_of_body(*branches.if_false));
}

Ops loop_ops() {
  return {
      {.kind = OpKind::Scan, .name = "scan", .infer = infer_loop, .flops = count_body_flops},
      {.kind = OpKind::While, .name = "while_loop", .infer = infer_loop, .flops = count_body_flops},
      {.kind = OpKind::Cond, .name = "cond", .infer = infer_cond, .flops = count_body_flops},
  };
}

std::vector<Body> bodies_of(const Node& node) {
  if (!has_bodies(node)) return {};
  if (node.kind != OpKind::Cond) return {attributes<LoopAttributes>(node).body};
  const auto& [if_true, if_false] = attributes<CondAttributes>(node);
  return {if_true, if_false};
}

Tensors evaluate_bodies(const Node& node, const Tensors& operands) {
  if (node.kind != OpKind::Cond) return evaluate_loop(node, operands);
  const auto& [if_true, if_false] = attributes<CondAttributes>(node);
  return interpret(operands[0].item<uint8_t>() ? *if_true : *if_false, std::span(operands).subspan(1), {});
}

Value add_placeholder(Graph& graph, const TensorType& type) {
  annotation<HasPlaceholders>(graph);
  return append(graph, {OpKind::Input, {}, {type}, "a loop's argument", make_attributes(PlaceholderAttributes())})[0];
}

bool is_placeholder(const Node& node) {
  return node.kind == OpKind::Input && find_attributes<PlaceholderAttributes>(node);
}

void fail_for_escape() {
  fail(ErrorKind::InvalidArgument, "a Value from inside a loop's body is used outside it; give it as a carry or a y");
}

bool depends_on_placeholder(const Value& value) {
  if (!find_annotation<HasPlaceholders>(value.graph())) return false;
  const GraphState& graph = state_of(value.graph());
  std::vector<bool> is_seen(value.id().node + 1);
  for (std::vector<uint32_t> pending{value.id().node}; !pending.empty();) {
    const uint32_t index = pending.back();
    pending.pop_back();
    if (is_seen[index] || graph.known.contains(index)) continue;
    is_seen[index] = true;
    if (is_placeholder(graph.nodes[index])) return true;
    for (const ValueId operand : graph.nodes[index].operands) pending.push_back(operand.node);
  }
  return false;
}

VariesByStep::VariesByStep(const Value& wanted)
    : Error(ErrorKind::Unsupported,
            fmt::format("the result of {} is needed when compiling, but may differ from step to step of a loop",
                        describe_node(wanted.node()))) {}

}  // namespace cotan
