// A file's strings as the rows of bytes that hold them.
#pragma once

#include "cotan/boundary.h"
#include "formats/onnx/model.h"
#include "ir/boundary.h"
#include "ir/fail.h"

namespace cotan::onnx {

/// Every row is as long as the longest, so one long string among many must not make a small file ask for gigabytes.
inline Tensor stored_strings(const Strings& strings, const Shape& shape) {
  constexpr size_t kFreeBytes = 1 << 20, kMostGrowth = 1024;
  size_t bytes = strings.size();
  for (const std::string& string : strings) bytes += string.size();
  if (strings.size() * padded_width(strings) > kFreeBytes + kMostGrowth * bytes)
    fail(ErrorKind::Unsupported, "its strings grow past the limit, {} times, when padded to the longest", kMostGrowth);
  return from_strings(strings, shape).frozen();
}

inline Tensor stored_strings(const Strings& strings) { return stored_strings(strings, {std::ssize(strings)}); }

}  // namespace cotan::onnx
