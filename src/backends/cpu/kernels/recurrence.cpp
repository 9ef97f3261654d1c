// Cuts a recurrent pass into tasks, and takes each through its steps.
#include "backends/cpu/kernels/recurrence.h"

#include <algorithm>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// With fewer rows for each thread, reading all the weights would take longer than multiplying by them.
constexpr int64_t kFewestGroupRows = 4;
constexpr int64_t kMostGroupRows = 48;  // their sums stay in L2 beside a block of the weights
constexpr int64_t kBlockBytes = 64 << 10;
constexpr int64_t kBlockGrain = 128;  // the most columns that a thin product takes at a time
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);

/// One gate's weights in one direction.
Matrix matrix_of(const RecurrenceShape& shape) {
  const int64_t width = shape.sizes.width;
  return {.k = width, .n = width, .strides = shape.is_backward ? MatrixStrides{width, 1} : MatrixStrides{1, width}};
}

int64_t matrix_count(const RecurrenceShape& shape) { return shape.sizes.directions * gate_count(shape.layer.cell); }

std::vector<int64_t> multiples(int64_t count, int64_t stride) {
  std::vector<int64_t> table(count);
  for (int64_t index = 0; index < count; ++index) table[index] = index * stride;
  return table;
}

}  // namespace

int64_t packed_recurrence_floats(const RecurrenceShape& shape) {
  return matrix_count(shape) * packed_matrix_elements(matrix_of(shape));
}

void pack_recurrence(const RecurrenceShape& shape, const float* weights, float* packed, int threads) {
  const Matrix matrix = matrix_of(shape);
  for (int64_t index = 0; index < matrix_count(shape); ++index)
    pack_matrix(matrix, weights + index * matrix.k * matrix.n, packed + index * packed_matrix_elements(matrix),
                threads);
}

void unpack_recurrence(const RecurrenceShape& shape, const float* packed, float* weights) {
  const Matrix matrix = matrix_of(shape);
  for (int64_t index = 0; index < matrix_count(shape); ++index)
    unpack_matrix(matrix, packed + index * packed_matrix_elements(matrix), weights + index * matrix.k * matrix.n);
}

Recurrence::Recurrence(const RecurrenceShape& shape, bool has_frozen_weights, int threads)
    : shape_(shape),
      gates_(gate_count(shape.layer.cell)),
      matrix_floats_(packed_matrix_elements(matrix_of(shape))),
      microkernels_(microkernels(active_isa())),
      kernels_(recurrent_kernels(active_isa(), shape.layer.cell)) {
  const auto [steps, rows, directions, width] = shape.sizes;
  // A core loads one vector of weights from L2 in a cycle, and multiplies two.
  const double step_cycles = static_cast<double>(gates_ * width) * static_cast<double>(width) *
                             std::max(1.0, static_cast<double>(rows) / 2) / static_cast<double>(microkernels_.lanes);
  threads_ = useful_threads(threads, step_cycles * static_cast<double>(steps * directions));
  const int64_t each_direction = ceil_div(threads_, directions);
  const int64_t sharers = std::clamp<int64_t>(rows / kFewestGroupRows, 1, each_direction);
  groups_ = round_up(ceil_div(rows, kMostGroupRows), sharers);
  const int parts =
      useful_threads(static_cast<int>(each_direction / sharers), step_cycles / static_cast<double>(sharers));
  part_units_ = round_up(ceil_div(width, parts), std::max(microkernels_.panel_columns, kLineFloats));
  parts_ = ceil_div(width, part_units_);
  block_columns_ = round_up(ceil_div(kBlockBytes / sizeof(float), width), kBlockGrain);

  const int64_t group_rows = ceil_div(rows, groups_);
  passed_rows_ = multiples(group_rows, directions * (shape.is_backward ? gates_ : 1) * width);
  sum_rows_ = multiples(group_rows + 1, (shape.is_backward ? 1 : gates_) * part_units_ + kLineFloats);
  depths_ = multiples(width, 1);
  if (!has_frozen_weights && parts_ == 1 && PairedSteps::suits(width, group_rows))
    paired_.emplace(matrix_of(shape), directions, gates_, shape.is_backward);
}

int64_t Recurrence::packed_floats() const {
  return paired_ ? paired_->packed_floats() : packed_recurrence_floats(shape_);
}

void Recurrence::pack(const float* weights, float* packed) const {
  paired_ ? paired_->pack(weights, packed, threads_) : pack_recurrence(shape_, weights, packed, threads_);
}

int64_t Recurrence::sums_floats() const { return sum_rows_.back(); }

int64_t Recurrence::worker_floats() const {
  return sums_floats() + (paired_ ? paired_->scratch_floats(std::ssize(passed_rows_)) : 0);
}

size_t Recurrence::scratch_bytes() const {
  const auto [steps, rows, directions, width] = shape_.sizes;
  return (threads_ * worker_floats() + (shape_.is_backward ? 0 : rows * directions * width)) * sizeof(float);
}

