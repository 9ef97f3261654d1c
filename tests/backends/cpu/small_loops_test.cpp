// Loops over small values, which the CPU runs as flat programs, against Reference.
#include <cstdlib>
#include <cstring>
#include <random>

#include "backends/cpu/platform.h"
#include "cotan/linalg.h"
#include "cotan/loops.h"
#include "cotan/stopping.h"
#include "cotan/transforms.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using enum DType;

/// How many of the plan's loops are programs, and how many of its steps the driver repeats.
struct Census {
  int programs = 0, with_lanes = 0, driven = 0;

  explicit Census(const Plan& plan) {
    for (const Plan::Step& step : plan.steps) {
      const auto has = [&](const char* words) { return step.kernel.find(words) != std::string::npos; };
      programs += has("program of");
      with_lanes += has("trajectories");
      driven += !has("program of") && (has("scan[") || has("while_loop"));
    }
  }
};

/// Relative to the largest expected element, since gradients cancel.
void expect_agreement(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const std::vector<double> wanted = expected[i].to_vector<double>();
    double scale = 1;
    for (const double value : wanted) scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
    const DType dtype = expected[i].dtype();
    EXPECT_TRUE(holds(actual[i], wanted, scale * (dtype == F64 ? 1e-11 : dtype == F32 ? 2e-4 : 0))) << "output " << i;
  }
}

/// Checks the graph on each instruction set.
Census check(Graph graph, const Feeds& given = {}, int threads = 1) {
  const Feeds feeds = given.empty() ? seed_graph(graph) : given;
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  Plan plan;
  for (const cpu::Isa isa : cpu::supported_isas()) {
    const cpu::ScopedIsa forced(isa);
    const CompiledGraph compiled = Session(Device::Cpu).with_threads(threads).compile(graph);
    expect_agreement(compiled.run(feeds), expected);
    plan = compiled.plan();
  }
  return Census(plan);
}

Value at(const Value& x, int64_t place) { return slice(x, -1, {place, place + 1}); }

/// A random step on values of three numbers for each trajectory.
class RandomBody {
 public:
  RandomBody(std::mt19937_64& random, Values pool, const Value& counter, const Value& weights, const Value& table)
      : random_(random), pool_(std::move(pool)), counter_(counter), weights_(weights), table_(table) {
    for (int64_t left = 4 + below(10); left > 0; --left)
      pool_.push_back(broadcast_to(below(2) ? arithmetic(any(), any(), any()) : movement(any(), any()), any().shape()));
  }

  Value last(size_t back) const { return pool_[pool_.size() - 1 - back]; }
  Value any() { return pool_[below(std::ssize(pool_))]; }

 private:
  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }

  Value arithmetic(const Value& a, const Value& b, const Value& c) {
    switch (below(14)) {
      case 0: return a * b - c;
      case 1: return c - 0.3 * a * b;
      case 2: return a * at(table_, 1) - at(table_, 2) * b;
      case 3: return -a / (b * b + 1);
      case 4: return sin(a) * cos(b) + atan(c);
      case 5: return exp(-abs(a)) + log1p(b * b) - expm1(sigmoid(c));
      case 6: return pow(a * a + 0.5, tanh(b)) * rsqrt(c * c + 1);
      case 7: return where((a < b + 0.01) ^ (c >= 0.1), a, b * 0.5);
      case 8: return maximum(a, b * 0.9) - minimum(c, 0.25) * sign(a + 0.01);
      case 9: return gelu(a) + softplus(b) * erf(c);
      case 10: return a * cast(fmod(counter_, 3) - 1, a.dtype());
      case 11: return log(sqrt(a * a + 2)) + tan(tanh(b));
      case 12: return cond(fmod(counter_, 2) > 0, [&] { return a * b; }, [&] { return b - c; });
      default: return a + b;
    }
  }

  Value movement(const Value& a, const Value& b) {
    const Value largest = argmax(a + a.graph().iota({3}, 0, a.dtype()) * 0.01, -1, {.keep_dims = true});
    switch (below(12)) {
      case 0: return concat({at(a, 2), at(b, 0) * at(a, 1), at(b, 1)}, -1);
      case 1: return reverse(a, {-1}) + sum(b, {-1}, {.keep_dims = true}) * 0.3;
      case 2: return reshape_like(matmul(reshape(a, {-1, 3}), weights_), a) * 0.5;
      case 3: return softmax(a) - cumsum(b) * 0.3;
      case 4: return gather(table_, fmod(counter_, 7) - 7) * a;
      case 5: return gather(table_, largest * 2) + b;
      case 6: return gather_along(b, largest - 3, -1);
      case 7: return scatter_along(b, largest, at(a, 0), -1, below(2) ? ScatterMode::Add : ScatterMode::Replace);
      case 8: return prod(tanh(a), {-1}, {.keep_dims = true}) + reduce_min(b, {-1}, {.keep_dims = true});
      case 9: return squeeze(matmul(unsqueeze(a, {-1}) * unsqueeze(tanh(b), {-2}), unsqueeze(sin(b), {-1})), {-1});
      case 10: {
        const auto inner = [&](const Value& x, const Value&) { return std::pair(sin(x) * 0.5 + b, Value()); };
        return scan(inner, a, Value(), {.length = 2}).first;
      }
      default: return a + random_uniform(fold_in(a.graph().full({2}, 5, U32), counter_), a.shape(), a.dtype());
    }
  }

  std::mt19937_64& random_;
  Values pool_;
  Value counter_, weights_, table_;
};

