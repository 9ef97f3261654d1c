// Chooses how rows are transformed, and shares the work among threads.
//
//   rows in lanes   Short rows. Each lane of a vector has one of them.
//   matrix          One row at a time, as a matrix. Its columns go through the lanes, and then its rows.
//   chirp           A length with a large prime factor, as a convolution: two longer transforms of the second kind.
//
// A real row of an even length is transformed as half as many complex numbers. One of an odd length is made complex:
// two such rows could share a transform, but would then share their NaNs and their rounding errors too.
#include "backends/cpu/kernels/fourier.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "backends/cpu/kernels/fourier_steps.h"
#include "backends/cpu/thread_pool.h"
#include "ir/host_memory.h"
#include "ops/unit_roots.h"

namespace cotan::cpu {
namespace {

enum class Method { RowsInLanes, Matrix, Chirp };

constexpr int64_t kBytesInL1 = 16 << 10, kBytesInL2 = 128 << 10;  // half of the smallest, since rows stream through too
constexpr int64_t kFewShares = 4;       // of rows for a thread or a lane: with so many, an idle one loses little
constexpr double kCyclesPerVector = 4;  // in a loop over pairs

/// The length of the complex transform.
int64_t points_of(int64_t length, bool is_real) { return is_real && length % 2 == 0 ? length / 2 : length; }

Method choose_method(int64_t rows, int64_t points, int64_t lanes, int64_t element_bytes) {
  if (!is_smooth(points)) return Method::Chirp;
  // A matrix has more steps than rows in lanes, which also gain less the longer they are, and so may waste fewer lanes.
  const int64_t bytes = 2 * points * lanes * element_bytes;
  if (bytes <= kBytesInL1 && 2 * rows > lanes) return Method::RowsInLanes;
  if (bytes <= kBytesInL2 && rows >= kFewShares * lanes) return Method::RowsInLanes;
  return matrix_height(points, lanes) > 0 ? Method::Matrix : Method::RowsInLanes;
}

/// For a transform in each lane, with its way in and out.
double lane_cycles(int64_t points) { return points * (5 + 1.2 * std::log2(points)); }

template <class T>
PartFactors<T> conjugating_if(bool conjugates, double scale = 1) {
  return {static_cast<T>(scale), static_cast<T>(conjugates ? -scale : scale)};
}

/// Untangling doubles a spectrum.
double scale_of(const FourierShape& shape) {
  return shape.is_real && !shape.is_inverse && shape.length % 2 == 0 ? shape.scale / 2 : shape.scale;
}

}  // namespace

template <class T>
struct FourierTables {
  FourierKernels<T> kernels;
  Method method;
  int64_t length, points;
  bool is_real;
  LaneTables<T> whole;     ///< For rows in lanes.
  MatrixTables<T> matrix;  ///< Of the points, or of their convolution.
  std::vector<T> untangling_roots;
  std::vector<T> chirp, response;  ///< The spectrum of the chirp's conjugate, over its length.

  int64_t matrix_points() const { return matrix.height() * matrix.width(); }
};

namespace {

/// Where the parts of one row's scratch begin, in elements. All start on a cache line.
struct RowScratch {
  int64_t points_each, between, padded, widened, end;
};

/// A matrix that outgrows L2 is read and written in runs of several cache lines, which memory serves far better.
template <class T>
int64_t blocks_at_once(const FourierTables<T>& tables) {
  constexpr int64_t kRunBytes = 4 * kCacheLineBytes, kComplexBytes = 2 * sizeof(T);
  return tables.matrix_points() * kComplexBytes <= kBytesInL2 ? 1 : kRunBytes / (tables.kernels.lanes * kComplexBytes);
}

template <class T>
RowScratch scratch_for(const FourierTables<T>& tables, int threads) {
  const int64_t lanes = tables.kernels.lanes, height = tables.matrix.height();
  const auto elements = [](int64_t complex) { return round_up(2 * complex, kCacheLineBytes / sizeof(T)); };
  if (tables.method == Method::RowsInLanes) return {.end = elements((tables.points + 1) * lanes)};
  RowScratch scratch{.points_each = elements(blocks_at_once(tables) * (tables.matrix.width() + 1) * lanes)};
  scratch.between = threads * scratch.points_each;
  scratch.padded = scratch.between + elements(round_up(height, lanes) * tables.matrix.width());
  scratch.widened = scratch.padded + (tables.method == Method::Chirp ? elements(tables.matrix_points()) : 0);
  scratch.end = scratch.widened + (tables.is_real && tables.length % 2 == 1 ? elements(tables.length) : 0);
  return scratch;
}

/// Transforms one row at a time, on some threads.
template <class T>
class LongRow {
 public:
  LongRow(const FourierTables<T>& tables, int threads, T* scratch)
      : tables_(tables),
        kernels_(tables.kernels),
        threads_(threads),
        scratch_(scratch),
        parts_(scratch_for(tables, threads)) {}

