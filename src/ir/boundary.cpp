// Strings and sequences as the tensors that carry them.
#include "cotan/boundary.h"

#include <bit>
#include <cstring>

#include "ir/boundary.h"
#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {

std::string member_name(const std::string& sequence, size_t position) {
  return fmt::format("{}.{}", sequence, position);
}

size_t padded_width(const std::vector<std::string>& strings) {
  size_t longest = 16;  // most labels and categories are shorter, and so share a signature
  for (const std::string& string : strings) longest = std::max(longest, string.size());
  return std::bit_ceil(longest);
}

bool Port::is_carried_by(std::string_view tensor) const {
  if (!tensor.starts_with(name)) return false;
  const std::string_view rest = tensor.substr(name.size());
  if (is_optional && rest == kNoneSuffix) return true;
  if (kind != Kind::Sequence) return rest.empty();
  const bool is_position = rest.size() > 1 && rest[0] == '.' && rest.find_first_not_of("0123456789", 1) == rest.npos;
  return is_position || rest == kEmptySuffix;
}

const Port* Boundary::find(std::string_view name) const {
  const auto found = std::ranges::find(ports, name, &Port::name);
  return found == ports.end() ? nullptr : &*found;
}

const Port* Boundary::carried_by(std::string_view tensor) const {
  const auto found = std::ranges::find_if(ports, [&](const Port& port) { return port.is_carried_by(tensor); });
  return found == ports.end() ? nullptr : &*found;
}

Tensor from_strings(const std::vector<std::string>& strings, const Shape& shape) {
  require(std::ssize(strings) == shape.element_count(), "{} strings do not fill the shape {}", strings.size(), shape);
  const size_t width = padded_width(strings);
  Ints sizes = shape.to_vector();
  sizes.push_back(static_cast<int64_t>(width));
  Tensor bytes = Tensor::zeros(sizes, DType::U8);
  char* row = static_cast<char*>(bytes.mutable_raw());
  for (const std::string& string : strings) {
    require(string.find('\0') == std::string::npos, "a string cannot hold a zero byte");
    string.copy(row, width);
    row += width;
  }
  return bytes;
}

std::vector<std::string> to_strings(const Tensor& bytes) {
  require(bytes.dtype() == DType::U8 && bytes.shape().rank() > 0,
          "strings are u8 with a last axis for their bytes, unlike {}", bytes.type());
  const Tensor host = bytes.to(Device::Cpu);
  const size_t width = host.shape()[-1];
  std::vector<std::string> strings(host.shape().with(-1, 1).element_count());
  const char* row = static_cast<const char*>(host.raw());
  for (size_t i = 0; i < strings.size() && width > 0; ++i, row += width) strings[i].assign(row, strnlen(row, width));
  return strings;
}

Feeds from_sequence(const std::string& name, const std::vector<Tensor>& tensors) {
  if (tensors.empty()) return {{name + kEmptySuffix, Tensor::empty({0}, DType::Bool)}};
  Feeds feeds;
  for (const Tensor& tensor : tensors) feeds.push_back({member_name(name, feeds.size()), tensor});
  return feeds;
}

std::optional<std::vector<Tensor>> to_sequence(const Results& results, const std::string& name) {
  const std::span<const std::string> names = results.names();
  if (std::ranges::count(names, name + kNoneSuffix) > 0) return std::nullopt;
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == member_name(name, tensors.size())) tensors.push_back(results[i]);
  }
  require(!tensors.empty() || std::ranges::count(names, name + kEmptySuffix) > 0, "no output is a sequence \"{}\"",
          name);
  return tensors;
}

}  // namespace cotan
