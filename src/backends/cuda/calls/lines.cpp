// The ops that work along whole lines of one axis: arg-reductions, cumulative sum, sort and scatter.
#include "backends/cuda/calls/calls.h"
#include "ir/elements.h"

namespace cotan::cuda {
namespace {

constexpr int kWarpThreads = 32;

constexpr std::string_view kLines = R"(
struct Lines {
  i64 count, length, step;
  INLINE i64 start(i64 line) const { return line / step * length * step + line % step; }
};
)";

constexpr std::string_view kArgReduction = R"(
INLINE bool displaces(Held<T> a, Held<T> b) { return kWantsMax ? is_above(a, b) : is_below(a, b); }

KERNEL(256)(const T* x, i64* result, Lines lines) {
  const i64 line = thread_in_grid() / kTeam;
  if (line >= lines.count) return;
  x += lines.start(line);
  Held<T> best = held(x[0]);
  i64 place = 0;
#pragma unroll 4
  for (i64 at = threadIdx.x % kTeam; at < lines.length; at += kTeam) {
    const Held<T> value = held(x[at * lines.step]);
    if (displaces(value, best)) best = value, place = at;
  }
  for (int distance = 1; distance < kTeam; distance *= 2) {
    const Held<T> other = from_partner(best, distance);
    const i64 other_place = from_partner(place, distance);
    if (displaces(other, best) || (!displaces(best, other) && other_place < place)) best = other, place = other_place;
  }
  if (threadIdx.x % kTeam == 0) result[line] = place;
}
)";

// Floats are summed in f64, since a long line would lose its small terms.
constexpr std::string_view kCumSum = R"(
KERNEL(256)(const T* x, T* result, Lines lines) {
  const i64 line = thread_in_grid() / kTeam, start = lines.start(line);
  if (line >= lines.count) return;
  Sum before = 0;
  for (i64 first = 0; first < lines.length; first += kTeam) {
    const i64 at = first + threadIdx.x % kTeam;
    Sum total = at < lines.length ? Sum(held(x[start + at * lines.step])) : 0, own = total;
    for (int distance = 1; distance < kTeam; distance *= 2) {
      const Sum other = from_partner(total, distance);
      total += other;
      if (threadIdx.x & distance) own += other;
    }
    if (at < lines.length) put(result[start + at * lines.step], op_cast<T>(before + own));
    before += total;
  }
}
)";

// One round of a merge sort. Each element finds its new place by a search in the run that its own is merged with.
constexpr std::string_view kMergeRuns = R"(
INLINE bool precedes(Held<T> a, Held<T> b) { return kDescends ? is_above(a, b) : is_above(b, a); }

KERNEL(256)(const T* x, const i64* order, i64* merged, Lines lines, i64 run) {
  const i64 line = thread_in_grid() / lines.length, at = thread_in_grid() % lines.length, start = lines.start(line);
  if (line >= lines.count) return;
  const auto index_at = [&](i64 place) { return order ? order[start + place * lines.step] : place; };
  const auto value_at = [&](i64 place) { return held(x[start + index_at(place) * lines.step]); };
  const bool is_second = at / run % 2;
  const i64 pair = at / (2 * run) * (2 * run), other = is_second ? pair : pair + run;
  const Held<T> own = value_at(at);
  i64 low = other, high = min(other + run, lines.length);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (is_second ? !precedes(own, value_at(middle)) : precedes(value_at(middle), own)) low = middle + 1;
    else high = middle;
  }
  merged[start + (pair + at % run + low - other) * lines.step] = index_at(at);
}
)";

// Sums that the hardware can do atomically take a thread for each update. Otherwise a thread takes a line, in order.
constexpr std::string_view kScatter = R"(
struct Axis { i64 size, index_stride; };
struct Axes { Axis all[kRank]; };

template <class Element> INLINE void combine(Element& target, Element update) {
  if constexpr (kIsAtomic && is_float<Element>) atomicAdd(&target, update);
  else if constexpr (kIsAtomic) atomicAdd((decltype(wrapping(update))*)&target, wrapping(update));
  else put(target, combined(held(target), held(update)));
}

KERNEL(256)(const I* indices, const T* updates, T* result, Lines lines, i64 length,
            Fault* fault, i64 check, Axes axes) {
  if (thread_in_grid() >= lines.count * (kIsAtomic ? lines.length : 1)) return;
  const i64 first = kIsAtomic ? thread_in_grid() : lines.start(thread_in_grid());
  result += first / lines.step / lines.length * length * lines.step + first % lines.step;
  for (i64 turn = 0; turn < (kIsAtomic ? 1 : lines.length); ++turn) {
    const i64 at = first + turn * lines.step;
    i64 rest = at, offset = 0;
#pragma unroll
    for (int axis = kRank - 1; axis > 0; --axis) {
      offset += rest % axes.all[axis].size * axes.all[axis].index_stride;
      rest /= axes.all[axis].size;
    }
    const i64 index = indices[offset + rest * axes.all[0].index_stride];
    if (index < (kWraps ? -length : 0) || index >= length) report(fault, check, index);
    else combine(result[(index < 0 ? index + length : index) * lines.step], updates[at]);
  }
}
)";

