// Each weight is in memory once, and is what it was for whoever reads it after it has been packed.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <future>

#include "backends/cpu/arena_pool.h"
#include "cotan/onnx.h"
#include "cotan/quantized.h"
#include "cotan/tensor_files.h"
#include "cotan/trainer.h"
#include "formats/file_tensors.h"
#include "formats/onnx/reader.h"
#include "formats/onnx/writer.h"
#include "ir/host_memory.h"
#include "ir/same_data.h"
#include "ops/integer.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kWidth = 256, kHidden = 515;  // the second fills no whole number of panels

using Weights = std::map<std::string, Tensor>;
using Builder = std::function<Value(Graph&)>;

/// Checks what the host holds beyond what it held at first, in multiples of the weights.
class Meter {
 public:
  explicit Meter(const Weights& weights) {
    for (const auto& [name, weight] : weights) unit_ += weight.byte_count();
  }
  double copies() const { return (held() - start_) / static_cast<double>(unit_); }

 private:
  static double held() { return static_cast<double>(held_host_bytes() - cpu::idle_arena_bytes()); }

  double start_ = held();
  size_t unit_ = 0;
};

/// The weights stay writable, so that every model takes copies of them.
Func with_copies(const Builder& builder, const Weights& weights) {
  Feeds values;
  for (const auto& [name, weight] : weights) values.push_back({name, weight});
  return Func("model", builder).with_params(std::move(values));
}

void expect_intact(const Graph& graph, const Weights& weights) {
  ASSERT_EQ(graph.params().size(), weights.size());
  for (const Graph::Param& param : graph.params()) EXPECT_TRUE(same_data(param.value, weights.at(param.name)));
}

/// Runs a model, and checks its result, what it holds, and that the weights come back.
void expect_resident_once(const Builder& builder, const Weights& weights, const Feeds& feeds, double tolerance = 1e-3) {
  const std::vector<Tensor> expected = with_copies(builder, weights).run_on(Device::Reference, feeds);
  for_each_target([&](Device device) {
    if (device != Device::Cpu) return;
    const Meter meter(weights);
    const Func model = with_copies(builder, weights);
    EXPECT_TRUE(close(model.run_on(device, feeds), expected, tolerance));
    EXPECT_NEAR(meter.copies(), 1, 0.15);
    expect_intact(model.graph(feeds), weights);
    EXPECT_NEAR(meter.copies(), 1, 0.15);
  });
}

Value two_layers(Graph& graph) {
  const Value hidden = tanh(matmul(graph.input("x", {Dim("batch"), kWidth}), graph.param("up", {kWidth, kHidden})));
  return matmul(hidden, transpose(graph.param("down", {kWidth, kHidden})));
}

class Residence : public ::testing::Test {
 protected:
  static Feeds rows(int64_t count) { return {{"x", Tensor::normal({count, kWidth}, 3)}}; }
  Tensor result_of(const Func& model) const { return model.run_on(Device::Cpu, feeds)[0]; }
  Func fresh_model() const { return with_copies(two_layers, weights); }

  const Weights weights{{"up", Tensor::normal({kWidth, kHidden}, 1, 0.05)},
                        {"down", Tensor::normal({kWidth, kHidden}, 2, 0.05)}};
  const Feeds feeds = rows(2);
  const Tensor expected = result_of(fresh_model());
  const ScratchFolder folder{fs::temp_directory_path()};
};

TEST_F(Residence, OfPlainAndTransposedMatrices) { expect_resident_once(two_layers, weights, feeds); }

TEST_F(Residence, OfMergedAndOfSharedMatrices) {
  const auto merged = [](Graph& graph) {
    const Value both = concat({graph.param("up", {kWidth, kHidden}), graph.param("down", {kWidth, kHidden})}, 1);
    return matmul(graph.input("x", {2, kWidth}), both);
  };
  expect_resident_once(merged, weights, feeds);
  const auto twice = [](Graph& graph) {
    const Value x = graph.input("x", {2, kWidth}), up = graph.param("up", {kWidth, kHidden});
    return matmul(x, up) * matmul(tanh(x), up);
  };
  expect_resident_once(twice, {{"up", weights.at("up")}}, feeds);
}

