// A build costs the same at any size, so sizes that could never be run can be probed. The exception is a builder that
// makes tables or unrolls loops, which is watched for.
#include "formats/onnx/export/probes.h"

#include <bit>
#include <cmath>
#include <ctime>
#include <deque>
#include <numeric>
#include <ranges>

#include "ops/attributes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kLargeLength = 600;
constexpr int64_t kLongestKept = 5000;  // of the leaps, beside the last: those between tell nothing more
constexpr int64_t kLongestSwept = 1 << 14;
constexpr size_t kSweepNodes = 120000;  // in all samples of a sweep
constexpr size_t kLeastSwept = 5;       // lengths for each move
constexpr size_t kCornerNodes = 60000;  // in all builds for corners, beyond which only those that cover each pair go on
/// What the short moves of a corner are held at, the most telling first. Only a cache is held at 0.
constexpr int64_t kShortLengths[] = {1, 2, 0, 3, 4, 8, 16};
constexpr int64_t kLongestInCorner = 1 << 17;

// How much more than the base a build may take.
constexpr double kMostExtraBytes = 128 << 20;
constexpr double kMostCornerBytes = 8 << 20;  // less, since there are many
/// Time differs from run to run, so it must not decide anything at the lengths that matter most.
double most_extra_seconds(int64_t length) {
  if (length <= kLongestKept) return 8;
  return length < kLongestUsual ? 1 : 0.05;
}

double seconds_now() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

double bytes_of(const Graph& graph) {
  constexpr double kNodeBytes = 2048;  // with the copies that exporting makes
  double bytes = kNodeBytes * graph.nodes().size();
  for (const Node& node : graph.nodes()) {
    if (node.kind == OpKind::Constant) bytes += node.results[0].byte_count();
  }
  return bytes;
}

/// By how much the length can be multiplied next, if the cost grows with its square. 1 for not at all.
int64_t next_leap(const BuildCost& base, const BuildCost& last, int64_t length, double most_bytes) {
  const double extra_seconds = last.seconds > 2 * base.seconds ? last.seconds - base.seconds : 0;  // or it is noise
  const double used = std::max((last.bytes - base.bytes) / most_bytes, extra_seconds / most_extra_seconds(length));
  if (used * 16 <= 1) return 4;
  return used * 4 <= 1 ? 2 : 1;
}

/// By how much the lengths may be multiplied in all. Writing repeats a weight along an input's leading axes, and that
/// too must stay within the elements that a shape can count.
int64_t most_growth(const Graph& base) {
  return std::max<int64_t>((int64_t{1} << 46) / std::max(most_elements(base), int64_t{1} << 10), 1);
}

/// The whole numbers in a graph's constants, windows and fixed sizes, which its builder may also compare a length with.
Ints numbers_in(const Graph& graph) {
  std::set<int64_t> numbers;
  for (const Node& node : graph.nodes()) {
    if (const auto* fill = find_attributes<FillAttributes>(node)) {
      const double value = std::abs(fill->value.as<double>());
      if (value <= kLongestSwept && value == std::round(value)) numbers.insert(std::llround(value));
    }
    if (const auto* window = find_attributes<WindowAttributes>(node))
      numbers.insert(window->window.begin(), window->window.end());
    if (const auto* attention = find_attributes<AttentionAttributes>(node)) numbers.insert(attention->left.value_or(0));
    if (node.operands.empty()) numbers.insert(node.results[0].shape.begin(), node.results[0].shape.end());
  }
  return {numbers.begin(), numbers.end()};
}

/// The most telling come first.
Ints sweep_lengths(const Graph& graph) {
  Ints lengths = {4, 8, 16, 32, 33};
  for (const int64_t number : numbers_in(graph)) lengths.insert(lengths.end(), {number, number + 1});
  for (const int64_t round : {64, 128, 256, 512, 1024, 100, 1000}) lengths.insert(lengths.end(), {round, round + 1});
  for (int64_t length = 5; length < 64; ++length) lengths.push_back(length);
  for (int64_t length = 71; length < 1000; length += length / 6) lengths.push_back(length);
  return lengths;
}

