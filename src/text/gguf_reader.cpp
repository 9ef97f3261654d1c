// The tokenizer in a GGUF file's metadata, as the stages that its tokenizer.json had.
#include <cmath>

#include "text/checks.h"
#include "text/gguf_conventions.h"
#include "text/gguf_tokenizer.h"

namespace cotan::text {
namespace {

/// "tokenizer.ggml.NAME"
std::string key(std::string_view name) { return "tokenizer.ggml." + std::string(name); }

class GgufReader {
 public:
  explicit GgufReader(const GgufMetadata& metadata) : metadata_(metadata) {}

  Stages read() {
    check_file(metadata_.find(key("model")), "{}: \"{}\" is missing", kNoTokenizer, key("model"));
    const std::string& model = metadata_.text(key("model"));
    check_file(model != "none" && model != "no_vocab", "{}: \"{}\" is \"{}\"", kNoTokenizer, key("model"), model);
    if (model == "gpt2") {
      read_byte_pairs();
    } else if (model == "llama") {
      read_sentence_pieces();
    } else if (model == "bert") {
      read_word_pieces();
    } else if (model == "t5") {
      read_unigram();
    } else {
      fail(ErrorKind::Unsupported, "{} is \"{}\", and cotan has only gpt2, llama, bert and t5", key("model"), model);
    }
    read_flags();
    return std::move(stages_);
  }

 private:
  bool flag(std::string_view name, bool fallback) const {
    return metadata_.find(key(name)) ? metadata_.integer(key(name)) != 0 : fallback;
  }

  std::string architecture() const {
    return metadata_.find("general.architecture") ? metadata_.text("general.architecture") : "";
  }
  /// Google's own files of it leave out that it has no space in front, and have called its turn marks ordinary tokens.
  bool is_gemma() const { return architecture().starts_with("gemma"); }

  template <class T>
  std::vector<T> for_each_token(std::string_view name, T fallback) const {
    const size_t count = metadata_.texts(key("tokens")).size();
    if (!metadata_.find(key(name))) return std::vector<T>(count, fallback);
    std::vector<T> numbers = metadata_.numbers(key(name)).to_vector<T>();
    check_file(numbers.size() == count, "{} has {} entries for {} tokens", key(name), numbers.size(), count);
    return numbers;
  }

  std::vector<float> read_scores() const {
    check_file(metadata_.find(key("scores")), "\"{}\" is missing", key("scores"));
    const std::vector<float> scores = for_each_token<float>("scores", 0);
    check_file(std::ranges::none_of(scores, [](float score) { return std::isnan(score); }), "a score is not a number");
    return scores;
  }

  /// `defaults` are the roles that llama.cpp assumes. `respell` undoes what its converter did to ordinary tokens.
  void read_vocabulary(const std::map<std::string_view, int64_t>& defaults,
                       std::string (*respell)(const std::string&) = nullptr) {
    const GgufValue::Texts& spellings = metadata_.texts(key("tokens"));
    for (const auto& [role, name] : kRoleKeys) {
      const int64_t token = metadata_.find(name)      ? metadata_.integer(name)
                            : defaults.contains(role) ? defaults.at(role)
                                                      : -1;
      if (token >= 0 && token < std::ssize(spellings)) stages_.roles[role] = static_cast<int32_t>(token);
    }

    std::vector<int32_t> types = for_each_token("token_type", static_cast<int32_t>(TokenType::Normal));
    for (const auto& [role, token] : stages_.roles)  // converters have missed some
      if (metadata_.find(key(role + "_token_id")) && looks_like_markup(spellings[token]))
        types[token] = static_cast<int32_t>(TokenType::Control);
    for (const std::string_view mark : {"<start_of_turn>", "<end_of_turn>"}) {
      const auto found = is_gemma() ? std::ranges::find(spellings, mark) : spellings.end();
      if (found == spellings.end()) continue;
      int32_t& type = types[found - spellings.begin()];
      if (type == static_cast<int32_t>(TokenType::Normal)) type = static_cast<int32_t>(TokenType::Control);
    }
    stages_.vocabulary = Vocabulary(spellings.size());
    for (int32_t token = 0; token < std::ssize(spellings); ++token) {
      const std::string& spelling = spellings[token];
      const auto type = static_cast<TokenType>(types[token]);
      if (!is_ascii(spelling)) require_utf8(spelling, "a token", ErrorKind::BadFile);
      if (type == TokenType::Unused && spelling == fmt::format("[PAD{}]", token)) continue;  // only fills the embedding
      const bool is_special = type == TokenType::Control || type == TokenType::Unknown;
      const bool is_added = is_special || type == TokenType::UserDefined;
      if (is_added) stages_.added.push_back({.content = spelling, .token = token, .special = is_special});
      respell && !is_added ? stages_.vocabulary.add(respell(spelling), token) : stages_.vocabulary.add(spelling, token);
    }
  }

