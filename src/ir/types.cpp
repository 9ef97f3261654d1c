// Shapes, and the names of types, devices and policies.
#include <algorithm>
#include <charconv>

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 56;  // leaves room to count bytes and strides without overflow

// Never destroyed, since other threads may still need them while the process exits.
const std::vector<std::string>& device_names() {
  static const auto& names =
      *new std::vector<std::string>{"cpu", "reference", "cuda", "gpu", "metal", "mlx", "ane", "auto"};
  return names;
}

const std::vector<std::string>& policy_names() {
  static const auto& names = *new std::vector<std::string>{"f32", "tf32", "mixed", "mixed-bf16", "f64"};
  return names;
}

template <class Enum>
Enum parse_name(std::string_view text, const std::vector<std::string>& names, const char* what) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end())
    fail(ErrorKind::InvalidArgument, "no {} is called \"{}\"; {}", what, text, suggest(text, names));
  return static_cast<Enum>(found - names.begin());
}

template <class Items, class Print>
std::string bracketed(const Items& items, Print print) {
  std::string text = "[";
  for (const auto& item : items) text += (text.size() > 1 ? "," : "") + print(item);
  return text + "]";
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  for (size_t j = 0; j < row.size(); ++j) row[j] = j;
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter != b[j - 1]);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

Shape::Shape(std::span<const int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  const auto refuse = [&](std::string_view why, ErrorKind kind = ErrorKind::InvalidArgument) {
    fail(kind, "shape {}: {}", Ints(sizes.begin(), sizes.end()), why);
  };
  if (sizes.size() > kMaxRank)
    refuse(fmt::format("the rank is above the limit of {}", kMaxRank), ErrorKind::Unsupported);
  int64_t extent = 1;  // an empty tensor's other sizes are bounded too, since strides multiply them
  for (int axis = 0; axis < rank_; ++axis) {
    const int64_t size = sizes_[axis] = sizes[axis];
    if (size < 0) refuse("a size is negative");
    if (__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent) || extent > kMaxElements) {
      refuse("too many elements");
    }
    element_count_ *= size;
  }
}

int64_t Shape::from_end(int64_t axis) const {
  require(axis < 0 && axis >= -rank_, "shape {} has no axis {}", *this, axis);
  return sizes_[axis + rank_];
}

Shape Shape::with(int64_t axis, int64_t size) const {
  require(axis >= -rank_ && axis < rank_, "shape {} has no axis {}", *this, axis);
  auto sizes = sizes_;
  sizes[axis < 0 ? axis + rank_ : axis] = size;
  return std::span<const int64_t>(sizes.data(), rank_);
}

std::string to_string(DType dtype) {
  constexpr const char* kNames[] = {"f32", "f16", "bf16", "f64", "bool", "i8", "i16",
                                    "i32", "i64", "u8",   "u16", "u32",  "u64"};
  return kNames[static_cast<int>(dtype)];
}

std::string to_string(Scalar value) {
  if (value.dtype() == DType::F64) return fmt::format("{}", value.as<double>());
  return value.dtype() == DType::I64 ? std::to_string(value.as<int64_t>()) : std::to_string(value.as<uint64_t>());
}

std::string to_string(const Ints& values) {
  return bracketed(values, [](int64_t value) { return std::to_string(value); });
}

std::string to_string(const Shape& shape) { return to_string(shape.to_vector()); }
std::string to_string(const TensorType& type) { return to_string(type.dtype) + to_string(type.shape); }

std::string to_string(const Dims& dims) {
  return bracketed(dims, [](const Dim& dim) {
    if (!dim.is_dynamic) return std::to_string(dim.size);
    return dim.name.empty() ? std::string("?") : dim.name;
  });
}

std::string to_string(Device device) {
  const std::string& name = device_names()[static_cast<int>(device.kind)];
  return device.index == 0 ? name : fmt::format("{}:{}", name, device.index);
}

Device parse_device(std::string_view text) {
  const size_t colon = text.find(':');
  Device device{parse_name<DeviceKind>(text.substr(0, colon), device_names(), "device")};
  if (colon != std::string_view::npos) {
    const auto [end, error] = std::from_chars(text.data() + colon + 1, text.data() + text.size(), device.index);
    require(error == std::errc() && end == text.data() + text.size() && device.index >= 0,
            "device \"{}\": the index after the colon must be a number from 0", text);
  }
  return device;
}

std::string to_string(PrecisionPolicy policy) { return policy_names()[static_cast<int>(policy)]; }

PrecisionPolicy parse_policy(std::string_view text) {
  return parse_name<PrecisionPolicy>(text, policy_names(), "precision");
}

std::string suggest(std::string_view name, const std::vector<std::string>& known) {
  constexpr size_t kMostListed = 8;
  if (known.empty()) return "there are none";
  const std::string* nearest = nullptr;
  size_t least = (name.size() + 2) / 3 + 1;  // a third of the letters may be wrong
  for (const std::string& candidate : known) {
    if (const size_t distance = edit_distance(name, candidate); distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  if (nearest) return fmt::format("did you mean \"{}\"?", *nearest);
  std::string text = known.size() == 1 ? "there is only " : "there are ";
  for (size_t i = 0; i < std::min(known.size(), kMostListed); ++i)
    text += fmt::format("{}\"{}\"", i ? ", " : "", known[i]);
  return known.size() > kMostListed ? fmt::format("{} and {} more", text, known.size() - kMostListed) : text;
}

}  // namespace cotan
