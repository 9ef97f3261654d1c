// Each spelling is raised to the op that it spells, or left alone, and its results and gradients stay the same.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <numbers>

#include "cotan/cotan.h"
#include "ops/attributes.h"
#include "transforms/differentiate.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};
constexpr double kLowest = -FLT_MAX;
constexpr int64_t kBatch = 2, kHeads = 4, kLength = 5, kDepth = 6;

/// Makes parameters with seeded values, all of which are differentiated.
struct Maker {
  Graph& graph;
  DType dtype;

  Value operator()(const Shape& shape) const { return of(Tensor::normal(shape, graph.params().size(), 1, dtype)); }
  Value of(const Tensor& value) const { return graph.param("p" + std::to_string(graph.params().size()), value); }
  Value zero() const { return graph.full({}, 0, dtype); }
  Value heads(int64_t count = kHeads) const {
    return transpose((*this)({kBatch, kLength, count, kDepth}), {0, 2, 1, 3});
  }
  Value causal(int64_t length = kLength, int64_t offset = 0) const {
    return graph.iota({length, length}, 1) <= graph.iota({length, length}, 0) + offset;
  }
  /// Padded on the left, so that with `causal` some queries see no key.
  Value padding() const {
    return of(Tensor(std::vector<int>{1, 1, 1, 1, 0, 0, 0, 1, 1, 1}, {kBatch, 1, 1, kLength}).cast(DType::Bool));
  }
};
using Make = const Maker&;

Value row_mean(const Value& x, const Ints& axes = {-1}) { return mean(x, axes, kKeep); }
Value standardised(const Value& x, const Ints& axes = {-1}) {
  return (x - row_mean(x, axes)) / sqrt(row_mean(pow(x - row_mean(x, axes), 2), axes) + 1e-3);
}
Value scores(Make make) { return matmul(make.heads(), transpose(make.heads())); }
Value scores_of_unwritten_keys(Make make) {
  return matmul(make.heads(), where(make.padding(), transpose(make.heads()), NAN));
}
Value attend(Make make, const Value& scores) { return matmul(softmax(scores), make.heads()); }
Value guarded(Make make, const Value& scores) {
  return matmul(where(is_nan(softmax(scores)), 0, softmax(scores)), make.heads());
}
Value repeated(const Value& x) {
  return reshape(broadcast_to(unsqueeze(x, {2}), {kBatch, 2, 2, kLength, kDepth}), {kBatch, 4, kLength, kDepth});
}
Value flat(const Value& x) { return reshape(x, {kBatch * kHeads, x.shape()[2], -1}); }
Value turned(const Value& x) { return concat({-slice(x, -1, {3, {}}), slice(x, -1, {0, 3})}, -1); }
Value twice(const Value& x) { return concat({x, x}, -1); }

struct Spelling {
  const char* name;
  /// What the raised graph has: for each of its composites, the kind, the number of operands and the attributes' start.
  std::string expected;
  Value (*build)(Make make);
};

