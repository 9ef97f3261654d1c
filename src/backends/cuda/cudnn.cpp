// Everything in cuDNN's interface is a descriptor: made with a type, given numbered attributes, and then finalised.
#include "backends/cuda/cudnn.h"

#include <utility>

#include "backends/cuda/routines.h"
#include "ops/building.h"

namespace cotan::cuda {
namespace {

using Descriptor = CudnnGraph::Descriptor;
using Descriptors = std::vector<Descriptor>;

// clang-format off
enum class Type : int {
  Pointwise = 0, Convolution = 1, Engine = 2, EngineConfig = 3, Heuristics = 4, Plan = 5, ConvForwardOp = 10,
  ConvWeightOp = 11, ConvInputOp = 12, PointwiseOp = 13, Graph = 15, Pointers = 16, Tensor = 17, Matmul = 18,
  MatmulOp = 19, Reduction = 21, ReductionOp = 22, ReshapeOp = 31,
};
enum class Holds : int {
  Handle = 0, DataType = 1, Bool = 2, Int64 = 3, Float = 4, Double = 5, Pointer = 6, ConvMode = 7, HeuristicMode = 8,
  NanMode = 10, NumericalNote = 11, PointwiseMode = 14, Descriptor = 15, ReductionMode = 18, BehaviorNote = 19,
};
enum Attribute : int {
  kPointwiseMode = 0, kPointwiseType = 1, kPointwiseNan = 2, kPointwiseAxis = 9,
  kConvType = 100, kConvMode, kConvDilation, kConvStride, kConvAfter, kConvBefore, kConvRank,
  kHeuristicsMode = 200, kHeuristicsGraph, kHeuristicsResults,
  kConfigEngine = 300,
  kPlanHandle = 400, kPlanConfig, kPlanWorkspace,
  kConvForwardAlpha = 700, kConvInputAlpha = 706, kConvWeightAlpha = 712,  // then beta, the window, w, x and y
  kPointwiseOp = 750, kPointwiseFirst, kPointwiseSecond, kPointwiseResult, kPointwiseThird = 758,
  kGraphHandle = 800, kGraphOperations,
  kTensorAlignment = 900, kTensorType, kTensorSizes, kTensorStrides,
  kTensorId = 906, kTensorIsVirtual, kTensorIsByValue,
  kPointersIds = 1000, kPointersAddresses, kPointersWorkspace = 1003,
  kEngineNumericalNotes = 1303, kEngineBehaviorNotes = 1305,
  kMatmulType = 1500, kMatmulLeft = 1520, kMatmulRight, kMatmulResult, kMatmulOp,
  kReductionMode = 1600, kReductionType, kReductionOperand = 1610, kReductionResult, kReductionOp,
  kReshapeOperand = 2200, kReshapeResult,
};
enum NumericalNote : int { kTensorCores = 0, kNarrowsInputs = 1, kNarrowsSums = 2, kFft = 3, kWinograd = 5 };
// clang-format on

constexpr int kCompilesNote = 0, kCrossCorrelation = 1, kPassNan = 1, kQuickHeuristics = 3, kFallbackHeuristics = 2;
// Attention has the form that cudnn_attention.cpp gives it from 9.10 on, whose first two releases have faults in it.
constexpr size_t kOldestVersion = 91002;
constexpr size_t kFirstVersionForCurrentCards = 91100;
constexpr size_t kSmallWorkspaceBytes = 64 << 20;  // a larger one must not outweigh the tensors themselves

struct Cudnn {
  Library library = find_nvidia_library({"libcudnn.so.9"});

