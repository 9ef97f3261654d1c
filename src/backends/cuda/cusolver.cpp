// Binds cuSOLVER. Many of its routines wait for the card, and it promises of none that a graph can hold it, so all run
// outside graphs.
#include "backends/cuda/solvers.h"

namespace cotan::cuda {
namespace {

using Handle = void*;

enum class Half : int { Lower = 0 };
enum class Job : int { Values = 0, Vectors = 1 };
enum class Real : int { F32 = 0, F64 = 1 };

// A number after a matrix is its columns' stride. A `Twins` counts its workspace in elements, and the others in bytes.
struct Solver {
  Library library = find_toolkit_library("libcusolver");

  int (*get_version)(int*) = library["cusolverGetVersion"];
  int (*create)(Handle*) = library["cusolverDnCreate"];
  int (*set_stream)(Handle, Stream) = library["cusolverDnSetStream"];
  int (*create_options)(Handle*) = library["cusolverDnCreateParams"];
  int (*create_eigh_options)(Handle*) = library["cusolverDnCreateSyevjInfo"];
  int (*create_svd_options)(Handle*) = library["cusolverDnCreateGesvdjInfo"];

  Twins<int(Handle, int rows, int columns, void* a, int, int* size)> measure_lu{library["cusolverDnSgetrf_bufferSize"],
                                                                                library["cusolverDnDgetrf_bufferSize"]};
  Twins<int(Handle, int rows, int columns, void* a, int, void* workspace, void* pivots, void* status)> lu{
      library["cusolverDnSgetrf"], library["cusolverDnDgetrf"]};

  Twins<int(Handle, Half, int rows, void* a, int, int* size)> measure_cholesky{library["cusolverDnSpotrf_bufferSize"],
                                                                               library["cusolverDnDpotrf_bufferSize"]};
  Twins<int(Handle, Half, int rows, void* a, int, void* workspace, int size, void* status)> cholesky{
      library["cusolverDnSpotrf"], library["cusolverDnDpotrf"]};
  Twins<int(Handle, Half, int rows, void* a, int, void* status, int count)> cholesky_batch{
      library["cusolverDnSpotrfBatched"], library["cusolverDnDpotrfBatched"]};

  Twins<int(Handle, int rows, int columns, void* a, int, int* size)> measure_qr{library["cusolverDnSgeqrf_bufferSize"],
                                                                                library["cusolverDnDgeqrf_bufferSize"]};
  Twins<int(Handle, int rows, int columns, void* a, int, void* weights, void* workspace, int size, void* status)> qr{
      library["cusolverDnSgeqrf"], library["cusolverDnDgeqrf"]};
  Twins<int(Handle, int rows, int columns, int reflections, void* a, int, void* weights, int* size)> measure_q{
      library["cusolverDnSorgqr_bufferSize"], library["cusolverDnDorgqr_bufferSize"]};
  Twins<int(Handle, int rows, int columns, int reflections, void* a, int, void* weights, void* workspace, int size,
            void* status)>
      q{library["cusolverDnSorgqr"], library["cusolverDnDorgqr"]};

  Twins<int(Handle, Job, Half, int rows, void* a, int, void* values, int* size, Handle options, int count)>
      measure_jacobi_eigh{library["cusolverDnSsyevjBatched_bufferSize"], library["cusolverDnDsyevjBatched_bufferSize"]};
  Twins<int(Handle, Job, Half, int rows, void* a, int, void* values, void* workspace, int size, void* status,
            Handle options, int count)>
      jacobi_eigh{library["cusolverDnSsyevjBatched"], library["cusolverDnDsyevjBatched"]};
  int (*measure_eigh)(Handle, Handle options, Job, Half, int64_t rows, Real, void* a, int64_t, Real, void* values, Real,
                      size_t* on_card, size_t* on_host) = library["cusolverDnXsyevd_bufferSize"];
  int (*eigh)(Handle, Handle options, Job, Half, int64_t rows, Real, void* a, int64_t, Real, void* values, Real,
              void* on_card, size_t, void* on_host, size_t, void* status) = library["cusolverDnXsyevd"];