void Recurrence::for_each_step(int64_t steps, void* scratch, FunctionRef<void(const Task&, int64_t)> body) const {
  const auto task_at = [&](int64_t index, int worker) -> Task {
    const int64_t group = index / parts_ % groups_, first_unit = index % parts_ * part_units_;
    const int64_t first_row = part_start(shape_.sizes.rows, groups_, group);
    return {.direction = index / parts_ / groups_,
            .first_row = first_row,
            .rows = part_start(shape_.sizes.rows, groups_, group + 1) - first_row,
            .first_unit = first_unit,
            .units = std::min(part_units_, shape_.sizes.width - first_unit),
            .sums = static_cast<float*>(scratch) + worker * worker_floats()};
  };
  const int64_t steps_alone = parts_ == 1 ? steps : 1;
  for (int64_t first = 0; first < steps; first += steps_alone) {
    parallel_for(threads_, shape_.sizes.directions * groups_ * parts_, [&](int64_t index, int worker) {
      const Task task = task_at(index, worker);
      for (int64_t step = first; step < first + steps_alone; ++step) body(task, step);
    });
  }
}

int64_t Recurrence::time_of(const Task& task, int64_t step) const {
  return shape_.layer.is_reversed(task.direction) != shape_.is_backward ? shape_.sizes.steps - 1 - step : step;
}

/// Of the task's first unit in one of its rows, in a tensor [time, rows, directions, blocks * width].
int64_t Recurrence::offset_of(const Task& task, int64_t time, int64_t row, int64_t blocks) const {
  const auto [steps, rows, directions, width] = shape_.sizes;
  return ((time * rows + task.first_row + row) * directions + task.direction) * blocks * width + task.first_unit;
}

/// Those tensors are larger than the caches, and the cells would wait for each line.
void Recurrence::look_ahead(std::span<const StepTraffic> coming, int64_t first_row, int64_t end_row,
                            Lookahead& lookahead) const {
  const auto [steps, rows, directions, width] = shape_.sizes;
  const int64_t walk_floats = width / Lookahead::kDepthPerPrefetch * kLineFloats;
  lookahead.walks = 0, lookahead.step_bytes = kCacheLineBytes;
  if (walk_floats == 0 || parts_ > 1) return;
  for (int64_t row = first_row; row < end_row; ++row) {
    for (const auto& [start, blocks] : coming) {
      for (int64_t at = 0; start && at < blocks * width && lookahead.walks < Lookahead::kMostWalks; at += walk_floats)
        lookahead.starts[lookahead.walks++] =
            reinterpret_cast<uintptr_t>(start + row * directions * blocks * width + at);
    }
  }
}

/// Forward, each gate's matrix gives sums of its own. Backward, it has a block of `passed` of its own, and all add up.
/// Odd steps take the weights from the end, so that a cache too small for them still has those that come first.
void Recurrence::multiply(const Task& task, int64_t step, const float* passed, const float* packed,
                          std::span<const StepTraffic> coming) const {
  if (paired_) {
    return paired_->multiply({.direction = task.direction,
                              .rows = task.rows,
                              .passed = passed,
                              .sums = task.sums,
                              .sums_pitch = sum_rows_[1],
                              .gate_pitch = part_units_,
                              .starts_at_the_end = step % 2 != 0,
                              .coming = coming},
                             packed, task.sums + sums_floats());
  }
  const int64_t width = shape_.sizes.width, blocks = ceil_div(task.units, block_columns_);
  const int64_t pieces = blocks * gates_;
  Lookahead lookahead;
  for (int64_t turn = 0; turn < pieces; ++turn) {
    const int64_t piece = step % 2 == 0 ? turn : pieces - 1 - turn;
    const int64_t gate = piece % gates_, column = piece / gates_ * block_columns_;
    float* const sums = task.sums + column + (shape_.is_backward ? 0 : gate * part_units_);
    BlockProduct product{
        .rows = task.rows,
        .columns = std::min(block_columns_, task.units - column),
        .depth = width,
        .a = passed + (shape_.is_backward ? gate * width : 0),
        .a_rows = passed_rows_.data(),
        .a_depth = depths_.data(),
        .b = packed + (task.direction * gates_ + gate) * matrix_floats_ + (task.first_unit + column) * width,
        .b_panel_stride = width * microkernels_.panel_columns,
        .b_depth_stride = microkernels_.panel_columns,
        .c = sums,
        .c_rows = sum_rows_.data(),
        .addend = shape_.is_backward && turn % gates_ > 0 ? sums : nullptr,
        .a_is_contiguous = true,
        .lookahead = &lookahead};
    const int64_t done = kernels_.multiply_if_thin(product);
    if (done == product.columns) continue;
    product.columns -= done, product.b += done * width, product.c += done;
    if (product.addend) product.addend = product.c;
    look_ahead(coming, part_start(task.rows, pieces, turn), part_start(task.rows, pieces, turn + 1), lookahead);
    microkernels_.multiply(product);
  }
}

