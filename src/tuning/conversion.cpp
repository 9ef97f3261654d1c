// Opens a model as what it is, and saves it again.
#include "cotan/onnx.h"
#include "cotan/pipeline.h"
#include "ir/fail.h"
#include "models/decoder_design.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;
using models::ModelKind;

void require_other_file(const fs::path& model, const fs::path& output) {
  for (const fs::path& read : gguf_parts(model)) {
    for (const fs::path& written : gguf_parts(output)) {
      std::error_code unless_both_exist;
      require(!equivalent(read, written, unless_both_exist), "cannot convert {} over itself; name another {}",
              read.string(), is_directory(read) ? "folder" : "file");
    }
  }
}

/// Whether the decoder's builder makes it.
bool has_design(const fs::path& model, ModelKind kind) {
  if (kind != ModelKind::Folder) return kind == ModelKind::Gguf;
  return std::ranges::count(models::decoder_families(), models::read_config(model).text("model_type")) > 0;
}

}  // namespace

std::vector<std::string> convert_model(const fs::path& model, const fs::path& output, const SaveOptions& options,
                                       const std::vector<std::string>& ignored_settings, const fs::path& adapter) {
  const ModelKind kind = models::kind_of_model(model);
  require_other_file(kind == ModelKind::OnnxFolder ? models::find_onnx_model(model) : model, output);
  const ModelOptions mapped{.map_files = true, .ignored_settings = ignored_settings, .adapter = adapter};
  if (has_design(model, kind)) return save_language_model(load_language_model(model, mapped), output, options);

  const Pipeline other = load_pipeline(model, mapped);
  if (output.extension() == ".gguf")
    fail(ErrorKind::Unsupported, "{}: only a decoder in safetensors or GGUF can be written as a GGUF model",
         model.string());
  require(!options.dtype, "{}: only a decoder in safetensors or GGUF can be given another type", model.string());
  return save_pipeline(other, output, options);
}

}  // namespace cotan
