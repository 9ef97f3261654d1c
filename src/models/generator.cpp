// Generator: from prompts to replies, and the conversation around them.
#include <atomic>
#include <chrono>

#include "ir/fail.h"
#include "ir/stopping.h"
#include "models/language_model_state.h"
#include "models/sequences.h"
#include "text/chat.h"

namespace cotan {
namespace {

using models::Sequences;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// The prompt as the model will read it.
Tokens checked_prompt(const LanguageModel& model, std::span<const int32_t> given) {
  const auto check_token = [&](int64_t token) {
    require(token >= 0 && token < model.vocabulary(), "the prompt has the token {}, but the model's go from 0 to {}",
            token, model.vocabulary() - 1);
  };
  if (given.empty()) {
    const TextSide& text = model.state().text;
    std::optional<int64_t> first = text.config.first_token;
    if (!first && text.tokenizer) first = text.tokenizer->special("bos");
    require(first.has_value(), "the prompt is empty, and the model has no token to start a text with");
    check_token(*first);
    return {static_cast<int32_t>(*first)};
  }
  require(std::ssize(given) <= model.context(), "the prompt has {} tokens, but the model's context holds {}",
          given.size(), model.context());
  std::ranges::for_each(given, check_token);
  return {given.begin(), given.end()};
}

/// Whether a reply's text goes on from its prompt's, or starts a message. That decides about a space in front.
enum class Opening { Continues, Starts };

/// Makes one reply of the tokens that come, and says when it ends.
class ReplyWriter {
 public:
  ReplyWriter(const LanguageModel& model, const ReplyOptions& options, Tokens prompt, int64_t reused, Opening opening)
      : model_(model), options_(options), reply_{.prompt_tokens = std::move(prompt), .reused_tokens = reused} {
    if (!model.state().text.tokenizer) return;
    stream_.emplace(model.tokenizer(), DecodeOptions(),
                    opening == Opening::Continues ? reply_.prompt_tokens : Tokens());
  }

  /// Takes the last of the row's tokens, if that is new.
  void follow(const Tokens& row) {
    if (row.size() == length()) return;
    if (reply_.tokens.empty()) reply_.prompt_seconds = seconds_since(start_);
    reply_.tokens.push_back(row.back());
    if (stream_ && !has_end_token()) write(stream_->push(row.back()));
  }

  std::optional<StopReason> reason_to_end() const {
    if (has_end_token()) return StopReason::EndToken;
    if (std::ssize(reply_.tokens) == options_.max_tokens) return StopReason::MaxTokens;
    if (length() == model_.context()) return StopReason::ContextFull;
    return std::nullopt;
  }

  Reply finish(StopReason reason) {
    (reply_.tokens.empty() ? reply_.prompt_seconds : reply_.reply_seconds) =
        seconds_since(start_) - reply_.prompt_seconds;
    if (stream_) write(stream_->finish());
    reply_.reason = reason;
    return std::move(reply_);
  }

 private:
  size_t length() const { return reply_.prompt_tokens.size() + reply_.tokens.size(); }
  bool has_end_token() const {
    return !options_.ignore_end_tokens && !reply_.tokens.empty() &&
           std::ranges::count(model_.end_tokens(), reply_.tokens.back()) > 0;
  }

  void write(const std::string& text) {
    reply_.text += text;
    if (options_.on_text && !text.empty()) options_.on_text(text);
  }

