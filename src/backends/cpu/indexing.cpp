// The ops that walk along one axis and do not fuse: scatter, argmax, cumulative sum and sorting.
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/calls.h"
#include "backends/cpu/fused/blocks.h"
#include "backends/cpu/fused/fused_kernel.h"
#include "backends/cpu/thread_pool.h"
#include "ir/elements.h"
#include "ops/family.h"

namespace cotan::cpu {
namespace {

constexpr double kCyclesPerByte = 0.1, kCyclesPerScalar = 3, kCyclesPerComparison = 10;
// Shorter runs of a scatter do not repay a vector's masks.
constexpr int64_t kShortestVectorRun = 4;

/// A bool as memory has it: any byte but zero is true.
struct Truth {
  uint8_t byte;
  operator int() const { return byte != 0; }
};

/// Calls `make` with an element of the type, which is no 16-bit float.
template <class Make>
auto for_type(DType dtype, Make make) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type
  switch (dtype) {
    case DType::F64: return make(double{});
    case DType::Bool: return make(Truth{});
    case DType::I8: return make(int8_t{});
    case DType::I16: return make(int16_t{});
    case DType::I32: return make(int32_t{});
    case DType::I64: return make(int64_t{});
    case DType::U8: return make(uint8_t{});
    case DType::U16: return make(uint16_t{});
    case DType::U32: return make(uint32_t{});
    case DType::U64: return make(uint64_t{});
    default: return make(float{});
  }
  // NOLINTEND(bugprone-branch-clone)
}

/// None for the types that are narrower than their lanes.
BlockReduction find_vector_reduction(OpKind kind, DType dtype) {
  return size_of(dtype) >= 4 ? find_block_reduction(active_isa(), kind, dtype) : BlockReduction{};
}

using CombineRow = decltype(BlockReduction::columns);

template <class T, const auto& kCombine>
void combine_row(const void* row, int64_t /*rows*/, int64_t count, void* totals) {
  std::transform(static_cast<T*>(totals), static_cast<T*>(totals) + count, static_cast<const T*>(row),
                 static_cast<T*>(totals), kCombine);
}

/// What combines a run of a scatter's updates with their targets. Null if they replace them.
CombineRow find_combiner(ScatterMode mode, DType dtype, int64_t run) {
  if (mode == ScatterMode::Replace) return nullptr;
  constexpr OpKind kReductions[] = {OpKind::Fill, OpKind::ReduceSum, OpKind::ReduceProd, OpKind::ReduceMax,
                                    OpKind::ReduceMin};
  const CombineRow by_vectors = find_vector_reduction(kReductions[static_cast<int>(mode)], dtype).columns;
  if (by_vectors && run >= kShortestVectorRun) return by_vectors;
  return for_type(dtype, [&]<class T>(T) -> CombineRow {
    if constexpr (std::is_same_v<T, Truth>) {
      const bool needs_both = mode == ScatterMode::Mul || mode == ScatterMode::Min;
      return needs_both ? combine_row<uint8_t, plain::kMin> : combine_row<uint8_t, plain::kMax>;
    } else {
      if (mode == ScatterMode::Add) return combine_row<T, plain::kAdd>;
      if (mode == ScatterMode::Mul) return combine_row<T, plain::kMul>;
      return mode == ScatterMode::Max ? combine_row<T, plain::kMax> : combine_row<T, plain::kMin>;
    }
  });
}

/// Updates come in runs that share an index, as whole rows do in an embedding's gradient. Each thread owns a range of
/// the result and takes the runs that land there in their order, so the result does not depend on the threads.
class Scatter {
 public:
  explicit Scatter(const Site& site) : attributes_(attributes<IndexAttributes>(site.node)), threads_(site.threads) {
    const Shape &indices = site.operands[1].shape, &updates = site.operands[2].shape;
    const DType dtype = site.dtypes[0];
    result_ = split_at(site.operands[0].shape, attributes_.axis);
    update_length_ = updates[attributes_.axis];
    element_bytes_ = static_cast<int64_t>(size_of(dtype));
    has_long_indices_ = site.dtypes[1] == DType::I64;
    int end_axis = updates.rank();
    while (end_axis > attributes_.axis + 1 && indices[end_axis - 1] == 1) run_ *= updates[--end_axis];
    index_walk_ = AxisWalk(updates, dense_view(indices).strides, 0, end_axis);
    combine_ = find_combiner(attributes_.mode, dtype, run_);
  }

