#include "train/buckets.h"

#include <numeric>

#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

// Nothing hides the last bucket's sum, so there should be several. But each costs some latency, and a fast link needs
// large ones.
constexpr size_t kUsualBuckets = 8;
constexpr size_t kLeastBucketBytes = 256 << 10, kMostBucketBytes = 32 << 20;
constexpr int64_t kAlignedElements = 64;

/// The indices of each bucket's values.
std::vector<std::vector<size_t>> choose_buckets(const Values& values, size_t last_bucket) {
  size_t total = 0, filled = 0;
  for (const Value& value : values) total += value.type().byte_count();
  const size_t enough = std::clamp(total / kUsualBuckets, kLeastBucketBytes, kMostBucketBytes);
  std::vector<std::vector<size_t>> buckets(1);
  for (size_t index = 0; index < values.size(); ++index) {
    if (filled >= enough && index < last_bucket) buckets.emplace_back(), filled = 0;
    buckets.back().push_back(index);
    filled += values[index].type().byte_count();
  }
  for (std::vector<size_t>& bucket : buckets) {  // odd sizes go last, where they put few others out of line
    std::ranges::stable_partition(
        bucket, [&](size_t index) { return values[index].shape().element_count() % kAlignedElements == 0; });
  }
  return buckets;
}

}  // namespace

FirstUses find_first_uses(const Graph& forward) {
  const auto& nodes = forward.nodes();
  std::vector<bool> reads_batch;
  for (const Node& node : nodes) {
    reads_batch.push_back(node.kind == OpKind::Input ||
                          std::ranges::any_of(node.operands, [&](ValueId id) { return bool(reads_batch[id.node]); }));
  }
  std::vector<size_t> first_use(nodes.size(), nodes.size());  // looking through casts and views of a weight
  for (size_t index = nodes.size(); index-- > 0;) {
    for (const ValueId operand : nodes[index].operands) {
      first_use[operand.node] = std::min(first_use[operand.node], reads_batch[index] ? index : first_use[index]);
    }
  }
  FirstUses uses;
  for (const Graph::Param& param : forward.params()) uses[param.name] = first_use[param.id.node];
  return uses;
}

Values sum_over_workers(const Values& values, const Values& factors, size_t last_bucket,
                        const std::shared_ptr<Collective>& collective) {
  const std::vector<std::vector<size_t>> buckets = choose_buckets(values, last_bucket);
  Values sums;
  {
    const NameScope scope(values[0].graph(), kBucketScope);
    Values filled;
    for (const std::vector<size_t>& bucket : buckets) {
      const bool is_wide = std::ranges::any_of(bucket, [&](size_t i) { return values[i].dtype() == DType::F64; });
      const DType dtype = is_wide ? DType::F64 : DType::F32;
      Values parts;
      for (const size_t index : bucket) {
        const Value value = cast(values[index], dtype);
        parts.push_back(flatten(factors[index] ? value * cast(factors[index], dtype) : value));
      }
      filled.push_back(concat(parts, 0));
    }
    sums = all_reduce(filled, collective);
  }
  Values totals(values.size());
  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    int64_t start = 0;
    for (const size_t index : buckets[bucket]) {
      const auto& [shape, dtype] = values[index].type();
      const int64_t end = start + shape.element_count();
      totals[index] = cast(reshape_to(slice(sums[bucket], 0, {start, end}), shape), dtype);
      start = end;
    }
  }
  return totals;
}

Graph start_buckets_early(const Graph& graph) {
  const auto& nodes = graph.nodes();
  std::vector<uint32_t> place(nodes.size()), order(nodes.size());
  for (uint32_t index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    if (node.name != kBucketScope || find_all_reduce(node, AllReduceAttributes::Finish)) {
      place[index] = index;
    } else {
      for (const ValueId operand : node.operands) place[index] = std::max(place[index], place[operand.node]);
    }
  }
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](uint32_t index) { return place[index]; });

  Graph moved(graph.name());
  Rewriter rewriter(graph, moved);
  rewriter.declare_sources();
  const std::vector<bool> live = live_nodes(graph);
  for (const uint32_t index : order) {
    if (!live[index] || rewriter[{index, 0}]) continue;
    Application op{moved, nodes[index]};
    for (const ValueId operand : op.node.operands) op.operands.push_back(rewriter[operand]);
    uint32_t result = 0;
    for (const Value& copy : copy_node(op)) rewriter[{index, result++}] = copy;
  }
  rewriter.finish();
  return moved;
}

}  // namespace cotan
