// Strided copies and reductions of small matrices, for each instruction set.
#include "backends/cpu/fused/blocks.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/fused/blocks.cpp"
#include <hwy/foreach_target.h>
#include "backends/cpu/fused/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// From this length on, the C library's copy repays its call.
constexpr int64_t kLongCopyBytes = 1024;
// A longer run is reduced by halves, so that a sum's error grows only with the logarithm of its length.
constexpr int64_t kPieceWords = 4096;

HWY_INLINE Block flipped(Block block) { return {block.data, block.column_stride, block.row_stride}; }

template <class T>
HWY_INLINE T* at(Block block, int64_t row, int64_t column) {
  return static_cast<T*>(block.data) + row * block.row_stride + column * block.column_stride;
}

template <class T>
void copy_elements(Block from, Block to, int64_t rows, int64_t columns) {
  if (columns < std::min<int64_t>(rows, 8)) return copy_elements<T>(flipped(from), flipped(to), columns, rows);
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = at<T>(from, row, 0);
    T* target = at<T>(to, row, 0);
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column)
      std::memcpy(target + column * to.column_stride, source + column * from.column_stride, sizeof(T));
  }
}

/// Rows of a vector or more. The last vector of each overlaps the one before.
template <class T>
void copy_rows(Block from, Block to, int64_t rows, int64_t columns) {
  const hn::ScalableTag<T> tag;
  const int64_t lanes = hn::Lanes(tag), last = columns - lanes;
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = at<T>(from, row, 0);
    T* target = at<T>(to, row, 0);
    if (from.column_stride == 0) {
      T element;
      std::memcpy(&element, source, sizeof(T));
      const auto value = hn::Set(tag, element);
#pragma GCC unroll 2
      for (int64_t column = 0; column < last; column += lanes) hn::StoreU(value, tag, target + column);
      hn::StoreU(value, tag, target + last);
    } else if (columns * sizeof(T) >= kLongCopyBytes) {
      std::memcpy(target, source, columns * sizeof(T));
    } else {
      for (int64_t column = 0; column < last; column += lanes)
        hn::StoreU(hn::LoadU(tag, source + column), tag, target + column);
      hn::StoreU(hn::LoadU(tag, source + last), tag, target + last);
    }
  }
}

/// Rows of less than a vector, into a dense matrix. Each is written as a whole vector, and the next covers the excess.
template <class T>
void copy_short_rows(Block from, Block to, int64_t rows, int64_t columns) {
  const int64_t vector_length = hn::Lanes(hn::ScalableTag<T>());
  const int64_t early_rows = std::max<int64_t>(rows - vector_length / columns, 0);
  const auto each_row = [&](const auto& read) HWY_ATTR {
#pragma GCC unroll 4
    for (int64_t row = 0; row < early_rows; ++row) store(read(at<T>(from, row, 0)), at<T>(to, row, 0));
  };
  if (from.column_stride == 1) {
    each_row([&](const T* source) COTAN_INLINE { return load(source, columns); });
  } else {
    each_row([](const T* source) COTAN_INLINE {
      T element;
      std::memcpy(&element, source, sizeof(T));
      return lanes::all(element);
    });
  }
  from.data = at<T>(from, early_rows, 0);
  to.data = at<T>(to, early_rows, 0);
  copy_elements<T>(from, to, rows - early_rows, columns);
}

/// From contiguous columns to contiguous rows, four by four. The last squares overlap those before.
void transpose_words(Block from, Block to, int64_t rows, int64_t columns) {
  const hn::Full128<uint32_t> four;
  const hn::Full128<uint64_t> two;
  for (int64_t next_row = 0; next_row < rows; next_row += 4) {
    for (int64_t next_column = 0; next_column < columns; next_column += 4) {
      const int64_t row = std::min(next_row, rows - 4), column = std::min(next_column, columns - 4);
      const uint32_t* source = at<uint32_t>(from, row, column);
      uint32_t* target = at<uint32_t>(to, row, column);
      const auto a = hn::LoadU(four, source), b = hn::LoadU(four, source + from.column_stride);
      const auto c = hn::LoadU(four, source + 2 * from.column_stride),
                 d = hn::LoadU(four, source + 3 * from.column_stride);
      const auto ab_low = hn::BitCast(two, hn::InterleaveLower(four, a, b)),
                 cd_low = hn::BitCast(two, hn::InterleaveLower(four, c, d));
      const auto ab_high = hn::BitCast(two, hn::InterleaveUpper(four, a, b)),
                 cd_high = hn::BitCast(two, hn::InterleaveUpper(four, c, d));
      hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab_low, cd_low)), four, target);
      hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab_low, cd_low)), four, target + to.row_stride);
      hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab_high, cd_high)), four, target + 2 * to.row_stride);
      hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab_high, cd_high)), four, target + 3 * to.row_stride);
    }
  }
}

