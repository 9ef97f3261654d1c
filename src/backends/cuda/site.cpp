// Collects a step's operations.
#include "backends/cuda/site.h"

#include <utility>

#include "backends/cuda/dialect.h"

namespace cotan::cuda {

bool Site::is_steady(BufferId buffer) const {
  const Place& place = schedule.buffers[buffer].place;
  if (place.storage == Storage::Parameter) return !ledger_.written_parameters.contains(place.position);
  return place.storage == Storage::Constant || place.storage == Storage::Input;
}

Argument Site::read(BufferId buffer, int64_t offset) const {
  const TensorType& type = schedule.buffers[buffer].type;
  const int64_t bytes = offset * static_cast<int64_t>(size_of(type.dtype));
  return {Argument::Kind::Read, buffer, bytes, type.byte_count() - bytes};
}

Argument Site::write(BufferId buffer, int64_t offset) const {
  Argument argument = read(buffer, offset);
  argument.kind = Argument::Kind::Write;
  return argument;
}

Argument Site::scratch(size_t bytes) {
  if (bytes == 0) return {};
  const size_t offset = std::exchange(scratch_bytes, scratch_bytes + aligned(bytes));
  return {Argument::Kind::Scratch, kNoBuffer, static_cast<int64_t>(offset), bytes};
}

Argument Site::counters(size_t count) {
  const size_t bytes = count * sizeof(uint32_t);
  const size_t offset = std::exchange(ledger_.counter_bytes, ledger_.counter_bytes + bytes);
  return {Argument::Kind::Counter, kNoBuffer, static_cast<int64_t>(offset), bytes};
}

Arguments Site::index_check(std::string node, int64_t length) {
  ledger_.checks.push_back({std::move(node), length});
  return {{Argument::Kind::Fault, kNoBuffer, 0, 0}, std::ssize(ledger_.checks) - 1};
}

void Site::launch(std::string source, Launch shape, Arguments arguments) {
  shape.starts_early = setting.facts.starts_kernels_early && can_start_early(source);
  operations.push_back({std::move(arguments), std::move(source), shape});
}

void Site::call(HostCall call, Arguments arguments) {
  operations.push_back({.arguments = std::move(arguments), .call = std::move(call)});
}

void Site::clear(const Argument& memory) {
  call(
      [bytes = memory.bytes](Stream stream, void* const* pointers) {
        check(driver().fill(pointers[0], 0, bytes, stream), "clear memory");
      },
      {memory});
}

void Site::copy(const Argument& from, const Argument& to) {
  call(
      [bytes = to.bytes](Stream stream, void* const* pointers) {
        check(driver().copy(pointers[1], pointers[0], bytes, stream), "copy");
      },
      {from, to});
}

void Site::run(const Kernel& kernel) {
  PrintedKernels printed = print_kernel(kernel, dialect(), {.processors = setting.facts.processors});
  const Argument partials = scratch(printed.partials_bytes);
  for (PrintedKernel& each : printed.in_order) {
    Arguments arguments = arguments_for(kernel, each, partials);
    launch(std::move(each.text), {each.group_count, each.group_size}, std::move(arguments));
  }
}

Arguments Site::arguments_for(const Kernel& kernel, const PrintedKernel& printed, const Argument& partials) {
  Arguments arguments;
  for (const auto& [kind, name, access, value] : printed.parameters) {
    if (kind == KernelParameter::Kind::Number) {
      arguments.emplace_back(value);
    } else if (kind == KernelParameter::Kind::Lookup) {
      for (const Argument& part : index_check(kernel.lookups[value].node, kernel.lookups[value].length))
        arguments.push_back(part);
    } else if (access.buffer == kPartials) {
      const int64_t skipped = access.offset * static_cast<int64_t>(size_of(access.dtype));
      arguments.emplace_back(partials.kind, kNoBuffer, partials.value + skipped, partials.bytes - skipped);
    } else {
      const bool writes = kind == KernelParameter::Kind::Write;
      arguments.push_back(writes ? write(access.buffer, access.offset) : read(access.buffer, access.offset));
    }
  }
  return arguments;
}

Definitions& Definitions::type(std::string_view name, DType dtype) {
  return line(fmt::format("using {} = {};", name, stored_type(dtype)));
}

Definitions& Definitions::number(std::string_view name, int64_t value) {
  return line(fmt::format("constexpr auto {} = {};", name, value));
}

Definitions& Definitions::real(std::string_view name, double value) {
  return line(fmt::format("INLINE f32 {}() {{ return {}; }}", name, dialect().literal(DType::F32, value)));
}

Definitions& Definitions::line(std::string_view text) {
  text_.append(text).push_back('\n');
  return *this;
}

}  // namespace cotan::cuda
