// Lets fmt print the IR's types.
#pragma once

#include <fmt/core.h>

#include "cotan/device.h"
#include "cotan/node_parts.h"
#include "cotan/op_kind.h"
#include "cotan/shape.h"

namespace cotan {

std::string to_string(const Ints& values);  ///< "[1,-2]"
inline const std::string& to_string(const SharedText& shared) { return shared.text(); }

/// A sentence about a name that is not among `known`: the nearest of them if one is close, or else a list.
std::string suggest(std::string_view name, const std::vector<std::string>& known);

struct ToStringFormatter {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  template <class T>
  auto format(const T& value, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", cotan::to_string(value));
  }
};

}  // namespace cotan

// clang-format off
template <> struct fmt::formatter<cotan::Device> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::Dims> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::DType> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::Ints> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::OpKind> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::Scalar> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::Shape> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::SharedText> : cotan::ToStringFormatter {};
template <> struct fmt::formatter<cotan::TensorType> : cotan::ToStringFormatter {};
// clang-format on
