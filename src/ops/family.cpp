// Rules that several op families use.
#include "ops/family.h"

#include <cstring>

namespace cotan {

Types infer_same_floats(const Node& /*node*/, const Types& operands, const Check& check) {
  check(!operands.empty(), "has no operand");
  check.is_float(operands[0]);
  for (const TensorType& operand : operands) {
    check(operand == operands[0], "operands differ: {} and {}", operands[0], operand);
  }
  return {operands[0]};
}

const TensorType& stated_type(const Node& node, const Check& check) {
  check(!node.results.empty(), "its result type must be stated");
  return node.results[0];
}

void check_count(const Types& operands, size_t count, const Check& check) {
  check(operands.size() == count, "takes {} operands, not {}", count, operands.size());
}

void check_broadcasts(const TensorType& type, const Shape& shape, std::string_view role, const Check& check) {
  const auto grows_to = [](int64_t from, int64_t to) { return from == to || from == 1; };
  check(std::equal(type.shape.begin(), type.shape.end(), shape.begin(), shape.end(), grows_to),
        "{} {} does not broadcast to {}", role, type.shape, shape);
}

Value reapply(const Application& op, Values operands) { return copy_node({op.graph, op.node, std::move(operands)})[0]; }

Value zero_jvp(const Application& /*op*/, const Values& /*tangents*/) { return {}; }

Value linear_jvp(const Application& op, const Values& tangents) {
  Values operands = op.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (is_float(op[i].dtype())) operands[i] = tangents[i] ? tangents[i] : full_like(op[i], 0);
  }
  return reapply(op, std::move(operands));
}

Value bilinear_jvp(const Application& op, const Values& tangents) {
  const Value first = tangents[0] ? reapply(op, {tangents[0], op[1]}) : Value();
  return add_optional(first, tangents[1] ? reapply(op, {op[0], tangents[1]}) : Value());
}

Shape batched(const Shape& shape, int64_t size) {
  Ints sizes{size};
  sizes.insert(sizes.end(), shape.begin(), shape.end());
  return sizes;
}

Value with_batch(const Value& x, bool is_mapped, int64_t size) {
  return is_mapped ? x : broadcast_to(x, batched(x.shape(), size));
}

Values batch_leading(const Application& op, const Mapped& mapped, int64_t size) {
  Values operands;
  for (size_t i = 0; i < mapped.size(); ++i) operands.push_back(with_batch(op[i], mapped[i], size));
  return emit_all(op.node.kind, operands, op.node.attributes, {{batched(op.type().shape, size), op.type().dtype}});
}

Values batch_into_samples(const Application& op, const Mapped& mapped, int64_t size, size_t sample_operands) {
  Values operands = op.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (i < sample_operands) {
      operands[i] = merge_axes(with_batch(op[i], mapped[i], size), 0);
    } else if (mapped[i]) {
      return {};
    }
  }
  const int64_t samples = op.type().shape[0];
  const TensorType merged{op.type().shape.with(0, size * samples), op.type().dtype};
  Values results = emit_all(op.node.kind, operands, op.node.attributes, {merged});
  for (Value& result : results) result = split_axis(result, 0, size, samples);
  return results;
}

Value merge_axes(const Value& x, int64_t axis) {
  Ints sizes = x.shape().to_vector();
  sizes[axis + 1] *= sizes[axis];
  sizes.erase(sizes.begin() + axis);
  return reshape_to(x, sizes);
}

Value split_axis(const Value& x, int64_t axis, int64_t outer, int64_t inner) {
  Ints sizes = x.shape().to_vector();
  sizes[axis] = inner;
  sizes.insert(sizes.begin() + axis, outer);
  return reshape_to(x, sizes);
}

namespace {

/// Copies `count` elements, from position `from(i)` to position `to(i)`.
template <class From, class To>
void copy_elements(const Tensor& source, From from, const Tensor& target, To to, int64_t count) {
  const auto* in = static_cast<const char*>(source.raw());
  auto* out = static_cast<char*>(target.mutable_raw());
  const auto copy = [&](auto element) {
    constexpr size_t kSize = sizeof element;
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + to(i) * kSize, in + from(i) * kSize, kSize);
  };
  const size_t size = size_of(source.dtype());
  if (size == 1) copy(uint8_t{});
  if (size == 2) copy(uint16_t{});
  if (size == 4) copy(uint32_t{});
  if (size == 8) copy(uint64_t{});
}

}  // namespace

Tensor take(const Tensor& x, const Ints& offsets, const Shape& shape) {
  Tensor result = Tensor::empty(shape, x.dtype());
  copy_elements(x, [&](int64_t i) { return offsets[i]; }, result, std::identity(), shape.element_count());
  return result;
}

void put(const Tensor& target, const Ints& offsets, const Tensor& values) {
  copy_elements(values, std::identity(), target, [&](int64_t i) { return offsets[i]; }, values.element_count());
}

Tensor transposed(const Tensor& x, const Ints& order) {
  const Ints old_strides = strides_of(x.shape());
  Ints sizes, strides;
  for (const int64_t axis : order) {
    sizes.push_back(x.shape()[axis]);
    strides.push_back(old_strides[axis]);
  }
  return take(x, strided_offsets(sizes, strides), sizes);
}

}  // namespace cotan
