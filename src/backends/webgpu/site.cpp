// Collects a step's dispatches, and joins a call to its epilogue.
#include "backends/webgpu/site.h"

#include <utility>

#include "backends/webgpu/dialect.h"
#include "ops/building.h"

namespace cotan::webgpu {
namespace {

constexpr int kVectorLanes = 4;

constexpr std::string_view kEachItem = R"(
fn work(thread: i32, group: i32) {
  let item = group * 256 + thread;
  if (item < numbers.items) { work_on(item); }
}
)";

constexpr std::string_view kCopy = "fn work_on(item: i32) { copy_put(item, original_get(item)); }";

// The epilogue's first access, which is the call's result, is led to a register.
constexpr std::string_view kToResult = R"(
var<private> product: Lanes;
fn memory0_get(at: i32) -> $T { return product[0]; }
fn memory0_get_lanes(at: i32) -> Lanes { return product; }
fn deliver(split: i32, position: i32, sums: Lanes) {
  product = sums;
  for (var lane = 0; lane < kLanes; lane++) { product[lane] = round_$D(product[lane]); }
  pass_on(position);
}
)";

constexpr std::string_view kToPartials = R"(
fn deliver(split: i32, position: i32, sums: Lanes) { partials_put_lanes(split * numbers.area + position, sums); }
)";

constexpr std::string_view kAddPartials = R"(
fn work_on(item: i32) {
  var sums: Lanes;
  for (var split = 0; split < numbers.parts; split++) {
    var part = partials_get_lanes(split * numbers.area + item * kLanes);
    for (var lane = 0; lane < kLanes; lane++) { sums[lane] += part[lane]; }
  }
  deliver(0, item * kLanes, sums);
}
)";

void define_lanes(Shader& shader, DType dtype, int lanes) {
  shader.constant("kLanes", lanes).define(fmt::format("alias Lanes = {};", lanes_type(dtype, lanes)));
}

/// For errors.
std::string describe(const Step& step) {
  if (step.call) return describe_node(*step.call);
  if (!step.kernel->lookups.empty()) return step.kernel->lookups[0].node;
  return step.nodes.empty() ? "a copy" : describe_node(*step.nodes.back());
}

}  // namespace

Site::Site(Setting& setting, const Step& step)
    : setting_(setting), step_(step), own_check_(index_check(describe(step), 0)) {}

Memory Site::memory(BufferId buffer, int64_t offset) const {
  const auto& [type, place] = setting_.buffers[buffer];
  return {{place, type.byte_count()}, type.dtype, offset};
}

Memory Site::scratch(const TensorType& type) {
  const size_t offset = std::exchange(scratch_bytes_, scratch_bytes_ + aligned(type.byte_count()));
  return {{{Storage::Arena, setting_.scratch_start + offset}, type.byte_count()}, type.dtype};
}

int64_t Site::index_check(std::string node, int64_t length) {
  setting_.checks.push_back({std::move(node), length});
  return std::ssize(setting_.checks) - 1;
}

void Site::launch(Shader shader, std::string_view entry, int64_t groups, int group_size) {
  dispatches.push_back(shader.number("check", own_check_).link(entry, groups, group_size, abilities(), setting_.fault));
  for (const Region& region : dispatches.back().regions)
    if (const auto problem = abilities().binding_problem(region.bytes))
      fail(ErrorKind::Unsupported, "{} needs a buffer of {}", describe(step_), *problem);
}

void Site::launch_each(Shader shader, int64_t items) {
  shader.number("items", items).define(kEachItem);
  launch(std::move(shader), divide_up(items, kGroupSize), kGroupSize);
}

void Site::add_kernel(Shader& shader, const Kernel& kernel, const PrintedKernel& printed, const Region& partials) {
  shader.define(printed.text);
  for (const auto& [kind, name, access, value] : printed.parameters) {
    if (kind == KernelParameter::Kind::Number) {
      if (access.dtype != DType::I32)
        fail(ErrorKind::Unsupported, "{} reaches further than WebGPU's 32-bit indices", describe(step_));
      shader.number(name, value);
    } else if (kind == KernelParameter::Kind::Lookup) {
      shader.number(name, index_check(kernel.lookups[value].node, kernel.lookups[value].length));
    } else {
      const Region region = access.buffer == kPartials ? partials : memory(access.buffer, 0).region;
      shader.memory(name, {region, access.dtype, access.offset}, printed.lanes);
    }
  }
}

void Site::run(const Kernel& kernel) {
  const GpuLimits limits{
      .max_group_size = kGroupSize, .most_lanes = kVectorLanes, .processors = abilities().processors};
  const auto [in_order, partials_bytes] = print_kernel(kernel, dialect(), limits);
  const Region partials = scratch({{static_cast<int64_t>(partials_bytes)}, DType::U8}).region;
  for (const PrintedKernel& printed : in_order) {
    Shader shader;
    add_kernel(shader, kernel, printed, partials);
    launch(std::move(shader), "kernel", printed.group_count, printed.group_size);
  }
}

void Site::keep_operand(size_t index) {
  const Region from = operand(index).region, to = result().region;
  if (from.place == to.place) return;
  Shader shader;
  shader.memory("original", {from, DType::U32}).memory("copy", {to, DType::U32}).define(kCopy);
  launch_each(std::move(shader), divide_up(static_cast<int64_t>(to.bytes), sizeof(uint32_t)));
}

bool Site::holds_epilogue() const {
  const size_t bindings_of_call = step_.operands.size() + 1;  // the fault
  return step_.kernel && step_.kernel->accesses.size() + bindings_of_call <= abilities().bindings;
}

int Site::lanes_for(int64_t run) const {
  if (run % kVectorLanes != 0) return 1;
  return !holds_epilogue() || step_.kernel->domain[-1] % kVectorLanes == 0 ? kVectorLanes : 1;
}

void Site::deliver_to_result(Shader& shader, int lanes) {
  define_lanes(shader, result().dtype, lanes);
  shader.memory("result", result(), lanes).define(for_type(kToResult, result().dtype));
  std::string uses;
  if (!holds_epilogue() || step_.keeps_result) uses += "result_put_lanes(position, product); ";
  if (holds_epilogue()) {
    add_kernel(shader, *step_.kernel, print_flat_kernel(*step_.kernel, dialect(), lanes), {});
    uses += "kernel(i32(u32(position) / u32(kLanes)), 0); ";
  }
  shader.define(fmt::format("fn pass_on(position: i32) {{ {}}}", uses));
}

void Site::start_delivery(Shader& shader, int lanes, int64_t splits) {
  splits_ = splits;
  if (splits == 1) return deliver_to_result(shader, lanes);
  const int64_t area = node().results[0].shape.element_count();
  partials_ = scratch({{splits, area}, accumulator_type(result().dtype)});
  define_lanes(shader, partials_.dtype, lanes);
  shader.memory("partials", partials_, lanes).number("area", area).define(kToPartials);
}

void Site::finish_delivery() {
  if (splits_ > 1) {
    const int64_t area = node().results[0].shape.element_count();
    const int lanes = lanes_for(area);
    Shader shader;
    deliver_to_result(shader, lanes);
    shader.memory("partials", partials_, lanes).number("area", area).number("parts", splits_).define(kAddPartials);
    launch_each(std::move(shader), area / lanes);
  }
  if (step_.kernel && !holds_epilogue()) run(*step_.kernel);
}

}  // namespace cotan::webgpu
