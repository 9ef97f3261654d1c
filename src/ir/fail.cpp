// The formatting behind `fail` and `require`, kept out of their callers.
#include "ir/fail.h"

namespace cotan {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args arguments) {
  throw Error(kind, fmt::vformat(format, arguments));
}

}  // namespace cotan
