// Tokens and their spellings, in flat tables that fill in a few milliseconds.
#include "text/vocabulary.h"

#include <xxhash.h>

#include <bit>
#include <chrono>

#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr size_t kLongestSpelling = 1024;  // with the limit on tokens, offsets fit 32 bits

uint64_t hash_of(std::string_view spelling) {
  return XXH3_64bits_withSeed(spelling.data(), spelling.size(), hash_seed());
}

uint16_t tag_of(uint64_t hash) { return hash >> 48; }

}  // namespace

uint64_t hash_seed() {
  static const uint64_t seed = [] {
    const auto now = std::chrono::steady_clock::now();
    return XXH3_64bits(&now, sizeof now);
  }();
  return seed;
}

int32_t checked_token(int64_t number) {
  check_file(number >= 0 && number < kMostTokens, "the token {} is negative, or past the limit of {}", number,
             kMostTokens - 1);
  return static_cast<int32_t>(number);
}

Vocabulary::Vocabulary(size_t capacity) : room_(capacity) {
  check_supported(capacity <= kMostTokens, "{} tokens are past the limit of {}", capacity, kMostTokens);
  slots_.resize(std::bit_ceil(capacity + capacity / 2 + 1));
  by_token_.reserve(capacity);
}

size_t Vocabulary::slot_of(std::string_view spelling, uint64_t hash) const {
  for (size_t slot = hash;; ++slot) {
    slot &= slots_.size() - 1;
    const Entry& entry = slots_[slot];
    if (entry.token == kNoToken || (entry.tag == tag_of(hash) && spelling_of(entry) == spelling)) return slot;
  }
}

void Vocabulary::add(std::string_view spelling, int64_t token) {
  if (room_-- == 0) fail(ErrorKind::Internal, "a vocabulary has outgrown its table");
  check_supported(spelling.size() <= kLongestSpelling, "the token {} has {} bytes, past the limit of {}", token,
                  spelling.size(), kLongestSpelling);
  const uint64_t hash = hash_of(spelling);
  const Entry entry{.offset = static_cast<uint32_t>(spellings_.size()),
                    .size = static_cast<uint16_t>(spelling.size()),
                    .tag = tag_of(hash),
                    .token = checked_token(token)};
  spellings_ += spelling;
  slots_[slot_of(spelling, hash)] = entry;
  if (token >= size()) by_token_.resize(token + 1);
  by_token_[token] = entry;
  longest_ = std::max(longest_, spelling.size());
}

int32_t Vocabulary::find(std::string_view spelling) const {
  return spelling.size() > longest_ ? kNoToken : slots_[slot_of(spelling, hash_of(spelling))].token;
}

std::optional<std::string_view> Vocabulary::spelling(int32_t token) const {
  if (token < 0 || token >= size() || by_token_[token].token == kNoToken) return {};
  return spelling_of(by_token_[token]);
}

}  // namespace cotan::text