// clang-format off
const Spelling kSpellings[] = {
    {"gelu as BERT's", "activation/1 gelu", [](Make m) { auto x = m({7}); return x * (erf(x / std::numbers::sqrt2) + 1) * 0.5; }},
    {"gelu of a product", "activation/1 gelu", [](Make m) { auto x = m({7}) * m({7}); return x * (0.5 + erf(x * std::sqrt(0.5)) / 2); }},
    {"gelu with another constant", "", [](Make m) { auto x = m({7}); return 0.5 * x * (erf(x * 0.7071) + 1); }},
    {"gelu of another value", "", [](Make m) { return 0.5 * m({7}) * (erf(m({7}) * std::sqrt(0.5)) + 1); }},
    {"gelu with a trained constant", "", [](Make m) { auto x = m({7}); return m.of(Tensor::full({}, 0.5, m.dtype)) * x * (erf(x * std::sqrt(0.5)) + 1); }},
    {"gelu whose gate is read too", "activation/1 gelu", [](Make m) { auto x = m({7}); auto gate = erf(x * std::sqrt(0.5)) + 1; return x * 0.5 * gate - gate; }},
    {"tanh gelu as GPT-2's", "activation/1 gelu_tanh", [](Make m) { auto x = m({7}); return 0.5 * x * (1 + tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * pow(x, 3)))); }},
    {"tanh gelu factored", "activation/1 gelu_tanh", [](Make m) { auto x = m({7}); return x * 0.5 * (1 + tanh(x * std::sqrt(2 / M_PI) * (1 + 0.044715 * x * x))); }},
    {"silu before a gate", "activation/1 silu", [](Make m) { auto x = m({7}); return sigmoid(x) * x * m({7}); }},
    {"quick gelu", "", [](Make m) { auto x = m({7}); return x * sigmoid(1.702 * x); }},
    {"mish", "activation/1 mish", [](Make m) { auto x = m({7}); return x * tanh(softplus(x)); }},
    {"hard swish", "activation/1 hard_swish", [](Make m) { auto x = m.of(Tensor(std::vector{-4, -3, 1, 3, 4}, {5}).cast(m.dtype)); return x * hard_sigmoid(x); }},
    {"hard swish by relu6", "activation/1 hard_swish", [](Make m) { auto x = m.of(Tensor(std::vector{-4, -3, 1, 3, 4}, {5}).cast(m.dtype)); return x * clip(x + 3, 0, 6) / 6; }},
    {"softmax", "softmax/1", [](Make m) { auto x = m({3, 7}); auto e = exp(x - reduce_max(x, {1}, kKeep)); return e / sum(e, {1}, kKeep); }},
    {"softmax of repeated numbers", "", [](Make m) { auto x = broadcast_to(m({3, 1}), {3, 7}), e = exp(x - reduce_max(x, {1}, kKeep)); return e / sum(e, {1}, kKeep); }},
    {"softmax down columns", "", [](Make m) { auto x = m({7, 7}); auto e = exp(x - reduce_max(x, {1}, kKeep)); return e / sum(e, {0}, kKeep); }},

    {"layer norm", "layer_norm/3 eps=0.001", [](Make m) { return m({7}) + standardised(m({2, 3, 7})) * m({7}); }},
    {"layer norm of two axes", "layer_norm/3", [](Make m) { return standardised(m({2, 3, 7}), {1, 2}) * m({3, 7}) + m({3, 7}); }},
    {"layer norm weighted first", "layer_norm/3", [](Make m) { auto x = m({3, 7}); auto c = x - row_mean(x); return m({7}) * c * rsqrt(row_mean(c * c) + 1e-3) + m({7}); }},
    {"layer norm read twice", "layer_norm/1", [](Make m) { auto y = standardised(m({3, 7})); return y * m({7}) - y; }},
    {"layer norm weighted by row", "layer_norm/1", [](Make m) { return standardised(m({7, 7})) * m({7, 1}); }},
    {"norm down columns", "", [](Make m) { return standardised(m({7, 7}), {0}); }},
    {"norm with eps outside", "", [](Make m) { auto x = m({3, 7}); return x / (sqrt(row_mean(x * x)) + 1e-3); }},
    {"norm with Bessel's correction", "", [](Make m) { auto x = m({3, 7}); return x / sqrt(sum(x * x, {1}, kKeep) / 6 + 1e-3); }},
    {"norm about another mean", "rms_norm/1", [](Make m) { auto c = m({3, 7}) - row_mean(m({3, 7})); return c / sqrt(row_mean(c * c) + 1e-3); }},
    {"rms norm as Llama's", "rms_norm/2", [](Make m) { auto x = m({3, 7}); return m({7}) * (x * (1 / sqrt(row_mean(pow(x, 2)) + 1e-3))); }},
    {"rms norm by a power", "rms_norm/1", [](Make m) { auto x = m({3, 7}); return x * pow(row_mean(x * x) + 1e-3, -0.5); }},
    {"group norm spelled out", "group_norm/3", [](Make m) { return reshape(standardised(reshape(m({2, 6, 2, 2}), {2, 3, -1})), {2, 6, 2, 2}) * m({6, 1, 1}) + m({6, 1, 1}); }},
    {"group norm by instance norm", "group_norm/3", [](Make m) { return reshape(group_norm(reshape(m({2, 6, 2, 2}), {2, 3, -1}), m({3}), m({3}), {.groups = 3}), {2, 6, 2, 2}) * m({6, 1, 1}) + m({6, 1, 1}); }},

    {"rotary", "rotary/3 halves", [](Make m) { auto x = m.heads(), angle = twice(m({kLength, 3})); return x * cos(angle) + turned(x) * sin(angle); }},
    {"rotary of a slice, with tables", "rotary/3 halves", [](Make m) { auto x = slice(m({kLength, 9}), 1, {2, 8}), angle = twice(m.graph.iota({kLength, 3}, 0, m.dtype)); return sin(angle) * turned(x) + cos(angle) * x; }},
    {"rotary with unpaired angles", "", [](Make m) { auto x = m.heads(), angle = m({kLength, 6}); return x * cos(angle) + turned(x) * sin(angle); }},
    {"rotary by halves", "rotary/3 halves", [](Make m) { auto x = m.heads(), a = slice(x, -1, {0, 3}), b = slice(x, -1, {3, 6}), c = m({kLength, 3}), s = m({kLength, 3}); return concat({a * c - b * s, a * s + c * b}, -1); }},
    {"rotary interleaved", "rotary/3 interleaved", [](Make m) {
       auto x = m.heads(), angle = reshape(broadcast_to(m({kLength, 3, 1}), {kLength, 3, 2}), {kLength, 6});
       return x * cos(angle) + reshape_like(stack({-slice(x, -1, {1, {}, 2}), slice(x, -1, {0, {}, 2})}, -1), x) * sin(angle); }},

    {"attention with a bias", "attention/4 scale=0.25 bias", [](Make m) { return attend(m, scores(m) / 4 + m({kBatch, 1, 1, kLength})); }},
    {"attention scaled on q and k", "attention/3 scale=0.125", [](Make m) { return attend(m, matmul(m.heads() * 0.5, transpose(m.heads() * 0.25))); }},
    {"attention scaled after two biases", "attention/4 scale=0.5 bias", [](Make m) { return attend(m, (m({kHeads, kLength, kLength}) + scores(m) - m({kLength})) * 0.5); }},
    {"attention with a trained scale", "softmax/1", [](Make m) { return attend(m, scores(m) * m({})); }},
    {"attention whose weights are read too", "softmax/1", [](Make m) { auto p = softmax(scores(m)); return matmul(p, m.heads()) * reduce_max(p); }},
    {"attention with a spelled-out softmax", "attention/3", [](Make m) { auto s = scores(m), e = exp(s - reduce_max(s, {3}, kKeep)); return matmul(e / sum(e, {3}, kKeep), m.heads()); }},
    {"attention of one head", "attention/4", [](Make m) { return matmul(softmax(matmul(m({2, 3, 4}), m({2, 4, 5})) + m({2, 1, 5})), m({2, 5, 6})); }},
    {"attention of plain matrices", "attention/3", [](Make m) { return matmul(softmax(matmul(m({3, 4}), m({4, 5}))), m({5, 6})); }},
    {"attention in windows", "attention/4", [](Make m) { return matmul(softmax(matmul(m({2, 3, 2, 3, 4}), m({2, 3, 2, 4, 5})) + m({3, 1, 3, 5})), m({2, 3, 2, 5, 6})); }},
    {"attention with flattened heads", "attention/4", [](Make m) {
       auto s = reshape(matmul(flat(m.heads()), transpose(flat(m.heads()))), {kBatch, kHeads, kLength, kLength});
       return matmul(softmax(flat(s + m({kBatch, 1, 1, kLength}))), flat(m.heads())); }},
    {"attention with repeated heads", "attention/3 scale=1 with 2 key heads", [](Make m) {
       auto keys = reshape(transpose(flat(repeated(m.heads(2)))), {kBatch, kHeads, kDepth, kLength});
       return matmul(softmax(matmul(m.heads(), keys)), repeated(m.heads(2))); }},
    {"attention with only its keys repeated", "attention/3", [](Make m) { return attend(m, matmul(m.heads(), transpose(repeated(m.heads(2))))); }},
    {"attention with tiled heads", "attention/3", [](Make m) { return matmul(softmax(matmul(m.heads(), transpose(tile(m.heads(2), {1, 2, 1, 1})))), tile(m.heads(2), {1, 2, 1, 1})); }},
    {"causal mask", "attention/3 scale=1 offset=0 right=0", [](Make m) { return attend(m, where(~m.causal(), -HUGE_VAL, scores(m))); }},
    {"causal bias with an offset", "attention/3 scale=1 offset=2 right=0", [](Make m) { return attend(m, scores(m) + where(m.causal(kLength, 2), m.zero(), kLowest)); }},
    {"causal mask too large to fold", "attention/3 scale=1 offset=0 right=0", [](Make m) { return matmul(softmax(where(m.causal(130), matmul(m({130, 2}), m({2, 130})), kLowest)), m({130, 2})); }},
    {"causal bias that is only small", "attention/4 scale=1 bias", [](Make m) { return attend(m, scores(m) + where(m.causal(), m.zero(), -3)); }},
    {"mask with a small fill", "softmax/1", [](Make m) { return attend(m, where(m.causal(), scores(m), -3)); }},
    {"guarded padding", "attention/4 scale=1 mask", [](Make m) { return guarded(m, scores(m) + where(m.padding(), m.zero(), -HUGE_VAL)); }},
    {"empty rows with a finite bias", "attention/4 scale=1 bias", [](Make m) { return guarded(m, scores(m) + where(m.causal() & m.padding(), m.zero(), kLowest)); }},
    {"empty rows with a finite fill", "attention/4 scale=1 mask", [](Make m) { return attend(m, where(m.causal() & m.padding(), scores(m), kLowest)); }},
    {"empty rows with a finite fill and a bias", "softmax/1", [](Make m) { return attend(m, where(m.causal(), scores(m), kLowest) + where(m.padding(), m.zero(), kLowest)); }},
};