/// The hidden state goes back and forth between `spare_hidden` and its place in the result, where it ends.
void Recurrence::advance(const Task& task, int64_t step, const Forward& tensors, float* spare_hidden) const {
  const auto [steps, rows, directions, width] = shape_.sizes;
  const int64_t time = time_of(task, step), state_floats = rows * directions * width;
  const int64_t blocks = record_blocks(shape_.layer.cell);
  float* const buffers[] = {tensors.states + steps * state_floats, spare_hidden};
  const float* const old_hidden = step == 0 ? tensors.initial : buffers[(steps - step) % 2];
  const StepTraffic coming[] = {{tensors.inputs + offset_of(task, time, 0, gates_), gates_},
                                {tensors.states + offset_of(task, time, 0, 1), 1},
                                {tensors.record ? tensors.record + offset_of(task, time, 0, blocks) : nullptr, blocks}};
  multiply(task, step, old_hidden + offset_of(task, 0, 0, 1) - task.first_unit, tensors.packed, coming);

  for (int64_t index = 0; index < task.rows; ++index) {
    const int64_t state = offset_of(task, 0, index, 1);
    const ForwardRow row{
        {task.units, width, task.sums + sum_rows_[index], part_units_, buffers[0] + state_floats + state},
        tensors.inputs + offset_of(task, time, index, gates_),
        tensors.biases + task.direction * 2 * gates_ * width + task.first_unit,
        old_hidden + state,
        buffers[(steps - step - 1) % 2] + state,
        tensors.states + offset_of(task, time, index, 1),
        tensors.record ? tensors.record + offset_of(task, time, index, blocks) : nullptr};
    if (!tensors.lengths || time < tensors.lengths[task.first_row + index]) {
      kernels_.advance(row);
      continue;
    }
    std::copy_n(row.old_hidden, row.units, row.hidden);
    std::fill_n(row.shown, row.units, 0);
    for (int64_t block = 0; row.record && block < blocks; ++block)
      std::fill_n(row.record + block * width, row.units, 0);
  }
}

/// `d_initial` holds the state's cotangent meanwhile. A step after the last one only adds its product to that.
void Recurrence::retreat(const Task& task, int64_t step, const Backward& tensors) const {
  const auto [steps, rows, directions, width] = shape_.sizes;
  const int64_t time = time_of(task, std::min(step, steps - 1)), blocks = record_blocks(shape_.layer.cell);
  if (step == 0) {
    std::fill_n(task.sums, sums_floats(), 0);
  } else {
    const int64_t passed = offset_of(task, time_of(task, step - 1), 0, gates_) - task.first_unit;
    const StepTraffic coming[] = {{tensors.record + offset_of(task, time, 0, blocks), blocks},
                                  {tensors.cotangent + offset_of(task, time, 0, 1), 1},
                                  {tensors.d_products + offset_of(task, time, 0, gates_), gates_}};
    multiply(task, step, tensors.d_products + passed, tensors.packed, coming);
  }

  for (int64_t index = 0; index < task.rows; ++index) {
    const float* const sums = task.sums + sum_rows_[index];
    float* const d_hidden = tensors.d_initial + offset_of(task, 0, index, 1);
    const bool is_active = step < steps && (!tensors.lengths || time < tensors.lengths[task.first_row + index]);
    if (!is_active) std::transform(sums, sums + task.units, d_hidden, d_hidden, std::plus());
    if (step == steps) continue;
    const BackwardRow row{{task.units, width, sums, part_units_, d_hidden + rows * directions * width},
                          tensors.record + offset_of(task, time, index, blocks),
                          tensors.cotangent + offset_of(task, time, index, 1),
                          d_hidden,
                          tensors.d_inputs + offset_of(task, time, index, gates_),
                          tensors.d_products + offset_of(task, time, index, gates_)};
    if (is_active) kernels_.retreat(row);
    for (int64_t gate = 0; !is_active && gate < gates_; ++gate)
      for (float* cotangents : {row.d_inputs, row.d_products}) std::fill_n(cotangents + gate * width, row.units, 0);
  }
}

void Recurrence::run(const Forward& tensors, void* scratch) const {
  const int64_t steps = shape_.sizes.steps,
                state_floats = shape_.sizes.rows * shape_.sizes.directions * shape_.sizes.width;
  if (shape_.layer.cell == RecurrentCell::Lstm)
    std::copy_n(tensors.initial + state_floats, state_floats, tensors.states + (steps + 1) * state_floats);
  float* const spare_hidden = static_cast<float*>(scratch) + threads_ * worker_floats();
  for_each_step(steps, scratch, [&](const Task& task, int64_t step) { advance(task, step, tensors, spare_hidden); });
}

void Recurrence::run(const Backward& tensors, void* scratch) const {
  const int64_t steps = shape_.sizes.steps,
                state_floats = shape_.sizes.rows * shape_.sizes.directions * shape_.sizes.width;
  std::copy_n(tensors.cotangent + steps * state_floats, state_count(shape_.layer.cell) * state_floats,
              tensors.d_initial);
  for_each_step(steps + 1, scratch, [&](const Task& task, int64_t step) { retreat(task, step, tensors); });
}

}  // namespace cotan::cpu
