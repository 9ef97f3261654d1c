// The pattern, in which the keys may be rotated and cast, and the views may repeat heads:
//
//   past [B, Hk, P, D] ─┐          ┌─ present
//                       ├─ concat ─┤
//   new  [B, Hk, 1, D] ─┘          └─ views ─ attention
#include "transforms/decoder/join.h"

#include "ops/rewrite.h"
#include "transforms/decoder/attention.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::decoder {
namespace {

/// A view's elements, in its own order, as nested runs through its source. Unlike strides for each axis, these can say
/// that an axis repeats each of its source's places.
struct Run {
  int64_t count, stride;
  bool operator==(const Run&) const = default;
};
using Runs = std::vector<Run>;

Runs merged(const std::vector<Runs>& axes) {
  Runs all;
  for (const Runs& axis : axes) {
    for (const Run& run : axis) {
      if (run.count == 1) continue;
      if (all.empty() || all.back().stride != run.count * run.stride) all.push_back({1, 0});
      all.back() = {all.back().count * run.count, run.stride};
    }
  }
  return all;
}

/// Empty if the axes do not end where runs can be cut.
std::vector<Runs> by_axis(Runs runs, const Shape& shape) {
  std::vector<Runs> axes;
  auto run = runs.begin();
  for (int64_t left : shape) {
    axes.emplace_back();
    while (left > 1) {
      const int64_t count = std::min(left, run->count);
      if (left % count != 0 || run->count % count != 0) return {};
      left /= count;
      run->count /= count;
      axes.back().push_back({count, run->stride * run->count});
      if (run->count == 1) ++run;
    }
  }
  return axes;
}

/// The value that `view` is a view of, and how. The runs are empty if they cannot say.
std::pair<Value, Runs> trace_view(const Value& view) {
  Values chain{view};
  const auto is_step = [](const Value& value) {
    return is(value, OpKind::Reshape) || is(value, OpKind::Transpose) || is(value, OpKind::Broadcast) ||
           (is(value, OpKind::Cast) && is_float(operand(value).dtype()));
  };
  while (is_step(chain.back())) chain.push_back(operand(chain.back()));
  Runs runs{{chain.back().shape().element_count(), 1}};
  for (size_t at = chain.size() - 1; at-- > 0 && !runs.empty();) {
    const Value& step = chain[at];
    if (!is(step, OpKind::Transpose) && !is(step, OpKind::Broadcast)) continue;
    const std::vector<Runs> before = by_axis(runs, chain[at + 1].shape());
    std::vector<Runs> after = before;
    for (size_t axis = 0; axis < before.size(); ++axis) {
      if (is(step, OpKind::Transpose)) {
        after[axis] = before[attributes<TransposeAttributes>(step.node()).order[axis]];
      } else if (before[axis].empty()) {
        after[axis] = {{step.shape()[axis], 0}};
      }
    }
    runs = merged(after);
  }
  return {chain.back(), runs};
}

Value skip_all(OpKind kind, Value value) {
  while (is(value, kind)) value = operand(value);
  return value;
}

/// The concat of a past and the new token that an attention reads as its keys or values, [B, keys, H, D].
Value find_present(const Value& read, const Node& attention) {
  const auto [present, runs] = trace_view(read);
  const bool is_appended = is(present, OpKind::Concat) && present.rank() == 4 && present.node().operands.size() == 2 &&
                           attributes<AxisAttributes>(present.node()).axis == 2 && operand(present, 1).shape()[2] == 1;
  if (!is_appended || role_of(skip_all(OpKind::Cast, operand(present, 0)).node()) != Role::Past)
    refuse("{} reads {}, and not a past with the new token appended", describe_node(attention),
           describe_node(present.node()));
  const Shape &held = present.shape(), &seen = read.shape();
  const int64_t head = held[2] * held[3], repeats = seen[2] / held[1];
  const Runs expected{{held[0], held[1] * head}, {held[2], held[3]}, {held[1], head}, {repeats, 0}, {held[3], 1}};
  if (seen != Shape{held[0], held[2], held[1] * repeats, held[3]} || runs != merged({expected}))
    refuse("{} reads its past in another order than by heads and places", describe_node(attention));
  return present;
}

/// Leaves the rotation of queries and keys to the attention, if both have the same one in all their heads.
void take_rotation(CachedAttentionOperands& operands, CachedAttentionAttributes& options) {
  const Value q = skip_all(OpKind::Reshape, operands.q), k = skip_all(OpKind::Reshape, operands.k);
  if (!is(q, OpKind::Rotary) || !is(k, OpKind::Rotary) || q.node().attributes->text != k.node().attributes->text)
    return;
  const int64_t rows = operands.q.shape()[0], pairs = operands.q.shape()[3] / 2;
  Values tables;
  for (const size_t side : {1, 2}) {
    for (const Value& rotated : {q, k}) {
      const Shape& shape = operand(rotated, side).shape();
      const bool is_by_row = shape[0] == rows && rotated.shape()[0] == rows && shape.element_count() == rows * pairs;
      if (rotated.shape()[-1] != 2 * pairs || shape[-1] != pairs || !(is_by_row || shape.element_count() == pairs))
        return;
    }
    const Value table = skip_all(OpKind::Reshape, operand(q, side));
    if (!is_same(table, skip_all(OpKind::Reshape, operand(k, side)))) return;
    tables.push_back(broadcast_to(reshape(table, {-1, 1, pairs}), {rows, 1, pairs}));
  }
  if (tables[0].dtype() != tables[1].dtype()) return;
  operands.q = reshape_like(operand(q), operands.q);
  operands.k = reshape_like(operand(k), operands.k);
  operands.cos = tables[0];
  operands.sin = tables[1];
  options.interleaved = attributes<RotaryAttributes>(q.node()).interleaved;
}

/// With one token, most transposes only move axes of size 1.
bool keeps_order(const Application& transpose) {
  Ints order = transpose.attributes<TransposeAttributes>().order;
  std::erase_if(order, [&](int64_t axis) { return transpose[0].shape()[axis] == 1; });
  return std::ranges::is_sorted(order);
}

class Joiner {
 public:
  Joiner(const Graph& probe, int64_t past, bool may_have_biases)
      : raised_(raise_probe(probe)),
        past_(past),
        may_have_biases_(may_have_biases),
        evaluator_(source(), past),
        rewriter_(source(), joined_.graph) {}

