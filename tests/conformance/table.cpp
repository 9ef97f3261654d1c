// Gathers the conformance table, and makes each row's graph and data.
#include "conformance/table.h"

#include <cmath>

#include "conformance/rows.h"
#include "ops/block_formats.h"
#include "ops/linear_algebra.h"

namespace cotan::conformance {
namespace {

/// Gives each f16 of random blocks the exponent that keeps its term of a weight below about 1.
void tame_scales(std::span<uint8_t> data, const BlockLayout& layout) {
  const int code_bits = layout.codebook == Codebook::None ? layout.codes.bits() : 8;
  const auto set_exponent = [](uint8_t& high_byte, int bits) { high_byte = (high_byte & 0x83) | (15 - bits) << 2; };
  for (size_t block = 0; block < data.size(); block += layout.bytes) {
    set_exponent(data[block + layout.scale_at + 1], code_bits + layout.group_scales.bits());
    if (layout.has_minimum()) set_exponent(data[block + layout.minimum_at + 1], 1 + layout.group_minimums.bits());
  }
}

DType type_of(const Data& data, DType floats) { return data.dtype == DType::F32 ? floats : data.dtype; }

}  // namespace

Value joined(const Values& parts) {
  Values flat;
  for (const Value& part : parts) {
    if (part) flat.push_back(cast(flatten(part), parts[0].dtype()));
  }
  return concat(flat);
}

Cases chained(std::initializer_list<Cases> families) {
  Cases cases;
  for (const Cases& family : families) cases.insert(cases.end(), family.begin(), family.end());
  return cases;
}

Cases composed(Cases rows) {
  for (Case& row : rows) row.is_composed = true;
  return rows;
}

Graph Case::graph(DType floats) const {
  Graph graph(name);
  Values inputs;
  for (const Data& data : operands)
    inputs.push_back(graph.input(std::to_string(inputs.size()), data.shape, type_of(data, floats)));
  graph.set_outputs({build(inputs)});
  return graph;
}

Feeds Case::feeds(DType floats, uint64_t seed) const {
  Feeds feeds;
  for (const Data& data : operands) {
    const Tensor numbers = Tensor::normal(data.shape, seed * 16 + feeds.size(), 1, DType::F64);
    for (double& number : numbers.mutable_data<double>()) {
      if (data.low < data.high) number = data.low + (data.high - data.low) * std::erfc(number / std::sqrt(2)) / 2;
      if (!is_float(data.dtype)) number = std::floor(number);
    }
    const Tensor tensor = numbers.cast(type_of(data, floats));
    if (data.format) tame_scales(tensor.mutable_data<uint8_t>(), layout_of(*data.format));
    feeds.push_back({std::to_string(feeds.size()), tensor});
  }
  return feeds;
}

Names Case::differentiable() const {
  Names names;
  const Graph built = graph();
  if (is_flat || !is_float(built.type(built.outputs()[0].id).dtype)) return names;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (is_float(operands[i].dtype)) names.emplace_back(std::to_string(i));
  }
  return names;
}

bool Case::has_linear_algebra() const {
  const Graph built = graph();
  return std::ranges::any_of(built.nodes(), is_linear_algebra, &Node::kind);
}

const std::vector<Case>& table() {
  static const Cases all = chained({
      array_rows(),
      fourier_rows(),
      layer_rows(),
      linalg_rows(),
      numerics_rows(),
      quantized_rows(),
  });
  return all;
}

}  // namespace cotan::conformance
