// What a pipeline adds to an adapter: its task, the parameters that its base lacks, and its preprocessing.
#include "tuning/adapters.h"

#include <utility>

#include "cotan/output_files.h"
#include "formats/gguf/format.h"
#include "ir/graph_state.h"
#include "models/adapters/applying.h"
#include "models/decoder_layers.h"
#include "models/language_model_state.h"
#include "tuning/description.h"
#include "tuning/pipeline_state.h"
#include "tuning/wrappers.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;
using models::AdapterBase;
using State = Pipeline::State;
using Source = State::Source;

AdapterBase base_of(const Pipeline& pipeline) {
  const State& state = pipeline.state();
  if (state.source == Source::Decoder && state.language_model.valid())
    return {state.model, pipeline.language_model().state().programs.decoder().network->design};
  return {state.model, state.source == Source::Onnx ? models::outline_of_onnx(state.origin) : std::nullopt};
}

/// As PEFT calls it, which has no name for models of pictures.
std::string task_of(const Pipeline& pipeline, const AdapterBase& base) {
  if (pipeline.is_decoder()) return "CAUSAL_LM";
  if (!find_input(base.graph, "input_ids")) return "";
  const Graph::Output& output = base.graph.outputs()[0];
  if (output.name == tuning::kEmbeddingOutput || output.name == "last_hidden_state") return "FEATURE_EXTRACTION";
  if (!base.site("classifier") && !base.site("classifier.out_proj")) return "";
  return base.graph.type(output.id).shape.rank() == 2 ? "SEQ_CLS" : "TOKEN_CLS";
}

/// Adds what the model that was trained has and its files lack: a new head, and an earlier adapter's tensors.
LoraAdapter completed(LoraAdapter adapter, const State& state, const AdapterBase& base) {
  std::set<std::string> names = state.given_params;
  names.insert(state.new_params.begin(), state.new_params.end());
  for (const std::string& given : names) {
    const auto own = base.tensors.find(models::key_of(given));
    if (own == base.tensors.end() || given.ends_with(kUpdateA) || given.ends_with(kUpdateB)) continue;
    const std::string& name = own->second;
    const bool may_have_update = state.given_params.contains(given) && !state.adapter_params.contains(given);
    require(!may_have_update || !adapter.updates.contains(name),
            "the model has been given another \"{}\", which the adapter updates too; save an adapter with the model as "
            "it was before training",
            name);
    adapter.trained.try_emplace(name, base.params.at(name));
  }
  if (state.preprocessing.objective == Objective::Numbers && state.is_standardised && !state.last_layer.empty()) {
    for (const char* part : {".weight", ".bias"})
      adapter.trained.try_emplace(state.last_layer + part, base.params.at(state.last_layer + part));
    tuning::put_in_own_units(adapter.trained, state.last_layer, state.preprocessing.targets);
  }
  return adapter;
}

void check_gguf_output(const fs::path& path) {
  if (const std::optional<FileStamp> stamp = stamp_of(path); stamp && stamp->size > 0) {
    const auto is_adapter = [](const FileContents& file) {
      return gguf::is_gguf(file.bytes) && gguf::is_adapter(gguf::read_outline(file.bytes).metadata);
    };
    expect(read_watched(path, is_adapter),
           "{}: an adapter would replace a file of another kind; choose another name, or remove the file first",
           path.string());
  }
  check_output(path, {FileKind::Tensors});
}

void check_request(const State& state, const AdapterBase& base, const fs::path& path) {
  if (!base.unnamed.empty()) {
    fail(ErrorKind::Unsupported,
         "an adapter names modules, and \"{}\" does not say which has the weight \"{}\"; save the whole model instead",
         base.name, base.unnamed[0]);
  }
  for (const auto& [name, value] : base.params) {
    if (name.ends_with(kUpdateA) && state.source == Source::Onnx && !state.given_params.contains(name)) {
      fail(ErrorKind::Unsupported,
           "\"{}\" has the update \"{}\" in its file already; make an adapter from the original model", base.name,
           name);
    }
  }
  if (state.source != Source::Encoder && !state.new_params.empty()) {
    fail(ErrorKind::Unsupported,
         "an adapter can bring a new head only to an encoder's folder, and only the one that Transformers gives it; "
         "save the whole of \"{}\" instead (--output)",
         base.name);
  }
  if (path.extension() == ".gguf") {
    models::require_gguf_architecture(base);
    return check_gguf_output(path);
  }
  require(!models::names_a_file(path), "{}: an adapter is a .gguf file, or a folder in PEFT's layout", path.string());
  models::require_peft_terms(base);
  models::check_folder(path, state.origin, models::kAdapterWeights);
}

