// The formatting behind `fail` and `require`, kept out of their callers.
#include "ir/fail.h"

namespace cotan {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args arguments) {
  std::string message = fmt::vformat(format, arguments);
  // A name from a file may hold a NUL, at which `what()` would end.
  for (size_t at = 0; (at = message.find('\0', at)) != std::string::npos;) message.replace(at, 1, "\\x00");
  throw Error(kind, message);
}

}  // namespace cotan
