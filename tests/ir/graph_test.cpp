// Tensors, graphs, and the errors that building gives at the call.
#include <cmath>

#include "ir/elements.h"
#include "ir/graph_state.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;

TEST(Tensor, WrapsWithoutACopyAndFreezesWithOne) {
  std::vector<float> memory{1, 2, 3, 4};
  const Tensor wrapped = Tensor::wrap(memory.data(), {{2, 2}});
  const Tensor frozen = wrapped.frozen();
  memory[3] = 9;
  EXPECT_TRUE(holds(wrapped.rows(1, 2), {3, 9}));
  EXPECT_TRUE(holds(frozen, {1, 2, 3, 4}));
  EXPECT_EQ(frozen.frozen().raw(), frozen.raw());
  EXPECT_TRUE(fails_with("read-only", [&] { frozen.mutable_data<float>(); }));

  Tensor owned = wrapped.clone();
  const void* address = owned.raw();
  EXPECT_EQ(std::move(owned).frozen().raw(), address);
}

TEST(Tensor, RefusesWhatCannotBe) {
  EXPECT_TRUE(fails_with("takes 4 numbers, but was given 3", [] { Tensor(std::vector<float>(3), {2, 2}); }));
  EXPECT_TRUE(fails_with("negative", [] { Tensor::zeros({-1}); }));
  EXPECT_TRUE(fails_with("too many elements", [] { Tensor::zeros({int64_t{1} << 40, int64_t{1} << 40, 0}); }));
  EXPECT_TRUE(fails_with("rank is above", [] { Tensor::zeros(Ints(9, 1)); }, ErrorKind::Unsupported));
  EXPECT_TRUE(fails_with("out of memory", [] { Tensor::empty({int64_t{1} << 55}); }, ErrorKind::OutOfMemory));
  EXPECT_TRUE(fails_with("holds f32, not i32", [] { Tensor::zeros({1}).data<int>(); }));
  EXPECT_TRUE(fails_with("u8 cannot hold 256", [] { Tensor::full({1}, 256, DType::U8); }));
  EXPECT_TRUE(fails_with("null", [] { Tensor().to_vector<float>(); }));
}

TEST(Tensor, EveryHalfSurvivesARoundTrip) {
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t bits = 0; bits < patterns.size(); ++bits) patterns[bits] = bits;
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const Tensor wide = Tensor::wrap(patterns.data(), {{1 << 16}, dtype}).cast(DType::F32);
    const Tensor narrow = wide.cast(dtype);
    const auto* back = static_cast<const uint16_t*>(narrow.raw());
    for (const uint16_t bits : patterns)
      ASSERT_TRUE(back[bits] == bits || std::isnan(wide.data<float>()[bits])) << bits;
    EXPECT_EQ(wide.data<float>()[dtype == DType::F16 ? 0xc100 : 0xc020], -2.5);
  }
}

TEST(Tensor, ScalarsFitIntegersExactlyOrNotAtAll) {
  EXPECT_TRUE(fits(-128, DType::I8) && fits(127.0, DType::I8) && fits(INT64_MIN, DType::I64) &&
              fits(UINT64_MAX, DType::U64));
  EXPECT_FALSE(fits(-129, DType::I8) || fits(0.5, DType::I32) || fits(-1, DType::U64) || fits(2, DType::Bool));
  EXPECT_FALSE(fits(0x1p63, DType::I64) || fits(UINT64_MAX, DType::I64) || fits(NAN, DType::I32));
}

TEST(Graph, ValuesFollowAMoveButNotACopy) {
  Graph first("first");
  const Value x = first.input("x", {2});
  Graph moved = std::move(first);
  moved.set_outputs({x + 1});
  EXPECT_EQ(&x.graph(), &moved);

  Graph copy = moved;
  EXPECT_TRUE(fails_with("another graph", [&] { copy.set_outputs({x}); }));
  EXPECT_TRUE(fails_with("different graphs", [&] { copy.find("x") + x; }));
  moved = Graph();
  EXPECT_TRUE(fails_with("outlived", [&] { exp(x); }));
  EXPECT_TRUE(holds(run(Device::Reference, grad_with_loss(copy, {x}), {{"x", {1, 2}}})[0], {2, 3}));
}

TEST(Graph, CopiesShareWeights) {
  Graph graph;
  graph.param("w", Tensor::zeros({64}));
  EXPECT_EQ(Graph(graph).params()[0].value.raw(), graph.params()[0].value.raw());
}