Graph random_loop(uint64_t seed) {
  std::mt19937_64 random(seed);
  const DType dtype = random() % 3 ? F64 : F32;
  const Shape shapes[] = {{3}, {3}, {2, 3}, {15, 3}, {16, 3}, {31, 3}};
  const Shape shape = shapes[random() % std::size(shapes)];
  Ints stacked = shape.to_vector();
  const int64_t steps = shape.rank() == 1 && seed % 2 == 0 ? 19 : 5;  // a whole stretch and a part, or none
  stacked.insert(stacked.begin(), steps);
  Graph g;
  const Value first = g.input("first", shape, dtype), own = g.input("own", shape, dtype);
  const Value weights = g.input("weights", {3, 3}, dtype), table = g.input("table", {7}, dtype);
  const auto step = [&](const Values& carry, const Values& x) {
    RandomBody body(random, {carry[0], carry[1], own, x[0], broadcast_to(x[1], shape)}, carry[2], weights, table);
    const Value second = random() % 3 ? tanh(body.last(1)) : carry[0];
    return std::pair(Values{sin(body.last(0)), second, carry[2] + 1}, Values{body.any(), sum(body.last(2))});
  };
  const auto [last, ys] = scan(step, {first, own * 0.5, g.full({}, 0, random() % 2 ? I32 : I64)},
                               {g.input("xs", Shape(stacked), dtype), g.input("shared", {steps, 3}, dtype)},
                               {.reverse = random() % 3 == 0});
  g.set_outputs({sum(last[0] * last[1]) + sum(sin(ys[0])) + sum(ys[1]) * 0.1, last[0], last[2], ys[0], ys[1]});
  switch (random() % 4) {
    case 0: return g;
    case 1: return jvp(g, {"first", "table"});
    default: return grad_with_loss(g, {"first", "own", "weights", "table", "xs", "shared"});
  }
}

TEST(SmallLoops, RandomBodiesAgreeWithReference) {
  const char* wanted = std::getenv("COTAN_RANDOM_GRAPHS");
  const int64_t count = wanted ? std::strtol(wanted, nullptr, 10) : 60;
  int whole = 0, with_lanes = 0;
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Census census = check(random_loop(seed));
    whole += census.driven == 0;
    with_lanes += census.with_lanes > 0;
  }
  EXPECT_GT(whole, count * 3 / 4);
  EXPECT_GT(with_lanes, count / 4);
}

