// Both passes of a recurrent layer, on the tensors that ops/recurrent.h describes.
//
// A step multiplies by one square matrix for each gate, and then takes its rows through the cell. Work is cut into
// tasks of one direction, a group of rows and a part of the units:
//
//                part 0     part 1
//             ┌──────────┬──────────┐      With one part, a task runs all the steps and never waits for another.
//    group 0  │  task 0  │  task 1  │      Parts are for rows too few to share: the threads then meet after each
//             ├──────────┼──────────┤      step, and each keeps only its own columns of the weights in its cache.
//    group 1  │  task 2  │  task 3  │
//             └──────────┴──────────┘
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/function_ref.h"
#include "backends/cpu/kernels/paired_steps.h"
#include "backends/cpu/kernels/recurrent_cells.h"

namespace cotan::cpu {

struct RecurrenceShape {
  RecurrentAttributes layer;
  RecurrentSizes sizes;
  bool is_backward;
};

/// The packed form depends on the pass, and on the active instruction set.
int64_t packed_recurrence_floats(const RecurrenceShape& shape);
void pack_recurrence(const RecurrenceShape& shape, const float* weights, float* packed, int threads);
void unpack_recurrence(const RecurrenceShape& shape, const float* packed, float* weights);

class Recurrence {
 public:
  /// Frozen weights come from `pack_recurrence`. Others come from `pack`, in a form that suits the rows too.
  Recurrence(const RecurrenceShape& shape, bool has_frozen_weights, int threads);
  size_t scratch_bytes() const;
  int64_t packed_floats() const;
  void pack(const float* weights, float* packed) const;

  struct Forward {
    const float *inputs, *packed, *biases, *initial;
    const int32_t* lengths;  // may be null
    float *states, *record;  // the latter too
  };
  struct Backward {
    const float *record, *packed, *cotangent;
    const int32_t* lengths;
    float *d_inputs, *d_initial, *d_products;  // the last is `d_inputs` again, but for a GRU
  };
  void run(const Forward& tensors, void* scratch) const;
  void run(const Backward& tensors, void* scratch) const;

 private:
  struct Task {
    int64_t direction, first_row, rows, first_unit, units;
    float* sums;  // [rows, gates, `part_units_`], with one gate in the backward pass
  };

  void for_each_step(int64_t steps, void* scratch, FunctionRef<void(const Task&, int64_t step)> body) const;
  void multiply(const Task& task, int64_t step, const float* passed, const float* packed,
                std::span<const StepTraffic> coming) const;
  void look_ahead(std::span<const StepTraffic> coming, int64_t first_row, int64_t end_row, Lookahead& lookahead) const;
  void advance(const Task& task, int64_t step, const Forward& tensors, float* spare_hidden) const;
  void retreat(const Task& task, int64_t step, const Backward& tensors) const;
  int64_t time_of(const Task& task, int64_t step) const;
  int64_t offset_of(const Task& task, int64_t time, int64_t row, int64_t blocks) const;
  int64_t sums_floats() const;
  int64_t worker_floats() const;

  RecurrenceShape shape_;
  int threads_;
  int64_t gates_, matrix_floats_;
  const Microkernels& microkernels_;
  RecurrentKernels kernels_;
  int64_t groups_, parts_, part_units_;
  int64_t block_columns_;
  std::vector<int64_t> passed_rows_, sum_rows_, depths_;  // the tables of a `BlockProduct`
  std::optional<PairedSteps> paired_;
};

}  // namespace cotan::cpu
