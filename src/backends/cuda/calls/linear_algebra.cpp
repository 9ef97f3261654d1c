// Chooses a library's routine for each primitive of linear algebra. Kernels bring the matrices to its column-major
// order and back, and write NaN for those on which it failed.
//
// A batched routine takes about as long for a few hundred matrices as for one, but far longer than a single one does.
// Each choice is where the two met on an H200.
#include "backends/cuda/calls/linear_algebra.h"

#include "backends/cuda/solvers.h"

namespace cotan::cuda {
namespace {

constexpr int kWarpThreads = 32, kMostWarps = 32;

constexpr std::string_view kTable = R"(
KERNEL(256)(char* first, char** table, i64 count, i64 bytes) {
  if (thread_in_grid() < count) table[thread_in_grid()] = first + thread_in_grid() * bytes;
}
)";

// `to` is row-major. `from` has a matrix every `size` elements, and a column every `step`, or a row if it is turned.
constexpr std::string_view kRearrange = R"(
KERNEL(256)(const T* from, T* to, i64 count, i64 rows, i64 columns, i64 size, i64 step, i64 is_turned,
            const i32* turns, const i32* status, i64 is_upper, i64 is_cholesky) {
  const i64 at = thread_in_grid(), column = at % columns, row = at / columns % rows, matrix = at / columns / rows;
  if (matrix >= count) return;
  from += matrix * size;
  if (turns && turns[matrix]) is_turned = !is_turned;
  // A NaN among the pivots reaches the last, whether or not the library has noticed.
  if ((status && status[matrix]) || (is_cholesky && !(from[size - 1] > 0))) to[at] = not_a_number();
  else if (is_upper ? row > column : is_cholesky && row < column) to[at] = 0;
  else to[at] = from[is_turned ? row * step + column : column * step + row];
}
)";

// The libraries do not say what they find among NaNs, and a pivot must stay within its matrix.
constexpr std::string_view kPivotsFromZero = R"(
KERNEL(256)(i32* pivots, i64 count, i64 rows) {
  const i64 at = thread_in_grid();
  if (at < count) pivots[at] = min(max(pivots[at] - 1ll, at % rows), rows - 1);
}
)";

// Each row follows the exchanges backwards to find where it came from, so that none waits for another.
constexpr std::string_view kExchangeRows = R"(
KERNEL(256)(const T* from, T* to, const i32* pivots, i64 count, i64 rows, i64 columns, i64 team, i64 undoes) {
  const i64 line = thread_in_grid() / team, first = line - line % rows;
  if (line >= count * rows) return;
  i32 source = line - first;
#pragma unroll 8
  for (i32 step = line - first; step >= 0; --step) {
    const i32 other = pivots[first + step];
    source = source == step ? other : source == other ? step : source;
  }
  from += (undoes ? line : first + source) * columns;
  to += (undoes ? first + source : line) * columns;
  for (i64 column = thread_in_grid() % team; column < columns; column += team) to[column] = from[column];
}
)";

// The exponent is kept apart, so that only a result can be out of range.
constexpr std::string_view kDet = R"(
KERNEL(256)(const T* factors, const i32* pivots, T* result, i64 count, i64 rows, i64 is_sign, i64 is_logarithm) {
  const i64 matrix = thread_in_grid();
  if (matrix >= count) return;
  f64 fraction = 1;
  int exponent = 0;
  for (i64 row = 0; row < rows; ++row) {
    int own = 0, carried = 0;
    fraction = frexp(fraction * frexp(f64(factors[(matrix * rows + row) * rows + row]), &own), &carried);
    exponent += own + carried;
    if (pivots[matrix * rows + row] != row) fraction = -fraction;
  }
  if (is_sign) result[matrix] = op_sign(fraction);
  else if (is_logarithm) result[matrix] = log(2 * fabs(fraction)) + (exponent - 1) * 0.69314718055994531;
  else result[matrix] = fraction == 0 ? 0 : ldexp(fraction, exponent);
}
)";