/// Whether an input is joined to something along this axis, as a cache is, which then may well be empty.
bool is_joined(const Sampler& sampler, const Graph& graph, size_t axis) {
  const Sampler::Axis& place = sampler.axes()[axis];
  const ValueId input = graph.find(sampler.inputs()[place.input].name).id();
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return node.kind == OpKind::Concat && attributes<AxisAttributes>(node).axis == place.index &&
           std::ranges::count(node.operands, input) > 0;
  });
}

/// A threshold's term, by a move's length, at points that differ in nothing else.
using Line = std::map<int64_t, int64_t>;

/// The length at which the term should have this value, if that lies between two points.
std::optional<int64_t> length_for(const Line& line, int64_t value) {
  const auto is_between = [&](const auto& a, const auto& b) {
    return std::min(a.second, b.second) < value && value < std::max(a.second, b.second);
  };
  const auto low = std::ranges::adjacent_find(line, is_between);
  if (low == line.end()) return std::nullopt;
  const auto high = std::next(low);
  const double share = static_cast<double>(value - low->second) / static_cast<double>(high->second - low->second);
  return low->first + std::llround(share * (high->first - low->first));
}

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): a model must always give the same file
Probes::Probes(Sampler& sampler, const Domain& domain) : sampler_(sampler), domain_(domain) {
  for (const Move& move : domain.moves) {
    const int64_t length = move.length_at(domain.base.sizes);
    reaches_.push_back({length, length});
  }
  const double start = seconds_now();
  sampler.build(domain.base.sizes);
  base_cost_ = {bytes_of(domain.base.graph), seconds_now() - start};
}

std::optional<Sample> Probes::build(const Move& move, const Point& from, int64_t length) {
  std::optional<Sample> sample = sampler_.build(move.with_length(from, length));
  const int64_t missing = ((move.length_at(domain_.base.sizes) - length) % move.unit + move.unit) % move.unit;
  return sample || missing == 0 ? std::move(sample) : sampler_.build(move.with_length(from, length + missing));
}

void Probes::add(std::optional<Sample> sample, Samples& samples) {
  if (sample && given_.insert(sample->sizes).second) samples.push_back(std::move(*sample));
}

void Probes::add_along(size_t move, const Point& from, int64_t length, Samples& samples) {
  const Move& along = domain_.moves[move];
  if (length < 1 || given_.contains(along.with_length(from, length))) return;
  if (length <= reaches_[move].most || !cut_short_at(move)) add(build(along, from, length), samples);
}

int64_t Probes::find_edge(const Move& move, int64_t accepted, int64_t refused) {
  while (const int64_t half = (refused - accepted) / move.unit / 2 * move.unit) {
    const int64_t middle = accepted + half;
    (sampler_.build(move.with_length(domain_.base.sizes, middle)) ? accepted : refused) = middle;
  }
  return accepted;
}

void Probes::climb(size_t move, int64_t longest, Samples& samples) {
  const Move& along = domain_.moves[move];
  Reach& reach = reaches_[move];
  std::optional<Sample> last;
  while (reach.leap > 1 && reach.most + along.unit <= longest) {
    // Odd lengths show what a stride leaves over, but only round ones stay exact in a model's own f32 arithmetic.
    const bool is_usual = reach.most < kLongestUsual;
    const int64_t length = std::min(reach.most * reach.leap + is_usual, longest);
    const double start = seconds_now();
    std::optional<Sample> sample = build(along, domain_.base.sizes, length);
    if (!sample) {
      reach.leap = 0;
      if (!is_usual) break;
      reach.most = find_edge(along, reach.most, length + along.unit - 1);
      last = build(along, domain_.base.sizes, reach.most);
      break;
    }
    reach.most = along.length_at(sample->sizes);
    reach.leap = next_leap(base_cost_, {bytes_of(sample->graph), seconds_now() - start}, reach.most, kMostExtraBytes);
    if (reach.most <= kLongestKept) {
      add(std::move(sample), samples);
    } else {
      last = std::move(sample);
    }
  }
  add(std::move(last), samples);
}

Samples Probes::far(int64_t longest) {
  Samples samples;
  const int64_t growth = most_growth(domain_.base.graph);
  for (size_t move = 0; move < reaches_.size(); ++move) {
    const int64_t length = std::max<int64_t>(domain_.moves[move].length_at(domain_.base.sizes), 1);
    climb(move, std::min<int64_t>(longest, std::bit_floor<uint64_t>(length * growth)), samples);
  }
  return samples;
}

