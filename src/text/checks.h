// The errors of those that read a tokenizer or a template.
#pragma once

#include <string_view>

#include "ir/fail.h"

namespace cotan::text {

/// Fails with ErrorKind::BadFile unless the condition holds.
template <class... Args>
void check_file(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) {
  if (!condition) [[unlikely]]
    throw_error(ErrorKind::BadFile, format, fmt::make_format_args(arguments...));
}

/// Fails with ErrorKind::Unsupported unless the condition holds.
template <class... Args>
void check_supported(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) {
  if (!condition) [[unlikely]]
    throw_error(ErrorKind::Unsupported, format, fmt::make_format_args(arguments...));
}

/// Runs `action`, and puts `place` before the message of any error.
template <class Action>
auto within(std::string_view place, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", place, error.what());
  }
}

/// Steps that each double a text would soon fill the memory. Unicode's longest expansion is elevenfold.
inline void check_growth(size_t size, size_t original) {
  constexpr size_t kMostGrowth = 64, kSlack = 1024;
  check_supported(size <= kMostGrowth * original + kSlack,
                  "the tokenizer makes a text over {} times as long, which is the limit", kMostGrowth);
}

}  // namespace cotan::text
