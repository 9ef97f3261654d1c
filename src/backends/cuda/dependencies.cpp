// Orders operations by the memory that they touch, which covers the memory plan's reuse as well as the flow of data.
#include "backends/cuda/dependencies.h"

#include <bitset>
#include <numeric>

#include "backends/cuda/dialect.h"

namespace cotan::cuda {
namespace {

// A dependency that others imply is dropped if it is at most this far back. Looking further would take quadratic time.
constexpr int kHorizon = 1024;
// A larger launch outlasts the cost of starting it, and should not be made to wait for others.
constexpr int64_t kMostBundledBlocks = 1024;
constexpr size_t kParameterBytes = 4096, kMostBundled = 32;

/// Who last used each range of one address space.
class Uses {
 public:
  /// Adds what the operation must wait for.
  void touch(size_t begin, size_t end, int operation, bool writes, std::vector<int>& dependencies) {
    const auto first = split_at(begin), last = split_at(end);
    for (auto range = first; range != last; ++range) {
      Users& users = range->second;
      if (users.writer >= 0) dependencies.push_back(users.writer);
      if (writes) dependencies.insert(dependencies.end(), users.readers.begin(), users.readers.end());
      users.readers.push_back(operation);
    }
    if (!writes || first == last) return;
    first->second = {operation};
    ranges_.erase(std::next(first), last);
  }

 private:
  struct Users {
    int writer = -1;
    std::vector<int> readers;  // since that write
  };

  std::map<size_t, Users>::iterator split_at(size_t offset) {
    return ranges_.try_emplace(offset, std::prev(ranges_.upper_bound(offset))->second).first;
  }

  std::map<size_t, Users> ranges_{{0, {}}};  // each lasts until the next begins
};

void drop_implied(std::vector<std::vector<int>>& all) {
  std::vector<std::bitset<kHorizon>> ancestors(all.size());  // by distance
  for (int operation = 0; operation < std::ssize(all); ++operation) {
    std::vector<int> direct;
    for (const int other : std::set<int, std::greater<>>(all[operation].begin(), all[operation].end())) {
      const int distance = operation - other;
      if (distance == 0 || (distance < kHorizon && ancestors[operation][distance])) continue;
      direct.push_back(other);
      ancestors[operation] |= (ancestors[other] | std::bitset<kHorizon>(1)) << distance;
    }
    all[operation] = std::move(direct);
  }
}

/// The length of the longest chain of operations that waits for each, so those of equal height are independent.
/// Those that wait for nothing count as the highest.
std::vector<int> find_heights(const std::vector<std::vector<int>>& dependencies) {
  const auto count = static_cast<int>(dependencies.size());
  std::vector<int> heights(count);
  for (int operation = count - 1; operation >= 0; --operation) {
    for (const int other : dependencies[operation]) heights[other] = std::max(heights[other], heights[operation] + 1);
    if (dependencies[operation].empty()) heights[operation] = count;
  }
  return heights;
}

}  // namespace

size_t bundle_capacity(const Operation& operation) {
  return std::min(kMostBundled, kParameterBytes / sizeof(int64_t) / (operation.arguments.size() + 1));
}

std::vector<Bundle> find_bundles(const LoweredGraph& graph) {
  std::vector<const Operation*> operations;
  std::vector<int> buckets_before;  // no bundle spans an all-reduce, or that would wait for work that it should overlap
  int buckets = 0;
  for (const LoweredStep& step : graph.steps) {
    for (const Operation& operation : step.operations) operations.push_back(&operation);
    buckets_before.resize(operations.size(), buckets);
    buckets += step.is_all_reduce;
  }
  const std::vector<std::vector<int>> dependencies = find_dependencies(graph);
  const std::vector<int> heights = find_heights(dependencies);
  std::vector<int> order(operations.size()), bundle_of(operations.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return heights[a] > heights[b]; });

  std::vector<Bundle> bundles;
  std::map<std::tuple<int, int, std::string_view>, int> latest;  // by height, bucket and source
  for (const int index : order) {
    const Operation& operation = *operations[index];
    bundle_of[index] = static_cast<int>(bundles.size());
    if (can_bundle(operation.source) && operation.launch.blocks <= kMostBundledBlocks) {
      const auto [entry, is_new] =
          latest.try_emplace({heights[index], buckets_before[index], operation.source}, bundle_of[index]);
      if (!is_new && bundles[entry->second].operations.size() >= bundle_capacity(operation))
        entry->second = bundle_of[index];
      bundle_of[index] = entry->second;
    }
    if (bundle_of[index] == bundles.size()) bundles.emplace_back();
    bundles[bundle_of[index]].operations.push_back(index);
  }
  std::vector<std::vector<int>> between(bundles.size());
  for (const int index : order)
    for (const int other : dependencies[index]) between[bundle_of[index]].push_back(bundle_of[other]);
  drop_implied(between);
  for (size_t index = 0; index < bundles.size(); ++index) bundles[index].dependencies = std::move(between[index]);
  return bundles;
}

std::vector<std::vector<int>> find_dependencies(const LoweredGraph& graph) {
  Uses arena;
  std::map<size_t, Uses> params;
  std::vector<std::vector<int>> all;
  for (const LoweredStep& step : graph.steps) {
    for (const Operation& operation : step.operations) {
      const auto index = static_cast<int>(all.size());
      std::vector<int>& dependencies = all.emplace_back();
      for (const auto& [kind, buffer, offset, bytes] : operation.arguments) {
        if (kind == Argument::Kind::Scratch)
          arena.touch(step.scratch_offset + offset, step.scratch_offset + offset + bytes, index, true, dependencies);
        if (buffer == kNoBuffer) continue;
        const auto& [type, place] = graph.buffers[buffer];
        const bool writes = kind == Argument::Kind::Write;
        if (place.storage == Storage::Arena)
          arena.touch(place.position, place.position + type.byte_count(), index, writes, dependencies);
        if (place.storage == Storage::Parameter) params[place.position].touch(0, 1, index, writes, dependencies);
      }
    }
  }
  drop_implied(all);
  return all;
}

}  // namespace cotan::cuda