/// Gives `f` of each pair of numbers, in a loop, either one pair at a time or as trajectories.
void check_on_pairs(const Tensor& numbers, const std::function<Values(const Value&, const Value&)>& f) {
  const int64_t count = numbers.element_count();
  for (const Shape& shape : {Shape{count * count}, Shape{count, count}}) {
    Graph g;
    const Value x = g.input("x", {count}, numbers.dtype());
    const auto pairs = [&](const Ints& sizes) {
      return reshape(broadcast_to(reshape(x, sizes), {count, count}), shape.to_vector());
    };
    const auto step = [&](const Values& none, const Values& xs) { return std::pair(none, f(xs[0], xs[1])); };
    g.set_outputs(scan(step, Values(), {pairs({-1, 1}), pairs({1, -1})}).second);
    const Feeds feeds{{"x", numbers}};
    const std::vector<Tensor> expected = run(Device::Reference, g, feeds);
    for (const cpu::Isa isa : cpu::supported_isas()) {
      const cpu::ScopedIsa forced(isa);
      const CompiledGraph compiled = Session(Device::Cpu).compile(g);
      EXPECT_EQ(Census(compiled.plan()).programs, 1);
      const Results results = compiled.run(feeds);
      for (size_t i = 0; i < results.size(); ++i) {
        SCOPED_TRACE(to_string(numbers.type()) + ", output " + std::to_string(i));
        EXPECT_TRUE(is_float(results[i].dtype()) ? holds(results[i], expected[i].to_vector<double>())
                                                 : close(results[i], expected[i]));
      }
    }
  }
}

Values ops_on_any_number(const Value& a, const Value& b) {
  Values all{a + b,       a - b,  a * b,   a / b,         fmod(a, b),
             -a,          abs(a), sign(a), maximum(a, b), minimum(a, b),
             equal(a, b), a < b,  a <= b,  cast(a, Bool), where(a < b, a, b)};
  for (const DType dtype : {F32, F64, I32, U32, I64}) all.insert(all.end(), {cast(b, dtype), cast(a < b, dtype)});
  all.push_back(argmax(stack({a, b, a}, -1)) + 2 * argmin(stack({a, b}, -1)));
  return all;
}

TEST(SmallLoops, ExactOpsAreExactAtTheEdges) {
  const Tensor floats(std::vector<double>{0, -0.0, 1, -1, 2.5, -3.5, 0.1, 3e9, -1e30, 1e-40, INFINITY, -INFINITY, NAN},
                      {13});
  for (const DType dtype : {F32, F64}) {
    check_on_pairs(floats.cast(dtype), [](const Value& a, const Value& b) {
      Values all = ops_on_any_number(a, b);
      all.insert(all.end(), {floor(a), ceil(a), round(a), sqrt(a), 1 / (a * b), 1 / -a, 1 / (a - b)});
      return all;
    });
  }
  const Tensor integers(std::vector<int64_t>{0, 1, -1, 2, -7, 31, 32, 64, INT32_MIN, INT32_MAX, INT64_MIN, INT64_MAX},
                        {12});
  for (const DType dtype : {I32, U32, I64}) {
    check_on_pairs(integers.cast(dtype), [](const Value& a, const Value& b) {
      Values all = ops_on_any_number(a, b);
      all.insert(all.end(), {a & b, a | b, a ^ b, ~a, a << b, a >> b, pow(a, b)});
      return all;
    });
  }
  check_on_pairs(integers.cast(Bool), [](const Value& a, const Value& b) {
    return Values{a & b, a ^ ~b, a < b, maximum(a, b), where(a, b, ~b), cast(a, F64)};
  });
}

/// A damped pendulum, with a loss over its whole path.
Graph pendulum(const Shape& trajectories, int64_t steps, int64_t checkpoint_every = 0) {
  Graph g;
  const Value damping = g.input("damping", {}, F64), angle = g.input("angle", trajectories, F64);
  const auto step = [&](const Values& state, const Value&) {
    const Value speed = state[1] - 0.01 * (sin(state[0]) + damping * damping * state[1]);
    return std::pair(Values{state[0] + 0.01 * speed, speed}, mean(speed * speed));
  };
  const ScanOptions options{.length = steps, .checkpoint_every = checkpoint_every};
  g.set_outputs({sum(scan(step, {angle, full_like(angle, 0)}, Value(), options).second)});
  return g;
}

