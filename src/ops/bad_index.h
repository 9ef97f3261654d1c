// The words in which every device reports an index that is out of range.
#pragma once

#include <cstdint>
#include <string>

#include "ir/format.h"

namespace cotan {

/// What a float label that is no whole number becomes, so that it is out of range. It fits the 32 bits that some
/// devices hold an index in, and no f32 has this value.
inline constexpr int64_t kFractionalLabel = INT32_MIN + 1;
inline constexpr const char* kFractionalLabelMessage = "a label is not a whole number";

inline std::string describe_bad_index(int64_t index, int64_t length) {
  if (index == kFractionalLabel) return kFractionalLabelMessage;
  return fmt::format("index {} is out of range for an axis of size {}", index, length);
}

}  // namespace cotan
