// Convolution and its adjoints. Each group is a matrix product, one of whose factors is the image seen through the
// window. A depthwise one has too little to share for that, and is computed directly.
#include "backends/webgpu/calls/calls.h"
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

// Forward, or for the input's gradient. An item is some channels of one place.
constexpr std::string_view kDepthwise = R"(
fn work_on(item: i32) {
  let channel = rest(item * kLanes, kGroups);
  var sums: Lanes;
  for (var tap = 0; tap < kTaps; tap++) {
    let place = PLACE_OF(quotient(item * kLanes, kGroups), tap);
    if (place < 0) { continue; }
    var values = image_get_lanes(place * kGroups + channel);
    for (var lane = 0; lane < kLanes; lane++) { sums[lane] += values[lane] * w_get((channel + lane) * kTaps + tap); }
  }
  deliver(0, item * kLanes, sums);
}
)";

// An item is one weight's sum over a share of the places. Neighbours have neighbouring channels.
constexpr std::string_view kDepthwiseWeights = R"(
fn work_on(item: i32) {
  let channel = rest(item, kGroups);
  let tap = item / kGroups % kTaps;
  let split = item / kGroups / kTaps;
  var sum = 0.0;
  for (var output = split * numbers.share; output < min((split + 1) * numbers.share, numbers.places); output++) {
    let input = input_of(output, tap);
    if (input >= 0) { sum += x_get(input * kGroups + channel) * dy_get(output * kGroups + channel); }
  }
  deliver(split, channel * kTaps + tap, Lanes(sum));
}
)";

struct Sizes {
  int64_t groups, fan_in, fan_out, taps;
  int64_t inputs, outputs;  ///< Places, in all samples.
};

void convolve_depthwise(Site& site, OpKind kind, const Sizes& sizes, Shader shader) {
  const int lanes = site.lanes_for(sizes.groups);
  shader.memory("image", site.operand(0), lanes).memory("w", site.operand(1));
  shader.define(replaced(kDepthwise, "PLACE_OF", kind == OpKind::Conv ? "input_of" : "output_of"));
  site.start_delivery(shader, lanes, 1);
  site.launch_each(std::move(shader), site.node().results[0].shape.element_count() / lanes);
  site.finish_delivery();
}

void find_depthwise_weights(Site& site, const Sizes& sizes, Shader shader) {
  constexpr int64_t kThreadsPerProcessor = 2048, kShortestShare = 64;
  const int64_t weights = sizes.groups * sizes.taps;
  const int64_t wanted = divide_up(site.abilities().processors * kThreadsPerProcessor, weights);
  const int64_t share = std::clamp(divide_up(sizes.outputs, wanted), kShortestShare, site.abilities().most_turns());
  const int64_t splits = divide_up(sizes.outputs, share);
  shader.memory("x", site.operand(0)).memory("dy", site.operand(1));
  shader.number("places", sizes.outputs).number("share", share).define(kDepthwiseWeights);
  site.start_delivery(shader, 1, splits);
  site.launch_each(std::move(shader), weights * splits);
  site.finish_delivery();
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
  if (sizes.fan_in > 1 || sizes.fan_out > 1)
    return multiply(site, as_product(site, kind, sizes), std::move(shader.define(kOffsets)));
  kind == OpKind::ConvBackwardWeight ? find_depthwise_weights(site, sizes, std::move(shader))
                                     : convolve_depthwise(site, kind, sizes, std::move(shader));
}

}  // namespace cotan::webgpu