/// What Transformers takes a head for, when nothing says more.
void assume_labels(int64_t outputs, Preprocessing& preprocessing) {
  preprocessing.objective = outputs == 1 ? Objective::Numbers : Objective::Classes;
  preprocessing.is_multi_label = false;
  preprocessing.labels.clear();
  preprocessing.targets.clear();
  if (outputs == 1) return preprocessing.targets.push_back({"LABEL_0"});
  for (int64_t index = 0; index < outputs; ++index) preprocessing.labels.push_back(fmt::format("LABEL_{}", index));
}

int64_t output_count(const Preprocessing& preprocessing) {
  if (preprocessing.objective == Objective::Classes) return std::ssize(preprocessing.labels);
  return preprocessing.objective == Objective::Numbers ? std::ssize(preprocessing.targets) : 0;
}

/// With the head and the preprocessing that the adapter brings, but not yet with its parameters.
Pipeline prepared_for(const models::AdapterFile& adapter, State state) {
  Preprocessing& preprocessing = state.preprocessing;
  int64_t outputs = output_count(preprocessing);
  const bool is_encoder = state.source == Source::Encoder;
  // Only an encoder's head is saved in its own units. Any other gives what it was trained to, unless its base knew
  // them.
  const bool gives_own_units = is_encoder || !state.is_standardised;
  if (const auto head = is_encoder ? classifier_for(adapter, state.model, state.origin) : std::nullopt) {
    const int64_t brought = adapter.trained.at(head->last_layer + ".weight").shape()[0];
    if (std::exchange(outputs, brought) != brought) assume_labels(brought, preprocessing);
    state.model = head->func;
    state.architecture = head->architecture;
    state.last_layer = head->last_layer;
  }
  if (adapter.architecture.empty())
    tuning::read_description(tuning::description_in(adapter.origin), adapter.origin, preprocessing);
  const int64_t named = output_count(preprocessing);
  expect(named == 0 || named == outputs || (outputs == 0 && !is_encoder),
         "{}: it names {} labels or targets, but gives the model a head for {}", adapter.origin, named, outputs);
  state.is_standardised = preprocessing.objective != Objective::Numbers || !gives_own_units;
  const Pipeline prepared = std::move(state).finish();
  return prepared.preprocessing().objective == Objective::Pairs ? prepared.suited_to(prepared.preprocessing())
                                                                : prepared;
}

}  // namespace

void check_saving_adapter(const Pipeline& model, const fs::path& path) {
  check_request(model.state(), base_of(model), path);
}

void save_adapter(const LoraAdapter& adapter, const Pipeline& model, const fs::path& path) {
  const State& state = model.state();
  const AdapterBase base = base_of(model);
  check_request(state, base, path);
  const models::AdapterFile file = models::adapter_file(completed(adapter, state, base), base, task_of(model, base));
  if (path.extension() == ".gguf") return save_gguf(models::to_gguf_adapter(file, base), path);
  models::FolderContents contents = models::to_peft(file, base, state.origin);
  if (!model.is_decoder()) contents.files.merge(tuning::describe(state.preprocessing));
  models::write_folder(std::move(contents), path, state.origin);
}

Pipeline tuning::with_adapter(const Pipeline& base, const ModelOptions& options) {
  models::AdapterFile adapter = models::read_adapter(options.adapter, options.ignored_settings);
  const Pipeline prepared = prepared_for(adapter, base.state());
  State state =
      prepared.with_params(adapter_params(std::move(adapter), base_of(prepared), options.ignored_settings)).state();
  state.adapter_params = state.given_params;
  return Pipeline(std::make_shared<State>(std::move(state)));
}

}  // namespace cotan