TEST(SmallLoops, ServeEveryTransform) {
  const Names both{"damping", "angle"};
  EXPECT_EQ(check(hvp(pendulum({}, 20), both)).driven, 0);
  EXPECT_EQ(check(jacobian(pendulum({2}, 20), both)).driven, 0);
  EXPECT_EQ(check(grad_with_loss(vmap(pendulum({}, 20), both, 50), both)).with_lanes, 2);
  EXPECT_EQ(check(vmap(jvp(pendulum({}, 20), both), {"tangent.damping", "tangent.angle"}, 16)).programs, 1);
  EXPECT_GE(check(grad_with_loss(pendulum({}, 300, 100), both)).programs, 2);
}

TEST(SmallLoops, BlocksOnThreadsRepeatTheirBitsAndAllocateNothing) {
  Graph g = grad_with_loss(pendulum({301}, 40), {"damping", "angle"});
  EXPECT_EQ(check(g, {}, 3).with_lanes, 2);
  const Feeds feeds = seed_graph(g);
  const CompiledGraph compiled = Session(Device::Cpu).with_threads(3).compile(g);
  const Results first = compiled.run(feeds), again = compiled.run(feeds);
  const int64_t before = allocation_count();
  compiled.run(feeds, again);
  EXPECT_EQ(allocation_count(), before);
  for (size_t i = 0; i < first.size(); ++i)
    EXPECT_EQ(std::memcmp(first[i].raw(), again[i].raw(), first[i].byte_count()), 0);
}

TEST(SmallLoops, ALongLoopGoesOnAcrossRounds) {
  constexpr int64_t kSteps = 500'000;
  for (const int64_t trajectories : {1, 40}) {
    Graph g;
    const Value numbers = g.iota({trajectories}, 0, F64), rate = g.input("rate", {}, F64), zero = g.full({}, 0, F64);
    const auto step = [&](const Values& sums) { return Values{sums[0] + 1, sums[1] + rate, sums[2] + sum(sums[1])}; };
    g.set_outputs(while_loop([&](const Values& sums) { return sums[0] < kSteps; }, step, {zero, numbers, zero}));
    const CompiledGraph compiled = Session(Device::Cpu).with_threads(2).compile(g);
    EXPECT_EQ(Census(compiled.plan()).programs, 1);
    const Results results = compiled.run({{"rate", {2.0}}});
    std::vector<double> last;
    for (int64_t i = 0; i < trajectories; ++i) last.push_back(i + 2 * kSteps);
    EXPECT_TRUE(holds(results[1], last));
    EXPECT_TRUE(holds(results[2], {trajectories * kSteps * ((trajectories - 1) / 2.0 + kSteps - 1)}));
  }
}

TEST(SmallLoops, TheGradientOfAMaximumFindsItsWinnerHoweverThatIsRounded) {
  Graph g;
  const auto step = [](const Value& x, const Value& scale) {
    const Value product = x * scale;  // the forward scan reads it twice, and the backward one joins it to the sum
    return std::pair(sin(x + reduce_max(product + 0.3)), product);
  };
  const auto [last, products] = scan(step, g.input("x", {3}, F64), g.input("scales", {50, 3}, F64));
  g.set_outputs({sum(last) + sum(products)});
  EXPECT_EQ(check(grad_with_loss(g, {"x", "scales"})).driven, 0);
}

TEST(SmallLoops, StretchesEndAtAnyStep) {
  for (const int64_t steps : {15, 16, 17, 32, 47}) {
    for (const DType dtype : {F32, F64}) {
      Graph g;
      const Value rate = g.input("rate", {}, dtype), forces = g.input("forces", {steps, 2}, dtype);
      const auto step = [&](const Value& x, const Value& force) {
        const Value next = x + 0.1 * (reverse(x, {0}) * cos(force) - rate * rate * x);
        return std::pair(next, exp(next) * force);
      };
      const auto [last, ys] = scan(step, g.input("x", {2}, dtype), forces, {.reverse = steps % 2 == 0});
      g.set_outputs({sum(last) + sum(ys), last, ys});
      EXPECT_EQ(check(grad_with_loss(g, {"x", "rate", "forces"})).programs, 2);
    }
  }
}