  size_t (*get_version)() = library["cudnnGetVersion"];
  size_t (*get_toolkit_version)() = library["cudnnGetCudartVersion"];
  void (*get_last_error)(char*, size_t) = library["cudnnGetLastErrorString"];
  int (*create_handle)(void**) = library["cudnnCreate"];
  int (*set_stream)(void* handle, Stream) = library["cudnnSetStream"];
  int (*create)(Type, Descriptor*) = library["cudnnBackendCreateDescriptor"];
  int (*destroy)(Descriptor) = library["cudnnBackendDestroyDescriptor"];
  int (*set)(Descriptor, int attribute, Holds, int64_t count, const void*) = library["cudnnBackendSetAttribute"];
  int (*get)(Descriptor, int attribute, Holds, int64_t room, int64_t* count,
             void*) = library["cudnnBackendGetAttribute"];
  int (*finalize)(Descriptor) = library["cudnnBackendFinalize"];
  int (*execute)(void* handle, Descriptor plan, Descriptor pointers) = library["cudnnBackendExecute"];
};

const Cudnn& cudnn() {
  static const Cudnn& loaded = *new Cudnn;
  return loaded;
}

void check_status(int status) {
  if (status == 0) return;
  char text[512] = {};
  cudnn().get_last_error(text, sizeof text - 1);
  fail(ErrorKind::Device, "cuDNN failed with status {}: {}", status, static_cast<const char*>(text));
}

/// One thread at a time may use the handle.
struct Session {
  explicit Session(const Card& /*card*/) { check_status(cudnn().create_handle(&handle)); }
  void* handle = nullptr;
  std::mutex mutex;
};

struct Field {
  template <class T>
  Field(int attribute, Holds holds, const std::vector<T>& values)
      : attribute(attribute),
        holds(holds),
        count(std::ssize(values)),
        bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)) {}
  template <class T>
  Field(int attribute, Holds holds, T value)
      : attribute(attribute), holds(holds), count(1), bytes(reinterpret_cast<const char*>(&value), sizeof value) {}

  int attribute;
  Holds holds;
  int64_t count;
  std::string bytes;
};

Field link(int attribute, Descriptor other) { return {attribute, Holds::Descriptor, other}; }

Field data_type(int attribute, DType dtype) {
  constexpr int kCodes[] = {0, 2, 9, 1, 11, -1, -1, 4};  // by `DType`
  return {attribute, Holds::DataType, kCodes[static_cast<int>(dtype)]};
}

}  // namespace

/// Owns descriptors, which refer to each other.
class CudnnGraph::Parts {
 public:
  Parts() = default;
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts() { std::for_each(all_.rbegin(), all_.rend(), cudnn().destroy); }

  Descriptor blank(Type type) {
    Descriptor descriptor = nullptr;
    check_status(cudnn().create(type, &descriptor));
    return all_.emplace_back(descriptor);
  }

  Descriptor make(Type type, const std::vector<Field>& fields) {
    Descriptor descriptor = blank(type);
    for (const auto& [attribute, holds, count, bytes] : fields) {
      is_refused = is_refused || cudnn().set(descriptor, attribute, holds, count, bytes.data()) != 0;
      if (holds != Holds::Descriptor) key += fmt::format(" {}:{}", attribute, bytes);
    }
    is_refused = is_refused || cudnn().finalize(descriptor) != 0;
    return descriptor;
  }

  bool is_refused = false;
  std::string key;  ///< All that was set, but for the links, which follow from it in the graphs that are built here.

 private:
  Descriptors all_;
};

namespace {

using Parts = CudnnGraph::Parts;

/// Finds the ways of running a graph.
struct Planner {
  Session& session;
  std::shared_ptr<Parts> parts;
  std::vector<int64_t> ids;  // of the tensors in memory, and then of the scalars
  std::vector<float> scalars;
  std::vector<int> banned_notes;
  bool may_compile;
  size_t most_workspace_bytes;

