// The tokenizer.json of Hugging Face's `tokenizers` library.
#include "text/tokenizer_json.h"

#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr size_t kMostSteps = 64;  // in a stage, and parts in a frame
constexpr size_t kLongestAffix = 16;

[[noreturn]] void refuse(std::string_view type) { fail(ErrorKind::Unsupported, "cotan lacks the type \"{}\"", type); }

/// Calls `read(type, step)` for the step, or for each of a "Sequence", which lists them under `key`.
void for_each_step(const Json& step, std::string_view key,
                   const std::function<void(std::string_view, const Json&)>& read) {
  size_t count = 0;
  const std::function<void(const Json&)> visit = [&](const Json& part) {
    const std::string_view type = part.at("type").string();
    check_supported(++count <= kMostSteps, "its steps are past the limit of {}", kMostSteps);
    if (type != "Sequence") return read(type, part);
    for (const Json& item : part.at(key).items()) visit(item);
  };
  if (!step.is_null()) visit(step);
}

std::string read_character(const Json& value) {
  check_file(count_characters(value.string()) == 1, "\"{}\" is not one character", value.key());
  return std::string(value.string());
}

std::string read_affix(const Json& value, std::string_view fallback = "") {
  const std::string_view affix = value.string_or(fallback);
  check_supported(affix.size() <= kLongestAffix, "\"{}\" is past the limit of {} bytes", value.key(), kLongestAffix);
  return std::string(affix);
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  const Json* literal = pattern.find("String");
  return literal ? Pattern::literal(literal->string()) : Pattern::regex(pattern.at("Regex").string());
}

Replace read_replace(const Json& step) { return {read_pattern(step), std::string(step.at("content").string())}; }

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    check_file(value != kNowhere, "the map of characters is not base64");
    bits = bits << 6 | value;
    count += 6;
    if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

Normalizer read_normalizer_step(std::string_view type, const Json& step) {
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return {NormalForm{.compatible = type[2] == 'K', .composed = type.ends_with('C')}};
  if (type == "Lowercase") return {EachCharacter::Lowercase};
  if (type == "StripAccents") return {EachCharacter::DropMarks};
  if (type == "Strip") return {Trim{step.at("strip_left").boolean(), step.at("strip_right").boolean()}};
  if (type == "Replace") return {read_replace(step)};
  if (type == "Prepend") return {Prepend{read_affix(step.at("prepend"))}};
  if (type == "Precompiled") return {CharacterMap(from_base64(step["precompiled_charsmap"].string_or("")))};
  if (type != "BertNormalizer") refuse(type);
  const bool lowercase = step.at("lowercase").boolean();
  return bert_normalizer({.clean = step.at("clean_text").boolean(),
                          .pad_ideographs = step.at("handle_chinese_chars").boolean(),
                          .strip_accents = step["strip_accents"].boolean_or(lowercase),
                          .lowercase = lowercase});
}

Split::Behavior read_behavior(const Json& step) {
  using enum Split::Behavior;
  const std::string_view name = step["behavior"].string_or("Isolated");
  if (name == "Removed") return Removed;
  if (name == "MergedWithPrevious") return MergedWithPrevious;
  if (name == "MergedWithNext") return MergedWithNext;
  if (name == "Contiguous") return Contiguous;
  check_supported(name == "Isolated", "cotan lacks the behavior \"{}\"", name);
  return Isolated;
}

MarkSpaces read_metaspace(const Json& step) {
  const bool has_prefix = step["add_prefix_space"].boolean_or(true);  // the older spelling
  return {read_character(step.at("replacement")),
          parse_prepend_scheme(has_prefix ? step["prepend_scheme"].string_or("always") : "never")};
}

PreTokenizer read_pre_tokenizer_step(std::string_view type, const Json& step) {
  using enum Split::Behavior;
  if (type == "Split") return {Split{read_pattern(step), read_behavior(step), step["invert"].boolean_or(false)}};
  if (type == "WhitespaceSplit") return {split_on_white_space()};
  if (type == "Punctuation") return {split_on_punctuation(read_behavior(step))};
  if (type == "BertPreTokenizer") return {split_on_white_space(), split_on_punctuation()};
  if (type == "CharDelimiterSplit") return {Split{Pattern::literal(read_character(step.at("delimiter"))), Removed}};
  if (type == "Whitespace")
    return {Split{Pattern::regex(R"([\w\x{200C}\x{200D}]+|[^\w\x{200C}\x{200D}\s]+)"), Removed, /*invert=*/true}};
  if (type == "Digits")
    return {Split{Pattern::regex(kEachDigit), step.at("individual_digits").boolean() ? Isolated : Contiguous}};

  PreTokenizer steps;
  if (type == "Metaspace") {
    const MarkSpaces marking = read_metaspace(step);
    steps.emplace_back(marking);
    if (step["split"].boolean_or(true)) steps.emplace_back(Split{Pattern::literal(marking.mark), MergedWithNext});
  } else if (type == "ByteLevel") {
    if (step.at("add_prefix_space").boolean()) steps.emplace_back(MarkSpaces{" "});
    if (step["use_regex"].boolean_or(true)) steps.emplace_back(Split{Pattern::regex(kGpt2Words)});
    steps.emplace_back(SpellBytes{});
  } else {
    refuse(type);
  }
  return steps;
}

