// Products with quantized weights, and gathers from them. Each decomposes into decoding and the float op.
#include "ops/quantized.h"

#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/family.h"
#include "ops/weight_updates.h"

namespace cotan {
namespace {

int64_t group_count(const GroupCoding& coding, int64_t depth) { return (depth + coding.group - 1) / coding.group; }

/// Checks the stored operands, and gives the shape of W.
Shape check_stored(const Node& node, std::span<const TensorType> stored, const Check& check) {
  const auto& [coding, depth, activation_bits] = attributes<QuantizedAttributes>(node);
  check(!stored.empty() && stored[0].shape.rank() == 2, "needs a matrix of codes");
  const Shape matrix{stored[0].shape[0], depth};
  if (const auto* format = std::get_if<BlockFormat>(&coding)) {
    check(stored.size() == 1 && decoded_shape(stored[0], *format, check) == matrix, "{} is not {} in {}", stored[0],
          matrix, to_string(*format));
    return matrix;
  }
  const auto& groups = std::get<GroupCoding>(coding);
  check((groups.bits == 2 || groups.bits == 4 || groups.bits == 8) && groups.group > 0 &&
            groups.group % (8 / groups.bits) == 0 && (groups.codebook == Codebook::None || groups.bits == 4),
        "groups of {} codes of {} bits are not supported", groups.group, groups.bits);
  check(stored.size() == (groups.zero ? 2 : 3), "was given {} stored operands", stored.size());
  const Shape per_group = matrix.with(1, group_count(groups, depth));
  check.has_type(stored[0], {matrix.with(1, per_group[1] * (groups.group / (8 / groups.bits))), DType::U8},
                 "the codes");
  check.is_float(stored[1]);
  check.has_type(stored[1], {per_group, stored[1].dtype}, "the scales");
  if (!groups.zero) {
    check(is_float(stored[2].dtype) || stored[2].dtype == DType::U8 || stored[2].dtype == DType::I8,
          "the zero points must be floats or bytes, but are {}", stored[2]);
    check.has_type(stored[2], {per_group, stored[2].dtype}, "the zero points");
  }
  return matrix;
}

Types infer_decode(const Node& node, const Types& operands, const Check& check) {
  check.is_float(stated_type(node, check));
  return {{check_stored(node, operands, check), node.results[0].dtype}};
}

Types infer_product(const Node& node, const Types& operands, const Check& check) {
  check(!operands.empty(), "has no operand");
  const Shape w = check_stored(node, std::span(operands).subspan(1), check);
  const TensorType& x = operands[0];
  const int inner = node.kind == OpKind::QuantizedMatMul ? 1 : 0;
  check.is_float(x);
  check(x.shape.rank() == 2 && x.shape[1] == w[inner], "{} does not fit the weights {}", x.shape, w);
  return {{x.shape.with(1, w[1 - inner]), x.dtype}};
}

Types infer_gather(const Node& node, const Types& operands, const Check& check) {
  check(!operands.empty(), "has no operand");
  const Shape w = check_stored(node, std::span(operands).subspan(1), check);
  const auto& [shape, dtype] = operands[0];
  check(shape.rank() == 1 && (dtype == DType::I32 || dtype == DType::I64), "{} is no list of indices", operands[0]);
  check.is_float(stated_type(node, check));
  return {{w.with(0, shape[0]), node.results[0].dtype}};
}

Values decompose_product(const Application& op) {
  const Value w = decode(matrix_of(op), op.type().dtype);
  return {matmul(op[0], op.node.kind == OpKind::QuantizedMatMul ? transpose(w) : w)};
}

Values decompose_gather(const Application& op) {
  QuantizedMatrix rows = matrix_of(op);
  for (Value& stored : rows.stored) stored = gather(stored, op[0]);
  return {decode(rows, op.type().dtype)};
}

Value emit_product(OpKind kind, const Value& x, const QuantizedMatrix& w) {
  Values operands{x};
  operands.insert(operands.end(), w.stored.begin(), w.stored.end());
  return emit(kind, operands, make_attributes(w.attributes));
}

/// The two products are each other's transposes.
Values backward_product(const Application& op, const Value& cotangent) {
  const bool is_forward = op.node.kind == OpKind::QuantizedMatMul;
  QuantizedMatrix w = matrix_of(op);
  w.attributes.activation_bits = 32;
  const Value dx = emit_product(is_forward ? OpKind::QuantizedMatMulBackward : OpKind::QuantizedMatMul, cotangent, w);
  if (std::holds_alternative<BlockFormat>(w.attributes.coding)) return {dx};
  Values cotangents =
      stored_cotangents(w, is_forward ? matmul(transpose(cotangent), op[0]) : matmul(transpose(op[0]), cotangent));
  cotangents.insert(cotangents.begin(), dx);
  return cotangents;
}

Values batch_rows(const Application& op, const Mapped& mapped, int64_t size) {
  return batch_into_samples(op, mapped, size, 1);
}

Op product(OpKind kind, std::string_view name) {
  return {.kind = kind,
          .name = name,
          .is_backward = kind == OpKind::QuantizedMatMulBackward,
          .infer = infer_product,
          .decompose = decompose_product,
          .backward = backward_product,
          .batch = batch_rows,
          .flops = [](const Node& node, const Types& operands) {
            return 2.0 * node.results[0].shape.element_count() * operands[0].shape[1];
          }};
}

/// The bytes as a matrix, with their leading axes merged.
QuantizedMatrix in_blocks(const Value& bytes, BlockFormat format, const Check& check) {
  const Shape shape = decoded_shape(bytes.type(), format, check);
  return {{reshape_to(bytes, {shape.with(-1, 1).element_count(), bytes.shape()[-1]})}, {format, shape[-1]}};
}

QuantizedMatrix matrix_in_blocks(std::string_view op, const Value& bytes, BlockFormat format) {
  const Check check(op, bytes);
  check(bytes.rank() == 2, "needs the bytes of a matrix, but was given {}", bytes.type());
  return in_blocks(bytes, format, check);
}

}  // namespace

std::string describe(const QuantizedAttributes& quantized) {
  std::string text;
  if (const auto* format = std::get_if<BlockFormat>(&quantized.coding)) {
    text = to_string(*format);
  } else {
    constexpr std::string_view kCodebooks[] = {"", " iq4", " nf4", " fp4"};
    const auto& coding = std::get<GroupCoding>(quantized.coding);
    text = fmt::format("{}{}{} group={}{}", coding.is_signed ? 'i' : 'u', coding.bits,
                       kCodebooks[static_cast<int>(coding.codebook)], coding.group,
                       coding.highest_first ? " highest_first" : "");
    if (coding.zero) text += fmt::format(" zero={}", *coding.zero);
  }
  return fmt::format("{} depth={} activation_bits={}", text, quantized.depth, quantized.activation_bits);
}

Ops quantized_ops() {
  return {
      {.kind = OpKind::DecodeWeights,
       .name = "decode_weights",
       .infer = infer_decode,
       .decompose = [](const Application& op) { return Values{cast(spell_decoding(matrix_of(op)), op.type().dtype)}; }},
      product(OpKind::QuantizedMatMul, "quantized_matmul"),
      product(OpKind::QuantizedMatMulBackward, "quantized_matmul_backward"),
      {.kind = OpKind::QuantizedGather,
       .name = "quantized_gather",
       .infer = infer_gather,
       .decompose = decompose_gather,
       .batch = batch_rows},
  };
}

QuantizedMatrix matrix_of(const Application& op) {
  const int first = op.node.kind == OpKind::DecodeWeights ? 0 : 1;
  return {{op.operands.begin() + first, op.operands.end()}, op.attributes<QuantizedAttributes>()};
}

Value decode(const QuantizedMatrix& w, DType dtype) {
  return emit(OpKind::DecodeWeights, w.stored, make_attributes(QuantizedAttributes{w.attributes.coding, w.depth(), 32}),
              {{{}, dtype}});
}

Value quantized_matmul(const Value& x, const QuantizedMatrix& w) {
  Check("quantized_matmul", x)(x.rank() > 0 && x.shape()[-1] == w.depth(), "inner sizes differ: {} x {} transposed",
                               x.shape(), Shape{w.rows(), w.depth()});
  const Value rows = reshape_to(x, {x.shape().with(-1, 1).element_count(), w.depth()});
  return reshape_to(emit_product(OpKind::QuantizedMatMul, rows, w), x.shape().with(-1, w.rows()));
}

Value quantized_gather(const QuantizedMatrix& w, const Value& indices, DType dtype) {
  Values operands{flatten(as_indices(indices, Check("quantized_gather", indices)))};
  operands.insert(operands.end(), w.stored.begin(), w.stored.end());
  const Value rows = emit(OpKind::QuantizedGather, operands,
                          make_attributes(QuantizedAttributes{w.attributes.coding, w.depth(), 32}), {{{}, dtype}});
  Ints sizes = indices.shape().to_vector();
  sizes.push_back(w.depth());
  return reshape_to(rows, sizes);
}

void forbid_rounding(Graph& graph) {
  const auto may_round = [](const Node& node) {
    return node.kind == OpKind::QuantizedMatMul && attributes<QuantizedAttributes>(node).activation_bits < 32;
  };
  for (Node& node : state_of(graph).nodes) {
    if (std::ranges::any_of(bodies_of(node), [&](const Body& body) { return any_node_within(*body, may_round); })) {
      node = with_bodies(std::move(node), [](Graph body) {
        forbid_rounding(body);
        return body;
      });
    }
    if (!may_round(node)) continue;
    const auto& rounding = attributes<QuantizedAttributes>(node);
    node.attributes = make_attributes(QuantizedAttributes{rounding.coding, rounding.depth, 32});
  }
}

Value dequantize(const Value& bytes, BlockFormat format, DType dtype) {
  const QuantizedMatrix w = in_blocks(bytes, format, Check("dequantize", bytes));
  return reshape_to(decode(w, dtype), bytes.shape().with(-1, w.depth()));
}

Value quantized_matmul(const Value& x, const Value& bytes, BlockFormat format) {
  return with_given_update(quantized_matmul(x, matrix_in_blocks("quantized_matmul", bytes, format)), x, bytes, format);
}

Value quantized_gather(const Value& bytes, const Value& indices, BlockFormat format, DType dtype) {
  return quantized_gather(matrix_in_blocks("quantized_gather", bytes, format), indices, dtype);
}

}  // namespace cotan