TEST_F(Residence, OfALargeMatrixWhoseResultsAreScaled) {
  const auto layer = [](Graph& graph) {
    return matmul(graph.input("x", {2, 512}), graph.param("w", {512, 512})) * graph.param("scale", {512});
  };
  expect_resident_once(layer, {{"w", Tensor::normal({512, 512}, 1, 0.05)}, {"scale", Tensor::normal({512}, 2)}},
                       {{"x", Tensor::normal({2, 512}, 3)}});
}

TEST_F(Residence, OfFilters) {
  for (const int64_t side : {1, 2}) {
    const Shape shape{256, 128, side, side};
    const auto layer = [shape](Graph& graph) {
      return conv2d(graph.input("x", {1, 128, 3, 3}), graph.param("w", shape));
    };
    expect_resident_once(layer, {{"w", Tensor::normal(shape, 1, 0.1)}}, {{"x", Tensor::normal({1, 128, 3, 3}, 2)}});
  }
}

TEST_F(Residence, OfATableThatIsAlsoTheHead) {
  const Feeds tokens{{"tokens", Tensor({0, 17, -1, 514, 300}, {5})}};
  for (const DType dtype : {DType::F32, DType::F16}) {
    for (const bool is_stored_as_head : {false, true}) {
      const Shape shape = is_stored_as_head ? Shape{kWidth, kHidden} : Shape{kHidden, kWidth};
      const auto tied = [=](Graph& graph) {
        const Value stored = graph.param("table", shape, dtype), table = is_stored_as_head ? transpose(stored) : stored;
        return matmul(gather(table, graph.input("tokens", {5}, DType::I32)), transpose(table));
      };
      const Weights table{{"table", Tensor::normal(shape, 1, 0.1, dtype)}};
      expect_resident_once(tied, table, tokens, dtype == DType::F32 ? 1e-4 : 3e-3);
      EXPECT_TRUE(fails_with("index 515 is out of range for an axis of size 515", [&] {
        with_copies(tied, table).run_on(Device::Cpu, {{"tokens", Tensor({0, 1, 515, 2, 3}, {5})}});
      }));
    }
  }
}

TEST_F(Residence, OfAQuantizedTableThatIsAlsoTheHead) {
  for (const BlockFormat format : {BlockFormat::Q8_0, BlockFormat::Q4_0}) {
    const Tensor bytes = quantize(Tensor::normal({1031, kWidth}, 1, 0.1), format).clone();
    const auto tied = [format, shape = bytes.shape()](Graph& graph) {
      const Value table = graph.param("table", shape, DType::U8);
      return quantized_matmul(quantized_gather(table, graph.input("tokens", {3}, DType::I32), format), table, format);
    };
    expect_resident_once(tied, {{"table", bytes}}, {{"tokens", Tensor({1030, 0, -20}, {3})}}, 2e-2);
  }
}

/// Small numbers, with a period that no row or panel has. They are quick to make, and as f16 or f32 they are finite.
Tensor repeating(const TensorType& type) {
  constexpr size_t kPeriod = 4099;
  const Tensor tensor = Tensor::empty(type.shape, type.dtype);
  auto* bytes = static_cast<uint8_t*>(tensor.mutable_raw());
  for (size_t i = 0; i < tensor.byte_count(); ++i) bytes[i] = 32 + i % kPeriod * 7 % 31;
  return tensor;
}

void expect_same_in_pieces(const TensorType& type, const std::function<Value(const Value&, const Value&)>& product) {
  const Weights head{{"head", repeating(type)}};
  const auto layer = [=](Graph& graph) {
    return product(graph.constant(Tensor::normal({2, kWidth}, 1)) * graph.input("x", {}),
                   graph.param("head", type.shape, type.dtype));
  };
  const Func model = with_copies(layer, head), watched = with_copies(layer, head);
  const void* address = watched.graph().params()[0].value.raw();  // so this one is packed whole
  const Feeds feeds{{"x", {1}}};
  EXPECT_TRUE(same_data(model.run_on(Device::Cpu, feeds)[0], watched.run_on(Device::Cpu, feeds)[0]));
  EXPECT_EQ(std::memcmp(address, head.at("head").raw(), type.byte_count()), 0);
  expect_intact(model.graph(), head);
}

