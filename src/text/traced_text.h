// Text that knows who wrote each of its bytes, so that a user's words cannot pose as a template's.
#pragma once

#include <algorithm>
#include <vector>

#include "text/utf8.h"

namespace cotan::text {

/// The index of a message, or one of the constants. What is made from several origins has the greatest.
using Origin = int32_t;
inline constexpr Origin kFromTemplate = -2;
inline constexpr Origin kFromVariable = -1;

/// Always valid UTF-8.
class TracedText {
 public:
  TracedText() = default;
  explicit TracedText(std::string_view bytes, Origin origin = kFromTemplate) { append(bytes, origin); }

  const std::string& bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  Origin origin(size_t at) const { return at < origins_.size() ? origins_[at] : kFromTemplate; }
  Origin origin(Extent part) const {
    Origin greatest = kFromTemplate;
    for (size_t at = part.begin; at < std::min(part.end, origins_.size()); ++at)
      greatest = std::max(greatest, origins_[at]);
    return greatest;
  }

  void append(std::string_view bytes, Origin origin = kFromTemplate) {
    if (origin != kFromTemplate) {
      origins_.resize(size(), kFromTemplate);
      origins_.resize(size() + bytes.size(), origin);
    }
    bytes_ += bytes;
  }
  void append(const TracedText& other, Extent part) {
    if (const size_t end = std::min(part.end, other.origins_.size()); part.begin < end) {
      origins_.resize(size(), kFromTemplate);
      origins_.insert(origins_.end(), other.origins_.data() + part.begin, other.origins_.data() + end);
    }
    bytes_ += part.in(other.bytes_);
  }
  void append(const TracedText& other) { append(other, {0, other.size()}); }

  TracedText slice(Extent part) const {
    TracedText result;
    result.append(*this, part);
    return result;
  }

 private:
  std::string bytes_;
  std::vector<Origin> origins_;  ///< Bytes past its end are the template's, so plain text costs nothing here.
};

}  // namespace cotan::text
