// Language models, and getting text out of them.
#pragma once

#include "cotan/models.h"
#include "cotan/tokenizer.h"

namespace COTAN_PUBLIC cotan {

/// How a token is chosen. These apply in the order of Transformers: the penalty, the temperature, and then the limits.
struct Sampling {
  double temperature = 0;         ///< 0 takes the likeliest token.
  int64_t top_k = 50;             ///< Keeps so many of the likeliest. 0 keeps all.
  double top_p = 1;               ///< Keeps the fewest that have this much of the probability.
  double min_p = 0;               ///< Keeps those that have this share of the likeliest's probability.
  double repetition_penalty = 1;  ///< Divides the positive logits of tokens in the text, and multiplies the negative.
  bool operator==(const Sampling&) const = default;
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
  /// How many logits it gives, which may be more than the tokenizer has tokens.
  int64_t vocabulary() const;
  /// What the model's generation config asks for.
  const Sampling& sampling() const;
  /// Those that end a reply.
  const Tokens& end_tokens() const;

  /// As `Func::with_params`, for instance with what a `Trainer` has learnt. The result compiles anew.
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
  Session device;                                ///< A `Device`, or a `Session` with its policy and threads.
  std::string system;                            ///< The conversation's system message, in place of the template's own.
  std::map<std::string, std::string> variables;  ///< For the chat template, as in `ChatOptions`.
  /// f32, f16 or bf16. By default a mixed policy's own type, f16 for quantized weights, and otherwise f32.
  std::optional<DType> cache_type;
  /// The cache starts with room for so many tokens, by default up to 4,096. Each time it doubles, cotan compiles again.
  std::optional<int64_t> cache_tokens;
};

struct ReplyOptions {
  std::optional<int64_t> max_tokens;  ///< By default a reply ends at an end token, or when the context is full.

  // What is left out follows `LanguageModel::sampling`. Any of the first four turns sampling on, but a temperature of
  // 0.
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;  ///< With a token's position, it settles that token's draw.

  bool ignore_end_tokens = false;
  bool parse_special_tokens = false;  ///< As in `EncodeOptions`, and only for `complete`.

  std::function<void(std::string_view)> on_text;  ///< Gets the reply as it comes, in whole characters.
  std::function<bool()> should_stop;              ///< Asked before each step. True ends the reply, which is kept.
  std::function<void(const Plan&)> on_profile;    ///< With this each step is profiled, as by `CompiledGraph::profile`.
};

enum class StopReason { EndToken, MaxTokens, ContextFull, Stopped };

struct Reply {
  std::string text;  ///< Without special tokens. Empty if the model has no tokenizer.
  Tokens tokens;     ///< The new ones, with the end token if there was one.
  Tokens prompt_tokens;
  StopReason reason = StopReason::EndToken;
  int64_t reused_tokens = 0;  ///< So many of the prompt's were in the cache already.
  double prompt_seconds = 0;  ///< Until the first new token was known.
  double reply_seconds = 0;   ///< From then on.
};

/// One conversation, and its cache of keys and values. Use one for each thread: a call during another throws.
/// Whatever throws, as a callback may or a prompt past the context does, leaves the conversation as it was.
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
  /// Continues tokens, or with none the model's first token.
  /// What a prompt shares with the last prompt and its reply is not computed again, here as in the two above.
  Reply generate(std::span<const int32_t> prompt, const ReplyOptions& options = {});
  /// Continues several prompts together, each as it would be alone. There can be no `on_text`.
  std::vector<Reply> generate_batch(const std::vector<Tokens>& prompts, const ReplyOptions& options = {});

  std::vector<Message> messages() const;
  /// Replaces the conversation.
  void set_messages(std::vector<Message> messages);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cotan
