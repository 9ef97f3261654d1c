// Importers for Cast, CastLike and BitCast, and the rules by which a narrow type passes through a node.
#include "formats/onnx/import/ops/casts.h"

#include "formats/onnx/import/flow.h"
#include "formats/onnx/import/straight_through.h"
#include "ops/integer.h"

namespace cotan::onnx {
namespace {

ElementType target_of(const Call& op) {
  return op.node.op_type == "CastLike" ? op.element_type(1) : static_cast<ElementType>(op.integer("to"));
}

DType dtype_of(const Call& op, ElementType type) {
  if (!value_dtype(type)) op.refuse(fmt::format("the type {} is not supported", type_name(type)));
  return *value_dtype(type);
}

Value convert(const Call& op) {
  const ElementType type = target_of(op);
  const NumberFormat* narrow = find_narrow_format(type);
  if (!narrow) return cast_straight_through(op, op[0], dtype_of(op, type));
  if (op.element_type(0) == type) return op[0];
  const Value twin = op.unrounded(op[0]);
  if (!narrow->is_integer())
    return round_to(*narrow, twin ? cast_straight_through(op, op[0], DType::F32) : op[0], rounding_of(op, *narrow));
  Value codes = round_to(*narrow, op[0]);
  if (twin) op.set_unrounded(codes, twin);
  return codes;
}

Value reinterpret(const Call& op) {
  const ElementType from = op.element_type(0), to = target_of(op);
  const auto width = [&](ElementType type) -> size_t {
    return is_narrow(type) ? find_format(type)->bits : 8 * size_of(dtype_of(op, type));
  };
  op.check(width(from) == width(to), "{} and {} differ in width", type_name(from), type_name(to));
  if (from == to) return op[0];
  const Value bits = find_format(from) ? to_bits(*find_format(from), op[0]) : op[0];
  return find_format(to) ? from_bits(*find_format(to), bits) : cast(bits, dtype_of(op, to));
}

/// What a subgraph declares for the output that becomes the node's.
ElementType declared_by_body(const Call& op, size_t output) {
  const GraphDef& body = op.subgraph(op.node.op_type == "If" ? "then_branch" : "body");
  const size_t place = op.node.op_type == "Loop" ? output + 1 : output;  // its condition comes first
  return place < body.outputs.size() ? body.outputs[place].type : ElementType::Undefined;
}

constexpr Importer kImporters[] = {
    {"BitCast", reinterpret, "x", "to"},
    {"Cast", convert, "x", "round_mode saturate to"},
    {"CastLike", convert, "x like", "round_mode saturate"},
};

}  // namespace

Rounding rounding_of(const Call& op, const NumberFormat& format) {
  constexpr int64_t kInfinitySaturatesSince = 24;  // before, it became NaN in the formats that have no -0
  return {.saturates = op.flag("saturate", true),
          .saturates_infinity = format.kind != NumberFormat::Kind::ZeroNan || op.opset >= kInfinitySaturatesSince,
          .direction = static_cast<Rounding::Direction>(op.choice("round_mode", {"up", "down", "nearest"}))};
}

ElementType quantized_type(const Call& op) {
  const auto stated = static_cast<ElementType>(op.integer("output_dtype", 0));
  if (stated != ElementType::Undefined) return stated;
  return op.has_input(2) ? op.element_type(2) : ElementType::Uint8;
}

ElementType output_type(const Call& op, size_t output) {
  const NodeDef& node = op.node;
  if (is_any(node, {"If", "Loop", "Scan"})) return declared_by_body(op, output);
  if (is_any(node, {"Constant", "ConstantOfShape"})) {
    const Attribute* value = node.find("value");
    return value && !value->tensors.empty() ? value->tensors[0].type : ElementType::Undefined;
  }
  if (is_any(node, {"Cast", "BitCast"})) return target_of(op);
  if (node.op_type == "QuantizeLinear") return quantized_type(op);
  const auto like = [&](size_t input) { return op.optional(input) ? op.element_type(input) : ElementType::Undefined; };
  if (node.op_type == "CastLike") return like(1);
  if (node.op_type == "QLinearMatMul") return like(7);
  if (!is_narrow(like(0))) return ElementType::Undefined;
  const bool moves_elements =
      is_rearrangement(node) || is_any(node, {"Concat", "Gather", "TensorScatter", "Optional", "OptionalGetElement"});
  return moves_elements || (node.op_type == "Dropout" && output == 0) ? like(0) : ElementType::Undefined;
}

Importers cast_importers() { return kImporters; }

}  // namespace cotan::onnx
