// Brings rows, or the columns of one long row, into the lanes of butterflies-inl.h, and back.
//
// Numbers change lanes in tiles as wide as a block of 16 bytes. Loads and stores move whole blocks, and shuffles stay
// within them, where they are cheap on every machine. With eight lanes:
//
//   vector i, as loaded    row i, columns 0..3  |  row 4 + i, columns 0..3
//   vector j, transposed   column j, rows 0..3  |  column j, rows 4..7
#include "backends/cpu/kernels/fourier_steps.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/fourier_steps.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/butterflies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

template <class T>
constexpr int64_t kBlock = 16 / sizeof(T);
template <class T>
using Tile = VectorOf<T>[kBlock<T>];

template <class T>
HWY_INLINE void transpose_blocks(Tile<T>& tile) {
  COTAN_UNROLL
  for (int round = 1; round < kBlock<T>; round *= 2) {
    Tile<T> mixed;
    COTAN_UNROLL
    for (int i = 0; i < kBlock<T> / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(kTagOf<T>, tile[i], tile[i + kBlock<T> / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(kTagOf<T>, tile[i], tile[i + kBlock<T> / 2]);
    }
    COTAN_UNROLL
    for (int i = 0; i < kBlock<T>; ++i) tile[i] = mixed[i];
  }
}

/// The block that begins with lane i comes from `from + starts[i]`.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const T* from, const int64_t* starts) {
  if constexpr (hn::MaxLanes(Tag()) == kBlock<T>) {
    return hn::LoadU(tag, from + *starts);
  } else {
    constexpr hn::Half<Tag> kHalf;
    return hn::Combine(tag, load_blocks(kHalf, from, starts + hn::MaxLanes(kHalf)), load_blocks(kHalf, from, starts));
  }
}

template <class Tag, class T>
HWY_INLINE void store_blocks(hn::Vec<Tag> blocks, Tag tag, T* to, const int64_t* starts) {
  if constexpr (hn::MaxLanes(Tag()) == kBlock<T>) {
    hn::StoreU(blocks, tag, to + *starts);
  } else {
    constexpr hn::Half<Tag> kHalf;
    store_blocks(hn::LowerHalf(kHalf, blocks), kHalf, to, starts);
    store_blocks(hn::UpperHalf(kHalf, blocks), kHalf, to, starts + hn::MaxLanes(kHalf));
  }
}

/// Lane i of the tile's vectors goes to the block at `to + starts[i]`.
template <class T>
HWY_INLINE void store_transposed(Tile<T>& tile, T* to, const int64_t* starts) {
  transpose_blocks<T>(tile);
  COTAN_UNROLL
  for (int i = 0; i < kBlock<T>; ++i) store_blocks(tile[i], kTagOf<T>, to, starts + i);
}

template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> in_pairs(Tag tag, PartFactors<T> factors) {
  return hn::OddEven(hn::Set(tag, factors.imaginary), hn::Set(tag, factors.real));
}

template <class T>
HWY_INLINE Point<T> scaled(Point<T> z, PartFactors<T> factors) {
  return {z.re * hn::Set(kTagOf<T>, factors.real), z.im * hn::Set(kTagOf<T>, factors.imaginary)};
}

// Short rows.

/// One end of the transform of a few rows, which are pairs or real numbers. Spare lanes repeat the last row.
template <class T>
struct RowsInLanes {
  int64_t width;
  int64_t has_pairs;  ///< 0 or 1.
  PartFactors<T> factors;
  int64_t starts[kLanesIn<T>];

  HWY_INLINE RowsInLanes(int64_t rows, int64_t width, bool has_pairs, PartFactors<T> given)
      : width(width), has_pairs(has_pairs), factors{given.real, has_pairs ? given.imaginary : given.real} {
    for (int64_t lane = 0; lane < kLanesIn<T>; ++lane) starts[lane] = std::min(lane, rows - 1) * width;
  }

  HWY_INLINE T factor_of(int64_t column) const { return column % 2 == 0 ? factors.real : factors.imaginary; }
};

template <class T>
void read_rows(const RowsInLanes<T> rows, const T* x, const int32_t* slots, T* points) {
  const auto place = [&](int64_t column) COTAN_INLINE {
    return points + slots[column >> rows.has_pairs] * kPoint<T> + (column & rows.has_pairs) * kLanesIn<T>;
  };
  const VectorOf<T> factors = in_pairs(kTagOf<T>, rows.factors);
  int64_t column = 0;
  for (; column + kBlock<T> <= rows.width; column += kBlock<T>) {
    Tile<T> tile;
    COTAN_UNROLL
    for (int i = 0; i < kBlock<T>; ++i) tile[i] = load_blocks(kTagOf<T>, x + column, rows.starts + i) * factors;
    transpose_blocks<T>(tile);
    COTAN_UNROLL
    for (int i = 0; i < kBlock<T>; ++i) store(tile[i], place(column + i));
  }
  for (; column < rows.width; ++column)
    for (int64_t lane = 0; lane < kLanesIn<T>; ++lane)
      place(column)[lane] = x[rows.starts[lane] + column] * rows.factor_of(column);
}

template <class T>
void write_rows(const RowsInLanes<T> rows, const T* points, T* y) {
  const int64_t stride = rows.has_pairs ? kLanesIn<T> : kPoint<T>;
  int64_t column = 0;
  for (; column + kBlock<T> <= rows.width; column += kBlock<T>) {
    Tile<T> tile;
    COTAN_UNROLL
    for (int i = 0; i < kBlock<T>; ++i)
      tile[i] = load(points + (column + i) * stride) * hn::Set(kTagOf<T>, rows.factor_of(i));
    store_transposed(tile, y + column, rows.starts);
  }
  for (; column < rows.width; ++column)
    for (int64_t lane = 0; lane < kLanesIn<T>; ++lane)
      y[rows.starts[lane] + column] = points[column * stride + lane] * rows.factor_of(column);
}

template <class T>
HWY_INLINE void clear_imaginary(T* point) {
  store(hn::Zero(kTagOf<T>), point + kLanesIn<T>);
}

/// As `FourierKernels::untangle`, from k = 0 on. The points lie in their slots, or in order if that is null.
template <class T>
void untangle_lanes(const T* roots, int64_t n, const int32_t* slots, T* points) {
  for (int64_t k = 0; k <= n / 2; ++k) {
    T* const low = points + (slots ? slots[k] : k) * kPoint<T>;
    T* const high = points + (slots ? slots[n - k] : n - k) * kPoint<T>;
    const Point<T> a = Point<T>::at(low), b = Point<T>::at(high), sum{a.re + b.re, a.im - b.im};
    const Point<T> turned = Point<T>{a.re - b.re, a.im + b.im} * Point<T>::of(roots + 2 * k);
    (sum + turned).put(low);
    Point<T>{sum.re - turned.re, turned.im - sum.im}.put(high);
  }
}

/// From the numbers that a real transform has read, makes the points of its complex one.
template <class T>
void prepare_real(const ShortRows<T>& job, T* points) {
  const int64_t n = job.tables.length;
  const int32_t* slots = job.tables.slots.data();
  const bool is_even = job.length % 2 == 0;
  if (!job.is_inverse) {
    for (int64_t slot = 0; slot < n && !is_even; ++slot) clear_imaginary(points + slot * kPoint<T>);
    return;
  }
  clear_imaginary(points);
  if (is_even) {
    clear_imaginary(points + n * kPoint<T>);
    return untangle_lanes(job.untangling_roots, n, slots, points);
  }
  for (int64_t k = 1; k <= n / 2; ++k) {
    const Point<T> bin = Point<T>::at(points + slots[k] * kPoint<T>);
    Point<T>{bin.re, hn::Neg(bin.im)}.put(points + slots[n - k] * kPoint<T>);
  }
}

/// From the complex transform of a real signal, makes its bins.
template <class T>
void finish_real_spectrum(const ShortRows<T>& job, T* points) {
  if (job.length % 2 == 0) {
    T* const last = points + job.tables.length * kPoint<T>;
    Point<T>::at(points).put(last);
    untangle_lanes(job.untangling_roots, job.tables.length, nullptr, points);
    clear_imaginary(last);
  }
  clear_imaginary(points);
}

template <class T>
void transform_short_rows(const ShortRows<T>& job, const T* x, T* y, int64_t rows, T* points) {
  const int64_t signal = job.is_real ? job.length : 2 * job.length;
  const int64_t spectrum = job.is_real ? 2 * (job.length / 2 + 1) : signal;
  const bool signal_has_pairs = signal % 2 == 0;
  read_rows<T>({rows, job.is_inverse ? spectrum : signal, job.is_inverse || signal_has_pairs, job.in}, x,
               job.tables.slots.data(), points);
  if (job.is_real) prepare_real(job, points);
  transform_lanes(job.tables, points);
  if (job.is_real && !job.is_inverse) finish_real_spectrum(job, points);
  write_rows<T>({rows, job.is_inverse ? signal : spectrum, !job.is_inverse || signal_has_pairs, job.out}, points, y);
}

// One row, as a matrix. The first step has its columns in the lanes, and the second its rows:
//
//   x[row][column]  ->  between[block of rows][column][real or imaginary][row in the block]  ->  y[column][row]

/// Multiplies a block of transformed columns by their twiddles, and transposes them.
template <class T>
void hand_over(const MatrixTables<T>& tables, int64_t block, const T* points, T* between) {
  const int64_t height = tables.height(), width = tables.width();
  const T *const by_lane = tables.by_lane.data(), *const by_block = tables.by_block.data() + 2 * block * height;
  int64_t starts[kLanesIn<T>];
  COTAN_UNROLL
  for (int64_t lane = 0; lane < kLanesIn<T>; ++lane) starts[lane] = lane * kPoint<T>;
  between += block_start(block, kLanesIn<T>, width) * kPoint<T>;
  for (int64_t rows = 0; rows * kLanesIn<T> < height; ++rows, between += width * kPoint<T>) {
    const int64_t top = block_start(rows, kLanesIn<T>, height);
    for (int64_t lane = 0; lane < kLanesIn<T>; lane += kBlock<T>) {
      Tile<T> re, im;
      COTAN_UNROLL
      for (int i = 0; i < kBlock<T>; ++i) {
        const int64_t k = top + lane + i;
        const Point<T> twiddle = Point<T>::at(by_lane + k * kPoint<T>) * Point<T>::of(by_block + 2 * k);
        const Point<T> z = Point<T>::at(points + k * kPoint<T>) * twiddle;
        re[i] = z.re, im[i] = z.im;
      }
      store_transposed(re, between + lane, starts);
      store_transposed(im, between + kLanesIn<T> + lane, starts);
    }
  }
}

template <class T>
void transform_columns(const MatrixTables<T>& tables, Blocks blocks, const T* x, PartFactors<T> in, T* points,
                       T* between) {
  const int64_t height = tables.height(), width = tables.width(), pitch = (height + 1) * kPoint<T>;
  const int32_t* slots = tables.column.slots.data();
  for (int64_t row = 0; row < height; ++row, x += 2 * width) {
    for (int64_t i = 0; i < blocks.count; ++i) {
      Point<T> z;
      hn::LoadInterleaved2(kTagOf<T>, x + 2 * block_start(blocks.first + i, kLanesIn<T>, width), z.re, z.im);
      scaled(z, in).put(points + i * pitch + slots[row] * kPoint<T>);
    }
  }
  for (int64_t i = 0; i < blocks.count; ++i, points += pitch) {
    transform_lanes(tables.column, points);
    hand_over(tables, blocks.first + i, points, between);
  }
}

template <class T>
void transform_rows(const MatrixTables<T>& tables, Blocks blocks, const T* between, T* points, T* y,
                    PartFactors<T> out) {
  const int64_t height = tables.height(), width = tables.width(), pitch = (width + 1) * kPoint<T>;
  const int32_t* slots = tables.row.slots.data();
  between += blocks.first * width * kPoint<T>;
  for (T* own = points; own < points + blocks.count * pitch; own += pitch) {
    for (int64_t column = 0; column < width; ++column, between += kPoint<T>)
      Point<T>::at(between).put(own + slots[column] * kPoint<T>);
    transform_lanes(tables.row, own);
  }
  for (int64_t k = 0; k < width; ++k, y += 2 * height) {
    for (int64_t i = 0; i < blocks.count; ++i) {
      const Point<T> z = scaled(Point<T>::at(points + i * pitch + k * kPoint<T>), out);
      hn::StoreInterleaved2(z.re, z.im, kTagOf<T>, y + 2 * block_start(blocks.first + i, kLanesIn<T>, height));
    }
  }
}

// Loops over pairs, which stay pairs.

/// Calls `body(tag, k)` for the complex numbers from `begin` to `end`: a vector of them at a time, and then singly.
template <class T, class Body>
HWY_INLINE void for_each_pairs(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanesIn<T> / 2 <= end; begin += kLanesIn<T> / 2) body(kTagOf<T>, begin);
  for (; begin < end; ++begin) body(hn::CappedTag<T, 2>(), begin);
}