  void transform(const FourierShape& shape, const T* x, T* y) const {
    const auto in = conjugating_if<T>(shape.is_inverse), out = conjugating_if<T>(shape.is_inverse, scale_of(shape));
    if (!shape.is_real) return complex(x, in, y, out);
    if (shape.length % 2 == 1) return shape.is_inverse ? odd_inverse(x, in, y, out) : odd_forward(x, y, out);
    const int64_t last = shape.length;  // the real part of the last bin
    if (shape.is_inverse) {
      y[0] = x[0] + x[last], y[1] = x[0] - x[last];
      untangle(x, true, y);
      complex(y, in, y, out);
    } else {
      complex(x, in, y, out);
      untangle(y, false, y);
      const T evens = 2 * y[0], odds = 2 * y[1];
      y[0] = evens + odds, y[last] = evens - odds;
      y[1] = y[last + 1] = 0;
    }
  }

  /// May work in place.
  void by_matrix(const T* x, PartFactors<T> in, T* y, PartFactors<T> out) const {
    const MatrixTables<T>& matrix = tables_.matrix;
    T* const between = scratch_ + parts_.between;
    for_each_blocks(matrix.width(), matrix.height(), [&](Blocks blocks, T* points) {
      kernels_.transform_columns(matrix, blocks, x, in, points, between);
    });
    for_each_blocks(matrix.height(), matrix.width(), [&](Blocks blocks, T* points) {
      kernels_.transform_rows(matrix, blocks, between, points, y, out);
    });
  }

 private:
  /// For `count` transforms of `length` points. A last block that overlaps its neighbour goes to the same thread.
  void for_each_blocks(int64_t count, int64_t length, FunctionRef<void(Blocks, T* points)> body) const {
    const int64_t whole = count / kernels_.lanes, at_once = blocks_at_once(tables_);
    const auto run = [&](int64_t begin, int64_t end, int worker) {
      if (end == whole) end = ceil_div(count, kernels_.lanes);
      for (int64_t first = begin; first < end; first += at_once)
        body({first, std::min(at_once, end - first)}, scratch_ + worker * parts_.points_each);
    };
    threads_ == 1 ? run(0, whole, 0) : parallel_ranges(threads_, whole, lane_cycles(length), run);
  }

  /// In runs of whole vectors, so that the way of cutting them changes nothing.
  void for_each_run(int64_t count, FunctionRef<void(int64_t begin, int64_t end)> body) const {
    if (threads_ == 1) return body(0, count);
    const int64_t lanes = kernels_.lanes;
    parallel_ranges(threads_, ceil_div(count, lanes), kCyclesPerVector,
                    [&](int64_t begin, int64_t end, int) { body(begin * lanes, std::min(end * lanes, count)); });
  }

  void multiply(const T* x, PartFactors<T> in, const std::vector<T>& table, T* y, PartFactors<T> out) const {
    for_each_run(std::ssize(table) / 2, [&](int64_t begin, int64_t end) {
      kernels_.multiply(x + 2 * begin, in, table.data() + 2 * begin, end - begin, y + 2 * begin, out);
    });
  }

  void untangle(const T* x, bool is_inverse, T* y) const {
    for_each_run(tables_.points / 2, [&](int64_t begin, int64_t end) {
      kernels_.untangle(x, tables_.untangling_roots.data(), is_inverse, tables_.points, begin + 1, end + 1, y);
    });
  }

