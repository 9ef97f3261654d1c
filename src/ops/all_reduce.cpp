#include "ops/all_reduce.h"

namespace cotan {
namespace {

using enum AllReduceAttributes::Half;

Types infer_all_reduce(const Node& /*node*/, const Types& operands, const Check& check) {
  check(operands.size() == 1 || operands.size() == 2, "takes one or two operands, not {}", operands.size());
  check(operands[0].dtype == DType::F32 || operands[0].dtype == DType::F64, "needs f32 or f64, but was given {}",
        operands[0]);
  return {operands[0]};
}

/// A backend that does the whole sum in `Start` need not claim `Finish`. Nothing can stand in for `Start` itself.
Values decompose_all_reduce(const Application& op) {
  const auto& attributes = op.attributes<AllReduceAttributes>();
  if (attributes.half == Start && attributes.collective) {
    fail(ErrorKind::Internal, "a step was not split at an all-reduce that its device cannot run");
  }
  return {emit(OpKind::Barrier, op.operands)};
}

}  // namespace

std::string describe(const AllReduceAttributes& all_reduce) {
  return fmt::format("{} bucket {}", all_reduce.half == Start ? "start" : "finish", all_reduce.bucket);
}

Values all_reduce(const Values& buckets, const std::shared_ptr<Collective>& collective) {
  const auto add = [&](AllReduceAttributes::Half half, size_t bucket, const Values& operands) {
    return emit(OpKind::AllReduce, operands,
                make_attributes(AllReduceAttributes{half, static_cast<int>(bucket), collective}));
  };
  Values starts, sums;
  for (const Value& part : buckets) {
    starts.push_back(add(Start, starts.size(), starts.empty() ? Values{part} : Values{part, starts.back()}));
  }
  for (const Value& start : starts) sums.push_back(add(Finish, sums.size(), {start, starts.back()}));
  return sums;
}

const AllReduceAttributes* find_all_reduce(const Node& node, AllReduceAttributes::Half half) {
  const auto* attributes = find_attributes<AllReduceAttributes>(node);
  return attributes && attributes->half == half ? attributes : nullptr;
}

Op all_reduce_op() {
  return {
      .kind = OpKind::AllReduce, .name = "all_reduce", .infer = infer_all_reduce, .decompose = decompose_all_reduce};
}

}  // namespace cotan
