// The rules that choose a tiling. All kernels are bound by memory, so the aim is many wide loads in flight.
#include "codegen/tiling.h"

#include "ir/ceil_div.h"
#include "ops/building.h"

namespace cotan {
namespace {

constexpr int kFewKeptElements = 8;     // of a row, for each thread, where there are too few rows to fill the GPU
constexpr int kHalfLanes = 8;           // a full vector of 16-bit values
constexpr int kGroupSize = 256;         // several fit a processor, so that one's barrier does not idle it
constexpr int kMostKeptElements = 32;   // of a row, for each thread; a few values of that length fill its registers
constexpr int kKeepingGroupSize = 512;  // the largest that leaves each thread registers for so many
constexpr int kNarrowTeam = 8;          // with full vectors it still reads whole cache lines
constexpr int kRowsWithoutSplit = 4;    // for each team; so few take less time than a second kernel
constexpr int kRowsPerHoisting = 8;     // repay loading the columns' own values
// With more, fewer than four groups may fit a processor's registers. So many fill whole rounds of two, three or four.
constexpr int kMostLightInstructions = 32, kWholeRounds = 12;
constexpr int64_t kLargeCount = 1 << 20;
constexpr size_t kPartialsAlignment = 256;

int power_of_two_for(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, most))));
}

/// As many as make the narrowest dense access a full vector.
int choose_lanes(const Kernel& kernel, const GpuLimits& limits) {
  const int last = kernel.domain.rank() - 1;
  if (last < 0) return 1;
  size_t narrowest = sizeof(float);
  for (const Access& access : kernel.accesses)
    if (access.strides[last] == 1) narrowest = std::min(narrowest, size_of(access.dtype));
  int lanes = std::clamp(limits.vector_bytes / static_cast<int>(narrowest), 1, limits.most_lanes);
  while (kernel.domain[last] % lanes != 0) lanes /= 2;
  return lanes;
}

/// Whether so much is loaded for each column that a thread should keep it for several rows.
bool gains_from_hoisting(const Kernel& kernel) {
  if (kernel.domain.element_count() < kLargeCount || kernel.first_column_axis == kernel.domain.rank()) return false;
  const auto is_per_column = [&](const Access& access) {
    return ignores_rows(kernel, access) && access.strides[kernel.domain.rank() - 1] != 0;
  };
  return kernel.row_count() >= kGroupSize && std::ranges::count_if(kernel.accesses, is_per_column) > 1;
}

void team_up_for_rows(const Kernel& kernel, const GpuLimits& limits, Tiling& tiling) {
  const int64_t columns = kernel.column_count();
  const int64_t subgroup_span = int64_t{limits.subgroup_size} * tiling.lanes;
  if (tiling.lanes == kHalfLanes && columns % subgroup_span == subgroup_span / 2)
    tiling.lanes /= 2;  // leaves none idle
  const int64_t vectors = columns / tiling.lanes;

  // A subgroup combines its results without a barrier, so a team grows beyond one only for registers, or for few rows.
  const bool has_few_rows = kernel.row_count() < limits.processors;
  const int64_t kept = has_few_rows ? kFewKeptElements : kMostKeptElements;
  const int keeping_size = std::min(kKeepingGroupSize, limits.max_group_size);
  tiling.keeps_values = columns <= int64_t{keeping_size} * kMostKeptElements;
  tiling.team_size = std::max(power_of_two_for(vectors, limits.subgroup_size),
                              power_of_two_for(ceil_div(columns, kept), keeping_size));
  if (!tiling.keeps_values) tiling.team_size = limits.max_group_size;
  tiling.chunks = ceil_div(vectors, tiling.team_size);
  tiling.teams = std::max((kernel.has(Opcode::ReduceColumn) ? kGroupSize : kGroupSize / 2) / tiling.team_size, 1);
}

void team_up_for_columns(const Kernel& kernel, const GpuLimits& limits, Tiling& tiling) {
  const int64_t vectors = kernel.column_count() / tiling.lanes, rows = kernel.rows_per_batch();
  const bool is_wide = vectors % limits.subgroup_size == 0 && kernel.domain.element_count() > kLargeCount;
  const int widest = is_wide ? limits.subgroup_size : kNarrowTeam * (tiling.lanes == 1 ? 4 : 1);
  tiling.team_size = power_of_two_for(vectors, std::max(widest, kGroupSize / power_of_two_for(rows, kGroupSize)));
  tiling.teams =
      std::max(power_of_two_for(rows, kGroupSize / tiling.team_size), limits.subgroup_size / tiling.team_size);
  tiling.tiles = ceil_div(vectors, tiling.team_size);
}