  Joined run() && {
    // Stand-ins, which must turn out to be dead.
    for (const Graph::Input& input : pasts()) rewriter_[input.id] = zeros(joined_.graph, source().type(input.id));
    rewriter_.declare_sources();
    const std::vector<bool> is_own = nodes_behind(source(), {Role::Tokens, Role::Past});
    const std::vector<bool> is_encoded = nodes_behind(source(), {Role::Encoded});
    const auto is_of_encoder = [&](ValueId keys) { return is_encoded[keys.node] && !is_own[keys.node]; };
    rewriter_.run([&](const Application& op, size_t) -> Values {
      if (op.node.kind == OpKind::Attention && !is_of_encoder(op.node.operands[1])) return {join(op), Value(), Value()};
      if (op.node.kind == OpKind::Transpose && keeps_order(op)) return {reshape_to(op[0], op.type().shape)};
      return {};
    });
    sort_outputs();
    check_pasts();
    joined_.graph = simplify(joined_.graph);
    const auto attentions = std::ranges::count(joined_.graph.nodes(), OpKind::CachedAttention, &Node::kind);
    if (attentions == 0 || attentions != std::ssize(joined_.layers)) refuse("not every layer reaches its outputs");
    return std::move(joined_);
  }

 private:
  const Graph& source() const { return raised_.graph; }
  std::vector<Graph::Input> pasts() const {
    std::vector<Graph::Input> inputs = source().inputs();
    std::erase_if(inputs,
                  [&](const Graph::Input& input) { return role_of(source().nodes()[input.id.node]) != Role::Past; });
    return inputs;
  }

