// Saves a pipeline so that other programs can use it too: numbers are in their own units, and labels are where
// Transformers looks for them.
#include "cotan/output_files.h"
#include "formats/onnx/carried_metadata.h"
#include "formats/onnx/export/conversion.h"
#include "formats/onnx/writer.h"
#include "ir/fail.h"
#include "models/encoders/classifier.h"
#include "models/folder_writer.h"
#include "models/merging.h"
#include "runtime/func_state.h"
#include "runtime/update_merging.h"
#include "text/gguf_tokenizer.h"
#include "text/tokenizer_folder.h"
#include "tuning/description.h"
#include "tuning/pipeline_state.h"
#include "tuning/wrappers.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;
using models::json_list;
using models::json_object;
using models::json_text;
using Remarks = std::vector<std::string>;
using State = Pipeline::State;
using Tensors = std::map<std::string, Tensor>;

bool needs_own_units(const State& state) {
  return state.preprocessing.objective == Objective::Numbers && state.is_standardised;
}

void carry_tokenizer(onnx::Model& file, const Tokenizer& tokenizer) {
  const text::TokenizerFiles files = text::files_of(tokenizer);
  onnx::set_properties(file, onnx::kTokenizerPrefix, files);
  if (!files.empty()) return;
  GgufMetadata metadata;
  add_tokenizer(metadata, tokenizer, tokenizer.size());
  onnx::carry(file, metadata);
}

void save_as_onnx(const State& state, const fs::path& path, Remarks& remarks) {
  Preprocessing saved = state.preprocessing;
  Func model = with_updates_merged(state.model, remarks);
  if (needs_own_units(state)) model = tuning::with_output_in_own_units(model, saved.targets);
  model = tuning::with_input_in_own_units(model, saved.number_columns);
  for (NumberColumn& column : saved.number_columns) column = {column.name};

  onnx::Model file = onnx::to_model(model);
  if (saved.tokenizer) carry_tokenizer(file, *saved.tokenizer);
  if (const tuning::Description description = tuning::describe(saved); !description.empty())
    onnx::set_properties(file, tuning::kDescriptionPrefix, description);
  onnx::write_model(file, path);
}

/// What config.json says of a head for classes or numbers.
models::JsonEntries head_config(const State& state) {
  const Preprocessing& preprocessing = state.preprocessing;
  std::vector<std::string> names = preprocessing.labels;
  const char* problem = preprocessing.is_multi_label ? "multi_label_classification" : "single_label_classification";
  if (preprocessing.objective == Objective::Numbers) {
    names = names_of(preprocessing.targets);
    problem = "regression";
  } else if (preprocessing.objective != Objective::Classes) {
    return {};
  }
  models::JsonEntries by_number, by_name;
  for (size_t index = 0; index < names.size(); ++index) {
    by_number[std::to_string(index)] = json_text(names[index]);
    by_name[names[index]] = std::to_string(index);
  }
  models::JsonEntries config{{"id2label", json_object(by_number)},
                             {"label2id", json_object(by_name)},
                             {"num_labels", ""},
                             {"_num_labels", ""},
                             {"problem_type", json_text(problem)}};
  if (!state.architecture.empty()) config["architectures"] = json_list({json_text(state.architecture)});
  return config;
}

/// The files with which sentence-transformers takes the mean over the tokens.
void add_pooling(models::FolderContents& contents, const State& state) {
  const auto module = [](int index, const char* path, const std::string& kind) {
    return json_object({{"idx", std::to_string(index)},
                        {"name", json_text(std::to_string(index))},
                        {"path", json_text(path)},
                        {"type", json_text("sentence_transformers.models." + kind)}});
  };
  const Graph graph = some_graph(state.model);
  contents.files["modules.json"] = json_list({module(0, "", "Transformer"), module(1, "1_Pooling", "Pooling")});
  contents.files["1_Pooling/config.json"] =
      json_object({{"word_embedding_dimension", std::to_string(graph.type(graph.outputs()[0].id).shape[1])},
                   {"pooling_mode_mean_tokens", "true"}});
}

void save_as_folder(const State& state, const fs::path& path, Remarks& remarks) {
  Tensors tensors = models::merged_tensors(state.model, remarks);
  models::add_unread_tensors(state.origin, !state.architecture.empty(), tensors);
  if (needs_own_units(state)) tuning::put_in_own_units(tensors, state.last_layer, state.preprocessing.targets);
  models::FolderContents contents = models::model_folder(state.origin, std::move(tensors), head_config(state));
  if (state.has_new_pooling && !state.preprocessing.pictures) {
    add_pooling(contents, state);
  } else if (state.architecture.empty()) {
    models::add_sentence_modules(contents, state.origin);
  }
  contents.files.merge(tuning::describe(state.preprocessing));
  models::write_folder(std::move(contents), path, state.origin);
}

void check_request(const Pipeline& pipeline, const fs::path& path, const SaveOptions& options) {
  if (pipeline.generates()) return check_saving_language_model(pipeline.language_model(), path, options);
  const State& state = pipeline.state();
  const std::string& name = state.model.name();
  require(path.extension() != ".gguf", "{}: only a language model is saved as GGUF; name an .onnx file{}",
          path.string(), state.source == State::Source::Encoder ? " or a folder" : "");
  require(!options.dtype && options.quantize.empty(),
          "\"{}\" is saved in the types that it has; quantize_onnx (cotan convert --quantize) then makes it smaller",
          name);
  if (path.extension() == ".onnx") return check_output(path, {FileKind::Model});
  require(
      state.source == State::Source::Encoder,
      "{}: Transformers has no class for \"{}\" as it is now, so it cannot be saved as a folder; name an .onnx file",
      path.string(), name);
  models::check_folder(path, state.origin);
}

}  // namespace

void check_saving(const Pipeline& pipeline, const fs::path& path) { check_request(pipeline, path, {}); }

Remarks save_pipeline(const Pipeline& pipeline, const fs::path& path, const SaveOptions& options) {
  check_request(pipeline, path, options);
  if (pipeline.generates()) return save_language_model(pipeline.language_model(), path, options);
  const State& state = pipeline.state();
  Remarks remarks;
  try {
    path.extension() == ".onnx" ? save_as_onnx(state, path, remarks) : save_as_folder(state, path, remarks);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::BadFile) throw;
    fail(error.kind(), "\"{}\" cannot be saved as {}: {}", state.model.name(), path.string(), error.what());
  }
  if (!state.preprocessing.unreadable.empty())
    remarks.push_back("Some of the model's preprocessing is left out: " + state.preprocessing.unreadable);
  return remarks;
}

}  // namespace cotan
