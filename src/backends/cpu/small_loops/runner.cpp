// Only the calling thread can look for a stop, so the work is cut into rounds of a few milliseconds, in which each task
// takes some whole blocks or some steps of one. A task has registers and sums of its own, which outlast a round.
//
//   arena:  the tensors' addresses │ task 0: registers, sums │ task 1: registers, sums │ ...
#include "backends/cpu/small_loops/runner.h"

#include <chrono>
#include <cmath>
#include <cstring>

#include "backends/cpu/arena_pool.h"
#include "backends/cpu/small_loops/costs.h"
#include "backends/cpu/team_scope.h"
#include "backends/cpu/thread_pool.h"
#include "compiler/borrows_arena.h"
#include "ir/elements.h"
#include "ir/stopping.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr double kCyclesPerTask = 1e7;  // in one round
constexpr int kTasksPerThread = 4;      // so that threads which run at different speeds still finish together

char* address_of(const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.raw())); }

size_t in_whole_lines(size_t bytes) { return round_up(static_cast<int64_t>(bytes), kCacheLineBytes); }

[[gnu::always_inline]] inline void execute(const Phase& phase, const Frame& frame) {
  Latest latest{};
  for (const Run& run : phase) {
    if (run.chain_handler) {
      latest = run.chain_handler(frame.registers, run.instructions, latest);
    } else {
      run.handler(frame, run.instructions);
      latest = Latest{};
    }
  }
}

/// Takes as many steps as the frame has lanes.
void take_stretch(const Program& program, const Frame& frame) {
  const Stretch& stretch = program.stretch;
  execute(stretch.before, frame);
  if (frame.lanes == kBlockLanes && !stretch.unrolled.empty()) {
    execute(stretch.unrolled, frame);
  } else {
    for (Frame lane = frame; lane.step < frame.step + frame.lanes; ++lane.step, lane.registers += stretch.lane_bytes)
      execute(program.step, lane);
  }
  execute(stretch.after, frame);
  for (const uint16_t place : stretch.states) {
    char* const state = register_at<char>(frame.registers, place);
    std::memmove(state, state + frame.lanes * stretch.lane_bytes, sizeof(double));
  }
}

class Runner final : public Executable, public BorrowsArena {
 public:
  Runner(const Node& node, CompiledLoop compiled, Plan::Step step, int threads)
      : loop_(std::move(compiled)),
        length_(attributes<LoopAttributes>(node).length.value_or(INT64_MAX)),
        is_while_(node.kind == OpKind::While),
        blocks_(ceil_div(loop_.trajectories, kBlockLanes)),
        first_task_offset_(in_whole_lines((node.operands.size() + node.results.size() + loop_.memory.constants.size()) *
                                          sizeof(char*))),
        sums_offset_(in_whole_lines(loop_.program.register_bytes)),
        task_bytes_(sums_offset_ + in_whole_lines(loop_.memory.sum_count * sizeof(double))),
        plan_{.steps = {std::move(step)}} {
    const double step_cycles = std::max(cycles_of_step(loop_.program), 1.0);
    const double block_cycles = cycles_of(loop_.program.start) + step_cycles * static_cast<double>(length_);
    threads_ = useful_threads(threads, block_cycles * static_cast<double>(blocks_));
    tasks_ = std::min<int64_t>(blocks_, threads_ > 1 ? threads_ * kTasksPerThread : 1);
    blocks_per_task_ = std::clamp<int64_t>(std::llround(kCyclesPerTask / block_cycles), 1, ceil_div(blocks_, tasks_));
    steps_per_round_ = blocks_per_task_ > 1 ? length_ : std::llround(std::ceil(kCyclesPerTask / step_cycles));
    plan_.arena_bytes = first_task_offset_ + tasks_ * task_bytes_;
    demand_.emplace(plan_.arena_bytes);
  }

  void run(const Call& call) const override {
    const ArenaLease arena(*demand_);
    run_in(arena.data(), call);
  }

