// A profile's steps against what their device can do.
#include <cotan/bounds.h>

#include "conversions.h"

COTAN_RECORD(cotan::Peaks::Product, PeakProduct, it.dtype, it.flops_per_second);
COTAN_RECORD(cotan::Peaks::Bandwidth, PeakBandwidth, it.bytes, it.bytes_per_second);
COTAN_RECORD(cotan::Peaks, Peaks, it.launch_seconds, it.products, it.bandwidths);
COTAN_RECORD(cotan::StepBound, StepBound, it.seconds, it.bottleneck);
COTAN_RECORD(cotan::Cliff, Cliff, it.steps, it.seconds, it.bound_seconds);
COTAN_RECORD(cotan::Bounds, Bounds, it.steps, it.cliffs, it.seconds, it.bound_seconds);

namespace bindings {
namespace {

using PlanRecord = COTAN_TYPED("cotan.records.Plan");
using PeaksRecord = COTAN_TYPED("cotan.records.Peaks");

nb::handle expect_record(nb::handle given, const char* name, const char* expected) {
  if (!nb::isinstance(given, nb::module_::import_("cotan.records").attr(name))) refuse(given, expected);
  return given;
}

template <class T>
T number(nb::handle record, const char* name) {
  T value{};
  if (const nb::object field = record.attr(name); !nb::try_cast(field, value))
    refuse(field, "a number that fits its field");
  return value;
}

std::vector<TensorType> to_types(nb::handle records) {
  std::vector<TensorType> types;
  for (const nb::handle type : records) {
    const nb::object shape = type.attr("shape"), dtype = type.attr("dtype");
    types.push_back({*Like<Ints>{shape}, *Like<DType>{dtype}});
  }
  return types;
}

/// As far as bounds depend on it.
Plan to_plan(const PlanRecord& record) {
  Plan plan;
  for (const nb::handle step : expect_record(record.object, "Plan", "a Plan").attr("steps")) {
    plan.steps.push_back({.kernel = nb::str(step.attr("kernel")).c_str(),
                          .operands = to_types(step.attr("operands")),
                          .results = to_types(step.attr("results")),
                          .seconds = number<double>(step, "seconds"),
                          .flops = number<double>(step, "flops"),
                          .bytes = number<size_t>(step, "bytes")});
  }
  return plan;
}

Peaks to_peaks(const PeaksRecord& record) {
  const nb::handle given = expect_record(record.object, "Peaks", "Peaks");
  Peaks peaks{.launch_seconds = number<double>(given, "launch_seconds")};
  for (const nb::handle product : given.attr("products")) {
    const nb::object dtype = product.attr("dtype");
    peaks.products.push_back({*Like<DType>{dtype}, number<double>(product, "flops_per_second")});
  }
  for (const nb::handle size : given.attr("bandwidths"))
    peaks.bandwidths.push_back({number<size_t>(size, "bytes"), number<double>(size, "bytes_per_second")});
  return peaks;
}

}  // namespace

void bind_bounds(nb::module_& module) {
  COTAN_ENUM(module, Bottleneck, "The largest part of a step's bound.", Launch, Arithmetic, Memory);
  module.def(
      "measure_peaks",
      [](Like<Session> session, const PlanRecord& plan) { return without_gil(measure_peaks, *session, to_plan(plan)); },
      "session"_a, "plan"_a,
      "Times matmuls, copies and sums on the session's device, in the types and up to the sizes that the plan has.");
  module.def(
      "find_bounds",
      [](const PlanRecord& profile, const PeaksRecord& peaks) {
        return find_bounds(to_plan(profile), to_peaks(peaks));
      },
      "profile"_a, "peaks"_a, "How long each step had to take, and the steps that lose most time against that.");
}

}  // namespace bindings