TEST_F(Residence, OfWeightsThatArePackedInPieces) {
  constexpr int64_t kMany = 16411, kBlockBytes = kWidth / 32 * 34;
  expect_same_in_pieces({{kWidth, kMany}, DType::F32}, [](auto& x, auto& w) { return matmul(x, w); });
  expect_same_in_pieces({{kMany, kWidth}, DType::F16},
                        [](auto& x, auto& w) { return matmul(x, transpose(cast(w, DType::F32))); });
  expect_same_in_pieces({{kMany, kBlockBytes}, DType::U8},
                        [](auto& x, auto& w) { return quantized_matmul(x, w, BlockFormat::Q8_0); });
  expect_same_in_pieces({{kWidth, 2 * kMany}, DType::I8},
                        [](auto& x, auto& w) { return integer_matmul({cast(x * 10, DType::I8)}, {w}); });
}

TEST_F(Residence, HoldsForMoreSignaturesAndStores) {
  const Meter meter(weights);
  const Func model = fresh_model();
  for (const int64_t count : {1, 2, 50}) model.run_on(Device::Cpu, rows(count));
  const CompiledGraph compiled = Session(Device::Cpu).compile(model.graph(feeds));
  EXPECT_TRUE(same_data(compiled.run(feeds)[0], expected));
  EXPECT_NEAR(meter.copies(), 1, 0.15);
  for_each_device([&](Device device) { EXPECT_TRUE(close(model.run_on(device, feeds)[0], expected)); });
  const Func changed = model.with_param("down", weights.at("up"));
  EXPECT_TRUE(same_data(result_of(changed),
                        result_of(with_copies(two_layers, {{"up", weights.at("up")}, {"down", weights.at("up")}}))));
}

TEST_F(Residence, AWeightOutlivesItsModelAndTheCache) {
  const Meter meter(weights);
  {
    Graph graph;
    {
      const Func model = fresh_model();
      result_of(model);
      clear_cache();
      EXPECT_TRUE(same_data(result_of(model), expected));
      graph = model.graph(feeds);
    }
    EXPECT_NEAR(meter.copies(), 1, 0.15);
    for (const Graph::Param& param : graph.params())
      EXPECT_TRUE(std::ranges::equal(param.value.data<float>(), weights.at(param.name).data<float>()));
    EXPECT_EQ(meter.copies(), 1);  // the packed forms have gone
  }
  EXPECT_EQ(meter.copies(), 0);
}

TEST_F(Residence, SavingGivesTheSameBytesAndKeepsNothing) {
  const std::vector<std::byte> saved = to_onnx(fresh_model()), tensors = to_safetensors({weights});
  const Meter meter(weights);
  const Func model = load_onnx(saved);
  const std::vector<std::byte> before = to_onnx(model);
  result_of(model);
  EXPECT_EQ(to_onnx(model), before);
  TensorFile file;
  const Graph graph = model.graph(feeds);
  for (const Graph::Param& param : graph.params()) file.tensors[param.name] = param.value;
  EXPECT_EQ(to_safetensors(file), tensors);
  EXPECT_EQ(to_npz(file), to_npz({weights}));
  EXPECT_NEAR(meter.copies(), 1, 0.15);
}

TEST_F(Residence, TrainingStartsFromTheSameWeights) {
  const auto checkpoint_from = [&](const Func& model, int64_t rank) {
    Trainer trainer(model, mse_loss("y"), SGD{.lr = 0.1}, {.device = Device::Cpu, .lora = {rank}});
    for (int step = 0; step < 2; ++step) trainer.step({feeds[0], {"y", Tensor::normal({2, kWidth}, 4)}});
    return trainer.save_checkpoint();
  };
  for (const int64_t rank : {0, 2}) {
    const std::vector<std::byte> wanted = checkpoint_from(fresh_model(), rank);
    const Meter meter(weights);
    const Func model = fresh_model();
    result_of(model);
    EXPECT_EQ(checkpoint_from(model, rank), wanted);
    EXPECT_TRUE(same_data(result_of(model), expected));
    EXPECT_NEAR(meter.copies(), 1, 0.15);
  }
}

