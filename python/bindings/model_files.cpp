// Opening models as they are published.
#include <cotan/model_family.h>
#include <cotan/models.h>

#include "downloads.h"

namespace bindings {

void bind_model_files(nb::module_& module) {
  module.def(
      "load_model",
      [](Like<Path> path, const std::optional<Like<Path>>& adapter, Like<Strings> trainable, bool map_files,
         Like<Strings> ignored_settings, Like<Strings> outputs) {
        return without_gil(load_model, model_path(path),
                           ModelOptions{*trainable, map_files, *ignored_settings, adapter_path(adapter), *outputs});
      },
      "path"_a, nb::kw_only(), "adapter"_a = nb::none(), "trainable"_a = nb::tuple(), "map_files"_a = false,
      "ignored_settings"_a = nb::tuple(), "outputs"_a = nb::tuple(),
      "Opens an ONNX file, a GGUF file, a folder of Hugging Face or of ONNX Runtime GenAI, or \"hf:OWNER/NAME\".\n"
      "A family or a setting that cotan lacks is refused by name, unless it is among `ignored_settings`.\n"
      "`adapter` has LoRA's updates for it: a folder in PEFT's layout, or a GGUF file.\n"
      "`outputs` cuts it at these tensors, as in `load_onnx`.");
  module.def(
      "model_family", [](Like<Path> folder) { return model_family(*folder); }, "folder"_a,
      "The family of a Hugging Face folder, such as \"llama\", from its config.json alone.\n"
      "It raises as `load_model` would for a family, a quantization or a setting's value.");
}

}  // namespace bindings
