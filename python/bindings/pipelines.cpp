// Models with their preprocessing.
#include <cotan/pipeline.h>

#include "callbacks.h"
#include "downloads.h"

namespace bindings {

void bind_pipelines(nb::module_& module) {
  nb::class_<Pipeline> pipeline(module, "Pipeline", nb::dynamic_attr(),
                                "A model with all that it needs to take raw data and give answers.\n"
                                "It is immutable, and safe to share between threads.");
  pipeline.def(
      "__init__",
      [](Pipeline* self, const Func& model, const std::optional<Preprocessing>& preprocessing) {
        new (self) Pipeline(model, preprocessing.value_or(Preprocessing()));
      },
      "model"_a, "preprocessing"_a = nb::none(), KeepsCallbacks(), "For a model of your own.");
  pipeline.def(
      "func", [](const Pipeline& self) { return self.func(); }, KeepsCallbacks(),
      "Its first output has the scores, the standardised numbers, or the embedding.");
  pipeline.def_prop_ro("preprocessing", [](const Pipeline& self) { return self.preprocessing(); });
  pipeline.def("is_decoder", &Pipeline::is_decoder, ReleasesGil(), "Whether it predicts the next token of a text.");
  pipeline.def("language_model", &Pipeline::language_model, ReleasesGil(),
               "For a `Generator`. Raises unless it is a decoder that generates.");
  pipeline.def("loss", &Pipeline::loss, ReleasesGil(), "What its objective trains.");
  pipeline.def(
      "suited_to",
      [](const Pipeline& self, const Preprocessing& preprocessing, uint64_t seed) {
        return without_gil(&Pipeline::suited_to, self, preprocessing, seed);
      },
      "preprocessing"_a, nb::kw_only(), "seed"_a = 0, KeepsCallbacks(),
      "The model for that objective and those labels. It keeps its head if that suits them, and else gets a new one.");
  pipeline.def("new_params", &Pipeline::new_params, "The parameters that `suited_to` made up, until they are trained.");
  pipeline.def(
      "with_params",
      [](const Pipeline& self, Like<Feeds> values) { return without_gil(&Pipeline::with_params, self, *values); },
      "values"_a, KeepsCallbacks(), "As `Func.with_params`.");
  pipeline.def("__repr__", [](const Pipeline& self) { return "<Pipeline '" + self.func().name() + "'>"; });

  module.def(
      "load_pipeline",
      [](Like<Path> path, const std::optional<Like<Path>>& adapter, Like<Strings> trainable, bool map_files,
         Like<Strings> ignored_settings) {
        const ModelOptions options{*trainable, map_files, *ignored_settings, adapter_path(adapter)};
        return without_gil(load_pipeline, model_path(path), options);
      },
      "path"_a, nb::kw_only(), "adapter"_a = nb::none(), "trainable"_a = nb::tuple(), "map_files"_a = false,
      "ignored_settings"_a = nb::tuple(),
      "Opens what `load_model` opens, with the tokenizer, the pictures' settings and the labels in it or beside it.");
  module.def(
      "save_pipeline",
      [](const Pipeline& self, Like<Path> path, const std::optional<Like<DType>>& dtype,
         const std::optional<std::string>& quantize) {
        const SaveOptions options{.dtype = dtype ? std::optional(**dtype) : std::nullopt,
                                  .quantize = quantize.value_or("")};
        return without_gil(save_pipeline, self, *path, options);
      },
      "pipeline"_a, "path"_a, nb::kw_only(), "dtype"_a = nb::none(), "quantize"_a = nb::none(),
      "Writes .onnx, .gguf, or else a folder in Hugging Face's layout, with the preprocessing. Gives remarks.");
  module.def(
      "check_saving", [](const Pipeline& self, Like<Path> path) { without_gil(check_saving, self, *path); },
      "pipeline"_a, "path"_a, "Raises what `save_pipeline` would for this kind of model and this path.");
}

}  // namespace bindings
