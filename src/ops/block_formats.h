// Where each block format keeps its bits. A format is one row of a table, which decoding, encoding, the ops'
// decompositions and the devices' kernels all read.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cotan/quantized.h"

namespace cotan {

class Check;

/// Holds some bits of each of a list of numbers. The first `run` numbers lie in `run` consecutive bytes, the next ones
/// in the next higher bits of the same bytes, and so on until those bytes are full.
///
///   bits = 4, run = 16:   byte     0      1    ...    15     16
///                         high    16     17           31     48
///                         low      0      1           15     32
struct Plane {
  int offset;  ///< Of its first byte in the block.
  int bits, run;
  int to = 0;                ///< The lowest bit of the number that it gives.
  int shift = 0;             ///< The lowest bit of its bytes that it uses.
  int first = 0, count = 0;  ///< The numbers that it is for. A count of 0 stands for all.

  int per_byte() const { return (8 - shift) / bits; }
  /// Where the plane's `i`th number is: the byte of the block, and the lowest bit in that.
  int byte_of(int i) const { return offset + i / (run * per_byte()) * run + i % run; }
  int bit_of(int i) const { return shift + i / run % per_byte() * bits; }
};

/// A list of small integers, each the sum of its planes' bits, less `zero`.
struct Field {
  std::vector<Plane> planes;
  int zero = 0;
  bool is_signed = false;  ///< In two's complement.

  explicit operator bool() const { return !planes.empty(); }
  int bits() const;
};

/// What the 16 codes of a format stand for, if not for themselves.
enum class Codebook : uint8_t { None, Iq4, Nf4, Fp4 };
std::span<const float> levels_of(Codebook codebook);

/// weight = (scale * group_scale) * level(code) + minimum * group_minimum, in f32, where a group is `group` consecutive
/// weights. Terms and factors that a format lacks are left out. A format with `group_minimums` subtracts the last term.
struct BlockLayout {
  BlockFormat format;
  std::string_view name;
  int weights, bytes;  ///< In a block.
  int group;
  Field codes;
  int scale_at;         ///< The offset of an f16.
  int minimum_at = -1;  ///< The same, or negative if there is none.
  Field group_scales, group_minimums;
  Codebook codebook = Codebook::None;

  int groups() const { return weights / group; }
  bool has_minimum() const { return minimum_at >= 0; }
};

const BlockLayout& layout_of(BlockFormat format);
/// Every row, in the order of `BlockFormat`.
std::span<const BlockLayout> block_layouts();

inline constexpr int kLargestBlock = 256;

/// weight = (level(code) - zero) * scale, in f32. Each group of consecutive weights in a row has its own scale and
/// zero. A row has G = ceil(K / group) groups, and codes for all of the last one.
struct GroupCoding {
  int bits = 4;  ///< 2, 4 or 8.
  int64_t group = 32;
  bool is_signed = false;      ///< Whether the codes are in two's complement.
  bool highest_first = false;  ///< Whether a byte's first code is in its highest bits.
  std::optional<int> zero;     ///< Of every group. Without it the zeros are an operand.
  Codebook codebook = Codebook::None;
};

using Coding = std::variant<BlockFormat, GroupCoding>;

/// The first `count` numbers of a field, as their bits stand: without `zero` or a sign.
void read_field(const Field& field, const uint8_t* block, int count, uint8_t* numbers);
/// The reverse, for a block in which the field's bits are still clear.
void write_field(const Field& field, const uint8_t* numbers, int count, uint8_t* block);

/// The shape of the floats that such bytes stand for.
Shape decoded_shape(const TensorType& bytes, BlockFormat format, const Check& check);
void decode_blocks(const BlockLayout& layout, const uint8_t* blocks, int64_t count, float* weights);

}  // namespace cotan
