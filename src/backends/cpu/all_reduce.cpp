#include "backends/cpu/all_reduce.h"

#include <cstring>

#include "ops/all_reduce.h"

namespace cotan::cpu {
namespace {

std::shared_ptr<HostCollective> collective_of(const Node& node) {
  return std::dynamic_pointer_cast<HostCollective>(attributes<AllReduceAttributes>(node).collective);
}

/// Buckets are copied out of the arena and back, since a run that throws gives its arena up while sums are under way.
Routine lower_all_reduce(const Site& site) {
  const auto& [half, bucket, unused] = attributes<AllReduceAttributes>(site.node);
  const size_t bytes = site.node.results[0].byte_count();
  if (half == AllReduceAttributes::Start) {
    return {"all_reduce_start", 0, [group = collective_of(site.node), index = bucket, bytes](const Invocation& call) {
              std::memcpy(group->part(index).mutable_raw(), call.operands[0], bytes);
              group->start(index);
            }};
  }
  return {"all_reduce_finish", 0, [group = collective_of(site.node), index = bucket, bytes](const Invocation& call) {
            std::memcpy(call.results[0], group->finish(index).raw(), bytes);
          }};
}

}  // namespace

std::vector<Lowering> all_reduce_lowerings() {
  return {{.kind = OpKind::AllReduce,
           .lower = lower_all_reduce,
           .accepts = [](const Node& node, const Types&) { return collective_of(node) != nullptr; },
           .overwritable_operands = 1}};
}

}  // namespace cotan::cpu
