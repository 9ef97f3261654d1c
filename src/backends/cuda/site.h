// What a step of the schedule is lowered to: kernel launches and library calls, on memory that has no address yet.
#pragma once

#include <functional>
#include <set>

#include "backends/cuda/card.h"
#include "codegen/faults.h"
#include "codegen/printer.h"
#include "compiler/schedule.h"

namespace cotan::cuda {

/// Eight bytes of a kernel's parameters.
struct Argument {
  enum class Kind : uint8_t { Number, Read, Write, Scratch, Fault, Counter };

  Argument(int64_t number = 0) : value(number) {}
  Argument(Kind kind, BufferId buffer, int64_t offset, size_t bytes)
      : kind(kind), buffer(buffer), value(offset), bytes(bytes) {}

  Kind kind = Kind::Number;
  BufferId buffer = kNoBuffer;
  int64_t value = 0;  ///< The number, or a byte offset in the buffer, the step's scratch memory or the counters.
  size_t bytes = 0;   ///< From there to the end of the memory.
};
using Arguments = std::vector<Argument>;

/// Adds its work to a stream, given each argument as a pointer.
using HostCall = std::function<void(Stream, void* const*)>;

struct Operation {
  Arguments arguments;
  std::string source;  ///< Of a kernel. Without one there is a `call`.
  Launch launch;
  HostCall call;
  /// For a kernel whose one struct is not simply its arguments: makes that from them.
  std::function<std::vector<std::byte>(std::span<void* const>)> pack;
  bool is_capturable = true;  ///< Whether a CUDA graph can hold it, which it cannot if the call waits for the card.
};

/// What every step of a graph is lowered for.
struct Setting {
  CardFacts facts;
  Card* card = nullptr;  ///< Without one, no library is used.
  bool allows_tf32 = false;
  bool updates_parameters = true;
};

/// What the steps of a graph gather as they are lowered, in order.
struct Ledger {
  std::vector<IndexCheck> checks;
  size_t counter_bytes = 0;
  std::set<size_t> written_parameters;
};

/// One step, while it is lowered.
class Site {
 public:
  Site(const Setting& setting, const ScheduledGraph& schedule, const Step& step, Ledger& ledger)
      : setting(setting), schedule(schedule), step(step), ledger_(ledger) {}

  const Setting& setting;
  const ScheduledGraph& schedule;
  const Step& step;

  const Node& node() const { return *step.call; }
  const View& view(size_t operand) const { return step.operands[operand].view; }
  DType dtype(size_t operand) const { return schedule.buffers[step.operands[operand].buffer].type.dtype; }
  TensorType type(size_t operand) const { return {view(operand).shape, dtype(operand)}; }
  bool has_result(size_t index) const { return index < step.results.size() && step.results[index] != kNoBuffer; }
  bool share_memory(BufferId a, BufferId b) const { return schedule.buffers[a].place == schedule.buffers[b].place; }

  /// Whether the buffer has its value when a run begins, so that a kernel may read it before `await_earlier`.
  bool is_steady(BufferId buffer) const;

  /// The offsets count elements.
  Argument read(BufferId buffer, int64_t offset = 0) const;
  Argument write(BufferId buffer, int64_t offset = 0) const;
  Argument operand(size_t index) const { return read(step.operands[index].buffer, view(index).offset); }
  /// A null pointer if the result is left out.
  Argument result(size_t index = 0) const { return has_result(index) ? write(step.results[index]) : Argument(); }
  /// Memory that lasts for this step.
  Argument scratch(size_t bytes);
  /// So many for the prelude's `is_last_to_arrive`, which are this step's alone.
  Argument counters(size_t count);
  /// The two arguments that the prelude's `report` takes before the index.
  Arguments index_check(std::string node, int64_t length);

  void launch(std::string source, Launch shape, Arguments arguments);
  void call(HostCall call, Arguments arguments);
  void clear(const Argument& memory);
  void copy(const Argument& from, const Argument& to);
  void run(const Kernel& kernel);
  /// For the parameters of one of the kernels that `kernel` was printed as.
  Arguments arguments_for(const Kernel& kernel, const PrintedKernel& printed, const Argument& partials = {});

  std::string call_name;  ///< For plans.
  std::vector<Operation> operations;
  size_t scratch_bytes = 0;

 private:
  Ledger& ledger_;
};

/// Of every buffer, and of scratch memory.
inline constexpr size_t kAlignment = 256;
inline constexpr int kVectorBytes = 16;
inline size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

/// The largest power of two, up to `kAlignment`, that an argument's address is a multiple of.
inline int alignment_of(const Argument& memory) { return 1 << std::countr_zero(memory.value | kAlignment); }

/// What the hand-written kernels are launched with, unless they say otherwise.
inline constexpr int kBlockThreads = 256;
inline int64_t parts_of(int64_t all, int64_t each) { return (all + each - 1) / each; }
inline Launch launch_for(int64_t threads) { return {parts_of(threads, kBlockThreads), kBlockThreads}; }

/// The lines that fit a hand-written kernel to its node.
class Definitions {
 public:
  Definitions& type(std::string_view name, DType dtype);
  Definitions& number(std::string_view name, int64_t value);
  /// As a function, since no constant can be infinite.
  Definitions& real(std::string_view name, double value);
  Definitions& line(std::string_view text);

  std::string before(std::string_view kernel) const { return text_ + std::string(kernel); }

 private:
  std::string text_;
};

}  // namespace cotan::cuda
