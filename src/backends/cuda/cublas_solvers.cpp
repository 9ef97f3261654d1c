// Binds what linear algebra takes from cuBLAS: triangular solves, and batches of LU. Graphs can hold them all.
#include "backends/cuda/cublas.h"
#include "backends/cuda/solvers.h"

namespace cotan::cuda {
namespace {

using Handle = void*;

enum class Side : int { Left = 0, Right = 1 };
enum class Half : int { Lower = 0, Upper = 1 };
enum class Turn : int { None = 0, Transpose = 1 };
enum class Diagonal : int { Stored = 0, Ones = 1 };

struct Blas {
  Library library = find_toolkit_library("libcublas");

  const char* (*explain)(int status) = library["cublasGetStatusString"];
  int (*create)(Handle*) = library["cublasCreate_v2"];
  int (*set_stream)(Handle, Stream) = library["cublasSetStream_v2"];
  int (*set_workspace)(Handle, void*, size_t bytes) = library["cublasSetWorkspace_v2"];

  Twins<int(Handle, Side, Half, Turn, Diagonal, int rows, int columns, const void* factor, const void* a, int, void* b,
            int)>
      solve{library["cublasStrsm_v2"], library["cublasDtrsm_v2"]};
  Twins<int(Handle, Side, Half, Turn, Diagonal, int rows, int columns, const void* factor, const void* a, int, void* b,
            int, int count)>
      solve_batch{library["cublasStrsmBatched"], library["cublasDtrsmBatched"]};
  Twins<int(Handle, int rows, void* a, int, void* pivots, void* status, int count)> lu_batch{
      library["cublasSgetrfBatched"], library["cublasDgetrfBatched"]};
};

const Blas& blas() {
  static const Blas& loaded = *new Blas;
  return loaded;
}

// What NVIDIA advises for most cards. The handle's own would be shared by branches of a graph that overlap.
constexpr size_t kWorkspaceBytes = 4 << 20;

void check_status(int status) {
  constexpr int kAllocationFailed = 3;
  if (status != 0)
    fail(status == kAllocationFailed ? ErrorKind::OutOfMemory : ErrorKind::Device, "cuBLAS failed: {}",
         blas().explain(status));
}

/// Only runs use it, and they take turns.
struct Session {
  explicit Session(const Card& /*card*/) { check_status(blas().create(&handle)); }
  Handle handle = nullptr;
};

/// `call` takes so many arguments, and gives the library's status.
StackRoutine routine_of(Card& card, StackRoutine routine, size_t arguments,
                        std::function<int(Handle, int count, void* const*)> call) {
  routine.workspace_bytes = kWorkspaceBytes;
  routine.is_capturable = true;
  routine.run = [handle = per_card<Session>(card).handle, arguments, call = std::move(call)](Stream stream, int count,
                                                                                             void* const* memory) {
    check_status(blas().set_stream(handle, stream));  // which resets the workspace
    check_status(blas().set_workspace(handle, memory[arguments], kWorkspaceBytes));
    check_status(call(handle, count, memory));
  };
  return routine;
}

/// cuBLAS sees the transposes of row-major matrices, so it is asked for the x^T in x^T a^T = b^T. One column is the
/// same in both orders, and is solved from the left, which is up to 9 times as fast.
template <class Solve, class... Count>
int solve_by(Solve solve, Handle handle, const Stack& b, const TriangularAttributes& triangle, void* const* memory,
             Count... count) {
  const float narrow = 1;
  const double wide = 1;
  const void* one = b.dtype == DType::F64 ? static_cast<const void*>(&wide) : &narrow;
  const bool is_column = b.columns == 1;
  const auto [rows, columns] = is_column ? std::pair(b.rows, 1) : std::pair(b.columns, b.rows);
  return solve(handle, is_column ? Side::Left : Side::Right, triangle.lower ? Half::Upper : Half::Lower,
               triangle.transposed != is_column ? Turn::Transpose : Turn::None,
               triangle.unit_diagonal ? Diagonal::Ones : Diagonal::Stored, rows, columns, one, memory[0], b.rows,
               memory[1], rows, count...);
}

}  // namespace

std::optional<std::string> cublas_solvers_problem(const CardFacts& card) {
  if (!blas().library) return blas().library.problem();
  return cublas_problem(card);  // the two come together
}

StackRoutine single_triangular(Card& card, const Stack& stack, const TriangularAttributes& triangle) {
  return routine_of(card, {}, 2, [=](Handle handle, int, void* const* memory) {
    return solve_by(blas().solve[stack.dtype], handle, stack, triangle, memory);
  });
}

StackRoutine batched_triangular(Card& card, const Stack& stack, const TriangularAttributes& triangle) {
  const auto call = [=](Handle handle, int count, void* const* memory) {
    return solve_by(blas().solve_batch[stack.dtype], handle, stack, triangle, memory, count);
  };
  return routine_of(card, {.most_matrices = stack.batch(), .tables = 2}, 2, call);
}

StackRoutine batched_lu(Card& card, const Stack& stack) {
  const auto call = [=](Handle handle, int count, void* const* memory) {
    return blas().lu_batch[stack.dtype](handle, stack.rows, memory[0], stack.rows, memory[1], memory[2], count);
  };
  return routine_of(card, {.most_matrices = stack.batch(), .tables = 1}, 3, call);
}

}  // namespace cotan::cuda