Sample Probes::large() {
  Sample sample = domain_.base;
  for (size_t move = 0; move < reaches_.size(); ++move) {
    const int64_t length = kLargeLength + 3 * domain_.moves[move].length_at(domain_.base.sizes);
    const bool has_room = length < reaches_[move].most;
    if (std::optional<Sample> next = has_room ? build(domain_.moves[move], sample.sizes, length) : std::nullopt)
      sample = std::move(*next);
  }
  given_.insert(sample.sizes);
  return sample;
}

Samples Probes::near() {
  Samples samples;
  add(domain_.base, samples);
  for (size_t move = 0; move < reaches_.size(); ++move) {
    const Move& along = domain_.moves[move];
    const int64_t length = along.length_at(domain_.base.sizes);
    const bool takes_one = sampler_.build(along.with_length(domain_.base.sizes, 1)).has_value();
    const int64_t least = reaches_[move].least = takes_one ? 1 : find_edge(along, length, 1 - along.unit);
    for (const int64_t other : {least, least + 1, least + 2, length + 1})
      add_along(move, domain_.base.sizes, other, samples);
    reaches_[move].may_be_empty =
        std::ranges::any_of(along.axes, [&](size_t axis) { return is_joined(sampler_, domain_.base.graph, axis); });
    if (reaches_[move].may_be_empty) add(sampler_.build(along.with_length(domain_.base.sizes, 0)), samples);
  }
  return samples;
}

Samples Probes::sweep() {
  const Ints lengths = sweep_lengths(domain_.base.graph);
  const size_t each = kSweepNodes / (domain_.base.graph.nodes().size() * std::max<size_t>(reaches_.size(), 1));
  Samples samples;
  for (size_t move = 0; move < reaches_.size(); ++move) {
    const size_t before = samples.size();
    for (const int64_t length : lengths) {
      if (samples.size() - before >= std::max(each, kLeastSwept)) break;
      if (length >= reaches_[move].least && length <= reaches_[move].most)
        add_along(move, domain_.base.sizes, length, samples);
    }
  }
  return samples;
}

Samples Probes::mixed(int count) {
  Samples samples;
  const auto add_with = [&](const std::function<int64_t(const Reach&)>& choose) {
    Point sizes = domain_.base.sizes;
    for (size_t move = 0; move < reaches_.size(); ++move) {
      const Reach& reach = reaches_[move];
      const int64_t length = std::clamp(choose(reach), reach.least, reach.most);
      sizes = domain_.moves[move].with_length(sizes, length - (length - reach.least) % domain_.moves[move].unit);
    }
    if (!given_.contains(sizes)) add(sampler_.build(sizes), samples);
  };
  for (const int64_t length : {1, 2, 64}) add_with([&](const Reach&) { return length; });
  for (int i = 0; i < count; ++i)
    add_with([&](const Reach& reach) { return reach.least + random_() % (i % 2 ? 90 : 9); });
  return samples;
}

Point Probes::shortened(const Moves& but, int64_t length) {
  Point sizes = domain_.base.sizes;
  for (size_t move = 0; move < reaches_.size(); ++move) {
    if (std::ranges::count(but, move) > 0) continue;
    const Reach& reach = reaches_[move];
    const int64_t allowed = length == 0 && reach.may_be_empty ? 0 : std::max(length, reach.least);
    if (const std::optional<Sample> sample = build(domain_.moves[move], sizes, allowed)) sizes = sample->sizes;
  }
  return sizes;
}