  /// Best first, and all of them: in f32, dozens that would use tf32 come before the first that does not.
  Descriptors configs(Descriptor graph, int mode) const {
    Descriptor heuristics =
        parts->make(Type::Heuristics, {link(kHeuristicsGraph, graph), {kHeuristicsMode, Holds::HeuristicMode, mode}});
    int64_t count = 0;
    if (std::exchange(parts->is_refused, false) ||
        cudnn().get(heuristics, kHeuristicsResults, Holds::Descriptor, 0, &count, nullptr) != 0)
      return {};
    Descriptors found(count);
    for (Descriptor& config : found) config = parts->blank(Type::EngineConfig);
    if (found.empty() || cudnn().get(heuristics, kHeuristicsResults, Holds::Descriptor, std::ssize(found), &count,
                                     static_cast<void*>(found.data())) != 0)
      return {};
    found.resize(std::min<size_t>(count, found.size()));
    return found;
  }

  bool is_allowed(Descriptor config) const {
    Descriptor engine = parts->blank(Type::Engine);
    int64_t count = 0;
    if (cudnn().get(config, kConfigEngine, Holds::Descriptor, 1, &count, static_cast<void*>(&engine)) != 0)
      return false;
    const auto has_any = [&](int attribute, Holds holds, const std::vector<int>& wanted) {
      int notes[32] = {};
      if (cudnn().get(engine, attribute, holds, std::ssize(notes), &count, notes) != 0) return true;
      return std::ranges::find_first_of(notes, notes + count, wanted.begin(), wanted.end()) != notes + count;
    };
    return !has_any(kEngineNumericalNotes, Holds::NumericalNote, banned_notes) &&
           (may_compile || !has_any(kEngineBehaviorNotes, Holds::BehaviorNote, {kCompilesNote}));
  }

  void run(Descriptor plan, Stream stream, void* const* pointers) const {
    const size_t in_memory = ids.size() - scalars.size();
    std::vector<const void*> addresses(pointers, pointers + in_memory);
    for (const float& scalar : scalars) addresses.push_back(&scalar);
    Parts own;
    Descriptor pack = own.make(Type::Pointers, {{kPointersIds, Holds::Int64, ids},
                                                {kPointersAddresses, Holds::Pointer, addresses},
                                                {kPointersWorkspace, Holds::Pointer, pointers[in_memory]}});
    const std::lock_guard lock(session.mutex);
    check_status(cudnn().set_stream(session.handle, stream));
    const int status = cudnn().execute(session.handle, plan, pack);
    cudnn().set_stream(session.handle, nullptr);  // the stream may be gone by the handle's next use
    check_status(status);
  }

  std::optional<Routine> build(Descriptor config) const {
    const std::lock_guard lock(session.mutex);
    const auto own = std::make_shared<Parts>();
    Descriptor plan = own->make(Type::Plan, {{kPlanHandle, Holds::Handle, session.handle}, link(kPlanConfig, config)});
    int64_t bytes = 0, count = 0;
    if (own->is_refused || cudnn().get(plan, kPlanWorkspace, Holds::Int64, 1, &count, &bytes) != 0 ||
        bytes > most_workspace_bytes)
      return std::nullopt;
    return Routine{static_cast<size_t>(bytes), [planner = *this, own, plan](Stream stream, void* const* pointers) {
                     planner.run(plan, stream, pointers);
                   }};
  }

  Candidates candidates(const Descriptors& operations) const {
    const std::lock_guard lock(session.mutex);
    Descriptor graph = parts->make(Type::Graph, {{kGraphOperations, Holds::Descriptor, operations},
                                                 {kGraphHandle, Holds::Handle, session.handle}});
    if (parts->is_refused) return {};
    Candidates all;
    for (const int mode : {kQuickHeuristics, kFallbackHeuristics}) {
      for (Descriptor config : configs(graph, mode))
        if (is_allowed(config)) all.emplace_back([planner = *this, config] { return planner.build(config); });
      if (!all.empty()) break;
    }
    return all;
  }
};

}  // namespace

std::optional<std::string> cudnn_problem(const CardFacts& card) {
  if (!cudnn().library) return cudnn().library.problem();
  if (cudnn().get_version() < kOldestVersion)
    return fmt::format("is {}, and 9.10.2 or later is needed", cudnn_version());
  if (card.architecture < kOldestCurrentArchitecture && cudnn().get_version() >= kFirstVersionForCurrentCards)
    return fmt::format("is {}, and only 9.10.2 has this card", cudnn_version());
  static const int newest_toolkit = std::ranges::max(toolkits_here());
  if (const size_t toolkit = cudnn().get_toolkit_version() / 1000; toolkit > newest_toolkit)
    return fmt::format("is for CUDA {}, which this driver cannot run", toolkit);
  return std::nullopt;
}

