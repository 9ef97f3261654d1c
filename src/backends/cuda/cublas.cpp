// cuBLASLt counts in columns, so it is asked for the transposed product, with the operands swapped.
#include "backends/cuda/cublas.h"

#include "backends/cuda/routines.h"

namespace cotan::cuda {
namespace {

using Handle = void*;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  int reserved[5];
};

// clang-format off
enum class Attribute : int {
  TransposesA = 3, TransposesB = 4, Epilogue = 7, Bias = 8,  // of a product
  BatchCount = 5, BatchStride = 6,                           // of a layout
  WorkspaceBytes = 1, Reductions = 3, FirstAlignment = 5,    // of a preference
};
// clang-format on

struct Cublas {
  using Setter = int (*)(Handle, Attribute, const void*, size_t);
  Library library = find_toolkit_library("libcublasLt");

  size_t (*get_version)() = library["cublasLtGetVersion"];
  const char* (*explain)(int status) = library["cublasLtGetStatusString"];
  int (*create)(Handle*) = library["cublasLtCreate"];
  int (*create_product)(Handle*, int compute_type, int scale_type) = library["cublasLtMatmulDescCreate"];
  int (*destroy_product)(Handle) = library["cublasLtMatmulDescDestroy"];
  Setter set_product = library["cublasLtMatmulDescSetAttribute"];
  int (*create_layout)(Handle*, int type, uint64_t rows, uint64_t columns,
                       int64_t stride) = library["cublasLtMatrixLayoutCreate"];
  int (*destroy_layout)(Handle) = library["cublasLtMatrixLayoutDestroy"];
  Setter set_layout = library["cublasLtMatrixLayoutSetAttribute"];
  int (*create_preference)(Handle*) = library["cublasLtMatmulPreferenceCreate"];
  int (*destroy_preference)(Handle) = library["cublasLtMatmulPreferenceDestroy"];
  Setter set_preference = library["cublasLtMatmulPreferenceSetAttribute"];
  int (*suggest)(Handle, Handle product, Handle a, Handle b, Handle c, Handle d, Handle preference, int wanted,
                 Heuristic*, int* found) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(Handle, Handle product, const void* alpha, const void* a, Handle, const void* b, Handle,
                  const void* beta, const void* c, Handle, void* d, Handle, const void* algorithm, void* workspace,
                  size_t workspace_bytes, Stream) = library["cublasLtMatmul"];
};

const Cublas& cublas() {
  static const Cublas& loaded = *new Cublas;
  return loaded;
}

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA advises from Hopper on
constexpr int kSuggestions = 8;
constexpr uint32_t kReduceInComputeType = 2;  // the other ways of splitting the depth round each part to 16 bits
constexpr int kComputeF32 = 68, kComputeF64 = 70, kComputeTf32 = 77;
constexpr uint32_t kNoEpilogue = 1, kReluEpilogue = 2, kBiasEpilogue = 4;

void check_status(int status) {
  constexpr int kAllocationFailed = 3;
  if (status != 0)
    fail(status == kAllocationFailed ? ErrorKind::OutOfMemory : ErrorKind::Device, "cuBLASLt failed: {}",
         cublas().explain(status));
}

template <class T>
void set(Cublas::Setter setter, const std::shared_ptr<void>& descriptor, Attribute attribute, T value) {
  check_status(setter(descriptor.get(), attribute, static_cast<const void*>(&value), sizeof value));
}

int type_code(DType dtype) {
  constexpr int kCodes[] = {0, 2, 14, 1};  // by `DType`
  return kCodes[static_cast<int>(dtype)];
}

struct Session {
  explicit Session(const Card& /*card*/) { check_status(cublas().create(&handle)); }
  Handle handle = nullptr;
};

std::shared_ptr<void> make_layout(const Matrices& matrices, DType dtype, int64_t batch) {
  const auto& [rows, columns, is_transposed, line_stride, batch_stride] = matrices;
  Handle handle = nullptr;
  check_status(cublas().create_layout(&handle, type_code(dtype), is_transposed ? rows : columns,
                                      is_transposed ? columns : rows, line_stride));
  std::shared_ptr<void> layout(handle, cublas().destroy_layout);
  set(cublas().set_layout, layout, Attribute::BatchCount, static_cast<int32_t>(batch));
  set(cublas().set_layout, layout, Attribute::BatchStride, batch_stride);
  return layout;
}

/// Its arguments are the right operand, the left one, the residual, the result and the bias.
struct Product {
  Handle session;
  DType factor_dtype, dtype;
  int compute_type;
  int64_t batch;
  Matrices left, right, result;
  bool has_residual, has_bias, has_relu;
  std::array<uint32_t, 4> alignments;

  std::string key() const {
    std::string text = fmt::format("cublas {} {} {} {} {} {} {} {}", cublas().get_version(), factor_dtype, dtype,
                                   compute_type, batch, has_residual, has_bias, has_relu);
    for (const Matrices& each : {left, right})
      text += fmt::format(" {} {} {} {} {}", each.rows, each.columns, each.is_transposed, each.line_stride,
                          each.batch_stride);
    for (const uint32_t alignment : alignments) text += fmt::format(" {}", alignment);
    return text;
  }

  std::shared_ptr<void> describe(const void* bias) const {
    Handle handle = nullptr;
    check_status(cublas().create_product(&handle, compute_type, type_code(dtype == DType::F64 ? dtype : DType::F32)));
    std::shared_ptr<void> product(handle, cublas().destroy_product);
    const uint32_t epilogue = (has_bias ? kBiasEpilogue : 0) | (has_relu ? kReluEpilogue : 0);
    set(cublas().set_product, product, Attribute::TransposesA, int32_t{right.is_transposed});
    set(cublas().set_product, product, Attribute::TransposesB, int32_t{left.is_transposed});
    set(cublas().set_product, product, Attribute::Epilogue, epilogue ? epilogue : kNoEpilogue);
    if (has_bias) set(cublas().set_product, product, Attribute::Bias, bias);
    return product;
  }

