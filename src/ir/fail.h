// Throwing an Error with a formatted message.
#pragma once

#include <fmt/core.h>

#include "cotan/error.h"

namespace cotan {

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args arguments);

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> format, const Args&... arguments) {
  throw_error(kind, format, fmt::make_format_args(arguments...));
}

/// Fails with ErrorKind::InvalidArgument unless the condition holds.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) {
  if (!condition) [[unlikely]]
    throw_error(ErrorKind::InvalidArgument, format, fmt::make_format_args(arguments...));
}

}  // namespace cotan
