// The ops that work along whole lines of one axis: arg-reductions, cumulative sum, sort and scatter.
#include "backends/webgpu/calls/calls.h"
#include "ir/elements.h"

namespace cotan::webgpu {
namespace {

constexpr std::string_view kLines = R"(
fn start_of(line: i32) -> i32 { return line / numbers.step * numbers.length * numbers.step + line % numbers.step; }
fn line_of(thread: i32, group: i32) -> i32 { return group * (256 / kTeam) + thread / kTeam; }
)";

constexpr std::string_view kArgReduction = R"(
var<workgroup> places: array<i32, 256>;
fn displaces(a: $T, b: $T) -> bool { return select(is_below_$(a, b), is_above_$(a, b), kWantsMax); }
fn work(thread: i32, group: i32) {
  let line = line_of(thread, group);
  let start = start_of(min(line, numbers.lines - 1));
  var best = x_get(start);
  var place = 0;
  for (var at = thread % kTeam; at < numbers.length; at += kTeam) {
    let value = x_get(start + at * numbers.step);
    if (displaces(value, best)) { best = value; place = at; }
  }
  post_$(thread, best);
  places[thread] = place;
  workgroupBarrier();
  if (thread % kTeam != 0 || line >= numbers.lines) { return; }
  for (var other = thread + 1; other < thread + kTeam; other++) {
    let value = posted_$(other);
    if (displaces(value, best) || (!displaces(best, value) && places[other] < place)) {
      best = value;
      place = places[other];
    }
  }
  result_put(line, I64(place));
}
)";

// Each member sums a piece of the line from zero, so that a long line does not lose its small terms.
constexpr std::string_view kCumSum = R"(
fn work(thread: i32, group: i32) {
  let line = line_of(thread, group);
  let start = start_of(line);
  let piece = (numbers.length + kTeam - 1) / kTeam;
  let first = thread % kTeam * piece;
  let end = select(0, min(first + piece, numbers.length), line < numbers.lines);
  var before: $T;
  if (kTeam > 1) {
    var total: $T;
    for (var at = first; at < end; at++) { total = add_$(total, x_get(start + at * numbers.step)); }
    post_$(thread, total);
    workgroupBarrier();
    for (var other = thread - thread % kTeam; other < thread; other++) { before = add_$(before, posted_$(other)); }
  }
  var sum: $T;
  for (var at = first; at < end; at++) {
    sum = add_$(sum, x_get(start + at * numbers.step));
    result_put(start + at * numbers.step, add_$(before, sum));
  }
}
)";

// One round of a merge sort. Each element finds its new place by a search in the run that its own is merged with.
constexpr std::string_view kMergeRuns = R"(
fn precedes(a: $T, b: $T) -> bool { return select(is_above_$(b, a), is_above_$(a, b), kDescends); }
fn index_at(start: i32, place: i32) -> i32 {
  if (numbers.run == 1) { return place; }
  return i32(order_get(start + place * numbers.step));
}
fn value_at(start: i32, place: i32) -> $T { return x_get(start + index_at(start, place) * numbers.step); }
fn work_on(item: i32) {
  let start = start_of(item / numbers.length);
  let at = item % numbers.length;
  let is_second = at / numbers.run % 2 == 1;
  let pair = at - at % (2 * numbers.run);
  let other = select(pair + numbers.run, pair, is_second);
  let own = value_at(start, at);
  var low = other;
  var high = min(other + numbers.run, numbers.length);
  while (low < high) {
    let middle = (low + high) / 2;
    let value = value_at(start, middle);
    if (select(precedes(value, own), !precedes(own, value), is_second)) { low = middle + 1; } else { high = middle; }
  }
  merged_put(start + (pair + at % numbers.run + low - other) * numbers.step, I64(index_at(start, at)));
}
)";

constexpr std::string_view kScatter = R"(
fn scatter(at: i32) {
  let index = widened(I64(indices_get(index_offset(at))));
  if (index < I64(select(0, -numbers.size, kWraps)) || index >= I64(numbers.size)) {
    report_index(numbers.lookup, index);
    return;
  }
  let entry = i32(index) + select(0, numbers.size, index < I64());
  let place = (at / numbers.step / numbers.length * numbers.size + entry) * numbers.step + at % numbers.step;
  update(place, updates_get(at));
}
)";

