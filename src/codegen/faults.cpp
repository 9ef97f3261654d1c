// The log holds only runs that are under way or went wrong, so it is nearly always short.
#include "codegen/faults.h"

#include "ir/fail.h"
#include "ops/bad_index.h"

namespace cotan {
namespace {

/// Stands for this thread while it lives. Its id would not do, since a later thread may be given the same one.
const std::shared_ptr<const void>& this_thread() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<char>();
  return token;
}

}  // namespace

std::string IndexCheck::complaint(int64_t index) const {
  return fmt::format("{}: {}", node, describe_bad_index(index, length));
}

void FaultLog::expect(Outcome outcome, std::span<const Tensor> outputs) {
  Run run{std::move(outcome), {}, this_thread()};
  for (const Tensor& output : outputs) run.outputs.emplace_back(output.raw(), output.byte_count());
  const std::lock_guard lock(mutex_);
  runs_.push_back(std::move(run));
}

bool FaultLog::Run::reaches(const Tensor& tensor) const {
  const Range range(tensor.raw(), tensor.byte_count());
  return tensor.device() != Device::Cpu &&
         std::ranges::any_of(outputs, [&](const Range& output) { return output.overlaps(range); });
}

void FaultLog::pass_on(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::lock_guard lock(mutex_);
  for (Run& run : runs_) {
    const bool is_fed = std::ranges::any_of(inputs, [&](const Tensor& input) { return run.reaches(input); });
    for (const Tensor& output : outputs) {
      const Range written(output.raw(), output.byte_count());
      std::erase_if(run.outputs, [&](const Range& earlier) { return earlier.overlaps(written); });
      if (is_fed) run.outputs.push_back(written);
    }
  }
}

void FaultLog::collect() {
  const std::lock_guard lock(mutex_);
  for (Run& run : runs_) {
    std::optional<std::string> message = run.outcome ? run.outcome() : std::nullopt;
    if (!message) continue;
    run.message = std::move(*message);
    run.outcome = nullptr;
  }
  runs_.remove_if([](const Run& run) {
    return !run.outcome && (run.message.empty() || (run.outputs.empty() && run.uninformed.expired()));
  });
}

void FaultLog::throw_for(const Tensor& tensor) {
  collect();
  const std::lock_guard lock(mutex_);
  const std::string* first = nullptr;
  for (Run& run : runs_) {
    if (run.message.empty() || (!run.reaches(tensor) && run.uninformed.lock() != this_thread())) continue;
    run.uninformed.reset();
    if (!first) first = &run.message;
  }
  if (first) throw Error(ErrorKind::InvalidArgument, *first);
}

void FaultLog::forget(const void* memory, size_t bytes) {
  const Range gone(memory, bytes);
  const std::lock_guard lock(mutex_);
  for (Run& run : runs_) std::erase_if(run.outputs, [&](const Range& output) { return output.overlaps(gone); });
}

}  // namespace cotan
