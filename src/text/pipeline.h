// A tokenizer's stages, put together:
//
//   text -> added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> subword model -> frame
#pragma once

#include "text/added_tokens.h"
#include "text/detokenizer.h"
#include "text/subwords.h"

namespace cotan::text {

/// The tokens that go round one text or two, such as [CLS] A [SEP] B [SEP].
struct FramePart {
  static constexpr int32_t kFirstText = -2, kSecondText = -3;
  int32_t token;
  int32_t type = 0;
};
struct Frames {
  std::vector<FramePart> single{{FramePart::kFirstText}};
  std::vector<FramePart> pair{{FramePart::kFirstText}, {FramePart::kSecondText, 1}};
};
Frames bert_frames(int32_t cls, int32_t sep);
Frames roberta_frames(int32_t cls, int32_t sep);
/// The same round each text. Either may be no token.
Frames plain_frames(int32_t before, int32_t after);

/// What a reader fills in.
struct Stages {
  std::vector<AddedToken> added;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  Vocabulary vocabulary;  ///< The model's, which added tokens may be in or not.
  SubwordModel model;
  Frames frames;
  Detokenizer detokenizer;
  std::map<std::string, int32_t, std::less<>> roles;  ///< Such as "bos".
};

/// Which tokens a text may spell.
struct TokenPolicy {
  std::function<bool(const AddedToken&, const TracedText&, Extent)> permits;
  const std::vector<bool>& barred_pieces;  ///< What the subword model must not give.
};

class Pipeline {
 public:
  /// Checks that the stages fit together.
  explicit Pipeline(Stages stages);

  const Stages& stages() const { return stages_; }
  int32_t size() const { return std::max(stages_.vocabulary.size(), added_.size()); }
  int32_t find(std::string_view spelling) const;
  std::optional<std::string_view> spelling(int32_t token) const;
  /// What the detokenizer gets. For an added token that is looked for in normalized text, that is normalized too.
  std::optional<std::string_view> piece(int32_t token) const;
  bool is_special(int32_t token) const { return static_cast<size_t>(token) < special_.size() && special_[token]; }
  /// For a `TokenPolicy`. A single character is not barred, since nothing else could spell it.
  std::vector<bool> pieces_among(const std::function<bool(const AddedToken&)>& is_barred) const;

  /// Shows `visit` the added tokens that a text spells, whoever wrote it.
  void visit_added_tokens(std::string_view text, const std::function<void(const AddedToken&)>& visit) const;

  /// With no frame.
  Tokens encode(const TracedText& text, const TokenPolicy& policy) const;
  Tokens encode(std::string_view text, bool parse_special_tokens) const;

 private:
  void check_tokens() const;

  Stages stages_;
  Vocabulary added_, normalized_added_;
  TokenFinder in_raw_text_, in_normalized_text_;
  std::vector<bool> special_, special_pieces_;
};

/// The pipeline of a tokenizer, and the template that was published with it.
Tokenizer make_tokenizer(Stages stages, std::optional<std::string> chat_template);

}  // namespace cotan::text

struct cotan::Tokenizer::State {
  std::shared_ptr<const text::Pipeline> pipeline;
  std::optional<std::string> chat_template;
  std::shared_ptr<const std::map<std::string, std::string>> files;  ///< What it was read from, unless that was GGUF.
};
