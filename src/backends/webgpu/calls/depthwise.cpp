// A thread has a vector of channels, and a run of neighbours along the last spatial axis: of places in the forward pass
// and the input's gradient, and of taps in the weights' gradient. So each load of one factor serves a whole run.
#include "backends/webgpu/calls/depthwise.h"

#include <bit>

#include "codegen/rewrites.h"
#include "ops/rewrite.h"

namespace cotan::webgpu {
namespace {

// From the image of size `kFrom` to that of size `kTo`.
constexpr std::string_view kConvolve = R"(
const kRunsInLine = (kTo.z + kRun - 1) / kRun;
fn work_on(item: i32) {
  let channel = rest(item * kLanes, kGroups);
  let run = quotient(item * kLanes, kGroups);
  let start = coordinates(run, vec3(kTo.xy, kRunsInLine)) * vec3(1, 1, kRun);
  let sample = quotient(run, kTo.x * kTo.y * kRunsInLine);
  var sums: array<Lanes, kRun>;
  for (var row = 0; row < kWindow.x * kWindow.y; row++) {
    for (var along = 0; along < kWindow.z; along++) {
      let tap = vec3(quotient(row, kWindow.y), rest(row, kWindow.y), along);
      var weights = w_get_lanes((row * kWindow.z + along) * kGroups + channel);
EACH_PRODUCT    }
  }
  // Only this copy is indexed by a variable, so the sums stay in registers.
  var own = array(EACH_SUM);
  for (var next = 0; next < min(kRun, kTo.z - start.z); next++) {
    deliver(0, (place_at(sample, start, kTo) + next) * kGroups + channel, own[next]);
  }
}
)";
constexpr std::string_view kImageProduct =
    "      sums[#] = plus_product(sums[#], weights, place_at(sample, joined_at(start + vec3(0, 0, #), tap), kFrom), "
    "channel);\n";

// A group has `kWidth` vectors of channels, one run of taps and a share of the places, which its teams take in turn.
constexpr std::string_view kWeights = R"(
const kRunsInLine = (kWindow.z + kRun - 1) / kRun;
const kRuns = kWindow.x * kWindow.y * kRunsInLine;
const kBlocks = (kGroups + kWidth * kVector - 1) / (kWidth * kVector);
const kTeams = 256 / kWidth;
fn work(thread: i32, group: i32) {
  let start = coordinates(group % kRuns, vec3(kWindow.xy, kRunsInLine)) * vec3(1, 1, kRun);
  let channel = (group / kRuns % kBlocks * kWidth + thread % kWidth) * kVector;
  let split = group / kRuns / kBlocks;
  let end = select(0, min((split + 1) * numbers.share, numbers.places), channel < kGroups);
  var sums: array<Vector, kRun>;
  for (var output = split * numbers.share + thread / kWidth; output < end; output += kTeams) {
    let sample = quotient(output, kOutputArea);
    let at = coordinates(output, kOutput);
    var dy = dy_get_lanes(output * kGroups + channel);
EACH_PRODUCT  }
  var own = array(EACH_SUM);
  for (var next = 0; next < min(kRun, kWindow.z - start.z); next++) {
    for (var lane = 0; lane < kVector; lane++) {
      let sum = combine_add_f32(own[next][lane], thread, kTeams, kWidth);
      if (thread < kWidth && channel < kGroups) { deliver(split, (channel + lane) * kTaps + place_at(0, start, kWindow) + next, Lanes(sum)); }
    }
  }
}
)";
constexpr std::string_view kWeightProduct =
    "    sums[#] = plus_product(sums[#], dy, place_at(sample, input_at(at, start + vec3(0, 0, #)), kInput), "
    "channel);\n";

// The load does not wait for a branch, and neighbours in a run can share it.
constexpr std::string_view kProduct = R"(
fn plus_product(sums: Vector, factors: Vector, place: i32, channel: i32) -> Vector {
  let values = image_get_lanes(max(place, 0) * kGroups + channel);
  PLUS
}
)";
constexpr std::string_view kPlusVector = "return select(sums, sums + values * factors, place >= 0);";
constexpr std::string_view kPlusElement =
    "return Vector(select(sums[0], sums[0] + values[0] * factors[0], place >= 0));";

