// The flags for generating that `generate` and `bench` share.
#pragma once

#include <cotan/language_model.h>

#include "shared_flags.h"

namespace cotan::cli {

/// For a number that may be 0, and so is less than any that a user can give.
inline constexpr int kNotGiven = -1;

template <class T>
std::optional<T> if_given(T number) {
  return number == kNotGiven ? std::nullopt : std::optional(number);
}

struct GenerationFlags {
  double temperature = kNotGiven, top_p = kNotGiven, min_p = kNotGiven, repetition_penalty = kNotGiven;
  int64_t top_k = kNotGiven, seed = 0;
  std::string cache_type;

  /// `flags`, followed by those for sampling and --cache-type.
  std::vector<Flag> after(std::vector<Flag> flags);
  /// Throws for wrong usage, so that it is found before any work is done.
  void check() const;
  bool operator==(const GenerationFlags&) const = default;

  GeneratorOptions generator_options(const Session& session) const;
  ReplyOptions reply_options() const;
};

}  // namespace cotan::cli