  const LanguageModel& model_;
  const ReplyOptions& options_;
  Reply reply_;
  std::optional<TextStream> stream_;
  Clock::time_point start_ = Clock::now();
};

/// Continues each prompt in its row of `sequences`.
std::vector<Reply> continue_prompts(const LanguageModel& model, Sequences& sequences, std::vector<Tokens> prompts,
                                    const ReplyOptions& options, Opening opening) {
  require(options.max_tokens.value_or(0) >= 0, "max_tokens is {}, but must be 0 or more",
          options.max_tokens.value_or(0));
  if (options.on_text) model.tokenizer();  // throws if there is none
  const Sampling sampling = model.state().text.config.sampling_for(options);
  for (Tokens& prompt : prompts) prompt = checked_prompt(model, prompt);

  sequences.start(prompts, sampling, options.seed);
  const int64_t rows = std::ssize(prompts);
  std::vector<ReplyWriter> writers;
  for (int64_t row = 0; row < rows; ++row)
    writers.emplace_back(model, options, std::move(prompts[row]), sequences.cached(row), opening);

  std::vector<Reply> replies(rows);
  int64_t open_rows = rows;
  const auto end = [&](int64_t row, std::optional<StopReason> reason) {
    if (!reason || !sequences.is_open(row)) return;
    sequences.close(row);
    --open_rows;
    replies[row] = writers[row].finish(*reason);
  };
  for (Plan profile;;) {
    for (int64_t row = 0; row < rows; ++row) {
      if (!sequences.is_open(row)) continue;
      writers[row].follow(sequences.tokens(row));
      end(row, writers[row].reason_to_end());
    }
    if (open_rows == 0 || (options.should_stop && options.should_stop())) break;
    const auto advance = [&] { sequences.advance(options.on_profile ? &profile : nullptr); };
    if (!run_unless_stopped(options.should_stop, std::ref(advance))) break;
    if (options.on_profile) options.on_profile(profile);
  }
  for (int64_t row = 0; row < rows; ++row) end(row, StopReason::Stopped);
  return replies;
}

/// Has a generator to itself while it lives.
class Turn {
 public:
  explicit Turn(std::atomic<bool>& is_taken) : is_taken_(is_taken) {
    require(!is_taken.exchange(true), "this Generator is in the middle of a reply; use one for each thread");
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { is_taken_ = false; }

 private:
  std::atomic<bool>& is_taken_;
};

void refuse_special_tokens(const ReplyOptions& options) {
  require(!options.parse_special_tokens, "parse_special_tokens is only for complete");
}

}  // namespace

struct Generator::State {
  State(LanguageModel language_model, const GeneratorOptions& given)
      : model(std::move(language_model)), options(given), sequences(model.state().programs, options, 1) {
    if (!options.system.empty()) messages.push_back({"system", options.system});
  }

  Reply continue_one(Tokens prompt, const ReplyOptions& reply_options, Opening opening) {
    return std::move(continue_prompts(model, sequences, {std::move(prompt)}, reply_options, opening)[0]);
  }
  void replace_messages(std::vector<Message> others) {
    const std::lock_guard lock(messages_mutex);
    messages = std::move(others);
  }

  const LanguageModel model;
  const GeneratorOptions options;
  std::atomic<bool> is_taken = false;
  Sequences sequences;
  std::mutex messages_mutex;  ///< They can be read during a reply.
  std::vector<Message> messages;
};

Generator::Generator(LanguageModel model, const GeneratorOptions& options)
    : state_(std::make_unique<State>(std::move(model), options)) {}
Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

// The prompt is made afresh from the messages, so what the cache held can change only a reply's rounding.
// Where the last reply's text has other tokens than the model chose, or the template rewrites it, the rest of that one
// turn is computed again.
Reply Generator::reply(std::string_view message, const ReplyOptions& options) {
  const Turn turn(state_->is_taken);
  refuse_special_tokens(options);
  const Tokenizer& tokenizer = state_->model.tokenizer();
  require(tokenizer.chat_template().has_value(), "\"{}\" has no chat template, so it can only complete a text",
          state_->model.func().name());
  std::vector<Message> conversation = messages();
  conversation.push_back({"user", std::string(message)});
  const ChatOptions chat{.variables = state_->options.variables};
  Tokens prompt = tokenizer.encode_chat(conversation, chat);
  text::require_system_is_read(tokenizer, conversation, chat);
  Reply answer = state_->continue_one(std::move(prompt), options, Opening::Starts);
  conversation.push_back({"assistant", answer.text});
  state_->replace_messages(std::move(conversation));
  return answer;
}

Reply Generator::complete(std::string_view text, const ReplyOptions& options) {
  const Turn turn(state_->is_taken);
  Tokens prompt = state_->model.tokenizer().encode(text, {.parse_special_tokens = options.parse_special_tokens});
  return state_->continue_one(std::move(prompt), options, Opening::Continues);
}

Reply Generator::generate(std::span<const int32_t> prompt, const ReplyOptions& options) {
  const Turn turn(state_->is_taken);
  refuse_special_tokens(options);
  return state_->continue_one({prompt.begin(), prompt.end()}, options, Opening::Continues);
}

std::vector<Reply> Generator::generate_batch(const std::vector<Tokens>& prompts, const ReplyOptions& options) {
  refuse_special_tokens(options);
  require(!options.on_text, "a batch takes no on_text, since its replies would mix");
  if (prompts.empty()) return {};
  Sequences sequences(state_->model.state().programs, state_->options, std::ssize(prompts));
  return continue_prompts(state_->model, sequences, prompts, options, Opening::Continues);
}

std::vector<Message> Generator::messages() const {
  const std::lock_guard lock(state_->messages_mutex);
  return state_->messages;
}

void Generator::set_messages(std::vector<Message> messages) {
  const Turn turn(state_->is_taken);
  state_->replace_messages(std::move(messages));
}

}  // namespace cotan