  Twins<int(Handle, Job, int rows, int columns, void* a, int, void* s, void* u, int, void* v, int, int* size,
            Handle options, int count)>
      measure_jacobi_svd{library["cusolverDnSgesvdjBatched_bufferSize"],
                         library["cusolverDnDgesvdjBatched_bufferSize"]};
  Twins<int(Handle, Job, int rows, int columns, void* a, int, void* s, void* u, int, void* v, int, void* workspace,
            int size, void* status, Handle options, int count)>
      jacobi_svd{library["cusolverDnSgesvdjBatched"], library["cusolverDnDgesvdjBatched"]};
  Twins<int(Handle, int rows, int columns, int* size)> measure_svd{library["cusolverDnSgesvd_bufferSize"],
                                                                   library["cusolverDnDgesvd_bufferSize"]};
  Twins<int(Handle, signed char u_job, signed char v_job, int rows, int columns, void* a, int, void* s, void* u, int,
            void* turned_v, int, void* workspace, int size, void* remainder, void* status)>
      svd{library["cusolverDnSgesvd"], library["cusolverDnDgesvd"]};
  int (*measure_polar_svd)(Handle, Handle options, Job, int is_reduced, int64_t rows, int64_t columns, Real, void* a,
                           int64_t, Real, void* s, Real, void* u, int64_t, Real, void* v, int64_t, Real,
                           size_t* on_card, size_t* on_host) = library["cusolverDnXgesvdp_bufferSize"];
  int (*polar_svd)(Handle, Handle options, Job, int is_reduced, int64_t rows, int64_t columns, Real, void* a, int64_t,
                   Real, void* s, Real, void* u, int64_t, Real, void* v, int64_t, Real, void* on_card, size_t,
                   void* on_host, size_t, void* status, double* perturbation) = library["cusolverDnXgesvdp"];

  Library recent = library;  // false before CUDA 12.6.2, which lacks these two
  int (*measure_eigh_batch)(Handle, Handle options, Job, Half, int64_t rows, Real, void* a, int64_t, Real, void* values,
                            Real, size_t* on_card, size_t* on_host,
                            int64_t count) = recent["cusolverDnXsyevBatched_bufferSize"];
  int (*eigh_batch)(Handle, Handle options, Job, Half, int64_t rows, Real, void* a, int64_t, Real, void* values, Real,
                    void* on_card, size_t, void* on_host, size_t, void* status,
                    int64_t count) = recent["cusolverDnXsyevBatched"];
};

const Solver& solver() {
  static const Solver& loaded = *new Solver;
  return loaded;
}

// A batch of eigenproblems takes half a mebibyte or more for each. This still holds enough of them to fill a card.
constexpr size_t kMostEighWorkspaceBytes = 256 << 20;

void check_status(int status) {
  constexpr int kAllocationFailed = 2;
  if (status == kAllocationFailed) fail(ErrorKind::OutOfMemory, "cuSOLVER ran out of memory");
  if (status != 0) fail(ErrorKind::Device, "cuSOLVER failed with status {}", status);
}

/// Its options are the library's defaults.
struct Session {
  explicit Session(const Card& /*card*/) {
    check_status(solver().create(&handle));
    check_status(solver().create_options(&options));
    check_status(solver().create_eigh_options(&eigh_options));
    check_status(solver().create_svd_options(&svd_options));
  }