  void run_in(char* arena, const Call& call) const override {
    if (!call.profile) return run_all(arena, call);
    const auto start = std::chrono::steady_clock::now();
    run_all(arena, call);
    call.profile->steps[0].seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Plan plan() const override { return plan_; }

  size_t resident_bytes() const override {
    const Program& program = loop_.program;
    size_t bytes = program.tables.accesses.size() * sizeof(Access);
    for (const Phase* phase : {&program.start, &program.stretch.before, &program.step, &program.stretch.unrolled,
                               &program.stretch.after, &program.finish})
      for (const Run& run : *phase) bytes += sizeof run + run.instructions.size() * sizeof(Instruction);
    for (const Tensor& constant : loop_.memory.constants) bytes += constant.byte_count();
    return bytes;
  }

 private:
  char* registers_of(char* arena, int64_t task) const { return arena + first_task_offset_ + task * task_bytes_; }
  double* sums_of(char* arena, int64_t task) const {
    return reinterpret_cast<double*>(registers_of(arena, task) + sums_offset_);
  }

  /// A `While`'s predicate is its first carry, and the same in every lane of every block.
  bool goes_on(const char* registers, int64_t step) const { return step < length_ && (!is_while_ || *registers != 0); }

  void run_all(char* arena, const Call& call) const {
    auto* address = reinterpret_cast<char**>(arena);
    for (const std::span<const Tensor> tensors : {call.inputs, call.outputs, std::span(loop_.memory.constants)})
      address = std::ranges::transform(tensors, address, address_of).out;
    for (int64_t task = 0; task < tasks_; ++task) std::fill_n(sums_of(arena, task), loop_.memory.sum_count, 0);

    const TeamScope team;
    for (int64_t first = 0; first < blocks_; first += tasks_ * blocks_per_task_)
      run_blocks(arena, first, std::min(tasks_ * blocks_per_task_, blocks_ - first));
    write_sums(arena, call);
  }

  void run_blocks(char* arena, int64_t first, int64_t count) const {
    const int64_t tasks = std::min(tasks_, count);
    int64_t begin = 0;
    do {
      heed_stop();
      const int64_t end = begin + std::min(steps_per_round_, length_ - begin);
      parallel_for(threads_, tasks, [&](int64_t task, int /*worker*/) {
        for (int64_t block = part_start(count, tasks, task); block < part_start(count, tasks, task + 1); ++block)
          take_steps(arena, task, first + block, begin, end);
      });
      begin = end;
    } while (goes_on(registers_of(arena, 0), begin));
  }

  void take_steps(char* arena, int64_t task, int64_t block, int64_t begin, int64_t end) const {
    const Program& program = loop_.program;
    Frame frame{.registers = registers_of(arena, task),
                .tensors = reinterpret_cast<char**>(arena),
                .tables = program.tables,
                .sums = reinterpret_cast<char*>(sums_of(arena, task)),
                .first_lane = block * kBlockLanes,
                .lanes = static_cast<int>(std::min<int64_t>(kBlockLanes, loop_.trajectories - block * kBlockLanes)),
                .step = begin};
    if (begin == 0) execute(program.start, frame);
    if (program.stretch.lane_bytes == 0) {
      for (; frame.step < end && goes_on(frame.registers, frame.step); ++frame.step) execute(program.step, frame);
    } else {
      for (; frame.step < end; frame.step += frame.lanes) {
        frame.lanes = static_cast<int>(std::min<int64_t>(kBlockLanes, end - frame.step));
        take_stretch(program, frame);
      }
    }
    if (!goes_on(frame.registers, frame.step)) execute(program.finish, frame);
  }

  void write_sums(char* arena, const Call& call) const {
    double* const totals = sums_of(arena, 0);
    for (int64_t task = 1; task < tasks_; ++task)
      std::transform(totals, totals + loop_.memory.sum_count, sums_of(arena, task), totals, std::plus());
    for (const auto& [result, first_sum] : loop_.memory.summed) {
      const Tensor& output = call.outputs[result];
      convert(totals + first_sum, DType::F64, address_of(output), output.dtype(), output.element_count());
    }
  }

  CompiledLoop loop_;
  int64_t length_;
  bool is_while_;
  int64_t blocks_;
  size_t first_task_offset_, sums_offset_, task_bytes_;
  Plan plan_;
  int threads_ = 1;
  int64_t tasks_ = 1, blocks_per_task_ = 1, steps_per_round_ = 1;
  std::optional<ArenaDemand> demand_;
};

}  // namespace

std::unique_ptr<Executable> make_runner(const Node& loop, CompiledLoop compiled, Plan::Step step, int threads) {
  return std::make_unique<Runner>(loop, std::move(compiled), std::move(step), threads);
}

}  // namespace cotan::cpu::small_loops