std::string cudnn_version() {
  return fmt::format("{}.{}", cudnn().get_version() / 10000, cudnn().get_version() / 100 % 100);
}

View packed_view(const Shape& shape) {
  View view{shape};
  for (int64_t axis = shape.rank() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) view.strides[axis] = stride;
  return view;
}

bool CudnnGraph::is_usable(const Site& site) { return site.setting.card && !cudnn_problem(site.setting.facts); }

CudnnGraph::CudnnGraph(Site& site) : site_(site), parts_(std::make_shared<Parts>()) {}

CudnnGraph::Tensor CudnnGraph::add_tensor(int64_t id, DType dtype, const View& view, int64_t alignment,
                                          bool is_temporary, bool is_scalar) {
  const Ints strides(view.strides.begin(), view.strides.begin() + view.shape.rank());
  return {parts_->make(Type::Tensor, {data_type(kTensorType, dtype),
                                      {kTensorSizes, Holds::Int64, view.shape.to_vector()},
                                      {kTensorStrides, Holds::Int64, strides},
                                      {kTensorId, Holds::Int64, id},
                                      {kTensorAlignment, Holds::Int64, alignment},
                                      {kTensorIsVirtual, Holds::Bool, is_temporary},
                                      {kTensorIsByValue, Holds::Bool, is_scalar}}),
          view};
}

CudnnGraph::Tensor CudnnGraph::in_memory(const Argument& memory, DType dtype, const View& view) {
  if (arguments_.empty()) stored_type_ = dtype;
  arguments_.push_back(memory);
  return add_tensor(memory_ids_.emplace_back(++tensor_count_), dtype, view,
                    std::min(alignment_of(memory), kVectorBytes), false, false);
}

CudnnGraph::Tensor CudnnGraph::temporary(const View& view, DType dtype) {
  return add_tensor(++tensor_count_, dtype, view, kVectorBytes, true, false);
}

CudnnGraph::Tensor CudnnGraph::scalar(float value) {
  scalars_.push_back(value);
  parts_->key += fmt::format(" {}", value);
  return add_tensor(scalar_ids_.emplace_back(++tensor_count_), DType::F32, packed_view({1, 1, 1, 1}), kVectorBytes,
                    false, true);
}

CudnnGraph::Tensor CudnnGraph::pointwise(Pointwise op, const std::vector<Tensor>& operands,
                                         const std::optional<Tensor>& result, int64_t axis) {
  const DType computed = op == Pointwise::AtLeast ? DType::Bool : DType::F32;
  const Tensor y = result ? *result : temporary(operands[0].view, op == Pointwise::Index ? DType::I32 : computed);
  std::vector<Field> settings{{kPointwiseMode, Holds::PointwiseMode, op}, data_type(kPointwiseType, computed)};
  if (op == Pointwise::Relu) {
    settings.emplace_back(kPointwiseNan, Holds::NanMode, kPassNan);
    relu_result_ = std::ranges::find(arguments_, Argument::Kind::Write, &Argument::kind) - arguments_.begin();
  }
  if (op == Pointwise::Index) settings.emplace_back(kPointwiseAxis, Holds::Int64, axis);
  std::vector<Field> links{link(kPointwiseOp, parts_->make(Type::Pointwise, settings)),
                           link(kPointwiseResult, y.descriptor)};
  constexpr int kOperands[] = {kPointwiseFirst, kPointwiseSecond, kPointwiseThird};
  for (size_t index = 0; index < operands.size(); ++index)
    links.push_back(link(kOperands[index], operands[index].descriptor));
  operations_.push_back(parts_->make(Type::PointwiseOp, links));
  return y;
}

