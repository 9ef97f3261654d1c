// A tokenizer as GGUF metadata. llama.cpp has only a few tokenizers, so the stages must be recognised as one of them.
#include "text/byte_level.h"
#include "text/checks.h"
#include "text/gguf_conventions.h"
#include "text/gguf_tokenizer.h"

namespace cotan::text {
namespace {

constexpr float kLowestScore = -1e9;  // for a token that no merge makes

void require_form(bool condition, std::string_view reason) {
  check_supported(condition, "GGUF cannot hold this tokenizer: {}", reason);
}

/// Special tokens past the embedding are left out, unless they go round each text. No text gives them, and the model
/// could not read them. The small Gemma 3 has one for pictures.
void require_rows(const Pipeline& pipeline, int64_t rows) {
  const Stages& stages = pipeline.stages();
  const auto is_needed = [&](const AddedToken& added) {
    return added.token >= rows &&
           (!added.special || std::ranges::count(stages.frames.single, added.token, &FramePart::token) > 0);
  };
  require(stages.vocabulary.size() <= rows && std::ranges::none_of(stages.added, is_needed),
          "the tokenizer has {} tokens, but the model's embedding has only {} rows", pipeline.size(), rows);
}

void write_vocabulary(GgufMetadata& metadata, const Pipeline& pipeline, const Bpe& bpe, int64_t rows) {
  require_rows(pipeline, rows);
  checked_token(rows - 1);
  GgufValue::Texts spellings;
  std::vector<int32_t> types(rows, static_cast<int32_t>(TokenType::Unused)), flags;
  const auto set_type = [&](int32_t token, TokenType type) { types[token] = static_cast<int32_t>(type); };
  for (int32_t token = 0; token < rows; ++token) {
    const auto spelling = pipeline.spelling(token);
    require_form(!spelling || pipeline.find(*spelling) == token, "two tokens have the same spelling");
    spellings.push_back(spelling ? std::string(*spelling) : fmt::format("[PAD{}]", token));
    if (!spelling) continue;
    require_form(spelling->find('\0', 1) == kNowhere, "a token holds a zero byte, at which llama.cpp would end it");
    set_type(token, !bpe.fallback.bytes.empty() && byte_of_token(*spelling) ? TokenType::Byte : TokenType::Normal);
  }
  for (const AddedToken& added : pipeline.stages().added) {
    if (added.token >= rows) continue;
    const TokenType special = added.token == bpe.fallback.unknown ? TokenType::Unknown : TokenType::Control;
    set_type(added.token, added.special ? special : TokenType::UserDefined);
    int32_t bits = 0;
    for (int bit = 0; const auto member : kFlagBits) bits |= added.*member << bit++;
    flags.insert(flags.end(), {added.token, bits});
  }
  metadata.set("tokenizer.ggml.tokens", std::move(spellings));
  metadata.set("tokenizer.ggml.token_type", types);
  flags.empty() ? metadata.remove(kFlagsKey) : metadata.set(kFlagsKey, flags);
}

void write_roles(GgufMetadata& metadata, const Stages& stages, int64_t rows) {
  auto roles = stages.roles;
  std::span frame = stages.frames.single;
  const auto take = [&](const char* role, int32_t token) {
    const bool is_added = token != FramePart::kFirstText;
    require_form(!is_added || roles.try_emplace(role, token).first->second == token,
                 "it puts a token round each text that is not its bos or eos");
    metadata.set(fmt::format("tokenizer.ggml.add_{}_token", role), is_added);
    return is_added ? 1 : 0;
  };
  require_form(!frame.empty() && frame.size() == 1 + take("bos", frame.front().token) + take("eos", frame.back().token),
               "it puts several tokens before or after each text");
  for (const auto& [role, key] : kRoleKeys)
    if (roles.contains(role) && roles.at(role) < rows) metadata.set(key, static_cast<uint32_t>(roles.at(role)));
}

const NamedSplitter& recognise_splitter(const PreTokenizer& steps, const Bpe& bpe) {
  std::vector<std::string_view> patterns;
  for (const PreTokenizerStep& step : std::span(steps).first(steps.size() - 1)) {
    const auto* split = std::get_if<Split>(&step);
    require_form(split, "it puts a space before the text");
    // Keeping only the matches comes to the same where they cover every text, as those of a sole pattern do.
    const bool keeps_matches = split->behavior == Split::Behavior::Removed && split->invert && steps.size() == 2;
    require_form(!split->pattern.is_literal() && (split->behavior == Split::Behavior::Isolated || keeps_matches),
                 "it splits words other than at the matches of regular expressions");
    patterns.emplace_back(split->pattern.source());
  }
  for (const NamedSplitter& splitter : named_splitters())
    if (splitter.patterns == patterns && splitter.ignores_merges == bpe.ignores_merges) return splitter;
  std::string listed;
  for (const std::string_view pattern : patterns) listed += fmt::format(" \"{}\"", pattern);
  fail(ErrorKind::Unsupported,
       "GGUF cannot hold this tokenizer: llama.cpp has no name that cotan knows for its regular expressions{}, with "
       "ignore_merges {}",
       listed, bpe.ignores_merges);
}

void write_byte_pairs(GgufMetadata& metadata, const Stages& stages, const Bpe& bpe) {
  const NamedSplitter& splitter = recognise_splitter(stages.pre_tokenizer, bpe);
  const auto* form = stages.normalizer.size() == 1 ? std::get_if<NormalForm>(stages.normalizer.data()) : nullptr;
  const bool composes = form && form->composed && !form->compatible;
  require_form(stages.normalizer.empty() || composes, "it has a normalizer other than NFC");

  GgufValue::Texts merges;
  for (const Merge& merge : bpe.merges.by_rank())
    merges.push_back(
        fmt::format("{} {}", *stages.vocabulary.spelling(merge.left), *stages.vocabulary.spelling(merge.right)));
  metadata.set("tokenizer.ggml.model", "gpt2");
  metadata.set("tokenizer.ggml.pre", std::string(splitter.names[0]));
  metadata.set("tokenizer.ggml.merges", std::move(merges));
  if (composes != splitter.composes) metadata.set("tokenizer.ggml.normalizer.nfc", composes);
}

/// Spaces must become marks, and nothing else may happen to the text.
void write_spaces(GgufMetadata& metadata, const Stages& stages) {
  bool marks_spaces = false, has_prefix = false;
  for (const NormalizerStep& step : stages.normalizer) {
    const auto* prepend = std::get_if<Prepend>(&step);
    const auto* replace = std::get_if<Replace>(&step);
    if (replace && replace->pattern.is_literal(" ") && replace->content == kVisibleSpace) {
      marks_spaces = true;
    } else {
      require_form(prepend && !has_prefix && (prepend->content.empty() || prepend->content == kVisibleSpace),
                   "its normalizer does more than to mark spaces");
      has_prefix = !prepend->content.empty();
    }
  }
  for (const PreTokenizerStep& step : stages.pre_tokenizer) {
    const auto* split = std::get_if<Split>(&step);
    if (split && marks_spaces && split->pattern.is_literal(" ") && !split->invert) continue;  // none is left
    const auto* marking = std::get_if<MarkSpaces>(&step);
    require_form(marking && marking->mark == kVisibleSpace, "it splits words, which llama.cpp does only over bytes");
    marks_spaces = true;
    if (has_prefix || marking->before == MarkSpaces::Before::Never) continue;
    // llama.cpp puts a mark also before a space and after a special token, as it does for these models from any file.
    has_prefix = true;
    metadata.set("tokenizer.ggml.metaspace.prepend_scheme",
                 marking->before == MarkSpaces::Before::First ? "first" : "always");
  }
  require_form(marks_spaces, "it neither spells bytes as GPT-2 does, nor marks spaces as SentencePiece does");
  metadata.set("tokenizer.ggml.add_space_prefix", has_prefix);
}

/// Scores join any two neighbours that spell a token. So the merges must never leave two such apart.
void require_scores_suffice(const Stages& stages, const Bpe& bpe) {
  std::vector<bool> is_added(stages.vocabulary.size());
  for (const AddedToken& added : stages.added)
    if (added.token < std::ssize(is_added)) is_added[added.token] = true;
  for (int32_t token = 0; token < stages.vocabulary.size(); ++token) {
    const std::string_view spelling = stages.vocabulary.spelling(token).value_or("");
    if (is_added[token] || count_characters(spelling) < 2 || byte_of_token(spelling)) continue;
    Tokens parts;
    append_tokens(bpe, Pieces(stages.vocabulary, {}), {std::string(spelling), {{0, spelling.size()}}}, parts);
    const auto is_plain = [&](int32_t part) { return part >= std::ssize(is_added) || !is_added[part]; };
    check_supported(parts.size() != 2 || !std::ranges::all_of(parts, is_plain),
                    "GGUF cannot hold this tokenizer: llama.cpp would make \"{}\", and its merges do not", spelling);
  }
}

void write_sentence_pieces(GgufMetadata& metadata, const Stages& stages, const Bpe& bpe, int64_t rows) {
  write_spaces(metadata, stages);
  require_form(!bpe.fallback.bytes.empty(), "it has no tokens for bytes");
  require_form(!bpe.ignores_merges, "it has ignore_merges");
  std::vector<float> scores = bpe.scores;
  if (scores.empty()) require_scores_suffice(stages, bpe);
  scores.resize(rows, kLowestScore);
  for (const Merge& merge : bpe.merges.by_rank())
    scores[merge.result] = std::max(scores[merge.result], -static_cast<float>(merge.rank));
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.set("tokenizer.ggml.pre", "default");
  metadata.set("tokenizer.ggml.scores", scores);
}

}  // namespace
}  // namespace cotan::text

namespace cotan {

void add_tokenizer(GgufMetadata& metadata, const Tokenizer& tokenizer, int64_t rows) {
  using namespace text;
  const Pipeline& pipeline = *tokenizer.state().pipeline;
  const Stages& stages = pipeline.stages();
  const auto* bpe = std::get_if<Bpe>(&stages.model);
  require_form(bpe, "cotan writes only those that merge pairs (BPE)");
  require_form(bpe->continuation.empty() && bpe->ending.empty(), "its tokens mark where words continue or end");

  write_vocabulary(metadata, pipeline, *bpe, rows);
  const bool spells_bytes =
      !stages.pre_tokenizer.empty() && std::holds_alternative<SpellBytes>(stages.pre_tokenizer.back());
  spells_bytes ? write_byte_pairs(metadata, stages, *bpe) : write_sentence_pieces(metadata, stages, *bpe, rows);
  write_roles(metadata, stages, rows);
  if (tokenizer.chat_template()) metadata.set("tokenizer.chat_template", *tokenizer.chat_template());
}

}  // namespace cotan