/// The spelled-out gradients of these are NaN, so only their results are compared.
const Spelling kEmptyRows[] = {
    {"zeros with a guard", "attention/4 scale=1 offset=0 right=0 mask", [](Make m) { return guarded(m, scores(m) + where(m.causal() & m.padding(), m.zero(), -HUGE_VAL)); }},
    {"NaN in a key under -inf", "attention/4 scale=1 mask", [](Make m) { return attend(m, where(m.padding(), scores_of_unwritten_keys(m), -HUGE_VAL)); }},
    {"NaN in a key under a finite fill", "attention/4 scale=1 mask", [](Make m) { return attend(m, where(m.causal() & m.padding(), scores_of_unwritten_keys(m), -1e9)); }},
    {"NaN from a mask and a bias", "attention/5 scale=1 mask bias", [](Make m) { return attend(m, where(m.causal(), scores(m), -HUGE_VAL) + log(cast(m.padding(), m.dtype))); }},
    {"NaN from a mask", "attention/4 scale=1 mask", [](Make m) { return attend(m, where(m.causal() & m.padding(), scores(m), -HUGE_VAL)); }},
    {"NaN from a bias", "attention/4 scale=1 bias", [](Make m) { return attend(m, scores(m) + log(cast(m.causal() & m.padding(), m.dtype))); }},
};
// clang-format on

