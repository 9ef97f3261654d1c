// What the transforms promise about names, structure and composition. The conformance table checks their numbers.
#include "ir/graph_state.h"
#include "ops/op.h"
#include "support/testing.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using Strings = std::vector<std::string>;

/// The outputs sum(w x^3) and x w, with an integer input and a parameter that neither reads.
Graph cubic() {
  Graph g("cubic");
  const Value x = g.input("x", {2}), w = g.param("w", Tensor(std::vector<float>{1, 10}, {2}));
  g.input("count", {}, DType::I32);
  g.param("unused", Tensor::full({3}, 7));
  g.add_output("loss", sum(w * x * x * x));
  g.add_output("product", x * w);
  return g;
}

std::vector<Tensor> at_point(const Graph& graph, Feeds more = {}) {
  more.push_back({"x", {2, 3}});
  return run(Device::Reference, graph, more);
}

TEST(Gradient, FollowsTheOutputsInTheOrderAsked) {
  const Graph gradient = grad_with_loss(cubic(), {"w", "unused", "x"});
  EXPECT_EQ(names_of(gradient.outputs()), (Strings{"loss", "product", "grad.w", "grad.unused", "grad.x"}));
  const std::vector<Tensor> out = at_point(gradient);
  EXPECT_TRUE(holds(out[2], {8, 27}));
  EXPECT_TRUE(holds(out[3], {0, 0, 0}));
  EXPECT_TRUE(holds(out[4], {12, 270}));
  EXPECT_TRUE(holds(at_point(gradient, {{"d_output", {2}}})[4], {24, 540}));
  EXPECT_TRUE(holds(at_point(grad_with_loss(cubic(), {"x"}, {.output = "product"}))[2], {1, 10}));
}

TEST(Gradient, NamesWhatItCannotDifferentiate) {
  EXPECT_TRUE(fails_with("\"count\", which is i32[]", [] { grad_with_loss(cubic(), {"count"}); }));
  EXPECT_TRUE(fails_with("did you mean \"unused\"?", [] { grad_with_loss(cubic(), {"unsued"}); }));
  EXPECT_TRUE(fails_with("no output \"lost\"", [] { grad_with_loss(cubic(), {"x"}, {.output = "lost"}); }));
}

TEST(Gradient, OfAGradientGetsNumberedNames) {
  const Graph twice = grad_with_loss(grad_with_loss(cubic(), {"x"}), {"x"}, {.output = "grad.x"});
  EXPECT_EQ(twice.outputs().back().name, "grad2.x");
  EXPECT_TRUE(holds(at_point(twice, {{"d_output2", {1, 2}}}).back(), {12, 360}));
}

TEST(Gradient, UsesTheNamedBackwardOpsWhichDecomposeUnlessKept) {
  Graph g;
  const Value x = g.input("x", {2, 4, 3, 3});
  g.set_outputs({relu(group_norm(x, {}, {}, {.groups = 2}))});
  const Graph gradient = grad_with_loss(g, {x});
  EXPECT_EQ(count_nodes(gradient, OpKind::GroupNormBackward), 1);
  const Graph rest = decompose_backward_ops_except(gradient, {OpKind::ReluBackward});
  for (const Node& node : rest.nodes()) {
    const bool stays = node.kind == OpKind::ReluBackward || node.kind == OpKind::Relu || node.kind == OpKind::GroupNorm;
    EXPECT_EQ(op_of(node).is_composite(), stays) << to_string(node.kind);
  }
  EXPECT_EQ(count_nodes(rest, OpKind::ReluBackward), 1);
}

TEST(Gradient, OfALongChainNeedsNoDeepStack) {
  Graph g;
  Value y = g.input("x", {2}, DType::F64);
  for (int i = 0; i < 10000; ++i) y = y * 1.0001 + 1;
  g.set_outputs({y});
  for_each_device([&](Device device) {
    if (!supports_graph(device, g)) return;  // it has no f64
    EXPECT_TRUE(holds(run(device, grad_with_loss(g, {"x"}), {{"x", {0, 1}}})[1], {2.718146, 2.718146}, 1e-6));
  });
}

TEST(Transforms, ForwardModeAndItsCompositionsGiveTheRightNumbers) {
  const Graph pushed = jvp(cubic(), {"x"});
  EXPECT_EQ(names_of(pushed.outputs()), (Strings{"loss", "product", "tangent.loss", "tangent.product"}));
  EXPECT_TRUE(holds(at_point(pushed, {{"tangent.x", {1, -1}}})[2], {12 - 270}));

  const Graph curvature = hvp(cubic(), {"x"});
  EXPECT_EQ(curvature.outputs().back().name, "tangent.grad.x");
  EXPECT_TRUE(holds(at_point(curvature, {{"tangent.x", {1, -1}}}).back(), {12, -180}));

  const std::vector<Tensor> rows = at_point(jacobian(cubic(), {"x", "unused"}, {.output = "product"}));
  EXPECT_TRUE(holds(rows[0], {278}));
  EXPECT_TRUE(holds(rows[2], {1, 0, 0, 10}));
  EXPECT_EQ(rows[3].shape(), (Shape{2, 3}));

  const Graph hessian = jacobian(grad_with_loss(cubic(), {"x"}), {"x"}, {.output = "grad.x"});
  EXPECT_TRUE(holds(at_point(hessian).back(), {12, 0, 0, 180}));
}

