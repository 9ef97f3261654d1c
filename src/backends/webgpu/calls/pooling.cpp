// Pools, and the walk over a window that they share with convolution. A thread has some channels of one place.
#include "backends/webgpu/calls/calls.h"
#include "ops/window.h"

namespace cotan::webgpu {
namespace {

constexpr int kSpatialAxes = 3;  // fewer are filled up with axes of size 1

constexpr std::string_view kWindow = R"(
// Of numbers that are not negative, which is faster.
fn quotient(a: i32, b: i32) -> i32 { return i32(u32(a) / u32(b)); }
fn rest(a: i32, b: i32) -> i32 { return i32(u32(a) % u32(b)); }

const kTaps = kWindow.x * kWindow.y * kWindow.z;
const kInputArea = kInput.x * kInput.y * kInput.z;
const kOutputArea = kOutput.x * kOutput.y * kOutput.z;
fn coordinates(place: i32, sizes: vec3<i32>) -> vec3<i32> {
  let line = quotient(place, sizes.z);
  return vec3(rest(quotient(line, sizes.y), sizes.x), rest(line, sizes.y), rest(place, sizes.z));
}
fn place_at(sample: i32, at: vec3<i32>, sizes: vec3<i32>) -> i32 {
  let is_inside = all(vec3<u32>(at) < vec3<u32>(sizes));
  return select(-1, ((sample * sizes.x + at.x) * sizes.y + at.y) * sizes.z + at.z, is_inside);
}
fn input_at(output: vec3<i32>, tap: vec3<i32>) -> vec3<i32> { return output * kStride - kBefore + tap * kDilation; }
fn output_at(input: vec3<i32>, tap: vec3<i32>) -> vec3<i32> {
  let start = input + kBefore - tap * kDilation;
  let at = vec3(quotient(start.x, kStride.x), quotient(start.y, kStride.y), quotient(start.z, kStride.z));
  return select(vec3(-1), at, (at * kStride == start) & (start >= vec3(0)));
}
fn input_of(output: i32, tap: i32) -> i32 {
  return place_at(quotient(output, kOutputArea), input_at(coordinates(output, kOutput), coordinates(tap, kWindow)), kInput);
}
fn output_of(input: i32, tap: i32) -> i32 {
  return place_at(quotient(input, kInputArea), output_at(coordinates(input, kInput), coordinates(tap, kWindow)), kOutput);
}
)";

constexpr std::string_view kPool = R"(
fn work_on(item: i32) {
  let at = item * kLanes;
  var results: Values;
  var winners: Positions;
  for (var lane = 0; lane < kLanes; lane++) { winners[lane] = -1; }
  for (var tap = 0; tap < kTaps; tap++) {
    let input = input_of(quotient(at, kChannels), tap);
    if (input < 0) { continue; }
    var values = x_get_lanes(input * kChannels + rest(at, kChannels));
    for (var lane = 0; lane < kLanes; lane++) {
      if (kSums) {
        results[lane] += values[lane];
      } else if (winners[lane] < 0 || is_above_f32(values[lane], results[lane])) {
        results[lane] = values[lane];
        winners[lane] = rest(input, kInputArea);
      }
    }
  }
  STORES
}
)";

constexpr std::string_view kMaxPoolBackward = R"(
fn work_on(item: i32) {
  let input = quotient(item * kLanes, kChannels);
  var sums: Values;
  for (var tap = 0; tap < kTaps; tap++) {
    let output = output_of(input, tap);
    if (output < 0) { continue; }
    let at = output * kChannels + rest(item * kLanes, kChannels);
    var values = dy_get_lanes(at);
    var winners = positions_get_lanes(at);
    for (var lane = 0; lane < kLanes; lane++) {
      if (winners[lane] == rest(input, kInputArea)) { sums[lane] += values[lane]; }
    }
  }
  dx_put_lanes(item * kLanes, sums);
}
)";

}  // namespace

void define_window(Shader& shader, const WindowAttributes& window, const Shape& input, const Shape& output) {
  const auto define = [&](std::string_view name, Ints values, int64_t absent) {
    values.insert(values.begin(), kSpatialAxes - values.size(), absent);
    shader.define(fmt::format("const {} = vec3<i32>({}, {}, {});", name, values[0], values[1], values[2]));
  };
  define("kInput", spatial_shape(window, input).to_vector(), 1);
  define("kOutput", spatial_shape(window, output).to_vector(), 1);
  define("kWindow", window.window, 1);
  define("kStride", window.stride, 1);
  define("kDilation", window.dilation, 1);
  define("kBefore", window.before, 0);
  shader.define(kWindow);
}

void lower_pool(Site& site) {
  const Node& node = site.node();
  const bool is_backward = node.kind == OpKind::MaxPoolBackward;
  const Shape &from = site.view(0).shape, &to = node.results[0].shape;
  const int lanes = site.lanes_for(to[-1]);
  Shader shader;
  define_window(shader, attributes<WindowAttributes>(node), is_backward ? to : from, is_backward ? from : to);
  shader.constant("kChannels", to[-1]).constant("kLanes", lanes).flag("kSums", node.kind == OpKind::WindowSum);
  shader.define(fmt::format("alias Values = {};\nalias Positions = {};", lanes_type(DType::F32, lanes),
                            lanes_type(DType::I32, lanes)));
  if (is_backward) {
    shader.memory("positions", site.operand(0), lanes).memory("dy", site.operand(1), lanes);
    shader.memory("dx", site.result(), lanes).define(kMaxPoolBackward);
  } else {
    std::string stores;
    for (size_t index = 0; index < node.results.size(); ++index) {
      if (!site.has_result(index)) continue;
      const bool is_values = is_float(node.results[index].dtype);
      shader.memory(is_values ? "y" : "positions", site.result(index), lanes);
      stores += is_values ? "y_put_lanes(at, results); " : "positions_put_lanes(at, winners); ";
    }
    shader.memory("x", site.operand(0), lanes).define(replaced(kPool, "STORES", stores));
  }
  site.launch_each(std::move(shader), to.element_count() / lanes);
}

}  // namespace cotan::webgpu
