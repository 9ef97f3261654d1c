// Tokens that are found whole in a text, before its words are.
#pragma once

#include <bitset>
#include <functional>
#include <vector>

#include "text/utf8.h"

namespace cotan::text {

struct AddedToken {
  std::string content;
  int32_t token;
  bool special = false;
  bool normalized = false;   ///< It is looked for in the normalized text.
  bool single_word = false;  ///< But not beside a letter or a digit.
  bool lstrip = false;       ///< It swallows the white space before it.
  bool rstrip = false;
};

/// Whether it is bracketed, as "<s>" and "[INST]" are. A role or a template may also name an ordinary word, such as a
/// padding token that is "!", which must stay what it is.
inline bool looks_like_markup(std::string_view spelling) {
  return spelling.size() > 2 && (spelling.starts_with('<') || spelling.starts_with('['));
}

class TokenFinder {
 public:
  /// Whether these bytes may be this token.
  using Permission = std::function<bool(const AddedToken&, Extent)>;
  struct Match {
    Extent extent;  ///< With the white space that it swallows.
    int32_t token;
  };

  TokenFinder() = default;
  explicit TokenFinder(std::vector<AddedToken> tokens);

  /// From left to right, and at each place the longest that is permitted.
  std::vector<Match> find_all(std::string_view text, const Permission& permits) const;

 private:
  const AddedToken* longest_at(std::string_view text, size_t begin, const Permission& permits) const;

  std::vector<AddedToken> tokens_;  ///< Sorted, so those with a common start lie together, as in a trie.
  std::bitset<256> first_bytes_;
};

}  // namespace cotan::text