// Householder's QR for batches. cuBLAS has no routine for their Q, and the reflections that it finds are not orthogonal
// where a column's squares underflow, as they soon do in a matrix of low rank.
//
// A block takes a column-major matrix, and a warp a column, of which each lane keeps to its own rows. R is left above
// the reflections' vectors, whose leading 1 is not stored.
constexpr std::string_view kQr = R"(
#define OWN_ROWS for (i64 row = threadIdx.x % 32; row < rows; row += 32)

template <class Number> INLINE Number warp_sum(Number x) {
  combine_members<32>(x, [](Number a, Number b) { return a + b; });
  return x;
}

INLINE void find_reflection(T* column, T* weight, i64 step, i64 rows) {
  f64 head = 0, below = 0;
  OWN_ROWS {
    if (row == step) head = column[row];
    if (row > step) below += f64(column[row]) * column[row];
  }
  head = warp_sum(head), below = warp_sum(below);
  const bool is_done = below < 1e-290;  // columns start with a magnitude of 1, beside which this is nothing
  const f64 diagonal = is_done ? head : -copysign(sqrt(head * head + below), head);
  const f64 scale = is_done ? 0 : 1 / (head - diagonal);
  OWN_ROWS if (row >= step) column[row] = row == step ? diagonal : column[row] * scale;
  if (threadIdx.x == 0) *weight = is_done ? 0 : (diagonal - head) / diagonal;
}

INLINE void reflect(T* __restrict__ column, const T* vector, T weight, i64 step, i64 rows) {
  T share = 0;
  OWN_ROWS if (row >= step) share += (row == step ? 1 : vector[row]) * column[row];
  share = warp_sum(share) * weight;
  OWN_ROWS if (row >= step) column[row] -= (row == step ? 1 : vector[row]) * share;
}

KERNEL(1024)(T* a, T* weights, T* q, i64 rows, i64 columns) {
  const i64 warp = threadIdx.x / 32, warps = blockDim.x / 32, start = blockIdx.x * rows * columns;
  a += start, weights += blockIdx.x * columns;
  for (i64 step = 0; step < columns; ++step) {
    if (warp == 0) find_reflection(a + step * rows, weights + step, step, rows);
    __syncthreads();
    for (i64 column = step + 1 + warp; column < columns; column += warps)  // so the next step's is the first warp's
      reflect(a + column * rows, a + step * rows, weights[step], step, rows);
  }
  for (i64 column = warp; q && column < columns; column += warps) {
    T* own = q + start + column * rows;
    OWN_ROWS own[row] = row == column;
    for (i64 step = column; step >= 0; --step) reflect(own, a + step * rows, weights[step], step, rows);
  }
}
)";

/// How `kRearrange` reads a stack.
struct Reading {
  bool is_turned = false;  ///< Gives the transposes.
  Argument turns, status;
  bool is_upper = false, is_cholesky = false;
};

using RoutineMaker = std::function<StackRoutine(Card&, const Stack&)>;

/// One step, on the matrices of one of its operands.
class MatrixStep {
 public:
  MatrixStep(Site& site, size_t operand) : site_(site), stack_(stack_of(site.type(operand))) {}

  void lu() {
    const Argument a = column_major(), pivots = site_.result(1);
    call(stack_.count * 64 >= stack_.rows ? batched_lu : single_lu, {a, pivots, integers()});
    give(0, a, stack_);
    const int64_t count = stack_.count * stack_.rows;
    site_.launch(std::string(kPivotsFromZero), launch_for(count), {pivots, count, stack_.rows});
  }

  /// With P a = L U, x is U^-1 L^-1 P b, or P^T L^-T U^-T b for the transpose.
  void lu_solve() {
    const bool transposed = attributes<LuSolveAttributes>(site_.node()).transposed;
    const TriangularAttributes l{.lower = true, .transposed = transposed, .unit_diagonal = true};
    const TriangularAttributes u{.transposed = transposed};
    const Argument b = site_.operand(3), x = transposed ? like(stack_) : site_.result();
    transposed ? site_.copy(b, x) : exchange_rows(b, x, /*undoes=*/false);
    substitute(site_.operand(1), x, transposed ? u : l);
    substitute(site_.operand(1), x, transposed ? l : u);
    if (transposed) exchange_rows(x, site_.result(), /*undoes=*/true);
  }

