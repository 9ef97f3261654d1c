// A norm that is spelled out in small ops is as accurate as the norm ops, over any axis, with its gradient.
#include "transforms/statistics.h"

#include <cmath>

#include "cotan/cotan.h"
#include "ops/building.h"
#include "support/testing.h"
#include "transforms/differentiate.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using In = const Value&;

constexpr ReduceOptions kKeep{.keep_dims = true};
const Shape kShape{2, 24, 3};

Value average(In x) { return mean(x, {1}, kKeep); }
Value total(In x) { return sum(x, {1}, kKeep); }

struct Spelling {
  const char* name;
  bool centres;
  Value (*build)(In x);
};

// clang-format off
const Spelling kSpellings[] = {
    {"root mean square", false, [](In x) { return x / sqrt(average(pow(x, 2)) + 1e-3); }},
    {"unit vector", false, [](In x) { return x / maximum(sqrt(total(x * x)), 1e-3); }},
    {"unit vector by powers", false, [](In x) { return x * pow(unsqueeze(sum(pow(abs(x), 3), {1}), {1}), -1.0 / 3); }},
    {"cosine", false, [](In x) { auto y = reverse(x, {0}); return total(x * y) / sqrt(total(x * x) * total(y * y)); }},
    {"unit vector by a dot product", false, [](In x) { auto rows = unsqueeze(transpose(x), {2}); return rows * rsqrt(matmul(rows, transpose(rows))); }},
    {"local response", false, [](In x) { return x * rsqrt(avgpool(pad(x * x, {0, 0, 1}, {0, 0, 1}), {.window = {3}, .stride = {1}})); }},
    {"a power in f32", false, [](In x) { return x * rsqrt(total(cast(pow(widen(x), 2), x.dtype()))); }},
    {"standardised", true, [](In x) { return (x - average(x)) / sqrt(average(pow(x - average(x), 2)) + 1e-3); }},
    {"Bessel's correction", true, [](In x) { auto d = x - total(x) / 24; return d / (sqrt(total(d * d) / 23) + 1e-3); }},
    {"mean of squares", true, [](In x) { auto m = average(x); return (x - m) * rsqrt(maximum(average(x * x) - m * m, 0) + 1e-3); }},
    {"sum of squares", true, [](In x) { return (x - average(x)) * rsqrt((total(x * x) - pow(total(x), 2) / 24) / 23); }},
    {"last axis", true, [](In x) { auto t = transpose(x), m = mean(t, {2}, kKeep); return (t - m) / sqrt(mean(t * t, {2}, kKeep) - m * m); }},
    {"gain and negated mean", true, [](In x) { auto m = average(x), gain = rsqrt(average(pow(-m + x, 2))); return x * gain + -m * gain; }},
    {"gain and offset", true, [](In x) { auto m = average(x), gain = rsqrt(average(pow(x - m, 2)) + 1e-3) * 2; return x * gain + (0.5 - m * gain); }},
};
// clang-format on

/// Data that the type holds exactly.
Tensor data(double centre, double spread, DType dtype) {
  const Tensor values = Tensor::normal(kShape, 1, spread);
  for (float& value : values.mutable_data<float>()) value += static_cast<float>(centre);
  return values.cast(dtype);
}

/// The result, and its gradient times the data's spread.
Graph with_gradient(const Spelling& spelling, DType dtype, double spread) {
  Graph g;
  const Value x = g.input("x", kShape, dtype), y = spelling.build(x);
  const Value weights = g.constant(Tensor::normal(y.shape(), 2).cast(DType::BF16).cast(dtype)) * spread;
  g.set_outputs({y * weights, y});
  Graph both = grad_with_loss(g, {"x"});
  both.set_outputs({both.value(both.outputs()[1].id), both.value(both.outputs()[2].id)});
  return both;
}

void expect_accurate(const Spelling& spelling, const Tensor& x, double spread, double tolerance,
                     PrecisionPolicy policy = PrecisionPolicy::AlwaysF32) {
  SCOPED_TRACE(spelling.name);
  Graph exact, forward;
  const Value wide = exact.param("x", x.cast(DType::F64)), y = spelling.build(wide);
  const Value weights = exact.constant(Tensor::normal(y.shape(), 2).cast(DType::BF16).cast(DType::F64)) * spread;
  exact.set_outputs({y, append_gradients(y, weights, {wide})[0]});
  std::vector<Tensor> wanted = run(Session(Device::Reference), exact);
  for (Tensor& each : wanted) each = each.cast(x.dtype());

  forward.set_outputs({spelling.build(forward.input("x", kShape, x.dtype()))});
  const Graph both = with_gradient(spelling, x.dtype(), spread);
  for_each_device([&](Device device) {
    const Session session = Session(device).with_policy(policy);
    EXPECT_TRUE(close(run(session, forward, {{"x", x}})[0], wanted[0], tolerance));
    EXPECT_TRUE(close(run(session, both, {{"x", x}}), wanted, tolerance));
  });
}

TEST(Statistics, DoNotOverflowF16) {
  for (const Spelling& spelling : kSpellings) expect_accurate(spelling, data(4000, 1024, DType::F16), 1024, 4e-3);
}

TEST(Statistics, LoseNoDigitsToALargeMean) {
  for (const Spelling& spelling : kSpellings)
    if (spelling.centres) expect_accurate(spelling, data(1e5, 1, DType::F32), 1, 2e-5);
}

TEST(Statistics, StayInF32UnderAMixedPolicy) {
  for (const Spelling& spelling : {kSpellings[1], kSpellings[4], kSpellings[9]})
    expect_accurate(spelling, data(1e5, 1024, DType::F32), 1024, 2e-5, PrecisionPolicy::AutoMixed);
}

TEST(Statistics, ASecondPassFindsNoCancellation) {
  for (const Spelling& spelling : kSpellings) {
    Graph g;
    g.set_outputs({spelling.build(g.input("x", kShape))});
    Graph raised = raise(simplify(g));
    EXPECT_FALSE(remove_cancellation(raised)) << spelling.name;
  }
}

TEST(Statistics, AnInfiniteMeanAndAStoppedOneKeepTheirMeaning) {
  Graph g;
  const Value x = g.param("x", Tensor(std::vector<float>{1, INFINITY, 1, 3}, {2, 2}));
  g.set_outputs({x - stop_gradient(average(x)), x - average(x)});
  const std::vector<Tensor> results = run(Session(Device::Cpu), grad_with_loss(g, {"x"}));
  EXPECT_TRUE(holds(results[1], {-HUGE_VAL, NAN, -1, 1}));
  EXPECT_TRUE(holds(results[2], {1, 1, 1, 1}));
}

TEST(Statistics, AResidualStreamReturnsToItsOwnType) {
  Graph g;
  Value x = g.input("x", kShape, DType::F16);
  x = x / sqrt(total(x * x));
  for (int layer = 0; layer < 8; ++layer) x = x + g.input("branch" + std::to_string(layer), kShape, DType::F16);
  g.set_outputs({x});
  const Graph raised = raise(simplify(g));
  EXPECT_EQ(raised.nodes().back().kind, OpKind::Add);
  EXPECT_EQ(raised.nodes().back().results[0].dtype, DType::F16);
}

}  // namespace
}  // namespace cotan