  void run(const Heuristic& way, Stream stream, void* const* pointers) const {
    const float narrow[] = {1, has_residual ? 1.F : 0.F};
    const double wide[] = {narrow[0], narrow[1]};
    const auto factor = [&](int which) -> const void* {
      if (dtype == DType::F64) return wide + which;
      return narrow + which;
    };
    const std::shared_ptr<void> output = make_layout(result, dtype, batch);
    check_status(cublas().multiply(
        session, describe(pointers[4]).get(), factor(0), pointers[0], make_layout(right, factor_dtype, batch).get(),
        pointers[1], make_layout(left, factor_dtype, batch).get(), factor(1), pointers[has_residual ? 2 : 3],
        output.get(), pointers[3], output.get(), way.algorithm, pointers[5], way.workspace_bytes, stream));
  }

  Candidates candidates() const {
    Handle handle = nullptr;
    check_status(cublas().create_preference(&handle));
    const std::shared_ptr<void> preference(handle, cublas().destroy_preference);
    set(cublas().set_preference, preference, Attribute::WorkspaceBytes, kWorkspaceBytes);
    set(cublas().set_preference, preference, Attribute::Reductions, kReduceInComputeType);
    auto attribute = static_cast<int>(Attribute::FirstAlignment);
    for (const uint32_t alignment : alignments)
      set(cublas().set_preference, preference, Attribute{attribute++}, alignment);

    Heuristic ways[kSuggestions] = {};
    int found = 0;
    const std::shared_ptr<void> output = make_layout(result, dtype, batch);
    const void* any_bias = reinterpret_cast<void*>(uintptr_t{kVectorBytes});  // only its alignment is looked at
    if (cublas().suggest(session, describe(any_bias).get(), make_layout(right, factor_dtype, batch).get(),
                         make_layout(left, factor_dtype, batch).get(), output.get(), output.get(), handle, kSuggestions,
                         ways, &found) != 0)
      return {};
    Candidates all;
    for (const Heuristic& way : std::span(ways, found)) {
      all.emplace_back([product = *this, way] {
        return Routine{way.workspace_bytes,
                       [=](Stream stream, void* const* pointers) { product.run(way, stream, pointers); }};
      });
    }
    return all;
  }
};

}  // namespace

std::optional<std::string> cublas_problem(const CardFacts& card) {
  constexpr size_t kFirstVersionForCurrentCards = 130000;
  if (!cublas().library) return cublas().library.problem();
  if (card.architecture < kOldestCurrentArchitecture && cublas().get_version() >= kFirstVersionForCurrentCards)
    return fmt::format("is {}, which has dropped this card", cublas_version());
  return std::nullopt;
}

std::string cublas_version() {
  return fmt::format("{}.{}", cublas().get_version() / 10000, cublas().get_version() / 100 % 100);
}

std::optional<Matrices> as_matrices(const View& view) {
  const int rank = view.shape.rank();
  const int64_t rows = view.shape[-2], columns = view.shape[-1];
  const int64_t row_stride = view.strides[rank - 2], column_stride = view.strides[rank - 1];
  const View stack = coalesced({Shape(std::span(view.shape.begin(), rank - 2)), view.strides});
  if (stack.shape.rank() > 1 || stack.strides[0] < 0) return std::nullopt;
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns))
    return Matrices{rows, columns, false, std::max(row_stride, columns), stack.strides[0]};
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows))
    return Matrices{rows, columns, true, std::max(column_stride, rows), stack.strides[0]};
  return std::nullopt;
}

bool multiply_by_cublas(Site& site, const StackProduct& stacks, const Epilogue& epilogue) {
  const auto& [left_memory, right_memory, left, right, batch, factor_dtype, dtype] = stacks;
  const Shape shape{batch, left.rows, right.columns};
  if (!site.setting.card || !is_float(dtype) || batch > INT32_MAX || cublas_problem(site.setting.facts)) return false;
  const Arguments arguments{right_memory, left_memory, epilogue.residual.value_or(0), epilogue.result,
                            epilogue.bias.value_or(0)};
  Product product{.session = per_card<Session>(*site.setting.card).handle,
                  .factor_dtype = factor_dtype,
                  .dtype = dtype,
                  .compute_type = dtype == DType::F64 ? kComputeF64 : kComputeF32,
                  .batch = batch,
                  .left = left,
                  .right = right,
                  .result = *as_matrices(dense_view(shape)),
                  .has_residual = epilogue.residual.has_value(),
                  .has_bias = epilogue.bias.has_value(),
                  .has_relu = epilogue.has_relu};
  if (product.factor_dtype == DType::F32 && site.setting.allows_tf32) product.compute_type = kComputeTf32;
  // Every line of every matrix must have the alignment that the library is told of.
  const Matrices* const layouts[] = {&product.right, &product.left, &product.result, &product.result};
  for (size_t index = 0; index < product.alignments.size(); ++index) {
    const int64_t steps = (layouts[index]->line_stride | layouts[index]->batch_stride) *
                          static_cast<int64_t>(size_of(index < 2 ? product.factor_dtype : dtype));
    product.alignments[index] = alignment_of(arguments[index].value | steps);
  }
  const double flops = 2.0 * shape.element_count() * product.left.columns;
  LibraryCall call{product.key(), arguments, flops, [&] { return product.candidates(); }};
  if (epilogue.has_relu) call.relu_result = 3;
  if (!call_fastest(site, call)) return false;
  site.call_name += " (cuBLASLt)";
  return true;
}

}  // namespace cotan::cuda
