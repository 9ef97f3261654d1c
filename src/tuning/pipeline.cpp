// Pipeline: a model with its preprocessing, and the head and the loss that an objective calls for.
#include <set>

#include "cotan/layers.h"
#include "cotan/nn.h"
#include "ir/fail.h"
#include "models/encoders/classifier.h"
#include "models/language_model_state.h"
#include "models/onnx_decoder.h"
#include "runtime/func_state.h"
#include "train/output_layer.h"
#include "train/output_range.h"
#include "transforms/supplied_inputs.h"
#include "tuning/pipeline_state.h"
#include "tuning/wrappers.h"

namespace cotan {
namespace {

using State = Pipeline::State;
using Source = State::Source;

bool has_head(const Preprocessing& preprocessing) {
  return preprocessing.objective == Objective::Classes || preprocessing.objective == Objective::Numbers;
}

int64_t output_count(const Preprocessing& preprocessing) {
  return preprocessing.objective == Objective::Classes ? preprocessing.labels.size() : preprocessing.targets.size();
}

bool takes_a_past(const Func& model) { return std::ranges::any_of(model.inputs(), is_growing_cache); }

bool looks_like_decoder(const Func& model) {
  return std::ranges::count(model.inputs(), kTokenIds, &InputSpec::name) > 0 &&
         (takes_a_past(model) || std::ranges::count(model.outputs(), "logits") > 0);
}

/// Whether the model gives as many numbers for each sample, and not for each position, and can give the wanted ones.
bool output_suits(const Func& model, const Preprocessing& wanted) {
  const Graph graph = some_graph(model);
  Values outputs;
  for (const Graph::Output& output : graph.outputs()) outputs.push_back(graph.value(output.id));
  const Value& output = outputs[first_trainable_output(outputs)];
  if (output.rank() > 2 || (output.rank() == 2 ? output.shape()[1] : 1) != output_count(wanted)) return false;
  // Half of all standardised numbers are negative, which no sigmoid gives.
  const auto is_standardised = [](const NumberColumn& target) { return target.mean != 0 || target.deviation != 1; };
  return std::ranges::none_of(wanted.targets, is_standardised) || range_of(output).kind == OutputRange::Free;
}

bool keeps_head(const State& state, const Preprocessing& wanted) {
  const Preprocessing& present = state.preprocessing;
  if (present.objective == Objective::Classes)
    return wanted.objective == present.objective && wanted.labels == present.labels;
  if (present.objective) return wanted.objective == present.objective && output_count(wanted) == output_count(present);
  const bool says_nothing = state.source == Source::Own || state.source == Source::Onnx;
  return says_nothing && output_suits(state.model, wanted);
}

std::vector<std::string> params_gained(const Func& before, const Func& after) {
  std::set<std::string> known;
  for (const ParamSpec& param : before.params()) known.insert(param.name);
  std::vector<std::string> gained;
  for (const ParamSpec& param : after.params()) {
    if (!known.contains(param.name)) gained.push_back(param.name);
  }
  return gained;
}

void give_new_head(State& state, const Preprocessing& wanted, uint64_t seed) {
  const int64_t outputs = output_count(wanted);
  if (state.source == Source::Encoder) {
    models::Classifier classifier = models::as_classifier(state.model, state.origin, outputs, seed);
    state.model = classifier.func;
    state.new_params = std::move(classifier.new_params);
    state.architecture = std::move(classifier.architecture);
    state.last_layer = std::move(classifier.last_layer);
    state.has_new_pooling = false;
  } else {
    const LossKind loss = wanted.objective == Objective::Classes ? LossKind::Classes : LossKind::Regression;
    const Func headed = with_new_head(state.model, outputs, {.pooling = Pooling::Mean, .seed = seed, .loss = loss});
    state.new_params = params_gained(state.model, headed);
    state.model = headed;
  }
  state.is_standardised = true;
}

void give_embedding(State& state) {
  if (state.model.outputs()[0] == tuning::kEmbeddingOutput) return;
  state.model = tuning::with_embedding(state.model);
  state.has_new_pooling = true;
}

/// Each label's sigmoid, against the one label that an example has.
LossTerms multi_label_terms(Graph& graph, const Values& outputs) {
  const Value logits = logits_of(outputs[first_trainable_output(outputs)]).value;
  const Value labels = graph.input(kLabels, {logits.shape()[0]}, DType::I64), counts = labels >= 0;
  const Value wanted = one_hot(maximum(labels, 0), logits.shape()[1], logits.dtype());
  return {sum(where(counts, mean(softplus(logits) - wanted * logits, {1}), 0)), sum(cast(counts, DType::F32)),
          sum(cast(equal(argmax(logits), labels), DType::F32))};
}

}  // namespace

Pipeline State::finish() && {
  const bool gives_own_units = preprocessing.objective == Objective::Numbers && !is_standardised;
  func = gives_own_units ? tuning::with_standardised_output(model, preprocessing.targets) : model;
  if (preprocessing.objective.value_or(Objective::NextToken) != Objective::NextToken) {
    language_model = {};
  } else if (source == Source::Onnx && looks_like_decoder(model)) {
    language_model = std::async(std::launch::deferred, [whole = model, file = origin, loading = options] {
      return models::with_text_side(models::onnx_decoder_of(whole, file), file, loading);
    });
  }
  return Pipeline(std::make_shared<State>(std::move(*this)));
}

Pipeline::Pipeline(Func model, Preprocessing preprocessing)
    : Pipeline(State(std::move(model), std::move(preprocessing)).finish()) {}

Pipeline tuning::with_usual_head(const Pipeline& model, Preprocessing job, uint64_t seed) {
  State state = model.state();
  give_new_head(state, job, seed);
  state.preprocessing = std::move(job);
  state.preprocessing.is_multi_label = false;
  return std::move(state).finish();
}

Pipeline tuning::with_head(const Pipeline& model, int64_t outputs, const HeadOptions& options) {
  State state(with_new_head(model.func(), outputs, options), model.preprocessing());
  state.new_params = params_gained(model.func(), state.model);
  state.origin = model.state().origin;
  Preprocessing& preprocessing = state.preprocessing;
  preprocessing.objective.reset();
  preprocessing.targets.clear();
  preprocessing.labels.clear();
  preprocessing.is_multi_label = false;
  return std::move(state).finish();
}

const Func& Pipeline::func() const { return state_->func; }
const Preprocessing& Pipeline::preprocessing() const { return state_->preprocessing; }
const std::vector<std::string>& Pipeline::new_params() const { return state_->new_params; }

bool Pipeline::is_decoder() const {
  if (preprocessing().objective) return preprocessing().objective == Objective::NextToken;
  return state_->language_model.valid() && (takes_a_past(func()) || generates());
}

bool Pipeline::generates() const try {
  language_model();
  return true;
} catch (const Error&) {
  return false;
}

LanguageModel Pipeline::language_model() const {
  require(state_->language_model.valid(), "\"{}\" is no language model that cotan has opened", func().name());
  return state_->language_model.get();
}

bool Pipeline::takes_packed_texts() const { return state_->source == Source::Decoder && is_decoder(); }

Tokens Pipeline::end_tokens() const {
  if (generates()) return language_model().end_tokens();
  const std::optional<Tokenizer>& tokenizer = preprocessing().tokenizer;
  const std::optional<int32_t> end = tokenizer ? tokenizer->special("eos") : std::nullopt;
  return end ? Tokens{*end} : Tokens();
}

Loss Pipeline::loss() const {
  const std::optional<Objective> objective = is_decoder() ? Objective::NextToken : preprocessing().objective;
  require(objective.has_value(), "\"{}\" has no objective yet; `suited_to` gives it one", func().name());
  switch (*objective) {
    case Objective::Numbers: return mse_loss(kLabels);
    case Objective::Pairs:
      return contrastive_loss({.group = std::max<int64_t>(std::ssize(preprocessing().text_columns), 2)});
    case Objective::NextToken: return next_token_loss(kLabels, {.shift = true});
    case Objective::Classes: break;
  }
  if (preprocessing().is_multi_label) return {"a sigmoid for each label", multi_label_terms, LossKind::Binary};
  return cross_entropy_loss(kLabels);
}

Pipeline Pipeline::suited_to(Preprocessing preprocessing, uint64_t seed) const {
  State state = *state_;
  if (has_head(preprocessing)) {
    require(output_count(preprocessing) > 0, "a head needs labels or targets");
    if (!keeps_head(state, preprocessing)) return tuning::with_usual_head(*this, std::move(preprocessing), seed);
    const Preprocessing& own = state.preprocessing;
    if (own.objective == Objective::Numbers && state.is_standardised &&
        names_of(preprocessing.targets) == names_of(own.targets))
      preprocessing.targets = own.targets;  // its outputs are measured in those statistics
  } else if (preprocessing.objective == Objective::Pairs) {
    give_embedding(state);
  } else if (preprocessing.objective == Objective::NextToken) {
    require(is_decoder() || state.source == Source::Own, "\"{}\" is no decoder, so it cannot learn the next token",
            func().name());
  }
  state.preprocessing = std::move(preprocessing);
  return std::move(state).finish();
}

Pipeline Pipeline::with_params(Feeds values) const {
  State state = *state_;
  for (const Feed& feed : values) {
    std::erase(state.new_params, feed.name);
    state.given_params.insert(feed.name);
  }
  if (state.source == Source::Decoder && state.language_model.valid()) {
    state.set_language_model(language_model().with_params(std::move(values)));
  } else {
    state.model = state.model.with_params(std::move(values));
  }
  return std::move(state).finish();
}

void State::set_language_model(const LanguageModel& built) {
  model = built.func();
  language_model = std::async(std::launch::deferred, [built] { return built; });
}

}  // namespace cotan