  void det() {
    const DetPart part = attributes<DetAttributes>(site_.node()).part;
    launch(kDet, stack_.count,
           {site_.operand(1), site_.operand(2), site_.result(), stack_.count, stack_.rows, part == DetPart::Sign,
            part == DetPart::Logarithm});
  }

  void triangular_solve() {
    site_.copy(site_.operand(1), site_.result());
    substitute(site_.operand(0), site_.result(), attributes<TriangularAttributes>(site_.node()));
  }

  void cholesky() {
    const Argument a = symmetric(), status = integers();
    call(stack_.count > 1 + stack_.rows / 256 ? batched_cholesky : single_cholesky, {a, status});
    give(0, a, stack_, {.status = status, .is_cholesky = true});
  }

  void qr() {
    const Argument a = column_major(), weights = like(vectors());
    if (stack_.count * 4096 >= int64_t{stack_.rows} * stack_.columns) {
      const Argument q = site_.has_result(0) ? like(stack_) : Argument();
      const int warps = std::clamp(stack_.columns / 2, 1, kMostWarps);
      site_.launch(source_of(kQr), {stack_.count, warps * kWarpThreads}, {a, weights, q, stack_.rows, stack_.columns});
      give(1, a, stack_, {.is_upper = true});
      return give(0, q, stack_);
    }
    const Argument status = integers();
    call(single_qr, {a, weights, status});
    give(1, a, stack_, {.is_upper = true});
    if (site_.has_result(0)) call(single_q, {a, weights, status});
    give(0, a, stack_);
  }

  void eigh() {
    stack_.wants_vectors = site_.has_result(1);
    const Argument a = symmetric(), values = like(vectors()), status = integers();
    call(stack_.rows <= kMostJacobiEighRows ? jacobi_eigh : divided_eigh, {a, values, status});
    give(0, values, vectors(), {.status = status});
    give(1, a, stack_, {.status = status});
  }

  void svd() {
    stack_.wants_vectors = site_.has_result(0) || site_.has_result(2);
    const Stack squares{stack_.count, stack_.columns, stack_.columns, stack_.dtype};
    const Argument a = column_major(), s = like(vectors()), u = like(stack_), v = like(squares);
    const Argument status = integers(), turns = integers();
    site_.clear(turns);
    call(stack_.rows <= kMostJacobiSvdRows ? jacobi_svd : single_svd, {a, s, u, v, status, turns});
    give(0, u, stack_, {.status = status});
    give(1, s, vectors(), {.status = status});
    give(2, v, squares, {.is_turned = true, .turns = turns, .status = status});
  }

 private:
  static Stack stack_of(const TensorType& type) {
    const int64_t rows = type.shape[-2], columns = type.shape[-1];
    return {type.shape.element_count() / rows / columns, static_cast<int>(rows), static_cast<int>(columns), type.dtype};
  }

  /// A number for each column.
  Stack vectors() const { return {stack_.count, 1, stack_.columns, stack_.dtype}; }
  Argument like(const Stack& stack) { return site_.scratch(stack.count * stack.matrix_bytes()); }
  /// An i32 for each matrix.
  Argument integers() { return site_.scratch(stack_.count * sizeof(int32_t)); }

  std::string source_of(std::string_view kernel) const { return Definitions().type("T", stack_.dtype).before(kernel); }

  void launch(std::string_view kernel, int64_t threads, Arguments arguments) {
    site_.launch(source_of(kernel), launch_for(threads), std::move(arguments));
  }

  /// From a column-major stack to a row-major one, which may take only its first rows.
  void rearrange(const Argument& from, const Stack& stack, const Argument& to, const Reading& reading = {}) {
    const auto elements = static_cast<int64_t>(to.bytes / size_of(stack.dtype));
    launch(kRearrange, elements,
           {from, to, stack.count, elements / stack.count / stack.columns, stack.columns,
            int64_t{stack.rows} * stack.columns, stack.rows, reading.is_turned, reading.turns, reading.status,
            reading.is_upper, reading.is_cholesky});
  }

