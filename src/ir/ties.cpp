// Which value a parameter gets when `with_params` may have called it by several names.
#include "ir/ties.h"

#include <cstring>

#include "cotan/ops.h"
#include "ir/elements.h"
#include "ir/fail.h"
#include "ir/same_data.h"

namespace cotan {
namespace {

constexpr int64_t kTile = 32;  // both sides of a transposed tile stay in L1

Shape as_matrix(const Shape& shape) {
  const auto* rows = std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size > 1; });
  return {*rows, shape.element_count() / *rows};
}

template <size_t kBytes>
void transpose_elements(const std::byte* from, std::byte* to, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = top; row < std::min(top + kTile, rows); ++row)
        std::memcpy(to + (column * rows + row) * kBytes, from + (row * columns + column) * kBytes, kBytes);
    }
  }
}

[[noreturn]] void fail_on_conflict(const Tie& tie) {
  fail(ErrorKind::InvalidArgument,
       "\"{}\" is tied to \"{}\" in one model and not in another; models in one graph share parameters by name",
       tie.name, tie.original);
}

/// A value that was given under one of a parameter's names, in the parameter's own shape.
struct Offer {
  const Tie* tie;  ///< Null for its own name.
  Tensor value;
};

/// Those of the frame's latest call that names the parameter at all. One under its own name comes first.
std::vector<Offer> latest_offers(const Frame& frame, const std::string& name, const TensorType& type,
                                 std::span<const Tie> ties) {
  if (!frame.values) return {};
  std::vector<std::pair<const Tie*, const GivenValue*>> latest;
  const auto consider = [&](const Tie* tie) {
    const auto found = frame.values->find(tie ? tie->name : name);
    if (found == frame.values->end()) return;
    if (!latest.empty() && latest[0].second->call < found->second.call) latest.clear();
    if (latest.empty() || latest[0].second->call == found->second.call) latest.emplace_back(tie, &found->second);
  };
  consider(nullptr);
  for (const Tie& tie : ties) {
    if (tie.original == name && !tie.is_apart) consider(&tie);
  }
  std::vector<Offer> offers;
  for (const auto& [tie, given] : latest) {
    const Tensor value =
        conform(*given, {tie ? tie->shape : type.shape, type.dtype}, "parameter", tie ? tie->name : name);
    offers.push_back({tie, tie ? across(*tie, value, type.shape) : value});
  }
  return offers;
}

}  // namespace

std::span<const Tie> ties_of(const Graph& graph) {
  const Ties* ties = find_annotation<Ties>(graph);
  return ties ? std::span(ties->all) : std::span<const Tie>();
}

const Tie* find_tie(const Graph& graph, std::string_view name) {
  const std::span<const Tie> ties = ties_of(graph);
  const auto found = std::ranges::find(ties, name, &Tie::name);
  return found == ties.end() ? nullptr : &*found;
}

void add_ties(Graph& graph, std::span<const Tie> ties) {
  for (const Tie& tie : ties) {
    const Tie* known = find_tie(graph, tie.name);
    const bool agrees = known ? known->original == tie.original && known->is_apart == tie.is_apart
                              : tie.is_apart || !find_param(graph, tie.name);
    if (!agrees) fail_on_conflict(tie);
    if (!known) annotation<Ties>(graph).all.push_back(tie);
  }
}

void require_untied(const Graph& graph, const std::string& name) {
  if (const Tie* tie = find_tie(graph, name); tie && !tie->is_apart) fail_on_conflict(*tie);
}

Tensor across(const Tie& tie, const Tensor& side, const Shape& other) {
  if (!tie.is_transposed) return side.reshape(other);
  const Tensor host = Stowage::lease(side.to(Device::Cpu));
  Tensor result = Tensor::empty(other, side.dtype());
  const size_t bytes = size_of(side.dtype());  // of a float
  const auto transpose = bytes == 2   ? transpose_elements<2>
                         : bytes == 4 ? transpose_elements<4>
                                      : transpose_elements<8>;
  const Shape matrix = as_matrix(side.shape());
  transpose(static_cast<const std::byte*>(host.raw()), static_cast<std::byte*>(result.mutable_raw()), matrix[0],
            matrix[1]);
  return std::move(result).frozen();
}

Value across(const Tie& tie, const Value& side, const Shape& other) {
  const auto shaped = [](const Value& x, const Shape& shape) {
    return x.shape() == shape ? x : reshape(x, shape.to_vector());
  };
  return shaped(tie.is_transposed ? transpose(shaped(side, as_matrix(side.shape()))) : side, other);
}

Tensor given_value(const Graph& graph, const std::string& name, const TensorType& type) {
  for (const Frame& frame : state_of(graph).frames) {
    if (!frame.values || frame.values->empty()) continue;
    const std::vector<Offer> offers = latest_offers(frame, name, type, ties_of(graph));
    if (!offers.empty()) return offers[0].value;
  }
  return {};
}

void part_by_given_values(const Graph& graph, std::span<Tie> ties, const TensorType& original) {
  for (const Frame& frame : state_of(graph).frames) {
    const auto is_given = [&](const Tie& tie) { return frame.values && frame.values->contains(tie.name); };
    if (std::ranges::none_of(ties, is_given)) continue;
    const std::vector<Offer> offers = latest_offers(frame, ties[0].original, original, ties);
    for (const Offer& offer : offers) {
      if (offer.tie && !same_data(offer.value, offers[0].value)) ties[offer.tie - ties.data()].is_apart = true;
    }
  }
  const Ties* own = find_annotation<Ties>(graph);
  if (own && own->caller) part_by_given_values(*own->caller, ties, original);
}

}  // namespace cotan
