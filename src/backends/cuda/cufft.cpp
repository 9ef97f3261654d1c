// Binds cuFFT. A plan takes its stream and its workspace at each call, so steps and programs can share it.
#include "backends/cuda/cufft.h"

#include "ops/fourier.h"

namespace cotan::cuda {
namespace {

using Handle = int;

// clang-format off
enum class Transform : int {
  Complex = 41, FromReals = 42, ToReals = 44,
  WideComplex = 105, WideFromReals = 106, WideToReals = 108,
};
// clang-format on
enum class Direction : int { Forward = -1, Inverse = 1 };

struct Cufft {
  Library library = find_toolkit_library("libcufft");

  int (*get_version)(int*) = library["cufftGetVersion"];
  int (*create)(Handle*) = library["cufftCreate"];
  int (*destroy)(Handle) = library["cufftDestroy"];
  int (*set_allocates)(Handle, int allocates) = library["cufftSetAutoAllocation"];
  int (*plan)(Handle, int rank, int64_t* lengths, int64_t* x_layout, int64_t, int64_t, int64_t* y_layout, int64_t,
              int64_t, Transform, int64_t rows, size_t* workspace_bytes) = library["cufftMakePlanMany64"];
  int (*set_stream)(Handle, Stream) = library["cufftSetStream"];
  int (*set_workspace)(Handle, void*) = library["cufftSetWorkArea"];
  int (*run)(Handle, void* x, void* y, Direction) = library["cufftXtExec"];
};

const Cufft& cufft() {
  static const Cufft& loaded = *new Cufft;
  return loaded;
}

// Of the bins that are their own mirror images. cuFFT leaves rounding there in a result, and may read it in an operand.
constexpr std::string_view kClearImaginaryParts = R"(
KERNEL(256)(T* spectra, i64 rows, i64 length) {
  if (thread_in_grid() >= rows) return;
  T* spectrum = spectra + thread_in_grid() * (length / 2 + 1) * 2;
  spectrum[1] = 0;
  if (length % 2 == 0) spectrum[length + 1] = 0;
}
)";

void check_status(int status) {
  constexpr int kAllocationFailed = 2, kInvalidSize = 8;
  if (status == kAllocationFailed) fail(ErrorKind::OutOfMemory, "cuFFT ran out of memory");
  if (status == kInvalidSize) fail(ErrorKind::Unsupported, "cuFFT has no transform of this size");
  if (status != 0) fail(ErrorKind::Device, "cuFFT failed with status {}", status);
}

struct Problem {
  Transform transform;
  int64_t length, rows;

  auto operator<=>(const Problem&) const = default;
};

Transform transform_of(const FourierAttributes& fourier, DType dtype) {
  using enum Transform;
  const bool is_wide = dtype == DType::F64;
  if (fourier.reads_reals()) return is_wide ? WideFromReals : FromReals;
  if (fourier.gives_reals()) return is_wide ? WideToReals : ToReals;
  return is_wide ? WideComplex : Complex;
}

/// Only runs use it, and they take turns.
struct FourierPlan {
  explicit FourierPlan(const Card& card) : card(card) { check_status(cufft().create(&handle)); }
  FourierPlan(const FourierPlan&) = delete;
  FourierPlan& operator=(const FourierPlan&) = delete;
  ~FourierPlan() {
    const Card::Scope scope(card);
    // Queued runs may still read its tables. The default stream follows them, unless the driver has shut down.
    if (driver().wait_for_stream(nullptr) != Result::Success) return;
    cufft().set_stream(handle, nullptr);  // the last one may be gone
    cufft().destroy(handle);
  }

  const Card& card;
  Handle handle = 0;
  size_t workspace_bytes = 0;
};

/// A plan's tables can be as large as its signal, so it goes with the last program that has it.
class Plans {
 public:
  explicit Plans(const Card& card) : card_(card) {}

  std::shared_ptr<const FourierPlan> find(Problem problem) {
    const std::lock_guard lock(mutex_);
    if (auto shared = all_[problem].lock()) return shared;
    std::erase_if(all_, [](const auto& entry) { return entry.second.expired(); });
    const auto plan = std::make_shared<FourierPlan>(card_);
    check_status(cufft().set_allocates(plan->handle, 0));
    check_status(cufft().plan(plan->handle, 1, &problem.length, nullptr, 1, 0, nullptr, 1, 0, problem.transform,
                              problem.rows, &plan->workspace_bytes));  // null layouts are dense
    all_[problem] = plan;
    return plan;
  }

 private:
  const Card& card_;
  std::mutex mutex_;
  std::map<Problem, std::weak_ptr<const FourierPlan>> all_;
};

/// Without a card there is only something to plan with, which cannot run.
void call_cufft(Site& site, const Problem& problem, Direction direction, const Argument& x) {
  const auto plan = site.setting.card ? per_card<Plans>(*site.setting.card).find(problem) : nullptr;
  const auto run = [plan, direction](Stream stream, void* const* pointers) {
    if (!plan) fail(ErrorKind::Unsupported, "this Fourier transform was lowered without cuFFT");
    check_status(cufft().set_stream(plan->handle, stream));
    if (plan->workspace_bytes > 0) check_status(cufft().set_workspace(plan->handle, pointers[2]));
    check_status(cufft().run(plan->handle, pointers[0], pointers[1], direction));
  };
  site.call(run, {x, site.result(), site.scratch(plan ? plan->workspace_bytes : 0)});
  site.call_name += " (cuFFT)";
}

}  // namespace

std::optional<std::string> cufft_problem(const CardFacts& card) {
  constexpr int kFirstVersionForCurrentCards = 12000;
  if (!cufft().library) return cufft().library.problem();
  int version = 0;
  check_status(cufft().get_version(&version));
  if (card.architecture < kOldestCurrentArchitecture && version >= kFirstVersionForCurrentCards)
    return "is that of CUDA 13, which has dropped this card";
  return std::nullopt;
}

void lower_fourier(Site& site) {
  const auto& fourier = attributes<FourierAttributes>(site.node());
  const int64_t rows = fourier.rows(site.view(0).shape);
  const auto clear_imaginary_parts = [&](const Argument& spectra) {
    site.launch(Definitions().type("T", site.dtype(0)).before(kClearImaginaryParts), launch_for(rows),
                {spectra, rows, fourier.length});
  };
  Argument x = site.operand(0);
  if (fourier.gives_reals()) {  // which overwrites its operand
    x = site.scratch(x.bytes);
    site.copy(site.operand(0), x);
    clear_imaginary_parts(x);
  }
  call_cufft(site, {transform_of(fourier, site.dtype(0)), fourier.length, rows},
             fourier.is_inverse ? Direction::Inverse : Direction::Forward, x);
  if (fourier.reads_reals()) clear_imaginary_parts(site.result());
}

}  // namespace cotan::cuda