  void operator()(const Invocation& call) const {
    const int64_t rows = result_.outer * result_.length, row_bytes = result_.inner * element_bytes_;
    const double cycles = static_cast<double>(result_.outer * update_length_) *
                          (kCyclesPerByte * static_cast<double>(row_bytes) +
                           kCyclesPerScalar * static_cast<double>(result_.inner) / static_cast<double>(run_));
    const int parts = useful_threads(threads_, cycles);
    parallel_for(parts, parts, [&](int64_t part, int) {
      const int64_t begin = part_start(rows, parts, part), end = part_start(rows, parts, part + 1);
      if (call.results[0] != call.operands[0])
        std::memcpy(call.result<char>() + begin * row_bytes, call.operand<char>(0) + begin * row_bytes,
                    (end - begin) * row_bytes);
      for (int64_t outer = begin / result_.length; outer * result_.length < end; ++outer)
        update(call, outer, begin, end);
    });
  }

 private:
  /// Applies those updates of one outer position that land in the result's rows from `begin` to `end`.
  void update(const Invocation& call, int64_t outer, int64_t begin, int64_t end) const {
    int64_t position = outer * update_length_ * (result_.inner / run_);
    for (int64_t step = 0; step < update_length_; ++step) {
      for (int64_t inner = 0; inner < result_.inner; inner += run_, ++position) {
        const int64_t row = outer * result_.length + index_at(call, index_walk_.from(position).offset);
        if (row < begin || row >= end) continue;
        const char* from = call.operand<char>(2) + position * run_ * element_bytes_;
        char* to = call.result<char>() + (row * result_.inner + inner) * element_bytes_;
        if (combine_) {
          combine_(from, 1, run_, to);
        } else {
          std::memcpy(to, from, run_ * element_bytes_);
        }
      }
    }
  }

  int64_t index_at(const Invocation& call, int64_t offset) const {
    const int64_t given = has_long_indices_ ? call.operand<int64_t>(1)[offset] : call.operand<int32_t>(1)[offset];
    const int64_t index = given < 0 && attributes_.wraps ? given + result_.length : given;
    require(index >= 0 && index < result_.length, "index {} is out of range for an axis of size {}", given,
            result_.length);
    return index;
  }

  IndexAttributes attributes_;
  int threads_;
  AxisSplit result_{};
  int64_t update_length_ = 0, run_ = 1, element_bytes_ = 0;
  bool has_long_indices_ = false;
  AxisWalk index_walk_;  // over the runs
  CombineRow combine_ = nullptr;
};

/// Where one of the lines along the axis begins.
int64_t line_start(const AxisSplit& split, int64_t line) {
  return line / split.inner * split.length * split.inner + line % split.inner;
}

/// The position of the first NaN or extreme among evenly spaced values.
template <class T>
int64_t find_extreme(const T* values, int64_t count, int64_t stride, bool is_max, const BlockReduction& reduction) {
  if (stride == 1 && reduction.rows) {
    T extreme;
    reduction.rows(values, 1, count, &extreme);
    return std::find_if(values, values + count, [&](T value) { return value == extreme || plain::kIsNan(value); }) -
           values;
  }
  int64_t best = 0;
  for (int64_t index = 0; index < count; ++index) {
    const T value = values[index * stride];
    if (plain::kIsNan(value)) return index;
    if (is_max ? value > values[best * stride] : value < values[best * stride]) best = index;
  }
  return best;
}

template <class T>
void find_extremes(const Invocation& call, const AxisSplit& split, int64_t begin, int64_t end, bool is_max,
                   const BlockReduction& reduction) {
  for (int64_t line = begin; line < end; ++line)
    call.result<int64_t>()[line] =
        find_extreme(call.operand<T>(0) + line_start(split, line), split.length, split.inner, is_max, reduction);
}

Routine lower_arg_extreme(const Site& site) {
  const AxisSplit split = split_at(site.operands[0].shape, attributes<AxisAttributes>(site.node).axis);
  const bool is_max = site.node.kind == OpKind::ArgMax;
  const BlockReduction reduction =
      find_vector_reduction(is_max ? OpKind::ReduceMax : OpKind::ReduceMin, site.dtypes[0]);
  const auto find = for_type(site.dtypes[0], []<class T>(T) { return &find_extremes<T>; });
  return {to_string(site.node.kind), 0, [=, threads = site.threads](const Invocation& call) {
            parallel_ranges(threads, split.outer * split.inner, static_cast<double>(split.length),
                            [&](int64_t begin, int64_t end, int) { find(call, split, begin, end, is_max, reduction); });
          }};
}

/// Sums a few neighbouring lines at once, so that each cache line is read once.
template <class T>
void sum_lines(const Invocation& call, const AxisSplit& split, int64_t outer) {
  const T* from = call.operand<T>(0) + outer * split.length * split.inner;
  T* to = call.result<T>() + outer * split.length * split.inner;
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  constexpr int64_t kLines = 64;
  for (int64_t first = 0; first < split.inner; first += kLines) {
    Total totals[kLines] = {};
    const int64_t count = std::min(kLines, split.inner - first);
    for (int64_t offset = first; offset < split.length * split.inner; offset += split.inner)
      for (int64_t line = 0; line < count; ++line)
        to[offset + line] = static_cast<T>(totals[line] += from[offset + line]);
  }
}

Routine lower_cumulative_sum(const Site& site) {
  const AxisSplit split = split_at(site.operands[0].shape, attributes<AxisAttributes>(site.node).axis);
  const auto sum = for_type(site.dtypes[0], []<class T>(T) {
    if constexpr (std::is_floating_point_v<T>)
      return &sum_lines<T>;
    else
      return &sum_lines<std::make_unsigned_t<std::conditional_t<std::is_integral_v<T>, T, uint8_t>>>;
  });
  return {to_string(site.node.kind), 0, [=, threads = site.threads](const Invocation& call) {
            parallel_ranges(threads, split.outer, kCyclesPerScalar * static_cast<double>(split.length * split.inner),
                            [&](int64_t begin, int64_t end, int) {
                              for (int64_t outer = begin; outer < end; ++outer) sum(call, split, outer);
                            });
          }};
}

/// A key and a position. Ties go by position, which makes the order stable without the memory that `std::stable_sort`
/// would allocate.
using SortEntry = std::pair<uint64_t, int64_t>;

/// Keys are ordered as their values are, with NaN last, so that one sort serves every type.
template <class T>
uint64_t sort_key(T value) {
  constexpr uint64_t kSignBit = uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return UINT64_MAX;
    const auto size = std::bit_cast<uint64_t>(std::abs(static_cast<double>(value)));
    return value < 0 ? kSignBit - size : kSignBit + size;
  } else {
    return static_cast<uint64_t>(value) + (std::is_signed_v<T> ? kSignBit : 0);
  }
}