// Sums of one word take a thread for each update.
constexpr std::string_view kScatterAtOnce = R"(
fn update(place: i32, value: $T) { result_add(place, value); }
fn work_on(item: i32) { scatter(item); }
)";

// Otherwise a thread takes a line, in order.
constexpr std::string_view kScatterInOrder = R"(
fn replace_$(old: $T, value: $T) -> $T { return value; }
fn update(place: i32, value: $T) { result_put(place, MODE_$(result_get(place), value)); }
fn work_on(item: i32) {
  for (var turn = numbers.first; turn < numbers.end; turn++) { scatter(start_of(item) + turn * numbers.step); }
}
)";

struct Lines {
  Lines(const Shape& shape, int64_t axis) : split(split_at(shape, axis)) {}

  int64_t count() const { return split.outer * split.inner; }
  /// Threads share a long line, unless neighbouring lines are so many and so close that they fill their loads.
  int team() const {
    constexpr int kSmallTeam = 32, kLongLine = 2048;
    if (split.length >= kLongLine) return kGroupSize;
    return split.length >= kSmallTeam && split.inner < kSmallTeam ? kSmallTeam : 1;
  }
  Shader shader() const {
    Shader result;
    result.number("lines", count()).number("length", split.length).number("step", split.inner).define(kLines);
    return result;
  }

  AxisSplit split;
};

void launch_by_teams(Site& site, const std::string& kernel) {
  const Lines lines(site.view(0).shape, attributes<AxisAttributes>(site.node()).axis);
  Shader shader = lines.shader();
  shader.memory("x", site.operand(0)).memory("result", site.result()).constant("kTeam", lines.team());
  shader.define(for_type(kernel, site.operand(0).dtype));
  site.launch(std::move(shader), divide_up(lines.count(), kGroupSize / lines.team()), kGroupSize);
}

}  // namespace

void lower_arg_reduction(Site& site) {
  launch_by_teams(site, fmt::format("const kWantsMax = {};{}", site.node().kind == OpKind::ArgMax, kArgReduction));
}

void lower_cumsum(Site& site) { launch_by_teams(site, std::string(kCumSum)); }

void lower_argsort(Site& site) {
  const auto& [axis, descending] = attributes<SortAttributes>(site.node());
  const Lines lines(site.view(0).shape, axis);
  Shader shader = lines.shader();
  shader.memory("x", site.operand(0)).flag("kDescends", descending).define(for_type(kMergeRuns, site.operand(0).dtype));
  const int rounds = std::max<int>(std::bit_width<uint64_t>(lines.split.length - 1), 1);
  const Memory orders[] = {site.result(), site.scratch(site.node().results[0])};  // the last round writes the first
  for (int round = 0; round < rounds; ++round) {
    const int written = (rounds - 1 - round) % 2;
    shader.memory("order", orders[1 - written]).memory("merged", orders[written]).number("run", int64_t{1} << round);
    site.launch_each(shader, lines.count() * lines.split.length);
  }
}

void lower_scatter(Site& site) {
  const auto& [axis, wraps, mode] = attributes<IndexAttributes>(site.node());
  const auto& [shape, dtype] = site.node().results[0];
  site.keep_operand(0);

  const Shape& updates = site.view(2).shape;
  const Lines lines(updates, axis);
  Shader shader = lines.shader();
  shader.memory("indices", site.operand(1)).memory("updates", site.operand(2)).memory("result", site.result());
  shader.number("size", shape[axis]).number("lookup", site.index_check(describe_node(site.node()), shape[axis]));
  shader.flag("kWraps", wraps).define(kScatter);
  shader.define(fmt::format("fn index_offset(at: i32) -> i32 {{ return {}; }}",
                            offset_in(broadcast(site.view(1), updates), "at")));
  if (mode == ScatterMode::Add && size_of(dtype) == sizeof(uint32_t))
    return site.launch_each(shader.define(for_type(kScatterAtOnce, dtype)), updates.element_count());

  constexpr const char* kModes[] = {"replace", "add", "mul", "max", "min"};
  shader.define(for_type(replaced(kScatterInOrder, "MODE", kModes[static_cast<int>(mode)]), dtype));
  const int64_t most = site.abilities().most_turns();
  for (int64_t first = 0; first < lines.split.length; first += most)
    site.launch_each(shader.number("first", first).number("end", std::min(first + most, lines.split.length)),
                     lines.count());
}

}  // namespace cotan::webgpu
