#include "runtime/mpi.h"

#include <unistd.h>

#include <charconv>
#include <chrono>
#include <climits>
#include <cstdio>
#include <thread>

#include "cotan/parallel.h"
#include "ir/fail.h"
#include "platform/library.h"

namespace cotan {
namespace {

using namespace std::chrono_literals;

/// As their version texts name them. Cray's and ParaStation's say MPICH.
constexpr const char* kMpichFamily[] = {"MPICH", "MVAPICH", "Intel(R) MPI"};
constexpr int kThreadSerialized = 2;
constexpr size_t kMostCallBytes = size_t{1} << 30;  // counts are ints
// A call polls without a pause for about as long as a short message takes, and then between naps, which grow.
constexpr auto kEagerTime = 100us, kShortestNap = 20us, kLongestNap = 1000us;
constexpr int kWaitPerNap = 16;

/// What the launcher says of this process.
struct Launch {
  int rank = 0, count = 1;
  bool is_mpich = false;  ///< Or of its family, by the look of it.
};

std::optional<int> number_in(const char* variable) {
  const std::string text = environment_variable(variable);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && number >= 0 ? std::optional(number) : std::nullopt;
}

Launch read_launch() {
  struct Variables {
    const char *rank, *count;
    bool is_mpich;
  };
  // An `mpirun` inside a Slurm step comes first. A batch script has SLURM_NTASKS too, but is only one process.
  for (const Variables& names : {Variables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", false},
                                 {"PMI_RANK", "PMI_SIZE", true},
                                 {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", true},
                                 {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false}}) {
    const std::optional<int> rank = number_in(names.rank), count = number_in(names.count);
    if (rank && count && *rank < *count) return {*rank, *count, names.is_mpich};
  }
  return {};
}

const Launch& launch() {
  static const Launch found = read_launch();
  return found;
}

Library find_mpi() {
  const std::vector<std::string> open_mpi{library_file("mpi", "40")};
  const std::vector<std::string> mpich{library_file("mpich", "12"), library_file("mpi", "12")};
  Library::Search search{.files = launch().is_mpich ? mpich : open_mpi, .global = true};
  for (const std::string& file : launch().is_mpich ? open_mpi : mpich) search.files.push_back(file);
  search.files.push_back(library_file("mpi"));
  for (const std::string& programs : paths_in_variable("PATH")) search.other_folders.push_back(programs + "/../lib*");
  return Library::find(search);
}

}  // namespace

int this_rank() { return launch().rank; }
int rank_count() { return launch().count; }

/// Declared here, so that building needs no MPI. Its functions give 0 for success.
struct Mpi::Interface {
  Library library = find_mpi();

  int (*get_version)(char* text, int* length) = library["MPI_Get_library_version"];
  int (*has_started)(int*) = library["MPI_Initialized"];
  int (*has_ended)(int*) = library["MPI_Finalized"];
  int (*start)(int*, char***, int wanted_threading, int* threading) = library["MPI_Init_thread"];
  int (*get_threading)(int*) = library["MPI_Query_thread"];
  int (*end)() = library["MPI_Finalize"];
  int (*abort)(Handle ranks, int status) = library["MPI_Abort"];
  int (*explain)(int result, char* text, int* length) = library["MPI_Error_string"];
  int (*count)(Handle ranks, int*) = library["MPI_Comm_size"];
  int (*duplicate)(Handle ranks, Handle*) = library["MPI_Comm_dup"];
  int (*set_error_handler)(Handle ranks, Handle) = library["MPI_Comm_set_errhandler"];
  int (*test)(Handle* request, int* is_done, void* status) = library["MPI_Test"];
  int (*gather)(const void*, int, Handle type, void*, int, Handle type_again, Handle ranks,
                Handle* request) = library["MPI_Iallgather"];
  int (*broadcast)(void*, int, Handle type, int root, Handle ranks, Handle* request) = library["MPI_Ibcast"];
  int (*reduce)(Handle in_place, void*, int, Handle type, Handle operation, Handle ranks,
                Handle* request) = library["MPI_Iallreduce"];

  // MPICH's constants, which Intel MPI, MVAPICH and Cray MPICH share.
  Handle world = 0x44000000, bytes = 0x4c00010d, f32 = 0x4c00040a, f64 = 0x4c00080b, sum = 0x58000003;
  Handle return_errors = 0x54000001, in_place = ~Handle{0};