TEST(SmallLoops, AStretchHoldsRegistersOfBothWidths) {
  Graph g;
  const Value gain = g.input("gain", {}), limit = g.input("limit", {}, F64), table = g.input("table", {37}, F64);
  const auto step = [&](const Values& c, const Values& x) {
    const Value wide = where((limit * limit >= 0) & (x[0] < c[0]), sin(c[0]), x[0] * limit) + gather(table, c[2]);
    return std::pair(Values{wide, tanh(c[1] * gain + x[1]), c[2] + 1, wide < x[0], x[0]},
                     Values{c[3], c[1] * x[1], c[4] * wide, x[0] * 2});
  };
  const auto [last, ys] = scan(step, {limit, gain, g.full({}, 0, I32), limit < 0, limit},
                               {g.input("wide", {37}, F64), g.input("narrow", {37})});
  g.set_outputs({last[0], last[1], last[2], last[3], last[4], ys[0], ys[1], ys[2], ys[3]});
  EXPECT_EQ(check(g).programs, 1);
}

TEST(SmallLoops, AChainHandsItsResultToEveryOperand) {
  for (const DType dtype : {F32, F64}) {
    Graph g;
    const Value rate = g.input("rate", {}, dtype);
    const auto step = [&](const Value& x, const Value& force) {
      const Value growth = exp(cos(force * x - rate)), root = sqrt(2 / (growth * growth + 1)) / (rate * rate + 1);
      return std::pair(sin(tanh(log(root + 1) + x * 0.5) * x + force), root);
    };
    const auto [last, ys] = scan(step, g.input("x", {}, dtype), g.input("forces", {20}, dtype));
    g.set_outputs({sum(last) + sum(ys), last, ys});
    EXPECT_EQ(check(grad_with_loss(g, {"x", "rate"})).programs, 2);
  }
}

TEST(SmallLoops, CarriesMayTradePlaces) {
  Graph g;
  const Value x = g.input("x", {4}, F64);
  const auto step = [&](const Values& c, const Value& next) {
    return std::pair(Values{c[1], c[0], concat({slice(c[2], 0, {1, 4}), next}), c[0] + c[1], c[0] + c[1], x},
                     c[3] * c[5]);
  };
  auto [last, ys] = scan(step, {x, x * 2, x * 3, x * 4, x * 5, x * 6}, g.input("xs", {23, 1}, F64));
  last.push_back(ys);
  g.set_outputs(last);
  EXPECT_EQ(check(g).programs, 1);
}

TEST(SmallLoops, TrajectoriesThatMeetAreNotKeptApart) {
  const std::function<Value(const Value&)> couplings[] = {
      [](const Value& x) { return x - mean(x); },
      [](const Value& x) { return x * sin(sum(x)); },
      [](const Value& x) { return x - reduce_max(x); },
      [](const Value& x) { return reverse(x, {0}); },
      [](const Value& x) { return cumsum(x); },
      [](const Value& x) { return pad(slice(x, 0, {1, 20}), {0}, {1}); },
      [](const Value& x) { return gather(x, argmax(x)) + x; },
      [](const Value& x) { return sum(sin(unsqueeze(x, {0}) - unsqueeze(x, {1})), {1}); },
      [](const Value& x) { return flatten(transpose(reshape(x, {4, 5}))); },
  };
  for (const auto& couple : couplings) {
    Graph g;
    const auto step = [&](const Value& x, const Value&) { return std::pair(sin(x + 0.1 * couple(x)), Value()); };
    g.set_outputs({scan(step, g.input("x", {20}, F64), Value(), {.length = 6}).first});
    EXPECT_EQ(check(g).with_lanes, 0);
  }
}