template <class T>
void read_entries(const Invocation& call, const AxisSplit& split, int64_t line, bool descending, SortEntry* entries) {
  const T* values = call.operand<T>(0) + line_start(split, line);
  for (int64_t index = 0; index < split.length; ++index) {
    const uint64_t key = sort_key(values[index * split.inner]);
    entries[index] = {descending ? ~key : key, index};
  }
}

Routine lower_sort(const Site& site) {
  const SortAttributes sort = attributes<SortAttributes>(site.node);
  const AxisSplit split = split_at(site.operands[0].shape, sort.axis);
  const int threads = static_cast<int>(std::min<int64_t>(site.threads, split.outer * split.inner));
  const double cycles = kCyclesPerComparison * static_cast<double>(split.length) * std::log2(split.length);
  const auto read = for_type(site.dtypes[0], []<class T>(T) { return &read_entries<T>; });
  return {to_string(site.node.kind), threads * split.length * sizeof(SortEntry), [=](const Invocation& call) {
            parallel_ranges(threads, split.outer * split.inner, cycles, [&](int64_t begin, int64_t end, int worker) {
              SortEntry* entries = static_cast<SortEntry*>(call.scratch) + worker * split.length;
              for (int64_t line = begin; line < end; ++line) {
                read(call, split, line, sort.descending, entries);
                std::sort(entries, entries + split.length);
                int64_t* order = call.result<int64_t>() + line_start(split, line);
                for (int64_t index = 0; index < split.length; ++index)
                  order[index * split.inner] = entries[index].second;
              }
            });
          }};
}

}  // namespace

std::vector<Lowering> indexing_lowerings() {
  return {
      {.kind = OpKind::Scatter,
       .lower = [](const Site& site) { return Routine{"scatter", 0, Scatter(site)}; },
       .takes_f64 = true,
       .overwritable_operands = 1},
      {.kind = OpKind::ArgMax, .lower = lower_arg_extreme, .takes_f64 = true},
      {.kind = OpKind::ArgMin, .lower = lower_arg_extreme, .takes_f64 = true},
      {.kind = OpKind::ArgSort, .lower = lower_sort, .takes_f64 = true},
      {.kind = OpKind::CumSum, .lower = lower_cumulative_sum, .takes_f64 = true, .overwritable_operands = 1},
  };
}

}  // namespace cotan::cpu