struct Lines {
  Lines(const Shape& shape, int64_t axis) : split(split_at(shape, axis)) {}

  int64_t count() const { return split.outer * split.inner; }
  /// A warp shares a long line, unless neighbouring lines are so many and so close that they fill its loads.
  int team() const { return split.length >= kWarpThreads && split.inner < kWarpThreads ? kWarpThreads : 1; }
  Arguments after(Arguments others) const {
    others.insert(others.end(), {count(), split.length, split.inner});
    return others;
  }

  AxisSplit split;
};

Definitions define_lines(DType dtype) { return Definitions().type("T", dtype).line(kLines); }

void launch_by_teams(Site& site, Definitions definitions, std::string_view kernel) {
  const Lines lines(site.view(0).shape, attributes<AxisAttributes>(site.node()).axis);
  site.launch(definitions.number("kTeam", lines.team()).before(kernel), launch_for(lines.count() * lines.team()),
              lines.after({site.operand(0), site.result()}));
}

}  // namespace

void lower_arg_reduction(Site& site) {
  launch_by_teams(site, define_lines(site.dtype(0)).number("kWantsMax", site.node().kind == OpKind::ArgMax),
                  kArgReduction);
}

void lower_cumsum(Site& site) {
  launch_by_teams(site, define_lines(site.dtype(0)).type("Sum", is_float(site.dtype(0)) ? DType::F64 : DType::U64),
                  kCumSum);
}

void lower_argsort(Site& site) {
  const auto& [axis, descending] = attributes<SortAttributes>(site.node());
  const Lines lines(site.view(0).shape, axis);
  const std::string source = define_lines(site.dtype(0)).number("kDescends", descending).before(kMergeRuns);
  const int rounds = std::max<int>(std::bit_width<uint64_t>(lines.split.length - 1), 1);
  const Argument orders[] = {site.result(), site.scratch(site.result().bytes)};  // the last round writes the first
  for (int round = 0; round < rounds; ++round) {
    const int target = (rounds - 1 - round) % 2;
    Arguments arguments = lines.after({site.operand(0), round == 0 ? Argument() : orders[1 - target], orders[target]});
    arguments.emplace_back(int64_t{1} << round);
    site.launch(source, launch_for(lines.count() * lines.split.length), arguments);
  }
}

void lower_scatter(Site& site) {
  const auto& [axis, wraps, mode] = attributes<IndexAttributes>(site.node());
  const TensorType& type = site.node().results[0];
  if (!site.share_memory(site.step.operands[0].buffer, site.step.results[0])) {
    site.call(
        [bytes = type.byte_count()](Stream stream, void* const* pointers) {
          check(driver().copy(pointers[0], pointers[1], bytes, stream), "copy");
        },
        {site.result(), site.operand(0)});
  }

  const Shape& updates = site.view(2).shape;
  const Lines lines(updates, axis);
  Arguments arguments = lines.after({site.operand(1), site.operand(2), site.result()});
  arguments.emplace_back(type.shape[axis]);
  for (const Argument& part : site.index_check(describe_node(site.node()), type.shape[axis])) arguments.push_back(part);
  const View indices = coalesced(broadcast(site.view(1), updates));
  const int rank = std::max(indices.shape.rank(), 1);
  for (int each = 0; each < rank; ++each)
    arguments.insert(arguments.end(), {each < indices.shape.rank() ? indices.shape[each] : 1, indices.strides[each]});

  constexpr const char* kCombiners[] = {"b", "op_add(a, b)", "op_mul(a, b)", "op_max(a, b)",
                                        "op_min(a, b)"};  // by mode
  const bool is_atomic = mode == ScatterMode::Add && size_of(type.dtype) >= sizeof(float);
  Definitions definitions = define_lines(type.dtype).type("I", site.dtype(1)).number("kRank", rank);
  definitions.number("kWraps", wraps).number("kIsAtomic", is_atomic);
  definitions.line(fmt::format("template <class V> INLINE V combined(V a, V b) {{ return {}; }}",
                               kCombiners[static_cast<int>(mode)]));
  site.launch(definitions.before(kScatter), launch_for(is_atomic ? updates.element_count() : lines.count()), arguments);
}

}  // namespace cotan::cuda