template <class Steps>
Steps read_stage(const Json& stage, std::string_view key, Steps (*read_step)(std::string_view, const Json&)) {
  Steps steps;
  for_each_step(stage, key, [&](std::string_view type, const Json& step) {
    for (auto& part : read_step(type, step)) steps.push_back(std::move(part));
  });
  return steps;
}

DetokenizerStep read_decoder_step(std::string_view type, const Json& step) {
  if (type == "ByteLevel") return JoinBytes{};
  if (type == "ByteFallback") return JoinByteTokens{};
  if (type == "WordPiece") return JoinWords{read_affix(step.at("prefix")), step.at("cleanup").boolean()};
  if (type == "BPEDecoder") return EndWords{read_affix(step.at("suffix"))};
  if (type == "Replace") return read_replace(step);
  if (type == "Strip")
    return StripTokens{read_character(step.at("content")), step.at("start").integer(), step.at("stop").integer()};
  if (type != "Metaspace") refuse(type);
  const MarkSpaces marking = read_metaspace(step);
  return UnmarkSpaces{marking.mark, marking.before != MarkSpaces::Before::Never};
}

/// A step that follows the fusing of all tokens into one, as one that takes them singly.
DetokenizerStep after_fusing(DetokenizerStep step, std::string_view type) {
  if (const auto* strip = std::get_if<StripTokens>(&step); strip && strip->right == 0)
    return StripText{strip->character, strip->left};
  const auto* replace = std::get_if<Replace>(&step);
  check_supported(replace && replace->pattern.is_literal() && count_characters(replace->pattern.source()) == 1,
                  "cotan lacks this \"{}\" after the tokens are fused", type);
  return step;
}

Detokenizer read_decoder(const Json& decoder) {
  if (decoder.is_null()) return {JoinWords{}};
  Detokenizer steps;
  bool is_fused = false;
  for_each_step(decoder, "decoders", [&](std::string_view type, const Json& step) {
    if (type != "Fuse")
      steps.push_back(is_fused ? after_fusing(read_decoder_step(type, step), type) : read_decoder_step(type, step));
    is_fused |= type == "Fuse" || type == "ByteLevel";
  });
  return steps;
}

std::vector<FramePart> read_frame(const Json& frame, const Json& special_tokens, int text_count) {
  std::vector<FramePart> parts;
  for (const Json& item : frame.items()) {
    const Json* text = item.find("Sequence");
    const Json& part = text ? *text : item.at("SpecialToken");
    const std::string_view name = part.at("id").string();
    const int32_t type = checked_token(part.at("type_id").integer());
    if (text) {
      check_file(name == "A" || (name == "B" && text_count == 2), "\"{}\" has no text \"{}\"", frame.key(), name);
      parts.push_back({name == "A" ? FramePart::kFirstText : FramePart::kSecondText, type});
    } else {
      for (const Json& token : special_tokens.at(name).at("ids").items())
        parts.push_back({checked_token(token.integer()), type});
    }
    check_supported(std::max(parts.size(), frame.items().size()) <= kMostSteps, "\"{}\" is past the limit of {} parts",
                    frame.key(), kMostSteps);
  }
  return parts;
}

Frames read_post_processor(const Json& processor) {
  std::optional<Frames> frames;
  for_each_step(processor, "processors", [&](std::string_view type, const Json& step) {
    if (type == "ByteLevel") return;  // it only trims offsets
    check_supported(!frames, "cotan lacks a second step that adds tokens, as this \"{}\" does", type);
    const auto token = [&](std::string_view role) { return checked_token(step.at(role).pair().second.integer()); };
    if (type == "BertProcessing") {
      frames = bert_frames(token("cls"), token("sep"));
    } else if (type == "RobertaProcessing") {
      frames = roberta_frames(token("cls"), token("sep"));
    } else if (type == "TemplateProcessing") {
      frames = {read_frame(step.at("single"), step["special_tokens"], 1),
                read_frame(step.at("pair"), step["special_tokens"], 2)};
    } else {
      refuse(type);
    }
  });
  return frames.value_or(Frames{});
}

Fallback read_fallback(const Json& model, const Vocabulary& vocabulary) {
  Fallback fallback;
  if (const Json& spelling = model["unk_token"]; !spelling.is_null())
    fallback.unknown = vocabulary.find(spelling.string());
  if (const Json& token = model["unk_id"]; !token.is_null()) {
    fallback.unknown = checked_token(token.integer());
    check_file(fallback.unknown < vocabulary.size(), "\"unk_id\" is {}, which the vocabulary lacks", fallback.unknown);
  }
  if (model["byte_fallback"].boolean_or(false)) fallback.use_bytes(vocabulary);
  return fallback;
}

