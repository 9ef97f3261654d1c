// The second stage of a tokenizer: steps that cut a text into words, which no token crosses, and respell them.
#include "text/pre_tokenizer.h"

#include "text/byte_level.h"
#include "text/checks.h"

namespace cotan::text {
namespace {

/// Whether a part continues the word of the part before it.
bool continues_word(Split::Behavior behavior, bool previous_matches, bool matches) {
  switch (behavior) {
    case Split::Behavior::MergedWithPrevious: return matches && !previous_matches;
    case Split::Behavior::MergedWithNext: return previous_matches && !matches;
    case Split::Behavior::Contiguous: return previous_matches == matches;
    default: return false;
  }
}

void split_word(const Split& split, Extent word, const std::vector<Extent>& matches, std::vector<Extent>& words) {
  size_t done = word.begin;
  bool is_first = true, previous_matches = false;
  const auto add_part = [&](size_t end, bool is_match) {
    is_match = is_match != split.invert;
    if (!is_first && continues_word(split.behavior, previous_matches, is_match)) {
      words.back().end = end;
    } else if (!is_match || split.behavior != Split::Behavior::Removed) {
      words.push_back({done, end});
    }
    done = end;
    is_first = false;
    previous_matches = is_match;
  };
  for (const Extent match : matches) {
    if (done < word.begin + match.begin) add_part(word.begin + match.begin, false);
    add_part(word.begin + match.end, true);
  }
  if (done < word.end) add_part(word.end, false);
}

void run(const Split& split, Words& input) {
  Search search(split.pattern);
  std::vector<Extent> words;
  for (const Extent word : input.words) split_word(split, word, search.find_all(word.in(input.text)), words);
  std::erase_if(words, [](Extent word) { return word.size() == 0; });
  input.words = std::move(words);
}

/// `write(word, starts_input, text)` appends a word's new spelling.
template <class Write>
void respell(Words& input, const Write& write) {
  std::string text;
  input.starts_input &= !input.words.empty() && input.words[0].begin == 0;
  for (Extent& word : input.words) {
    const size_t begin = text.size();
    write(word.in(input.text), input.starts_input && word.begin == 0, text);
    word = {begin, text.size()};
  }
  input.text = std::move(text);
}

void run(const MarkSpaces& step, Words& input) {
  using enum MarkSpaces::Before;
  respell(input, [&](std::string_view word, bool starts_input, std::string& text) {
    const bool wants_mark = step.before == Always || (step.before == First && starts_input);
    if (wants_mark && !word.starts_with(' ') && !word.starts_with(step.mark)) text += step.mark;
    for (const char c : word) c == ' ' ? text += step.mark : text += c;
  });
}

void run(SpellBytes /*step*/, Words& input) {
  respell(input,
          [](std::string_view word, bool /*starts_input*/, std::string& text) { append_in_alphabet(word, text); });
}

}  // namespace

MarkSpaces::Before parse_prepend_scheme(std::string_view name) {
  if (name == "never") return MarkSpaces::Before::Never;
  if (name == "first") return MarkSpaces::Before::First;
  check_supported(name == "always", "cotan lacks the prepend_scheme \"{}\"", name);
  return MarkSpaces::Before::Always;
}

Split split_on_white_space() { return {Pattern::regex(R"(\s+)"), Split::Behavior::Removed}; }

Split split_on_punctuation(Split::Behavior behavior) { return {Pattern::regex(R"([!-/:-@\[-`{-~\p{P}])"), behavior}; }

Words pre_tokenize(const PreTokenizer& pre_tokenizer, std::string_view text, bool starts_input) {
  Words words{.text = std::string(text), .starts_input = starts_input};
  if (!text.empty()) words.words = {{0, text.size()}};
  for (const PreTokenizerStep& step : pre_tokenizer) {
    std::visit([&](const auto& chosen) { run(chosen, words); }, step);
    check_growth(words.text.size(), text.size());
  }
  return words;
}

}  // namespace cotan::text
