// Trims the outliers from rows of A, and multiplies both parts.
//
// x86 multiplies unsigned by signed bytes. An A with a zero point of 0 is the unsigned side. Any other is the signed
// side, and 128 is added to the weights, which each row's offset makes up for.
#include "backends/cpu/kernels/integer_trimmed.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_trimmed.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr bool kLeftIsSigned = std::is_signed_v<LeftByte>;
// In cycles: finding an outlier, and multiplying it by a vector of columns.
constexpr double kOutlierCycles = 40, kOutlierVectorCycles = 1.5;
// What lanes of one quad and of two save over the next slower way, in cycles for a turn of one vector of sums.
constexpr double kSavedCycles[] = {1.2, 0.55};

bool has_signs(const ByteRows& rows) { return kLeftIsSigned || rows.zero_point != 0; }

/// Trims until, in each lane, both the positive and the negative elements sum to at most kLimit.
template <int Quads, bool kHasSigns>
class Trimmer {
 public:
  Trimmer(const ByteRows& rows, const TrimmedRows& trimmed)
      : rows_(rows), trimmed_(trimmed), row_pieces_(std::max<int64_t>(1, ceil_div(rows.depth, kPieceBytes))) {}

  /// Gives up as soon as the rows so far have more than their share of outliers.
  HWY_NOINLINE bool run(int64_t columns) {
    const auto vectors = static_cast<double>(ceil_div(columns, kLanes));
    const double rate = vectors * kSavedCycles[Quads - 1] / (kOutlierCycles + vectors * kOutlierVectorCycles);
    const double row_share = rate * static_cast<double>(ceil_div(rows_.depth, kTurnDepth));
    trimmed_.band_starts[0] = 0;
    for (int64_t row = 0; row < rows_.count; row += kBandRows) {
      const int64_t share = row_share * static_cast<double>(std::min(rows_.count, row + kBandRows + kBandRows / 2));
      allowed_ = std::min(share, most_outliers(rows_.count, rows_.depth));
      if (!trim_band({row, std::min(rows_.count, row + kBandRows)})) return false;
      trimmed_.band_starts[row / kBandRows + 1] = count_;
    }
    return true;
  }

 private:
  // Times a weight, of up to 255 with signs and -128 without, this fits 16 bits.
  static constexpr int kLimit = kHasSigns ? 127 : 254;
  static constexpr uint32_t kLaneStarts = Quads == 2 ? 0x05050505 : 0x55555555;
  static constexpr uint8_t kFlip = sign_flip(kLeftIsSigned);
  static constexpr bool kSwaps = kHasSigns && !kLeftIsSigned;
  using Piece = hn::Vec<PieceTag>;

  /// The first byte of each lane gets the lane's sum, up to 255.
  static HWY_INLINE Piece lane_sums(Piece sizes) {
    const auto plus_later = [](Piece bytes, auto wider) COTAN_INLINE {
      const auto later =
          hn::ShiftRight<4 * sizeof wider>(hn::BitCast(hn::Repartition<decltype(wider), PieceTag>(), bytes));
      return hn::SaturatedAdd(bytes, hn::BitCast(kPiece, later));
    };
    return plus_later(Quads == 2 ? plus_later(sizes, uint64_t{}) : sizes, uint16_t{});
  }

  /// A bit for the first byte of each.
  static HWY_INLINE uint32_t lanes_over_limit(Piece codes, Piece zero) {
    if constexpr (!kHasSigns) return bits_of(kPiece, lane_sums(codes) == hn::Set(kPiece, 255)) & kLaneStarts;
    const hn::RebindToSigned<PieceTag> tag;
    const Piece both = lane_sums(hn::SaturatedSub(codes, zero)) | lane_sums(hn::SaturatedSub(zero, codes));
    return bits_of(tag, hn::BitCast(tag, both) < hn::Zero(tag)) & kLaneStarts;
  }

  /// Only notes each piece's excesses, since a branch on them would often be mispredicted. Returns their count.
  HWY_NOINLINE int64_t copy_band(Interval band) const {
    const ByteRows rows = rows_;
    const TrimmedRows trimmed = trimmed_;
    const hn::Repartition<uint64_t, PieceTag> totals;
    const int32_t zero_point = kHasSigns ? rows.zero_point + kFlip : 0;
    const Piece zero = hn::Set(kPiece, zero_point);
    const int64_t last = (row_pieces_ - 1) * kPieceBytes;
    const auto in_depth = hn::FirstN(kPiece, rows.depth - last);
    int64_t count = 0;
    uint32_t* excesses = trimmed.excesses;
    const uint8_t* from = rows.data + band.begin * rows.stride;
    uint8_t* to = trimmed.data + band.begin * trimmed.stride;
    for (int64_t row = band.begin; row < band.end; ++row, from += rows.stride, to += trimmed.stride) {
      auto total = hn::Zero(totals);
      const auto read = [&](int64_t at) COTAN_INLINE { return hn::LoadU(kPiece, from + at) ^ hn::Set(kPiece, kFlip); };
      const auto copy = [&](Piece codes, int64_t at) COTAN_INLINE {
        hn::StoreU(kHasSigns ? codes - zero : codes, kPiece, to + at);
        total += hn::SumsOf8(codes);
        count += std::popcount(*excesses++ = lanes_over_limit(codes, zero));
      };
      for (int64_t at = 0; at < last; at += kPieceBytes) copy(read(at), at);
      copy(hn::IfThenElse(in_depth, read(last), zero), last);
      if constexpr (kSwaps)
        trimmed.row_offsets[row] =
            128 * ((last + kPieceBytes) * zero_point - hn::GetLane(hn::SumOfLanes(totals, total)));
    }
    std::fill_n(excesses, kScannedPieces, 0);
    return count;
  }