Graph graph_of(const Spelling& spelling, DType dtype) {
  Graph graph;
  graph.set_outputs({spelling.build({graph, dtype})});
  return graph;
}

std::string composites_of(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes()) {
    if (node.kind < OpKind::Relu) continue;
    text += fmt::format("{}/{} {}", node.kind, node.operands.size(), node.attributes ? node.attributes->text : "");
    if (node.kind == OpKind::Attention)
      text += fmt::format(" with {} key heads", graph.type(node.operands[1]).shape[2]);
    text += ";";
  }
  return text;
}

/// Unlike `grad_with_loss`, it does not raise.
Graph with_gradients(Graph graph) {
  const Value output = graph.value(graph.outputs()[0].id);
  Values wrt;
  for (const Graph::Param& param : graph.params()) {
    if (is_float(graph.type(param.id).dtype)) wrt.push_back(graph.value(param.id));
  }
  Values outputs = append_gradients(output, graph.constant(Tensor::normal(output.shape(), 99, 1, output.dtype())), wrt);
  outputs.push_back(output);
  graph.set_outputs(outputs);
  return graph;
}

void expect_same_results(const Graph& found, const Graph& expected, Device device = Device::Reference,
                         double tolerance = 1e-11) {
  const std::vector<Tensor> a = Session(device).compile(found).run(),
                            b = Session(Device::Reference).compile(expected).run();
  for (size_t output = 0; output < b.size(); ++output) {
    const std::vector<double> x = a[output].to_vector<double>(), y = b[output].to_vector<double>();
    ASSERT_EQ(a[output].type(), b[output].type());
    for (size_t i = 0; i < y.size(); ++i) {
      if (std::isnan(x[i]) && std::isnan(y[i])) continue;
      ASSERT_NEAR(x[i], y[i], tolerance * (1 + std::abs(y[i]))) << "output " << output << " at " << i;
    }
  }
}

