// Each value that holds all the tokens keeps one. What meets them by position, such as a table of rotations, is still
// computed for the whole prompt, and gives the part at `kLength`.
#include "transforms/decoder/single_out.h"

#include "ir/elements.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "ops/rewrite.h"
#include "transforms/axes.h"
#include "transforms/decoder/attention.h"
#include "transforms/decoder/token_flow.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::decoder {
namespace {

class SingleToken {
 public:
  explicit SingleToken(const Graph& probe)
      : raised_(raise_probe(probe)), tokens_(probe.find(kTokens).shape()[1]), flow_(follow_tokens(source())) {}

  Joined run() && {
    if (flow_.windows.empty()) refuse("it has no attention that cotan knows");
    Graph& graph = joined_.graph;
    Rewriter rewriter(source(), graph);
    const std::vector<Graph::Input>& inputs = source().inputs();
    rewriter[inputs[0].id] = graph.input(kTokens, {1, 1}, source().type(inputs[0].id).dtype);
    for (const Graph::Input& positions : std::span(inputs).subspan(2)) {
      const auto& [shape, dtype] = source().type(positions.id);
      rewriter[positions.id] = graph.iota(shape, shape.rank() - 1, dtype);
    }
    rewriter.declare_sources();
    rewriter.run([&](const Application& op, size_t index) -> Values {
      const Source& result = flow_.sources[{static_cast<uint32_t>(index), 0}];
      if (op.node.kind == OpKind::Attention) return {attend(op), Value(), Value()};
      if (result.kind == Source::LastToken && result.node == &op.node) return take_last(op);
      return result.kind == Source::EachToken ? for_one_token(op, result.stride) : Values();
    });
    rewriter.finish();
    graph = simplify(graph);
    return std::move(joined_);
  }

 private:
  const Graph& source() const { return raised_.graph; }

  int64_t axis_of_tokens(const Node& node, const Shape& shape, int64_t stride) const {
    const std::optional<int64_t> axis = token_axis(shape, stride, tokens_);
    if (!axis) refuse("{} spreads the tokens of a prompt over several axes", describe_node(node));
    return *axis;
  }

  Values for_one_token(Application op, int64_t stride) const {
    const auto& [shape, dtype] = op.type();
    const int64_t axis = axis_of_tokens(op.node, shape, stride), within_axis = stride / split_at(shape, axis).inner;
    for (size_t operand = 0; operand < op.operands.size(); ++operand) {
      if (flow_.sources[op.node.operands[operand]].kind == Source::EachToken) continue;
      const std::vector<AxisFlow> flows = flow_of(source(), op.node, operand);
      for (int64_t own = 0; own < std::ssize(flows); ++own) {
        if (flows[own].link == AxisFlow::Aligned && flows[own].to == axis)
          op.operands[operand] = part_at_length(op[operand], own, within_axis);
      }
    }
    Types stated = op.node.results;
    stated[0].shape = shape.with(axis, shape[axis] / tokens_);
    return emit_all(op.node.kind, op.operands, op.node.attributes, stated);
  }

  Value part_at_length(const Value& whole, int64_t axis, int64_t within_axis) const {
    const int64_t size = whole.shape()[axis] / tokens_;
    Value part = skip(OpKind::Broadcast, whole);
    if (const Shape shape = part.shape(); shape[axis] > 1) {
      const Value by_token = reshape(part, {-1, tokens_, within_axis * split_at(shape, axis).inner});
      part = reshape_to(gather(by_token, reshape(whole.graph().find(kLength), {1}), 1), shape.with(axis, size));
    }
    return broadcast_to(part, whole.shape().with(axis, size));
  }

  /// For a slice or a gather. The one token is the last.
  Values take_last(const Application& op) const {
    if (op.node.kind == OpKind::Gather)
      return emit_all(OpKind::Gather, {op[0], full_like(op[1], 0)}, op.node.attributes, op.node.results);
    const ValueId all = op.node.operands[0];
    SliceAttributes range = op.attributes<SliceAttributes>();
    range.start[axis_of_tokens(op.node, source().type(all).shape, flow_.sources[all].stride)] = 0;
    return emit_all(OpKind::Slice, op.operands, make_attributes(range), op.node.results);
  }

  double cap() const {
    const std::vector<double>& caps = raised_.prompt_caps;
    if (std::ranges::count(caps, 0.0) == std::ssize(caps)) return 0;
    if (caps != std::vector(flow_.windows.size(), caps[0])) refuse("its attentions cap their scores differently");
    return caps[0];
  }

  Value attend(const Application& op) {
    const int64_t window = flow_.windows[joined_.layers.size()];
    CachedAttentionAttributes options{.scale = op.attributes<AttentionAttributes>().scale, .cap = cap()};
    if (window < tokens_) options.window = window;
    const auto in_one_row = [](const Value& heads) { return reshape(heads, {1, 1, -1, heads.shape()[3]}); };
    const Value keys = in_one_row(op[1]);
    JoinedLayer& layer = joined_.layers.emplace_back();
    layer.heads = keys.shape()[2];
    layer.head_size = keys.shape()[3];
    const Value y = cached_attention(on_empty_cache(in_one_row(op[0]), keys, in_one_row(op[2])), options).y;
    return reshape_like(y, op[0]);
  }

  RaisedProbe raised_;
  int64_t tokens_;
  TokenFlow flow_;
  Joined joined_{Graph("decoder")};
};

}  // namespace

Joined single_out_token(Graph probe) {
  keep_logits(probe);
  return SingleToken(probe).run();
}

}  // namespace cotan::decoder
