// LanguageModel: a decoder, with its tokenizer and its generation config.
#include <future>

#include "formats/onnx/carried_metadata.h"
#include "models/language_model_state.h"
#include "models/model_files.h"
#include "models/onnx_decoder.h"
#include "runtime/func_state.h"

namespace cotan {
namespace {

/// A folder stands for its ONNX file, if that carries a tokenizer and a generation config of its own.
std::filesystem::path source_of_text_side(const std::filesystem::path& model) {
  if (models::kind_of_model(model) != models::ModelKind::OnnxFolder) return model;
  std::filesystem::path file = models::find_onnx_model(model);
  return onnx::carried_by(file) ? file : model;
}

/// A model can continue tokens without a tokenizer, so the lack of one is an error only for whoever asks for it.
TextSide load_text_side(const std::filesystem::path& model, const ModelOptions& options) {
  const std::filesystem::path path = source_of_text_side(model);
  TextSide text{.config = models::read_generation_config(path, options.ignored_settings),
                .origin = absolute(path),
                .is_from_file = !is_directory(path)};
  try {
    text.tokenizer = load_tokenizer(path);
  } catch (const Error&) {
    text.tokenizer_error = std::current_exception();
  }
  return text;
}

Tokens all_end_tokens(const models::Decoder& decoder, const TextSide& text) {
  Tokens tokens;
  const auto add = [&](int64_t token) {
    if (token >= 0 && token < decoder.vocabulary && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  };
  std::ranges::for_each(text.config.end_tokens, add);
  std::ranges::for_each(decoder.end_tokens, add);
  if (text.tokenizer) add(text.tokenizer->special("eos").value_or(-1));
  return tokens;
}

}  // namespace

LanguageModel::State::State(models::Decoder decoder, TextSide text_side)
    : programs(std::move(decoder)), text(std::move(text_side)), end_tokens(all_end_tokens(programs.decoder(), text)) {}

const Func& LanguageModel::func() const { return state_->programs.decoder().whole; }
int64_t LanguageModel::context() const { return state_->programs.decoder().context; }
int64_t LanguageModel::vocabulary() const { return state_->programs.decoder().vocabulary; }
const Sampling& LanguageModel::sampling() const { return state_->text.config.sampling; }
const Tokens& LanguageModel::end_tokens() const { return state_->end_tokens; }

const Tokenizer& LanguageModel::tokenizer() const {
  if (!state_->text.tokenizer) std::rethrow_exception(state_->text.tokenizer_error);
  return *state_->text.tokenizer;
}

LanguageModel LanguageModel::with_params(Feeds values) const {
  for (Feed& feed : values) feed.value.tensor = std::move(feed.value.tensor).frozen();  // so that both share one copy
  models::Decoder decoder = state_->programs.decoder();
  decoder.whole = decoder.whole.with_params(values);
  decoder.step = Func::State::with_values(decoder.step, std::move(values));
  return LanguageModel(std::make_shared<State>(std::move(decoder), state_->text));
}

LanguageModel models::with_text_side(Decoder decoder, const std::filesystem::path& path, const ModelOptions& options) {
  return LanguageModel(std::make_shared<LanguageModel::State>(std::move(decoder), load_text_side(path, options)));
}

LanguageModel load_language_model(const std::filesystem::path& path, const ModelOptions& options) {
  // The tokenizer takes about as long as the weights of a small model. Without a thread to spare, it comes after them.
  std::future<TextSide> text = std::async(std::launch::async | std::launch::deferred, load_text_side, path, options);
  models::Decoder decoder = models::load_decoder(path, options);
  return LanguageModel(std::make_shared<LanguageModel::State>(std::move(decoder), text.get()));
}

}  // namespace cotan
