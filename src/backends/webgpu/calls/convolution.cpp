// Convolution and its adjoints. Each group is a matrix product, one of whose factors is the image seen through the
// window.
#include "backends/webgpu/calls/calls.h"
#include "backends/webgpu/calls/depthwise.h"
#include "backends/webgpu/calls/product.h"
#include "codegen/rewrites.h"

namespace cotan::webgpu {
namespace {

// A group has `kFanIn` channels of x and `kFanOut` of y. A `term` counts the taps, and within each those channels.
constexpr std::string_view kOffsets = R"(
fn x_at(group: i32, output: i32, term: i32) -> i32 {
  let input = input_of(output, quotient(term, kFanIn));
  return select(-1, (input * kGroups + group) * kFanIn + rest(term, kFanIn), input >= 0);
}
fn y_at(group: i32, input: i32, term: i32) -> i32 {
  let output = output_of(input, quotient(term, kFanOut));
  return select(-1, (output * kGroups + group) * kFanOut + rest(term, kFanOut), output >= 0);
}
fn turned_weight_at(group: i32, channel: i32, term: i32) -> i32 {
  return ((group * kFanOut + rest(term, kFanOut)) * kTaps + quotient(term, kFanOut)) * kFanIn + channel;
}
)";

// With a stride of s, an input meets only every s-th tap. So the inputs that lie s apart, a phase, are a product of
// their own, with just those taps. A batch counts the groups, and within each the phases.
constexpr std::string_view kPhases = R"(
const kPhaseCount = kStride.x * kStride.y * kStride.z;
const kPhaseInput = (kInput + kStride - 1) / kStride;
const kPhaseArea = kPhaseInput.x * kPhaseInput.y * kPhaseInput.z;
const kPhaseWindow = (kWindow + kStride - 1) / kStride;
const kBeforeRest = (kBefore % kStride + kStride) % kStride;
fn padded_phase(batch: i32) -> vec3<u32> { return vec3<u32>(coordinates(batch, kStride) + kBeforeRest); }
fn phase_tap(batch: i32, term: i32) -> i32 {
  let first = vec3<i32>(padded_phase(batch) % vec3<u32>(kStride));
  return place_at(0, first + coordinates(quotient(term, kFanOut), kPhaseWindow) * kStride, kWindow);
}
fn phase_y_at(batch: i32, row: i32, term: i32) -> i32 {
  let shift = (kBefore - kBeforeRest) / kStride + vec3<i32>(padded_phase(batch) / vec3<u32>(kStride));
  let at = coordinates(row, kPhaseInput) + shift - coordinates(quotient(term, kFanOut), kPhaseWindow);
  let output = place_at(quotient(row, kPhaseArea), at, kOutput);
  let offset = (output * kGroups + quotient(batch, kPhaseCount)) * kFanOut + rest(term, kFanOut);
  return select(-1, offset, output >= 0 && phase_tap(batch, term) >= 0);
}
fn phase_weight_at(batch: i32, channel: i32, term: i32) -> i32 {
  let tap = phase_tap(batch, term);
  return select(-1, turned_weight_at(quotient(batch, kPhaseCount), channel, tap * kFanOut + rest(term, kFanOut)), tap >= 0);
}
fn start_of_row(batch: i32, row: i32) -> i32 {
  let input = place_at(quotient(row, kPhaseArea), coordinates(row, kPhaseInput) * kStride + coordinates(batch, kStride), kInput);
  return select(-1, (input * kGroups + quotient(batch, kPhaseCount)) * kFanIn, input >= 0);
}
)";

struct Sizes {
  int64_t groups, fan_in, fan_out, taps;
  int64_t inputs, outputs;  ///< Places, in all samples.
};

bool has_phases(const WindowAttributes& window, const Shape& x) {
  for (int axis = 0; axis < window.spatial_rank(); ++axis)
    if (window.dilation[axis] > 1 || window.stride[axis] > std::min(window.window[axis], x[1 + axis])) return false;
  return std::ranges::max(window.stride) > 1;
}

