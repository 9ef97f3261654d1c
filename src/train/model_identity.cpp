// Hashes a model's graph, and takes its responses to made-up batches.
#include "train/model_identity.h"

#include <cmath>

#include "cotan/ops.h"
#include "ir/graph_state.h"
#include "ir/node.h"
#include "ops/bodies.h"
#include "ops/quantized.h"
#include "runtime/job.h"

namespace cotan {

/// The build writes this, from all the files in src/.
extern const char* const kSourceHash;

namespace {

/// A made-up input is offset + scale * (numbers between 0 and 1).
struct Range {
  double scale, offset;
};
constexpr Range kRanges[] = {
    {1, 0},          // where nearly every function is defined
    {128, -64},      // past the knees of activations and the bounds of clips
    {1.0 / 256, 0},  // where an epsilon counts
};

std::string hash_of(const Graph& graph) {
  std::vector<std::string> hashes;
  const auto of = [&](ValueId id) { return fmt::format(" {}.{}", hashes[id.node], id.result); };
  for (const Node& node : graph.nodes()) {
    std::string text = fmt::format("{} {}", node.kind, node.results[0]);
    if (node.kind == OpKind::Input || node.kind == OpKind::Parameter) text += node.name;
    // A custom gradient's rule has no part in what the model computes.
    if (node.attributes && node.kind != OpKind::CustomGradient) text += node.attributes->text;
    for (const ValueId operand : node.operands) text += of(operand);
    hashes.push_back(fingerprint(text));
  }
  std::string ends;
  for (const Graph::Output& output : graph.outputs()) ends += of(output.id);
  std::set<std::string> updates;
  for (const auto& [param, value] : graph.updates()) updates.insert(of(param) + of(value));
  for (const std::string& update : updates) ends += update;
  return fingerprint(ends);
}

/// It looks at what the builder made, since folding constants rounds as the machine's maths library does.
std::string hash_of(const ModelProbe& probe) {
  std::string hash;
  const Func model = wrapped(probe.model, nullptr, [&](Graph& graph) { hash = hash_of(graph); });
  const Feeds batch = probe.batch.example();
  BatchSignature signature(batch);
  build_forward(model, batch, signature, probe.options, true, Form::AsBuilt, probe.batch.replay());
  return hash;
}

Feeds made_up_batch(const BatchSignature& shapes, const Range& range) {
  Feeds batch = shapes.example();
  for (size_t i = 0; i < batch.size(); ++i) {
    Tensor& tensor = batch[i].value.tensor;
    if (shapes.entries[i].value || !is_float(tensor.dtype())) continue;
    const Tensor ramp = Tensor::empty(tensor.shape());
    int64_t position = 0;
    for (float& element : ramp.mutable_data<float>())
      element = static_cast<float>(range.offset + range.scale * (static_cast<float>(position++ * 37 % 101 + 1) / 103));
    tensor = ramp.cast(tensor.dtype());
  }
  return batch;
}

Value project(const Value& output) {
  const Value y = cast(flatten(output), DType::F32);
  const Value angle = cast(fmod(y.graph().iota(y.shape()), 1009), DType::F32);
  return stack({sqrt(sum(y * y)), sum(y * sin(angle)), sum(y * cos(angle))});
}

/// Made-up numbers need never meet a loop's condition.
bool may_run_on(const Node& node) {
  constexpr int64_t kMostSteps = 1 << 16;
  return node.kind == OpKind::While && attributes<LoopAttributes>(node).length.value_or(INT64_MAX) > kMostSteps;
}

/// One for each range, which is empty where the model gives none.
std::vector<Response> respond(const Func& model, const ModelProbe& probe, std::span<const Range> ranges) {
  std::vector<Response> responses(ranges.size());
  try {
    const Feeds example = probe.batch.example();
    BatchSignature signature(example);
    Graph graph = build_forward(model, example, signature, probe.options, false, Form::Raised, probe.batch.replay());
    if (any_node_within(graph, may_run_on)) return responses;
    graph.set_outputs({project(graph.value(graph.outputs().at(0).id))});
    forbid_rounding(graph);
    const bool is_wide = probe.options.policy == PrecisionPolicy::F64;
    const Session session = is_wide ? probe.session : probe.session.with_policy(PrecisionPolicy::AlwaysF32);
    const CompiledGraph compiled = session.compile(graph);
    for (size_t i = 0; i < ranges.size(); ++i) {
      Feeds batch = made_up_batch(probe.batch, ranges[i]);
      std::erase_if(batch, [&](const Feed& feed) { return !find_input(graph, feed.name); });
      const Response response = compiled.run(batch)[0].to_vector<double>();
      if (std::isfinite(response[0])) responses[i] = response;
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::InvalidArgument) throw;  // such as an index that made-up numbers put out of range
  }
  return responses;
}

bool agree(const Response& saved, const Response& current) {
  constexpr double kTolerance = 0.02;  // of the norm: another device may round a model in f16 otherwise
  if (saved.size() != current.size()) return true;
  return std::ranges::equal(saved, current, [&](double a, double b) {
    return std::abs(a - b) <= kTolerance * std::max(saved[0], current[0]);
  });
}

bool responds_alike(const GraphIdentity& saved, const ModelProbe& probe) {
  const size_t count = std::min(std::size(kRanges), saved.responses.size());
  const Func model = wrapped(probe.model, [&](Mode& mode) { mode.has_first_release_head = saved.hash.empty(); });
  return std::ranges::equal(std::span(saved.responses).first(count), respond(model, probe, {kRanges, count}), agree);
}

}  // namespace

GraphIdentity identify_graph(const ModelProbe& probe) {
  return {hash_of(probe), kSourceHash, respond(probe.model, probe, kRanges)};
}

void require_same_graph(const GraphIdentity& saved, const ModelProbe& probe) {
  if (!saved.hash.empty() && saved.hash == hash_of(probe)) return;
  require(saved.library != kSourceHash && responds_alike(saved, probe),
          "the model differs: it has the same weights, but computes something else with them, as with another "
          "activation, epsilon, stride, pooling or dropout");
}

}  // namespace cotan