Bpe read_bpe(const Json& model, const Vocabulary& vocabulary) {
  check_supported(model["dropout"].is_null() || model["dropout"].real() == 0,
                  "cotan lacks \"dropout\", which makes the tokens random");
  const Json::Children merges = model.at("merges").items();
  Bpe bpe{.merges = MergeTable(merges.size()),
          .fallback = read_fallback(model, vocabulary),
          .fuses_unknown = model["fuse_unk"].boolean_or(false),
          .ignores_merges = model["ignore_merges"].boolean_or(false),
          .continuation = read_affix(model["continuing_subword_prefix"]),
          .ending = read_affix(model["end_of_word_suffix"])};
  for (const Json& merge : merges) {
    if (!merge.is_string()) {
      const auto [left, right] = merge.pair();
      bpe.merges.add(left.string(), right.string(), vocabulary, bpe.continuation);
    } else if (!merge.string().starts_with("#version")) {
      bpe.merges.add_line(merge.string(), vocabulary, bpe.continuation);
    }
  }
  return bpe;
}

Unigram read_unigram(const Json& model, Vocabulary& vocabulary) {
  const Json::Children pieces = model.at("vocab").items();
  vocabulary = Vocabulary(pieces.size());
  std::vector<double> scores;
  for (const Json& piece : pieces) {
    const auto [spelling, score] = piece.pair();
    vocabulary.add(spelling.string(), std::ssize(scores));
    scores.push_back(score.real());
  }
  Unigram unigram{.fallback = read_fallback(model, vocabulary)};
  unigram.set_scores(std::move(scores));
  return unigram;
}

/// Older files do not state it.
std::string_view type_of_model(const Json& model) {
  if (const Json* type = model.find("type")) return type->string();
  if (model.find("merges")) return "BPE";
  if (model.find("max_input_chars_per_word")) return "WordPiece";
  return model.at("vocab").kind() == Json::Kind::Array ? "Unigram" : "WordLevel";
}

SubwordModel read_model(const Json& model, Vocabulary& vocabulary) {
  const std::string_view type = type_of_model(model);
  if (type == "Unigram") return read_unigram(model, vocabulary);
  if (type != "BPE" && type != "WordPiece" && type != "WordLevel") refuse(type);
  vocabulary = read_vocabulary(model.at("vocab"));
  if (type == "BPE") return read_bpe(model, vocabulary);
  if (type == "WordLevel") return WordLevel{read_fallback(model, vocabulary)};
  return WordPiece{.fallback = read_fallback(model, vocabulary),
                   .continuation = read_affix(model["continuing_subword_prefix"], "##"),
                   .most_characters = model.at("max_input_chars_per_word").integer()};
}

std::vector<AddedToken> read_added_tokens(const Json& list, const Vocabulary& vocabulary) {
  std::vector<AddedToken> tokens;
  for (const Json& description : list.items()) {
    AddedToken& added = tokens.emplace_back(read_added_token(description));
    added.token = vocabulary.find(added.content);
    if (added.token == kNoToken) added.token = checked_token(description.at("id").integer());
  }
  return tokens;
}

}  // namespace

Vocabulary read_vocabulary(const Json& vocabulary) {
  Vocabulary result(vocabulary.members().size());
  for (const Json& token : vocabulary.members()) result.add(token.key(), token.integer());
  return result;
}

AddedToken read_added_token(const Json& description) {
  const bool special = description["special"].boolean_or(false);
  return {.content = std::string(description.at("content").string()),
          .token = kNoToken,
          .special = special,
          .normalized = description["normalized"].boolean_or(!special),
          .single_word = description["single_word"].boolean_or(false),
          .lstrip = description["lstrip"].boolean_or(false),
          .rstrip = description["rstrip"].boolean_or(false)};
}

Stages read_tokenizer_json(const Json& file) {
  Stages stages;
  const auto read = [&](std::string_view key, const std::function<void(const Json&)>& action) {
    const Json& part = key == "model" ? file.at(key) : file[key];
    within(key, [&] { action(part); });
  };
  read("normalizer",
       [&](const Json& part) { stages.normalizer = read_stage(part, "normalizers", read_normalizer_step); });
  read("pre_tokenizer",
       [&](const Json& part) { stages.pre_tokenizer = read_stage(part, "pretokenizers", read_pre_tokenizer_step); });
  read("post_processor", [&](const Json& part) { stages.frames = read_post_processor(part); });
  read("decoder", [&](const Json& part) { stages.detokenizer = read_decoder(part); });
  read("model", [&](const Json& part) { stages.model = read_model(part, stages.vocabulary); });
  read("added_tokens", [&](const Json& part) { stages.added = read_added_tokens(part, stages.vocabulary); });
  return stages;
}

}  // namespace cotan::text