int64_t choose_splits(const Kernel& kernel, const GpuLimits& limits, const Tiling& tiling) {
  const int64_t turns = ceil_div(kernel.rows_per_batch(), tiling.teams);
  if (!kernel.has(Opcode::ReduceColumn))
    return kernel.has(Opcode::ReduceRow) ? turns : ceil_div(turns, kRowsPerHoisting);
  if (turns <= (kernel.has(Opcode::ReduceRow) ? 1 : kRowsWithoutSplit)) return 1;
  // No more than run at once, since each adds a row of partial results. Row reductions take more registers.
  const auto splits_for = [&](int64_t groups_each) {
    return std::clamp<int64_t>(limits.processors * groups_each / (kernel.batch_count() * tiling.tiles), 1, turns);
  };
  if (kernel.has(Opcode::ReduceRow)) return splits_for(2);
  const bool is_heavy = std::ssize(kernel.instructions) > kMostLightInstructions;
  return splits_for(!is_heavy ? 4 : turns >= kRowsPerHoisting * splits_for(kWholeRounds) ? kWholeRounds : 3);
}

}  // namespace

bool ignores_rows(const Kernel& kernel, const Access& access) {
  return std::all_of(access.strides.begin() + kernel.first_row_axis, access.strides.begin() + kernel.first_column_axis,
                     [](int64_t stride) { return stride == 0; });
}

Tiling choose_tiling(const Kernel& kernel, const GpuLimits& limits, bool may_split) {
  Tiling tiling{.lanes = choose_lanes(kernel, limits)};
  if (kernel.has(Opcode::ReduceRow)) {
    team_up_for_rows(kernel, limits, tiling);
  } else if (kernel.has(Opcode::ReduceColumn) || gains_from_hoisting(kernel)) {
    team_up_for_columns(kernel, limits, tiling);
  } else {
    tiling.is_flat = true;
    tiling.team_size = kGroupSize;
    tiling.group_count = ceil_div(kernel.domain.element_count() / tiling.lanes, kGroupSize);
    return tiling;
  }
  if (may_split) tiling.splits = choose_splits(kernel, limits, tiling);
  tiling.group_count = kernel.batch_count() * tiling.tiles * tiling.splits;
  return tiling;
}

SplitKernel split_column_reductions(const Kernel& kernel, int64_t splits) {
  // The second kernel has one row axis, of the splits.
  const int row_axis = kernel.first_row_axis, removed = kernel.first_column_axis - row_axis - 1;
  Ints sizes = kernel.domain.to_vector();
  sizes.erase(sizes.begin() + row_axis + 1, sizes.begin() + kernel.first_column_axis);
  sizes[row_axis] = splits;
  SplitKernel result{kernel, {.domain = sizes, .first_row_axis = row_axis, .first_column_axis = row_axis + 1}};
  Kernel& second = result.second;
  const auto add = [&](Instruction instruction, std::optional<Access> access = std::nullopt) {
    if (access) instruction.access = static_cast<int>(second.accesses.size()), second.accesses.push_back(*access);
    second.instructions.push_back(instruction);
    return static_cast<int>(second.instructions.size() - 1);
  };

  for (Instruction& store : result.first.instructions) {
    if (store.opcode != Opcode::Store) continue;
    Instruction& reduction = result.first.instructions[store.operands[0]];
    if (reduction.opcode != Opcode::ReduceColumn) continue;
    Access& access = result.first.accesses[store.access];
    const DType dtype = accumulator_type(store.dtype);
    const Access partials{kPartials, dtype, static_cast<int64_t>(result.partials_bytes / size_of(dtype)),
                          dense_view(second.domain).strides};
    const size_t bytes = TensorType{second.domain, dtype}.byte_count();
    result.partials_bytes += ceil_div(bytes, kPartialsAlignment) * kPartialsAlignment;

    Access target = access;
    access = partials;
    for (int axis = row_axis + 1; axis < kMaxRank; ++axis) {
      target.strides[axis] = axis + removed < kMaxRank ? target.strides[axis + removed] : 0;
      access.strides[axis] = axis < kernel.first_column_axis ? 0 : partials.strides[axis - removed];
    }
    const int loaded = add({Opcode::Load, dtype}, partials);
    const int reduced = add({Opcode::ReduceColumn, store.dtype, false, reduction.op, {loaded, -1, -1}});
    add({.opcode = Opcode::Store, .dtype = store.dtype, .operands = {reduced, -1, -1}}, target);
    reduction.dtype = store.dtype = dtype;
  }
  return result;
}

}  // namespace cotan
