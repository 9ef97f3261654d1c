// Runs the conformance table: devices against Reference, and Reference's derivative and batching rules against itself.
#include "conformance/table.h"

#include <cmath>
#include <set>

#include "conformance/rows.h"
#include "ops/loops.h"
#include "support/testing.h"
#include "transforms/passes.h"

namespace cotan::conformance {
namespace {

using namespace cotan::testing;

class Conformance : public ::testing::TestWithParam<size_t> {
 protected:
  const Case& row = table()[GetParam()];
  const Names wrt = row.differentiable();

  /// The row with its gradients, if it has any.
  Graph with_gradients(DType floats) const {
    return wrt.empty() ? row.graph(floats) : grad_with_loss(row.graph(floats), wrt);
  }

  /// The row's data, and seeded data for the inputs that transforms added.
  Feeds feeds_for(Graph graph, DType floats) const {
    Feeds feeds = row.feeds(floats);
    // Core ML refuses a power that outgrows 32 bits.
    if (row.name == "integer_arithmetic" && is_available(Device::Ane))
      feeds[1].value = Tensor::full({21}, 5, DType::I64);
    for (const Feed& feed : seed_graph(graph)) {
      if (!std::isdigit(feed.name[0])) feeds.push_back(feed);
    }
    return feeds;
  }

  /// Whether to leave out the row's other types and forms. To WebGPU these rows are long chains of ops that have rows
  /// of their own, and Mesa takes seconds to compile each.
  bool skips_variants(Device device) const {
    static const Cases kChains = chained({fourier_rows(), numerics_rows()});
    return device == Device::Gpu && std::ranges::count(kChains, row.name, &Case::name) > 0 && !is_affordable(device);
  }