  std::mutex mutex;  // one thread may compile while another runs
  Handle handle = nullptr, options = nullptr, eigh_options = nullptr, svd_options = nullptr;
  Stream stream = nullptr;  // the handle's
};

/// `work` has the card's session to itself, and gives the library's status.
void in_session(Card& card, const std::function<int(Session&)>& work) {
  Session& session = per_card<Session>(card);
  const std::lock_guard lock(session.mutex);
  check_status(work(session));
}

/// The elements of a workspace, which `ask` has the library count.
int measure(Card& card, const std::function<int(const Session&, int* size)>& ask) {
  int size = 0;
  in_session(card, [&](const Session& session) { return ask(session, &size); });
  if (size < 0) fail(ErrorKind::Unsupported, "these matrices need a larger workspace than cuSOLVER can count");
  return size;
}

StackRoutine routine_of(Card& card, StackRoutine routine,
                        std::function<int(const Session&, int count, void* const*)> call) {
  routine.run = [&card, call = std::move(call)](Stream stream, int count, void* const* memory) {
    in_session(card, [&](Session& session) {
      session.stream = stream;
      check_status(solver().set_stream(session.handle, stream));
      return call(session, count, memory);
    });
  };
  return routine;
}

Job job_for(const Stack& stack) { return stack.wants_vectors ? Job::Vectors : Job::Values; }
Real real_of(const Stack& stack) { return stack.dtype == DType::F64 ? Real::F64 : Real::F32; }

/// In bytes.
struct Workspaces {
  size_t on_card = 0, on_host = 0;
};

Workspaces measure_divided_eigh(Card& card, const Stack& stack, int count) {
  Workspaces bytes;
  const auto ask = [&](auto function, const Session& session, auto... last) {
    const Real real = real_of(stack);
    return function(session.handle, session.options, job_for(stack), Half::Lower, stack.rows, real, nullptr, stack.rows,
                    real, nullptr, real, &bytes.on_card, &bytes.on_host, last...);
  };
  in_session(card, [&](const Session& session) {
    return count > 1 ? ask(solver().measure_eigh_batch, session, count) : ask(solver().measure_eigh, session);
  });
  return bytes;
}

/// By the polar decomposition, on a copy of `a` in front of the workspace. To a matrix that is near singular it adds a
/// thousand roundings, and then this gives false, as it does if the iteration fails.
bool try_polar_svd(const Session& session, const Stack& stack, const Workspaces& bytes, void* const* memory) {
  char* const copy = static_cast<char*>(memory[6]);
  check(driver().copy(copy, memory[0], stack.matrix_bytes(), session.stream), "copy");
  std::vector<std::byte> on_host(bytes.on_host);
  const Real real = real_of(stack);
  double perturbation = 0;
  check_status(solver().polar_svd(session.handle, session.options, Job::Vectors, /*is_reduced=*/1, stack.rows,
                                  stack.columns, real, copy, stack.rows, real, memory[1], real, memory[2], stack.rows,
                                  real, memory[3], stack.columns, real, copy + aligned(stack.matrix_bytes()),
                                  bytes.on_card, on_host.data(), on_host.size(), memory[4], &perturbation));
  int status = 0;
  check(driver().copy(&status, memory[4], sizeof status, session.stream), "copy");
  check(driver().wait_for_stream(session.stream), "finish its work");
  return status == 0 && perturbation == 0;
}

}  // namespace

std::optional<std::string> cusolver_problem(const CardFacts& card) {
  constexpr int kFirstVersionForCurrentCards = 12000;
  if (!solver().library) return solver().library.problem();
  int version = 0;
  check_status(solver().get_version(&version));
  if (card.architecture < kOldestCurrentArchitecture && version >= kFirstVersionForCurrentCards)
    return "is that of CUDA 13, which has dropped this card";
  return std::nullopt;
}

StackRoutine single_lu(Card& card, const Stack& stack) {
  const int n = stack.rows;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_lu[stack.dtype](session.handle, n, n, nullptr, n, found);
  });
  const auto call = [=](const Session& session, int, void* const* memory) {
    return solver().lu[stack.dtype](session.handle, n, n, memory[0], n, memory[3], memory[1], memory[2]);
  };
  return routine_of(card, {.workspace_bytes = size * size_of(stack.dtype)}, call);
}

StackRoutine single_cholesky(Card& card, const Stack& stack) {
  const int n = stack.rows;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_cholesky[stack.dtype](session.handle, Half::Lower, n, nullptr, n, found);
  });
  const auto call = [=](const Session& session, int, void* const* memory) {
    return solver().cholesky[stack.dtype](session.handle, Half::Lower, n, memory[0], n, memory[2], size, memory[1]);
  };
  return routine_of(card, {.workspace_bytes = size * size_of(stack.dtype)}, call);
}

StackRoutine batched_cholesky(Card& card, const Stack& stack) {
  const int n = stack.rows;
  const auto call = [=](const Session& session, int count, void* const* memory) {
    return solver().cholesky_batch[stack.dtype](session.handle, Half::Lower, n, memory[0], n, memory[1], count);
  };
  return routine_of(card, {.most_matrices = stack.batch(), .tables = 1}, call);
}

StackRoutine single_qr(Card& card, const Stack& stack) {
  const int m = stack.rows, n = stack.columns;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_qr[stack.dtype](session.handle, m, n, nullptr, m, found);
  });
  const auto call = [=](const Session& session, int, void* const* memory) {
    return solver().qr[stack.dtype](session.handle, m, n, memory[0], m, memory[1], memory[3], size, memory[2]);
  };
  return routine_of(card, {.workspace_bytes = size * size_of(stack.dtype)}, call);
}