  HWY_INLINE bool trim_band(Interval band) {
    if (count_ + copy_band(band) > allowed_) return false;
    const uint32_t* const excesses = trimmed_.excesses;
    for (uint32_t first = 0; first < (band.end - band.begin) * row_pieces_; first += kScannedPieces) {
      uint64_t pieces = 0;
      COTAN_UNROLL
      for (int at = 0; at < kScannedPieces; at += kLanes)
        pieces |= bits_of(kWords, load(excesses + first + at) != hn::Zero(kWords)) << at;
      for (; pieces != 0; pieces &= pieces - 1) {
        const uint32_t piece = first + std::countr_zero(pieces);
        const int64_t row = band.begin + piece / row_pieces_, depth = piece % row_pieces_ * kPieceBytes;
        for (uint32_t lanes = excesses[piece]; lanes != 0; lanes &= lanes - 1)
          if (!trim_lane(row, depth + std::countr_zero(lanes))) return false;
      }
    }
    return true;
  }

  /// Takes out the greatest element on the side that is over the limit, until neither is.
  HWY_INLINE bool trim_lane(int64_t row, int64_t first) {
    const auto depth_of = [&](int index) { return first + index / 2 * kQuadDepth + index % 2; };
    const auto* from = reinterpret_cast<const LeftByte*>(rows_.data + row * rows_.stride);
    int values[2 * Quads], above = 0, below = 0;
    COTAN_UNROLL
    for (int index = 0; index < 2 * Quads; ++index) {
      values[index] = depth_of(index) < rows_.depth ? from[depth_of(index)] - rows_.zero_point : 0;
      above += std::max(values[index], 0), below += std::max(-values[index], 0);
    }
    do {
      if (count_ == allowed_) return false;
      const int sign = above > below ? 1 : -1;
      int greatest = 0;  // with its index in the low bits
      COTAN_UNROLL
      for (int index = 0; index < 2 * Quads; ++index) greatest = std::max(greatest, 4 * sign * values[index] + index);
      const int index = greatest % 4, value = std::exchange(values[index], 0);
      above -= std::max(value, 0), below -= std::max(-value, 0);
      trimmed_.data[row * trimmed_.stride + depth_of(index)] = 0;
      trimmed_.outliers[count_++] = {static_cast<int32_t>(depth_of(index)), static_cast<int16_t>(row % kBandRows),
                                     static_cast<int16_t>(value)};
      if constexpr (kSwaps) trimmed_.row_offsets[row] += 128u * value;
    } while (std::max(above, below) > kLimit);
    return true;
  }

  ByteRows rows_;
  TrimmedRows trimmed_;
  uint32_t row_pieces_;
  int64_t count_ = 0, allowed_ = 0;
};

template <int Quads>
bool try_trimming(const ByteRows& rows, int64_t columns, const TrimmedRows& trimmed) {
  return has_signs(rows) ? Trimmer<Quads, true>(rows, trimmed).run(columns)
                         : Trimmer<Quads, false>(rows, trimmed).run(columns);
}

void trim_rows(const ByteRows& rows, int64_t columns, TrimmedRows& trimmed) {
  trimmed.lane_quads = try_trimming<2>(rows, columns, trimmed) ? 2 : try_trimming<1>(rows, columns, trimmed) ? 1 : 0;
}

template <bool kSwaps>
HWY_INLINE Shorts multiply_quads(Bytes a, Bytes b) {
  return computed_now(
      multiply_pairs(hn::BitCast(kLeftBytes, kSwaps ? b : a), hn::BitCast(kSignedBytes, kSwaps ? a : b)));
}

/// Adds one turn of a row to its sums, two vectors at a time.
template <int Quads, bool kSwaps, int Vectors>
HWY_INLINE void add_turn(Ints (&sums)[Vectors], const uint8_t* a, const Bytes (&b)[2][Vectors]) {
  Shorts lanes[Vectors];
  COTAN_UNROLL
  for (int quad = 0; quad < 2; ++quad) {
    const Bytes quads = splat_quad(kBytes, a + quad * kQuadDepth);
    Shorts terms[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) terms[vector] = multiply_quads<kSwaps>(quads, b[quad][vector]);
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector)
      lanes[vector] = quad % Quads == 0 ? terms[vector] : computed_now(lanes[vector] + terms[vector]);
    if (quad % Quads < Quads - 1) continue;
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) accumulate_pairs(sums[vector], lanes[vector]);
  }
}

