// Importers for weights in blocks of a few bits. Each states them as a `QuantizedMatrix`, which in the usual layouts is
// only a view of the file's bytes. Other layouts are rearranged by ops on frozen tensors, and so once for all runs.
#include "formats/onnx/import/ops/block_quantization.h"

#include <numeric>

#include "formats/onnx/number_formats.h"
#include "ops/quantized.h"

namespace cotan::onnx {
namespace {

int64_t count_blocks(int64_t length, int64_t block) { return length / block + (length % block != 0); }

/// Fills the rows up with zeros to a multiple of `multiple`.
Value filled_up(const Value& rows, int64_t multiple) {
  const int64_t excess = rows.shape()[1] % multiple;
  return excess == 0 ? rows : pad(rows, {0, 0}, {0, multiple - excess});
}

/// The bytes for rows that have a number for each code.
Value pack_rows(const Value& codes, const GroupCoding& coding) {
  const int64_t per_byte = 8 / coding.bits;
  const Value numbers = filled_up(cast(codes, DType::I32) & ((1 << coding.bits) - 1), coding.group);
  const Value apart = reshape_to(numbers, {codes.shape()[0], numbers.shape()[1] / per_byte, per_byte});
  return cast(sum(apart << codes.graph().iota({per_byte}, 0, DType::I32) * coding.bits, {2}), DType::U8);
}

/// The first `count` zero points of each row, from bytes that hold them as they would hold codes.
Value unpack_zeros(const Value& bytes, int bits, int64_t count) {
  return bits == 8 ? bytes : cast(slice(unpack_bits(bytes, bits), -1, {0, count}), DType::U8);
}

/// The width of the codes and the length of their blocks, from the attributes.
GroupCoding stated_coding(const Call& op, std::optional<int64_t> usual_block = {}) {
  const int64_t bits = op.integer("bits", 4), block = op.integer("block_size", usual_block);
  if (bits != 2 && bits != 4 && bits != 8) op.refuse(fmt::format("bits {} is not supported, only 2, 4 and 8", bits));
  op.check(block > 0 && block % (8 / bits) == 0, "a block of {} codes of {} bits is not whole bytes", block, bits);
  return {.bits = static_cast<int>(bits), .group = block};
}

/// The input as a matrix. Files give these tensors flat, or with further axes.
Value as_matrix(const Call& op, size_t input, const Shape& shape) {
  op.check(op[input].shape().element_count() == shape.element_count(), "\"{}\" must have the elements of {}, but is {}",
           op.node.inputs[input], shape, op[input].shape());
  return reshape_to(op[input], shape);
}

/// [N, K], from the attributes.
Shape stated_matrix(const Call& op) {
  const int64_t rows = op.integer("N"), depth = op.integer("K");
  op.check(rows > 0 && depth > 0, "N and K must be positive, but are {} and {}", rows, depth);
  return {rows, depth};
}

// MatMulNBits.

int activation_bits(const Call& op, const Shape& matrix) {
  constexpr int64_t kUnset = 0, kFloatLevel = 1, kByteLevel = 4;
  constexpr int64_t kFewWeights = 1 << 16;  // rounding would save only microseconds
  const int64_t level = op.integer("accuracy_level", kUnset);
  if (level == kByteLevel) return 8;
  return level == kFloatLevel || (level == kUnset && matrix.element_count() <= kFewWeights) ? 32 : 16;
}

/// `g_idx` names the block of each place along K. Gives the order of the places that makes the blocks consecutive, or
/// null if they are.
Value order_by_block(const Call& op, size_t input, int64_t depth, int64_t block) {
  const Ints blocks = op.known_ints(input);
  op.check(std::ssize(blocks) >= depth, "g_idx has {} entries, and K is {}", blocks.size(), depth);
  Ints order = all_axes(depth);
  std::ranges::stable_sort(order, {}, [&](int64_t place) { return blocks[place]; });
  for (int64_t place = 0; place < depth; ++place) {
    if (blocks[order[place]] != place / block) op.refuse("a g_idx that gives blocks unequal sizes is not supported");
  }
  return std::ranges::is_sorted(order) ? Value() : op.constant(order);
}

Value matmul_n_bits(const Call& op) {
  enum Input : size_t { X, Codes, Scales, Zeros, BlockIndex, Bias };
  const Shape shape = stated_matrix(op);
  Value x = op[X];
  if (op[Codes].shape().element_count() == 0)  // stands for a projection that is left out
    return add_optional(op.graph.full(x.shape().with(-1, shape[0]), 0, x.dtype()), op.optional(Bias));

  GroupCoding coding = stated_coding(op);
  const int64_t per_byte = 8 / coding.bits, blocks = count_blocks(shape[1], coding.group);
  Values stored{as_matrix(op, Codes, shape.with(1, Shape{blocks, coding.group / per_byte}.element_count())),
                as_matrix(op, Scales, shape.with(1, blocks))};
  if (!op.has_input(Zeros)) {
    coding.zero = 1 << (coding.bits - 1);
  } else if (op[Zeros].dtype() == DType::U8) {
    const Value bytes = as_matrix(op, Zeros, shape.with(1, count_blocks(blocks, per_byte)));
    stored.push_back(unpack_zeros(bytes, coding.bits, blocks));
  } else {
    stored.push_back(as_matrix(op, Zeros, shape.with(1, blocks)));
  }
  if (const Value order = op.has_input(BlockIndex) ? order_by_block(op, BlockIndex, shape[1], coding.group) : Value()) {
    op.check(x.rank() > 0 && x.shape()[-1] == shape[1], "K is {}, but its input is {}", shape[1], x.shape());
    x = gather(x, order, -1);
    stored[0] = pack_rows(gather(unpack_bits(stored[0], coding.bits), order, 1), coding);
  }
  return add_optional(quantized_matmul(x, {stored, {coding, shape[1], activation_bits(op, shape)}}), op.optional(Bias));
}

// MatMulBnb4.

/// Its blocks run on from row to row. They are cut into the longest groups that neither a row nor a block ends within.
/// Where rows end within bytes, all the weights are one row.
QuantizedMatrix bnb_matrix(const Call& op, const Shape& shape) {
  const int64_t weights = shape.element_count(), block = stated_coding(op).group;
  const Value codes = as_matrix(op, 1, {1, count_blocks(weights, 2)});
  const Value scales = as_matrix(op, 2, {1, count_blocks(weights, block)});
  const Shape matrix = shape[1] % 2 == 0 ? shape : Shape{1, weights + weights % 2};
  const GroupCoding coding{.group = std::gcd(matrix[1], block),
                           .highest_first = true,
                           .zero = 0,
                           .codebook = op.flag("quant_type") ? Codebook::Nf4 : Codebook::Fp4};
  const Shape per_group = matrix.with(1, matrix[1] / coding.group);
  const Value repeated = broadcast_to(transpose(scales), {scales.shape()[1], block / coding.group});
  const Value group_scales =
      block == coding.group ? scales : slice(flatten(repeated), 0, {0, per_group.element_count()});
  return {{reshape_to(codes, matrix.with(1, matrix[1] / 2)), reshape_to(group_scales, per_group)},
          {coding, matrix[1], 32}};
}

Value matmul_bnb4(const Call& op) {
  const Shape shape = stated_matrix(op);
  const QuantizedMatrix w = bnb_matrix(op, shape);
  const bool transposes = op.flag("transB", true);
  if (transposes && w.depth() == shape[1]) return quantized_matmul(op[0], w);
  const Value all = flatten(decode(w, op[0].dtype()));
  const Value weights = reshape_to(slice(all, 0, {0, shape.element_count()}), shape);
  return matmul(op[0], transposes ? transpose(weights) : weights);
}

// GatherBlockQuantized and DequantizeLinear.

/// A tensor of any rank whose blocks lie along one axis.
struct Blocked {
  Value codes;  ///< A number each.
  Value bytes;  ///< The same, packed along the last axis. Null if the file does not have them so.
  Value scales, zeros;
  int64_t axis;
  GroupCoding coding;

