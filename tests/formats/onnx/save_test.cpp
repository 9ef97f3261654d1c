// Saving models as ONNX, and opening them again. tests/python/test_onnx_saving.py runs the same files in ONNX Runtime.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <fstream>

#include "cotan/onnx.h"
#include "cotan/tensor_files.h"
#include "formats/onnx/reader.h"
#include "formats/onnx/writer.h"
#include "support/testing.h"

namespace {
int renames_until_killed = 0;
}

/// Takes the place of the C library's throughout the tests.
extern "C" int rename(const char* from, const char* to) {  // NOLINT(readability-inconsistent-*)
  if (renames_until_killed == 1) raise(SIGKILL);
  if (renames_until_killed > 0) --renames_until_killed;
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace cotan::testing {
namespace {

namespace fs = std::filesystem;

Value weight(Graph& graph, const std::string& name, const Shape& shape) {
  return graph.param(name, Tensor::normal(shape, name.size() + shape.element_count(), 0.5));
}

onnx::Model parse(const std::vector<std::byte>& bytes) { return onnx::read_model({{bytes}}); }

std::vector<std::string> op_types(const onnx::Model& model) {
  std::vector<std::string> types;
  for (const onnx::NodeDef& node : model.graph.nodes) types.push_back(node.op_type);
  return types;
}

/// Leaves the file, the feeds and the graph's outputs where COTAN_KEEP_SAVED_MODELS says.
void keep(const std::vector<std::byte>& bytes, const Graph& graph, const Feeds& feeds,
          const std::vector<Tensor>& outputs) {
  const char* folder = std::getenv("COTAN_KEEP_SAVED_MODELS");
  if (!folder) return;
  const std::string stem =
      fs::path(folder) / (::testing::UnitTest::GetInstance()->current_test_info()->name() + graph.name());
  TensorFile inputs, expected;
  for (const Feed& feed : feeds) inputs.tensors[feed.name] = feed.value.tensor;
  for (size_t i = 0; i < outputs.size(); ++i) expected.tensors[graph.outputs()[i].name] = outputs[i];
  write_file(stem + ".onnx", bytes);
  save_tensors(inputs, stem + ".in.safetensors");
  save_tensors(expected, stem + ".out.safetensors");
}

onnx::Model expect_saved_alike(const std::vector<std::byte>& bytes, const Graph& graph, const Feeds& feeds) {
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  EXPECT_TRUE(close(load_onnx(bytes).run_on(Device::Cpu, feeds), expected, 1e-4));
  keep(bytes, graph, feeds, expected);
  return parse(bytes);
}

onnx::Model expect_saved_alike(const Func& model, const Feeds& feeds) {
  return expect_saved_alike(to_onnx(model), model.graph(feeds), feeds);
}

/// An imported model, with the tensor "hidden/Tanh" inside it. Its ops mean the same in every opset from 7 on.
Func imported_encoder(int64_t opset = 20) {
  onnx::Model file = parse(to_onnx(Func("encoder", [](Graph& graph) {
    const Value x = graph.input("x", {Dim("batch"), Dim("length"), 3});
    const Value hidden = [&] {
      const NameScope scope(graph, "hidden");
      return tanh(matmul(x, weight(graph, "w", {3, 4})));
    }();
    graph.add_output("logits", matmul(hidden, weight(graph, "old_head", {4, 2})));
  })));
  file.opsets[""] = opset;
  file.producer = "elsewhere";
  return load_onnx(onnx::write_model(file));
}

const Feeds& sequences() {
  static const Feeds kFeeds = {{"x", Tensor::normal({4, 33, 3}, 1)}};
  return kFeeds;
}

class Folder {
 public:
  Folder() { fs::create_directories(path_); }
  ~Folder() { fs::remove_all(path_); }
  fs::path operator/(const char* name) const { return path_ / name; }

 private:
  fs::path path_ = fs::temp_directory_path() / ("cotan-onnx-" + std::to_string(getpid()));
};

TEST(SaveOnnx, NewWeightsGoIntoTheFilesOwnGraph) {
  const Func tuned = imported_encoder(9).with_param("w", Tensor::normal({3, 4}, 99));
  const onnx::Model saved = expect_saved_alike(tuned, sequences());
  EXPECT_EQ(op_types(saved), (onnx::Strings{"MatMul", "Tanh", "MatMul"}));
  EXPECT_EQ(saved.opsets.at(""), 9);
}

TEST(SaveOnnx, ACutModelKeepsOnlyWhatItNeeds) {
  const onnx::Model saved = expect_saved_alike(imported_encoder().with_outputs({"hidden/Tanh"}), sequences());
  EXPECT_EQ(op_types(saved), (onnx::Strings{"MatMul", "Tanh"}));
  EXPECT_EQ(saved.graph.initializers.size(), 1);
  EXPECT_EQ(to_string(*saved.graph.outputs[0].shape), "[batch,length,4]");
}

TEST(SaveOnnx, ANewHeadIsWrittenInTheFilesOpset) {
  for (const int64_t opset : {9, 11, 13, 18}) {
    const Func body = imported_encoder(opset).with_outputs({"hidden/Tanh"});
    const Func model("opset" + std::to_string(opset), [body](Graph& graph) {
      const Value pooled = layer_norm(mean(body.call(graph)[0], {1}), weight(graph, "gain", {4}), {});
      graph.add_output("logits", softmax(matmul(pooled, weight(graph, "head", {4, 5})) + weight(graph, "bias", {5})));
    });
    const onnx::Model saved = expect_saved_alike(model, sequences());
    EXPECT_EQ(saved.opsets.at(""), opset);
    EXPECT_EQ(saved.producer, "elsewhere");
    EXPECT_EQ(saved.graph.nodes[1].outputs[0], "hidden/Tanh");
    EXPECT_EQ(to_string(*saved.graph.outputs[0].shape), "[batch,5]");
  }
}

TEST(SaveOnnx, AModelCalledTwiceStoresItsWeightsOnce) {
  const Func model("pair", [encoder = imported_encoder()](Graph& graph) {
    const auto encode = [&](const char* name, const char* length) {
      const Value x = graph.input(name, {Dim("pairs"), Dim(length), 3});
      return mean(encoder.call(graph, {{"x", x * 2}})[0], {1});
    };
    const Value question = encode("a", "n");
    return matmul(question, transpose(encode("b", "m")));
  });
  const onnx::Model saved =
      expect_saved_alike(model, {{"a", Tensor::normal({6, 8, 3}, 1)}, {"b", Tensor::normal({6, 1, 3}, 2)}});
  const auto is_matrix = [](const onnx::StoredTensor& tensor) { return tensor.value.shape().rank() == 2; };
  EXPECT_EQ(std::count_if(saved.graph.initializers.begin(), saved.graph.initializers.end(), is_matrix), 2);
}

TEST(SaveOnnx, ATransformerAndItsGradientKeepTheirDynamicAxes) {
  const Func model("transformer", [](Graph& graph) {
    const Value tokens = graph.input("tokens", {Dim("batch"), Dim("length")}, DType::I64);
    const int64_t batch = tokens.shape()[0], length = tokens.shape()[1];
    const Value x =
        gather(weight(graph, "words", {5, 8}), tokens) + slice(weight(graph, "places", {64, 8}), 0, {0, length});
    const Value heads = reshape(rms_norm(x, weight(graph, "gain", {8})), {batch, length, 2, 4});
    const Value mixed = reshape_like(attention(heads, heads, heads, AttentionLayout::BSHD, MaskKind::Causal), x);
    const Value logits = slice(matmul(gelu(mixed), weight(graph, "out", {8, 5})), 1, {0, -1});
    return Values{mean(softmax_cross_entropy_with_logits(logits, slice(tokens, 1, {1}))), logits};
  });
  const Feeds feeds = {{"tokens", Tensor(Ints{1, 4, 2, 0, 3, 3, 1, 2}, {1, 8})}};
  expect_saved_alike(model, feeds);
  expect_saved_alike(model.value_and_grad({"words", "places", "gain", "out"}), feeds);
}

TEST(SaveOnnx, AModelWithFewPositionsKeepsItsDynamicAxes) {
  const Func model("short", [](Graph& graph) {
    const Value x = graph.input("x", {Dim("batch"), Dim("length"), 3});
    return mean(x * slice(weight(graph, "places", {8, 3}), 0, {0, x.shape()[1]}), {1});
  });
  expect_saved_alike(model, {{"x", Tensor::normal({4, 8, 3}, 1)}});
}

TEST(SaveOnnx, AFoldedCausalMaskIsComputedAgain) {
  const Func model("masked", [](Graph& graph) {
    const Value x = graph.input("x", {Dim("batch"), Dim("length"), 3});
    const Shape square = {x.shape()[1], x.shape()[1]};
    const Value mask = where(graph.iota(square, 1) > graph.iota(square, 0), -3, 0);
    return mean(tanh(matmul(x, transpose(x)) + mask));
  });
  expect_saved_alike(model.value_and_grad({"x"}), sequences());
}

TEST(SaveOnnx, ASliceTakesWhatAnAxisHas) {
  const Func model("front", [](Graph& graph) { return mean(exp(slice(graph.input("x", {Dim("n")}), 0, {0, 512}))); });
  expect_saved_alike(model, {{"x", Tensor::normal({5}, 1)}});
  expect_saved_alike(model.grad({"x"}), {{"x", Tensor::normal({600}, 1)}});
}

TEST(SaveOnnx, EveryPrimitiveHasASpelling) {
  Graph graph;
  const Value x = graph.input("x", {2, 3, 6}), size = abs(x) + 0.5, whole = cast(x * 9, DType::I32);
  const Value order = argsort(x, {.descending = true}), key = graph.constant(Tensor(std::vector<uint32_t>{1, 2}, {2}));
  graph.set_outputs({
      expm1(x * 1e-4) * 1e4 + expm1(x) + log1p(size * 1e-4) * 1e4 + log1p(size) + rsqrt(size) + sqrt(size) + log(size),
      sin(x) + cos(x) + tan(x * 0.1) + atan(x) + erf(x) + sign(x) + floor(x) + ceil(x) + round(x) - pow(size, x),
      fmod(x, size) + maximum(x, 0.1) + minimum(x, 0.2) + elu(x) + leaky_relu(x) + hard_sigmoid(x) + gelu_tanh(x) +
          mish(x),
      ((whole & 12) | (~whole ^ 5)) + remainder(whole, 4),
      cast(where(x < 0, x <= -1, equal(whole, 3) ^ (x > 1)), DType::I32),
      prod(size, {1}) + reduce_max(x, {1}) + reduce_min(x, {1}) + cast(argmax(x, 1) - argmin(x, 1), DType::F32),
      cumsum(reverse(x, {0, 2}), 1) + gather_along(x, order, 2) + scatter_along(x, order, size, 2, ScatterMode::Max),
      concat({pad(x, {0, 0, 2}, {0, 0, 1}, {.value = 3}), slice(x, 2, {1, 6, 2}), stop_gradient(x)}, 2),
      avgpool(x, {.window = {3}, .stride = {2}, .padding = {1}}) + maxpool(x, {.window = {2}}),
      random_uniform(key, {7}) + graph.iota({7}, 0, DType::F32),
      x,
  });
  const Feeds feeds = seed_graph(graph);
  expect_saved_alike(to_onnx(graph), graph, feeds);
}

TEST(SaveOnnx, ACotangentOfFixedShapeStaysOptional) {
  Graph graph;
  graph.set_outputs({silu(matmul(graph.input("x", {2, 3}), weight(graph, "w", {3, 4})))});
  const Feeds feeds = seed_graph(graph);
  const Graph gradient = grad_with_loss(graph, {"w"});
  EXPECT_EQ(expect_saved_alike(to_onnx(gradient), gradient, feeds).graph.inputs[1].name, "d_output");
}

TEST(SaveOnnx, WhatAFileCannotHoldIsRefused) {
  const auto refuses = [](std::string_view words, const std::function<Value(const Value&)>& body) {
    const Func model("odd", [body](Graph& graph) { return body(graph.input("x", {Dim("length")})); });
    return fails_with(words, [&] { to_onnx(model); }, ErrorKind::Unsupported);
  };
  EXPECT_TRUE(refuses("other sizes", [](const Value& x) { return x.shape()[0] % 2 == 0 ? exp(x) : sin(x); }));
  EXPECT_TRUE(refuses("dynamic axis", [](const Value& x) { return x * std::log(x.shape()[0]); }));
  EXPECT_TRUE(refuses("decide a shape", [](const Value& x) { return known_value(sum(x)).item<float>() > 0 ? x : -x; }));

  Graph graph;
  const Value count = graph.param("count", {1});
  graph.set_outputs({count + 1});
  EXPECT_TRUE(fails_with("\"count\" has no value", [&] { to_onnx(graph); }));
  graph.update(count, count + 1);
  EXPECT_TRUE(fails_with("no state", [&] { to_onnx(graph); }, ErrorKind::Unsupported));
}

TEST(SaveOnnx, AKillBetweenALargeModelsTwoFilesLeavesTheOldModelWhole) {
  const Folder folder;
  const auto large = [&](float value) {
    return parse(to_onnx(Func("large", [value](Graph& graph) {
      return graph.input("x", {1}) * graph.param("w", Tensor::full({2, 300}, value)) +
             graph.param("b", Tensor::full({300}, 1));
    })));
  };
  const auto save = [&](const onnx::Model& model) { onnx::write_model(model, folder / "model.onnx", 2000); };
  const auto result = [&](bool map_files) {
    return load_onnx(folder / "model.onnx", {.map_files = map_files}).run({{"x", {1.0F}}})[0].to_vector<float>().back();
  };
  save(large(2));
  const onnx::Model next = large(5);
  const pid_t child = fork();
  if (child == 0) {
    renames_until_killed = 2;
    save(next);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status) && fs::exists(folder / "model.onnx.2.data"));
  EXPECT_EQ(result(false), 3);

  save(next);
  EXPECT_LT(fs::file_size(folder / "model.onnx"), 2000);
  EXPECT_EQ(result(true), 6);
  const FileContents bytes = read_file(folder / "model.onnx");
  EXPECT_TRUE(fails_with("from a path", [&] { load_onnx(bytes.bytes); }, ErrorKind::BadFile));
}

TEST(LoadOnnx, SignaturesShareWeightsThatTheFileNoLongerReaches) {
  const Folder folder;
  save_onnx(imported_encoder(), folder / "model.onnx");
  const Func model = load_onnx(folder / "model.onnx");
  std::ofstream(folder / "model.onnx", std::ios::in) << std::string(fs::file_size(folder / "model.onnx"), 'x');
  EXPECT_TRUE(close(model.run(sequences()), imported_encoder().run(sequences())));
  EXPECT_EQ(model.graph(sequences()).params()[0].value.raw(),
            model.graph({}, {{"batch", 1}, {"length", 2}}).params()[0].value.raw());
  EXPECT_EQ(to_string(model.inputs()[0].shape), "[batch,length,3]");
}

}  // namespace
}  // namespace cotan::testing
