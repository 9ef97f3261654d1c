// Opens a model, and finds its preprocessing: in the file, or in the files that Hugging Face keeps beside it.
#include "cotan/boundary.h"
#include "formats/file.h"
#include "formats/neighbours.h"
#include "formats/onnx/carried_metadata.h"
#include "ir/format.h"
#include "ir/graph_state.h"
#include "models/decoder_design.h"
#include "models/encoders/design.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"
#include "text/gguf_tokenizer.h"
#include "tuning/adapters.h"
#include "tuning/description.h"
#include "tuning/pipeline_state.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;
using models::Settings;
using State = Pipeline::State;
using Source = State::Source;

Settings settings_or_none(const fs::path& file) {
  return stamp_of(file) ? Settings::read(file) : Settings::parse("{}", file);
}

/// A model also runs on tensors, so a part that cannot be read is an error only for whoever needs that.
void try_to_read(Preprocessing& preprocessing, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(kNoTokenizer) == std::string_view::npos)
      preprocessing.unreadable = error.what();
  }
}

/// As many as the model has positions for, or 0.
int64_t most_tokens(const Settings& config) {
  if (std::ranges::count(models::encoder_families(), config.text("model_type", "")) == 0)
    return config.has("max_position_embeddings") ? config.size("max_position_embeddings")
                                                 : config.integer("n_positions", 0);
  const models::EncoderDesign design = models::design_encoder(config);
  const auto* input = std::get_if<models::TokenInput>(&design.input);
  if (!input) return 0;
  return input->positions - (input->counts_past_padding ? input->padding_token.value_or(0) + 1 : 0);
}

void read_text_settings(const fs::path& folder, Preprocessing& preprocessing) {
  const Settings sentences = settings_or_none(folder / "sentence_bert_config.json");
  preprocessing.lowers_case = sentences.flag("do_lower_case", false);
  const double limits[] = {static_cast<double>(most_tokens(settings_or_none(folder / "config.json"))),
                           sentences.real("max_seq_length", 0),
                           settings_or_none(folder / "tokenizer_config.json").real("model_max_length", 0)};
  for (const double limit : limits) {
    const bool is_stated = limit >= 1 && limit <= models::kLargestSize;  // Transformers writes 1e30 for none
    if (is_stated && (preprocessing.max_length == 0 || limit < preprocessing.max_length))
      preprocessing.max_length = static_cast<int64_t>(limit);
  }
}

/// What a published classifier says of itself.
void read_published_labels(const Settings& config, Preprocessing& preprocessing) {
  const std::vector<std::string> classes = config.texts("architectures");
  if (classes.empty() ||
      !(classes[0].ends_with("ForSequenceClassification") || classes[0].ends_with("ForImageClassification")))
    return;
  const Settings names = config.object("id2label");
  const int64_t count = config.has("id2label") ? std::ssize(names.keys()) : config.size("num_labels", 2);
  std::vector<std::string> labels;
  for (int64_t index = 0; index < count; ++index) {
    const std::string key = std::to_string(index);
    labels.push_back(config.has("id2label") ? names.text(key) : "LABEL_" + key);
  }
  const std::string problem = config.text("problem_type", count == 1 ? "regression" : "");
  preprocessing.objective = problem == "regression" ? Objective::Numbers : Objective::Classes;
  preprocessing.is_multi_label = problem == "multi_label_classification";
  if (problem != "regression") {
    preprocessing.labels = std::move(labels);
    return;
  }
  for (const std::string& name : labels) preprocessing.targets.push_back({name});
}

/// The head's outputs, by name.
std::vector<std::string> meanings_of(const Preprocessing& preprocessing) {
  return preprocessing.objective == Objective::Numbers ? names_of(preprocessing.targets) : preprocessing.labels;
}

/// Other tools save over a folder and leave cotan's files there, so config.json has the last word on the labels.
void read_folder(const fs::path& folder, bool takes_labels, Preprocessing& preprocessing) {
  Preprocessing published;
  try_to_read(preprocessing, [&] {
    if (takes_labels) read_published_labels(settings_or_none(folder / "config.json"), published);
  });
  tuning::read_description(tuning::description_in(folder), folder, preprocessing);
  const bool is_pairs = takes_labels && preprocessing.objective == Objective::Pairs && !published.objective;
  if (is_pairs) return;
  preprocessing.is_multi_label = published.is_multi_label;
  if (preprocessing.objective == published.objective && meanings_of(preprocessing) == meanings_of(published)) return;
  preprocessing.objective = published.objective;
  preprocessing.labels = published.labels;
  preprocessing.targets = published.targets;
}