  void give(size_t result, const Argument& from, const Stack& stack, const Reading& reading = {}) {
    if (site_.has_result(result)) rearrange(from, stack, site_.result(result), reading);
  }

  // Copies of the first operand, for a routine to work in.
  Argument column_major() {
    const Argument copy = like(stack_);
    rearrange(site_.operand(0), {stack_.count, stack_.columns, stack_.rows, stack_.dtype}, copy);
    return copy;
  }
  Argument symmetric() {
    const Argument copy = like(stack_);
    site_.copy(site_.operand(0), copy);
    return copy;
  }

  void exchange_rows(const Argument& from, const Argument& to, bool undoes) {
    const int team = std::min(stack_.columns, kWarpThreads);
    launch(kExchangeRows, stack_.count * stack_.rows * team,
           {from, to, site_.operand(2), stack_.count, stack_.rows, stack_.columns, team, undoes});
  }

  void substitute(const Argument& a, const Argument& b, const TriangularAttributes& triangle) {
    const bool is_batched = stack_.count > (stack_.columns == 1 ? std::max(stack_.rows / 128, 1) : 1);
    const auto make = is_batched ? batched_triangular : single_triangular;
    call([&](Card& card, const Stack& stack) { return make(card, stack, triangle); }, {a, b});
  }

  /// Without a card there is only something to plan with, which cannot run.
  StackRoutine routine_from(const RoutineMaker& make) const {
    if (site_.setting.card) return make(*site_.setting.card, stack_);
    return {.tables = 1, .run = [](Stream, int, void* const*) {
              fail(ErrorKind::Unsupported, "linear algebra on cuda needs cuSOLVER and cuBLAS");
            }};
  }

  void call(const RoutineMaker& make, Arguments arguments) {
    const StackRoutine routine = routine_from(make);
    const int64_t count = stack_.count;
    const Arguments tabled(arguments.begin(), arguments.begin() + static_cast<int64_t>(routine.tables));
    for (size_t index = 0; index < tabled.size(); ++index) {
      arguments[index] = site_.scratch(count * sizeof(void*));
      site_.launch(std::string(kTable), launch_for(count),
                   {tabled[index], arguments[index], count, static_cast<int64_t>(tabled[index].bytes) / count});
    }
    std::vector<size_t> shares;
    for (const Argument& argument : arguments) shares.push_back(argument.bytes / count);
    arguments.push_back(site_.scratch(routine.workspace_bytes));
    arguments.insert(arguments.end(), tabled.begin(), tabled.end());  // which the call depends on too

    const auto in_parts = [routine, shares, count](Stream stream, void* const* pointers) {
      std::vector<void*> part(pointers, pointers + shares.size() + 1);
      for (int64_t first = 0; first < count; first += routine.most_matrices) {
        for (size_t index = 0; index < shares.size(); ++index)
          part[index] = static_cast<char*>(pointers[index]) + first * shares[index];
        routine.run(stream, static_cast<int>(std::min<int64_t>(routine.most_matrices, count - first)), part.data());
      }
    };
    site_.call(in_parts, std::move(arguments));
    site_.operations.back().is_capturable = routine.is_capturable;
    if (!site_.call_name.ends_with(')')) site_.call_name += routine.is_capturable ? " (cuBLAS)" : " (cuSOLVER)";
  }

  Site& site_;
  Stack stack_;
};

}  // namespace

void lower_linear_algebra(Site& site) {
  switch (site.node().kind) {
    case OpKind::Lu: return MatrixStep(site, 0).lu();
    case OpKind::LuSolve: return MatrixStep(site, 3).lu_solve();
    case OpKind::Det: return MatrixStep(site, 1).det();
    case OpKind::TriangularSolve: return MatrixStep(site, 1).triangular_solve();
    case OpKind::Cholesky: return MatrixStep(site, 0).cholesky();
    case OpKind::Qr: return MatrixStep(site, 0).qr();
    case OpKind::Eigh: return MatrixStep(site, 0).eigh();
    default: return MatrixStep(site, 0).svd();
  }
}

}  // namespace cotan::cuda
