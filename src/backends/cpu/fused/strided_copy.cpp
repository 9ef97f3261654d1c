// Cuts a copy into blocks over two of its axes: those along which the destination and the source are contiguous.
#include "backends/cpu/fused/strided_copy.h"

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// A block's source and destination fit L1 together.
constexpr int64_t kBlockElements = 4096;
// A transpose takes whole cache lines on both sides, from few enough rows that strides of a power of two do not clash.
constexpr int64_t kTransposedColumns = 32;
// Below this, finding a block costs more than copying it.
constexpr int64_t kSmallBlock = 64;
constexpr double kCyclesPerElement = 0.4;

/// The axis to pair with the last one.
int choose_row_axis(const Shape& domain, const Strides& from) {
  const int last = domain.rank() - 1;
  if (std::abs(from[last]) > 1)
    for (int axis = 0; axis < last; ++axis)
      if (from[axis] == 1) return axis;
  if (domain[last - 1] * domain[last] >= kSmallBlock) return last - 1;
  return static_cast<int>(std::max_element(domain.begin(), domain.end() - 1) - domain.begin());
}

}  // namespace

std::optional<StridedCopy> StridedCopy::from(const Kernel& kernel, int threads) {
  if (kernel.instructions.size() != 2) return std::nullopt;
  const Instruction &source = kernel.instructions[0], &store = kernel.instructions[1];
  if (source.opcode != Opcode::Load && source.opcode != Opcode::Constant) return std::nullopt;

  StridedCopy copy;
  copy.from_access_ = source.access;
  copy.to_access_ = store.access;
  copy.constant_ = stored_form(source.constant, store.dtype);
  copy.element_bytes_ = static_cast<int64_t>(size_of(store.dtype));
  copy.copy_ = find_block_copy(active_isa(), size_of(store.dtype));
  copy.threads_ = threads;

  const Shape& domain = kernel.domain;
  const Strides from = source.access >= 0 ? kernel.accesses[source.access].strides : Strides{};
  const Strides& to = kernel.accesses[store.access].strides;
  const int last = domain.rank() - 1, row_axis = last > 0 ? choose_row_axis(domain, from) : -1;
  Ints outer_sizes;
  Strides outer_from{}, outer_to{};
  for (int axis = 0; axis <= last; ++axis) {
    if (axis == last || axis == row_axis) {
      (axis == last ? copy.columns_ : copy.rows_) = Axis{domain[axis], 1, from[axis], to[axis]};
    } else {
      outer_from[outer_sizes.size()] = from[axis];
      outer_to[outer_sizes.size()] = to[axis];
      outer_sizes.push_back(domain[axis]);
    }
  }
  const Shape outer = outer_sizes;
  copy.outer_count_ = outer.element_count();
  copy.from_outer_ = AxisWalk(outer, outer_from, 0, outer.rank());
  copy.to_outer_ = AxisWalk(outer, outer_to, 0, outer.rank());

  const bool transposes = copy.rows_.from_stride == 1 && std::abs(copy.columns_.from_stride) > 1;
  const int64_t widest = transposes ? std::max(kTransposedColumns, kBlockElements / copy.rows_.size) : kBlockElements;
  copy.columns_.block = std::min(copy.columns_.size, widest);
  copy.rows_.block = std::min(copy.rows_.size, kBlockElements / copy.columns_.block);
  return copy;
}

void StridedCopy::run(void* const* pointers) const {
  char* const from = static_cast<char*>(from_access_ >= 0 ? pointers[from_access_] : const_cast<uint64_t*>(&constant_));
  char* const to = static_cast<char*>(pointers[to_access_]);
  if (from == to) return;  // the memory plan lets a store take over only a load with the same access
  const int64_t column_blocks = ceil_div(columns_.size, columns_.block),
                blocks = ceil_div(rows_.size, rows_.block) * column_blocks;
  const double cycles = kCyclesPerElement * static_cast<double>(rows_.block * columns_.block);
  parallel_ranges(threads_, outer_count_ * blocks, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t outer = index / blocks, block = index % blocks;
      const int64_t row = block / column_blocks * rows_.block, column = block % column_blocks * columns_.block;
      const int64_t source = from_outer_.from(outer).offset + row * rows_.from_stride + column * columns_.from_stride;
      const int64_t target = to_outer_.from(outer).offset + row * rows_.to_stride + column * columns_.to_stride;
      copy_({from + source * element_bytes_, rows_.from_stride, columns_.from_stride},
            {to + target * element_bytes_, rows_.to_stride, columns_.to_stride},
            std::min(rows_.block, rows_.size - row), std::min(columns_.block, columns_.size - column));
    }
  });
}

}  // namespace cotan::cpu
