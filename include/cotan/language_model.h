// Language models, and getting text out of them.
#pragma once

#include "cotan/models.h"
#include "cotan/tokenizer.h"

namespace COTAN_PUBLIC cotan {

/// What is left out follows the model's generation config.
struct Sampling {
  std::optional<double> temperature;  ///< 0 takes the likeliest token.
  std::optional<int64_t> top_k;       ///< 0 keeps all.
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
};

/// A decoder with its tokenizer. Immutable, cheap to copy, and safe to share between threads.
/// All its `Generator`s share one copy of the weights on each device.
class LanguageModel {
 public:
  /// What `load_model` gives: logits for every position, to inspect, differentiate or train.
  const Func& func() const;
  /// Throws if the model came without one.
  const Tokenizer& tokenizer() const;
  /// The most tokens that a prompt and its reply may have together.
  int64_t context() const;
  /// The model's generation config, with nothing left out.
  const Sampling& sampling() const;
  /// Those that end a reply.
  const Tokens& end_tokens() const;

  /// As `Func::with_params`, for instance with what a `Trainer` has learnt.
  [[nodiscard]] LanguageModel with_params(Feeds values) const;

  struct State;
  explicit LanguageModel(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Opens what `load_model` opens, if that is a decoder.
LanguageModel load_language_model(const std::filesystem::path& path, const ModelOptions& options = {});

struct GeneratorOptions {
  Session device;      ///< A `Device`, or a `Session` with its policy and threads.
  std::string system;  ///< The conversation's system message, in place of the template's own.
};

struct ReplyOptions {
  std::optional<int64_t> max_tokens;  ///< By default a reply ends at an end token, or when the context is full.
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;
  std::function<void(std::string_view)> on_text;  ///< Gets the reply as it comes, in whole characters.
  std::function<bool()> should_stop;              ///< Asked before each step. True ends the reply, which is kept.
};

enum class StopReason { EndToken, MaxTokens, ContextFull, Stopped };

struct Reply {
  std::string text;
  Tokens tokens;  ///< The new ones, with the end token if there was one.
  Tokens prompt_tokens;
  StopReason reason = StopReason::EndToken;
  int64_t reused_tokens = 0;  ///< So many of the prompt's were in the cache already.
  double prompt_seconds = 0;  ///< Until the first new token was known.
  double reply_seconds = 0;   ///< From then on.
};

/// One conversation, and its cache of keys and values. Use one for each thread.
/// A prompt that does not fit the context throws, and leaves the conversation as it was.
class Generator {
 public:
  explicit Generator(LanguageModel model, const GeneratorOptions& options = {});
  Generator(Generator&& other) noexcept;
  Generator& operator=(Generator&& other) noexcept;
  ~Generator();

  /// Adds the user's turn and the model's answer to the conversation.
  Reply reply(std::string_view message, const ReplyOptions& options = {});
  /// Continues a text, with no chat template. The conversation stays as it is.
  Reply complete(std::string_view text, const ReplyOptions& options = {});
  /// Continues tokens. What they share with the last call's is not computed again.
  Reply generate(std::span<const int32_t> prompt, const ReplyOptions& options = {});
  /// Continues several prompts together, each as it would be alone. There can be no `on_text`.
  std::vector<Reply> generate_batch(const std::vector<Tokens>& prompts, const ReplyOptions& options = {});

  const std::vector<Message>& messages() const;
  /// Replaces the conversation.
  void set_messages(std::vector<Message> messages);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cotan