CudnnGraph::Tensor CudnnGraph::reduce(Reduction op, const Tensor& x, const Tensor& result) {
  Descriptor settings = parts_->make(
      Type::Reduction, {data_type(kReductionType, DType::F32), {kReductionMode, Holds::ReductionMode, op}});
  operations_.push_back(
      parts_->make(Type::ReductionOp, {link(kReductionOp, settings), link(kReductionOperand, x.descriptor),
                                       link(kReductionResult, result.descriptor)}));
  return result;
}

CudnnGraph::Tensor CudnnGraph::multiply(const Tensor& a, const Tensor& b, const Tensor& result) {
  Descriptor settings = parts_->make(Type::Matmul, {data_type(kMatmulType, DType::F32)});
  operations_.push_back(
      parts_->make(Type::MatmulOp, {link(kMatmulLeft, a.descriptor), link(kMatmulRight, b.descriptor),
                                    link(kMatmulResult, result.descriptor), link(kMatmulOp, settings)}));
  return result;
}

CudnnGraph::Tensor CudnnGraph::reshape(const Tensor& x, const Tensor& result) {
  operations_.push_back(
      parts_->make(Type::ReshapeOp, {link(kReshapeOperand, x.descriptor), link(kReshapeResult, result.descriptor)}));
  return result;
}

void CudnnGraph::convolve(OpKind kind, const WindowAttributes& window, const Tensor& x, const Tensor& w,
                          const Tensor& y) {
  Descriptor settings = parts_->make(Type::Convolution, {data_type(kConvType, accumulator_type(stored_type_)),
                                                         {kConvMode, Holds::ConvMode, kCrossCorrelation},
                                                         {kConvRank, Holds::Int64, int64_t{window.spatial_rank()}},
                                                         {kConvBefore, Holds::Int64, window.before},
                                                         {kConvAfter, Holds::Int64, window.after},
                                                         {kConvDilation, Holds::Int64, window.dilation},
                                                         {kConvStride, Holds::Int64, window.stride}});
  auto [type, first] = std::pair{Type::ConvForwardOp, kConvForwardAlpha};
  if (kind == OpKind::ConvBackwardInput) type = Type::ConvInputOp, first = kConvInputAlpha;
  if (kind == OpKind::ConvBackwardWeight) type = Type::ConvWeightOp, first = kConvWeightAlpha;
  const auto factor = [&](int attribute, double value) {
    return stored_type_ == DType::F64 ? Field(attribute, Holds::Double, value)
                                      : Field(attribute, Holds::Float, static_cast<float>(value));
  };
  operations_.push_back(
      parts_->make(type, {link(first + 2, settings), link(first + 3, w.descriptor), link(first + 4, x.descriptor),
                          link(first + 5, y.descriptor), factor(first, 1), factor(first + 1, 0)}));
}

bool CudnnGraph::lower(double flops, bool may_compile) {
  if (parts_->is_refused) return false;
  Planner planner{per_card<Session>(*site_.setting.card),          parts_,      memory_ids_,         scalars_,
                  {kNarrowsInputs, kNarrowsSums, kFft, kWinograd}, may_compile, kSmallWorkspaceBytes};
  planner.ids.insert(planner.ids.end(), scalar_ids_.begin(), scalar_ids_.end());
  if (stored_type_ == DType::F32 && !site_.setting.allows_tf32) planner.banned_notes.push_back(kTensorCores);
  for (const Argument& argument : arguments_) planner.most_workspace_bytes += 2 * argument.bytes;
  const std::string key =
      fmt::format("cudnn {} {} {}{}", cudnn().get_version(), site_.setting.allows_tf32, may_compile, parts_->key);
  if (!call_fastest(site_, {key, arguments_, may_compile ? 0 : flops, [&] { return planner.candidates(operations_); },
                            relu_result_}))
    return false;
  site_.call_name += " (cuDNN)";
  return true;
}

}  // namespace cotan::cuda