  /// May work in place.
  void complex(const T* x, PartFactors<T> in, T* y, PartFactors<T> out) const {
    if (tables_.method == Method::Matrix) return by_matrix(x, in, y, out);
    T* const padded = scratch_ + parts_.padded;
    multiply(x, in, tables_.chirp, padded, {});
    std::fill(padded + 2 * tables_.points, padded + 2 * tables_.matrix_points(), 0);
    by_matrix(padded, {}, padded, {});
    multiply(padded, {}, tables_.response, padded, {});
    by_matrix(padded, conjugating_if<T>(true), padded, conjugating_if<T>(true));
    multiply(padded, {}, tables_.chirp, y, out);
  }

  void odd_forward(const T* x, T* y, PartFactors<T> out) const {
    T* const z = scratch_ + parts_.widened;
    for_each_run(tables_.length, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) z[2 * j] = x[j], z[2 * j + 1] = 0;
    });
    complex(z, {}, z, out);
    std::copy_n(z, tables_.length + 1, y);
    y[1] = 0;
  }

  void odd_inverse(const T* x, PartFactors<T> in, T* y, PartFactors<T> out) const {
    T *const z = scratch_ + parts_.widened, *const z_end = z + 2 * tables_.length;
    z[0] = x[0], z[1] = 0;
    for_each_run(tables_.length / 2, [&](int64_t begin, int64_t end) {
      for (int64_t at = 2 * (begin + 1); at <= 2 * end; at += 2) {
        z[at] = z_end[-at] = x[at];
        z[at + 1] = x[at + 1], z_end[1 - at] = -x[at + 1];
      }
    });
    complex(z, in, z, out);
    for_each_run(tables_.length, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) y[j] = z[2 * j];
    });
  }

  const FourierTables<T>& tables_;
  const FourierKernels<T>& kernels_;
  int threads_;
  T* scratch_;
  RowScratch parts_;
};

template <class T>
void add_chirp(FourierTables<T>& tables) {
  const int64_t padded = tables.matrix_points();
  tables.chirp.reserve(2 * tables.points);
  tables.response.resize(2 * padded);
  for (int64_t j = 0; const std::complex<double> phase : chirp_of(tables.points)) {
    tables.chirp.push_back(phase.real());
    tables.chirp.push_back(phase.imag());
    for (const int64_t at : {j, j == 0 ? 0 : padded - j})
      tables.response[2 * at] = phase.real(), tables.response[2 * at + 1] = -phase.imag();
    ++j;
  }
  const auto scratch = std::make_unique_for_overwrite<T[]>(scratch_for(tables, 1).padded);
  LongRow<T>(tables, 1, scratch.get())
      .by_matrix(tables.response.data(), {}, tables.response.data(), conjugating_if<T>(false, 1.0 / padded));
}

template <class T>
FourierTables<T> make_tables(const FourierShape& shape, const FourierKernels<T>& kernels, Method method) {
  const int64_t points = points_of(shape.length, shape.is_real);
  const int64_t longest = method == Method::Chirp ? quick_length(2 * points - 1) : points;
  // More than the tables take while they are made, and no more than they and a run take afterwards.
  const size_t bytes = longest * sizeof(T) * (method == Method::Chirp ? 6 : 2);
  if (!has_room_for(bytes))
    fail_for_memory("a Fourier transform of " + std::to_string(shape.length) + " points", bytes);

  FourierTables<T> tables{kernels, method, shape.length, points, shape.is_real};
  if (points < shape.length) tables.untangling_roots = untangling_roots<T>(shape.length);
  if (method == Method::RowsInLanes) {
    tables.whole = LaneTables<T>(points);
  } else {
    tables.matrix = MatrixTables<T>(longest, kernels.lanes);
  }
  if (method == Method::Chirp) add_chirp(tables);
  return tables;
}

