// Up to the last attention, each value is mapped over all B * S tokens. What follows it is mapped over the B last ones.
#include "transforms/decoder/spread.h"

#include "ops/cached_attention.h"
#include "ops/family.h"
#include "transforms/batching.h"

namespace cotan::decoder {
namespace {

/// The elements as `count` values of a shape. A single one is not mapped, so that its ops stay as they are.
Value as_mapped(const Value& elements, int64_t count, const Shape& shape) {
  return reshape_to(elements, count == 1 ? shape : batched(shape, count));
}

/// For each node, whether it follows the last attention.
std::vector<bool> head_nodes(const Graph& graph) {
  const Nodes& nodes = graph.nodes();
  size_t last = nodes.size() - 1;
  while (nodes[last].kind != OpKind::CachedAttention) --last;
  std::vector<bool> follows(nodes.size());
  for (size_t index = last + 1; index < nodes.size(); ++index) {
    follows[index] =
        std::ranges::any_of(nodes[index].operands, [&](ValueId id) { return id.node == last || follows[id.node]; });
  }
  return follows;
}

class Spreader {
 public:
  Spreader(const TokenStep& step, const SpreadOperands& operands)
      : step_(step),
        given_(operands),
        graph_(operands.tokens.graph()),
        rows_(operands.tokens.shape()[0]),
        places_(operands.tokens.shape()[1]),
        rewriter_(step.graph, graph_) {}

  Values run() {
    const Graph& source = step_.graph;
    const Value positions = minimum(unsqueeze(given_.starts, {1}) + graph_.iota({1, places_}, 1, DType::I32),
                                    step_.longest);  // that of padding may lie beyond the tables
    bind_step(step_, rewriter_, as_input(given_.tokens, source.find(kTokens).type()), as_input(positions, kScalar),
              given_.totals ? as_input(unsqueeze(given_.totals, {1}), kScalar) : Value());

    const std::vector<bool> is_head = head_nodes(source);
    const RewriteRule over_tokens = batching_rule(source, rows_ * places_), over_rows = batching_rule(source, rows_);
    const auto for_head = [&](ValueId id) { return is_head[id.node] ? rewriter_[id] : of_last_tokens(id); };
    rewriter_.run([&](Application op, size_t index) {
      if (op.node.kind == OpKind::CachedAttention) return attend(op);
      if (!is_head[index]) return over_tokens(op, index);
      std::ranges::transform(op.node.operands, op.operands.begin(), for_head);
      const Values results = over_rows(op, index);
      return results.empty() ? copy_node(op) : results;
    });
    results_[0] = reshape(for_head(source.outputs()[0].id), {rows_, -1});
    return results_;
  }

 private:
  static inline const TensorType kScalar{{}, DType::I64};

  Value as_input(const Value& by_token, const TensorType& type) const {
    return as_mapped(broadcast_to(cast(by_token, type.dtype), {rows_, places_}), rows_ * places_, type.shape);
  }

  Value of_last_tokens(ValueId id) {
    const Value& value = rewriter_[id];
    const Shape& shape = step_.graph.type(id).shape;
    if (places_ == 1 || value.shape() == shape) return value;
    const Value last = minimum(maximum(given_.counts, 1), places_) - 1 + graph_.iota({rows_}, 0, DType::I32) * places_;
    return as_mapped(gather(reshape(value, {rows_ * places_, -1}), last), rows_, shape);
  }

  Values attend(const Application& op) {
    Values by_token(kSines + 1);
    for (const size_t at : {kQueries, kKeys, kValues, kCosines, kSines}) {
      if (at >= op.operands.size()) break;
      const Shape& shape = step_.graph.type(op.node.operands[at]).shape;
      const Value mapped = with_batch(op[at], op[at].shape() != shape, rows_ * places_);
      by_token[at] = reshape_to(mapped, shape.with(0, rows_).with(1, places_));
    }
    const auto [cache, y] = cached_attention({.cache = given_.caches.at(results_.size() - 1),
                                              .q = by_token[kQueries],
                                              .k = by_token[kKeys],
                                              .v = by_token[kValues],
                                              .starts = given_.starts,
                                              .counts = given_.counts,
                                              .cos = by_token[kCosines],
                                              .sin = by_token[kSines]},
                                             op.attributes<CachedAttentionAttributes>());
    results_.push_back(cache);
    return {cache, as_mapped(y, rows_ * places_, op.node.results[1].shape)};
  }

  const TokenStep& step_;
  const SpreadOperands& given_;
  Graph& graph_;
  int64_t rows_, places_;
  Rewriter rewriter_;
  Values results_{Value()};
};

}  // namespace

Values spread(const TokenStep& step, const SpreadOperands& operands) { return Spreader(step, operands).run(); }

}  // namespace cotan::decoder