/// For the input's gradient.
Product in_phases(const Site& site, const WindowAttributes& window, const Shape& x, const Sizes& sizes) {
  Product product{
      .batches = sizes.groups,
      .rows = x[0],
      .columns = sizes.fan_in,
      .depth = sizes.fan_out,
      .left = {site.operand(0), "return phase_y_at(batch, outer, depth);", true, sizes.fan_out % 4 == 0, true},
      .right = {site.operand(1), "return phase_weight_at(batch, outer, depth);", false, sizes.fan_in % 4 == 0, true}};
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    product.batches *= window.stride[axis];
    product.rows *= divide_up(x[1 + axis], window.stride[axis]);
    product.depth *= divide_up(window.window[axis], window.stride[axis]);
  }
  return product;
}

Product as_product(const Site& site, OpKind kind, const Sizes& sizes) {
  const auto [groups, fan_in, fan_out, taps, inputs, outputs] = sizes;
  const Memory first = site.operand(0), second = site.operand(1);
  const bool in_fours = fan_in % 4 == 0, out_fours = fan_out % 4 == 0;
  if (kind == OpKind::Conv) {
    return {
        .batches = groups,
        .rows = outputs,
        .columns = fan_out,
        .depth = taps * fan_in,
        .left = {first, "return x_at(batch, outer, depth);", true, in_fours, true},
        .right = {second, "return (batch * kFanOut + outer) * kTaps * kFanIn + depth;", true, taps * fan_in % 4 == 0},
        .batch_stride = fan_out,
        .row_stride = groups * fan_out};
  }
  if (kind == OpKind::ConvBackwardInput) {
    return {.batches = groups,
            .rows = inputs,
            .columns = fan_in,
            .depth = taps * fan_out,
            .left = {first, "return y_at(batch, outer, depth);", true, out_fours, true},
            .right = {second, "return turned_weight_at(batch, outer, depth);", false, in_fours},
            .batch_stride = fan_in,
            .row_stride = groups * fan_in};
  }
  return {.batches = groups,
          .rows = fan_out,
          .columns = taps * fan_in,
          .depth = outputs,
          .left = {second, "return (depth * kGroups + batch) * kFanOut + outer;", false, out_fours},
          .right = {first, "return x_at(batch, depth, outer);", false, in_fours, true},
          .batch_stride = fan_out * taps * fan_in,
          .row_stride = taps * fan_in};
}

}  // namespace

void lower_convolution(Site& site) {
  const auto& [kind, window] = attributes<ConvolutionAttributes>(site.node());
  const Shape &first = site.view(0).shape, &second = site.view(1).shape, &result = site.node().results[0].shape;
  const Shape& x = kind == OpKind::ConvBackwardInput ? result : first;
  const Shape& y = kind == OpKind::Conv ? result : (kind == OpKind::ConvBackwardInput ? first : second);
  const Sizes sizes{.groups = window.groups,
                    .fan_in = x[-1] / window.groups,
                    .fan_out = y[-1] / window.groups,
                    .taps = Shape(window.window).element_count(),
                    .inputs = x.element_count() / x[-1],
                    .outputs = y.element_count() / y[-1]};
  Shader shader;
  define_window(shader, window, x, y);
  shader.constant("kGroups", sizes.groups).constant("kFanIn", sizes.fan_in).constant("kFanOut", sizes.fan_out);
  if (is_depthwise(window, x, y)) return lower_depthwise(site, std::move(shader));
  shader.define(kOffsets);
  if (kind == OpKind::ConvBackwardInput && has_phases(window, x))
    return multiply(site, in_phases(site, window, x, sizes), std::move(shader.define(kPhases)));
  multiply(site, as_product(site, kind, sizes), std::move(shader));
}

}  // namespace cotan::webgpu