template <class T>
void copy_block(Block from, Block to, int64_t rows, int64_t columns) {
  if (rows > 1 && to.row_stride == 1 && (columns == 1 || to.column_stride != 1)) {
    from = flipped(from), to = flipped(to);
    std::swap(rows, columns);
  }
  if (to.column_stride == 1) {
    if (to.row_stride == columns && from.row_stride == columns * from.column_stride) columns *= std::exchange(rows, 1);
    if ((from.column_stride == 0 || from.column_stride == 1) && columns * sizeof(T) >= sizeof(Floats))
      return copy_rows<T>(from, to, rows, columns);
    if (sizeof(T) == 4 && from.row_stride == 1 && rows >= 4 && columns >= 4)
      return transpose_words(from, to, rows, columns);
    if constexpr (sizeof(T) >= 4) {
      if ((from.column_stride == 0 || from.column_stride == 1) && to.row_stride == columns && rows > 1)
        return copy_short_rows<T>(from, to, rows, columns);
    }
  }
  copy_elements<T>(from, to, rows, columns);
}

CopyBlock find_copy(size_t element_bytes) {
  switch (element_bytes) {
    case 1: return copy_block<uint8_t>;
    case 2: return copy_block<uint16_t>;
    case 4: return copy_block<uint32_t>;
    default: return copy_block<uint64_t>;
  }
}

/// It counts words, as the strip machine does, of which a double has two.
template <class T, Floats combine(Floats, Floats), OpKind kKind>
struct FloatReduction {
  static constexpr int64_t kWidth = std::is_same_v<T, double> ? 2 : 1;
  static constexpr T kIdentity = kKind == OpKind::ReduceSum    ? 0
                                 : kKind == OpKind::ReduceProd ? 1
                                 : kKind == OpKind::ReduceMax  ? -kInfinity
                                                               : kInfinity;

  static HWY_INLINE Floats identity() { return lanes::bits(lanes::all(kIdentity)); }

  /// The result is in the first lane.
  static HWY_INLINE Floats across_lanes(Floats x) {
    alignas(Floats) float words[kLanes];
    store(x, words);
    x = hn::LoadDup128(kFloats, words);
    for (int64_t word = 4; word < kLanes; word += 4) x = combine(x, hn::LoadDup128(kFloats, words + word));
    x = combine(x, hn::Shuffle1032(x));
    return kWidth == 1 ? combine(x, hn::Shuffle2301(x)) : x;
  }

  static HWY_INLINE Floats of_piece(const float* words, int64_t count) {
    Floats a = identity();
    int64_t index = 0;
    if (count >= 4 * kLanes) {
      Floats b = a, c = a, d = a;
      for (; index + 4 * kLanes <= count; index += 4 * kLanes) {
        a = combine(a, load(words + index));
        b = combine(b, load(words + index + kLanes));
        c = combine(c, load(words + index + 2 * kLanes));
        d = combine(d, load(words + index + 3 * kLanes));
      }
      a = combine(combine(a, b), combine(c, d));
    }
    for (; index + kLanes <= count; index += kLanes) a = combine(a, load(words + index));
    if (index == count) return a;
    const int64_t rest = count - index;
    return combine(a, hn::IfThenElse(hn::FirstN(kFloats, rest), load(words + index, rest), identity()));
  }

  static Floats by_halves(const float* words, int64_t count) {
    if (count <= kPieceWords) return of_piece(words, count);
    const int64_t half = count / (2 * kLanes) * kLanes;
    return combine(by_halves(words, half), by_halves(words + half, count - half));
  }

  static void rows(const void* matrix, int64_t rows, int64_t columns, void* results) {
    const int64_t count = columns * kWidth;
    for (int64_t row = 0; row < rows; ++row) {
      const float* words = static_cast<const float*>(matrix) + row * count;
      const Floats total = across_lanes(count <= kPieceWords ? of_piece(words, count) : by_halves(words, count));
      static_cast<T*>(results)[row] = hn::GetLane(lanes::as<T>(total));
    }
  }

  static void columns(const void* matrix, int64_t rows, int64_t columns, void* totals) {
    if (columns == 1 && rows > 1) {
      T& total = *static_cast<T*>(totals);
      const Floats more = across_lanes(by_halves(static_cast<const float*>(matrix), rows * kWidth));
      total = hn::GetLane(lanes::as<T>(combine(lanes::bits(lanes::all(total)), more)));
      return;
    }
    const int64_t pitch = columns * kWidth;
    for_each_vector(pitch, [&](int64_t word, auto lanes) HWY_ATTR {
      const float* words = static_cast<const float*>(matrix) + word;
      float* total = static_cast<float*>(totals) + word;
      Floats even = load(words, lanes), odd = identity();
      int64_t row = 1;
      for (; row + 1 < rows; row += 2) {
        odd = combine(odd, load(words + row * pitch, lanes));
        even = combine(even, load(words + (row + 1) * pitch, lanes));
      }
      if (row < rows) odd = combine(odd, load(words + row * pitch, lanes));
      store(combine(load(total, lanes), combine(even, odd)), total, lanes);
    });
  }

