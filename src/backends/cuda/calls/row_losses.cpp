// A generated kernel would read a long row three times. Here a block finds its largest logit and its sum in one pass,
// and then goes back from the end, where L2 still has the row, to its start, which shared memory has kept.
#include "backends/cuda/calls/row_losses.h"

#include "ops/linear_cross_entropy.h"

namespace cotan::cuda {
namespace {

constexpr int kThreads = 1024, kLanes = 8;
constexpr int64_t kFewestClasses = 16384;  // a generated kernel keeps a shorter row in registers
constexpr int kKeptSweeps = 3;  // with more, a processor would hold one block, whose two passes cannot overlap

constexpr std::string_view kKernel = R"(
constexpr int kSweeps = (kClasses + kThreads * kLanes - 1) / (kThreads * kLanes);
constexpr int kSweepsAtOnce = 2;  // whose loads are on their way; the registers hold no more

INLINE int column_of(int sweep) { return (sweep * kThreads + threadIdx.x) * kLanes; }

// A thread reads back only what it has put here.
INLINE T* kept(int sweep) {
  extern __shared__ uint4 vectors[];
  return reinterpret_cast<T*>(vectors) + column_of(sweep);
}

INLINE void copy_vector(T* to, const T* from) { *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from); }

// exp(x), or 0 for less than f32's smallest normal number, which saves three of five instructions.
INLINE f32 decayed(f32 x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Statistics { f32 shift, total; };  // of exp(logit - shift)

INLINE Statistics statistics_of(const T* row) {
  f32 largest = -3.4028235e38f, total = 0;  // finite, so that a run of -inf adds nothing
  Vector<T, kLanes> coming[kSweepsAtOnce];
  const auto order = [&](int slot, int sweep) {
    if (column_of(sweep) < kClasses) copy_vector(coming[slot].lanes, row + column_of(sweep));
  };
#pragma unroll
  for (int slot = 0; slot < kSweepsAtOnce; ++slot) order(slot, slot);
  for (int first = 0; first < kSweeps; first += kSweepsAtOnce) {
#pragma unroll
    for (int slot = 0; slot < kSweepsAtOnce; ++slot) {
      const int sweep = first + slot;
      if (column_of(sweep) >= kClasses) break;
      f32 logits[kLanes];
      load_lanes(logits, coming[slot].lanes);
      if (sweep < kKeptSweeps) copy_vector(kept(sweep), coming[slot].lanes);
      order(slot, sweep + kSweepsAtOnce);
      const f32 before = largest;
      for (const f32 logit : logits) largest = op_max(largest, logit);
      total *= decayed(before - largest);
      for (const f32 logit : logits) total += decayed(logit - largest);
    }
  }
  f32 shift = largest;
  combine_members<kThreads>(shift, [](f32 a, f32 b) { return op_max(a, b); });
  total *= decayed(largest - shift);
  combine_members<kThreads>(total, [](f32 a, f32 b) { return a + b; });
  return {shift, total};
}

KERNEL(kThreads, 2)(const i64* labels, const T* logits, const f32* dy, T* cotangents, f32* losses, i64 ignored,
                    Fault* fault, i64 check) {
  logits += i64(blockIdx.x) * kClasses, cotangents += i64(blockIdx.x) * kClasses;
  await_earlier();
  const i64 label = labels[blockIdx.x];
  if (label == ignored || label < 0 || label >= kClasses) {
    const f32 zeros[kLanes] = {};
    for (int sweep = 0; column_of(sweep) < kClasses; ++sweep) store_lanes(zeros, cotangents + column_of(sweep));
    if (threadIdx.x == 0) losses[blockIdx.x] = label == ignored ? 0 : not_a_number();
    if (threadIdx.x == 0 && label != ignored) report(fault, check, label);
    return;
  }
  const f32 picked = held(logits[label]), weight = dy[blockIdx.x];
  const auto [shift, total] = statistics_of(logits);
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(total) - (picked - shift);
  const f32 inverse = 1 / total;
#pragma unroll 2
  for (int sweep = kSweeps - 1; sweep >= 0; --sweep) {
    if (column_of(sweep) >= kClasses) continue;
    f32 values[kLanes];
    load_lanes(values, sweep < kKeptSweeps ? kept(sweep) : logits + column_of(sweep));
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const f32 aim = int(label) - column_of(sweep) == lane;
      values[lane] = fmaf(decayed(values[lane] - shift), inverse, -aim) * weight;
    }
    store_rounded(values, cotangents + column_of(sweep));
  }
}
)";

}  // namespace

std::string describe(const RowLossesAttributes& losses) {
  return fmt::format("row_losses ignore_index={}", losses.ignore_index);
}

Values emit_row_losses(const Application& op, const Value& labels, const Value& product, const Value& dy) {
  const auto& settings = op.attributes<LinearCrossEntropyAttributes>();
  const int64_t classes = product.shape()[1];
  const bool is_plain = !settings.has_bias && settings.cap == 0 && settings.smoothing == 0 && settings.scale == 1;
  if (!is_plain || size_of(product.dtype()) != 2) return {};
  if (classes % kLanes != 0 || classes <= kFewestClasses || classes > INT32_MAX / 2) return {};
  return append(op.graph, {.kind = OpKind::BackendOp,
                           .operands = {labels.id(), product.id(), dy.id()},
                           .results = {product.type(), dy.type()},
                           .name = op.node.name,
                           .attributes = make_attributes(RowLossesAttributes{settings.ignore_index})});
}

void lower_row_losses(Site& site) {
  const auto& [shape, dtype] = site.node().results[0];
  site.call_name = to_string(OpKind::SoftmaxCrossEntropyBackward);
  Arguments arguments{site.operand(0), site.operand(kLogitsOperand),
                      site.operand(2), site.result(0),
                      site.result(1),  attributes<RowLossesAttributes>(site.node()).ignore_index};
  const std::string node = describe_node(to_string(OpKind::LinearCrossEntropy), site.node().name);
  std::ranges::copy(site.index_check(node, shape[1]), std::back_inserter(arguments));
  Definitions definitions;
  definitions.type("T", dtype).number("kClasses", shape[1]).number("kThreads", kThreads).number("kLanes", kLanes);
  definitions.number("kKeptSweeps", kKeptSweeps);
  site.launch(definitions.before(kKernel), {shape[0], kThreads, kKeptSweeps * kThreads * kVectorBytes},
              std::move(arguments));
}

}  // namespace cotan::cuda
