// Tokens and their spellings, in flat tables that fill in a few milliseconds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cotan::text {

inline constexpr int32_t kNoToken = -1;
inline constexpr int64_t kMostTokens = 1 << 22;  // and merges; Gemma has an eighth of it

/// Throws unless it is within the limit on tokens.
int32_t checked_token(int64_t number);

class Vocabulary {
 public:
  /// With room for so many spellings.
  explicit Vocabulary(size_t capacity = 0);

  /// The last to be added counts, for a spelling and for a token.
  void add(std::string_view spelling, int64_t token);

  int32_t find(std::string_view spelling) const;
  std::optional<std::string_view> spelling(int32_t token) const;
  /// One more than the largest token.
  int32_t size() const { return static_cast<int32_t>(by_token_.size()); }
  size_t longest_spelling() const { return longest_; }

 private:
  struct Entry {
    uint32_t offset = 0;
    uint16_t size = 0;
    uint16_t tag = 0;  ///< More bits of the hash, which spare most comparisons.
    int32_t token = kNoToken;
  };
  std::string_view spelling_of(const Entry& entry) const { return {spellings_.data() + entry.offset, entry.size}; }
  size_t slot_of(std::string_view spelling, uint64_t hash) const;

  std::string spellings_;
  std::vector<Entry> slots_;  ///< Open addressing, at most two thirds full.
  std::vector<Entry> by_token_;
  size_t room_;
  size_t longest_ = 0;
};

/// Differs between runs, so that no file can be made to collide in a table.
uint64_t hash_seed();

}  // namespace cotan::text
