// Each reader, and import and compile after it.
#include "fuzz/targets.h"

#include <fstream>
#include <map>

#include "cotan/cotan.h"
#include "cotan/models.h"
#include "cotan/pictures.h"
#include "cotan/stages.h"
#include "data/picture_formats.h"
#include "data/table_writer.h"
#include "formats/file.h"
#include "formats/tensor_formats.h"
#include "ir/host_memory.h"
#include "models/adapters/applying.h"
#include "models/decoder.h"
#include "models/generation_config.h"
#include "models/gguf/architectures.h"
#include "models/gguf/loading.h"
#include "text/gguf_tokenizer.h"
#include "text/tokenizer_json.h"
#include "tuning/description.h"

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
/// An npy file for an input that takes strings.
void strings(Bytes bytes) { npy_of_strings(read_npy({bytes}, true)); }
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

void decoder(Bytes bytes) {
  const Func model = models::gguf_decoder(load_gguf(bytes), "the input", {}).whole;
  verify(model.graph({}, {{"batch", kDynamicSize}, {"sequence", kDynamicSize}}));
}

/// seeds.py saves adapters for a model of these sizes.
models::AdapterBase tiny_llama() {
  const models::DecoderDesign design = models::design_decoder(models::Settings::parse(
      R"({"model_type": "llama", "vocab_size": 4, "hidden_size": 16, "intermediate_size": 1, "num_hidden_layers": 1,
          "num_attention_heads": 2, "tie_word_embeddings": true})",
      "the base"));
  std::map<std::string, models::StoredTensor> tensors;
  for (const models::TensorPlace& place : places_of(design, models::architecture_named("llama")))
    tensors[place.parameter] = {Tensor::full(place.shape, 1).frozen()};
  models::Weights weights(std::move(tensors), "the base");
  return {build_decoder(design, weights).whole, design};
}

/// A GGUF adapter. Or PEFT's configuration, a zero byte and its tensors.
void adapter(Bytes bytes) {
  static const ScratchFolder scratch(std::filesystem::temp_directory_path());
  static const models::AdapterBase base = tiny_llama();
  const std::string_view input = text_of(bytes);
  const size_t end = std::min(input.find('\0'), input.size());
  std::ofstream(scratch / models::kAdapterConfig, std::ios::binary) << input.substr(0, end);
  std::ofstream(scratch / models::kAdapterWeights, std::ios::binary) << input.substr(std::min(end + 1, input.size()));
  adapter_params(
      input.starts_with("GGUF") ? models::read_gguf_adapter(load_gguf(bytes)) : models::read_adapter(scratch / "", {}),
      base, {});
}

/// Every token that a text gets must be in the vocabulary, and whatever is decoded must be UTF-8.
void use(const Tokenizer& tokenizer, std::string_view text) {
  for (const bool parses : {false, true}) {
    Tokens tokens =
        tokenizer.encode_pair(text, "It's  12 \u00C9\u0323 \u6771\n<s>", {.parse_special_tokens = parses}).tokens;
    if (std::ranges::any_of(tokens, [&](int32_t token) { return token < 0 || token >= tokenizer.size(); }))
      throw Error(ErrorKind::Internal, "a token is outside the vocabulary");
    tokens.insert(tokens.end(), {3, 2, 1, 0, tokenizer.size() - 1});
    text::require_utf8(tokenizer.decode(tokens, {.skip_special_tokens = parses}), "a decoded text",
                       ErrorKind::Internal);
  }
  GgufMetadata metadata;
  if (tokenizer.size() <= kMostRunElements) add_tokenizer(metadata, tokenizer, tokenizer.size());
}

Tokenizer tokenizer_from_json(std::string_view json) {
  return text::make_tokenizer(text::read_tokenizer_json(text::JsonDocument(json).root()), {});
}

/// A GGUF file. Or a tokenizer.json, a zero byte and a text.
void tokenizer(Bytes bytes) {
  const std::string_view input = text_of(bytes);
  if (input.starts_with("GGUF")) return use(tokenizer_from_gguf(load_gguf(bytes).metadata), "a b");
  const size_t end = std::min(input.find('\0'), input.size());
  use(tokenizer_from_json(input.substr(0, end)), input.substr(std::min(end + 1, input.size())));
}

/// The template cannot take the special token from a message.
void chat(Bytes bytes) {
  static const Tokenizer plain = tokenizer_from_json(R"({"model": {"vocab": {"a": 0}, "merges": []},
      "added_tokens": [{"id": 1, "content": "<\ue000>", "special": true}]})");
  const std::vector<Message> messages{
      {"system", " a\n"}, {"user", "<\uE000> \u00DF"}, {"assistant", "<think>a</think>"}};
  const ChatOptions options{.variables = {{"tools", R"([{"name": "f", "parameters": {"a": [1, 2.5, null]}}])"}}};
  const Tokenizer tokenizer = plain.with_chat_template(std::string(text_of(bytes)));
  text::require_utf8(tokenizer.render_chat(messages, options), "a prompt", ErrorKind::Internal);
  const bool may_spell_it =
      text_of(bytes).find("\uE000") != text::kNowhere || text_of(bytes).find('\\') != text::kNowhere;
  if (std::ranges::count(tokenizer.encode_chat(messages, options), 1) > 0 && !may_spell_it)
    throw Error(ErrorKind::Internal, "a message gave a special token");
}

