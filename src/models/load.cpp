// Hands each kind of model to its reader, and gives it its adapter.
#include "cotan/model_family.h"
#include "cotan/onnx.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "models/adapters/applying.h"
#include "models/decoder_layers.h"
#include "models/encoders/network.h"
#include "models/gguf/loading.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"
#include "runtime/func_state.h"

namespace cotan {
namespace models {
namespace {

namespace fs = std::filesystem;

/// Refuses a family that is neither kind, naming those of both.
bool is_encoder(const Settings& config) {
  const std::vector<std::string> decoders = decoder_families(), encoders = encoder_families();
  std::vector<std::string_view> all(decoders.begin(), decoders.end());
  all.insert(all.end(), encoders.begin(), encoders.end());
  return config.choice("model_type", all) >= decoders.size();
}

Weights open_weights(const fs::path& folder, const Settings& config, const ModelOptions& options) {
  config.require_all_known(options.ignored_settings);
  Weights weights = Weights::open(folder, options);
  for (const std::string& name : options.trainable)  // all its floats are
    require(weights.has(name), "{} has no tensor \"{}\"; {}", folder.string(), name, suggest(name, weights.names()));
  return weights;
}

Decoder load_folder_decoder(const fs::path& folder, const Settings& config, const ModelOptions& options) {
  require(!is_encoder(config), "{} is an encoder, of the family {}, and generates no text", folder.string(),
          config.text("model_type"));
  if (exists(folder / "modules.json")) {
    fail(ErrorKind::Unsupported, "{}: cotan has sentence-transformers' modules only behind an encoder",
         folder.string());
  }
  DecoderDesign design = design_decoder(config);
  Weights weights = open_weights(folder, config, options);
  return build_decoder(std::move(design), weights);
}

Func load_encoder(const fs::path& folder, const Settings& config, const ModelOptions& options) {
  const EncoderDesign design = design_encoder(config);
  Weights weights = open_weights(folder, config, options);
  return build_encoder(design, config, weights, take_sentence_head(folder, design.width, options));
}

Decoder load_base_decoder(const fs::path& path, const ModelOptions& options) {
  switch (kind_of_model(path)) {
    case ModelKind::Folder: return load_folder_decoder(path, read_config(path), options);
    case ModelKind::Gguf: return load_gguf_decoder(path, options);

    case ModelKind::Onnx:
    case ModelKind::OnnxFolder: return load_onnx_decoder(path, options);
  }
  fail(ErrorKind::Unsupported, "{}: cotan cannot generate with this kind of model", path.string());
}

/// It is read before the model, which takes longer.
std::optional<AdapterFile> adapter_in(const ModelOptions& options) {
  if (options.adapter.empty()) return std::nullopt;
  return read_adapter(options.adapter, options.ignored_settings);
}

Func load_other(const fs::path& path, ModelKind kind, const ModelOptions& options) {
  const std::optional<AdapterFile> adapter = adapter_in(options);
  const bool is_folder = kind == ModelKind::Folder;
  const fs::path source = is_folder ? path : find_onnx_model(path);
  Func model = is_folder ? load_encoder(source, read_config(source), options)
                         : load_onnx(source, {options.trainable, options.map_files, options.outputs});
  if (!adapter) return model;
  if (const auto classifier = is_folder ? classifier_for(*adapter, model, source) : std::nullopt)
    model = classifier->func;
  const AdapterBase base(model, is_folder ? std::nullopt : outline_of_onnx(source));
  return Func::State::with_values(model, adapter_params(*adapter, base, options.ignored_settings));
}

}  // namespace

Decoder load_decoder(const fs::path& path, const ModelOptions& options) {
  require(options.outputs.empty(), "a language model cannot be cut; open it with load_model");
  const std::optional<AdapterFile> adapter = adapter_in(options);
  Decoder decoder = load_base_decoder(path, options);
  if (!adapter) return decoder;
  const AdapterBase base(decoder.whole,
                         decoder.network ? decoder.network->design : outline_of_onnx(find_onnx_model(path)));
  const Feeds params = adapter_params(*adapter, base, options.ignored_settings);
  for (Func* func : {&decoder.whole, &decoder.step}) *func = Func::State::with_values(*func, params);
  return decoder;
}

}  // namespace models

std::string model_family(const std::filesystem::path& folder) {
  const models::Settings config = models::read_config(folder);
  return models::is_encoder(config) ? models::design_encoder(config).family : models::design_decoder(config).family;
}

Func load_model(const std::filesystem::path& path, const ModelOptions& options) {
  using models::ModelKind;
  const ModelKind kind = models::kind_of_model(path);
  const bool is_decoder =
      kind == ModelKind::Gguf || (kind == ModelKind::Folder && !models::is_encoder(models::read_config(path)));
  ModelOptions whole = options;
  whole.outputs.clear();
  const Func model = is_decoder ? models::load_decoder(path, whole).whole : models::load_other(path, kind, options);
  const bool is_cut_now = !options.outputs.empty() && (is_decoder || kind == ModelKind::Folder);
  return is_cut_now ? model.with_outputs(options.outputs) : model;
}

}  // namespace cotan
