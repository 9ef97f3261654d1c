// What a tokenizer looks for in a text: a string, or a regular expression, which PCRE2 runs.
#pragma once

#include <memory>
#include <vector>

#include "text/utf8.h"

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;
struct pcre2_real_match_context_8;

namespace cotan::text {

class Pattern {
 public:
  Pattern() = default;
  static Pattern literal(std::string_view text);
  /// In the dialect of Oniguruma, which tokenizers are written in. What PCRE2 would read otherwise is respelled, or
  /// refused.
  static Pattern regex(std::string_view source);
  /// As RE2 reads it, for ONNX: classes such as \w are ASCII's, and ^ and $ are the ends of the text.
  static Pattern ascii_regex(std::string_view source);

  const std::string& source() const { return source_; }
  bool is_literal() const { return !code_; }
  bool is_literal(std::string_view text) const { return is_literal() && source_ == text; }

 private:
  friend class Search;
  static Pattern compile(std::string_view source, std::string (*respell)(std::string_view), uint32_t options);
  std::string source_;
  std::shared_ptr<const pcre2_real_code_8> code_;
};

/// One thread's use of a pattern. It throws once the pattern has backtracked out of proportion to the text.
class Search {
 public:
  explicit Search(const Pattern& pattern);
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;
  ~Search();

  /// From left to right, none overlapping. They last until the next call.
  const std::vector<Extent>& find_all(std::string_view text);

 private:
  bool find(std::string_view text, size_t from, Extent& match);
  int try_regex(std::string_view text, size_t first, size_t last, uint32_t steps);
  int try_each_place(std::string_view text, size_t from);

  const Pattern& pattern_;
  pcre2_real_match_data_8* data_ = nullptr;
  pcre2_real_match_context_8* context_ = nullptr;
  int64_t spare_steps_;
  std::vector<Extent> matches_;
};

}  // namespace cotan::text