/// z times w, or times its conjugate if `sign` is -1.
template <class Tag, class Pairs, class T>
HWY_INLINE Pairs product_of_pairs(Tag tag, Pairs z, Pairs w, T sign) {
  const Pairs sines = hn::DupOdd(w) * in_pairs(tag, PartFactors<T>{-sign, sign});
  return hn::MulAdd(z, hn::DupEven(w), hn::Reverse2(tag, z) * sines);
}

template <class T>
void untangle(const T* x, const T* roots, bool is_inverse, int64_t n, int64_t begin, int64_t end, T* y) {
  const T sign = is_inverse ? -1 : 1;
  for_each_pairs<T>(begin, end, [&](auto tag, int64_t k) COTAN_INLINE {
    const auto mirrored = [&](auto pairs) COTAN_INLINE {
      return hn::Reverse2(tag, hn::Reverse(tag, pairs)) * in_pairs(tag, PartFactors<T>{1, -1});
    };
    const int64_t low = 2 * k, high = 2 * (n - k + 1) - hn::MaxLanes(tag);
    const auto a = hn::LoadU(tag, x + low), b = mirrored(hn::LoadU(tag, x + high));
    const auto turned = product_of_pairs(tag, a - b, hn::LoadU(tag, roots + low), sign);
    hn::StoreU(mirrored(a + b - turned), tag, y + high);
    hn::StoreU(a + b + turned, tag, y + low);
  });
}

template <class T>
void multiply(const T* x, PartFactors<T> in, const T* table, int64_t count, T* y, PartFactors<T> out) {
  for_each_pairs<T>(0, count, [&](auto tag, int64_t k) COTAN_INLINE {
    const auto z = hn::LoadU(tag, x + 2 * k) * in_pairs(tag, in);
    hn::StoreU(product_of_pairs(tag, z, hn::LoadU(tag, table + 2 * k), T{1}) * in_pairs(tag, out), tag, y + 2 * k);
  });
}

}  // namespace

template <class T>
FourierKernels<T> fourier_kernels() {
  return {.lanes = kLanesIn<T>,
          .transform_short_rows = transform_short_rows<T>,
          .transform_columns = transform_columns<T>,
          .transform_rows = transform_rows<T>,
          .untangle = untangle<T>,
          .multiply = multiply<T>};
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

template <class T>
FourierKernels<T> fourier_kernels(Isa isa) {
  return COTAN_DISPATCH(isa, fourier_kernels<T>)();
}

template FourierKernels<float> fourier_kernels(Isa);
template FourierKernels<double> fourier_kernels(Isa);

}  // namespace cotan::cpu
#endif
