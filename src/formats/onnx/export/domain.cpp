// Searches for one point that the model accepts, and then for the directions in which it can be left.
#include "formats/onnx/export/domain.h"

namespace cotan::onnx {
namespace {

using Group = std::vector<size_t>;

constexpr int64_t kBatch = 3;
/// Short sequences, images that are halved five times or cut into patches, and seconds of sound.
constexpr int64_t kUsualLengths[] = {7, 64, 224, 2, 256, 384, 512, 1024, 16000, 48000, 160000};
constexpr int64_t kLongestSwept = 1100;
constexpr size_t kMostSearchWork = 4000000;  // nodes, which take some seconds to build

/// For the base. Two places remain of each after five halvings.
constexpr int64_t kBaseLengths[] = {37, 70, 43, 67, 53, 46, 59, 41};
constexpr int64_t kShortBaseLengths[] = {5, 6, 7, 4};

/// How a model's axes may relate to its one length.
struct Layout {
  int64_t batch = kBatch;           ///< For each input's first axis. 0 stands for the length.
  std::optional<int64_t> channels;  ///< The axis of an image that has three.
  bool has_empty_caches = false;    ///< Whether inputs of higher rank than the first have the length 0.
};
constexpr Layout kLayouts[] = {
    {}, {.has_empty_caches = true}, {.channels = 1}, {.channels = 3}, {.batch = 0}, {.batch = 1},
};

int64_t rank_of(const Sampler& sampler, const Sampler::Axis& axis) {
  return std::ssize(sampler.inputs()[axis.input].shape);
}

Point laid_out(const Sampler& sampler, const Layout& layout, int64_t length) {
  Point sizes;
  for (const Sampler::Axis& axis : sampler.axes()) {
    const int64_t rank = rank_of(sampler, axis);
    if (axis.index == 0 && rank > 1 && layout.batch > 0) {
      sizes.push_back(layout.batch);
    } else if (rank == 4 && axis.index == layout.channels) {
      sizes.push_back(3);
    } else {
      sizes.push_back(layout.has_empty_caches && rank > rank_of(sampler, sampler.axes()[0]) ? 0 : length);
    }
  }
  return sizes;
}

Point known_point(const Sampler& sampler, const AcceptedShapes::Shapes& known) {
  Point sizes;
  for (const Sampler::Axis& axis : sampler.axes()) {
    // A builder may pass the imported model an input of another name.
    const auto named = known.find(sampler.inputs()[axis.input].name);
    const auto shape = named == known.end() ? known.begin() : named;
    const bool fits = shape != known.end() && shape->second.rank() == rank_of(sampler, axis);
    sizes.push_back(fits ? shape->second[axis.index] : kBatch);
  }
  return sizes;
}

/// Tries the likely points first, and then every length in turn.
std::optional<Sample> find_any(Sampler& sampler, const AcceptedShapes::Shapes& known) {
  Ints lengths(std::begin(kUsualLengths), std::end(kUsualLengths));
  for (int64_t length = 2; length <= kLongestSwept; ++length) lengths.push_back(length);
  lengths.push_back(1);  // last, since it may be accepted only because it broadcasts
  std::set<Point> tried;
  for (const int64_t length : lengths) {
    std::vector<Point> points;
    for (const Layout& layout : kLayouts) points.push_back(laid_out(sampler, layout, length));
    if (tried.empty()) points.push_back(known_point(sampler, known));
    const size_t input_count = sampler.inputs().size();
    for (const Point& point : points) {
      if (!tried.insert(point).second) continue;
      if (std::optional<Sample> sample = sampler.build(point)) return sample;
      if (sampler.inputs().size() > input_count) return find_any(sampler, known);
    }
    if (sampler.work() > kMostSearchWork) break;
  }
  return std::nullopt;
}

/// Sets of axes that may have to change together, the smallest first.
std::vector<Group> candidate_moves(const Sampler& sampler, const Point& sizes) {
  constexpr size_t kMostPaired = 12, kMostInThrees = 8;
  std::map<Ints, Group> alike;
  std::set<Group> candidates;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const int64_t index = sampler.axes()[axis].index, rank = rank_of(sampler, sampler.axes()[axis]);
    for (const Ints& trait : {Ints{0, index}, Ints{1, index, rank}, Ints{2, rank - index}, Ints{3, sizes[axis]}})
      alike[trait].push_back(axis);
    if (sizes.size() <= kMostPaired || rank <= 2) candidates.insert({axis});
  }
  for (const auto& [trait, group] : alike) candidates.insert(group);