TEST(Transforms, BatchingAndDifferentiationComposeInEitherOrder) {
  const Feeds batch{{"x", {2, 3, 1, -1}}};
  EXPECT_TRUE(holds(run(Device::Reference, vmap(grad_with_loss(cubic(), {"w"}), {"x"}, 2), batch)[2], {8, 27, 1, -1}));
  EXPECT_TRUE(holds(run(Device::Reference, grad_with_loss(vmap(cubic(), {"x"}, 2), {"w"}), batch)[2], {9, 26}));
}

TEST(Transforms, BatchingKeepsTheFastOpsAndMakesNoLoop) {
  Graph g;
  const Value x = g.input("x", {1, 4, 6, 8});
  const Value y =
      layer_norm(maxpool2d(conv2d(x, g.param("w", {4, 4, 1, 1})), {.window = {2}}), g.param("gamma", {4}), {});
  g.set_outputs({attention(y, y, y, AttentionLayout::BSHD)});
  const Graph batched = vmap(g, {x}, 50);
  for (const OpKind kind : {OpKind::Conv, OpKind::MaxPool, OpKind::LayerNorm, OpKind::Attention}) {
    EXPECT_EQ(count_nodes(batched, kind), 1) << to_string(kind);
  }
  EXPECT_EQ(count_flops(batched), 50 * count_flops(g));
}

TEST(Transforms, BatchingAModelOfOneSampleGivesTheGraphOfALargerBatch) {
  const auto network = [](const Shape& shape) {
    Graph g;
    const Value x = reshape(g.input("x", shape), {-1, 4, 6, 8}), w = g.param("w", Tensor::normal({4, 4, 1, 1}, 1));
    g.set_outputs({conv2d(relu(conv2d(x, w, g.param("b", Tensor::normal({4}, 2))) + x), w)});
    return g;
  };
  Graph whole = simplify(network({5, 1, 4, 6, 8}));
  const Graph mapped = simplify(vmap(network({1, 4, 6, 8}), {"x"}, 5));
  EXPECT_EQ(mapped.nodes().size(), whole.nodes().size() + 1);  // the output's reshape
  const Feeds feeds = seed_graph(whole);
  EXPECT_TRUE(close(run(Device::Cpu, mapped, feeds)[0].reshape({5, 4, 6, 8}), run(Device::Reference, whole, feeds)[0]));
}

TEST(Transforms, ACustomGradientHoldsUnderEveryTransform) {
  Graph g;
  const Value x = g.input("x", {2});
  const auto rule = [](const Values& operands, const Value&, const Value& dy) { return Values{dy * operands[0] * 5}; };
  g.set_outputs({custom_gradient(round(x), {x}, rule)});
  EXPECT_TRUE(holds(at_point(grad_with_loss(g, {x}))[1], {10, 15}));
  EXPECT_TRUE(holds(at_point(jvp(g, {x}), {{"tangent.x", {1, 2}}})[1], {10, 30}));
  EXPECT_TRUE(holds(at_point(hvp(g, {x}), {{"tangent.x", {1, 2}}})[2], {5, 10}));
  EXPECT_TRUE(
      holds(run(Device::Reference, grad_with_loss(vmap(g, {x}, 2), {x}), {{"x", {1, 2, 3, 4}}})[1], {5, 10, 15, 20}));
  EXPECT_TRUE(fails_with("gave 0 gradients", [&] { custom_gradient(x, {x}, [](auto&&...) { return Values(); }); }));
}

size_t simplified_size(const std::function<Value(const Value&)>& function) {
  Graph g;
  g.set_outputs({function(g.input("x", {4, 6}))});
  const Graph simple = simplify(g);
  verify(simple);
  const Feeds feeds = seed_graph(g);
  EXPECT_TRUE(close(run(Device::Reference, simple, feeds), run(Device::Reference, g, feeds), 1e-6));
  return simple.nodes().size() - 1;
}

TEST(Simplify, LeavesOnlyTheWorkThatMatters) {
  using X = const Value&;
  EXPECT_EQ(simplified_size([](X x) { return -(-(x * 1 + 0)) / 1; }), 0);
  EXPECT_EQ(simplified_size([](X x) { return transpose(transpose(reshape(flatten(x), {4, 6}))); }), 0);
  EXPECT_EQ(simplified_size([](X x) { return cast(cast(x, DType::F64), DType::F32); }), 0);
  EXPECT_EQ(simplified_size([](X x) { return slice(concat({exp(x), x}), 0, {4, 8}); }), 0);
  EXPECT_EQ(simplified_size([](X x) { return exp(x) + exp(x); }), 2);
  EXPECT_EQ(simplified_size([](X x) { return x + exp(x.graph().iota({4, 6}, 1, DType::F32) * 0.5); }), 2);
  EXPECT_EQ(simplified_size([](X x) { return cast(cast(x, DType::F16), DType::F32); }), 2);
  EXPECT_EQ(simplified_size([](X x) { return pad(exp(x), {0, 6}, {0, 0}) + pad(x, {0, 0}, {0, 6}); }), 2);
}

TEST(Simplify, KeepsConstantsApartThatDifferOnlyLate) {
  const Tensor other = Tensor::normal({4, 6}, 1);
  other.mutable_data<float>()[23] = 0;
  EXPECT_EQ(simplified_size([&](const Value& x) {
              return x * x.graph().constant(Tensor::normal({4, 6}, 1)) + x.graph().constant(other);
            }),
            4);
}

}  // namespace
}  // namespace cotan