/// `row_offsets` may be null.
template <int Quads, bool kSwaps, int Rows, int Vectors>
HWY_INLINE void multiply_tile(const IntegerBlock& block, const int32_t* row_offsets, int64_t first_row,
                              int64_t first_column, Walk walk) {
  const uint8_t* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) a[row] = block.a.data + (first_row + row) * block.a.stride + block.a.depth;
  const int64_t panel_bytes = block.panel_bytes;
  const uint8_t* b = block.b + offset_of_column(first_column, panel_bytes);
  IntegerTile<Ints, Rows, Vectors> tile;
  tile.load_from(block.addend + first_row * block.addend_stride + first_column, block.addend_stride);
  if (kSwaps && row_offsets)
    tile.for_each([&](Ints& sum, int row, int)
                      COTAN_INLINE { accumulate(sum, hn::Set(kInts, row_offsets[first_row + row])); });
  int64_t k = -block.a.depth;
  do {
    walk.advance();
    Bytes rights[2][Vectors];
    COTAN_UNROLL
    for (int index = 0; index < 2 * Vectors; ++index) {
      const Bytes line =
          load(b + index / Vectors * kPanelLineBytes + offset_of_column(index % Vectors * kLanes, panel_bytes));
      rights[index / Vectors][index % Vectors] = kSwaps ? line ^ hn::Set(kBytes, 128) : line;
    }
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) add_turn<Quads, kSwaps>(tile.sums[row], a[row] + k, rights);
    keep_in_register(b += kTurnBytes);
  } while ((k += kTurnDepth) != 0);
  tile.store_to(block.sums + first_row * kSlabColumns + first_column);
}

template <int Quads, bool kSwaps>
HWY_NOINLINE void multiply_tiles(IntegerBlock block, const int32_t* row_offsets) {
  for_each_strip<kTrimmedStripRows>(block, [&](auto rows, auto vectors, int64_t row, Walk walk) COTAN_INLINE {
    int64_t column = 0;
    for (; column + kLanes < block.columns; column += kTileColumns, walk.at += block.panel_bytes)
      multiply_tile<Quads, kSwaps, rows, vectors>(block, row_offsets, row, column, walk);
    if (column < block.columns) multiply_tile<Quads, kSwaps, rows, 1>(block, row_offsets, row, column, walk);
  });
}

/// B is read from where the outlier's weight is the top byte of each column's lane.
void add_outliers(const IntegerBlock& block, const uint8_t* lines, const Outlier* outlier, const Outlier* end) {
  const int64_t columns = block.columns, panel_bytes = block.panel_bytes;
  int32_t* const band = block.sums;
  for (; outlier != end; ++outlier) {
    const uint64_t depth = outlier->depth;
    const uint8_t* b = lines + depth / kQuadDepth * kPanelLineBytes + depth % kQuadDepth - (kQuadDepth - 1);
    const Shorts factor = hn::BitCast(kShorts, hn::Set(kInts, outlier->value * 0x10000));
    int32_t* sums = band + outlier->row * kSlabColumns;
    COTAN_UNROLL
    for (int64_t column = 0; column < kSlabColumns; column += kLanes) {
      if (column >= columns) break;
      const Shorts weights = hn::ShiftRight<8>(hn::BitCast(kShorts, load(b + offset_of_column(column, panel_bytes))));
      store(load(sums + column) + multiply_pairs(weights, factor), sums + column);
    }
  }
}

void multiply_trimmed(const IntegerBlock& block, const TrimmedBand& band) {
  const TrimmedRows& trimmed = band.trimmed;
  const int32_t* row_offsets = band.first_depth == 0 ? trimmed.row_offsets + band.first_row : nullptr;
  if (!kLeftIsSigned && has_signs(block.a))
    (trimmed.lane_quads == 2 ? multiply_tiles<2, !kLeftIsSigned> : multiply_tiles<1, !kLeftIsSigned>)(block,
                                                                                                      row_offsets);
  else
    (trimmed.lane_quads == 2 ? multiply_tiles<2, false> : multiply_tiles<1, false>)(block, nullptr);
  if (!band.is_last_chunk) return;
  const int32_t* starts = trimmed.band_starts + band.first_row / kBandRows;
  add_outliers(block, block.b - band.first_depth * kIntegerPanelColumns, trimmed.outliers + starts[0],
               trimmed.outliers + starts[1]);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void trim_rows(Isa isa, const ByteRows& rows, int64_t columns, TrimmedRows& trimmed) {
  COTAN_DISPATCH(isa, trim_rows)(rows, columns, trimmed);
}

void multiply_trimmed(Isa isa, const IntegerBlock& block, const TrimmedBand& band) {
  COTAN_DISPATCH(isa, multiply_trimmed)(block, band);
}

}  // namespace cotan::cpu
#endif
