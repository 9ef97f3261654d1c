// Each reader, and import and compile after it.
#include "fuzz/targets.h"

#include <fstream>
#include <map>

#include "cotan/cotan.h"
#include "cotan/models.h"
#include "formats/file.h"
#include "ir/host_memory.h"
#include "models/generation_config.h"

namespace cotan::fuzz {
namespace {

constexpr int64_t kDynamicSize = 2;
constexpr int64_t kMostRunElements = 1 << 12;  // a model may be slow by right, so only one with small tensors is run

/// Does each thing whatever became of those before it.
void attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw;
  }
}

void npy(Bytes bytes) { to_npy(load_npy(bytes)); }
void npz(Bytes bytes) { to_npz(load_tensors(bytes)); }
void safetensors(Bytes bytes) { to_safetensors(load_tensors(bytes)); }

/// What is read must decode, and be written so that it reads the same.
void gguf(Bytes bytes) {
  const GgufFile file = load_gguf(bytes);
  file.to_tensors();
  const std::vector<std::byte> written = to_gguf(file);
  if (to_gguf(load_gguf(written)) != written) throw Error(ErrorKind::Internal, "a GGUF file changed in a round trip");
}

void onnx(Bytes bytes) { load_onnx(bytes); }

/// A configuration, an index and the one shard that it can name, with a zero byte after each of the first two.
void folder(Bytes bytes) {
  static const ScratchFolder scratch(std::filesystem::temp_directory_path());
  std::string_view rest = text_of(bytes);
  for (const char* name : {"config.json", "model.safetensors.index.json"}) {
    const size_t end = std::min(rest.find('\0'), rest.size());
    std::ofstream(scratch / name, std::ios::binary) << rest.substr(0, end);
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
  std::ofstream(scratch / "shard", std::ios::binary) << rest;
  attempt([] { models::read_generation_config(scratch / "", {}); });
  const Func model = load_model(scratch / "");
  verify(model.graph({}, {{"batch", kDynamicSize}, {"sequence", kDynamicSize}}));
}

/// seeds.py saves the checkpoint of this trainer.
void checkpoint(Bytes bytes) {
  static const Func model("layer",
                          [](Graph& g) { return g.input("x", {Dim("batch"), 2}) * g.param("w", Tensor::zeros({2})); });
  Trainer trainer(model, mse_loss("y"), AdamW{}, {.device = Device::Reference});
  trainer.load_checkpoint(bytes);
  trainer.step({{"x", Tensor::full({4, 2}, 1)}, {"y", Tensor::full({4, 2}, 1)}});
}

bool is_quick(const Graph& graph) {
  const auto is_small = [](const TensorType& type) { return type.shape.element_count() <= kMostRunElements; };
  return std::ranges::all_of(graph.nodes(),
                             [&](const Node& node) { return std::ranges::all_of(node.results, is_small); });
}

void compile(Bytes bytes) {
  const Func model = load_onnx(bytes);
  Feeds feeds;
  Names floats;
  for (const InputSpec& input : model.inputs()) {
    Ints shape;
    for (const Dim& dim : input.shape) shape.push_back(dim.is_dynamic ? kDynamicSize : dim.size);
    feeds.push_back({input.name, Tensor::full(shape, 1, input.dtype)});
    if (is_float(input.dtype)) floats.emplace_back(input.name);
  }
  const Graph forward = model.graph(feeds);
  const auto compile_and_run = [&](const Graph& graph) {
    const CompiledGraph compiled = Session(Device::Cpu).with_threads(1).compile(graph);
    if (is_quick(graph)) compiled.run(feeds);
  };
  attempt([&] { compile_and_run(forward); });
  attempt([&] { compile_and_run(grad_with_loss(forward, floats)); });
}

struct LittleMemory {
  size_t before = exchange_memory_limit(256 << 20);
  ~LittleMemory() { exchange_memory_limit(before); }
};

}  // namespace

void feed(std::string_view target, Bytes input) {
  static const std::map<std::string_view, void (*)(Bytes)> targets{{"npy", npy},
                                                                   {"npz", npz},
                                                                   {"safetensors", safetensors},
                                                                   {"gguf", gguf},
                                                                   {"checkpoint", checkpoint},
                                                                   {"onnx", onnx},
                                                                   {"compile", compile},
                                                                   {"folder", folder}};
  const LittleMemory little;
  attempt([&] { targets.at(target)(input); });
}

}  // namespace cotan::fuzz
