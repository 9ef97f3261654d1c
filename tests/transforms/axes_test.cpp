// Telling batch, positions and channels apart, and finding whether a batch can be divided.
#include "transforms/axes.h"

#include "cotan/linalg.h"
#include "cotan/recurrent.h"
#include "support/testing.h"
#include "transforms/rows.h"

namespace cotan::testing {
namespace {

using Body = std::function<Value(const Value&)>;

Value weight(const Value& beside, const Shape& shape) {
  Graph& graph = beside.graph();
  return graph.param("w" + std::to_string(graph.params().size()), shape);
}
Value dense(const Value& x, int64_t width) { return matmul(x, weight(x, {x.shape()[-1], width})); }
Value pointwise(const Value& x, int64_t channels) {
  Ints sizes(x.rank(), 1);
  sizes[0] = channels, sizes[1] = x.shape()[1];
  return conv(x, weight(x, sizes));
}
Value step_of(const Value& x, int64_t time) { return squeeze(slice(x, 0, {time, time + 1}), {0}); }
Value recurrent(const Value& x) {
  Values states{tanh(dense(step_of(x, 0), 4))};
  for (int64_t time = 1; time < x.shape()[0]; ++time)
    states.push_back(tanh(dense(step_of(x, time), 4) + states.back()));
  return stack(states);
}

/// A letter for each axis of what `body` makes of an input.
std::string roles(const Shape& shape, const Body& body, const std::vector<InputSpec>& declared = {}) {
  Graph graph;
  std::string letters;
  for (const AxisRole role : roles_of(body(graph.input("x", shape)), declared))
    letters += "?BPC"[static_cast<int>(role)];
  return letters;
}

TEST(AxisRoles, FollowTheOpsAndNotTheSizes) {
  for (const int64_t n : {1, 4}) {
    SCOPED_TRACE(n);
    EXPECT_EQ(roles({n, 4, 4}, [](auto& x) { return dense(x, 4); }), "BPC");
    EXPECT_EQ(roles({n, 1, 4}, [](auto& x) { return dense(x, 1); }), "BPC");
    EXPECT_EQ(roles({n, 4, 4}, [](auto& x) { return pointwise(x, 4); }), "BCP");
    EXPECT_EQ(roles({n, 4, 4, 4}, [](auto& x) { return relu(pointwise(x, 4)); }), "BCPP");
    EXPECT_EQ(roles({n, 4, 4, 4}, [](auto& x) { return resize(pointwise(x, 4), {8, 8}); }), "BCPP");
    EXPECT_EQ(roles({n, 4, 4, 4}, [](auto& x) { return transpose(pointwise(x, 4), {0, 2, 3, 1}); }), "BPPC");
    EXPECT_EQ(roles({n, 4, 2, 2}, [](auto& x) { return transpose(flatten(pointwise(x, 4), 2)); }), "BPC");
    EXPECT_EQ(roles({n, 4, 4, 4}, [](auto& x) { return mean(pointwise(x, 4), {2, 3}, {true}); }), "BCPP");
    EXPECT_EQ(roles({n, 4, 4, 4}, [](auto& x) { return flatten(pointwise(x, 4), 1); }), "BC");
    EXPECT_EQ(roles({n, 4}, [](auto& x) { return reshape(dense(x, 16), {-1, 4, 4}); }), "BCC");
    EXPECT_EQ(roles({n, 4}, [](auto& x) { return matmul(weight(x, {4, 4}), transpose(x)); }), "CB");
    EXPECT_EQ(roles({n, 4, 4}, [](auto& x) { return x * x; }), "B??");
    EXPECT_EQ(roles({n, 4, 4}, [](auto& x) { return sum(unsqueeze(x, {1}) - weight(x, {4, 4, 1}), {2}); }), "BCP");
    EXPECT_EQ(roles({n, 4}, [](auto& x) { return gather(weight(x, {9, 4}), cast(x, DType::I64)); }), "BPC");
  }
}

TEST(AxisRoles, TheBatchIsTheAxisThatNothingMixesOrThatIsCalledSo) {
  EXPECT_EQ(roles({4, 4, 4}, recurrent), "PBC");
  EXPECT_EQ(roles({4, 1, 4}, recurrent), "PBC");
  EXPECT_EQ(roles({4, 4, 4}, [](auto& x) { return move_axis(recurrent(move_axis(x, 1, 0)), 0, 1); }), "BPC");
  EXPECT_EQ(roles({4, 4, 4}, [](auto& x) { return dense(x, 4); }, {{"x", {Dim("time"), Dim("Batch"), 4}}}), "PBC");
}

Value both_ways(const Value& x, bool batch_first, Value RecurrentOutputs::* output) {
  const Values weights{weight(x, {16, 4}), weight(x, {16, 4})};
  return lstm(x, weights, {.reverse_weights = weights, .batch_first = batch_first}).*output;
}

TEST(AxisRoles, PassThroughRecurrentLayers) {
  for (const int64_t n : {1, 4}) {
    EXPECT_EQ(roles({4, n, 4}, [](auto& x) { return both_ways(x, false, &RecurrentOutputs::y); }), "PBC");
    EXPECT_EQ(roles({n, 4, 4}, [](auto& x) { return both_ways(x, true, &RecurrentOutputs::y); }), "BPC");
    EXPECT_EQ(roles({4, n, 4}, [](auto& x) { return step_of(both_ways(x, false, &RecurrentOutputs::cell), 1); }), "BC");
  }
}

std::optional<Assembly> assembly(const Body& body) {
  const auto build = [&](int64_t rows) {
    Graph graph;
    graph.set_outputs({body(graph.input("x", {rows, 4, 4}))});
    return graph;
  };
  const auto found = find_assemblies({build(4), 4}, {build(2), 2});
  return found ? std::optional(found->front()) : std::nullopt;
}

TEST(Rows, StayApartInBatchesOfMatrices) {
  EXPECT_EQ(assembly([](auto& x) { return solve(x, x); }), Assembly{.row_stride = 16});
  EXPECT_EQ(assembly([](auto& x) { return svd(x).s; }), Assembly{.row_stride = 4});
  EXPECT_EQ(assembly([](auto& x) { return qr(flatten(x, 1)).q; }), std::nullopt);
}

TEST(Rows, StayApartThroughLayersAndViews) {
  const Assembly first{.row_stride = 16};
  EXPECT_EQ(assembly([](auto& x) { return softmax(dense(x, 4) + weight(x, {4, 4})); }), first);
  EXPECT_EQ(assembly([](auto& x) { return layer_norm(cumsum(pointwise(x, 4), 1), {}, {}); }), first);
  EXPECT_EQ(assembly([](auto& x) { return matmul(softmax(matmul(x, transpose(x))), x); }), first);
  EXPECT_EQ(assembly([](auto& x) { return x + tile(weight(x, {1, 4, 4}), {x.shape()[0], 1, 1}); }), first);
  EXPECT_EQ(assembly([](auto& x) { return dropout(x, 0.5, x.graph().input("key", {2}, DType::U32)); }), first);
  EXPECT_EQ(assembly([](auto& x) { return reshape(move_axis(x, 0, 1), {-1, 4}); }), Assembly{.row_stride = 4});
}

TEST(Rows, StayApartInARecurrentLayerButItsStepsDoNot) {
  EXPECT_EQ(assembly([](auto& x) { return both_ways(x, true, &RecurrentOutputs::y); }), Assembly{.row_stride = 32});
  EXPECT_EQ(assembly([](auto& x) { return both_ways(x, true, &RecurrentOutputs::hidden); }), Assembly{.row_stride = 4});
  EXPECT_EQ(assembly([](auto& x) { return both_ways(x, false, &RecurrentOutputs::y); }), std::nullopt);
}

TEST(Rows, StayApartInALookupThatAddsEachRowsOffset) {
  const auto pick = [](int64_t step) {
    return assembly([=](const Value& x) {
      const Value offsets = x.graph().iota({x.shape()[0]}) * step;
      return gather(reshape(x, {-1, 4}), argmax(sum(x, {2})) + offsets);
    });
  };
  EXPECT_EQ(pick(4), Assembly{.row_stride = 4});
  EXPECT_EQ(pick(3), std::nullopt);
}

TEST(Rows, AreNotDividedWhereOneCanTellOfTheOthers) {
  const std::vector<Body> bodies{
      recurrent,
      [](auto& x) { return x - mean(x, {0}); },
      [](auto& x) { return softmax(x, 0); },
      [](auto& x) { return reverse(x, {0}); },
      [](auto& x) { return cumsum(x, 0); },
      [](auto& x) { return x / reduce_max(x); },
      [](auto& x) { return matmul(flatten(x, 1), transpose(flatten(x, 1))); },
      [](auto& x) { return batch_norm_training(x, weight(x, {4}), weight(x, {4})).y; },
      [](auto& x) { return x / x.shape()[0]; },
      [](auto& x) { return x + x.graph().iota(x.shape(), 0, DType::F32); },
      [](auto& x) { return x + slice(weight(x, {9, 4, 4}), 0, {0, x.shape()[0]}); },
      [](auto& x) { return x + reshape_like(move_axis(x, 0, 1), x); },
      [](auto& x) { return sqrt(sum(x * x)); },
      [](auto& x) { return sum(x) + mean(x); },
      [](auto& x) { return sum(x) + sum(weight(x, {4})); },
      [](auto& x) { return sum(x * x) / sum(x); },
  };
  for (size_t i = 0; i < bodies.size(); ++i) EXPECT_EQ(assembly(bodies[i]), std::nullopt) << "body " << i;
}

TEST(Rows, TotalsSayWhetherTheyAreSumsOrMeans) {
  EXPECT_EQ(assembly([](auto& x) { return sum(x * x) * 0.5; }), Assembly{.share_power = 0});
  EXPECT_EQ(assembly([](auto& x) { return mean(x) + sum(weight(x, {4})) * 0.1; }), Assembly{.share_power = 1});
  EXPECT_EQ(assembly([](auto& x) { return sum(x) * x.shape()[0]; }), Assembly{.share_power = -1});
}

}  // namespace
}  // namespace cotan::testing