  int32_t role(std::string_view name) const {
    const auto found = stages_.roles.find(name);
    return found == stages_.roles.end() ? kNoToken : found->second;
  }

  int32_t needed_role(std::string_view name) const {
    check_file(role(name) != kNoToken, "the {} token goes round each text, but the file names none", name);
    return role(name);
  }

  void read_frames(bool adds_bos, bool adds_eos) {
    stages_.frames = plain_frames(flag("add_bos_token", adds_bos) ? needed_role("bos") : kNoToken,
                                  flag("add_eos_token", adds_eos) ? needed_role("eos") : kNoToken);
  }

  const NamedSplitter& read_splitter() const {
    check_supported(metadata_.find(key("pre")),
                    "\"{}\" is missing, so how to split words is unknown: convert the model again", key("pre"));
    const std::string& name = metadata_.text(key("pre"));
    for (const NamedSplitter& splitter : named_splitters())
      if (std::ranges::count(splitter.names, name) > 0) return splitter;
    fail(ErrorKind::Unsupported, "{} is \"{}\", a way to split words that cotan lacks", key("pre"), name);
  }

  void read_byte_pairs() {
    const NamedSplitter& splitter = read_splitter();
    read_vocabulary({});
    if (flag("normalizer.nfc", splitter.composes)) stages_.normalizer = {NormalForm{.composed = true}};
    for (const std::string_view pattern : splitter.patterns)
      stages_.pre_tokenizer.emplace_back(Split{Pattern::regex(pattern)});
    stages_.pre_tokenizer.emplace_back(SpellBytes{});

    const GgufValue::Texts& merges = metadata_.texts(key("merges"));
    Bpe bpe{.merges = MergeTable(merges.size()), .ignores_merges = splitter.ignores_merges};
    for (const std::string& line : merges) bpe.merges.add_line(line, stages_.vocabulary);
    stages_.model = std::move(bpe);
    read_frames(splitter.adds_bos, false);
    stages_.detokenizer = {JoinBytes{}};
  }

  void read_sentence_pieces() {
    read_vocabulary({{"unk", 0}, {"bos", 1}, {"eos", 2}});
    const std::string mark(kVisibleSpace);
    const bool has_prefix = flag("add_space_prefix", !is_gemma());
    if (const std::string scheme = key("metaspace.prepend_scheme"); has_prefix && metadata_.find(scheme)) {
      stages_.pre_tokenizer = {MarkSpaces{mark, parse_prepend_scheme(metadata_.text(scheme))}};
    } else {
      stages_.normalizer = {Prepend{has_prefix ? mark : ""}, Replace{Pattern::literal(" "), mark}};
    }

    Bpe bpe{.merges = MergeTable(), .scores = read_scores(), .fallback = {role("unk")}, .fuses_unknown = true};
    bpe.fallback.use_bytes(stages_.vocabulary);
    stages_.model = std::move(bpe);
    read_frames(true, false);
    stages_.detokenizer = {UnmarkSpaces{mark, /*skips_first=*/false}, JoinByteTokens{}, StripText{" ", has_prefix}};
  }

