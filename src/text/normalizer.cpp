// The first stage of a tokenizer: steps that rewrite the text.
#include "text/normalizer.h"

#include "text/checks.h"

namespace cotan::text {
namespace {

/// The blocks that the `tokenizers` library takes for Chinese.
bool is_ideograph(char32_t code) {
  static constexpr std::pair<char32_t, char32_t> kBlocks[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return code >= kBlocks[0].first &&
         std::ranges::any_of(kBlocks, [&](const auto& block) { return code >= block.first && code <= block.second; });
}

std::string_view cleaned(char32_t code, std::string_view bytes) {
  if (code == '\t' || code == '\n' || code == '\r') return " ";
  if (is_control(code) || bytes == kReplacementCharacter) return "";
  return is_white_space(code) ? " " : bytes;
}

TracedText run(EachCharacter step, const TracedText& text) {
  TracedText result;
  for (const Character c : Characters(text.bytes())) {
    const std::string_view same = c.in(text.bytes());
    const auto put = [&](std::string_view bytes) { result.append(bytes, text.origin(c.begin)); };
    switch (step) {
      case EachCharacter::Lowercase: put(lowercase(c.code)); break;
      case EachCharacter::DropMarks: put(is_mark(c.code) ? "" : same); break;
      case EachCharacter::DropNonspacingMarks: put(is_nonspacing_mark(c.code) ? "" : same); break;
      case EachCharacter::Clean: put(cleaned(c.code, same)); break;
      case EachCharacter::PadIdeographs: is_ideograph(c.code) ? put(" " + std::string(same) + " ") : put(same); break;
    }
  }
  return result;
}

TracedText run(NormalForm form, const TracedText& text) { return to_normal_form(text, form); }

TracedText run(Trim trim, const TracedText& text) {
  const size_t begin = trim.left ? skip_forward(text.bytes(), 0, is_white_space) : 0;
  const size_t end = trim.right ? skip_backward(text.bytes(), text.size(), is_white_space) : text.size();
  return text.slice({begin, std::max(begin, end)});
}

TracedText run(const Replace& replace, const TracedText& text) { return replace_all(replace, text); }

TracedText run(const Prepend& prepend, const TracedText& text) {
  TracedText result(prepend.content, text.origin(0));
  result.append(text);
  return result;
}

TracedText run(const CharacterMap& map, const TracedText& text) { return map.apply(text); }

}  // namespace

Normalizer bert_normalizer(const BertSettings& settings) {
  Normalizer steps;
  if (settings.clean) steps.emplace_back(EachCharacter::Clean);
  if (settings.pad_ideographs) steps.emplace_back(EachCharacter::PadIdeographs);
  if (settings.strip_accents) steps.insert(steps.end(), {NormalForm{}, EachCharacter::DropNonspacingMarks});
  if (settings.lowercase) steps.emplace_back(EachCharacter::Lowercase);
  return steps;
}

TracedText replace_all(const Replace& replace, const TracedText& text) {
  TracedText result;
  size_t done = 0;
  Search search(replace.pattern);
  for (const Extent match : search.find_all(text.bytes())) {
    result.append(text, {done, match.begin});
    result.append(replace.content, text.origin(match));
    check_growth(result.size(), text.size());
    done = match.end;
  }
  result.append(text, {done, text.size()});
  return result;
}

TracedText normalize(const Normalizer& normalizer, TracedText text) {
  const size_t original = text.size();
  for (const NormalizerStep& step : normalizer) {
    if (text.size() == 0) break;
    text = std::visit([&](const auto& chosen) { return run(chosen, text); }, step);
    check_growth(text.size(), original);
  }
  return text;
}

}  // namespace cotan::text
