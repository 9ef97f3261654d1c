// Hands each kind of model to its reader.
#include "cotan/model_family.h"
#include "cotan/onnx.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "models/decoder_design.h"
#include "models/encoders/network.h"
#include "models/gguf/loading.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"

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

Func load_folder(const fs::path& folder, const ModelOptions& options) {
  const Settings config = read_config(folder);
  if (!is_encoder(config)) return load_folder_decoder(folder, config, options).whole;
  const EncoderDesign design = design_encoder(config);
  Weights weights = open_weights(folder, config, options);
  return build_encoder(design, config, weights, take_sentence_head(folder, design.width, options));
}

}  // namespace

Decoder load_decoder(const fs::path& path, const ModelOptions& options) {
  switch (kind_of_model(path)) {
    case ModelKind::Folder: return load_folder_decoder(path, read_config(path), options);
    case ModelKind::Gguf: return load_gguf_decoder(path, options);

    case ModelKind::Onnx:
    case ModelKind::OnnxFolder: return load_onnx_decoder(path, options);
  }
  fail(ErrorKind::Unsupported, "{}: cotan cannot generate with this kind of model", path.string());
}

}  // namespace models

std::string model_family(const std::filesystem::path& folder) {
  const models::Settings config = models::read_config(folder);
  return models::is_encoder(config) ? models::design_encoder(config).family : models::design_decoder(config).family;
}

Func load_model(const std::filesystem::path& path, const ModelOptions& options) {
  using models::ModelKind;
  switch (models::kind_of_model(path)) {
    case ModelKind::Folder: return models::load_folder(path, options);
    case ModelKind::Gguf: return models::load_gguf_decoder(path, options).whole;

    case ModelKind::OnnxFolder:
    case ModelKind::Onnx: break;
  }
  return load_onnx(models::find_onnx_model(path), {.trainable = options.trainable, .map_files = options.map_files});
}

}  // namespace cotan