  static void clear(void* totals, int64_t count) { std::fill_n(static_cast<T*>(totals), count, kIdentity); }
};

template <class T, T combine(T, T), T kIdentity>
struct IntegerReduction {
  static constexpr int64_t kWidth = sizeof(Floats) / sizeof(T);

  /// A fixed count, through memory that nothing can alias, is what lets -O2 vectorise.
  static HWY_INLINE void combine_vector(T (&totals)[kWidth], const T* values) {
    for (int64_t lane = 0; lane < kWidth; ++lane) totals[lane] = combine(totals[lane], values[lane]);
  }

  static void rows(const void* matrix, int64_t rows, int64_t columns, void* results) {
    for (int64_t row = 0; row < rows; ++row) {
      const T* values = static_cast<const T*>(matrix) + row * columns;
      T totals[kWidth], total = kIdentity;
      clear(totals, kWidth);
      int64_t column = 0;
      for (; column + kWidth <= columns; column += kWidth) combine_vector(totals, values + column);
      for (; column < columns; ++column) total = combine(total, values[column]);
      for (const T lane : totals) total = combine(total, lane);
      static_cast<T*>(results)[row] = total;
    }
  }

  static void columns(const void* matrix, int64_t rows, int64_t columns, void* results) {
    const T* values = static_cast<const T*>(matrix);
    T* all = static_cast<T*>(results);
    int64_t column = 0;
    for (; column + kWidth <= columns; column += kWidth) {
      T totals[kWidth];
      std::memcpy(totals, all + column, sizeof totals);
      for (int64_t row = 0; row < rows; ++row) combine_vector(totals, values + row * columns + column);
      std::memcpy(all + column, totals, sizeof totals);
    }
    for (; column < columns; ++column)
      for (int64_t row = 0; row < rows; ++row) all[column] = combine(all[column], values[row * columns + column]);
  }

  static void clear(void* totals, int64_t count) { std::fill_n(static_cast<T*>(totals), count, kIdentity); }
};

template <class Reduction>
BlockReduction functions_of() {
  return {Reduction::rows, Reduction::columns, Reduction::clear};
}

template <class T>
BlockReduction integer_reduction(OpKind kind) {
  using Plain = lanes::Plain<T>;
  using Bits = std::make_unsigned_t<T>;  // where the sign makes no difference, one loop serves both
  switch (kind) {
    case OpKind::ReduceSum: return functions_of<IntegerReduction<Bits, lanes::Plain<Bits>::add, 0>>();
    case OpKind::ReduceMax: return functions_of<IntegerReduction<T, Plain::max, std::numeric_limits<T>::min()>>();
    case OpKind::ReduceMin: return functions_of<IntegerReduction<T, Plain::min, std::numeric_limits<T>::max()>>();
    default: return functions_of<IntegerReduction<Bits, lanes::Plain<Bits>::mul, 1>>();
  }
}

template <class T>
BlockReduction float_reduction(OpKind kind) {
  switch (kind) {
    case OpKind::ReduceSum: return functions_of<FloatReduction<T, lanes::add<T>, OpKind::ReduceSum>>();
    case OpKind::ReduceMax: return functions_of<FloatReduction<T, lanes::max<T>, OpKind::ReduceMax>>();
    case OpKind::ReduceMin: return functions_of<FloatReduction<T, lanes::min<T>, OpKind::ReduceMin>>();
    default: return functions_of<FloatReduction<T, lanes::mul<T>, OpKind::ReduceProd>>();
  }
}

BlockReduction find_reduction(OpKind kind, DType lane) {
  const bool is_extreme = kind == OpKind::ReduceMax || kind == OpKind::ReduceMin;
  switch (lane) {
    case DType::F32: return float_reduction<float>(kind);
    case DType::F64: return float_reduction<double>(kind);
    case DType::Bool: return is_extreme ? integer_reduction<uint32_t>(kind) : BlockReduction{};
    case DType::I32: return integer_reduction<int32_t>(kind);
    case DType::U32: return integer_reduction<uint32_t>(kind);
    case DType::I64: return integer_reduction<int64_t>(kind);
    case DType::U64: return integer_reduction<uint64_t>(kind);
    default: return {};
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

CopyBlock find_block_copy(Isa isa, size_t element_bytes) { return COTAN_DISPATCH(isa, find_copy)(element_bytes); }

BlockReduction find_block_reduction(Isa isa, OpKind kind, DType lane) {
  return COTAN_DISPATCH(isa, find_reduction)(kind, lane);
}

}  // namespace cotan::cpu
#endif