TEST(SmallLoops, SolveSmallSystems) {
  for (const Shape& shape : {Shape{3, 3}, Shape{18, 3, 3}}) {
    Graph g;
    const auto step = [](const Value& x, const Value& a) {
      const Value root =
          cholesky(matmul(a, transpose(a)) + cast(equal(x.graph().iota({3, 1}), x.graph().iota({3})), F64));
      const SignedLogarithm logarithm = slogdet(x + a);
      return std::pair(tanh(solve(a, x) + solve_triangular(root, x, {.trans = true, .lower = true})),
                       det(x) + logarithm.sign * logarithm.logabsdet);
    };
    Ints stacked = shape.to_vector();
    stacked.insert(stacked.begin(), 3);
    const auto [last, ys] = scan(step, g.input("x", shape, F64), g.input("a", Shape(stacked), F64));
    g.set_outputs({sum(last) + sum(ys), last, ys});
    EXPECT_EQ(check(g).driven, 0);
    check(grad_with_loss(g, {"x", "a"}));
  }
}

TEST(SmallLoops, SingularAndExtremeMatricesGiveWhatTheyDoElsewhere) {
  Graph g;
  const auto step = [](const Values& none, const Values& a) {
    return std::pair(none, Values{inv(a[0]), cholesky(a[0]), det(a[0]) * 1e-100, slogdet(a[0]).logabsdet});
  };
  g.set_outputs(scan(step, Values(), {g.input("a", {4, 3, 3}, F64)}).second);
  const std::vector<double> matrices{1,     2, 3, 2, 4,     6, 3, 6, 9,        // singular
                                     0,     1, 0, 1, 0,     0, 0, 0, 2,        // indefinite
                                     1,     0, 0, 0, NAN,   0, 0, 0, 1,        // not finite
                                     1e200, 0, 0, 0, 1e200, 0, 0, 0, 1e-300};  // the product overflows on its way
  EXPECT_EQ(check(g, {{"a", matrices}}).programs, 1);
}

TEST(SmallLoops, ABadIndexNamesItsOpAndUpdatesNothing) {
  for (const int64_t trajectories : {1, 21}) {
    Graph g;
    const Value count = g.param("count", Tensor::zeros({})), table = g.input("table", {100'000});
    g.update(count, count + 1);
    const auto step = [&](const Value& place, const Value&) {
      const NameScope scope(g, "lookup");
      return std::pair(place + 1, gather(table, place - 100'001));
    };
    g.set_outputs({scan(step, g.input("first", {trajectories}, I32), Value(), {.length = 9}).second});
    const CompiledGraph compiled = Session(Device::Cpu).compile(g);
    EXPECT_EQ(Census(compiled.plan()).programs, 1);
    std::vector<int32_t> first(trajectories, 1);
    const auto run_it = [&] { compiled.run({{"table", Tensor::zeros({100'000})}, {"first", first}}); };
    run_it();  // a lane beyond the trajectories would fault if it held a zero
    first.back() = 199'999;
    EXPECT_TRUE(
        fails_with("gather (node \"lookup\"): index 100000 is out of range for an axis of size 100000", run_it));
    EXPECT_TRUE(holds(compiled.param("count"), {1}));
  }
}

TEST(SmallLoops, AnEndlessOneHeedsAStop) {
  Graph g;
  const Value count = g.param("count", Tensor::zeros({}));
  g.update(count, count + 1);
  g.set_outputs(
      {while_loop([](const Value& x) { return x * x > 0; }, [](const Value& x) { return -x; }, g.input("x", {}))});
  const CompiledGraph compiled = Session(Device::Cpu).compile(g);
  EXPECT_EQ(Census(compiled.plan()).programs, 1);
  int asked = 0;
  const StopScope scope([&] { return ++asked > 1; });
  EXPECT_TRUE(fails_with("stopped", [&] { compiled.run({{"x", {1.F}}}); }, ErrorKind::Stopped));
  EXPECT_TRUE(holds(compiled.param("count"), {0}));
}

TEST(SmallLoops, LargeValuesStayWithTheDriver) {
  Graph g;
  const auto step = [&](const Value& h, const Value&) { return std::pair(tanh(matmul(h, g.input("w", {64, 64}))), h); };
  g.set_outputs({scan(step, g.input("h", {8, 64}), Value(), {.length = 5}).second});
  EXPECT_EQ(Census(Session(Device::Cpu).compile(g).plan()).programs, 0);
}

}  // namespace
}  // namespace cotan
