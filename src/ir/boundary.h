// The details of the forms that cotan/boundary.h describes.
#pragma once

#include <string>
#include <vector>

namespace cotan {

inline constexpr const char* kEmptySuffix = ".empty";
inline constexpr const char* kNoneSuffix = ".none";

std::string member_name(const std::string& sequence, size_t position);
/// The last axis that `from_strings` would give them.
size_t padded_width(const std::vector<std::string>& strings);

}  // namespace cotan
