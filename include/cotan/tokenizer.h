// Text to tokens and back, and conversations to prompts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

using Tokens = std::vector<int32_t>;

struct EncodeOptions {
  bool add_special_tokens = true;  ///< Those that the tokenizer puts round a text, such as [CLS] and [SEP].
  /// Whether "[SEP]" in the text is that token. By default it stays text, so that nobody's words can pose as one.
  bool parse_special_tokens = false;
};

struct DecodeOptions {
  bool skip_special_tokens = true;
};

struct EncodedPair {
  Tokens tokens;
  std::vector<int32_t> types;  ///< For each token, its `token_type_ids`.
};

struct Message {
  std::string role;  ///< "system", "user" or "assistant".
  std::string content;
  bool operator==(const Message&) const = default;
};

struct ChatOptions {
  bool add_generation_prompt = true;  ///< Ends with the opening of the assistant's turn.
  /// Further variables for the template, each as JSON: {"enable_thinking", "false"}.
  std::map<std::string, std::string> variables;
};

/// Immutable, cheap to copy, and safe to share between threads. All text is UTF-8, and other bytes are an error.
class Tokenizer {
 public:
  Tokens encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// Two texts as one input, for a model that compares them.
  EncodedPair encode_pair(std::string_view first, std::string_view second, const EncodeOptions& options = {}) const;
  /// Bytes that are no whole character become U+FFFD. Tokens past the vocabulary, which a padded model can
  /// give, have no text.
  std::string decode(std::span<const int32_t> tokens, const DecodeOptions& options = {}) const;

  /// One more than the largest token.
  int32_t size() const;
  /// As the vocabulary spells it.
  std::string spelling(int32_t token) const;
  std::optional<int32_t> find(std::string_view spelling) const;
  /// The token that has this role, if any: "bos", "eos", "pad", "unk", "sep", "cls" or "mask".
  std::optional<int32_t> special(std::string_view role) const;

  /// The Jinja source, or nothing for a model that was not taught to converse.
  const std::optional<std::string>& chat_template() const;
  [[nodiscard]] Tokenizer with_chat_template(std::string source) const;
  /// The conversation as the model reads it.
  std::string render_chat(const std::vector<Message>& messages, const ChatOptions& options = {}) const;
  /// The tokens of that. Only the template's own text can give special tokens, or others that it names, such as
  /// <tool_call>. An assistant's message can also give the tags that a model writes in a reply, such as <think>.
  Tokens encode_chat(const std::vector<Message>& messages, const ChatOptions& options = {}) const;

  struct State;
  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// From a model's folder, a `tokenizer.json`, a GGUF file, or an ONNX file in a folder that has a tokenizer.
/// A part that cotan lacks throws `ErrorKind::Unsupported`, with its name.
Tokenizer load_tokenizer(const std::filesystem::path& path);

/// Decodes tokens as they come, in whole characters. All that it gives, joined, is what `decode` gives.
class TextStream {
 public:
  /// The text continues that of `context`, which decides such things as a space in front.
  explicit TextStream(const Tokenizer& tokenizer, const DecodeOptions& options = {},
                      std::span<const int32_t> context = {});
  TextStream(TextStream&&) noexcept;
  TextStream& operator=(TextStream&&) noexcept;
  ~TextStream();

  /// What this token settles, which may be nothing.
  std::string push(int32_t token);
  /// What was still held back.
  std::string finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cotan