/// Tables live for as long as some plan has them.
template <class T>
std::shared_ptr<const FourierTables<T>> shared_tables(const FourierShape& shape) {
  using Key = std::tuple<int64_t, bool, Method, Isa>;
  // Never destroyed, since other threads may still compile while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<Key, std::weak_ptr<const FourierTables<T>>>;

  const FourierKernels<T> kernels = fourier_kernels<T>(active_isa());
  const Method method = choose_method(shape.rows, points_of(shape.length, shape.is_real), kernels.lanes, sizeof(T));
  const Key key{shape.length, shape.is_real, method, active_isa()};
  if (const std::lock_guard lock(mutex); auto tables = known[key].lock()) return tables;
  auto tables = std::make_shared<const FourierTables<T>>(make_tables(shape, kernels, method));
  const std::lock_guard lock(mutex);
  known[key] = tables;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  return tables;
}

}  // namespace

template <class T>
FourierPlan<T>::FourierPlan(const FourierShape& shape, int threads) : shape_(shape), tables_(shared_tables<T>(shape)) {
  const int64_t lanes = tables_->kernels.lanes;
  if (tables_->method == Method::RowsInLanes) {
    workers_ = std::min<int64_t>(threads, ceil_div(shape.rows, lanes));
    return;
  }
  // Threads that share a row meet after each step, and hand each other all its points.
  constexpr double kFewestSharedCycles = 50000;
  const bool rows_divide = shape.rows % threads == 0 || shape.rows >= kFewShares * threads;
  const bool shares_rows = !rows_divide && lane_cycles(tables_->matrix_points()) / lanes >= kFewestSharedCycles;
  workers_ = shares_rows ? 1 : std::min<int64_t>(threads, shape.rows);
  threads_in_row_ = shares_rows ? threads : 1;
}

template <class T>
const char* FourierPlan<T>::method() const {
  constexpr const char* kNames[] = {"rows in lanes", "matrix", "chirp"};
  return kNames[static_cast<int>(tables_->method)];
}

template <class T>
size_t FourierPlan<T>::scratch_bytes() const {
  return workers_ * scratch_for(*tables_, threads_in_row_).end * sizeof(T);
}

template <class T>
void FourierPlan<T>::run(const T* x, T* y, void* scratch) const {
  const FourierTables<T>& tables = *tables_;
  const auto [rows, length, is_real, is_inverse, scale] = shape_;
  const int64_t signal = is_real ? length : 2 * length, spectrum = is_real ? 2 * (length / 2 + 1) : signal;
  const int64_t x_width = is_inverse ? spectrum : signal, y_width = is_inverse ? signal : spectrum;
  const int64_t lanes = tables.kernels.lanes, own_scratch = scratch_for(tables, threads_in_row_).end;
  T* const memory = static_cast<T*>(scratch);

  if (tables.method == Method::RowsInLanes) {
    const ShortRows<T> job{.tables = tables.whole,
                           .untangling_roots = tables.untangling_roots.data(),
                           .length = length,
                           .is_real = is_real,
                           .is_inverse = is_inverse,
                           .in = conjugating_if<T>(is_inverse),
                           .out = conjugating_if<T>(is_inverse, scale_of(shape_))};
    const auto run_groups = [&](int64_t begin, int64_t end, int worker) {
      for (int64_t row = begin * lanes; row < end * lanes; row += lanes) {
        tables.kernels.transform_short_rows(job, x + row * x_width, y + row * y_width,
                                            std::min(lanes, shape_.rows - row), memory + worker * own_scratch);
      }
    };
    return parallel_ranges(workers_, ceil_div(rows, lanes), lane_cycles(tables.points), run_groups);
  }
  const auto run_rows = [&](int64_t begin, int64_t end, int worker) {
    const LongRow<T> each(tables, threads_in_row_, memory + worker * own_scratch);
    for (int64_t row = begin; row < end; ++row) each.transform(shape_, x + row * x_width, y + row * y_width);
  };
  if (workers_ == 1) return run_rows(0, rows, 0);
  parallel_ranges(workers_, rows, lane_cycles(tables.matrix_points()) / lanes, run_rows);
}

template class FourierPlan<float>;
template class FourierPlan<double>;

}  // namespace cotan::cpu
