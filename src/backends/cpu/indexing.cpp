// The ops that walk along one axis and do not fuse: scatter, argmax, cumulative sum and sorting.
#include <cmath>
#include <cstring>

#include "backends/cpu/calls.h"
#include "backends/cpu/fused/blocks.h"
#include "backends/cpu/fused/fused_kernel.h"
#include "backends/cpu/thread_pool.h"
#include "ir/elements.h"

namespace cotan::cpu {
namespace {

constexpr double kCyclesPerByte = 0.1, kCyclesPerScalar = 3, kCyclesPerComparison = 10;

bool has_lanes(const Node&, const Types& operands) {
  const DType dtype = operands[0].dtype;
  return dtype == DType::F32 || dtype == DType::I32 || dtype == DType::I64;
}

/// Calls `make` with a number of the type that `has_lanes` took.
template <class Make>
Routine for_type(DType dtype, Make make) {
  return dtype == DType::F32 ? make(float{}) : dtype == DType::I32 ? make(int32_t{}) : make(int64_t{});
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

    constexpr OpKind kReductions[] = {OpKind::Fill, OpKind::ReduceSum, OpKind::ReduceProd, OpKind::ReduceMax,
                                      OpKind::ReduceMin};
    if (attributes_.mode != ScatterMode::Replace)
      combine_ = find_block_reduction(active_isa(), kReductions[static_cast<int>(attributes_.mode)], dtype);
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
        if (combine_.columns) {
          combine_.columns(from, 1, run_, to);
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
  BlockReduction combine_;
};

bool can_scatter(const Node& node, const Types& operands) {
  return attributes<IndexAttributes>(node).mode == ScatterMode::Replace || has_lanes(node, operands);
}

/// Where one of the lines along the axis begins.
int64_t line_start(const AxisSplit& split, int64_t line) {
  return line / split.inner * split.length * split.inner + line % split.inner;
}

/// The position of the first NaN or extreme among evenly spaced values.
template <class T>
int64_t find_extreme(const T* values, int64_t count, int64_t stride, bool is_max, const BlockReduction& reduction) {
  if (stride == 1) {
    T extreme;
    reduction.rows(values, 1, count, &extreme);
    return std::find_if(values, values + count, [&](T value) { return value == extreme || std::isnan(value); }) -
           values;
  }
  int64_t best = 0;
  for (int64_t index = 0; index < count; ++index) {
    const T value = values[index * stride];
    if (std::isnan(value)) return index;
    if (is_max ? value > values[best * stride] : value < values[best * stride]) best = index;
  }
  return best;
}

Routine lower_arg_extreme(const Site& site) {
  const AxisSplit split = split_at(site.operands[0].shape, attributes<AxisAttributes>(site.node).axis);
  const bool is_max = site.node.kind == OpKind::ArgMax;
  const BlockReduction reduction =
      find_block_reduction(active_isa(), is_max ? OpKind::ReduceMax : OpKind::ReduceMin, site.dtypes[0]);
  return for_type(site.dtypes[0], [&]<class T>(T) -> Routine {
    return {to_string(site.node.kind), 0, [=, threads = site.threads](const Invocation& call) {
              parallel_ranges(threads, split.outer * split.inner, static_cast<double>(split.length),
                              [&](int64_t begin, int64_t end, int) {
                                for (int64_t line = begin; line < end; ++line) {
                                  const T* first = call.operand<T>(0) + line_start(split, line);
                                  call.result<int64_t>()[line] =
                                      find_extreme(first, split.length, split.inner, is_max, reduction);
                                }
                              });
            }};
  });
}

/// Sums a few neighbouring lines at once, so that each cache line is read once.
template <class T>
void sum_lines(const T* from, T* to, const AxisSplit& split) {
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
  return for_type(site.dtypes[0], [&]<class T>(T) -> Routine {
    return {to_string(site.node.kind), 0, [split, threads = site.threads](const Invocation& call) {
              const int64_t size = split.length * split.inner;
              parallel_ranges(threads, split.outer, kCyclesPerScalar * static_cast<double>(size),
                              [&](int64_t begin, int64_t end, int) {
                                for (int64_t outer = begin; outer < end; ++outer)
                                  sum_lines(call.operand<T>(0) + outer * size, call.result<T>() + outer * size, split);
                              });
            }};
  });
}

/// Ties go by position, which makes the order stable without the memory that `std::stable_sort` would allocate.
template <class T>
void sort_line(const T* values, int64_t* order, const AxisSplit& split, bool descending,
               std::pair<T, int64_t>* entries) {
  for (int64_t index = 0; index < split.length; ++index) entries[index] = {values[index * split.inner], index};
  const auto is_less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  std::sort(entries, entries + split.length, [&](const auto& a, const auto& b) {
    if (is_less(a.first, b.first)) return !descending;
    return is_less(b.first, a.first) ? descending : a.second < b.second;
  });
  for (int64_t index = 0; index < split.length; ++index) order[index * split.inner] = entries[index].second;
}

Routine lower_sort(const Site& site) {
  const SortAttributes sort = attributes<SortAttributes>(site.node);
  const AxisSplit split = split_at(site.operands[0].shape, sort.axis);
  const int threads = static_cast<int>(std::min<int64_t>(site.threads, split.outer * split.inner));
  const double cycles = kCyclesPerComparison * static_cast<double>(split.length) * std::log2(split.length);
  return for_type(site.dtypes[0], [&]<class T>(T) -> Routine {
    using Entry = std::pair<T, int64_t>;
    return {to_string(site.node.kind), threads * split.length * sizeof(Entry), [=](const Invocation& call) {
              parallel_ranges(threads, split.outer * split.inner, cycles, [&](int64_t begin, int64_t end, int worker) {
                for (int64_t line = begin; line < end; ++line)
                  sort_line(call.operand<T>(0) + line_start(split, line),
                            call.result<int64_t>() + line_start(split, line), split, sort.descending,
                            static_cast<Entry*>(call.scratch) + worker * split.length);
              });
            }};
  });
}

}  // namespace

std::vector<Lowering> indexing_lowerings() {
  return {
      {.kind = OpKind::Scatter,
       .lower = [](const Site& site) { return Routine{"scatter", 0, Scatter(site)}; },
       .accepts = can_scatter,
       .overwritable_operands = 1},
      {.kind = OpKind::ArgMax, .lower = lower_arg_extreme, .accepts = has_lanes},
      {.kind = OpKind::ArgMin, .lower = lower_arg_extreme, .accepts = has_lanes},
      {.kind = OpKind::ArgSort, .lower = lower_sort, .accepts = has_lanes},
      {.kind = OpKind::CumSum, .lower = lower_cumulative_sum, .accepts = has_lanes, .overwritable_operands = 1},
  };
}

}  // namespace cotan::cpu