  /// Whether the device lacks linear algebra that the row needs. It must then say so.
  bool is_refused(Device device, const Graph& graph) const {
    if (device == Device::Cpu || device == Device::Cuda || !row.has_linear_algebra()) return false;
    EXPECT_FALSE(supports_graph(device, graph));
    EXPECT_TRUE(fails_with("has no linear algebra", [&] { Session(device).compile(graph); }, ErrorKind::Unsupported));
    return true;
  }
};

Tensor moved(const Tensor& x, const Tensor& direction, double distance) {
  Tensor result = x.clone();
  auto step = direction.data<double>().begin();
  for (double& element : result.mutable_data<double>()) element += distance * *step++;
  return result;
}

double dot(const Tensor& a, const Tensor& b) {
  double total = 0;
  auto other = b.data<double>().begin();
  for (const double element : a.data<double>()) total += element * *other++;
  return total;
}

const Tensor& fed(const Feeds& feeds, const std::string& name) {
  return std::find_if(feeds.begin(), feeds.end(), [&](const Feed& feed) { return feed.name == name; })->value.tensor;
}

/// Each output's central difference along a direction for one input.
std::vector<Tensor> differences(const CompiledGraph& compiled, const Feeds& feeds, const std::string& name,
                                const Tensor& direction) {
  constexpr double kStep = 1e-6;
  const auto at = [&](double distance) {
    Feeds shifted = feeds;
    for (Feed& feed : shifted) {
      if (feed.name == name) feed.value = moved(feed.value.tensor, direction, distance);
    }
    return compiled.run(shifted);
  };
  std::vector<Tensor> above = at(kStep);
  const std::vector<Tensor> below = at(-kStep);
  for (size_t i = 0; i < above.size(); ++i) {
    above[i] = moved(Tensor::zeros(above[i].shape(), DType::F64), moved(above[i], below[i], -1), 0.5 / kStep);
  }
  return above;
}

TEST_P(Conformance, EveryDeviceMatchesReference) {
  const Graph graph = with_gradients(DType::F32);
  verify(graph);
  const Feeds feeds = feeds_for(graph, DType::F32);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  for_each_target([&](Device device) {
    if (is_refused(device, graph)) return;
    ASSERT_TRUE(supports_graph(device, graph));
    EXPECT_TRUE(close(run(device, graph, feeds), expected));
  });
}

TEST_P(Conformance, DecomposedAndWithFrozenWeightsItStillMatches) {
  const Graph graph = with_gradients(DType::F32);
  const Feeds feeds = feeds_for(graph, DType::F32);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  const Graph decomposed = decompose_backward_ops_except(graph);
  verify(decomposed);
  for (const Node& node : decomposed.nodes()) EXPECT_FALSE(op_of(node).is_backward && op_of(node).is_composite());

  Graph frozen;  // all operands but the first are parameters, which a device may pack or fold
  Values operands;
  for (const auto& [name, value] : std::span(feeds).first(row.operands.size())) {
    operands.push_back(operands.empty() ? frozen.input(name, value.tensor.shape(), value.tensor.dtype())
                                        : frozen.param(name, value.tensor));
  }
  frozen.set_outputs({row.build(operands)});
  for_each_target([&](Device device) {
    if (is_refused(device, frozen) || skips_variants(device)) return;
    EXPECT_TRUE(close(run(device, decomposed, feeds), expected));
    EXPECT_TRUE(close(run(device, frozen, {feeds[0]})[0], expected[0]));
  });
}

TEST_P(Conformance, OtherFloatTypesAreRightToAFewRoundings) {
  for (const auto& type : {std::pair{DType::F64, 1e-12}, {DType::F16, 0x1p-8}, {DType::BF16, 0x1p-5}}) {
    SCOPED_TRACE(to_string(type.first));
    const Graph graph = with_gradients(type.first);
    verify(graph);
    const Feeds feeds = feeds_for(graph, type.first);
    const std::vector<Tensor> exact = run(Session(Device::Reference).with_policy(PrecisionPolicy::F64), graph, feeds);
    for_each_device([&](Device device) {
      if (!supports_graph(device, graph) || skips_variants(device)) return;
      // Mesa takes a second to compile each product.
      if (device == Device::Gpu && count_flops(graph) > 0 && row.name != "matmul" && !is_affordable(device)) return;
      const std::vector<Tensor> results = run(device, graph, feeds);
      for (size_t i = 0; i < results.size(); ++i) {
        EXPECT_EQ(results[i].type(), graph.type(graph.outputs()[i].id));
        const Tensor wanted = exact[i].cast(DType::F64),
                     error = moved(results[i].to(Device::Cpu).cast(DType::F64), wanted, -1);
        EXPECT_LE(std::sqrt(dot(error, error)), type.second * (1 + std::sqrt(dot(wanted, wanted)))) << "output " << i;
      }
    });
  }
}

TEST_P(Conformance, DerivativesMatchFiniteDifferences) {
  const Graph gradient = with_gradients(DType::F64);
  const Feeds feeds = feeds_for(gradient, DType::F64);
  const CompiledGraph compiled = Session(Device::Reference).compile(gradient);
  const std::vector<Tensor> at_point = compiled.run(feeds);
  if (row.is_flat) {
    const Tensor slope = run(Device::Reference, grad_with_loss(row.graph(DType::F64), {"0"}), feeds)[1];
    EXPECT_TRUE(holds(slope, std::vector<double>(slope.element_count())));
  }

  for (size_t i = 0; i < wrt.size(); ++i) {
    const std::string& name = wrt[i].text;
    SCOPED_TRACE("operand " + name);
    const Tensor direction = Tensor::normal(fed(feeds, name).shape(), 99, 1, DType::F64);
    const std::vector<Tensor> slopes = differences(compiled, feeds, name, direction);
    const auto expect_near = [](double got, double wanted) { EXPECT_NEAR(got, wanted, 1e-5 * (1 + std::abs(wanted))); };
    expect_near(dot(at_point[1 + i], direction), dot(slopes[0], fed(feeds, "d_output")));

    // Forward mode over the gradient graph checks the first derivative, and the second.
    Feeds with_tangent = feeds;
    with_tangent.push_back({"tangent." + name, direction});
    const std::vector<Tensor> pushed = run(Device::Reference, jvp(gradient, {name}), with_tangent);
    for (size_t output = 0; output < slopes.size(); ++output) {
      EXPECT_TRUE(holds(pushed[slopes.size() + output], slopes[output].to_vector<double>(), 1e-5))
          << "output " << output;
    }

    // So does reverse mode over it, here for the first operand's gradient.
    const Tensor weights = Tensor::normal(at_point[1].shape(), 98, 1, DType::F64);
    Feeds with_cotangent = feeds;
    with_cotangent.push_back({"d_output2", weights});
    const Graph twice = grad_with_loss(gradient, {name}, {.output = "grad." + wrt[0].text});
    expect_near(dot(run(Device::Reference, twice, with_cotangent).back(), direction), dot(slopes[1], weights));
  }
}

TEST_P(Conformance, BatchingMatchesALoop) {
  constexpr int64_t kSize = 2;
  const Graph graph = with_gradients(DType::F64);
  const CompiledGraph single = Session(Device::Reference).compile(graph);
  const size_t count = row.operands.size();
  for (const auto& [first, end] : std::set<std::pair<size_t, size_t>>{{0, 1}, {count - 1, count}, {0, count}}) {
    SCOPED_TRACE(fmt::format("mapping operands {} to {}", first, end));
    Feeds entries[kSize] = {feeds_for(graph, DType::F64), feeds_for(graph, DType::F64)};
    Feeds stacked = entries[0];
    Names mapped;
    for (size_t i = first; i < end; ++i) {
      entries[1][i] = row.feeds(DType::F64, 1)[i];
      mapped.emplace_back(stacked[i].name);
      Graph joiner;
      joiner.set_outputs(
          {stack({joiner.constant(entries[0][i].value.tensor), joiner.constant(entries[1][i].value.tensor)})});
      stacked[i].value = run(Device::Reference, joiner)[0];
    }
    const Graph batched = vmap(graph, mapped, kSize);
    verify(batched);
    const std::vector<Tensor> together = run(Device::Reference, batched, stacked);
    for (int64_t entry = 0; entry < kSize; ++entry) {
      const std::vector<Tensor> alone = single.run(entries[entry]);
      for (size_t i = 0; i < alone.size(); ++i) {
        EXPECT_TRUE(holds(together[i].rows(entry, entry + 1), alone[i].to_vector<double>(), 1e-9)) << "output " << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Table, Conformance, ::testing::Range(size_t{0}, table().size()),
                         [](const auto& info) { return table()[info.param].name; });

TEST(OpTable, NoRuleIsMissing) {
  for (size_t index = 0; index < op_table().size(); ++index) {
    const Op& op = op_table()[index];
    ASSERT_EQ(static_cast<size_t>(op.kind), index) << "this kind has no row";
    EXPECT_TRUE(op.infer) << op.name;
    if (op.is_composite()) {
      EXPECT_FALSE(op.evaluate) << op.name;
      EXPECT_EQ(!op.jvp, !op.transpose) << op.name;
    } else if (op.op_class != OpClass::Source && op.kind != OpKind::BackendOp && !has_bodies(Node{op.kind})) {
      EXPECT_TRUE(((op.evaluate && op.jvp) || (op.evaluate_all && op.jvp_all)) && op.batch) << op.name;
    }
  }
}

TEST(OpTable, EveryOpIsInTheConformanceTable) {
  std::set<OpKind> seen{OpKind::Parameter, OpKind::Guard, OpKind::BackendOp};
  for (const Case& row : table()) {
    const Graph forward = row.graph();
    const Graph gradient = row.differentiable().empty() ? forward : grad_with_loss(forward, row.differentiable());
    for (const Graph& graph :
         {forward, gradient, decompose(gradient, [](const Graph&, const Node&) { return false; })}) {
      for (const Node& node : graph.nodes()) seen.insert(node.kind);
    }
  }
  for (const Op& op : op_table()) EXPECT_TRUE(seen.contains(op.kind)) << op.name;
}

}  // namespace
}  // namespace cotan::conformance
