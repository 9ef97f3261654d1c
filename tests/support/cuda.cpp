#include "support/cuda.h"

#include <cmath>
#include <future>

#include "backends/cuda/backend.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/rewrites.h"
#include "compiler/pipeline.h"
#include "cotan/transforms.h"
#include "ops/bodies.h"
#include "ops/linear_algebra.h"
#include "support/testing.h"
#include "transforms/loops/reshaping.h"
#include "transforms/passes.h"

namespace cotan::cuda {

using In = const Values&;

Case attention_case(const std::string& name, const Shape& q, const Shape& k, const AttentionOptions& options) {
  return {name, {{q}, {k}, {k}}, [=](In x) { return attention(x[0], x[1], x[2], AttentionLayout::BSHD, options); }};
}

Case conv_case(const std::string& name, const Shape& x, const Shape& w, const ConvOptions& options) {
  return {name, {{x}, {w}, {{w[0]}}}, [=](In v) { return conv(v[0], v[1], v[2], options); }};
}

Graph with_gradients(const Case& row, DType floats) {
  return row.differentiable().empty() ? row.graph(floats) : grad_with_loss(row.graph(floats), row.differentiable());
}

Feeds feeds_for(const Case& row, Graph graph, DType floats) {
  Feeds feeds = row.feeds(floats);
  for (const Feed& feed : testing::seed_graph(graph))
    if (!std::isdigit(feed.name[0])) feeds.push_back(feed);
  return feeds;
}

namespace {

/// The backend itself takes no loops.
Graph lower_whole(const Graph& graph, PrecisionPolicy policy) {
  const Graph result = lower(graph, cuda_backend(), policy);
  return has_bodies(result) ? simplify(without_bodies(result)) : result;
}

}  // namespace

LoweredGraph lowered(const Graph& graph, PrecisionPolicy policy, const CardFacts& card) {
  return lower_graph(prepare_for(card, lower_whole(graph, policy), {.policy = policy, .may_assume = false}), {card});
}

std::set<std::string> sources_of(const LoweredGraph& graph) {
  std::set<std::string> sources;
  for (const LoweredStep& step : graph.steps)
    for (const Operation& operation : step.operations)
      if (!operation.call) sources.insert(operation.source);
  return sources;
}

void compile_together(const std::set<std::string>& sources) {
  std::vector<std::string> programs(std::max(std::thread::hardware_concurrency(), 1U));
  size_t count = 0;
  for (const std::string& source : sources) {
    programs[count % programs.size()] +=
        fmt::format("#undef KERNEL_NAME\n#define KERNEL_NAME kernel{0}\nnamespace of{0} {{\n{1}}}\n", count, source);
    ++count;
  }
  std::vector<std::future<std::string>> results;
  for (const std::string& program : programs)
    results.push_back(std::async(std::launch::async, compile, program, "compute_90"));
  size_t kernels = 0;
  for (auto& result : results) {
    const std::string ptx = result.get();
    for (size_t at = ptx.find(".entry"); at != std::string::npos; at = ptx.find(".entry", at + 1)) ++kernels;
  }
  EXPECT_EQ(kernels, sources.size());
}

bool needs_libraries(const Graph& graph) {
  return any_node_within(graph,
                         [](const Node& node) { return is_linear_algebra(node.kind) || node.kind == OpKind::Fourier; });
}

std::vector<Tensor> run_as_on(const CardFacts& card, Libraries libraries, const Graph& graph, const Feeds& feeds) {
  std::vector<Tensor> inputs, params, outputs;
  for (const auto& param : graph.params()) params.push_back(param.value.to(Device::Cuda));
  for (const auto& input : graph.inputs())
    inputs.push_back(std::ranges::find(feeds, input.name, &Feed::name)->value.tensor);
  for (const auto& output : graph.outputs())
    outputs.push_back(Tensor::empty(graph.type(output.id).shape, graph.type(output.id).dtype));
  const Graph prepared = prepare_for(card, lower_whole(graph, PrecisionPolicy::AlwaysF32));
  make_executable(prepared, {Device::Cuda}, libraries, card)
      ->run({.inputs = inputs, .params = params, .outputs = outputs});
  return outputs;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> got = actual.to_vector<double>(), wanted = expected.to_vector<double>();
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i)
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]), size += wanted[i] * wanted[i];
  return std::sqrt(error / size);
}

void expect_like_cpu(const Case& row) {
  for (const auto& [floats, tolerance] : {std::pair{DType::F32, 1e-5}, {DType::F16, 0x1p-9}, {DType::BF16, 0x1p-6}}) {
    SCOPED_TRACE(to_string(floats));
    const Graph graph = with_gradients(row, floats);
    const Feeds feeds = feeds_for(row, graph, floats);
    const std::vector<Tensor> expected = testing::run(Device::Cpu, graph, feeds);
    const CompiledGraph compiled = Session(Device::Cuda).compile(graph);
    for (int round = 0; round < 2; ++round) {
      const std::vector<Tensor> results = compiled.run(feeds);
      for (size_t i = 0; i < results.size(); ++i)
        EXPECT_LT(relative_error(results[i], expected[i]), tolerance) << "output " << i;
    }
  }
}

}  // namespace cotan::cuda
