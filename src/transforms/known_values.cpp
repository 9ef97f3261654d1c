// Computing a value while its graph is still being built, as shape arithmetic needs.
#include "transforms/known_values.h"

#include <utility>

#include "cotan/transforms.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/guard.h"
#include "ops/loops.h"
#include "transforms/guarded_reads.h"
#include "transforms/passes.h"
#include "transforms/staging.h"
#include "transforms/streaming.h"

namespace cotan {
namespace {

constexpr int64_t kMostKnownElements = 4096;  // of one input: the cache keeps a copy, and compares it on every call
constexpr double kMostKnownWork = 1 << 28;    // terms, of which the plain evaluation takes seconds

using UnknownNodes = std::optional<std::vector<uint32_t>>;

bool is_source(const Node& node) { return node.kind == OpKind::Input || node.kind == OpKind::Parameter; }

double work_of(const Graph& graph, const Node& node);

/// The most that it can take. A loop without a bound is too much for the host.
double work_of_bodies(const Node& node) {
  constexpr double kWorkOfVisit = 256;  // a node's evaluation costs so many terms, however small it is
  double step = 0;
  for (const Body& body : bodies_of(node))
    for (const Node& inner : body->nodes()) step += kWorkOfVisit + work_of(*body, inner);
  const auto* loop = find_attributes<LoopAttributes>(node);
  return std::min(step * static_cast<double>(loop ? loop->length.value_or(INT64_MAX) : 1), 2 * kMostKnownWork);
}

bool is_beyond_host(const Node& node) { return node.kind == OpKind::Parameter || node.kind == OpKind::Guard; }

/// The terms that a node's plain evaluation goes through, roughly.
double work_of(const Graph& graph, const Node& node) {
  if (node.kind == OpKind::Constant) return 0;
  if (has_bodies(node)) return work_of_bodies(node);
  double elements = 0, terms = 1;
  for (const TensorType& type : node.results) elements += static_cast<double>(type.shape.element_count());
  if (node.kind == OpKind::MatMul || node.kind == OpKind::IntegerMatMul)
    terms = static_cast<double>(graph.type(node.operands[0]).shape[-1]);
  if (node.kind == OpKind::Attention) terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
  if (node.kind == OpKind::Recurrent) terms = static_cast<double>(graph.type(node.operands[1]).shape[2]);
  if (const auto* along = find_attributes<WindowAttributes>(node)) {
    if (node.kind == OpKind::Conv || node.kind == OpKind::IntegerConv)
      terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
    for (const int64_t taps : along->window) terms *= static_cast<double>(taps);
  }
  return elements * terms;
}

/// The nodes that the value needs and that are not known yet, in order. Nothing if they would take too long, where
/// the work of one that can be streamed counts `streaming_cost` times. The search ends at a parameter or a guard, since
/// the host computes nothing from those.
UnknownNodes unknown_nodes(const Value& value, double streaming_cost = 1) {
  const Graph& graph = value.graph();
  std::vector<uint32_t> nodes;
  const auto& known = state_of(graph).known;
  if (known.contains(value.id().node)) return nodes;
  std::vector<bool> is_seen(value.id().node + 1);
  const auto visit = [&](ValueId id) {
    if (!is_seen[id.node] && !known.contains(id.node)) nodes.push_back(id.node);
    is_seen[id.node] = true;
  };
  visit(value.id());
  double work = 0;
  for (size_t next = 0; next < nodes.size(); ++next) {
    const Node& node = graph.nodes()[nodes[next]];
    if (is_beyond_host(node)) return std::vector{nodes[next]};
    if (!is_source(node))
      work += work_of(graph, node) * (streaming_cost < 1 && can_stream(graph, node) ? streaming_cost : 1);
    if (work > kMostKnownWork) return std::nullopt;
    std::ranges::for_each(node.operands, visit);
  }
  std::ranges::sort(nodes);
  return nodes;
}

Tensor read_source(const Graph& graph, const Node& node, const Node& wanted) {
  const auto refuse = [&](std::string_view why) {
    fail(ErrorKind::Unsupported, "the result of {} is needed when compiling, but depends on the {} \"{}\", {}",
         describe_node(wanted), node.kind, node.name, why);
  };
  const TensorType& type = node.results[0];
  if (is_beyond_host(node)) refuse("which may change");
  if (type.shape.element_count() > kMostKnownElements)
    refuse(fmt::format("which has over {} elements", kMostKnownElements));
  const auto& arguments = state_of(graph).frames.front().arguments;
  const auto argument = arguments.find(node.name.text());
  if (argument == arguments.end() || !argument->second.read) refuse("whose value was not given");
  TensorArg given = argument->second.read();
  given.is_flat = argument->second.is_flat;
  return conform(given, type, "input", node.name);
}

/// Small nodes are quicker to evaluate whole, and a reshape of what is known shares its data.
bool is_worth_streaming(const Graph& graph, const Node& node) {
  const auto is_known = [&](ValueId id) { return state_of(graph).known.contains(id.node); };
  const bool is_quick = node.results[0].shape.element_count() <= kStreamedElements || node.kind == OpKind::Reshape;
  return !(is_quick && std::ranges::all_of(node.operands, is_known)) && can_stream(graph, node);
}

/// Makes a node known, whose operands are known or can be streamed.
void compute_node(const Graph& graph, uint32_t index, const Node& wanted) {
  auto& known = state_of(graph).known;
  if (known.contains(index)) return;
  const Node& node = graph.nodes()[index];
  Tensors results;
  if (is_source(node) || is_beyond_host(node)) {
    results = {read_source(graph, node, wanted)};
  } else if (is_worth_streaming(graph, node)) {
    results = {stream_whole(graph, {index, 0})};
  } else {
    Tensors operands;
    for (const ValueId operand : node.operands) {
      compute_node(graph, operand.node, wanted);
      operands.push_back(known[operand.node][operand.result]);
    }
    results = evaluate(node, operands);
  }
  for (Tensor& result : results) result = std::move(result).frozen();
  known[index] = std::move(results);
}

/// Computes a value's unknown nodes, but for the large steps that can be streamed.
void prepare(const Value& value, const std::vector<uint32_t>& nodes) {
  constexpr int kMostStreamedSteps = 64;  // bounds the recursion, and the work on a step that several others read
  const Graph& graph = value.graph();
  std::unordered_map<uint32_t, int> streamed_steps;
  for (const uint32_t index : nodes) {
    const Node& node = graph.nodes()[index];
    int steps = 1;
    for (const ValueId operand : node.operands) {
      if (const auto found = streamed_steps.find(operand.node); found != streamed_steps.end()) steps += found->second;
    }
    const bool is_large = node.results[0].shape.element_count() > kStreamedElements;
    if (is_large && steps <= kMostStreamedSteps && is_worth_streaming(graph, node)) {
      streamed_steps[index] = steps;
    } else {
      compute_node(graph, index, value.node());
    }
  }
}

Tensor compute(const Value& value, const std::vector<uint32_t>& nodes) {
  prepare(value, nodes);
  compute_node(value.graph(), value.id().node, value.node());
  return state_of(value.graph()).known[value.id().node][value.id().result];
}

/// Only a run can tell what such a loop gives, and can be stopped if it never ends.
bool is_unbounded(const Node& node) { return node.kind == OpKind::While && !attributes<LoopAttributes>(node).length; }

bool is_constant(const Value& value) {
  const auto& nodes = value.graph().nodes();
  std::vector<bool>& flags = state_of(value.graph()).is_constant;
  while (flags.size() <= value.id().node) {
    const Node& node = nodes[flags.size()];
    flags.push_back(!is_source(node) && !is_beyond_host(node) && !is_unbounded(node) &&
                    std::ranges::all_of(node.operands, [&](ValueId operand) { return bool(flags[operand.node]); }));
  }
  return flags[value.id().node];
}

/// What a value follows from, in the order of `Knowledge`, but with small data apart: the host could read that too.
enum class Origin { Constants, Sizes, SmallData, Data };

/// Whether a small input says little more than the value that is wanted of it, as a length, a shape or a flag does.
/// Tokens that are counted, or a float that is compared, would make a new signature of nearly every call.
bool holds_sizes(const TensorType& input, const TensorType& wanted) {
  constexpr int64_t kLongestShapeList = 2 * kMaxRank;
  const int64_t elements = input.shape.element_count(), wanted_elements = wanted.shape.element_count();
  if (is_float(input.dtype)) return is_float(wanted.dtype) && elements <= wanted_elements;
  return elements <= std::max(wanted_elements, input.shape.rank() <= 1 ? kLongestShapeList : 1);
}

Origin origin_of(const Graph& graph, const Node& node, const TensorType& wanted) {
  if (is_beyond_host(node)) return Origin::Data;
  if (node.kind != OpKind::Input) return Origin::Constants;
  const auto& arguments = state_of(graph).frames.front().arguments;
  const auto argument = arguments.find(node.name.text());
  const bool is_given = argument != arguments.end() && argument->second.read;
  if (!is_given || node.results[0].shape.element_count() > kMostKnownElements) return Origin::Data;
  return holds_sizes(node.results[0], wanted) ? Origin::Sizes : Origin::SmallData;
}

Origin origin_of(const Value& value, const UnknownNodes& nodes) {
  if (!nodes) return Origin::Data;
  const Graph& graph = value.graph();
  Origin origin = Origin::Constants;
  for (const uint32_t index : *nodes) origin = std::max(origin, origin_of(graph, graph.nodes()[index], value.type()));
  return origin;
}

/// Throws, with the cause, if the value follows from `Origin::Data`.
Tensor compute_on_host(const Value& value, const UnknownNodes& nodes) {
  if (nodes) return compute(value, *nodes);
  fail(ErrorKind::Unsupported,
       "the result of {} is needed when compiling, but takes more than the limit, {:.0f} operations",
       describe_node(value.node()), kMostKnownWork);
}

/// Gives `seen`, and leaves a guard if the graph wants one and the value may follow from an input that was read.
Tensor guard_read(const Value& value, Tensor seen) {
  const Graph& graph = value.graph();
  GuardedReads* guarded = find_annotation<GuardedReads>(graph);
  const auto is_read = [&](const Graph::Input& input) { return state_of(graph).known.contains(input.id.node); };
  if (!guarded || is_constant(value) || std::ranges::none_of(graph.inputs(), is_read)) return seen;
  if (guarded->values.insert(value.id()).second)
    emit(OpKind::Guard, {value, value}, make_attributes(GuardAttributes{.seen = seen, .is_read_on_host = true}));
  return seen;
}

/// An annotation: what the next inquiry is to bring up too.
struct Foreseen {
  std::vector<Question> questions;
};

struct Settled {
  Tensor value;
  Value carried;
};

/// Asks the graph's staging if the value follows from `least` or more, and leaves a guard. Otherwise the host computes
/// it.
Settled settle(const Question& question, Origin least, std::optional<int64_t> room = std::nullopt) {
  const auto& [decisive, carried] = question;
  Graph& graph = decisive.graph();
  const UnknownNodes nodes = unknown_nodes(decisive);
  const Origin origin = origin_of(decisive, nodes);
  if (origin == Origin::Data && depends_on_placeholder(decisive)) throw VariesByStep(decisive);
  // Constants alone stay within the host's limit, so that opening a small file cannot take long.
  if (origin < least || !find_annotation<Staging>(graph) || is_constant(decisive))
    return {guard_read(decisive, compute_on_host(decisive, nodes)), carried};

  Inquiry inquiry{.questions = std::exchange(annotation<Foreseen>(graph).questions, {}),
                  .room = room,
                  .needed = [&graph] { return needed_values(graph, graph.nodes().size()); }};
  inquiry.questions.insert(inquiry.questions.begin(), question);
  const Staging staging = *find_annotation<Staging>(graph);  // answering may add annotations, which moves them
  const Answer answer = staging.answer(inquiry);
  if (decisive.node().results.size() == 1) state_of(graph).known[decisive.id().node] = {answer.value};
  if (!answer.carried) return {answer.value, carried};
  const AttributesPtr guard = make_attributes(GuardAttributes{answer.value, *answer.carried});
  return {answer.value, emit(OpKind::Guard, {carried, decisive}, guard)};
}

}  // namespace

Tensor known_value(const Value& value) {
  return settle({value, value}, stages_eagerly(value.graph()) ? Origin::SmallData : Origin::Data).value;
}

Knowledge knowledge_of(const Value& value) {
  const Origin origin = origin_of(value, unknown_nodes(value));
  if (origin == Origin::Constants) return Knowledge::Free;
  return origin == Origin::Sizes ? Knowledge::Signature : Knowledge::Computed;
}

Counted counted(const Padded& padded) {
  const auto [count, entries] = settle({padded.count, padded.entries}, Origin::Sizes, padded.entries.shape()[0]);
  return {entries, element(count, 0).as<int64_t>()};
}

Value without_padding(const Padded& padded) {
  const auto [entries, count] = counted(padded);
  return slice(entries, 0, {0, count});
}

void foresee(const Padded& padded) {
  if (knowledge_of(padded.count) == Knowledge::Free || depends_on_placeholder(padded.count)) return;
  annotation<Foreseen>(padded.count.graph()).questions.push_back({padded.count, padded.entries});
}

Tensor constant_value(const Value& value) {
  const UnknownNodes nodes = is_constant(value) ? unknown_nodes(value) : std::nullopt;
  return nodes ? compute(value, *nodes) : Tensor();
}

ConstantReader constant_reader(const Value& value) {
  constexpr double kStreamingCost =
      1.0 / 16;  // enough for the mask of 20,000 tokens, which would take gigabytes to run
  const UnknownNodes nodes = is_constant(value) ? unknown_nodes(value, kStreamingCost) : std::nullopt;
  if (!nodes) return nullptr;
  prepare(value, *nodes);
  return [value](int64_t begin, int64_t end) { return stream(value.graph(), value.id(), begin, end); };
}

}  // namespace cotan