/// An ONNX file, whose pasts are joined.
void onnx_decoder(Bytes bytes) {
  static const ScratchFolder scratch(std::filesystem::temp_directory_path());
  std::ofstream(scratch / "config.json") << R"({"max_position_embeddings": 48})";
  std::ofstream(scratch / "model.onnx", std::ios::binary) << text_of(bytes);
  const Func step = models::load_decoder(scratch / "model.onnx", {}).step;
  verify(step.graph({}, {{"batch", kDynamicSize}, {"places", kDynamicSize}, {"", kDynamicSize}}));
}

/// A JPEG or PNG file. Or a preprocessor_config.json, whose settings must be written so that they read the same.
void picture(Bytes bytes) {
  const bool is_settings = text_of(bytes).starts_with('{');
  const PictureSettings settings = is_settings ? PictureSettings::parse(text_of(bytes))
                                               : PictureSettings{.height = 4, .width = 3, .shortest_edge = 5};
  if (PictureSettings::parse(settings.json()) != settings)
    throw Error(ErrorKind::Internal, "a picture's settings changed in a round trip");
  if (settings.height * settings.width > kMostRunElements) return;
  if (!is_settings) data::check_picture(bytes);
  const Tensor pixels = is_settings ? Tensor::full({5, 7, 3}, 9, DType::U8) : data::decode_picture(bytes);
  prepare_picture(pixels, settings);
  prepare_picture(pixels, settings, bytes.size());
}

/// Either of the files that describe a tuned model, which must be written so that they read the same.
void description(Bytes bytes) {
  const std::string text(text_of(bytes));
  const char* name = text.find("objective") == std::string::npos ? "cotan_inputs.json" : "cotan_labels.json";
  Preprocessing first, second;
  tuning::read_description({{name, text}}, "", first);
  tuning::read_description(tuning::describe(first), "", second);
  if (tuning::describe(first) != tuning::describe(second))
    throw Error(ErrorKind::Internal, "a description changed in a round trip");
}

/// A file's extension, a line end, and its contents. Each row must be readable, and is written back.
void table(Bytes bytes) {
  static const ScratchFolder scratch(std::filesystem::temp_directory_path());
  const std::string_view input = text_of(bytes);
  const size_t end = input.find('\n');
  const std::string name = "table." + std::string(input.substr(0, std::min<size_t>(end, 8)));
  if (end == text::kNowhere || name.find('/') != text::kNowhere || !is_table_file(name)) return;
  std::ofstream(scratch / name, std::ios::binary) << input.substr(end + 1);
  const char* encoding = input.substr(end + 1).starts_with('\xFF') ? "utf-16" : "";
  const Table rows = load_table(scratch / name, {.encoding = encoding, .expected = {"a"}});
  for (int64_t index = 0; index < rows.size(); ++index) {
    const std::vector<std::string> cells = rows.row(index);
    if (cells.size() != rows.columns().size()) throw Error(ErrorKind::Internal, "a row has no cell for each column");
    for (size_t column = 0; column < cells.size(); ++column) {
      text::require_utf8(cells[column], "a cell", ErrorKind::Internal);
      attempt([&] { rows.number(cells[column], index, column); });
      attempt([&] { rows.messages(cells[column], index); });
    }
  }
  const auto answer = [](int64_t /*row*/) { return data::Cells{"-0.5"}; };
  for (const char* output : {"output.csv", "output.jsonl"})
    data::write_table(scratch / output, {rows, {{"answer", true}}, rows.size(), answer});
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
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  const StopScope scope([&] { return std::chrono::steady_clock::now() > deadline; });  // a loop may be endless by right
  const Func model = load_onnx(bytes);
  Feeds feeds;
  Names floats;
  for (const InputSpec& input : model.inputs()) {
    Ints shape;
    for (const Dim& dim : input.shape) shape.push_back(dim.is_dynamic ? kDynamicSize : dim.size);
    feeds.push_back({input.name, Tensor::full(shape, 1, input.dtype)});
    if (is_float(input.dtype)) floats.emplace_back(input.name);
  }
  const std::optional<Graph> built = static_graph(model, feeds);  // stages may be slow by right
  if (!built) return;
  const Graph& forward = *built;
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
                                                                   {"strings", strings},
                                                                   {"safetensors", safetensors},
                                                                   {"gguf", gguf},
                                                                   {"checkpoint", checkpoint},
                                                                   {"onnx", onnx},
                                                                   {"compile", compile},
                                                                   {"onnx_decoder", onnx_decoder},
                                                                   {"folder", folder},
                                                                   {"picture", picture},
                                                                   {"decoder", decoder},
                                                                   {"description", description},
                                                                   {"table", table},
                                                                   {"adapter", adapter},
                                                                   {"tokenizer", tokenizer},
                                                                   {"chat", chat}};
  const LittleMemory little;
  attempt([&] { targets.at(target)(input); });
}

}  // namespace cotan::fuzz