Graph expect_raised(const Spelling& spelling, DType dtype) {
  Graph raised = raise(simplify(graph_of(spelling, dtype)));
  verify(raised);
  const std::string found = composites_of(raised);
  EXPECT_EQ(found.substr(0, spelling.expected.size()), spelling.expected) << found;
  EXPECT_EQ(std::count(found.begin(), found.end(), ';'), !spelling.expected.empty()) << found;
  return raised;
}

TEST(Raise, FindsEachSpellingAndKeepsResultsAndGradients) {
  for (const Spelling& spelling : kSpellings) {
    SCOPED_TRACE(spelling.name);
    expect_raised(spelling, DType::F32);
    expect_same_results(with_gradients(expect_raised(spelling, DType::F64)),
                        with_gradients(graph_of(spelling, DType::F64)));
  }
}

TEST(Raise, KeepsWhatARowWithNoVisibleKeyGives) {
  for (const Spelling& spelling : kEmptyRows) {
    SCOPED_TRACE(spelling.name);
    expect_same_results(expect_raised(spelling, DType::F64), graph_of(spelling, DType::F64));
  }
}

TEST(Raise, KeepsResultsOnTheCpu) {
  for (const Spelling& spelling : kSpellings) {
    SCOPED_TRACE(spelling.name);
    const Graph graph = graph_of(spelling, DType::F32);
    expect_same_results(with_gradients(raise(simplify(graph))), with_gradients(graph), Device::Cpu, 1e-4);
  }
  for (const Spelling& spelling : kEmptyRows) {
    SCOPED_TRACE(spelling.name);
    expect_same_results(graph_of(spelling, DType::F32), graph_of(spelling, DType::F32), Device::Cpu, 1e-4);
  }
}

TEST(Raise, LooksThroughTheCastsOfHalfPrecision) {
  const Spelling spellings[] = {
      {"layer norm", "layer_norm/2", [](Make m) { return standardised(m({3, 7})) * m({7}); }},
      {"softmax in f32", "attention/3",
       [](Make m) { return matmul(cast(softmax(cast(scores(m) / 4, DType::F32)), m.dtype), m.heads()); }},
  };
  for (const Spelling& spelling : spellings) {
    SCOPED_TRACE(spelling.name);
    expect_same_results(expect_raised(spelling, DType::F16), graph_of(spelling, DType::F16), Device::Reference, 5e-3);
  }
}

}  // namespace
}  // namespace cotan