  const std::set<Group> blocks = candidates;
  for (int joins = sizes.size() <= kMostInThrees ? 2 : 1; joins > 0; --joins) {
    for (const Group& first : std::set(candidates)) {
      for (const Group& second : blocks) {
        Group both;
        std::ranges::set_union(first, second, std::back_inserter(both));
        candidates.insert(both);
      }
    }
  }
  for (size_t axis = 0; axis < sizes.size(); ++axis) candidates.insert({axis});
  std::vector<Group> ordered(candidates.begin(), candidates.end());
  std::ranges::stable_sort(ordered, {}, &Group::size);
  return ordered;
}

/// Nothing if the axes cannot change.
std::optional<int64_t> find_unit(Sampler& sampler, const Point& sizes, const Move& move) {
  const int64_t length = move.length_at(sizes);
  const auto accepts = [&](int64_t change) {
    // An axis of 1 may be accepted only because it broadcasts.
    return change != 0 && length + change != 1 && length + change > 0 &&
           sampler.build(move.with_length(sizes, length + change));
  };
  if (length == 0) return accepts(2) ? std::optional(1) : std::nullopt;
  if (accepts(1) || accepts(-1)) return 1;
  if (!accepts(length) && !accepts(32)) return std::nullopt;
  for (int64_t unit = 2; unit <= 64; ++unit) {
    if (accepts(unit)) return unit;
  }
  return length;
}

std::vector<Move> find_moves(Sampler& sampler, const Point& sizes) {
  std::vector<Move> moves;
  for (Group& axes : candidate_moves(sampler, sizes)) {
    if (std::ranges::any_of(moves, [&](const Move& move) { return std::ranges::includes(axes, move.axes); })) continue;
    Move move{std::move(axes)};
    if (const std::optional<int64_t> unit = find_unit(sampler, sizes, move)) moves.push_back({move.axes, *unit});
  }
  return moves;
}

/// Takes each move to a length of its own.
void spread(Sampler& sampler, Domain& domain) {
  for (size_t i = 0; i < domain.moves.size(); ++i) {
    const Move& move = domain.moves[i];
    const Sampler::Axis& axis = sampler.axes()[move.axes[0]];
    Ints lengths = {kShortBaseLengths[i % std::size(kShortBaseLengths)]};
    if (axis.index > 0) lengths.insert(lengths.begin(), kBaseLengths[i % std::size(kBaseLengths)]);
    for (int64_t length : lengths) {
      length += ((move.length_at(domain.base.sizes) - length) % move.unit + move.unit) % move.unit;
      std::optional<Sample> sample = sampler.build(move.with_length(domain.base.sizes, length));
      if (!sample) continue;
      domain.base = std::move(*sample);
      break;
    }
  }
}

}  // namespace

int64_t Move::length_at(const Point& sizes) const {
  return sizes[std::ranges::min(axes, {}, [&](size_t axis) { return sizes[axis]; })];
}

Point Move::with_length(Point sizes, int64_t length) const {
  const int64_t change = length - length_at(sizes);
  for (const size_t axis : axes) sizes[axis] += change;
  return sizes;
}

bool Domain::can_vary(size_t axis) const {
  return std::ranges::any_of(moves, [&](const Move& move) { return std::ranges::binary_search(move.axes, axis); });
}

std::optional<Domain> find_domain(Sampler& sampler, const AcceptedShapes::Shapes& known) {
  std::optional<Sample> first = find_any(sampler, known);
  if (!first) return std::nullopt;
  Domain domain{std::move(*first)};
  domain.moves = find_moves(sampler, domain.base.sizes);
  spread(sampler, domain);
  return domain;
}

}  // namespace cotan::onnx