  Shape per_block() const { return codes.shape().with(axis, count_blocks(codes.shape()[axis], coding.group)); }
};

/// The tensor that the first input is, or that it was unpacked from.
Value origin_of_codes(const Call& op) { return op.packed(0) ? op.packed(0) : op[0]; }

int bits_of_codes(const Call& op) {
  const NumberFormat* narrow = find_narrow_format(op.element_type(0));
  return narrow ? narrow->bits : 8;
}

/// The first input, as codes of its own type. Without zero points they stand for themselves.
Blocked blocked_input(const Call& op, int64_t axis, int64_t block, const Value& scales, const Value& zeros) {
  GroupCoding coding{.bits = bits_of_codes(op), .group = block, .is_signed = op[0].dtype() == DType::I8};
  if (!zeros) coding.zero = 0;
  const Value origin = origin_of_codes(op);
  const bool has_bytes = origin.dtype() == DType::U8 && (op.packed(0) || coding.bits == 8);
  return {op[0], has_bytes ? origin : Value(), scales, zeros, axis, coding};
}

/// A row for each line along the axis.
QuantizedMatrix rows_of(const Blocked& blocked) {
  const auto as_rows = [&](const Value& x) {
    return reshape_to(move_axis(x, blocked.axis, -1),
                      {x.shape().with(blocked.axis, 1).element_count(), x.shape()[blocked.axis]});
  };
  const int64_t depth = blocked.codes.shape()[blocked.axis], per_byte = 8 / blocked.coding.bits;
  GroupCoding coding = blocked.coding;
  coding.group = std::min(coding.group, count_blocks(depth, per_byte) * per_byte);
  const bool has_rows_of_bytes = blocked.bytes && blocked.axis == blocked.codes.rank() - 1;
  Values stored{has_rows_of_bytes ? filled_up(as_rows(blocked.bytes), coding.group / per_byte)
                                  : pack_rows(as_rows(blocked.codes), coding),
                as_rows(blocked.scales)};
  if (blocked.zeros) stored.push_back(as_rows(blocked.zeros));
  return {stored, {coding, depth}};
}

Value decoded(const Blocked& blocked, DType dtype) {
  const Shape lines = move_axis(blocked.codes, blocked.axis, -1).shape();
  return move_axis(reshape_to(decode(rows_of(blocked), dtype), lines), -1, blocked.axis);
}

Value gather_block_quantized(const Call& op) {
  enum Input : size_t { Codes, Indices, Scales, Zeros };
  constexpr int64_t kUsualBlock = 128;
  const int rank = op[Codes].rank();
  const int64_t gather_axis = op.check.axis(op.integer("gather_axis", 0), rank);
  const int64_t block_axis = op.check.axis(op.integer("quantize_axis", 1), rank);
  op.check(is_integer(op[Codes].dtype()) && (op.element_type(Codes) == ElementType::Uint8 || bits_of_codes(op) == 4),
           "its table must be INT4, UINT4 or UINT8, but is {}", type_name(op.element_type(Codes)));
  const GroupCoding stated = stated_coding(op, kUsualBlock);
  Blocked table = blocked_input(op, block_axis, stated.group, op[Scales], op.optional(Zeros));
  if (op.element_type(Codes) == ElementType::Uint8) {  // `bits` says how many codes a byte holds
    table.codes = unpack_bits(table.bytes, stated.bits);
    table.coding = stated;
    if (!table.zeros) table.coding.zero = 1 << (stated.bits - 1);
    if (table.zeros) table.zeros = unpack_zeros(table.zeros, stated.bits, table.per_block()[-1]);
  }
  for (const Value& each : {table.scales, table.zeros}) {
    op.check(!each || each.shape() == table.per_block(), "the blocks of {} need scales and zero points of the shape {}",
             table.codes.shape(), table.per_block());
  }
  const DType dtype = table.scales.dtype();
  if (rank == 2 && gather_axis == 0 && block_axis == 1) return quantized_gather(rows_of(table), op[Indices], dtype);
  return gather(decoded(table, dtype), op[Indices], gather_axis);
}

constexpr Importer kImporters[] = {
    {"GatherBlockQuantized", gather_block_quantized, "table indices scales zeros",
     "bits block_size gather_axis quantize_axis", kMicrosoftDomain},
    {"MatMulBnb4", matmul_bnb4, "x w scales", "K N block_size quant_type training_mode transB", kMicrosoftDomain},
    {"MatMulNBits", matmul_n_bits, "x w scales zeros groups bias",
     "K N accuracy_level bits block_size weight_prepacked=0", kMicrosoftDomain},
};

}  // namespace

Value dequantize_stored_blocks(const Call& op) {
  const int64_t block = op.integer("block_size", 0);
  const OpKind origin = origin_of_codes(op).node().kind;
  if (block <= 0 || block % std::max(8 / bits_of_codes(op), 2) != 0 ||
      (origin != OpKind::Parameter && origin != OpKind::Constant))
    return {};
  if (op[0].rank() != 2 || op[0].shape().element_count() == 0) return {};
  if (op[0].dtype() != DType::U8 && op[0].dtype() != DType::I8) return {};
  const Blocked matrix = blocked_input(op, op.axis(2, 1), block, op[1], op.optional(2));
  if (op[1].shape() != matrix.per_block() || (matrix.zeros && matrix.zeros.shape() != matrix.per_block())) return {};
  return decoded(matrix, op.dtype("output_dtype", op[1].dtype()));
}

Importers block_quantization_importers() { return kImporters; }

}  // namespace cotan::onnx