void Probes::climb_together(const Moves& moves, Point sizes, Samples& samples) {
  std::optional<Sample> last;
  int64_t leap = 4;
  auto growth_left = static_cast<double>(most_growth(domain_.base.graph));
  // They take turns, so that no step costs more than a leap of one move does.
  for (std::deque<size_t> turns(moves.begin(), moves.end()); !turns.empty() && leap > 1; turns.pop_front()) {
    const Move& along = domain_.moves[turns.front()];
    const int64_t longest = std::min(reaches_[turns.front()].most, kLongestInCorner);
    const int64_t length = std::min(along.length_at(sizes) * leap + 1, longest);
    const double start = seconds_now();
    std::optional<Sample> sample = build(along, sizes, length);
    if (!sample) continue;
    growth_left /= static_cast<double>(length) / std::max<int64_t>(along.length_at(sizes), 1);
    sizes = sample->sizes;
    leap = next_leap(base_cost_, {bytes_of(sample->graph), seconds_now() - start}, length, kMostCornerBytes);
    if (growth_left < leap) leap = 1;
    if (length < longest) turns.push_back(turns.front());
    if (std::ranges::max(sizes) <= kLongestKept) {
      add(std::move(sample), samples);
    } else {
      last = std::move(sample);
    }
  }
  add(std::move(last), samples);
}

Samples Probes::corners() {
  Samples samples;
  if (reaches_.size() < 2) return samples;
  const size_t most_work = sampler_.work() + kCornerNodes;
  std::set<std::pair<Moves, Point>> climbed;
  const auto add_corner = [&](const Moves& long_moves, int64_t short_length) {
    const Point from = shortened(long_moves, short_length);
    if (climbed.emplace(long_moves, from).second) climb_together(long_moves, from, samples);
  };
  Moves all(reaches_.size());
  std::iota(all.begin(), all.end(), 0);
  add_corner(all, 0);
  for (const int64_t length : kShortLengths) {
    for (const size_t move : all) {
      if (length == 1 || length == 2 || sampler_.work() < most_work) add_corner({move}, length);
      Moves others = all;
      std::erase(others, move);
      if (sampler_.work() < most_work) add_corner(others, length);
    }
  }
  return samples;
}

Samples Probes::around(const Threshold& threshold, const std::vector<Point>& fitted) {
  const Point& base = domain_.base.sizes;
  std::map<std::pair<size_t, Point>, Line> lines;  // by their move, and their point at its length in the base
  for (size_t move = 0; move < reaches_.size(); ++move) {
    const Move& along = domain_.moves[move];
    for (size_t i = 0; i < fitted.size(); ++i)
      lines[{move, along.with_length(fitted[i], along.length_at(base))}][along.length_at(fitted[i])] =
          threshold.term[i];
  }
  bool is_reached_alone = false;
  int moves_followed = 0;
  for (const auto& [place, line] : lines) {
    if (place.second != base) continue;
    const auto [least, most] = std::ranges::minmax(line | std::views::values);
    is_reached_alone |= most >= threshold.value;
    moves_followed += least < most;
  }
  // So few samples lie out there that a step in a product would fit a branch of any shape.
  if (!is_reached_alone && threshold.value < std::ranges::max(threshold.term))
    fail_for_dynamic_axes("it has a number that follows another rule where several axes are long together");

  // A term of several moves is tried through the corners too. On one line it may fit by chance, and a product takes
  // every value only while its other factors are 1.
  Samples samples;
  for (const auto& [place, line] : lines) {
    const auto& [move, from] = place;
    if (moves_followed == 1 && from != base) continue;
    for (const int64_t wanted : {threshold.value - 1, threshold.value, threshold.value + 1}) {
      if (const std::optional<int64_t> length = length_for(line, wanted)) add_along(move, from, *length, samples);
    }
  }
  return samples;
}

Samples Probes::other_decisions() {
  Samples samples;
  for (int64_t value = 1; value <= 3 && !sampler_.decisive_inputs().empty(); ++value) {
    if (std::optional<Sample> sample = sampler_.build(domain_.base.sizes, value)) samples.push_back(std::move(*sample));
  }
  return samples;
}

Samples Probes::broadcasting() {
  Samples samples;
  for (size_t axis = 0; axis < domain_.base.sizes.size(); ++axis) {
    const auto is_alone = [&](const Move& move) { return move.axes == std::vector{axis}; };
    if (!domain_.can_vary(axis) || std::ranges::any_of(domain_.moves, is_alone)) continue;
    add(sampler_.build(Move{{axis}}.with_length(domain_.base.sizes, 1)), samples);
  }
  return samples;
}

std::optional<int64_t> Probes::cut_short_at(size_t move) const {
  return reaches_[move].leap == 1 ? std::optional(reaches_[move].most) : std::nullopt;
}

}  // namespace cotan::onnx
