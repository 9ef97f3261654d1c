// Decides which numbers a kernel's text builds in, and which it takes as parameters.
#include "codegen/source_writer.h"

namespace cotan {
namespace {

// Loops step past their end by up to a whole grid, so 32 bits must leave room for that.
constexpr int64_t kLargestNarrowOffset = int64_t{1} << 30;

DType choose_index_type(const Kernel& kernel) {
  int64_t farthest = kernel.domain.element_count(), looked_up = 0;
  for (const Lookup& lookup : kernel.lookups)
    looked_up = std::max(looked_up, lookup.length * std::max<int64_t>(std::abs(lookup.stride), 1));
  for (const Access& access : kernel.accesses) {
    int64_t reach = looked_up + (access.buffer == kNoBuffer ? std::abs(access.offset) : 0);
    for (int axis = 0; axis < kernel.domain.rank(); ++axis)
      reach += (kernel.domain[axis] - 1) * std::abs(access.strides[axis]);
    farthest = std::max(farthest, reach);
  }
  return farthest > kLargestNarrowOffset ? DType::I64 : DType::I32;
}

}  // namespace

SourceWriter::SourceWriter(const Kernel& kernel, const Tiling& tiling, const Dialect& dialect)
    : kernel_(kernel), tiling_(tiling), dialect_(dialect), index_type_(choose_index_type(kernel)) {}

void SourceWriter::line(const std::string& text) {
  if (!text.empty()) body_.append(2 * static_cast<size_t>(depth_), ' ').append(text).push_back('\n');
}

void SourceWriter::open(const std::string& head) {
  line(head.empty() ? "{" : head + " {");
  ++depth_;
}

void SourceWriter::close() {
  --depth_;
  line("}");
}

void SourceWriter::open_loop(const std::string& counter, int64_t count, int64_t unrolled) {
  line(dialect_.unroll(unrolled));
  open(fmt::format("for ({0} = 0; {1} < {2}; {1}++)", dialect_.define(DType::I32, counter), counter, count));
}

void SourceWriter::define_index(const std::string& name, const std::string& value) {
  line(fmt::format("{} = {};", dialect_.define(index_type_, name), value));
}

void SourceWriter::define_coordinates(int first_axis, int end_axis, const std::string& position) {
  std::string rest = position;
  for (int axis = end_axis - 1; axis >= first_axis; --axis) {
    const std::string name = fmt::format("x{}", axis);
    if (axis == first_axis) return define_index(name, rest);
    const int64_t count = kernel_.domain[axis];
    const std::string size =
        axis >= kernel_.first_column_axis ? std::to_string(count) : number(fmt::format("size{}", axis), count);
    define_index(name, rest + " % " + size);
    rest += " / " + size;
  }
}

std::string SourceWriter::add(KernelParameter parameter) {
  std::string name = parameter.name;
  if (std::ranges::find(parameters_, name, &KernelParameter::name) == parameters_.end())
    parameters_.push_back(std::move(parameter));
  return name;
}

std::string SourceWriter::number(const std::string& name, int64_t value) {
  return add({KernelParameter::Kind::Number, name, {.dtype = index_type_}, value});
}

std::string SourceWriter::memory(int access, KernelParameter::Kind kind) {
  return add({kind, fmt::format("memory{}", access), kernel_.accesses[access]});
}

std::string SourceWriter::lookup(int index) {
  return add({KernelParameter::Kind::Lookup, fmt::format("lookup{}", index), {}, index});
}

std::string SourceWriter::stride(int access, int axis) {
  const int64_t value = kernel_.accesses[access].strides[axis];
  if (axis >= kernel_.first_column_axis || axis == kernel_.domain.rank() - 1) return std::to_string(value);
  // Accesses with equal strides share a parameter, and so the arithmetic too.
  int first = 0;
  while (kernel_.accesses[first].strides != kernel_.accesses[access].strides) ++first;
  return number(fmt::format("stride{}_{}", first, axis), value);
}

std::string SourceWriter::offset(int access, int first_skipped, int end_skipped) {
  std::string sum;
  for (int axis = 0; axis < kernel_.domain.rank(); ++axis) {
    if (kernel_.accesses[access].strides[axis] == 0 || (axis >= first_skipped && axis < end_skipped)) continue;
    const std::string step = stride(access, axis);
    sum += fmt::format("{}x{}{}", sum.empty() ? "" : " + ", axis, step == "1" ? "" : " * " + step);
  }
  return sum.empty() ? "0" : sum;
}

PrintedKernel SourceWriter::finish() && {
  std::string text = dialect_.function(parameters_, tiling_.group_size(), body_);
  return {std::move(text), std::move(parameters_), tiling_.group_count, tiling_.group_size(), tiling_.lanes};
}

}  // namespace cotan