bool takes_tokens(const Func& model) {
  return std::ranges::any_of(model.inputs(),
                             [](const InputSpec& in) { return !is_float(in.dtype) && in.shape.size() == 2; });
}

void read_text_side(State& state) {
  Preprocessing& preprocessing = state.preprocessing;
  if (!takes_tokens(state.model)) return;
  try_to_read(preprocessing, [&] {
    preprocessing.tokenizer = load_tokenizer(state.origin);
    read_text_settings(folder_of_model(state.origin), preprocessing);
  });
}

State open_decoder(const fs::path& path, const ModelOptions& options) {
  const LanguageModel model = load_language_model(path, options);
  State state(model.func(), {.max_length = model.context()});
  state.source = Source::Decoder;
  state.origin = absolute(path);
  state.set_language_model(model);
  try_to_read(state.preprocessing, [&] { state.preprocessing.tokenizer = model.tokenizer(); });
  return state;
}

State open_encoder(const fs::path& folder, const ModelOptions& options) {
  State state(load_model(folder, options), {});
  state.source = Source::Encoder;
  state.origin = absolute(folder);
  read_text_side(state);
  read_folder(folder, /*takes_labels=*/true, state.preprocessing);
  return state;
}

/// A classifier from scikit-learn gives maps from its labels to their probabilities.
void read_labels_of_maps(const Func& model, Preprocessing& preprocessing) {
  for (const Port& port : boundary_of(model).ports) {
    if (port.kind != Port::Kind::Maps || model.outputs().back() != port.name) continue;
    preprocessing.objective = Objective::Classes;
    std::visit(
        [&](const auto& keys) {
          for (const auto& key : keys) preprocessing.labels.push_back(fmt::format("{}", key));
        },
        port.keys);
  }
}

State open_onnx(const fs::path& path, const ModelOptions& options) {
  State state(load_model(path, options), {});
  state.source = Source::Onnx;
  state.origin = absolute(models::find_onnx_model(path));
  Preprocessing& preprocessing = state.preprocessing;
  read_text_side(state);
  if (const auto carried = onnx::carried_by(state.origin); carried && carried->find(onnx::kCarriedContextKey))
    preprocessing.max_length = carried->integer(onnx::kCarriedContextKey);
  if (const auto own = onnx::properties_of(state.origin, tuning::kDescriptionPrefix); !own.empty()) {
    tuning::read_description(own, state.origin, preprocessing);
    return state;
  }
  // The labels beside a file are not those of a head that it was given later.
  const auto is_new = [](const ParamSpec& param) { return param.name.starts_with("new_head"); };
  const fs::path folder = folder_of_model(state.origin);
  read_folder(folder, stamp_of(folder / "config.json") && std::ranges::none_of(state.model.params(), is_new),
              preprocessing);
  if (!preprocessing.objective) read_labels_of_maps(state.model, preprocessing);
  return state;
}

State open(const fs::path& path, const ModelOptions& options) {
  switch (models::kind_of_model(path)) {
    case models::ModelKind::Gguf: return open_decoder(path, options);
    case models::ModelKind::Onnx:
    case models::ModelKind::OnnxFolder: return open_onnx(path, options);
    case models::ModelKind::Folder: break;
  }
  const bool is_decoder =
      std::ranges::count(models::decoder_families(), models::read_config(path).text("model_type", "")) > 0;
  return is_decoder ? open_decoder(path, options) : open_encoder(path, options);
}

}  // namespace

Pipeline load_pipeline(const std::filesystem::path& path, const ModelOptions& options) {
  ModelOptions for_base = options;
  for_base.adapter.clear();
  State state = open(path, for_base);
  state.options = for_base;
  state.is_standardised = state.preprocessing.objective != Objective::Numbers;
  Pipeline base = std::move(state).finish();
  return options.adapter.empty() ? base : tuning::with_adapter(base, options);
}

}  // namespace cotan
