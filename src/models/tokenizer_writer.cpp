// Spells the stages that text/gguf_reader.cpp makes for decoders: pairs over bytes, and SentencePiece's scored pieces.
#include "models/tokenizer_writer.h"

#include "ir/fail.h"
#include "models/json_writer.h"
#include "text/pipeline.h"

namespace cotan::models {
namespace {

using namespace text;
using Texts = std::vector<std::string>;

std::string step(const char* type, JsonEntries entries = {}) {
  entries["type"] = json_text(type);
  return json_object(entries);
}

std::string sequence(const char* key, const Texts& steps) {
  return steps.empty() ? "null" : step("Sequence", {{key, json_list(steps)}});
}

std::string spell(const Pattern& pattern) {
  return json_object({{pattern.is_literal() ? "String" : "Regex", json_text(pattern.source())}});
}

std::string replacement(const Pattern& pattern, std::string_view content) {
  return step("Replace", {{"pattern", spell(pattern)}, {"content", json_text(content)}});
}

std::string byte_level() {
  return step("ByteLevel", {{"add_prefix_space", "false"}, {"trim_offsets", "false"}, {"use_regex", "false"}});
}

std::string spell(const Normalizer& normalizer) {
  Texts steps;
  for (const NormalizerStep& each : normalizer) {
    if (const auto* prepend = std::get_if<Prepend>(&each)) {
      if (!prepend->content.empty()) steps.push_back(step("Prepend", {{"prepend", json_text(prepend->content)}}));
    } else if (const auto* replace = std::get_if<Replace>(&each)) {
      steps.push_back(replacement(replace->pattern, replace->content));
    } else {
      steps.push_back(step("NFC"));
    }
  }
  return sequence("normalizers", steps);
}

std::string spell(const PreTokenizer& pre_tokenizer) {
  constexpr const char* kSchemes[] = {"never", "first", "always"};
  Texts steps;
  for (const PreTokenizerStep& each : pre_tokenizer) {
    if (const auto* split = std::get_if<Split>(&each)) {
      steps.push_back(step(
          "Split", {{"pattern", spell(split->pattern)}, {"behavior", json_text("Isolated")}, {"invert", "false"}}));
    } else if (const auto* marking = std::get_if<MarkSpaces>(&each)) {
      steps.push_back(step("Metaspace", {{"replacement", json_text(marking->mark)},
                                         {"prepend_scheme", json_text(kSchemes[static_cast<int>(marking->before)])},
                                         {"split", "false"}}));
    } else {
      steps.push_back(byte_level());
    }
  }
  return sequence("pretokenizers", steps);
}

std::string spell(const Detokenizer& detokenizer) {
  const auto* strip = std::get_if<StripText>(&detokenizer.back());
  if (!strip) return byte_level();
  Texts steps{replacement(Pattern::literal(kVisibleSpace), " "), step("ByteFallback"), step("Fuse")};
  if (strip->count > 0) steps.push_back(step("Strip", {{"content", json_text(" ")}, {"start", "1"}, {"stop", "0"}}));
  return sequence("decoders", steps);
}

std::string spell_frames(const Tokenizer& tokenizer, const Frames& frames) {
  JsonEntries special;
  const auto spell_parts = [&](const std::vector<FramePart>& frame) {
    Texts parts;
    for (const auto [token, type] : frame) {
      const std::string name = token >= 0 ? tokenizer.spelling(token) : (token == FramePart::kFirstText ? "A" : "B");
      const std::string id = json_text(name);
      parts.push_back(json_object(
          {{token >= 0 ? "SpecialToken" : "Sequence", json_object({{"id", id}, {"type_id", std::to_string(type)}})}}));
      if (token >= 0)
        special[name] =
            json_object({{"id", id}, {"ids", json_list({std::to_string(token)})}, {"tokens", json_list({id})}});
    }
    return json_list(parts);
  };
  const std::string single = spell_parts(frames.single), pair = spell_parts(frames.pair);
  return step("TemplateProcessing", {{"single", single}, {"pair", pair}, {"special_tokens", json_object(special)}});
}

std::string spell(const std::vector<AddedToken>& tokens) {
  Texts items;
  for (const AddedToken& added : tokens) {
    items.push_back(json_object({{"id", std::to_string(added.token)},
                                 {"content", json_text(added.content)},
                                 {"special", json_flag(added.special)},
                                 {"normalized", json_flag(added.normalized)},
                                 {"single_word", json_flag(added.single_word)},
                                 {"lstrip", json_flag(added.lstrip)},
                                 {"rstrip", json_flag(added.rstrip)}}));
  }
  return json_list(items);
}

/// Scores join any two neighbours that spell a token. So each way to cut one in two is a merge, the best tokens first.
std::vector<Merge> merges_from_scores(const Vocabulary& vocabulary, const std::vector<float>& scores) {
  std::vector<Merge> merges;
  for (int32_t token = 0; token < vocabulary.size(); ++token) {
    const std::string_view spelling = vocabulary.spelling(token).value_or("");
    for (size_t cut = 1; cut < spelling.size(); ++cut) {
      const int32_t left = vocabulary.find(spelling.substr(0, cut));
      const int32_t right = left == kNoToken ? kNoToken : vocabulary.find(spelling.substr(cut));
      if (right != kNoToken) merges.push_back({left, right, token});
    }
  }
  std::ranges::stable_sort(merges, std::greater(), [&](const Merge& merge) { return scores[merge.result]; });
  return merges;
}

/// Joined by hand, since an ordered JSON object looks through all its keys for each new one.
std::string spell(const Vocabulary& vocabulary, const Bpe& bpe) {
  const auto spelling = [&](int32_t token) { return json_text(*vocabulary.spelling(token)); };
  std::string tokens;
  for (int32_t token = 0; token < vocabulary.size(); ++token) {
    if (vocabulary.spelling(token) && vocabulary.find(*vocabulary.spelling(token)) == token)
      tokens += fmt::format("{}{}: {}", tokens.empty() ? "" : ", ", spelling(token), token);
  }
  Texts merges;
  for (const Merge& merge : bpe.scores.empty() ? bpe.merges.by_rank() : merges_from_scores(vocabulary, bpe.scores))
    merges.push_back(json_list({spelling(merge.left), spelling(merge.right)}));
  return fmt::format(
      R"({{"type": "BPE", "unk_token": {}, "fuse_unk": {}, "byte_fallback": {}, "ignore_merges": {}, "vocab": {{{}}}, "merges": {}}})",
      bpe.fallback.unknown == kNoToken ? "null" : spelling(bpe.fallback.unknown), bpe.fuses_unknown,
      !bpe.fallback.bytes.empty(), bpe.ignores_merges, tokens, json_list(merges));
}

}  // namespace

std::map<std::string, std::string> tokenizer_files(const Tokenizer& tokenizer) {
  const Stages& stages = tokenizer.state().pipeline->stages();
  const auto* bpe = std::get_if<Bpe>(&stages.model);
  if (!bpe) fail(ErrorKind::Unsupported, "cotan writes only tokenizers that merge pairs (BPE)");
  const JsonEntries parts{
      {"added_tokens", spell(stages.added)},          {"normalizer", spell(stages.normalizer)},
      {"pre_tokenizer", spell(stages.pre_tokenizer)}, {"post_processor", spell_frames(tokenizer, stages.frames)},
      {"decoder", spell(stages.detokenizer)},         {"model", spell(stages.vocabulary, *bpe)}};
  std::string whole = R"({"version": "1.0")";
  for (const auto& [key, part] : parts) whole += fmt::format(",\n\"{}\": {}", key, part);

  JsonEntries config{{"tokenizer_class", json_text("PreTrainedTokenizerFast")},
                     {"model_input_names", R"(["input_ids", "attention_mask"])"},
                     {"clean_up_tokenization_spaces", "false"}};
  for (const auto& [role, token] : stages.roles) config[role + "_token"] = json_text(tokenizer.spelling(token));
  std::map<std::string, std::string> files{{"tokenizer.json", whole + "}\n"},
                                           {"tokenizer_config.json", json_object(config)}};
  if (tokenizer.chat_template()) files["chat_template.jinja"] = *tokenizer.chat_template();
  return files;
}

}  // namespace cotan::models