StackRoutine single_q(Card& card, const Stack& stack) {
  const int m = stack.rows, n = stack.columns;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_q[stack.dtype](session.handle, m, n, n, nullptr, m, nullptr, found);
  });
  const auto call = [=](const Session& session, int, void* const* memory) {
    return solver().q[stack.dtype](session.handle, m, n, n, memory[0], m, memory[1], memory[3], size, memory[2]);
  };
  return routine_of(card, {.workspace_bytes = size * size_of(stack.dtype)}, call);
}

StackRoutine jacobi_eigh(Card& card, const Stack& stack) {
  const int n = stack.rows;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_jacobi_eigh[stack.dtype](session.handle, job_for(stack), Half::Lower, n, nullptr, n,
                                                     nullptr, found, session.eigh_options, stack.batch());
  });
  const auto call = [=](const Session& session, int count, void* const* memory) {
    return solver().jacobi_eigh[stack.dtype](session.handle, job_for(stack), Half::Lower, n, memory[0], n, memory[1],
                                             memory[3], size, memory[2], session.eigh_options, count);
  };
  return routine_of(card, {.most_matrices = stack.batch(), .workspace_bytes = size * size_of(stack.dtype)}, call);
}

StackRoutine divided_eigh(Card& card, const Stack& stack) {
  const size_t fitting = kMostEighWorkspaceBytes / (measure_divided_eigh(card, stack, 1).on_card + 1);
  const int most = solver().recent ? static_cast<int>(std::clamp<size_t>(fitting, 1, stack.batch())) : 1;
  const Workspaces bytes = measure_divided_eigh(card, stack, most);
  const auto call = [=](const Session& session, int count, void* const* memory) {
    std::vector<std::byte> on_host(bytes.on_host);
    const auto run = [&](auto function, auto... last) {
      const Real real = real_of(stack);
      return function(session.handle, session.options, job_for(stack), Half::Lower, stack.rows, real, memory[0],
                      stack.rows, real, memory[1], real, memory[3], bytes.on_card, on_host.data(), on_host.size(),
                      memory[2], last...);
    };
    return most > 1 ? run(solver().eigh_batch, count) : run(solver().eigh);
  };
  return routine_of(card, {.most_matrices = most, .workspace_bytes = bytes.on_card}, call);
}

StackRoutine jacobi_svd(Card& card, const Stack& stack) {
  const int n = stack.rows;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_jacobi_svd[stack.dtype](session.handle, job_for(stack), n, n, nullptr, n, nullptr, nullptr,
                                                    n, nullptr, n, found, session.svd_options, stack.batch());
  });
  const auto call = [=](const Session& session, int count, void* const* memory) {
    return solver().jacobi_svd[stack.dtype](session.handle, job_for(stack), n, n, memory[0], n, memory[1], memory[2], n,
                                            memory[3], n, memory[6], size, memory[4], session.svd_options, count);
  };
  return routine_of(card, {.most_matrices = stack.batch(), .workspace_bytes = size * size_of(stack.dtype)}, call);
}

/// The polar decomposition goes first, since it is up to 5 times as fast as the QR iteration. That is quicker only for
/// the values of a small matrix.
StackRoutine single_svd(Card& card, const Stack& stack) {
  const bool tries_polar = stack.wants_vectors || stack.columns > 256;
  const int m = stack.rows, n = stack.columns;
  const int size = measure(card, [&](const Session& session, int* found) {
    return solver().measure_svd[stack.dtype](session.handle, m, n, found);
  });
  Workspaces polar;
  in_session(card, [&](const Session& session) {
    const Real real = real_of(stack);
    return solver().measure_polar_svd(session.handle, session.options, Job::Vectors, /*is_reduced=*/1, m, n, real,
                                      nullptr, m, real, nullptr, real, nullptr, m, real, nullptr, n, real,
                                      &polar.on_card, &polar.on_host);
  });
  const auto call = [=](const Session& session, int, void* const* memory) {
    if (tries_polar && try_polar_svd(session, stack, polar, memory)) return 0;
    check(driver().fill(memory[5], 1, sizeof(int32_t), session.stream), "fill memory");
    const signed char job = stack.wants_vectors ? 'S' : 'N';  // reduced, or none
    return solver().svd[stack.dtype](session.handle, job, job, m, n, memory[0], m, memory[1], memory[2], m, memory[3],
                                     n, memory[6], size, nullptr, memory[4]);
  };
  const size_t polar_bytes = tries_polar ? aligned(stack.matrix_bytes()) + polar.on_card : 0;
  return routine_of(card, {.workspace_bytes = std::max(size * size_of(stack.dtype), polar_bytes)}, call);
}

}  // namespace cotan::cuda
