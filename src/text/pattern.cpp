// What a tokenizer looks for in a text: a string, or a regular expression, which PCRE2 runs.
#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr size_t kLongestSource = 8192;
// PCRE2 counts steps afresh at each place of the text. So each place gets a few, and the rest come from one purse.
constexpr uint32_t kFreeSteps = 1000;
constexpr int64_t kSpareSteps = 10'000'000;
constexpr int64_t kSpareStepsPerByte = 200;

// The two libraries disagree on these classes, so they are spelled out.
constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";
constexpr std::string_view kWordCharacters = R"(\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{24B6}-\x{24E9}\x{1F130}-\x{1F149})"
                                             R"(\x{1F150}-\x{1F169}\x{1F170}-\x{1F189})";
// Outside a class, Oniguruma's \w also takes the superscripts and fractions of Latin-1.
constexpr std::string_view kLatinNumbers = R"(\xB2\xB3\xB9\xBC-\xBE)";

std::string respell_escape(char letter, bool in_class) {
  if (letter == 'v') return R"(\x0B)";
  if (in_class) {
    if (letter == 's' || letter == 'w') return std::string(letter == 's' ? kSpaces : kWordCharacters);
  } else {
    const std::string word = fmt::format("{}{}", kWordCharacters, kLatinNumbers);
    if (letter == 's' || letter == 'S') return fmt::format("[{}{}]", letter == 'S' ? "^" : "", kSpaces);
    if (letter == 'w' || letter == 'W') return fmt::format("[{}{}]", letter == 'W' ? "^" : "", word);
    if (letter == 'b') return fmt::format("(?:(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}]))", word);
  }
  check_supported(std::string_view("BCEGHKQVchyY").find(letter) == kNowhere, "cotan lacks its \\{}", letter);
  return {'\\', letter};
}

/// Each of these is valid in both dialects, with different meanings.
void refuse_false_friends(std::string_view rest, bool in_class) {
  for (const std::string_view mark : {"[", "&&"})
    check_supported(!in_class || !rest.starts_with(mark), "cotan lacks its {} within a class", mark);
  if (in_class) return;
  for (const std::string_view mark : {"(?m", "(?im", "(?x", "(?#", "(*", "{,", "[]", "[^]"})
    check_supported(!rest.starts_with(mark), "cotan lacks its {}", mark);
  const size_t after_count = std::min(rest.find_first_not_of("0123456789,", 1), rest.size());
  check_supported(rest[0] != '{' || !rest.substr(after_count).starts_with("}+"), "cotan lacks its {{n}}+");
}

std::string respell(std::string_view source) {
  std::string result;
  bool in_class = false;
  for (size_t at = 0; at < source.size(); ++at) {
    const std::string_view rest = source.substr(at);
    if (rest.starts_with("\\u") && rest.size() >= 6) {
      result += fmt::format("\\x{{{}}}", rest.substr(2, 4));
      at += 5;
    } else if (rest[0] == '\\' && rest.size() >= 2) {
      result += respell_escape(source[++at], in_class);
    } else {
      refuse_false_friends(rest, in_class);
      in_class = rest[0] == '[' || (in_class && rest[0] != ']');
      result += rest[0];
    }
  }
  return result;
}

std::string describe_fault(int code) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(code, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()); }

}  // namespace

Pattern Pattern::literal(std::string_view text) {
  check_file(!text.empty(), "a pattern is empty");
  Pattern pattern;
  pattern.source_ = text;
  return pattern;
}

Pattern Pattern::regex(std::string_view source) { return compile(source, respell, PCRE2_UCP | PCRE2_MULTILINE); }

Pattern Pattern::ascii_regex(std::string_view source) {
  return compile(
      source, [](std::string_view same) { return std::string(same); }, PCRE2_DOLLAR_ENDONLY | PCRE2_NEVER_BACKSLASH_C);
}

Pattern Pattern::compile(std::string_view source, std::string (*respell)(std::string_view), uint32_t options) {
  check_supported(source.size() <= kLongestSource, "a regular expression is past the limit of {} bytes",
                  kLongestSource);
  return within(fmt::format("the regular expression \"{}\"", source), [&] {
    const std::string respelled = respell(source);
    int fault = 0;
    size_t place = 0;
    pcre2_code* code = pcre2_compile(units(respelled), respelled.size(), options | PCRE2_UTF | PCRE2_USE_OFFSET_LIMIT,
                                     &fault, &place, nullptr);
    if (!code) fail(ErrorKind::BadFile, "{}", describe_fault(fault));
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where it cannot, the interpreter runs
    Pattern pattern;
    pattern.source_ = source;
    pattern.code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
    return pattern;
  });
}

Search::Search(const Pattern& pattern) : pattern_(pattern), spare_steps_(kSpareSteps) {
  if (pattern.is_literal()) return;
  data_ = pcre2_match_data_create(1, nullptr);
  context_ = pcre2_match_context_create(nullptr);
  if (!data_ || !context_) throw std::bad_alloc();
}

Search::~Search() {
  pcre2_match_data_free(data_);
  pcre2_match_context_free(context_);
}

const std::vector<Extent>& Search::find_all(std::string_view text) {
  spare_steps_ += kSpareStepsPerByte * std::ssize(text);
  matches_.clear();
  Extent match{};
  for (size_t from = 0; from <= text.size() && find(text, from, match);) {
    const bool is_empty = match.size() == 0;
    if (!is_empty || matches_.empty() || matches_.back().end != match.end) matches_.push_back(match);
    if (match.end == text.size()) break;
    from = is_empty ? character_at(text, match.end).end : match.end;
  }
  return matches_;
}

bool Search::find(std::string_view text, size_t from, Extent& match) {
  if (pattern_.is_literal()) {
    const size_t begin = find_part(text, pattern_.source(), from);
    match = {begin, begin + pattern_.source().size()};
    return begin != kNowhere;
  }
  int outcome = try_regex(text, from, PCRE2_UNSET, kFreeSteps);
  if (outcome == PCRE2_ERROR_MATCHLIMIT) outcome = try_each_place(text, from);
  if (outcome == PCRE2_ERROR_NOMATCH) return false;
  if (outcome < 0) {
    fail(ErrorKind::Unsupported, "the tokenizer's regular expression \"{}\" is too costly on this text: {}",
         pattern_.source(), describe_fault(outcome));
  }
  const size_t* ends = pcre2_get_ovector_pointer(data_);
  match = {ends[0], ends[1]};
  return true;
}

/// Looks for a match that starts between `first` and `last`.
int Search::try_regex(std::string_view text, size_t first, size_t last, uint32_t steps) {
  pcre2_set_match_limit(context_, steps);
  pcre2_set_offset_limit(context_, last);
  return pcre2_match(pattern_.code_.get(), units(text), text.size(), first, PCRE2_NO_UTF_CHECK, data_, context_);
}

int Search::try_each_place(std::string_view text, size_t from) {
  for (size_t at = from;; at = character_at(text, at).end) {
    int outcome = PCRE2_ERROR_MATCHLIMIT;
    for (int64_t steps = kFreeSteps; outcome == PCRE2_ERROR_MATCHLIMIT; steps *= 2) {
      if (steps > kFreeSteps) spare_steps_ -= steps;
      if (spare_steps_ < 0 || steps > UINT32_MAX) return outcome;
      outcome = try_regex(text, at, at, steps);
    }
    if (outcome != PCRE2_ERROR_NOMATCH || at == text.size()) return outcome;
  }
}

}  // namespace cotan::text