constexpr int64_t kMostPlacesInRun = 4, kMostTapsInRun = 8;

std::string unrolled(std::string_view kernel, std::string_view product, int64_t run) {
  return replaced(replaced(kernel, "EACH_PRODUCT", numbered(product, run)), "EACH_SUM", numbered("sums[#], ", run));
}

void define_image(Shader& shader, const Memory& image, int lanes) {
  shader.memory("image", image, lanes).define(fmt::format("alias Vector = {};", lanes_type(image.dtype, lanes)));
  shader.define(replaced(kProduct, "PLUS", lanes > 1 ? kPlusVector : kPlusElement));
}

void convolve(Site& site, const WindowAttributes& window, bool is_forward, Shader shader) {
  const Shape& to = site.node().results[0].shape;
  const int lanes = site.lanes_for(to[-1]);
  // Strided windows share few inputs, and a run would only spread a group's loads.
  const int64_t run = is_forward && window.stride.back() > 1 ? 1 : std::min(kMostPlacesInRun, to[-2]);
  define_image(shader, site.operand(0), lanes);
  shader.memory("w", site.operand(1), lanes).constant("kRun", run);
  shader.define(is_forward ? "const kFrom = kInput;\nconst kTo = kOutput;"
                           : "const kFrom = kOutput;\nconst kTo = kInput;");
  const std::string product = replaced(kImageProduct, "joined_at", is_forward ? "input_at" : "output_at");
  shader.define(unrolled(kConvolve, product, run));
  site.start_delivery(shader, lanes, 1);
  site.launch_each(std::move(shader), to.element_count() / to[-2] / lanes * divide_up(to[-2], run));
  site.finish_delivery();
}

void find_weights(Site& site, const WindowAttributes& window, Shader shader) {
  constexpr int64_t kChannelsInLine = 32;  // of the cache
  constexpr int64_t kGroupsPerProcessor = 8, kFewestTurns = 8;
  constexpr int64_t kMostSplits = 128;  // one thread adds up each weight's
  const Shape& dy = site.view(1).shape;
  const int64_t channels = dy[-1], places = dy.element_count() / channels, line = window.window.back();
  const int lanes = channels % 4 == 0 ? 4 : 1;
  const int64_t width = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(channels, kChannelsInLine) / lanes));
  const int64_t teams = kGroupSize / width, runs_in_line = divide_up(line, kMostTapsInRun);
  const int64_t run = divide_up(line, runs_in_line);
  const int64_t blocks =
      Shape(window.window).element_count() / line * divide_up(line, run) * divide_up(channels, width * lanes);
  const int64_t wanted = std::min(divide_up(kGroupsPerProcessor * site.abilities().processors, blocks), kMostSplits);
  const int64_t share =
      teams * std::clamp(divide_up(places, wanted * teams), kFewestTurns, site.abilities().most_turns());
  const int64_t splits = divide_up(places, share);

  define_image(shader, site.operand(0), lanes);
  shader.memory("dy", site.operand(1), lanes).number("places", places).number("share", share);
  shader.constant("kRun", run).constant("kWidth", width).constant("kVector", lanes);
  shader.define(unrolled(kWeights, kWeightProduct, run));
  site.start_delivery(shader, 1, splits);
  site.launch(std::move(shader), blocks * splits, kGroupSize);
  site.finish_delivery();
}

}  // namespace

Graph turn_depthwise_weights(const Graph& graph) {
  WeightCopies copies(0);
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    const auto* convolution = find_attributes<ConvolutionAttributes>(op.node);
    if (!convolution || convolution->kind == OpKind::ConvBackwardWeight ||
        !is_depthwise(convolution->window, op[0].shape(), op.type().shape))
      return {};
    Node node = op.node;
    node.operands = {op[0].id(), copies.of(op[1]).id()};
    return append(op.graph, std::move(node));
  });
}

void lower_depthwise(Site& site, Shader shader) {
  const auto& [kind, window] = attributes<ConvolutionAttributes>(site.node());
  kind == OpKind::ConvBackwardWeight ? find_weights(site, window, std::move(shader))
                                     : convolve(site, window, kind == OpKind::Conv, std::move(shader));
}

}  // namespace cotan::webgpu
