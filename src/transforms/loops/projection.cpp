// The product of an x with weights becomes another x.
#include "transforms/loops/projection.h"

#include "ops/bodies.h"
#include "ops/family.h"
#include "transforms/loops/reach.h"

namespace cotan {
namespace {

constexpr int64_t kFewRows = 16;                  // with more, a step's product is not bound by reading its weights
constexpr size_t kMostProjectedBytes = 64 << 20;  // a long scan must not take much more memory for it

class Projector {
 public:
  explicit Projector(const Application& scan)
      : scan_(scan),
        loop_(scan.attributes<LoopAttributes>()),
        body_(*loop_.body),
        varies_(values_reached(body_, Flags(loop_.first_invariant(), true), Follow::Values)) {}

  /// Nothing if it has no such product.
  Values run() const {
    if (loop_.recomputes || std::ranges::none_of(body_.nodes(), [&](const Node& node) { return is_projection(node); }))
      return {};
    LoopBuilder builder(scan_.graph);
    Values arguments = scan_.operands;
    for (size_t i = 0; i < loop_.first_invariant(); ++i)
      arguments[i] = i < loop_.carries ? builder.add_carry(scan_[i]) : builder.add_x(scan_[i]);
    const Values outputs = inline_graph(body_, scan_.graph, arguments, [&](const Application& op, size_t /*index*/) {
      if (!is_projection(op.node)) return Values();
      const Value rows = reshape_to(xs_behind(scan_, op.node.operands[0]), batched(op[0].shape(), *loop_.length));
      return Values{builder.add_x(matmul(rows, op[1]))};  // the weights are made of no placeholder
    });
    return builder.finish(OpKind::Scan, loop_, outputs);
  }

 private:
  bool is_projection(const Node& node) const {
    if (node.kind != OpKind::MatMul || varies_[node.operands[1]] || !xs_behind(scan_, node.operands[0])) return false;
    const TensorType& type = node.results[0];
    return type.shape.rank() == 2 && type.shape[0] <= kFewRows &&
           type.byte_count() <= kMostProjectedBytes / std::max<int64_t>(*loop_.length, 1);
  }

  const Application& scan_;
  const LoopAttributes& loop_;
  const Graph& body_;
  const ValueMap<bool> varies_;
};

}  // namespace

Graph with_projected_inputs(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t /*index*/) {
    return op.node.kind == OpKind::Scan ? Projector(op).run() : Values();
  });
}

}  // namespace cotan
