// One step of the schedule, while it is lowered to dispatches.
#pragma once

#include "backends/webgpu/shader.h"
#include "codegen/faults.h"
#include "codegen/printer.h"

namespace cotan::webgpu {

/// What the steps of a graph share.
struct Setting {
  Abilities abilities;
  std::vector<Buffer> buffers;  ///< Each is in the arena, a parameter or a constant.
  Region fault;
  size_t scratch_start = 0;  ///< In the arena. Steps never overlap, so each one's scratch memory starts here.
  std::vector<IndexCheck> checks;
};

class Site {
 public:
  Site(Setting& setting, const Step& step);

  const Abilities& abilities() const { return setting_.abilities; }
  const Node& node() const { return *step_.call; }
  const View& view(size_t operand) const { return step_.operands[operand].view; }
  Memory operand(size_t index) const { return memory(step_.operands[index].buffer, view(index).offset); }
  bool has_result(size_t index) const { return index < step_.results.size() && step_.results[index] != kNoBuffer; }
  Memory result(size_t index = 0) const { return memory(step_.results[index], 0); }
  /// Memory that lasts for this step.
  Memory scratch(const TensorType& type);
  /// What `report_index` takes before the index.
  int64_t index_check(std::string node, int64_t length);

  /// Runs the shader's `work(thread, group)`.
  void launch(Shader shader, int64_t groups, int group_size) { launch(std::move(shader), "work", groups, group_size); }
  /// Runs the shader's `work_on(item)` for each item.
  void launch_each(Shader shader, int64_t items);
  void run(const Kernel& kernel);
  /// Copies an operand to the first result, unless that has its memory.
  void keep_operand(size_t index);

  // A call that takes an epilogue does not store its result. It passes each run of `lanes` positions to
  // `deliver(split, position, sums: Lanes)`, once for each of the splits into which it has cut its sums.

  /// The lanes that suit a result whose positions come in runs of this length.
  int lanes_for(int64_t run) const;
  /// Defines `deliver`, `Lanes` and `kLanes`. After the launch, `finish_delivery` must follow.
  void start_delivery(Shader& shader, int lanes, int64_t splits);
  void finish_delivery();

  std::vector<Dispatch> dispatches;

 private:
  Memory memory(BufferId buffer, int64_t offset) const;
  void launch(Shader shader, std::string_view entry, int64_t groups, int group_size);
  void add_kernel(Shader& shader, const Kernel& kernel, const PrintedKernel& printed, const Region& partials);
  bool holds_epilogue() const;
  void deliver_to_result(Shader& shader, int lanes);

  Setting& setting_;
  const Step& step_;
  int64_t own_check_;
  size_t scratch_bytes_ = 0;
  Memory partials_;
  int64_t splits_ = 1;
};

}  // namespace cotan::webgpu
