// Finds products with decoded weights, and gathers of their rows.
#include "transforms/raise_decoding.h"

#include "ops/quantized.h"

namespace cotan {
namespace {

/// The node of `decoded` as another of the ops on its matrix. It keeps the attributes, which let no device round.
Value reading_codes(OpKind kind, const Value& first, const Value& decoded) {
  Values operands = values_of(decoded.node().operands, decoded.graph());
  operands.insert(operands.begin(), first);
  return emit(kind, operands, decoded.node().attributes, {{{}, decoded.dtype()}});
}

Value raise_product(const Value& product) {
  const Value x = operand(product, 0), w = operand(product, 1);
  if (is(w, OpKind::DecodeWeights)) return reading_codes(OpKind::QuantizedMatMulBackward, x, w);
  if (!is(w, OpKind::Transpose) || !is(operand(w), OpKind::DecodeWeights)) return {};
  return reading_codes(OpKind::QuantizedMatMul, x, operand(w));
}

Value raise_rows(const Value& rows) {
  const Value table = operand(rows, 0), indices = operand(rows, 1);
  const auto& index = attributes<IndexAttributes>(rows.node());
  if (!is(table, OpKind::DecodeWeights) || index.axis != 0 || !index.wraps || indices.shape()[1] != 1) return {};
  return reading_codes(OpKind::QuantizedGather, flatten(indices), table);
}

}  // namespace

Value raise_decoding(const Value& root, const Uses& /*uses*/) {
  return is(root, OpKind::MatMul) ? raise_product(root) : raise_rows(root);
}

}  // namespace cotan