  Interface() {
    if (!library) {
      fail(ErrorKind::Device,
           "this is rank {} of {}, but the MPI library {}; install Open MPI (openmpi-bin on Debian), or put the "
           "folder of its libmpi on LD_LIBRARY_PATH",
           this_rank(), rank_count(), library.problem());
    }
    std::string version(1 << 14, '\0');
    int length = 0;
    get_version(version.data(), &length);
    version.resize(version.find_first_of(std::string_view("\n\0", 2)));
    const auto address = [&](const char* name) { return reinterpret_cast<Handle>(library.variable(name)); };
    const auto is_named = [&](const char* name) { return version.find(name) != std::string::npos; };
    if (address("ompi_mpi_comm_world")) {
      world = address("ompi_mpi_comm_world");
      bytes = address("ompi_mpi_byte");
      f32 = address("ompi_mpi_float");
      f64 = address("ompi_mpi_double");
      sum = address("ompi_mpi_op_sum");
      return_errors = address("ompi_mpi_errors_return");
      in_place = 1;
    } else if (std::ranges::none_of(kMpichFamily, is_named)) {
      fail(ErrorKind::Unsupported, "{} is \"{}\", and cotan knows only Open MPI and the MPICH family", library.path(),
           version);
    }
  }
};

Mpi& Mpi::world() {
  static Mpi& instance = *new Mpi;
  return instance;
}

Mpi::Mpi() : mpi_(std::make_unique<Interface>()), process_(getpid()) {
  int was_started = 0, threading = 0, count = 0;
  mpi_->has_started(&was_started);
  check(was_started ? mpi_->get_threading(&threading) : mpi_->start(nullptr, nullptr, kThreadSerialized, &threading),
        "start");
  check(mpi_->count(mpi_->world, &count), "count the ranks");
  if (count != rank_count()) {
    fail(ErrorKind::Device,
         "{} ranks were started, but {} reaches {}; use the mpirun that came with that library, or srun with an --mpi "
         "that it was built for",
         rank_count(), mpi_->library.path(), count);
  }
  if (threading < kThreadSerialized) {
    fail(ErrorKind::Unsupported, "MPI was started for one thread, and cotan needs MPI_THREAD_SERIALIZED or more");
  }
  check(mpi_->duplicate(mpi_->world, &ranks_), "make a communicator");
  check(mpi_->set_error_handler(ranks_, mpi_->return_errors), "make a communicator");
  if (!was_started) std::atexit([] { world().leave(); });
}

void Mpi::check(int result, const char* action) {
  if (result == 0) return;
  abandon();
  char text[1024] = {};
  int length = 0;
  mpi_->explain(result, text, &length);
  fail(ErrorKind::Device, "MPI failed to {}: {}", action, text);
}

template <class Call>
void Mpi::complete(const char* action, Call call) {
  if (is_abandoned_) fail(ErrorKind::Device, "this rank has lost touch with the others; start the job again");
  Handle request = 0;
  check(call(&request), action);
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    int is_done = 0;
    int64_t status[8];
    check(mpi_->test(&request, &is_done, status), action);
    if (is_done) return;
    const auto waited = std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::steady_clock::now() - start);
    if (waited > kEagerTime) std::this_thread::sleep_for(std::clamp(waited / kWaitPerNap, kShortestNap, kLongestNap));
  }
}

void Mpi::gather_bytes(const void* own, void* all, size_t bytes_each) {
  const auto count = static_cast<int>(bytes_each);
  complete("reach the other ranks", [&](Handle* request) {
    return mpi_->gather(own, count, mpi_->bytes, all, count, mpi_->bytes, ranks_, request);
  });
}

std::vector<std::optional<std::string>> Mpi::gather(std::optional<std::string_view> text) {
  struct Header {  // which holds a short text whole, as those of every step are
    int64_t size;
    char start[40];
  } own{text ? std::ssize(*text) : -1};
  std::string padded(text.value_or(""));
  padded.copy(own.start, sizeof own.start);
  std::vector<Header> headers(rank_count());
  gather_bytes(&own, headers.data(), sizeof own);

  const int64_t longest = std::ranges::max(headers, {}, &Header::size).size;
  std::string all;
  if (longest > std::ssize(own.start)) {
    padded.resize(longest);
    all.resize(longest * headers.size());
    gather_bytes(padded.data(), all.data(), longest);
  }
  std::vector<std::optional<std::string>> texts(headers.size());
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    const auto& [size, start] = headers[rank];
    if (size >= 0) texts[rank].emplace(all.empty() ? start : &all[rank * longest], size);
  }
  return texts;
}

void Mpi::broadcast(std::span<std::byte> bytes) {
  for (size_t done = 0; done < bytes.size(); done += kMostCallBytes) {
    const auto count = static_cast<int>(std::min(kMostCallBytes, bytes.size() - done));
    complete("copy from rank 0",
             [&](Handle* request) { return mpi_->broadcast(&bytes[done], count, mpi_->bytes, 0, ranks_, request); });
  }
}

void Mpi::sum(const Tensor& tensor) {
  const Handle type = tensor.dtype() == DType::F64 ? mpi_->f64 : mpi_->f32;
  for (size_t done = 0; done < tensor.byte_count(); done += kMostCallBytes) {
    const auto count = static_cast<int>(std::min(kMostCallBytes, tensor.byte_count() - done) / size_of(tensor.dtype()));
    void* data = static_cast<char*>(tensor.mutable_raw()) + done;
    complete("sum the gradients", [&](Handle* request) {
      return mpi_->reduce(mpi_->in_place, data, count, type, mpi_->sum, ranks_, request);
    });
  }
}

/// Ending MPI waits for every rank, and those that still train would wait for this one. So it answers each of their
/// gathers with nothing, which makes them throw, until all are exiting.
void Mpi::leave() {
  int has_ended = 0;
  if (getpid() != process_ || mpi_->has_ended(&has_ended) != 0 || has_ended) return;
  std::fflush(nullptr);
  if (!turn.try_lock()) return;  // another thread is in a step, and the launcher will end the job
  try {
    while (std::ranges::any_of(gather(std::nullopt), [](const auto& text) { return text.has_value(); })) {
    }
    mpi_->end();
  } catch (const Error&) {
    mpi_->abort(ranks_, 1);
  }
}

}  // namespace cotan