TEST(Graph, PrintsEveryNodeAndKeepsNamesAsText) {
  Graph graph("layer");
  const Value x = graph.input("x", {2, 3}), w = graph.param("W", {3, 4});
  const NameScope scope(graph, "a\"b\n");
  graph.add_output("y", sum(matmul(x, w), {1}, {.keep_dims = true}));
  EXPECT_EQ(to_string(graph), R"(graph "layer"
  %0 = input : f32[2,3] "x"
  %1 = parameter : f32[3,4] "W"
  %2 = matmul %0 %1 : f32[2,4] "a\"b?"
  %3 = reduce_sum %2 (axes=[1]) : f32[2,1] "a\"b?"
  output "y" = %3
)");
  EXPECT_NE(to_dot(graph).find("n1 -> n2;"), std::string::npos);
  EXPECT_EQ(count_flops(graph), 2 * 2 * 3 * 4);
}

TEST(Graph, TheVerifierFindsAWrongResultType) {
  Graph graph;
  graph.set_outputs({exp(graph.input("x", {2}))});
  verify(graph);
  state_of(graph).nodes[1].results[0].shape = {3};
  EXPECT_TRUE(fails_with("exp: its result must be f32[2], but is f32[3]", [&] { verify(graph); }));
}

TEST(Graph, MistakesAreRefusedAtTheCallWithTheNodeAndTheCause) {
  Graph g;
  const Value x = g.input("x", {8, 128, 384}), w = g.param("w", {768, 384}), ids = g.input("ids", {8}, DType::I64);
  const Value image = g.input("image", {1, 3, 5, 5}), filters = g.param("filters", {4, 2, 3, 3});
  const NameScope scope(g, "/layer.0/query");
  const std::pair<const char*, std::function<void()>> mistakes[] = {
      {"matmul (node \"/layer.0/query\"): inner sizes differ: [8,128,384] x [768,384]", [&] { matmul(x, w); }},
      {"add (node \"/layer.0/query\"): shapes do not broadcast: [8,128,384] and [768,384]", [&] { x + w; }},
      {"types differ", [&] { x* ids; }},
      {"i64 cannot hold 0.5", [&] { ids * 0.5; }},
      {"needs floats", [&] { exp(ids); }},
      {"null", [&] { exp(Value()); }},
      {"null", [&] { x + Value(); }},
      {"null", [&] { Value() * 2; }},
      {"axis 3 is out of range for rank 3", [&] { sum(x, {3}); }},
      {"an axis repeats", [&] { transpose(x, {0, 0, 1}); }},
      {"different numbers of elements", [&] { reshape(x, {5}); }},
      {"does not divide", [&] { reshape(x, {5, -1}); }},
      {"does not broadcast", [&] { broadcast_to(x, {384}); }},
      {"do not add up", [&] { split(x, {3, 3}); }},
      {"differ apart from axis 0", [&] { concat({x, w}); }},
      {"indices must be integers", [&] { gather(x, w); }},
      {"the condition must be bool", [&] { where(x, x, x); }},
      {"do not fit the 3 channels", [&] { conv2d(image, filters); }},
      {"must be positive", [&] { conv2d(image, filters, {.stride = {0}}); }},
      {"larger than the padded input", [&] { maxpool2d(image, {.window = {7}}); }},
      {"holds none of the input", [&] { maxpool2d(image, {.window = {2}, .padding = {2}}); }},
      {"gamma [768,384] does not broadcast", [&] { layer_norm(x, w, {}); }},
      {"do not divide into 2 groups", [&] { group_norm(image, {}, {}, {.groups = 2}); }},
      {"need a label for each row", [&] { softmax_cross_entropy_with_logits(x, ids); }},
      {"rank 4", [&] { attention(x, x, x, AttentionLayout::BHSD); }},
      {"the mask must be bool", [&] { attention(image, image, image, AttentionLayout::BHSD, {.mask = image}); }},
      {"already has a different \"x\"", [&] { g.param("x", {1}); }},
      {"nothing sizes its dynamic axes", [&] { g.input("y", {Dim("batch")}); }},
      {"is not a parameter", [&] { g.update(x, x); }},
      {"its new value is f32[8,128,384]", [&] { g.update(w, x); }},
  };
  for (const auto& [words, mistake] : mistakes) EXPECT_TRUE(fails_with(words, mistake)) << words;
}

TEST(Device, NamesReadBack) {
  EXPECT_EQ(parse_device("cuda:1"), Device::Cuda.with_index(1));
  EXPECT_EQ(to_string(Device::Cuda.with_index(1)), "cuda:1");
  EXPECT_EQ(parse_policy("mixed-bf16"), PrecisionPolicy::AutoMixedBf16);
  EXPECT_TRUE(fails_with("did you mean \"cuda\"?", [] { parse_device("cude"); }));
  EXPECT_TRUE(fails_with("index", [] { parse_device("cuda:-1"); }));
}

}  // namespace
}  // namespace cotan