  void read_word_pieces() {
    // The converter marks the start of a word, where BERT marks what continues one.
    read_vocabulary({{"pad", 0}, {"unk", 100}, {"bos", 101}, {"sep", 102}, {"mask", 103}},
                    [](const std::string& piece) {
                      return piece.starts_with(kVisibleSpace) ? piece.substr(kVisibleSpace.size()) : "##" + piece;
                    });
    const bool lowercase = flag("normalizer.lowercase", true);
    stages_.normalizer =
        bert_normalizer({.strip_accents = flag("normalizer.strip_accents", lowercase), .lowercase = lowercase});
    stages_.pre_tokenizer = {split_on_white_space(), split_on_punctuation()};
    stages_.model = WordPiece{{role("unk")}};
    stages_.roles["cls"] = needed_role("bos");
    stages_.frames = bert_frames(role("cls"), needed_role("sep"));
    stages_.detokenizer = {JoinWords{"##", /*tidies=*/true}};
  }

  void read_unigram() {
    read_vocabulary({{"pad", 0}, {"eos", 1}, {"unk", 2}});
    if (const std::string name = key("precompiled_charsmap"); metadata_.find(name)) {
      const Tensor& bytes = metadata_.numbers(name);
      stages_.normalizer = {CharacterMap({static_cast<const char*>(bytes.raw()), bytes.byte_count()})};
    }
    const std::string mark(kVisibleSpace);
    const bool has_prefix = flag("add_space_prefix", false);
    if (flag("remove_extra_whitespaces", false)) {
      stages_.normalizer.insert(stages_.normalizer.end(), {Trim{true, true}, Replace{Pattern::regex(R"(\s+)"), " "}});
    }
    stages_.pre_tokenizer = {MarkSpaces{mark, has_prefix ? MarkSpaces::Before::Always : MarkSpaces::Before::Never},
                             Split{Pattern::literal(mark), Split::Behavior::MergedWithNext}};

    const std::vector<float> scores = read_scores();
    Unigram unigram{.fallback = {role("unk")}};
    unigram.set_scores({scores.begin(), scores.end()});
    stages_.model = std::move(unigram);
    read_frames(false, true);
    stages_.detokenizer = {UnmarkSpaces{mark, has_prefix}};
  }

  void read_flags() {
    if (!metadata_.find(kFlagsKey)) return assume_flags();
    const std::vector<int32_t> pairs = metadata_.numbers(kFlagsKey).to_vector<int32_t>();
    for (size_t at = 0; at + 1 < pairs.size(); at += 2) {
      const auto added = std::ranges::lower_bound(stages_.added, pairs[at], {}, &AddedToken::token);
      if (added == stages_.added.end() || added->token != pairs[at]) continue;
      for (int bit = 0; const auto member : kFlagBits) (*added).*member = pairs[at + 1] >> bit++ & 1;
    }
  }

  /// Phi-3's tokens swallow the white space after them, which its files leave to the reader.
  void assume_flags() {
    if (architecture() != "phi3" || metadata_.text(key("model")) != "llama") return;
    for (AddedToken& added : stages_.added)
      added.rstrip = added.content != "<unk>" && added.content != "<s>" && added.content != "<|endoftext|>";
  }

  const GgufMetadata& metadata_;
  Stages stages_;
};

}  // namespace
}  // namespace cotan::text

namespace cotan {

Tokenizer tokenizer_from_gguf(const GgufMetadata& metadata) {
  constexpr const char* kTemplateKey = "tokenizer.chat_template";
  return text::make_tokenizer(text::GgufReader(metadata).read(),
                              metadata.find(kTemplateKey) ? std::optional(metadata.text(kTemplateKey)) : std::nullopt);
}

}  // namespace cotan
