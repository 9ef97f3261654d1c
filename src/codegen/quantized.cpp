// Turns the products with quantized weights that get no kernel of their own into plain ones.
#include "codegen/quantized.h"

#include "codegen/span_reader.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

constexpr int64_t kDeepest = 1 << 24;  // the bytes of the rows that a group of threads shares are counted in 32 bits

bool stays_fused(const Application& op, const QuantizedLimits& limits) {
  const auto* groups = std::get_if<GroupCoding>(&op.attributes<QuantizedAttributes>().coding);
  const int64_t most_rows = op[0].dtype() == DType::F32 ? limits.most_fused_rows : limits.most_fused_half_rows;
  return op.node.kind == OpKind::QuantizedMatMul && op[0].shape()[0] <= most_rows && op[0].dtype() != DType::F64 &&
         (!groups || groups->group % 4 == 0);
}

Value multiply_decoded(const Application& op, int64_t most_bytes) {
  const QuantizedMatrix w = matrix_of(op);
  const DType dtype = op.type().dtype;
  const bool is_forward = op.node.kind == OpKind::QuantizedMatMul;
  // With so many rows in each part, every part is aligned.
  const int64_t run_bytes = kCodesAlignment * w.depth() * static_cast<int64_t>(size_of(dtype));
  const int64_t rows = std::max<int64_t>(most_bytes / run_bytes, 1) * kCodesAlignment;
  Values products;
  for (int64_t first = 0; first < w.rows(); first += rows) {
    const Range range{first, first + rows};
    QuantizedMatrix part = w;
    for (Value& stored : part.stored) stored = slice(stored, 0, range);
    const Value weights = decode(part, dtype);
    products.push_back(is_forward ? matmul(op[0], transpose(weights)) : matmul(slice(op[0], 1, range), weights));
  }
  if (products.size() == 1) return products[0];
  if (is_forward) return concat(products, 1);
  Value total;
  for (const Value& product : products) total = add_optional(total, widen(product));
  return cast(total, dtype);
}

}  // namespace

bool reads_spans(OpKind kind) {
  return kind == OpKind::DecodeWeights || kind == OpKind::QuantizedMatMul || kind == OpKind::QuantizedMatMulBackward;
}

Types stored_types(const Node& node, Types operands) {
  if (node.kind != OpKind::DecodeWeights) operands.erase(operands.begin());
  return operands;
}

bool can_read_spans(const Graph& graph, const Node& node) {
  return can_read_spans(stored_types(node, operand_types(graph, node)));
}

bool can_read_spans(const Types& stored) {
  return stored[0].shape[1] <= kDeepest && std::ranges::count(stored, DType::F64, &TensorType::dtype) == 0;
}

bool is_aligned_part(const View& view) { return view.is_contiguous() && view.offset % kCodesAlignment == 0; }

bool is_integer_product(OpKind kind) { return kind == OpKind::IntegerMatMul || kind == OpKind::IntegerConv; }

bool is_exact_in_f32(const Application& product) {
  constexpr int64_t kMostTerms = (1 << 24) / (255 * 255);
  const bool is_matmul = product.node.kind == OpKind::IntegerMatMul;
  return (is_matmul ? product[0].shape()[-1] : product[1].shape().with(0, 1).element_count()) <= kMostTerms;
}

Graph widen_integer_products(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    if (!is_integer_product(op.node.kind)) return {};
    const DType dtype = is_exact_in_f32(op) ? DType::F32 : DType::I32;
    const auto centred = [&](size_t factor) { return (cast(op[factor], dtype) - cast(op[2 + factor], dtype)).id(); };
    const Values sums = append(op.graph, {.kind = op.node.kind == OpKind::IntegerConv ? OpKind::Conv : OpKind::MatMul,
                                          .operands = {centred(0), centred(1)},
                                          .results = {{op.type().shape, dtype}},
                                          .attributes = op.node.attributes});
    return {cast(sums[0], DType::I32)};
  });
}

Graph fit_quantized(const Graph& graph, const QuantizedLimits& limits) {
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!reads_spans(op.node.kind) || op.node.kind == OpKind::DecodeWeights || stays_fused(op, limits)) return {};
    return {multiply_decoded(op, limits.most_decoded_bytes)};
  });
}

}  // namespace cotan
