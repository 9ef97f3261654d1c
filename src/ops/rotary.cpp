// Rotary position embedding.
#include "ops/family.h"

namespace cotan {
namespace {

Types infer_rotary(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  const TensorType& x = operands[0];
  for (const TensorType& operand : operands) check.is_float(operand);
  check(x.shape.rank() > 0 && x.shape[-1] % 2 == 0, "the last axis of {} does not divide into pairs", x.shape);
  const Shape pairs = x.shape.with(-1, x.shape[-1] / 2);
  check_broadcasts(operands[1], pairs, "cos", check);
  check_broadcasts(operands[2], pairs, "sin", check);
  return {x};
}

Values decompose_rotary(const Application& op) {
  const Value x = widen(op[0]), cos = cast(op[1], x.dtype()), sin = cast(op[2], x.dtype());
  const bool interleaved = op.attributes<RotaryAttributes>().interleaved;
  const int64_t half = x.shape()[-1] / 2;
  const Value first = slice(x, -1, interleaved ? Range{0, {}, 2} : Range{0, half});
  const Value second = slice(x, -1, interleaved ? Range{1, {}, 2} : Range{half, {}});
  const Values rotated{first * cos - second * sin, second * cos + first * sin};
  return {cast(interleaved ? reshape_like(stack(rotated, -1), x) : concat(rotated, -1), op.type().dtype)};
}

Values batch_rotary(const Application& op, const Mapped& mapped, int64_t size) {
  const Value x = with_batch(op[0], mapped[0], size);
  return emit_all(OpKind::Rotary, {x, with_rank(op[1], x.rank()), with_rank(op[2], x.rank())}, op.node.attributes);
}

}  // namespace

std::string describe(const RotaryAttributes& rotary) { return rotary.interleaved ? "interleaved" : "halves"; }

Ops rotary_ops() {
  return {{.kind = OpKind::Rotary,
           .name = "rotary",
           .infer = infer_rotary,
           .decompose = decompose_rotary,
           .batch = batch_rotary}};
}

Value rotary_embedding(const Value& x, const Value& cos, const Value& sin, RotaryOptions options) {
  return emit(OpKind::Rotary, {x, with_rank(cos, x.rank()), with_rank(sin, x.rank())},
              make_attributes(RotaryAttributes{options.interleaved}));
}

}  // namespace cotan