TEST_F(Residence, ThreadsMayReadAWeightWhileOthersPackIt) {
  for (int round = 0; round < 10; ++round) {
    const Func model = fresh_model();
    const Graph graph = model.graph(feeds);
    const auto read = [&] { expect_intact(graph, weights); };
    const auto pin = [&] {
      EXPECT_TRUE(std::ranges::equal(graph.params()[0].value.data<float>(), weights.at("up").data<float>()));
    };
    const auto run = [&] { EXPECT_TRUE(same_data(result_of(model), expected)); };
    const auto compile = [&] { EXPECT_TRUE(same_data(Session(Device::Cpu).compile(graph).run(feeds)[0], expected)); };
    std::vector<std::future<void>> tasks;
    for (const auto& task : std::vector<std::function<void()>>{run, read, compile, read, pin})
      tasks.push_back(std::async(std::launch::async, task));
  }
}

TEST_F(Residence, AForkedChildHasTheWeights) {
  const Func model = fresh_model();
  result_of(model);
  const Tensor up = model.graph(feeds).params()[0].value;
  const pid_t child = fork();
  if (child == 0) _exit(same_data(up, weights.at("up")) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Residence, ChangingTheFilesAfterLoadingDoesNoHarm) {
  const std::vector<std::byte> saved = to_onnx(fresh_model());
  const auto one_file = [&] {
    write_file(folder / "model", saved);
    return load_onnx(folder / "model");
  };
  const auto external_data = [&] {
    onnx::write_model(onnx::read_model({{saved}}), folder / "model", 10000);
    return load_onnx(folder / "model");
  };
  const auto safetensors = [&] {
    write_file(folder / "model", to_safetensors({weights}));
    return Func("model", two_layers).with_params(load_tensors(folder / "model").feeds());
  };
  for (const auto& load : std::vector<std::function<Func()>>{one_file, external_data, safetensors}) {
    const Meter meter(weights);
    const Func model = load();
    EXPECT_TRUE(same_data(result_of(model), expected));
    for (const fs::path& file : fs::directory_iterator(folder / "")) {
      const uintmax_t size = fs::file_size(file);
      fs::resize_file(file, 0);
      fs::resize_file(file, size / 2);
      fs::remove(file);
    }
    EXPECT_NEAR(meter.copies(), 1, 0.15);
    expect_intact(model.graph(feeds), weights);
  }
}

TEST_F(Residence, OfMappedWeights) {
  save_tensors({weights}, folder / "weights.safetensors");
  const Meter meter(weights);
  const Func model =
      Func("model", two_layers).with_params(load_tensors(folder / "weights.safetensors", {.map_files = true}).feeds());
  EXPECT_TRUE(same_data(result_of(model), expected));
  expect_intact(model.graph(feeds), weights);
  EXPECT_NEAR(meter.copies(), 1, 0.15);
}

TEST_F(Residence, OfATiedWeightThatTheFileStoresTwice) {
  const Tensor up = weights.at("up");
  const std::vector<std::byte> saved = to_onnx(with_copies(two_layers, {{"up", up}, {"down", up}}));
  const Meter meter(weights);
  const Func model = load_onnx(saved);
  EXPECT_NEAR(meter.copies(), 0.5, 0.05);
  for (const onnx::StoredTensor& tensor : onnx::read_model({{to_onnx(model)}}).graph.initializers)
    EXPECT_TRUE(same_data(tensor.value, up));
}

TEST_F(Residence, PartsOfAFileMayOverlap) {
  const Tensor numbers = Tensor::normal({1 << 17}, 1);
  const Bytes bytes = std::as_bytes(numbers.data<float>());
  write_file(folder / "data", bytes);
  FileParts file(read_file(folder / "data"), true);
  constexpr size_t kQuarter = 1 << 17;
  std::map<size_t, Tensor> parts;  // by offset
  for (const size_t offset : {size_t{0}, kQuarter + 1, kQuarter / 2, 3 * kQuarter, 3 * kQuarter - 8})
    parts[offset] = file.take(file.bytes().subspan(offset, kQuarter), {{kQuarter / 4}, DType::F32});
  const auto layer = [](Graph& graph) {
    return matmul(graph.input("x", {2, kWidth}), graph.param("w", {kWidth, 128}));
  };
  for (const auto& [offset, part] : parts) {
    result_of(Func("layer", layer).with_param("w", part.reshape({kWidth, 128})));
    for (const auto& [other_offset, other] : parts)
      EXPECT_EQ(std::memcmp(Stowage::lease(other).raw(), &bytes[other_offset], kQuarter), 0);
  }
}

}  // namespace
}  // namespace cotan::testing
