// Writing models as GGUF, as ONNX and as folders.
#include <cotan/conversion.h>
#include <nanobind/stl/filesystem.h>

#include "downloads.h"

namespace bindings {
namespace {

SaveOptions to_options(const std::optional<Like<DType>>& dtype, const std::optional<std::string>& quantize) {
  return {.dtype = dtype ? std::optional(**dtype) : std::nullopt, .quantize = quantize.value_or("")};
}

}  // namespace

void bind_conversion(nb::module_& module) {
  module.def(
      "save_language_model",
      [](const LanguageModel& model, Like<Path> path, const std::optional<Like<DType>>& dtype,
         const std::optional<std::string>& quantize) {
        return without_gil(save_language_model, model, *path, to_options(dtype, quantize));
      },
      "model"_a, "path"_a, nb::kw_only(), "dtype"_a = nb::none(), "quantize"_a = nb::none(),
      "Writes .gguf, .onnx or a folder, with the model's present parameters, tokenizer and generation config.\n"
      "`dtype` is that of float matrices, and `quantize`, for GGUF, is such as \"q4_k_m\". Gives remarks for the "
      "user.");
  module.def(
      "check_saving_language_model",
      [](const LanguageModel& model, Like<Path> path, const std::optional<Like<DType>>& dtype,
         const std::optional<std::string>& quantize) {
        without_gil(check_saving_language_model, model, *path, to_options(dtype, quantize));
      },
      "model"_a, "path"_a, nb::kw_only(), "dtype"_a = nb::none(), "quantize"_a = nb::none(),
      "Raises what `save_language_model` would for this path and this kind of model, and writes nothing.");
  module.def(
      "convert_model",
      [](Like<Path> model, Like<Path> output, const std::optional<Like<DType>>& dtype,
         const std::optional<std::string>& quantize, Like<Strings> ignored_settings,
         const std::optional<Like<Path>>& adapter) {
        return without_gil(convert_model, model_path(model), *output, to_options(dtype, quantize), *ignored_settings,
                           adapter_path(adapter));
      },
      "model"_a, "output"_a, nb::kw_only(), "dtype"_a = nb::none(), "quantize"_a = nb::none(),
      "ignored_settings"_a = nb::tuple(), "adapter"_a = nb::none(),
      "As `save_language_model`, for whatever `load_model` opens. Only a decoder can become a GGUF file.\n"
      "`adapter` is merged into it.");
}

}  // namespace bindings