  Value join(const Application& op) {
    const Node& node = op.node;
    const Value keys = find_present(source().value(node.operands[1]), node);
    const Value values = find_present(source().value(node.operands[2]), node);
    if (keys.shape() != values.shape())
      refuse("{} has keys of {}, but values of {}", describe_node(node), keys.shape(), values.shape());
    const int64_t rows = keys.shape()[0], heads = keys.shape()[1], head_size = keys.shape()[3];
    joined_.layers.push_back({claim(keys), claim(values), heads, head_size});

    const bool is_biased = may_have_biases_ && has_true_bias(node, evaluator_);
    const std::vector<KeyRange> seen = seen_keys(source(), node, evaluator_, is_biased ? Bias::IsKept : Bias::Masks);
    if (seen.size() != 1 || seen[0].last != past_ || seen[0].first > past_)
      refuse("in {} a token does not see itself", describe_node(node));
    CachedAttentionAttributes options{.scale = op.attributes<AttentionAttributes>().scale,
                                      .cap = raised_.caps[joined_.layers.back().keys.input]};
    if (seen[0].first > 0) options.window = past_ + 1 - seen[0].first;

    const DType dtype = op.type().dtype;
    const auto new_part = [&](const Value& present) {
      return cast(reshape_to(rewriter_[present.node().operands[1]], {rows, 1, heads, head_size}), dtype);
    };
    CachedAttentionOperands operands = on_empty_cache(op[0], new_part(keys), new_part(values));
    if (is_biased) {
      const Value bias = transpose(op[op.attributes<AttentionAttributes>().bias_operand()], {0, 2, 1, 3});
      operands.bias = broadcast_to(cast(bias, dtype), op[0].shape().with(3, past_ + 1));
    } else {
      take_rotation(operands, options);
    }
    return cached_attention(operands, options).y;
  }

  JoinedPast claim(const Value& present) {
    const std::string& name = skip_all(OpKind::Cast, operand(present, 0)).node().name;
    if (!presents_.emplace(name, present.id()).second) refuse("its past \"{}\" is read by two attentions", name);
    return {.input = name, .is_cast = is(operand(present, 0), OpKind::Cast)};
  }

  void sort_outputs() {
    std::map<ValueId, JoinedPast*> by_present;
    for (JoinedLayer& layer : joined_.layers) {
      for (JoinedPast* past : {&layer.keys, &layer.values}) by_present[presents_.at(past->input)] = past;
    }
    for (size_t index = 0; index < source().outputs().size(); ++index) {
      const auto& [name, id] = source().outputs()[index];
      const auto found = by_present.find(skip_all(OpKind::Cast, source().value(id)).id());
      if (found == by_present.end()) {
        joined_.graph.add_output(name, rewriter_[id]);
      } else {
        found->second->presents.push_back(index);
        found->second->is_cast |= found->first != id;
      }
    }
    for (const auto& [id, past] : by_present) {
      if (past->presents.empty()) refuse("no output is its past \"{}\" with the new token appended", past->input);
    }
  }

  void check_pasts() {
    const std::vector<bool> is_live = live_nodes(joined_.graph);
    for (const Graph::Input& input : pasts()) {
      if (!presents_.contains(input.name)) refuse("its past \"{}\" meets no attention that cotan knows", input.name);
      if (is_live[rewriter_[input.id].id().node]) refuse("its past \"{}\" is read outside its attention", input.name);
    }
  }

  RaisedProbe raised_;
  int64_t past_;
  bool may_have_biases_;
  Evaluator evaluator_;
  Joined joined_{Graph("decoder")};
  Rewriter rewriter_;
  std::map<std::string, ValueId> presents_;  ///< By their pasts.
};

}  // namespace

CachedAttentionOperands on_empty_cache(const Value& q, const Value& k, const Value& v) {
  Graph& graph = q.graph();
  const Shape& shape = k.shape();
  return {.cache = graph.full({shape[0], 2, shape[2], 1, shape[3]}, 0, q.dtype()),
          .q = q,
          .k = k,
          .v = v,
          .starts = graph.full({shape[0]}, 0, DType::I32),
          .counts = graph.full({shape[0]}, 1, DType::I32)};
}

Joined join_pasts(const Graph& probe, int64_t past, bool may_have_biases) {
  return Joiner(probe, past, may_have_biases).run();
}

}  // namespace cotan::decoder
